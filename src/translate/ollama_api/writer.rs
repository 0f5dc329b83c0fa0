//! Writing Ollama's answers, and the lines of its streams.

use std::time::Instant;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::translate::Api;
use crate::translate::answer::{AnswerEnding, AnswerWriter, Piece, PieceKind};

pub(super) struct LineWriter {
    api: Api,
    model: Value,
    whole: OllamaLine,
    asked_at: Instant,
    first_token_at: Option<Instant>,
}

/// What one line says. A whole answer is one line that says everything.
#[derive(Default)]
struct OllamaLine {
    thinking: String,
    text: String,
    logprobs: Vec<Value>,
    calls: Vec<Value>,
}

impl OllamaLine {
    fn add(&mut self, piece: &Piece<'_>) {
        match piece.kind {
            PieceKind::Reasoning => self.thinking += piece.text,
            PieceKind::Text => self.text += piece.text,
        }
        self.logprobs.extend_from_slice(piece.logprobs);
    }
}

impl LineWriter {
    pub fn new(api: Api, model: Value) -> Self {
        Self {
            api,
            model,
            whole: OllamaLine::default(),
            asked_at: Instant::now(),
            first_token_at: None,
        }
    }

    fn json(&self, line: &OllamaLine) -> Value {
        let mut json = json!({ "model": self.model, "created_at": Timestamp::now() });
        let message = if self.api == Api::OllamaChat {
            json["message"] = json!({ "role": "assistant", "content": line.text });
            &mut json["message"]
        } else {
            json["response"] = json!(line.text);
            &mut json
        };
        if !line.thinking.is_empty() {
            message["thinking"] = json!(line.thinking);
        }
        if !line.calls.is_empty() {
            message["tool_calls"] = json!(line.calls);
        }
        if !line.logprobs.is_empty() {
            json["logprobs"] = json!(line.logprobs);
        }
        json["done"] = json!(false);
        json
    }

    /// The durations are in nanoseconds, as the gateway saw them. Only a stream shows when the prompt was done.
    fn last_json(&self, line: &OllamaLine, ending: &AnswerEnding, is_streamed: bool) -> Value {
        let total = self.asked_at.elapsed().as_nanos() as u64;
        let mut json = self.json(line);
        json["done"] = json!(true);
        json["done_reason"] = json!(if ending.is_cut { "length" } else { "stop" });
        json["total_duration"] = json!(total);
        json["prompt_eval_count"] = json!(ending.tokens_in);
        json["eval_count"] = json!(ending.tokens_out);
        let writing = match self.first_token_at.filter(|_| is_streamed) {
            Some(first) => (first.elapsed().as_nanos() as u64).min(total),
            None => total,
        };
        json["prompt_eval_duration"] = json!(total - writing);
        json["eval_duration"] = json!(writing);
        json
    }
}

impl AnswerWriter for LineWriter {
    fn write(&mut self, piece: Piece<'_>, events: &mut Vec<Value>) {
        self.first_token_at.get_or_insert_with(Instant::now);
        self.whole.add(&piece);
        let mut line = OllamaLine::default();
        line.add(&piece);
        events.push(self.json(&line));
    }

    fn end(&mut self, ending: &AnswerEnding, events: &mut Vec<Value>) -> Value {
        match self.api {
            Api::OllamaEmbeddings => return json!({ "embedding": ending.embeddings.first() }),
            Api::OllamaEmbed => {
                return json!({
                    "model": self.model,
                    "embeddings": ending.embeddings,
                    "total_duration": self.asked_at.elapsed().as_nanos() as u64,
                    "prompt_eval_count": ending.tokens_in,
                });
            }
            _ => {}
        }
        for (index, call) in ending.calls.iter().enumerate() {
            if let Some(arguments) = call.whole_arguments(ending.is_cut) {
                let function = json!({ "index": index, "name": call.name, "arguments": arguments });
                self.whole
                    .calls
                    .push(json!({ "id": call.id, "function": function }));
            }
        }
        if !self.whole.calls.is_empty() {
            events.push(self.json(&OllamaLine {
                calls: self.whole.calls.clone(),
                ..OllamaLine::default()
            }));
        }
        events.push(self.last_json(&OllamaLine::default(), ending, true));
        self.last_json(&self.whole, ending, false)
    }
}
