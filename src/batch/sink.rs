//! One file of results, which no other batch may write meanwhile.

use std::fs::{self, File, TryLockError};
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::earlier::{EarlierLine, read_results};
use crate::error::{Context, Error, Hint, Result};
use crate::os::files;
use crate::os::readers::Readers;

pub(super) struct Sink {
    pub path: PathBuf,
    pub file: File,
    length: u64,
}

impl Sink {
    pub fn open(path: &Path, readers: Readers) -> Result<Self> {
        if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
            let problem = format!("{} is not a plain file", path.display());
            return Err(Error::usage(problem)
                .with_hint("the output must be a plain file, since a batch resumes from it"));
        }
        let opened = readers.open(File::options().create(true).append(true), path);
        let file = opened
            .context(format!("cannot write {}", path.display()))
            .hint(files::SPACE_HINT)?;
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            let problem = format!("another batch is writing {}", path.display());
            return Err(Error::new(problem).with_hint("wait for it, or stop it"));
        }
        let length = file.metadata().map_or(0, |file| file.len());
        Ok(Self {
            path: path.into(),
            file,
            length,
        })
    }

    pub fn append(&mut self, mut line: Vec<u8>) -> Result<()> {
        line.push(b'\n');
        let written = self
            .file
            .write_all(&line)
            .context(format!("cannot write {}", self.path.display()));
        if written.is_err() {
            // Part of the line may have fitted, and would look like another program's doing.
            self.file.set_len(self.length).ok();
            self.length = self.file.metadata().map_or(self.length, |file| file.len());
        }
        written.hint("make room, and run it again: it resumes")?;
        self.length += line.len() as u64;
        Ok(())
    }

    pub fn is_undisturbed(&self) -> bool {
        let (Ok(ours), Ok(at_path)) = (self.file.metadata(), fs::metadata(&self.path)) else {
            return false;
        };
        (ours.dev(), ours.ino(), self.length) == (at_path.dev(), at_path.ino(), at_path.len())
    }

    /// Replaces the file, whole or not at all, by one with a result to a line. It leaves out those that are `dropped`.
    pub fn rewrite(
        &mut self,
        readers: Readers,
        dropped: impl Fn(&EarlierLine, &[u8]) -> bool,
    ) -> Result<()> {
        let unwritable = format!("cannot rewrite {}", self.path.display());
        let target = self.path.canonicalize().context(&unwritable)?;
        let draft = tempfile::NamedTempFile::new_in(target.parent().unwrap_or(&target));
        let draft = draft.context(&unwritable).hint(files::SPACE_HINT)?;
        let mut writer = BufWriter::new(draft.as_file());
        read_results(&self.path, |line, json| {
            if dropped(&line, json) {
                return Ok(());
            }
            let mut json: Vec<_> = json
                .iter()
                .copied()
                .filter(|byte| !matches!(byte, b'\n' | b'\r'))
                .collect();
            json.push(b'\n');
            writer
                .write_all(&json)
                .context(&unwritable)
                .hint(files::SPACE_HINT)
        })?;
        let flushed = writer
            .into_inner()
            .map(drop)
            .map_err(|error| error.into_error());
        let replace = || {
            flushed?;
            draft
                .as_file()
                .set_permissions(self.file.metadata()?.permissions())?;
            draft.as_file().sync_all()?;
            draft.persist(&target).map_err(|error| error.error)
        };
        replace().context(&unwritable).hint(files::SPACE_HINT)?;
        *self = Self::open(&self.path, readers)?;
        Ok(())
    }
}

/// A child that is being started shares the file for a moment, so closing it would not release the lock at once.
impl Drop for Sink {
    fn drop(&mut self) {
        self.file.unlock().ok();
    }
}
