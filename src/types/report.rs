//! What an agent tells its supervisor. Times are lengths, since the two machines' clocks may differ.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::ReplicaId;
use super::resources::Gpu;
use super::sampling::Sampling;
use super::status::Usage;
use crate::error::Error;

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
    /// That of the latest set of replicas that the agent was given.
    pub generation: u32,
    pub replicas: BTreeMap<ReplicaId, ReplicaState>,
    /// Set once the agent has stopped taking requests.
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ReplicaState {
    Loading {
        detail: String,
    },
    Ready(Box<Serving>),
    /// It is no longer wanted, and is finishing its requests.
    Draining,
    /// It was optional, and has been given up.
    Failed(Error),
}

/// An engine that has produced a token, and how it runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Serving {
    pub engine: String,
    pub version: Option<String>,
    pub arguments: Vec<String>,
    pub path: Option<PathBuf>,
    /// The commit of the hub's repository.
    pub revision: Option<String>,
    /// The name of its GGUF file, which tells the quantisation.
    pub file: Option<String>,
    pub digest: Option<String>,
    pub stamp: Option<String>,
    pub adapter_stamps: BTreeMap<String, String>,
    pub context: Option<u32>,
    pub parallel: Option<u32>,
    pub cache: Option<super::status::PromptCache>,
    /// Whether it carries on from a trailing assistant message, which lets a broken stream be continued.
    pub continues: bool,
    /// Whether it has a seed of its own for a request that gives none.
    pub is_seeded: bool,
    /// `None` for the user's command, whose requests are passed on as they are.
    pub abilities: Option<Abilities>,
    /// What it has been seen to do.
    pub task: Option<super::status::Task>,
    pub warnings: Vec<String>,
}

/// What a model can do on the engine that serves it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Abilities {
    pub chats: bool,
    /// Whether it gives vectors: it is made for that, or is served with `--embeddings`.
    pub embeds: bool,
    pub takes_tools: bool,
    pub sees: bool,
    pub takes_audio: bool,
    /// Whether it carries on from an answer's start that ends a chat.
    pub takes_prefill: bool,
    pub reasoning: Reasoning,
    /// Whether its sampler has the penalties, and typical sampling.
    pub has_penalties: bool,
    /// Whether it keeps responses for later requests to build on.
    pub keeps_responses: bool,
    /// Whether its own route for responses would give the model another prompt than a chat does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub misprompts_responses: bool,
    /// Whether its template refuses a system message after the first, or does not leave it in its place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub misplaces_late_system: bool,
    /// The model's own settings, with any that the user's arguments give the engine.
    pub sampling: Sampling,
}

/// The most that might be true, so that nothing is refused for what is not known.
impl Default for Abilities {
    fn default() -> Self {
        Self {
            chats: true,
            embeds: true,
            takes_tools: true,
            sees: true,
            takes_audio: true,
            takes_prefill: true,
            reasoning: Reasoning::OnOrOff,
            has_penalties: true,
            keeps_responses: true,
            misprompts_responses: false,
            misplaces_late_system: false,
            sampling: Sampling::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Reasoning {
    Never,
    Always,
    OnOrOff,
    /// It always does, for as long as `reasoning_effort` tells it to.
    ByEffort,
}

impl Reasoning {
    pub fn is_unavoidable(self) -> bool {
        matches!(self, Self::Always | Self::ByEffort)
    }

    /// By the variables that a Jinja template reads, and the way in which it opens the model's turn.
    pub fn of_template(template: &str) -> Self {
        let opening = template
            .rsplit_once("add_generation_prompt")
            .map_or("", |(_, rest)| rest);
        if template.contains("enable_thinking") {
            Self::OnOrOff
        } else if template.contains("reasoning_effort") {
            Self::ByEffort
        } else if opening.contains("<think>") && !opening.contains("</think>") {
            Self::Always
        } else {
            Self::Never
        }
    }
}

/// Why an agent ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Walltime,
    /// Only the scheduler knows whether this was a cancellation or a preemption.
    Signalled,
    Abandoned,
    Failed(Error),
    /// One of the job's nodes has gone, or never came.
    Lost(Error),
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
            Self::Failed(error) | Self::Lost(error) => write!(f, "failed: {error}"),
        }
    }
}

/// What an agent leaves in its folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ExitRecord {
    pub ending: Ending,
    pub ran: Duration,
    /// Whether it was another of the job's nodes that came to this end, and said so.
    #[serde(default)]
    pub is_second_hand: bool,
}
