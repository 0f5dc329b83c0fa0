//! Admitting requests to the cache that the slots share.
//!
//! If that cache overflows, llama.cpp fails every request that it is working on. So each request first reserves the
//! most tokens that it can come to, and waits until those are free. That takes a limit on its answer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::Request;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::engine::fit::SharedCache;
use crate::engine::{CacheOwner, EngineClient};
use crate::error::{Context, Result};
use crate::openai::{ApiError, Fields};
use crate::os::lock;
use crate::translate::{Api, items};

/// In the order in which llama.cpp looks for them.
const LIMIT_FIELDS: [&str; 3] = ["n_predict", "max_completion_tokens", "max_tokens"];
/// A body of up to this many bytes need not be counted: no token is shorter than a byte.
const SHORT_BODY: usize = 1024;
/// More than a chat template adds to a short chat.
const TEMPLATE_TOKENS: u32 = 1024;
/// The most that llama.cpp makes of one picture, with its separators.
const PICTURE_TOKENS: u32 = 4352;
/// A recording is padded to 30 seconds, and compressed speech has more than this many bytes for each token.
const RECORDING_TOKENS: u32 = 1500;
const RECORDING_BYTES_PER_TOKEN: usize = 32;

pub(super) struct Admission {
    cache: SharedCache,
    context: u32,
    /// The limit on an answer that the Modelfile or the user's arguments set.
    default_limit: Option<u32>,
    /// A permit for each token. Requests get them in the order in which they came.
    free: Arc<Semaphore>,
    /// Each key holder has one request at a time waiting for those, so that the holders take turns.
    turns: Mutex<HashMap<CacheOwner, Arc<tokio::sync::Mutex<()>>>>,
}

/// A request's part of the cache, for as long as it is answered.
pub(super) struct Reservation {
    pub prompt_tokens: u32,
    _tokens: OwnedSemaphorePermit,
}

pub(super) enum Verdict {
    Admitted(Reservation),
    Refused(ApiError),
}

impl Admission {
    pub fn new(cache: SharedCache, context: u32, default_limit: Option<u32>) -> Self {
        Self {
            cache,
            context,
            default_limit,
            free: Semaphore::new(cache.tokens as usize).into(),
            turns: Mutex::default(),
        }
    }

    /// Waits for room, and writes into the request how long its answer may be.
    pub async fn admit(
        &self,
        request: &mut Request<Bytes>,
        owner: CacheOwner,
        client: &EngineClient,
    ) -> Result<Verdict> {
        let bytes = request.body().len();
        let path = request.uri().path();
        let bound = as_tokens(bytes).saturating_add(TEMPLATE_TOKENS);
        if path == Api::Embeddings.route() {
            return self.reserve(owner, as_tokens(bytes), bound).await;
        }
        let mut fields = Fields::parse(request.body()).unwrap_or_default();
        let asked = asked_limit(&fields).or(self.default_limit);
        let answers = count_answers(&fields);
        let media = media_tokens(&fields);

        if let Some(total) = asked.map(|asked| bound.saturating_add(asked))
            && bytes <= SHORT_BODY
            && total <= self.cache.share
        {
            let tokens = total.saturating_add(media).saturating_mul(answers);
            return self.reserve(owner, as_tokens(bytes), tokens).await;
        }

        let counted = count_prompt(path, request.body(), &fields, client).await?;
        if counted >= Some(self.context) {
            return Ok(Verdict::Refused(ApiError::too_long(
                counted.map(u64::from),
                self.context,
            )));
        }
        // One that cannot be counted is malformed, and will be refused, or has an unusual form.
        let limit = self.answer_limit(counted.unwrap_or(0), asked);
        if Some(limit) != asked && fields.names().next().is_some() {
            fields.set("n_predict", &limit);
            *request.body_mut() = fields.to_bytes();
        }
        let prompt = counted.unwrap_or(bound).saturating_add(media);
        self.reserve(
            owner,
            prompt,
            prompt.saturating_add(limit).saturating_mul(answers),
        )
        .await
    }

    /// An answer that has no limit may fill a share together with its prompt, and gets at least half a share.
    fn answer_limit(&self, prompt: u32, asked: Option<u32>) -> u32 {
        let share = self.cache.share;
        let limit = asked.unwrap_or(share.saturating_sub(prompt).max(share / 2));
        limit.min(self.context - prompt)
    }

    async fn reserve(&self, owner: CacheOwner, prompt_tokens: u32, tokens: u32) -> Result<Verdict> {
        let turn = lock(&self.turns).entry(owner).or_default().clone();
        let _turn = turn.lock().await;
        let permit = self
            .free
            .clone()
            .acquire_many_owned(tokens.min(self.cache.tokens))
            .await;
        Ok(Verdict::Admitted(Reservation {
            prompt_tokens,
            _tokens: permit.context("the engine has stopped")?,
        }))
    }
}

