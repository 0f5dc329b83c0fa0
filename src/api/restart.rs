//! Serving an ended endpoint again.

use super::client::Client;
use super::endpoint::Endpoint;
use super::serve::start_daemon;
use crate::config::Supervision;
use crate::control::Until;
use crate::control::calls::GetStatus;
use crate::control::daemon::{DaemonTask, ForwardOrder};
use crate::error::{Error, Result};
use crate::supervisor::Assignment;
use crate::types::status::State;
use crate::types::units::Port;

impl Client {
    /// Serves an ended endpoint again, with the models, options, port and keys that it last had. Its time and its budget
    /// start afresh. If a model has a relative path, the current folder must be
    /// [the one that it was started in](crate::Inspection::folder).
    ///
    /// # Errors
    ///
    /// If it has not ended, was unattended, or its port is taken.
    pub async fn restart(&self, name: &str) -> Result<Endpoint> {
        match self.task_to_restart(name).await? {
            (DaemonTask::Supervise(assignment), Supervision::Attended) => {
                Endpoint::launch(self.machines.here.clone(), assignment).await
            }
            _ => Err(
                Error::new(format!("{name} is not for this process to supervise"))
                    .with_hint(format!("run `llmjob restart {name} --detach`")),
            ),
        }
    }

    /// As [`restart`](Self::restart), in a process of its own as with [`start_detached`](Self::start_detached), or on the
    /// login node where it was supervised before. Returns its URL.
    ///
    /// # Errors
    ///
    /// If it has not ended, its port is taken, or it ends first.
    pub async fn restart_detached(&self, name: &str, until: Until) -> Result<String> {
        let (task, _) = self.task_to_restart(name).await?;
        start_daemon(&self.machines, task, until).await
    }

    async fn task_to_restart(&self, name: &str) -> Result<(DaemonTask, Supervision)> {
        let control = self.control(name)?;
        let last = control.receive(control.call(GetStatus(name.into())).await?);
        let supervision = last.desired.supervision;
        if last.status.state != State::Ended {
            let error = Error::new(format!(
                "{name} is {}, and has not ended",
                last.status.state
            ));
            return Err(error.with_hint(format!("run `llmjob stop {name}` first")));
        }
        if supervision.runs_batch() {
            let error = Error::new(format!("{name} was an unattended batch's endpoint"));
            return Err(error.with_hint("run that batch's command again"));
        }
        if last.desired.models.is_empty() {
            let error = Error::new(format!("the options of {name} were lost"));
            return Err(error.with_hint("start it with `llmjob serve`"));
        }

        let assignment = Assignment::Serve {
            desired: last.desired.into(),
            warnings: Vec::new(),
            inherits_since: last.status.started_at(),
            is_restart: true,
        };
        let task = match control.pointer() {
            Some(pointer) => DaemonTask::Forward(ForwardOrder {
                start: Some(assignment),
                on_ready: pointer.on_ready.clone(),
                ..ForwardOrder::again(pointer, pointer.port.map(Port::Fixed))
            }),
            None => DaemonTask::Supervise(assignment),
        };
        Ok((task, supervision))
    }
}
