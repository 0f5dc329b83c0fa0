//! Reaching a job from the login node: directly, or where a firewall forbids that, through a step in the job.

use std::sync::Arc;

use async_trait::async_trait;

use super::commands::{command, srun_in, words};
use crate::error::Result;
use crate::os::role::Role;
use crate::os::sockets::{Address, Stream};
use crate::scheduler::job_dirs::JobDirs;
use crate::text::quote_all;
use crate::transport::{Host, Transport};
use crate::types::JobRef;

pub(super) struct LoginNode {
    pub folders: Arc<JobDirs>,
    /// The user's own allocation, if our jobs are steps in it.
    pub allocation: Option<String>,
}

impl LoginNode {
    async fn bridge(&self, id: &str, node: &str, port: u16) -> Result<Stream> {
        let mut argv = srun_in(id, 1);
        // Before 22.05 steps overlap only in CPUs. `--immediate` keeps attempts from piling up.
        argv.extend(words([
            "--immediate=20",
            "--unbuffered",
            "--gres=none",
            "--mem=0",
            "--job-name=link",
        ]));
        argv.push(format!("--nodelist={node}"));
        argv.extend(Role::Bridge.argv(&self.folders.host.installed.agent, &[&port.to_string()]));
        tracing::info!(
            reason = "the node cannot be reached directly",
            "running {}",
            quote_all(&argv)
        );
        self.folders.host.pipe(command(argv)).await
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
