//! The supervisor: it owns an endpoint's port, its saved state and its jobs, from before the first to after the last.

pub(crate) mod blueprint;
mod driver;
mod follower;
pub(crate) mod history;
mod job_log;
mod memory;
mod monitor;
mod packing;
mod planner;
pub(crate) mod prepare;
pub(crate) mod record;
mod reservation;
pub(crate) mod status;
pub(crate) mod stopping;
pub(crate) mod trial;
pub(crate) mod unattended;
mod view;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{broadcast, mpsc, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use self::driver::Driver;
use self::planner::Outcome;
use self::prepare::{Preparation, Teller};
use self::record::{Folder, HEARTBEAT, Record, Secrets};
use self::status::{EndReason, Event, State, Status};
use crate::backend::{self, Backend};
use crate::batch::{self, Desk};
use crate::error::{Error, Result};
use crate::gateway::Gateway;
use crate::gateway::listener::Listener;
use crate::host::Prompter;
use crate::logging::ThreadLog;
use crate::os;
use crate::os::clock::Reading;
use crate::os::log_writer::LogWriter;
use crate::os::process::Process;
use crate::spec::Resolved;
use crate::spec::config::Home;
use crate::spec::units::Port;

/// How often the planner is asked when nothing happens.
const TICK: Duration = Duration::from_millis(250);
/// The same while the endpoint waits for requests. A job's report of its use comes sooner, so no timer need fire.
const QUIET_TICK: Duration = Duration::from_millis(1100);

const HISTORY_GAP: Duration = Duration::from_secs(120);

/// What a supervisor is to take charge of.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) enum Charge {
    /// A new endpoint, or the same one again if it has lost its supervisor.
    Serve(Box<Resolved>),
    /// A detached endpoint, on its old port unless another is given.
    Attach(String, Option<Port>),
}

pub(crate) struct Supervisor {
    home: Home,
    folder: Folder,
    record: Record,
    secrets: Secrets,
    prompter: Prompter,
    listener: Option<Listener>,
    gateway: Arc<Gateway>,
    desk: Arc<Desk>,
    history_saved_at: Instant,
    stops: Stops,
    events: broadcast::Sender<Event>,
    status: watch::Sender<Status>,
    warned: HashSet<String>,
    _lock: std::fs::File,
}

/// The other end of a supervisor.
pub(crate) struct Handle {
    /// Takes whether to stop by force.
    pub stop: mpsc::UnboundedSender<bool>,
    pub events: broadcast::Receiver<Event>,
    pub status: watch::Receiver<Status>,
    pub api_key: String,
    pub gateway: Arc<Gateway>,
}

/// Requests to stop, from this process and from others.
struct Stops {
    own: mpsc::UnboundedReceiver<bool>,
    folder: Folder,
}

impl Stops {
    /// Whether to stop by force, if a request has come or comes within `patience`.
    async fn within(&mut self, patience: Duration) -> Option<bool> {
        if self.folder.take_stop_request() {
            return Some(false);
        }
        tokio::select! {
            Some(force) = self.own.recv() => Some(force),
            () = tokio::time::sleep(patience) => None,
        }
    }
}

/// Whether two specs ask for the same endpoint. It may move to another port.
pub(crate) fn is_same(a: &Resolved, b: &Resolved) -> bool {
    let without_port = |spec: &Resolved| Resolved {
        options: crate::spec::Options { port: None, ..spec.options.clone() },
        ..spec.clone()
    };
    without_port(a) == without_port(b)
}

