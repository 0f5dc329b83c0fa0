//! A plain machine, here or over ssh. A job is a process that outlives its supervisor.

use std::sync::Arc;

use async_trait::async_trait;

use super::job_dirs::JobDirs;
use super::{
    Connection, Features, JobState, Needs, NodeLimit, Observation, Offer, PoolOptions, ProfileKey,
    Scheduler, SchedulerDefinition, StoreAccess, Submission, Submitted, Supply, slurm,
};
use crate::error::{Error, Result};
use crate::os::process::Liveness;
use crate::os::{self, cluster_node};
use crate::transport::{Command, Prompter};
use crate::types::{Isolation, JobRef, Listen};

pub(super) struct Local;

#[async_trait]
impl SchedulerDefinition for Local {
    fn word(&self) -> &'static str {
        "local"
    }

    fn prefix(&self) -> &'static str {
        "ssh"
    }

    fn ignored_keys(&self, _options: &PoolOptions) -> Vec<&'static str> {
        vec!["mem", "disk", "queue-timeout", "time-min"]
    }

    fn check_options_elsewhere(&self, options: &PoolOptions, other: &str) -> Result<()> {
        if options.common.gpu_ids.is_empty() {
            return Ok(());
        }
        Err(
            Error::usage(format!("on {other} the scheduler picks the GPUs"))
                .with_hint("use --gpus, not --gpu-ids"),
        )
    }

    fn profile_keys(&self) -> &'static [ProfileKey] {
        &[ProfileKey {
            key: "gpu-ids",
            example: "[0, 1]",
            comment: "Which GPUs to use.",
            is_partition: false,
        }]
    }

    async fn connect(
        &self,
        address: Option<&str>,
        options: &PoolOptions,
        prompter: Prompter,
    ) -> Result<Connection> {
        let is_on_this_machine = address.is_none();
        let folders = Arc::new(JobDirs::reach(address, &options.common, false, prompter).await?);
        Ok(Connection {
            features: Features {
                is_scheduled: false,
                is_elastic: true,
                runs_images: false,
                minds_queries: false,
                store: StoreAccess::Direct { is_on_this_machine },
                listen: Listen::UnixSocket,
            },
            scheduler: Arc::new(Machine {
                folders: folders.clone(),
                is_this_one: is_on_this_machine,
            }),
            transport: folders,
        })
    }
}

struct Machine {
    folders: Arc<JobDirs>,
    is_this_one: bool,
}

impl Machine {
    async fn observe_one(&self, job: &JobRef) -> Result<Observation> {
        let Some((process, liveness)) = self.folders.process(&job.name).await? else {
            return Ok(Observation {
                id: None,
                state: JobState::Absent,
                grant: None,
            });
        };
        let state = match liveness {
            Liveness::Alive => JobState::Running {
                nodes: vec![process.host],
                elapsed: None,
                time_left: None,
                is_suspended: false,
            },
            Liveness::Elsewhere if self.folders.exit_record(job).await?.is_none() => {
                let problem = format!(
                    "the job runs on {}, which is not the machine that was reached",
                    process.host
                );
                return Err(Error::new(problem)
                    .with_hint("name that machine itself, not an alias for several"));
            }
            Liveness::Gone | Liveness::Elsewhere => self.folders.ended(job).await?,
        };
        Ok(Observation {
            id: Some(process.pid.to_string()),
            state,
            grant: None,
        })
    }
}

#[async_trait]
impl Scheduler for Machine {
    async fn offer(&self, _needs: &Needs) -> Result<Offer> {
        let offer = if self.is_this_one && cluster_node::is_in_job() {
            let time_left = match os::var("SLURM_JOB_ID") {
                Some(id) => slurm::time_left(&self.folders.host, &id).await,
                None => None,
            };
            Offer::in_allocation(time_left, Isolation::Required)
        } else {
            Offer::plain(Isolation::Required)
        };
        let node_limit = NodeLimit {
            count: 1,
            reason: "this target is one machine".into(),
            hint: "use a cluster, with --on slurm:HOST or --on k8s; in a job of several nodes, add --on slurm --jobid $SLURM_JOB_ID",
        };
        Ok(Offer {
            node_limit: Some(node_limit),
            ..offer
        })
    }

    async fn supply(&self, _needs: &Needs) -> Result<Option<Vec<Supply>>> {
        Ok(None)
    }

    fn describe(&self, submission: &Submission) -> String {
        self.folders.script(&submission.name, "")
    }

    async fn submit(&self, submission: &Submission) -> Submitted {
        if let Err(error) = self
            .folders
            .write(submission, self.describe(submission))
            .await
        {
            return Submitted::before_asking(error);
        }
        match self
            .folders
            .launch(
                &submission.name,
                Command::new(self.folders.run_script(&submission.name)),
            )
            .await
        {
            Ok(pid) => Submitted::Accepted {
                id: pid.to_string(),
            },
            Err(error) => Submitted::Unknown(error),
        }
    }

    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Observation>> {
        futures_util::future::try_join_all(jobs.iter().map(|job| self.observe_one(job))).await
    }

    async fn cancel(&self, job: &JobRef) -> Result<()> {
        self.folders.terminate(&job.name).await
    }

    async fn clean_up(&self, job: &JobRef) -> Result<String> {
        self.folders.clean_up(job).await
    }

    async fn list(&self) -> Result<Vec<JobRef>> {
        let mut running = Vec::new();
        for name in self.folders.host.list(self.folders.root()).await? {
            if let Some((process, Liveness::Alive)) = self.folders.process(&name).await? {
                running.push(JobRef {
                    name,
                    id: Some(process.pid.to_string()),
                });
            }
        }
        Ok(running)
    }
}
