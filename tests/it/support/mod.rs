//! A world for one test: a home of its own, perhaps a cluster, and ways to drive and watch llmjob in it.

mod capable;
pub mod cluster;
pub mod http;
pub mod hub;
pub mod packages;
pub mod terminal;
pub mod weights;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
pub use serde_json::{Value, json};

use self::cluster::Cluster;

pub const LLMJOB: &str = env!("CARGO_BIN_EXE_llmjob");
const TIMEOUT: Duration = Duration::from_secs(120);
/// Where engines come from. Unless a test says otherwise, they lead to a port of this machine on which nothing listens.
const ENGINE_ORIGINS: [&str; 2] = ["CONDA_CHANNEL_ALIAS", "LLMJOB_RELEASES"];
/// How the hint starts that an error gets if it has none of its own.
const LAST_RESORT: &str = "hint: this was not foreseen";

/// Runs each of these functions as a test on every kind of target, and those after a `;` only on clusters.
macro_rules! on_every_target {
    ($($(#[$on_a_cluster:meta])? $test:ident),* $(; $($on_clusters:ident),*)?) => {
        mod local {
            $(#[test] fn $test() { super::$test(&super::World::local()) })*
        }
        mod slurm {
            $(#[test] $(#[$on_a_cluster])? fn $test() { super::$test(&super::World::slurm()) })*
            $($(#[test] fn $on_clusters() { super::$on_clusters(&super::World::slurm()) })*)?
        }
        mod kubernetes {
            $(#[test] $(#[$on_a_cluster])? fn $test() { super::$test(&super::World::kubernetes()) })*
            $($(#[test] fn $on_clusters() { super::$on_clusters(&super::World::kubernetes()) })*)?
        }
    };
}
pub(crate) use on_every_target;

pub fn repository(path: &str) -> String {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(path)
        .display()
        .to_string()
}

pub fn testbed(path: &str) -> String {
    format!(
        "{}/{path}",
        std::env::var("LLMJOB_TESTBED").unwrap_or("/var/tmp/llmjob-testbed".into())
    )
}

pub fn example(name: &str) -> PathBuf {
    Path::new(LLMJOB).with_file_name("examples").join(name)
}

/// Real engines take turns, since each wants a whole core.
pub fn engine_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[track_caller]
pub fn wait_for<T>(what: &str, check: impl FnMut() -> Option<T>) -> T {
    wait_within(TIMEOUT, what, check)
}

#[track_caller]
pub fn wait_within<T>(timeout: Duration, what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(started.elapsed() < timeout, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts.iter() {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

pub fn signal(pid: u64, signal: Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal).ok();
}

pub fn is_alive(pid: u64) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn write_script(path: impl AsRef<Path>, body: &str) {
    // A file that another test's fork holds open for writing cannot be run, so a child process writes it.
    let script = format!("#!/bin/sh\n{body}\n");
    Command::new("sh")
        .args(["-c", "printf %s \"$1\" >\"$0\" && chmod 755 \"$0\""])
        .arg(path.as_ref())
        .arg(script)
        .ok();
}

fn link_or_copy(program: &Path, path: &str) {
    if fs::hard_link(program, path).is_err() {
        Command::new("cp").arg(program).arg(path).ok();
    }
}

pub fn append(path: String, text: &str) {
    fs::write(&path, fs::read_to_string(&path).unwrap_or_default() + text).unwrap();
}

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    fn outcome(&mut self) -> Outcome;

    /// Its stdout, if it succeeds.
    #[track_caller]
    fn ok(&mut self) -> String {
        let Outcome {
            code,
            stdout,
            stderr,
        } = self.outcome();
        assert_eq!(code, Some(0), "{stdout}{stderr}");
        stdout.trim_end().into()
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Checks for this status, no data, and one error with a hint of its own that together hold `parts`.
    #[track_caller]
    fn fails(&mut self, expected: i32, parts: &[&str]) {
        let Outcome {
            code,
            stdout,
            stderr,
        } = self.outcome();
        assert_eq!((code, stdout.as_str()), (Some(expected), ""), "{stderr}");
        assert_has(explained_error(&stderr), parts);
    }
}

/// The one error in what llmjob printed, which must have a hint of its own.
#[track_caller]
fn explained_error(stderr: &str) -> &str {
    let count = |start| {
        stderr
            .lines()
            .filter(|line| line.starts_with(start))
            .count()
    };
    assert_eq!(
        (count("error: "), count("hint: "), count(LAST_RESORT)),
        (1, 1, 0),
        "{stderr}"
    );
    &stderr[stderr.find("error: ").unwrap()..]
}

#[test]
#[should_panic = "not foreseen"]
fn an_error_without_a_hint_of_its_own_fails_a_test() {
    let printer = include_str!("../../../src/cli/printer.rs");
    let (_, hint) = printer.split_once("const LAST_RESORT: &str =").unwrap();
    explained_error(&format!(
        "error: it broke\nhint: {}",
        hint.split('"').nth(1).unwrap()
    ));
}

impl Run for Command {
    fn outcome(&mut self) -> Outcome {
        let output = self.stdin(Stdio::null()).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Outcome {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

pub struct World {
    pub cluster: Cluster,
    pub env: Vec<(String, String)>,
    /// What `serve` is told of the target.
    pub target: String,
    folder: tempfile::TempDir,
}

impl World {
    /// A machine with no cluster, no GPU and no engine, on which `stand-in` is on PATH.
    pub fn local() -> Self {
        let folder = tempfile::Builder::new()
            .prefix("llmjob-test-")
            .permissions(fs::Permissions::from_mode(0o755))
            .tempdir_in("/tmp")
            .unwrap();
        let mut world = Self {
            cluster: Cluster::None,
            env: Vec::new(),
            target: "--on local".into(),
            folder,
        };
        for name in ["home", "state", "bin", "notes"] {
            fs::create_dir(world.path(name)).unwrap();
        }
        fs::set_permissions(world.path("notes"), fs::Permissions::from_mode(0o777)).unwrap();
        world.install(&example("stand-in"), "stand-in");
        world.set("HOME", &world.path("home"));
        world.set("LLMJOB_HOME", &world.path("state"));
        world.set("PATH", &format!("{}:/usr/bin:/bin", world.path("bin")));
        for name in ENGINE_ORIGINS {
            world.set(name, "http://127.0.0.1:9");
        }
        world
    }

    /// With this machine's own way to the hub and to conda-forge.
    pub fn online(mut self) -> Self {
        self.env.retain(|(name, _)| name != "CONDA_CHANNEL_ALIAS");
        let is_route = |name: &str| {
            name.to_lowercase().ends_with("_proxy")
                || ["HF_ENDPOINT", "CONDA_CHANNEL_ALIAS"].contains(&name)
        };
        self.env
            .extend(std::env::vars().filter(|(name, _)| is_route(name)));
        self
    }

    /// Makes every command run on this machine, as if it had these GPUs.
    pub fn with_gpus(&self, vendor: &str, more: &str) {
        self.configure(&format!(
            "default = 'p'\n[profiles.p]\non = 'local'\ngpu-vendor = '{vendor}'\n{more}"
        ));
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder.path().display())
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.env.push((name.into(), value.into()));
    }

    /// Puts a program where every user and host of this world finds it.
    pub fn install(&self, program: &Path, name: &str) {
        link_or_copy(program, &self.path(&format!("bin/{name}")));
    }

    /// Puts a real engine on PATH: `llamacpp` or `ollama`.
    pub fn provide(&self, engine: &str) {
        let name = if engine == "ollama" {
            engine
        } else {
            "llama-server"
        };
        std::os::unix::fs::symlink(
            testbed(&format!("{engine}/bin/{name}")),
            self.path(&format!("bin/{name}")),
        )
        .unwrap();
    }

    /// Builds `tests/stand_in/NAME.c`, and returns the value for `LD_PRELOAD`.
    pub fn preload(&self, name: &str) -> String {
        let source = repository(&format!("tests/stand_in/{name}.c"));
        let library = self.path(&format!("bin/{name}.so"));
        Command::new("cc")
            .args(["-shared", "-fPIC", &source, "-o", &library, "-ldl"])
            .ok();
        library
    }

    /// Builds a stub of NVIDIA's library, which lists the one GPU `Stub 2`. `LD_LIBRARY_PATH` must then name `bin`.
    pub fn install_gpu_driver(&self) {
        let source = repository("tests/stand_in/nvml.c");
        let library = self.path("bin/libnvidia-ml.so.1");
        Command::new("cc")
            .args([
                "-shared",
                "-fPIC",
                "-DFIRST=2",
                "-DCOUNT=1",
                &source,
                "-o",
                &library,
            ])
            .ok();
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = PathBuf::from(self.path(name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        self.read(name)
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub fn configure(&self, toml: &str) {
        fs::write(self.path("state/config.toml"), toml).unwrap();
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        let certificates = std::env::vars().filter(|(name, _)| name.starts_with("SSL_CERT"));
        command
            .env_clear()
            .envs(certificates)
            .envs(self.env.clone())
            .current_dir(self.path("home"));
        command
    }

    /// llmjob, with arguments as a shell would split them.
    pub fn llmjob(&self, line: &str) -> Command {
        let mut command = self.command(LLMJOB);
        command.args(shlex::split(line).unwrap());
        command
    }

    /// The arguments that serve the stand-in engine, as the model and endpoint `m`, on this world's target.
    pub fn stand_in(&self, options: &str) -> String {
        let port = if options.contains("--port") {
            ""
        } else {
            "--port auto"
        };
        format!(
            "m --command 'stand-in --port {{port}}' --env NOTES={} {} {port} {options}",
            self.path("notes"),
            self.target
        )
    }

    /// Serves the stand-in in the background, and returns its URL.
    pub fn serve(&self, options: &str) -> String {
        self.llmjob(&format!("serve --detach {}", self.stand_in(options)))
            .ok()
    }

    /// Serves models on this machine in the background, and returns the URL.
    #[track_caller]
    pub fn serve_models(&self, line: &str) -> String {
        self.llmjob(&format!("serve {line} --port auto --detach"))
            .ok()
    }

    /// Starts llmjob in the foreground.
    pub fn spawn(&self, line: &str) -> Foreground {
        let log = tempfile::NamedTempFile::new_in(self.path(""))
            .unwrap()
            .keep()
            .unwrap();
        Foreground {
            child: self
                .llmjob(line)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(log.0)
                .spawn()
                .unwrap(),
            log: log.1,
        }
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.llmjob("status --json").outcome().stdout).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for(&self, state: &str) -> Value {
        wait_for(state, || {
            let status = self.status();
            assert!(
                status["state"] != "ended" || state == "ended",
                "it ended: {status:#}"
            );
            (status["state"] == state).then_some(status)
        })
    }

    /// Waits until the endpoint's `count`th job is ready.
    #[track_caller]
    pub fn wait_for_job(&self, count: usize) -> Value {
        wait_for("another job", || {
            Some(self.wait_for("ready"))
                .filter(|status| status["jobs"][count - 1]["ready_at"].is_string())
        })
    }

    pub fn supervisor_log(&self) -> String {
        self.llmjob("logs --supervisor").ok()
    }

    pub fn kill_supervisor(&self) {
        let pid = self.status()["pid"].as_u64().unwrap();
        signal(pid, Signal::KILL);
        wait_until("the supervisor's death", || !is_alive(pid));
    }

    /// The lines that stand-in engines have noted under this name.
    pub fn notes(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(&format!("notes/{name}")))
            .unwrap_or_default()
            .lines()
            .map(Into::into)
            .collect()
    }

    /// The pids and command lines of the processes on this machine that descend from this world's commands.
    pub fn processes(&self) -> Vec<(u64, String)> {
        let mark = format!("LLMJOB_HOME={}\0", self.path("state"));
        let read = |pid: u64, file| {
            String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default())
                .into_owned()
        };
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|pid| read(*pid, "environ").contains(&mark))
            .map(|pid| (pid, read(pid, "cmdline").replace('\0', " ")))
            .collect()
    }

    /// Kills the processes of this world, here or in its Slurm cluster, whose command lines pass `which`.
    #[track_caller]
    pub fn kill(&self, signal_name: &str, which: impl Fn(&str) -> bool) {
        let chosen = |all: Vec<(u64, String)>| {
            all.into_iter()
                .filter(|(_, line)| which(line))
                .map(|(pid, _)| pid.to_string())
                .collect::<Vec<_>>()
        };
        let here = chosen(self.processes());
        let there = chosen(self.cluster.processes());
        assert!(here.len() + there.len() > 0, "there is no such process");
        for pid in here.iter() {
            drop(Command::new("kill").args([signal_name, pid]).outcome());
        }
        for pid in there.iter() {
            drop(
                self.cluster
                    .on("login root", &format!("kill {signal_name} {pid}"))
                    .outcome(),
            );
        }
    }

    /// Checks that the scheduler holds no job, and that no process is left.
    #[track_caller]
    pub fn assert_released(&self) {
        assert_eq!(self.cluster.jobs(), "");
        wait_until("every process to exit", || {
            self.processes().is_empty() && self.cluster.processes().is_empty()
        });
    }

    /// Waits for the end, and checks its reason and that nothing at all is left. Returns the status.
    #[track_caller]
    pub fn assert_ended(&self, reason: &str) -> Value {
        let status = self.wait_for("ended");
        assert_eq!(status["end_reason"], reason, "{status:#}");
        self.assert_released();
        // Another test may have been given the same port for a while.
        let address = http::address(status["url"].as_str().unwrap());
        wait_until("the port to close", || {
            std::net::TcpStream::connect(address).is_err()
        });
        status
    }

    pub fn python(&self, script: &str, url: &str) -> Command {
        let mut command = Command::new(testbed("python/bin/python"));
        command
            .arg(repository(script))
            .env("OPENAI_BASE_URL", url)
            .env("OPENAI_API_KEY", "none")
            .env("no_proxy", "*");
        command
    }

    /// Checks that the SDK chats and streams with the first model, and embeds with any others.
    pub fn assert_sdk_works(&self, url: &str) {
        let output = self
            .python("examples/client.py", &url.replace("127.0.0.1", "localhost"))
            .ok();
        assert_sdk_output(&output);
        let models = self.status()["models"].as_array().unwrap().len();
        assert_eq!(output.matches(" dimensions").count(), models - 1);
    }

    /// Does `meanwhile` while eight SDK clients stream without pause, and checks that they lose nothing.
    pub fn under_load(&self, url: &str, exact: bool, meanwhile: impl FnOnce()) {
        let mut command = self.python("tests/sdk/load.py", url);
        let mut clients = command
            .args(exact.then_some("exact"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(clients.stdout.take().unwrap()).lines();
        lines.next().unwrap().unwrap();
        meanwhile();
        assert!(clients.wait().unwrap().success());
        let summary: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
        println!("{summary}");
        assert!(
            summary["faults"] == json!([]) && summary["whole"].as_u64() >= Some(8),
            "{summary}"
        );
    }
}

#[track_caller]
pub fn assert_sdk_output(output: &str) {
    assert_has(output, &["Paris", "Monday"]);
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for command in ["status", "logs", "logs --supervisor"] {
                let printed = self.llmjob(command).outcome().stdout;
                let lines: Vec<_> = printed.lines().collect();
                eprintln!("{}\n", lines[lines.len().saturating_sub(45)..].join("\n"));
            }
        }
        // vLLM's workers write their titles over their environment, and are known only by their folder.
        let is_in_home = |pid: &u64| {
            fs::read_link(format!("/proc/{pid}/cwd"))
                .is_ok_and(|folder| folder == Path::new(&self.path("home")))
        };
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        for pid in self
            .processes()
            .into_iter()
            .map(|(pid, _)| pid)
            .chain(pids.filter(is_in_home))
        {
            signal(pid, Signal::KILL);
        }
    }
}

pub struct Foreground {
    pub child: Child,
    log: PathBuf,
}

impl Foreground {
    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn signal(&self, which: Signal) {
        signal(self.child.id().into(), which);
    }

    #[track_caller]
    pub fn exits(&mut self, code: i32, parts: &[&str]) {
        let status = wait_for("llmjob to exit", || self.child.try_wait().unwrap());
        assert_eq!(status.code(), Some(code), "{}", self.stderr());
        let stderr = self.stderr();
        if code != 0 {
            explained_error(&stderr);
        }
        assert_has(&stderr, parts);
    }
}

impl Drop for Foreground {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
