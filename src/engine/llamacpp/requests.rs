//! What `llama-server` has no flag for, and so gets in each request: a Modelfile's opening lines, and the adapter.

use bytes::Bytes;
use serde_json::{Value, json};

use crate::openai::{ApiError, Fields};
use crate::store::modelfile::Modelfile;

const COUNT_ROUTE: &str = "/v1/messages/count_tokens";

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

/// Its own order has the temperature last, so that `top_p` and `min_p` would cut another distribution than they do in
/// Transformers and vLLM.
pub(super) const SAMPLERS: &str =
    "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc";

/// Whether a request on this route is given a slot.
pub(super) fn uses_slot(path: &str) -> bool {
    takes_adapters(path) || ["/v1/embeddings", "/rerank", "/v1/rerank"].contains(&path)
}

/// Responses and messages arrive as chats. Only their token counts do not.
pub(super) fn is_chat(path: &str) -> bool {
    ["/v1/chat/completions", COUNT_ROUTE].contains(&path)
}

/// Gives a chat the Modelfile's opening lines.
pub(super) fn open_chat(fields: &mut Fields, path: &str, modelfile: &Modelfile) {
    let mut turns: Vec<Value> = fields.get("messages").unwrap_or_default();
    if turns.is_empty() || !is_chat(path) {
        return;
    }
    modelfile.open_chat(&mut turns);
    // Anthropic's API has a field of its own for the system text.
    if path == COUNT_ROUTE && modelfile.system.is_some() {
        let system = turns.remove(0);
        if !fields.has("system") {
            fields.set("system", &system["content"]);
        }
    }
    fields.set("messages", &turns);
}

/// The date that a template prints unless it is given another. llama.cpp would give it today's.
pub(super) fn fixed_date(template: &str) -> Option<&str> {
    let (_, rest) = template
        .split_once("set date_string = \"")
        .filter(|_| !template.contains("strftime_now"))?;
    Some(rest.split_once('"')?.0)
}

/// It takes a request in vLLM's spelling for one with no text, and gives no tokens.
pub(super) fn spell_tokenize(body: &mut Bytes) -> Result<(), ApiError> {
    let mut fields = Fields::parse(body).unwrap_or_default();
    if fields.has("messages") {
        let message = "llama.cpp tokenizes only text: /apply-template gives that of `messages`";
        return Err(ApiError::invalid(message).of_field("messages"));
    }
    if fields.raw("prompt").is_some() {
        fields.rename("prompt", "content");
        fields.set(
            "add_special",
            &fields.get("add_special_tokens").unwrap_or(true),
        );
        *body = fields.to_bytes();
    }
    Ok(())
}

/// Whether a request on this route can choose its adapters.
pub(super) fn takes_adapters(path: &str) -> bool {
    [
        "/v1/chat/completions",
        "/v1/completions",
        "/completion",
        "/infill",
    ]
    .contains(&path)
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
