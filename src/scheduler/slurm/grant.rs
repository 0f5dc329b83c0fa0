//! What Slurm has granted a job, which an `--sbatch-arg` or a site's plugin can make differ from what was asked for.

use std::time::Duration;

use super::accounts::amount_of;
use super::partitions::gpus_in;
use super::survey::Survey;
use crate::scheduler::Grant;
use crate::types::Resources;
use crate::types::units::{Gpus, MIB, Size};

/// A site that does not count memory shows a token amount.
const MIN_REAL_MEMORY: u64 = 64 * MIB;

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
    pub has_started: bool,
    /// Such as `cpu=4,mem=5G,node=1`. GPUs are among them only at sites that account for them.
    pub totals: String,
    pub gpus_per_job: String,
    pub gpus_per_node: String,
    pub gpus_per_socket: String,
    pub gpus_per_task: String,
}

impl Allocation {
    fn total(&self, name: &str) -> Option<&str> {
        amount_of(name, &self.totals)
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

    pub fn grant(&self, survey: &Survey) -> Grant {
        let partition = survey.partition(&self.partition);
        let asked = [&self.gpus_per_node, &self.gpus_per_job]
            .into_iter()
            .flat_map(|gres| gpus_in(gres));
        let kind = asked.into_iter().find_map(|gpus| gpus.kind);
        let has_whole_nodes = self.is_exclusive || partition.whole_node;
        let declared = partition.node_gpus(kind.as_deref());
        let gpus = self.gpus(
            survey
                .target
                .node_gpus
                .or(declared)
                .filter(|_| has_whole_nodes),
        );
        let tariff = survey.tariff(&partition, kind.as_deref());
        let totals = Resources {
            gpus: Gpus { kind, count: gpus },
            cpus: self.total("cpu").and_then(|cpus| cpus.parse().ok()),
            mem: self.total("mem").and_then(|mem| mem.parse().ok()),
            ..Resources::default()
        };
        // Slurm's own figure is the best, once it is for what the job has and not for what it asked.
        let billed = self
            .total("billing")
            .and_then(|billing| billing.parse().ok());
        let billed = billed
            .filter(|_| self.has_started && tariff.is_some_and(|tariff| tariff.billing.is_some()));
        // Whole nodes come with more than was asked for.
        let mem = totals
            .mem
            .filter(|mem| mem.0 >= MIN_REAL_MEMORY && (self.has_started || !has_whole_nodes));
        Grant {
            gpus: Some(gpus).filter(|gpus| *gpus > 0 || declared.is_some()),
            nodes: self.nodes,
            mem: mem.map(|mem| Size(mem.0 / u64::from(self.nodes.max(1)))),
            time_limit: self.time_limit,
            hourly_charge: billed.or(tariff.map(|tariff| tariff.rate_across(self.nodes, &totals))),
            is_tariff_known: !partition.nodes.is_empty(),
        }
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
            let mut survey = Survey::default();
            survey.target.node_gpus = Some(8);
            job.grant(&survey).gpus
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
