//! Running the planner once for an endpoint that has no supervisor: to learn what has become of it, or to stop it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::plan::Plan;
use super::planner::{Input, Outcome};
use super::status::View;
use crate::error::Result;
use crate::os::clock::Reading;
use crate::registry::{Connections, EndpointDir, Locator, Record, Stopping, release, reservation};
use crate::scheduler::{JobState, Observation};
use crate::transport::Prompter;
use crate::types::JobId;
use crate::types::status::{EndReason, EventSink, State};

const REFRESH_TIMEOUT: Duration = Duration::from_secs(15);

/// Brings a detached endpoint's record up to date with its jobs, if the target can be asked without a prompt.
/// Nothing is submitted or cancelled.
pub(crate) async fn refresh(dir: &EndpointDir, record: Record) -> Record {
    if record.status.state != State::Detached {
        return record;
    }
    match tokio::time::timeout(REFRESH_TIMEOUT, refreshed(dir)).await {
        Ok(Some(refreshed)) => refreshed,
        _ => record,
    }
}

async fn refreshed(dir: &EndpointDir) -> Option<Record> {
    let _lock = dir.lock().ok()??;
    let mut record = dir
        .read()
        .ok()?
        .filter(|record| record.status.state == State::Detached)?;
    let outcome = if record.plan.is_some() {
        let mut connections = Connections::default();
        connections
            .open_for(
                &Locator::of(&record).pools,
                Some(&record),
                &Prompter::default(),
            )
            .await
            .ok()?;
        let outcome = look_at_jobs(dir, &connections, &mut record).await;
        connections.close().await;
        outcome
    } else {
        Some(Outcome::orderly(
            EndReason::Abandoned,
            "its supervisor died before any job was submitted",
        ))
    };
    record.supervisor = None;
    if let Some(Outcome {
        reason,
        detail,
        error,
    }) = outcome
    {
        record.status.end_reason = Some(reason);
        record.error = error;
        record.status.change(State::Ended, detail);
    }
    // Where locks exclude nobody, a supervisor may have come meanwhile.
    if dir.is_leased() {
        return None;
    }
    dir.save(&record).ok()?;
    Some(record)
}

/// Returns how the endpoint has ended, if it has.
async fn look_at_jobs(
    dir: &EndpointDir,
    connections: &Connections,
    record: &mut Record,
) -> Option<Outcome> {
    let jobs = record.live_jobs();
    let (observations, _) = connections.observe(&jobs).await;
    for address in &jobs {
        if observations
            .get(&address.id)
            .is_some_and(|observation| matches!(observation.state, JobState::Ended { .. }))
        {
            release::clean_up(
                dir,
                &*connections.to(address.pool).ok()?.scheduler,
                &address.job,
            )
            .await;
        }
    }
    let outcome = apply_observations(record, observations)?;
    reservation::cancel(connections, record).await;
    Some(outcome)
}

/// Releases whatever jobs its supervisor has left, and records the end if that can be done.
pub(crate) async fn stop(
    endpoint: &Stopping,
    prompter: &Prompter,
    emit: EventSink<'_>,
) -> Result<()> {
    let Some(mut takeover) = endpoint.take_over().await? else {
        return Ok(());
    };
    // Should this command be interrupted, whoever adopts the endpoint goes on stopping it.
    takeover.amend_record(|record| {
        if let Some(mut plan) = record.plan.take().map(Plan::resume) {
            plan.planner
                .absorb(Input::Stop { force: false }, Reading::now());
            record.plan = Some(plan.to_saved());
        }
    });
    let observations = takeover.release_jobs(prompter).await?;
    if let Some(record) = &mut takeover.record {
        apply_observations(record, observations);
    }

    takeover.finish(emit).await
}

/// Returns how the endpoint has ended, if it has.
fn apply_observations(
    record: &mut Record,
    observations: BTreeMap<JobId, Observation>,
) -> Option<Outcome> {
    let mut plan = Plan::resume(record.plan.take()?);
    plan.planner
        .absorb(Input::Observed(observations), Reading::now());
    View::unlinked(&record.desired, &plan).fill(&mut record.status);
    let outcome = plan.planner.outcome(Reading::now());
    record.plan = Some(plan.to_saved());
    outcome
}
