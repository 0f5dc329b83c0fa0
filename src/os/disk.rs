//! What kind of file system a path is on, and how full it is.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::files;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    /// This machine's own.
    Disk,
    /// What is written there counts against a job's memory.
    Memory,
    /// Each look-up and each read waits for a server.
    Network,
}

impl Medium {
    /// There are many more kinds of network file system than of local one, so a kind that is unknown counts as remote.
    #[cfg(target_os = "linux")]
    pub fn of(path: &Path) -> Self {
        const EXT: u32 = 0xEF53;
        const XFS: u32 = 0x5846_5342;
        const BTRFS: u32 = 0x9123_683E;
        const ZFS: u32 = 0x2FC1_2FC1;
        const F2FS: u32 = 0xF2F5_2010;
        const OVERLAY: u32 = 0x794C_7630;
        const TMPFS: u32 = 0x0102_1994;
        const RAMFS: u32 = 0x8584_58F6;
        match rustix::fs::statfs(path).map(|system| system.f_type as u32) {
            Ok(EXT | XFS | BTRFS | ZFS | F2FS | OVERLAY) => Self::Disk,
            Ok(TMPFS | RAMFS) => Self::Memory,
            _ => Self::Network,
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn of(_path: &Path) -> Self {
        Self::Disk
    }
}

/// The bytes that are free, or `None` if the file system does not tell.
pub(crate) fn free_space(path: &Path) -> Option<u64> {
    let space = rustix::fs::statvfs(path)
        .ok()
        .filter(|space| space.f_blocks > 0)?;
    Some(space.f_bavail.saturating_mul(space.f_frsize))
}

/// The bytes that a file takes, or a folder with all that is in it.
pub(crate) fn used_by(path: &Path) -> u64 {
    let Ok(metadata) = path.symlink_metadata() else {
        return 0;
    };
    let below = if metadata.is_dir() {
        files::entries(path).iter().map(|path| used_by(path)).sum()
    } else {
        0
    };
    metadata.blocks() * 512 + below
}

/// Whether programs and libraries may be run from there.
pub(crate) fn allows_programs(path: &Path) -> bool {
    #[cfg(target_os = "linux")]
    return rustix::fs::statvfs(path).is_ok_and(|system| {
        !system
            .f_flag
            .contains(rustix::fs::StatVfsMountFlags::NOEXEC)
    });
    #[cfg(not(target_os = "linux"))]
    path.exists()
}
