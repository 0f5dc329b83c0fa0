//! OpenAI's Responses API, translated to a chat.

mod tools;
mod writer;

use serde_json::{Value, json};

use self::writer::ResponseWriter;
use super::chat::{self, Conversation};
use super::{AnswerTranslator, Api, Request, Rule, items, text};

pub(super) const RULES: &[Rule] = &[Rule::pass(&[
    "input",
    "instructions",
    "max_output_tokens",
    "temperature",
    "top_p",
    "text",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "include",
    "top_logprobs",
])];

/// They mean nothing to a chat, or something else.
const OWN_FIELDS: [&str; 11] = [
    "previous_response_id",
    "conversation",
    "prompt",
    "background",
    "context_management",
    "max_tool_calls",
    "metadata",
    "service_tier",
    "store",
    "stream_options",
    "truncation",
];

pub(super) fn translate(request: &mut Request) -> AnswerTranslator {
    let mut writer = ResponseWriter::new(&request.fields);
    request.api = Api::Chat;
    for name in OWN_FIELDS {
        request.fields.remove(name);
    }
    chat::refuse_several_choices(request);
    if request.fields.has("messages") {
        request.refuse("messages", "this API takes them as `input`");
    }
    let settings = request.fields.value("text");
    if settings.get("type").is_some() || settings.get("schema").is_some() {
        request.refuse("text", "an answer's format goes under `text.format`");
    }
    let messages = messages(request);
    writer.tools = tools::translate(request);

    let fields = &mut request.fields;
    fields.set("messages", &messages);
    fields.rename("max_output_tokens", "max_tokens");
    let format = fields.take("text").unwrap_or_default()["format"].clone();
    match text(&format["type"]) {
        "json_schema" => fields.set(
            "response_format",
            &json!({ "type": "json_schema", "json_schema": format }),
        ),
        "text" => {}
        _ if format.is_null() => {}
        _ => fields.set("response_format", &format),
    }
    if let Some(effort) = fields.take("reasoning").unwrap_or_default()["effort"].as_str() {
        fields.set("reasoning_effort", &effort);
    }
    let included = fields.take("include").unwrap_or_default();
    if items(&included).contains(&json!("message.output_text.logprobs"))
        || fields.get::<u64>("top_logprobs") > Some(0)
    {
        fields.set("logprobs", &true);
    }
    chat::ask_for_usage(fields);
    AnswerTranslator::new(writer)
}

fn messages(request: &mut Request) -> Vec<Value> {
    let mut chat = Conversation::default();
    if let Some(instructions) = request.fields.take("instructions") {
        chat.add("system", vec![chat::text_part(text(&instructions))]);
    }
    let input = request.fields.take("input").unwrap_or_default();
    chat::check_content(&input, "input", request);
    if let Some(text) = input.as_str() {
        chat.add("user", vec![chat::text_part(text)]);
    }
    for item in items(&input) {
        match text(&item["type"]) {
            "" | "message" => chat.add(text(&item["role"]), parts(&item["content"], request)),
            "function_call" => {
                let arguments = &item["arguments"];
                let arguments = arguments
                    .as_str()
                    .map_or_else(|| arguments.to_string(), String::from);
                let name = tools::function_name(&item["namespace"], item);
                chat.add_call(&item["call_id"], &name, &arguments);
            }
            "custom_tool_call" => {
                let arguments = json!({ tools::CUSTOM_INPUT: item["input"] });
                let name = tools::function_name(&item["namespace"], item);
                chat.add_call(&item["call_id"], &name, &arguments.to_string());
            }
            "function_call_output" | "custom_tool_call_output" => {
                chat.add_result(&item["call_id"], parts(&item["output"], request))
            }
            "reasoning" => {
                for part in items(&item["content"]) {
                    chat.add_reasoning(text(&part["text"]));
                }
            }
            "item_reference" => {
                request.refuse_part_of("input", "no earlier item is kept: send it whole")
            }
            _ => request.refuse_part_of(
                "input",
                "it can hold only messages, reasoning and calls of functions",
            ),
        }
    }
    chat.into_messages()
}

fn parts(content: &Value, request: &mut Request) -> Vec<Value> {
    chat::check_content(content, "input", request);
    let mut parts = Vec::from_iter(content.as_str().map(chat::text_part));
    for part in items(content) {
        match (text(&part["type"]), part["image_url"].as_str()) {
            ("input_text" | "output_text" | "text", _) => {
                parts.push(chat::text_part(text(&part["text"])))
            }
            ("refusal", _) => parts.push(chat::text_part(text(&part["refusal"]))),
            ("input_image", Some(url)) => parts.push(chat::image_part(url)),
            _ => request.refuse_part_of("input", "it can hold text and images, but no files"),
        }
    }
    parts
}
