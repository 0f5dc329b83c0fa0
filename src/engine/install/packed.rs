//! An install that the store keeps as one file, because its disk is shared. Each job unpacks it for itself.

use std::io;
use std::path::{Path, PathBuf};

use super::{EngineProgram, Unpublished, program_in};
use crate::error::{Context, Hint, Result};
use crate::os::disk::{self, Medium};
use crate::os::{archive, files};
use crate::store::Store;

/// The file in it that gives the folder in which it was installed.
const ORIGIN: &str = ".installed-in";
/// An install is at most about this many times the size of its archive.
const GROWTH: u64 = 4;
/// A script that names its interpreter is smaller than this.
const MAX_SCRIPT: u64 = 64 << 10;

pub(super) fn pack(prefix: &Path, archive: &Path) -> Result<()> {
    std::fs::write(prefix.join(ORIGIN), prefix.as_os_str().as_encoded_bytes())
        .and_then(|()| archive::pack(prefix, archive, files::SHARED))
        .context(format!("cannot write {}", archive.display()))
        .hint(files::SPACE_HINT)
}

/// Libraries are found relative to their programs. Only scripts have the old folder written in them.
fn unpack(archive: &Path, prefix: &Path) -> io::Result<()> {
    archive::unpack(archive, prefix)?;
    let origin = std::fs::read_to_string(prefix.join(ORIGIN))?;
    for path in files::entries(&prefix.join("bin")) {
        let file = path.symlink_metadata()?;
        if file.is_file()
            && file.len() < MAX_SCRIPT
            && let Ok(script) = std::fs::read_to_string(&path)
            && script.contains(&origin)
        {
            std::fs::write(path, script.replace(&origin, &prefix.to_string_lossy()))?;
        }
    }
    Ok(())
}

impl EngineProgram {
    /// The name of its build, if it is an archive.
    fn packed_label(&self) -> Option<String> {
        Some(
            files::name(&self.path)
                .strip_suffix(archive::ENDING)?
                .into(),
        )
    }

    /// The path of an executable. An archive is unpacked below `node_folder`; or, if that has no room, once in the store.
    pub fn executable(&self, store: &Store, node_folder: &Path) -> Result<PathBuf> {
        let Some(label) = self.packed_label() else {
            return Ok(self.path.clone());
        };
        let on_node = node_folder.join(&label);
        if let Some(program) = program_in(self.engine, &on_node) {
            return Ok(program);
        }
        let size = self.path.metadata().map_or(0, |file| file.len());
        let has_room = Medium::of(node_folder) == Medium::Disk
            && disk::allows_programs(node_folder)
            && disk::free_space(node_folder) > Some(size.saturating_mul(GROWTH));
        let prefix = if has_room && unpack(&self.path, &on_node).is_ok() {
            on_node
        } else {
            self.shared_copy(store, &label)?
        };
        program_in(self.engine, &prefix).context(format!("{} holds no engine", self.path.display()))
    }

    fn shared_copy(&self, store: &Store, label: &str) -> Result<PathBuf> {
        let link = self.path.with_file_name(label);
        if program_in(self.engine, &link).is_some() {
            return Ok(link);
        }
        let prefix = Unpublished::new(store, label)?;
        unpack(&self.path, &prefix.0)
            .context(format!("cannot unpack {}", self.path.display()))
            .hint("check the store's free space and quota; if the file is damaged, remove it and it is installed again")?;
        prefix.publish(label)
    }
}
