//! The handle through which calls reach one endpoint.

use std::time::Duration;

use super::calls::{ControlRequest, GetStatus};
use super::machines::Machines;
use crate::config::{DesiredState, PoolSpec, Supervision};
use crate::error::{Context, Result};
use crate::registry::endpoints::name_taken;
use crate::registry::{EndpointDir, Pointer, Snapshot};
use crate::rpc::{Call, Pending};
use crate::transport::Prompter;
use crate::types::status::{Event, Status};

/// For a host that is asked in passing, as by `ls`.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(45);

pub(crate) type PendingCall<C> = Pending<ControlRequest, C>;

#[derive(Clone)]
pub(crate) struct Control {
    pub(super) machines: Machines,
    pub(super) name: String,
    pub(super) route: Route,
}

#[derive(Clone)]
pub(super) enum Route {
    InProcess,
    Pointer(Box<Pointer>),
    /// For an endpoint that may not exist yet.
    LoginNode(PoolSpec),
}

impl Machines {
    /// Opens the handle of whichever endpoint has this name. Whether there is one shows at the first call.
    pub fn control(&self, name: &str) -> Result<Control> {
        Ok(match Pointer::read(&self.here.home, name)? {
            Some(pointer) => self.control_of(pointer),
            None => self.control_at(None, name),
        })
    }

    /// `None` stands for this machine.
    pub fn control_at(&self, login_node: Option<PoolSpec>, name: &str) -> Control {
        Control {
            machines: self.clone(),
            name: name.into(),
            route: login_node.map_or(Route::InProcess, Route::LoginNode),
        }
    }

    pub(super) fn control_of(&self, pointer: Pointer) -> Control {
        Control {
            machines: self.clone(),
            name: pointer.name().into(),
            route: Route::Pointer(pointer.into()),
        }
    }

    /// Brings a pointer up to date, if that takes no prompt and little time.
    pub(super) async fn refresh_in_passing(&self, pointer: &mut Pointer) -> Result<()> {
        let control = self
            .with_prompter(Prompter::default())
            .control_of(pointer.clone());
        let snapshot = tokio::time::timeout(
            BRIEF_TIMEOUT,
            control.call(GetStatus(pointer.name().into())),
        )
        .await;
        pointer.update(snapshot.context("it does not answer")??);
        Ok(())
    }

    /// Makes sure that no endpoint elsewhere goes by the name that a new one is to have.
    pub async fn free_name(&self, name: &str) -> Result<()> {
        let Some(mut pointer) = Pointer::read(&self.here.home, name)? else {
            return Ok(());
        };
        if !pointer.has_ended() {
            self.refresh_in_passing(&mut pointer).await.ok();
        }
        if !pointer.has_ended() {
            return Err(name_taken(
                name,
                &format!("is supervised on {}", pointer.pool.target),
            ));
        }
        pointer.archive(&self.here.home)
    }

    /// Makes the pointer for an endpoint that has been found at `pool`, or is about to be started there. It is not saved.
    pub async fn point_at(&self, pool: &PoolSpec, last: Snapshot) -> Result<Pointer> {
        let home = &self.here.home;
        let name = &last.desired.name;
        let own = EndpointDir::of(home, name)?
            .read()?
            .filter(|record| !record.has_ended());
        // With a home that both machines share, it is the same endpoint.
        if own.is_some_and(|record| record.status.started_at() != last.status.started_at()) {
            return Err(name_taken(name, "runs on this machine"));
        }
        match Pointer::read(home, name) {
            Ok(Some(pointer)) if pointer.pool.target == pool.target && !pointer.has_ended() => {
                return Ok(pointer);
            }
            Ok(_) => self.free_name(name).await?,
            Err(_) => Pointer::forget(home, name),
        }
        Pointer::new(home, pool, last)
    }
}

impl Control {
    /// Set if the endpoint's supervisor is on another machine.
    pub fn pointer(&self) -> Option<&Pointer> {
        match &self.route {
            Route::Pointer(pointer) => Some(pointer),
            Route::InProcess | Route::LoginNode(_) => None,
        }
    }

    pub async fn start<C: Call + Into<ControlRequest>>(&self, call: C) -> Result<PendingCall<C>> {
        let client = match &self.route {
            Route::InProcess => self.machines.connect_in_process(),
            Route::Pointer(pointer) => self.machines.connect_by_pointer(pointer).await?,
            Route::LoginNode(pool) => self.machines.connect_over_ssh(pool).await?,
        };
        Pending::start(client, call).await
    }

    pub async fn call<C: Call + Into<ControlRequest>>(&self, call: C) -> Result<C::Reply> {
        self.start(call)
            .await?
            .reply(|event| self.emit(event))
            .await
    }

    /// For a call that gives the endpoint as it then is.
    pub async fn call_for_status(
        &self,
        call: impl Call<Reply = Snapshot> + Into<ControlRequest>,
    ) -> Result<Status> {
        Ok(self.receive(self.call(call).await?).status)
    }

    /// Remembers a snapshot from the endpoint's machine, and gives it the URL and the targets' names that hold here.
    pub fn receive(&self, snapshot: Snapshot) -> Snapshot {
        let Some(mut pointer) = self.pointer().cloned() else {
            return snapshot;
        };
        pointer.update(snapshot.clone());
        Snapshot {
            status: pointer.status(),
            ..snapshot
        }
    }

    pub fn emit(&self, event: Event) {
        self.machines.here.emit(match self.pointer() {
            Some(pointer) => with_url(event, &pointer.last.status.url, &pointer.status().url),
            None => event,
        });
    }

    /// Gives the endpoint's status if it is what `desired` asks for, has a supervisor, and has a port on this machine.
    pub fn status_if_meant_by(&self, desired: DesiredState) -> Result<Option<Status>> {
        let Some(pointer) = self.pointer() else {
            let record = EndpointDir::of(&self.machines.here.home, &self.name)?.read()?;
            let record =
                record.filter(|record| record.is_supervised() && record.is_meant_by(&desired));
            return Ok(record.map(|record| record.status));
        };
        let Ok((there, Some(pool))) = desired.moved_to_login_node(Supervision::Unattended) else {
            return Ok(None);
        };
        let is_meant = pool.target == pointer.pool.target && pointer.last.is_meant_by(&there);
        Ok(
            (is_meant && !pointer.has_ended() && pointer.forwarder().is_some())
                .then(|| pointer.status()),
        )
    }
}

/// Gives an event of another machine's the URL that holds here.
pub(crate) fn with_url(event: Event, remote_url: &str, url: &str) -> Event {
    match event {
        Event::Changed(mut change) if !remote_url.is_empty() && !url.is_empty() => {
            change.detail = change.detail.replace(remote_url, url);
            Event::Changed(change)
        }
        event => event,
    }
}
