//! A Slurm cluster for each test that wants one, or a namespace in the shared Kubernetes cluster.

use std::process::Command;
use std::sync::LazyLock;

use super::{
    LLMJOB, Run, Value, World, append, json, link_or_copy, repository, testbed, wait_until,
    write_script,
};

pub enum Cluster {
    None,
    /// Its folder.
    Slurm(String),
    /// The namespace.
    Kubernetes(String),
}

fn slurm_cluster() -> Command {
    Command::new(repository("tests/testbed/slurm-cluster"))
}

pub fn kube_folder() -> String {
    std::env::var("LLMJOB_KUBE")
        .expect("run this through scripts/test, which starts the Kubernetes cluster")
}

impl World {
    pub fn slurm() -> Self {
        Self::slurm_with("")
    }

    /// With the newest Slurm that `tests/testbed/install` could unpack, whose version is printed.
    pub fn newest_slurm() -> Self {
        let root = testbed("slurm-newest");
        println!(
            "Slurm {}",
            std::fs::read_to_string(format!("{root}/.complete")).unwrap()
        );
        Self::slurm_by(&[("CLUSTER_ROOT", &root)])
    }

    /// `conf` is added to `slurm.conf`.
    pub fn slurm_with(conf: &str) -> Self {
        Self::slurm_by(&[("CLUSTER_CONF", conf)])
    }

    /// `variables` are those of `tests/testbed/slurm-cluster`.
    pub fn slurm_by(variables: &[(&str, &str)]) -> Self {
        static COPY: LazyLock<String> = LazyLock::new(|| {
            format!(
                "llmjob-{}",
                &Command::new("sha256sum").arg(LLMJOB).ok()[..16]
            )
        });

        // A debug build takes seconds to upload, so alice has hers already.
        let world = Self::slurm_at_first_contact(variables);
        let folder = world.path("cluster/home/alice/.local/share/llmjob/bin");
        world
            .cluster
            .on("login alice", &format!("umask 077; mkdir -p {folder}"))
            .ok();
        link_or_copy(LLMJOB.as_ref(), &format!("{folder}/{}", *COPY));
        world
    }

    /// A cluster on which llmjob has never been.
    pub fn slurm_at_first_contact(variables: &[(&str, &str)]) -> Self {
        let mut world = Self::local();
        let folder = world.path("cluster");
        let bin = world.path("bin");
        let shared = format!("{}:{}", world.path("notes"), testbed(""));
        slurm_cluster()
            .args(["up", &folder])
            .env("CLUSTER_PATH", format!("{bin}/"))
            .env("CLUSTER_SHARE", shared)
            .envs(variables.iter().copied())
            .ok();
        world.set("PATH", &format!("{folder}/bin:/usr/bin:/bin"));
        (world.cluster, world.target) = (Cluster::Slurm(folder), "--on slurm:cluster".into());
        world
    }

    /// Wraps one of the cluster's commands. The script finds the real one as `$real`.
    pub fn wrap(&self, program: &str, script: &str) {
        write_script(
            self.path(&format!("bin/{program}")),
            &format!(
                "real=/usr/bin/{program} notes={}\n{script}",
                self.path("notes")
            ),
        );
    }

    /// Runs a shell line as alice on the login node, with llmjob on PATH.
    pub fn on_login(&self, line: &str) -> Command {
        if !std::path::Path::new(&self.path("bin/llmjob")).exists() {
            self.install(LLMJOB.as_ref(), "llmjob");
        }
        self.cluster.on("login alice", line)
    }

    /// Adds a line to every user's login profile.
    pub fn add_to_profile(&self, line: &str) {
        append(
            self.path("cluster/etc/profile.d/cluster.sh"),
            &format!("{line}\n"),
        );
    }

    pub fn jobs_ever(&self) -> usize {
        self.cluster
            .on("login root", "/usr/bin/squeue -h -t all -u alice")
            .ok()
            .lines()
            .count()
    }

    pub fn ssh_logins(&self) -> usize {
        std::fs::read_to_string(self.path("cluster/log/sshd.log"))
            .unwrap()
            .matches("Accepted ")
            .count()
    }

