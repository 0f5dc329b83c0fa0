//! Bringing the port of a supervisor that runs on a login node to this machine.

mod client;
mod connection;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::watcher::Watcher;
use super::log_in;
use super::protocol::{RemoteObservation, Request, Session};
use crate::api::client::Client;
use crate::config::{Home, PoolSpec};
use crate::error::{Context, Result};
use crate::gateway::listener::Listener;
use crate::os::process::Process;
use crate::os::{files, sockets};
use crate::scheduler::Target;
use crate::supervisor::{Assignment, Forwarder, Pointer, Snapshot, ports_of_others, taken};
use crate::transport::{Host, Prompter};
use crate::types::status::Status;
use crate::types::units::Port;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// For the commands that use this connection, such as the `stop` that has ended the endpoint.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(10);

/// A port on this machine that leads to an endpoint whose supervisor runs on another.
pub struct Forward {
    client: Client,
    host: Arc<Host>,
    target: Target,
    listener: Listener,
    session: Session,
    observation: RemoteObservation,
    /// `None` if its name is taken on this machine, so that only the port leads to it.
    pointer: Option<Pointer>,
    status: Status,
    is_its_start: bool,
}

/// Which endpoint to bring here.
#[derive(Serialize, Deserialize)]
pub(in crate::api) struct ForwardOrder {
    pool: PoolSpec,
    /// `None` for the only one there.
    name: Option<String>,
    port: Option<Port>,
    start: Option<Assignment>,
}

#[derive(PartialEq)]
enum Outcome {
    /// The endpoint carries on.
    Left,
    Ended,
}

impl ForwardOrder {
    pub fn again(pointer: Pointer, port: Option<Port>) -> Self {
        Self {
            name: Some(pointer.name().into()),
            pool: pointer.pool,
            port,
            start: None,
        }
    }
}

impl Forward {
    pub(in crate::api) async fn open(
        client: &Client,
        order: ForwardOrder,
        prompter: Prompter,
    ) -> Result<Self> {
        let mut prepared = None;
        if let Some(Assignment::Serve { desired, .. }) = order.start.as_ref() {
            let mut pointer = client
                .point_at(&order.pool, Snapshot::of_new(desired))
                .await?;
            if let Some(forwarder) = pointer.forwarder() {
                return Err(taken(
                    &desired.name,
                    &format!("is running at {}", forwarder.url),
                ));
            }
            let listener = listen(&client.home, Some(&pointer), order.port)?;
            pointer.port = Some(listener.address.port());
            prepared = Some((listener, pointer));
        }
        let host = log_in(&order.pool, prompter).await?;
        let opened = Self::open_at(client, host.clone(), order, prepared).await;
        if opened.is_err() {
            host.close().await;
        }
        opened
    }

    async fn open_at(
        client: &Client,
        host: Arc<Host>,
        order: ForwardOrder,
        prepared: Option<(Listener, Pointer)>,
    ) -> Result<Self> {
        let ForwardOrder {
            pool,
            name,
            port,
            start,
        } = order;
        let is_its_start = start.is_some();
        let session = Session::at(&host).await?;
        if let Some((_, pointer)) = &prepared {
            // From here on it may exist, and `stop` must find it.
            pointer.save()?;
        }
        let mut session = session.asking(&Request::Watch { name, start }).await?;
        let first = session
            .next_part::<RemoteObservation>(|event| client.tell(event))
            .await;
        if let Some((_, pointer)) = &prepared
            && first.is_err()
            && !session.is_broken
            && pointer.last.status.history.is_empty()
        {
            Pointer::forget(&client.home, pointer.name());
        }
        let failed = if is_its_start {
            "cannot start the endpoint there"
        } else {
            "cannot find the endpoint there"
        };
        let observation = first.context(failed)?.context(failed)?;
        let (listener, mut pointer) = match prepared {
            Some((listener, pointer)) => (listener, Some(pointer)),
            None => {
                observation.way.clone()?;
                let pointer = client
                    .point_at(&pool, observation.snapshot.clone())
                    .await
                    .ok();
                let pointer = pointer.filter(|pointer| pointer.forwarder().is_none());
                (listen(&client.home, pointer.as_ref(), port)?, pointer)
            }
        };
        if let Some(pointer) = &mut pointer {
            pointer.port = Some(listener.address.port());
            pointer.last = observation.snapshot.clone();
            pointer.save()?;
        }
        Ok(Self {
            status: observation
                .snapshot
                .status
                .clone()
                .seen_through(&pool.target, &listener.url()),
            client: client.clone(),
            host,
            target: pool.target,
            listener,
            session,
            observation,
            pointer,
            is_its_start,
        })
    }

