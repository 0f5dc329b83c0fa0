//! The probabilities of tokens, from `llama-server`.
//!
//! It reports the model's own probability for the likeliest tokens and for the one that it has sampled. So a bias that
//! forces a token gives that token's probability too.

use async_trait::async_trait;
use serde_json::{Value, json};

use super::requests;
use super::server::LlamaServer;
use crate::engine::labels::{
    Asker, LabelsFailure, NextToken, Scorer, TokenId, incomplete, tokens_in,
};
use crate::openai::{ApiError, Fields};
use crate::translate::{Api, items};
use crate::types::Reasoning;

const LIKELIEST_TOKENS: u32 = 20;
const MANY_TOKENS: u32 = 1000;
/// More than any vocabulary has. So many are slow to send.
const ALL_TOKENS: u32 = 1 << 20;
const FORCING_BIAS: f64 = 1000.0;

async fn force(
    asker: &Asker<'_>,
    prompt: &[TokenId],
    token: TokenId,
    listed: u32,
) -> Result<NextToken, LabelsFailure> {
    let request = Fields::of(json!({
        "prompt": prompt, "n_predict": 1, "n_probs": listed, "logit_bias": [[token, FORCING_BIAS]],
        "samplers": ["top_k"], "top_k": 1, "mirostat": 0, "response_fields": ["completion_probabilities", "timings"],
    }));
    let reply = asker.post("/completion", request).await?;
    let sampled = &reply["completion_probabilities"][0];
    let read = |token: &Value| {
        Some((
            token["id"].as_u64()?.try_into().ok()?,
            token["logprob"].as_f64()?.exp(),
        ))
    };
    Ok(NextToken {
        probabilities: items(&sampled["top_logprobs"])
            .iter()
            .chain([sampled])
            .filter_map(read)
            .collect(),
        cached_tokens: reply["timings"]["cache_n"].as_u64().unwrap_or(0),
    })
}

#[async_trait]
impl Scorer for LlamaServer {
    fn reasoning(&self) -> Reasoning {
        self.load.reasoning()
    }

    async fn chat_tokens(
        &self,
        asker: &Asker<'_>,
        mut chat: Fields,
    ) -> Result<Vec<TokenId>, LabelsFailure> {
        if !self.can_chat() {
            return Err(ApiError::cannot_chat(&self.launch.name).into());
        }
        requests::open_chat(&mut chat, Api::Chat.route(), &self.modelfile);
        let rendered = asker.post("/apply-template", chat).await?;
        let request = json!({ "content": rendered["prompt"], "add_special": true });
        tokens_in(asker.client.post("/tokenize", &request).await?.json())
    }

    async fn text_tokens(
        &self,
        asker: &Asker<'_>,
        text: &str,
    ) -> Result<Vec<TokenId>, LabelsFailure> {
        tokens_in(
            asker
                .post("/tokenize", Fields::of(json!({ "content": text })))
                .await?,
        )
    }

    async fn next_token(
        &self,
        asker: &Asker<'_>,
        prompt: &[TokenId],
        wanted: TokenId,
    ) -> Result<NextToken, LabelsFailure> {
        let spelt = asker
            .client
            .post("/detokenize", &json!({ "tokens": [wanted] }))
            .await?
            .json();
        if spelt["content"]
            .as_str()
            .is_some_and(|text| !text.contains(char::REPLACEMENT_CHARACTER))
        {
            return force(asker, prompt, wanted, LIKELIEST_TOKENS).await;
        }
        // It fails on an answer that is only part of a character, so such a token has to be found in the list.
        let letter = self
            .text_tokens(asker, "a")
            .await?
            .pop()
            .ok_or_else(|| incomplete("tokens"))?;
        let likely = force(asker, prompt, letter, MANY_TOKENS).await?;
        if likely.probabilities.contains_key(&wanted) {
            return Ok(likely);
        }
        Ok(NextToken {
            cached_tokens: likely.cached_tokens,
            ..force(asker, prompt, letter, ALL_TOKENS).await?
        })
    }
}
