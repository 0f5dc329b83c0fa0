//! The files that let clients trust an endpoint that serves HTTPS.

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub(crate) struct Trust {
    pub folder: PathBuf,
}

impl Trust {
    /// The certificate that is served.
    pub fn certificate(&self) -> PathBuf {
        self.folder.join("certificate.pem")
    }

    /// The system's roots and that certificate. With the certificate alone, clients would trust no other site.
    pub fn bundle(&self) -> PathBuf {
        self.folder.join("bundle.pem")
    }
}
