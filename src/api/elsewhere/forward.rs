//! Bringing the port of a supervisor that runs on a login node to this machine.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UnixListener};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::protocol::{Request, Session, Sighting, Way};
use super::{log_in, with_url};
use crate::api::background::Task;
use crate::api::client::Client;
use crate::api::detach::{self, Until};
use crate::api::site::Place;
use crate::api::spec::Spec;
use crate::config::{Config, PoolSpec, Supervision};
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::gateway::listener::Listener;
use crate::gateway::server;
use crate::openai::ApiError;
use crate::os::files;
use crate::os::process::Process;
use crate::os::sockets::{self, Stream};
use crate::supervisor::{Assignment, Folder, Forwarder, Pointer, Snapshot, taken};
use crate::transport::{Host, Prompter};
use crate::types::status::{Change, Event, State, Status};
use crate::types::units::Port;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a client's connection waits for the way there to open again.
const JOINING_TIMEOUT: Duration = Duration::from_secs(45);
/// For the commands that use this connection, such as the `stop` that has ended the endpoint.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(10);

/// A port on this machine that leads to an endpoint whose supervisor runs on another.
pub struct Forward {
    client: Client,
    host: Arc<Host>,
    listener: Listener,
    session: Session,
    sighting: Sighting,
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

enum Start {
    Here(Assignment),
    There(ForwardOrder),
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

impl Client {
    /// Finds an endpoint on a host that ssh reaches, and takes a port here for it. With no name, it is the only one there.
    /// From then on this machine knows it by its name.
    ///
    /// # Errors
    ///
    /// If it does not run there, or the port is taken.
    pub async fn forward(
        &self,
        place: &Place,
        name: Option<&str>,
        port: Option<Port>,
    ) -> Result<Forward> {
        Forward::open(
            self,
            self.order_for(place, name, port)?,
            self.prompter.clone(),
        )
        .await
    }

    /// As [`forward`](Self::forward), in a process of its own that outlives this one. Returns the URL.
    ///
    /// # Errors
    ///
    /// If it does not run there, the port is taken, or it ends first.
    pub async fn forward_detached(
        &self,
        place: &Place,
        name: Option<&str>,
        port: Option<Port>,
        until: Until,
    ) -> Result<String> {
        detach::start(
            self,
            Task::Forward(self.order_for(place, name, port)?),
            &self.prompter,
            until,
        )
        .await
    }

    /// Whether this names an endpoint on another machine, to which no port here leads now.
    ///
    /// # Errors
    ///
    /// If what this machine keeps of it cannot be read.
    pub fn lacks_port(&self, name: &str) -> Result<bool> {
        Ok(self
            .pointer(name)?
            .is_some_and(|pointer| pointer.forwarder().is_none()))
    }

    /// As [`forward`](Self::forward), for an endpoint that this machine has started or forwarded before.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, it has ended, or the port is taken.
    pub async fn forward_again(&self, name: &str, port: Option<Port>) -> Result<Forward> {
        let pointer = self
            .pointer(name)?
            .context(format!("{name} is not known to be on another machine"));
        let pointer = pointer.hint("`Client::forward` takes the place where it is")?;
        Forward::open(
            self,
            ForwardOrder::again(pointer, port),
            self.prompter.clone(),
        )
        .await
    }

    /// Starts an endpoint whose supervisor runs on the target's login node, and returns its URL. If that is another
    /// machine, a process of its own keeps the port here. The endpoint outlives both, so it needs `for` or `time`.
    ///
    /// Signals are heard as by [`start_detached`](Self::start_detached), but leave one on another machine running.
    ///
    /// # Errors
    ///
    /// If the endpoint cannot be started, or ends first.
    pub async fn start_unattended(&self, spec: &Spec, until: Until) -> Result<String> {
        let task = match self.unattended(spec)? {
            Start::There(order) => Task::Forward(order),
            Start::Here(assignment) => {
                self.free_name(assignment.name()).await?;
                Task::Supervise(assignment)
            }
        };
        detach::start(self, task, &self.prompter_for(spec), until).await
    }

