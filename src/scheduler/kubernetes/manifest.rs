//! The Job and the Secret for one allocation.

use std::time::Duration;

use serde_json::{Map, Value, json};

use super::form::JobForm;
use super::labels::{
    CLAIM_LABEL, JOB_LABEL, MANAGED_BY, NODES_ANNOTATION, OWNER_LABEL, PRODUCT_LABEL, QUEUE_LABEL,
};
use super::network;
use super::options::KubernetesOptions;
use crate::engine::Engine;
use crate::gpu;
use crate::os::role::Role;
use crate::scheduler::JOB_PREFIX;
use crate::scheduler::job_dirs::setup_script;
use crate::text::{quote, quote_all};
use crate::transport::pod::CONTAINER;
use crate::types::options::TargetOptions;
use crate::types::units::{Pair, Size};
use crate::types::{self, Resources, STARTED_VARIABLE, Vendor, job_files};

/// The agent's port, on the pod's loopback.
pub(super) const PORT: u16 = 7117;
/// A writable folder, into which the agent is copied.
pub(super) const FOLDER: &str = "/llmjob";
/// A link to the agent. The pod waits for it to appear.
pub(super) const AGENT: &str = "/llmjob/agent";
pub(super) const STORE: &str = "/models";
const SECRETS: &str = "/run/llmjob";
/// A pod keeps its GPUs until all its containers end, and one that was injected may never do so. So ours overfills this
/// volume as it exits, and the kubelet then evicts whatever is left of the pod.
pub(super) const END_VOLUME: &str = "llmjob-end";
/// GKE mounts the driver in a folder that not every image searches.
const GKE_DRIVER: &str = r#"[ ! -d /usr/local/nvidia/lib64 ] || export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64""#;
const END_FOLDER: &str = "/run/llmjob-end";
const END_VOLUME_BYTES: u32 = 1 << 20;
pub(super) const QUEUE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// For the agent's binary to arrive, once it is on its way.
pub(super) const UPLOAD_TIMEOUT: Duration = Duration::from_secs(300);
/// The pod's exit status when no supervisor came to give it an agent.
pub(super) const ABANDONED: i64 = 75;
const USER: u32 = 1000;

/// What all of one target's manifests share.
pub(super) struct ClusterSettings {
    pub options: KubernetesOptions,
    pub target: TargetOptions,
    pub namespace: String,
    pub owner: String,
    /// Whether the claim can be mounted on only one node at a time.
    pub single_node_claim: bool,
}

pub(super) struct PodTask<'a> {
    pub name: &'a str,
    pub form: JobForm,
    pub resources: &'a Resources,
    /// `None` where any engine's will do.
    pub image: Option<&'a str>,
    pub walltime: Duration,
    pub linger: Duration,
    pub queue_timeout: Duration,
    /// `false` for a pod that only works on the store, and so has no orders.
    pub serves: bool,
}

fn table(pairs: &[Pair]) -> Map<String, Value> {
    pairs
        .iter()
        .map(|Pair { key, value }| (key.clone(), value.as_str().into()))
        .collect()
}

