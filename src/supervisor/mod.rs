//! The supervisor: it owns an endpoint's port, its saved state and its jobs, from before the first to after the last.
//!
//! `placement` turns a desired state into a layout. The `planner` decides which jobs should exist, and the `executor`
//! carries that out. `changing`, `stopping` and `detached` act on an endpoint from outside.

pub(crate) mod changing;
mod claim;
mod connections;
mod control;
pub(crate) mod detached;
mod endpoint_dir;
mod executor;
pub(crate) mod keys;
mod lease;
mod placement;
mod planner;
mod pointer;
mod ports;
mod publisher;
mod record;
pub(crate) mod release;
mod reservation;
mod saved;
pub(crate) mod stopping;
pub(crate) mod store;
mod target_cache;
pub(crate) mod trial;
mod view;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{broadcast, mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use self::claim::Claim;
pub(crate) use self::claim::{Assignment, ports_of_others, taken};
use self::connections::Connections;
use self::control::{Request, Urgency};
use self::executor::Executor;

pub(crate) use self::endpoint_dir::{EndpointDir, NO_ENDPOINT_HINT};
use self::keys::KeyStore;
use self::placement::Placer;
pub(crate) use self::placement::dry_run;
pub(crate) use self::placement::layout::endpoint_of;
use self::planner::Outcome;
pub(crate) use self::pointer::{Forwarder, Pointer, Snapshot};
pub(crate) use self::ports::Trust;
use self::publisher::Publisher;
pub(crate) use self::record::Record;
use self::record::{Plan, Secrets};
pub(crate) use self::target_cache::TargetCache;

use crate::config::Home;
use crate::error::{Error, Result};
use crate::gateway::Gateway;
use crate::gateway::queue::Routes;
use crate::gateway::server::{self, Port};
use crate::logging::ThreadLog;
use crate::transport::Prompter;
use crate::types::status::{EndReason, Event, State, Status};

/// How often requests from other processes are looked for, before the executor does so.
const CHECK_EVERY: Duration = Duration::from_millis(250);

pub(crate) struct Supervisor {
    home: Home,
    secrets: Secrets,
    prompter: Prompter,
    ports: Vec<Port>,
    publisher: Publisher,
    stops: mpsc::UnboundedReceiver<Urgency>,
    /// About flags that mean nothing on its target.
    warnings: Vec<String>,
}

/// The other end of a supervisor.
pub(crate) struct Handle {
    stops: mpsc::UnboundedSender<Urgency>,
    pub events: broadcast::Receiver<Event>,
    pub status: watch::Receiver<Status>,
    pub api_key: String,
    /// If it serves HTTPS.
    pub trust: Option<Trust>,
    pub gateway: Arc<Gateway>,
}

impl Handle {
    pub fn stop(&self) {
        self.stops.send(Urgency::Orderly).ok();
    }

    /// Does not wait for requests in flight.
    pub fn force_stop(&self) {
        self.stops.send(Urgency::Forced).ok();
    }
}

impl Supervisor {
    /// Takes the endpoint's name and its port. Nothing is asked of the target yet.
    pub fn new(home: Home, assignment: Assignment, prompter: Prompter) -> Result<(Self, Handle)> {
        let Claim {
            folder,
            record,
            secrets,
            ports,
            lease,
            warnings,
        } = claim::claim(&home, assignment)?;
        let publisher = Publisher::new(folder, lease, record, &secrets.api_key)?;
        let (stop_sender, stops) = mpsc::unbounded_channel();
        let handle = Handle {
            stops: stop_sender,
            events: publisher.events(),
            status: publisher.gateway.status.clone(),
            api_key: secrets.api_key.clone(),
            trust: publisher.folder.trust_for(&publisher.record),
            gateway: publisher.gateway.clone(),
        };
        Ok((
            Self {
                home,
                secrets,
                prompter,
                ports,
                publisher,
                stops,
                warnings,
            },
            handle,
        ))
    }