    /// As [`start_unattended`](Self::start_unattended), with this process keeping the port. `None` if the login node is
    /// this machine: then there is nothing to forward, and nothing has been started.
    ///
    /// # Errors
    ///
    /// If the spec is wrong, or the name or port is taken. Later failures come from [`Forward::run`].
    pub async fn forward_unattended(&self, spec: &Spec) -> Result<Option<Forward>> {
        match self.unattended(spec)? {
            Start::There(order) => Forward::open(self, order, self.prompter_for(spec))
                .await
                .map(Some),
            Start::Here(_) => Ok(None),
        }
    }

    fn unattended(&self, spec: &Spec) -> Result<Start> {
        let resolved = spec.resolve(&self.home)?;
        let port = resolved.desired.endpoint().port;
        let (assignment, pool) = resolved.moved_to_login_node(Supervision::Unattended)?;
        Ok(match pool {
            Some(pool) => Start::There(ForwardOrder {
                pool,
                name: Some(assignment.name().into()),
                port,
                start: Some(assignment),
            }),
            None => Start::Here(assignment),
        })
    }

    fn order_for(
        &self,
        place: &Place,
        name: Option<&str>,
        port: Option<Port>,
    ) -> Result<ForwardOrder> {
        let pool = self
            .locate(&Config::load(&self.home)?, place)?
            .for_reaching();
        if pool.target.ssh_host().is_none() {
            return Err(Error::usage("attach --on needs a host that ssh reaches")
                .with_hint("write --on slurm:HOST"));
        }
        Ok(ForwardOrder {
            pool,
            name: name.map(Into::into),
            port,
            start: None,
        })
    }

