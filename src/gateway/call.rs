//! One request on its way to an engine: taking a slot, sending it, and counting what went wrong.

use std::sync::Arc;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use prometheus_client::metrics::counter::Counter;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::failures::{Failure, Failures, broken};
use super::meter::{Counters, ServedModel};
use super::parse::{ParsedRequest, prefixes_of};
use super::queue::{Class, Replica, Slot, Want};
use super::request_log::LogEntry;
use super::sse::Dialect;
use super::{Gateway, additions};
use crate::engine::Engine;
use crate::link::delta::Unpacked;
use crate::link::{DECLINED_HEADER, ENGINE_HEADER, ORIGIN, ReadMode};
use crate::openai::{ApiError, CACHE_OWNER_HEADER, Fields};
use crate::translate::{AnswerFilter, AnswerTranslator, Api};
use crate::types::Abilities;

pub(super) const MAX_RESPONSE_BYTES: usize = 512 << 20;

/// Headers that concern one connection, our own key, or what the gateway must be able to read and rewrite.
static WITHHELD: [HeaderName; 16] = [
    HeaderName::from_static(CACHE_OWNER_HEADER),
    header::CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    header::TRANSFER_ENCODING,
    header::TE,
    header::UPGRADE,
    header::EXPECT,
    header::HOST,
    header::ORIGIN,
    header::CONTENT_LENGTH,
    header::ACCEPT_ENCODING,
    header::AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
    header::COOKIE,
    header::ACCESS_CONTROL_ALLOW_ORIGIN,
];

/// All that decides how a request is translated for a replica. `None` for one that takes requests as they are.
pub(super) type TranslationTarget = Option<(Engine, Abilities)>;

pub(super) struct EngineCall {
    pub method: Method,
    /// With its query.
    pub path: String,
    headers: HeaderMap,
    pub body: Bytes,
    /// Empty if the body is not a JSON object.
    pub fields: Fields,
    pub dialect: Dialect,
    want: Want,
    pub model: Arc<ServedModel>,
    pub entry: LogEntry,
    pub failures: Failures,
    /// Counted as they went, one for each event with text. The engine's own figure comes only at the end, if at all.
    tokens_sent: u64,
    /// Whether the gateway asked for the stream's usage, which the client must then not see.
    pub added_usage: bool,
    /// The path and the body as the client sent them. The fields above are as the engine gets them.
    original: (String, Bytes),
    /// `None` until it has been given a replica.
    pub translated_for: Option<TranslationTarget>,
    pub filter: Option<Box<AnswerFilter>>,
    /// Set if the client's API is not the one in which the engine is asked.
    pub translator: Option<Box<AnswerTranslator>>,
    /// For its body, and for the copies that continuing its stream takes.
    pub memory: Vec<OwnedSemaphorePermit>,
}

/// An engine's response, and the slot that it holds.
pub(super) struct Attempt {
    pub slot: Slot,
    pub response: http::Response<Unpacked>,
}

pub(super) fn passed_on(mut headers: HeaderMap) -> HeaderMap {
    for name in &WITHHELD {
        headers.remove(name);
    }
    headers
}

impl EngineCall {
    pub fn new(
        method: Method,
        path: &str,
        headers: HeaderMap,
        parsed: ParsedRequest,
        mut entry: LogEntry,
    ) -> Self {
        let ParsedRequest {
            body,
            fields,
            dialect,
            model,
            want,
        } = parsed;
        entry.model = Some(model.name.clone());

        Self {
            method,
            original: (path.into(), body.clone()),
            path: path.into(),
            headers,
            body,
            fields,
            dialect,
            want,
            model,
            entry,
            failures: Failures::default(),
            tokens_sent: 0,
            added_usage: false,
            translated_for: None,
            filter: None,
            translator: None,
            memory: Vec::new(),
        }
    }

