//! Personal keys: a file for each, which holds only its digest, and having a running gateway follow those files.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::{info, warn};

use super::changing;
use super::endpoint_dir::{EndpointDir, HEARTBEAT};
use super::lease::Lease;
use crate::batch::BatchStore;
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::gateway::{BatchServer, Gateway, KEY_PREFIX, SavedKey};
use crate::os::{self, files};
use crate::store::Digest;
use crate::types;
use crate::types::status::{Event, EventSink, KeyStatus, OWNER};

const VERSION: u32 = 1;
const MAX_NAME_LENGTH: usize = 64;
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// The name stands as it is in a file's name, a log's line and a metric's label.
fn check_name(person: &str) -> Result<()> {
    let is_plain = person.starts_with(char::is_alphanumeric)
        && person
            .chars()
            .all(|c| c.is_alphanumeric() || "._-@+".contains(c))
        && person.len() <= MAX_NAME_LENGTH;
    if !is_plain {
        return Err(Error::usage(format!("{person:?} cannot name a key"))
            .with_hint(format!("use up to {MAX_NAME_LENGTH} letters, digits and `._-@+`, and start with a letter or digit")));
    }
    if person.eq_ignore_ascii_case(OWNER) {
        return Err(Error::usage(format!(
            "`{OWNER}` stands for your own key, which `llmjob env` prints"
        ))
        .with_hint("choose another name"));
    }
    Ok(())
}

/// Case tells nobody apart, since on some file systems it cannot.
fn path_of(folder: &EndpointDir, person: &str) -> PathBuf {
    folder
        .keys()
        .join(format!("{}.json", person.to_lowercase()))
}

fn read_one(path: &Path) -> Result<Option<SavedKey>> {
    let key: Option<SavedKey> = files::read_versioned(path, VERSION)?;
    key.iter().try_for_each(|key| check_name(&key.person))?;
    Ok(key)
}

/// One that cannot be read gets a warning. A folder that cannot be listed is an error, and is not taken for empty.
fn read_all(folder: &EndpointDir, tell: EventSink<'_>) -> Result<Vec<SavedKey>> {
    let failed = format!("cannot list {}", folder.keys().display());
    let entries = match std::fs::read_dir(folder.keys()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.context(&failed).hint(files::SPACE_HINT)?,
    };
    let mut keys = Vec::new();
    for entry in entries {
        let path = entry.context(&failed).hint(files::SPACE_HINT)?.path();
        let name = files::name(&path);
        let Some(person) = name.strip_suffix(".json") else {
            continue;
        };
        match read_one(&path) {
            Ok(key) => keys.extend(key),
            Err(error) => tell(Event::Warning(format!(
                "the key of {person} does not work: {error:#}; `llmjob keys rm` and `llmjob keys add` replace it"
            ))),
        }
    }
    keys.sort_by_key(|key| key.created_at);
    Ok(keys)
}

/// The personal keys that open the endpoint, oldest first, each with the counts that `counted` has of it.
pub(crate) fn list(
    folder: &EndpointDir,
    counted: &[KeyStatus],
    tell: EventSink<'_>,
) -> Result<Vec<KeyStatus>> {
    let describe = |key: SavedKey| KeyStatus {
        counts: counted
            .iter()
            .find(|known| known.name == key.person)
            .map(|known| known.counts.clone())
            .unwrap_or_default(),
        name: key.person,
        created_at: Some(key.created_at),
        max_in_flight: key.max_in_flight,
        removed: false,
    };
    Ok(read_all(folder, tell)?.into_iter().map(describe).collect())
}

