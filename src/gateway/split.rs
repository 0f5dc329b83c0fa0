//! A request for several choices or prompts, as one request for each. Engines that take it whole count only the first.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::answer::Performed;
use super::call::{EngineCall, error_of, json_of};
use super::events::Events;
use super::{Gateway, additions, answer, hold, sse};
use crate::openai::{ApiError, Fields};
use crate::translate::{items, put, shared};

const MAX_PARTS: usize = 4096;

struct Whole {
    gateway: Arc<Gateway>,
    call: EngineCall,
    prompts: Vec<Value>,
    /// For each prompt.
    choices: usize,
}

/// Gives the parts' choices their places, and adds up their counts.
struct Joiner {
    choices: usize,
    id: Option<Value>,
    tokens_in: u64,
    tokens_out: u64,
    /// The latest answer or event, for the fields that name the whole.
    latest: Value,
}

pub(super) async fn answer(gateway: Arc<Gateway>, mut call: EngineCall) -> Response {
    let prompts = shared::listed_prompts(&call.fields).unwrap_or_default();
    let choices = call
        .fields
        .get::<f64>("n")
        .map_or(1, |count| count as usize)
        .max(1);
    let count = choices.saturating_mul(prompts.len().max(1));
    if count > MAX_PARTS {
        let message = format!("`n` times the number of prompts may be {MAX_PARTS} at most");
        return call.conclude(Err(ApiError::invalid(message).of_field("n")));
    }
    let at_once = gateway.queue.slots().max(1);
    let joiner = Joiner {
        choices,
        id: None,
        tokens_in: 0,
        tokens_out: 0,
        latest: Value::Null,
    };
    // The parts have their own lines in the log, with their tokens and failures.
    call.entry.finish(StatusCode::OK);
    let whole = Arc::new(Whole {
        gateway,
        call,
        prompts,
        choices,
    });
    if whole.call.wants_stream() {
        streamed(whole, count, at_once, joiner).await
    } else {
        plain(whole, count, at_once, joiner).await.into_response()
    }
}

async fn plain(
    whole: Arc<Whole>,
    count: usize,
    at_once: usize,
    mut joiner: Joiner,
) -> Result<Response, ApiError> {
    let mut parts = stream::iter(0..count)
        .map(|index| whole.clone().part(index))
        .buffered(at_once)
        .enumerate();
    let mut choices = Vec::new();
    let mut extensions = http::Extensions::new();
    while let Some((index, response)) = parts.next().await {
        if !response.status().is_success() {
            return Err(error_of(response).await);
        }
        extensions = response.extensions().clone();
        joiner.take(index, json_of(response).await?);
        choices.extend_from_slice(items(&joiner.latest["choices"]));
    }
    Ok((extensions, Json(joiner.total(choices))).into_response())
}

async fn streamed(whole: Arc<Whole>, count: usize, at_once: usize, joiner: Joiner) -> Response {
    // What is wrong with the request shows in its first part, while it can still have a status.
    let first = whole.clone().part(0).await;
    if !first.status().is_success() {
        return first;
    }
    let dialect = whole.call.dialect;
    let tells_usage = additions::asks_for_usage(&whole.call.fields);
    let rest = (1..count).map(move |index| {
        let response = whole.clone().part(index);
        let body = async move { hold::events_of(response.await, dialect).await };
        numbered(
            index,
            Body::from_stream(stream::once(body).flat_map(Body::into_data_stream)),
        )
    });
    let parts = std::iter::once(numbered(0, first.into_body())).chain(rest);
    let events = stream::iter(parts).flatten_unordered(at_once).boxed();
    let joined = stream::unfold(Some((events, joiner)), move |state| async move {
        let (mut events, mut joiner) = state?;
        let last = match events.try_next().await {
            Ok(Some((index, event))) => {
                joiner.take(index, event);
                let has_choice = !items(&joiner.latest["choices"]).is_empty();
                let bytes = if has_choice {
                    sse::event(&joiner.latest)
                } else {
                    Bytes::new()
                };
                return Some((Ok::<_, Infallible>(bytes), Some((events, joiner))));
            }
            Ok(None) if tells_usage => [&sse::event(&joiner.total(Vec::new())), sse::DONE]
                .concat()
                .into(),
            Ok(None) => sse::DONE.into(),
            Err(error) => dialect.error_event(&error),
        };
        Some((Ok(last), None))
    });
    (
        [(CONTENT_TYPE, dialect.content_type())],
        Body::from_stream(joined),
    )
        .into_response()
}

fn numbered(
    index: usize,
    body: Body,
) -> impl Stream<Item = Result<(usize, Value), ApiError>> + Unpin {
    Box::pin(stream::try_unfold(
        Events::of(body),
        move |mut events| async move { Ok(events.next().await?.map(|event| ((index, event), events))) },
    ))
}

impl Whole {
    fn fields_of(&self, index: usize) -> Fields {
        let mut fields = self.call.fields.clone();
        for name in ["n", "best_of"] {
            fields.remove(name);
        }
        if let Some(prompt) = self.prompts.get(index / self.choices) {
            fields.set("prompt", prompt);
        }
        // With one seed, all of a prompt's choices would be the same.
        let whole_float = || {
            fields
                .get::<f64>("seed")
                .filter(|seed| *seed >= 0.0)
                .map(|seed| seed as u64)
        };
        if let Some(seed) = fields.get::<u64>("seed").or_else(whole_float) {
            fields.set("seed", &seed.wrapping_add((index % self.choices) as u64));
        }
        fields
    }

    async fn part(self: Arc<Self>, index: usize) -> Response {
        let mut call = self.call.like(&self.gateway, &self.fields_of(index));
        match self.gateway.bodies.reserve(call.body.len()) {
            Ok(memory) => call.memory.push(memory),
            Err(error) => return call.conclude(Err(error)),
        }
        match answer::perform(self.gateway.clone(), call).await {
            Performed::Answered(response, _) => response,
            Performed::MustBeSplit(call) => {
                let refusal = ApiError::invalid(
                    "each prompt in a list must be one text, or one list of tokens",
                );
                call.conclude(Err(refusal.of_field("prompt")))
            }
        }
    }
}

impl Joiner {
    fn take(&mut self, index: usize, mut answer: Value) {
        let count = |name: &str| answer["usage"][name].as_u64().unwrap_or(0);
        self.tokens_out = self.tokens_out.saturating_add(count("completion_tokens"));
        if index.is_multiple_of(self.choices) {
            self.tokens_in = self.tokens_in.saturating_add(count("prompt_tokens"));
        }
        let id = self.id.get_or_insert_with(|| answer["id"].clone());
        put(&mut answer, "id", id.clone());
        if let Some(choice) = answer.pointer_mut("/choices/0") {
            put(choice, "index", index);
        }
        if let Some(fields) = answer.as_object_mut() {
            fields.retain(|name, _| name != "usage" && name != "timings");
        }
        self.latest = answer;
    }

    fn total(mut self, choices: Vec<Value>) -> Value {
        let usage = json!({
            "prompt_tokens": self.tokens_in,
            "completion_tokens": self.tokens_out,
            "total_tokens": self.tokens_in.saturating_add(self.tokens_out),
        });
        put(&mut self.latest, "choices", choices);
        put(&mut self.latest, "usage", usage);
        self.latest
    }
}
