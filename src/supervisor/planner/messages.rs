//! What goes into the planner, and what comes out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::models::ReplicaOutcome;
use super::outcome::Outcome;
use crate::error::Error;
use crate::scheduler::{Observation, Submitted};
use crate::types::{Ending, JobId, ModelId};

#[derive(Clone, Debug)]
pub(crate) enum Input {
    Submitted {
        job: JobId,
        outcome: Submitted,
    },
    /// The answer to [`Action::Observe`]. A failed query says nothing about any job.
    Observed(BTreeMap<JobId, Observation>),
    Reported {
        job: JobId,
        report: AgentReport,
    },
    LinkLost(JobId),
    /// The site refuses every way of connecting to the job.
    Unreachable {
        job: JobId,
        error: Error,
    },
    /// The answer to [`Action::Limit`], if it has failed.
    LimitRefused(JobId),
    /// When the scheduler expects that a new job would start.
    Forecast(Timestamp),
    /// A repair or a download has failed. `models` are those that it was to place or to fetch.
    RepairFailed {
        models: BTreeSet<ModelId>,
        error: Error,
    },
    LoginRefused(Error),
    /// The supervisor has not run for a while: its machine slept, or its process was suspended.
    Woke,
    /// The batch that the endpoint was for is complete.
    Finish,
    Stop {
        force: bool,
    },
}

/// What the planner needs of an agent's report.
#[derive(Clone, Debug)]
pub(crate) struct AgentReport {
    pub node: String,
    /// Whether all the replicas that it should run serve.
    pub is_ready: bool,
    /// The generation of the replicas that it was last given.
    pub generation: u32,
    /// Whether earlier replicas are still finishing their requests.
    pub is_draining: bool,
    pub replicas: Vec<ReplicaOutcome>,
    pub elapsed: Duration,
    pub time_left: Option<Duration>,
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    Submit(JobId),
    Observe(Vec<JobId>),
    Cancel(JobId),
    /// Send the job's agent the replicas that its chain has now.
    Assign(JobId),
    /// Tell the job's agent that it has only this long.
    Shorten {
        job: JobId,
        time_left: Duration,
    },
    /// Have the scheduler lower the job's time limit.
    Limit {
        job: JobId,
        walltime: Duration,
    },
    /// Ask when a job like this one would start.
    Forecast(JobId),
    /// Every job is gone.
    Finish(Outcome),
    /// Leave the endpoint detached, with its jobs as they are.
    GiveUp(GiveUp),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum GiveUp {
    /// The endpoint was to stop, and the scheduler has not confirmed that its jobs are gone.
    StopUnconfirmed,
    LoginRefused(Error),
}
