//! Every option, once: this struct is both the command line's flags and a profile's keys.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::units::{Gpus, Pair, Port, Replicas, Size, Span};
use crate::error::{Context, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum EngineKind {
    Llamacpp,
    Ollama,
    Vllm,
    Command,
}

impl EngineKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Llamacpp => "llamacpp",
            Self::Ollama => "ollama",
            Self::Vllm => "vllm",
            Self::Command => "command",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Vendor {
    Nvidia,
    Amd,
    Apple,
}

const ENGINE: &str = "Engine";
const RESOURCES: &str = "Resources";
const TIME: &str = "Time";
const HTTP: &str = "Endpoint";
const SLURM: &str = "Slurm";
const KUBERNETES: &str = "Kubernetes";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct Options {
    /// Where to run: local, ssh:HOST, slurm, slurm:HOST, k8s, k8s:CONTEXT, or a profile
    #[arg(long, value_name = "TARGET")]
    pub on: Option<String>,
    /// What to call the endpoint [default: from the first model]
    #[arg(long)]
    pub name: Option<String>,
    /// Where models live on the target [default: under $WORK or $SCRATCH, else $HOME]
    #[arg(long, value_name = "DIR")]
    pub store: Option<String>,
    /// Start an engine even on a login node
    #[arg(long)]
    pub force: bool,

    /// The port on this machine, or `auto` [default: 11434]
    #[arg(long, value_name = "N|auto", help_heading = HTTP)]
    pub port: Option<Port>,
    /// The address to listen on. Off loopback, every client needs the key [default: 127.0.0.1 and ::1]
    #[arg(long, value_name = "ADDR", help_heading = HTTP)]
    pub bind: Option<IpAddr>,
    /// Accept this name in the Host header
    #[arg(long, value_name = "HOST", help_heading = HTTP)]
    pub allow_host: Vec<String>,
    /// Accept requests from web pages of this origin
    #[arg(long, value_name = "ORIGIN", help_heading = HTTP)]
    pub allow_origin: Vec<String>,
    /// How long a request is held while nothing can serve it [default: 9m]
    #[arg(long, value_name = "T", help_heading = HTTP)]
    pub wait: Option<Span>,
    /// End a broken stream with an error, instead of continuing it elsewhere
    #[arg(long, help_heading = HTTP)]
    pub no_recover: bool,

    /// The inference server [default: one that is installed, llama.cpp first]
    #[arg(long, help_heading = ENGINE)]
    pub engine: Option<EngineKind>,
    /// Any OpenAI-compatible server, with {port} where its port goes
    #[arg(long, value_name = "'PROG ... {port}'", help_heading = ENGINE)]
    pub command: Option<String>,
    /// One more argument for the engine
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = ENGINE)]
    pub engine_arg: Vec<String>,
    /// A variable in the engine's environment
    #[arg(long, value_name = "K=V", help_heading = ENGINE)]
    pub env: Vec<Pair>,
    /// Tokens of context for each request [default: chosen to fill the GPU]
    #[arg(long, value_name = "N", help_heading = ENGINE)]
    pub context: Option<u32>,
    /// Requests that one engine serves at once [default: chosen to fill the GPU]
    #[arg(long, value_name = "N", help_heading = ENGINE)]
    pub parallel: Option<u32>,
    /// Serve even if the model did not land wholly on the GPUs
    #[arg(long, help_heading = ENGINE)]
    pub allow_cpu: bool,
    /// Run the engine on a loopback port that other users of the node can reach
    #[arg(long, help_heading = ENGINE)]
    pub no_isolate: bool,
    /// Never install an engine
    #[arg(long, help_heading = ENGINE)]
    pub no_install: bool,

    /// Copies of each model; a range follows the queue [default: 1, or what fills a whole node]
    #[arg(long, value_name = "N|MIN..MAX", help_heading = RESOURCES)]
    pub replicas: Option<Replicas>,
    /// GPUs for each replica; 0 serves from the CPU [default: what the model needs]
    #[arg(long, value_name = "[TYPE:]N", help_heading = RESOURCES)]
    pub gpus: Option<Gpus>,
    /// CPUs for each replica [default: 4 for each GPU]
    #[arg(long, value_name = "N", help_heading = RESOURCES)]
    pub cpus: Option<u32>,
    /// Memory for each replica [default: the weights plus 4G]
    #[arg(long, value_name = "SIZE", help_heading = RESOURCES)]
    pub mem: Option<Size>,
    /// Node-local disk for each replica
    #[arg(long, value_name = "SIZE", help_heading = RESOURCES)]
    pub disk: Option<Size>,
    /// Which GPUs to use, on local and ssh targets
    #[arg(long, value_name = "0,1", value_delimiter = ',', help_heading = RESOURCES)]
    pub gpu_ids: Vec<String>,

    /// The walltime of one job [default: 1h on a cluster, else none]
    #[arg(long, value_name = "T", help_heading = TIME)]
    pub time: Option<Span>,
    /// Keep the endpoint this long once it is ready, across as many jobs as it takes
    #[arg(long = "for", value_name = "T", help_heading = TIME)]
    #[serde(rename = "for")]
    pub keep_for: Option<Span>,
    /// Give the GPUs back after this long without requests; the next request gets new ones
    #[arg(long, value_name = "T", help_heading = TIME)]
    pub idle: Option<Span>,
    /// A hard cap on allocated GPU-hours
    #[arg(long, value_name = "GPU_HOURS", help_heading = TIME)]
    pub budget: Option<f64>,
    /// How long a job waits for a supervisor that has vanished [default: 15m]
    #[arg(long, value_name = "T", help_heading = TIME)]
    pub linger: Option<Span>,
    /// Give up on a job that has not started [default: never on Slurm, 24h on Kubernetes]
    #[arg(long, value_name = "T", help_heading = TIME)]
    pub queue_timeout: Option<Span>,
    /// Restart an engine that has work and makes no progress [default: 5m]
    #[arg(long, value_name = "T", help_heading = TIME)]
    pub stall: Option<Span>,

    /// The partition, or `auto` for the one that starts soonest [default: the site's, if it can serve]
    #[arg(short, long, help_heading = SLURM)]
    pub partition: Option<String>,
    /// The account to charge
    #[arg(short = 'A', long, help_heading = SLURM)]
    pub account: Option<String>,
    /// The quality of service
    #[arg(long, help_heading = SLURM)]
    pub qos: Option<String>,
    /// One more argument for sbatch
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = SLURM)]
    pub sbatch_arg: Vec<String>,
    /// Run in this allocation of yours, which is never cancelled
    #[arg(long, value_name = "N", help_heading = SLURM)]
    pub jobid: Option<u64>,

    /// The namespace [default: the context's]
    #[arg(long, help_heading = KUBERNETES)]
    pub namespace: Option<String>,
    /// The container image; on other targets, an Apptainer image that holds the engine
    #[arg(long, help_heading = KUBERNETES)]
    pub image: Option<String>,
    /// A label that the node must have
    #[arg(long, value_name = "K=V", help_heading = KUBERNETES)]
    pub node_selector: Vec<Pair>,
    /// The volume claim that holds the store, mounted at /models
    #[arg(long, value_name = "PVC", help_heading = KUBERNETES)]
    pub claim: Option<String>,

    // The rest describes a site, and stands only in profiles. See docs/configuration.md.
    #[arg(skip)]
    pub setup: Vec<String>,
    #[arg(skip)]
    pub agent: Option<String>,
    #[arg(skip)]
    pub engine_path: Option<String>,
    #[arg(skip)]
    pub model_dirs: Vec<String>,
    #[arg(skip)]
    pub gpu_vendor: Option<Vendor>,
    #[arg(skip)]
    pub gpu_memory: Option<Size>,
    #[arg(skip)]
    pub gpu_flag: Option<String>,
    #[arg(skip)]
    pub cpus_flag: Option<String>,
    #[arg(skip)]
    pub mem_flag: Option<String>,
    #[arg(skip)]
    pub node_gpus: Option<u32>,
    #[arg(skip)]
    pub charge: Option<f64>,
    #[arg(skip)]
    pub charges: Vec<Pair>,
    #[arg(skip)]
    pub poll: Option<Span>,
    #[arg(skip)]
    pub labels: Vec<Pair>,
    #[arg(skip)]
    pub tolerations: Vec<Value>,
    #[arg(skip)]
    pub pull_secrets: Vec<String>,
    #[arg(skip)]
    pub runtime_class: Option<String>,
    #[arg(skip)]
    pub pod_patch: Option<Value>,
}

