//! Giving an encoder our tokens, though Ollama takes only text.
//!
//! Ollama gets a copy of the model in which each token is spelt as its number, and texts that are lists of those numbers.
//! Whatever it does to case, accents and punctuation then changes nothing.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use crate::engine::text::tokenizer::{Tokenizer, WORD_START};
use crate::error::{Error, Kind, Result};
use crate::store::gguf::{self, GgufHeader, Metadata, TOKENS};

pub(super) fn copy_with_numbered_tokens(
    weights: &Path,
    tokenizer: &Tokenizer,
    copy: &Path,
) -> Result<()> {
    let (before, after) = tokenizer.frame()?;
    let ([first], [last]) = (&before[..], &after[..]) else {
        let error = Error::new(
            "Ollama puts one special token on each side of a text, and this model has others",
        );
        return Err(error
            .of_kind(Kind::Unsuitable)
            .with_hint("use --engine llamacpp"));
    };
    let size = GgufHeader::of_file(weights)?.length(TOKENS).unwrap_or(0);
    let numbers = (0..size).map(|id| format!("{WORD_START}{id}")).collect();

    let mut changes = BTreeMap::from([(TOKENS.into(), Metadata::Texts(numbers))]);
    for (role, id) in [
        ("bos", first),
        ("cls", first),
        ("eos", last),
        ("seperator", last),
        ("separator", last),
    ] {
        changes.insert(
            format!("tokenizer.ggml.{role}_token_id"),
            Metadata::Number(*id),
        );
    }
    for role in ["bos", "eos"] {
        changes.insert(
            format!("tokenizer.ggml.add_{role}_token"),
            Metadata::Switch(true),
        );
    }
    gguf::copy_with(weights, &changes, copy)
}

/// Ollama adds the first token and the last itself. It takes an empty text for no input, so there is always a space.
pub(super) fn spell(tokens: Vec<u32>) -> Value {
    let inner = tokens
        .get(1..tokens.len().saturating_sub(1))
        .unwrap_or_default();
    format!(
        " {}",
        Vec::from_iter(inner.iter().map(u32::to_string)).join(" ")
    )
    .into()
}
