//! Version 2 of `state.json`.
//!
//! The planner's jobs and chains have types of their own here, since it knows more of them than is saved. The rest is
//! plain data that is saved as it is: a test reads a file of this version, and fails if any of it would be lost or spelt
//! otherwise.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config::DesiredState;
use crate::error::Error;
use crate::os::clock::Reading;
use crate::os::process::Process;
use crate::registry::layout::Layout;
use crate::scheduler::{Cause, Grant};
use crate::types::status::{EndReason, Status};
use crate::types::{ChainId, Ending, JobId, ModelId, PoolId, Resources};

pub(crate) const VERSION: u32 = 2;

/// All that is known of an endpoint, as its supervisor saves it and other commands read it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub version: u32,
    pub desired: DesiredState,
    /// What was first asked for, if it has been changed since.
    pub first_desired: Option<DesiredState>,
    pub supervisor: Option<Process>,
    pub port: u16,
    /// Where it takes the connections that a laptop passes on.
    #[serde(default)]
    pub forwarding_port: Option<u16>,
    pub status: Status,
    /// Those of the status's warnings that can cease to be true.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub conditions: BTreeMap<Condition, String>,
    /// `None` until the target has been prepared.
    pub plan: Option<Plan>,
    /// Why it failed, if it did.
    pub error: Option<Error>,
}

#[derive(Copy, PartialEq, Eq, PartialOrd, Ord, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Condition {
    TimeNearlyUp,
    BudgetTooSmall,
    LongIdle,
    NoNextJob,
    BatchOverruns,
    /// The owner's latest change was accepted, and then had to be taken back in part.
    ChangeUndone,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub layout: Layout,
    pub planner: Planner,
    /// For each job, how many lines of its log have been copied here.
    pub logged: BTreeMap<JobId, u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Planner {
    pub policy: Policy,
    pub chains: BTreeMap<ChainId, Chain>,
    pub jobs: Vec<Job>,
    pub ends_by: Option<Timestamp>,
    /// The pool that won the last race, and the first job of the next.
    pub leader: Option<PoolId>,
    pub first_racing_job: JobId,
    pub is_asleep: bool,
    pub active_at: Timestamp,
    pub amended_at: Option<Timestamp>,
    pub stop: Option<Stop>,
    pub forecast: Duration,
    pub forecast_at: Timestamp,
    pub clock: Clock,
}

/// What the user asked for, and the target's terms.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Policy {
    pub walltime: Option<Duration>,
    /// Whether a job that runs out or is lost gets a successor.
    pub renews: bool,
    /// The endpoint's life, from when it is first ready.
    pub keep_for: Option<Duration>,
    pub idle: Option<Duration>,
    pub queue_timeout: Option<Duration>,
    /// In GPU-seconds.
    pub budget: Option<u64>,
    pub time_step: Duration,
    pub poll_floor: Duration,
    /// Whether a job that waits is seldom asked about, since its start is noticed in another way.
    pub spares_queries: bool,
    /// The pools whose jobs are plain processes, known by their process ids.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unscheduled_pools: BTreeSet<PoolId>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Clock {
    pub latest: Timestamp,
    /// The machine's clocks at that time.
    pub reading: Option<Reading>,
    /// In state that was saved without a reading: how far the planner's time was ahead of the wall clock.
    pub setback: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Chain {
    pub pool: PoolId,
    pub resources: Resources,
    pub gpus: u32,
    pub models: BTreeSet<ModelId>,
    pub is_on_demand: bool,
    pub is_elastic: bool,
    pub generation: u32,
    pub resized_at: u32,
    pub is_resting: bool,
    pub is_retired: bool,
    pub closed: Option<Outcome>,
    pub failures: u32,
    pub setbacks: u32,
    pub not_before: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    pub id: JobId,
    pub chain: ChainId,
    pub pool: PoolId,
    pub scheduler_id: Option<String>,
    pub protocol: u32,
    pub resources: Resources,
    pub generation: u32,
    pub walltime: Option<Duration>,
    pub cut_by_budget: bool,
    pub gpus: u32,
    pub earlier_gpu_seconds: f64,
    pub phase: Phase,
    pub release: Option<Release>,
    pub ending: Option<Ending>,
    pub nodes: Vec<String>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ready_at: Option<Timestamp>,
    pub seen_at: Timestamp,
    pub grant: Option<Grant>,
    pub unsent_since: Option<Timestamp>,
    pub requeued_after: Option<Duration>,
    pub watched_until: Option<Timestamp>,
    pub unseen: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Submitting,
    Unsent {
        error: Error,
        retry_at: Timestamp,
    },
    Unconfirmed {
        error: Error,
        since: Timestamp,
        misses: u32,
    },
    Queued {
        reason: String,
        expected: Option<Timestamp>,
    },
    Running {
        was_reached: bool,
        ends_at: Option<Timestamp>,
        due_at: Option<Timestamp>,
    },
    Ending,
    Ended {
        at: Timestamp,
        cause: Cause,
        ran: Duration,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Release {
    /// Requests in flight may finish until then.
    pub drain_until: Timestamp,
    pub cancelled_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stop {
    pub outcome: Outcome,
    pub give_up_at: Timestamp,
}

/// How an endpoint, or one of its chains, has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub reason: EndReason,
    pub detail: String,
    /// Set unless the end was orderly.
    pub error: Option<Error>,
}

impl Record {
    /// Whether all that it refers to is there.
    pub(super) fn is_sound(&self) -> bool {
        let Some(Plan {
            layout, planner, ..
        }) = &self.plan
        else {
            return !self.desired.pools.is_empty();
        };
        let has_its_place = |job: &Job| {
            planner.chains.contains_key(&job.chain) && layout.pools.contains_key(&job.pool)
        };
        layout.is_sound()
            && layout.pools.keys().eq(self.desired.pools.keys())
            && layout
                .chains
                .keys()
                .all(|chain| planner.chains.contains_key(chain))
            && planner.jobs.iter().all(has_its_place)
    }
}
