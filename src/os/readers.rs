//! Who may read a file that is made from others: nobody who could not read each of those.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::files;

const GROUP: u32 = 0o060;
const OTHERS: u32 = 0o006;
const READ: u32 = 0o444;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Readers {
    mode: u32,
    /// Set if only this group may read, beside the owner.
    group: Option<u32>,
}

impl Readers {
    pub fn of<'a>(sources: impl IntoIterator<Item = &'a Path>) -> Self {
        let anyone = Self {
            mode: files::DEFAULT,
            group: None,
        };
        sources.into_iter().fold(anyone, Self::and)
    }

    /// Those who may read this source too. A path that leads nowhere limits nothing.
    pub fn and(mut self, source: &Path) -> Self {
        let Ok(source) = fs::metadata(source) else {
            return self;
        };
        let may_read = |class: u32| source.mode() & class & READ != 0;
        if !may_read(OTHERS) {
            self.mode &= !OTHERS;
            if *self.group.get_or_insert(source.gid()) != source.gid() {
                self.mode &= !GROUP;
            }
        }
        if !may_read(GROUP) {
            self.mode &= !GROUP;
        }
        self
    }

    /// The umask still applies to a new file, and one that exists is never opened to more people than it was.
    pub fn open(self, options: &mut OpenOptions, path: &Path) -> io::Result<File> {
        let file = options.mode(self.mode).open(path)?;
        let mut mode = self.mode;
        if let Some(group) = self.group.filter(|_| mode & GROUP != 0)
            && std::os::unix::fs::fchown(&file, None, Some(group)).is_err()
        {
            mode &= !GROUP;
        }
        // Some file systems have no modes, and another user's file cannot be changed.
        files::restrict(&file, mode).ok();
        Ok(file)
    }
}
