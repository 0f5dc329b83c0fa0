//! What can be known of an endpoint from outside: its status, and the events of its life.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::units::Span;
use crate::error::Error;

/// Takes the events of some work as they happen.
pub(crate) type EventSink<'a> = &'a (dyn Fn(Event) + Send + Sync);

/// The name under which the owner's own requests are counted.
pub(crate) const OWNER: &str = "owner";

/// What an engine that does not tell its slots is taken to have, for sizing a batch and for scaling.
pub(crate) const ASSUMED_SLOTS: usize = 8;

/// What an endpoint is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// No job is running yet. Requests are held.
    #[default]
    Queued,
    /// A job is loading its models. Requests are held.
    Loading,
    /// Every model has a replica that serves.
    Ready,
    /// The GPUs have been given back, and the next request gets new ones.
    Idle,
    /// The link to the job is down. The job is untouched, and requests are held.
    Reconnecting,
    /// Requests in flight are finishing, and jobs are being released.
    Draining,
    /// It has no supervisor. Its jobs wait for one for `--linger`.
    Detached,
    /// Every job is gone.
    Ended,
}

/// Why an endpoint ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum EndReason {
    /// Its owner stopped it.
    Stopped,
    /// The batch that it was started for has a result for every row.
    Finished,
    /// Its `--time` or `--for` ran out.
    Walltime,
    /// Someone cancelled its job.
    Cancelled,
    /// The scheduler gave its GPUs to another job.
    Preempted,
    /// Its `--budget` is spent.
    Budget,
    /// Its job waited in vain for a supervisor.
    Abandoned,
    /// Something went wrong.
    Failed,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for EndReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Something that happened to an endpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// Its state changed, or what there is to say about it did.
    Changed(Change),
    /// A transfer is under way.
    #[non_exhaustive]
    Transfer {
        /// What is being moved.
        what: String,
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// A choice that was made for the user, or a step that takes time.
    Note(String),
    /// Something that the user may want to act on.
    Warning(String),
}

/// One step in an endpoint's history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// When it happened.
    pub at: Timestamp,
    /// The state from then on.
    pub state: State,
    /// For people to read.
    pub detail: String,
}

/// An endpoint at one moment, as `llmjob status --json` prints it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// The endpoint's name.
    pub name: String,
    /// What it is doing.
    pub state: State,
    /// The state, for people to read.
    pub detail: String,
    /// Where its jobs run.
    pub target: String,
    /// The base URL for OpenAI clients.
    pub url: String,
    /// The supervisor's process id, while there is one.
    pub pid: Option<u32>,
    /// The machine that its supervisor runs on, or last ran on.
    pub host: Option<String>,
    /// The base URL on that machine, if it is another than this one.
    pub remote_url: Option<String>,
    /// That of the times in its texts: a name such as `Europe/Helsinki`, or else an offset such as `+02:00`.
    pub time_zone: Option<String>,
    /// When it will end, as far as is known.
    pub ends_at: Option<Timestamp>,
    /// Whether a change that was accepted has yet to take its full effect.
    pub changing: bool,
    /// Set once it has ended.
    pub end_reason: Option<EndReason>,
    /// The GPU-hours that its jobs have held.
    pub gpu_hours: f64,
    /// Those of them in which there was a request to work on.
    pub busy_gpu_hours: f64,
    /// The part of the GPU-hours without one, loading included, from 0 to 1.
    pub idle_share: Option<f64>,
    /// The hours that its jobs have run, times their nodes.
    pub node_hours: f64,
    /// The node-hours times the partition's multiplier, where that is known.
    pub charge: Option<f64>,
    /// What its owner may want to act on.
    pub warnings: Vec<String>,
    /// All its traffic, with that of models which have been removed, and requests that named no model of its.
    #[serde(skip_serializing_if = "Counts::is_empty")]
    pub counts: Counts,
    /// What it serves.
    pub models: Vec<ModelStatus>,
    /// If its models take turns: the one that is served now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<String>,
    /// The batches that run on it, and the latest that have finished.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub batches: Vec<BatchStatus>,
    /// Who has used it how much: its owner, and then each person who has a key or had one.
    pub keys: Vec<KeyStatus>,
    /// Oldest first.
    pub jobs: Vec<JobStatus>,
    /// Oldest first. Of a very long life, the start and the latest part.
    pub history: Vec<Change>,
}

