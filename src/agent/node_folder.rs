//! A job's folder on its node's own disk, for the engines that it unpacks and the kernels that they compile.
//!
//! Paths are part of the keys of compiled kernels. So each job takes the first free name of a few, which is nearly
//! always the same one.

use std::fs::{self, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::os::disk::{self, Medium};
use crate::os::{self, files};
use crate::types::units::GIB;

/// Where sites name a node's own disk.
const VARIABLES: [&str; 4] = ["SLURM_TMPDIR", "LOCAL_SCRATCH", "LOCAL", "TMPDIR"];
/// With this much free, `/tmp` is taken. The others often have the job's number in their paths.
const AMPLE: u64 = 32 * GIB;
const MAX_JOBS_ON_NODE: u32 = 256;

/// It is removed when it is dropped. What a killed job has left is removed by the next that takes the name.
pub(super) struct NodeFolder {
    pub path: PathBuf,
    _lock: File,
}

impl NodeFolder {
    /// `None` if the node has no place for one.
    pub fn claim() -> Option<Self> {
        let named = VARIABLES.into_iter().filter_map(os::var).map(PathBuf::from);
        let mut parents: Vec<_> = ["/tmp".into()].into_iter().chain(named).collect();
        parents.retain(|parent| {
            Medium::of(parent) != Medium::Network && disk::allows_programs(parent)
        });
        parents.sort_by_cached_key(|parent| {
            let free = disk::free_space(parent).unwrap_or(0).min(AMPLE);
            (
                Medium::of(parent) == Medium::Memory,
                std::cmp::Reverse(free),
            )
        });
        parents.iter().find_map(|parent| Self::claim_in(parent))
    }

    fn claim_in(parent: &Path) -> Option<Self> {
        let user = rustix::process::geteuid().as_raw();
        (0..MAX_JOBS_ON_NODE)
            .find_map(|number| Self::take(parent.join(format!("llmjob-{user}-{number}")), user))
    }

    fn take(path: PathBuf, user: u32) -> Option<Self> {
        fs::DirBuilder::new().mode(0o700).create(&path).ok();
        // Another user may have made it, or a link of that name.
        let found = path.symlink_metadata().ok()?;
        if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
            return None;
        }
        let lock = File::open(&path).ok()?;
        lock.try_lock().ok()?;
        // Its last holder may have removed it meanwhile.
        let locked = lock.metadata().ok()?;
        if locked.uid() != user || locked.ino() != path.symlink_metadata().ok()?.ino() {
            return None;
        }
        for leftover in files::entries(&path) {
            fs::remove_dir_all(leftover).ok()?;
        }
        Some(Self { path, _lock: lock })
    }
}

impl Drop for NodeFolder {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.path).ok();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn jobs_get_folders_of_their_own_and_a_later_one_gets_the_same_path_empty() {
        let parent = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| NodeFolder::claim_in(parent.path()).unwrap());
        let path = first.path.clone();
        assert_ne!(path, second.path);
        drop(first);
        assert!(!path.exists());

        files::private_folder(&path.join("left by a job that was killed")).unwrap();
        let third = NodeFolder::claim_in(parent.path()).unwrap();
        assert_eq!((&third.path, files::entries(&path).len()), (&path, 0));
    }

    #[test]
    fn a_link_or_a_folder_that_others_can_write_to_is_left_alone() {
        let parent = tempfile::tempdir().unwrap();
        let user = rustix::process::geteuid().as_raw();
        let [private, link, open] =
            ["private", "link", "open"].map(|name| parent.path().join(name));
        files::private_folder(&private.join("work")).unwrap();
        std::os::unix::fs::symlink(&private, &link).unwrap();
        fs::create_dir(&open).unwrap();
        fs::set_permissions(&open, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(NodeFolder::take(link, user).is_none() && NodeFolder::take(open, user).is_none());
        assert!(private.join("work").exists());
    }
}
