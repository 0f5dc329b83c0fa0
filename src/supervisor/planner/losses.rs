//! What the loss of a job means for its chain: another job after a pause, or no more.

use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::{Job, Outcome, Phase, Planner, after, since};
use crate::error::Error;
use crate::scheduler::Cause;
use crate::types::status::EndReason;
use crate::types::{ChainId, Ending, JobId};

const MAX_FAILURES: u32 = 3;
/// It doubles with each job in a row that comes to nothing.
const FIRST_PAUSE: Duration = Duration::from_secs(4);
const MAX_PAUSE: Duration = Duration::from_secs(300);

impl Planner {
    /// The scheduler has let go of a job. `ran` is for how long it held its GPUs, if anyone can say.
    pub(super) fn end(&mut self, id: JobId, cause: Cause, ran: Option<Duration>, now: Timestamp) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        let cause = match (cause, job.ending.clone()) {
            _ if job.requeued_after.is_some() => Cause::Preempted,
            (Cause::Unknown, Some(ending))
            | (Cause::Lost(_), Some(ending @ (Ending::Failed(_) | Ending::Lost(_)))) => {
                ending.into()
            }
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
        job.phase = Phase::Ended {
            at: now,
            cause: cause.clone(),
            ran,
        };
        info!(job = %id, %cause, ?ran, "the job has ended");
        self.changed_at = now;
        // A site that allows only so many jobs may take another now.
        for other in self.jobs.values_mut() {
            if let Phase::Unsent { retry_at, .. } = &mut other.phase {
                *retry_at = now;
            }
        }
        if was_kept {
            self.replace_or_close(id, cause, now);
        }
    }

    /// A job that was put back in the queue cannot serve again, since its keys are spent. It counts as preempted.
    pub(super) fn requeued(&mut self, id: JobId, ran: Option<Duration>, now: Timestamp) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        let ran = ran.unwrap_or(job.held(now));
        job.requeued_after.get_or_insert(ran);
        job.seen_at = now;
        job.phase = Phase::Queued {
            reason: "requeued".into(),
            expected: None,
        };
        if job.is_kept() {
            self.withdraw(id, "the scheduler has requeued it", now);
            self.replace_or_close(id, Cause::Preempted, now);
        }
    }

    /// A submission with no clear answer has made no job that can be found.
    pub(super) fn never_arrived(&mut self, id: JobId, cause: Cause, now: Timestamp) {
        self.withdraw(id, "it has not turned up in the queue", now);
        if cause != Cause::Unknown && self.outlasts_faults() {
            self.back_off(id, now);
        } else {
            self.replace_or_close(id, cause, now);
        }
    }

    /// The scheduler holds a job that it will never start.
    pub(super) fn stuck(&mut self, id: JobId, error: Error, now: Timestamp) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        job.seen_at = now;
        if !job.is_kept() {
            return;
        }
        // A chain that was added later, and has never served, may be asking for what cannot be had.
        let chain = job.chain;
        if self.outlasts_faults()
            && self
                .jobs()
                .any(|job| job.chain == chain && job.ready_at.is_some())
        {
            self.withdraw(id, &format!("{error:#}"), now);
            self.back_off(id, now);
        } else {
            self.give_up(id, Outcome::bad(EndReason::Failed, error), now);
        }
    }

    /// Withdraws a job, and asks for no other in its place.
    pub(super) fn give_up(&mut self, id: JobId, outcome: Outcome, now: Timestamp) {
        if let Some(chain) = self
            .job(id)
            .filter(|job| job.is_kept())
            .map(|job| job.chain)
        {
            self.withdraw(id, &outcome.detail, now);
            self.close(chain, outcome);
        }
    }

    /// Once a job like it has served, failing to get another is the site's passing fault, and `--for` outlasts it.
    pub fn outlasts_faults(&self) -> bool {
        self.policy.renews && self.has_served()
    }

    fn withdraw(&mut self, id: JobId, reason: &str, now: Timestamp) {
        self.release(|job| job.id == id, Duration::ZERO, reason, now);
    }

    fn back_off(&mut self, id: JobId, now: Timestamp) {
        let Some(chain) = self.job(id).map(|job| job.chain) else {
            return;
        };
        let chain = self.chain_mut(chain);
        let pause = FIRST_PAUSE
            .saturating_mul(2u32.saturating_pow(chain.setbacks))
            .min(MAX_PAUSE);
        chain.setbacks += 1;
        chain.not_before = Some(after(now, pause));
        info!(job = %id, ?pause, reason = "this one never became ready", "the next job has to wait");
    }

    fn replace_or_close(&mut self, id: JobId, cause: Cause, now: Timestamp) {
        let Some(job) = self.job(id) else { return };
        let chain_id = job.chain;
        let was_ready = job.ready_at.is_some();
        let pool = job.pool;
        let outcome = Outcome::of(job, cause.clone(), &self.policy);
        let renews = self.policy.renews;
        let chain = self.chain_mut(chain_id);
        if !was_ready && cause != Cause::Preempted {
            chain.failures += 1;
        }
        let is_replaceable = matches!(
            cause,
            Cause::Walltime | Cause::Preempted | Cause::Abandoned | Cause::Lost(_)
        );
        let may_go_on = renews && chain.failures < MAX_FAILURES && chain.closed.is_none();
        if !is_replaceable {
            // It may have been overtaken, and have served only until another pool's job was ready.
            if was_ready {
                self.close_other_pools(pool, &outcome);
            }
            self.close(chain_id, outcome);
            let is_successor = |job: &Job| job.chain == chain_id && job.id > id;
            self.release(
                is_successor,
                Duration::ZERO,
                "the job before it is not to be replaced",
                now,
            );
        } else if !may_go_on {
            self.close(chain_id, outcome);
        } else if !was_ready {
            self.back_off(id, now);
        }
    }

    /// The last job to end gives the reason, but a failure is never hidden.
    pub(super) fn close(&mut self, id: ChainId, outcome: Outcome) {
        let pool = self.chain_mut(id).spec.pool;
        if self.race.leader == Some(pool) {
            self.close_other_pools(pool, &outcome);
        }
        let chain = self.chain_mut(id);
        if !chain.is_retired
            && chain
                .closed
                .as_ref()
                .is_none_or(|earlier| earlier.error.is_none())
        {
            info!(chain = %id, reason = outcome.detail, failures = chain.failures, "no more jobs will be submitted");
            chain.closed = Some(outcome);
        }
    }
}
