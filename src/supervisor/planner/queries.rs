//! When to ask the scheduler, and whether what is known is fresh enough to act on.

use std::time::Duration;

use jiff::Timestamp;

use super::{Action, Job, Phase, Planner, since};

/// Queries come quickly just after something has happened, and then ever more rarely.
const SHORTEST_POLL: Duration = Duration::from_millis(250);
const LONGEST_POLL: Duration = Duration::from_secs(30);
/// While every job's link is up, a query can only tell of a changed end time.
const QUIET_POLL: Duration = Duration::from_secs(120);

impl Planner {
    /// Puts off every decision until the scheduler or the agents have vouched for the jobs again.
    pub(super) fn check_jobs(&mut self, now: Timestamp) {
        self.checking_since = now;
        self.changed_at = now;
    }

    /// Whether each job has been heard of since the last call for a check. One that was submitted later needs none.
    pub(super) fn is_informed(&self) -> bool {
        let mut kept = self.kept().filter(|job| job.was_sent());
        kept.all(|job| {
            job.confirmed_at >= self.checking_since || job.submitted_at > self.checking_since
        })
    }

    /// Whether a submission is under way, or may follow the check that is.
    pub fn may_be_submitting(&self) -> bool {
        !self.is_informed() || self.jobs().any(|job| job.phase == Phase::Submitting)
    }

    pub(super) fn poll(&mut self, now: Timestamp) -> Option<Action> {
        let watched: Vec<_> = self.jobs().filter(|job| job.is_watched(now)).collect();
        if self.is_polling
            || watched.is_empty()
            || since(self.polled_at, now) < self.poll_gap(&watched, now)
        {
            return None;
        }
        let jobs = watched.iter().map(|job| job.id).collect();
        self.is_polling = true;
        self.polled_at = now;
        Some(Action::Observe(jobs))
    }

    fn poll_gap(&self, watched: &[&Job], now: Timestamp) -> Duration {
        let live = watched.iter().filter(|job| !job.has_ended());
        let cancelled_at = live.filter_map(|job| job.release?.cancelled_at).max();
        let is_quiet = cancelled_at.is_none()
            && self.polled_at > self.changed_at
            && self.is_informed()
            && watched.iter().all(|job| job.is_serving());
        let calm_for = since(self.changed_at.max(cancelled_at.unwrap_or_default()), now);
        let gap = if is_quiet {
            QUIET_POLL
        } else {
            (calm_for / 4).clamp(SHORTEST_POLL, LONGEST_POLL)
        };
        gap.max(self.policy.poll_floor)
    }
}
