//! Making an endpoint's record known: to the disk, to its gateway, and to whoever listens.

use std::collections::HashSet;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{broadcast, watch};
use tokio::time::Instant;
use tracing::{info, warn};

use crate::batch::BatchStore;
use crate::error::Result;
use crate::gateway::Gateway;
use crate::gateway::queue::Routes;
use crate::os::log_writer::LogWriter;
use crate::os::{self, lock};
use crate::registry::variables::{self, Variables};
use crate::registry::{Condition, EndpointDir, Lease, Record, on_ready};
use crate::text::wording;
use crate::types::status::{Event, State, Status};

const HISTORY_GAP: Duration = Duration::from_secs(120);
/// A listener that falls further behind skips some.
const EVENTS_KEPT: usize = 1024;

pub(super) struct Publisher {
    pub dir: EndpointDir,
    pub lease: Arc<Lease>,
    pub record: Record,
    pub gateway: Arc<Gateway>,
    events: broadcast::Sender<Event>,
    status: watch::Sender<Status>,
    /// The wording of each warning that has been given.
    warned: HashSet<String>,
    history_saved_at: Instant,
    /// The shell line and its variables, until it has been run.
    on_ready: Option<(String, Variables)>,
}

impl Publisher {
    pub fn new(dir: EndpointDir, lease: Lease, record: Record, api_key: &str) -> Result<Self> {
        let status = watch::Sender::new(record.status.clone());
        let gateway = Gateway::new(
            record.desired.endpoint(),
            api_key,
            BatchStore::open(dir.batches())?,
            status.subscribe(),
            dir.history(),
            dir.job_log().path,
            LogWriter::to_file(dir.request_log()),
        );
        gateway.queue.set(Routes {
            expected: record.desired.current_models().map(|(id, _)| id).collect(),
            reason: format!(
                "the endpoint is {}: {}",
                record.status.state, record.status.detail
            ),
            ..Routes::default()
        });
        let was_ready = record
            .plan
            .iter()
            .flat_map(|plan| &plan.planner.jobs)
            .any(|job| job.ready_at.is_some());
        let on_ready = record
            .desired
            .endpoint()
            .on_ready
            .clone()
            .filter(|_| !was_ready);
        let variables =
            variables::for_endpoint(&record.status, api_key, dir.trust_for(&record).as_ref());
        let publisher = Self {
            on_ready: on_ready.map(|line| (line, variables)),
            dir,
            lease: lease.into(),
            record,
            gateway: gateway.into(),
            events: broadcast::Sender::new(EVENTS_KEPT),
            status,
            warned: HashSet::new(),
            history_saved_at: Instant::now(),
        };
        publisher.offer_models();
        Ok(publisher)
    }

    /// Lets clients ask for the record's current models, and for no others.
    pub fn offer_models(&self) {
        let desired = &self.record.desired;
        let mut models = Vec::new();
        for (id, model) in desired.current_models() {
            // An adopted endpoint's counts go on from those that were saved.
            let saved = self
                .record
                .status
                .models
                .iter()
                .find(|status| status.name == model.name);
            let counts = saved.map(|status| status.counts.clone());
            models.push((
                id,
                model.for_batches(&desired.options),
                counts.unwrap_or_default(),
            ));
        }
        self.gateway.set_models(models);
    }

    pub fn events(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    /// For work that goes on beside the supervisor's.
    pub fn event_sink(&self) -> impl Fn(Event) + Send + Sync + use<> {
        let events = self.events.clone();
        move |event| {
            log(&event);
            events.send(event).ok();
        }
    }

    pub fn emit(&self, event: Event) {
        self.event_sink()(event);
    }

    /// Returns whether it is new.
    pub fn warn_once(&mut self, warning: &str) -> bool {
        let is_new = self.warned.insert(wording(warning));
        if is_new {
            self.record.status.warnings.push(warning.into());
            self.emit(Event::Warning(warning.into()));
        }
        is_new
    }

    /// Warns of a condition, unless that has been done since it was last cleared.
    pub fn raise(&mut self, condition: Condition, warning: String) {
        if let Entry::Vacant(entry) = self.record.conditions.entry(condition) {
            entry.insert(warning.clone());
            self.record.status.warnings.push(warning.clone());
            self.emit(Event::Warning(warning));
        }
    }

    pub fn clear(&mut self, condition: Condition) {
        if let Some(warning) = self.record.conditions.remove(&condition) {
            self.record
                .status
                .warnings
                .retain(|other| *other != warning);
        }
    }

    /// Shows the status to this process. It reaches the disk with the next announcement.
    pub fn show_status(&self) {
        self.status.send_replace(self.record.status.clone());
    }

    /// Saves the record, and only then makes the state known, so that whoever is notified can read it.
    pub async fn announce(&mut self, state: State, detail: String) -> Result<()> {
        let change = self.record.status.change(state, detail);
        let mut history = None;
        if !self.record.is_supervised() || self.history_saved_at.elapsed() >= HISTORY_GAP {
            history = Some(lock(&self.gateway.history).clone());
            self.history_saved_at = Instant::now();
        }
        let dir = self.dir.clone();
        let record = self.record.clone();
        let lease = self.lease.clone();
        let saved = os::blocking(move || {
            lease.check()?;
            if let Some(history) = history {
                dir.save_history(&history).ok();
            }
            dir.save(&record)
        })
        .await;
        if let Some((line, variables)) = self.on_ready.take_if(|_| state == State::Ready) {
            on_ready::start(&line, variables, self.event_sink());
        }
        self.show_status();
        if let Some(change) = change {
            self.emit(Event::Changed(change));
        }
        saved
    }
}

fn log(event: &Event) {
    match event {
        Event::Changed(change) => info!(detail = change.detail, "the endpoint is {}", change.state),
        Event::Note(note) => info!("{note}"),
        Event::Warning(warning) => warn!("{warning}"),
        Event::Transfer { what, done, total } if done == total => {
            info!(bytes = total, "finished {what}");
        }
        Event::Transfer { .. } => {}
    }
}
