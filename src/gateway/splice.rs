//! Fitting a second stream onto the part of the first that the client already has.
//!
//! An answer is a few texts that grow: each choice's content, its reasoning, and each tool call's name and arguments.
//! A replay must repeat every one of them exactly before anything new is let through.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::failures::broken;
use super::meter::TokenUsage;
use super::sse::{self, Dialect, Splitter};
use crate::openai::ApiError;

/// A choice's index, and a path within it.
type TextChannel = (u64, String);

#[derive(Debug, Default)]
pub(super) struct Splice {
    /// What names the answer: its id, time, model and kind.
    identity: Map<String, Value>,
    /// What the client has of each text, and the new stream has yet to repeat.
    owed: BTreeMap<TextChannel, String>,
    /// Choices, and tool calls, whose opening event the client has.
    opened: BTreeSet<TextChannel>,
    finished: BTreeSet<u64>,
    /// For a continuation: the tokens of the answer that the new request counts as prompt.
    carried: Option<u64>,
}

/// Every growing text in one choice of one event.
fn texts(choice: &mut Value) -> Vec<(String, &mut String)> {
    fn walk<'a>(path: String, value: &'a mut Value, found: &mut Vec<(String, &'a mut String)>) {
        match value {
            Value::String(text) => found.push((path, text)),
            Value::Array(items) => items
                .iter_mut()
                .for_each(|item| walk(format!("{path}.{}", item["index"]), item, found)),
            Value::Object(fields) => {
                let growing = fields
                    .iter_mut()
                    .filter(|(name, _)| !["role", "id", "type"].contains(&name.as_str()));
                for (name, value) in growing {
                    walk(format!("{path}.{name}"), value, found);
                }
            }
            _ => {}
        }
    }
    let mut found = Vec::new();
    let parts = choice
        .as_object_mut()
        .into_iter()
        .flatten()
        .filter(|(name, _)| ["delta", "text"].contains(&name.as_str()));
    for (name, value) in parts {
        walk(name.clone(), value, &mut found);
    }
    found
}

fn tool_calls(choice: &mut Value) -> impl Iterator<Item = &mut Value> {
    choice
        .pointer_mut("/delta/tool_calls")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
}

fn index(choice: &Value) -> u64 {
    choice["index"].as_u64().unwrap_or(0)
}

fn finishes(choice: &Value) -> bool {
    choice["finish_reason"]
        .as_str()
        .is_some_and(|reason| !reason.is_empty())
}

fn diverged() -> ApiError {
    broken("the answer broke off, and a replay did not repeat what had been sent")
}

impl Splice {
    pub fn after(sent: &[u8]) -> Self {
        let mut splice = Self::default();
        let mut splitter = Splitter::default();
        splitter.push(Bytes::copy_from_slice(sent));
        while let Some(event) = splitter.next(Dialect::Chat) {
            let Ok(Value::Object(mut event)) = serde_json::from_slice(sse::data(&event)) else {
                continue;
            };
            for choice in event
                .get_mut("choices")
                .and_then(Value::as_array_mut)
                .into_iter()
                .flatten()
            {
                let index = index(choice);
                splice.opened.insert((index, String::new()));
                splice
                    .opened
                    .extend(tool_calls(choice).map(|call| (index, call["index"].to_string())));
                splice.finished.extend(finishes(choice).then_some(index));
                for (path, text) in texts(choice)
                    .into_iter()
                    .filter(|(_, text)| !text.is_empty())
                {
                    splice.owed.entry((index, path)).or_default().push_str(text);
                }
            }
            if splice.identity.is_empty() {
                event.retain(|name, _| {
                    ["id", "object", "created", "model"].contains(&name.as_str())
                });
                splice.identity = event;
            }
        }
        splice
    }

    /// The answer so far, if it is one unfinished piece of plain text.
    pub fn plain_text(&self) -> Option<String> {
        let plain = self
            .owed
            .keys()
            .all(|(index, path)| *index == 0 && ["delta.content", "text"].contains(&path.as_str()));
        (plain && self.finished.is_empty())
            .then(|| self.owed.values().map(String::as_str).collect())
    }

    /// Expects a stream that starts after the first `bytes` of the text, which are `tokens` long.
    pub fn continue_from(&mut self, bytes: usize, tokens: u64) {
        for text in self.owed.values_mut() {
            text.drain(..bytes.min(text.len()));
        }
        self.carried = Some(tokens);
    }

