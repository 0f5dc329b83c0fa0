//! The walltime that a job may have. Every job is charged its whole walltime until it has ended, for the GPUs that the
//! scheduler granted it, so the budget holds even if the supervisor dies.

use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::{Action, Job, Outcome, Planner, Terms, after, since};
use crate::error::{Error, Result};
use crate::scheduler::Grant;
use crate::text::counted;
use crate::types::status::EndReason;
use crate::types::{ChainId, JobId, Resources, closing_time, walltime_to_serve};

/// What the first job is allowed for loading, since `--for` counts from when it is ready.
const FIRST_LOAD: Duration = Duration::from_secs(600);
const LIMIT_AGAIN: Duration = Duration::from_secs(30);

/// Why a job with this grant could not serve.
fn shortfall(asked: &Resources, grant: Grant) -> Option<Error> {
    if asked.gpus.count > 0 && grant.gpus == Some(0) {
        return Some(Error::new("the scheduler has given the job no GPU").with_hint(
            "set `gpu-flag` in the profile to what the site's own example has; `llmjob gpus` shows where they are",
        ));
    }
    let (granted, least) = grant
        .mem
        .zip(asked.least_mem)
        .filter(|(granted, least)| granted < least)?;
    let problem = format!(
        "the scheduler has given the job {} of memory, and its models need {}",
        granted.rounded(),
        least.rounded()
    );
    Some(Error::new(problem).with_hint(
        "a site that takes no --mem gives memory by the CPU or the GPU: ask for more --cpus or --gpus",
    ))
}

impl Planner {
    /// The walltime that would serve for the rest of the endpoint's life, within `--time`.
    pub(super) fn wanted_walltime(&self, now: Timestamp) -> Option<Duration> {
        let limit = self.policy.walltime?;
        let needed = match (
            self.ends_by.map(|end| since(now, end)),
            self.policy.keep_for,
        ) {
            (Some(left), Some(_)) => walltime_to_serve(left),
            (Some(left), None) => left,
            (None, Some(length)) => walltime_to_serve(length + FIRST_LOAD),
            (None, None) => limit,
        };
        Some(Duration::from_secs(needed.as_secs_f64().ceil() as u64).min(limit))
    }

    /// The terms of a chain's next job, or why there is no next job.
    pub fn terms_for(&self, chain: ChainId, now: Timestamp) -> Result<Terms, Outcome> {
        let load_time = self.longest_lately(Job::load_time);
        if self.ends_by.is_some_and(|end| since(now, end) <= load_time) {
            return Err(Outcome::orderly(EndReason::Walltime, "its time is up"));
        }
        let wanted = Terms {
            walltime: self.wanted_walltime(now),
            cut_by_budget: false,
        };
        let has_gpus = self
            .chains
            .get(&chain)
            .is_some_and(|chain| chain.spec.gpus > 0);
        let Some(budget) = self.policy.budget.filter(|_| has_gpus) else {
            return Ok(wanted);
        };

        // What is left is shared with the other chains that are about to submit.
        let asking = self.chains.iter().filter(|(id, other)| {
            **id == chain || (other.is_open() && self.kept_in(**id).is_empty())
        });
        let gpus = asking.map(|(_, chain)| chain.spec.gpus).sum();
        let affordable = self.walltime_from(budget.saturating_sub(self.committed()), gpus);
        if wanted
            .walltime
            .is_some_and(|walltime| walltime <= affordable)
        {
            return Ok(wanted);
        }
        if affordable <= closing_time(affordable) + load_time {
            return Err(Outcome::orderly(EndReason::Budget, "the budget is spent"));
        }
        Ok(Terms {
            walltime: Some(affordable),
            cut_by_budget: true,
        })
    }

    /// When the budget will end an endpoint that `--for` would keep longer, if it goes on with the GPUs that it has.
    /// `None` also while that cannot be told: if it may idle, and while jobs come and go.
    pub fn budget_spent_at(&self) -> Option<Timestamp> {
        let budget = self
            .policy
            .budget
            .filter(|_| self.will_renew() && self.policy.idle.is_none())?;
        let jobs: Vec<_> = self.jobs().filter(|job| !job.has_ended()).collect();
        let is_settled =
            |job: &&Job| job.is_kept() && job.is_serving() && self.kept_in(job.chain).len() == 1;
        let gpus: u32 = jobs.iter().map(|job| job.gpus).sum();
        if gpus == 0 || !jobs.iter().all(is_settled) {
            return None;
        }
        let last_end = jobs.iter().filter_map(|job| job.ends_at()).max()?;
        let more = self.walltime_from(budget.saturating_sub(self.committed()), gpus);
        Some(after(last_end, more)).filter(|spent_at| Some(*spent_at) < self.ends_by)
    }

    /// In GPU-seconds.
    fn committed(&self) -> u64 {
        self.jobs()
            .map(|job| job.commitment(self.policy.time_step))
            .sum()
    }

