//! The options that every endpoint has. Engines and schedulers declare their own.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use super::{Key, items_from_text, option_group};
use crate::types::resources::Vendor;
use crate::types::units::{Gpus, Pair, Port, Replicas, Size, Span, serde_as_text};

const DEFAULT_WAIT: Duration = Duration::from_secs(9 * 60);
const DEFAULT_TIME_MIN: Duration = Duration::from_secs(30 * 60);
const LOADS_IN_TIME_MIN: u32 = 4;
const DEFAULT_LINGER: Duration = Duration::from_secs(15 * 60);

option_group! {
    /// What any target has, whatever its scheduler.
    struct TargetOptions under "Target" {
        /// Where to run: local, ssh:HOST, slurm, slurm:HOST, k8s, k8s:CONTEXT, or a profile. Repeat it to queue at several, and take the first to start
        on: Option<String> = Key::flag("on", "TARGET"),
        /// Where models live on the target [default: under $WORK or $SCRATCH, else $HOME]
        store: Option<String> = Key::flag("store", "DIR"),
        /// Start an engine even on a login node
        force: bool = Key::switch("force"),
        /// Never install an engine
        no_install: bool = Key::switch("no-install"),
        /// Which GPUs to use, on local and ssh targets
        gpu_ids: Vec<String> = Key::flag("gpu-ids", "0,1").comma_separated(),
        /// Let an engine open the ports that it needs between its --nodes, which any user of the cluster can reach
        trust_network: bool = Key::switch("trust-network"),
        /// The network interface for an engine's traffic between its nodes
        interface: Option<String> = Key::site("interface"),
        /// How long the nodes of a job that have started wait for the rest
        join_timeout: Option<Span> = Key::site("join-timeout"),
        /// Shell lines that run on the login node and in the job
        setup: Vec<String> = Key::site("setup"),
        /// The path of llmjob on the target
        agent: Option<String> = Key::site("agent").for_reaching(),
        /// Where each job gets a folder, which its nodes must be able to write to
        job_dir: Option<String> = Key::site("job-dir").for_reaching(),
        /// The known site that this is, or `none`
        site: Option<String> = Key::site("site"),
        /// More files of known sites, on this machine
        site_files: Vec<String> = Key::site("site-files"),
        /// Read-only folders of models
        model_dirs: Vec<String> = Key::site("model-dirs"),
        /// Who makes the GPUs
        gpu_vendor: Option<Vendor> = Key::site("gpu-vendor"),
        /// One GPU's memory
        gpu_memory: Option<Size> = Key::site("gpu-memory"),
        /// The first number of the nodes' NVIDIA driver, such as 570, or of their ROCm, such as 6
        gpu_driver: Option<u32> = Key::site("gpu-driver"),
        /// GPUs on a node, where the scheduler does not say
        node_gpus: Option<u32> = Key::site("node-gpus").for_reaching(),
        /// The cost of a node-hour
        charge: Option<f64> = Key::site("charge").for_reaching(),
        /// The cost of a node-hour in each partition
        charges: Vec<Pair> = Key::site("charges").for_reaching(),
        /// The least time between queries to the scheduler
        poll: Option<Span> = Key::site("poll").for_reaching(),
    }
}

impl TargetOptions {
    pub fn poll(&self) -> Duration {
        self.poll.map_or(Duration::ZERO, |span| span.0)
    }

    /// What an hour of one job costs in a partition, as the profile has it.
    pub fn charge_in(&self, partition: Option<&str>) -> Option<f64> {
        let own = self
            .charges
            .iter()
            .rfind(|pair| Some(pair.key.as_str()) == partition);
        own.and_then(|pair| pair.value.parse().ok()).or(self.charge)
    }
}

option_group! {
    /// The endpoint's name, and its side that clients see.
    struct EndpointOptions under "Endpoint" {
        /// What to call the endpoint [default: from the first model]
        name: Option<String> = Key::flag("name", "NAME"),
        /// What to serve if the command names nothing
        models: Vec<String> = Key::site("models"),
        /// More targets to queue at
        also_on: Vec<String> = Key::site("also-on"),
        /// One model's own value of any option under Engine or Resources
        model_option: Vec<ModelSetting> = Key::flag("model-option", "NAME.KEY=VALUE"),
        /// The port on this machine, or `auto` [default: 11434]
        port: Option<Port> = Key::flag("port", "N|auto"),
        /// The address to listen on. Off loopback, every client needs the key [default: 127.0.0.1 and ::1]
        bind: Option<IpAddr> = Key::flag("bind", "ADDR"),
        /// Serve HTTPS, with a certificate that llmjob makes unless --tls-cert gives one [default: if --bind is off loopback]
        tls: Option<bool> = Key::switch("tls"),
        /// Serve HTTPS with this certificate: a PEM file on the supervisor's machine, with any chain after it
        tls_cert: Option<String> = Key::flag("tls-cert", "FILE"),
        /// That certificate's private key [default: in the same file]
        tls_key: Option<String> = Key::flag("tls-key", "FILE"),
        /// Accept this name in the Host header
        allow_host: Vec<String> = Key::flag("allow-host", "HOST"),
        /// Accept requests from web pages of this origin. A * stands for part of its host, as in vscode-webview://*
        allow_origin: Vec<String> = Key::flag("allow-origin", "ORIGIN"),
        /// How long a request is held while nothing can serve it [default: 9m]
        wait: Option<Span> = Key::flag("wait", "T"),
        /// A shell line to run on this machine when the endpoint first becomes ready, with the variables of `llmjob env`
        on_ready: Option<String> = Key::flag("on-ready", "CMD"),
        /// Warn of a request's field that the engine would ignore, instead of refusing the request
        lenient: bool = Key::switch("lenient"),
        /// Let people with different keys share the engine's cache, from whose speed one can confirm another's prompt
        share_cache: bool = Key::switch("share-cache"),
        /// End a broken stream with an error, instead of continuing it elsewhere
        no_recover: bool = Key::switch("no-recover"),
    }
}

