//! Ollama's API, restated as a chat, a completion or a request for embeddings.

mod writer;

use std::collections::VecDeque;

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use self::writer::LineWriter;
use super::chat::{self, Conversation};
use super::{Api, Request, Restater, Rule, items, shared, text};
use crate::openai::Fields;
use crate::types::Reasoning;

const RESTATED: Rule = Rule::pass(&[
    "messages",
    "tools",
    "prompt",
    "system",
    "images",
    "raw",
    "suffix",
    "options",
    "format",
    "think",
    "logprobs",
    "top_logprobs",
    "input",
    "dimensions",
]);

pub(super) const RULES: &[Rule] = &[RESTATED];
/// For Ollama itself.
pub(super) const OWN_RULES: &[Rule] = &[
    Rule::translate(
        &["images", "messages"],
        "Images are refused for a model that cannot see",
        check_images,
    ),
    Rule::translate(
        &["tools"],
        "Refused for a model that takes none",
        check_tools,
    ),
    Rule::translate(
        &["think"],
        "Left out for a model that does not reason",
        think,
    ),
    RESTATED,
    Rule::pass(&["template", "context"]),
];

/// The `options` that have the same name in a chat. Of the others, only `num_predict` bears on an answer.
pub(crate) const SAMPLING_OPTIONS: [&str; 11] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repeat_penalty",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
];

fn check_images(request: &mut Request) {
    /// All that is read of a message, whose content may be large.
    #[derive(serde::Deserialize)]
    struct Message {
        images: Option<Vec<IgnoredAny>>,
    }
    if request.abilities.sees {
        return;
    }
    if request.asks_for("images") {
        request.refuse("images", shared::CANNOT_SEE);
    }
    let messages: Vec<Message> = request.fields.get("messages").unwrap_or_default();
    if messages
        .iter()
        .flat_map(|message| &message.images)
        .any(|images| !images.is_empty())
    {
        request.refuse_part_of("messages", shared::CANNOT_SEE);
    }
}

fn check_tools(request: &mut Request) {
    if request.asks_for("tools") && !request.abilities.takes_tools {
        request.refuse("tools", "this model's chat template has no tools");
    }
}

fn think(request: &mut Request) {
    if request.abilities.reasoning == Reasoning::Never {
        request.fields.remove("think");
    }
}

pub(super) fn restate(request: &mut Request) -> Restater {
    let asked = std::mem::take(&mut request.fields);
    let writer = LineWriter::new(request.api, asked.value("model"));
    request.fields.set("model", &asked.value("model"));
    match request.api {
        Api::OllamaChat => {
            request.api = Api::Chat;
            request
                .fields
                .set("messages", &messages(&asked.value("messages")));
            if asked.has("tools") {
                request.fields.set("tools", &tools(&asked.value("tools")));
            }
        }
        Api::OllamaGenerate => restate_prompt(&asked, request),
        api => {
            request.api = Api::Embeddings;
            let input = if api == Api::OllamaEmbed {
                "input"
            } else {
                "prompt"
            };
            request.fields.set("input", &asked.value(input));
            if let Some(count @ 1..) = asked.get::<u64>("dimensions") {
                request.fields.set("dimensions", &count);
            }
            return Restater::new(writer);
        }
    }
    restate_settings(&asked, request);
    Restater::new(writer)
}

fn restate_prompt(asked: &Fields, request: &mut Request) {
    let suffix: String = asked.get("suffix").unwrap_or_default();
    if asked.has("raw") || !suffix.is_empty() || !request.abilities.chats {
        request.api = Api::Completions;
        request.fields.set("prompt", &asked.value("prompt"));
        if !suffix.is_empty() {
            request.fields.set("suffix", &suffix);
        }
        // A completion's own default is 16 tokens on some engines.
        request.fields.set("max_tokens", &Value::Null);
        if asked.has("images") {
            request.refuse("images", "they need the model's chat template");
        }
        return;
    }
    request.api = Api::Chat;
    let system = asked
        .get::<String>("system")
        .filter(|text| !text.is_empty());
    let system = system.map(|text| json!({ "role": "system", "content": text }));
    let user = json!({ "role": "user", "content": asked.value("prompt"), "images": asked.value("images") });
    let turns = system.into_iter().chain([user]).collect();
    request.fields.set("messages", &messages(&turns));
}

fn restate_settings(asked: &Fields, request: &mut Request) {
    let fields = &mut request.fields;
    fields.set("stream", &asked.get("stream").unwrap_or(true));
    chat::ask_for_usage(fields);
    let options = asked.value("options");
    for name in SAMPLING_OPTIONS {
        let is_unset = options[name].is_null() || (name == "seed" && options[name] == -1);
        if !is_unset {
            fields.set(name, &options[name]);
        }
    }
    if let Some(limit @ 1..) = options["num_predict"].as_u64() {
        fields.set("max_tokens", &limit);
    }
    match asked.value("format") {
        Value::String(kind) if kind == "json" => {
            fields.set("response_format", &json!({ "type": "json_object" }))
        }
        Value::Object(schema) => {
            let format = json!({ "type": "json_schema", "json_schema": { "name": "answer", "schema": schema } });
            fields.set("response_format", &format);
        }
        _ => {}
    }
    if asked.has("logprobs") {
        let alternatives: u64 = asked.get("top_logprobs").unwrap_or(0);
        if request.api == Api::Chat {
            fields.set("logprobs", &true);
            fields.set("top_logprobs", &alternatives);
        } else {
            fields.set("logprobs", &alternatives);
        }
    }
    match (asked.value("think"), request.abilities.reasoning) {
        _ if request.api != Api::Chat => {}
        (level @ Value::String(_), _) => request.fields.set("reasoning_effort", &level),
        (switch @ Value::Bool(_), Reasoning::OnOrOff) => {
            request.set_template_variable("enable_thinking", switch);
        }
        _ => {}
    }
}

/// Its Python package sends null for whatever a tool leaves unsaid.
fn tools(tools: &Value) -> Vec<Value> {
    let as_function = |tool: &Value| {
        let mut function = tool["function"].as_object().cloned().unwrap_or_default();
        function.retain(|_, value| !value.is_null());
        json!({ "type": "function", "function": function })
    };
    items(tools).iter().map(as_function).collect()
}

fn messages(turns: &Value) -> Vec<Value> {
    let mut chat = Conversation::default();
    // Calls need have no ids here, and are answered in order.
    let mut unanswered = VecDeque::new();
    for (position, turn) in items(turns).iter().enumerate() {
        // Engines tell an image's format from its bytes.
        let image =
            |data: &Value| chat::image_part(&format!("data:image/png;base64,{}", text(data)));
        let mut parts: Vec<_> = items(&turn["images"]).iter().map(image).collect();
        parts.push(chat::text_part(text(&turn["content"])));
        let role = text(&turn["role"]).to_lowercase();
        if role == "tool" {
            let id = unanswered.pop_front().unwrap_or(json!(""));
            chat.add_result(&id, parts);
            continue;
        }
        chat.add_reasoning(text(&turn["thinking"]));
        chat.add(&role, parts);
        unanswered.clear();
        for (number, call) in items(&turn["tool_calls"]).iter().enumerate() {
            let id = json!(format!("call{position:03}{number:02}"));
            let function = &call["function"];
            chat.add_call(&id, &function["name"], &function["arguments"].to_string());
            unanswered.push_back(id);
        }
    }
    chat.into_messages()
}
