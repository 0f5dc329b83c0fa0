//! A simulated job as it really is, and as a scheduler and an agent would tell of it. Times are seconds.

use std::time::Duration;

use crate::error::Error;
use crate::scheduler::{Cause, Grant, JobState, Observation};
use crate::supervisor::planner::AgentReport;
use crate::types::{ChainId, Ending, JobId, STOPPING_TIME, closing_time};

pub const LINGER: u64 = 300;
/// Slurm's usual `MinJobAge`.
const PURGED_AFTER: u64 = 300;
/// The start of a job that is stuck.
pub const NEVER: u64 = u64::MAX / 2;

#[derive(Debug, Default)]
pub struct Real {
    pub id: JobId,
    pub chain: ChainId,
    /// That of the replicas which its agent runs.
    pub generation: u32,
    pub gpus: u32,
    /// By its agent's clock, and by the scheduler's.
    pub walltime: u64,
    pub time_limit: u64,
    /// A controller that timed out takes the job late.
    pub accepted: u64,
    pub start: u64,
    pub attended: u64,
    pub linked: bool,
    /// Its folder is closed, so it exits as it starts.
    pub is_withdrawn: bool,
    pub end: Option<(u64, Cause)>,
    /// How long the scheduler takes to clear it away.
    pub clearing_time: u64,
    /// It has ended by being requeued, and is in the queue until it is cancelled.
    pub has_copy_in_queue: bool,
}

impl Real {
    pub fn ran(&self, now: u64) -> u64 {
        self.end
            .as_ref()
            .map_or(now, |(at, _)| *at)
            .saturating_sub(self.start)
    }

    pub fn closes(&self) -> u64 {
        self.start + self.walltime
            - closing_time(Duration::from_secs(self.walltime))
                .as_secs()
                .min(self.walltime)
    }

    pub fn is_running(&self, now: u64) -> bool {
        self.end.is_none() && self.start <= now
    }

    /// Whether it holds GPUs, or could come to.
    pub fn is_a_cost(&self) -> bool {
        self.has_copy_in_queue || (self.end.is_none() && !self.is_withdrawn)
    }

    /// Ends it, if by now it would have ended by itself.
    pub fn run_until(&mut self, now: u64) {
        let endings = [
            (
                if self.is_withdrawn { self.start } else { NEVER },
                Cause::Unknown,
            ),
            (
                self.start
                    + self
                        .walltime
                        .saturating_sub(STOPPING_TIME.as_secs())
                        .min(self.time_limit),
                Cause::Walltime,
            ),
            (self.attended.max(self.start) + LINGER, Cause::Abandoned),
        ];
        if self.end.is_none() {
            self.end = endings
                .into_iter()
                .filter(|(at, _)| *at <= now)
                .min_by_key(|(at, _)| *at);
        }
    }

    pub fn report(&self, now: u64, load_time: u64) -> AgentReport {
        AgentReport {
            node: String::new(),
            is_ready: now >= self.start + load_time,
            generation: self.generation,
            is_draining: false,
            replicas: Vec::new(),
            elapsed: Duration::from_secs(now - self.start),
            time_left: Some(Duration::from_secs(self.start + self.walltime - now)),
            ending: (now >= self.closes()).then_some(Ending::Walltime),
        }
    }

    pub fn observation(&self, now: u64) -> Observation {
        let ran = Some(Duration::from_secs(self.ran(now)));
        let state = match self.end.clone() {
            _ if now < self.accepted => return absent(),
            // A job that ran has left its output. One that was cancelled in the queue has left nothing.
            Some((at, _)) if at < self.start && now > at + PURGED_AFTER => return absent(),
            Some((at, _)) if at >= self.start && now < at + self.clearing_time => JobState::Ending,
            Some(_) if self.has_copy_in_queue => JobState::Requeued { ran },
            Some((_, cause)) => JobState::Ended { cause, ran },
            None if self.start == NEVER => JobState::Stuck(Error::new("it is stuck")),
            None if now < self.start => JobState::Queued {
                reason: String::new(),
                expected: None,
            },
            None => {
                let time_left = Some(Duration::from_secs(self.start + self.time_limit - now));
                JobState::Running {
                    nodes: Vec::new(),
                    elapsed: ran,
                    time_left,
                    is_suspended: false,
                }
            }
        };
        let time_limit = Some(Duration::from_secs(self.time_limit));
        let grant = Grant {
            mem: None,
            gpus: Some(self.gpus),
            nodes: 1,
            time_limit,
            hourly_charge: None,
            is_tariff_known: false,
        };
        Observation {
            id: Some(self.id.to_string()),
            state,
            grant: Some(grant),
        }
    }
}

pub fn absent() -> Observation {
    Observation {
        id: None,
        state: JobState::Absent,
        grant: None,
    }
}
