//! What the gateway counts for each model and each person. No prompt or answer is kept.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use serde_json::Value;
use tokio::time::Instant;

use crate::engine::Engine;
use crate::openai::last_value;
use crate::os::lock;
use crate::store::Shape;
use crate::types::status::{Counts, Task};
use crate::types::{Abilities, ModelId};
use crate::{batch, openai};

pub(super) type Labels = Vec<(&'static str, String)>;

pub(super) fn model_label(name: &str) -> Labels {
    vec![("model", name.into())]
}

/// The first-token histograms, by model.
pub(super) struct Delays {
    pub histograms: Family<Labels, Histogram>,
}

impl Delays {
    pub fn new() -> Self {
        Self {
            histograms: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.01, 2.0, 16))
            }),
        }
    }

    pub fn forget(&self, model: &str) {
        self.histograms.remove(&model_label(model));
    }
}

/// A model that clients may ask for.
pub(crate) struct ServedModel {
    pub id: ModelId,
    pub name: String,
    /// Where its weights come from.
    pub(super) source: String,
    pub(super) adapters: Vec<batch::BatchModel>,
    pub meter: ModelMeter,
    facts: Mutex<Facts>,
}

/// What has been learnt of a model. It outlasts the model's replicas.
#[derive(Clone, Default)]
pub(crate) struct Facts {
    pub engine: Option<Engine>,
    pub shape: Option<Shape>,
    pub abilities: Option<Abilities>,
    pub task: Option<Task>,
    /// Whether it is served with `--embeddings`.
    pub is_asked_to_embed: bool,
}

impl ServedModel {
    /// Carries on from `counts`, which an earlier supervisor may have made.
    pub(super) fn new(
        id: ModelId,
        batch::BatchModel {
            name,
            source,
            adapters,
            ..
        }: batch::BatchModel,
        counts: &Counts,
        delays: &Delays,
    ) -> Self {
        let meter = ModelMeter {
            counters: Counters::starting_at(counts),
            first_token: delays.histograms.get_or_create(&model_label(&name)).clone(),
            streams: Counter::default(),
            first_token_micros: Counter::default(),
            late_tokens: Mutex::default(),
        };
        Self {
            id,
            name,
            source,
            adapters,
            meter,
            facts: Mutex::default(),
        }
    }

    pub(super) fn facts(&self) -> Facts {
        lock(&self.facts).clone()
    }

    pub fn task(&self) -> Option<Task> {
        lock(&self.facts).task
    }

    /// By its header, if that shows that it writes no text.
    pub fn expected_task(&self) -> Option<Task> {
        match lock(&self.facts).shape.as_ref()? {
            Shape { ranks: true, .. } => Some(Task::Reranking),
            Shape { embeds: true, .. } => Some(Task::Embedding),
            Shape {
                transcribes: true, ..
            } => Some(Task::Transcription),
            _ => None,
        }
    }

    /// Whether it gives vectors. `None` while that is not known, and for the user's command.
    pub(super) fn embeds(&self) -> Option<bool> {
        let facts = lock(&self.facts);
        let planned = facts
            .shape
            .as_ref()
            .map(|shape| shape.embeds || facts.is_asked_to_embed);
        let running = facts.abilities.map(|abilities| abilities.embeds);
        running.or(planned)
    }

    /// Keeps whatever `newer` does not tell.
    pub fn learn(&self, newer: Facts) {
        let mut facts = lock(&self.facts);
        facts.engine = newer.engine.or(facts.engine);
        facts.shape = newer.shape.or(facts.shape.take());
        facts.abilities = newer.abilities.or(facts.abilities);
        facts.task = newer.task.or(facts.task);
        facts.is_asked_to_embed = newer.is_asked_to_embed;
    }

    /// The one of its names that a client has asked for, as it is spelt here.
    pub(super) fn own_name(&self, asked: Option<&str>) -> &str {
        if self.adapters.is_empty() {
            return &self.name;
        }
        let names: Vec<_> = self.names().collect();
        openai::find_model(&names, |name| name, asked).map_or(&self.name, |name| name)
    }

    /// Its own and its adapters'.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.name.as_str())
            .chain(self.adapters.iter().map(|adapter| adapter.name.as_str()))
    }
}

/// A clone counts together with its original.
#[derive(Clone, Default)]
pub(super) struct Counters {
    pub requests: Counter,
    pub errors: Counter,
    pub recoveries: Counter,
    pub tokens_in: Counter,
    pub tokens_out: Counter,
}

impl Counters {
    pub fn starting_at(counts: &Counts) -> Self {
        let counters = Self::default();
        counters.requests.inc_by(counts.requests);
        counters.errors.inc_by(counts.errors);
        counters.recoveries.inc_by(counts.recoveries);
        counters.tokens_in.inc_by(counts.tokens_in);
        counters.tokens_out.inc_by(counts.tokens_out);
        counters
    }

