//! The calls that start an endpoint on a login node or find one there, and give it a port here.

use super::client::Client;
use super::serve::start_daemon;
use super::site::Place;
use super::spec::Spec;
use crate::config::{Config, Supervision};
use crate::control::Until;
use crate::control::daemon::{DaemonTask, ForwardOrder};
use crate::daemons::Forward;
use crate::error::{Context, Error, Hint, Result};
use crate::supervisor::Assignment;
use crate::types::units::Port;

/// Where an unattended endpoint's supervisor is to run.
enum Start {
    Here(Assignment),
    OnLoginNode(ForwardOrder),
}

impl Client {
    /// Finds an endpoint on a host that ssh reaches, and takes a port here for it. With no name, it is the only one there.
    /// From then on this machine knows it by its name.
    ///
    /// # Errors
    ///
    /// If it does not run there, or the port is taken.
    pub async fn forward(
        &self,
        place: &Place,
        name: Option<&str>,
        port: Option<Port>,
    ) -> Result<Forward> {
        Forward::open(&self.machines, self.order_for(place, name, port)?).await
    }

    /// As [`forward`](Self::forward), in a process of its own that outlives this one. Returns the URL.
    ///
    /// # Errors
    ///
    /// If it does not run there, the port is taken, or it ends first.
    pub async fn forward_detached(
        &self,
        place: &Place,
        name: Option<&str>,
        port: Option<Port>,
        until: Until,
    ) -> Result<String> {
        start_daemon(
            &self.machines,
            DaemonTask::Forward(self.order_for(place, name, port)?),
            until,
        )
        .await
    }

    /// Whether this names an endpoint on another machine, to which no port here leads now.
    ///
    /// # Errors
    ///
    /// If what this machine keeps of it cannot be read.
    pub fn lacks_port(&self, name: &str) -> Result<bool> {
        Ok(self
            .control(name)?
            .pointer()
            .is_some_and(|pointer| pointer.forwarder().is_none()))
    }

    /// As [`forward`](Self::forward), for an endpoint that this machine has started or forwarded before.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, it has ended, or the port is taken.
    pub async fn forward_again(&self, name: &str, port: Option<Port>) -> Result<Forward> {
        let control = self.control(name)?;
        let pointer = control
            .pointer()
            .context(format!("{name} is not known to be on another machine"));
        let pointer = pointer.hint("`Client::forward` takes the place where it is")?;
        Forward::open(&self.machines, ForwardOrder::again(pointer, port)).await
    }

    /// Starts an endpoint whose supervisor runs on the target's login node, and returns its URL. If that is another
    /// machine, a process of its own keeps the port here. The endpoint outlives both, so it needs `for` or `time`.
    ///
    /// Signals are handled as by [`start_detached`](Self::start_detached), but leave one on another machine running.
    ///
    /// # Errors
    ///
    /// If the endpoint cannot be started, or ends first.
    pub async fn start_unattended(&self, spec: &Spec, until: Until) -> Result<String> {
        let task = match self.unattended(spec)? {
            Start::OnLoginNode(order) => DaemonTask::Forward(order),
            Start::Here(assignment) => {
                self.machines.free_name(assignment.name()).await?;
                DaemonTask::Supervise(assignment)
            }
        };
        start_daemon(&self.machines_for(spec), task, until).await
    }

    /// As [`start_unattended`](Self::start_unattended), with this process keeping the port. `None` if the login node is
    /// this machine: then there is nothing to forward, and nothing has been started.
    ///
    /// # Errors
    ///
    /// If the spec is wrong, or the name or port is taken. Later failures come from [`Forward::run`].
    pub async fn forward_unattended(&self, spec: &Spec) -> Result<Option<Forward>> {
        match self.unattended(spec)? {
            Start::OnLoginNode(order) => Forward::open(&self.machines_for(spec), order)
                .await
                .map(Some),
            Start::Here(_) => Ok(None),
        }
    }

    fn unattended(&self, spec: &Spec) -> Result<Start> {
        let resolved = spec.resolve(self.home())?;
        let port = resolved.desired.endpoint().port;
        let on_ready = resolved.desired.endpoint().on_ready.clone();
        let (assignment, pool) = resolved.moved_to_login_node(Supervision::Unattended)?;
        Ok(match pool {
            Some(pool) => Start::OnLoginNode(ForwardOrder {
                pool,
                name: Some(assignment.name().into()),
                port,
                start: Some(assignment),
                on_ready,
            }),
            None => Start::Here(assignment),
        })
    }

    fn order_for(
        &self,
        place: &Place,
        name: Option<&str>,
        port: Option<Port>,
    ) -> Result<ForwardOrder> {
        let pool = self
            .locate(&Config::load(self.home())?, place)?
            .for_reaching();
        if pool.target.ssh_host().is_none() {
            return Err(Error::usage("attach --on needs a host that ssh reaches")
                .with_hint("write --on slurm:HOST"));
        }
        Ok(ForwardOrder {
            pool,
            name: name.map(Into::into),
            port,
            start: None,
            on_ready: None,
        })
    }
}
