//! The requests of a benchmark, and the clients that send them.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::api::events;
use crate::control::Credentials;
use crate::error::{Context, Error, Result};
use crate::types::status::Status;

/// A prompt and an answer each take this many tokens at most, or a third of the context.
const DEFAULT_TOKENS: u32 = 128;
/// Each is one token in the usual vocabularies.
const WORDS: [&str; 16] = [
    "river", "stone", "market", "winter", "engine", "garden", "letter", "signal", "forest",
    "bridge", "island", "paper", "light", "music", "train", "window",
];

#[derive(Clone, Copy, PartialEq)]
enum BenchRoute {
    Chat,
    Completion,
    Rerank,
    Embedding,
}

/// One model of an endpoint.
pub(super) struct BenchTarget {
    http: reqwest::Client,
    origin: String,
    key: String,
    model: String,
    tokens: u32,
    route: BenchRoute,
}

#[derive(Default)]
pub(super) struct StepOutcome {
    pub requests: u64,
    pub errors: u64,
    pub last_error: Option<Error>,
    pub tokens: u64,
    pub first_tokens: Vec<Duration>,
    pub took: Duration,
}

#[derive(Default)]
struct TimedAnswer {
    tokens: u64,
    first_token: Option<Duration>,
}

impl BenchTarget {
    /// Takes the first route that the model answers on.
    pub async fn find(status: &Status, credentials: &Credentials, model: &str) -> Result<Self> {
        let context = status
            .models
            .iter()
            .find(|known| known.name == model)
            .and_then(|known| known.context);
        let mut target = Self {
            http: credentials.http_client()?,
            origin: status.origin().into(),
            key: credentials.api_key.clone(),
            model: model.into(),
            tokens: context.map_or(DEFAULT_TOKENS, |context| {
                (context / 3).clamp(1, DEFAULT_TOKENS)
            }),
            route: BenchRoute::Chat,
        };
        let Err(refusal) = target.ask().await else {
            return Ok(target);
        };
        for route in [
            BenchRoute::Completion,
            BenchRoute::Rerank,
            BenchRoute::Embedding,
        ] {
            target.route = route;
            if target.ask().await.is_ok() {
                return Ok(target);
            }
        }
        Err(refusal.or_hint("`llmjob status` and `llmjob logs` say how the endpoint is"))
    }

    pub fn route(&self) -> &'static str {
        match self.route {
            BenchRoute::Chat => "/v1/chat/completions",
            BenchRoute::Completion => "/v1/completions",
            BenchRoute::Rerank => "/v1/rerank",
            BenchRoute::Embedding => "/v1/embeddings",
        }
    }

    /// Each client sends at least one request, and stops at its first error.
    pub async fn load(&self, clients: u32, time: Duration) -> StepOutcome {
        let started = Instant::now();
        let client = async |_| {
            let mut answers = vec![self.ask().await];
            while started.elapsed() < time && answers.last().is_some_and(Result::is_ok) {
                answers.push(self.ask().await);
            }
            answers
        };
        let answers = join_all((0..clients).map(client)).await;
        let mut outcome = StepOutcome {
            took: started.elapsed(),
            ..StepOutcome::default()
        };
        for answer in answers.into_iter().flatten() {
            match answer {
                Ok(answer) => {
                    outcome.requests += 1;
                    outcome.tokens += answer.tokens;
                    outcome.first_tokens.extend(answer.first_token);
                }
                Err(error) => {
                    outcome.errors += 1;
                    outcome.last_error = Some(error);
                }
            }
        }
        outcome
    }

    /// Its words are random, so that no prompt cache helps.
    fn request(&self) -> Value {
        let mut dice = vec![0; self.tokens as usize];
        getrandom::fill(&mut dice).ok();
        let words: Vec<_> = dice
            .iter()
            .map(|die| WORDS[usize::from(*die) % WORDS.len()])
            .collect();
        let text = format!("{}. Write a long story with these words.", words.join(" "));
        let mut request = match self.route {
            BenchRoute::Chat => json!({ "messages": [{ "role": "user", "content": text }] }),
            BenchRoute::Completion => json!({ "prompt": text }),
            BenchRoute::Rerank => json!({ "query": WORDS[0], "documents": [text] }),
            BenchRoute::Embedding => json!({ "input": text }),
        };
        request["model"] = self.model.as_str().into();
        if self.writes() {
            request["max_tokens"] = self.tokens.into();
            request["stream"] = true.into();
            request["stream_options"] = json!({ "include_usage": true });
        }
        request
    }

    fn writes(&self) -> bool {
        matches!(self.route, BenchRoute::Chat | BenchRoute::Completion)
    }

    async fn ask(&self) -> Result<TimedAnswer> {
        let request = self
            .http
            .post(format!("{}{}", self.origin, self.route()))
            .bearer_auth(&self.key)
            .json(&self.request());
        let asked_at = Instant::now();
        let response = request
            .send()
            .await
            .context("the endpoint does not answer")?;
        if !response.status().is_success() {
            let problem = format!("the endpoint answered {}", response.status());
            return Err(Error::new(problem).because(response.text().await.unwrap_or_default()));
        }
        if self.writes() {
            return read_stream(response, asked_at).await;
        }
        let usage = response
            .json::<Value>()
            .await
            .context("the answer broke off")?["usage"]
            .clone();
        Ok(TimedAnswer {
            tokens: usage["total_tokens"].as_u64().unwrap_or(0),
            first_token: None,
        })
    }
}

async fn read_stream(response: reqwest::Response, asked_at: Instant) -> Result<TimedAnswer> {
    let mut lines = events::lines_of(response);
    let mut answer = TimedAnswer::default();
    while let Some(line) = lines.next_line().await.context("the answer broke off")? {
        // With many clients, parsing every event would make this process the limit.
        let may_matter = answer.first_token.is_none()
            || line.contains("\"completion_tokens\"")
            || line.contains("\"error\"");
        if !may_matter {
            continue;
        }
        let Some(event) = events::event_in(&line)? else {
            continue;
        };
        let choice = &event["choices"][0];
        let texts = [
            &choice["text"],
            &choice["delta"]["content"],
            &choice["delta"]["reasoning"],
            &choice["delta"]["reasoning_content"],
        ];
        if texts
            .iter()
            .any(|text| text.as_str().is_some_and(|text| !text.is_empty()))
        {
            answer.first_token.get_or_insert(asked_at.elapsed());
        }
        answer.tokens = event["usage"]["completion_tokens"]
            .as_u64()
            .unwrap_or(answer.tokens);
    }
    Ok(answer)
}
