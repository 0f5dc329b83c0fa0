//! Noticing that a batch's input has been saved again. It is read several times, and each reading must find the same.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::error::{Error, Result};
use crate::os::lock;
use crate::store::Digest;

pub(crate) struct InputWatch {
    path: PathBuf,
    pub digest: Digest,
    /// While this stays the same, the file need not be read again.
    stamp: Mutex<Stamp>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Stamp(Option<[i64; 4]>);

impl Stamp {
    pub fn of(path: &Path) -> Self {
        let file = std::fs::metadata(path).ok();
        Self(file.map(|file| {
            [
                file.ino() as i64,
                file.len() as i64,
                file.ctime(),
                file.ctime_nsec(),
            ]
        }))
    }
}

impl InputWatch {
    /// `opened` is the file's stamp from before it was first read.
    pub fn start(path: &Path, opened: Stamp) -> Result<Self> {
        let watch = Self {
            path: path.into(),
            digest: Digest::of_file(path)?,
            stamp: opened.into(),
        };
        if Stamp::of(path) != opened {
            return Err(watch.changed());
        }
        Ok(watch)
    }

    pub fn check(&self) -> Result<()> {
        let now = Stamp::of(&self.path);
        let mut stamp = lock(&self.stamp);
        if now != *stamp && Digest::of_file(&self.path) != Ok(self.digest) {
            return Err(self.changed());
        }
        *stamp = now;
        Ok(())
    }

    fn changed(&self) -> Error {
        Error::new(format!("{} has changed while the batch ran", self.path.display()))
            .with_hint("run the same command again: it checks the answers so far against the input, and keeps them")
    }
}
