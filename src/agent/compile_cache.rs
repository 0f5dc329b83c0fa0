//! What an engine compiles as it starts. It does so on the node, and the store gets the result as one file.
//!
//! Two jobs that compiled into one shared folder would corrupt it, and a network file system would give them stale files.

use std::convert::Infallible;
use std::future::pending;
use std::path::PathBuf;
use std::time::Duration;

use super::Agent;
use crate::error::{Context, Result};
use crate::os::{self, archive, disk, files};
use crate::store::{CACHE_FOLDER, Digest, Store};
use crate::types::units::MIB;

/// A cache that has grown by less is not worth publishing.
const MIN_GROWTH: u64 = MIB / 4;
const PUBLISHING_GAP: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(super) struct CompileCache {
    folder: PathBuf,
    store: Store,
    /// That of its archive.
    name: String,
    /// The bytes that came from the store.
    restored: u64,
}

impl CompileCache {
    /// Fills `folder` with what an earlier job compiled there for the same `purpose`, if one has.
    pub async fn restore(store: &Store, folder: PathBuf, purpose: &str) -> Result<Self> {
        let key = Digest::of(format!("{} {purpose}", folder.display()));
        let name = format!("{}{}", &key.hex()[..16], archive::ENDING);
        let store = store.clone();
        os::blocking(move || {
            // Without it, the engine only takes longer.
            archive::unpack(&store.root.join(CACHE_FOLDER).join(&name), &folder).ok();
            files::private_folder(&folder)?;
            Ok(Self {
                restored: disk::used_by(&folder),
                folder,
                store,
                name,
            })
        })
        .await
    }

    /// Puts it in the store if it has grown, and returns its size as the store then has it.
    fn publish(&self, published: u64) -> Result<u64> {
        let size = disk::used_by(&self.folder);
        if size < published + MIN_GROWTH {
            return Ok(published);
        }
        let path = self.store.folder(CACHE_FOLDER)?.join(&self.name);
        archive::pack(&self.folder, &path, files::PRIVATE)
            .context("cannot keep the compiled kernels for later jobs")?;
        Ok(size)
    }

    /// Publishes it now, and again whenever more has been compiled. A store that goes with the job gets nothing.
    pub async fn keep_published(&self, agent: &Agent) -> Infallible {
        let mut published = self.restored;
        if agent.orders.store_is_scratch {
            return pending().await;
        }
        loop {
            let cache = self.clone();
            match os::blocking(move || cache.publish(published)).await {
                Ok(size) => published = size,
                Err(error) => {
                    agent.log.say(format!("{error:#}"));
                    return pending().await;
                }
            }
            tokio::time::sleep(PUBLISHING_GAP).await;
        }
    }
}