impl EndpointOptions {
    pub fn uses_tls(&self) -> bool {
        self.tls == Some(true) || self.tls_cert.is_some()
    }

    /// Whether other machines can reach its port.
    pub fn is_public(&self) -> bool {
        self.bind.is_some_and(|ip| !ip.is_loopback())
    }

    pub fn wait(&self) -> Duration {
        self.wait.map_or(DEFAULT_WAIT, |span| span.0)
    }
}

option_group! {
    /// What a model's replicas run on. A model that has its own value of any of these shares no GPU with others.
    struct ResourceOptions under "Resources" {
        /// Copies of each model; a range follows the queue [default: 1, or what fills a whole node]
        replicas: Option<Replicas> = Key::flag("replicas", "N|MIN..MAX"),
        /// Nodes for each replica, on vLLM; --gpus, --cpus, --mem and --disk are then for each node [default: 1]
        nodes: Option<u32> = Key::flag("nodes", "N"),
        /// GPUs for each replica; 0 serves from the CPU [default: what the model needs]
        gpus: Option<Gpus> = Key::flag("gpus", "[TYPE:]N"),
        /// CPUs for each replica [default: 4 for each GPU]
        cpus: Option<u32> = Key::flag("cpus", "N"),
        /// Memory for each replica [default: the weights, 4G, and what the engine keeps]
        mem: Option<Size> = Key::flag("mem", "SIZE"),
        /// Node-local disk for each replica
        disk: Option<Size> = Key::flag("disk", "SIZE"),
    }
}

impl ResourceOptions {
    pub fn nodes(&self) -> u32 {
        self.nodes.unwrap_or(1)
    }
}

option_group! {
    /// How long the endpoint and its jobs last, and what they may cost.
    struct LifetimeOptions under "Time" {
        /// The walltime of one job [default: 1h on a cluster, else none]
        time: Option<Span> = Key::flag("time", "T"),
        /// The shortest job to accept, if Slurm can start it sooner; 0 for none [default: with --for, 30m or four loading times]
        time_min: Option<Span> = Key::flag("time-min", "T"),
        /// Keep the endpoint this long once it is ready, across as many jobs as it takes
        keep_for: Option<Span> = Key::flag("for", "T"),
        /// Give the GPUs back after this long without requests; the next request gets new ones
        idle: Option<Span> = Key::flag("idle", "T"),
        /// A hard cap on allocated GPU-hours
        budget: Option<f64> = Key::flag("budget", "GPU_HOURS"),
        /// How long a job waits for a supervisor that has vanished [default: 15m]
        linger: Option<Span> = Key::flag("linger", "T"),
        /// Give up on a job that has not started [default: never on Slurm, 24h on Kubernetes]
        queue_timeout: Option<Span> = Key::flag("queue-timeout", "T"),
    }
}

impl LifetimeOptions {
    pub fn budget_in_gpu_seconds(&self) -> Option<u64> {
        self.budget.map(|hours| (hours * 3600.0) as u64)
    }

    /// A job that is renewed can fill a gap in the schedule, if it serves for most of that time.
    pub fn time_min(&self, renews: bool, load_time: Duration) -> Option<Duration> {
        let usual = renews.then(|| DEFAULT_TIME_MIN.max(load_time * LOADS_IN_TIME_MIN));
        self.time_min
            .map(|span| span.0)
            .or(usual)
            .filter(|least| !least.is_zero())
    }

    pub fn linger(&self) -> Duration {
        self.linger.map_or(DEFAULT_LINGER, |span| span.0)
    }
}

/// `NAME.KEY=VALUE`: one model's own value of an option.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelSetting {
    /// The name that clients ask for.
    pub model: String,
    /// The option's.
    pub key: String,
    /// As its flag would take it.
    pub value: String,
}

serde_as_text!(ModelSetting);
items_from_text!(ModelSetting);

impl FromStr for ModelSetting {
    type Err = String;

    /// Names hold dots, and values may hold anything. So it is split at the first `=`, and then at the last `.`.
    fn from_str(text: &str) -> Result<Self, String> {
        let split = || {
            let (subject, value) = text.split_once('=')?;
            let (model, key) = subject
                .rsplit_once('.')
                .filter(|(model, _)| !model.is_empty())?;
            Some(Self {
                model: model.into(),
                key: key.replace('_', "-"),
                value: value.into(),
            })
        };
        split()
            .ok_or_else(|| format!("{text:?} is not NAME.KEY=VALUE, such as llama3.context=8192"))
    }
}

impl fmt::Display for ModelSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}={}", self.model, self.key, self.value)
    }
}
