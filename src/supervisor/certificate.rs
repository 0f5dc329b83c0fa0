//! The certificate of an endpoint that serves HTTPS: the user's own, or one that llmjob makes.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsAcceptor;

use crate::config::DesiredState;
use crate::error::{Context, Hint, Result};
use crate::gateway::tls;
use crate::os::{self, files};
use crate::registry::Trust;
use crate::types::options::EndpointOptions;

/// A certificate of our own making. It is kept, so that clients go on trusting an endpoint that is started again.
#[derive(Serialize, Deserialize)]
struct SelfSigned {
    names: Vec<String>,
    certificate: String,
}

/// The user's names for this machine without their ports, and then its own.
pub(super) fn host_names(options: &EndpointOptions) -> impl Iterator<Item = String> {
    let given = options
        .allow_host
        .iter()
        .filter_map(|host| host.parse::<http::uri::Authority>().ok());
    given
        .map(|authority| authority.host().trim_matches(['[', ']']).to_owned())
        .chain([os::hostname()])
}

impl Trust {
    /// Writes the certificate and the bundle for clients.
    pub(super) fn prepare(&self, desired: &DesiredState) -> Result<TlsAcceptor> {
        files::private_folder(&self.folder)?;
        let (certificate, key) = match desired.certificate.clone() {
            Some(own) => (own.chain, own.key),
            None => (
                self.certificate(),
                self.make_certificate(desired.endpoint())?,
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
    pub(super) fn warning_for(&self, host: &str) -> Result<Option<String>> {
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
        let earlier = files::read_json::<SelfSigned>(&made_path).ok().flatten();
        let made = match earlier.filter(|made| made.names == names && key_path.exists()) {
            Some(made) => made,
            None => {
                let (certificate, key) = self_signed(&names, &os::random_hex(4)?)
                    .context("cannot make a certificate")
                    .hint("check the names after --allow-host")?;
                std::fs::remove_file(&made_path).ok();
                files::replace(&key_path, key.as_bytes(), files::PRIVATE)?;
                let made = SelfSigned { names, certificate };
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