    /// What the client is to get of one event of the new stream, which may be nothing.
    pub fn fit(&mut self, event: &[u8]) -> Result<Bytes, ApiError> {
        let Some(mut event) = sse::json(event)? else {
            return Ok(Bytes::new());
        };
        event.extend(self.identity.clone());
        let mut choices = Vec::new();
        for mut choice in event
            .get_mut("choices")
            .and_then(Value::as_array_mut)
            .map(std::mem::take)
            .unwrap_or_default()
        {
            if choice.is_object() && self.fit_choice(&mut choice)? {
                choices.push(choice);
            }
        }
        if choices.is_empty() && event.get("usage").is_none_or(Value::is_null) {
            return Ok(Bytes::new());
        }
        event.insert("choices".into(), choices.into());
        if let Some(carried) = self.carried {
            // These describe the second request, and would not add up for the first.
            event.shift_remove("timings");
            if let Some(usage) = event.get_mut("usage").filter(|usage| usage.is_object()) {
                let count = |name: &str| usage[name].as_u64().unwrap_or(0);
                let tokens_in = count("prompt_tokens").saturating_sub(carried);
                let tokens_out = count("completion_tokens").saturating_add(carried);
                *usage = usage_json(TokenUsage {
                    tokens_in,
                    tokens_out,
                });
            }
        }
        Ok(sse::event(&event.into()))
    }

    /// Strips from a choice what the client has, and says whether anything is left to send.
    fn fit_choice(&mut self, choice: &mut Value) -> Result<bool, ApiError> {
        let index = index(choice);
        let finishes = finishes(choice);
        let exact = self.carried.is_none();
        let mut repeats = false;
        let mut adds = false;
        for (path, text) in texts(choice) {
            if let Some(owed) = self.owed.get_mut(&(index, path)) {
                let shared: usize = owed
                    .chars()
                    .zip(text.chars())
                    .take_while(|(a, b)| a == b)
                    .map(|(a, _)| a.len_utf8())
                    .sum();
                owed.drain(..shared);
                text.drain(..shared);
                repeats |= shared > 0;
            }
            adds |= !text.is_empty();
        }
        let behind = self
            .owed
            .iter()
            .any(|((of, _), owed)| *of == index && !owed.is_empty());
        let has_logprobs = !choice["logprobs"].is_null();
        let was_finished = self.finished.contains(&index);
        // A continuation owes only whitespace, and may do without it.
        if (behind && (adds || finishes) && exact)
            || (adds && (was_finished || (repeats && has_logprobs)))
        {
            return Err(diverged());
        }
        if adds && !exact {
            self.owed.clear();
        }
        if repeats && has_logprobs {
            choice["logprobs"] = Value::Null;
        }
        let mut opens = self.opened.insert((index, String::new()));
        if !opens && let Some(delta) = choice.get_mut("delta").and_then(Value::as_object_mut) {
            delta.shift_remove("role");
        }
        for call in tool_calls(choice) {
            let new = self.opened.insert((index, call["index"].to_string()));
            opens |= new;
            if !new && let Some(call) = call.as_object_mut() {
                call.retain(|name, _| name != "id" && name != "type");
            }
        }
        Ok(!was_finished && (adds || finishes || opens || (has_logprobs && !repeats && !behind)))
    }

    /// The end of an answer that has reached its limit of tokens.
    pub fn closing_events(&self, dialect: Dialect, usage: Option<TokenUsage>) -> Bytes {
        let event = |more: Value| {
            sse::event(
                &self
                    .identity
                    .clone()
                    .into_iter()
                    .chain(more.as_object().cloned().into_iter().flatten())
                    .collect(),
            )
        };
        let mut choice = if dialect == Dialect::Chat {
            json!({ "delta": {} })
        } else {
            json!({ "text": "" })
        };
        (choice["index"], choice["finish_reason"]) = (0.into(), "length".into());
        let usage = usage
            .map(|usage| event(json!({ "choices": [], "usage": usage_json(usage) })))
            .unwrap_or_default();
        [
            &event(json!({ "choices": [choice] }))[..],
            &usage,
            sse::DONE,
        ]
        .concat()
        .into()
    }
}

