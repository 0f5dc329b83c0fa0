//! Keeping up with a forwarded endpoint, across lost connections and new supervisors.

use tokio::sync::watch;
use tokio::time::sleep;

use super::RETRY_PAUSE;
use crate::api::client::Client;
use crate::api::elsewhere::protocol::{RemoteObservation, Request, Route, Session};
use crate::api::elsewhere::with_url;
use crate::error::{Error, Kind, Result};
use crate::supervisor::Pointer;
use crate::transport::Host;
use crate::types::status::{Change, Event, State, Status};

pub(super) struct Watcher<'a> {
    pub client: &'a Client,
    pub host: &'a Host,
    pub url: &'a str,
    pub way: &'a watch::Sender<Result<Route>>,
    pub pointer: Option<Pointer>,
    pub observation: RemoteObservation,
}

impl Watcher<'_> {
    /// Returns once the endpoint has ended.
    pub async fn follow(
        &mut self,
        mut session: Session,
        mut see: impl FnMut(&Status),
    ) -> Result<()> {
        loop {
            see(&self.observation.snapshot.status);
            let remote_url = &self.observation.snapshot.status.url;
            let next = session
                .next_part(|event| self.client.tell(with_url(event, remote_url, self.url)))
                .await;
            match next {
                Ok(Some(observation)) => self.take_in(observation),
                Ok(None) => return Ok(()),
                Err(error) if session.is_broken => session = self.reconnect(error).await?,
                Err(error) => return Err(error),
            }
        }
    }

    fn take_in(&mut self, observation: RemoteObservation) {
        drop(self.way.send_replace(observation.way.clone()));
        if let Some(pointer) = &mut self.pointer {
            pointer.update(observation.snapshot.clone());
        }
        self.observation = observation;
    }

    async fn reconnect(&self, mut error: Error) -> Result<Session> {
        let name = &self.observation.snapshot.desired.name;
        let request = Request::Watch {
            name: Some(name.clone()),
            start: None,
        };
        loop {
            // The next login may reach another node, where the same address is something else.
            drop(self.way.send_replace(Err(error.clone())));
            self.client.tell(Event::Changed(Change {
                at: jiff::Timestamp::now(),
                state: State::Reconnecting,
                detail: format!("{error:#}"),
            }));
            sleep(RETRY_PAUSE).await;
            error = match async { Session::at(self.host).await?.asking(&request).await }.await {
                Ok(session) => return Ok(session),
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
