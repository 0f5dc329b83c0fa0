//! Noticing that a batch's input has been saved again. It is read several times, and each reading must find the same.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::error::{Error, Result};
use crate::os::lock;
use crate::store::Digest;

pub(crate) struct InputWatch {
    /// While a file's stamp stays the same, it need not be read again.
    files: Mutex<Vec<(Stamp, Digest)>>,
    /// Of all of them.
    pub digest: Digest,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Stamp {
    path: PathBuf,
    facts: Option<[i64; 4]>,
}

impl Stamp {
    pub fn of(path: &Path) -> Self {
        let file = std::fs::metadata(path).ok();
        Self {
            path: path.into(),
            facts: file.map(|file| {
                [
                    file.ino() as i64,
                    file.len() as i64,
                    file.ctime(),
                    file.ctime_nsec(),
                ]
            }),
        }
    }

    fn changed(&self) -> Error {
        Error::new(format!("{} has changed while the batch ran", self.path.display()))
            .with_hint("run the same command again: it checks the answers so far against the input, and keeps them")
    }
}

impl InputWatch {
    /// The stamps are from before the files were first read.
    pub fn start(opened: Vec<Stamp>) -> Result<Self> {
        let mut files = Vec::new();
        for stamp in opened {
            let digest = Digest::of_file(&stamp.path)?;
            if Stamp::of(&stamp.path) != stamp {
                return Err(stamp.changed());
            }
            files.push((stamp, digest));
        }
        let digest = match &files[..] {
            [(_, only)] => *only,
            several => Digest::of(String::from_iter(
                several.iter().map(|(_, digest)| digest.hex()),
            )),
        };
        Ok(Self {
            files: files.into(),
            digest,
        })
    }

    pub fn check(&self) -> Result<()> {
        for (stamp, digest) in &mut *lock(&self.files) {
            let now = Stamp::of(&stamp.path);
            if now != *stamp && Digest::of_file(&stamp.path) != Ok(*digest) {
                return Err(stamp.changed());
            }
            *stamp = now;
        }
        Ok(())
    }
}
