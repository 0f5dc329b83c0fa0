//! Answering one request. Until the client has been sent something, it is tried again on whatever serves next.

use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Limited};

use super::call::{Attempt, Call, LARGEST_RESPONSE, passed_on};
use super::failures::{Failure, broken};
use super::meter::last_value;
use super::parse::Parsed;
use super::queue::{Class, Replica};
use super::request_log::Entry;
use super::sse::{self, Dialect, is_given_up};
use super::{BACKGROUND_HEADER, Gateway, stream};
use crate::link::UNFRAMED_HEADER;
use crate::link::delta::Unpacked;
use crate::openai::{self, ApiError};

/// An engine's own 500 may be a passing fault, or may be its answer.
const MOST_SERVER_ERRORS: u32 = 2;

/// Answers a client's request.
pub(super) async fn for_client(gateway: Arc<Gateway>, request: Request<Body>) -> Response {
    let (head, body) = request.into_parts();
    let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
    let class = if head.headers.contains_key(BACKGROUND_HEADER) {
        Class::Batch
    } else {
        Class::Client
    };
    let entry = Entry::begin(&gateway, &head.method, path);
    let read = async {
        gateway.queue.check_open()?;
        let (body, memory) = gateway.bodies.read(body).await?;
        Ok((
            Parsed::of(&gateway, &head.method, path, body, class).await?,
            memory,
        ))
    };
    match read.await {
        Ok((parsed, memory)) => {
            let mut call = Call::new(head.method, path, passed_on(head.headers), parsed, entry);
            call.memory.push(memory);
            perform(call, gateway).await
        }
        Err(refusal) => refuse(entry, refusal),
    }
}

/// Answers one line of a batch.
pub(super) async fn for_batch(gateway: Arc<Gateway>, path: &str, body: Bytes) -> Response {
    let entry = Entry::begin(&gateway, &Method::POST, path);
    let headers = HeaderMap::from_iter([(
        header::CONTENT_TYPE,
        HeaderValue::from_static("application/json"),
    )]);
    match Parsed::of(&gateway, &Method::POST, path, body, Class::Batch).await {
        Ok(parsed) => {
            perform(
                Call::new(Method::POST, path, headers, parsed, entry),
                gateway,
            )
            .await
        }
        Err(refusal) => refuse(entry, refusal),
    }
}

fn refuse(mut entry: Entry, refusal: ApiError) -> Response {
    entry.fail(&refusal);
    refusal.into_response()
}

async fn perform(mut call: Call, gateway: Arc<Gateway>) -> Response {
    call.model.meter.requests.inc();
    let mut server_errors = 0;
    let error = loop {
        let Attempt { slot, response } = match call.attempt(&gateway).await {
            Ok(attempt) => attempt,
            Err(error) => break error,
        };
        let (mut head, body) = response.into_parts();
        let is_framed = head.headers.remove(UNFRAMED_HEADER).is_none();
        head.headers = passed_on(head.headers);
        head.version = http::Version::HTTP_11;
        if head.status.is_success() && is_streamed(&call, &head.headers) {
            call.entry.status = Some(head.status);
            return Response::from_parts(
                head,
                stream::follow(gateway, call, slot, body, is_framed),
            );
        }
        let failure =
            match read_whole(call.dialect, &slot.replica, head.status, body, is_framed).await {
                Ok(_)
                    if head.status == StatusCode::INTERNAL_SERVER_ERROR
                        && server_errors < MOST_SERVER_ERRORS =>
                {
                    server_errors += 1;
                    Failure::ServerError
                }
                Ok(bytes) => {
                    call.entry.usage.note(&bytes);
                    call.entry.finish(head.status);
                    call.model
                        .meter
                        .errors
                        .inc_by((!head.status.is_success()).into());
                    head.extensions.insert(slot.replica.clone());
                    return Response::from_parts(head, bytes.into());
                }
                Err(error) => Failure::Broken(error),
            };
        if let Err(error) = call.count_failure(failure, slot).await {
            break error;
        }
    };
    call.fail(&error);
    error.into_response()
}

/// A client that asked for a stream reads events, whatever type a careless server gives them.
fn is_streamed(call: &Call, headers: &HeaderMap) -> bool {
    let expects_events = call.dialect != Dialect::Other && call.fields.has("stream");
    openai::is_stream(headers)
        || (expects_events && !openai::has_content_type(headers, "application/json"))
}

/// Reads a plain response. An engine that fails part-way may send what it has as a success, with no reason to finish.
async fn read_whole(
    dialect: Dialect,
    replica: &Replica,
    status: StatusCode,
    body: Unpacked,
    is_framed: bool,
) -> Result<Bytes, ApiError> {
    let collected = Limited::new(body, LARGEST_RESPONSE).collect().await;
    let bytes = collected
        .map_err(|_| broken("the answer broke off"))?
        .to_bytes();
    if !status.is_success() {
        return Ok(bytes);
    }
    if !is_framed && looks_cut(dialect, &bytes) {
        return Err(broken("the answer broke off"));
    }
    let is_unfinished = match dialect {
        Dialect::Chat | Dialect::Completions => last_value(&bytes, "\"finish_reason\"")
            .is_some_and(|reason| reason.is_null() || reason.as_str().is_some_and(is_given_up)),
        Dialect::Ollama => last_value(&bytes, "\"done\"").is_some_and(|done| done == false),
        Dialect::Responses | Dialect::Messages if replica.quirks.fails_with_no_tokens => {
            last_value(&bytes, "\"output_tokens\"").is_some_and(|tokens| tokens == 0)
        }
        _ => false,
    };
    if is_unfinished {
        Err(broken("the engine did not finish its answer"))
    } else {
        Ok(bytes)
    }
}

/// For a body that ends only by its connection closing. Of audio or plain text, nothing can be told.
fn looks_cut(dialect: Dialect, body: &[u8]) -> bool {
    let body = body.trim_ascii();
    if body.starts_with(b"data:") || body.starts_with(b"event:") {
        return !sse::is_last_of_any(sse::last_event(body));
    }
    let should_be_json = dialect != Dialect::Other || matches!(body, [b'{', ..]);
    should_be_json && !openai::is_json(body)
}
