//! Slurm: a job of our own from `sbatch`, or a step in an allocation that the user already has.

mod accounts;
mod billing;
mod candidates;
mod commands;
mod form;
mod grant;
mod hardware;
mod offer;
mod options;
mod partitions;
mod queue;
mod request;
mod sbatch;
mod search;
mod step;
mod survey;
mod transport;
mod trials;

use std::sync::Arc;

use async_trait::async_trait;

pub(super) use self::commands::time_left;
pub(super) use self::options::SlurmOptions;
use self::sbatch::Sbatch;
use self::step::Step;
use self::transport::LoginNode;
use super::job_dirs::JobDirs;
use super::{
    Connection, Features, PoolOptions, ProfileKey, Scheduler, SchedulerDefinition, StoreAccess,
};
use crate::error::{Error, Result};
use crate::os::{self, cluster_node};
use crate::transport::Prompter;
use crate::types::Listen;
use crate::types::options::{Group, Options};

pub(super) struct Slurm;

#[async_trait]
impl SchedulerDefinition for Slurm {
    fn word(&self) -> &'static str {
        "slurm"
    }

    fn options(&self) -> Option<Group> {
        Some(SlurmOptions::GROUP)
    }

    fn ignored_keys(&self, options: &PoolOptions) -> Vec<&'static str> {
        match options.slurm.jobid {
            Some(_) => vec![
                "force",
                "partition",
                "account",
                "qos",
                "sbatch-arg",
                "mem",
                "disk",
                "time-min",
            ],
            None => vec!["force"],
        }
    }

    fn check_options_elsewhere(&self, options: &PoolOptions, other: &str) -> Result<()> {
        if options.slurm.jobid.is_none() {
            return Ok(());
        }
        Err(Error::usage(format!("--jobid means nothing on {other}"))
            .with_hint("add --on slurm:HOST"))
    }

    /// In `salloc`'s shell that allocation is meant. On a job's own node, the node's GPUs are.
    fn is_ambient(&self, options: &mut Options) -> bool {
        if options.value(options::JOBID.name).is_some() {
            return true;
        }
        let Some(id) = os::var("SLURM_JOB_ID").and_then(|id| id.parse::<u64>().ok()) else {
            return cluster_node::can_submit();
        };
        if cluster_node::is_in_job() {
            return false;
        }
        options.apply(&options::JOBID, id.into());
        true
    }

    fn profile_keys(&self) -> &'static [ProfileKey] {
        &[
            ProfileKey {
                key: "partition",
                example: "\"gpu\"",
                comment: "Without it, one is chosen for each endpoint. `llmjob gpus` lists them.",
                is_partition: false,
            },
            ProfileKey {
                key: "account",
                example: "\"my-project\"",
                comment: "Whom to charge.",
                is_partition: false,
            },
            ProfileKey {
                key: "gpu-flag",
                example: "\"--gpus-per-node={}\"",
                comment: "How this site wants GPUs asked for, if not by --gres.",
                is_partition: false,
            },
            ProfileKey {
                key: "setup",
                example: "[\"module load cuda\"]",
                comment: "Shell lines that run before the engine.",
                is_partition: false,
            },
        ]
    }

    async fn connect(
        &self,
        address: Option<&str>,
        options: &PoolOptions,
        prompter: Prompter,
    ) -> Result<Connection> {
        let site = options.common.clone();
        let mut options = options.slurm.clone();
        let folders = Arc::new(JobDirs::reach(address, &site, true, prompter).await?);
        let allocation = options.jobid.map(|id| id.to_string());
        let scheduler: Arc<dyn Scheduler> = match allocation.clone() {
            Some(allocation) => Arc::new(Step {
                folders: folders.clone(),
                allocation,
            }),
            None => {
                if options.given(Some("-M"), "--clusters").is_none()
                    && let Some(clusters) = commands::default_clusters(&folders.host).await?
                {
                    options.sbatch_arg.push(format!("--clusters={clusters}"));
                }
                Arc::new(Sbatch::new(folders.clone(), options, site))
            }
        };
        let features = Features {
            is_scheduled: true,
            is_elastic: allocation.is_some(),
            runs_images: false,
            minds_queries: allocation.is_none(),
            store: StoreAccess::Direct {
                is_on_this_machine: address.is_none(),
            },
            listen: Listen::AnyPort,
        };
        Ok(Connection {
            features,
            scheduler,
            transport: Arc::new(LoginNode::new(folders, allocation)),
        })
    }
}