    /// Runs to the endpoint's end. By the time that this returns, the port is free and no process of ours is left.
    pub async fn run(self) -> Result<EndReason> {
        let Self {
            home,
            secrets,
            prompter,
            ports,
            mut publisher,
            mut stops,
            warnings,
        } = self;
        let log = ThreadLog::open(Some(publisher.folder.supervisor_log()));
        let record = &publisher.record;
        info!(
            version = env!("CARGO_PKG_VERSION"),
            endpoint = record.desired.name,
            on = %record.desired.targets(),
            url = record.status.url,
            is_adopted = record.plan.is_some(),
            "supervising"
        );
        for warning in &warnings {
            publisher.warn_once(warning);
        }
        let gateway = publisher.gateway.clone();
        let closing = CancellationToken::new();
        let _renewing =
            AbortOnDropHandle::new(tokio::spawn(publisher.lease.clone().keep_renewed()));
        let keys = KeyStore::start(
            publisher.folder.clone(),
            gateway.clone(),
            publisher.event_sink(),
        );
        let _following_keys =
            AbortOnDropHandle::new(tokio::spawn(keys.follow(publisher.lease.clone())));
        let serving = tokio::spawn(server::serve(gateway.clone(), ports, closing.clone()));
        let mut connections = Connections::default();
        let prepared = tokio::select! {
            biased;
            () = attend_until_stopped(&publisher, &mut stops) => None,
            plan = prepare(&home, &secrets, &prompter, &publisher, &mut connections) => Some(plan),
        };
        let prepared = publisher
            .lease
            .check()
            .map_or_else(|error| Some(Err(error)), |()| prepared);
        // An error leaves jobs that may exist, and so leaves the endpoint detached.
        let outcome = match prepared {
            Some(Ok(plan)) => {
                Executor::new(
                    home,
                    secrets.link,
                    &mut publisher,
                    connections.clone(),
                    plan,
                    stops,
                )
                .run()
                .await
            }
            Some(Err(error)) if publisher.lease.check().is_err() => Err(error),
            Some(Err(error)) => unprepared(&publisher.record, error),
            None => interrupted(&publisher.record),
        };

        let detail = outcome
            .as_ref()
            .map_or_else(ToString::to_string, |outcome| outcome.detail.clone());
        gateway.queue.set(Routes {
            reason: format!("the endpoint has ended: {detail}"),
            is_closed: true,
            ..Routes::default()
        });
        closing.cancel();
        serving.await.ok();
        match &outcome {
            Ok(outcome) => {
                reservation::cancel(&connections, &publisher.record).await;
                info!(reason = %outcome.reason, detail, "the endpoint has ended");
            }
            Err(error) => warn!(
                reason = format!("{error:#}"),
                "leaving the endpoint detached"
            ),
        }
        connections.close().await;
        tokio::join!(log.flush(), gateway.request_log.flush());
        conclude(publisher, outcome, detail).await
    }
}

/// Reaches the targets, and makes a plan unless the endpoint was adopted with one.
async fn prepare(
    home: &Home,
    secrets: &Secrets,
    prompter: &Prompter,
    publisher: &Publisher,
    connections: &mut Connections,
) -> Result<Plan> {
    let record = &publisher.record;
    connections.open(&record.desired.pools, prompter).await?;
    if let Some(plan) = &record.plan {
        return Ok(plan.clone());
    }
    let tell = publisher.event_sink();
    let planning = Placer::new(
        home,
        &record.desired,
        connections,
        &secrets.link.agent,
        &tell,
    )
    .await?;
    planning.first_plan().await
}

/// What a supervisor owes other processes while it prepares. An adopted endpoint's changes wait for the executor.
async fn attend_until_stopped(publisher: &Publisher, stops: &mut mpsc::UnboundedReceiver<Urgency>) {
    let channel = publisher.folder.channel();
    while channel.stop_within(CHECK_EVERY, stops).await.is_none() && publisher.lease.check().is_ok()
    {
        if publisher.record.plan.is_none()
            && let Some((ticket, _)) = channel.take_request::<Request>()
        {
            let error = Error::new("it is still getting its models and its engine");
            ticket.reply(&Err(
                error.with_hint("run the command again once `llmjob status` shows a job")
            ));
        }
    }
}

fn unprepared(record: &Record, error: Error) -> Result<Outcome> {
    if record.plan.is_some() {
        return Err(error);
    }
    warn!(error = format!("{error:#}"), "no job can be submitted");
    Ok(Outcome::bad(EndReason::Failed, error))
}

fn interrupted(record: &Record) -> Result<Outcome> {
    if record.plan.is_some() {
        return Err(Error::new("interrupted before the target was reached")
            .with_hint("`llmjob stop` releases its jobs"));
    }
    Ok(Outcome::orderly(
        EndReason::Stopped,
        "it was stopped before any job was submitted",
    ))
}

async fn conclude(
    mut publisher: Publisher,
    outcome: Result<Outcome>,
    detail: String,
) -> Result<EndReason> {
    publisher.record.supervisor = None;
    publisher.record.status.pid = None;
    match outcome {
        Ok(Outcome { reason, error, .. }) => {
            publisher.record.status.end_reason = Some(reason);
            publisher.record.error.clone_from(&error);
            publisher.withdraw_warnings(view::warnings::NEARLY_UP);
            publisher.withdraw_warnings(view::warnings::SHORT_BUDGET);
            publisher.announce(State::Ended, detail).await?;
            error.map_or(Ok(reason), Err)
        }
        Err(error) => {
            publisher.announce(State::Detached, detail).await?;
            Err(error)
        }
    }
}
