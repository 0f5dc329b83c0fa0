//! Making up, in each request, for what Ollama's API passes over in silence.

use serde_json::{Map, Value};

use crate::openai::{ApiError, Fields};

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
/// On its OpenAI routes Ollama gives these OpenAI's defaults, over the Modelfile's.
const OVERRIDDEN: [&str; 4] = [
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
];

/// A client must not unload the model, or have it loaded again in another size.
pub(super) fn confine_native(fields: &mut Fields) {
    for name in ["keep_alive", "shift"] {
        fields.remove(name);
    }
    if let Some(mut options) = fields.get::<Map<String, Value>>("options") {
        options.retain(|name, _| !LOAD_OPTIONS.contains(&name.as_str()));
        fields.set("options", &options);
    }
    fields.set("truncate", &fields.get("truncate").unwrap_or(false));
}

/// `parameters` are the Modelfile's.
pub(super) fn adapt(
    fields: &mut Fields,
    path: &str,
    context: u32,
    parameters: &Map<String, Value>,
) -> Result<(), ApiError> {
    if fields.get::<u64>("n") > Some(1) {
        return Err(ApiError::invalid(
            "Ollama gives one choice: send the request n times, or use --engine llamacpp",
        ));
    }
    if path.ends_with("tokenize") {
        return Err(ApiError::not_found(format!(
            "Ollama has no {path}: use --engine llamacpp"
        )));
    }
    for name in OVERRIDDEN {
        if let Some(value) = parameters.get(name).filter(|_| !fields.has(name)) {
            fields.set(name, value);
        }
    }
    if path.ends_with("/completions") {
        // With no limit Ollama forgets the start of the context and writes on, for ten times its length.
        let asked = fields
            .get::<u64>("max_completion_tokens")
            .or_else(|| fields.get("max_tokens"));
        let limit = asked.or_else(|| parameters.get("num_predict")?.as_u64());
        fields.set("max_tokens", &limit.unwrap_or(u64::MAX).min(context.into()));
    }
    Ok(())
}
