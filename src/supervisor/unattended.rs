//! Endpoints that have no supervisor, and jobs that have no endpoint.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::planner::{Input, Outcome};
use super::record::{Folder, Plan, Record};
use super::status::{EndReason, State};
use super::{reservation, view};
use crate::backend::{self, Backend, JobRef, Seen, Sighting};
use crate::error::{Error, Result};
use crate::host::Prompter;
use crate::os::clock::Reading;
use crate::spec::config::Home;

const REFRESH_TIMEOUT: Duration = Duration::from_secs(15);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(90);
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);

/// Brings a detached endpoint's record up to date with its jobs, if the target can be asked without a prompt.
/// Nothing is submitted or cancelled.
pub(crate) async fn refresh(folder: &Folder, record: Record) -> Record {
    if record.status.state != State::Detached {
        return record;
    }
    tokio::time::timeout(REFRESH_TIMEOUT, refreshed(folder)).await.ok().flatten().unwrap_or(record)
}

async fn refreshed(folder: &Folder) -> Option<Record> {
    let _lock = folder.lock().ok()??;
    let mut record = folder.read().ok()?.filter(|record| record.status.state == State::Detached)?;
    let outcome = if record.plan.is_some() {
        let options = record.spec.options.for_reaching();
        let backend = backend::connect(&record.spec.target, &options, Prompter::default()).await.ok()?;
        let outcome = look_at_jobs(folder, &*backend, &mut record).await;
        backend.close().await;
        outcome
    } else {
        Some(Outcome::orderly(EndReason::Abandoned, "its supervisor died before any job was submitted"))
    };
    record.supervisor = None;
    if let Some(Outcome { reason, detail, error }) = outcome {
        record.status.end_reason = Some(reason);
        record.error = error;
        record.status.change(State::Ended, detail);
    }
    folder.save(&record).ok().map(|()| record)
}

/// Returns how the endpoint has ended, if it has.
async fn look_at_jobs(folder: &Folder, backend: &dyn Backend, record: &mut Record) -> Option<Outcome> {
    let plan = record.plan.as_mut()?;
    plan.planner.resume(Reading::now());
    let jobs: Vec<_> = live_jobs(plan).into_iter().map(|(_, job)| job).collect();
    let sightings = if jobs.is_empty() { Vec::new() } else { backend.observe(&jobs).await.unwrap_or_default() };
    for (job, sighting) in jobs.iter().zip(&sightings) {
        if matches!(sighting.seen, Seen::Ended { .. }) {
            sweep(folder, backend, job).await;
        }
    }
    take_in(record, sightings);
    let outcome = record.plan.as_mut()?.planner.outcome(Reading::now())?;
    reservation::cancel(backend, record).await;
    Some(outcome)
}

/// The jobs that are not known to have ended, with their numbers.
pub(super) fn live_jobs(plan: &Plan) -> Vec<(u32, JobRef)> {
    let live = plan.planner.jobs().iter().filter(|job| !job.has_ended());
    live.map(|job| (job.number, plan.blueprint.job_ref(job))).collect()
}

/// `sightings` are those of the [`live_jobs`], in order.
pub(super) fn take_in(record: &mut Record, sightings: Vec<Sighting>) {
    let Some(plan) = &mut record.plan else { return };
    let numbers = live_jobs(plan).into_iter().map(|(number, _)| number);
    plan.planner.absorb(Input::Observed(numbers.zip(sightings).collect()), Reading::now());
    view::fill(&mut record.status, plan, &BTreeMap::new(), &[]);
}

/// Removes what a job has left behind, and keeps its last words.
pub(super) async fn sweep(folder: &Folder, backend: &dyn Backend, job: &JobRef) {
    let last_words = crate::text::last_lines(&backend.sweep(job).await.unwrap_or_default(), 10);
    if !last_words.is_empty() {
        folder.job_log().append(&format!("{last_words}\n"));
    }
}

/// This user's jobs on a target that belong to none of this machine's endpoints.
pub(crate) async fn strays(home: &Home, backend: &dyn Backend) -> Result<Vec<JobRef>> {
    let live = Folder::all(home).into_iter().filter(|(_, record)| !record.has_ended());
    let stems: Vec<_> = live.filter_map(|(_, record)| Some(record.plan?.blueprint.stem)).collect();
    Ok(backend.list().await?.into_iter().filter(|job| !stems.iter().any(|stem| job.name.starts_with(stem))).collect())
}

/// Cancels jobs, waits until they are gone, and removes what they leave. `poll` is the least time between queries.
pub(crate) async fn release(backend: &dyn Backend, jobs: &[JobRef], poll: Duration) -> Result<()> {
    cancel_and_wait(backend, jobs, poll).await?;
    futures_util::future::try_join_all(jobs.iter().map(|job| backend.sweep(job))).await.map(drop)
}

/// Returns the last sighting of each job. A failed command is tried again, and one job's does not hold up the others.
pub(super) async fn cancel_and_wait(backend: &dyn Backend, jobs: &[JobRef], poll: Duration) -> Result<Vec<Sighting>> {
    let started = Instant::now();
    let mut live: Vec<_> = jobs.iter().collect();
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    loop {
        let mut trouble = None;
        for job in &live {
            trouble = backend.cancel(job).await.err().or(trouble);
        }
        tokio::time::sleep(SHORTEST_PAUSE).await;
        let is_out_of_time = started.elapsed() > CANCEL_TIMEOUT;
        match backend.observe(jobs).await {
            Ok(sightings) => {
                live = jobs.iter().zip(&sightings).filter(|(_, one)| one.seen.is_live()).map(|(job, _)| job).collect();
                // A job that the scheduler is taking down holds nothing that we could still release.
                let is_ending = sightings.iter().any(|sighting| sighting.seen == Seen::Ending);
                if live.is_empty() && (is_out_of_time || !is_ending) {
                    return Ok(sightings);
                }
            }
            Err(error) => trouble = Some(error),
        }
        if is_out_of_time {
            return Err(Error::new("cannot confirm that the jobs are gone")
                .because(trouble.map(|error| format!("{error:#}")).unwrap_or_default())
                .with_hint("run `llmjob stop` again; left alone, they end after --linger"));
        }
        tokio::time::sleep((started.elapsed() / 4).max(poll)).await;
    }
}
