//! What gave an answer. The gateway tells it in a header, and each result keeps it.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::types::Sampling;

const HEADER: &str = "llmjob-origin";

/// The `llmjob` field of a result: what it answers, and what gave it. The first release wrote no `request` or `source`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Origin {
    pub version: u64,
    pub request: Option<String>,
    /// The limit in a row's request, which a later run may raise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
    pub model: Option<String>,
    pub source: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    pub digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stamp: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter_stamp: Option<String>,
    pub engine: Option<String>,
    pub engine_version: Option<String>,
    pub gpu: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<u32>,
    /// What holds where a request in OpenAI's API does not say. `None` for the user's command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_sampling: Option<Sampling>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<super::pace::TimeShare>,
}

impl Origin {
    pub fn add_to(&self, headers: &mut HeaderMap) {
        let json = serde_json::to_vec(self).unwrap_or_default();
        if let Ok(value) = HeaderValue::try_from(STANDARD.encode(json)) {
            headers.insert(HEADER, value);
        }
    }

    /// `None` for a request that was refused before it had a model.
    pub(super) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        serde_json::from_slice(&STANDARD.decode(headers.get(HEADER)?).ok()?).ok()
    }
}
