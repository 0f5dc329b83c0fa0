//! A supervisor on a thread of its own, as the rest of its process holds it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{self, Arc, Mutex};
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use tokio::runtime::Runtime;
use tokio::sync::{broadcast, mpsc, oneshot, watch};
use tokio::task::LocalSet;
use tokio_util::sync::CancellationToken;

use super::claim::Assignment;
use super::detached;
use super::lifecycle::Supervisor;
use super::stop_requests::Urgency;
use crate::batch::{BatchCounts, OpenBatch, RESUME_HINT};
use crate::config::{ChangeSet, Home, Supervision};
use crate::error::{Context, Result};
use crate::gateway::{BatchServer, Gateway};
use crate::logging::ThreadLog;
use crate::os::{self, lock};
use crate::registry::mailbox::{Amend, call_supervisor};
use crate::registry::{EndpointDir, Trust};
use crate::transport::Prompter;
use crate::types::status::{EndReason, Event, Status};

/// How long a drop waits for the jobs to be released.
const DROP_TIMEOUT: Duration = Duration::from_secs(15);
/// After the target has not answered what a change of turn asks of it.
const TURN_RETRY_PAUSE: Duration = Duration::from_secs(5);
const SUPERVISOR_GONE: &str = "the supervisor stopped unexpectedly";

/// Dropping it stops the endpoint, and blocks until that is done.
pub(crate) struct Handle {
    pub url: String,
    pub api_key: String,
    /// Set if it serves HTTPS.
    pub trust: Option<Trust>,
    pub supervision: Supervision,
    dir: EndpointDir,
    takes_turns: bool,
    /// Set while the last batch that ran on it is complete.
    has_finished_batch: AtomicBool,
    gateway: Arc<Gateway>,
    stops: mpsc::UnboundedSender<Urgency>,
    /// The receiver for the next listener. The first has been subscribed since the start.
    first_events: Mutex<Option<broadcast::Receiver<Event>>>,
    later_events: broadcast::Receiver<Event>,
    outcome: watch::Receiver<Option<Result<EndReason>>>,
    /// Disconnects when the thread has finished.
    finished: Mutex<sync::mpsc::Receiver<()>>,
}

impl Handle {
    /// Returns once the supervisor has the endpoint's name and its port.
    pub async fn launch(home: Home, assignment: Assignment, prompter: Prompter) -> Result<Self> {
        // A detached endpoint may have ended since it was last looked at, and then its name is free.
        if let Assignment::Serve { desired, .. } = &assignment {
            let dir = EndpointDir::of(&home, &desired.name)?;
            if let Some(record) = dir.read()? {
                detached::refresh(&dir, record).await;
            }
        }
        let (started, start) = oneshot::channel();
        std::thread::Builder::new()
            .name("llmjob".into())
            .spawn(move || supervise(home, assignment, prompter, started))
            .context("cannot start the supervisor's thread")?;
        start.await.context(SUPERVISOR_GONE)?
    }

    pub fn status(&self) -> Status {
        self.gateway.status.borrow().clone()
    }

    /// Returns `false` if the endpoint ends first.
    pub async fn becomes_ready(&self) -> bool {
        let mut status = self.gateway.status.clone();
        status.wait_for(Status::is_ready).await.is_ok()
    }

    pub fn events(&self) -> impl Stream<Item = Event> + Send + Unpin + use<> {
        let events = lock(&self.first_events)
            .take()
            .unwrap_or_else(|| self.later_events.resubscribe());
        Box::pin(futures_util::stream::unfold(events, next_event).fuse())
    }

