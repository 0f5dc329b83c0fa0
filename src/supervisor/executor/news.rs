//! What the executor's background tasks tell it.

use crate::error::Error;
use crate::link::Link;
use crate::supervisor::planner::Input;
use crate::types::{JobId, Update};

pub(super) enum News {
    Input(Input),
    Update {
        job: JobId,
        link: Link,
        update: Update,
    },
    Unlinked(JobId),
    LimitRefused {
        job: JobId,
        error: Error,
    },
    /// A query or a dial failed. It will be tried again.
    Fault(Error),
    /// A job has ended, and this is the end of its output.
    CleanedUp {
        job: JobId,
        output: String,
    },
}
