//! A running endpoint, as the program that supervises it holds it.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use tokio::sync::{broadcast, oneshot, watch};

use super::changes::Changes;
use super::client::Client;
use super::contact::Credentials;
use super::spec::Spec;
use crate::config::Home;
use crate::error::{Context, Result};
use crate::gateway::BatchServer;
use crate::os::{self, lock};
use crate::supervisor::{Assignment, EndpointDir, Handle, Supervisor, detached};
use crate::transport::Prompter;
use crate::types::status::{EndReason, Event, Status};

/// How long a drop waits for the jobs to be released.
const DROP_TIMEOUT: Duration = Duration::from_secs(15);
const SUPERVISOR_GONE: &str = "the supervisor stopped unexpectedly";

/// One localhost URL, and the jobs that serve it.
///
/// Its supervisor and gateway run on a thread of their own, so a busy or blocked runtime does not hold them up.
/// The `llmjob` command sees it like any other endpoint.
///
/// End it with [`shutdown`](Self::shutdown). Dropping it also cancels its jobs, but blocks for up to 15 seconds and
/// cannot report a failure.
pub struct Endpoint {
    home: Home,
    handle: Handle,
    url: String,
    /// Has been subscribed since the start, so that the first listener misses nothing.
    first_events: Mutex<Option<broadcast::Receiver<Event>>>,
    outcome: watch::Receiver<Option<Result<EndReason>>>,
    /// Disconnects when the thread has finished.
    finished: Mutex<mpsc::Receiver<()>>,
}

impl Endpoint {
    /// Takes the port and starts getting a job. Clients can connect at once: their requests are held until it serves.
    ///
    /// If an endpoint with the same name and spec has lost its supervisor, it is adopted.
    ///
    /// # Errors
    ///
    /// If the spec is wrong, or the name or port is taken. Later failures come from [`ready`](Self::ready) and
    /// [`wait`](Self::wait).
    pub async fn start(spec: Spec) -> Result<Self> {
        Client::new()?.start(&spec).await
    }

    /// Adopts an endpoint that has lost its supervisor, on the port that it had.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, it has a supervisor, or its port is taken.
    pub async fn attach(name: &str) -> Result<Self> {
        Client::new()?.attach(name, None).await
    }

    pub(super) async fn launch(
        home: Home,
        assignment: Assignment,
        prompter: Prompter,
    ) -> Result<Self> {
        crate::link::tls::install_provider();
        // A detached endpoint may have ended since it was last looked at, and then its name is free.
        if let Assignment::Serve { desired, .. } = &assignment {
            let folder = EndpointDir::of(&home, &desired.name)?;
            if let Some(record) = folder.read()? {
                detached::refresh(&folder, record).await;
            }
        }
        let (started, start) = oneshot::channel();
        let (ended, outcome) = watch::channel(None);
        let (running, finished) = mpsc::channel();
        let its_home = home.clone();
        let thread = move || {
            let _running = running;
            ended.send_replace(supervise(its_home, assignment, prompter, started));
        };
        std::thread::Builder::new()
            .name("llmjob".into())
            .spawn(thread)
            .context("cannot start the supervisor's thread")?;

        let mut handle: Handle = start.await.context(SUPERVISOR_GONE)??;
        let url = handle.status.borrow().url.clone();
        let later_events = handle.events.resubscribe();
        let first_events = Mutex::new(Some(std::mem::replace(&mut handle.events, later_events)));
        Ok(Self {
            home,
            handle,
            url,
            first_events,
            outcome,
            finished: finished.into(),
        })
    }

    /// The base URL for OpenAI clients, such as `http://127.0.0.1:11434/v1`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The key that other users need. On loopback, the owner needs none.
    pub fn api_key(&self) -> &str {
        &self.handle.api_key
    }

    /// How things stand now.
    pub fn status(&self) -> Status {
        self.handle.status.borrow().clone()
    }

