//! A key for each person who shares an endpoint.

use super::client::Client;
use super::elsewhere::Request;
use crate::error::{Context, Result};
use crate::supervisor::keys;
use crate::types::status::KeyStatus;

impl Client {
    /// Makes a key with which a person may ask for answers, and see their own files, batches and usage. Only its digest
    /// is kept, so it cannot be shown again. It lasts until it is removed, also for later endpoints of this name.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, or the person has a key already.
    pub async fn add_key(
        &self,
        endpoint: &str,
        person: &str,
        max_in_flight: Option<u32>,
    ) -> Result<String> {
        if let Some(pointer) = self.pointer(endpoint)? {
            let request = Request::AddKey {
                name: endpoint.into(),
                person: person.into(),
                max_in_flight,
            };
            return self.call(&pointer, request).await;
        }
        let folder = self.folder(endpoint)?;
        self.current(&folder).await?;
        keys::add(&folder, person, max_in_flight, &|event| self.tell(event))
            .await
            .context(format!("cannot add a key to {endpoint}"))
    }

    /// Returns once the key no longer works. Its requests are ended, and its batches stand still.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint or key.
    pub async fn remove_key(&self, endpoint: &str, person: &str) -> Result<()> {
        if let Some(pointer) = self.pointer(endpoint)? {
            return self
                .call(
                    &pointer,
                    Request::RemoveKey {
                        name: endpoint.into(),
                        person: person.into(),
                    },
                )
                .await;
        }
        let folder = self.folder(endpoint)?;
        self.current(&folder).await.ok();
        keys::remove(&folder, person).await
    }

    /// The personal keys that open an endpoint, oldest first.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint.
    pub async fn keys(&self, endpoint: &str) -> Result<Vec<KeyStatus>> {
        if let Some(pointer) = self.pointer(endpoint)? {
            return self
                .call(
                    &pointer,
                    Request::Keys {
                        name: endpoint.into(),
                    },
                )
                .await;
        }
        let counted = self.status(endpoint).await?.keys;
        keys::list(&self.folder(endpoint)?, &counted, &|event| self.tell(event))
    }
}
