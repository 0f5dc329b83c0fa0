//! Making an answer what its request asked for, where the engine does not. The same steps serve a whole answer and
//! each event of a stream.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use serde_json::{Map, Value, json};

use super::calls::{CallRepairs, ToolCalls};
use super::content::Finish;
use super::filter::misfit;
use super::{items, put, text};
use crate::openai::ApiError;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Repairs {
    /// Each prompt and choice must be a request of its own.
    pub is_split: bool,
    /// The answer ends before the first of these, and says which it was. It must be streamed.
    pub stops: Vec<String>,
    /// The answer's start as the client gave it, which the engine repeats in a whole answer.
    pub prefill: Option<String>,
    pub(super) calls: CallRepairs,

    /// How many alternatives each token may have.
    pub(super) top_logprobs: Option<usize>,
    pub(super) echo: Option<String>,
    pub(super) dimensions: Option<usize>,
    pub(super) to_base64: bool,
}

pub(crate) struct Repairer {
    repairs: Repairs,
    choices: BTreeMap<u64, RepairProgress>,
    /// For the usage of an answer that a stop sequence ends, which the engine never gets to tell.
    pub prompt_tokens: u64,
    /// Whether the rest of the engine's answer is unwanted.
    pub is_over: bool,
}

/// What has come of one choice so far.
#[derive(Default)]
struct RepairProgress {
    text: String,
    calls: ToolCalls,
    /// Text that may be the start of a stop sequence.
    withheld: String,
    /// Engines send a token in each event.
    events_with_text: u64,
    /// In characters, where the next token starts.
    offset: usize,
    has_begun: bool,
}

fn items_mut<'a>(
    value: &'a mut Value,
    pointer: &str,
) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    let list = value.pointer_mut(pointer).and_then(Value::as_array_mut);
    list.into_iter().flatten()
}

impl Repairer {
    /// `None` if there is nothing to repair.
    pub fn of(repairs: Repairs) -> Option<Self> {
        (repairs != Repairs::default()).then_some(Self {
            repairs,
            choices: BTreeMap::new(),
            prompt_tokens: 0,
            is_over: false,
        })
    }

    pub(super) fn repairs(&self) -> &Repairs {
        &self.repairs
    }

    pub(super) fn repair(&mut self, answer: &mut Value) -> Result<(), ApiError> {
        let mut tokens_until_stop = None;
        for choice in items_mut(answer, "/choices") {
            let index = choice["index"].as_u64().unwrap_or(0);
            let progress = self.choices.entry(index).or_default();
            self.repairs.trim_alternatives(choice);
            if choice["text"].is_string() {
                self.repairs.repair_completion(choice, progress);
                continue;
            }
            // What was held back goes in the last event, which need not have a delta of its own.
            if choice["message"].is_null() && choice["delta"].is_null() {
                put(choice, "delta", json!({}));
            }
            if progress.cut_at_stop(choice, &self.repairs.stops) {
                tokens_until_stop = Some(progress.events_with_text);
            }
            self.repairs
                .repair_message(choice, progress)
                .map_err(misfit)?;
        }
        if let Some(tokens) = tokens_until_stop {
            let usage = json!({ "prompt_tokens": self.prompt_tokens, "completion_tokens": tokens });
            put(answer, "usage", usage);
            self.is_over = true;
        }
        Ok(())
    }
}

impl Repairs {
    /// Puts the vectors, which have been read from the answer, back in it in the order of their inputs.
    pub(super) fn embeddings(
        &self,
        mut answer: Value,
        vectors: Vec<Vec<f32>>,
    ) -> Result<Value, ApiError> {
        let mut data = Vec::new();
        for (index, vector) in vectors.into_iter().enumerate() {
            data.push(json!({ "object": "embedding", "index": index, "embedding": self.embedding(vector)? }));
        }
        put(&mut answer, "data", data);
        Ok(answer)
    }

    fn embedding(&self, mut vector: Vec<f32>) -> Result<Value, ApiError> {
        if let Some(count) = self.dimensions {
            if count > vector.len() {
                let message = format!(
                    "`dimensions` can be {} at most for this model",
                    vector.len()
                );
                return Err(ApiError::invalid(message).of_field("dimensions"));
            }
            vector.truncate(count);
            let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt();
            for number in &mut vector {
                *number /= length.max(f32::MIN_POSITIVE);
            }
        }
        if self.to_base64 {
            let bytes: Vec<_> = vector.iter().flat_map(|x| x.to_le_bytes()).collect();
            return Ok(STANDARD.encode(bytes).into());
        }
        Ok(vector.into())
    }

