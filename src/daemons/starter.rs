//! The command that has started this daemon, for as long as it waits.

use std::sync::Arc;

use tokio::sync::oneshot;

use crate::control::Until;
use crate::control::daemon::Startup;
use crate::error::Result;
use crate::rpc::Parts;
use crate::types::status::Status;

pub(super) struct Starter {
    until: Until,
    parts: Arc<Parts<Startup>>,
    reply: Option<oneshot::Sender<Result<String>>>,
}

impl Starter {
    pub fn new(
        until: Until,
        parts: Arc<Parts<Startup>>,
        reply: oneshot::Sender<Result<String>>,
    ) -> Self {
        Self {
            until,
            parts,
            reply: Some(reply),
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.reply.is_some()
    }

    pub fn report_started(&self) {
        self.parts.send(Startup::Started);
    }

    /// Whether it waits only for the scheduler to have a job, and that is so.
    pub fn is_content_with_queue(&self, status: &Status) -> bool {
        self.until == Until::Queued && status.jobs.iter().any(|job| job.id.is_some())
    }

    /// Gives it the URL, or why there is none. Only the first reply counts.
    pub fn reply(&mut self, outcome: Result<String>) {
        if let Some(reply) = self.reply.take() {
            reply.send(outcome).ok();
        }
    }
}
