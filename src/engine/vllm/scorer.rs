//! The probabilities of tokens, from vLLM.
//!
//! It reports the model's own probability for the likeliest tokens and for the one that it has sampled, which can be
//! forced. Its `prompt_logprobs` would be simpler, but a request for them reads nothing from the cache.

use async_trait::async_trait;
use serde_json::{Value, json};

use super::server::VllmServer;
use crate::engine::labels::{
    Asker, LabelsFailure, MediaChat, NextToken, Scorer, TokenId, tokens_in,
};
use crate::openai::{ApiError, Fields};
use crate::translate::{Api, items};
use crate::types::Reasoning;

/// The most that it gives by default.
const LIKELIEST_TOKENS: u32 = 20;

const CANNOT_CONTINUE: &str = "with a picture, this model's template cannot be continued by a label of several tokens: use labels of one token, such as A and B";

fn read(token: &str, logprob: &Value) -> Option<(TokenId, f64)> {
    Some((
        token.strip_prefix("token_id:")?.parse().ok()?,
        logprob.as_f64()?.exp(),
    ))
}

fn cached_tokens(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        .as_u64()
        .unwrap_or(0)
}

#[async_trait]
impl Scorer for VllmServer {
    fn reasoning(&self) -> Reasoning {
        self.load.reasoning()
    }

    async fn chat_tokens(
        &self,
        asker: &Asker<'_>,
        chat: Fields,
    ) -> Result<Vec<TokenId>, LabelsFailure> {
        if self
            .users("--logprobs-mode")
            .is_some_and(|mode| mode != "raw_logprobs")
        {
            return Err(ApiError::invalid(
                "labels need the model's own probabilities: serve it without --logprobs-mode",
            )
            .into());
        }
        tokens_in(asker.post("/tokenize", chat).await?)
    }

    async fn text_tokens(
        &self,
        asker: &Asker<'_>,
        text: &str,
    ) -> Result<Vec<TokenId>, LabelsFailure> {
        let request = Fields::of(json!({ "prompt": text, "add_special_tokens": false }));
        tokens_in(asker.post("/tokenize", request).await?)
    }

    async fn next_token(
        &self,
        asker: &Asker<'_>,
        prompt: &[TokenId],
        wanted: TokenId,
    ) -> Result<NextToken, LabelsFailure> {
        let request = Fields::of(json!({
            "prompt": prompt, "max_tokens": 1, "temperature": 0, "allowed_token_ids": [wanted],
            "logprobs": LIKELIEST_TOKENS, "return_tokens_as_token_ids": true,
        }));
        let reply = asker.post(Api::Completions.route(), request).await?;
        let listed = reply["choices"][0]["logprobs"]["top_logprobs"][0].as_object();
        Ok(NextToken {
            probabilities: listed
                .into_iter()
                .flatten()
                .filter_map(|(token, logprob)| read(token, logprob))
                .collect(),
            cached_tokens: cached_tokens(&reply),
        })
    }

    /// Its template must give exactly the chat's own tokens and then `start`.
    async fn begin_answer(
        &self,
        asker: &Asker<'_>,
        chat: MediaChat<'_>,
        start: &[TokenId],
    ) -> Result<Fields, LabelsFailure> {
        if start.is_empty() {
            return Ok(chat.fields.clone());
        }
        let spelt = asker
            .post("/detokenize", Fields::of(json!({ "tokens": start })))
            .await?;
        let text = spelt["prompt"].as_str().unwrap_or_default();
        // Some templates put a space of their own before an answer.
        for text in [Some(text), text.strip_prefix(' ')].into_iter().flatten() {
            let mut messages: Vec<Value> = chat.fields.get("messages").unwrap_or_default();
            messages.push(json!({ "role": "assistant", "content": text }));
            let mut fields = chat.fields.clone();
            fields.set("messages", &messages);
            fields.set("add_generation_prompt", &false);
            fields.set("continue_final_message", &true);
            if tokens_in(asker.post("/tokenize", fields.clone()).await?)?
                == [chat.tokens, start].concat()
            {
                return Ok(fields);
            }
        }
        Err(ApiError::invalid(CANNOT_CONTINUE).of_field("labels").into())
    }

    async fn next_token_in_chat(
        &self,
        asker: &Asker<'_>,
        mut request: Fields,
        wanted: TokenId,
    ) -> Result<NextToken, LabelsFailure> {
        request.set("max_tokens", &1);
        request.set("temperature", &0);
        request.set("allowed_token_ids", &[wanted]);
        request.set("logprobs", &true);
        request.set("top_logprobs", &LIKELIEST_TOKENS);
        request.set("return_tokens_as_token_ids", &true);
        let reply = asker.post(Api::Chat.route(), request).await?;
        let sampled = &reply["choices"][0]["logprobs"]["content"][0];
        let listed = items(&sampled["top_logprobs"]).iter().chain([sampled]);
        Ok(NextToken {
            probabilities: listed
                .filter_map(|entry| read(entry["token"].as_str()?, &entry["logprob"]))
                .collect(),
            cached_tokens: cached_tokens(&reply),
        })
    }
}
