//! Asking an endpoint's supervisor for a change, from outside.

use std::time::Duration;

use rustix::process::Signal;

use super::control::{Channel, Reply, Request};
use super::endpoint_dir::EndpointDir;
use super::record::Record;

use crate::config::ChangeSet;
use crate::error::{Error, Result};
use crate::os::process::{self, Liveness, Process};
use crate::types::status::Event;

/// A supervisor that has not taken a request by then hangs. Another machine may see the shared folder late.
pub(super) const PICKUP_TIMEOUT: Duration = Duration::from_secs(15);
const PICKUP_TIMEOUT_ELSEWHERE: Duration = Duration::from_secs(90);

pub(super) fn pickup_timeout(supervisor: Option<&Process>) -> Duration {
    match supervisor.map(Process::liveness) {
        None | Some(Liveness::Elsewhere) => PICKUP_TIMEOUT_ELSEWHERE,
        Some(Liveness::Alive | Liveness::Gone) => PICKUP_TIMEOUT,
    }
}

/// Returns once the change is saved, with what there is to tell of it.
pub(crate) async fn change(folder: &EndpointDir, changes: ChangeSet) -> Result<Vec<Event>> {
    ask(
        folder,
        &folder.record()?,
        &folder.channel(),
        &Request::Change(changes),
    )
    .await
}

pub(super) async fn ask(
    folder: &EndpointDir,
    record: &Record,
    channel: &Channel,
    request: &impl serde::Serialize,
) -> Reply {
    let name = &record.desired.name;
    let Some(supervisor) = record
        .supervisor
        .as_ref()
        .filter(|_| record.is_supervised())
    else {
        if record.has_ended() {
            return Err(Error::new("it has ended").with_hint("serve it again, as you now want it"));
        }
        return Err(Error::new("it has no supervisor")
            .with_hint(format!("run `llmjob attach {name} --detach` first")));
    };

    // One that was suspended with Ctrl-Z cannot hear.
    if supervisor.liveness() == Liveness::Alive {
        process::signal(supervisor.pid, Signal::CONT);
    }
    let is_alive = || matches!(folder.read(), Ok(Some(now)) if now.is_supervised() && now.status.pid == record.status.pid);
    channel
        .ask(request, pickup_timeout(Some(supervisor)), is_alive)
        .await
}
