//! Rules that several engines' tables have in common.

use memchr::memmem;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Api, Request, Rule, items, late_system};
use crate::types::Reasoning;

pub(super) const CANNOT_SEE: &str = "this model cannot see images";

pub(crate) const PENALTY_FIELDS: [&str; 5] = [
    "frequency_penalty",
    "presence_penalty",
    "repeat_penalty",
    "repetition_penalty",
    "typical_p",
];
pub(crate) const PENALTIES_SUMMARY: &str = "Penalties and `typical_p` are refused where an Ollama before 0.30 runs the model on its own sampler, which has none";
pub(crate) const NO_PENALTIES: &str = "before 0.30 it has no such sampling for this model";

pub(crate) const ROLES: Rule = Rule::translate(
    &["messages"],
    "Refused if one has no role. A later system message joins its neighbour, unless the template keeps it in its place",
    check_roles,
);

pub(crate) const CONTINUATION: Rule = Rule::translate(
    &["continue_final_message", "add_generation_prompt"],
    "The answer carries on from the assistant's last message, and does not repeat it. Refused where the template cannot. `add_generation_prompt` can be false only then",
    |request| {
        if request.asks_for("add_generation_prompt") && !request.asks_for("continue_final_message")
        {
            request.refuse(
                "add_generation_prompt",
                "it can be false only with `continue_final_message`",
            );
        }
        continuation(request);
    },
);

pub(crate) const EMBEDDING_INPUT: Rule = Rule::translate(
    &["input"],
    "Tokens and an empty list are refused",
    check_embedding_input,
);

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

/// What llama.cpp's chats, its completions and vLLM each call a limit on a model's reasoning.
pub(crate) const REASONING_BUDGET_FIELDS: [&str; 3] = [
    "thinking_budget_tokens",
    "reasoning_budget_tokens",
    "thinking_token_budget",
];
pub(crate) const REASONING_BUDGET_SUMMARY: &str = "Sent under the engine's own name";

pub(crate) const DIMENSIONS: Rule = Rule::translate(
    &["dimensions"],
    "The vector is cut, and scaled to length 1",
    dimensions,
);

pub(crate) const BEST_OF: Rule = Rule::translate(&["best_of"], "Refused above `n`", best_of);

/// The roles of a chat's messages. `None` if any has none.
pub(crate) fn roles(fields: &crate::openai::Fields) -> Option<Vec<String>> {
    /// All that is read of a message, whose content may be large.
    #[derive(Deserialize)]
    struct Message {
        role: String,
    }
    let messages: Vec<Message> = fields.get("messages")?;
    let role = |message: Message| Some(message.role).filter(|role| !role.is_empty());
    messages.into_iter().map(role).collect()
}

fn check_roles(request: &mut Request) {
    // A template would leave such a message out, and llama.cpp would quote it in its log.
    let Some(roles) = roles(&request.fields) else {
        return request.refuse(
            "messages",
            "each must be an object with a `role`, such as \"user\"",
        );
    };
    let has_late_system = roles
        .iter()
        .skip(1)
        .any(|role| late_system::is_system(role));
    if has_late_system && request.abilities.misplaces_late_system {
        let messages = request.fields.get("messages").unwrap_or_default();
        request.fields.set("messages", &late_system::fold(messages));
    }
}

pub(crate) fn continuation(request: &mut Request) {
    const FIELD: &str = "continue_final_message";
    if !request.asks_for(FIELD) {
        return;
    }
    request.fields.remove("add_generation_prompt");
    let roles = roles(&request.fields).unwrap_or_default();
    if roles.last().is_none_or(|role| role != "assistant") {
        request.refuse(FIELD, "the last message is not the assistant's");
    } else if !request.abilities.takes_prefill {
        request.fields.remove(FIELD);
        request.refuse_part_of(
            "messages",
            "its template for this model cannot carry on from an answer's start",
        );
    } else {
        request.fields.set("add_generation_prompt", &false);
    }
}

/// Nothing tells which tokenizer made a list of numbers, and LangChain's default is OpenAI's.
pub(super) fn check_embedding_input(request: &mut Request) {
    let Some([b'[', rest @ ..]) = request.fields.raw("input") else {
        return;
    };
    match rest.trim_ascii_start() {
        [b']', ..] => request.refuse_part_of("input", "it needs at least one text"),
        [b'[' | b'0'..=b'9', ..] => request.refuse_part_of(
            "input",
            "send text, since token numbers may be another tokenizer's; in LangChain, set `check_embedding_ctx_length=False`",
        ),
        _ => {}
    }
}

fn check_media(request: &mut Request) {
    if !request.abilities.sees {
        refuse_parts(request, "image_url", CANNOT_SEE);
    }
    if !request.abilities.takes_audio {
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

/// An empty text would end every answer at once, and llama.cpp skips a completion's stop that is no list.
fn stop(request: &mut Request) {
    let mut stops = match request.fields.value("stop") {
        only @ Value::String(_) => vec![only],
        Value::Array(several) if several.iter().all(Value::is_string) => {
            if !several.contains(&json!("")) {
                return;
            }
            several
        }
        _ => return request.refuse("stop", "it must be a string or a list of strings"),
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
            if request.asks_for("logprobs") && request.fields.value("logprobs") != 0 {
                request.refuse(
                    "logprobs",
                    "in a chat it is true or false, and in a completion a number",
                );
            }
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

/// Takes out a limit on the model's reasoning, and returns it with its field's name if an answer could exceed it.
pub(crate) fn take_reasoning_budget(request: &mut Request) -> Option<(&'static str, u64)> {
    let mut budget = None;
    for name in REASONING_BUDGET_FIELDS {
        if let Some(tokens) = request.fields.take(name).and_then(|value| value.as_u64()) {
            budget = Some((name, tokens));
        }
    }
    let (name, tokens) = budget?;

    let fields = &request.fields;
    let is_switched_off = fields.value("chat_template_kwargs")["enable_thinking"] == false;
    if request.abilities.reasoning == Reasoning::Never || is_switched_off {
        return None;
    }
    // Anthropic's API wants a budget below `max_tokens`, so its clients give one token less to mean no limit.
    let limit = fields
        .get::<u64>("max_completion_tokens")
        .or(fields.get("max_tokens"));
    if limit.is_some_and(|limit| tokens >= limit.saturating_sub(1)) {
        return None;
    }
    Some((name, tokens))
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

/// Whether a prompt is given as tokens, or is a list of such.
pub(crate) fn has_tokens(input: &Value) -> bool {
    items(input).iter().any(|item| !item.is_string())
}
