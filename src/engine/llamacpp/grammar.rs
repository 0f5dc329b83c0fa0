//! Constraints in llama.cpp's own fields. Given a grammar that it cannot parse, b9222 answers with no constraint at all.

use serde_json::{Value, json};

use crate::engine::EngineClient;
use crate::error::Result;
use crate::openai::{ApiError, Fields};
use crate::translate::{formats, text};

/// No model carries on a count with this, unless a grammar makes it.
const MARK: &str = "~";

/// Its own routes do not pass through the gateway's translation.
pub(super) fn rewrite_schema(fields: &mut Fields) -> Result<(), ApiError> {
    if let Some(schema) = fields.get::<Value>("json_schema").filter(Value::is_object) {
        let rewritten = formats::for_llama_cpp(&schema)
            .map_err(|reason| ApiError::invalid(reason).of_field("json_schema"))?;
        fields.set("json_schema", &rewritten);
    }
    Ok(())
}

/// Asks for one token under the same rules, with a root that forces a mark.
pub(super) async fn parses(grammar: &str, client: &EngineClient) -> Result<bool> {
    let marked = format!(
        "{}\nroot ::= \"{MARK}\" rootx\n",
        grammar.replace("root", "rootx")
    );
    let probe = json!({ "prompt": "One, two,", "n_predict": 1, "temperature": 0, "cache_prompt": false, "grammar": marked });
    let reply = client.post("/completion", &probe).await?.json();
    Ok(text(&reply["content"]).starts_with(MARK))
}
