//! The probability that a model gives each of some labels as its answer to a chat. No text is generated.
//!
//! A label's probability is that of the answer starting with its tokens, less that of any longer label that starts with
//! them. The labels form a tree of tokens, and the engine is asked for the next token's probabilities at each fork.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{Method, Request};
use serde_json::{Value, json};

use super::client::EngineReply;
use super::{CacheOwner, EngineClient, EngineServer};
use crate::error::{Error, Result};
use crate::openai::{ApiError, Fields, Sequence};
use crate::os::lock;
use crate::translate::items;
use crate::types::Reasoning;

const FIELDS: [&str; 4] = ["model", "messages", "labels", "chat_template_kwargs"];
const MAX_LABELS: usize = 1000;
/// The tokens of this many texts are remembered, since every row of a table has the same labels.
const REMEMBERED_TEXTS: usize = 4096;
/// A model that opens its answer with one of these is about to reason, whatever its template says.
const REASONING_MARKS: [&str; 4] = ["<think>", "[THINK]", "<|channel|>", "<seed:think>"];

pub(crate) type TokenId = u32;

/// Why a request gets no probabilities.
pub(crate) enum LabelsFailure {
    /// The engine did not answer.
    Unanswered(Error),
    Refused(ApiError),
}

impl From<Error> for LabelsFailure {
    fn from(error: Error) -> Self {
        Self::Unanswered(error)
    }
}

impl From<ApiError> for LabelsFailure {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

/// Part of the distribution of the token after a prompt, before any sampling.
pub(crate) struct NextToken {
    /// Of the likeliest tokens, and of the one that was asked about.
    pub probabilities: HashMap<TokenId, f64>,
    /// How many of the prompt's tokens the engine had in its cache.
    pub cached_tokens: u64,
}

/// What an engine must be able to tell for labels.
#[async_trait]
pub(crate) trait Scorer: Send + Sync {
    fn reasoning(&self) -> Reasoning;

    /// The tokens of a chat, up to where the model's answer starts.
    async fn chat_tokens(
        &self,
        asker: &Asker<'_>,
        chat: Fields,
    ) -> Result<Vec<TokenId>, LabelsFailure>;

    /// The tokens of a text by itself, with none added around it.
    async fn text_tokens(
        &self,
        asker: &Asker<'_>,
        text: &str,
    ) -> Result<Vec<TokenId>, LabelsFailure>;

    /// The result includes the `wanted` token, however unlikely that is.
    async fn next_token(
        &self,
        asker: &Asker<'_>,
        prompt: &[TokenId],
        wanted: TokenId,
    ) -> Result<NextToken, LabelsFailure>;

    /// For a chat with pictures or sound, which its tokens alone do not hold: that chat, with its answer begun by `start`.
    async fn begin_answer(
        &self,
        _asker: &Asker<'_>,
        _chat: MediaChat<'_>,
        _start: &[TokenId],
    ) -> Result<Fields, LabelsFailure> {
        Err(takes_only_text())
    }

    /// As [`next_token`](Self::next_token), for a chat from [`begin_answer`](Self::begin_answer).
    async fn next_token_in_chat(
        &self,
        _asker: &Asker<'_>,
        _chat: Fields,
        _wanted: TokenId,
    ) -> Result<NextToken, LabelsFailure> {
        Err(takes_only_text())
    }
}

fn takes_only_text() -> LabelsFailure {
    let message =
        "this engine gives labels only for text: use --engine vllm, or a schema with an `enum`";
    ApiError::invalid(message).of_field("messages").into()
}

#[derive(Clone, Copy)]
pub(crate) struct MediaChat<'a> {
    pub fields: &'a Fields,
    pub tokens: &'a [TokenId],
}

/// Sends the engine the requests that one request for labels takes, as from that request's client.
pub(crate) struct Asker<'a> {
    server: &'a dyn EngineServer,
    pub client: &'a EngineClient,
    owner: CacheOwner,
    /// It may name an adapter.
    model: Value,
    sequence: Sequence,
}

impl Asker<'_> {
    pub async fn post(&self, path: &str, mut fields: Fields) -> Result<Value, LabelsFailure> {
        if !self.model.is_null() {
            fields.set("model", &self.model);
        }
        let mut request = EngineClient::request(Method::POST, path, fields.to_bytes())?;
        request.headers_mut().extend(self.sequence.to_headers());
        let reply = EngineReply::of(
            self.server
                .forward(self.client, request, self.owner)
                .await?,
        )
        .await?;
        if !reply.status.is_success() {
            return Err(ApiError::of_engine(reply.status, &reply.body).into());
        }
        Ok(reply.json())
    }
}

/// The error for an engine's reply that lacks what it was asked for.
pub(super) fn incomplete(what: &str) -> LabelsFailure {
    ApiError::invalid(format!(
        "the engine's reply has no {what}: labels need a newer version of it"
    ))
    .into()
}

