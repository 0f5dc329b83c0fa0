//! Resuming a stream that broke part-way: by continuing its text, or else by replaying it with the same seed.

use bytes::Bytes;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use super::additions::{asks_for_usage, can_continue};
use super::call::{Attempt, EngineCall};
use super::failures::{Failure, broken};
use super::meter::TokenUsage;
use super::queue::Replica;
use super::splice::Splice;
use super::sse::Dialect;
use super::{Gateway, obey};
use crate::openai::{ApiError, Fields};

const TOKEN_LIMITS: [&str; 3] = ["max_tokens", "max_completion_tokens", "n_predict"];

/// To build the request that continues a stream takes this many copies of its body.
const COPIES: usize = 3;

pub(super) enum Resumed {
    From(Box<(Attempt, Splice)>),
    /// Every token had been sent, and only these closing events were missing.
    AtTheEnd(Bytes),
}

/// For a stream that broke before its first event.
pub(super) async fn start_again(
    gateway: &Gateway,
    call: &mut EngineCall,
) -> Result<Attempt, ApiError> {
    loop {
        let slot = call.acquire(gateway).await?;
        obey::prepare_again(gateway, call, &slot.replica)?;
        match call.send_anew(gateway, &slot.replica).await {
            Ok(response) => return Ok(Attempt { slot, response }),
            Err(failure) => call.count_failure(failure, slot).await?,
        }
    }
}

/// `sent` is the events that the client has had.
pub(super) async fn resume(
    gateway: &Gateway,
    call: &mut EngineCall,
    sent: &[u8],
) -> Result<Resumed, ApiError> {
    call.memory.truncate(1);
    let copies = gateway.bodies.reserve(COPIES * call.body.len());
    let has_room = copies.is_ok();
    call.memory.extend(copies);
    loop {
        let slot = call.acquire(gateway).await?;
        obey::prepare_again(gateway, call, &slot.replica)?;
        let mut splice = Splice::after(sent);
        let mut tokens_in = 0;
        let attempt = async {
            let text = splice
                .plain_text()
                .filter(|_| has_room && can_continue(&call.fields, call.dialect, &slot.replica));
            // Engines tokenise a prompt that ends in whitespace unlike the text that they were writing.
            let body = match text.as_deref().map(str::trim_end) {
                Some(text) => match continuation(call, &slot.replica, text).await? {
                    Some(Continuation { fields, before }) => {
                        splice.continue_from(text.len(), before.tokens_out);
                        tokens_in = before.tokens_in;
                        match fields {
                            Some(fields) => fields.to_bytes(),
                            None => return Ok(Err(before)),
                        }
                    }
                    None => call.body.clone(),
                },
                None => call.body.clone(),
            };
            call.send(&slot.replica, body).await.map(Ok)
        };
        let attempt = attempt.await;
        // The engine will count the text so far as part of the prompt.
        call.entry.usage.tokens_in = tokens_in;
        match attempt {
            Ok(Ok(response)) => {
                return Ok(Resumed::From((Attempt { slot, response }, splice).into()));
            }
            Ok(Err(usage)) => {
                let usage = (asks_for_usage(&call.fields) && !call.added_usage).then_some(usage);
                return Ok(Resumed::AtTheEnd(
                    splice.closing_events(call.dialect, usage),
                ));
            }
            Err(failure) => call.count_failure(failure, slot).await?,
        }
    }
}

struct Continuation {
    /// `None` if the request's limit of tokens has been reached.
    fields: Option<Fields>,
    /// The tokens of the prompt, and of the text so far.
    before: TokenUsage,
}

/// The request that carries on from `text`, or `None` if this engine will not have it.
async fn continuation(
    call: &EngineCall,
    replica: &Replica,
    text: &str,
) -> Result<Option<Continuation>, Failure> {
    let mut fields = call.fields.clone();
    if text.is_empty() {
        return Ok(Some(Continuation {
            fields: Some(fields),
            before: TokenUsage::default(),
        }));
    }
    if call.dialect == Dialect::Chat {
        let mut messages: Vec<Value> = fields.get("messages").unwrap_or_default();
        messages.push(json!({ "role": "assistant", "content": text }));
        fields.set("messages", &messages);
        fields.set("continue_final_message", &true);
        fields.set("add_generation_prompt", &false);
    } else {
        fields.set(
            "prompt",
            &(fields.get::<String>("prompt").unwrap_or_default() + text),
        );
    }
    // Events are not tokens. Only the engine can say how many the text is, and it caches its work on both prompts.
    let (Some(original), Some(extended)) = (
        prompt_tokens(call, replica, &call.fields).await?,
        prompt_tokens(call, replica, &fields).await?,
    ) else {
        return Ok(None);
    };
    let before = TokenUsage {
        tokens_in: original,
        tokens_out: extended.saturating_sub(original),
    };
    for name in TOKEN_LIMITS {
        match fields
            .get::<u64>(name)
            .map(|limit| limit.saturating_sub(before.tokens_out))
        {
            Some(0) => {
                return Ok(Some(Continuation {
                    fields: None,
                    before,
                }));
            }
            Some(left) => fields.set(name, &left),
            None => {}
        }
    }
    Ok(Some(Continuation {
        fields: Some(fields),
        before,
    }))
}

pub(super) async fn prompt_tokens(
    call: &EngineCall,
    replica: &Replica,
    fields: &Fields,
) -> Result<Option<u64>, Failure> {
    let mut question = fields.clone();
    for name in TOKEN_LIMITS.into_iter().chain(["stream", "stream_options"]) {
        question.remove(name);
    }
    question.set("max_tokens", &1);
    let reply = call
        .send(replica, question.to_bytes())
        .await?
        .into_body()
        .collect()
        .await;
    let mut usage = TokenUsage::default();
    usage.note(
        &reply
            .map_err(|error| Failure::Broken(broken(error)))?
            .to_bytes(),
    );
    Ok((usage.tokens_in > 0).then_some(usage.tokens_in))
}
