//! Prompts that exceed the context. On its `/v1` routes Ollama cuts them and answers the rest, without a word.

use http::StatusCode;
use serde_json::{Value, json};

use crate::engine::Client;
use crate::error::Result;
use crate::openai::Fields;

/// A token takes at least a byte, so a request can only be too long if its bytes and the template's are.
const TEMPLATE_TOKENS: usize = 256;

/// Asks the native route, which can be told not to cut. Its work on the prompt stays cached for the real request.
pub(super) async fn would_be_cut(
    client: &Client,
    path: &str,
    fields: &Fields,
    context: u32,
) -> Result<bool> {
    let field = |name| fields.get::<Value>(name).unwrap_or_default();
    let bytes: usize = [
        "messages",
        "tools",
        "prompt",
        "input",
        "system",
        "instructions",
    ]
    .map(|name| fields.raw(name).map_or(0, <[u8]>::len))
    .iter()
    .sum();
    let may_be_too_long =
        |bytes| bytes + TEMPLATE_TOKENS.min(context as usize / 2) >= context as usize;
    if !may_be_too_long(bytes) {
        return Ok(false);
    }
    let (route, mut question) = match path {
        "/v1/embeddings" => {
            let mut inputs = fields
                .get("input")
                .unwrap_or_else(|| Vec::from_iter(fields.get::<String>("input")));
            inputs.retain(|input| may_be_too_long(input.len()));
            if inputs.is_empty() {
                return Ok(false);
            }
            ("/api/embed", json!({ "input": inputs }))
        }
        "/v1/completions" => (
            "/api/generate",
            json!({ "prompt": text_of(&field("prompt")) }),
        ),
        "/v1/chat/completions" => {
            let messages: Vec<_> = field("messages")
                .as_array()
                .into_iter()
                .flatten()
                .map(native_message)
                .collect();
            (
                "/api/chat",
                json!({ "messages": messages, "tools": field("tools") }),
            )
        }
        _ => {
            let all = json!([
                field("system"),
                field("instructions"),
                field("input"),
                field("messages")
            ]);
            let tools = fields
                .get::<Value>("tools")
                .map(|tools| tools.to_string())
                .unwrap_or_default();
            (
                "/api/chat",
                json!({ "messages": [{ "role": "user", "content": tools + &text_of(&all) }] }),
            )
        }
    };
    let settings = [
        ("model", field("model")),
        ("truncate", false.into()),
        ("stream", false.into()),
    ];
    for (name, value) in settings
        .into_iter()
        .chain([("options", json!({ "num_predict": 1 }))])
    {
        question[name] = value;
    }
    let reply = client.post(route, &question).await?;
    if reply.status.is_server_error() {
        return reply.success().map(|_| false);
    }
    let names_limit = ["context length", "context size"]
        .iter()
        .any(|words| reply.text().contains(words));
    Ok(reply.status == StatusCode::BAD_REQUEST && names_limit)
}

fn native_message(message: &Value) -> Value {
    let parts = message["content"].as_array().into_iter().flatten();
    let images: Vec<_> = parts
        .filter_map(|part| Some(part["image_url"]["url"].as_str()?.split_once(";base64,")?.1))
        .collect();
    let content = text_of(&json!([
        message["reasoning"],
        message["content"],
        message["tool_calls"]
    ]));
    json!({ "role": message["role"], "content": content, "images": images })
}

/// The text that a model would read in any of the APIs' message shapes.
fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text_of).collect(),
        Value::Object(fields) if fields.get("type").is_some_and(|kind| kind == "tool_use") => {
            value.to_string()
        }
        Value::Object(fields) => [
            "text",
            "thinking",
            "content",
            "output",
            "function",
            "name",
            "arguments",
        ]
        .iter()
        .filter_map(|name| fields.get(*name))
        .map(text_of)
        .collect(),
        _ => String::new(),
    }
}
