//! What Slurm has granted a job, which an `--sbatch-arg` or a site's plugin can make differ from what was asked for.

use std::collections::HashMap;
use std::time::Duration;

use super::partitions::{Partition, gpus_in};
use crate::error::Result;
use crate::scheduler::Grant;
use crate::types::units::Gpus;
use crate::types::{Resources, Tariff};

/// A job's resources, in `squeue`'s own words.
#[derive(Clone, Debug, Default)]
pub(super) struct Allocation {
    /// Several, with commas, while it may yet start in any of them.
    pub partition: String,
    pub time_limit: Option<Duration>,
    pub nodes: u32,
    pub tasks: u32,
    pub sockets_per_node: u32,
    pub is_exclusive: bool,
    /// Such as `cpu=4,mem=5G,node=1`. GPUs are among them only at sites that account for them.
    pub totals: String,
    pub gpus_per_job: String,
    pub gpus_per_node: String,
    pub gpus_per_socket: String,
    pub gpus_per_task: String,
}

impl Allocation {
    fn total(&self, name: &str) -> Option<&str> {
        self.totals
            .split(',')
            .find_map(|item| item.strip_prefix(name)?.strip_prefix('='))
    }

    /// The most that any of the ways of asking comes to. `whole_node` is the GPUs of a node that it has to itself.
    fn gpus(&self, whole_node: Option<u32>) -> u32 {
        let count = |gres: &str| {
            gpus_in(gres)
                .iter()
                .fold(0u32, |sum, gpus| sum.saturating_add(gpus.count))
        };
        let counts = [
            self.total("gres/gpu")
                .and_then(|count| count.parse().ok())
                .unwrap_or(0),
            count(&self.gpus_per_job),
            count(&self.gpus_per_node).saturating_mul(self.nodes),
            count(&self.gpus_per_socket)
                .saturating_mul(self.sockets_per_node)
                .saturating_mul(self.nodes),
            count(&self.gpus_per_task).saturating_mul(self.tasks),
            whole_node.unwrap_or(0).saturating_mul(self.nodes),
        ];
        counts.into_iter().max().unwrap_or(0)
    }

    fn grant(&self, terms: &Terms) -> Grant {
        let kind = gpus_in(&self.gpus_per_node)
            .into_iter()
            .find_map(|gpus| gpus.kind);
        let node_gpus = terms
            .node_gpus
            .or_else(|| terms.partition.node_gpus(kind.as_deref()));
        let gpus = self.gpus(node_gpus.filter(|_| self.is_exclusive || terms.partition.whole_node));
        let resources = Resources {
            gpus: Gpus { kind, count: gpus },
            cpus: self.total("cpu").and_then(|cpus| cpus.parse().ok()),
            mem: self.total("mem").and_then(|mem| mem.parse().ok()),
            ..Resources::default()
        };
        Grant {
            gpus: Some(gpus).filter(|gpus| *gpus > 0),
            nodes: self.nodes,
            time_limit: self.time_limit,
            hourly_charge: terms
                .tariff
                .map(|tariff| tariff.rate_across(self.nodes, &resources)),
        }
    }
}

/// What a partition gives a job, and at what charge.
#[derive(Default)]
pub(super) struct Terms {
    pub partition: Partition,
    /// As the profile has it.
    pub node_gpus: Option<u32>,
    pub tariff: Option<Tariff>,
}

/// Asks Slurm about each partition only once.
#[derive(Default)]
pub(super) struct Grants(tokio::sync::Mutex<HashMap<String, Terms>>);

impl Grants {
    /// If the partition cannot be looked up now, the job's own words still tell most of it.
    pub async fn of(
        &self,
        job: &Allocation,
        look_up: impl Future<Output = Result<Terms>>,
    ) -> Grant {
        let mut known = self.0.lock().await;
        if !known.contains_key(&job.partition)
            && let Ok(terms) = look_up.await
        {
            known.insert(job.partition.clone(), terms);
        }
        job.grant(known.get(&job.partition).unwrap_or(&Terms::default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_counted_however_they_were_asked_for() {
        let base = || Allocation {
            nodes: 2,
            tasks: 3,
            sockets_per_node: 4,
            ..Allocation::default()
        };
        let gpus = |job: Allocation| {
            job.grant(&Terms {
                node_gpus: Some(8),
                ..Terms::default()
            })
            .gpus
        };
        assert_eq!(gpus(base()), None);
        assert_eq!(
            gpus(Allocation {
                gpus_per_job: "gres/gpu:5".into(),
                ..base()
            }),
            Some(5)
        );
        assert_eq!(
            gpus(Allocation {
                gpus_per_node: "gres:gpu:a100:2,gres:gpu:t4:1".into(),
                ..base()
            }),
            Some(6)
        );
        assert_eq!(
            gpus(Allocation {
                gpus_per_socket: "gres:gpu:1".into(),
                ..base()
            }),
            Some(8)
        );
        assert_eq!(
            gpus(Allocation {
                gpus_per_task: "gres/gpu=3".into(),
                ..base()
            }),
            Some(9)
        );
        assert_eq!(
            gpus(Allocation {
                totals: "cpu=4,gres/gpu:a100=7,gres/gpu=7".into(),
                ..base()
            }),
            Some(7)
        );
        assert_eq!(
            gpus(Allocation {
                is_exclusive: true,
                gpus_per_job: "gres:gpu:1".into(),
                ..base()
            }),
            Some(16)
        );
    }
}
