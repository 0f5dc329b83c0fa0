//! One client's request. Until the client has been sent something, it is tried again on whatever serves next.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::affinity::Prefixes;
use super::meter::{ModelMeter, Usage, last_value};
use super::pool::{Replica, Slot, Want};
use super::sse::{Dialect, is_given_up};
use super::{Gateway, limits, recover, stream};
use crate::link::delta::Unpacked;
use crate::link::{DECLINED_HEADER, ENGINE_HEADER, ORIGIN};
use crate::openai::{self, ApiError, Fields};
use crate::spec::EngineKind;

/// Parsing more than this would hold up other clients' tokens, so it is done on another thread.
const LARGE: usize = 256 << 10;
const LARGEST_RESPONSE: usize = 512 << 20;
/// A request that keeps taking engines down with it must not do so for ever.
const MOST_BREAKS: u32 = 6;
/// An engine's own 500 may be its dying words, or may be its answer.
const MOST_SERVER_ERRORS: u32 = 2;
/// For the news of a failure to reach the pool.
const PAUSE: Duration = Duration::from_millis(100);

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
    pub(super) body: Bytes,
    /// Empty if the body is not a JSON object.
    pub(super) fields: Fields,
    pub(super) dialect: Dialect,
    want: Want,
    pub(super) meter: ModelMeter,
    pub(super) asked_at: Instant,
    breaks: u32,
    /// Whether the gateway asked for the stream's usage, which the client must then not see.
    pub(super) added_usage: bool,
    _memory: Option<OwnedSemaphorePermit>,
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

fn fields_of(body: &[u8]) -> Result<Fields, ApiError> {
    limits::check_depth(body)?;
    match Fields::parse(body) {
        Some(fields) => Ok(fields),
        None if body.trim_ascii_start().starts_with(b"{") => {
            Err(ApiError::invalid("the request's body is not valid JSON"))
        }
        None => Ok(Fields::default()),
    }
}

pub(super) fn broken(why: impl std::fmt::Display) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, "engine_failed", format!("{why:#}; `llmjob logs` may say why"))
}

impl Call {
    pub(super) async fn read(gateway: &Gateway, request: Request<Body>) -> Result<Self, ApiError> {
        let (head, body) = request.into_parts();
        let (body, memory) = gateway.bodies.read(body).await?;
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        let call = Self::new(gateway, path, body, head.headers.contains_key(super::BACKGROUND_HEADER)).await?;
        Ok(Self { method: head.method, headers: passed_on(head.headers), _memory: Some(memory), ..call })
    }

    /// A POST of JSON.
    pub async fn new(gateway: &Gateway, path: &str, body: Bytes, background: bool) -> Result<Self, ApiError> {
        let fields = match body.clone() {
            body if body.len() < LARGE => fields_of(&body)?,
            body => tokio::task::spawn_blocking(move || fields_of(&body)).await.map_err(ApiError::invalid)??,
        };
        let model = super::find_model(&gateway.models, fields.get::<String>("model").as_deref())?;
        let prompt = ["messages", "prompt", "input"]
            .into_iter()
            .find_map(|name| fields.raw(name))
            .filter(|_| gateway.pool.is_shared());
        Ok(Self {
            method: Method::POST,
            headers: HeaderMap::from_iter([(
                header::CONTENT_TYPE,
                header::HeaderValue::from_static("application/json"),
            )]),
            dialect: Dialect::of(path.split('?').next().unwrap_or(path)),
            path: path.into(),
            want: Want { model, prefixes: Prefixes::of(model, prompt.unwrap_or_default()), background },
            meter: gateway.meters.0[model].clone(),
            asked_at: Instant::now(),
            breaks: 0,
            added_usage: false,
            _memory: None,
            body,
            fields,
        })
    }

