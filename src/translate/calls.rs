//! The tool calls in an answer: gathering them from a stream, and making them the calls that the request asked for.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{items, new_id, text};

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
    pub fn absorb(&mut self, calls: &Value, is_streamed: bool) {
        for (position, piece) in (0..).zip(items(calls)) {
            let index = piece["index"]
                .as_u64()
                .filter(|_| is_streamed)
                .unwrap_or(position);
            let call = self.0.entry(index).or_default();
            if call.id.is_empty() {
                call.id = text(&piece["id"]).into();
            }
            call.add_to_name(text(&piece["function"]["name"]));
            match &piece["function"]["arguments"] {
                Value::Null => {}
                Value::String(more) => call.arguments += more,
                object => call.arguments += &object.to_string(),
            }
        }
    }

    pub fn take(&mut self) -> Vec<ToolCall> {
        let mut calls: Vec<_> = std::mem::take(&mut self.0).into_values().collect();
        for call in calls.iter_mut().filter(|call| call.id.is_empty()) {
            call.id = new_id("call_");
        }
        calls
    }
}

impl ToolCall {
    /// A stream may split a name, or repeat all of it with each piece of the arguments.
    pub fn add_to_name(&mut self, piece: &str) {
        if self.name != piece {
            self.name += piece;
        }
    }
    pub fn function(&self) -> Value {
        json!({ "name": self.name, "arguments": self.arguments })
    }

    /// `None` unless they are a JSON object. Some engines write nothing for a function that has no parameters.
    pub fn parsed_arguments(&self) -> Option<Value> {
        if self.arguments.trim().is_empty() {
            return Some(json!({}));
        }
        serde_json::from_str(&self.arguments)
            .ok()
            .filter(Value::is_object)
    }

    /// The same, but `None` too if the answer may have been cut before they began.
    pub fn whole_arguments(&self, is_answer_cut: bool) -> Option<Value> {
        let may_be_missing = is_answer_cut && self.arguments.trim().is_empty();
        self.parsed_arguments().filter(|_| !may_be_missing)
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
    /// A strict function's call is held back, so that no client acts on it before it has been checked.
    pub is_held_back: bool,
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
        if self.is_required && calls.is_empty() && !is_cut {
            return Err("the model called no tool, though `tool_choice` requires one".into());
        }
        Ok(calls)
    }
}
