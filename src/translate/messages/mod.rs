//! Anthropic's Messages API, translated to a chat.

mod writer;

use serde_json::{Value, json};

use self::writer::MessageWriter;
use super::chat::{self, Conversation};
use super::{AnswerTranslator, Api, Request, Rule, items, text};
use crate::openai::Fields;
use crate::types::Reasoning;

/// Claude Code opens its system prompt with such a line. It is for Anthropic's billing, and changes with each session.
const ATTRIBUTION: &str = "x-anthropic-billing-header:";

pub(super) const RULES: &[Rule] = &[Rule::pass(&[
    "messages",
    "system",
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "stop_sequences",
    "tools",
    "tool_choice",
    "thinking",
    "output_config",
    "output_format",
])];

pub(super) fn translate(request: &mut Request) -> AnswerTranslator {
    let writer = MessageWriter::new(request.fields.value("model"));
    request.api = Api::Chat;
    for name in ["metadata", "service_tier"] {
        request.fields.remove(name);
    }
    chat::refuse_several_choices(request);
    let messages = messages(request);
    if chat::ends_with_prefill(&messages) {
        request.fields.set("continue_final_message", &true);
    }
    request.fields.set("messages", &messages);
    translate_tools(request);

    let config = request.fields.take("output_config").unwrap_or_default();
    let format = request.fields.take("output_format");
    let schema = &format.as_ref().unwrap_or(&config["format"])["schema"];
    if schema.is_object() {
        request
            .fields
            .set("response_format", &chat::strict_format(schema));
    }
    translate_thinking(request, &config["effort"]);

    // An engine does not say which of them it met, or whether it met any.
    let stops = request.fields.take("stop_sequences").unwrap_or_default();
    if !items(&stops).iter().all(Value::is_string) {
        request.refuse("stop_sequences", "each must be a string");
    }
    let stops = items(&stops)
        .iter()
        .map(text)
        .filter(|stop| !stop.is_empty());
    request.repairs.stops = stops.map(String::from).collect();
    if !request.repairs.stops.is_empty() {
        request.fields.set("stream", &true);
    }
    chat::ask_for_usage(&mut request.fields);
    AnswerTranslator::new(writer)
}

fn translate_thinking(request: &mut Request, effort: &Value) {
    let thinking = request.fields.take("thinking").unwrap_or_default();
    match (request.abilities.reasoning, thinking["type"].as_str()) {
        (Reasoning::OnOrOff, Some(mode)) => {
            request.set_template_variable("enable_thinking", json!(mode != "disabled"));
        }
        (Reasoning::ByEffort, _) if effort.is_string() => {
            request.fields.set("reasoning_effort", effort);
        }
        _ => {}
    }
    if let Some(budget) = thinking["budget_tokens"].as_u64() {
        request.fields.set("thinking_budget_tokens", &budget);
    }
}

/// The system prompt without an attribution line, which would keep all that follows it from being found in a cache.
pub(crate) fn system_prompt(fields: &Fields) -> Value {
    let mut system = fields.value("system");
    let opening = if system.is_array() {
        system.pointer_mut("/0/text")
    } else {
        Some(&mut system)
    };
    let Some(Value::String(opening)) = opening else {
        return system;
    };
    if !opening.starts_with(ATTRIBUTION) {
        return system;
    }
    *opening = opening.split_once('\n').map_or("", |(_, rest)| rest).into();
    if opening.is_empty()
        && let Value::Array(blocks) = &mut system
    {
        blocks.remove(0);
    }
    system
}

fn messages(request: &mut Request) -> Vec<Value> {
    let mut chat = Conversation::default();
    let system = system_prompt(&request.fields);
    request.fields.remove("system");
    chat.add("system", parts(&system, request));
    for message in items(&request.fields.value("messages")) {
        let role = text(&message["role"]);
        let of_type = |kind: &'static str| {
            items(&message["content"])
                .iter()
                .filter(move |block| block["type"] == kind)
        };
        for result in of_type("tool_result") {
            let mut output = parts(&result["content"], request);
            // A chat has no such flag, so the model is told in words.
            if result["is_error"] == true {
                output.insert(0, chat::text_part("Error: the tool call failed."));
            }
            chat.add_result(&result["tool_use_id"], output);
        }
        for thought in of_type("thinking") {
            chat.add_reasoning(text(&thought["thinking"]));
        }
        let said = parts(&message["content"], request);
        if !said.is_empty() {
            chat.add(role, said);
        }
        for call in of_type("tool_use") {
            chat.add_call(&call["id"], text(&call["name"]), &call["input"].to_string());
        }
    }
    chat.into_messages()
}

/// The text and the images among some blocks.
fn parts(content: &Value, request: &mut Request) -> Vec<Value> {
    chat::check_content(content, "messages", request);
    let plain = content.as_str().filter(|text| !text.is_empty());
    let mut parts = Vec::from_iter(plain.map(chat::text_part));
    for block in items(content) {
        let source = &block["source"];
        match (text(&block["type"]), text(&source["type"])) {
            ("text", _) => parts.push(chat::text_part(text(&block["text"]))),
            ("document", "text") => {
                if block["citations"]["enabled"] == true {
                    request.refuse_part_of("messages", "no engine gives citations of a document");
                }
                let texts = [&block["title"], &block["context"], &source["data"]];
                let texts = Vec::from_iter(texts.into_iter().filter_map(Value::as_str));
                parts.push(chat::text_part(&texts.join("\n\n")));
            }
            ("image", "url") => parts.push(chat::image_part(text(&source["url"]))),
            ("image", "base64") => {
                let (kind, data) = (text(&source["media_type"]), text(&source["data"]));
                parts.push(chat::image_part(&format!("data:{kind};base64,{data}")));
            }
            (
                "tool_use" | "tool_result" | "tool_reference" | "thinking" | "redacted_thinking",
                _,
            ) => {}
            _ => request.refuse_part_of(
                "messages",
                "they can hold only text, images, thinking and the use of your own tools",
            ),
        }
    }
    parts
}

fn translate_tools(request: &mut Request) {
    // Anthropic's own tools have no schema. They stay as they are, and the chat's rules deal with them.
    let as_function = |tool: &Value| {
        if !tool["input_schema"].is_object() {
            return tool.clone();
        }
        let mut description = text(&tool["description"]).to_owned();
        for example in items(&tool["input_examples"]) {
            description += &format!("\nAn example of its input: {example}");
        }
        let mut function = json!({
            "name": tool["name"], "description": description, "parameters": tool["input_schema"],
        });
        if tool["strict"] == true {
            function["strict"] = json!(true);
        }
        json!({ "type": "function", "function": function })
    };
    let fields = &mut request.fields;
    if let Some(tools) = fields.take("tools") {
        fields.set(
            "tools",
            &Vec::from_iter(items(&tools).iter().map(as_function)),
        );
    }
    let choice = fields.take("tool_choice").unwrap_or_default();
    match text(&choice["type"]) {
        "any" => fields.set("tool_choice", &"required"),
        "none" => fields.set("tool_choice", &"none"),
        "tool" => fields.set(
            "tool_choice",
            &json!({ "type": "function", "function": { "name": choice["name"] } }),
        ),
        "auto" => {}
        _ if choice.is_null() => {}
        _ => return request.refuse("tool_choice", "its `type` must be auto, any, tool or none"),
    }
    if choice["disable_parallel_tool_use"] == true {
        fields.set("parallel_tool_calls", &false);
    }
}