fn usage_json(
    TokenUsage {
        tokens_in,
        tokens_out,
    }: TokenUsage,
) -> Value {
    json!({ "prompt_tokens": tokens_in, "completion_tokens": tokens_out, "total_tokens": tokens_in.saturating_add(tokens_out) })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn chunk(id: &str, choice: Value) -> Bytes {
        sse::event(&json!({ "id": id, "choices": [choice] }))
    }

    fn content(id: &str, text: &str) -> Bytes {
        chunk(
            id,
            json!({ "index": 0, "delta": { "role": "assistant", "content": text } }),
        )
    }

    fn fit(splice: &mut Splice, event: &[u8]) -> Result<Value, ApiError> {
        splice
            .fit(event)
            .map(|event| serde_json::from_slice(sse::data(&event)).unwrap_or_default())
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_replay_cut_into_other_pieces_gives_each_character_once(text in "[ab é\n]{1,30}", cut in 0..30usize, size in 1..7usize) {
            let characters: Vec<_> = text.chars().collect();
            let mut received: String = characters.iter().take(cut).collect();
            let mut splice = Splice::after(&content("first", &received));
            for piece in characters.chunks(size) {
                let event = fit(&mut splice, &content("second", &String::from_iter(piece))).unwrap();
                prop_assert!(event.is_null() || (event["id"] == "first" && event["choices"][0]["delta"]["role"].is_null()));
                received += event["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
            }
            prop_assert_eq!(received, text);
        }
    }

    #[test]
    fn a_replay_that_differs_or_stops_short_is_an_error() {
        assert!(
            fit(
                &mut Splice::after(&content("1", "abc")),
                &content("2", "abX")
            )
            .is_err()
        );
        let stop = chunk(
            "2",
            json!({ "index": 0, "delta": { "content": "ab" }, "finish_reason": "stop" }),
        );
        assert!(fit(&mut Splice::after(&content("1", "abc")), &stop).is_err());
        let thought = chunk(
            "1",
            json!({ "index": 0, "delta": { "reasoning_content": "hm" } }),
        );
        assert!(fit(&mut Splice::after(&thought), &content("2", "answer")).is_err());
    }

    #[test]
    fn a_tool_call_keeps_its_id_and_gets_only_its_missing_arguments() {
        let call = |id, arguments| {
            let call = json!({ "index": 0, "id": id, "type": "function", "function": { "name": "f", "arguments": arguments } });
            chunk(id, json!({ "index": 0, "delta": { "tool_calls": [call] } }))
        };
        let mut splice = Splice::after(&call("1", "{\"a\""));
        assert_eq!(splice.plain_text(), None);
        let rest = fit(&mut splice, &call("2", "{\"a\":1}")).unwrap();
        assert_eq!(
            rest["choices"][0]["delta"]["tool_calls"],
            json!([{ "index": 0, "function": { "name": "", "arguments": ":1}" } }])
        );
    }

    #[test]
    fn a_choice_that_had_finished_is_not_finished_twice() {
        let done = |id| {
            chunk(
                id,
                json!({ "index": 1, "delta": { "content": "x" }, "finish_reason": "stop" }),
            )
        };
        let mut splice = Splice::after(&[done("1"), content("1", "a")].concat());
        assert_eq!(fit(&mut splice, &done("2")).unwrap(), Value::Null);
        assert_eq!(
            fit(&mut splice, &content("2", "ab")).unwrap()["choices"][0]["delta"]["content"],
            "b"
        );
    }

    #[test]
    fn logprobs_are_never_split() {
        let scored = |text| {
            chunk(
                "1",
                json!({ "index": 0, "delta": { "content": text }, "logprobs": { "content": [] } }),
            )
        };
        assert!(fit(&mut Splice::after(&scored("a")), &scored("ab")).is_err());
    }

    #[test]
    fn a_continuation_repeats_no_whitespace_and_reports_the_first_requests_usage() {
        let mut splice = Splice::after(&content("1", "one\n\n"));
        splice.continue_from(3, 5);
        assert_eq!(
            fit(&mut splice, &content("2", "\n\ntwo")).unwrap()["choices"][0]["delta"]["content"],
            "two"
        );
        let usage = sse::event(
            &json!({ "choices": [], "usage": { "prompt_tokens": 25, "completion_tokens": 2 } }),
        );
        assert_eq!(
            fit(&mut splice, &usage).unwrap()["usage"],
            json!({ "prompt_tokens": 20, "completion_tokens": 7, "total_tokens": 27 })
        );
    }

    #[test]
    fn events_withstand_damage() {
        let call = json!({ "index": 0, "function": { "arguments": "é" } });
        let choice = json!({ "index": 0, "delta": { "content": "é", "tool_calls": [call] }, "finish_reason": "stop" });
        let sent = sse::event(
            &json!({ "choices": [choice], "usage": { "prompt_tokens": 3 }, "done": true }),
        );
        crate::testing::withstands_damage(
            &[
                str::from_utf8(&sent).unwrap(),
                "data: {\"error\":{\"message\":1}}\n\n",
            ],
            |text| {
                let event = text.as_bytes();
                TokenUsage::default().note(event);
                let finishes =
                    [Dialect::Chat, Dialect::Ollama].map(|dialect| dialect.finishes(event));
                (
                    finishes,
                    sse::failure(event),
                    Splice::after(event).fit(&sent),
                    Splice::after(&sent).fit(event),
                )
            },
        );
    }
}
