//! Reaching a job from the login node: directly, or where a firewall forbids that, through a step in the job.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::commands::{command, srun_in, words};
use super::request::DOUBTS;
use crate::error::{Error, Kind, Result};
use crate::os::lock;
use crate::os::role::Role;
use crate::os::sockets::{Address, Stream};
use crate::scheduler::job_dirs::JobDirs;
use crate::text::quote_all;
use crate::transport::{Host, Transport};
use crate::types::JobRef;

/// It doubles with each `srun` in a row that has failed.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// After this many refusals in a row, a job is taken to be out of reach for good.
const MAX_REFUSALS: u32 = 4;

pub(super) struct LoginNode {
    folders: Arc<JobDirs>,
    /// The user's own allocation, if our jobs are steps in it.
    allocation: Option<String>,
    /// By Slurm's job id.
    failed_steps: Mutex<HashMap<String, FailedSteps>>,
}

#[derive(Clone)]
struct FailedSteps {
    error: Error,
    refusals: u32,
    pause: Duration,
    at: Instant,
}

impl LoginNode {
    pub fn new(folders: Arc<JobDirs>, allocation: Option<String>) -> Self {
        Self {
            folders,
            allocation,
            failed_steps: Mutex::default(),
        }
    }

    async fn bridge(&self, id: &str, node: &str, port: u16) -> Result<Stream> {
        let mut srun = srun_in(id, 1);
        // Before 22.05 steps overlap only in CPUs. `--immediate` keeps attempts from piling up.
        srun.extend(words([
            "--immediate=20",
            "--unbuffered",
            "--gres=none",
            "--mem=0",
            "--job-name=link",
        ]));
        srun.push(format!("--nodelist={node}"));
        self.check_steps_start(id, node, srun.clone()).await?;

        srun.extend(Role::Bridge.argv(&self.folders.host.installed.agent, &[&port.to_string()]));
        tracing::info!(
            reason = "the node cannot be reached directly",
            "running {}",
            quote_all(&srun)
        );
        self.folders.host.pipe(command(srun)).await
    }

    /// The bridge's own output is the link, so it takes a step of its own to learn why `srun` fails.
    async fn check_steps_start(&self, id: &str, node: &str, mut srun: Vec<String>) -> Result<()> {
        let earlier = lock(&self.failed_steps).get(id).cloned();
        if let Some(earlier) = earlier
            .as_ref()
            .filter(|earlier| earlier.at.elapsed() < earlier.pause)
        {
            return Err(earlier.error.clone());
        }
        srun.push("true".into());
        let output = self.folders.host.run(command(srun)).await?;
        if output.success {
            lock(&self.failed_steps).remove(id);
            return Ok(());
        }

        let is_refusal = !DOUBTS.iter().any(|words| output.stderr.contains(words));
        let refusals = if is_refusal {
            earlier.as_ref().map_or(0, |earlier| earlier.refusals) + 1
        } else {
            0
        };
        let error = Error::new(format!("{node} cannot be reached from the login node, directly or by srun"))
            .because(output.stderr)
            .with_hint("ask the site's support to allow TCP to your own job's node, or `srun --overlap` in your job")
            .of_kind(if refusals >= MAX_REFUSALS { Kind::Unreachable } else { Kind::Unanswered });
        let pause = earlier.map_or(FIRST_PAUSE, |earlier| (earlier.pause * 2).min(MAX_PAUSE));
        let failed = FailedSteps {
            error: error.clone(),
            refusals,
            pause,
            at: Instant::now(),
        };
        lock(&self.failed_steps).insert(id.into(), failed);
        Err(error)
    }
}

#[async_trait]
impl Transport for LoginNode {
    async fn dial(&self, job: &JobRef) -> Result<Option<Stream>> {
        let Some(address) = self.folders.address(job).await? else {
            return Ok(None);
        };
        let connected = self.folders.host.connect(address.clone()).await;
        if connected.is_err()
            && let Address::Tcp { host, port } = address
            && let Some(id) = self.allocation.as_ref().or(job.id.as_ref())
        {
            return self.bridge(id, &host, port).await.map(Some);
        }
        connected.map(Some)
    }

    async fn open_store(&self) -> Result<Stream> {
        self.folders.open_store().await
    }

    fn login_host(&self) -> Option<&Host> {
        self.folders.login_host()
    }

    fn agent(&self) -> Option<&str> {
        self.folders.agent()
    }

    async fn close(&self) {
        self.folders.close().await;
    }
}
