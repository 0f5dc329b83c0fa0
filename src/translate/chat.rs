//! Building a chat's request from the parts of another API's.

use serde_json::{Value, json};

use super::{Request, items, put, text};
use crate::openai::Fields;

pub(super) fn text_part(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

pub(super) fn image_part(url: &str) -> Value {
    json!({ "type": "image_url", "image_url": { "url": url } })
}

pub(super) fn strict_format(schema: &Value) -> Value {
    json!({ "type": "json_schema", "json_schema": { "name": "answer", "schema": schema, "strict": true } })
}

/// The other APIs always tell it.
pub(super) fn ask_for_usage(fields: &mut Fields) {
    if fields.has("stream") {
        fields.set("stream_options", &json!({ "include_usage": true }));
    }
}

/// The other APIs have room for one answer.
pub(super) fn refuse_several_choices(request: &mut Request) {
    if request.asks_for("n") {
        request.refuse("n", "this API has one answer for each request");
    }
}

/// Refuses content that would be read as none.
pub(super) fn check_content(content: &Value, field: &str, request: &mut Request) {
    let is_part = |part: &Value| part.is_object() && part.get("text").is_none_or(Value::is_string);
    let is_list = content.is_array() && items(content).iter().all(is_part);
    if !(is_list || content.is_string() || content.is_null()) {
        request.refuse_part_of(
            field,
            "content must be a string or a list of parts, and a part's `text` a string",
        );
    }
}

/// Whether the last message is the start of an answer, in an API that carries on from one.
pub(super) fn ends_with_prefill(messages: &[Value]) -> bool {
    messages
        .last()
        .is_some_and(|last| last["role"] == "assistant" && last["tool_calls"].is_null())
}

/// Plain text is given as a string, which every template takes.
fn content(parts: Vec<Value>) -> Value {
    if parts.iter().any(|part| part["type"] != "text") {
        return parts.into();
    }
    let texts: Vec<_> = parts.iter().map(|part| text(&part["text"])).collect();
    texts.join("\n").into()
}

#[derive(Default)]
pub(super) struct Conversation {
    /// Templates take one system text, at the start.
    opening: Vec<Value>,
    messages: Vec<Value>,
    /// It belongs to the assistant's next message.
    reasoning: String,
}

impl Conversation {
    pub fn add(&mut self, role: &str, parts: Vec<Value>) {
        let role = if role == "developer" { "system" } else { role };
        if role == "system" && self.messages.is_empty() {
            return self.opening.extend(parts);
        }
        let mut message = json!({ "role": role, "content": content(parts) });
        let reasoning = std::mem::take(&mut self.reasoning);
        if role == "assistant" && !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        self.messages.push(message);
    }

    pub fn add_reasoning(&mut self, text: &str) {
        self.reasoning += text;
    }

    /// It joins the assistant's message, if that is the last.
    pub fn add_call(&mut self, id: &Value, name: &str, arguments: &str) {
        if self
            .messages
            .last()
            .is_none_or(|last| last["role"] != "assistant")
        {
            self.add("assistant", Vec::new());
        }
        let call = json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
        let Some(message) = self.messages.last_mut() else {
            return;
        };
        match message.get_mut("tool_calls") {
            Some(Value::Array(calls)) => calls.push(call),
            _ => put(message, "tool_calls", json!([call])),
        }
    }

    pub fn add_result(&mut self, id: &Value, parts: Vec<Value>) {
        let message = json!({ "role": "tool", "tool_call_id": id, "content": content(parts) });
        self.messages.push(message);
    }

    pub fn into_messages(mut self) -> Vec<Value> {
        if !self.opening.is_empty() {
            let system = json!({ "role": "system", "content": content(self.opening) });
            self.messages.insert(0, system);
        }
        self.messages
    }
}
