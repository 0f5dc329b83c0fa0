//! Writing a response, and the events that build it.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::tools::{CUSTOM_INPUT, ClientTools};
use crate::openai::Fields;
use crate::translate::answer::{AnswerEnding, AnswerWriter, Piece, PieceKind};
use crate::translate::calls::ToolCall;
use crate::translate::new_id;

pub(super) struct ResponseWriter {
    pub tools: ClientTools,
    /// Without its output, until the end.
    response: Value,
    output: Vec<Value>,
    open: Option<OpenItem>,
    events_sent: u64,
}

/// The item that text is being added to.
struct OpenItem {
    kind: PieceKind,
    id: String,
    text: String,
    logprobs: Vec<Value>,
}

impl OpenItem {
    /// What its events are named after.
    fn part_type(&self) -> &'static str {
        match self.kind {
            PieceKind::Reasoning => "reasoning_text",
            PieceKind::Text => "output_text",
        }
    }

    fn part(&self) -> Value {
        let mut part = json!({ "type": self.part_type(), "text": self.text });
        if self.kind == PieceKind::Text {
            part["annotations"] = json!([]);
            part["logprobs"] = json!(self.logprobs);
        }
        part
    }

    fn item(&self, status: &str, content: &[Value]) -> Value {
        let mut item = match self.kind {
            PieceKind::Reasoning => json!({ "type": "reasoning", "summary": [] }),
            PieceKind::Text => json!({ "type": "message", "role": "assistant" }),
        };
        item["id"] = json!(self.id);
        item["status"] = json!(status);
        item["content"] = json!(content);
        item
    }
}

impl ResponseWriter {
    pub fn new(request: &Fields) -> Self {
        let mut response = json!({
            "id": new_id("resp_"),
            "object": "response",
            "created_at": Timestamp::now().as_second(),
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
            "store": false,
            "truncation": "disabled",
        });
        let repeated = [
            ("model", Value::Null),
            ("instructions", Value::Null),
            ("max_output_tokens", Value::Null),
            ("temperature", Value::Null),
            ("top_p", Value::Null),
            ("reasoning", Value::Null),
            ("metadata", json!({})),
            ("text", json!({ "format": { "type": "text" } })),
            ("tools", json!([])),
            ("tool_choice", json!("auto")),
            ("parallel_tool_calls", json!(true)),
        ];
        for (name, default) in repeated {
            response[name] = request
                .get::<Option<Value>>(name)
                .flatten()
                .unwrap_or(default);
        }
        Self {
            tools: ClientTools::new(),
            response,
            output: Vec::new(),
            open: None,
            events_sent: 0,
        }
    }

    fn emit(&mut self, name: &str, mut event: Value, events: &mut Vec<Value>) {
        event["type"] = json!(format!("response.{name}"));
        event["sequence_number"] = json!(self.events_sent);
        self.events_sent += 1;
        events.push(event);
    }

    /// For an event within the item that is next in the output.
    fn emit_within(&mut self, id: &str, name: &str, mut event: Value, events: &mut Vec<Value>) {
        event["item_id"] = json!(id);
        event["output_index"] = json!(self.output.len());
        event["content_index"] = json!(0);
        self.emit(name, event, events);
    }

    fn announce(&mut self, item: &Value, events: &mut Vec<Value>) {
        let event = json!({ "output_index": self.output.len(), "item": item });
        self.emit("output_item.added", event, events);
    }

    fn complete(&mut self, item: Value, events: &mut Vec<Value>) {
        let event = json!({ "output_index": self.output.len(), "item": item });
        self.emit("output_item.done", event, events);
        self.output.push(item);
    }

    fn open(&mut self, kind: PieceKind, events: &mut Vec<Value>) -> OpenItem {
        self.close("completed", events);
        let open = OpenItem {
            kind,
            id: new_id(if kind == PieceKind::Text {
                "msg_"
            } else {
                "rs_"
            }),
            text: String::new(),
            logprobs: Vec::new(),
        };
        self.announce(&open.item("in_progress", &[]), events);
        self.emit_within(
            &open.id,
            "content_part.added",
            json!({ "part": open.part() }),
            events,
        );
        open
    }

