//! A line for each request. It holds nothing that a client sent but the method and the path, and nothing of the answer.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::{Method, StatusCode};
use jiff::Timestamp;
use tokio::time::Instant;

use super::Gateway;
use super::meter::TokenUsage;
use super::queue::ReplicaKey;
use super::users::User;
use crate::openai::ApiError;
use crate::os::log_writer::LogWriter;

const MAX_PATH_LENGTH: usize = 100;
/// Monitors and the dashboard ask for these all day, and would crowd out the rest.
const POLLED: [&str; 3] = ["/health", "/metrics", "/dashboard.json"];

/// What is known of one request. It is written when it is dropped, so a client that leaves is logged too.
pub(super) struct LogEntry {
    log: LogWriter,
    arrived_at: Instant,
    route: String,
    person: Option<Arc<User>>,
    pub model: Option<String>,
    pub status: Option<StatusCode>,
    /// The code of the gateway's own error. A stream can have one after its status of 200.
    pub error: Option<&'static str>,
    pub usage: TokenUsage,
    /// In the gateway's queue, over all its tries.
    pub waited: Duration,
    /// The last that it was sent to.
    pub replica: Option<ReplicaKey>,
    pub retries: u32,
    pub recoveries: u32,
    /// Whether the client was sent the end of its answer.
    pub is_finished: bool,
}

impl LogEntry {
    pub fn begin(
        gateway: &Gateway,
        method: &Method,
        path: &str,
        person: Option<&Arc<User>>,
    ) -> Self {
        let shown = path
            .chars()
            .take_while(|c| *c != '?')
            .take(MAX_PATH_LENGTH)
            .filter(char::is_ascii_graphic);
        let mut route = format!("{:.10} ", method.as_str());
        route.extend(shown);
        Self {
            log: gateway.request_log.clone(),
            arrived_at: Instant::now(),
            route,
            person: person.cloned(),
            model: None,
            status: None,
            error: None,
            usage: TokenUsage::default(),
            waited: Duration::ZERO,
            replica: None,
            retries: 0,
            recoveries: 0,
            is_finished: false,
        }
    }

    pub fn arrived_at(&self) -> Instant {
        self.arrived_at
    }

    pub fn finish(&mut self, status: StatusCode) {
        self.status = Some(status);
        self.is_finished = true;
    }

    pub fn fail(&mut self, error: &ApiError) {
        self.error = Some(error.code());
        self.finish(self.status.unwrap_or(error.status()));
    }

    fn line(&self) -> Result<String, std::fmt::Error> {
        let mut line = String::with_capacity(200);
        write!(line, "{:.3} {}", Timestamp::now(), self.route)?;
        if let Some(model) = &self.model {
            write!(line, " model={}", crate::text::quote(model))?;
        }
        // 499 is what other servers log for a client that left before any answer.
        write!(
            line,
            " status={}",
            self.status.map_or(499, |status| status.as_u16())
        )?;
        if let Some(error) = if self.is_finished {
            self.error
        } else if self
            .person
            .as_ref()
            .is_some_and(|person| person.removal.is_cancelled())
        {
            Some("key_removed")
        } else {
            Some("client_left")
        } {
            write!(line, " error={error}")?;
        }
        write!(line, " took={}ms", self.arrived_at.elapsed().as_millis())?;
        if self.model.is_some() {
            let TokenUsage {
                tokens_in,
                tokens_out,
            } = self.usage;
            write!(
                line,
                " wait={}ms tokens_in={tokens_in} tokens_out={tokens_out}",
                self.waited.as_millis()
            )?;
            match self.replica {
                Some(ReplicaKey { job, replica }) => write!(line, " replica={job}.{replica}")?,
                None => line += " replica=none",
            }
            write!(
                line,
                " retries={} recoveries={}",
                self.retries, self.recoveries
            )?;
        }
        if let Some(person) = self.person.as_ref().filter(|person| !person.is_owner()) {
            write!(line, " key={}", person.name)?;
        }
        Ok(line)
    }
}

impl Drop for LogEntry {
    fn drop(&mut self) {
        self.log.add(self.line().unwrap_or_default());
    }
}

/// Logs a request that the gateway answers by itself.
pub(super) async fn note(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
    next: Next,
) -> Response {
    if POLLED.contains(&request.uri().path()) {
        return next.run(request).await;
    }
    let mut entry = LogEntry::begin(
        &gateway,
        request.method(),
        request.uri().path(),
        request.extensions().get(),
    );
    let response = next.run(request).await;
    entry.finish(response.status());
    response
}
