//! A folder as one compressed file. A shared file system is slow with many small ones, and counts each against a quota.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::read_ahead;

pub(crate) const ENDING: &str = ".tar.zst";
/// Higher levels take minutes on an engine's gigabytes.
const LEVEL: i32 = 1;

/// Others see the old archive or the whole of the new one.
pub(crate) fn pack(folder: &Path, archive: &Path, mode: u32) -> io::Result<()> {
    let draft = tempfile::NamedTempFile::new_in(archive.parent().unwrap_or(archive))?;
    let mut encoder = zstd::Encoder::new(draft, LEVEL)?;
    encoder.include_checksum(true)?;
    let mut builder = tar::Builder::new(encoder);
    builder.follow_symlinks(false);
    builder.append_dir_all(".", folder)?;
    let draft = builder.into_inner()?.finish()?;
    draft
        .as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    draft.as_file().sync_all()?;
    draft.persist(archive)?;
    Ok(())
}

/// Leaves nothing behind if it fails. An entry that would land outside the folder is refused.
pub(crate) fn unpack(archive: &Path, folder: &Path) -> io::Result<()> {
    let file = File::open(archive)?;
    read_ahead::start(vec![(archive.into(), file.metadata()?.len())]);
    let mut entries = tar::Archive::new(zstd::Decoder::new(file)?.single_frame());
    // The checksum comes after the last entry.
    let unpacked = entries
        .unpack(folder)
        .and_then(|()| io::copy(&mut entries.into_inner(), &mut io::sink()));
    if unpacked.is_err() {
        std::fs::remove_dir_all(folder).ok();
    }
    unpacked.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_comes_back_with_its_links_or_not_at_all() {
        let root = tempfile::tempdir().unwrap();
        let [from, archive, to, other] =
            ["from", "archive", "to", "other"].map(|name| root.path().join(name));
        std::fs::create_dir(&from).unwrap();
        std::fs::write(from.join("file"), super::super::random_hex(5000).unwrap()).unwrap();
        std::os::unix::fs::symlink("file", from.join("link")).unwrap();
        pack(&from, &archive, 0o600).unwrap();
        unpack(&archive, &to).unwrap();
        assert!(to.join("link").is_symlink());
        assert_eq!(
            std::fs::read(to.join("link")).unwrap(),
            std::fs::read(from.join("file")).unwrap()
        );

        let mut bytes = std::fs::read(&archive).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(&archive, bytes).unwrap();
        assert!(unpack(&archive, &other).is_err() && !other.exists());
    }
}
