//! Translating the answer to a chat in the API in which the client asked.

use serde_json::{Value, json};

use super::calls::{ToolCall, ToolCalls};
use super::{items, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PieceKind {
    Reasoning,
    Text,
}

/// Some more of an answer.
pub(super) struct Piece<'a> {
    pub kind: PieceKind,
    pub text: &'a str,
    pub logprobs: &'a [Value],
}

/// What is known only once an answer is over.
#[derive(Default)]
pub(super) struct AnswerEnding {
    pub calls: Vec<ToolCall>,
    /// Whether it ran out of tokens.
    pub is_cut: bool,
    pub stop_sequence: Option<String>,
    pub tokens_in: u64,
    /// Of those.
    pub tokens_cached: u64,
    pub tokens_out: u64,
    pub tokens_of_reasoning: u64,
    pub embeddings: Vec<Value>,
}

/// Writes one API's events, and builds up the whole answer as it goes.
pub(super) trait AnswerWriter: Send + Sync {
    fn begin(&mut self, _events: &mut Vec<Value>) {}

    fn write(&mut self, piece: Piece<'_>, events: &mut Vec<Value>);

    /// Returns the whole answer.
    fn end(&mut self, ending: &AnswerEnding, events: &mut Vec<Value>) -> Value;
}

pub(crate) struct AnswerTranslator {
    writer: Box<dyn AnswerWriter>,
    has_begun: bool,
    calls: ToolCalls,
    ending: AnswerEnding,
}

/// A choice's `logprobs` as a chat lists them, also if they are a completion's.
fn listed_tokens(logprobs: &Value) -> Vec<Value> {
    let mut tokens = items(&logprobs["content"]).to_vec();
    for (at, token) in items(&logprobs["tokens"]).iter().enumerate() {
        let alternatives = logprobs["top_logprobs"][at]
            .as_object()
            .into_iter()
            .flatten();
        let alternatives: Vec<_> = alternatives
            .map(|(token, logprob)| json!({ "token": token, "logprob": logprob }))
            .collect();
        let logprob = &logprobs["token_logprobs"][at];
        tokens.push(json!({ "token": token, "logprob": logprob, "top_logprobs": alternatives }));
    }
    tokens
}

impl AnswerTranslator {
    pub(super) fn new(writer: impl AnswerWriter + 'static) -> Self {
        Self {
            writer: Box::new(writer),
            has_begun: false,
            calls: ToolCalls::default(),
            ending: AnswerEnding::default(),
        }
    }

    /// Takes one event of a stream or a whole answer, once it has passed the filter, and adds the client's events for it.
    pub fn take(&mut self, answer: &Value, events: &mut Vec<Value>) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.writer.begin(events);
        }
        let choice = &answer["choices"][0];
        let message = choice.get("message").unwrap_or(&choice["delta"]);
        let thought = message["reasoning_content"]
            .as_str()
            .filter(|thought| !thought.is_empty());
        let thought = thought.unwrap_or(text(&message["reasoning"]));
        let said = [&choice["text"], &message["content"], &message["refusal"]]
            .map(text)
            .concat();
        let logprobs = &listed_tokens(&choice["logprobs"])[..];
        for (kind, text) in [(PieceKind::Reasoning, thought), (PieceKind::Text, &said)] {
            let is_last = kind == PieceKind::Text || said.is_empty();
            let logprobs = if is_last { logprobs } else { &[] };
            if !text.is_empty() {
                self.writer.write(
                    Piece {
                        kind,
                        text,
                        logprobs,
                    },
                    events,
                );
            }
        }
        self.calls
            .absorb(&message["tool_calls"], choice.get("message").is_none());

        let ending = &mut self.ending;
        ending.is_cut |= choice["finish_reason"] == "length";
        if let Some(stop) = choice["stop_reason"].as_str() {
            ending.stop_sequence = Some(stop.into());
        }
        let vectors = items(&answer["data"]).iter().map(|item| &item["embedding"]);
        ending.embeddings.extend(vectors.cloned());
        if let Some(usage) = answer.get("usage").filter(|usage| usage.is_object()) {
            let count = |pointer| usage.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
            ending.tokens_in = count("/prompt_tokens");
            ending.tokens_cached = count("/prompt_tokens_details/cached_tokens");
            ending.tokens_out = count("/completion_tokens");
            ending.tokens_of_reasoning = count("/completion_tokens_details/reasoning_tokens");
        }
    }

    /// Adds the last events, and returns the whole answer.
    pub fn finish(&mut self, events: &mut Vec<Value>) -> Value {
        self.ending.calls = self.calls.take();
        self.writer.end(&self.ending, events)
    }
}
