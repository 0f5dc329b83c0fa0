//! HTTPS on the endpoint's port, and how llmjob's own commands know that it is the endpoint that answers there.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme,
};
use tokio_rustls::TlsAcceptor;

use crate::error::{Context, Error, Hint, Result};
use crate::link::tls::provider;

const CERTIFICATE_HINT: &str = "give a PEM file of UTF-8 text, with `-----BEGIN CERTIFICATE-----`";
const KEY_HINT: &str =
    "give a PEM file with no passphrase: `openssl pkey -in KEY -out NEW` writes one";

/// The server's own certificate comes first.
pub(crate) fn read_chain(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let failed = format!("cannot read a certificate from {}", path.display());
    let text = read_pem(path, &failed)?;
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let chain = chain.context(&failed).hint(CERTIFICATE_HINT)?;
    if chain.is_empty() {
        return Err(Error::new(failed)
            .because("it holds none")
            .with_hint(CERTIFICATE_HINT));
    }
    Ok(chain)
}

fn read_pem(path: &Path, failed: &str) -> Result<String> {
    let hint = format!(
        "it must be on {}, where the supervisor runs",
        crate::os::hostname()
    );
    let bytes = std::fs::read(path).context(failed).hint(hint)?;
    // Files that were joined have a byte order mark before each part, and their comments may be in any encoding.
    Ok(String::from_utf8_lossy(&bytes).replace('\u{feff}', ""))
}

pub(crate) fn acceptor(chain: Vec<CertificateDer<'static>>, key: &Path) -> Result<TlsAcceptor> {
    let failed = format!("cannot read a private key from {}", key.display());
    let text = read_pem(key, &failed)?;
    let private = PrivateKeyDer::from_pem_slice(text.as_bytes())
        .context(&failed)
        .hint(KEY_HINT)?;
    let mut config = ServerConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, private))
        .context(format!("cannot use the certificate with the key in {}", key.display()))
        .hint("the key must be that of the file's first certificate, and be RSA, ECDSA P-256 or P-384, or Ed25519")?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

/// Whether a client that dials this host, a name or an address, would take the certificate as being for it.
pub(crate) fn is_for(certificate: &CertificateDer<'_>, host: &str) -> bool {
    let parsed = ParsedCertificate::try_from(certificate);
    let (Ok(certificate), Ok(name)) = (parsed, ServerName::try_from(host)) else {
        return false;
    };
    rustls::client::verify_server_name(&certificate, &name).is_ok()
}

/// A client that takes the first certificate in this file, and no other, whoever signed it and for whatever name.
pub(crate) fn client_of(certificate: &Path) -> Result<ClientConfig> {
    let pinned = Pinned {
        certificate: read_chain(certificate)?.remove(0),
        algorithms: provider().signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions();
    let builder = builder.context("cannot make a TLS client")?;
    Ok(builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(pinned))
        .with_no_client_auth())
}

#[derive(Debug)]
struct Pinned {
    certificate: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if *presented != self.certificate {
            return Err(CertificateError::UnknownIssuer.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
