//! Many rows' texts in one request for embeddings, and its answer as one for each row.

use bytes::Bytes;
use serde_json::{Value, json};

use super::answer::Answer;
use super::item::Item;
use crate::translate::items;

const TEXTS_AT_ONCE: usize = 64;

/// A line's result must hold the engine's whole response to that line, so only rows are packed.
pub(super) fn can_be_packed(item: &Item) -> bool {
    item.is_row && item.embeds()
}

pub(super) fn can_join(pack: &[Item], item: &Item) -> bool {
    pack.len() < TEXTS_AT_ONCE
        && pack
            .first()
            .is_none_or(|first| first.body.raw("model") == item.body.raw("model"))
}

/// The items differ only in their `input`.
pub(super) fn pack(items: &[Item]) -> Bytes {
    let mut body = items
        .first()
        .map(|item| item.body.clone())
        .unwrap_or_default();
    body.set(
        "input",
        &Vec::from_iter(items.iter().map(|item| item.body.value("input"))),
    );
    body.to_bytes()
}

/// `None` unless each text has its vector.
pub(super) fn unpack(answer: &Answer, count: usize) -> Option<Vec<Answer>> {
    let whole: Value = serde_json::from_slice(&answer.body).ok()?;
    let vectors = items(&whole["data"]);
    let part = |index: usize| {
        let vector = vectors.iter().find(|vector| vector["index"] == index)?;
        let mut body = json!({ "data": [{ "embedding": vector["embedding"] }] });
        if index == 0 {
            body["usage"] = whole["usage"].clone();
        }
        Some(Answer {
            body: body.to_string().into(),
            ..answer.clone()
        })
    };
    (0..count).map(part).collect()
}
