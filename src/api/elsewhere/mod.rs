//! Endpoints whose supervisor runs on another machine, as an unattended one's does.
//!
//! A command about one is sent over ssh to a short-lived process there, which [`answer`]s it with the same [`Client`]
//! that a command typed there would use. So it does not matter which login node has been reached.

mod answer;
mod batch;
mod forward;
mod protocol;
mod runner;
mod sent;

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::timeout;

pub(super) use self::answer::answer;
pub use self::batch::Unattended;
pub use self::forward::Forward;
pub(super) use self::forward::ForwardOrder;
pub(super) use self::protocol::{Request, Session};
pub(super) use self::runner::Runner;
use super::client::Client;
use crate::config::PoolSpec;
use crate::error::{Context, Error, Result};
use crate::os::sockets::Address;
use crate::scheduler::Target;
use crate::supervisor::{EndpointDir, Pointer, Snapshot, taken};
use crate::transport::{Host, Prompter};
use crate::types::options::TargetOptions;
use crate::types::status::{Event, State, Status};

/// For a host that is asked in passing, as by `ls`, and for a forwarder's connection to show that it is up.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(15);

/// The hosts that a client has logged in to. They stay open, so that a second factor is asked for once.
pub(super) type Logins = Arc<tokio::sync::Mutex<Vec<(Target, Arc<Host>)>>>;

async fn log_in(pool: &PoolSpec, prompter: Prompter) -> Result<Arc<Host>> {
    let agent = TargetOptions::from_options(&pool.options).agent;
    let host = match pool.target.ssh_host() {
        Some(address) => Host::over_ssh(address, agent.as_deref(), prompter).await?,
        None => Host::here(None, false).await?,
    };
    Ok(host.into())
}

impl Client {
    /// `None` if the name is that of an endpoint on this machine, or of none.
    pub(super) fn pointer(&self, name: &str) -> Result<Option<Pointer>> {
        if self.is_for_another_machine {
            return Ok(None);
        }
        Pointer::read(&self.home, name)
    }

    pub(super) fn pointers(&self) -> Vec<(String, Result<Pointer>)> {
        if self.is_for_another_machine {
            return Vec::new();
        }
        Pointer::every(&self.home)
    }

    async fn session_at(&self, pool: &PoolSpec, request: &Request) -> Result<Session> {
        let mut logins = self.logins.lock().await;
        let host = match logins
            .iter()
            .position(|(target, _)| target.address == pool.target.address)
        {
            Some(at) => logins.swap_remove(at).1,
            None => log_in(pool, self.prompter.clone()).await?,
        };
        let session = Session::at(&host).await?;
        logins.push((pool.target.clone(), host));
        session.asking(request).await
    }

    /// Through the connection of the endpoint's forwarder, if it has one that works.
    pub(super) async fn session(&self, pointer: &Pointer, request: &Request) -> Result<Session> {
        let borrow = async {
            let stream = Address::Unix(pointer.forwarder()?.socket)
                .connect()
                .await
                .ok()?;
            Session::greeted(stream).await.ok()
        };
        match timeout(BRIEF_TIMEOUT, borrow).await {
            Ok(Some(session)) => session.asking(request).await,
            _ => self.session_at(&pointer.pool, request).await,
        }
    }

