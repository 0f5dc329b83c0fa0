//! How many connections may be open at once, and refusing the rest.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::openai::ApiError;

/// Or this many for each slot, if that is more: enough for the requests that are served and those that may wait.
const MAX_CONNECTIONS: usize = 8192;
const CONNECTIONS_FOR_EACH_SLOT: usize = 4;
/// Refused connections that are kept open for a moment: closing one with unread bytes would destroy the refusal.
const MAX_LINGERING: usize = 32;
const LINGER: Duration = Duration::from_secs(1);

/// The connections that may be open at once to an endpoint with this many slots.
pub(crate) fn max_connections(slots: usize, descriptors: usize) -> usize {
    MAX_CONNECTIONS
        .max(slots * CONNECTIONS_FOR_EACH_SLOT)
        .min(descriptors)
}

pub(crate) struct ConnectionLimit {
    descriptors: usize,
    free: Arc<Semaphore>,
    lingering: Arc<Semaphore>,
}

impl ConnectionLimit {
    pub fn new(descriptors: usize) -> Self {
        let descriptors = descriptors.min(Semaphore::MAX_PERMITS);
        Self {
            descriptors,
            free: Semaphore::new(descriptors).into(),
            lingering: Semaphore::new(MAX_LINGERING).into(),
        }
    }

    /// The last eighth are the owner's, so that no other user of the machine can take them all.
    pub fn take(&self, is_owner: bool, slots: usize) -> Option<OwnedSemaphorePermit> {
        let most = max_connections(slots, self.descriptors);
        let allowed = if is_owner { most } else { most - most / 8 };
        if self.descriptors - self.free.available_permits() >= allowed {
            return None;
        }
        self.free.clone().try_acquire_owned().ok()
    }

    pub fn refuse(&self, mut stream: TcpStream, slots: usize) {
        let message = format!(
            "this endpoint takes {} connections at once: close some, or raise `ulimit -Hn`",
            max_connections(slots, self.descriptors)
        );
        let refusal = ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "too_many_connections",
            message,
        );
        // A new socket has room for this.
        rustix::io::write(&stream, refusal.to_http().as_bytes()).ok();
        if let Ok(permit) = self.lingering.clone().try_acquire_owned() {
            tokio::spawn(tokio::time::timeout(LINGER, async move {
                let _held = permit;
                stream.shutdown().await?;
                tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strangers_cannot_take_the_owners_last_seats() {
        let limit = ConnectionLimit::new(16);
        let taken = [false, true]
            .map(|is_owner| Vec::from_iter(std::iter::from_fn(|| limit.take(is_owner, 0))));
        assert_eq!(taken.map(|limit| limit.len()), [14, 2]);
    }
}
