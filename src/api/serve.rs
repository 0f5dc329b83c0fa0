//! Starting an endpoint, and adopting one that has lost its supervisor.

use super::client::Client;
use super::endpoint::Endpoint;
use super::spec::Spec;
use crate::control::daemon::{self, DaemonTask, ForwardOrder};
use crate::control::{Machines, Until};
use crate::error::{Error, Result};
use crate::supervisor::Assignment;
use crate::transport::Prompter;
use crate::types::status::Status;
use crate::types::units::Port;

impl Client {
    /// A spec's own way of answering ssh comes first.
    pub(super) fn machines_for(&self, spec: &Spec) -> Machines {
        let own = self.machines.here.prompter.clone();
        self.machines.with_prompter(Prompter {
            answer: spec.prompter.answer.clone().or(own.answer),
            show: own.show,
        })
    }

    async fn assignment_for(&self, spec: &Spec) -> Result<Assignment> {
        let assignment: Assignment = spec.resolve(self.home())?.into();
        self.machines.free_name(assignment.name()).await?;
        Ok(assignment)
    }

    /// Starts an endpoint that this process supervises, as [`Endpoint::start`] does.
    ///
    /// # Errors
    ///
    /// As for [`Endpoint::start`].
    pub async fn start(&self, spec: &Spec) -> Result<Endpoint> {
        Endpoint::launch(
            self.machines_for(spec).here,
            self.assignment_for(spec).await?,
        )
        .await
    }

    /// Starts an endpoint in a process of its own, which outlives this one, and returns its URL.
    ///
    /// While this runs, TERM, INT and HUP stop the new endpoint instead of this process, and afterwards they are
    /// ignored unless the program listens for them.
    ///
    /// # Errors
    ///
    /// If the endpoint cannot be started, or ends first.
    pub async fn start_detached(&self, spec: &Spec, until: Until) -> Result<String> {
        let task = DaemonTask::Supervise(self.assignment_for(spec).await?);
        start_daemon(&self.machines_for(spec), task, until).await
    }

    /// Adopts an endpoint that has lost its supervisor, on the port that it had unless another is given.
    ///
    /// # Errors
    ///
    /// As for [`Endpoint::attach`].
    pub async fn attach(&self, name: &str, port: Option<Port>) -> Result<Endpoint> {
        if let Some(pointer) = self.control(name)?.pointer() {
            return Err(
                Error::new(format!("{name} is supervised on {}", pointer.pool.target))
                    .with_hint("`Client::forward_again` brings its port here"),
            );
        }
        Endpoint::launch(
            self.machines.here.clone(),
            Assignment::Attach {
                name: name.into(),
                port,
            },
        )
        .await
    }

    /// As [`attach`](Self::attach), in a process of its own as with [`start_detached`](Self::start_detached). If
    /// the endpoint is supervised on another machine, that process keeps its port here.
    ///
    /// # Errors
    ///
    /// If the endpoint cannot be adopted, or ends first.
    pub async fn attach_detached(
        &self,
        name: &str,
        port: Option<Port>,
        until: Until,
    ) -> Result<String> {
        let task = match self.control(name)?.pointer() {
            Some(pointer) => DaemonTask::Forward(ForwardOrder::again(pointer, port)),
            None => DaemonTask::Supervise(Assignment::Attach {
                name: name.into(),
                port,
            }),
        };
        start_daemon(&self.machines, task, until).await
    }

    /// As [`Spec::dry_run`], with the reasons as this client's events.
    ///
    /// # Errors
    ///
    /// As for [`Spec::dry_run`].
    pub async fn dry_run(&self, spec: &Spec) -> Result<String> {
        let here = self.machines_for(spec).here;
        spec.dry_run_in(&here.home, &here.prompter, &*here.listener)
            .await
    }

    /// The endpoint that this spec asks for, if it has a supervisor already, and a port on this machine.
    ///
    /// # Errors
    ///
    /// If the spec is wrong.
    pub fn find_running(&self, spec: &Spec) -> Result<Option<Status>> {
        let desired = spec.resolve(self.home())?.desired;
        self.control(&desired.name)?.status_if_meant_by(desired)
    }
}

pub(super) async fn start_daemon(
    machines: &Machines,
    task: DaemonTask,
    until: Until,
) -> Result<String> {
    daemon::start(
        task,
        until,
        &machines.here.prompter,
        &*machines.here.listener,
    )
    .await
}

impl Endpoint {
    /// Takes the port and starts getting a job. Clients can connect at once: their requests are held until it serves.
    ///
    /// If an endpoint with the same name and spec has lost its supervisor, it is adopted.
    ///
    /// # Errors
    ///
    /// If the spec is wrong, or the name or port is taken. Later failures come from [`ready`](Self::ready) and
    /// [`wait`](Self::wait).
    pub async fn start(spec: Spec) -> Result<Self> {
        Client::new()?.start(&spec).await
    }

    /// Adopts an endpoint that has lost its supervisor, on the port that it had.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, it has a supervisor, or its port is taken.
    pub async fn attach(name: &str) -> Result<Self> {
        Client::new()?.attach(name, None).await
    }
}
