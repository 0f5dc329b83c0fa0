//! Ollama's API, translated to a chat, a completion or a request for embeddings.

mod options;
mod writer;

use std::collections::VecDeque;

use serde::de::IgnoredAny;
use serde_json::{Value, json};

pub(super) use self::options::settle_options;
use self::writer::LineWriter;
use super::chat::{self, Conversation};
use super::formats::{self, Grammar};
use super::{AnswerTranslator, Api, Request, Rule, items, known, shared, text};
use crate::openai::Fields;
use crate::types::Reasoning;

const TRANSLATED: Rule = Rule::pass(&[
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

pub(super) const RULES: &[Rule] = &[TRANSLATED];
/// For Ollama itself.
pub(super) const OWN_RULES: &[Rule] = &[
    Rule::translate(
        &["images", "messages"],
        "Images are refused for a model that cannot see",
        check_images,
    ),
    shared::ROLES,
    Rule::translate(
        &["tools"],
        "Refused for a model that takes none",
        check_tools,
    ),
    Rule::translate(&["format"], formats::FOR_LLAMA_CPP, |request| {
        if let Some(schema) =
            formats::prepare(request, Grammar::LlamaCpp).filter(|schema| *schema != json!({}))
        {
            request.fields.set("format", &schema);
        }
    }),
    Rule::translate(
        &["options"],
        shared::PENALTIES_SUMMARY,
        options::check_penalties,
    ),
    Rule::translate(
        &["think"],
        "Left out for a model that does not reason",
        think,
    ),
    TRANSLATED,
    Rule::pass(&["template", "context"]),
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
    formats::rewrite_offered_tools(request);
}

fn think(request: &mut Request) {
    if request.abilities.reasoning == Reasoning::Never {
        request.fields.remove("think");
    }
}

pub(super) fn translate(request: &mut Request) -> AnswerTranslator {
    let asked = std::mem::take(&mut request.fields);
    let writer = LineWriter::new(request.api, asked.value("model"));
    request.fields.set("model", &asked.value("model"));
    let is_beyond_api = |name: &&str| !known::of(request.api).any(|field| field.name == *name);
    for name in asked.names().filter(is_beyond_api).collect::<Vec<_>>() {
        // The chat's rules then obey or refuse it.
        if known::named(request.api, name).is_some() {
            request.fields.set(name, &asked.value(name));
        }
    }
    match request.api {
        Api::OllamaChat => {
            request.api = Api::Chat;
            let turns = asked.value("messages");
            if items(&turns)
                .iter()
                .any(|turn| !turn["content"].is_string() && !turn["content"].is_null())
            {
                request.refuse_part_of(
                    "messages",
                    "in Ollama's API, a message's `content` is a string",
                );
            }
            let messages = messages(&turns);
            // Most of Ollama's templates carry on from it.
            if chat::ends_with_prefill(&messages) && request.abilities.takes_prefill {
                request.fields.set("continue_final_message", &true);
            }
            request.fields.set("messages", &messages);
            let offered = asked.value("tools");
            if items(&offered)
                .iter()
                .any(|tool| !tool["function"].is_object())
            {
                request.refuse(
                    "tools",
                    "each must have its name and its parameters under `function`",
                );
            } else if asked.has("tools") {
                request.fields.set("tools", &tools(&offered));
            }
        }
        Api::OllamaGenerate => translate_prompt(&asked, request),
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
            return AnswerTranslator::new(writer);
        }
    }
    chat::refuse_several_choices(request);
    translate_settings(&asked, request);
    AnswerTranslator::new(writer)
}

fn translate_prompt(asked: &Fields, request: &mut Request) {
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

fn translate_settings(asked: &Fields, request: &mut Request) {
    let fields = &mut request.fields;
    fields.set("stream", &asked.get("stream").unwrap_or(true));
    chat::ask_for_usage(fields);
    let options = asked.value("options");
    for (name, value) in options::for_chat(&options) {
        fields.set(name, value);
    }
    match asked.value("format") {
        Value::Null => {}
        Value::String(kind) if kind.is_empty() => {}
        Value::String(kind) if kind == "json" => {
            fields.set("response_format", &json!({ "type": "json_object" }))
        }
        schema @ Value::Object(_) => fields.set("response_format", &chat::strict_format(&schema)),
        _ => request.refuse("format", formats::OLLAMA_FORMATS),
    }
    let fields = &mut request.fields;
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
    // Calls need have no ids here. A result names its tool, or else answers the next call in order.
    let mut unanswered: VecDeque<(Value, &Value)> = VecDeque::new();
    for (position, turn) in items(turns).iter().enumerate() {
        // Engines tell an image's format from its bytes.
        let image =
            |data: &Value| chat::image_part(&format!("data:image/png;base64,{}", text(data)));
        let mut parts: Vec<_> = items(&turn["images"]).iter().map(image).collect();
        parts.push(chat::text_part(text(&turn["content"])));
        let role = text(&turn["role"]).to_lowercase();
        if role == "tool" {
            let named = unanswered
                .iter()
                .position(|(_, name)| **name == turn["tool_name"]);
            let id = unanswered
                .remove(named.unwrap_or(0))
                .map_or(json!(""), |(id, _)| id);
            chat.add_result(&id, parts);
            continue;
        }
        chat.add_reasoning(text(&turn["thinking"]));
        chat.add(&role, parts);
        unanswered.clear();
        for (number, call) in items(&turn["tool_calls"]).iter().enumerate() {
            let id = json!(format!("call{position:03}{number:02}"));
            let function = &call["function"];
            chat.add_call(
                &id,
                text(&function["name"]),
                &function["arguments"].to_string(),
            );
            unanswered.push_back((id, &function["name"]));
        }
    }
    chat.into_messages()
}
