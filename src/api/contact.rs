//! What a program on this machine needs to send an endpoint requests.

use super::client::Client;
use crate::config::DesiredState;
use crate::error::{Context, Error, Result};
use crate::gateway::tls;
use crate::os::cluster_node;
use crate::os::process::Liveness;
use crate::supervisor::{EndpointDir, Record, Trust};
use crate::types::status::Status;

#[derive(Clone)]
pub(super) struct Credentials {
    pub api_key: String,
    /// If it serves HTTPS.
    pub trust: Option<Trust>,
}

pub(super) struct Contact {
    pub status: Status,
    pub desired: DesiredState,
    pub credentials: Credentials,
}

impl Credentials {
    pub fn of(folder: &EndpointDir, record: &Record) -> Result<Self> {
        Ok(Self {
            api_key: folder.secrets()?.api_key,
            trust: folder.trust_for(record),
        })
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

impl Client {
    /// An error unless the endpoint answers at a URL that works on this machine.
    pub(super) fn contact(&self, name: &str) -> Result<Contact> {
        if let Some(pointer) = self.pointer(name)? {
            if pointer.has_ended() {
                return Err(
                    Error::new(format!("{name} is ended, so nothing answers at its URL"))
                        .with_hint("serve it again"),
                );
            }
            if pointer.forwarder().is_none() {
                return Err(Error::new(format!(
                    "{name} is supervised on {}, and no port here leads to it",
                    pointer.pool.target
                ))
                .with_hint(format!("run `llmjob attach {name} --detach`")));
            }
            return Ok(Contact {
                status: pointer.status(),
                desired: pointer.last.desired,
                credentials: Credentials {
                    api_key: pointer.last.api_key,
                    trust: None,
                },
            });
        }
        let folder = self.folder(name)?;
        let record = folder.record()?;
        record.check_supervised()?;
        if let Some(supervisor) = &record.supervisor
            && supervisor.liveness() == Liveness::Elsewhere
            && !record.desired.endpoint().is_public()
            // A laptop's name can change with its network.
            && (cluster_node::is_in_job() || cluster_node::can_submit())
        {
            return Err(Error::new(format!(
                "{name} listens only on {}, and this is another machine",
                supervisor.host
            ))
            .with_hint("to use it from other nodes, serve it with --bind 0.0.0.0"));
        }
        Ok(Contact {
            credentials: Credentials::of(&folder, &record)?,
            status: record.status,
            desired: record.desired,
        })
    }

    /// As it was last saved on this machine. It has no `pid` once nothing answers at its URL.
    pub(super) fn saved_status(&self, name: &str) -> Status {
        if let Ok(Some(pointer)) = self.pointer(name) {
            let status = pointer.status();
            return Status {
                pid: status.pid.filter(|_| !status.url.is_empty()),
                ..status
            };
        }
        let record = EndpointDir::of(&self.home, name).and_then(|folder| folder.record());
        record.map(|record| record.status).unwrap_or_default()
    }
}
