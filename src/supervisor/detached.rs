//! Learning what has become of an endpoint that has no supervisor.

use std::collections::BTreeMap;
use std::time::Duration;

use super::connections::Connections;
use super::endpoint_dir::EndpointDir;
use super::planner::{Input, Outcome};
use super::record::{Locator, Record};
use super::view::View;
use super::{release, reservation};
use crate::os::clock::Reading;
use crate::scheduler::{JobState, Observation};
use crate::transport::Prompter;
use crate::types::JobId;
use crate::types::status::{EndReason, State};

const REFRESH_TIMEOUT: Duration = Duration::from_secs(15);

/// Brings a detached endpoint's record up to date with its jobs, if the target can be asked without a prompt.
/// Nothing is submitted or cancelled.
pub(crate) async fn refresh(folder: &EndpointDir, record: Record) -> Record {
    if record.status.state != State::Detached {
        return record;
    }
    match tokio::time::timeout(REFRESH_TIMEOUT, refreshed(folder)).await {
        Ok(Some(refreshed)) => refreshed,
        _ => record,
    }
}

async fn refreshed(folder: &EndpointDir) -> Option<Record> {
    let _lock = folder.lock().ok()??;
    let mut record = folder
        .read()
        .ok()?
        .filter(|record| record.status.state == State::Detached)?;
    let outcome = if record.plan.is_some() {
        let mut connections = Connections::default();
        connections
            .open(&Locator::of(&record).pools, &Prompter::default())
            .await
            .ok()?;
        let outcome = look_at_jobs(folder, &connections, &mut record).await;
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
    if folder.is_leased() {
        return None;
    }
    folder.save(&record).ok()?;
    Some(record)
}

/// Returns how the endpoint has ended, if it has.
async fn look_at_jobs(
    folder: &EndpointDir,
    connections: &Connections,
    record: &mut Record,
) -> Option<Outcome> {
    let plan = record.plan.as_mut()?;
    plan.planner.resume(Reading::now());
    let jobs = plan.live_jobs();
    let (observations, _) = connections.observe(&jobs).await;
    for address in &jobs {
        if observations
            .get(&address.id)
            .is_some_and(|observation| matches!(observation.state, JobState::Ended { .. }))
        {
            release::clean_up(
                folder,
                &*connections.to(address.pool).ok()?.scheduler,
                &address.job,
            )
            .await;
        }
    }
    take_in(record, observations);
    let outcome = record.plan.as_mut()?.planner.outcome(Reading::now())?;
    reservation::cancel(connections, record).await;
    Some(outcome)
}

pub(super) fn take_in(record: &mut Record, observations: BTreeMap<JobId, Observation>) {
    let Some(plan) = &mut record.plan else { return };
    plan.planner
        .absorb(Input::Observed(observations), Reading::now());
    let view = View {
        desired: &record.desired,
        plan,
        linked: &BTreeMap::new(),
        replicas: &[],
    };
    view.fill(&mut record.status);
}
