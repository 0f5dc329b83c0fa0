//! The pages that are open. Each waits for news between its polls, and so learns of the end before the port closes.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::error::Error;
use crate::os::lock;
use crate::types::status::Status;

const POLL_GAP: Duration = Duration::from_secs(2);
/// For a page that is between two polls to send its next.
const TURNAROUND: Duration = Duration::from_millis(500);

/// How an endpoint stood when its port closed.
#[derive(Clone)]
pub(crate) struct LastStatus {
    pub status: Status,
    pub error: Option<Error>,
}

#[derive(Default)]
pub(crate) struct Audience {
    last: watch::Sender<Option<LastStatus>>,
    polled_at: Mutex<Option<Instant>>,
}

impl Audience {
    /// Takes a page's poll, and holds it for a moment if it `waits`.
    pub(in crate::gateway) async fn poll(&self, waits: bool) -> Option<LastStatus> {
        if waits {
            *lock(&self.polled_at) = Some(Instant::now());
            timeout(POLL_GAP, self.last.subscribe().wait_for(Option::is_some))
                .await
                .ok();
        }
        self.last.borrow().clone()
    }

    pub async fn report_end(&self, last: LastStatus) {
        self.last.send_replace(Some(last));
        let is_watched =
            lock(&self.polled_at).is_some_and(|at| at.elapsed() < POLL_GAP + TURNAROUND);
        if is_watched {
            sleep(TURNAROUND).await;
        }
    }
}
