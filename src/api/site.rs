//! A target that has been reached, for work that starts no endpoint.

use serde_json::Value;

use super::client::Client;
use super::flags::Flags;
use crate::config::{self, Config, Located, PoolSpec};
use crate::error::Result;
use crate::gpu::Device;
use crate::provision::StoreClient;
use crate::scheduler::{Connection, Needs, Supply};
use crate::supervisor::{TargetCache, endpoint_of, release};
use crate::types::status::{Event, JobStatus, State, Status};
use crate::types::units::Size;
use crate::types::{JobRef, StoreSettings};

/// A target, and options that go over its profile's.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Place {
    pub(super) flags: Flags,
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
        self.connect(self.locate(&Config::load(&self.home)?, place)?)
            .await
    }

    pub(super) fn locate(&self, config: &Config, place: &Place) -> Result<PoolSpec> {
        let Located {
            target,
            options,
            warnings,
        } = config::locate(config, place.flags.checked()?)?;
        for warning in warnings {
            self.tell(Event::Warning(warning));
        }
        Ok(PoolSpec { target, options })
    }

    pub(super) async fn connect(&self, pool: PoolSpec) -> Result<Site> {
        let connection = pool
            .target
            .connect(&pool.options, self.prompter.clone())
            .await?;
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
        let machine = StoreClient::begin(stream, &StoreSettings::default(), &[])
            .await?
            .site;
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
                state: "unknown".into(),
                ..JobStatus::default()
            }],
            ..Status::default()
        };
        let jobs = release::orphans(&self.client.home, &*self.connection.scheduler).await?;
        Ok(jobs.into_iter().map(describe).collect())
    }

    /// Those of a job with this site's options, in the form that it last accepted.
    pub(super) fn needs(&self) -> Result<Needs> {
        Ok(Needs {
            form: TargetCache::load(&self.client.home, &self.pool.target)?.form,
            ..Needs::of(&self.pool.options)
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
