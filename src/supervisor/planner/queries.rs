//! When to ask the scheduler, and whether what is known is fresh enough to act on.

use std::time::Duration;

use jiff::Timestamp;

use super::{Action, Job, Phase, Planner, since};

/// Queries come quickly just after something has happened, and then ever more rarely.
const MIN_POLL: Duration = Duration::from_millis(250);
const MAX_POLL: Duration = Duration::from_secs(30);
/// For a job that waits where queries are spared: the first gives the reason, and each later gap is thrice as long.
const FIRST_SPARING_POLL: Duration = Duration::from_secs(1);
/// While every job's link is up, a query can only tell of a changed end time.
const QUIET_POLL: Duration = Duration::from_secs(120);

impl Planner {
    /// Puts off every decision until the scheduler or the agents have vouched for the jobs again.
    pub(super) fn check_jobs(&mut self, now: Timestamp) {
        self.checking_since = now;
        self.changed_at = now;
    }

    /// Whether each job has been confirmed since the last call for a check. One that was submitted later needs none.
    /// Nor does one that only challenges the leader: a target that is down must not hold up the one that serves.
    pub(super) fn is_informed(&self) -> bool {
        let matters = |job: &&Job| self.is_leading(job.chain) || job.ready_at.is_some();
        let mut kept = self.kept().filter(|job| job.was_sent()).filter(matters);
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
        let is_calm = cancelled_at.is_none() && self.is_informed();
        let has_asked = self.polled_at > self.changed_at;
        let only_waits = |job: &&Job| {
            (job.is_linked() && job.ending.is_none())
                || (job.is_kept() && matches!(job.phase, Phase::Queued { .. }))
        };
        let is_sparing = self.policy.spares_queries && is_calm && watched.iter().all(only_waits);
        let gap = if is_calm && has_asked && watched.iter().all(|job| job.is_serving()) {
            QUIET_POLL
        } else if is_sparing && has_asked {
            (since(self.changed_at, self.polled_at) * 3).clamp(FIRST_SPARING_POLL, MAX_POLL)
        } else if is_sparing {
            since(self.polled_at, self.changed_at) + FIRST_SPARING_POLL
        } else {
            let calm_for = since(self.changed_at.max(cancelled_at.unwrap_or_default()), now);
            (calm_for / 4).clamp(MIN_POLL, MAX_POLL)
        };
        gap.max(self.policy.poll_floor)
    }
}