    /// Another call to the same route and model.
    pub fn like(&self, gateway: &Gateway, fields: &Fields) -> Self {
        let body = fields.to_bytes();
        let parsed = ParsedRequest {
            fields: Fields::parse(&body).unwrap_or_default(),
            body,
            dialect: self.dialect,
            model: self.model.clone(),
            want: Want {
                prefixes: prefixes_of(
                    gateway,
                    self.model.id,
                    &self.want.person,
                    fields,
                    self.want.sequence,
                ),
                ..self.want.clone()
            },
        };
        let entry = LogEntry::begin(gateway, &self.method, &self.path, Some(&self.want.person));
        let mut call = Self::new(
            self.method.clone(),
            &self.path,
            self.headers.clone(),
            parsed,
            entry,
        );
        call.declare_json();
        call
    }

    /// Makes it again what the client sent.
    pub fn undo_translation(&mut self) {
        if self.translated_for.take().is_none() {
            return;
        }
        (self.path, self.body) = self.original.clone();
        self.fields = Fields::parse(&self.body).unwrap_or_default();
        self.dialect = Dialect::of(self.route());
        self.added_usage = false;
        self.filter = None;
        self.translator = None;
    }

    /// Has engines keep what they cache of it from other people's requests.
    pub fn keep_cache_private(&mut self) {
        self.headers
            .insert(CACHE_OWNER_HEADER, self.want.person.cache_owner.clone());
    }

    pub fn is_for_batch(&self) -> bool {
        self.want.class == Class::Batch
    }

    pub fn route(&self) -> &str {
        self.path.split('?').next().unwrap_or_default()
    }

    pub fn wants_stream(&self) -> bool {
        match Api::at(self.route()) {
            Some(Api::OllamaChat | Api::OllamaGenerate) => {
                self.fields.get("stream").unwrap_or(true)
            }
            Some(Api::Chat | Api::Completions | Api::Responses | Api::Messages) => {
                self.fields.has("stream")
            }
            _ => false,
        }
    }

    pub fn set_body(&mut self, fields: &Fields) {
        self.body = fields.to_bytes();
        // The fields would otherwise keep the old body in memory.
        self.fields = Fields::parse(&self.body).unwrap_or_default();
        self.declare_json();
    }

    /// `curl -d` calls it a form, which vLLM would not read.
    fn declare_json(&mut self) {
        let json = header::HeaderValue::from_static("application/json");
        self.headers.insert(header::CONTENT_TYPE, json);
    }

    /// Ends it with an answer of the gateway's own.
    pub fn conclude(mut self, answer: Result<Response, ApiError>) -> Response {
        match &answer {
            Ok(response) => self.entry.finish(response.status()),
            Err(error) => self.fail(error),
        }
        answer.into_response()
    }

    /// Counts for its model and for its person. A question is no work, and is left out.
    pub fn count(&self, counter: fn(&Counters) -> &Counter, amount: u64) {
        if self.want.class != Class::Question {
            counter(&self.model.meter.counters).inc_by(amount);
            counter(&self.want.person.counters).inc_by(amount);
        }
    }

    pub fn count_sent_token(&mut self) {
        self.tokens_sent += 1;
        self.count(|counters| &counters.tokens_out, 1);
    }

    pub fn fail(&mut self, error: &ApiError) {
        self.count(|counters| &counters.errors, 1);
        self.entry.fail(error);
    }

    pub async fn count_failure(&mut self, failure: Failure, slot: Slot) -> Result<(), ApiError> {
        let counted = self.failures.count(failure, slot).await;
        self.entry.retries = self.failures.breaks - u32::from(counted.is_err());
        self.want.suspicion = self.failures.suspicion();
        counted
    }

    pub async fn acquire(&mut self, gateway: &Gateway) -> Result<Slot, ApiError> {
        let timeout = if self.want.class == Class::Batch {
            Duration::MAX
        } else {
            gateway.wait
        };
        let queued_at = Instant::now();
        let slot = gateway.queue.acquire(&self.want, timeout).await;
        self.entry.waited += queued_at.elapsed();
        slot.inspect(|slot| self.entry.replica = Some(slot.replica.key))
    }