    fn close(&mut self, status: &str, events: &mut Vec<Value>) {
        let Some(open) = self.open.take() else { return };
        let whole = json!({ "text": open.text, "logprobs": open.logprobs });
        self.emit_within(
            &open.id,
            &format!("{}.done", open.part_type()),
            whole,
            events,
        );
        self.emit_within(
            &open.id,
            "content_part.done",
            json!({ "part": open.part() }),
            events,
        );
        self.complete(open.item(status, &[open.part()]), events);
    }

    fn write_call(&mut self, call: &ToolCall, is_answer_cut: bool, events: &mut Vec<Value>) {
        let tool = self.tools.get(&call.name);
        let arguments = call.whole_arguments(is_answer_cut);
        let (kind, field, input) = if tool.is_some_and(|tool| tool.is_custom) {
            // A call that was cut short is left out, since nothing in plain text would show that.
            let Some(arguments) = &arguments else { return };
            let input = &arguments[CUSTOM_INPUT];
            let input = input
                .as_str()
                .map_or_else(|| arguments.to_string(), String::from);
            ("custom_tool_call", "input", input)
        } else if arguments.is_some() && call.arguments.trim().is_empty() {
            ("function_call", "arguments", "{}".into())
        } else {
            ("function_call", "arguments", call.arguments.clone())
        };
        let id = new_id("fc_");
        let name = tool.map_or(&call.name, |tool| &tool.name).clone();
        let mut item = json!({
            "type": kind, "id": id, "call_id": call.id, "name": name, field: "", "status": "in_progress",
        });
        if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_ref()) {
            item["namespace"] = json!(namespace);
        }

        self.announce(&item, events);
        self.emit_within(
            &id,
            &format!("{kind}_{field}.delta"),
            json!({ "delta": input }),
            events,
        );
        self.emit_within(
            &id,
            &format!("{kind}_{field}.done"),
            json!({ "name": name, field: input }),
            events,
        );
        item[field] = json!(input);
        item["status"] = json!(status(arguments.is_none()));
        self.complete(item, events);
    }
}

fn status(is_cut: bool) -> &'static str {
    if is_cut { "incomplete" } else { "completed" }
}

impl AnswerWriter for ResponseWriter {
    fn begin(&mut self, events: &mut Vec<Value>) {
        for name in ["created", "in_progress"] {
            self.emit(name, json!({ "response": self.response }), events);
        }
    }

    fn write(&mut self, piece: Piece<'_>, events: &mut Vec<Value>) {
        let mut open = match self.open.take_if(|open| open.kind == piece.kind) {
            Some(open) => open,
            None => self.open(piece.kind, events),
        };
        open.text += piece.text;
        open.logprobs.extend_from_slice(piece.logprobs);
        let more = json!({ "delta": piece.text, "logprobs": piece.logprobs });
        self.emit_within(
            &open.id,
            &format!("{}.delta", open.part_type()),
            more,
            events,
        );
        self.open = Some(open);
    }

    fn end(&mut self, ending: &AnswerEnding, events: &mut Vec<Value>) -> Value {
        let status = status(ending.is_cut);
        self.close(status, events);
        for call in &ending.calls {
            self.write_call(call, ending.is_cut, events);
        }
        let mut response = self.response.take();
        response["status"] = json!(status);
        response["output"] = json!(self.output);
        response["usage"] = json!({
            "input_tokens": ending.tokens_in,
            "input_tokens_details": { "cached_tokens": ending.tokens_cached },
            "output_tokens": ending.tokens_out,
            "output_tokens_details": { "reasoning_tokens": ending.tokens_of_reasoning },
            "total_tokens": ending.tokens_in.saturating_add(ending.tokens_out),
        });
        if ending.is_cut {
            response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        self.emit(status, json!({ "response": response }), events);
        response
    }
}
