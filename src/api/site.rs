//! A target that has been reached, for work that starts no endpoint.

use std::collections::BTreeSet;

use serde_json::Value;

use super::client::Client;
use super::flags::OptionBuilder;
use crate::config::{Config, PoolSpec};
use crate::error::Result;
use crate::gpu::Device;
use crate::provision::StoreClient;
use crate::registry::layout::endpoint_of;
use crate::registry::{TargetCache, release};
use crate::scheduler::{Connection, Needs, Supply};
use crate::types::status::{Event, JobStatus, State, Status};
use crate::types::units::Size;
use crate::types::{JobRef, StoreSettings};

/// A target, and options that go over its profile's.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Place {
    pub(super) flags: OptionBuilder,
}

impl Place {
    /// The default target.
    pub fn new() -> Self {
        Self::default()
    }

    /// The target or profile, as `--on` takes it.
    pub fn on(self, target: impl Into<String>) -> Self {
        self.option("on", target.into())
    }

    /// Sets any option by its key in a profile, such as `option("namespace", "my-team")`.
    pub fn option(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.flags.set(key, &value.into());
        self
    }
}

/// A connection to a target. [`close`](Self::close) it when done, which also removes any pod that was started for it.
pub struct Site {
    pub(super) client: Client,
    /// With all of the profile's options, not only those about the target.
    pub(super) pool: PoolSpec,
    pub(super) connection: Connection,
}

impl Client {
    /// Logs in to a target.
    ///
    /// # Errors
    ///
    /// If the place or the configuration is wrong, or the target does not answer.
    pub async fn reach(&self, place: &Place) -> Result<Site> {
        self.connect(self.locate(&Config::load(self.home())?, place)?)
            .await
    }

    pub(super) fn locate(&self, config: &Config, place: &Place) -> Result<PoolSpec> {
        let (pool, warnings) = PoolSpec::locate(config, place.flags.checked()?)?;
        for warning in warnings {
            self.emit(Event::Warning(warning));
        }
        Ok(pool)
    }

    pub(super) async fn connect(&self, pool: PoolSpec) -> Result<Site> {
        let connection = pool.connect(self.machines.here.prompter.clone()).await?;
        Ok(Site {
            client: self.clone(),
            pool,
            connection,
        })
    }
}

impl Site {
    /// As [`Status::target`] has it.
    pub fn target(&self) -> String {
        self.pool.target.to_string()
    }

    /// The GPUs that the user can get, how soon, and at what charge.
    ///
    /// # Errors
    ///
    /// If the scheduler does not answer.
    pub async fn gpus(&self) -> Result<Vec<Supply>> {
        if let Some(supplies) = self.connection.scheduler.supply(&self.needs()?).await? {
            return Ok(supplies);
        }
        let stream = self.connection.transport.open_store().await?;
        let machine = StoreClient::open(stream, &StoreSettings::default(), &[])
            .await?
            .host;
        let supply = |device: &Device| Supply {
            pool: format!("{} GPU {}", machine.hostname, device.id),
            free: device.is_mostly_free().map(u32::from),
            gpu: device.gpu.as_ref().map(|gpu| gpu.name.clone()),
            total: 1,
            note: device
                .free
                .map(|free| format!("{} free", Size(free).rounded())),
            ..Supply::default()
        };
        Ok(machine.gpus.devices.iter().map(supply).collect())
    }

    /// Every endpoint on this target: those that this machine supervises, those that its login node does, and the
    /// [`orphans`](Self::orphans) that belong to neither.
    ///
    /// # Errors
    ///
    /// If the scheduler does not answer.
    pub async fn endpoints(&self, with_ended: bool) -> Result<Vec<Status>> {
        // A job is on record before it is submitted, so in this order no new one is taken for an orphan.
        let mut orphans = self.orphans().await?;
        let login_node = self.connection.transport.login_host();
        let mut statuses = self
            .client
            .machines
            .list_on(&self.pool.target, login_node, with_ended)
            .await;
        let live = statuses
            .iter()
            .filter(|status| status.state != State::Ended);
        let known: BTreeSet<_> = live
            .flat_map(|status| &status.jobs)
            .map(|job| &job.name)
            .collect();
        orphans.retain(|orphan| orphan.jobs.iter().all(|job| !known.contains(&job.name)));
        statuses.extend(orphans);
        Ok(statuses)
    }

    /// This user's jobs there that belong to none of this machine's endpoints, each as a detached endpoint.
    ///
    /// # Errors
    ///
    /// If the scheduler does not answer.
    pub async fn orphans(&self) -> Result<Vec<Status>> {
        let name_of = |job: &JobRef| endpoint_of(&job.name).unwrap_or(&job.name).to_owned();
        let describe = |job: JobRef| Status {
            name: name_of(&job),
            state: State::Detached,
            detail: format!(
                "this machine has no record of it, but another may be supervising it: if not, `llmjob stop {} --on {}` ends it",
                name_of(&job),
                self.target()
            ),
            target: self.target(),
            jobs: vec![JobStatus {
                id: job.id,
                name: job.name,
                ..JobStatus::default()
            }],
            ..Status::default()
        };
        let jobs = release::orphans(self.client.home(), &*self.connection.scheduler).await?;
        Ok(jobs.into_iter().map(describe).collect())
    }

    /// Those of a job with this site's options, in the form that it last accepted.
    pub(super) fn needs(&self) -> Result<Needs> {
        Ok(Needs {
            form: TargetCache::load(self.client.home(), &self.pool.target)?.form,
            ..Needs::of(&self.pool.options.lifetime, &self.pool.options.resources)
        })
    }

    /// Ends the connection.
    pub async fn close(&self) {
        self.connection.transport.close().await;
    }
}

impl std::fmt::Debug for Site {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Site")
            .field("target", &self.pool.target)
            .finish_non_exhaustive()
    }
}