    pub async fn wait(&self) -> Result<EndReason> {
        let mut outcome = self.outcome.clone();
        let outcome = outcome
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|outcome| outcome.clone());
        outcome.context(SUPERVISOR_GONE)?
    }

    pub fn stop(&self) {
        let has_finished = self.has_finished_batch.load(Ordering::Relaxed);
        self.stops
            .send(if has_finished {
                Urgency::Finished
            } else {
                Urgency::Orderly
            })
            .ok();
    }

    /// Does not wait for requests in flight.
    pub fn force_stop(&self) {
        self.stops.send(Urgency::Forced).ok();
    }

    /// Has this model served in place of the one whose turn it is, and returns before it has loaded. Nothing happens
    /// if it has been dropped, or the endpoint has ended.
    pub async fn pass_turn_to(&self, model: &str) -> Result<()> {
        // The turn is known once there is a plan, and no change is taken before that.
        let mut statuses = self.gateway.status.clone();
        if !self.takes_turns
            || statuses
                .wait_for(|status| status.turn.is_some())
                .await
                .is_err()
        {
            return Ok(());
        }
        let is_due = || {
            let status = self.status();
            let is_kept = status.models.iter().any(|known| known.name == model);
            is_kept && status.turn.as_deref() != Some(model) && self.gateway.is_open()
        };
        while is_due() {
            let changes = ChangeSet {
                turn: Some(model.into()),
                ..ChangeSet::default()
            };
            match call_supervisor(&self.dir, Amend(changes)).await {
                Err(error) if error.is_unanswered() => tokio::time::sleep(TURN_RETRY_PAUSE).await,
                Err(error) if is_due() => {
                    return Err(error.during(format!("cannot give {model} its turn")));
                }
                _ => break,
            }
        }
        Ok(())
    }

    /// Waits until this model, whose turn it is, has a replica. Returns `false` if it is dropped or the endpoint ends first.
    pub async fn comes_to_serve(&self, model: &str) -> bool {
        let replicas = |status: &Status| {
            status
                .models
                .iter()
                .find(|known| known.name == model)
                .map(|known| known.replicas)
        };
        let mut statuses = self.gateway.status.clone();
        let settled = statuses
            .wait_for(|status| replicas(status).is_none_or(|count| count > 0 && status.is_ready()))
            .await;
        settled.is_ok_and(|status| replicas(&status).is_some())
    }

    /// Gets a batch's missing results straight from the gateway.
    pub async fn run_batch(
        &self,
        batch: &mut OpenBatch,
        progress: impl Fn(BatchCounts),
    ) -> Result<()> {
        let server = BatchServer::for_owner(self.gateway.clone());
        let models = batch.models_with_work()?;
        let run_each_turn = async {
            for turn in models.chunks(if self.takes_turns { 1 } else { usize::MAX }) {
                self.pass_turn_to(&turn[0]).await?;
                if !batch.run(&server, turn, &progress).await? {
                    return Ok(false);
                }
            }
            Ok::<_, crate::error::Error>(true)
        };
        let is_complete = tokio::select! {
            biased;
            is_complete = run_each_turn => is_complete?,
            _ = self.wait() => false,
        };
        self.has_finished_batch
            .store(is_complete, Ordering::Relaxed);
        if is_complete {
            return Ok(());
        }
        self.wait()
            .await
            .map_err(|error| error.or_hint(RESUME_HINT))?;
        Err(batch.unfinished(&self.status().detail))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.force_stop();
        lock(&self.finished).recv_timeout(DROP_TIMEOUT).ok();
    }
}

/// The supervisor's thread.
fn supervise(
    home: Home,
    assignment: Assignment,
    prompter: Prompter,
    started: oneshot::Sender<Result<Handle>>,
) {
    let claim = || {
        let runtime = os::runtime()?;
        let _in_runtime = runtime.enter();
        let supervisor = Supervisor::new(home, assignment, prompter)?;
        Ok((runtime, supervisor))
    };
    let (runtime, supervisor) = match claim() {
        Ok(claimed) => claimed,
        Err(error) => return drop(started.send(Err(error))),
    };

    let (ended, outcome) = watch::channel(None);
    let (running, finished) = sync::mpsc::channel();
    let publisher = &supervisor.publisher;
    let handle = Handle {
        url: publisher.record.status.url.clone(),
        api_key: supervisor.secrets.api_key.clone(),
        trust: publisher.dir.trust_for(&publisher.record),
        supervision: publisher.record.desired.supervision,
        dir: publisher.dir.clone(),
        takes_turns: publisher.record.desired.turn.is_some(),
        has_finished_batch: AtomicBool::new(false),
        gateway: publisher.gateway.clone(),
        stops: supervisor.stop_sender.clone(),
        first_events: Mutex::new(Some(publisher.events())),
        later_events: publisher.events(),
        outcome,
        finished: finished.into(),
    };
    // If the start was abandoned, the handle is dropped on this thread, and must not wait for it.
    if let Err(abandoned) = started.send(Ok(handle)) {
        running.send(()).ok();
        drop(abandoned);
    }

    let outcome = run_beside_gateway(supervisor, &runtime);
    runtime.shutdown_timeout(Duration::from_secs(1));
    ended.send_replace(Some(outcome));
}

/// The supervisor works on files in the user's home, which may be on a shared disk that stalls. So it keeps this thread,
/// and the tasks that it spawns get another. Those carry the requests: the gateway, the links and ssh.
fn run_beside_gateway(supervisor: Supervisor, runtime: &Runtime) -> Result<EndReason> {
    let log = ThreadLog::open(Some(supervisor.publisher.dir.supervisor_log()));
    let dispatch = tracing::dispatcher::get_default(Clone::clone);
    let finished = CancellationToken::new();
    let run_tasks =
        || tracing::dispatcher::with_default(&dispatch, || runtime.block_on(finished.cancelled()));

    std::thread::scope(|scope| {
        let _finishing = finished.drop_guard_ref();
        std::thread::Builder::new()
            .name("llmjob-gateway".into())
            .spawn_scoped(scope, run_tasks)
            .context("cannot start the gateway's thread")?;
        runtime
            .handle()
            .block_on(async { LocalSet::new().run_until(supervisor.run(&log)).await })
    })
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
