//! A plain machine, here or over ssh. A job is a process that outlives its supervisor.

use async_trait::async_trait;

use super::folder::Folders;
use super::{Backend, JobRef, Offer, Seen, Sighting, Submission, Submitted, Supply, slurm};
use crate::engine::gpus::Device;
use crate::errand::Errands;
use crate::error::{Error, Result};
use crate::host::{Command, Host};
use crate::link::messages::{Isolation, Listen};
use crate::os;
use crate::os::process::Liveness;
use crate::os::sockets::Stream;
use crate::spec::target;
use crate::spec::units::Size;

pub(super) struct Machine {
    folders: Folders,
    local: bool,
}

impl Machine {
    pub fn new(folders: Folders, local: bool) -> Self {
        Self { folders, local }
    }

    async fn sight(&self, job: &JobRef) -> Result<Sighting> {
        let Some((process, liveness)) = self.folders.process(&job.name).await? else {
            return Ok(Sighting { id: None, seen: Seen::Absent, grant: None });
        };
        let seen = match liveness {
            Liveness::Alive => Seen::Running { node: process.host, elapsed: None, time_left: None },
            Liveness::Elsewhere if self.folders.epitaph(job).await?.is_none() => {
                let problem = format!("the job runs on {}, which is not the machine that was reached", process.host);
                return Err(Error::new(problem).with_hint("name that machine itself, not an alias for several"));
            }
            Liveness::Gone | Liveness::Elsewhere => self.folders.ended(job).await?,
        };
        Ok(Sighting { id: Some(process.pid.to_string()), seen, grant: None })
    }
}

#[async_trait]
impl Backend for Machine {
    async fn offer(&self) -> Result<Offer> {
        let in_job = self.local && target::on_compute_node();
        let time_left = match os::var("SLURM_JOB_ID").filter(|_| in_job) {
            Some(id) => slurm::time_left(&self.folders.host, &id).await,
            None => None,
        };
        let isolation = if self.local && !in_job { Isolation::Preferred } else { Isolation::Required };
        Ok(Offer { usual_time: time_left, longest_time: time_left, ..Offer::plain(Listen::UnixSocket, isolation) })
    }

    async fn supply(&self) -> Result<Vec<Supply>> {
        let site = Errands::begin(self.errands().await?, &Default::default(), &[]).await?.site;
        let supply = |device: Device| Supply {
            pool: format!("{} GPU {}", site.hostname, device.id),
            free: device.is_mostly_free().map(u32::from),
            gpu: device.gpu.map(|gpu| gpu.name),
            total: 1,
            note: device.free.map(|free| format!("{} free", Size(free).rounded())),
            ..Supply::default()
        };
        Ok(site.gpus.devices.iter().cloned().map(supply).collect())
    }

    async fn describe(&self, submission: &Submission) -> Result<String> {
        Ok(self.folders.script(&submission.name, ""))
    }

    async fn submit(&self, submission: &Submission) -> Submitted {
        if let Err(error) = self.folders.write(submission, self.folders.script(&submission.name, "")).await {
            return Submitted::before_asking(error);
        }
        match self.folders.launch(&submission.name, Command::new(self.folders.run_script(&submission.name))).await {
            Ok(pid) => Submitted::Accepted { id: pid.to_string() },
            Err(error) => Submitted::Unknown(error),
        }
    }

    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Sighting>> {
        futures_util::future::try_join_all(jobs.iter().map(|job| self.sight(job))).await
    }

    async fn cancel(&self, job: &JobRef) -> Result<()> {
        self.folders.terminate(&job.name).await
    }

    async fn dial(&self, job: &JobRef) -> Result<Option<Stream>> {
        let Some(address) = self.folders.address(job).await? else { return Ok(None) };
        self.folders.host.connect(address).await.map(Some)
    }

    async fn sweep(&self, job: &JobRef) -> Result<String> {
        self.folders.sweep(job).await
    }

    async fn list(&self) -> Result<Vec<JobRef>> {
        let mut running = Vec::new();
        for name in self.folders.host.list(self.folders.root()).await? {
            if let Some((process, Liveness::Alive)) = self.folders.process(&name).await? {
                running.push(JobRef { name, id: Some(process.pid.to_string()) });
            }
        }
        Ok(running)
    }

    async fn errands(&self) -> Result<Stream> {
        self.folders.errands().await
    }

    fn host(&self) -> Option<&Host> {
        Some(&self.folders.host)
    }
}
