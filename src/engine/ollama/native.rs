//! OpenAI's requests in Ollama's own API. Its `/v1` routes lack most settings, put a completion's prompt in the chat
//! template, and cut a prompt that is too long without a word.

use serde_json::{Map, Value, json};

use crate::openai::{ApiError, Fields};
use crate::translate::known::OLLAMA_OPTIONS;
use crate::translate::{Api, items, text};
use crate::types::{Reasoning, Sampling};

/// A change in any of these makes Ollama load the model again.
const LOAD_OPTIONS: [&str; 7] = [
    "num_ctx",
    "num_gpu",
    "num_thread",
    "num_batch",
    "main_gpu",
    "use_mmap",
    "draft_num_predict",
];

/// What the requests to one model have in common.
pub(super) struct NativeSettings<'a> {
    pub context: u32,
    /// The model's own.
    pub parameters: &'a Map<String, Value>,
    pub reasoning: Reasoning,
}

/// A `repeat_last_n` of -1 is documented as the whole context, but Ollama's llama.cpp runner takes it for none.
pub(super) fn count_whole_context(options: &mut Map<String, Value>, context: u32) {
    if let Some(window) = options
        .get_mut("repeat_last_n")
        .filter(|window| **window == -1)
    {
        *window = context.into();
    }
}

/// A client must not unload the model, or have it loaded again in another size.
pub(super) fn confine(fields: &mut Fields, context: u32) {
    fields.remove("keep_alive");
    // With a full context it would forget the prompt's start, and write on.
    fields.set("shift", &false);
    if let Some(mut options) = fields.get::<Map<String, Value>>("options") {
        options.retain(|name, _| !LOAD_OPTIONS.contains(&name.as_str()));
        count_whole_context(&mut options, context);
        fields.set("options", &options);
    }
    fields.set("truncate", &fields.get("truncate").unwrap_or(false));
}

/// Returns the request, and its API. `api` is that of chats, completions or embeddings.
pub(super) fn translate(
    api: Api,
    asked: &Fields,
    settings: &NativeSettings<'_>,
) -> Result<(Api, Fields), ApiError> {
    let mut native = Fields::default();
    let missing = |name| ApiError::invalid(format!("the request has no {name}"));
    if api == Api::Embeddings {
        let input = asked
            .get::<Value>("input")
            .filter(|input| asked.has("input") && input != "");
        native.set("input", &input.ok_or_else(|| missing("input"))?);
        return Ok((Api::OllamaEmbed, native));
    }
    native.set("stream", &asked.has("stream"));
    native.set("options", &options(asked, settings));
    let format = asked.value("response_format");
    match (text(&format["type"]), &format["json_schema"]["schema"]) {
        ("json_schema", schema @ Value::Object(_)) => native.set("format", schema),
        ("json_schema" | "json_object", _) => native.set("format", &"json"),
        ("" | "text", _) => {}
        _ => {
            return Err(ApiError::invalid(
                "the type of `response_format` must be text, json_object or json_schema",
            ));
        }
    }
    if asked.has("logprobs") {
        native.set("logprobs", &true);
        let alternatives = asked.get::<u64>("top_logprobs").or(asked.get("logprobs"));
        native.set("top_logprobs", &alternatives.unwrap_or(0));
    }
    if api == Api::Completions {
        let prompt: String = asked.get("prompt").ok_or_else(|| missing("prompt"))?;
        let suffix: String = asked.get("suffix").unwrap_or_default();
        native.set("prompt", &prompt);
        // Only the template knows where a suffix goes.
        native.set("raw", &suffix.is_empty());
        native.set("suffix", &suffix);
        return Ok((Api::OllamaGenerate, native));
    }

    let turns: Vec<Value> = asked.get("messages").unwrap_or_default();
    if turns.is_empty() {
        return Err(missing("messages"));
    }
    let messages: Result<Vec<_>, _> = turns.iter().map(|turn| message(turn, &turns)).collect();
    native.set("messages", &messages?);
    native.set("tools", &asked.value("tools"));
    let variables = asked.value("chat_template_kwargs");
    match settings.reasoning {
        Reasoning::Never | Reasoning::Always => {}
        Reasoning::OnOrOff => native.set("think", &variables["enable_thinking"]),
        Reasoning::ByEffort => native.set("think", &variables["reasoning_effort"]),
    }
    Ok((Api::OllamaChat, native))
}

fn options(asked: &Fields, settings: &NativeSettings<'_>) -> Map<String, Value> {
    let mut options = Sampling::OPENAI.to_map();
    options.retain(|name, _| !settings.parameters.contains_key(name));
    for name in OLLAMA_OPTIONS.iter().map(|option| option.name) {
        match asked.value(name) {
            Value::Null => {}
            Value::Array(none) if none.is_empty() => {}
            value => drop(options.insert(name.into(), value)),
        }
    }
    // Before 0.12.6 it has no `shift`, and with no limit writes on for ten times the context's length.
    let limit = asked
        .get::<u64>("max_completion_tokens")
        .or_else(|| asked.get("max_tokens"))
        .or_else(|| settings.parameters.get("num_predict")?.as_u64());
    let limit = limit.unwrap_or(u64::MAX).min(settings.context.into());
    options.insert("num_predict".into(), limit.into());
    options
}

fn message(turn: &Value, turns: &[Value]) -> Result<Value, ApiError> {
    let mut texts = Vec::from_iter(turn["content"].as_str());
    let mut media = Vec::new();
    for part in items(&turn["content"]) {
        let url = part["image_url"]
            .as_str()
            .unwrap_or(text(&part["image_url"]["url"]));
        match (text(&part["type"]), url.split_once(";base64,")) {
            ("text", _) => texts.push(text(&part["text"])),
            ("image_url", Some((_, data))) => media.push(data),
            ("input_audio", _) => media.push(text(&part["input_audio"]["data"])),
            _ => {
                let message =
                    "Ollama takes only text, and images or audio in base64, in `messages`";
                return Err(ApiError::invalid(message).of_field("messages"));
            }
        }
    }
    let mut calls = Vec::new();
    for call in items(&turn["tool_calls"]) {
        let function = &call["function"];
        let arguments: Value =
            serde_json::from_str(text(&function["arguments"])).map_err(|_| {
                ApiError::invalid("the arguments of a tool call in `messages` are not JSON")
            })?;
        calls.push(json!({ "id": call["id"], "function": { "name": function["name"], "arguments": arguments } }));
    }
    let mut earlier_calls = turns.iter().flat_map(|turn| items(&turn["tool_calls"]));
    let answered = turn
        .get("tool_call_id")
        .and_then(|id| earlier_calls.find(|call| call["id"] == *id));
    Ok(json!({
        "role": text(&turn["role"]).replace("developer", "system"),
        "content": texts.join("\n"),
        "images": media,
        "thinking": turn.get("reasoning_content").or(turn.get("reasoning")),
        "tool_calls": calls,
        "tool_call_id": turn["tool_call_id"],
        "tool_name": answered.map(|call| &call["function"]["name"]),
    }))
}
