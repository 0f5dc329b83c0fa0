//! What a program on this machine needs to send an endpoint requests. It is read from this machine's files alone.

use super::handle::Control;
use crate::config::DesiredState;
use crate::error::{Context, Error, Result};
use crate::gateway::tls;
use crate::os::cluster_node;
use crate::os::process::Liveness;
use crate::registry::variables::{self, Variables};
use crate::registry::{EndpointDir, Pointer, Record, Trust, endpoints};
use crate::types::status::Status;

#[derive(Clone)]
pub(crate) struct Credentials {
    pub api_key: String,
    /// Set if it serves HTTPS.
    pub trust: Option<Trust>,
}

pub(crate) struct Contact {
    pub status: Status,
    pub desired: DesiredState,
    pub credentials: Credentials,
}

impl Credentials {
    pub fn of(dir: &EndpointDir, record: &Record) -> Result<Self> {
        Ok(Self {
            api_key: dir.secrets()?.api_key,
            trust: dir.trust_for(record),
        })
    }

    pub fn variables(&self, status: &Status) -> Variables {
        variables::for_endpoint(status, &self.api_key, self.trust.as_ref())
    }

    /// No proxy stands before an endpoint.
    pub fn http_client(&self) -> Result<reqwest::Client> {
        let builder = reqwest::Client::builder().no_proxy();
        let builder = match &self.trust {
            Some(trust) => builder.tls_backend_preconfigured(tls::client_of(&trust.certificate())?),
            None => builder.tls_certs_only([]),
        };
        builder.build().context("cannot make an HTTP client")
    }
}

impl Control {
    /// Fails unless the endpoint answers at a URL that works on this machine.
    pub fn contact(&self) -> Result<Contact> {
        let home = &self.machines.here.home;
        match Pointer::read(home, &self.name)? {
            Some(pointer) => through_forwarder(pointer),
            None => direct(&endpoints::find(home, &self.name)?),
        }
    }

    /// Gives the status as it was last saved on this machine. It has no `pid` once nothing answers at its URL.
    pub fn saved_status(&self) -> Status {
        let home = &self.machines.here.home;
        if let Ok(Some(pointer)) = Pointer::read(home, &self.name) {
            let status = pointer.status();
            return Status {
                pid: status.pid.filter(|_| !status.url.is_empty()),
                ..status
            };
        }
        let record = EndpointDir::of(home, &self.name).and_then(|dir| dir.record());
        record.map(|record| record.status).unwrap_or_default()
    }
}

fn through_forwarder(pointer: Pointer) -> Result<Contact> {
    let name = pointer.name();
    if pointer.has_ended() {
        return Err(
            Error::new(format!("{name} is ended, so nothing answers at its URL"))
                .with_hint(format!("`llmjob restart {name}` serves it again")),
        );
    }

    if pointer.forwarder().is_none() {
        let problem = format!(
            "{name} is supervised on {}, and no port here leads to it",
            pointer.pool.target
        );
        return Err(Error::new(problem).with_hint(format!("run `llmjob attach {name} --detach`")));
    }

    Ok(Contact {
        status: pointer.status(),
        desired: pointer.last.desired,
        credentials: Credentials {
            api_key: pointer.last.api_key,
            trust: None,
        },
    })
}

fn direct(dir: &EndpointDir) -> Result<Contact> {
    let record = dir.record()?;
    record.check_supervised()?;
    if let Some(supervisor) = &record.supervisor
        && supervisor.liveness() == Liveness::Elsewhere
        && !record.desired.endpoint().is_public()
        // A laptop's name can change with its network.
        && (cluster_node::is_in_job() || cluster_node::can_submit())
    {
        let problem = format!(
            "{} listens only on {}, and this is another machine",
            dir.name(),
            supervisor.host
        );
        return Err(Error::new(problem)
            .with_hint("to use it from other nodes, serve it with --bind 0.0.0.0"));
    }

    Ok(Contact {
        credentials: Credentials::of(dir, &record)?,
        status: record.status,
        desired: record.desired,
    })
}
