//! Bringing the port of a supervisor that runs on a login node to this machine.

mod connection;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::watcher::Watcher;
use super::starter::Starter;
use crate::config::Home;
use crate::control::calls::{EndpointUpdate, WatchEndpoint};
use crate::control::daemon::ForwardOrder;
use crate::control::{Machines, PendingCall, ThisMachine, connect_to, log_in};
use crate::error::{Context, Error, Result};
use crate::gateway::listener::Listener;
use crate::os::process::Process;
use crate::os::signals::Terminations;
use crate::os::{files, sockets};
use crate::registry::endpoints::{name_taken, ports_of_others};
use crate::registry::{Forwarder, Pointer, Snapshot};
use crate::scheduler::Target;
use crate::supervisor::Assignment;
use crate::transport::Host;
use crate::types::status::{State, Status};
use crate::types::units::Port;
/// For the commands that use this connection, such as the `stop` that has ended the endpoint.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(10);

/// A port on this machine that leads to an endpoint whose supervisor runs on another.
pub struct Forward {
    here: ThisMachine,
    host: Arc<Host>,
    target: Target,
    listener: Listener,
    watching: PendingCall<WatchEndpoint>,
    latest: EndpointUpdate,
    /// `None` if its name is taken on this machine, so that only the port leads to it.
    pointer: Option<Pointer>,
    status: Status,
    is_its_start: bool,
    on_ready: Option<String>,
}

enum Opened {
    New(Box<Forward>),
    /// Another process keeps a port here for the endpoint. A second would be one that nothing lists or stops.
    Already {
        name: String,
        url: String,
    },
}

fn already_forwarded(name: &str, url: &str) -> Error {
    Error::new(format!("{name} already has a port on this machine")).with_hint(format!("use {url}"))
}

#[derive(PartialEq)]
enum Parting {
    /// The endpoint carries on.
    Left,
    Ended,
}

/// Keeps the port in a process of its own. Returns why that has ended.
pub(super) async fn run(
    machines: Machines,
    order: ForwardOrder,
    mut signals: Terminations,
    starter: &mut Starter,
) -> Result<Error> {
    let interrupted = Error::new("interrupted").with_hint(
        "whatever was started there carries on: `llmjob ls` shows it, and `llmjob stop` ends it",
    );
    let opened = tokio::select! {
        opened = Forward::open_unless_forwarded(&machines, order) => opened?,
        _ = signals.next() => return Ok(interrupted),
    };
    let forward = match opened {
        Opened::New(forward) => forward,
        Opened::Already { name, url } => {
            starter.reply(Ok(url.clone()));
            return Ok(already_forwarded(&name, &url));
        }
    };
    let url = forward.url();
    let reply_when_far_enough = |status: &Status| {
        let is_far_enough = matches!(status.state, State::Ready | State::Idle)
            || starter.is_content_with_queue(status);
        if is_far_enough && status.state != State::Ended {
            starter.reply(Ok(url.clone()));
        }
    };
    let signalled = async {
        signals.next().await;
    };
    let last = forward
        .run_watched(signalled, reply_when_far_enough)
        .await?;
    Ok(last.map_or(interrupted, |last| last.ended_before("it was ready")))
}

impl Forward {
    pub(crate) async fn open(machines: &Machines, order: ForwardOrder) -> Result<Self> {
        match Self::open_unless_forwarded(machines, order).await? {
            Opened::New(forward) => Ok(*forward),
            Opened::Already { name, url } => Err(already_forwarded(&name, &url)),
        }
    }

