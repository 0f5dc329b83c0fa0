//! The probabilities of tokens, from vLLM.
//!
//! It reports the model's own probability for the likeliest tokens and for the one that it has sampled, which can be
//! forced. Its `prompt_logprobs` would be simpler, but a request for them reads nothing from the cache.

use async_trait::async_trait;
use serde_json::{Value, json};

use super::server::VllmServer;
use crate::engine::labels::{Asker, LabelsFailure, NextToken, Scorer, TokenId, tokens_in};
use crate::openai::{ApiError, Fields};
use crate::translate::Api;
use crate::types::Reasoning;

/// The most that it gives by default.
const LIKELIEST_TOKENS: u32 = 20;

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
        let read = |(token, logprob): (&String, &Value)| {
            Some((
                token.strip_prefix("token_id:")?.parse().ok()?,
                logprob.as_f64()?.exp(),
            ))
        };
        Ok(NextToken {
            probabilities: listed.into_iter().flatten().filter_map(read).collect(),
            cached_tokens: reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                .as_u64()
                .unwrap_or(0),
        })
    }
}
