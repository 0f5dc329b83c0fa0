//! The gateway: one localhost port that outlives the jobs behind it.
//!
//! A request passes through small layers, each of which calls only later ones:
//!
//! | Layer | Does |
//! |---|---|
//! | [`listener`], [`server`], [`access`], [`permissions`], [`limits`] | Admit it, as from one of the [`users`] |
//! | [`routes`], [`ollama_api`] | Answer what needs no engine |
//! | [`receive`] | Reads it ([`parse`]), and keeps its client waiting ([`hold`]) |
//! | [`translate`], [`split`] | Answer it through another API, or through several requests |
//! | [`answer`] | Has every field take effect ([`obey`]), and tries until an engine answers |
//! | [`stream`] | Sees a streamed answer to its end |
//! | [`recover`] | Resumes one that broke, and has [`splice`] fit the parts together |
//! | [`call`] | Sends it once, with its [`additions`] |
//! | [`queue`] | Holds it until a replica can take it, and chooses which |

mod access;
mod additions;
mod affinity;
mod answer;
mod batch_board;
mod batches;
mod call;
pub(crate) mod dashboard;
mod events;
mod failures;
mod hold;
mod limits;
pub(crate) mod listener;
mod meter;
mod metrics;
mod obey;
mod ollama_api;
mod origin;
mod parse;
mod permissions;
pub(crate) mod queue;
mod receive;
mod recover;
mod request_log;
mod routes;
pub(crate) mod server;
mod splice;
mod split;
mod sse;
mod stream;
pub(crate) mod tls;
mod translated;
mod users;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

use self::access::Access;
pub(crate) use self::batch_board::BATCH_STATUS_ROUTE;
use self::batch_board::BatchBoard;
pub(crate) use self::batches::BatchServer;
use self::limits::Bodies;
pub(crate) use self::limits::max_connections;
use self::meter::Delays;
pub(crate) use self::meter::{Facts, ServedModel};
use self::queue::Queue;
pub(crate) use self::users::{KEY_PREFIX, SavedKey};
use self::users::{User, Users};
use crate::batch::{self, BatchStore};
use crate::openai::{self, ApiError};
use crate::os::lock;
use crate::os::log_writer::LogWriter;
use crate::types::ModelId;
use crate::types::history::History;
use crate::types::options::EndpointOptions;
use crate::types::status::{Counts, KeyStatus, ModelStatus, Status};

/// Marks a request as a batch's, which lets others go first.
pub(crate) const BACKGROUND_HEADER: &str = "llmjob-background";

pub(crate) struct Gateway {
    /// Those that clients may ask for now.
    models: Mutex<Vec<Arc<ServedModel>>>,
    access: Access,
    users: Mutex<Users>,
    wait: Duration,
    recover: bool,
    is_lenient: bool,
    shares_cache: bool,
    /// Those that the supervisor has yet to pass on.
    warnings: Mutex<BTreeSet<String>>,
    bodies: Bodies,
    delays: Delays,
    pub queue: Arc<Queue>,
    pub batches: BatchBoard,
    pub history: Mutex<History>,
    pub audience: dashboard::Audience,
    pub status: watch::Receiver<Status>,
    /// The jobs' output, whose end the dashboard shows.
    log: PathBuf,
    pub request_log: LogWriter,
}

impl Gateway {
    pub fn new(
        options: &EndpointOptions,
        owners_key: &str,
        owners_batches: Arc<BatchStore>,
        status: watch::Receiver<Status>,
        history: History,
        log: PathBuf,
        request_log: LogWriter,
    ) -> Self {
        let users = Users::new(owners_key, owners_batches, &status.borrow().keys);
        Self {
            models: Mutex::default(),
            access: Access::new(options),
            users: users.into(),
            wait: options.wait(),
            recover: !options.no_recover,
            is_lenient: options.lenient,
            shares_cache: options.share_cache,
            warnings: Mutex::default(),
            bodies: Bodies::default(),
            delays: Delays::new(),
            queue: Arc::default(),
            batches: BatchBoard::default(),
            history: history.into(),
            audience: Default::default(),
            status,
            log,
            request_log,
        }
    }

