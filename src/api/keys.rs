//! A key for each person who shares an endpoint.

use super::client::Client;
use crate::control::calls::{AddKey, ListKeys, RemoveKey};
use crate::error::Result;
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
        self.control(endpoint)?
            .call(AddKey {
                name: endpoint.into(),
                person: person.into(),
                max_in_flight,
            })
            .await
    }

    /// Returns once the key no longer works. Its requests are ended, and its batches stand still.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint or key.
    pub async fn remove_key(&self, endpoint: &str, person: &str) -> Result<()> {
        self.control(endpoint)?
            .call(RemoveKey {
                name: endpoint.into(),
                person: person.into(),
            })
            .await
    }

    /// The personal keys that open an endpoint, oldest first.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint.
    pub async fn keys(&self, endpoint: &str) -> Result<Vec<KeyStatus>> {
        self.control(endpoint)?
            .call(ListKeys(endpoint.into()))
            .await
    }
}
