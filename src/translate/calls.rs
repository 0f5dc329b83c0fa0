//! The tool calls in an answer: gathering them from a stream, and holding them to what the request asked.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Schema, items, new_id, text};

#[derive(Clone, Debug, Default)]
pub(super) struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON.
    pub arguments: String,
}

#[derive(Default)]
pub(super) struct ToolCalls(BTreeMap<u64, ToolCall>);

impl ToolCalls {
    /// Takes the `tool_calls` of a whole message, or the pieces in one event.
    pub fn absorb(&mut self, calls: &Value) {
        for (position, piece) in (0..).zip(items(calls)) {
            let index = piece["index"].as_u64().unwrap_or(position);
            let call = self.0.entry(index).or_default();
            if call.id.is_empty() {
                call.id = text(&piece["id"]).into();
            }
            call.name += text(&piece["function"]["name"]);
            call.arguments += text(&piece["function"]["arguments"]);
        }
    }

    pub fn take(&mut self) -> Vec<ToolCall> {
        std::mem::take(&mut self.0).into_values().collect()
    }
}

impl ToolCall {
    pub fn function(&self) -> Value {
        json!({ "name": self.name, "arguments": self.arguments })
    }

    /// `None` for a call that was cut short.
    pub fn parsed_arguments(&self) -> Option<Value> {
        if self.arguments.trim().is_empty() {
            return Some(json!({}));
        }
        serde_json::from_str(&self.arguments).ok()
    }
}

/// How a forced call is written in an answer's text.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum CallInText {
    ArgumentsOf(String),
    NameAndArguments,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct CallRepairs {
    pub in_text: Option<CallInText>,
    pub is_required: bool,
    pub is_one: bool,
    /// The client expects the older `function_call`.
    pub is_function_call: bool,
    /// Of the strict functions, by name.
    pub schemas: BTreeMap<String, Value>,
}

impl CallRepairs {
    /// The calls that the client is to get, or what is wrong with them. An answer that was cut short says so itself.
    pub fn settle(
        &self,
        mut calls: Vec<ToolCall>,
        answer: &str,
        is_cut: bool,
    ) -> Result<Vec<ToolCall>, String> {
        let written = match &self.in_text {
            Some(CallInText::ArgumentsOf(name)) => Some((name.clone(), answer.trim().into())),
            Some(CallInText::NameAndArguments) => serde_json::from_str(answer)
                .ok()
                .map(|call: Value| (text(&call["name"]).into(), call["arguments"].to_string())),
            None => None,
        };
        calls.extend(written.map(|(name, arguments)| ToolCall {
            id: new_id("call_"),
            name,
            arguments,
        }));
        if self.is_one {
            calls.truncate(1);
        }
        if is_cut {
            return Ok(calls);
        }
        if self.is_required && calls.is_empty() {
            return Err("the model called no tool, though `tool_choice` requires one".into());
        }
        for call in &calls {
            let name = &call.name;
            let schema = self.schemas.get(name);
            if let Some(schema) = schema.or(self.in_text.as_ref().map(|_| &Value::Bool(true))) {
                check(call.parsed_arguments(), schema).map_err(|fault| {
                    format!("the model's call of {name} does not fit its `strict` schema: {fault}")
                })?;
            }
        }
        Ok(calls)
    }
}

/// A schema that cannot be compiled, such as one that refers to a file or a URL, checks nothing.
pub(super) fn check(value: Option<Value>, schema: &Value) -> Result<(), String> {
    Schema::compile(schema).map_or(Ok(()), |schema| schema.check(value))
}