/// The `tokens` of a reply.
pub(super) fn tokens_in(mut reply: Value) -> Result<Vec<TokenId>, LabelsFailure> {
    serde_json::from_value(reply["tokens"].take()).map_err(|_| incomplete("tokens"))
}

/// Answers one engine's requests for labels.
#[derive(Default)]
pub(crate) struct Labeller {
    known_texts: Mutex<HashMap<String, Arc<[TokenId]>>>,
}

impl Labeller {
    /// An error means that the engine did not answer.
    pub async fn answer(
        &self,
        server: &dyn EngineServer,
        client: &EngineClient,
        request: Request<Bytes>,
        owner: CacheOwner,
    ) -> Result<Response> {
        let Some(scorer) = server.scorer() else {
            let message = "this engine cannot give the probabilities of labels: use --engine llamacpp or vllm";
            return Ok(ApiError::invalid(message).into_response());
        };
        let fields = Fields::parse(request.body()).unwrap_or_default();
        let asker = Asker {
            server,
            client,
            owner,
            model: fields.value("model"),
            sequence: Sequence::of(request.headers()),
        };
        match self.score(scorer, asker, fields).await {
            Ok(answer) => Ok(axum::Json(answer).into_response()),
            Err(LabelsFailure::Refused(refusal)) => Ok(refusal.into_response()),
            Err(LabelsFailure::Unanswered(error)) => Err(error),
        }
    }

    async fn score(
        &self,
        scorer: &dyn Scorer,
        mut asker: Asker<'_>,
        mut chat: Fields,
    ) -> Result<Value, LabelsFailure> {
        let labels = take_labels(&mut chat)?;
        turn_off_reasoning(&mut chat, scorer.reasoning())?;
        let with_media = has_media(&chat).then(|| chat.clone());
        let prompt = scorer.chat_tokens(&asker, chat).await?;
        let media_chat = with_media.as_ref().map(|fields| MediaChat {
            fields,
            tokens: &prompt,
        });
        let mut spellings = Vec::new();
        for label in &labels {
            spellings.push(self.tokens_of(scorer, &asker, label).await?);
        }
        let tree = LabelTree::new(&labels, &spellings)?;

        let is_followed = asker.sequence.is_followed;
        let mut steps = Steps::new();
        let mut cached_tokens = None;
        for (number, (start, wanted)) in (1..).zip(&tree.forks) {
            asker.sequence.is_followed = is_followed || number < tree.forks.len();
            let tokens = [&prompt[..], start].concat();
            let begun_chat = match media_chat {
                Some(chat) => Some(scorer.begin_answer(&asker, chat, start).await?),
                None => None,
            };
            let mut known = HashMap::new();
            while let Some(missing) = wanted.iter().find(|token| !known.contains_key(*token)) {
                let next = match &begun_chat {
                    Some(chat) => {
                        scorer
                            .next_token_in_chat(&asker, chat.clone(), *missing)
                            .await?
                    }
                    None => scorer.next_token(&asker, &tokens, *missing).await?,
                };
                if !next.probabilities.contains_key(missing) {
                    return Err(incomplete("probability for a label's token"));
                }
                cached_tokens.get_or_insert(next.cached_tokens);
                asker.sequence.follows = true;
                known.extend(next.probabilities);
            }
            if start.is_empty() {
                self.check_answers_at_once(scorer, &asker, &known).await?;
            }
            steps.insert(start, known);
        }

        let scored = labels.iter().zip(tree.probabilities(&steps));
        Ok(json!({
            "object": "labels",
            "model": asker.model,
            "labels": Vec::from_iter(scored.map(|(label, probability)| json!({ "label": label, "probability": probability }))),
            "usage": {
                "prompt_tokens": prompt.len(),
                "completion_tokens": 0,
                "prompt_tokens_details": { "cached_tokens": cached_tokens },
            },
        }))
    }

    async fn tokens_of(
        &self,
        scorer: &dyn Scorer,
        asker: &Asker<'_>,
        text: &str,
    ) -> Result<Arc<[TokenId]>, LabelsFailure> {
        if let Some(tokens) = lock(&self.known_texts).get(text) {
            return Ok(tokens.clone());
        }
        let tokens: Arc<[_]> = scorer.text_tokens(asker, text).await?.into();
        let mut known = lock(&self.known_texts);
        if known.len() >= REMEMBERED_TEXTS {
            known.clear();
        }
        known.insert(text.into(), tokens.clone());
        Ok(tokens)
    }

    async fn check_answers_at_once(
        &self,
        scorer: &dyn Scorer,
        asker: &Asker<'_>,
        first: &HashMap<TokenId, f64>,
    ) -> Result<(), LabelsFailure> {
        for mark in REASONING_MARKS {
            if let [token] = self.tokens_of(scorer, asker, mark).await?[..]
                && first
                    .get(&token)
                    .is_some_and(|probability| *probability > 0.5)
            {
                return Err(always_reasons().into());
            }
        }
        Ok(())
    }
}

