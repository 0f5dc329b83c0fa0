//! Keeping a running gateway's personal keys the same as those on disk.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::batch::BatchStore;
use crate::error::Result;
use crate::gateway::{BatchServer, Gateway, SavedKey};
use crate::registry::keys::read_all;
use crate::registry::mailbox::ReloadKeys;
use crate::registry::{EndpointDir, HEARTBEAT, Lease};
use crate::types::status::Event;

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Dropping it ends the work on everyone's batches.
pub(super) struct KeyStore<T> {
    dir: EndpointDir,
    gateway: Arc<Gateway>,
    emit: T,
    batch_workers: JoinSet<()>,
}

impl<T: Fn(Event) + Send + Sync> KeyStore<T> {
    /// Lets in the keys that there are already.
    pub fn start(dir: EndpointDir, gateway: Arc<Gateway>, emit: T) -> Self {
        let mut batch_workers = JoinSet::new();
        batch_workers.spawn_local(BatchServer::for_owner(gateway.clone()).work());
        let mut store = Self {
            dir,
            gateway,
            emit,
            batch_workers,
        };
        let keys = read_all(&store.dir, &store.emit);
        match keys.and_then(|keys| store.apply(keys)) {
            Ok(added) if added.is_empty() => {}
            Ok(added) => (store.emit)(Event::Note(format!(
                "these people's keys open it: {}",
                added.join(", ")
            ))),
            Err(error) => (store.emit)(Event::Warning(format!("not every key works: {error:#}"))),
        }
        store
    }

    /// Reads the files when it is asked to, and now and then in case a command was killed before it could ask.
    pub async fn follow(mut self, lease: Arc<Lease>) {
        let mailbox = self.dir.mailbox();
        let mut read_at = Instant::now();
        while lease.check().is_ok() {
            let request = mailbox.take::<ReloadKeys>();
            if request.is_none() && read_at.elapsed() < HEARTBEAT {
                tokio::time::sleep(CHECK_EVERY).await;
                continue;
            }
            read_at = Instant::now();
            let applied = read_all(&self.dir, &drop).and_then(|keys| self.apply(keys));
            if let Err(error) = &applied {
                warn!(error = format!("{error:#}"), "cannot follow the keys");
            }
            if let Some((ticket, _)) = request {
                ticket.reply(applied.map(drop));
            }
        }
    }

    /// Returns the names of those who are new.
    fn apply(&mut self, keys: Vec<SavedKey>) -> Result<Vec<String>> {
        for person in self.gateway.keep_only_keys(&keys) {
            info!(person, "a key has been removed");
        }
        while self.batch_workers.try_join_next().is_some() {}
        let mut added = Vec::new();
        let mut outcome = Ok(());
        for key in keys.into_iter().filter(|key| !self.gateway.has_key(key)) {
            match BatchStore::open(self.dir.batches_of(&key.person)) {
                Ok(batches) => {
                    info!(
                        person = key.person,
                        max_in_flight = key.max_in_flight,
                        "a key has been added"
                    );
                    added.push(key.person.clone());
                    self.batch_workers
                        .spawn_local(self.gateway.add_key(key, batches).work());
                }
                Err(error) => outcome = Err(error),
            }
        }
        outcome.map(|()| added)
    }
}
