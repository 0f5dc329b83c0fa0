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
    /// A path that leads nowhere limits nothing.
    pub fn of<'a>(sources: impl IntoIterator<Item = &'a Path>) -> Self {
        let mut readers = Self {
            mode: files::DEFAULT,
            group: None,
        };
        for source in sources
            .into_iter()
            .filter_map(|path| fs::metadata(path).ok())
        {
            let may_read = |class: u32| source.mode() & class & READ != 0;
            if !may_read(OTHERS) {
                readers.mode &= !OTHERS;
                if *readers.group.get_or_insert(source.gid()) != source.gid() {
                    readers.mode &= !GROUP;
                }
            }
            if !may_read(GROUP) {
                readers.mode &= !GROUP;
            }
        }
        readers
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
