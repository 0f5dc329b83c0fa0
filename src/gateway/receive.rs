//! A request for an engine, from its arrival to its answer in the client's own API.

use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, Request};

use super::answer::Performed;
use super::call::{EngineCall, passed_on};
use super::parse::ParsedRequest;
use super::queue::Class;
use super::request_log::LogEntry;
use super::users::User;
use super::{BACKGROUND_HEADER, Gateway, answer, hold, ollama_api, origin, split, translated};
use crate::openai::ApiError;

/// Answers a client's request.
pub(super) async fn for_client(
    gateway: Arc<Gateway>,
    person: Arc<User>,
    request: Request<Body>,
) -> Response {
    let (mut head, body) = request.into_parts();
    let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
    let class = if head.headers.contains_key(BACKGROUND_HEADER) {
        Class::Batch
    } else {
        Class::Client
    };
    let entry = LogEntry::begin(&gateway, &head.method, path, Some(&person));
    let encoding = head.headers.remove(header::CONTENT_ENCODING);
    let read = async {
        gateway.queue.check_open()?;
        let (body, memory) = gateway.bodies.read_encoded(body, encoding).await?;
        let parsed = ParsedRequest::of(
            &gateway,
            person.clone(),
            &head.method,
            path,
            &head.headers,
            body,
            class,
        )
        .await?;
        Ok((parsed, memory))
    };
    let (parsed, memory) = match read.await {
        Ok(read) => read,
        Err(refusal) => return refuse(&person, entry, refusal),
    };
    let mut call = EngineCall::new(head.method, path, passed_on(head.headers), parsed, entry);
    call.memory.push(memory);
    if call.wants_stream() {
        hold::stream(call.dialect, Box::pin(respond(gateway, call))).await
    } else {
        respond(gateway, call).await
    }
}

/// Answers one line of a batch.
pub(super) async fn for_batch(
    gateway: Arc<Gateway>,
    person: Arc<User>,
    path: &str,
    body: Bytes,
    mut headers: HeaderMap,
) -> Response {
    let entry = LogEntry::begin(&gateway, &Method::POST, path, Some(&person));
    headers
        .entry(header::CONTENT_TYPE)
        .or_insert(HeaderValue::from_static("application/json"));
    match ParsedRequest::of(
        &gateway,
        person.clone(),
        &Method::POST,
        path,
        &headers,
        body,
        Class::Batch,
    )
    .await
    {
        Ok(parsed) => {
            respond(
                gateway,
                EngineCall::new(Method::POST, path, headers, parsed, entry),
            )
            .await
        }
        Err(refusal) => refuse(&person, entry, refusal),
    }
}

/// It has come to no model, so it counts only for its person.
fn refuse(person: &User, mut entry: LogEntry, refusal: ApiError) -> Response {
    person.counters.requests.inc();
    person.counters.errors.inc();
    entry.fail(&refusal);
    refusal.into_response()
}

async fn respond(gateway: Arc<Gateway>, mut call: EngineCall) -> Response {
    call.count(|counters| &counters.requests, 1);
    if let Some(answer) = ollama_api::answer_if_only_loading(&call) {
        return call.conclude(answer);
    }
    if gateway.separates_caches() {
        call.keep_cache_private();
    }
    let dialect = call.dialect;
    let wants_stream = call.wants_stream();
    let for_batch = call
        .is_for_batch()
        .then(|| (call.model.clone(), call.fields.get::<String>("model")));
    let mut response = match answer::perform(gateway.clone(), call).await {
        Performed::Answered(response, None) => response,
        Performed::Answered(response, Some(translator)) => {
            Box::pin(translated::answer(
                response,
                *translator,
                dialect,
                wants_stream,
            ))
            .await
        }
        Performed::MustBeSplit(call) => Box::pin(split::answer(gateway, *call)).await,
    };
    if let Some((model, name)) = for_batch {
        origin::add_to(&mut response, &model, name.as_deref());
    }
    response
}
