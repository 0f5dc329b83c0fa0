//! What a supervisor tells an agent to do. Times are lengths, since the two machines' clocks may differ.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::ReplicaId;
use super::reference::Reference;
use super::store::StoreSettings;
use super::units::Pair;

/// The version of everything that two llmjob processes say to each other. A job that speaks another is replaced.
pub(crate) const PROTOCOL: u32 = 3;

/// Set by the job's script before its set-up lines, which spend walltime too. In seconds since 1970.
pub(crate) const STARTED_VARIABLE: &str = "LLMJOB_STARTED";

/// Set by the script of a job that may have been given less time than it asked for. In seconds since 1970.
pub(crate) const ENDS_VARIABLE: &str = "LLMJOB_ENDS";
/// In a job of several nodes, set by its script: which of them this is, counted from 0.
pub(crate) const RANK_VARIABLE: &str = "LLMJOB_RANK";
/// Set where the nodes share no folder: their host names, with `{}` for the rank.
pub(crate) const NODE_NAMES_VARIABLE: &str = "LLMJOB_NODE_NAMES";

/// What a binary prints to show that it can be this release's relay and agent.
pub(crate) fn greeting() -> String {
    format!("llmjob protocol {PROTOCOL}")
}

/// Everything that a job is to do. It holds keys, so it travels in an owner-only file or a Secret.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub protocol: u32,
    pub endpoint: String,
    pub identity: Identity,
    pub walltime: Option<Duration>,
    pub linger: Duration,
    pub listen: Listen,
    pub store: StoreSettings,
    /// Whether the store is on the node's own disk, and goes with the job.
    pub store_is_scratch: bool,
    /// Whether the job has a network and process ids of its own.
    pub is_in_container: bool,
    /// The GPUs that it may use, where no scheduler names them.
    pub gpu_ids: Vec<String>,
    /// The memory of each, for where the driver does not tell.
    pub gpu_memory: Option<u64>,
    pub nodes: Nodes,
    /// What it starts with. The supervisor may send another set at any time.
    pub replicas: ReplicaSet,
}

impl Orders {
    /// For a job that runs no engine, and only shows that a target works.
    pub fn for_trial(identity: Identity, listen: Listen, length: Duration) -> Self {
        Self {
            protocol: PROTOCOL,
            endpoint: "doctor".into(),
            identity,
            walltime: Some(length),
            linger: length,
            listen,
            store: StoreSettings::default(),
            store_is_scratch: false,
            is_in_container: false,
            gpu_ids: Vec::new(),
            gpu_memory: None,
            nodes: Nodes {
                count: 1,
                interface: None,
                join_timeout: length,
            },
            replicas: ReplicaSet::default(),
        }
    }
}

/// A job's nodes, and how they work together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Nodes {
    pub count: u32,
    /// For the engines' traffic. Otherwise it is the one by which the nodes reach each other.
    pub interface: Option<String>,
    /// How long those that have started wait for the rest.
    pub join_timeout: Duration,
}

/// One side's key and certificate, and the other side's certificate, in PEM.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub key: String,
    pub certificate: String,
    pub peer: String,
}

/// Where the agent accepts links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Listen {
    UnixSocket,
    AnyPort,
    Loopback(u16),
}

/// The replicas that an agent should run. It heeds a set only if its generation is later than the last one's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplicaSet {
    pub generation: u32,
    pub specs: Vec<ReplicaSpec>,
    /// If models take turns: the one that comes next. Its files are read ahead while these serve.
    pub next: Option<Box<ReplicaSpec>>,
}

impl ReplicaSet {
    /// The positions of the GPUs that the replicas use. A job without replicas looks at its first.
    pub fn gpu_positions(&self) -> Vec<usize> {
        if self.specs.is_empty() {
            return vec![0];
        }
        let positions: BTreeSet<_> = self
            .specs
            .iter()
            .flat_map(|spec| spec.gpus.iter().copied())
            .collect();
        positions.into_iter().collect()
    }
}

/// One replica of one model. What is `None` is settled on the node, where the GPUs can be seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplicaSpec {
    pub id: ReplicaId,
    /// The name that clients ask for.
    pub model: String,
    /// `None` for an engine that brings its own weights.
    pub reference: Option<Reference>,
    pub adapters: Vec<AdapterSpec>,
    /// Whether the code that comes with the model may run.
    pub trusts_code: bool,
    /// The commit of its repository at which the user has trusted that code.
    pub revision: Option<String>,
    /// Keys in the model's files that it is served without.
    pub ignored_settings: Vec<String>,
    pub engine: Option<String>,
    pub engine_version: Option<String>,
    /// The engine's executable, or the whole line of a user's command.
    pub program: Option<String>,
    /// An Apptainer image to run the engine in.
    pub image: Option<String>,
    pub args: Vec<String>,
    pub env: Vec<Pair>,
    /// It runs on this many of the job's nodes, from the first on.
    pub nodes: u32,
    /// Positions among the job's GPUs, which are the same on each node.
    pub gpus: Vec<usize>,
    /// Its part of their memory, from 0 to 1.
    pub share: f64,
    pub threads: Option<u32>,
    /// The user's own, which it never gets less than.
    pub context: Option<u32>,
    pub parallel: Option<u32>,
    pub advised_context: Option<u32>,
    pub preferred_context: Option<u32>,
    /// What a model that joined a running group starts with.
    pub planned_context: Option<u32>,
    pub planned_parallel: Option<u32>,
    pub allow_cpu: bool,
    /// Whether a model that writes text is to give vectors too.
    pub embeddings: bool,
    pub isolation: Isolation,
    pub stall: Duration,
    /// Whether the job is to go on without it, should it never become ready.
    pub is_optional: bool,
}

/// A LoRA adapter on a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AdapterSpec {
    /// The name that clients ask for.
    pub name: String,
    pub reference: Reference,
}

/// What to do with an engine that can only listen on an open port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Isolation {
    /// Give it a private network, or refuse.
    Required,
    /// Give it a private network where the system allows one. This is for brief work on public files.
    Preferred,
    Off,
}
