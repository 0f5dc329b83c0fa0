//! Keeping people's cached prompts apart. Whoever shares a cache can confirm another's prompt, by a count or by a clock.

use bytes::Bytes;
use http::{HeaderMap, Request};

use crate::openai::{CACHE_OWNER_HEADER, Fields};
use crate::store::Digest;

/// Whose cache a request may use. Requests that name nobody, as on an endpoint without keys, all share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct CacheOwner(pub(super) Option<u64>);

impl CacheOwner {
    pub fn take_from(headers: &mut HeaderMap) -> Self {
        let given = headers.remove(CACHE_OWNER_HEADER);
        Self(given.and_then(|owner| owner.to_str().ok()?.parse().ok()))
    }

    /// Sets vLLM's `cache_salt`, and lets `more` set other fields. A client's own salt divides its cache further.
    pub(super) fn salt(self, request: &mut Request<Bytes>, more: impl FnOnce(&mut Fields)) {
        let Some(owner) = self.0 else { return };
        if let Ok(mut fields) = Fields::parse(request.body()) {
            let salt = Digest::of(format!("{owner} {}", fields.value("cache_salt")));
            fields.set("cache_salt", &salt.hex());
            more(&mut fields);
            *request.body_mut() = fields.to_bytes();
        }
    }
}