    /// What happens to the endpoint, until it ends. The first stream starts from the beginning, and later ones from
    /// now. A listener that falls a thousand events behind skips some.
    pub fn events(&self) -> impl Stream<Item = Event> + Send + Unpin + 'static {
        let events = lock(&self.first_events)
            .take()
            .unwrap_or_else(|| self.handle.events.resubscribe());
        Box::pin(futures_util::stream::unfold(events, next_event).fuse())
    }

    /// Waits until every model has a replica that serves, or the endpoint is idle and would get one on demand. After a
    /// [change](Self::set), it waits for that to have taken effect.
    ///
    /// # Errors
    ///
    /// If the endpoint ends first.
    pub async fn ready(&self) -> Result<()> {
        let mut status = self.handle.status.clone();
        if status.wait_for(Status::is_ready).await.is_ok() {
            return Ok(());
        }
        self.wait().await?;
        Err(self.status().ended_before("it was ready"))
    }

    /// Changes the endpoint, as [`Client::set`] does.
    ///
    /// # Errors
    ///
    /// If the change cannot be met, which leaves everything as it was.
    pub async fn set(&self, changes: Changes) -> Result<()> {
        Client::in_home(self.home.clone())
            .set(&self.status().name, changes)
            .await?;
        Ok(())
    }

    /// Waits for the endpoint to end, by when its jobs are gone.
    ///
    /// # Errors
    ///
    /// If it failed, was preempted or was abandoned; or if its jobs cannot be confirmed gone.
    pub async fn wait(&self) -> Result<EndReason> {
        let mut outcome = self.outcome.clone();
        let outcome = outcome
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|outcome| outcome.clone());
        outcome.context(SUPERVISOR_GONE)?
    }

    /// Refuses new requests, finishes those in flight, cancels every job, and confirms that they are gone.
    ///
    /// # Errors
    ///
    /// As for [`wait`](Self::wait).
    pub async fn shutdown(self) -> Result<EndReason> {
        self.stop();
        self.wait().await
    }

    /// Begins what [`shutdown`](Self::shutdown) does, and returns at once.
    pub fn stop(&self) {
        self.handle.stop();
    }

    /// As [`stop`](Self::stop), without waiting for the requests in flight.
    pub fn force_stop(&self) {
        self.handle.force_stop();
    }

    pub(super) fn batch_server(&self) -> BatchServer {
        BatchServer::for_owner(self.handle.gateway.clone())
    }

    pub(super) fn credentials(&self) -> Credentials {
        Credentials {
            api_key: self.handle.api_key.clone(),
            trust: self.handle.trust.clone(),
        }
    }
}

/// The supervisor's thread. `None` if it never got as far as running.
fn supervise(
    home: Home,
    assignment: Assignment,
    prompter: Prompter,
    started: oneshot::Sender<Result<Handle>>,
) -> Option<Result<EndReason>> {
    let claim = || {
        let runtime = os::runtime()?;
        let _in_runtime = runtime.enter();
        let (supervisor, handle) = Supervisor::new(home, assignment, prompter)?;
        Ok((runtime, supervisor, handle))
    };
    let (runtime, supervisor, handle) = match claim() {
        Ok(claimed) => claimed,
        Err(error) => {
            started.send(Err(error)).ok();
            return None;
        }
    };
    // Nobody waits for an endpoint whose start was abandoned.
    if let Err(Ok(handle)) = started.send(Ok(handle)) {
        handle.force_stop();
    }
    let outcome = runtime.block_on(supervisor.run());
    runtime.shutdown_timeout(Duration::from_secs(1));
    Some(outcome)
}

async fn next_event(
    mut events: broadcast::Receiver<Event>,
) -> Option<(Event, broadcast::Receiver<Event>)> {
    loop {
        match events.recv().await {
            Ok(event) => return Some((event, events)),
            Err(broadcast::error::RecvError::Lagged(_)) => {}
            Err(broadcast::error::RecvError::Closed) => return None,
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.force_stop();
        lock(&self.finished).recv_timeout(DROP_TIMEOUT).ok();
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Endpoint")
            .field("url", &self.url)
            .finish_non_exhaustive()
    }
}
