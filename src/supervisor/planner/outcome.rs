//! How an endpoint, or one of its chains, has ended.

use super::job::Job;
use crate::error::Error;
pub(crate) use crate::registry::saved::Outcome;
use crate::registry::saved::Policy;
use crate::scheduler::Cause;
use crate::types::status::EndReason;

impl Outcome {
    pub fn orderly(reason: EndReason, detail: impl Into<String>) -> Self {
        Self {
            reason,
            detail: detail.into(),
            error: None,
        }
    }

    pub fn bad(reason: EndReason, error: Error) -> Self {
        Self {
            reason,
            detail: error.to_string(),
            error: Some(error),
        }
    }

    /// What it means that a job has ended for this cause, if nothing takes its place.
    pub fn of(job: &Job, cause: Cause, policy: &Policy) -> Self {
        let job_name = policy.title_of(job).unwrap_or("the job".into());
        let bad = |reason, what: &str, hint| {
            Self::bad(
                reason,
                Error::new(format!("{job_name} {what}")).with_hint(hint),
            )
        };
        match cause {
            Cause::Walltime if job.ready_at.is_none() => bad(
                EndReason::Walltime,
                "ran out of time before its models were ready",
                "ask for more --time",
            ),
            Cause::Walltime if job.cut_by_budget => {
                Self::orderly(EndReason::Budget, "the budget is spent")
            }
            Cause::Walltime => Self::orderly(
                EndReason::Walltime,
                format!("{job_name} reached its walltime"),
            ),
            Cause::Cancelled => {
                Self::orderly(EndReason::Cancelled, format!("{job_name} was cancelled"))
            }
            Cause::Preempted => bad(
                EndReason::Preempted,
                "was preempted",
                "with --for, a preempted job is replaced",
            ),
            Cause::Abandoned => bad(
                EndReason::Abandoned,
                "gave up waiting for its supervisor",
                "serve again; a longer --linger waits longer",
            ),
            Cause::Lost(error) | Cause::Failed(error) => Self::bad(EndReason::Failed, error),
            Cause::Unknown => bad(
                EndReason::Failed,
                "ended for an unknown cause",
                "`llmjob logs` has its output",
            ),
        }
    }
}
