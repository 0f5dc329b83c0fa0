//! Personal keys: a file for each, which holds only its digest. A running supervisor is told when they change.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::endpoint_dir::EndpointDir;
use super::mailbox::{ReloadKeys, call_supervisor};
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::gateway::{KEY_PREFIX, SavedKey};
use crate::os::{self, files};
use crate::store::Digest;
use crate::types;
use crate::types::status::{Event, EventSink, KeyStatus, OWNER};

const VERSION: u32 = 1;
const MAX_NAME_LENGTH: usize = 64;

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
fn path_of(dir: &EndpointDir, person: &str) -> PathBuf {
    dir.keys().join(format!("{}.json", person.to_lowercase()))
}

fn read_one(path: &Path) -> Result<Option<SavedKey>> {
    let key: Option<SavedKey> = files::read_versioned(path, VERSION)?;
    key.iter().try_for_each(|key| check_name(&key.person))?;
    Ok(key)
}

/// One that cannot be read gets a warning. A folder that cannot be listed is an error, and is not taken for empty.
pub(crate) fn read_all(dir: &EndpointDir, emit: EventSink<'_>) -> Result<Vec<SavedKey>> {
    let failed = format!("cannot list {}", dir.keys().display());
    let entries = match std::fs::read_dir(dir.keys()) {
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
            Err(error) => emit(Event::Warning(format!(
                "the key of {person} does not work: {error:#}; `llmjob keys rm` and `llmjob keys add` replace it"
            ))),
        }
    }
    keys.sort_by_key(|key| key.created_at);
    Ok(keys)
}

/// The personal keys that open the endpoint, oldest first, each with the counts that `counted` has of it.
pub(crate) fn list(
    dir: &EndpointDir,
    counted: &[KeyStatus],
    emit: EventSink<'_>,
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
    Ok(read_all(dir, emit)?.into_iter().map(describe).collect())
}

/// Returns the key, once it works.
pub(crate) async fn add(
    dir: &EndpointDir,
    person: &str,
    max_in_flight: Option<u32>,
    emit: EventSink<'_>,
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
    files::private_folder(&dir.keys())?;
    let path = path_of(dir, person);
    if !files::create_json(&path, &key)? {
        let hint = format!(
            "it cannot be shown again: to replace it, first run `llmjob keys rm {person} --endpoint {}`",
            dir.name()
        );
        return Err(Error::new(format!("{person} has a key already")).with_hint(hint));
    }
    if let Err(error) = reload_in_supervisor(dir).await {
        std::fs::remove_file(path).ok();
        return Err(error);
    }
    for model in dir.record()?.status.models {
        if model.replicas > 0 && model.parallel.is_none() {
            emit(Event::Warning(format!(
                "llmjob does not know how many requests {} serves at once, so it cannot share them fairly: serve it with --parallel",
                model.name
            )));
        }
    }
    Ok(secret)
}

/// Returns once nothing is served under the key.
pub(crate) async fn remove(dir: &EndpointDir, person: &str) -> Result<()> {
    check_name(person)?;
    let path = path_of(dir, person);
    match std::fs::remove_file(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            // Someone may have removed the file by hand, and the key must not outlast this command.
            reload_in_supervisor(dir).await.ok();
            let keys = read_all(dir, &drop)?;
            return Err(
                types::unknown("key", person, keys.iter().map(|key| key.person.as_str()))
                    .of_kind(Kind::Failed),
            );
        }
        removed => removed
            .context(format!("cannot remove {}", path.display()))
            .hint(files::SPACE_HINT)?,
    }
    reload_in_supervisor(dir).await.map_err(|_| {
        Error::new("the key is removed, but the supervisor has not confirmed that").with_hint(
            "`llmjob status` shows whether it runs; it drops the key within 30 seconds of running",
        )
    })
}

async fn reload_in_supervisor(dir: &EndpointDir) -> Result<()> {
    if dir.record()?.is_supervised() {
        call_supervisor(dir, ReloadKeys()).await?;
    }
    Ok(())
}
