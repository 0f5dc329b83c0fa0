//! The memory that a job may use.

use std::path::{Path, PathBuf};

/// The cgroup whose memory limit binds this job.
#[derive(Debug, PartialEq)]
pub(crate) struct MemoryGroup {
    folder: PathBuf,
    pub limit: u64,
}

impl MemoryGroup {
    pub fn find() -> Option<Self> {
        let is_job =
            super::cluster_node::is_in_job() || super::var("KUBERNETES_SERVICE_HOST").is_some();
        Self::find_in(
            &std::fs::read_to_string("/proc/self/cgroup")
                .ok()
                .filter(|_| is_job)?,
            "/sys/fs/cgroup".as_ref(),
        )
    }

    /// Slurm sets the limit on the job's group, a few levels above the task's. No limit reads as `max`, or a huge one.
    fn find_in(membership: &str, mount: &Path) -> Option<Self> {
        let version_1 = membership
            .lines()
            .find_map(|line| line.split_once(":memory:"))
            .map(|(_, path)| (mount.join("memory"), path, "memory.limit_in_bytes"));
        let (root, path, file) = version_1.or_else(|| {
            Some((
                mount.into(),
                membership
                    .lines()
                    .find_map(|line| line.strip_prefix("0::"))?,
                "memory.max",
            ))
        })?;
        Path::new(path.trim_start_matches('/'))
            .ancestors()
            .map(|group| root.join(group))
            .find_map(|folder| {
                let limit = std::fs::read_to_string(folder.join(file))
                    .ok()?
                    .trim()
                    .parse()
                    .ok()
                    .filter(|limit| *limit < 1u64 << 60)?;
                Some(Self { folder, limit })
            })
    }

    /// What cannot be reclaimed. The page cache, which holds the weights just read, fills any limit and is no danger.
    pub fn used(&self) -> Option<u64> {
        let statistics = std::fs::read_to_string(self.folder.join("memory.stat")).ok()?;
        let lines = statistics.lines().filter_map(|line| line.split_once(' '));
        let held = lines.filter(|(name, _)| {
            ["anon", "total_rss", "total_shmem"].contains(name)
                || (*name == "shmem" && !statistics.contains("total_"))
        });
        held.filter_map(|(_, bytes)| bytes.parse::<u64>().ok())
            .reduce(u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_the_nearest_one_above_the_task_and_the_page_cache_is_not_counted() {
        let mount = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(mount.path().join("job_7/step/task")).unwrap();
        let contents = [
            ("job_7/step/task/memory.max", "max\n"),
            ("job_7/memory.max", "4096\n"),
            ("job_7/memory.stat", "anon 100\nfile 3000\nshmem 20\n"),
        ];
        for (path, text) in contents {
            std::fs::write(mount.path().join(path), text).unwrap();
        }
        let group = MemoryGroup::find_in("0::/job_7/step/task\n", mount.path()).unwrap();
        assert_eq!((group.limit, group.used()), (4096, Some(120)));
        assert_eq!(
            MemoryGroup::find_in("4:memory:/job_7\n0::/\n", mount.path()),
            None
        );
    }
}
