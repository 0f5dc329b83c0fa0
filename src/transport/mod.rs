//! Reaching a target: commands, files and byte streams on this machine, over ssh, or in a pod.

mod askpass;
mod host;
pub(crate) mod install;
mod operation;
#[cfg(feature = "kubernetes")]
pub(crate) mod pod;
pub(crate) mod relay;
pub(crate) mod shell;
mod ssh;

use async_trait::async_trait;

pub(crate) use self::askpass::{ASKPASS_SOCKET, Prompter, ask_supervisor};
pub(crate) use self::host::Host;
pub(crate) use self::operation::{Command, Output};
use crate::error::Result;
use crate::os::sockets::Stream;
use crate::types::JobRef;

/// The byte streams that lead to a target's jobs and its store.
#[async_trait]
pub(crate) trait Transport: Send + Sync {
    /// A stream to the job's agent. `None` while the agent has not started.
    async fn dial(&self, job: &JobRef) -> Result<Option<Stream>>;

    /// The stdio of a process that works on the store.
    async fn open_store(&self) -> Result<Stream>;

    /// The other machine that it has logged in to, where endpoints may have supervisors of their own.
    fn login_host(&self) -> Option<&Host> {
        None
    }

    /// The path of the agent's binary, where it is in place before any job is.
    fn agent(&self) -> Option<&str>;

    /// Ends the connection, and whatever was started only to keep it up.
    async fn close(&self);
}