impl Supervisor {
    /// Takes the endpoint's name and its port. Nothing is asked of the target yet.
    pub fn claim(home: Home, charge: Charge, prompter: Prompter) -> Result<(Self, Handle)> {
        let name = match &charge {
            Charge::Serve(spec) => &spec.name,
            Charge::Attach(name, _) => name,
        };
        let folder = Folder::of(&home, name)?;
        let (lock, existing) = (folder.lock_patiently()?, folder.read()?.filter(|record| !record.has_ended()));
        let taken = |how: &str| {
            Error::new(format!("an endpoint called {name} {how}"))
                .with_hint(format!("choose another --name, or end it with `llmjob stop {name}`"))
        };
        let (lock, existing) = match (lock, existing, &charge) {
            (_, Some(record), Charge::Serve(spec)) if !is_same(&record.spec, spec) => {
                return Err(taken("exists, with other models or options"));
            }
            (_, Some(record), _) if record.is_supervised() => {
                return Err(taken(&format!("is running at {}", record.status.url)));
            }
            (None, ..) => return Err(taken("is just starting")),
            (Some(lock), existing, _) => (lock, existing),
        };
        let (is_new, mut record, port) = match (existing, &charge) {
            (None, Charge::Serve(spec)) => (true, Record::new((**spec).clone()), spec.options.port),
            (None, _) => {
                return Err(Error::new(format!("the endpoint {name} has ended"))
                    .with_hint("`llmjob status` says why; serve it again"));
            }
            (Some(record), charge) => {
                let asked = match charge {
                    Charge::Serve(spec) => spec.options.port.filter(|port| Some(*port) != record.spec.options.port),
                    Charge::Attach(_, port) => *port,
                };
                let port = asked.unwrap_or(Port::Fixed(record.port));
                (false, record, Some(port))
            }
        };
        let others = Folder::all(&home).into_iter().filter(|(_, other)| !other.has_ended() && other.spec.name != *name);
        let siblings: Vec<_> = others.map(|(_, other)| other.port).collect();
        let listener = Listener::bind(record.spec.options.bind, port, &siblings)?;
        record.port = listener.address.port();
        record.status.url = listener.url();
        let secrets = if is_new {
            Secrets::generate().and_then(|secrets| folder.begin(&home, &secrets).map(|()| secrets))
        } else {
            folder.secrets()
        }?;
        folder.take_stop_request();
        (record.supervisor, record.status.pid) = (Some(Process::of(std::process::id())), Some(std::process::id()));
        let state = if record.plan.is_some() { State::Reconnecting } else { State::Queued };
        record.status.change(state, format!("preparing {}", record.spec.target));
        folder.save(&record)?;
        folder.save_locator(&record);

        let (status, (events, first_events), (stop, own)) =
            (watch::Sender::new(record.status.clone()), broadcast::channel(1024), mpsc::unbounded_channel());
        if let Some(plan) = &mut record.plan {
            plan.planner.resume(Reading::now());
        }
        let gateway = Arc::new(Gateway::new(
            &record.spec,
            secrets.api_key.clone(),
            status.subscribe(),
            folder.history(),
            folder.job_log().path,
            LogWriter::to_file(folder.request_log()),
        ));
        let desk = Desk::open(folder.batches(), gateway.clone(), batch::Model::all_of(&record.spec))?;
        gateway.pool.set(Vec::new(), format!("the endpoint is {state}: {}", record.status.detail), false);
        let handle = Handle {
            stop,
            events: first_events,
            status: status.subscribe(),
            api_key: secrets.api_key.clone(),
            gateway: gateway.clone(),
        };
        let stops = Stops { own, folder: folder.clone() };
        let supervisor = Self {
            home,
            folder,
            record,
            secrets,
            prompter,
            listener: Some(listener),
            gateway,
            desk,
            history_saved_at: Instant::now(),
            stops,
            events,
            status,
            warned: HashSet::new(),
            _lock: lock,
        };
        Ok((supervisor, handle))
    }

    /// Runs to the endpoint's end. By the time that this returns, the port is free and no process of ours is left.
    pub async fn run(mut self) -> Result<EndReason> {
        let log = ThreadLog::open(Some(self.folder.supervisor_log()));
        let (spec, is_adopted) = (&self.record.spec, self.record.plan.is_some());
        info!(
            version = env!("CARGO_PKG_VERSION"),
            endpoint = spec.name,
            on = %spec.target,
            url = self.record.status.url,
            is_adopted,
            "supervising"
        );
        let closing = CancellationToken::new();
        let serving = self.listener.take().map(|listener| {
            tokio::spawn(listener.serve(self.gateway.clone(), batch::api::router(self.desk.clone()), closing.clone()))
        });
        let _batches = serving.is_some().then(|| AbortOnDropHandle::new(tokio::spawn(self.desk.clone().work())));
        let mut backend = None;
        let outcome = self.supervise(&mut backend).await;
        let detail = outcome.as_ref().map_or_else(ToString::to_string, |outcome| outcome.detail.clone());
        self.gateway.pool.set(Vec::new(), format!("the endpoint has ended: {detail}"), true);
        closing.cancel();
        if let Some(serving) = serving {
            serving.await.ok();
        }
        if let Some(backend) = backend {
            if outcome.is_ok() {
                reservation::cancel(&*backend, &self.record).await;
            }
            backend.close().await;
        }
        match &outcome {
            Ok(outcome) => info!(reason = %outcome.reason, detail, "the endpoint has ended"),
            Err(error) => warn!(reason = format!("{error:#}"), "leaving the endpoint detached"),
        }
        tokio::join!(log.flush(), self.gateway.request_log.flush());
        (self.record.supervisor, self.record.status.pid) = (None, None);
        match outcome {
            Ok(Outcome { reason, error, .. }) => {
                (self.record.status.end_reason, self.record.error) = (Some(reason), error.clone());
                self.announce(State::Ended, detail).await?;
                error.map_or(Ok(reason), Err)
            }
            Err(error) => self.announce(State::Detached, detail).await.and(Err(error)),
        }
    }

