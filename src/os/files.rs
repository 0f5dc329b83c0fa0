//! Private folders, and files that are replaced whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Error, Hint, Kind, Result};

pub(crate) const PRIVATE: u32 = 0o600;
pub(crate) const SHARED: u32 = 0o644;
/// For creating a file as the user's umask has it.
pub(crate) const DEFAULT: u32 = 0o666;
pub(crate) const SPACE_HINT: &str = "check the folder's permissions, free space and quota";

pub(crate) fn private_folder(path: &Path) -> Result<()> {
    let made = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path);
    made.context(format!("cannot create {}", path.display()))
        .hint(SPACE_HINT)
}

/// Takes away any permission that `mode` does not give.
pub(crate) fn restrict(file: &File, mode: u32) -> io::Result<()> {
    let now = file.metadata()?.permissions().mode() & 0o777;
    if now & !mode == 0 {
        return Ok(());
    }
    file.set_permissions(fs::Permissions::from_mode(now & mode))
}

/// A private folder for sockets, whose paths may hold only about 100 bytes: `TMPDIR` can be longer than that.
pub(crate) fn socket_folder() -> Result<tempfile::TempDir> {
    let make = |parent: PathBuf| {
        tempfile::Builder::new()
            .prefix("llmjob-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent)
    };
    make("/tmp".into())
        .or_else(|_| make("/dev/shm".into()))
        .or_else(|_| make(std::env::temp_dir()))
        .context("cannot create a folder for sockets")
        .hint("set TMPDIR to a short, writable path")
}

/// Writes, syncs and renames, so that a crash leaves the old contents or the new.
pub(crate) fn replace(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents)?;
        file.as_file()
            .set_permissions(fs::Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        // Some network file systems cannot sync a folder.
        File::open(folder).and_then(|folder| folder.sync_all()).ok();
        Ok(())
    };
    write()
        .context(format!("cannot write {}", path.display()))
        .hint(SPACE_HINT)
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize, mode: u32) -> Result<()> {
    replace(
        path,
        &serde_json::to_vec_pretty(value).context(format!("cannot encode {}", path.display()))?,
        mode,
    )
}

/// Writes a private file whole, unless there is one. Of several processes that try, on any nodes, one gets `true`.
pub(crate) fn create_json(path: &Path, value: &impl Serialize) -> Result<bool> {
    let create = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(&serde_json::to_vec_pretty(value)?)?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path)?;
        Ok(())
    };
    match create() {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        created => created
            .map(|()| true)
            .context(format!("cannot write {}", path.display()))
            .hint(SPACE_HINT),
    }
}

/// Reads a JSON file, or `None` if there is none.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let failed = || format!("cannot read {}", path.display());
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => serde_json::from_slice(&bytes.context(failed())?)
            .context(failed())
            .map(Some),
    }
}

/// Reads a JSON file whose `version` field is at most `newest`.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<Option<T>> {
    let Some(value) = read_json::<serde_json::Value>(path)? else {
        return Ok(None);
    };
    check_version(path, value["version"].as_u64().unwrap_or(0), newest)?;
    serde_json::from_value(value)
        .context(format!("cannot read {}", path.display()))
        .map(Some)
}

pub(crate) fn check_version(path: &Path, found: u64, newest: u32) -> Result<()> {
    if found > newest.into() {
        let problem = format!(
            "{} has format version {found}, and this llmjob reads up to {newest}",
            path.display()
        );
        return Err(Error::new(problem)
            .with_hint("upgrade llmjob")
            .of_kind(Kind::TooNew));
    }
    Ok(())
}

/// The last `limit` bytes of a file as text, or `None` if there is no such file.
pub(crate) fn tail(path: &Path, limit: u64) -> Result<Option<String>> {
    let read = || -> io::Result<Vec<u8>> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(
            file.metadata()?.len().saturating_sub(limit),
        ))?;
        let mut bytes = Vec::new();
        file.take(limit).read_to_end(&mut bytes).map(|_| bytes)
    };
    match read() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => Ok(Some(
            String::from_utf8_lossy(&bytes.context(format!("cannot read {}", path.display()))?)
                .into(),
        )),
    }
}

/// What a folder holds, in order; nothing if it cannot be listed.
pub(crate) fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

/// The last part of a path.
pub(crate) fn name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// How long ago a file was written.
pub(crate) fn age(path: &Path) -> Option<std::time::Duration> {
    Some(
        fs::metadata(path)
            .ok()?
            .modified()
            .ok()?
            .elapsed()
            .unwrap_or_default(),
    )
}

/// Makes a path absolute as a shell on this machine would, given a leading `~`, `$NAME` or `${NAME}`.
pub(crate) fn expand(path: &str) -> Result<PathBuf> {
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    let variable = match first {
        "~" => Some("HOME"),
        _ => first
            .strip_prefix('$')
            .map(|name| name.trim_matches(['{', '}'])),
    };
    let expanded = match variable {
        None => PathBuf::from(path),
        Some(name) => {
            let value =
                super::var(name).context(format!("${name} is not set on {}", super::hostname()));
            Path::new(&value.hint(format!("write {path} out in full"))?)
                .join(rest)
                .components()
                .collect()
        }
    };
    std::path::absolute(expanded).context(format!("cannot resolve the path {path:?}"))
}

/// `None` if it has been removed, or its name is not text.
pub(crate) fn current_folder() -> Option<String> {
    std::env::current_dir()
        .ok()?
        .into_os_string()
        .into_string()
        .ok()
}

/// With a leading `~/` replaced, and otherwise as it is.
pub(crate) fn expand_home(path: &str) -> Result<PathBuf> {
    if path.starts_with("~/") {
        expand(path)
    } else {
        Ok(path.into())
    }
}