    async fn open_unless_forwarded(machines: &Machines, order: ForwardOrder) -> Result<Opened> {
        let mut prepared = None;
        if let Some(Assignment::Serve { desired, .. }) = order.start.as_ref() {
            let mut pointer = machines
                .point_at(&order.pool, Snapshot::of_new(desired))
                .await?;
            if let Some(forwarder) = pointer.forwarder() {
                return Err(name_taken(
                    &desired.name,
                    &format!("is running at {}", forwarder.url),
                ));
            }
            let listener = listen(&machines.here.home, Some(&pointer), order.port)?;
            pointer.port = Some(listener.address.port());
            pointer.on_ready.clone_from(&order.on_ready);
            prepared = Some((listener, pointer));
        }
        let host = Arc::new(log_in(&order.pool, machines.here.prompter.clone()).await?);
        let opened = Self::open_at(machines, host.clone(), order, prepared).await;
        if !matches!(opened, Ok(Opened::New(_))) {
            host.close().await;
        }
        opened
    }

    async fn open_at(
        machines: &Machines,
        host: Arc<Host>,
        order: ForwardOrder,
        prepared: Option<(Listener, Pointer)>,
    ) -> Result<Opened> {
        let ForwardOrder {
            pool,
            name,
            port,
            start,
            on_ready,
        } = order;
        let is_its_start = start.is_some();
        let client = connect_to(&host).await?;
        if let Some((_, pointer)) = &prepared {
            // From here on it may exist, and `stop` must find it.
            pointer.save()?;
        }
        let mut watching = PendingCall::start(client, WatchEndpoint { name, start }).await?;
        let first = watching.next_part(&*machines.here.listener).await;
        if let Some((_, pointer)) = &prepared
            && first.is_err()
            && !watching.is_broken()
            && pointer.last.status.history.is_empty()
        {
            Pointer::forget(&machines.here.home, pointer.name());
        }
        let failed = if is_its_start {
            "cannot start the endpoint there"
        } else {
            "cannot find the endpoint there"
        };
        let latest = first.context(failed)?.context(failed)?;
        let (listener, mut pointer) = match prepared {
            Some((listener, pointer)) => (listener, Some(pointer)),
            None => {
                latest.route.clone()?;
                let pointer = machines.point_at(&pool, latest.snapshot.clone()).await.ok();
                if let Some(Forwarder { url, .. }) = pointer.as_ref().and_then(Pointer::forwarder) {
                    return Ok(Opened::Already {
                        name: latest.snapshot.status.name,
                        url,
                    });
                }
                (
                    listen(&machines.here.home, pointer.as_ref(), port)?,
                    pointer,
                )
            }
        };
        if let Some(pointer) = &mut pointer {
            pointer.port = Some(listener.address.port());
            pointer.last = latest.snapshot.clone();
            pointer.save()?;
        }
        Ok(Opened::New(Box::new(Self {
            status: latest
                .snapshot
                .status
                .clone()
                .seen_through(&pool.target, &listener.url()),
            here: machines.here.clone(),
            host,
            target: pool.target,
            listener,
            watching,
            latest,
            pointer,
            is_its_start,
            on_ready,
        })))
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
    async fn run_watched(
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
            here,
            host,
            target,
            listener,
            watching,
            latest,
            pointer,
            is_its_start,
            on_ready,
            ..
        } = self;
        let route = watch::Sender::new(latest.route.clone());
        let closing = CancellationToken::new();
        let lent = TaskTracker::new();
        let accept = listener.accept(&closing, |stream, is_owners| {
            tokio::spawn(connection::pass_on(
                host.clone(),
                route.subscribe(),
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
            here: &here,
            host: &host,
            url: &url,
            route: &route,
            on_ready,
            pointer,
            latest,
        };
        let outcome = tokio::select! {
            () = accept => Ok(Parting::Left),
            () = lend => Ok(Parting::Left),
            () = until => Ok(Parting::Left),
            followed = watcher.follow(watching, see) => followed.map(|()| Parting::Ended),
        };
        drop(commands);
        if matches!(outcome, Ok(Parting::Ended)) {
            lent.close();
            timeout(CLOSING_TIMEOUT, lent.wait()).await.ok();
        }
        host.close().await;
        watcher.pointer.iter().for_each(Pointer::clear_forwarder);
        if outcome? == Parting::Left {
            return Ok(None);
        }
        let Snapshot { status, error, .. } = watcher.latest.snapshot;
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