impl Status {
    /// The URL without its `/v1`, which is the dashboard's.
    pub fn origin(&self) -> &str {
        self.url.trim_end_matches("/v1")
    }

    /// Whether it serves, or would on demand, and every change has taken effect.
    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready | State::Idle) && !self.changing
    }

    /// The traffic of all its keys. That of its models, where it was saved without keys.
    pub(crate) fn totals(&self) -> Counts {
        let mut all: Vec<_> = self.keys.iter().map(|key| &key.counts).collect();
        if all.is_empty() {
            all.extend(self.models.iter().map(|model| &model.counts));
        }
        Counts {
            requests: all.iter().map(|counts| counts.requests).sum(),
            errors: all.iter().map(|counts| counts.errors).sum(),
            recoveries: all.iter().map(|counts| counts.recoveries).sum(),
            tokens_in: all.iter().map(|counts| counts.tokens_in).sum(),
            tokens_out: all.iter().map(|counts| counts.tokens_out).sum(),
            queued: all.iter().map(|counts| counts.queued).sum(),
            in_flight: all.iter().map(|counts| counts.in_flight).sum(),
            first_token_seconds: None,
        }
    }

    /// The model that is meant by this name, or else the first that may chat.
    pub(crate) fn chat_model(&self, name: Option<&str>) -> Result<&ModelStatus, Error> {
        let chats = |model: &&ModelStatus| model.task.is_none_or(|task| task == Task::Chat);
        let Some(name) = name else {
            let error = Error::new(format!("{} has no model that chats", self.name));
            let is_served =
                |model: &&ModelStatus| self.turn.as_ref().is_none_or(|turn| *turn == model.name);
            let found = self.models.iter().filter(is_served).find(chats);
            return found
                .ok_or(error.with_hint("serve a chat model, or add one with `llmjob set --add`"));
        };
        let found = self.models.iter().find(|model| model.answers_to(name));
        found.ok_or_else(|| {
            super::unknown(
                "model",
                name,
                self.models.iter().flat_map(ModelStatus::names),
            )
        })
    }

    /// The model that a client should ask for, if it has no wish of its own.
    pub(crate) fn usual_model(&self) -> Option<&str> {
        self.turn
            .as_deref()
            .or(self.models.first().map(|model| model.name.as_str()))
    }

    /// Says so, if a batch at its present rate needs more time than the endpoint has.
    pub(crate) fn overrun_warning(&self, batch: &BatchStatus, now: Timestamp) -> Option<String> {
        let needed = Duration::from_secs(batch.seconds_left.filter(|_| batch.is_rate_steady)?);
        let left = Duration::try_from(self.ends_at?.duration_since(now)).unwrap_or_default();
        let in_minutes =
            |length: Duration| Span(Duration::from_secs(length.as_secs().next_multiple_of(60)));
        (needed > left).then(|| {
            format!(
                "at its rate so far, the batch needs {} more and the endpoint has {}: `llmjob set {} --for {}` would see it through",
                in_minutes(needed),
                Span(Duration::from_secs(left.as_secs())),
                self.name,
                in_minutes(needed + needed / 4),
            )
        })
    }

    /// When the endpoint was started, which tells it from others of its name.
    pub(crate) fn started_at(&self) -> Option<Timestamp> {
        self.history.first().map(|change| change.at)
    }

    /// The error for an endpoint that ended in good order, but too soon.
    pub(crate) fn ended_before(&self, what: &str) -> Error {
        let hint = match self.end_reason {
            Some(EndReason::Walltime) => "ask for more --time, or for --for",
            Some(EndReason::Budget) => "raise --budget",
            _ => "run the command again when you want to go on",
        };
        Error::new(format!("the endpoint ended before {what}"))
            .because(&self.detail)
            .with_hint(hint)
    }
}