    /// Each new model's counts carry on from those that come with it.
    pub fn set_models(
        &self,
        wanted: impl IntoIterator<Item = (ModelId, batch::BatchModel, Counts)>,
    ) {
        let mut models = lock(&self.models);
        let wanted: Vec<_> = wanted.into_iter().collect();
        for gone in models
            .iter()
            .filter(|model| wanted.iter().all(|(id, ..)| *id != model.id))
        {
            self.delays.forget(&gone.name);
        }
        let serve = |(id, model, counts)| match models.iter().find(|known| known.id == id) {
            Some(known) => known.clone(),
            None => Arc::new(ServedModel::new(id, model, &counts, &self.delays)),
        };
        *models = wanted.into_iter().map(serve).collect();
    }

    pub fn models(&self) -> Vec<Arc<ServedModel>> {
        lock(&self.models).clone()
    }

    /// Whether it still takes requests.
    pub fn is_open(&self) -> bool {
        self.queue.check_open().is_ok()
    }

    pub fn counts(&self, model: &ServedModel) -> Counts {
        let (queued, in_flight) = self.queue.pressure(model.id);
        Counts {
            queued,
            in_flight,
            ..model.meter.counts()
        }
    }

    pub fn has_key(&self, key: &SavedKey) -> bool {
        lock(&self.users).with_key(&key.digest).is_some()
    }

    /// Lets a key in. Returns the server of its person's batches, which is to be put to work.
    pub fn add_key(self: &Arc<Self>, key: SavedKey, batches: Arc<BatchStore>) -> BatchServer {
        let person = lock(&self.users).add(key, batches);
        self.queue.set_sharing(true);
        BatchServer::new(self.clone(), person)
    }

    /// Ends all that any other personal key is doing. Returns the names of those who had one.
    pub fn keep_only_keys(&self, keys: &[SavedKey]) -> Vec<String> {
        let mut users = lock(&self.users);
        let removed = users.keep_only(keys);
        self.queue.set_sharing(users.has_holders());
        removed
    }

    /// The owner's first, and last those that have been removed.
    pub fn keys(&self) -> Vec<KeyStatus> {
        let with_pressure = |person: &Arc<User>| {
            let mut status = person.status();
            (status.counts.queued, status.counts.in_flight) = self.queue.pressure_from(person.id);
            status
        };
        let users = lock(&self.users);
        users
            .all()
            .map(with_pressure)
            .chain(users.former())
            .collect()
    }

    /// Whether engines are to keep each person's cached prompts from the others.
    fn separates_caches(&self) -> bool {
        !self.shares_cache && lock(&self.users).has_had_holders()
    }

    pub fn take_warnings(&self) -> BTreeSet<String> {
        std::mem::take(&mut lock(&self.warnings))
    }

    fn status_of(&self, model: &ServedModel) -> ModelStatus {
        let status = self.status.borrow();
        let own = status.models.iter().find(|known| known.name == model.name);
        own.cloned().unwrap_or_default()
    }

    fn created_at(&self) -> jiff::Timestamp {
        let first = self.status.borrow().history.first().map(|change| change.at);
        first.unwrap_or_default()
    }

    /// The model that a request names.
    fn model(&self, name: Option<&str>) -> Result<Arc<ServedModel>, ApiError> {
        let models = lock(&self.models);
        if models.iter().all(|model| model.adapters.is_empty()) {
            return openai::find_model(&models, |model| &model.name, name).cloned();
        }
        let named: Vec<_> = models
            .iter()
            .flat_map(|model| model.names().map(move |name| (name, model)))
            .collect();
        openai::find_model(&named, |(name, _)| name, name).map(|(_, model)| Arc::clone(model))
    }

    /// For a question that any model's engine can answer.
    fn model_or_first(&self, name: Option<&str>) -> Result<Arc<ServedModel>, ApiError> {
        let first = if name.is_none() {
            lock(&self.models).first().cloned()
        } else {
            None
        };
        first.map_or_else(|| self.model(name), Ok)
    }
}
