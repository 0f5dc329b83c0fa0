//! Answering one request. Until the client has been sent something, it is tried again on whatever serves next.

use std::sync::Arc;

use axum::response::Response;
use bytes::Bytes;
use http::StatusCode;
use http::header::HeaderMap;
use http_body_util::{BodyExt, Limited};

use super::call::{EngineCall, MAX_RESPONSE_BYTES, passed_on};
use super::failures::{Failure, broken};
use super::parse::LARGE;
use super::queue::Slot;
use super::sse::{self, Dialect, is_given_up};
use super::{Gateway, obey, recover, stream};
use crate::link::UNFRAMED_HEADER;
use crate::link::delta::Unpacked;
use crate::openai::last_value;
use crate::openai::{self, ApiError};
use crate::translate::AnswerTranslator;

/// An engine's own 500 may be a passing fault, or may be its answer.
const MAX_SERVER_ERRORS: u32 = 2;

pub(super) enum Performed {
    /// With what translates the response, if it is not in the client's API.
    Answered(Response, Option<Box<AnswerTranslator>>),
    /// The engine that it came to needs a request for each prompt and choice.
    MustBeSplit(Box<EngineCall>),
}

/// Waits for a slot, and puts the request in the form that its engine needs. `None` if it must be split.
async fn take_slot(gateway: &Gateway, call: &mut EngineCall) -> Result<Option<Slot>, ApiError> {
    if call.translated_for.is_none() {
        obey::check_task(call)?;
        if gateway.queue.any(call.model.id).is_err() {
            obey::check_early(gateway, call)?;
        }
    }
    let slot = call.acquire(gateway).await?;
    let plan = obey::prepare(gateway, call, &slot.replica)?;
    if plan.needs_prompt_tokens {
        // If the engine fails on this, it fails on the request too, which then says why.
        let counted = Box::pin(recover::prompt_tokens(call, &slot.replica, &call.fields)).await;
        let repairer = call
            .filter
            .as_mut()
            .and_then(|filter| filter.repairer.as_mut());
        if let (Some(repairer), Ok(Some(tokens))) = (repairer, counted) {
            repairer.prompt_tokens = tokens;
        }
    }
    Ok((!plan.is_split).then_some(slot))
}

pub(super) async fn perform(gateway: Arc<Gateway>, mut call: EngineCall) -> Performed {
    let mut server_errors = 0;
    let error = loop {
        let slot = match take_slot(&gateway, &mut call).await {
            Ok(Some(slot)) => slot,
            Ok(None) => return Performed::MustBeSplit(call.into()),
            Err(error) => break error,
        };
        let response = match call.send_anew(&gateway, &slot.replica).await {
            Ok(response) => response,
            Err(failure) => match call.count_failure(failure, slot).await {
                Ok(()) => continue,
                Err(error) => break error,
            },
        };
        let (mut head, body) = response.into_parts();
        let is_framed = head.headers.remove(UNFRAMED_HEADER).is_none();
        head.headers = passed_on(head.headers);
        head.version = http::Version::HTTP_11;
        if head.status.is_success() && is_streamed(&call, &head.headers) {
            call.entry.status = Some(head.status);
            let translator = call.translator.take();
            let events = stream::follow(gateway, call, slot, body, is_framed);
            return Performed::Answered(Response::from_parts(head, events), translator);
        }
        let failure = match read_whole(call.dialect, head.status, body, is_framed).await {
            Ok(_)
                if head.status == StatusCode::INTERNAL_SERVER_ERROR
                    && server_errors < MAX_SERVER_ERRORS =>
            {
                server_errors += 1;
                Failure::ServerError
            }
            Ok(bytes) => {
                if head.status == StatusCode::BAD_REQUEST {
                    head.extensions
                        .insert(ApiError::of_engine(head.status, &bytes));
                }
                call.entry.usage.note(&bytes);
                let bytes = match filtered(&mut call, head.status, bytes).await {
                    Ok(bytes) => bytes,
                    Err(error) => break error,
                };
                call.entry.finish(head.status);
                call.count(
                    |counters| &counters.errors,
                    (!head.status.is_success()).into(),
                );
                head.extensions.insert(slot.replica.clone());
                return Performed::Answered(
                    Response::from_parts(head, bytes.into()),
                    call.translator.take(),
                );
            }
            Err(error) => Failure::Broken(error),
        };
        if let Err(error) = call.count_failure(failure, slot).await {
            break error;
        }
    };
    Performed::Answered(call.conclude(Err(error)), None)
}

async fn filtered(
    call: &mut EngineCall,
    status: StatusCode,
    answer: Bytes,
) -> Result<Bytes, ApiError> {
    let Some(mut filter) = call.filter.take().filter(|_| status.is_success()) else {
        return Ok(answer);
    };
    let answer = if answer.len() < LARGE {
        filter.whole(answer)?
    } else {
        tokio::task::spawn_blocking(move || filter.whole(answer))
            .await
            .map_err(broken)??
    };
    // An SDK would find no event in it, and take that for an empty answer.
    if call.wants_stream() && call.dialect != Dialect::Ollama && call.translator.is_none() {
        return Err(broken("the engine did not stream its answer"));
    }
    Ok(answer)
}

/// A client that asked for a stream reads events, whatever type a careless server gives them.
fn is_streamed(call: &EngineCall, headers: &HeaderMap) -> bool {
    let expects_events = call.wants_stream();
    openai::is_stream(headers)
        || (expects_events && !openai::has_content_type(headers, "application/json"))
}

/// Reads a plain response. An engine that fails part-way may send what it has as a success, with no reason to finish.
async fn read_whole(
    dialect: Dialect,
    status: StatusCode,
    body: Unpacked,
    is_framed: bool,
) -> Result<Bytes, ApiError> {
    let collected = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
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
