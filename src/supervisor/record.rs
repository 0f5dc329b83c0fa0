//! What is known of an endpoint, as its supervisor and other commands hold it. `saved` has its form on disk.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::placement::layout::{JobRequest, Layout};
use super::planner::{Job, Planner};
use super::saved::{self, v2};
use crate::config::{DesiredState, PoolSpec};
use crate::error::{Error, Result};
use crate::link::tls::Keys;
use crate::os;
use crate::os::process::Process;
use crate::scheduler::{Submission, Target};
use crate::types::options::Options;
use crate::types::status::{State, Status};
use crate::types::{Identity, JobId, JobRef, PoolId};

/// Of the locator and the secrets.
pub(super) const SIDE_FILE_VERSION: u32 = 1;

#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub desired: DesiredState,
    /// What was first asked for, if it has been changed since.
    pub first_desired: Option<DesiredState>,
    pub supervisor: Option<Process>,
    pub port: u16,
    /// Where it takes the connections that a laptop passes on.
    pub forwarding_port: Option<u16>,
    /// Its models are in the order of those in `desired`.
    pub status: Status,
    /// `None` until the target has been prepared.
    pub plan: Option<Plan>,
    /// Why it failed, if it did.
    pub error: Option<Error>,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub layout: Layout,
    pub planner: Planner,
    /// For each job, how many lines of its log have been copied here.
    pub logged: BTreeMap<JobId, u64>,
}

/// One of an endpoint's jobs, with all that it takes to ask a scheduler about it.
#[derive(Clone, Debug)]
pub(super) struct JobAddress {
    pub id: JobId,
    pub pool: PoolId,
    pub job: JobRef,
}

/// Where an endpoint's jobs are. It is saved apart from the state, so that they can be released if that is lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Locator {
    version: u32,
    pub pools: BTreeMap<PoolId, PoolSpec>,
    /// Starts the name of each job. `None` until one could be submitted.
    pub stem: Option<String>,
    pub supervisor: Option<Process>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Secrets {
    version: u32,
    pub api_key: String,
    pub link: Keys,
}

impl Record {
    pub(super) fn new(desired: DesiredState) -> Self {
        Self {
            status: Status::of_new(&desired),
            desired,
            first_desired: None,
            supervisor: None,
            port: 0,
            forwarding_port: None,
            plan: None,
            error: None,
        }
    }

    /// All that can still be said of an endpoint whose state is lost.
    pub(super) fn in_place_of_damaged(name: String, target: Target) -> Self {
        let mut record = Self::new(DesiredState::new(
            name,
            target,
            Vec::new(),
            &Options::default(),
        ));
        record
            .status
            .warnings
            .push("its state was damaged, so its jobs and their cost are not known".into());
        record
    }

    pub fn has_ended(&self) -> bool {
        self.status.state == State::Ended
    }

    /// Whether a supervisor has it, as of when it was read.
    pub fn is_supervised(&self) -> bool {
        !matches!(self.status.state, State::Ended | State::Detached)
    }

    pub fn check_supervised(&self) -> Result<()> {
        if self.is_supervised() {
            return Ok(());
        }
        let name = &self.desired.name;
        let problem = format!(
            "{name} is {}, so nothing answers at its URL",
            self.status.state
        );
        let hint = if self.has_ended() {
            "serve it again".into()
        } else {
            format!("run `llmjob attach {name}`")
        };
        Err(Error::new(problem).with_hint(hint))
    }

    pub fn is_meant_by(&self, desired: &DesiredState) -> bool {
        desired.means(&self.desired, self.first_desired.as_ref())
    }
}

impl Plan {
    pub(super) fn address_of(&self, job: &Job) -> JobAddress {
        let name = self.layout.job_name(job.id);
        JobAddress {
            id: job.id,
            pool: job.pool,
            job: JobRef {
                name,
                id: job.scheduler_id.clone(),
            },
        }
    }

    /// The jobs that are not known to have ended.
    pub(super) fn live_jobs(&self) -> Vec<JobAddress> {
        let live = self.planner.jobs().filter(|job| !job.has_ended());
        live.map(|job| self.address_of(job)).collect()
    }

    pub(super) fn time_min(&self, desired: &DesiredState) -> Option<Duration> {
        let load_time = self
            .planner
            .load_time()
            .unwrap_or(self.layout.likely_load_time());
        desired
            .lifetime()
            .time_min(self.planner.policy().renews, load_time)
    }

    /// `None` if the job's chain is no longer wanted.
    pub(super) fn submission(
        &self,
        desired: &DesiredState,
        identity: &Identity,
        job: &Job,
    ) -> Option<Submission> {
        let request = JobRequest {
            id: job.id,
            chain: job.chain,
            resources: job.resources.clone(),
            walltime: job.walltime,
            time_min: self.time_min(desired),
            queue_timeout: self.planner.policy().queue_timeout,
        };
        self.layout.submission(desired, identity, request)
    }
}

impl Locator {
    pub fn of(record: &Record) -> Self {
        Self {
            version: SIDE_FILE_VERSION,
            pools: record
                .desired
                .pools
                .iter()
                .map(|(id, pool)| (*id, pool.for_reaching()))
                .collect(),
            stem: record.plan.as_ref().map(|plan| plan.layout.stem.clone()),
            supervisor: record.supervisor.clone(),
        }
    }
}

impl Secrets {
    pub(super) fn generate() -> Result<Self> {
        let api_key = match os::var("LLMJOB_API_KEY") {
            Some(key) => key,
            None => format!("llmjob-{}", os::random_hex(24)?),
        };
        Ok(Self {
            version: SIDE_FILE_VERSION,
            api_key,
            link: Keys::generate()?,
        })
    }
}

impl From<v2::State> for Record {
    fn from(state: v2::State) -> Self {
        let plan = |plan: v2::Plan| Plan {
            layout: plan.layout,
            planner: plan.planner.into(),
            logged: plan.logged,
        };
        Self {
            desired: state.desired,
            first_desired: state.first_desired,
            supervisor: state.supervisor,
            port: state.port,
            forwarding_port: state.forwarding_port,
            status: state.status,
            plan: state.plan.map(plan),
            error: state.error,
        }
    }
}

impl From<Record> for v2::State {
    fn from(record: Record) -> Self {
        let plan = |plan: Plan| v2::Plan {
            layout: plan.layout,
            planner: (&plan.planner).into(),
            logged: plan.logged,
        };
        Self {
            version: saved::VERSION,
            desired: record.desired,
            first_desired: record.first_desired,
            supervisor: record.supervisor,
            port: record.port,
            forwarding_port: record.forwarding_port,
            status: record.status,
            plan: record.plan.map(plan),
            error: record.error,
        }
    }
}
