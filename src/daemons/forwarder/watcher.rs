//! Keeping up with a forwarded endpoint, across lost connections and new supervisors.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::control::calls::{EndpointUpdate, PortRoute, WatchEndpoint};
use crate::control::{PendingCall, ThisMachine, connect_to, with_url};
use crate::error::{Error, Kind, Result};
use crate::registry::{Pointer, on_ready, variables};
use crate::transport::Host;
use crate::types::status::{Change, Event, State, Status};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Watcher<'a> {
    pub here: &'a ThisMachine,
    pub host: &'a Host,
    pub url: &'a str,
    pub route: &'a watch::Sender<Result<PortRoute>>,
    pub pointer: Option<Pointer>,
    /// The shell line of `--on-ready`, until it has been run.
    pub on_ready: Option<String>,
    pub latest: EndpointUpdate,
}

impl Watcher<'_> {
    /// Returns once the endpoint has ended. `see` is shown each new status.
    pub async fn follow(
        &mut self,
        mut watching: PendingCall<WatchEndpoint>,
        mut see: impl FnMut(&Status),
    ) -> Result<()> {
        loop {
            self.run_if_ready();
            see(&self.latest.snapshot.status);
            let remote_url = &self.latest.snapshot.status.url;
            match watching
                .next_part(|event| self.here.emit(with_url(event, remote_url, self.url)))
                .await
            {
                Ok(Some(update)) => self.apply(update),
                Ok(None) => return Ok(()),
                Err(error) if watching.is_broken() => watching = self.reconnect(error).await?,
                Err(error) => return Err(error),
            }
        }
    }

    fn run_if_ready(&mut self) {
        let snapshot = &self.latest.snapshot;
        if let Some(line) = self
            .on_ready
            .take_if(|_| snapshot.status.state == State::Ready)
        {
            let status = Status {
                url: self.url.into(),
                ..snapshot.status.clone()
            };
            let here = self.here.clone();
            on_ready::start(
                &line,
                variables::for_endpoint(&status, &snapshot.api_key, None),
                move |event| here.emit(event),
            );
        }
    }

    fn apply(&mut self, update: EndpointUpdate) {
        drop(self.route.send_replace(update.route.clone()));
        if let Some(pointer) = &mut self.pointer {
            pointer.update(update.snapshot.clone());
        }
        self.latest = update;
    }

    async fn reconnect(&self, mut error: Error) -> Result<PendingCall<WatchEndpoint>> {
        let name = &self.latest.snapshot.desired.name;
        loop {
            // The next login may reach another node, where the same address is something else.
            drop(self.route.send_replace(Err(error.clone())));
            self.here.emit(Event::Changed(Change {
                at: jiff::Timestamp::now(),
                state: State::Reconnecting,
                detail: format!("{error:#}"),
            }));
            sleep(RETRY_PAUSE).await;
            error = match connect_to(self.host).await {
                Ok(client) => {
                    return PendingCall::start(
                        client,
                        WatchEndpoint {
                            name: Some(name.clone()),
                            start: None,
                        },
                    )
                    .await;
                }
                Err(error) if error.kind() == Kind::LoginRefused => {
                    return Err(error.rehinted(format!(
                        "{name} carries on: `llmjob attach {name}` logs in again"
                    )));
                }
                Err(error) => error,
            };
        }
    }
}