/// One model, with what a methods section needs. What no engine has reported yet is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ModelStatus {
    /// What clients ask for.
    pub name: String,
    /// The names of its LoRA adapters, which clients may ask for too.
    pub adapters: Vec<String>,
    /// What it is for.
    pub task: Option<Task>,
    /// Where it came from.
    pub source: Option<String>,
    /// As `--engine` names it.
    pub engine: Option<String>,
    /// As the engine gives it.
    pub engine_version: Option<String>,
    /// The engine's command line.
    pub engine_arguments: Vec<String>,
    /// The weights, on the target.
    pub path: Option<PathBuf>,
    /// The SHA-256 of the weights, or of their first part.
    pub digest: Option<String>,
    /// For a file or folder of the user's own: it changes when that is written again, and is known before any digest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stamp: Option<String>,
    /// The same for each adapter, by its name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub adapter_stamps: BTreeMap<String, String>,
    /// Tokens for each request.
    pub context: Option<u32>,
    /// Whether it can choose among tools.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub takes_tools: Option<bool>,
    /// Whether it takes pictures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sees: Option<bool>,
    /// Requests that each replica serves at once.
    pub parallel: Option<u32>,
    /// The cache of each replica, if its requests share one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<PromptCache>,
    /// Replicas that serve now.
    pub replicas: usize,
    /// Its traffic.
    pub counts: Counts,
}

impl ModelStatus {
    /// Its own, and its adapters'.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name)
            .chain(&self.adapters)
            .map(String::as_str)
    }

    pub(crate) fn answers_to(&self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }
}

/// The memory in which an engine keeps the tokens of all its requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PromptCache {
    /// How many it holds.
    pub tokens: u32,
    /// How many are set aside for a request that puts no limit on its answer.
    pub open_ended_tokens: u32,
    /// Whether requests that run at the same time share the tokens that they start with.
    pub is_pooled: bool,
}

/// How far one batch has come. A table has a request for each row, question, model and sample.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct BatchStatus {
    /// Its output's file name, or its id in the Batch API.
    pub name: String,
    /// The requests that have an answer.
    pub done: u64,
    /// Those whose result is an error.
    pub failed: u64,
    /// Those that have no result yet. It has finished when this is 0.
    pub left: u64,
    /// At its rate so far.
    pub seconds_left: Option<u64>,
    /// Whether it has run for long enough to rely on that rate.
    pub is_rate_steady: bool,
    /// The tokens that no engine had to compute in this run: they were cached, or an equal request had been answered.
    pub tokens_saved: u64,
    /// The models for which it has requests that it has yet to send.
    pub has_more_for: Vec<String>,
}

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Task {
    /// It answers messages.
    Chat,
    /// It carries text on, as a base model does.
    Completion,
    /// It turns text into vectors.
    Embedding,
    /// It scores documents against a query.
    Reranking,
    /// It writes down the speech in a recording.
    Transcription,
}

/// One person's key, and its traffic.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct KeyStatus {
    /// The person's, or `owner`.
    pub name: String,
    /// `None` for the owner's, and for one that has been removed.
    pub created_at: Option<Timestamp>,
    /// The most requests that are served at once. Further ones wait.
    pub max_in_flight: Option<u32>,
    /// Whether only its counts are left.
    pub removed: bool,
    /// Since the endpoint started.
    pub counts: Counts,
}

/// What the gateway has counted for one model, or for one key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Counts {
    /// Inference requests.
    pub requests: u64,
    /// Those that ended in an error.
    pub errors: u64,
    /// Breaks in streams that were resumed, and did not fail later.
    pub recoveries: u64,
    /// Prompt tokens, as the engines report them.
    pub tokens_in: u64,
    /// Generated tokens, as the engines report them. Of a stream that was cut short, its events with text.
    pub tokens_out: u64,
    /// Requests that wait now.
    pub queued: usize,
    /// Requests being served now.
    pub in_flight: usize,
    /// The mean delay from a request's arrival to its stream's first event.
    pub first_token_seconds: Option<f64>,
}