    /// Has the endpoint's machine carry out a request, whose events become this client's.
    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        pointer: &Pointer,
        request: Request,
    ) -> Result<T> {
        let reaching = format!(
            "{} is supervised on {}, which cannot be asked",
            pointer.name(),
            pointer.pool.target
        );
        let mut session = self.session(pointer, &request).await.context(reaching)?;
        let url = pointer.status().url;
        session
            .answer(|event| self.tell(with_url(event, &pointer.last.status.url, &url)))
            .await
    }

    /// For a request whose answer is how the endpoint then stands.
    pub(super) async fn call_for_status(
        &self,
        mut pointer: Pointer,
        request: Request,
    ) -> Result<Status> {
        pointer.update(self.call(&pointer, request).await?);
        Ok(pointer.status())
    }

    pub(super) async fn refresh(&self, pointer: &mut Pointer) -> Result<()> {
        let request = Request::Snapshot {
            name: Some(pointer.name().into()),
        };
        pointer.update(self.call(pointer, request).await?);
        Ok(())
    }

    /// As [`refresh`](Self::refresh), if that takes no prompt and little time.
    async fn refresh_in_passing(&self, pointer: &mut Pointer) -> Result<()> {
        let mut quiet = self.clone();
        quiet.prompter = Prompter::default();
        timeout(BRIEF_TIMEOUT * 3, quiet.refresh(pointer))
            .await
            .context("it does not answer")?
    }

    /// Those that this machine has a pointer to. One whose host cannot be asked is shown as it last stood.
    pub(super) async fn statuses_elsewhere(&self) -> Vec<Status> {
        let mut statuses = Vec::new();
        // To try a refused login again could lock the account.
        let mut failures: Vec<(Target, Error)> = Vec::new();
        for (_, pointer) in self.pointers() {
            let mut pointer = match pointer {
                Ok(pointer) => pointer,
                Err(error) => {
                    self.tell(Event::Warning(format!(
                        "{error:#}; {}",
                        error.hint().unwrap_or_default()
                    )));
                    continue;
                }
            };
            let earlier = failures
                .iter()
                .find(|(target, _)| *target == pointer.pool.target);
            let refreshed = match earlier {
                _ if pointer.has_ended() => Ok(()),
                Some((_, error)) if pointer.forwarder().is_none() => Err(error.clone()),
                _ => self.refresh_in_passing(&mut pointer).await,
            };
            let mut status = pointer.status();
            if let Err(error) = refreshed {
                let name = pointer.name();
                self.tell(Event::Warning(format!(
                    "{error:#}; `llmjob status {name}` asks again"
                )));
                status.detail = format!("it cannot be asked, and was last {}", status.state);
                status.state = State::Reconnecting;
                failures.push((pointer.pool.target, error));
            }
            statuses.push(status);
        }
        statuses
    }

    /// Makes sure that no endpoint elsewhere goes by the name that one on this machine is to have.
    pub(super) async fn free_name(&self, name: &str) -> Result<()> {
        let Some(mut pointer) = self.pointer(name)? else {
            return Ok(());
        };
        if !pointer.has_ended() {
            self.refresh_in_passing(&mut pointer).await.ok();
        }
        if !pointer.has_ended() {
            return Err(taken(
                name,
                &format!("is supervised on {}", pointer.pool.target),
            ));
        }
        pointer.archive(&self.home)
    }

    /// The pointer for an endpoint that has been found at `pool`, or is about to be started there. It is not saved.
    async fn point_at(&self, pool: &PoolSpec, last: Snapshot) -> Result<Pointer> {
        let name = &last.desired.name;
        let first_change = |status: &Status| status.history.first().map(|change| change.at);
        let own = EndpointDir::of(&self.home, name)?
            .read()?
            .filter(|record| !record.has_ended());
        // With a home that both machines share, it is the same endpoint.
        if own.is_some_and(|record| first_change(&record.status) != first_change(&last.status)) {
            return Err(taken(name, "runs on this machine"));
        }
        match self.pointer(name) {
            Ok(Some(pointer)) if pointer.pool.target == pool.target && !pointer.has_ended() => {
                return Ok(pointer);
            }
            Ok(_) => self.free_name(name).await?,
            Err(_) => Pointer::forget(&self.home, name),
        }
        Pointer::new(&self.home, pool, last)
    }
}

/// An event of another machine's, with the URL that holds here.
fn with_url(event: Event, remote_url: &str, url: &str) -> Event {
    match event {
        Event::Changed(mut change) if !remote_url.is_empty() && !url.is_empty() => {
            change.detail = change.detail.replace(remote_url, url);
            Event::Changed(change)
        }
        event => event,
    }
}
