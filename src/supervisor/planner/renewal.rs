//! Keeping a chain served: its first job, its successors and their replacements.

use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::{Action, Job, Phase, Planner, Traffic, after, since};
use crate::types::{ChainId, JobId};

/// How long requests get to finish on a job whose successor has taken over. Streams that outlast it are recovered.
pub(super) const HANDOVER_DRAIN: Duration = Duration::from_secs(120);
const MIN_MARGIN: Duration = Duration::from_secs(3);
const MAX_MARGIN: Duration = Duration::from_secs(120);
const FORECAST_AGAIN: Duration = Duration::from_secs(600);
/// Estimates come from this many of the latest jobs.
const REMEMBERED: usize = 3;

impl Planner {
    pub(super) fn keep_served(
        &mut self,
        chain: ChainId,
        traffic: &Traffic,
        now: Timestamp,
    ) -> Option<Action> {
        let may_submit = self.may_submit(chain, now);
        match self.kept_in(chain)[..] {
            [] if may_submit => self.submit(chain, "no job serves", now),
            [current] if may_submit && current.is_surely_not_cancelled() => {
                self.renew(current.id, now)
            }
            [old, new] if new.is_serving() && old.is_surely_not_cancelled() => {
                let old = old.id;
                if !self.is_finishing_removed_model(old, traffic, now) {
                    self.release(
                        |job| job.id == old,
                        HANDOVER_DRAIN,
                        "its successor serves",
                        now,
                    );
                }
                None
            }
            _ => None,
        }
    }

    fn renew(&mut self, id: JobId, now: Timestamp) -> Option<Action> {
        let job = self.job(id)?;
        if self.is_outdated(job) {
            return self.submit(job.chain, "the job that serves cannot make the change", now);
        }
        if !self.policy.renews {
            return None;
        }
        if now >= self.successor_due(job)? {
            return self.submit(job.chain, "a successor must be ready by the walltime", now);
        }
        if since(self.forecast_at, now) < FORECAST_AGAIN.max(self.policy.poll_floor) {
            return None;
        }
        self.forecast_at = now;
        Some(Action::Forecast(id))
    }

    fn may_submit(&self, id: ChainId, now: Timestamp) -> bool {
        let is_on_its_way = |job: &Job| {
            let is_leaving_its_gpus = !job.speaks_our_protocol() && !job.has_ended();
            job.chain == id
                && (is_leaving_its_gpus
                    || matches!(job.phase, Phase::Submitting | Phase::Unconfirmed { .. }))
        };
        self.chains
            .get(&id)
            .is_some_and(|chain| chain.is_open() && chain.not_before.is_none_or(|at| now >= at))
            && self.race_admits(id)
            && !self.is_asleep
            && !self.jobs().any(is_on_its_way)
    }

    /// `None` until a job has been ready.
    pub fn load_time(&self) -> Option<Duration> {
        self.has_served()
            .then(|| self.longest_lately(Job::load_time))
    }

    pub(super) fn longest_lately(&self, measure: impl Fn(&Job) -> Option<Duration>) -> Duration {
        self.jobs()
            .rev()
            .filter_map(measure)
            .take(REMEMBERED)
            .max()
            .unwrap_or_default()
    }

    /// When to submit a job's successor, if it needs one.
    ///
    /// Being early costs little: the old job is released as soon as the new one is ready, so the overlap that is paid
    /// twice is one loading time whenever it falls.
    fn successor_due(&self, job: &Job) -> Option<Timestamp> {
        let length = job.length()?;
        let until = job.serves_until()?;
        if self
            .ends_by
            .is_some_and(|end| since(until, end) <= Duration::from_secs(1))
        {
            return None;
        }
        let wait = self.forecast.max(self.longest_lately(Job::queue_wait));
        let margin = (length / 50).clamp(MIN_MARGIN, MAX_MARGIN);
        let lead = wait + self.longest_lately(Job::load_time) * 3 / 2 + margin;
        // However long the queue seems, each job serves a while, so that a wrong estimate cannot make jobs churn.
        Some(
            until
                .checked_sub(lead)
                .ok()?
                .max(after(job.ready_at?, length / 10)),
        )
    }

    fn submit(&mut self, chain: ChainId, reason: &str, now: Timestamp) -> Option<Action> {
        let terms = match self.terms_for(chain, now) {
            Ok(terms) => terms,
            Err(outcome) => {
                // A job that still runs may yet end early, and give some of the budget back.
                if self.jobs().all(|job| job.chain != chain || job.has_ended()) {
                    self.close(chain, outcome);
                }
                return None;
            }
        };
        let id = self.next_job_id();
        let job = Job::new(id, chain, &self.chains.get(&chain)?.spec, terms, now);
        let walltime = job.walltime.map(tracing::field::debug);
        info!(job = %id, reason, gpus = job.gpus, walltime, cut_by_budget = job.cut_by_budget, "submitting a job");
        self.jobs.insert(id, job);
        Some(Action::Submit(id))
    }

    /// Sends again each submission that did not get through, once its pause is over.
    pub(super) fn retry_submissions(&mut self, now: Timestamp) -> Vec<Action> {
        let mut actions = Vec::new();
        // None may follow a job that someone may have cancelled meanwhile.
        if self
            .kept()
            .any(|job| job.started_at.is_some() && !job.is_surely_not_cancelled())
        {
            return actions;
        }
        let wanted = self.wanted_walltime(now);
        let current: Vec<_> = self
            .kept()
            .filter(|job| !self.is_queued_in_vain(job))
            .map(|job| job.id)
            .collect();
        for job in self
            .jobs
            .values_mut()
            .filter(|job| current.contains(&job.id))
        {
            if matches!(job.phase, Phase::Unsent { retry_at, .. } if now >= retry_at) {
                info!(job = %job.id, reason = "the last try failed", "submitting a job");
                job.phase = Phase::Submitting;
                job.submitted_at = now;
                job.seen_at = now;

                job.walltime = job.walltime.into_iter().chain(wanted).min();
                actions.push(Action::Submit(job.id));
            }
        }
        actions
    }
}
