//! Rules that several engines' tables have in common.

use memchr::memmem;
use serde_json::{Value, json};

use super::{Api, Request, Rule, items};
use crate::types::Reasoning;

pub(super) const CANNOT_SEE: &str = "this model cannot see images";

pub(crate) const MEDIA: Rule = Rule::translate(
    &["messages"],
    "Images and audio are refused for a model that takes none",
    check_media,
);

pub(crate) const STOP: Rule =
    Rule::translate(&["stop"], "Sent as a list, without empty texts", stop);

pub(crate) const SPLIT: Rule = Rule::translate(
    &["n", "prompt"],
    "Each prompt and choice is a request of its own, and their counts are added",
    split,
);

pub(crate) const LOGPROBS: Rule = Rule::translate(
    &["logprobs", "top_logprobs"],
    "The answer gets OpenAI's shape, and as many alternatives as were asked for",
    logprobs,
);

pub(crate) const ECHO: Rule = Rule::translate(
    &["echo"],
    "The prompt is put before the answer. Refused with `logprobs`, or for a prompt of tokens",
    echo,
);

pub(crate) const TOKEN_LIMIT: Rule = Rule::translate(
    &["max_tokens", "max_completion_tokens"],
    "0 is refused",
    check_token_limit,
);

pub(crate) const REASONING: Rule = Rule::translate(
    &["reasoning_effort"],
    "Given to the model's template. `none` is refused for a model that always reasons",
    reasoning_effort,
);

pub(crate) const DIMENSIONS: Rule = Rule::translate(
    &["dimensions"],
    "The vector is cut, and scaled to length 1",
    dimensions,
);

pub(crate) const BEST_OF: Rule = Rule::translate(&["best_of"], "Refused above `n`", best_of);

fn check_media(request: &mut Request) {
    if !request.abilities.sees {
        refuse_parts(request, "image_url", CANNOT_SEE);
    }
    if !request.abilities.hears {
        refuse_parts(request, "input_audio", "this model cannot hear audio");
    }
}

fn refuse_parts(request: &mut Request, kind: &str, reason: &'static str) {
    let raw = request.fields.raw("messages").unwrap_or_default();
    if memmem::find(raw, kind.as_bytes()).is_none() {
        return;
    }
    let mut messages: Vec<Value> = request.fields.get("messages").unwrap_or_default();
    let mut has_any = false;
    for message in &mut messages {
        if let Some(Value::Array(parts)) = message.get_mut("content") {
            has_any |= parts.iter().any(|part| part["type"] == kind);
            parts.retain(|part| part["type"] != kind);
        }
    }
    if has_any {
        request.fields.set("messages", &messages);
        request.refuse_part_of("messages", reason);
    }
}

/// An empty text would end every answer at once, and llama.cpp passes over a completion's stop that is no list.
fn stop(request: &mut Request) {
    let mut stops = match request.fields.value("stop") {
        only @ Value::String(_) => vec![only],
        Value::Array(several) if several.contains(&json!("")) => several,
        _ => return,
    };
    stops.retain(|stop| stop != "");
    request.fields.set("stop", &stops);
}

/// The prompts of a completion that lists several. A list of numbers is one prompt, in tokens.
pub(crate) fn listed_prompts(fields: &crate::openai::Fields) -> Option<Vec<Value>> {
    let inside = fields.raw("prompt")?.strip_prefix(b"[")?;
    matches!(inside.trim_ascii_start(), [b'"' | b'[', ..]).then(|| fields.get("prompt"))?
}

fn split(request: &mut Request) {
    request.repairs.is_split = request.fields.get::<u64>("n") > Some(1);
    if request.api != Api::Completions {
        return;
    }
    match listed_prompts(&request.fields).as_deref() {
        Some([only]) => request.fields.set("prompt", only),
        Some(_) => request.repairs.is_split = true,
        None => {}
    }
}

