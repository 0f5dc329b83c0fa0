//! A file on its way into the store: written in chunks, resumable, and verified before it lands.
//!
//! Each transfer has a folder of its own, so two at once never share a file. One that was interrupted is taken over
//! by renaming its folder, which only one taker can do.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};

use super::{Digest, Store};
use crate::error::{Context, Error, Hint, Result};
use crate::os::process::{Liveness, Process};
use crate::os::{self, files};
use crate::types::units::{MIB, Size};

const CHUNK: u64 = 16 * MIB;
const BUFFER: u64 = MIB;
/// A transfer on another machine counts as dead once it has written nothing for this long.
const SILENCE: Duration = Duration::from_secs(600);
const OWNER: &str = "owner.json";
const DATA: &str = "data";
/// Holds the offset of each chunk that is safely on disk, one to a line.
const DONE: &str = "done";
const ROOM_HINT: &str =
    "free some space (`llmjob models prune`), or choose a roomier folder with --store";

/// A folder under `partial/` that belongs to this process.
pub(crate) struct Workspace(pub PathBuf);

impl Workspace {
    /// Takes over an abandoned folder with this key, or else makes a new one.
    pub fn claim(store: &Store, key: &str) -> Result<Self> {
        let parent = store.folder("partial")?;
        let folder = parent.join(format!("{key}.{}", os::random_hex(6)?));
        let mut earlier = files::entries(&parent)
            .into_iter()
            .filter(|path| files::name(path).starts_with(key));
        if !earlier.any(|path| is_abandoned(&path) && fs::rename(path, &folder).is_ok()) {
            fs::create_dir(&folder)
                .context(format!("cannot create {}", folder.display()))
                .hint(ROOM_HINT)?;
        }
        files::write_json(
            &folder.join(OWNER),
            &Process::of(std::process::id()),
            files::SHARED,
        )?;
        Ok(Self(folder))
    }

    pub fn remove(&self) {
        fs::remove_dir_all(&self.0).ok();
    }
}

/// Whether a folder is a [`Workspace`] whose process has gone.
pub(super) fn is_abandoned(folder: &Path) -> bool {
    let silent = || {
        files::entries(folder)
            .iter()
            .all(|path| files::age(path).is_none_or(|age| age > SILENCE))
    };
    match files::read_json::<Process>(&folder.join(OWNER))
        .ok()
        .flatten()
        .map(|owner| owner.liveness())
    {
        Some(Liveness::Gone) => true,
        Some(Liveness::Elsewhere) => silent(),
        Some(Liveness::Alive) | None => false,
    }
}

pub(crate) struct Partial {
    workspace: Workspace,
    data: Arc<File>,
    size: u64,
    /// The byte ranges that were not there when this transfer began.
    pub missing: Vec<Range<u64>>,
    written: AtomicU64,
}

impl Partial {
    /// Reserves the whole file's space at once, which is also how a quota is found out before a long download.
    pub fn open(store: &Store, key: Digest, size: u64, mode: u32) -> Result<Self> {
        let workspace = Workspace::claim(store, &key.hex())?;
        let path = workspace.0.join(DATA);
        // A purge may have taken the data and left the notes.
        let notes = fs::read_to_string(workspace.0.join(DONE))
            .ok()
            .filter(|_| path.exists())
            .unwrap_or_default();
        let done: HashSet<u64> = notes
            .split_inclusive('\n')
            .filter_map(|line| line.strip_suffix('\n')?.parse().ok())
            .collect();
        if done.is_empty() {
            fs::remove_file(workspace.0.join(DONE)).ok();
        }
        let data = reserve(store, &path, size, mode).inspect_err(|_| workspace.remove())?;
        let missing: Vec<_> = chunks(size)
            .filter(|chunk| !done.contains(&chunk.start))
            .collect();
        let written = AtomicU64::new(
            size - missing
                .iter()
                .map(|chunk| chunk.end - chunk.start)
                .sum::<u64>(),
        );
        Ok(Self {
            workspace,
            data: data.into(),
            size,
            missing,
            written,
        })
    }

    pub fn progress(&self) -> (u64, u64) {
        (
            self.written.load(Ordering::Relaxed).min(self.size),
            self.size,
        )
    }