    pub async fn perform(mut self, gateway: Arc<Gateway>) -> Response {
        self.meter.requests.inc();
        let meter = self.meter.clone();
        let mut server_errors = 0;
        let response = loop {
            let Attempt { slot, response } = match self.attempt(&gateway).await {
                Ok(attempt) => attempt,
                Err(error) => break error.into_response(),
            };
            let (mut head, body) = response.into_parts();
            head.headers = passed_on(head.headers);
            head.version = http::Version::HTTP_11;
            if head.status.is_success() && openai::is_stream(&head.headers) {
                return Response::from_parts(head, stream::follow(gateway, self, slot, body));
            }
            let failure = match self.whole(&slot.replica, head.status, body).await {
                Ok(_) if head.status == StatusCode::INTERNAL_SERVER_ERROR && server_errors < MOST_SERVER_ERRORS => {
                    server_errors += 1;
                    broken("the engine failed")
                }
                Ok(bytes) => {
                    let mut usage = Usage::default();
                    usage.note(&bytes);
                    meter.count(usage);
                    head.extensions.insert(slot.replica.clone());
                    break Response::from_parts(head, bytes.into());
                }
                Err(error) => error,
            };
            drop(slot);
            if let Err(error) = self.note_break(failure).await {
                break error.into_response();
            }
        };
        meter.errors.inc_by((!response.status().is_success()).into());
        response
    }

    /// Reads a plain response. When its runner dies, Ollama sends what it has as a success, with no reason to finish.
    async fn whole(&self, replica: &Replica, status: StatusCode, body: Unpacked) -> Result<Bytes, ApiError> {
        let bytes = Limited::new(body, LARGEST_RESPONSE)
            .collect()
            .await
            .map_err(|_| broken("the answer broke off"))?
            .to_bytes();
        let unfinished = match self.dialect {
            Dialect::Chat | Dialect::Completions => last_value(&bytes, "\"finish_reason\"")
                .is_some_and(|reason| reason.is_null() || reason.as_str().is_some_and(is_given_up)),
            Dialect::Ollama => last_value(&bytes, "\"done\"").is_some_and(|done| done == false),
            Dialect::Responses | Dialect::Messages if replica.serving.engine == EngineKind::Ollama.name() => {
                last_value(&bytes, "\"output_tokens\"").is_some_and(|tokens| tokens == 0)
            }
            _ => false,
        };
        if unfinished && status.is_success() { Err(broken("the engine did not finish its answer")) } else { Ok(bytes) }
    }

    /// Counts a failure, and gives it back if there have been too many.
    pub(super) async fn note_break(&mut self, failure: ApiError) -> Result<(), ApiError> {
        self.breaks += 1;
        if self.breaks >= MOST_BREAKS {
            return Err(failure);
        }
        tokio::time::sleep(PAUSE * self.breaks).await;
        Ok(())
    }

    pub(super) async fn acquire(&self, gateway: &Gateway) -> Result<Slot, ApiError> {
        gateway.pool.acquire(&self.want, if self.want.background { Duration::MAX } else { gateway.wait }).await
    }

    /// Sends the request as the client made it, until an engine answers.
    pub(super) async fn attempt(&mut self, gateway: &Gateway) -> Result<Attempt, ApiError> {
        loop {
            let slot = self.acquire(gateway).await?;
            recover::prepare(self, &slot.replica.serving, gateway.recover);
            match self.send(&slot.replica, self.body.clone()).await {
                Ok(response) => return Ok(Attempt { slot, response }),
                Err(failure) => self.shrug_off(slot, failure).await?,
            }
        }
    }

    pub(super) async fn shrug_off(&mut self, slot: Slot, failure: Failure) -> Result<(), ApiError> {
        drop(slot);
        match failure {
            Failure::Declined => {
                tokio::time::sleep(PAUSE / 4).await;
                Ok(())
            }
            Failure::Broken(error) => self.note_break(error).await,
        }
    }

    pub(super) async fn send(&self, replica: &Replica, body: Bytes) -> Result<http::Response<Unpacked>, Failure> {
        send(replica, self.method.clone(), &self.path, self.headers.clone(), body).await
    }
}

pub(super) enum Failure {
    /// The engine never saw the request.
    Declined,
    Broken(ApiError),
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
