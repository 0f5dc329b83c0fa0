//! An endpoint's keys. Each side has a self-signed certificate and trusts only the other's.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::error::{Context, Result};
use crate::os::sockets::Stream;
use crate::types::Identity;

const NAME: &str = "llmjob";
const BAD_KEYS: &str = "cannot use the endpoint's keys";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Keys {
    pub supervisor: Identity,
    pub agent: Identity,
}

impl Keys {
    pub fn generate() -> Result<Self> {
        let make = || {
            rcgen::generate_simple_self_signed([NAME.to_owned()])
                .context("cannot make the endpoint's keys")
        };
        let supervisor = make()?;
        let agent = make()?;
        let identity =
            |own: &rcgen::CertifiedKey<rcgen::KeyPair>, peer: &rcgen::Certificate| Identity {
                key: own.signing_key.serialize_pem(),
                certificate: own.cert.pem(),
                peer: peer.pem(),
            };
        Ok(Self {
            supervisor: identity(&supervisor, &agent.cert),
            agent: identity(&agent, &supervisor.cert),
        })
    }
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds for old clusters with no more than a C compiler"
)]
pub(crate) fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Chooses ring for every TLS client in this process, unless the program that embeds us has chosen already.
pub(crate) fn install_provider() {
    provider().install_default().ok();
}

impl Identity {
    fn parts(
        &self,
    ) -> Result<(
        Vec<CertificateDer<'static>>,
        PrivateKeyDer<'static>,
        RootCertStore,
    )> {
        let certificate =
            |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).context(BAD_KEYS);
        let mut roots = RootCertStore::empty();
        roots.add(certificate(&self.peer)?).context(BAD_KEYS)?;
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).context(BAD_KEYS)?;
        Ok((vec![certificate(&self.certificate)?], key, roots))
    }

    /// One that trusts only those who have this same key, as the agents of one job do.
    pub fn among_its_like(&self) -> Self {
        Self {
            peer: self.certificate.clone(),
            ..self.clone()
        }
    }

    pub fn acceptor(&self) -> Result<TlsAcceptor> {
        let (chain, key, roots) = self.parts()?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider().into())
            .build()
            .context(BAD_KEYS)?;
        let config = ServerConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&TLS13])
            .context(BAD_KEYS)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key);
        Ok(Arc::new(config.context(BAD_KEYS)?).into())
    }

    pub async fn connect(&self, stream: Stream) -> Result<Stream> {
        let (chain, key, roots) = self.parts()?;
        let config = ClientConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&TLS13])
            .context(BAD_KEYS)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key);
        let connector = TlsConnector::from(Arc::new(config.context(BAD_KEYS)?));
        let secured = connector
            .connect(ServerName::try_from(NAME).context(BAD_KEYS)?, stream)
            .await;
        Ok(Box::new(
            secured.context("the agent did not prove that it is ours")?,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the supervisor and the agent each accept the other.
    async fn meet(supervisor: &Identity, agent: &Identity) -> (bool, bool) {
        let (near, far) = tokio::io::duplex(1 << 16);
        let (near, far) = tokio::join!(
            supervisor.connect(Box::new(near)),
            agent.acceptor().unwrap().accept(far)
        );
        (near.is_ok(), far.is_ok())
    }

    #[tokio::test]
    async fn each_side_accepts_only_its_own_endpoints_other_side() {
        let ours = Keys::generate().unwrap();
        let theirs = Keys::generate().unwrap();
        assert_eq!(meet(&ours.supervisor, &ours.agent).await, (true, true));
        assert!(!meet(&ours.supervisor, &theirs.agent).await.0);
        let intruder = Identity {
            peer: ours.agent.certificate.clone(),
            ..theirs.supervisor
        };
        assert!(!meet(&intruder, &ours.agent).await.1);
    }
}
