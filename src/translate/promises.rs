//! What a request's API promises of its answer, such as that it fits a `strict` schema.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Api, Request, Schema, items, text};
use crate::openai::Fields;

#[derive(Default)]
pub(crate) struct Promises {
    /// What the answer's text must fit, unless it calls a tool.
    pub(super) text: Option<Schema>,
    /// What each function's arguments must fit, by its name.
    pub(super) calls: BTreeMap<String, Schema>,
    pub(super) offers_tools: bool,
    /// The functions that cannot be called without arguments.
    pub(super) with_required_arguments: BTreeSet<String>,
    /// How many inputs are to get a vector.
    pub(super) inputs: usize,
}

/// The JSON that a request asks for.
pub(super) struct AnswerFormat {
    pub field: &'static str,
    /// It is empty if any JSON will do.
    pub schema: Value,
    pub description: Option<String>,
    pub is_promised: bool,
    /// Whether it is said to have a schema, and none is in its place.
    lacks_schema: bool,
}

impl AnswerFormat {
    pub fn of(api: Api, fields: &Fields) -> Option<Self> {
        let (field, mut format) = match api {
            Api::Chat | Api::Completions => ("response_format", fields.value("response_format")),
            Api::Responses => ("text", fields.value("text")["format"].clone()),
            Api::Messages if fields.has("output_format") => {
                ("output_format", fields.value("output_format"))
            }
            Api::Messages => (
                "output_config",
                fields.value("output_config")["format"].clone(),
            ),
            Api::OllamaChat | Api::OllamaGenerate => match fields.value("format") {
                Value::Object(schema) => {
                    ("format", json!({ "type": "json_schema", "schema": schema }))
                }
                kind if kind == "json" => ("format", json!({ "type": "json_object" })),
                _ => return None,
            },
            _ => return None,
        };
        let is_any_json = match text(&format["type"]) {
            "json_object" => true,
            "json_schema" => false,
            _ => return None,
        };
        if format["json_schema"].is_object() {
            format = format["json_schema"].take();
        }
        let is_always_strict = !matches!(api, Api::Chat | Api::Completions | Api::Responses);
        Some(Self {
            field,
            description: format["description"].as_str().map(String::from),
            lacks_schema: !format["schema"].is_object() && (!is_any_json || api == Api::Messages),
            is_promised: is_any_json || is_always_strict || format["strict"] == true,
            schema: Some(format["schema"].take())
                .filter(Value::is_object)
                .unwrap_or(json!({})),
        })
    }
}

impl Request {
    /// Notes what the request's API promises, and refuses a promise that could not be checked.
    pub(super) fn note_promises(&mut self) {
        self.promises = Promises {
            inputs: count_inputs(&self.fields),
            ..Promises::default()
        };
        match AnswerFormat::of(self.api, &self.fields) {
            Some(format) if format.lacks_schema => self.refuse(
                format.field,
                "its JSON schema must be an object, under `schema`",
            ),
            Some(format) if format.is_promised => {
                self.promises.text = self.compile(format.field, &format.schema)
            }
            _ => {}
        }
        for field in ["tools", "functions"] {
            self.promises.offers_tools |= self.fields.has(field);
            for tool in items(&self.fields.value(field)) {
                let function = tool.get("function").unwrap_or(tool);
                let parameters = function.get("parameters").or(function.get("input_schema"));
                if parameters.is_some_and(|schema| !items(&schema["required"]).is_empty()) {
                    self.promises
                        .with_required_arguments
                        .insert(text(&function["name"]).into());
                }
                if function["strict"] == true
                    && let Some(parameters) = parameters.filter(|schema| schema.is_object())
                    && let Some(schema) = self.compile(field, parameters)
                {
                    self.promises
                        .calls
                        .insert(text(&function["name"]).into(), schema);
                }
            }
        }
    }

    fn compile(&mut self, field: &str, schema: &Value) -> Option<Schema> {
        Schema::compile(schema)
            .map_err(|reason| self.refuse_part_of(field, reason))
            .ok()
    }
}

/// A list of numbers is one input, in tokens.
fn count_inputs(fields: &Fields) -> usize {
    let listed = fields
        .raw("input")
        .and_then(|input| input.strip_prefix(b"["));
    match listed.map(<[u8]>::trim_ascii_start) {
        None | Some([b'0'..=b'9', ..]) => 1,
        Some(_) => fields
            .get::<Vec<IgnoredAny>>("input")
            .map_or(1, |all| all.len()),
    }
}
