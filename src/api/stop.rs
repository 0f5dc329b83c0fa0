//! Stopping endpoints. It depends on nothing but reaching the scheduler: any of our files may be damaged, and the disk
//! full.

use super::client::Client;
use super::site::Place;
use crate::config::{Config, PoolSpec};
use crate::error::{Context, Result};
use crate::scheduler::Target;
use crate::supervisor::stopping::Stopping;
use crate::supervisor::{Folder, endpoint_of, release};
use crate::types::options::TargetOptions;
use crate::types::status::Event;
use crate::types::{JobRef, slug};

/// What came of stopping one endpoint, or one job that had none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stopped {
    /// The endpoint's name, or the job's id and name.
    pub what: String,
    /// `Ok` if its jobs are confirmed gone.
    pub outcome: Result<()>,
}

impl Stopped {
    fn endpoint(endpoint: &Stopping, outcome: Result<()>) -> Self {
        Self {
            what: endpoint.name(),
            outcome: outcome.context(format!("cannot stop {}", endpoint.name())),
        }
    }
}

impl Client {
    /// Ends an endpoint, and confirms that its jobs are gone. It needs no supervisor, and no readable state.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, or its jobs cannot be confirmed gone.
    pub async fn stop(&self, name: &str) -> Result<()> {
        self.stop_each(&[name])
            .await?
            .into_iter()
            .try_for_each(|stopped| stopped.outcome)
    }

    /// Ends these endpoints together. One that has ended already is left out of the result.
    ///
    /// # Errors
    ///
    /// If one of them does not exist. Then none is stopped.
    pub async fn stop_each(&self, names: &[&str]) -> Result<Vec<Stopped>> {
        let folders = names
            .iter()
            .map(|name| self.folder(name))
            .collect::<Result<Vec<_>>>()?;
        Ok(self.stop_folders(folders).await)
    }

    /// Ends every endpoint that this machine knows of.
    pub async fn stop_all(&self) -> Vec<Stopped> {
        self.stop_folders(Folder::every(&self.home)).await
    }

    /// Ends the endpoints on one target, or the one with this name, and also their jobs that this machine has no record
    /// of.
    ///
    /// # Errors
    ///
    /// If the place is wrong.
    pub async fn stop_on(&self, place: &Place, name: Option<&str>) -> Result<Vec<Stopped>> {
        let pool = self
            .locate(&self.config_for_stopping(place)?, place)?
            .for_reaching();
        let folders = Folder::every(&self.home)
            .into_iter()
            .filter(|folder| name.is_none_or(|name| folder.name() == name));
        let mut endpoints: Vec<_> = folders.filter_map(Stopping::of).collect();
        endpoints.retain(|endpoint| !endpoint.knows_its_target() || endpoint.is_on(&pool.target));
        let (mut stopped, lost) = self.stop_together(endpoints).await;

        let orphans = match self.release_orphans(&pool, name).await {
            Ok(orphans) => orphans,
            Err(error) => {
                stopped.push(Stopped {
                    what: format!("the other jobs on {}", pool.target),
                    outcome: Err(error),
                });
                return Ok(stopped);
            }
        };
        for job in &orphans {
            let what = format!(
                "job {} ({})",
                job.id.as_deref().unwrap_or_default(),
                job.name
            );
            stopped.push(Stopped {
                what,
                outcome: Ok(()),
            });
        }
        for endpoint in lost {
            // Its jobs may be on another target, unless they were found here or the user has said that they would be.
            if name.is_some() || orphans.iter().any(|job| belongs_to(job, &endpoint.name())) {
                endpoint.close_as_on(&pool.target, &|event| self.tell(event));
                stopped.push(Stopped::endpoint(&endpoint, Ok(())));
            } else {
                stopped.push(Stopped::endpoint(&endpoint, Err(endpoint.target_is_lost())));
            }
        }
        Ok(stopped)
    }

    async fn stop_folders(&self, folders: Vec<Folder>) -> Vec<Stopped> {
        let (mut stopped, lost) = self
            .stop_together(folders.into_iter().filter_map(Stopping::of).collect())
            .await;
        stopped.extend(
            lost.iter()
                .map(|endpoint| Stopped::endpoint(endpoint, Err(endpoint.target_is_lost()))),
        );
        stopped
    }

    /// Also returns the endpoints whose files no longer say where their jobs are.
    async fn stop_together(&self, mut endpoints: Vec<Stopping>) -> (Vec<Stopped>, Vec<Stopping>) {
        // All are asked first, so that they wind down at the same time.
        for endpoint in &mut endpoints {
            endpoint.ask_supervisor();
        }
        let mut stopped = Vec::new();
        let mut lost = Vec::new();
        for mut endpoint in endpoints {
            endpoint.wait_for_supervisor().await;
            if endpoint.knows_its_target() {
                let released = endpoint
                    .release(&self.prompter, &|event| self.tell(event))
                    .await;
                stopped.push(Stopped::endpoint(&endpoint, released));
            } else {
                lost.push(endpoint);
            }
        }
        (stopped, lost)
    }

    /// A target that is written out needs no configuration.
    fn config_for_stopping(&self, place: &Place) -> Result<Config> {
        let on = TargetOptions::from_options(&place.flags.checked()?.alone()).on;
        let is_written_out = on.is_some_and(|on| {
            on.parse::<Target>()
                .is_ok_and(|target| target.to_string() == on)
        });
        match Config::load(&self.home) {
            Err(error) if is_written_out => {
                self.tell(Event::Warning(format!("{error:#}")));
                Ok(Config::default())
            }
            config => config,
        }
    }

    async fn release_orphans(&self, pool: &PoolSpec, name: Option<&str>) -> Result<Vec<JobRef>> {
        let site = self.connect(pool.clone()).await?;
        let scheduler = &*site.connection.scheduler;
        let release = async {
            let mut orphans = release::orphans(&self.home, scheduler).await?;
            orphans.retain(|job| name.is_none_or(|name| belongs_to(job, name)));
            release::release(
                scheduler,
                &orphans,
                TargetOptions::from_options(&pool.options).poll(),
            )
            .await?;
            Ok(orphans)
        };
        let released = release.await;
        site.close().await;
        released
    }
}

fn belongs_to(job: &JobRef, endpoint: &str) -> bool {
    endpoint_of(&job.name) == Some(&slug(endpoint, ""))
}