impl Options {
    fn to_map(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(map)) => map,
            _ => Map::new(),
        }
    }

    /// The options that are set, by key.
    pub fn given(&self) -> Map<String, Value> {
        let unset = Self::default().to_map();
        self.to_map().into_iter().filter(|(key, value)| unset.get(key) != Some(value)).collect()
    }

    /// Sets one option by its key, in which `_` and `-` are alike. Lists grow; anything else is replaced.
    pub fn set(&mut self, key: &str, value: Value) -> Result<()> {
        let mut map = self.to_map();
        let Some(slot) = map.get_mut(&key.replace('_', "-")) else {
            return Err(super::unknown("key", key, map.keys().map(String::as_str)));
        };
        let text = |value: Value| if value.is_number() { value.to_string().into() } else { value };
        match (slot, value) {
            (Value::Array(list), Value::Array(more)) => list.extend(more.into_iter().map(text)),
            (Value::Array(list), Value::Object(table)) if key != "tolerations" => {
                let plain = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
                list.extend(table.into_iter().map(|(key, value)| format!("{key}={}", plain(value)).into()));
            }
            (Value::Array(list), one) => list.push(text(one)),
            (slot, value) => *slot = value,
        }
        // People quote numbers and leave names unquoted, so a value of the wrong kind is tried as the other.
        let read = |map: &Map<String, Value>| serde_json::from_value(map.clone().into());
        let first = read(&map);
        if let Some(slot) = map.get_mut(&key.replace('_', "-")) {
            *slot = slot.as_str().map_or_else(|| text(slot.clone()), |quoted| quoted.parse().unwrap_or(slot.clone()));
        }
        *self = first
            .or_else(|error| read(&map).map_err(|_| error))
            .map_err(|error| Error::usage(error).with_hint("`llmjob serve --help` describes each option"))
            .context(format!("`{key}` has a wrong value"))?;
        Ok(())
    }

    /// Lays `other` over these options.
    pub fn overlaid(mut self, other: &Self) -> Result<Self> {
        other.given().into_iter().try_for_each(|(key, value)| self.set(&key, value))?;
        Ok(self)
    }

    pub fn wait(&self) -> Duration {
        self.wait.map_or(Duration::from_secs(9 * 60), |span| span.0)
    }

    pub fn linger(&self) -> Duration {
        self.linger.map_or(Duration::from_secs(15 * 60), |span| span.0)
    }

    pub fn stall(&self) -> Duration {
        self.stall.map_or(Duration::from_secs(5 * 60), |span| span.0)
    }

    /// The least time between queries to the scheduler.
    pub fn poll(&self) -> Duration {
        self.poll.map_or(Duration::ZERO, |span| span.0)
    }

    /// Only what it takes to reach the target, and to find and price the jobs there. The rest may have gone stale, as
    /// when a claim has been deleted, and must not stand in the way.
    pub fn for_reaching(&self) -> Self {
        Self {
            agent: self.agent.clone(),
            namespace: self.namespace.clone(),
            jobid: self.jobid,
            sbatch_arg: self.sbatch_arg.clone(),
            poll: self.poll,
            node_gpus: self.node_gpus,
            charge: self.charge,
            charges: self.charges.clone(),
            ..Self::default()
        }
    }

    /// What an hour of one job costs in a partition, as the profile has it.
    pub fn charge_in(&self, partition: Option<&str>) -> Option<f64> {
        self.charges
            .iter()
            .rfind(|Pair(name, _)| Some(name.as_str()) == partition)
            .and_then(|pair| pair.1.parse().ok())
            .or(self.charge)
    }

    pub fn engine(&self) -> Option<EngineKind> {
        self.engine.or(self.command.as_ref().map(|_| EngineKind::Command))
    }

    /// Refuses values and combinations that cannot work on any target.
    pub fn check(&self) -> Result<()> {
        let refuse = |problem: &str, hint: &str| Err(Error::usage(problem).with_hint(hint));
        let spans = [("time", self.time), ("for", self.keep_for), ("idle", self.idle), ("stall", self.stall)];
        let spans = spans.into_iter().chain([("linger", self.linger), ("queue-timeout", self.queue_timeout)]);
        let counts = [("context", self.context), ("parallel", self.parallel), ("cpus", self.cpus)];
        let mut zeros = spans
            .map(|(flag, span)| (flag, span.is_some_and(|span| span.0.is_zero())))
            .chain(counts.map(|(flag, count)| (flag, count == Some(0))));
        if let Some((flag, _)) = zeros.find(|(_, zero)| *zero) {
            return refuse(&format!("--{flag} cannot be 0"), "leave it out to get the default");
        }
        if self.context.is_some_and(|tokens| tokens > 1 << 24) || self.parallel.is_some_and(|slots| slots > 256) {
            return refuse("--context or --parallel is beyond what engines accept", "the limits are 16777216 and 256");
        }
        if self.charges.iter().any(|pair| pair.1.parse::<f64>().is_err()) {
            return refuse("one of the profile's `charges` is not a number", "for example charges = { gpu = 1.7 }");
        }
        if self.budget.is_some_and(|hours| !(hours > 0.0 && hours < 1e9)) {
            return refuse("--budget must be a positive number of GPU-hours", "for example --budget 12.5");
        }
        if self.gpus.as_ref().is_some_and(|gpus| !self.gpu_ids.is_empty() && gpus.count as usize > self.gpu_ids.len()) {
            return refuse("--gpus asks for more GPUs than --gpu-ids names", "leave --gpus out, or name more GPUs");
        }
        let example = "for example --command 'python -m my_server --port {port}'";
        match (self.engine(), &self.command) {
            (Some(EngineKind::Command), None) => refuse("--engine command needs --command", example),
            (Some(EngineKind::Command), Some(line)) if !line.contains("{port}") => {
                refuse("--command does not say where the port goes", example)
            }
            (Some(EngineKind::Command), Some(line)) if shlex::split(line).is_none() => {
                refuse("--command has an unclosed quote", example)
            }
            (Some(EngineKind::Command), _) | (_, None) => Ok(()),
            _ => refuse("--command cannot go with another --engine", "leave --engine out"),
        }
    }
}
