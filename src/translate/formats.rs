//! Holding an answer to a JSON schema: the rules for `response_format` and for Ollama's `format`.

use serde_json::{Value, json};

use super::promises::AnswerFormat;
use super::schema::{self, grammar};
use super::tools::append;
use super::{Api, Request, Schema, items, put, text};

/// For the docs.
pub(crate) const FOR_LLAMA_CPP: &str = "The schema is rewritten for the engine's grammar, its descriptions go in the prompt, and the answer is checked";
pub(super) const OLLAMA_FORMATS: &str = "it must be \"json\" or a schema";

/// What an engine makes of a schema.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grammar {
    /// llama.cpp's, for which a schema is rewritten.
    LlamaCpp,
    /// It takes schemas as they are.
    Complete,
}

/// Shows the model a schema's descriptions, and has the answer checked where the engine alone cannot be trusted.
///
/// Returns the schema to give the engine, which is empty if any JSON will do. `None` if no JSON is asked for.
pub(crate) fn prepare(request: &mut Request, grammar: Grammar) -> Option<Value> {
    let Some(format) = AnswerFormat::of(request.api, &request.fields) else {
        check_is_plain_text(request, grammar);
        return None;
    };
    // The schema of a forced call is made from the request's tools, which have been described already.
    let is_for_call = request.repairs.calls.in_text.is_some();
    let enforceable = match grammar {
        Grammar::LlamaCpp => for_llama_cpp(&format.schema),
        Grammar::Complete => {
            schema::check_enforceable(&format.schema).map(|()| format.schema.clone())
        }
    };
    let for_engine = match enforceable {
        Ok(schema) => schema,
        Err(reason) => {
            request.fields.remove(format.field);
            request.refuse_part_of(if is_for_call { "tools" } else { format.field }, reason);
            return None;
        }
    };
    if !is_for_call {
        describe(request, &format);
        if request.promises.text.is_none() {
            let doubtful = Schema::of_doubtful_keywords(&format.schema);
            request.promises.text = doubtful.or_else(|| Schema::compile(&json!({})).ok());
        }
    }
    Some(for_engine)
}

/// For a schema on a route of llama.cpp's own.
pub(crate) fn for_llama_cpp(schema: &Value) -> Result<Value, String> {
    schema::check_enforceable(schema).and_then(|()| grammar::for_answer(schema))
}

fn check_is_plain_text(request: &mut Request, grammar: Grammar) {
    if matches!(request.api, Api::OllamaChat | Api::OllamaGenerate) {
        if request.asks_for("format") {
            request.refuse("format", OLLAMA_FORMATS);
        }
        return;
    }
    let kind = request.fields.value("response_format")["type"].clone();
    let is_vllms_own = kind == "structural_tag" && grammar == Grammar::Complete;
    if request.asks_for("response_format") && kind != "text" && !is_vllms_own {
        request.refuse(
            "response_format",
            "its `type` must be text, json_object or json_schema",
        );
    }
}

/// The rule for `response_format`, where the engine reads that field.
pub(crate) fn response_format(request: &mut Request, grammar: Grammar) {
    let Some(schema) = prepare(request, grammar) else {
        return;
    };
    let mut format = request.fields.value("response_format");
    if grammar == Grammar::Complete && format["json_schema"]["schema"] == schema {
        return;
    }
    if schema != json!({}) {
        format =
            json!({ "type": "json_schema", "json_schema": { "name": "answer", "schema": schema } });
    } else if grammar == Grammar::LlamaCpp {
        // It takes an empty schema for none.
        format = json!({ "type": "json_object", "schema": { "type": "object" } });
    }
    request.fields.set("response_format", &format);
}

/// A grammar only limits the tokens. To follow a description, the model has to read it, as OpenAI's do.
fn describe(request: &mut Request, format: &AnswerFormat) {
    if format.description.is_none() && !schema::has_keyword(&format.schema, "description") {
        return;
    }
    let purpose = format.description.as_ref().map(|text| format!("{text}\n"));
    let instruction = format!(
        "{}Answer with JSON that fits this schema:\n{}",
        purpose.unwrap_or_default(),
        format.schema
    );
    let fields = &mut request.fields;
    match request.api {
        Api::Chat | Api::OllamaChat => {
            let mut messages: Vec<Value> = fields.get("messages").unwrap_or_default();
            // A system message of ours would displace the template's default one.
            let is_system =
                |message: &Value| ["system", "developer"].contains(&text(&message["role"]));
            let system = messages.first().is_some_and(is_system).then_some(0);
            let position = system.or(messages
                .iter()
                .rposition(|message| message["role"] == "user"));
            match position {
                Some(position) => append(&mut messages[position], &instruction),
                None => messages.insert(0, json!({ "role": "system", "content": instruction })),
            }
            fields.set("messages", &messages);
        }
        Api::OllamaGenerate if request.abilities.chats && !fields.has("raw") => {
            let has_system = !text(&fields.value("system")).is_empty();
            let name = if has_system { "system" } else { "prompt" };
            fields.set(
                name,
                &format!("{}\n\n{instruction}", text(&fields.value(name))),
            );
        }
        // A completion's prompt is the client's alone.
        _ => {}
    }
}

/// llama.cpp makes a grammar from the tools that a model may call too, and fails on the same schemas.
pub(crate) fn rewrite_offered_tools(request: &mut Request) {
    let mut tools = items(&request.fields.value("tools")).to_vec();
    let mut is_changed = false;
    for function in tools.iter_mut().filter_map(|tool| tool.get_mut("function")) {
        match grammar::for_offered_tool(&function["parameters"]) {
            Ok(rewritten) if rewritten == function["parameters"] => {}
            Ok(rewritten) => {
                put(function, "parameters", rewritten);
                is_changed = true;
            }
            Err(reason) => request.refuse_part_of("tools", reason),
        }
    }
    if is_changed {
        request.fields.set("tools", &tools);
    }
}

/// For a schema in a field of the engine's own.
pub(crate) fn check_enforceable(request: &mut Request, field: &str, schema: &Value) {
    if let Err(reason) = schema::check_enforceable(schema) {
        request.refuse(field, reason);
    }
}
