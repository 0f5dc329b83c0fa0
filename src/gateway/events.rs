//! Reading a stream that the gateway has already seen to: it is whole, or else ends with an error.

use axum::body::Body;
use http::StatusCode;
use http_body_util::BodyExt;
use serde_json::Value;

use super::failures::broken;
use super::sse::{self, Dialect, Splitter};
use crate::openai::ApiError;

/// Those of a chat or a completion.
pub(super) struct Events {
    body: Body,
    splitter: Splitter,
}

impl Events {
    pub fn of(body: Body) -> Self {
        Self {
            body,
            splitter: Splitter::default(),
        }
    }

    /// `None` at the orderly end.
    pub async fn next(&mut self) -> Result<Option<Value>, ApiError> {
        loop {
            while let Some(event) = self.splitter.next(Dialect::Chat) {
                if let Some(words) = sse::failure(&event) {
                    return Err(ApiError::new(
                        StatusCode::BAD_GATEWAY,
                        "engine_failed",
                        words,
                    ));
                }
                if let Some(json) = sse::json(&event)? {
                    return Ok(Some(json.into()));
                }
            }
            let Some(frame) = self.body.frame().await else {
                // Some servers leave out the last event's blank line.
                let last = self.splitter.take_unfinished().unwrap_or_default();
                return Ok(sse::json(&last)?.map(Value::from));
            };
            self.splitter
                .push(frame.map_err(broken)?.into_data().unwrap_or_default());
        }
    }
}