fn as_tokens(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

/// A negative number means none.
fn asked_limit(fields: &Fields) -> Option<u32> {
    let limit: f64 = LIMIT_FIELDS.iter().find_map(|name| fields.get(name))?;
    (limit >= 0.0).then_some(limit as u32)
}

/// Only llama.cpp's own routes get several prompts or choices in one request.
fn count_answers(fields: &Fields) -> u32 {
    let choices = ["n_cmpl", "n"]
        .iter()
        .find_map(|name| fields.get::<f64>(name));
    let prompts = fields.value("prompt");
    let is_one_prompt = items(&prompts).iter().any(Value::is_number);
    let prompts = if is_one_prompt {
        1
    } else {
        as_tokens(items(&prompts).len())
    };
    (choices.unwrap_or(1.0) as u32)
        .max(1)
        .saturating_mul(prompts.max(1))
}

/// The most that a chat's pictures and recordings can come to.
fn media_tokens(fields: &Fields) -> u32 {
    let messages = fields.raw("messages").unwrap_or_default();
    let count = |kind: &str| as_tokens(memchr::memmem::find_iter(messages, kind).count());
    // Each part has its kind twice: as its type, and as a key.
    let [pictures, recordings] =
        ["\"image_url\"", "\"input_audio\""].map(|kind| count(kind).div_ceil(2));
    let sound = if recordings > 0 {
        messages.len() / RECORDING_BYTES_PER_TOKEN
    } else {
        0
    };
    pictures
        .saturating_mul(PICTURE_TOKENS)
        .saturating_add(recordings.saturating_mul(RECORDING_TOKENS))
        .saturating_add(as_tokens(sound))
}

/// The tokens of its text, as the engine will make them.
async fn count_prompt(
    path: &str,
    body: &Bytes,
    fields: &Fields,
    client: &EngineClient,
) -> Result<Option<u32>> {
    let prompt = if path == Api::Chat.route() {
        let rendered = client.post_bytes("/apply-template", body.clone()).await?;
        rendered.json()["prompt"].clone()
    } else {
        fields.value("prompt")
    };
    let tokens = match prompt {
        Value::String(text) => {
            let request = json!({ "content": text, "add_special": true });
            client.post("/tokenize", &request).await?.json()["tokens"].clone()
        }
        tokens => tokens,
    };
    let tokens = tokens
        .as_array()
        .filter(|tokens| tokens.iter().all(Value::is_number));
    Ok(tokens.map(|tokens| as_tokens(tokens.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fields(request: &Value) -> Fields {
        Fields::parse(&request.to_string().into()).unwrap()
    }

    #[test]
    fn an_answer_gets_what_it_asks_for_or_its_share_and_never_passes_the_context() {
        let cache = SharedCache {
            tokens: 100_000,
            share: 16_000,
            step: 512,
        };
        let admission = Admission::new(cache, 64_000, None);
        for (prompt, asked, limit) in [
            (100, Some(50), 50),
            (100, Some(40_000), 40_000),
            (100, None, 15_900),
            (40_000, None, 8000),
            (60_000, None, 4000),
            (60_000, Some(32_000), 4000),
        ] {
            assert_eq!(
                admission.answer_limit(prompt, asked),
                limit,
                "{prompt}, {asked:?}"
            );
        }
    }

    #[tokio::test]
    async fn a_newcomer_waits_behind_only_one_of_anothers_requests() {
        let cache = SharedCache {
            tokens: 100,
            share: 100,
            step: 512,
        };
        let admission = Admission::new(cache, 100, None);
        let order = Mutex::new(Vec::new());
        let ask = async |owner: u64| {
            let _held = admission.reserve(CacheOwner(Some(owner)), 1, 100).await;
            lock(&order).push(owner);
            tokio::task::yield_now().await;
        };
        futures_util::future::join_all([1, 1, 1, 1, 2].map(ask)).await;
        assert_eq!(*lock(&order), [1, 1, 2, 1, 1]);
    }

    #[test]
    fn a_limit_is_read_as_llama_cpp_reads_it() {
        let read = |request| asked_limit(&fields(&request));
        assert_eq!(
            read(json!({ "max_tokens": 5, "max_completion_tokens": 7.0 })),
            Some(7)
        );
        assert_eq!(read(json!({ "max_tokens": 5, "n_predict": -1 })), None);
        assert_eq!(read(json!({ "max_tokens": null })), None);
    }

    #[test]
    fn every_choice_prompt_and_picture_is_counted() {
        let answers = |request| count_answers(&fields(&request));
        assert_eq!(answers(json!({ "prompt": [1, 2, "three"] })), 1);
        assert_eq!(answers(json!({ "prompt": ["a", [1, 2]], "n_cmpl": 3 })), 6);
        let picture = json!({ "type": "image_url", "image_url": { "url": "data:" } });
        let chat = json!({ "messages": [{ "role": "user", "content": [picture, picture] }] });
        assert_eq!(media_tokens(&fields(&chat)), 2 * PICTURE_TOKENS);
    }
}