    /// An endpoint gets the port that it had here, unless another is named.
    fn listen_for(&self, pointer: Option<&Pointer>, asked: Option<Port>) -> Result<Listener> {
        let had = pointer.and_then(|pointer| pointer.port).map(Port::Fixed);
        let own = Folder::all(&self.home)
            .into_iter()
            .filter(|(_, record)| !record.has_ended());
        let siblings: Vec<_> = own
            .map(|(_, record)| record.port)
            .chain(Pointer::ports(&self.home))
            .collect();
        match asked {
            Some(Port::Auto) if had.is_some() => {
                Listener::bind(None, had, &[]).or_else(|_| Listener::bind(None, asked, &[]))
            }
            _ => Listener::bind(None, asked.or(had), &siblings),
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
            let listener = client.listen_for(Some(&pointer), order.port)?;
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
        let session = Session::greeted(host.open_control().await?).await?;
        if let Some((_, pointer)) = &prepared {
            // From here on it may exist, and `stop` must find it.
            pointer.save()?;
        }
        let mut session = session.asking(&Request::Watch { name, start }).await?;
        let first = session
            .next_part::<Sighting>(|event| client.tell(event))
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
        let sighting = first.context(failed)?.context(failed)?;
        let (listener, mut pointer) = match prepared {
            Some((listener, pointer)) => (listener, Some(pointer)),
            None => {
                sighting.way.clone()?;
                let pointer = client.point_at(&pool, sighting.snapshot.clone()).await.ok();
                let pointer = pointer.filter(|pointer| pointer.forwarder().is_none());
                (client.listen_for(pointer.as_ref(), port)?, pointer)
            }
        };
        if let Some(pointer) = &mut pointer {
            pointer.port = Some(listener.address.port());
            pointer.last = sighting.snapshot.clone();
            pointer.save()?;
        }
        Ok(Self {
            status: sighting
                .snapshot
                .status
                .clone()
                .seen_through(&pool.target, &listener.url()),
            client: client.clone(),
            host,
            listener,
            session,
            sighting,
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
            listener,
            session,
            sighting,
            pointer,
            status,
            is_its_start,
        } = self;
        let way = watch::Sender::new(sighting.way.clone());
        let closing = CancellationToken::new();
        let lent = TaskTracker::new();
        let accept = listener.accept(&closing, |stream, is_owners| {
            tokio::spawn(join(host.clone(), way.subscribe(), stream, is_owners));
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
            sighting,
        };
        let outcome = tokio::select! {
            () = accept => Ok(None),
            () = lend => Ok(None),
            () = until => Ok(None),
            ended = watcher.follow(session, see) => ended.map(Some),
        };
        drop(commands);
        if matches!(outcome, Ok(Some(()))) {
            lent.close();
            timeout(CLOSING_TIMEOUT, lent.wait()).await.ok();
        }
        host.close().await;
        watcher.pointer.iter().for_each(Pointer::clear_forwarder);
        let Snapshot {
            status: last,
            error,
            ..
        } = watcher.sighting.snapshot;
        match (outcome?, error) {
            (None, _) => Ok(None),
            (Some(()), Some(error)) if is_its_start => Err(error),
            (Some(()), _) => Ok(Some(Status {
                target: status.target,
                remote_url: Some(last.url.clone()),
                url,
                ..last
            })),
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

/// Keeps up with the endpoint, across lost connections and new supervisors.
struct Watcher<'a> {
    client: &'a Client,
    host: &'a Host,
    url: &'a str,
    way: &'a watch::Sender<Result<Way>>,
    pointer: Option<Pointer>,
    sighting: Sighting,
}

impl Watcher<'_> {
    /// Returns once the endpoint has ended.
    async fn follow(&mut self, mut session: Session, mut see: impl FnMut(&Status)) -> Result<()> {
        loop {
            see(&self.sighting.snapshot.status);
            let remote_url = &self.sighting.snapshot.status.url;
            let next = session
                .next_part(|event| self.client.tell(with_url(event, remote_url, self.url)))
                .await;
            match next {
                Ok(Some(sighting)) => self.take_in(sighting),
                Ok(None) => return Ok(()),
                Err(error) if session.is_broken => session = self.reconnect(error).await?,
                Err(error) => return Err(error),
            }
        }
    }

    fn take_in(&mut self, sighting: Sighting) {
        drop(self.way.send_replace(sighting.way.clone()));
        if let Some(pointer) = &mut self.pointer {
            pointer.update(sighting.snapshot.clone());
        }
        self.sighting = sighting;
    }

    async fn reconnect(&self, mut error: Error) -> Result<Session> {
        let name = &self.sighting.snapshot.desired.name;
        loop {
            // The next login may reach another node, where the same address is something else.
            drop(self.way.send_replace(Err(error.clone())));
            self.client.tell(Event::Changed(Change {
                at: jiff::Timestamp::now(),
                state: State::Reconnecting,
                detail: format!("{error:#}"),
            }));
            sleep(RETRY_PAUSE).await;
            let attempt = async {
                let session = Session::greeted(self.host.open_control().await?).await?;
                session
                    .asking(&Request::Watch {
                        name: Some(name.clone()),
                        start: None,
                    })
                    .await
            };
            error = match attempt.await {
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

async fn lend_connection(host: Arc<Host>, command: tokio::net::UnixStream) {
    if let Ok(control) = host.open_control().await {
        sockets::splice(command, control).await;
    }
}

async fn join(
    host: Arc<Host>,
    way: watch::Receiver<Result<Way>>,
    client: TcpStream,
    is_owners: bool,
) {
    let started = Instant::now();
    let error = loop {
        let current = way.borrow().clone();
        match async { connect(&host, current?, is_owners).await }.await {
            Ok(Some(far)) => return sockets::splice(client, far).await,
            Ok(None) => return,
            Err(error) if started.elapsed() > JOINING_TIMEOUT || way.has_changed().is_err() => {
                break error;
            }
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    };
    let message = format!("the endpoint cannot be reached from here: {error:#}");
    let refusal = ApiError::new(
        http::StatusCode::SERVICE_UNAVAILABLE,
        "unavailable",
        message,
    );
    server::refuse(client, &refusal).await.ok();
}

/// `None` for someone else's connection, if it would count as the owner's there.
async fn connect(host: &Host, way: Way, is_owners: bool) -> Result<Option<Stream>> {
    let Some(identity) = way.identity else {
        if !is_owners {
            return Ok(None);
        }
        return host.connect(way.address).await.map(Some);
    };
    let mut secured = identity.connect(host.connect(way.address).await?).await?;
    secured
        .write_u8(is_owners.into())
        .await
        .context("the supervisor has closed the connection")?;
    secured
        .flush()
        .await
        .context("the supervisor has closed the connection")?;
    Ok(Some(secured))
}
