//! A step in an allocation that the user already has. The step is ours to cancel; the allocation never is.

use std::sync::Arc;

use async_trait::async_trait;

use super::commands::{command, for_agents, query, rank_line, srun_in, unexpected_output, words};
use super::partitions;
use super::queue::{self, Row};
use crate::error::{Context, Hint, Result};
use crate::os::process::Liveness;
use crate::scheduler::job_dirs::JobDirs;
use crate::scheduler::{
    Cause, JOB_PREFIX, JobState, Needs, NodeLimit, Observation, Offer, Scheduler, Submission,
    Submitted, Supply,
};
use crate::text::{counted, quote_all};
use crate::types::units::Span;
use crate::types::{Ending, Isolation, JobRef};

pub(super) struct Step {
    pub folders: Arc<JobDirs>,
    pub allocation: String,
}

struct RunningStep {
    id: String,
    name: String,
    nodes: Vec<String>,
}

impl Step {
    async fn allocation(&self) -> Result<Option<Row>> {
        // Asking by id would fail once the job is purged.
        Ok(queue::rows(&self.folders.host, None)
            .await?
            .into_iter()
            .find(|row| row.id == self.allocation))
    }

    async fn steps(&self) -> Result<Vec<RunningStep>> {
        let argv = words(["squeue", "--me", "--steps", "--format=%i|%N|%j"]);
        let listing = query(&self.folders.host, argv).await?;
        if !listing
            .lines()
            .any(|line| line.trim().starts_with("STEPID|"))
        {
            return Err(unexpected_output("squeue", &listing));
        }
        let parse = |line: &str| {
            let mut fields = line.trim().splitn(3, '|');
            Some(RunningStep {
                id: fields.next()?.into(),
                nodes: queue::node_names(fields.next()?),
                name: fields.next()?.into(),
            })
        };
        let is_ours = |step: &RunningStep| step.id.split('.').next() == Some(&self.allocation);
        Ok(listing.lines().filter_map(parse).filter(is_ours).collect())
    }

    fn srun(&self, submission: &Submission) -> Vec<String> {
        let mut argv = srun_in(&self.allocation, submission.resources.nodes);
        argv.extend(for_agents());
        argv.extend(words([
            "--unbuffered",
            &format!("--job-name={}", submission.name),
        ]));
        argv.extend(self.folders.run_script(&submission.name));
        argv
    }

    async fn observe_one(
        &self,
        job: &JobRef,
        allocation: Option<&Row>,
        steps: &[RunningStep],
    ) -> Result<Observation> {
        let srun = self
            .folders
            .process(&job.name)
            .await?
            .map(|(_, liveness)| liveness);
        let step = steps.iter().find(|step| step.name == job.name);
        let state = match (allocation.and_then(Row::live), srun) {
            (Some(JobState::Ending), _) => JobState::Ending,
            (
                Some(JobState::Running {
                    time_left,
                    is_suspended,
                    ..
                }),
                _,
            ) if let Some(step) = step => JobState::Running {
                nodes: step.nodes.clone(),
                elapsed: None,
                time_left,
                is_suspended,
            },
            (Some(_), Some(Liveness::Alive)) => JobState::Queued {
                reason: "starting a step".into(),
                expected: None,
            },
            (_, None) => JobState::Absent,
            // Slurm kills a step of which one node hangs, in the words that it has for `scancel`.
            (Some(_), _)
                if self
                    .folders
                    .exit_record(job)
                    .await?
                    .is_some_and(|record| matches!(record.ending, Ending::Lost(_))) =>
            {
                self.folders.ended(job).await?
            }
            // `scancel` kills a step outright, which leaves only Slurm's own notice.
            (Some(_), _)
                if self
                    .folders
                    .log(job)
                    .await?
                    .is_some_and(|log| log.contains(" CANCELLED AT ")) =>
            {
                JobState::Ended {
                    cause: Cause::Cancelled,
                    ran: None,
                }
            }
            (Some(_), _) => self.folders.ended(job).await?,
            (None, _) => {
                match queue::cause(
                    allocation.map(|row| row.state.as_str()),
                    self.folders.exit_record(job).await?,
                    "",
                ) {
                    // The user has left the allocation's shell.
                    Cause::Unknown | Cause::Lost(_) => JobState::Ended {
                        cause: Cause::Cancelled,
                        ran: None,
                    },
                    cause => JobState::Ended { cause, ran: None },
                }
            }
        };
        Ok(Observation {
            id: Some(self.allocation.clone()),
            state,
            grant: None,
        })
    }
}