/// The part of a pod's `spec` that asks for its type of GPU.
fn on_nodes_of_type(task: &PodTask) -> Value {
    let products = &task.form.gpu_products;
    match &task.resources.gpus.kind {
        Some(_) if task.form.gpu_resource.is_some() => json!({}),
        Some(_) if !products.is_empty() => {
            let terms = json!([{ "matchExpressions": [{ "key": PRODUCT_LABEL, "operator": "In", "values": products }] }]);
            let required = json!({ "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } });
            json!({ "affinity": { "nodeAffinity": required } })
        }
        Some(kind) => json!({ "nodeSelector": { PRODUCT_LABEL: kind } }),
        None => json!({}),
    }
}

impl ClusterSettings {
    /// The name of the GPU that is asked for, by its `kind` or by a node selector.
    pub fn gpu_name(&self, kind: Option<&str>) -> Option<String> {
        let is_about_gpus =
            |pair: &&Pair| pair.key.contains("gpu") || pair.key.contains("accelerator");
        let selected = self.options.node_selector.iter().find(is_about_gpus);
        kind.or(selected.map(|pair| pair.value.as_str()))
            .map(String::from)
    }

    fn vendor(&self, kind: Option<&str>) -> Vendor {
        let by_name = || Some(gpu::by_name(&self.gpu_name(kind)?)?.vendor);
        self.target
            .gpu_vendor
            .or_else(by_name)
            .unwrap_or(Vendor::Nvidia)
    }

    /// Uses the image's own llmjob if it has one, and else waits for the supervisor to copy one in.
    fn script(&self, task: &PodTask) -> String {
        let own = self.target.agent.as_deref().unwrap_or("llmjob");
        let hello = quote_all(&Role::Hello.argv(own, &[]));
        let own = quote(own);
        let greeting = quote(&types::greeting());
        let linger = task.linger.as_secs();
        let upload = UPLOAD_TIMEOUT.as_secs();
        let work = if task.serves {
            let agent = Role::Job.argv(
                AGENT,
                &[FOLDER, &format!("{SECRETS}/{}", job_files::ORDERS)],
            );
            // A signal ends the first wait early.
            format!(
                "{GKE_DRIVER}\n\
                 {}{} &\n\
                 trap 'kill $!; wait $!; exit $?' TERM\n\
                 wait $!",
                setup_script(&self.target.setup),
                quote_all(&agent)
            )
        } else {
            format!("until [ -e {FOLDER}/done ]; do sleep 1; done")
        };
        let overfill = 2 * END_VOLUME_BYTES;
        let script = format!(
            "trap 'exit 143' TERM\n\
             trap 'head -c {overfill} /dev/zero >{END_FOLDER}/full' EXIT\n\
             export {STARTED_VARIABLE}=$(date +%s)\n\
             [ \"$({hello} 2>/dev/null)\" != {greeting} ] || ln -s \"$(command -v {own})\" {AGENT}\n\
             until [ -e {AGENT} ]; do\n  \
               [ -d {FOLDER}/bin ] && upload={upload} || upload=0\n  \
               [ $(date +%s) -lt $((${STARTED_VARIABLE} + {linger} + upload)) ] || exit {ABANDONED}\n  \
               sleep 0.2\n\
             done\n\
             {work}\n"
        );
        // The kubelet expands $(NAME) in a command, and reads $$ as one dollar sign.
        script.replace('$', "$$")
    }

    pub fn pod(&self, task: &PodTask) -> Value {
        let options = &self.options;
        let Resources {
            nodes,
            gpus,
            cpus,
            mem,
            disk,
            ..
        } = task.resources;
        let vendor = (gpus.count > 0).then(|| self.vendor(gpus.kind.as_deref()));
        let any_image = || {
            Engine::usual()
                .into_iter()
                .find_map(|engine| engine.image(vendor))
        };
        let gpu_resource = vendor.map(|vendor| {
            if vendor == Vendor::Amd {
                "amd.com/gpu"
            } else {
                "nvidia.com/gpu"
            }
        });
        let gpu_resource =
            gpu_resource.map(|usual| task.form.gpu_resource.as_deref().unwrap_or(usual));
        let amount = |size: &Size| format!("{}Mi", size.mebibytes());
        let amounts = [
            ("cpu", cpus.map(|cpus| cpus.to_string())),
            ("memory", mem.as_ref().map(amount)),
            (
                "ephemeral-storage",
                disk.as_ref().filter(|_| !task.form.omits_disk).map(amount),
            ),
        ];
        let amounts = amounts
            .into_iter()
            .chain(gpu_resource.map(|resource| (resource, Some(gpus.count.to_string()))));
        let amounts: Map<_, _> = amounts
            .filter_map(|(name, amount)| Some((name.into(), amount?.into())))
            .collect();

        let mut labels = table(&options.labels);
        let ours = [
            MANAGED_BY,
            (JOB_LABEL, task.name),
            (OWNER_LABEL, &self.owner),
        ];
        labels.extend(ours.map(|(key, value)| (key.into(), value.into())));
        labels.extend(
            task.form
                .queue
                .clone()
                .map(|queue| (QUEUE_LABEL.into(), queue.into())),
        );
        let store = options.claim.as_ref().map_or(
            json!({ "emptyDir": {} }),
            |claim| json!({ "persistentVolumeClaim": { "claimName": claim } }),
        );
        let secret = task.serves.then(|| {
            (
                "orders",
                SECRETS,
                json!({ "secret": { "secretName": task.name, "defaultMode": 0o440 } }),
            )
        });
        let volumes = [
            ("llmjob", FOLDER, json!({ "emptyDir": {} })),
            ("tmp", "/tmp", json!({ "emptyDir": {} })),
            (
                "shm",
                "/dev/shm",
                json!({ "emptyDir": { "medium": "Memory" } }),
            ),
            ("store", STORE, store),
            (
                END_VOLUME,
                END_FOLDER,
                json!({ "emptyDir": { "sizeLimit": END_VOLUME_BYTES.to_string() } }),
            ),
        ];
        let mut sources = Vec::new();
        let mut mounts = Vec::new();
        for (name, path, mut source) in volumes.into_iter().chain(secret) {
            source["name"] = name.into();
            sources.push(source);
            mounts.push(json!({ "name": name, "mountPath": path }));
        }
        let gpu_taint = gpu_resource
            .map(|key| json!({ "key": key, "operator": "Exists", "effect": "NoSchedule" }));
        // A mesh's sidecar would outlive the agent, and keep the pod's GPUs. Karpenter would move a pod that it may.
        labels.insert("sidecar.istio.io/inject".into(), "false".into());
        let annotations = json!({
            "sidecar.istio.io/inject": "false",
            "linkerd.io/inject": "disabled",
            "karpenter.sh/do-not-disrupt": "true",
        });
        // PyTorch looks its user up if it is given no name, and most images have none for our user id.
        let env =
            json!([{ "name": "HOME", "value": FOLDER }, { "name": "USER", "value": "llmjob" }]);
        let mut pod = json!({
            "metadata": { "labels": labels, "annotations": annotations },
            "spec": {
                "restartPolicy": "Never",
                "activeDeadlineSeconds": task.walltime.as_secs(),
                "terminationGracePeriodSeconds": 10,
                "enableServiceLinks": false,
                "automountServiceAccountToken": false,
                "securityContext": {
                    "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER,
                    "fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch",
                    "seccompProfile": { "type": "RuntimeDefault" },
                },
                "containers": [{
                    "name": CONTAINER,
                    "image": task.image.map(String::from).or_else(any_image),
                    "command": ["sh", "-c", self.script(task)],
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                    "env": env,
                    "resources": { "requests": amounts, "limits": amounts },
                    "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
                    "volumeMounts": mounts,
                }],
                "volumes": sources,
                "tolerations": options.tolerations.iter().chain(&gpu_taint).collect::<Vec<_>>(),
                "imagePullSecrets": options.pull_secrets.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
            },
        });
        if !options.groups.is_empty() {
            pod["spec"]["securityContext"]["supplementalGroups"] = json!(options.groups);
        }
        if task.form.omits_user {
            let unset = json!({ "runAsUser": null, "runAsGroup": null, "fsGroup": null });
            merge(&mut pod["spec"]["securityContext"], &unset);
        }
        if task.serves {
            merge(
                &mut pod,
                &json!({ "spec": { "runtimeClassName": options.runtime_class } }),
            );
            merge(&mut pod, &json!({ "spec": on_nodes_of_type(task) }));
            merge(
                &mut pod,
                &json!({ "spec": { "nodeSelector": table(&options.node_selector) } }),
            );
        }
        if *nodes > 1 {
            let env = network::variables(task.name);
            let among_others = json!({
                "metadata": { "annotations": { NODES_ANNOTATION: nodes.to_string() } },
                "spec": { "subdomain": task.name, "containers": [{ "name": CONTAINER, "env": env }] },
            });
            merge(&mut pod, &among_others);
        }
        if let Some(claim) = options.claim.as_ref().filter(|_| self.single_node_claim) {
            // A pod that matches its own affinity may go anywhere while it is the only one.
            let label = json!({ CLAIM_LABEL: crate::types::slug(claim, ".") });
            let together = json!([{ "labelSelector": { "matchLabels": label }, "topologyKey": "kubernetes.io/hostname" }]);
            let affinity = json!({ "podAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": together } });
            merge(
                &mut pod,
                &json!({ "metadata": { "labels": label }, "spec": { "affinity": affinity } }),
            );
        }
        for patch in options.pod_patch.iter() {
            merge(&mut pod, patch);
        }
        pod
    }

    pub fn job(&self, task: &PodTask) -> Value {
        let pod = self.pod(task);
        let mut job = json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": { "name": task.name, "namespace": self.namespace, "labels": pod["metadata"]["labels"] },
            "spec": {
                "backoffLimit": 0,
                "activeDeadlineSeconds": (task.queue_timeout + task.walltime).as_secs(),
                // A finished Job costs nothing, and tells a supervisor that comes back how it ended.
                "ttlSecondsAfterFinished": (task.linger * 4).as_secs().min(i32::MAX as u64),
                // This records a preemption in the Job, which outlasts the pod.
                "podFailurePolicy": { "rules": [{ "action": "FailJob", "onPodConditions": [{ "type": "DisruptionTarget", "status": "True" }] }] },
                "template": pod,
            },
        });
        if task.form.generates_name {
            merge(
                &mut job["metadata"],
                &json!({ "name": null, "generateName": JOB_PREFIX }),
            );
        }
        let nodes = task.resources.nodes;
        if nodes > 1 {
            let indexed =
                json!({ "completionMode": "Indexed", "completions": nodes, "parallelism": nodes });
            merge(&mut job["spec"], &indexed);
        }
        job
    }
}

