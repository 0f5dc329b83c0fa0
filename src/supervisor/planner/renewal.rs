//! Keeping a lane served: its first job, its successors and their replacements.

use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::{Action, Job, Phase, Planner, after, since};

/// How long requests get to finish on a job whose successor has taken over. Streams that outlast it are recovered.
pub(super) const HANDOVER_DRAIN: Duration = Duration::from_secs(120);
const SHORTEST_MARGIN: Duration = Duration::from_secs(3);
const LONGEST_MARGIN: Duration = Duration::from_secs(120);
const FORECAST_AGAIN: Duration = Duration::from_secs(600);
/// Estimates come from this many of the latest jobs.
const REMEMBERED: usize = 3;

impl Planner {
    /// Oldest first.
    pub(super) fn kept_in(&self, lane: usize) -> Vec<&Job> {
        self.jobs.iter().filter(|job| job.lane == lane && job.is_kept()).collect()
    }

    pub(super) fn keep_served(&mut self, lane: usize, now: Timestamp) -> Option<Action> {
        let may_submit = self.may_submit(lane, now);
        match self.kept_in(lane)[..] {
            [] if may_submit => self.submit(lane, "no job serves", now),
            [current] if may_submit && self.policy.keep_for.is_some() && current.is_in_good_standing() => {
                let number = current.number;
                if now >= self.successor_due(current)? {
                    return self.submit(lane, "a successor must be ready by the walltime", now);
                }
                if since(self.forecast_at, now) < FORECAST_AGAIN.max(self.policy.poll_floor) {
                    return None;
                }
                self.forecast_at = now;
                Some(Action::Forecast(number))
            }
            [old, new] if new.is_serving() && old.is_in_good_standing() => {
                let number = old.number;
                self.release(|job| job.number == number, HANDOVER_DRAIN, "its successor serves", now);
                None
            }
            _ => None,
        }
    }

    fn may_submit(&self, lane: usize, now: Timestamp) -> bool {
        let state = &self.lanes[lane];
        let is_unconfirmed = |job: &Job| job.lane == lane && matches!(job.phase, Phase::Unconfirmed { .. });
        state.is_open()
            && !self.asleep
            && state.not_before.is_none_or(|at| now >= at)
            && !self.jobs.iter().any(is_unconfirmed)
    }

    pub(super) fn longest_lately(&self, measure: impl Fn(&Job) -> Option<Duration>) -> Duration {
        self.jobs.iter().rev().filter_map(measure).take(REMEMBERED).max().unwrap_or_default()
    }

    /// When to submit a job's successor, if it needs one.
    ///
    /// Being early costs little: the old job is released as soon as the new one is ready, so the overlap that is paid
    /// twice is one loading time whenever it falls.
    fn successor_due(&self, job: &Job) -> Option<Timestamp> {
        let length = job.length()?;
        let until = job.serves_until()?;
        if since(until, self.ends_by?) <= Duration::from_secs(1) {
            return None;
        }
        let wait = self.forecast.max(self.longest_lately(Job::queue_wait));
        let margin = (length / 50).clamp(SHORTEST_MARGIN, LONGEST_MARGIN);
        let lead = wait + self.longest_lately(Job::load_time) * 3 / 2 + margin;
        // However long the queue seems, each job serves a while, so that a wrong estimate cannot make jobs churn.
        Some(until.checked_sub(lead).ok()?.max(after(job.ready_at?, length / 10)))
    }

    fn submit(&mut self, lane: usize, reason: &str, now: Timestamp) -> Option<Action> {
        let terms = match self.terms_for(lane, now) {
            Ok(terms) => terms,
            Err(outcome) => {
                // A job that still runs may yet end early, and give some of the budget back.
                if self.jobs.iter().all(|job| job.lane != lane || job.has_ended()) {
                    self.close(lane, outcome);
                }
                return None;
            }
        };
        let number = self.jobs.len() as u32 + 1;
        let job = Job::new(number, lane, self.lanes[lane].gpus, terms, now);
        let walltime = job.walltime.map(tracing::field::debug);
        info!(job = number, reason, gpus = job.gpus, walltime, cut_by_budget = job.cut_by_budget, "submitting a job");
        self.jobs.push(job);
        Some(Action::Submit(number))
    }

    /// Sends again each submission that did not get through, once its pause is over.
    pub(super) fn retry_submissions(&mut self, now: Timestamp) -> Vec<Action> {
        let mut actions = Vec::new();
        // None may follow a job that someone may have cancelled meanwhile.
        if self.jobs.iter().any(|job| job.is_kept() && job.started_at.is_some() && !job.is_in_good_standing()) {
            return actions;
        }
        let wanted = self.wanted_walltime(now);
        for job in self.jobs.iter_mut().filter(|job| job.is_kept()) {
            if matches!(job.phase, Phase::Unsent { retry_at, .. } if now >= retry_at) {
                info!(job = job.number, reason = "the last try failed", "submitting a job");
                job.phase = Phase::Submitting;
                job.submitted_at = now;
                job.seen_at = now;
                job.walltime = job.walltime.into_iter().chain(wanted).min();
                actions.push(Action::Submit(job.number));
            }
        }
        actions
    }
}