/// These engines give none at all unless they are asked for at least one alternative.
fn logprobs(request: &mut Request) {
    let fields = &mut request.fields;
    let (name, count) = match (request.api, fields.value("logprobs")) {
        (Api::Chat, Value::Bool(true)) => ("top_logprobs", fields.get("top_logprobs")),
        (Api::Completions, Value::Bool(true)) => ("logprobs", None),
        (Api::Completions, Value::Number(_)) => ("logprobs", fields.get("logprobs")),
        _ => {
            if request.asks_for("top_logprobs") {
                request.refuse("top_logprobs", "it needs `logprobs` to be true");
            }
            request.fields.remove("top_logprobs");
            return;
        }
    };
    let count: usize = count.unwrap_or(0);
    if count == 0 {
        fields.set(name, &1);
    }
    if count == 0 || request.api == Api::Completions {
        request.repairs.top_logprobs = Some(count);
    }
}

fn echo(request: &mut Request) {
    if !request.asks_for("echo") {
        return;
    }
    if request.asks_for("logprobs") {
        return request.refuse("echo", "it gives no `logprobs` for a prompt's own tokens");
    }
    let prompts = listed_prompts(&request.fields);
    let prompts = prompts.unwrap_or_else(|| vec![request.fields.value("prompt")]);
    if !prompts.iter().all(Value::is_string) {
        return request.refuse("echo", "it cannot repeat a prompt that is given as tokens");
    }
    request.fields.remove("echo");
    request.repairs.echo = request.fields.get("prompt");
}

fn check_token_limit(request: &mut Request) {
    for name in ["max_tokens", "max_completion_tokens"] {
        if request.fields.get(name) == Some(0) {
            request.refuse(name, "it writes at least one token");
            request.fields.set(name, &1);
        }
    }
}

fn reasoning_effort(request: &mut Request) {
    let Some(effort) = request.fields.take("reasoning_effort") else {
        return;
    };
    let is_off = effort == "none";
    match request.abilities.reasoning {
        Reasoning::Always | Reasoning::ByEffort if is_off => {
            request.refuse("reasoning_effort", "this model always reasons");
        }
        Reasoning::Never | Reasoning::Always => {}
        Reasoning::OnOrOff => request.set_template_variable("enable_thinking", json!(!is_off)),
        Reasoning::ByEffort => {
            // Templates know three levels.
            let level = match effort.as_str() {
                Some("minimal") => json!("low"),
                Some("xhigh" | "max") => json!("high"),
                _ => effort,
            };
            request.fields.set("reasoning_effort", &level);
            request.set_template_variable("reasoning_effort", level);
        }
    }
}

fn dimensions(request: &mut Request) {
    let Some(count) = request.fields.get("dimensions").filter(|count| *count > 0) else {
        return request.refuse("dimensions", "it must be a whole number above 0");
    };
    request.fields.remove("dimensions");
    request.repairs.dimensions = Some(count);
    base64_afterwards(request);
}

pub(crate) fn base64_afterwards(request: &mut Request) {
    if request.fields.value("encoding_format") == "base64" {
        request.fields.remove("encoding_format");
        request.repairs.to_base64 = true;
    }
}

fn best_of(request: &mut Request) {
    if request.fields.get::<u64>("best_of") > request.fields.get("n").or(Some(1)) {
        request.refuse("best_of", "it does not rank its answers");
    }
    request.fields.remove("best_of");
}

/// Engines' grammars pass over some of a schema's keywords, so `strict` is checked on the answer.
pub(crate) fn check_if_strict(request: &mut Request) {
    let format = &request.fields.value("response_format")["json_schema"];
    if format["strict"] == true && format["schema"].is_object() {
        request.repairs.text_schema = Some(format["schema"].clone());
    }
}

/// For an engine that may not apply a format at all.
pub(crate) fn check_format(request: &mut Request) {
    if request.fields.value("response_format")["type"]
        .as_str()
        .is_some_and(|kind| kind != "text")
    {
        request.repairs.text_schema = Some(json!({}));
    }
    check_if_strict(request);
}

/// Whether a prompt or an input is given as tokens, or is a list of such.
pub(crate) fn has_tokens(input: &Value) -> bool {
    items(input).iter().any(|item| !item.is_string())
}
