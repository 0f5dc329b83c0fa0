//! The calls that a running supervisor takes from other processes, through its endpoint's directory.

use std::time::Duration;

use rustix::process::Signal;

use super::endpoint_dir::EndpointDir;
use crate::config::ChangeSet;
use crate::error::{Error, Result};
use crate::os::process::{self, Liveness, Process};
use crate::rpc::{self, Call};
use crate::types::status::Event;

/// A supervisor that has not taken a request by then hangs. Another machine may see the shared directory late.
pub(super) const PICKUP_TIMEOUT: Duration = Duration::from_secs(15);
const PICKUP_TIMEOUT_ELSEWHERE: Duration = Duration::from_secs(90);

rpc::calls! {
    /// Is answered once the change is saved, with the notes and warnings about it.
    Amend(ChangeSet) -> Vec<Event>;
    /// Is answered once the gateway accepts the keys that are on disk, and no others.
    ReloadKeys() -> ();
}

pub(super) fn pickup_timeout(supervisor: Option<&Process>) -> Duration {
    match supervisor.map(Process::liveness) {
        None | Some(Liveness::Elsewhere) => PICKUP_TIMEOUT_ELSEWHERE,
        Some(Liveness::Alive | Liveness::Gone) => PICKUP_TIMEOUT,
    }
}

pub(crate) async fn call_supervisor<C: Call>(dir: &EndpointDir, call: C) -> Result<C::Reply> {
    let record = dir.record()?;
    if record.has_ended() {
        return Err(Error::new("it has ended").with_hint("serve it again, as you now want it"));
    }

    let Some(supervisor) = record
        .supervisor
        .as_ref()
        .filter(|_| record.is_supervised())
    else {
        let hint = format!("run `llmjob attach {} --detach` first", record.desired.name);
        return Err(Error::new("it has no supervisor").with_hint(hint));
    };
    // One that was suspended with Ctrl-Z could not answer.
    if supervisor.liveness() == Liveness::Alive {
        process::signal(supervisor.pid, Signal::CONT);
    }

    let is_alive = || matches!(dir.read(), Ok(Some(now)) if now.is_supervised() && now.supervisor == record.supervisor);
    dir.mailbox()
        .call(call, pickup_timeout(Some(supervisor)), is_alive)
        .await
}