    /// Writes one chunk. The outer error is the disk's; the inner one is the source's, and worth another try.
    pub async fn fill(
        &self,
        chunk: Range<u64>,
        source: &mut (impl AsyncRead + Unpin),
    ) -> Result<std::io::Result<()>> {
        let unwritable = || format!("cannot write to {}", self.workspace.0.display());
        for offset in chunk.clone().step_by(BUFFER as usize) {
            let mut buffer = vec![0; BUFFER.min(chunk.end - offset) as usize];
            if let Err(error) = source.read_exact(&mut buffer).await {
                self.written
                    .fetch_sub(offset - chunk.start, Ordering::Relaxed);
                return Ok(Err(error));
            }
            self.written
                .fetch_add(buffer.len() as u64, Ordering::Relaxed);
            let data = self.data.clone();
            let failed = unwritable();
            os::blocking(move || data.write_all_at(&buffer, offset).context(failed))
                .await
                .hint(ROOM_HINT)?;
        }
        let data = self.data.clone();
        let notes = self.workspace.0.join(DONE);
        let failed = unwritable();
        let note = move || {
            data.sync_data()?;
            File::options()
                .create(true)
                .append(true)
                .open(notes)?
                .write_all(format!("{}\n", chunk.start).as_bytes())
        };
        os::blocking(move || note().context(failed))
            .await
            .hint(ROOM_HINT)
            .map(Ok)
    }

    /// Verifies the file and moves it into the store. Wrong contents are thrown away.
    pub async fn land(self, store: &Store, expected: Option<Digest>) -> Result<Digest> {
        let store = store.clone();
        let path = self.workspace.0.join(DATA);
        let landed = os::blocking(move || store.absorb(&path, expected)).await;
        drop(self.data);
        self.workspace.remove();
        landed
    }
}

pub(super) fn chunks(size: u64) -> impl Iterator<Item = Range<u64>> {
    (0..size)
        .step_by(CHUNK as usize)
        .map(move |start| start..size.min(start + CHUNK))
}

fn reserve(store: &Store, path: &Path, size: u64, mode: u32) -> Result<File> {
    let no_room = format!(
        "there is no room for {} in {}",
        Size(size).rounded(),
        store.root.display()
    );
    let file = File::options()
        .create(true)
        .write(true)
        .truncate(false)
        .mode(mode)
        .open(path)
        .and_then(|file| files::restrict(&file, mode).map(|()| file))
        .context(&no_room)
        .hint(ROOM_HINT)?;
    store.check_room(size.saturating_sub(file.metadata().context(&no_room)?.len()))?;
    #[cfg(target_os = "linux")]
    if let Err(
        error @ (rustix::io::Errno::NOSPC | rustix::io::Errno::DQUOT | rustix::io::Errno::FBIG),
    ) = rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, size)
    {
        return Err(std::io::Error::from(error))
            .context(no_room)
            .hint(ROOM_HINT);
    }
    file.set_len(size).context(no_room).hint(ROOM_HINT)?;
    Ok(file)
}

impl Store {
    /// `None` if the store cannot be written to. A file system that tells no size is taken to have room.
    pub fn free_space(&self) -> Option<u64> {
        let folder = self.root.ancestors().find(|folder| folder.exists())?;
        rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).ok()?;
        Some(os::disk::free_space(folder).unwrap_or(u64::MAX))
    }

    /// Refuses to start what the file system has no space for.
    pub fn check_room(&self, needed: u64) -> Result<()> {
        match self.free_space() {
            Some(free) if free < needed => {
                let problem = format!(
                    "there is no room for {} in {}",
                    Size(needed).rounded(),
                    self.root.display()
                );
                Err(Error::new(problem)
                    .because(format!("{} is free", Size(free).rounded()))
                    .with_hint(ROOM_HINT))
            }
            _ => Ok(()),
        }
    }

    /// Moves a finished file of ours, on the store's file system, to its place.
    pub fn absorb(&self, path: &Path, expected: Option<Digest>) -> Result<Digest> {
        let digest = Digest::of_file(path)?;
        if let Some(expected) = expected.filter(|expected| *expected != digest) {
            return Err(Error::new("what arrived has the wrong digest, and was discarded")
                .because(format!("expected {expected}, got {digest}"))
                .with_hint("try again; if it happens again, the source or a proxy on the way is at fault"));
        }
        let folder = self.folder("sha256")?;
        fs::rename(path, self.blob(digest))
            .context(format!("cannot write to {}", folder.display()))
            .hint(ROOM_HINT)?;
        Ok(digest)
    }

    pub fn holds(&self, digest: Digest, size: u64) -> bool {
        fs::metadata(self.blob(digest)).is_ok_and(|file| file.len() == size)
    }
}
