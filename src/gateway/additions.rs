//! What the gateway adds to a request before an engine sees it, so that its answer can be counted and recovered.

use serde_json::{Value, json};

use super::queue::Replica;
use super::sse::Dialect;
use crate::openai::Fields;

/// With any of these an answer is more than plain text, or depends on being generated from its start.
const BEYOND_PLAIN_TEXT: [&str; 16] = [
    "min_tokens",
    "guided_choice",
    "guided_regex",
    "guided_grammar",
    "tools",
    "functions",
    "response_format",
    "grammar",
    "json_schema",
    "guided_json",
    "structured_outputs",
    "logprobs",
    "n_probs",
    "echo",
    "suffix",
    "audio",
];

/// All that is read of a message, whose content may be large.
#[derive(serde::Deserialize)]
struct MessageRole {
    role: AdditionRole,
}

#[derive(PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum AdditionRole {
    Assistant,
    #[serde(other)]
    Other,
}

/// The fields that were added to a request.
#[derive(Clone, Copy, Default)]
pub(super) struct Added {
    pub seed: bool,
    pub usage: bool,
}

pub(super) fn asks_for_usage(fields: &Fields) -> bool {
    fields
        .get::<Value>("stream_options")
        .is_some_and(|options| options["include_usage"] == true)
}

/// Whether this replica could carry on from the text of an answer to this request.
pub(super) fn can_continue(fields: &Fields, dialect: Dialect, replica: &Replica) -> bool {
    let is_plain_text =
        !BEYOND_PLAIN_TEXT.iter().any(|name| fields.has(name)) && fields.get("n").unwrap_or(1) == 1;
    if !replica.serving.continues || !is_plain_text {
        return false;
    }
    if dialect == Dialect::Chat {
        let messages: Vec<MessageRole> = fields.get("messages").unwrap_or_default();
        return messages
            .last()
            .is_some_and(|last| last.role != AdditionRole::Assistant);
    }
    fields
        .raw("prompt")
        .is_some_and(|prompt| prompt.starts_with(b"\""))
}

/// Adds to a stream's request what the gateway may need of its answer, and nothing where it needs nothing.
pub(super) fn prepare(
    fields: &mut Fields,
    dialect: Dialect,
    replica: &Replica,
    recover: bool,
) -> Added {
    if !dialect.has_choices() || !fields.has("stream") {
        return Added::default();
    }
    let is_unseeded = fields.get::<f64>("seed").is_none_or(|seed| seed < 0.0)
        && fields.get("temperature") != Some(0.0);
    let added = Added {
        seed: recover
            && is_unseeded
            && !replica.serving.is_seeded
            && !can_continue(fields, dialect, replica),
        usage: replica.quirks().must_be_asked_for_usage && !fields.has("stream_options"),
    };
    if added.seed {
        fields.set("seed", &(getrandom::u32().unwrap_or(1) >> 1));
    }
    if added.usage {
        fields.set("stream_options", &json!({ "include_usage": true }));
    }
    added
}
