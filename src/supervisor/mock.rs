//! A scheduler in memory, for the tests of placement, the executor and the status. Its jobs never have an agent.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use tempfile::TempDir;

use super::placement::Placer;
use super::plan::Plan;
use crate::config::{self, DesiredState, Home, Layer};
use crate::error::{Error, Kind, Result};
use crate::link::tls::{self, Keys};
use crate::os::lock;
use crate::os::sockets::Stream;
use crate::registry::Connections;
use crate::scheduler::{
    Cause, Connection, Features, JobState, Needs, Observation, Offer, Scheduler, StoreAccess,
    Submission, Submitted, Supply,
};
use crate::transport::Transport;
use crate::types::{Isolation, JobRef, Listen};

pub(super) const NODE_GPUS: u32 = 4;

/// A home, and a cluster for its endpoints.
pub(super) struct MockSite {
    pub home: Home,
    pub keys: Keys,
    scheduler: Arc<MockScheduler>,
    _folder: TempDir,
}

#[derive(Default)]
struct MockScheduler(Mutex<MockCluster>);

#[derive(Default)]
pub(super) struct MockCluster {
    /// By name.
    pub jobs: BTreeMap<String, JobState>,
    pub submissions: Vec<Submission>,
    pub cancellations: u32,
    pub queries: u32,
    /// What every query fails with.
    pub outage: Option<Kind>,
    /// The most GPUs that a job is allowed.
    pub gpu_limit: Option<u32>,
}

impl MockSite {
    pub fn new() -> Self {
        tls::install_provider();
        let folder = tempfile::tempdir().unwrap();
        Self {
            home: Home {
                config: folder.path().into(),
                state: folder.path().into(),
            },
            keys: Keys::generate().unwrap(),
            scheduler: Arc::default(),
            _folder: folder,
        }
    }

    pub fn cluster(&self) -> MutexGuard<'_, MockCluster> {
        lock(&self.scheduler.0)
    }

    pub fn connections(&self) -> Connections {
        let features = Features {
            is_scheduled: true,
            is_elastic: false,
            runs_images: false,
            minds_queries: false,
            store: StoreAccess::InJob {
                path: "/models".into(),
                outlasts_jobs: true,
            },
            listen: Listen::AnyPort,
        };
        let spec = self
            .desired(&["m"], &[])
            .pools
            .into_values()
            .next()
            .unwrap();
        Connections::only(
            spec,
            Connection {
                features,
                scheduler: self.scheduler.clone(),
                transport: self.scheduler.clone(),
            },
        )
    }

    /// Its models are served by a command, and so need no files.
    pub fn desired(&self, models: &[&str], options: &[(&str, &str)]) -> DesiredState {
        let mut flags = Layer::default();
        for (key, value) in [("on", "cluster"), ("command", "serve {port}")]
            .iter()
            .chain(options)
        {
            flags.set(key, &(*value).into()).unwrap();
        }
        let models: Vec<_> = models.iter().map(ToString::to_string).collect();
        let mut defaults = Layer::default();
        defaults.set("port", &"auto".into()).unwrap();
        config::resolve(&self.home, &models, &flags, &defaults)
            .unwrap()
            .desired
    }

    pub async fn plan(&self, desired: &DesiredState) -> Result<Plan> {
        let connections = self.connections();
        let placer =
            Placer::new(&self.home, desired, &connections, &self.keys.agent, &drop).await?;
        placer.first_plan().await
    }
}

#[async_trait]
impl Scheduler for MockScheduler {
    async fn offer(&self, _needs: &Needs) -> Result<Offer> {
        Ok(Offer {
            partition: Some("gpu".into()),
            usual_time: Some(Duration::from_secs(3600)),
            longest_time: Some(Duration::from_secs(24 * 3600)),
            node_gpus: Some(NODE_GPUS),
            ..Offer::plain(Isolation::Required)
        })
    }

    async fn supply(&self, _needs: &Needs) -> Result<Option<Vec<Supply>>> {
        Ok(None)
    }

    fn describe(&self, submission: &Submission) -> String {
        submission.name.clone()
    }

    async fn try_out(&self, submission: &Submission) -> Result<Option<Timestamp>> {
        match lock(&self.0).gpu_limit {
            Some(limit) if submission.resources.gpus.count > limit => {
                Err(Error::new("too many GPUs"))
            }
            _ => Ok(None),
        }
    }

    async fn submit(&self, submission: &Submission) -> Submitted {
        let mut cluster = lock(&self.0);
        cluster.jobs.insert(
            submission.name.clone(),
            JobState::Queued {
                reason: "Priority".into(),
                expected: None,
            },
        );
        cluster.submissions.push(submission.clone());
        Submitted::Accepted {
            id: cluster.submissions.len().to_string(),
        }
    }

    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Observation>> {
        let mut cluster = lock(&self.0);
        cluster.queries += 1;
        if let Some(kind) = cluster.outage {
            return Err(Error::new("the scheduler is down").of_kind(kind));
        }
        let observe = |job: &JobRef| Observation {
            id: job.id.clone(),
            state: cluster
                .jobs
                .get(&job.name)
                .cloned()
                .unwrap_or(JobState::Absent),
            grant: None,
        };
        Ok(jobs.iter().map(observe).collect())
    }

    async fn cancel(&self, job: &JobRef) -> Result<()> {
        let mut cluster = lock(&self.0);
        cluster.cancellations += 1;
        cluster.jobs.insert(
            job.name.clone(),
            JobState::Ended {
                cause: Cause::Cancelled,
                ran: None,
            },
        );
        Ok(())
    }

    async fn clean_up(&self, _job: &JobRef) -> Result<String> {
        Ok(String::new())
    }

    async fn list(&self) -> Result<Vec<JobRef>> {
        Ok(Vec::new())
    }
}

#[async_trait]
impl Transport for MockScheduler {
    async fn dial(&self, _job: &JobRef) -> Result<Option<Stream>> {
        Ok(None)
    }

    async fn open_store(&self) -> Result<Stream> {
        Err(Error::new("only a job can reach the store"))
    }

    fn agent(&self) -> Option<&str> {
        None
    }

    async fn close(&self) {}
}