    /// The base URL on this machine.
    pub fn url(&self) -> String {
        self.listener.url()
    }

    /// How the endpoint stood when it was found.
    pub fn status(&self) -> &Status {
        &self.status
    }

    /// Passes connections on until `until` is done, which leaves the endpoint running; or until the endpoint ends, and
    /// then returns its last status. Its changes are the client's events.
    ///
    /// # Errors
    ///
    /// If its supervisor goes, or the host refuses a login; or if this has started the endpoint, and that fails.
    pub async fn run(self, until: impl Future<Output = ()>) -> Result<Option<Status>> {
        self.run_watched(until, |_| {}).await
    }

    /// `see` is shown each new status.
    pub(in crate::api) async fn run_watched(
        self,
        until: impl Future<Output = ()>,
        see: impl FnMut(&Status),
    ) -> Result<Option<Status>> {
        let socket_folder = files::socket_folder()?;
        let socket = socket_folder.path().join("control");
        let commands = UnixListener::bind(&socket).context("cannot listen for other commands")?;
        let url = self.url();
        if let Some(pointer) = &self.pointer {
            pointer.set_forwarder(&Forwarder {
                process: Process::of(std::process::id()),
                url: url.clone(),
                socket,
            })?;
        }
        let Self {
            client,
            host,
            target,
            listener,
            session,
            observation,
            pointer,
            is_its_start,
            ..
        } = self;
        let way = watch::Sender::new(observation.way.clone());
        let closing = CancellationToken::new();
        let lent = TaskTracker::new();
        let accept = listener.accept(&closing, |stream, is_owners| {
            tokio::spawn(connection::pass_on(
                host.clone(),
                way.subscribe(),
                stream,
                is_owners,
            ));
        });
        let lend = async {
            loop {
                let (command, _) = sockets::accept(|| commands.accept()).await;
                lent.spawn(lend_connection(host.clone(), command));
            }
        };
        let mut watcher = Watcher {
            client: &client,
            host: &host,
            url: &url,
            way: &way,
            pointer,
            observation,
        };
        let outcome = tokio::select! {
            () = accept => Ok(Outcome::Left),
            () = lend => Ok(Outcome::Left),
            () = until => Ok(Outcome::Left),
            followed = watcher.follow(session, see) => followed.map(|()| Outcome::Ended),
        };
        drop(commands);
        if matches!(outcome, Ok(Outcome::Ended)) {
            lent.close();
            timeout(CLOSING_TIMEOUT, lent.wait()).await.ok();
        }
        host.close().await;
        watcher.pointer.iter().for_each(Pointer::clear_forwarder);
        if outcome? == Outcome::Left {
            return Ok(None);
        }
        let Snapshot { status, error, .. } = watcher.observation.snapshot;
        match error {
            Some(error) if is_its_start => Err(error),
            _ => Ok(Some(status.seen_through(&target, &url))),
        }
    }
}

impl std::fmt::Debug for Forward {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Forward")
            .field("url", &self.url())
            .finish_non_exhaustive()
    }
}

async fn lend_connection(host: Arc<Host>, command: tokio::net::UnixStream) {
    if let Ok(control) = host.open_control().await {
        sockets::splice(command, control).await;
    }
}

/// An endpoint gets the port that it had here, unless another is asked for.
fn listen(home: &Home, pointer: Option<&Pointer>, asked: Option<Port>) -> Result<Listener> {
    let had = pointer.and_then(|pointer| pointer.port).map(Port::Fixed);
    if asked == Some(Port::Auto) && had.is_some() {
        return Listener::bind(None, had, &[]).or_else(|_| Listener::bind(None, asked, &[]));
    }
    Listener::bind(None, asked.or(had), &ports_of_others(home, None))
}
