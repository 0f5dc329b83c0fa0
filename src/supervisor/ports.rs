//! The ports that an endpoint listens on, its URL, and its certificate.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsAcceptor;

use super::record::Secrets;
use crate::config::{DesiredState, Supervision};
use crate::error::{Context, Hint, Result};
use crate::gateway::listener::Listener;
use crate::gateway::server::{Port, Protocol};
use crate::gateway::tls;
use crate::os::{self, files};
use crate::types::options::EndpointOptions;
use crate::types::units;

/// What clients need to trust an endpoint that serves HTTPS.
#[derive(Clone, Debug)]
pub(crate) struct Trust {
    folder: PathBuf,
}

/// A certificate of our own making. It is kept, so that clients go on trusting an endpoint that is started again.
#[derive(Serialize, Deserialize)]
struct Made {
    names: Vec<String>,
    certificate: String,
}

pub(super) struct Ports {
    pub all: Vec<Port>,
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
        let host = host_in_url(listener.address, &options);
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
            all: vec![Port { listener, protocol }],
            for_forwarding: None,
            warning,
        };
        // To any other endpoint, a forward connects on loopback, as its owner.
        let is_unattended = desired.supervision != Supervision::Attended;
        if is_unattended || options.uses_tls() || options.is_public() {
            let ip = (is_unattended || options.is_public()).then_some(Ipv4Addr::UNSPECIFIED.into());
            let listener = Listener::bind(ip, Some(units::Port::Auto), &[])?;
            ports.for_forwarding = Some(listener.address.port());
            ports.all.push(Port {
                listener,
                protocol: Protocol::Forwarded(secrets.link.agent.acceptor()?),
            });
        }
        Ok(ports)
    }
}

/// The user's names for this machine without their ports, and then its own.
fn host_names(options: &EndpointOptions) -> impl Iterator<Item = String> {
    let given = options
        .allow_host
        .iter()
        .filter_map(|host| host.parse::<http::uri::Authority>().ok());
    given
        .map(|authority| authority.host().trim_matches(['[', ']']).to_owned())
        .chain([os::hostname()])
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

impl Trust {
    pub(super) fn in_folder(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// The certificate that is served.
    pub fn certificate(&self) -> PathBuf {
        self.folder.join("certificate.pem")
    }

    /// The system's roots and that certificate. With it alone, clients would no longer trust any other site.
    pub fn bundle(&self) -> PathBuf {
        self.folder.join("bundle.pem")
    }

    fn prepare(&self, desired: &DesiredState) -> Result<TlsAcceptor> {
        files::private_folder(&self.folder)?;
        let (certificate, key) = match desired.certificate.clone() {
            Some(own) => (own.chain, own.key),
            None => (
                self.certificate(),
                self.make_certificate(&desired.endpoint())?,
            ),
        };
        let chain = tls::read_chain(&certificate)?;
        let acceptor = tls::acceptor(chain.clone(), &key)?;
        write_pem(&self.certificate(), &chain)?;
        write_pem(
            &self.bundle(),
            &[rustls_native_certs::load_native_certs().certs, chain].concat(),
        )?;
        Ok(acceptor)
    }

    /// llmjob's own commands take the certificate whatever its names, so only other clients would show this fault.
    fn warning_for(&self, host: &str) -> Result<Option<String>> {
        let chain = tls::read_chain(&self.certificate())?;
        if chain.first().is_some_and(|own| tls::is_for(own, host)) {
            return Ok(None);
        }
        Ok(Some(format!(
            "the certificate is not for {host}, so clients will refuse this URL: \
             with --bind 0.0.0.0, --allow-host NAME puts a name that it is for in the URL"
        )))
    }

    /// Returns the path of its key. It is no authority's, so whoever trusts it trusts only these names.
    fn make_certificate(&self, options: &EndpointOptions) -> Result<PathBuf> {
        let key_path = self.folder.join("key.pem");
        let made_path = self.folder.join("made.json");
        let mut names: Vec<_> = host_names(options).collect();
        names.extend(
            options
                .bind
                .filter(|ip| !ip.is_unspecified())
                .as_ref()
                .map(IpAddr::to_string),
        );
        names.extend(["localhost", "127.0.0.1", "::1"].map(String::from));
        let earlier = files::read_json::<Made>(&made_path).ok().flatten();
        let made = match earlier.filter(|made| made.names == names && key_path.exists()) {
            Some(made) => made,
            None => {
                let (certificate, key) = self_signed(&names, &os::random_hex(4)?)
                    .context("cannot make a certificate")
                    .hint("check the names after --allow-host")?;
                std::fs::remove_file(&made_path).ok();
                files::replace(&key_path, key.as_bytes(), files::PRIVATE)?;
                let made = Made { names, certificate };
                files::write_json(&made_path, &made, files::PRIVATE)?;
                made
            }
        };
        files::replace(
            &self.certificate(),
            made.certificate.as_bytes(),
            files::SHARED,
        )?;
        Ok(key_path)
    }
}

/// A certificate and its key, in PEM. OpenSSL finds a trusted certificate by its subject, so each needs its own.
fn self_signed(names: &[String], subject: &str) -> Result<(String, String), rcgen::Error> {
    let mut parameters = rcgen::CertificateParams::new(names)?;
    parameters
        .distinguished_name
        .push(rcgen::DnType::CommonName, format!("llmjob {subject}"));
    parameters.is_ca = rcgen::IsCa::ExplicitNoCa;
    parameters.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    parameters.use_authority_key_identifier_extension = true;
    let key = rcgen::KeyPair::generate()?;
    Ok((parameters.self_signed(&key)?.pem(), key.serialize_pem()))
}

fn write_pem(path: &Path, certificates: &[CertificateDer<'_>]) -> Result<()> {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let sections: Vec<_> = certificates
        .iter()
        .map(|der| pem::Pem::new("CERTIFICATE", der.as_ref()))
        .collect();
    files::replace(
        path,
        pem::encode_many_config(&sections, config).as_bytes(),
        files::SHARED,
    )
}