/// Returns the key, once it works.
pub(crate) async fn add(
    folder: &EndpointDir,
    person: &str,
    max_in_flight: Option<u32>,
    tell: EventSink<'_>,
) -> Result<String> {
    check_name(person)?;
    if max_in_flight == Some(0) {
        return Err(
            Error::usage("a key's limit cannot be 0").with_hint("leave it out, or give at least 1")
        );
    }
    let secret = format!("{KEY_PREFIX}{}", os::random_hex(24)?);
    let key = SavedKey {
        version: VERSION,
        person: person.into(),
        digest: Digest::of(&secret),
        created_at: Timestamp::now(),
        max_in_flight,
    };
    files::private_folder(&folder.keys())?;
    let path = path_of(folder, person);
    if !files::create_json(&path, &key)? {
        let hint = format!(
            "it cannot be shown again: to replace it, first run `llmjob keys rm {person} --endpoint {}`",
            folder.name()
        );
        return Err(Error::new(format!("{person} has a key already")).with_hint(hint));
    }
    if let Err(error) = have_read(folder).await {
        std::fs::remove_file(path).ok();
        return Err(error);
    }
    for model in folder.record()?.status.models {
        if model.replicas > 0 && model.parallel.is_none() {
            tell(Event::Warning(format!(
                "llmjob does not know how many requests {} serves at once, so it cannot share them fairly: serve it with --parallel",
                model.name
            )));
        }
    }
    Ok(secret)
}

/// Returns once nothing is served under the key.
pub(crate) async fn remove(folder: &EndpointDir, person: &str) -> Result<()> {
    check_name(person)?;
    let path = path_of(folder, person);
    match std::fs::remove_file(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            // Someone may have removed the file by hand, and the key must not outlast this command.
            have_read(folder).await.ok();
            let keys = read_all(folder, &drop)?;
            return Err(
                types::unknown("key", person, keys.iter().map(|key| key.person.as_str()))
                    .of_kind(Kind::Failed),
            );
        }
        removed => removed
            .context(format!("cannot remove {}", path.display()))
            .hint(files::SPACE_HINT)?,
    }
    have_read(folder).await.map_err(|_| {
        Error::new("the key is removed, but the supervisor has not confirmed that").with_hint(
            "`llmjob status` shows whether it runs; it drops the key within 30 seconds of running",
        )
    })
}

/// Has any supervisor read the files again.
async fn have_read(folder: &EndpointDir) -> Result<()> {
    let record = folder.record()?;
    if record.is_supervised() {
        changing::ask(folder, &record, &folder.keys_channel(), &()).await?;
    }
    Ok(())
}

/// The supervisor's side. Dropping it ends the work on everyone's batches.
pub(super) struct KeyStore<T> {
    folder: EndpointDir,
    gateway: Arc<Gateway>,
    tell: T,
    batch_workers: JoinSet<()>,
}

impl<T: Fn(Event) + Send + Sync> KeyStore<T> {
    /// Lets in the keys that there are already.
    pub fn start(folder: EndpointDir, gateway: Arc<Gateway>, tell: T) -> Self {
        let mut batch_workers = JoinSet::new();
        batch_workers.spawn(BatchServer::for_owner(gateway.clone()).work());
        let mut store = Self {
            folder,
            gateway,
            tell,
            batch_workers,
        };
        let keys = read_all(&store.folder, &store.tell);
        match keys.and_then(|keys| store.apply(keys)) {
            Ok(added) if added.is_empty() => {}
            Ok(added) => (store.tell)(Event::Note(format!(
                "these people's keys open it: {}",
                added.join(", ")
            ))),
            Err(error) => (store.tell)(Event::Warning(format!("not every key works: {error:#}"))),
        }
        store
    }

    /// Reads the files when it is asked to, and now and then in case a command was killed before it could ask.
    pub async fn follow(mut self, lease: Arc<Lease>) {
        let channel = self.folder.keys_channel();
        let mut read_at = Instant::now();
        while lease.check().is_ok() {
            let request = channel.take_request::<()>();
            if request.is_none() && read_at.elapsed() < HEARTBEAT {
                tokio::time::sleep(CHECK_EVERY).await;
                continue;
            }
            read_at = Instant::now();
            let applied = read_all(&self.folder, &drop).and_then(|keys| self.apply(keys));
            if let Err(error) = &applied {
                warn!(error = format!("{error:#}"), "cannot follow the keys");
            }
            if let Some((ticket, ())) = request {
                ticket.reply(&applied.map(|_| Vec::new()));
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
            match BatchStore::open(self.folder.batches_of(&key.person)) {
                Ok(batches) => {
                    info!(
                        person = key.person,
                        max_in_flight = key.max_in_flight,
                        "a key has been added"
                    );
                    added.push(key.person.clone());
                    self.batch_workers
                        .spawn(self.gateway.add_key(key, batches).work());
                }
                Err(error) => outcome = Err(error),
            }
        }
        outcome.map(|()| added)
    }
}
