//! The requests to stop that a supervisor gets: from its own process, and from others through its directory.

use std::time::Duration;

use tokio::sync::mpsc;

use super::planner::Input;
use crate::registry::EndpointDir;

/// Whether a stop waits for requests in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    Orderly,
    Forced,
    /// There are none, since the batch that the endpoint was for is complete.
    Finished,
}

impl From<Urgency> for Input {
    fn from(urgency: Urgency) -> Self {
        match urgency {
            Urgency::Orderly => Self::Stop { force: false },
            Urgency::Forced => Self::Stop { force: true },
            Urgency::Finished => Self::Finish,
        }
    }
}

pub(super) struct StopRequests {
    dir: EndpointDir,
    own: mpsc::UnboundedReceiver<Urgency>,
}

impl StopRequests {
    pub fn new(dir: EndpointDir) -> (mpsc::UnboundedSender<Urgency>, Self) {
        let (sender, own) = mpsc::unbounded_channel();
        (sender, Self { dir, own })
    }

    /// Looks in the directory once, and then waits for this process.
    pub async fn next_within(&mut self, timeout: Duration) -> Option<Urgency> {
        if self.dir.take_stop_request() {
            return Some(Urgency::Orderly);
        }
        tokio::select! {
            Some(urgency) = self.own.recv() => Some(urgency),
            () = tokio::time::sleep(timeout) => None,
        }
    }
}