    /// Sends the request from its start, to a replica that it has been prepared for.
    pub async fn send_anew(
        &mut self,
        gateway: &Gateway,
        replica: &Replica,
    ) -> Result<http::Response<Unpacked>, Failure> {
        let added = additions::prepare(&mut self.fields, self.dialect, replica, gateway.recover);
        self.added_usage |= added.usage;
        if added.seed || added.usage {
            let fields = std::mem::take(&mut self.fields);
            self.set_body(&fields);
        }
        self.send(replica, self.body.clone()).await
    }

    pub async fn send(
        &self,
        replica: &Replica,
        body: Bytes,
    ) -> Result<http::Response<Unpacked>, Failure> {
        let may_stream = self.wants_stream() || self.fields.has("stream");
        let reading = if may_stream {
            ReadMode::AsItComes
        } else {
            ReadMode::Whole
        };
        send(
            replica,
            self.method.clone(),
            &self.path,
            self.headers.clone(),
            body,
            reading,
        )
        .await
    }
}

impl Drop for EngineCall {
    fn drop(&mut self) {
        let usage = &mut self.entry.usage;
        usage.tokens_out = usage.tokens_out.max(self.tokens_sent);
        let usage = *usage;
        self.count(|counters| &counters.tokens_in, usage.tokens_in);
        if self.want.class != Class::Question {
            let late = usage.tokens_out - self.tokens_sent;
            let took = self
                .entry
                .arrived_at()
                .elapsed()
                .saturating_sub(self.entry.waited);
            self.model.meter.count_late_tokens(late, took);
            self.want.person.counters.tokens_out.inc_by(late);
        }
        if self.entry.error.is_none() {
            self.count(
                |counters| &counters.recoveries,
                self.entry.recoveries.into(),
            );
        }
    }
}

async fn send(
    replica: &Replica,
    method: Method,
    path: &str,
    mut headers: HeaderMap,
    body: Bytes,
    reading: ReadMode,
) -> Result<http::Response<Unpacked>, Failure> {
    headers.insert(ENGINE_HEADER, replica.key.replica.0.into());
    let request = Request::builder()
        .method(method)
        .uri(format!("{ORIGIN}{path}"))
        .body(Full::new(body));
    let mut request = request.map_err(|error| Failure::Broken(ApiError::invalid(error)))?;
    *request.headers_mut() = headers;
    match replica.link.send(request, reading).await {
        Ok(response) if response.headers().contains_key(DECLINED_HEADER) => Err(Failure::Declined),
        Ok(response) if response.status() == StatusCode::BAD_GATEWAY => {
            Err(Failure::Broken(broken("the engine closed the connection")))
        }
        Ok(response) => Ok(response),
        Err(error) => Err(Failure::Broken(broken(error))),
    }
}

pub(super) async fn json_of(response: Response) -> Result<serde_json::Value, ApiError> {
    let bytes = axum::body::to_bytes(response.into_body(), MAX_RESPONSE_BYTES).await;
    serde_json::from_slice(&bytes.map_err(broken)?).map_err(broken)
}

/// The error in a response that is no success, be it the gateway's or the engine's.
pub(super) async fn error_of(response: Response) -> ApiError {
    let (mut head, body) = response.into_parts();
    if let Some(error) = head.extensions.remove::<ApiError>() {
        return error;
    }
    let body = axum::body::to_bytes(body, MAX_RESPONSE_BYTES).await;
    ApiError::of_engine(head.status, &body.unwrap_or_default())
}

/// A question of the gateway's own to one replica.
pub(super) async fn ask(
    replica: &Replica,
    method: Method,
    path: &str,
    body: Bytes,
) -> Result<(StatusCode, Bytes), ApiError> {
    let response = send(
        replica,
        method,
        path,
        HeaderMap::new(),
        body,
        ReadMode::Whole,
    )
    .await
    .map_err(|_| broken("the engine does not answer"))?;
    let status = response.status();
    Ok((
        status,
        Limited::new(response.into_body(), MAX_RESPONSE_BYTES)
            .collect()
            .await
            .map_err(broken)?
            .to_bytes(),
    ))
}
