//! Stopping endpoints. It depends on nothing but reaching the scheduler: any of our files may be damaged, and the disk
//! full.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::client::Client;
use super::elsewhere::Request;
use super::site::{Place, Site};
use crate::config::Config;
use crate::error::{Context, Error, Result};
use crate::scheduler::Target;
use crate::supervisor::stopping::Stopping;
use crate::supervisor::{EndpointDir, Pointer, Snapshot, endpoint_of, release};
use crate::types::options::TargetOptions;
use crate::types::status::{EndReason, Event, State};
use crate::types::{JobRef, slug};

/// For the process that keeps an endpoint's port here to hear of its end.
const FORWARDER_TIMEOUT: Duration = Duration::from_secs(5);

/// What came of stopping one endpoint, or one job that had none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stopped {
    /// The endpoint's name, or the job's id and name.
    pub what: String,
    /// `Ok` if its jobs are confirmed gone.
    pub outcome: Result<()>,
}

/// The same, as one machine tells it to another.
#[derive(Serialize, Deserialize)]
pub(super) struct StoppedThere {
    name: String,
    /// `None` if it had ended already.
    outcome: Option<Result<()>>,
    last: Option<Snapshot>,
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
        let mut folders = Vec::new();
        let mut pointers = Vec::new();
        for name in names {
            match self.pointer(name).transpose() {
                Some(pointer) => pointers.push((name.to_string(), pointer)),
                None => folders.push(
                    self.folder(name)
                        .map_err(|error| with_way_to_orphans(error, name))?,
                ),
            }
        }
        Ok(self.stop_here_and_there(folders, pointers).await)
    }

    /// Ends every endpoint that this machine knows of.
    pub async fn stop_all(&self) -> Vec<Stopped> {
        let mut pointers = self.pointers();
        pointers.retain(|(_, pointer)| !pointer.as_ref().is_ok_and(Pointer::has_ended));
        self.stop_here_and_there(EndpointDir::every(&self.home), pointers)
            .await
    }

    async fn stop_here_and_there(
        &self,
        folders: Vec<EndpointDir>,
        pointers: Vec<(String, Result<Pointer>)>,
    ) -> Vec<Stopped> {
        let mut stopped = self.stop_folders(folders).await;
        for (name, pointer) in pointers {
            match async { self.stop_there(pointer?).await }
                .await
                .context(format!("cannot stop {name}"))
            {
                Ok(there) => stopped.extend(there),
                Err(error) => stopped.push(Stopped {
                    what: name,
                    outcome: Err(error),
                }),
            }
        }
        stopped
    }

    /// Its machine is asked even if it has ended, since another may have taken its name there.
    async fn stop_there(&self, pointer: Pointer) -> Result<Vec<Stopped>> {
        let name = pointer.name().to_owned();
        let mut there: Vec<StoppedThere> = self
            .call(
                &pointer,
                Request::Stop {
                    name: Some(name.clone()),
                    target: None,
                },
            )
            .await?;
        if there.is_empty() && !pointer.has_ended() {
            // Its files there are gone, and its jobs may not be.
            let site = self.connect(pointer.pool.clone()).await?;
            let released = self.release_orphans(&site, Some(&name)).await;
            site.close().await;
            released?;
            there.push(StoppedThere {
                name,
                outcome: Some(Ok(())),
                last: None,
            });
        }
        Ok(self.take_in_stops(there, vec![pointer]).await)
    }

    /// Ends this machine's endpoints that have this name and are on this target, as far as those are given.
    pub(super) async fn stop_for_another(
        &self,
        name: Option<&str>,
        target: Option<&Target>,
    ) -> Vec<StoppedThere> {
        let is_meant = |folder: &EndpointDir| {
            let is_on_target =
                |endpoint: Stopping| target.is_none_or(|target| endpoint.is_on(target));
            name.is_none_or(|name| folder.name() == name)
                && Stopping::of(folder.clone()).is_none_or(is_on_target)
        };
        let folders: Vec<_> = EndpointDir::every(&self.home)
            .into_iter()
            .filter(is_meant)
            .collect();
        let stopped = self.stop_folders(folders.clone()).await;
        let describe = |folder: EndpointDir| {
            let name = folder.name();
            let outcome = stopped
                .iter()
                .find(|one| one.what == name)
                .map(|one| one.outcome.clone());
            StoppedThere {
                last: self.snapshot(&name).ok(),
                name,
                outcome,
            }
        };
        folders.into_iter().map(describe).collect()
    }

    /// Brings up to date the pointers to those that were to be stopped, and waits for their ports here to close.
    async fn take_in_stops(
        &self,
        there: Vec<StoppedThere>,
        pointers: Vec<Pointer>,
    ) -> Vec<Stopped> {
        for mut pointer in pointers {
            match there.iter().find(|one| one.name == pointer.name()) {
                Some(StoppedThere {
                    last: Some(last), ..
                }) => pointer.update(last.clone()),
                Some(StoppedThere {
                    outcome: Some(Err(_)),
                    ..
                }) => {}
                // It was never started, or its files there have been removed.
                _ => {
                    let mut last = pointer.last.clone();
                    last.status.state = State::Ended;
                    last.status.end_reason = Some(EndReason::Stopped);
                    last.status.pid = None;
                    pointer.update(last);
                }
            }
            let started = tokio::time::Instant::now();
            while pointer.has_ended()
                && pointer.forwarder().is_some()
                && started.elapsed() < FORWARDER_TIMEOUT
            {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        there
            .into_iter()
            .filter_map(|one| {
                Some(Stopped {
                    outcome: one.outcome?,
                    what: one.name,
                })
            })
            .collect()
    }

    /// Those that the target's login node supervises. If it cannot be asked, they end when their jobs are cancelled.
    async fn stop_on_login_node(&self, site: &Site, name: Option<&str>) -> Vec<Stopped> {
        let target = &site.pool.target;
        let mut pointers = Vec::new();
        for (own_name, pointer) in self
            .pointers()
            .into_iter()
            .filter(|(own, _)| name.is_none_or(|name| name == own))
        {
            match pointer {
                Ok(pointer) if pointer.pool.target == *target && !pointer.has_ended() => {
                    pointers.push(pointer)
                }
                Err(_) if name.is_some() => Pointer::forget(&self.home, &own_name),
                _ => {}
            }
        }
        let request = Request::Stop {
            name: name.map(Into::into),
            target: Some(target.as_named_there()),
        };
        match site.ask_login_node(request).await {
            Ok(Some(there)) => self.take_in_stops(there, pointers).await,
            Ok(None) => Vec::new(),
            // One of them would only submit its jobs again.
            Err(error) => vec![Stopped {
                what: format!("the unattended endpoints on {target}"),
                outcome: Err(error).context("cannot ask the login node about its endpoints"),
            }],
        }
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
        let folders = EndpointDir::every(&self.home)
            .into_iter()
            .filter(|folder| name.is_none_or(|name| folder.name() == name));
        let mut endpoints: Vec<_> = folders.filter_map(Stopping::of).collect();
        endpoints.retain(|endpoint| !endpoint.knows_its_target() || endpoint.is_on(&pool.target));
        let (mut stopped, lost) = self.stop_together(endpoints).await;

        let release = async {
            let site = self.connect(pool.clone()).await?;
            stopped.extend(self.stop_on_login_node(&site, name).await);
            let orphans = self.release_orphans(&site, name).await;
            site.close().await;
            orphans
        };
        let orphans = match release.await {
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

    async fn stop_folders(&self, folders: Vec<EndpointDir>) -> Vec<Stopped> {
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

    async fn release_orphans(&self, site: &Site, name: Option<&str>) -> Result<Vec<JobRef>> {
        let scheduler = &*site.connection.scheduler;
        let mut orphans = release::orphans(&self.home, scheduler).await?;
        orphans.retain(|job| name.is_none_or(|name| belongs_to(job, name)));
        release::release(
            scheduler,
            &orphans,
            TargetOptions::from_options(&site.pool.options).poll(),
        )
        .await?;
        Ok(orphans)
    }
}

/// Its files may have been lost, and its jobs still run.
fn with_way_to_orphans(error: Error, name: &str) -> Error {
    let hint = format!(
        "{}; `llmjob stop {name} --on TARGET` also ends one that this machine has no record of",
        error.hint().unwrap_or("check its name")
    );
    error.rehinted(hint)
}

fn belongs_to(job: &JobRef, endpoint: &str) -> bool {
    endpoint_of(&job.name) == Some(&slug(endpoint, ""))
}
