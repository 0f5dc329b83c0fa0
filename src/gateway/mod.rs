//! The gateway: one localhost port that outlives the jobs behind it.
//!
//! A request passes through small layers: [`limits`] and [`access`] admit it, [`routes`] answers what needs no engine, [`pool`]
//! holds it until a replica can take it, [`call`] sends it and retries, and [`stream`] sees its answer to the end.

mod access;
mod affinity;
mod call;
pub(crate) mod dashboard;
mod failures;
mod limits;
pub(crate) mod listener;
pub(crate) mod meter;
mod metrics;
pub(crate) mod pool;
mod recover;
mod request_log;
mod routes;
mod splice;
mod sse;
mod stream;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

use self::access::Access;
use self::limits::Bodies;
use self::meter::Meters;
use self::pool::Pool;
use crate::openai::ApiError;
use crate::os::log_writer::LogWriter;
use crate::spec::Resolved;
use crate::supervisor::history::History;
use crate::supervisor::status::Status;

/// Marks a request as a batch's, which lets others go first.
pub(crate) const BACKGROUND_HEADER: &str = "llmjob-background";

pub(crate) struct Gateway {
    /// The names that clients ask for. Elsewhere a model is its position here.
    models: Vec<String>,
    access: Access,
    wait: Duration,
    recover: bool,
    bodies: Bodies,
    pub pool: Arc<Pool>,
    pub meters: Meters,
    pub history: Mutex<History>,
    pub status: watch::Receiver<Status>,
    /// The jobs' output, whose end the dashboard shows.
    log: PathBuf,
    pub request_log: LogWriter,
}

impl Gateway {
    pub fn new(
        spec: &Resolved,
        key: String,
        status: watch::Receiver<Status>,
        history: History,
        log: PathBuf,
        request_log: LogWriter,
    ) -> Self {
        let models: Vec<_> = spec.models.iter().map(|model| model.name.clone()).collect();
        Self {
            access: Access::new(&spec.options, key),
            wait: spec.options.wait(),
            recover: !spec.options.no_recover,
            bodies: Bodies::default(),
            pool: Arc::default(),
            meters: Meters::new(&status.clone().borrow().models),
            history: history.into(),
            log,
            request_log,
            models,
            status,
        }
    }

    /// Performs a batch's request. `None` if the endpoint ends first.
    pub async fn perform_in_background(
        self: &Arc<Self>,
        path: &str,
        body: bytes::Bytes,
    ) -> Option<axum::response::Response> {
        self.pool.check_open().ok()?;
        let response = call::serve_in_background(self.clone(), path, body).await;
        (!response.status().is_server_error() || self.pool.check_open().is_ok()).then_some(response)
    }
}

/// The position of a model among those `served`. A request may leave it out where there is only one.
pub(crate) fn find_model(served: &[String], name: Option<&str>) -> Result<usize, ApiError> {
    let Some(name) = name else {
        return (served.len() == 1)
            .then_some(0)
            .ok_or_else(|| ApiError::invalid(format!("name a model: {}", served.join(", "))));
    };
    let position = |name: &str| served.iter().position(|known| known == name);
    position(name).or_else(|| position(name.strip_suffix(":latest")?)).ok_or_else(|| {
        let message = format!("the model `{name}` is not served here; this endpoint serves {}", served.join(", "));
        ApiError::new(http::StatusCode::NOT_FOUND, "model_not_found", message)
    })
}