impl Counts {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// One job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct JobStatus {
    /// The scheduler's id, once it is known.
    pub id: Option<String>,
    /// The name that it was submitted under.
    pub name: String,
    /// Which of the endpoint's targets it is on.
    pub target: String,
    /// How far it has come.
    pub state: JobStage,
    /// Why it waits, or why it ended.
    pub reason: Option<String>,
    /// Where it runs: the first of its `nodes`.
    pub node: Option<String>,
    /// All the nodes that it has.
    pub nodes: Vec<String>,
    /// The GPUs that it is charged for.
    pub gpus: u32,
    /// Their name, as the driver gives it.
    pub gpu: Option<String>,
    /// What an hour of it is charged as, where that is known.
    pub hourly_charge: Option<f64>,
    /// When it was submitted.
    pub submitted_at: Timestamp,
    /// When it got its GPUs.
    pub started_at: Option<Timestamp>,
    /// When its models first served.
    pub ready_at: Option<Timestamp>,
    /// When it will end, or did.
    pub ends_at: Option<Timestamp>,
    /// What it uses now, while its link is up.
    pub usage: Option<Usage>,
}

/// How far a job has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum JobStage {
    /// It waits for its GPUs, or to be submitted.
    Queued,
    /// It holds its GPUs.
    Running,
    /// The scheduler is taking it down.
    Ending,
    /// It is gone.
    Ended,
    /// No endpoint of this machine has a record of it.
    #[default]
    Unknown,
}

impl fmt::Display for JobStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What one job uses. What cannot be read is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// Its own GPUs, and no others of the node's.
    pub gpus: Vec<GpuUsage>,
    /// In cores.
    pub cpu: Option<f64>,
    /// In bytes.
    pub memory: Option<u64>,
    /// In bytes.
    pub memory_limit: Option<u64>,
    /// Bytes of the node's own disk.
    pub disk: Option<u64>,
    /// In bytes.
    pub disk_limit: Option<u64>,
    /// In bytes a second. Only a pod has a network of its own to measure.
    pub network_in: Option<f64>,
    /// In bytes a second.
    pub network_out: Option<f64>,
    /// For a job of several nodes: what it uses on each, by rank. The other figures are then their sums.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<Usage>,
    /// Which node this is, for one of those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

impl Usage {
    /// What the job uses on each of its nodes, even if it has only one.
    pub fn by_node(&self) -> &[Self] {
        if self.nodes.is_empty() {
            std::slice::from_ref(self)
        } else {
            &self.nodes
        }
    }

    /// The GPUs of the sum are numbered on from one node to the next. A sum is unknown if any of its parts is.
    pub(crate) fn of_nodes(nodes: Vec<Self>) -> Self {
        let mut gpus: Vec<GpuUsage> = Vec::new();
        for node in &nodes {
            let first = gpus.last().map_or(0, |gpu| gpu.index + 1);
            gpus.extend(node.gpus.iter().map(|gpu| GpuUsage {
                index: first + gpu.index,
                ..gpu.clone()
            }));
        }
        Self {
            gpus,
            cpu: nodes.iter().map(|node| node.cpu).sum(),
            memory: nodes.iter().map(|node| node.memory).sum(),
            memory_limit: nodes.iter().map(|node| node.memory_limit).sum(),
            disk: nodes.iter().map(|node| node.disk).sum(),
            disk_limit: nodes.iter().map(|node| node.disk_limit).sum(),
            network_in: nodes.iter().map(|node| node.network_in).sum(),
            network_out: nodes.iter().map(|node| node.network_out).sum(),
            nodes,
            node: None,
        }
    }
}

/// One GPU. What cannot be read is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GpuUsage {
    /// As the driver gives it.
    pub name: String,
    /// Its number in the job.
    pub index: u32,
    /// Its number on the node.
    pub node_index: Option<u32>,
    /// In percent.
    pub utilisation: Option<f64>,
    /// Bytes that anyone uses.
    pub memory_used: Option<u64>,
    /// In bytes.
    pub memory_total: Option<u64>,
    /// Bytes that this job's processes use.
    pub memory_ours: Option<u64>,
    /// In watts.
    pub power: Option<f64>,
    /// In degrees Celsius.
    pub temperature: Option<f64>,
}

/// A job's id without the cluster's name, which Slurm may add after a semicolon.
pub(crate) fn shown_id(id: &str) -> &str {
    id.split(';').next().unwrap_or(id)
}