    pub fn counts(&self) -> Counts {
        Counts {
            requests: self.requests.get(),
            errors: self.errors.get(),
            recoveries: self.recoveries.get(),
            tokens_in: self.tokens_in.get(),
            tokens_out: self.tokens_out.get(),
            ..Counts::default()
        }
    }
}

pub(crate) struct ModelMeter {
    pub(super) counters: Counters,
    /// In seconds, for streams.
    first_token: Histogram,
    /// The histogram's count and its sum in microseconds, which it does not give out.
    streams: Counter,
    first_token_micros: Counter,
    /// Those that were counted only at their answer's end, by the whole seconds that it took.
    late_tokens: Mutex<BTreeMap<u64, u64>>,
}

impl ModelMeter {
    /// All but the requests that wait and are in flight, which the queue knows.
    pub(super) fn counts(&self) -> Counts {
        let (streams, seconds) = self.delays();
        Counts {
            first_token_seconds: (streams > 0).then(|| seconds / streams as f64),
            ..self.counters.counts()
        }
    }

    /// Counts output that became known all at once, though it `took` time to write.
    pub(super) fn count_late_tokens(&self, tokens: u64, took: Duration) {
        if tokens == 0 || took.as_secs() == 0 {
            self.counters.tokens_out.inc_by(tokens);
            return;
        }
        let mut late = lock(&self.late_tokens);
        *late.entry(took.as_secs_f64().round() as u64).or_default() += tokens;
        self.counters.tokens_out.inc_by(tokens);
    }

    /// All output tokens so far; and those of them that were counted late since the last call, by their seconds.
    pub fn take_output(&self) -> (u64, BTreeMap<u64, u64>) {
        let mut late = lock(&self.late_tokens);
        (self.counters.tokens_out.get(), std::mem::take(&mut late))
    }

    /// How many streams have begun, and the sum of their delays in seconds.
    pub fn delays(&self) -> (u64, f64) {
        (
            self.streams.get(),
            self.first_token_micros.get() as f64 / 1e6,
        )
    }

    pub(super) fn first_token_after(&self, asked_at: Instant) {
        let delay = asked_at.elapsed();
        self.first_token.observe(delay.as_secs_f64());
        self.streams.inc();
        self.first_token_micros.inc_by(delay.as_micros() as u64);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct TokenUsage {
    pub tokens_in: u64,
    pub tokens_out: u64,
}

impl TokenUsage {
    /// Reads any of the ways in which the APIs and engines report it. A stream may tell each half in its own event.
    pub fn note(&mut self, json: &[u8]) {
        let sum = |object: &Value, keys: &[&str]| {
            keys.iter()
                .filter_map(|key| object[key].as_u64())
                .reduce(u64::saturating_add)
        };
        let count = |key| last_value(json, key)?.as_u64();
        let (tokens_in, tokens_out) =
            if let Some(usage) = last_value(json, "\"usage\"").filter(Value::is_object) {
                let tokens_in = sum(
                    &usage,
                    &["prompt_tokens", "input_tokens", "cache_read_input_tokens"],
                );
                (
                    tokens_in,
                    sum(&usage, &["completion_tokens", "output_tokens"]),
                )
            } else if let Some(timings) = last_value(json, "\"timings\"") {
                (
                    sum(&timings, &["prompt_n", "cache_n"]),
                    sum(&timings, &["predicted_n"]),
                )
            } else {
                (count("\"prompt_eval_count\""), count("\"eval_count\""))
            };
        *self = Self {
            tokens_in: tokens_in.unwrap_or(self.tokens_in),
            tokens_out: tokens_out.unwrap_or(self.tokens_out),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_read_in_each_dialect_and_never_from_the_text() {
        let read = |json: &str| {
            let mut usage = TokenUsage::default();
            usage.note(json.as_bytes());
            (usage.tokens_in, usage.tokens_out)
        };
        assert_eq!(
            read(r#"{"usage": {"prompt_tokens": 3, "completion_tokens": 4}, "timings": {}}"#),
            (3, 4)
        );
        assert_eq!(
            read(r#"{"timings":{"cache_n":2,"prompt_n":1,"predicted_n":4}}"#),
            (3, 4)
        );
        assert_eq!(
            read(r#"{"prompt_eval_count":3,"eval_count":4,"done":true}"#),
            (3, 4)
        );
        assert_eq!(
            read(r#"{"content":"\"usage\":{\"prompt_tokens\":9}","usage":null}"#),
            (0, 0)
        );
    }
}
