//! Sampling what this job uses, and only this job.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sysinfo::{Networks, Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::Agent;
use crate::gpu::Driver;
use crate::os::{files, process};
use crate::types::status::Usage;

const EVERY: Duration = Duration::from_secs(1);
/// Finding our processes among a busy node's, measuring folders and running `nvidia-smi` cost more, so they are rarer.
const SLOW_EVERY: u32 = 5;

/// Samples on a thread of its own, since a driver's call can block for seconds.
pub(super) fn start(agent: &Arc<Agent>, driver: Driver, scratch: &Path) {
    let agent = agent.clone();
    let scratch = scratch.to_owned();
    std::thread::Builder::new()
        .name("telemetry".into())
        .spawn(move || sample(&agent, &driver, scratch))
        .ok();
}

fn sample(agent: &Agent, driver: &Driver, scratch: PathBuf) {
    // A pod has a network and a disk of its own. A node's counters would be everyone's.
    let in_pod = agent.orders.is_in_container;
    let folders: Vec<_> = [scratch]
        .into_iter()
        .chain(
            agent
                .orders
                .store_is_scratch
                .then(|| agent.store.root.clone()),
        )
        .collect();
    let cgroup = MemoryGroup::find();
    let mut system = System::new();
    let mut networks = in_pod.then(Networks::new_with_refreshed_list);
    let mut ours = Vec::new();
    let mut readings = Vec::new();
    let mut disk = 0;
    let mut sampled_at = Instant::now();
    for round in 0u32.. {
        let positions = agent.assignment.borrow().gpu_positions();
        if round % SLOW_EVERY == 0 || round < SLOW_EVERY {
            ours = process::descendants(std::process::id())
                .into_iter()
                .chain([std::process::id()])
                .collect();
            disk = folders.iter().map(|folder| disk_use(folder)).sum();
        }
        if round % SLOW_EVERY == 0 || !matches!(driver, Driver::NvidiaSmi) {
            readings = driver.read();
        }
        let pids: Vec<_> = ours.iter().map(|pid| Pid::from_u32(*pid)).collect();
        let before: Vec<_> = pids
            .iter()
            .map(|pid| {
                system
                    .process(*pid)
                    .map(sysinfo::Process::accumulated_cpu_time)
            })
            .collect();
        let wanted = ProcessRefreshKind::nothing()
            .without_tasks()
            .with_cpu()
            .with_memory();
        let gone: Vec<_> = system
            .processes()
            .keys()
            .filter(|pid| !pids.contains(pid))
            .copied()
            .collect();
        system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&[&pids[..], &gone].concat()),
            true,
            wanted,
        );
        for networks in networks.iter_mut() {
            networks.refresh(true);
        }
        let seconds = std::mem::replace(&mut sampled_at, Instant::now())
            .elapsed()
            .as_secs_f64();
        let spent = pids.iter().zip(before).filter_map(|(pid, before)| {
            system
                .process(*pid)?
                .accumulated_cpu_time()
                .checked_sub(before?)
        });
        let rate = |count: fn(&sysinfo::NetworkData) -> u64| {
            let outer = networks
                .as_ref()
                .filter(|_| round > 0)?
                .iter()
                .filter(|(name, _)| *name != "lo");
            Some(outer.map(|(_, data)| count(data)).sum::<u64>() as f64 / seconds)
        };
        let resident = || {
            pids.iter()
                .filter_map(|pid| Some(system.process(*pid)?.memory()))
                .reduce(u64::saturating_add)
        };
        agent.usage.send_replace(Some(Usage {
            // In a pod the driver's process ids are the node's, and say nothing of ours.
            gpus: agent
                .inventory
                .usage(&readings, &positions, if in_pod { &[] } else { &ours }),
            cpu: spent
                .reduce(u64::saturating_add)
                .map(|milliseconds| milliseconds as f64 / 1e3 / seconds),
            memory: cgroup
                .as_ref()
                .and_then(MemoryGroup::used)
                .or_else(resident),
            memory_limit: cgroup.as_ref().map(|cgroup| cgroup.limit),
            disk: Some(disk),
            network_in: rate(sysinfo::NetworkData::received),
            network_out: rate(sysinfo::NetworkData::transmitted),
            ..Usage::default()
        }));
        std::thread::sleep(EVERY);
    }
}

fn disk_use(path: &Path) -> u64 {
    let Ok(metadata) = path.symlink_metadata() else {
        return 0;
    };
    let below = if metadata.is_dir() {
        files::entries(path).iter().map(|path| disk_use(path)).sum()
    } else {
        0
    };
    std::os::unix::fs::MetadataExt::blocks(&metadata) * 512 + below
}

/// The cgroup whose memory limit binds this job.
#[derive(Debug, PartialEq)]
struct MemoryGroup {
    folder: PathBuf,
    limit: u64,
}

impl MemoryGroup {
    fn find() -> Option<Self> {
        let is_job = crate::os::cluster_node::is_in_job()
            || crate::os::var("KUBERNETES_SERVICE_HOST").is_some();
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
    fn used(&self) -> Option<u64> {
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