    /// The longest walltime, in the scheduler's steps, that costs no more than `gpu_seconds`.
    fn walltime_from(&self, gpu_seconds: u64, gpus: u32) -> Duration {
        let step = self.policy.time_step.as_secs().max(1);
        Duration::from_secs(gpu_seconds / u64::from(gpus.max(1)) / step * step)
    }

    /// The user's own arguments, or a site's plugin, may have changed what was asked for.
    pub(super) fn count_grant(&mut self, id: JobId, grant: Grant, now: Timestamp) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        job.grant = Some(grant);
        if let Some(error) = shortfall(&job.resources, grant) {
            return self.give_up(id, Outcome::bad(EndReason::Failed, error), now);
        }
        let Some(gpus) = grant.gpus.filter(|gpus| *gpus != job.gpus) else {
            return;
        };
        info!(job = %id, asked = job.gpus, granted = gpus, "counting the GPUs that were granted");
        job.gpus = gpus;
        if let Some(chain) = self
            .chains
            .get_mut(&job.chain)
            .filter(|chain| !job.is_outdated(&chain.spec))
        {
            chain.spec.gpus = gpus;
        }
        let Some(budget) = self.policy.budget else {
            return;
        };
        let own = job.commitment(self.policy.time_step);
        let affordable = self.walltime_from(budget.saturating_sub(self.committed() - own), gpus);
        if !self.cut_short(id, affordable, now) {
            let error = Error::new(format!("the --budget does not cover the {} that the job got", counted(gpus, "GPU")))
                .with_hint("raise it; or ask for GPUs with --gpus, and look for an --sbatch-arg that overrides that");
            self.give_up(id, Outcome::bad(EndReason::Budget, error), now);
        }
    }

    /// Keeps a job within a walltime. Returns `false` if that would leave it no time to serve.
    fn cut_short(&mut self, id: JobId, affordable: Duration, now: Timestamp) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else {
            return true;
        };
        if job.walltime.is_some_and(|walltime| walltime <= affordable) {
            return true;
        }
        if affordable <= closing_time(affordable) + job.held(now) {
            return false;
        }
        info!(job = %id, walltime = ?affordable, reason = "the budget allows no more", "cutting the job short");
        job.walltime = Some(affordable);
        job.cut_by_budget = true;
        job.limited_at = None;
        true
    }

    /// After a change: if the jobs could cost too much, each gets an equal part of the time that is left.
    pub(super) fn fit_jobs_to_budget(&mut self, now: Timestamp) -> Result<()> {
        let Some(budget) = self.policy.budget else {
            return Ok(());
        };
        let live: Vec<_> = self
            .jobs()
            .filter(|job| !job.has_ended() && job.gpus > 0)
            .collect();
        if live.iter().all(|job| job.walltime.is_some()) && self.committed() <= budget {
            return Ok(());
        }
        let ended = self
            .jobs()
            .filter(|job| job.has_ended())
            .map(|job| job.commitment(self.policy.time_step));
        let spent = ended
            .chain(live.iter().map(|job| job.gpu_seconds(now).ceil() as u64))
            .sum::<u64>();
        let gpus: u64 = live.iter().map(|job| u64::from(job.gpus)).sum();
        let seconds_each = budget.saturating_sub(spent) / gpus.max(1);
        let affordable = |job: &&Job| {
            (
                job.id,
                self.walltime_from(job.held(now).as_secs() + seconds_each, 1),
            )
        };
        let walltimes: Vec<_> = live.iter().map(affordable).collect();
        if spent < budget
            && walltimes
                .into_iter()
                .all(|(job, walltime)| self.cut_short(job, walltime, now))
        {
            return Ok(());
        }
        Err(Error::new(format!(
            "a --budget of {:.3} leaves no time to serve",
            budget as f64 / 3600.0
        ))
        .because(format!("{:.3} GPU-hours are spent", spent as f64 / 3600.0))
        .with_hint("give a larger one; or end the endpoint with `llmjob stop`"))
    }

    /// Has the scheduler itself end each job within the time that the budget counts for it.
    pub(super) fn enforce_walltimes(&mut self, now: Timestamp) -> Vec<Action> {
        let mut actions = Vec::new();
        if self.policy.budget.is_none() {
            return actions;
        }
        for job in self
            .jobs
            .values_mut()
            .filter(|job| job.is_kept() && job.gpus > 0)
        {
            let (Some(grant), Some(walltime)) =
                (job.grant, job.walltime_in_steps(self.policy.time_step))
            else {
                continue;
            };
            let is_too_long = grant.time_limit.is_none_or(|limit| limit > walltime);
            if is_too_long
                && job
                    .limited_at
                    .is_none_or(|at| since(at, now) >= LIMIT_AGAIN)
            {
                info!(job = %job.id, granted = ?grant.time_limit, ?walltime, "lowering the time limit to the budget's");
                job.limited_at = Some(now);
                // Only a later query can tell whether that worked.
                job.grant = Some(Grant {
                    time_limit: Some(walltime),
                    ..grant
                });
                actions.push(Action::Limit {
                    job: job.id,
                    walltime,
                });
            }
        }
        actions
    }
}
