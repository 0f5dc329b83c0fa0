//! One request of a batch, and the fingerprints that tie a result to it.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::origin::Origin;
use crate::openai::Fields;
use crate::store::Digest;

pub(super) const CHAT: &str = "/v1/chat/completions";
pub(super) const EMBEDDINGS: &str = "/v1/embeddings";

pub(crate) struct Item {
    pub custom_id: String,
    pub url: String,
    pub body: Fields,
    pub(super) is_row: bool,
    /// Why it gets an error without being asked.
    pub(super) refusal: Option<&'static str>,
}

impl Item {
    pub fn model(&self) -> Option<String> {
        self.body.get("model")
    }

    pub(super) fn fall_back_on(&mut self, model: &str) {
        if self.model().is_none() {
            self.body.set("model", &model);
        }
    }

    /// Its fingerprint, as a result records it.
    pub(super) fn request_id(&self) -> String {
        format!("{:016x}", self.fingerprint())
    }

    /// The limit that a table's rows are given.
    pub(super) fn max_tokens(&self) -> Option<u64> {
        self.body.get("max_tokens").filter(|_| self.is_row)
    }

    /// Whether a result is for this request, or for the same with another limit of tokens.
    pub(super) fn is_answered_by(&self, origin: &Origin) -> bool {
        let is_recorded = |fingerprint: u64| origin.request == Some(format!("{fingerprint:016x}"));
        is_recorded(self.fingerprint()) || is_recorded(self.fingerprint_under(origin.max_tokens))
    }

    pub(super) fn fingerprint_under(&self, max_tokens: Option<u64>) -> u64 {
        let mut body = self.body.clone();
        match max_tokens {
            Some(limit) => body.set("max_tokens", &limit),
            None => body.remove("max_tokens"),
        }
        Self {
            body,
            url: self.url.clone(),
            custom_id: String::new(),
            ..*self
        }
        .fingerprint()
    }

    /// Stands for what is asked, whatever its spacing or the order of its keys. The model is recorded beside it.
    pub(super) fn fingerprint(&self) -> u64 {
        let value = |name: &str| {
            self.body
                .get(name)
                .unwrap_or_else(|| json!(self.body.raw(name)))
        };
        let asked = self
            .body
            .names()
            .filter(|name| *name != "model")
            .map(|name| (name.to_owned(), value(name)));
        let mut request = json!([self.url, Value::Object(asked.collect())]);
        request.sort_all_objects();
        u64::from_str_radix(&Digest::of(request.to_string()).hex()[..16], 16).unwrap_or_default()
    }
}

/// Stands for a `custom_id`, so that a million of them take little memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ItemKey([u64; 2]);

impl ItemKey {
    pub fn of(custom_id: &str) -> Self {
        let half = |salt: u8| {
            let mut hasher = DefaultHasher::new();
            (salt, custom_id).hash(&mut hasher);
            hasher.finish()
        };
        Self([half(0), half(1)])
    }
}
