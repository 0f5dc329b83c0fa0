//! The walltime that a job may have. Every job is charged its whole walltime until it has ended, for the GPUs that the
//! scheduler granted it, so the budget holds even if the supervisor dies.

use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::{Action, Outcome, Planner, since};
use crate::backend::Grant;
use crate::error::Error;
use crate::link::messages::{closing_time, walltime_to_serve};
use crate::supervisor::status::EndReason;
use crate::text::counted;

/// What the first job is allowed for loading, since `--for` counts from when it is ready.
const FIRST_LOAD: Duration = Duration::from_secs(600);
const LIMIT_AGAIN: Duration = Duration::from_secs(30);

pub(crate) struct Terms {
    pub walltime: Option<Duration>,
    /// Whether the budget made it shorter than was wanted.
    pub cut_by_budget: bool,
}

impl Planner {
    /// The walltime that would serve for the rest of the endpoint's life, within `--time`.
    pub(super) fn wanted_walltime(&self, now: Timestamp) -> Option<Duration> {
        let limit = self.policy.walltime?;
        let left = self.ends_by.map(|end| since(now, end));
        let needed = match (self.policy.keep_for, left) {
            (Some(length), None) => walltime_to_serve(length + FIRST_LOAD),
            (Some(_), Some(left)) => walltime_to_serve(left),
            (None, left) => left.unwrap_or(limit),
        };
        Some(Duration::from_secs(needed.as_secs_f64().ceil() as u64).min(limit))
    }

    /// The terms of a lane's next job, or why there is no next job.
    pub fn terms_for(&self, lane: usize, now: Timestamp) -> Result<Terms, Outcome> {
        let load_time = self.longest_lately(super::Job::load_time);
        if self.ends_by.is_some_and(|end| since(now, end) <= load_time) {
            return Err(Outcome::orderly(EndReason::Walltime, "its time is up"));
        }
        let wanted = Terms { walltime: self.wanted_walltime(now), cut_by_budget: false };
        let Some(budget) = self.policy.budget.filter(|_| self.lanes[lane].gpus > 0) else { return Ok(wanted) };

        // What is left is shared with the other lanes that are about to submit.
        let is_asking =
            |other: &usize| *other == lane || (self.lanes[*other].is_open() && self.kept_in(*other).is_empty());
        let gpus = (0..self.lanes.len()).filter(is_asking).map(|asking| self.lanes[asking].gpus).sum();
        let affordable = self.walltime_from(budget.saturating_sub(self.committed()), gpus);
        if wanted.walltime.is_some_and(|walltime| walltime <= affordable) {
            return Ok(wanted);
        }
        if affordable <= closing_time(affordable) + load_time {
            return Err(Outcome::orderly(EndReason::Budget, "the budget is spent"));
        }
        Ok(Terms { walltime: Some(affordable), cut_by_budget: true })
    }

    /// In GPU-seconds.
    fn committed(&self) -> u64 {
        self.jobs.iter().map(|job| job.commitment(self.policy.time_step)).sum()
    }

    /// The longest walltime, in the scheduler's steps, that costs no more than `gpu_seconds`.
    fn walltime_from(&self, gpu_seconds: u64, gpus: u32) -> Duration {
        let step = self.policy.time_step.as_secs().max(1);
        Duration::from_secs(gpu_seconds / u64::from(gpus.max(1)) / step * step)
    }

    /// The user's own arguments, or a site's plugin, may have changed what was asked for.
    pub(super) fn count_grant(&mut self, at: usize, grant: Grant, now: Timestamp) {
        let job = &mut self.jobs[at];
        job.grant = Some(grant);
        let Some(gpus) = grant.gpus.filter(|gpus| *gpus != job.gpus) else { return };
        info!(job = job.number, asked = job.gpus, granted = gpus, "counting the GPUs that were granted");
        job.gpus = gpus;
        self.lanes[job.lane].gpus = gpus;
        if let Some(budget) = self.policy.budget {
            self.fit_to_budget(at, budget, now);
        }
    }

    fn fit_to_budget(&mut self, at: usize, budget: u64, now: Timestamp) {
        let job = &self.jobs[at];
        let others = self.committed() - job.commitment(self.policy.time_step);
        let affordable = self.walltime_from(budget.saturating_sub(others), job.gpus);
        if job.walltime.is_some_and(|walltime| walltime <= affordable) {
            return;
        }
        if affordable <= closing_time(affordable) + job.held(now) {
            let error =
                Error::new(format!("the --budget does not cover the {} that the job got", counted(job.gpus, "GPU")))
                    .with_hint(
                        "raise it; or ask for GPUs with --gpus, and look for an --sbatch-arg that overrides that",
                    );
            return self.give_up(at, Outcome::bad(EndReason::Budget, error), now);
        }
        info!(job = job.number, walltime = ?affordable, reason = "the budget allows no more", "cutting the job short");
        let job = &mut self.jobs[at];
        job.walltime = Some(affordable);
        job.cut_by_budget = true;
    }

    /// Has the scheduler itself end each job within the time that the budget counts for it.
    pub(super) fn enforce_walltimes(&mut self, now: Timestamp) -> Vec<Action> {
        let mut actions = Vec::new();
        if self.policy.budget.is_none() {
            return actions;
        }
        for job in self.jobs.iter_mut().filter(|job| job.is_kept() && job.gpus > 0) {
            let (Some(grant), Some(walltime)) = (job.grant, job.walltime_in_steps(self.policy.time_step)) else {
                continue;
            };
            let is_too_long = grant.time_limit.is_none_or(|limit| limit > walltime);
            if is_too_long && job.limited_at.is_none_or(|at| since(at, now) >= LIMIT_AGAIN) {
                info!(job = job.number, granted = ?grant.time_limit, ?walltime, "lowering the time limit to the budget's");
                job.limited_at = Some(now);
                // Only a later query can tell whether that worked.
                job.grant = Some(Grant { time_limit: Some(walltime), ..grant });
                actions.push(Action::Limit { job: job.number, walltime });
            }
        }
        actions
    }
}
