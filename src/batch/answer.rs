//! An endpoint's answer to one of a batch's requests.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use super::earlier;
use super::item::Item;
use super::model::BatchModel;
use super::origin::Origin;
use crate::openai::{self, ApiError, SHOULD_RETRY_HEADER};
use crate::translate::INVALID_ANSWER;

/// An endpoint's whole answer to one line.
#[derive(Clone)]
pub(crate) struct Answer {
    pub status: StatusCode,
    pub body: Bytes,
    pub origin: Origin,

    /// Set if asking again may go better: the least time to wait first.
    pub(super) retry_after: Option<Duration>,
}

impl Answer {
    pub fn new(status: StatusCode, headers: &HeaderMap, body: Bytes) -> Self {
        let is_passing = matches!(status.as_u16(), 408 | 429 | 500 | 502..)
            && headers
                .get(SHOULD_RETRY_HEADER)
                .is_none_or(|advice| advice != "false")
            // The model has done its work, and would mostly do the same again.
            && openai::last_value(&body, "\"code\"").is_none_or(|code| code != INVALID_ANSWER);
        let asked = headers
            .get(http::header::RETRY_AFTER)
            .and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        let retry_after = is_passing.then(|| Duration::from_secs(asked.unwrap_or(0)));
        Self {
            status,
            body,
            origin: Origin::from_headers(headers).unwrap_or_default(),
            retry_after,
        }
    }

    /// For a request that no engine has seen.
    pub fn refusal(error: &ApiError) -> Self {
        Self {
            retry_after: None,
            ..Self::new(
                error.status(),
                &HeaderMap::new(),
                error.to_json().to_string().into(),
            )
        }
    }

    /// The first of these counts that its usage has.
    fn count(&self, keys: &[&str]) -> u64 {
        keys.iter()
            .find_map(|key| openai::last_value(&self.body, key)?.as_u64())
            .unwrap_or(0)
    }

    pub(super) fn prompt_tokens(&self) -> u64 {
        self.count(&["\"prompt_tokens\"", "\"input_tokens\""])
    }

    pub(super) fn written_tokens(&self) -> u64 {
        self.count(&["\"completion_tokens\"", "\"output_tokens\""])
    }

    pub(super) fn cached_tokens(&self) -> u64 {
        self.count(&["\"cached_tokens\"", "\"cache_read_input_tokens\""])
    }

    /// Those that were written, or else those that were read.
    pub(super) fn tokens(&self) -> u64 {
        Some(self.written_tokens())
            .filter(|count| *count > 0)
            .unwrap_or_else(|| self.prompt_tokens())
    }

    pub(super) fn tie_to(&mut self, item: &Item, model: &BatchModel) {
        self.origin.version = earlier::VERSION.into();
        self.origin.request = Some(item.request_id());
        self.origin.model = Some(model.name.clone());
        self.origin.max_tokens = item.max_tokens();
        self.origin
            .source
            .get_or_insert_with(|| model.source.clone());
    }
}
