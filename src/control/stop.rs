//! Stopping endpoints. It depends on nothing but reaching the scheduler: any of our files may be damaged, and the disk
//! full.

use std::time::Duration;

use tokio::time::Instant;

use super::calls::{StopEndpoints, StopReport};
use super::machines::{Machines, connect_to};
use super::stop_here::Stopped;
use crate::config::PoolSpec;
use crate::error::{Context, Error, Result};
use crate::registry::layout::endpoint_of;
use crate::registry::{EndpointDir, Pointer, Stopping, release};
use crate::scheduler::{Connection, Target};
use crate::transport::Host;
use crate::types::status::{EndReason, State};
use crate::types::{JobRef, slug};

/// For the process that keeps an endpoint's port here to learn of its end.
const FORWARDER_TIMEOUT: Duration = Duration::from_secs(5);

impl Machines {
    /// If one of them does not exist, none is stopped.
    pub async fn stop_each(&self, names: &[&str]) -> Result<Vec<Stopped>> {
        let mut dirs = Vec::new();
        let mut pointers = Vec::new();
        for name in names {
            match Pointer::read(&self.here.home, name).transpose() {
                Some(pointer) => pointers.push((name.to_string(), pointer)),
                None => dirs.push(
                    self.here
                        .dir(name)
                        .map_err(|error| with_way_to_orphans(error, name))?,
                ),
            }
        }
        Ok(self.stop_everywhere(dirs, pointers).await)
    }

    pub async fn stop_all(&self) -> Vec<Stopped> {
        let mut pointers = Pointer::every(&self.here.home);
        pointers.retain(|(_, pointer)| !pointer.as_ref().is_ok_and(Pointer::has_ended));
        self.stop_everywhere(EndpointDir::every(&self.here.home), pointers)
            .await
    }

    async fn stop_everywhere(
        &self,
        dirs: Vec<EndpointDir>,
        pointers: Vec<(String, Result<Pointer>)>,
    ) -> Vec<Stopped> {
        let mut stopped = self.here.stop(dirs).await;
        for (name, pointer) in pointers {
            match async { self.stop_elsewhere(pointer?).await }.await {
                Ok(elsewhere) => stopped.extend(elsewhere),
                Err(error) => stopped.push(Stopped::endpoint(name, Err(error))),
            }
        }
        stopped
    }

    /// Its machine is asked even if it has ended, since another endpoint may have taken its name there.
    async fn stop_elsewhere(&self, pointer: Pointer) -> Result<Vec<Stopped>> {
        let name = pointer.name().to_owned();
        let call = StopEndpoints {
            name: Some(name.clone()),
            target: None,
        };
        let mut reports = self.control_of(pointer.clone()).call(call).await?;
        if reports.is_empty() && !pointer.has_ended() {
            // Its files there are gone, and its jobs may not be.
            let connection = pointer.pool.connect(self.here.prompter.clone()).await?;
            let released = self
                .release_orphans(&pointer.pool, &connection, Some(&name))
                .await;
            connection.transport.close().await;
            released?;
            reports.push(StopReport {
                name,
                outcome: Some(Ok(())),
                last: None,
            });
        }
        Ok(close_pointers(reports, vec![pointer]).await)
    }

    /// Ends the endpoints on one target, or the one with this name, and also their jobs that this machine has no record
    /// of.
    pub async fn stop_on(&self, pool: &PoolSpec, name: Option<&str>) -> Vec<Stopped> {
        let dirs = EndpointDir::every(&self.here.home)
            .into_iter()
            .filter(|dir| name.is_none_or(|name| dir.name() == name));
        let mut endpoints: Vec<_> = dirs.filter_map(Stopping::of).collect();
        endpoints.retain(|endpoint| !endpoint.knows_its_target() || endpoint.is_on(&pool.target));
        let (mut stopped, without_target) = self.here.stop_together(endpoints).await;

        let release = async {
            let connection = pool.connect(self.here.prompter.clone()).await?;
            if let Some(host) = connection.transport.login_host() {
                stopped.extend(self.stop_on_login_node(host, &pool.target, name).await);
            }
            let orphans = self.release_orphans(pool, &connection, name).await;
            connection.transport.close().await;
            orphans
        };
        let orphans = match release.await {
            Ok(orphans) => orphans,
            Err(error) => {
                stopped.push(Stopped {
                    what: format!("the other jobs on {}", pool.target),
                    outcome: Err(error),
                });
                return stopped;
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

        for endpoint in without_target {
            // Its jobs may be on another target, unless they were found here or the user has said that they would be.
            if name.is_some() || orphans.iter().any(|job| belongs_to(job, &endpoint.name())) {
                endpoint.close_as_on(&pool.target, &*self.here.listener);
                stopped.push(Stopped::endpoint(endpoint.name(), Ok(())));
            } else {
                stopped.push(Stopped::endpoint(
                    endpoint.name(),
                    Err(endpoint.target_is_lost()),
                ));
            }
        }
        stopped
    }

    async fn stop_on_login_node(
        &self,
        host: &Host,
        target: &Target,
        name: Option<&str>,
    ) -> Vec<Stopped> {
        let home = &self.here.home;
        let mut pointers = Vec::new();
        for (own_name, pointer) in Pointer::every(home)
            .into_iter()
            .filter(|(own, _)| name.is_none_or(|name| name == own))
        {
            match pointer {
                Ok(pointer) if pointer.pool.target == *target && !pointer.has_ended() => {
                    pointers.push(pointer)
                }
                Err(_) if name.is_some() => Pointer::forget(home, &own_name),
                _ => {}
            }
        }
        let call = StopEndpoints {
            name: name.map(Into::into),
            target: Some(target.as_named_there()),
        };
        match async {
            connect_to(host)
                .await?
                .call(call, &*self.here.listener)
                .await
        }
        .await
        {
            Ok(reports) => close_pointers(reports, pointers).await,
            // It is a failure even if their jobs can be cancelled, since a supervisor there might submit others.
            Err(error) => vec![Stopped {
                what: format!("the unattended endpoints on {target}"),
                outcome: Err(error).context("cannot ask the login node about its endpoints"),
            }],
        }
    }

    async fn release_orphans(
        &self,
        pool: &PoolSpec,
        connection: &Connection,
        name: Option<&str>,
    ) -> Result<Vec<JobRef>> {
        let scheduler = &*connection.scheduler;
        let mut orphans = release::orphans(&self.here.home, scheduler).await?;
        orphans.retain(|job| name.is_none_or(|name| belongs_to(job, name)));
        release::release(scheduler, &orphans, pool.options.common.poll()).await?;
        Ok(orphans)
    }
}

/// Brings up to date the pointers to the endpoints that were to be stopped, and waits for their ports here to close.
async fn close_pointers(reports: Vec<StopReport>, pointers: Vec<Pointer>) -> Vec<Stopped> {
    for mut pointer in pointers {
        match reports.iter().find(|report| report.name == pointer.name()) {
            Some(StopReport {
                last: Some(last), ..
            }) => pointer.update(last.clone()),
            Some(StopReport {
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
        let started = Instant::now();
        while pointer.has_ended()
            && pointer.forwarder().is_some()
            && started.elapsed() < FORWARDER_TIMEOUT
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    reports
        .into_iter()
        .filter_map(|report| {
            Some(Stopped {
                outcome: report.outcome?,
                what: report.name,
            })
        })
        .collect()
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