    fn trim_alternatives(&self, choice: &mut Value) {
        let Some(count) = self.top_logprobs else {
            return;
        };
        for token in items_mut(choice, "/logprobs/content") {
            if let Some(Value::Array(alternatives)) = token.get_mut("top_logprobs") {
                alternatives.truncate(count);
            }
        }
    }

    fn repair_completion(&self, choice: &mut Value, progress: &mut RepairProgress) {
        if choice["logprobs"]["content"].is_array() {
            let columns = progress.in_columns(items(&choice["logprobs"]["content"]));
            put(choice, "logprobs", columns);
        }
        if let Some(prompt) = self.echo.as_ref().filter(|_| !progress.has_begun) {
            put(choice, "text", format!("{prompt}{}", text(&choice["text"])));
        }
        progress.has_begun = true;
    }

    /// Calls are held back until the answer ends, since only then can they be checked.
    fn repair_message(
        &self,
        choice: &mut Value,
        progress: &mut RepairProgress,
    ) -> Result<(), String> {
        let finish_reason = text(&choice["finish_reason"]).to_owned();
        let is_streamed = choice["message"].is_null();
        let part = if is_streamed { "delta" } else { "message" };
        let Some(message) = choice.get_mut(part).and_then(Value::as_object_mut) else {
            return Ok(());
        };
        if self.calls.in_text.is_some() {
            progress.text += message.get("content").map_or("", text);
            message.insert("content".into(), Value::Null);
        }
        if let (Some(prefill), Some(Value::String(content))) =
            (&self.prefill, message.get_mut("content"))
            && let Some(rest) = content.strip_prefix(prefill.as_str())
        {
            *content = rest.into();
        }
        let pieces = message.shift_remove("tool_calls");
        progress
            .calls
            .absorb(&pieces.unwrap_or_default(), is_streamed);
        if is_streamed && finish_reason.is_empty() {
            return Ok(());
        }

        let is_cut = Finish::named(&finish_reason).is_some_and(|finish| finish != Finish::Whole);
        let calls = self
            .calls
            .settle(progress.calls.take(), &progress.text, is_cut)?;
        let Some(first) = calls.first() else {
            return Ok(());
        };
        let (name, value) = if self.calls.is_function_call {
            ("function_call", first.function())
        } else {
            let listed = calls.iter().enumerate().map(|(index, call)| {
                json!({ "index": index, "id": call.id, "type": "function", "function": call.function() })
            });
            ("tool_calls", listed.collect())
        };
        message.insert(name.into(), value);
        if !is_cut {
            put(choice, "finish_reason", name);
        }
        Ok(())
    }
}

impl RepairProgress {
    /// A chat lists its tokens, and a completion has a list for each of their properties.
    fn in_columns(&mut self, tokens: &[Value]) -> Value {
        let column = |name: &str| Vec::from_iter(tokens.iter().map(|token| token[name].clone()));
        let mut offsets = Vec::new();
        let mut alternatives = Vec::new();
        for token in tokens {
            offsets.push(self.offset);
            self.offset += text(&token["token"]).chars().count();
            let likeliest = items(&token["top_logprobs"]).iter().chain([token]);
            let by_text = likeliest.map(|one| (text(&one["token"]).into(), one["logprob"].clone()));
            alternatives.push(Map::from_iter(by_text));
        }
        json!({
            "tokens": column("token"),
            "token_logprobs": column("logprob"),
            "top_logprobs": alternatives,
            "text_offset": offsets,
        })
    }

    /// Returns whether a stop sequence has ended the choice. Its `stop_reason` then says which, as vLLM's does.
    fn cut_at_stop(&mut self, choice: &mut Value, stops: &[String]) -> bool {
        if stops.is_empty() {
            return false;
        }
        let delta = &choice["delta"];
        let kinds = ["content", "reasoning_content", "reasoning"];
        self.events_with_text += u64::from(kinds.iter().any(|kind| !text(&delta[kind]).is_empty()));
        self.withheld += text(&delta["content"]);
        let found = stops
            .iter()
            .filter_map(|stop| Some((self.withheld.find(stop)?, stop)))
            .min();
        let may_begin_one = |at: &usize| {
            stops
                .iter()
                .any(|stop| stop.starts_with(&self.withheld[*at..]))
        };
        let mut starts = self.withheld.char_indices().map(|(at, _)| at);
        let end = match found {
            Some((at, _)) => at,
            None if choice["finish_reason"].is_string() => self.withheld.len(),
            None => starts.find(may_begin_one).unwrap_or(self.withheld.len()),
        };
        let cleared: String = self.withheld.drain(..end).collect();
        if let Some(delta) = choice.get_mut("delta") {
            put(delta, "content", cleared);
        }
        if let Some((_, stop)) = found {
            put(choice, "finish_reason", "stop");
            put(choice, "stop_reason", stop.as_str());
        }
        found.is_some()
    }
}
