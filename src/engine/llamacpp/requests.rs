//! What `llama-server` has no flag for, and so gets in each request: a Modelfile's opening lines, and the adapter.

use serde_json::{Value, json};

use crate::openai::Fields;
use crate::store::modelfile::Modelfile;

const ANTHROPIC_ROUTE: &str = "/v1/messages";

/// A Modelfile's parameters, and the flags that do the same.
pub(super) const PARAMETER_FLAGS: [(&str, &str); 15] = [
    ("temperature", "--temp"),
    ("top_k", "--top-k"),
    ("top_p", "--top-p"),
    ("min_p", "--min-p"),
    ("typical_p", "--typical"),
    ("repeat_penalty", "--repeat-penalty"),
    ("repeat_last_n", "--repeat-last-n"),
    ("presence_penalty", "--presence-penalty"),
    ("frequency_penalty", "--frequency-penalty"),
    ("mirostat", "--mirostat"),
    ("mirostat_tau", "--mirostat-ent"),
    ("mirostat_eta", "--mirostat-lr"),
    ("seed", "--seed"),
    ("num_predict", "--n-predict"),
    ("num_keep", "--keep"),
];

/// The field that holds the turns of a chat on this route, and any that holds its system text apart from them.
pub(super) fn chat_fields(path: &str) -> Option<(&'static str, Option<&'static str>)> {
    match path {
        "/v1/chat/completions" => Some(("messages", None)),
        "/v1/responses" => Some(("input", Some("instructions"))),
        _ if path.starts_with(ANTHROPIC_ROUTE) => Some(("messages", Some("system"))),
        _ => None,
    }
}

/// As Ollama does: the Modelfile's messages come first, and its system text unless the chat opens with its own.
pub(super) fn open_chat(fields: &mut Fields, path: &str, modelfile: &Modelfile) {
    let Some((turns_field, system_field)) = chat_fields(path) else {
        return;
    };
    let mut turns = match fields.get(turns_field) {
        Some(Value::Array(turns)) if !turns.is_empty() => turns,
        Some(Value::String(text)) if turns_field == "input" => {
            vec![json!({ "role": "user", "content": text })]
        }
        _ => return,
    };
    let opens_with_system = ["system", "developer"]
        .iter()
        .any(|role| turns[0]["role"] == *role);
    // Templates take a system text only at the start.
    let start = usize::from(opens_with_system);
    let earlier = modelfile
        .messages
        .iter()
        .map(|turn| json!({ "role": turn["role"], "content": turn["content"], "type": "message" }));
    turns.splice(start..start, earlier);
    match (&modelfile.system, system_field) {
        _ if opens_with_system => {}
        (Some(system), Some(field)) if !fields.has(field) => fields.set(field, system),
        (Some(system), None) => turns.insert(0, json!({ "role": "system", "content": system })),
        _ => {}
    }
    fields.set(turns_field, &turns);
}

/// Whether a request on this route can choose its adapters.
pub(super) fn takes_adapters(path: &str) -> bool {
    ["/v1/chat/completions", "/v1/completions", "/v1/responses"].contains(&path)
}

/// `is_on` tells of each adapter in turn. Only for a request that lists them does a slot drop what it has cached under
/// other adapters, so no other request may use the cache.
pub(super) fn choose_adapters(fields: &mut Fields, is_on: impl Iterator<Item = bool>) {
    let adapters: Vec<_> = is_on
        .enumerate()
        .map(|(id, is_on)| json!({ "id": id, "scale": f64::from(is_on) }))
        .collect();
    fields.set("lora", &adapters);
    if !fields.has("cache_prompt") {
        fields.set("cache_prompt", &true);
    }
}
