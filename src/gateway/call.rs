//! One client's request. Until the client has been sent something, it is tried again on whatever serves next.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::affinity::Prefixes;
use super::failures::{Failure, Failures, broken};
use super::meter::{ModelMeter, last_value};
use super::pool::{Class, Replica, Slot, Want};
use super::request_log::Entry;
use super::sse::{self, Dialect, is_given_up};
use super::{Gateway, limits, recover, stream};
use crate::link::delta::Unpacked;
use crate::link::{DECLINED_HEADER, ENGINE_HEADER, ORIGIN, UNFRAMED_HEADER};
use crate::openai::{self, ApiError, Fields};
use crate::spec::EngineKind;

/// Parsing more than this would hold up other clients' tokens, so it is done on another thread.
const LARGE: usize = 256 << 10;
const LARGEST_RESPONSE: usize = 512 << 20;
/// An engine's own 500 may be a passing fault, or may be its answer.
const MOST_SERVER_ERRORS: u32 = 2;
/// The last parts of routes that are posted to, and make the model do no work.
const QUESTIONS: [&str; 6] = ["health", "tokenize", "detokenize", "count_tokens", "input_tokens", "cancel"];

/// Headers that concern one connection, our own key, or what the gateway must be able to read and rewrite.
static WITHHELD: [HeaderName; 15] = [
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

pub(super) struct Call {
    method: Method,
    /// With its query.
    path: String,
    headers: HeaderMap,
    pub body: Bytes,
    /// Empty if the body is not a JSON object.
    pub fields: Fields,
    pub dialect: Dialect,
    want: Want,
    pub meter: ModelMeter,
    pub entry: Entry,
    pub failures: Failures,
    /// Whether the gateway asked for the stream's usage, which the client must then not see.
    pub added_usage: bool,
    /// For its body, and for the copies that continuing its stream takes.
    pub memory: Vec<OwnedSemaphorePermit>,
}

/// An engine's response, and the slot that it holds.
pub(super) struct Attempt {
    pub slot: Slot,
    pub response: http::Response<Unpacked>,
}

fn passed_on(mut headers: HeaderMap) -> HeaderMap {
    WITHHELD.iter().for_each(|name| drop(headers.remove(name)));
    headers
}

fn fields_of(body: &Bytes) -> Result<Fields, ApiError> {
    limits::check_shape(body)?;
    match Fields::parse(body) {
        Ok(fields) => Ok(fields),
        Err(_) if body.trim_ascii_start().starts_with(b"{") => {
            Err(ApiError::invalid("the request's body is not valid JSON"))
        }
        Err(_) => Ok(Fields::default()),
    }
}

/// Whether a request gives the model something to work on. Any route may, since a `command` engine has its own.
fn is_inference(method: &Method, route: &str, body: &[u8], fields: &Fields) -> bool {
    let last_part = route.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let has_input = match body.trim_ascii_start() {
        [] => false,
        [b'{', ..] => fields.names().any(|name| name != "model"),
        _ => true,
    };
    method == Method::POST && has_input && !QUESTIONS.contains(&last_part)
}

/// Answers a client's request.
pub(super) async fn serve(gateway: Arc<Gateway>, request: Request<Body>) -> Response {
    let (head, body) = request.into_parts();
    let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
    let class = if head.headers.contains_key(super::BACKGROUND_HEADER) { Class::Batch } else { Class::Client };
    let mut entry = Entry::begin(&gateway, &head.method, path);
    let read = async {
        gateway.pool.check_open()?;
        let (body, memory) = gateway.bodies.read(body).await?;
        Ok((Parsed::of(&gateway, &head.method, path, body, class).await?, memory))
    };
    match read.await {
        Ok((parsed, memory)) => {
            let mut call = Call::new(&gateway, head.method, path, parsed, entry);
            call.headers = passed_on(head.headers);
            call.memory.push(memory);
            call.perform(gateway).await
        }
        Err(refusal) => {
            entry.fail(&refusal);
            refusal.into_response()
        }
    }
}

/// Answers one line of a batch.
pub(super) async fn serve_in_background(gateway: Arc<Gateway>, path: &str, body: Bytes) -> Response {
    let mut entry = Entry::begin(&gateway, &Method::POST, path);
    match Parsed::of(&gateway, &Method::POST, path, body, Class::Batch).await {
        Ok(parsed) => {
            let mut call = Call::new(&gateway, Method::POST, path, parsed, entry);
            call.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
            call.perform(gateway).await
        }
        Err(refusal) => {
            entry.fail(&refusal);
            refusal.into_response()
        }
    }
}

/// A request's body, and what it asks of the pool.
struct Parsed {
    body: Bytes,
    fields: Fields,
    dialect: Dialect,
    want: Want,
}

impl Parsed {
    async fn of(gateway: &Gateway, method: &Method, path: &str, body: Bytes, class: Class) -> Result<Self, ApiError> {
        let fields = match body.clone() {
            body if body.len() < LARGE => fields_of(&body)?,
            body => tokio::task::spawn_blocking(move || fields_of(&body)).await.map_err(ApiError::invalid)??,
        };
        let route = path.split('?').next().unwrap_or(path);
        let is_question = class == Class::Client && !is_inference(method, route, &body, &fields);
        let model = match fields.get::<String>("model") {
            None if is_question => 0,
            name => super::find_model(&gateway.models, name.as_deref())?,
        };
        let prompt = ["messages", "prompt", "input"].into_iter().find_map(|name| fields.raw(name));
        let want = Want {
            model,
            prefixes: Prefixes::of(model, prompt.filter(|_| gateway.pool.is_shared()).unwrap_or_default()),
            class: if is_question { Class::Question } else { class },
            suspicion: 0,
        };
        Ok(Self { body, fields, dialect: Dialect::of(route), want })
    }
}

impl Call {
    fn new(gateway: &Gateway, method: Method, path: &str, parsed: Parsed, mut entry: Entry) -> Self {
        let Parsed { body, fields, dialect, want } = parsed;
        entry.model = Some(gateway.models[want.model].clone());
        let meter =
            if want.class == Class::Question { ModelMeter::unread() } else { gateway.meters.0[want.model].clone() };
        Self {
            method,
            path: path.into(),
            headers: HeaderMap::new(),
            body,
            fields,
            dialect,
            want,
            meter,
            entry,
            failures: Failures::default(),
            added_usage: false,
            memory: Vec::new(),
        }
    }

    async fn perform(mut self, gateway: Arc<Gateway>) -> Response {
        self.meter.requests.inc();
        let mut server_errors = 0;
        let error = loop {
            let Attempt { slot, response } = match self.attempt(&gateway).await {
                Ok(attempt) => attempt,
                Err(error) => break error,
            };
            let (mut head, body) = response.into_parts();
            let is_framed = head.headers.remove(UNFRAMED_HEADER).is_none();
            head.headers = passed_on(head.headers);
            head.version = http::Version::HTTP_11;
            if head.status.is_success() && self.is_streamed(&head.headers) {
                self.entry.status = Some(head.status);
                return Response::from_parts(head, stream::follow(gateway, self, slot, body, is_framed));
            }
            let failure = match self.whole(&slot.replica, head.status, body, is_framed).await {
                Ok(_) if head.status == StatusCode::INTERNAL_SERVER_ERROR && server_errors < MOST_SERVER_ERRORS => {
                    server_errors += 1;
                    Failure::ServerError
                }
                Ok(bytes) => {
                    self.entry.usage.note(&bytes);
                    self.entry.finish(head.status);
                    self.meter.errors.inc_by((!head.status.is_success()).into());
                    head.extensions.insert(slot.replica.clone());
                    return Response::from_parts(head, bytes.into());
                }
                Err(error) => Failure::Broken(error),
            };
            if let Err(error) = self.count_failure(failure, slot).await {
                break error;
            }
        };
        self.fail(&error);
        error.into_response()
    }

    pub fn fail(&mut self, error: &ApiError) {
        self.meter.errors.inc();
        self.entry.fail(error);
    }

    /// A client that asked for a stream reads events, whatever type a careless server gives them.
    fn is_streamed(&self, headers: &HeaderMap) -> bool {
        let expects_events = self.dialect != Dialect::Other && self.fields.has("stream");
        openai::is_stream(headers) || (expects_events && !openai::has_content_type(headers, "application/json"))
    }

    /// Reads a plain response. When its runner dies, Ollama sends what it has as a success, with no reason to finish.
    async fn whole(
        &self,
        replica: &Replica,
        status: StatusCode,
        body: Unpacked,
        is_framed: bool,
    ) -> Result<Bytes, ApiError> {
        let collected = Limited::new(body, LARGEST_RESPONSE).collect().await;
        let bytes = collected.map_err(|_| broken("the answer broke off"))?.to_bytes();
        if !status.is_success() {
            return Ok(bytes);
        }
        if !is_framed && self.looks_cut(&bytes) {
            return Err(broken("the answer broke off"));
        }
        let is_unfinished = match self.dialect {
            Dialect::Chat | Dialect::Completions => last_value(&bytes, "\"finish_reason\"")
                .is_some_and(|reason| reason.is_null() || reason.as_str().is_some_and(is_given_up)),
            Dialect::Ollama => last_value(&bytes, "\"done\"").is_some_and(|done| done == false),
            Dialect::Responses | Dialect::Messages if replica.serving.engine == EngineKind::Ollama.name() => {
                last_value(&bytes, "\"output_tokens\"").is_some_and(|tokens| tokens == 0)
            }
            _ => false,
        };
        if is_unfinished { Err(broken("the engine did not finish its answer")) } else { Ok(bytes) }
    }

    /// For a body that ends only by its connection closing. Of audio or plain text, nothing can be told.
    fn looks_cut(&self, body: &[u8]) -> bool {
        let body = body.trim_ascii();
        if body.starts_with(b"data:") || body.starts_with(b"event:") {
            return !sse::is_last_of_any(sse::last_event(body));
        }
        let should_be_json = self.dialect != Dialect::Other || matches!(body, [b'{', ..]);
        should_be_json && !openai::is_json(body)
    }

    pub async fn count_failure(&mut self, failure: Failure, slot: Slot) -> Result<(), ApiError> {
        let counted = self.failures.count(failure, slot).await;
        self.entry.retries = self.failures.breaks - u32::from(counted.is_err());
        self.want.suspicion = self.failures.suspicion();
        counted
    }

    pub async fn acquire(&mut self, gateway: &Gateway) -> Result<Slot, ApiError> {
        let patience = if self.want.class == Class::Batch { Duration::MAX } else { gateway.wait };
        let queued_at = Instant::now();
        let slot = gateway.pool.acquire(&self.want, patience).await;
        self.entry.waited += queued_at.elapsed();
        slot.inspect(|slot| self.entry.replica = Some(slot.replica.id))
    }

    /// Sends the request as the client made it, until an engine answers.
    pub async fn attempt(&mut self, gateway: &Gateway) -> Result<Attempt, ApiError> {
        loop {
            let slot = self.acquire(gateway).await?;
            recover::prepare(self, &slot.replica.serving, gateway.recover);
            match self.send(&slot.replica, self.body.clone()).await {
                Ok(response) => return Ok(Attempt { slot, response }),
                Err(failure) => self.count_failure(failure, slot).await?,
            }
        }
    }

    pub async fn send(&self, replica: &Replica, body: Bytes) -> Result<http::Response<Unpacked>, Failure> {
        send(replica, self.method.clone(), &self.path, self.headers.clone(), body).await
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.meter.count(self.entry.usage);
    }
}

async fn send(
    replica: &Replica,
    method: Method,
    path: &str,
    mut headers: HeaderMap,
    body: Bytes,
) -> Result<http::Response<Unpacked>, Failure> {
    headers.insert(ENGINE_HEADER, replica.id.1.into());
    let request = Request::builder().method(method).uri(format!("{ORIGIN}{path}")).body(Full::new(body));
    let mut request = request.map_err(|error| Failure::Broken(ApiError::invalid(error)))?;
    *request.headers_mut() = headers;
    match replica.link.send(request).await {
        Ok(response) if response.headers().contains_key(DECLINED_HEADER) => Err(Failure::Declined),
        Ok(response) if response.status() == StatusCode::BAD_GATEWAY => {
            Err(Failure::Broken(broken("the engine closed the connection")))
        }
        Ok(response) => Ok(response),
        Err(error) => Err(Failure::Broken(broken(error))),
    }
}

/// A question of the gateway's own to one replica.
pub(super) async fn ask(
    replica: &Replica,
    method: Method,
    path: &str,
    body: Bytes,
) -> Result<(StatusCode, Bytes), ApiError> {
    let response =
        send(replica, method, path, HeaderMap::new(), body).await.map_err(|_| broken("the engine does not answer"))?;
    let status = response.status();
    Ok((status, Limited::new(response.into_body(), LARGEST_RESPONSE).collect().await.map_err(broken)?.to_bytes()))
}
