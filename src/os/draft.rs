//! A file of the user's that is replaced whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::files;
use super::readers::Readers;

const MAX_LINKS: usize = 40;

/// The next contents of a file. Dropping it leaves the file as it was.
pub(crate) struct Draft {
    pub file: File,
    path: tempfile::TempPath,
    target: PathBuf,
}

impl Draft {
    /// Only one may be written for a target at a time. Its name is fixed, so what a crash leaves is replaced by the next.
    pub fn for_target(target: &Path, readers: Readers) -> io::Result<Self> {
        // A link is written through, also if it leads nowhere yet.
        let mut target = std::path::absolute(target)?;
        for _ in 0..MAX_LINKS {
            let Ok(next) = fs::read_link(&target) else {
                break;
            };
            target = target.with_file_name(next);
        }
        let path = target.with_file_name(format!(".{}.llmjob-draft", files::name(&target)));
        fs::remove_file(&path).ok();
        Ok(Self {
            file: readers.open(File::options().write(true).create_new(true), &path)?,
            path: tempfile::TempPath::try_from_path(path)?,
            target,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where it will be, with any link followed.
    pub fn target(&self) -> &Path {
        &self.target
    }

    pub fn persist(self) -> io::Result<()> {
        self.file.sync_all()?;
        Ok(self.path.persist(self.target)?)
    }
}
