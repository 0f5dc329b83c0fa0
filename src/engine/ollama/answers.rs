//! Ollama's own answers, in OpenAI's API.

use std::io;

use axum::body::Body;
use futures_util::{TryStreamExt, stream};
use http_body_util::BodyDataStream;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use crate::engine::connection::EngineBody;
use crate::openai::Fields;
use crate::translate::{Api, content, items, new_id, text};

pub(super) struct Answers {
    api: Api,
    /// What each event repeats.
    head: Value,
    tells_usage: bool,
    has_begun: bool,
    calls_so_far: usize,
}

fn usage(line: &Value) -> Value {
    let [tokens_in, tokens_out] =
        ["prompt_eval_count", "eval_count"].map(|name| line[name].as_u64().unwrap_or(0));
    json!({ "prompt_tokens": tokens_in, "completion_tokens": tokens_out, "total_tokens": tokens_in.saturating_add(tokens_out) })
}

fn failure(words: &str) -> Value {
    json!({ "error": { "message": words } })
}

impl Answers {
    pub fn to(api: Api, asked: &Fields, model: &str) -> Self {
        let (prefix, object) = match api {
            Api::Chat if asked.has("stream") => ("chatcmpl-", "chat.completion.chunk"),
            Api::Chat => ("chatcmpl-", "chat.completion"),
            _ => ("cmpl-", "text_completion"),
        };
        Self {
            api,
            head: json!({
                "id": new_id(prefix), "object": object, "created": Timestamp::now().as_second(), "model": model,
                "system_fingerprint": "fp_ollama",
            }),
            tells_usage: asked.value("stream_options")["include_usage"] == true,
            has_begun: false,
            calls_so_far: 0,
        }
    }

    /// What cannot be read is passed on as an error, for the gateway to report.
    pub fn whole(mut self, json: &[u8]) -> Value {
        let answer = &match self.read(json) {
            Ok(answer) => answer,
            Err(fault) => return failure(&fault),
        };
        if self.api == Api::Embeddings {
            let item = |(index, vector)| json!({ "object": "embedding", "embedding": vector, "index": index });
            let data: Vec<_> = items(&answer["embeddings"])
                .iter()
                .enumerate()
                .map(item)
                .collect();
            let tokens = answer["prompt_eval_count"].as_u64().unwrap_or(0);
            let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
            return json!({ "object": "list", "data": data, "model": self.head["model"], "usage": usage });
        }
        let choice = self.choice(answer, "message");
        self.head["choices"] = json!([choice]);
        self.head["usage"] = usage(answer);
        self.head
    }

    pub fn stream(self, body: EngineBody) -> Body {
        let lines = StreamReader::new(BodyDataStream::new(body).map_err(io::Error::other)).lines();
        Body::from_stream(stream::try_unfold(
            (self, lines),
            async |(mut answers, mut lines)| {
                let Some(line) = lines.next_line().await? else {
                    return Ok::<_, io::Error>(None);
                };
                let events = answers.events(line.as_bytes());
                Ok(Some((events, (answers, lines))))
            },
        ))
    }

    fn read(&self, json: &[u8]) -> Result<Value, String> {
        let json = crate::openai::without_lone_surrogates(json).unwrap_or(json.to_vec().into());
        let unreadable = |_| {
            format!(
                "Ollama sent no JSON, but: {:.300}",
                String::from_utf8_lossy(&json)
            )
        };
        let line: Value = serde_json::from_slice(&json).map_err(unreadable)?;
        if let Some(error) = line.get("error") {
            return Err(error
                .as_str()
                .map_or_else(|| error.to_string(), String::from));
        }
        if self.api != Api::Embeddings {
            content::of_event(Api::OllamaChat, &json)?;
        }
        Ok(line)
    }

    fn events(&mut self, json: &[u8]) -> String {
        let line = &match self.read(json) {
            Ok(line) => line,
            Err(fault) => return format!("data: {}\n\n", failure(&fault)),
        };
        self.head["choices"] = json!([self.choice(line, "delta")]);
        let mut events = format!("data: {}\n\n", self.head);
        if line["done"] == true {
            if self.tells_usage {
                self.head["choices"] = json!([]);
                self.head["usage"] = usage(line);
                events += &format!("data: {}\n\n", self.head);
            }
            events += "data: [DONE]\n\n";
        }
        events
    }

    /// `part` is what a chat's text goes under.
    fn choice(&mut self, line: &Value, part: &str) -> Value {
        let mut choice = json!({ "index": 0 });
        if self.api == Api::Chat {
            choice[part] = self.message(&line["message"]);
        } else {
            choice["text"] = json!(text(&line["response"]));
        }
        if let Some(tokens) = line.get("logprobs") {
            choice["logprobs"] = json!({ "content": tokens });
        }
        choice["finish_reason"] = match text(&line["done_reason"]) {
            _ if line["done"] != true => Value::Null,
            "" | "stop" if self.calls_so_far > 0 => json!("tool_calls"),
            "" => json!("stop"),
            reason => json!(reason),
        };
        choice
    }

    fn message(&mut self, native: &Value) -> Value {
        let mut message = json!({ "content": text(&native["content"]) });
        if !std::mem::replace(&mut self.has_begun, true) {
            message["role"] = json!("assistant");
        }
        if let Some(thinking) = native.get("thinking") {
            message["reasoning"] = thinking.clone();
        }
        let mut calls = Vec::new();
        for call in items(&native["tool_calls"]) {
            let function = &call["function"];
            let arguments = match &function["arguments"] {
                Value::Null => "{}".into(),
                arguments => arguments.to_string(),
            };
            calls.push(json!({
                "index": self.calls_so_far,
                "id": call["id"].as_str().map_or_else(|| new_id("call_"), Into::into),
                "type": "function",
                "function": { "name": function["name"], "arguments": arguments },
            }));
            self.calls_so_far += 1;
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }
}