pub(super) fn secret(name: &str, orders: String) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": { "name": name, "labels": { MANAGED_BY.0: MANAGED_BY.1 } },
        "stringData": { job_files::ORDERS: orders },
    })
}

/// A patch that makes the cluster remove an object together with this Job.
pub(super) fn owned_by(job: &str, uid: &str) -> Value {
    json!({ "metadata": { "ownerReferences": [{ "apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": uid }] } })
}

/// Tables merge; list items merge by `name` or else are added. TOML has no null, so the text "null" removes a key too.
pub(super) fn merge(base: &mut Value, patch: &Value) {
    match (base, patch) {
        (Value::Object(base), Value::Object(patch)) => {
            for (key, value) in patch {
                if value.is_null() || value == "null" {
                    base.shift_remove(key);
                } else {
                    merge(base.entry(key).or_insert(Value::Null), value);
                }
            }
        }
        (Value::Array(base), Value::Array(patch)) => {
            for item in patch {
                match base
                    .iter_mut()
                    .find(|own| item["name"].is_string() && own["name"] == item["name"])
                {
                    Some(own) => merge(own, item),
                    None => base.push(item.clone()),
                }
            }
        }
        (base, patch) => *base = patch.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(profile: Value, gpus: &str, image: Option<&str>) -> Value {
        let options: crate::types::options::Options = serde_json::from_value(profile).unwrap();
        let site = ClusterSettings {
            options: options.parse().unwrap(),
            target: options.parse().unwrap(),
            namespace: "n".into(),
            owner: "o".into(),
            single_node_claim: false,
        };
        let resources = &Resources {
            gpus: gpus.parse().unwrap(),
            ..Resources::default()
        };
        let minute = Duration::from_secs(60);
        let task = PodTask {
            form: JobForm::default(),
            name: "j",
            resources,
            image,
            walltime: minute,
            linger: minute,
            queue_timeout: minute,
            serves: true,
        };
        site.pod(&task)["spec"].take()
    }

    #[test]
    fn the_image_the_resource_and_the_toleration_follow_the_gpus_vendor() {
        let amd = pod(
            json!({ "node-selector": ["amd.com/gpu.product-name=AMD_Instinct_MI210"] }),
            "2",
            None,
        );
        assert_eq!(
            amd["containers"][0]["image"],
            "ghcr.io/ggml-org/llama.cpp:server-rocm-b12464"
        );
        assert_eq!(
            amd["containers"][0]["resources"]["limits"],
            json!({ "amd.com/gpu": "2" })
        );
        assert_eq!(amd["tolerations"][0]["key"], "amd.com/gpu");
        assert_eq!(
            pod(json!({}), "1", None)["containers"][0]["image"],
            "ghcr.io/ggml-org/llama.cpp:server-cuda-b12464"
        );
        assert_eq!(
            pod(json!({}), "0", None)["containers"][0]["image"],
            "ghcr.io/ggml-org/llama.cpp:server-b12464"
        );
    }

    #[test]
    fn a_patch_adds_to_our_container_and_can_remove_the_fixed_user() {
        let container = json!({ "name": CONTAINER, "terminationMessagePolicy": "FallbackToLogsOnError",
                    "env": [{ "name": "A", "value": "1" }] });
        let patch = json!({ "spec": { "securityContext": { "runAsUser": "null" }, "containers": [container] } });
        let spec = pod(json!({ "pod-patch": patch }), "1", None);
        assert_eq!(spec["containers"].as_array().unwrap().len(), 1);
        assert_eq!(spec["containers"][0]["env"][2]["name"], "A");
        assert!(
            spec["securityContext"].get("runAsUser").is_none()
                && spec["securityContext"]["runAsNonRoot"] == true
        );
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn users_text_stays_a_value_in_the_pod_and_a_word_in_its_script(text in crate::testing::hostile()) {
            let folder = tempfile::tempdir().unwrap();
            let agent = format!("{}/{text}.bin", folder.path().display());
            let spec = pod(json!({ "agent": agent, "claim": text, "runtime-class": text }), "1", Some(&text));
            let container = &spec["containers"][0];
            assert!(container["image"] == text && spec["runtimeClassName"] == text);
            assert_eq!(spec["volumes"][3]["persistentVolumeClaim"], json!({ "claimName": text }));
            // The lines before the wait for the agent, as the kubelet hands them to the shell.
            let script = container["command"][2].as_str().unwrap().replace("$$", "$");
            let spies = format!("echo echo {} >{1}; chmod +x {1}; ln() {{ printf '<%s>' \"$2\"; }}", types::greeting(), quote(&agent));
            let start = script.split("\nuntil [ -e").next().unwrap();
            assert_eq!(crate::testing::printed_by("sh", &format!("{spies}\n{start}")), format!("<{agent}>"));
        }
    }
}