    /// An error leaves jobs that may exist, and so leaves the endpoint detached.
    async fn supervise(&mut self, backend: &mut Option<Arc<dyn Backend>>) -> Result<Outcome> {
        let (spec, events, adopted) = (self.record.spec.clone(), self.events.clone(), self.record.plan.clone());
        let has_jobs = adopted.is_some();
        let tell = move |event| {
            log_event(&event);
            events.send(event).ok();
        };
        let set_up = async {
            let backend =
                backend.insert(backend::connect(&spec.target, &spec.options, self.prompter.clone()).await?).clone();
            let preparation = Preparation {
                spec: &spec,
                home: &self.home,
                backend: &*backend,
                identity: &self.secrets.link.agent,
                tell: &tell,
                dry_run: false,
            };
            let plan = match adopted {
                Some(plan) => plan,
                None => preparation.run().await?,
            };
            Ok::<_, Error>((backend, plan))
        };
        let heartbeat = async {
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                self.folder.save(&self.record).ok();
            }
        };
        let (backend, plan) = tokio::select! {
            biased;
            () = async { while self.stops.within(TICK).await.is_none() {} } => return match has_jobs {
                true => Err(Error::new("interrupted before the target was reached").with_hint("`llmjob stop` releases its jobs")),
                false => Ok(Outcome::orderly(EndReason::Stopped, "it was stopped before any job was submitted")),
            },
            set_up = set_up => match set_up {
                Err(error) if !has_jobs => {
                    warn!(error = format!("{error:#}"), "no job can be submitted");
                    return Ok(Outcome::bad(EndReason::Failed, error));
                }
                set_up => set_up?,
            },
            never = heartbeat => never,
        };
        self.record.plan = Some(plan.clone());
        self.folder.save_locator(&self.record);
        Driver::new(self, backend, plan).run().await
    }

    fn tell(&self, event: Event) {
        log_event(&event);
        self.events.send(event).ok();
    }

    fn warn_once(&mut self, warning: &str) {
        if self.warned.insert(crate::text::wording(warning)) {
            self.record.status.warnings.push(warning.into());
            self.tell(Event::Warning(warning.into()));
        }
    }

    /// Saves the record, and only then makes the state known, so that whoever hears of it can read it.
    async fn announce(&mut self, state: State, detail: String) -> Result<()> {
        let change = self.record.status.change(state, detail);
        let (folder, record) = (self.folder.clone(), self.record.clone());
        let history_is_due = !record.is_supervised() || self.history_saved_at.elapsed() >= HISTORY_GAP;
        let history = history_is_due.then(|| os::lock(&self.gateway.history).clone());
        self.history_saved_at = if history_is_due { Instant::now() } else { self.history_saved_at };
        let saved = os::blocking(move || {
            history.map(|history| folder.save_history(&history));
            folder.save(&record)
        })
        .await;
        change.into_iter().for_each(|change| self.tell(Event::Changed(change)));
        self.status.send_replace(self.record.status.clone());
        saved
    }
}

fn log_event(event: &Event) {
    match event {
        Event::Changed(change) => info!(detail = change.detail, "the endpoint is {}", change.state),
        Event::Note(note) => info!("{note}"),
        Event::Warning(warning) => warn!("{warning}"),
        Event::Transfer { what, done, total } if done == total => info!(bytes = total, "finished {what}"),
        Event::Transfer { .. } => {}
    }
}

/// What would be submitted. The reasons for each choice go to `tell`.
pub(crate) async fn dry_run(home: &Home, spec: &Resolved, prompter: Prompter, tell: Teller<'_>) -> Result<String> {
    let (backend, identity) =
        (backend::connect(&spec.target, &spec.options, prompter).await?, Secrets::generate()?.link.agent);
    let described = async {
        let mut plan =
            Preparation { spec, home, backend: &*backend, identity: &identity, tell, dry_run: true }.run().await?;
        plan.planner.plan(&planner::Traffic::default(), Reading::now());
        let mut text = String::new();
        for job in plan.planner.jobs() {
            text += &backend
                .describe(&plan.blueprint.submission(spec, &identity, job.number, job.lane, job.walltime))
                .await?;
        }
        Ok(text)
    };
    let described = described.await;
    backend.close().await;
    described
}