fn take_labels(chat: &mut Fields) -> Result<Vec<String>, ApiError> {
    if let Some(name) = chat.names().find(|name| !FIELDS.contains(name)) {
        return Err(ApiError::invalid(format!(
            "`{name}` means nothing for labels, since no text is generated"
        ))
        .of_field(name));
    }
    if items(&chat.value("messages")).is_empty() {
        return Err(ApiError::invalid("labels need `messages`").of_field("messages"));
    }
    let labels = chat
        .get::<Vec<String>>("labels")
        .filter(|labels| (1..=MAX_LABELS).contains(&labels.len()));
    chat.remove("labels");
    labels.ok_or_else(|| {
        ApiError::invalid(format!(
            "`labels` must be a list of 1 to {MAX_LABELS} texts"
        ))
        .of_field("labels")
    })
}

fn has_media(chat: &Fields) -> bool {
    let messages = chat.value("messages");
    let mut parts = items(&messages)
        .iter()
        .flat_map(|message| items(&message["content"]));
    parts.any(|part| part["type"] != "text")
}

fn always_reasons() -> ApiError {
    ApiError::invalid(
        "this model always reasons before it answers, so its first tokens are no label: use a schema with an `enum`, or another model",
    )
}

/// A model that can be told not to reason is told so, by its own template.
fn turn_off_reasoning(chat: &mut Fields, reasoning: Reasoning) -> Result<(), ApiError> {
    if reasoning.is_unavoidable() {
        return Err(always_reasons());
    }
    if reasoning == Reasoning::OnOrOff {
        let mut variables = chat.object("chat_template_kwargs").unwrap_or_default();
        variables.set("enable_thinking", &false);
        chat.set("chat_template_kwargs", &variables.to_value());
    }
    Ok(())
}

/// For each fork of a [`LabelTree`], the probabilities of the next token.
type Steps<'a> = HashMap<&'a [TokenId], HashMap<TokenId, f64>>;

struct LabelTree<'a> {
    spellings: &'a [Arc<[TokenId]>],
    /// Each start of a label, with the tokens that may come next. In this order, each finds most of itself cached.
    forks: BTreeMap<&'a [TokenId], BTreeSet<TokenId>>,
}

impl<'a> LabelTree<'a> {
    fn new(labels: &[String], spellings: &'a [Arc<[TokenId]>]) -> Result<Self, ApiError> {
        let mut forks = BTreeMap::<_, BTreeSet<_>>::new();
        let mut seen = BTreeSet::new();
        for (label, tokens) in labels.iter().zip(spellings) {
            if tokens.is_empty() || !seen.insert(tokens) {
                let message =
                    format!("the label {label:?} has no tokens, or the same as another label");
                return Err(ApiError::invalid(message).of_field("labels"));
            }
            for (length, token) in tokens.iter().enumerate() {
                forks.entry(&tokens[..length]).or_default().insert(*token);
            }
        }
        Ok(Self { spellings, forks })
    }

    /// `steps` has every token of every fork.
    fn probabilities(&self, steps: &Steps<'_>) -> Vec<f64> {
        let of_start = |tokens: &[TokenId]| -> f64 {
            let step = |(length, token): (usize, &TokenId)| steps[&tokens[..length]][token];
            tokens.iter().enumerate().map(step).product()
        };
        let mut longest_first = Vec::from_iter(0..self.spellings.len());
        longest_first.sort_by_key(|label| std::cmp::Reverse(self.spellings[*label].len()));
        let mut probabilities = vec![0.0; self.spellings.len()];
        for label in longest_first {
            let tokens = &self.spellings[label];
            let others = self.spellings.iter().zip(&probabilities);
            let of_longer: f64 = others
                .filter(|(other, _)| other.starts_with(tokens))
                .map(|(_, probability)| probability)
                .sum();
            probabilities[label] = (of_start(tokens) - of_longer).max(0.0);
        }
        probabilities
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_does_not_count_the_answers_that_are_a_longer_label() {
        let labels = ["very", "very good", "very good indeed", "bad"].map(String::from);
        let spellings = [&[1][..], &[1, 2], &[1, 2, 3], &[4]].map(Arc::from);
        let tree = LabelTree::new(&labels, &spellings).unwrap();
        assert_eq!(tree.forks.len(), 3);
        let steps = Steps::from([
            (&[][..], [(1, 0.5), (4, 0.25)].into()),
            (&[1], [(2, 0.75)].into()),
            (&[1, 2], [(3, 0.5)].into()),
        ]);
        assert_eq!(tree.probabilities(&steps), [0.125, 0.1875, 0.1875, 0.25]);
    }

    #[test]
    fn reasoning_is_turned_off_where_it_can_be_and_else_refused() {
        let mut chat = Fields::default();
        turn_off_reasoning(&mut chat, Reasoning::OnOrOff).unwrap();
        assert_eq!(
            chat.value("chat_template_kwargs"),
            json!({ "enable_thinking": false })
        );
        assert!(turn_off_reasoning(&mut chat, Reasoning::Always).is_err());
    }
}
