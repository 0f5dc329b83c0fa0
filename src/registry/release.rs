//! Releasing jobs with no supervisor, and finding those that have no endpoint.

use std::time::Duration;

use tokio::time::Instant;

use super::endpoint_dir::EndpointDir;
use super::endpoints;
use crate::config::Home;
use crate::error::{Error, Result};
use crate::scheduler::{JobState, Observation, Scheduler};
use crate::types::JobRef;

const CANCEL_TIMEOUT: Duration = Duration::from_secs(90);
const MIN_PAUSE: Duration = Duration::from_millis(200);

/// This user's jobs on a target that belong to none of this machine's endpoints.
pub(crate) async fn orphans(home: &Home, scheduler: &dyn Scheduler) -> Result<Vec<JobRef>> {
    let stems: Vec<_> = endpoints::live(home)
        .filter_map(|record| Some(record.plan?.layout.stem))
        .collect();
    let mut jobs = scheduler.list().await?;
    jobs.retain(|job| !stems.iter().any(|stem| job.name.starts_with(stem)));
    Ok(jobs)
}

/// Cancels jobs, waits until they are gone, and removes what they leave. `poll` is the least time between queries.
pub(crate) async fn release(
    scheduler: &dyn Scheduler,
    jobs: &[JobRef],
    poll: Duration,
) -> Result<()> {
    cancel_and_wait(scheduler, jobs, poll).await?;
    futures_util::future::try_join_all(jobs.iter().map(|job| scheduler.clean_up(job))).await?;
    Ok(())
}

/// Removes what a job has left behind, and keeps the end of its output with the endpoint.
pub(crate) async fn clean_up(dir: &EndpointDir, scheduler: &dyn Scheduler, job: &JobRef) {
    let output = scheduler.clean_up(job).await.unwrap_or_default();
    let last_lines = crate::text::last_lines(&output, 10);
    if !last_lines.is_empty() {
        dir.job_log().append(&format!("{last_lines}\n"));
    }
}

/// Returns the last observation of each job. A failed command is tried again, and holds up no other job's.
pub(crate) async fn cancel_and_wait(
    scheduler: &dyn Scheduler,
    jobs: &[JobRef],
    poll: Duration,
) -> Result<Vec<Observation>> {
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    let started = Instant::now();
    let mut live: Vec<_> = jobs.iter().collect();
    loop {
        let mut fault = None;
        for job in &live {
            fault = scheduler.cancel(job).await.err().or(fault);
        }
        tokio::time::sleep(MIN_PAUSE).await;
        let is_out_of_time = started.elapsed() > CANCEL_TIMEOUT;
        match scheduler.observe(jobs).await {
            Ok(observations) => {
                live = jobs
                    .iter()
                    .zip(&observations)
                    .filter(|(_, one)| one.state.is_live())
                    .map(|(job, _)| job)
                    .collect();
                // A job that the scheduler is taking down holds nothing that we could still release.
                let is_ending = observations
                    .iter()
                    .any(|observation| observation.state == JobState::Ending);
                if live.is_empty() && (is_out_of_time || !is_ending) {
                    return Ok(observations);
                }
            }
            Err(error) => fault = Some(error),
        }
        if is_out_of_time {
            return Err(Error::new("cannot confirm that the jobs are gone")
                .because(fault.map(|error| format!("{error:#}")).unwrap_or_default())
                .with_hint("run `llmjob stop` again; left alone, they end after --linger"));
        }
        tokio::time::sleep((started.elapsed() / 4).max(poll)).await;
    }
}
