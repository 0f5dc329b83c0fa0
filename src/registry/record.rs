//! Questions about an endpoint's record, and the two small files that are saved beside it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::saved::{self, Phase, Record};
use crate::config::{DesiredState, PoolSpec};
use crate::error::{Error, Result};
use crate::link::tls::Keys;
use crate::os;
use crate::os::process::Process;
use crate::scheduler::Target;
use crate::types::status::{State, Status};
use crate::types::{JobId, JobRef, PoolId};

/// Format version of the locator and secrets files.
pub(super) const SIDE_FILE_VERSION: u32 = 1;

/// One of an endpoint's jobs, with all that it takes to ask a scheduler about it.
#[derive(Clone, Debug)]
pub(crate) struct JobAddress {
    pub id: JobId,
    pub pool: PoolId,
    pub job: JobRef,
}

/// Where an endpoint's jobs are. It is saved apart from the state, so that they can be released if that is lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Locator {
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
    pub fn new(desired: DesiredState) -> Self {
        Self {
            version: saved::VERSION,
            conditions: BTreeMap::new(),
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
    pub fn in_place_of_damaged(name: String, target: Target) -> Self {
        let mut record = Self::new(DesiredState::empty(name, target));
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
            format!("`llmjob restart {name}` serves it again")
        } else {
            format!("run `llmjob attach {name}`")
        };
        Err(Error::new(problem).with_hint(hint))
    }

    pub fn is_meant_by(&self, desired: &DesiredState) -> bool {
        desired.means(&self.desired, self.first_desired.as_ref())
    }

    /// The jobs that are not known to have ended.
    pub fn live_jobs(&self) -> Vec<JobAddress> {
        let Some(plan) = &self.plan else {
            return Vec::new();
        };
        let live = plan
            .planner
            .jobs
            .iter()
            .filter(|job| !matches!(job.phase, Phase::Ended { .. }));
        live.map(|job| JobAddress {
            id: job.id,
            pool: job.pool,
            job: JobRef {
                name: plan.layout.job_name(job.id),
                id: job.scheduler_id.clone(),
            },
        })
        .collect()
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
    pub fn generate() -> Result<Self> {
        Self::with_key(match os::var("LLMJOB_API_KEY") {
            Some(key) => key,
            None => format!("llmjob-{}", os::random_hex(24)?),
        })
    }

    pub fn with_key(api_key: String) -> Result<Self> {
        Ok(Self {
            version: SIDE_FILE_VERSION,
            api_key,
            link: Keys::generate()?,
        })
    }
}