    /// A namespace under the `restricted` policy, in which the ordinary user has the `edit` role.
    pub fn kubernetes() -> Self {
        let mut world = Self::local();
        let name = world
            .path("")
            .trim_end_matches('/')
            .rsplit('/')
            .next()
            .unwrap()
            .to_lowercase();
        world.cluster = Cluster::Kubernetes(name.clone());
        let labels = json!({ "pod-security.kubernetes.io/enforce": "restricted" });
        world
            .cluster
            .apply(json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } }));
        world
            .cluster
            .admin("create rolebinding user --clusterrole edit --user user")
            .ok();
        wait_until("the service account", || {
            world
                .cluster
                .admin("get serviceaccount default")
                .outcome()
                .code
                == Some(0)
        });
        world.set("KUBECONFIG", &format!("{}/user.kubeconfig", kube_folder()));
        // The node is shared by all tests, so pods ask for next to nothing.
        world.configure(&format!("default = 'k'\n[profiles.k]\non = 'k8s'\nnamespace = '{name}'\nimage = 'localhost/stand-in:test'\ngpus = 0\nmem = '256M'\n{SMALL}"));
        world.target = String::new();
        world
    }

    /// Makes a volume and the claim `models` on it. Returns its folder on this machine.
    pub fn claim(&self, mode: &str) -> String {
        let Cluster::Kubernetes(name) = &self.cluster else {
            panic!()
        };
        let folder = format!("{}/node/volume/{name}", kube_folder());
        Command::new("install")
            .args(["-d", "-m", "1777", &folder])
            .ok();
        let volume = json!({ "capacity": { "storage": "1Ti" }, "accessModes": [mode], "hostPath": { "path": format!("/run/cluster/node/volume/{name}") } });
        self.cluster.apply(
            json!({ "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name }, "spec": volume }),
        );
        let claim = json!({ "accessModes": [mode], "volumeName": name, "resources": { "requests": { "storage": "1Gi" } } });
        self.cluster.apply(json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": "models" }, "spec": claim }));
        wait_until("the claim", || {
            self.cluster.admin("get pvc models").ok().contains("Bound")
        });
        folder
    }
}

const SMALL: &str = "[[profiles.k.pod-patch.spec.containers]]\nname = 'llmjob'\nresources.requests = { cpu = '10m', ephemeral-storage = '1Mi' }\n";

impl Cluster {
    /// Runs a shell line in the Slurm cluster. `who` is a host and a user.
    pub fn on(&self, who: &str, line: &str) -> Command {
        let Self::Slurm(folder) = self else {
            panic!("there is no Slurm cluster")
        };
        let mut command = slurm_cluster();
        command
            .args(["exec", folder])
            .args(who.split(' '))
            .args(["--", "bash", "-c", line]);
        command
    }

    fn kubectl(&self, who: &str, line: &str) -> Command {
        let Self::Kubernetes(namespace) = self else {
            panic!("there is no Kubernetes cluster")
        };
        let mut command = Command::new(testbed("k8s/bin/kubectl"));
        command
            .arg(format!("--kubeconfig={}/{who}.kubeconfig", kube_folder()))
            .arg(format!("--cache-dir={}/cache", kube_folder()));
        command
            .args(["--namespace", namespace])
            .args(shlex::split(line).unwrap());
        command
    }

    pub fn admin(&self, line: &str) -> Command {
        self.kubectl("admin", line)
    }

    pub fn user(&self, line: &str) -> Command {
        self.kubectl("user", line)
    }

    pub fn apply(&self, object: Value) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, object.to_string()).unwrap();
        self.admin(&format!("apply -f {}", file.path().display()))
            .ok();
    }

    /// Whatever the scheduler still holds for the user, one thing to a line.
    pub fn jobs(&self) -> String {
        match self {
            Self::None => String::new(),
            Self::Slurm(_) => self.on("login root", "squeue -h -u alice -o %i").ok(),
            Self::Kubernetes(_) => self.user("get jobs,pods,secrets -o name").ok(),
        }
    }

    /// Cancels a job as its user would.
    pub fn cancel(&self, id: &Value) {
        let id = id.as_str().unwrap();
        match self {
            Self::None => Command::new("kill").arg(id).ok(),
            Self::Slurm(_) => self.on("login alice", &format!("scancel {id}")).ok(),
            Self::Kubernetes(_) => self.user(&format!("delete job {id} --wait=false")).ok(),
        };
    }

    /// Takes a job's GPUs for more important work, which then ends.
    pub fn preempt(&self, job: &Value) {
        let id = job["id"].as_str().unwrap();
        let node = job["node"].as_str().unwrap();
        if let Self::Slurm(_) = self {
            self.on(
                "login bob",
                &format!("sbatch -p urgent -w {node} --gres=gpu:4 -o /dev/null --wrap true"),
            )
            .ok();
            return;
        }
        let (Self::Kubernetes(namespace), file) = (self, tempfile::NamedTempFile::new().unwrap())
        else {
            panic!()
        };
        let pod = self
            .admin(&format!(
                "get pods -l job-name={id} -o jsonpath={{.items[0].metadata.name}}"
            ))
            .ok();
        std::fs::write(
            &file,
            json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": pod } })
                .to_string(),
        )
        .unwrap();
        self.admin(&format!(
            "create --raw /api/v1/namespaces/{namespace}/pods/{pod}/eviction -f {}",
            file.path().display()
        ))
        .ok();
    }

    /// alice's processes on any host of the Slurm cluster.
    pub fn processes(&self) -> Vec<(u64, String)> {
        let Self::Slurm(_) = self else {
            return Vec::new();
        };
        let listing = self
            .on("login root", "ps -ww -u alice -o pid=,state=,args=")
            .outcome()
            .stdout;
        let parse = |line: &str| {
            let (pid, rest) = line.trim().split_once(' ')?;
            (!rest.starts_with('Z')).then(|| (pid.parse().unwrap(), rest[2..].to_owned()))
        };
        listing.lines().filter_map(parse).collect()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        match &*self {
            Self::None => {}
            Self::Slurm(folder) => drop(slurm_cluster().args(["down", folder]).outcome()),
            Self::Kubernetes(name) => drop(
                self.admin(&format!("delete namespace/{name} pv/{name} --wait=false"))
                    .outcome(),
            ),
        }
    }
}
