//! Sampling what this job uses, and only this job.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sysinfo::{Networks, Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::Agent;
use crate::gpu::Driver;
use crate::os::cgroup::MemoryGroup;
use crate::os::{disk, process};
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
            disk = folders.iter().map(|folder| disk::used_by(folder)).sum();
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
