//! The warnings that follow from the planner's inputs and its clock.

use std::time::Duration;

use crate::config::DesiredState;
use crate::error::Error;
use crate::scheduler::{Grant, JobState, Submitted};
use crate::supervisor::plan::Plan;
use crate::supervisor::planner::{Input, Job, Planner};
use crate::text::{clock, counted};
use crate::types::ModelId;
use crate::types::units::Span;

const MAX_NOTICE: Duration = Duration::from_secs(300);

/// Is asked before the planner takes the input in, as is [`about_grants`].
pub(in crate::supervisor) fn about_next_job(input: &Input, planner: &Planner) -> Option<String> {
    let error = match input {
        Input::Submitted {
            outcome: Submitted::Refused(error),
            ..
        } if planner.has_served() => error,
        Input::Observed(observations) if planner.outlasts_faults() => {
            let mut kept = observations
                .iter()
                .filter(|(id, _)| planner.job(**id).is_some_and(Job::is_kept));
            kept.find_map(|(_, observation)| match &observation.state {
                JobState::Stuck(error) => Some(error),
                _ => None,
            })?
        }
        _ => return None,
    };
    Some(format!(
        "cannot get the next job, and will keep trying: {error:#}"
    ))
}

pub(in crate::supervisor) fn about_grants(input: &Input, planner: &Planner) -> Vec<String> {
    let Input::Observed(observations) = input else {
        return Vec::new();
    };
    let mut warnings = Vec::new();
    for (id, observation) in observations {
        let job = planner
            .job(*id)
            .filter(|job| job.is_kept() && job.grant.is_none());
        if let (Some(job), Some(grant)) = (job, observation.grant) {
            warnings.extend(differences(
                job,
                grant,
                planner.policy().time_step,
                planner.policy().renews,
            ));
        }
    }

    warnings
}

/// A job that is renewed `may_be_shorter` than was asked for, to start sooner.
fn differences(job: &Job, grant: Grant, time_step: Duration, may_be_shorter: bool) -> Vec<String> {
    let mut differences = Vec::new();
    if let Some(gpus) = grant.gpus.filter(|gpus| *gpus != job.gpus) {
        differences.push(format!(
            "{}, where llmjob asked for {}; that is what counts",
            counted(gpus, "GPU"),
            job.gpus
        ));
    }
    if grant.nodes > job.resources.nodes {
        let used = match job.resources.nodes {
            1 => "one".to_owned(),
            nodes => nodes.to_string(),
        };
        differences.push(format!(
            "{} nodes, of which llmjob uses {used}",
            grant.nodes
        ));
    }
    if let (Some(limit), Some(asked)) = (grant.time_limit, job.walltime_in_steps(time_step))
        && limit != asked
        && !(limit < asked && may_be_shorter)
    {
        differences.push(format!(
            "a time limit of {}, where --time gave {}; the lower holds",
            Span(limit),
            Span(asked)
        ));
    }
    differences
        .into_iter()
        .map(|difference| format!("the scheduler has given the job {difference}"))
        .collect()
}

/// The causes may quote an engine, but only one that has never seen a prompt.
pub(in crate::supervisor) fn with_cause(warning: String, error: &Error) -> String {
    let hint = error
        .hint()
        .map(|hint| format!(" ({hint})"))
        .unwrap_or_default();
    format!("{warning}: {error:#}{hint}")
}

pub(in crate::supervisor) fn about_lost_models(
    desired: &DesiredState,
    lost: &[(ModelId, String)],
) -> Vec<String> {
    lost.iter()
        .map(|(model, reason)| format!("{} is no longer served: {reason}", desired.name_of(*model)))
        .collect()
}

/// Warns of chains that have failed for good, while others still serve their models.
pub(in crate::supervisor) fn about_lost_replicas(plan: &Plan) -> Vec<String> {
    let planner = &plan.planner;
    let lost_models = planner.lost_models();
    let mut warnings = Vec::new();
    for (id, template) in &plan.layout.chains {
        let Some(error) = planner
            .closure_of(*id)
            .and_then(|outcome| outcome.error.as_ref())
        else {
            continue;
        };
        if plan.layout.pools.len() > 1
            && planner
                .jobs()
                .all(|job| job.pool != template.pool || job.ready_at.is_none())
        {
            let goes_on = planner
                .jobs()
                .any(|job| job.is_kept() && job.pool != template.pool);
            warnings
                .extend(goes_on.then(|| format!("one of the targets has dropped out: {error:#}")));
        } else if planner.kept_in(*id).is_empty()
            && template
                .models()
                .iter()
                .any(|model| !lost_models.contains_key(model))
        {
            warnings.push(format!(
                "there are fewer replicas than were asked for: {error:#}"
            ));
        }
    }
    warnings
}

pub(in crate::supervisor) fn about_budget(endpoint: &str, planner: &Planner) -> Option<String> {
    let at = clock(planner.clock().on_the_wall(planner.budget_spent_at()?));
    Some(format!(
        "the budget will be spent before the endpoint's time is up, by {at}; `llmjob set {endpoint} --budget H` raises it"
    ))
}

/// Once the end is near. It comes later on a short endpoint, where it would otherwise be there from the start.
pub(in crate::supervisor) fn about_end(endpoint: &str, planner: &Planner) -> Option<String> {
    let end = planner.expected_end()?;
    let start = planner.jobs().next()?.started_at?;
    // A job stops taking requests well before its end, and the warning is of no use after that.
    let notice = (end.duration_since(start).unsigned_abs() / 2).min(MAX_NOTICE);
    if planner.is_stopping() || planner.clock().now() < end.checked_sub(notice).ok()? {
        return None;
    }
    let at = clock(planner.clock().on_the_wall(end));
    let remedy = if planner.until() == Some(end) {
        "--for +1h"
    } else {
        "--budget H"
    };
    Some(format!(
        "the endpoint's time is nearly up, at {at}; `llmjob set {endpoint} {remedy}` keeps it longer"
    ))
}
