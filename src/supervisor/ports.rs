//! The ports that an endpoint listens on, and its URL.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use super::certificate::host_names;
use crate::config::{DesiredState, Supervision};
use crate::error::Result;
use crate::gateway::listener::Listener;
use crate::gateway::server::{Protocol, ServedPort};
use crate::registry::{Secrets, Trust};
use crate::types::options::EndpointOptions;
use crate::types::units;

pub(super) struct Ports {
    pub all: Vec<ServedPort>,
    pub url: String,
    /// The one for [`Protocol::Forwarded`], if there is one.
    pub for_forwarding: Option<u16>,
    pub warning: Option<String>,
}

impl Ports {
    pub fn around(
        listener: Listener,
        desired: &DesiredState,
        secrets: &Secrets,
        trust: &Trust,
    ) -> Result<Self> {
        let options = desired.endpoint();
        let host = host_in_url(listener.address, options);
        let mut protocol = Protocol::Http;
        let mut warning = None;
        if options.uses_tls() {
            protocol = Protocol::Https(trust.prepare(desired)?);
            warning = trust.warning_for(&host)?;
        } else if options.is_public() {
            warning =
                Some("keys and prompts cross the network in the clear, since TLS is off".into());
        }
        let scheme = if options.uses_tls() { "https" } else { "http" };
        let mut ports = Self {
            url: format!(
                "{scheme}://{}/v1",
                authority(&host, listener.address.port())
            ),
            all: vec![ServedPort { listener, protocol }],
            for_forwarding: None,
            warning,
        };
        // To any other endpoint, a forward connects on loopback, as its owner.
        let is_unattended = desired.supervision != Supervision::Attended;
        if is_unattended || options.uses_tls() || options.is_public() {
            let ip = (is_unattended || options.is_public()).then_some(Ipv4Addr::UNSPECIFIED.into());
            let listener = Listener::bind(ip, Some(units::Port::Auto), &[])?;
            ports.for_forwarding = Some(listener.address.port());
            ports.all.push(ServedPort {
                listener,
                protocol: Protocol::Forwarded(secrets.link.agent.acceptor()?),
            });
        }
        Ok(ports)
    }
}

/// A port on every address goes by the first of this machine's names that can be looked up.
fn host_in_url(address: SocketAddr, options: &EndpointOptions) -> String {
    if !address.ip().is_unspecified() {
        return address.ip().to_string();
    }
    host_names(options)
        .find(|name| (name.as_str(), address.port()).to_socket_addrs().is_ok())
        .unwrap_or_else(|| Ipv4Addr::LOCALHOST.to_string())
}

fn authority(host: &str, port: u16) -> String {
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}
