//! What supervisor and agent tell each other. Times are lengths, since the two machines' clocks may differ.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::tls::Identity;
use crate::error::Error;
use crate::spec::units::Pair;
use crate::spec::{EngineKind, Model, Vendor};
use crate::store::Settings;
use crate::supervisor::status::Usage;

/// Everything that a job is to do. It holds keys, so it travels in an owner-only file or a Secret.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub protocol: u32,
    pub endpoint: String,
    pub identity: Identity,
    pub walltime: Option<Duration>,
    pub linger: Duration,
    pub listen: Listen,
    pub store: Settings,
    /// Whether the store is on the node's own disk, and goes with the job.
    pub store_is_scratch: bool,
    pub work: Work,
}

/// Where the agent accepts links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Listen {
    UnixSocket,
    AnyPort,
    Loopback(u16),
}

/// The engines of one job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Work {
    pub engines: Vec<EngineOrder>,
    pub stall: Duration,
    pub isolation: Isolation,
    pub allow_cpu: bool,
    /// The GPUs to use, where no scheduler names them.
    pub gpu_ids: Vec<String>,
    /// The memory of each, for where the driver does not tell.
    pub gpu_memory: Option<u64>,
    /// The command line of a `command` engine.
    pub command: Option<String>,
    /// An Apptainer image to run the engines in.
    pub image: Option<String>,
    pub args: Vec<String>,
    pub env: Vec<Pair>,
}

impl Work {
    /// The positions of the GPUs that its engines use; or, if it has no engines, of any that the job has.
    pub fn gpu_positions(&self) -> Vec<usize> {
        (0..self
            .engines
            .iter()
            .flat_map(|engine| &engine.gpus)
            .max()
            .map_or(usize::from(self.engines.is_empty()), |last| last + 1))
            .collect()
    }
}

/// What to do with an engine that can only listen on an open port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Isolation {
    /// Other users share the node: give it a private network, or refuse.
    #[default]
    Required,
    /// Give it a private network where the system allows one.
    Preferred,
    Off,
}

/// One replica of one model. What is `None` is settled on the node, where the GPUs can be seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct EngineOrder {
    pub model: Model,
    pub engine: Option<EngineKind>,
    pub program: Option<String>,
    /// Positions among the job's GPUs.
    pub gpus: Vec<usize>,
    /// Its part of their memory, from 0 to 1.
    pub share: f64,
    pub threads: Option<u32>,
    pub context: Option<u32>,
    pub parallel: Option<u32>,
}

/// One line of the stream that an agent sends its supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Update {
    Report(Report),
    Usage(Usage),
    /// A line of the job's log, and its number.
    Log(u64, String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub node: String,
    pub gpus: Vec<Gpu>,
    /// Whether engines can be given a private network. Only a job without engines finds out.
    pub can_isolate: bool,
    pub elapsed: Duration,
    pub time_left: Option<Duration>,
    /// In the order of [`Work::engines`].
    pub engines: Vec<EngineState>,
    /// Set once the agent has stopped taking requests.
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gpu {
    pub vendor: Vendor,
    pub name: String,
    pub memory: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum EngineState {
    Loading { detail: String },
    Ready(Serving),
}

/// An engine that has produced a token, and how it runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Serving {
    pub engine: String,
    pub version: Option<String>,
    pub arguments: Vec<String>,
    pub path: Option<PathBuf>,
    pub digest: Option<String>,
    pub context: Option<u32>,
    pub parallel: Option<u32>,
    /// Whether it carries on from a trailing assistant message, which lets a broken stream be continued.
    pub continues: bool,
    pub warnings: Vec<String>,
}

/// Why an agent ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Walltime,
    /// Only the scheduler knows whether this was a cancellation or a preemption.
    Signalled,
    Abandoned,
    Failed(Error),
    /// The agent itself was killed, and its reaper cleaned up.
    Died,
}

/// Leaves out an error's causes, which may quote the engine's output.
impl std::fmt::Display for Ending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Walltime => f.write_str("ended at its walltime"),
            Self::Signalled | Self::Died => f.write_str("ended by a signal"),
            Self::Abandoned => f.write_str("ended: no supervisor came back in time"),
            Self::Failed(error) => write!(f, "failed: {error}"),
        }
    }
}

/// What an agent leaves in its folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Epitaph {
    pub ending: Ending,
    pub ran: Duration,
}

/// Kept back from the walltime for stopping the engines.
pub(crate) const STOPPING_TIME: Duration = Duration::from_secs(3);
const LONGEST_DRAIN: Duration = Duration::from_secs(60);

/// How long before its end a job stops taking requests, so that those in flight can finish.
pub(crate) fn closing_time(walltime: Duration) -> Duration {
    (walltime / 5).min(LONGEST_DRAIN) + STOPPING_TIME
}

/// The walltime of a job that is to take requests for `length`.
pub(crate) fn walltime_to_serve(length: Duration) -> Duration {
    let busy = length + STOPPING_TIME;
    busy + (busy / 4).min(LONGEST_DRAIN)
}

/// The files in a job's folder.
pub(crate) mod file {
    pub const ORDERS: &str = "orders.json";
    pub const ADDRESS: &str = "address.json";
    pub const EPITAPH: &str = "end.json";
    pub const LOG: &str = "log";
    /// The supervisor is done with the job. If it starts after all, or again, it must exit at once.
    pub const CLOSED: &str = "closed";
}
