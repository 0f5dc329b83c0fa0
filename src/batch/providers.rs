//! The lines of other providers' batch services, where their meaning is clear.

use serde_json::{Value, json};

use super::item::{CHAT, EMBEDDINGS};
use super::mistakes::wrong;
use crate::error::Result;
use crate::openai::Fields;
use crate::translate::text;

const MESSAGES: &str = "/v1/messages";
/// Longer ones first, since one ends in another.
const ROUTES: [&str; 5] = [
    "chat/completions",
    "completions",
    "embeddings",
    "responses",
    "messages",
];
/// Gemini's names for a chat's settings, without case or underscores.
const GEMINI_SETTINGS: [(&str, &str); 7] = [
    ("temperature", "temperature"),
    ("topp", "top_p"),
    ("topk", "top_k"),
    ("maxoutputtokens", "max_tokens"),
    ("stopsequences", "stop"),
    ("candidatecount", "n"),
    ("seed", "seed"),
];

/// The field that names a line, which is `custom_id` unless it is Bedrock's or Gemini's.
pub(super) fn id_field(line: &Fields) -> &'static str {
    if line.has("modelInput") {
        "recordId"
    } else if line.has("request") {
        "key"
    } else {
        "custom_id"
    }
}

/// A known route is found at the end of any provider's URL.
pub(super) fn route(url: &str) -> Option<String> {
    let path = format!("/{}", url.trim().trim_matches('/'));
    if path.starts_with("/v1/") {
        return Some(path).filter(|path| path.parse::<http::Uri>().is_ok());
    }
    let path = path.split('?').next().unwrap_or_default();
    let known = ROUTES
        .into_iter()
        .find(|route| path.ends_with(&format!("/{route}")));
    known.map(|route| format!("/v1/{route}"))
}

/// For a body without a URL, as Mistral's are. A response has an `input` too, but other fields beside it.
pub(super) fn route_for(body: &Fields) -> Option<&'static str> {
    let only_embeds =
        |name| ["model", "input", "dimensions", "encoding_format", "user"].contains(&name);
    if body.has("messages") {
        Some(CHAT)
    } else if body.has("prompt") {
        Some("/v1/completions")
    } else {
        (body.has("input") && body.names().all(only_embeds)).then_some(EMBEDDINGS)
    }
}

/// `None` if the line is in none of their formats.
pub(super) fn request(line: &Fields) -> Option<Result<(String, Fields)>> {
    if let Some(body) = line.object("params").filter(|body| body.has("messages")) {
        return Some(Ok((MESSAGES.into(), body)));
    }
    if let Some(mut body) = line.object("modelInput") {
        return Some(match body.take("anthropic_version") {
            Some(_) => Ok((MESSAGES.into(), body)),
            None => Err(wrong(
                "of Bedrock's lines, only those for Anthropic's models are understood",
            )),
        });
    }
    let mut request = line
        .object("request")
        .filter(|request| request.has("contents"))?;
    // Some of Gemini's own examples have it here.
    for name in ["generation_config", "generationConfig"] {
        if let Some(settings) = line.object(name).filter(|_| !request.has(name)) {
            request.set(name, &settings.to_value());
        }
    }
    Some(from_gemini(&request).map(|body| (CHAT.into(), body)))
}

/// Gemini takes a single thing where it wants a list of them.
fn one_or_several(value: &Value) -> &[Value] {
    value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn from_gemini(request: &Fields) -> Result<Fields> {
    let plain_name = |name: &str| name.replace('_', "").to_lowercase();
    let unclear = |what: &str| {
        wrong(&format!(
            "of Gemini's lines only text and sampling settings are understood, and it has {what}"
        ))
    };
    let message = |role: &str, content: &Value| {
        let parts = content.get("parts").unwrap_or(content);
        let texts: Option<String> = one_or_several(parts)
            .iter()
            .map(|part| part.get("text").unwrap_or(part).as_str())
            .collect();
        let texts = texts.ok_or_else(|| unclear("another kind of part"))?;
        Ok(json!({ "role": role, "content": texts }))
    };
    let mut body = Fields::default();
    let mut messages = Vec::new();
    for name in request.names() {
        let value = request.value(name);
        match plain_name(name).as_str() {
            "contents" => {
                for turn in one_or_several(&value) {
                    let role = match text(&turn["role"]).to_lowercase().as_str() {
                        "model" | "assistant" => "assistant",
                        "user" | "" => "user",
                        other => return Err(unclear(&format!("the role {other}"))),
                    };
                    messages.push(message(role, turn)?);
                }
            }
            "systeminstruction" => messages.insert(0, message("system", &value)?),
            "generationconfig" => {
                for (name, value) in value.as_object().into_iter().flatten() {
                    let known = GEMINI_SETTINGS
                        .iter()
                        .find(|(theirs, _)| *theirs == plain_name(name));
                    body.set(known.ok_or_else(|| unclear(name))?.1, value);
                }
            }
            "labels" | "safetysettings" => {}
            _ => return Err(unclear(name)),
        }
    }
    body.set("messages", &messages);
    Ok(body)
}
