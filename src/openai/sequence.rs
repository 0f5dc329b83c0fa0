//! A batch's word that a request belongs to a run of them that start alike, so that its prompt stays cached for the next.

use std::time::Duration;

use http::{HeaderMap, HeaderValue};

const HEADER: &str = "llmjob-sequence";

/// Where a request stands among those that share the start of their prompts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sequence {
    /// An earlier one has just put that start in a cache.
    pub follows: bool,
    /// Another is sent as soon as this one is answered.
    pub is_followed: bool,
}

impl Sequence {
    /// How long room is kept for a follower.
    pub const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(10);

    pub fn of(headers: &HeaderMap) -> Self {
        let place = headers.get(HEADER).map(HeaderValue::as_bytes);
        Self {
            follows: matches!(place, Some(b"middle" | b"last")),
            is_followed: matches!(place, Some(b"first" | b"middle")),
        }
    }

    pub fn to_headers(self) -> HeaderMap {
        let place = match (self.follows, self.is_followed) {
            (false, false) => return HeaderMap::new(),
            (false, true) => "first",
            (true, true) => "middle",
            (true, false) => "last",
        };
        let mut headers = HeaderMap::new();
        headers.insert(HEADER, HeaderValue::from_static(place));
        headers
    }
}
