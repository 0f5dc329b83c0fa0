//! A step in an allocation that the user already has. The step is ours to cancel; the allocation never is.

use async_trait::async_trait;

use super::queue::{self, Row};
use super::{command, partitions, query, srun_in, words};
use crate::backend::folder::Folders;
use crate::backend::{Backend, Cause, JOB_PREFIX, JobRef, Offer, Seen, Sighting, Submission, Submitted, Supply};
use crate::error::{Context, Hint, Result};
use crate::host::Host;
use crate::link::messages::{Isolation, Listen};
use crate::os::process::Liveness;
use crate::os::sockets::Stream;
use crate::text::quote_all;

pub(crate) struct Step {
    folders: Folders,
    allocation: String,
}

impl Step {
    pub(in crate::backend) fn new(folders: Folders, allocation: u64) -> Self {
        Self { folders, allocation: allocation.to_string() }
    }

    async fn allocation(&self) -> Result<Option<Row>> {
        // Asking by id would fail once the job is purged.
        Ok(queue::rows(&self.folders.host, None).await?.into_iter().find(|row| row.id == self.allocation))
    }

    /// The ids and names of the allocation's running steps.
    async fn steps(&self) -> Result<Vec<(String, String)>> {
        let listing =
            query(&self.folders.host, words(["squeue", "--noheader", "--me", "--steps", "--format=%i|%j"])).await?;
        let steps = listing.lines().filter_map(|line| line.trim().split_once('|'));
        let ours = steps.filter(|(id, _)| id.split_once('.').is_some_and(|(job, _)| job == self.allocation));
        Ok(ours.map(|(id, name)| (id.into(), name.into())).collect())
    }

    fn srun(&self, submission: &Submission) -> Vec<String> {
        let mut argv = srun_in(&self.allocation);
        argv.extend(words(["--whole", "--unbuffered", "--export=ALL", &format!("--job-name={}", submission.name)]));
        argv.extend(self.folders.run_script(&submission.name));
        argv
    }

    async fn sight(&self, job: &JobRef, allocation: Option<&Row>, steps: &[(String, String)]) -> Result<Sighting> {
        let srun = self.folders.process(&job.name).await?.map(|(_, liveness)| liveness);
        let seen = match (allocation.and_then(Row::live), srun) {
            (Some(Seen::Ending), _) => Seen::Ending,
            (Some(Seen::Running { node, time_left, .. }), _) if steps.iter().any(|(_, name)| *name == job.name) => {
                Seen::Running { node, elapsed: None, time_left }
            }
            (Some(_), Some(Liveness::Alive)) => Seen::Queued { reason: "starting a step".into(), expected: None },
            (_, None) => Seen::Absent,
            // `scancel` kills a step outright, which leaves only Slurm's own notice.
            (Some(_), _) if self.folders.log(job).await?.is_some_and(|log| log.contains(" CANCELLED AT ")) => {
                Seen::Ended { cause: Cause::Cancelled, ran: None }
            }
            (Some(_), _) => self.folders.ended(job).await?,
            (None, _) => {
                match queue::cause(allocation.map(|row| row.state.as_str()), self.folders.epitaph(job).await?, "") {
                    // The user has left the allocation's shell.
                    Cause::Unknown | Cause::Lost(_) => Seen::Ended { cause: Cause::Cancelled, ran: None },
                    cause => Seen::Ended { cause, ran: None },
                }
            }
        };
        Ok(Sighting { id: Some(self.allocation.clone()), seen, grant: None })
    }
}

#[async_trait]
impl Backend for Step {
    async fn offer(&self) -> Result<Offer> {
        let row = self.allocation().await?.filter(|row| row.state == "RUNNING");
        let row = row.context(format!("you have no running job {}", self.allocation));
        let row = row.hint("`squeue --me` lists your jobs; leave out --jobid to get a new one")?;
        let gpus = partitions::gpus_in(&row.allocation.gpus_per_node).into_iter().next();
        Ok(Offer {
            scheduled: true,
            usual_time: row.time_left,
            longest_time: row.time_left,
            node_gpus: gpus.as_ref().map(|gpus| gpus.count),
            gpu_name: gpus.and_then(|gpus| gpus.kind),
            ..Offer::plain(Listen::AnyPort, Isolation::Required)
        })
    }

    async fn supply(&self) -> Result<Vec<Supply>> {
        let Offer { gpu_name, node_gpus, longest_time, .. } = self.offer().await?;
        let (pool, time_limit) = (format!("job {}", self.allocation), longest_time.map(crate::spec::units::Span));
        Ok(node_gpus
            .map(|total| Supply { pool, gpu: gpu_name, total, time_limit, ..Supply::default() })
            .into_iter()
            .collect())
    }

    async fn describe(&self, submission: &Submission) -> Result<String> {
        let srun = quote_all(&self.srun(submission));
        Ok(self.folders.script(&submission.name, &format!("# llmjob runs this script with: {srun}\n")))
    }

    async fn submit(&self, submission: &Submission) -> Submitted {
        let written = async { self.folders.write(submission, self.describe(submission).await?).await };
        if let Err(error) = written.await {
            return Submitted::before_asking(error);
        }
        let launched = self.folders.launch(&submission.name, command(self.srun(submission))).await;
        launched.map_or_else(Submitted::Unknown, |_| Submitted::Accepted { id: self.allocation.clone() })
    }

    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Sighting>> {
        let (steps, allocation) = (self.steps().await?, self.allocation().await?);
        futures_util::future::try_join_all(jobs.iter().map(|job| self.sight(job, allocation.as_ref(), &steps))).await
    }

    async fn cancel(&self, job: &JobRef) -> Result<()> {
        match self.steps().await?.into_iter().find(|(_, name)| *name == job.name) {
            Some((step, _)) => query(&self.folders.host, words(["scancel", "--signal=TERM", &step])).await.map(drop),
            None => self.folders.terminate(&job.name).await,
        }
    }

    async fn dial(&self, job: &JobRef) -> Result<Option<Stream>> {
        super::dial(&self.folders, job, Some(srun_in(&self.allocation))).await
    }

    async fn sweep(&self, job: &JobRef) -> Result<String> {
        self.folders.sweep(job).await
    }

    async fn list(&self) -> Result<Vec<JobRef>> {
        let ours = self.steps().await?.into_iter().filter(|(_, name)| name.starts_with(JOB_PREFIX));
        Ok(ours.map(|(_, name)| JobRef { name, id: Some(self.allocation.clone()) }).collect())
    }

    async fn errands(&self) -> Result<Stream> {
        self.folders.errands().await
    }

    fn host(&self) -> Option<&Host> {
        Some(&self.folders.host)
    }
}