#[async_trait]
impl Scheduler for Step {
    async fn offer(&self, _needs: &Needs) -> Result<Offer> {
        let row = self
            .allocation()
            .await?
            .filter(|row| row.state == "RUNNING");
        let row = row.context(format!("you have no running job {}", self.allocation));
        let row = row.hint("`squeue --me` lists your jobs; leave out --jobid to get a new one")?;
        let gpus = partitions::gpus_in(&row.allocation.gpus_per_node)
            .into_iter()
            .next();
        let nodes = row.allocation.nodes;
        Ok(Offer {
            node_limit: Some(NodeLimit {
                count: nodes,
                reason: format!("job {} has {}", self.allocation, counted(nodes, "node")),
                hint: "leave out --jobid to get a job of its own",
            }),
            node_gpus: gpus.as_ref().map(|gpus| gpus.count),
            gpu_name: gpus.and_then(|gpus| gpus.kind),
            ..Offer::in_allocation(row.time_left, Isolation::Required)
        })
    }

    async fn supply(&self, needs: &Needs) -> Result<Option<Vec<Supply>>> {
        let offer = self.offer(needs).await?;
        let supply = offer.node_gpus.map(|total| Supply {
            pool: format!("job {}", self.allocation),
            gpu: offer.gpu_name,
            total,
            time_limit: offer.longest_time.map(Span),
            ..Supply::default()
        });
        Ok(Some(supply.into_iter().collect()))
    }

    fn describe(&self, submission: &Submission) -> String {
        let srun = quote_all(&self.srun(submission));
        let mut preamble = format!("# llmjob runs this script with: {srun}\n");
        if submission.resources.nodes > 1 {
            preamble += &rank_line();
        }
        self.folders.script(&submission.name, &preamble)
    }

    async fn submit(&self, submission: &Submission) -> Submitted {
        if let Err(error) = self
            .folders
            .write(submission, self.describe(submission))
            .await
        {
            return Submitted::before_asking(error);
        }
        let launched = self
            .folders
            .launch(&submission.name, command(self.srun(submission)))
            .await;
        launched.map_or_else(Submitted::Unknown, |_| Submitted::Accepted {
            id: self.allocation.clone(),
        })
    }

    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Observation>> {
        let steps = self.steps().await?;
        let allocation = self.allocation().await?;
        futures_util::future::try_join_all(
            jobs.iter()
                .map(|job| self.observe_one(job, allocation.as_ref(), &steps)),
        )
        .await
    }

    async fn cancel(&self, job: &JobRef) -> Result<()> {
        match self
            .steps()
            .await?
            .into_iter()
            .find(|step| step.name == job.name)
        {
            Some(step) => query(
                &self.folders.host,
                words(["scancel", "--signal=TERM", &step.id]),
            )
            .await
            .map(drop),
            None => self.folders.terminate(&job.name).await,
        }
    }

    async fn clean_up(&self, job: &JobRef) -> Result<String> {
        self.folders.clean_up(job).await
    }

    async fn list(&self) -> Result<Vec<JobRef>> {
        let ours = self
            .steps()
            .await?
            .into_iter()
            .filter(|step| step.name.starts_with(JOB_PREFIX));
        Ok(ours
            .map(|step| JobRef {
                name: step.name,
                id: Some(self.allocation.clone()),
            })
            .collect())
    }
}
