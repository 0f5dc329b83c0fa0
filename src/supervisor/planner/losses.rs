//! What the loss of a job means for its lane: another job after a pause, or no more.

use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::{Outcome, Phase, Planner, after, since};
use crate::backend::Cause;
use crate::error::Error;
use crate::link::messages::Ending;
use crate::supervisor::status::EndReason;

const MOST_FAILURES: u32 = 3;
/// It doubles with each job in a row that comes to nothing.
const FIRST_PAUSE: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

impl Planner {
    /// The scheduler has let go of a job. `ran` is for how long it held its GPUs, if anyone can say.
    pub(super) fn end(&mut self, at: usize, cause: Cause, ran: Option<Duration>, now: Timestamp) {
        let job = &mut self.jobs[at];
        let cause = match (cause, job.last_word.clone()) {
            _ if job.requeued_after.is_some() => Cause::Preempted,
            (Cause::Unknown, Some(word)) | (Cause::Lost(_), Some(word @ Ending::Failed(_))) => word.into(),
            (cause, _) => cause,
        };
        let ran = match (job.requeued_after.or(ran), job.started_at) {
            (Some(ran), _) => ran,
            (None, Some(_)) => job.held(now),
            (None, None) => {
                job.unseen = since(job.seen_at, now).min(job.walltime.unwrap_or(Duration::MAX));
                Duration::ZERO
            }
        };
        let was_kept = job.is_kept();
        job.phase = Phase::Ended { at: now, cause: cause.clone(), ran };
        info!(job = job.number, %cause, ?ran, "the job has ended");
        self.changed_at = now;
        // A site that allows only so many jobs may take another now.
        for other in &mut self.jobs {
            if let Phase::Unsent { retry_at, .. } = &mut other.phase {
                *retry_at = now;
            }
        }
        if was_kept {
            self.replace_or_close(at, cause, now);
        }
    }

    /// A job that was put back in the queue cannot serve again, since its keys are spent. It counts as preempted.
    pub(super) fn requeued(&mut self, at: usize, ran: Option<Duration>, now: Timestamp) {
        let job = &mut self.jobs[at];
        let ran = ran.unwrap_or(job.held(now));
        job.requeued_after.get_or_insert(ran);
        job.seen_at = now;
        job.phase = Phase::Queued { reason: "requeued".into(), expected: None };
        if job.is_kept() {
            self.withdraw(at, "the scheduler has requeued it", now);
            self.replace_or_close(at, Cause::Preempted, now);
        }
    }

    /// A submission with no clear answer has made no job that can be found.
    pub(super) fn never_arrived(&mut self, at: usize, cause: Cause, now: Timestamp) {
        self.withdraw(at, "it has not turned up in the queue", now);
        if cause != Cause::Unknown && self.outlasts_faults() {
            self.back_off(at, now);
        } else {
            self.replace_or_close(at, cause, now);
        }
    }

    /// The scheduler holds a job that it will never start.
    pub(super) fn stuck(&mut self, at: usize, error: Error, now: Timestamp) {
        self.jobs[at].seen_at = now;
        if !self.outlasts_faults() {
            self.give_up(at, Outcome::bad(EndReason::Failed, error), now);
        } else if self.jobs[at].is_kept() {
            self.withdraw(at, &format!("{error:#}"), now);
            self.back_off(at, now);
        }
    }

    /// Withdraws a job, and asks for no other in its place.
    pub(super) fn give_up(&mut self, at: usize, outcome: Outcome, now: Timestamp) {
        if self.jobs[at].is_kept() {
            self.withdraw(at, &outcome.detail, now);
            self.close(self.jobs[at].lane, outcome);
        }
    }

    /// Once a job like it has served, failing to get another is the site's passing fault, and `--for` outlasts it.
    pub fn outlasts_faults(&self) -> bool {
        self.policy.keep_for.is_some() && self.has_served()
    }

    fn withdraw(&mut self, at: usize, reason: &str, now: Timestamp) {
        let number = self.jobs[at].number;
        self.release(|job| job.number == number, Duration::ZERO, reason, now);
    }

    fn back_off(&mut self, at: usize, now: Timestamp) {
        let job = &self.jobs[at];
        let lane = &mut self.lanes[job.lane];
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(lane.setbacks)).min(LONGEST_PAUSE);
        lane.setbacks += 1;
        lane.not_before = Some(after(now, pause));
        info!(job = job.number, ?pause, reason = "this one never became ready", "the next job has to wait");
    }

    fn replace_or_close(&mut self, at: usize, cause: Cause, now: Timestamp) {
        let job = &self.jobs[at];
        let (number, lane) = (job.number, job.lane);
        let was_ready = job.ready_at.is_some();
        let outcome = Outcome::from((job, cause.clone()));
        let state = &mut self.lanes[lane];
        if !was_ready && cause != Cause::Preempted {
            state.failures += 1;
        }
        let is_replaceable = matches!(cause, Cause::Walltime | Cause::Preempted | Cause::Abandoned | Cause::Lost(_));
        let may_go_on = self.policy.keep_for.is_some() && state.failures < MOST_FAILURES && state.closed.is_none();
        if !is_replaceable {
            self.close(lane, outcome);
            let is_successor = |job: &super::Job| job.lane == lane && job.number > number;
            self.release(is_successor, Duration::ZERO, "the job before it is not to be replaced", now);
        } else if !may_go_on {
            self.close(lane, outcome);
        } else if !was_ready {
            self.back_off(at, now);
        }
    }

    /// The last job to end gives the reason, but a failure is never hidden.
    pub(super) fn close(&mut self, lane: usize, outcome: Outcome) {
        let state = &mut self.lanes[lane];
        if state.closed.as_ref().is_none_or(|earlier| earlier.error.is_none()) {
            info!(lane, reason = outcome.detail, failures = state.failures, "no more jobs will be submitted");
            state.closed = Some(outcome);
        }
    }
}
