//! Watching an endpoint on this machine for a forwarder on another, and starting it if that is asked for.

use std::time::Duration;

use super::calls::{EndpointUpdate, PortRoute, WatchEndpoint};
use super::daemon::{Daemon, DaemonTask, Until};
use super::this_machine::ThisMachine;
use crate::error::{Error, Result};
use crate::os;
use crate::os::process::Liveness;
use crate::os::sockets::Address;
use crate::registry::{EndpointDir, Record, Snapshot};
use crate::rpc::Parts;
use crate::supervisor::{Assignment, detached};
use crate::types::status::{State, Status};

const PAUSE_WHILE_CHANGING: Duration = Duration::from_millis(250);
const PAUSE_WHILE_READY: Duration = Duration::from_secs(1);
/// A site that keeps killing the supervisor means it.
const MAX_ADOPTIONS: u32 = 3;

impl ThisMachine {
    pub(super) async fn watch(
        &self,
        call: &WatchEndpoint,
        updates: &Parts<EndpointUpdate>,
    ) -> Result<()> {
        let name = match &call.name {
            Some(name) => name.clone(),
            None => self.default_name()?,
        };
        let dir = EndpointDir::of(&self.home, &name)?;
        dir.settle().await;
        let mut reported = Status::default();
        if let Some(assignment) = call
            .start
            .clone()
            .filter(|assignment| !is_running(&dir, assignment))
        {
            let mut supervisor =
                Daemon::launch(DaemonTask::Supervise(assignment), Until::Ready).await?;
            supervisor
                .wait_until_started(&self.prompter, &*self.listener)
                .await?;
            // The other machine must know the URL before any event names it.
            updates.send(update_of(&dir, dir.record()?));
            // Until it is ready, the supervisor reports more than its record has, such as downloads.
            tokio::select! {
                _ = supervisor.wait_until_done(&self.prompter, &*self.listener) => {}
                ended = self.send_updates(&name, updates, |_| {}) => return ended,
            }
            reported = dir.record()?.status;
        }

        let emit_changes = |status: &Status| {
            if status.state != State::Ended {
                self.emit_differences(&reported, status);
                reported = status.clone();
            }
        };
        self.send_updates(&name, updates, emit_changes).await
    }

    async fn send_updates(
        &self,
        name: &str,
        updates: &Parts<EndpointUpdate>,
        mut after_each: impl FnMut(&Status),
    ) -> Result<()> {
        let dir = self.dir(name)?;
        let mut sent: Option<Status> = None;
        let mut adoptions = 0;
        loop {
            let record = if adoptions < MAX_ADOPTIONS {
                self.current(name).await?.1
            } else {
                detached::refresh(&dir, dir.record()?).await
            };
            let status = record.status.clone();
            if sent.as_ref() != Some(&status) {
                adoptions += u32::from(sent.is_some_and(|sent| sent.pid != status.pid));
                updates.send(update_of(&dir, record));
                after_each(&status);
            }
            if status.state == State::Ended {
                return Ok(());
            }
            if status.state == State::Detached {
                let hint = format!("on its login node, `llmjob attach {name} --detach` adopts it");
                return Err(
                    Error::new(format!("the supervisor of {name} has gone")).with_hint(hint)
                );
            }
            tokio::time::sleep(if status.is_ready() {
                PAUSE_WHILE_READY
            } else {
                PAUSE_WHILE_CHANGING
            })
            .await;
            sent = Some(status);
        }
    }
}

fn is_running(dir: &EndpointDir, assignment: &Assignment) -> bool {
    let (Ok(Some(record)), Assignment::Serve { desired, .. }) = (dir.read(), assignment) else {
        return false;
    };
    record.is_supervised() && record.is_meant_by(desired)
}

fn update_of(dir: &EndpointDir, record: Record) -> EndpointUpdate {
    EndpointUpdate {
        route: route_to(dir, &record),
        snapshot: Snapshot::of(dir, record),
    }
}

fn route_to(dir: &EndpointDir, record: &Record) -> Result<PortRoute> {
    let name = &record.desired.name;
    let Some(supervisor) = record
        .supervisor
        .as_ref()
        .filter(|_| record.is_supervised())
    else {
        let hint = if record.has_ended() {
            "serve it again".into()
        } else {
            format!("on that machine, `llmjob attach {name} --detach` adopts it")
        };
        let problem = format!("{name} is {} on {}", record.status.state, os::hostname());
        return Err(Error::new(problem)
            .because(&record.status.detail)
            .with_hint(hint));
    };

    let host = &supervisor.host;
    let is_on_this_node = supervisor.liveness() != Liveness::Elsewhere;
    match record.forwarding_port {
        Some(port) => Ok(PortRoute {
            address: if is_on_this_node {
                Address::loopback(port)
            } else {
                Address::Tcp {
                    host: host.clone(),
                    port,
                }
            },
            identity: Some(dir.secrets()?.link.supervisor),
        }),
        None if is_on_this_node => Ok(PortRoute {
            address: Address::loopback(record.port),
            identity: None,
        }),
        None => Err(Error::new(format!(
            "{name} listens only on {host}, and this login has reached another node"
        ))
        .with_hint(format!(
            "name {host} in --on, or serve it with --unattended"
        ))),
    }
}
