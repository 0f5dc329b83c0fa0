//! Choosing a partition: the one that starts soonest, and then the cheapest.

use jiff::Timestamp;

use super::commands::{query, run, words};
use super::options::SlurmOptions;
use super::partitions::Partition;
use super::request;
use crate::error::{Error, Result};
use crate::scheduler::{Needs, Supply};
use crate::transport::Host;
use crate::types::options::TargetOptions;
use crate::types::units::{GIB, Gpus, Size, Span};
use crate::types::{Resources, Tariff};

pub(super) struct Chooser<'a> {
    pub host: &'a Host,
    pub options: &'a SlurmOptions,
    pub site: &'a TargetOptions,
    pub needs: Needs,
    pub partitions: Vec<Partition>,
}

/// A job to ask about before the real one's size is known.
fn sample(gpus: Gpus) -> Resources {
    Resources {
        cpus: Some(4),
        mem: Some(Size(8 * GIB)),
        gpus,
        ..Resources::default()
    }
}

impl Chooser<'_> {
    fn wanted(&self) -> Gpus {
        self.needs.gpus.clone().unwrap_or(Gpus {
            kind: None,
            count: 1,
        })
    }

    /// A site that declares no GPUs at all may still have them, on whole nodes.
    fn has_gpus(&self, partition: &Partition, Gpus { kind, count }: &Gpus) -> bool {
        let declared = self
            .partitions
            .iter()
            .any(|partition| partition.node_gpus(None).is_some());
        *count == 0 || !declared || partition.node_gpus(kind.as_deref()) >= Some(*count)
    }

    pub fn can_serve(&self, partition: &Partition) -> bool {
        let too_long = self
            .needs
            .walltime
            .zip(partition.longest_time)
            .is_some_and(|(asked, limit)| asked > limit);
        partition.nodes.len() as u32 >= self.needs.nodes.unwrap_or(1)
            && self.has_gpus(partition, &self.wanted())
            && !(too_long && self.options.qos.is_none())
    }

    /// Whether the partitions in `list` would have a node for the job, were all their nodes in service.
    pub fn could_ever_hold(&self, list: &str, resources: &Resources) -> bool {
        // A site that takes no flag for a resource need not have told Slurm how much there is.
        let is_asked = |flag: &Option<String>| flag.as_deref() != Some("");
        let cpus = resources.cpus.filter(|_| is_asked(&self.options.cpus_flag));
        let mem = resources.mem.filter(|_| is_asked(&self.options.mem_flag));
        let mut named = self
            .partitions
            .iter()
            .filter(|partition| list.split(',').any(|name| name == partition.name));
        named.any(|partition| {
            partition.nodes.len() as u32 >= resources.nodes
                && self.has_gpus(partition, &resources.gpus)
                && partition.has_room_for(cpus, mem)
        })
    }

    /// When a job would start there, or Slurm's refusal.
    async fn try_in(&self, partition: &Partition, gpus: Gpus) -> Result<Option<Timestamp>> {
        let walltime = self.needs.walltime.unwrap_or(partition.usual_time());
        let arguments = request::arguments(
            self.options,
            Some(&partition.name),
            &sample(gpus),
            Some(walltime),
        );
        request::tried(
            &run(
                self.host,
                words(["sbatch", "--test-only", "--wrap=true"])
                    .into_iter()
                    .chain(arguments),
            )
            .await?,
        )
    }

    /// The profile's multiplier, or else Slurm's billing weights.
    pub async fn tariff(&self, partition: &str) -> Option<Tariff> {
        if let Some(multiplier) = self.site.charge_in(Some(partition)) {
            return Some(Tariff::flat(multiplier));
        }
        billing_weights(
            &query(
                self.host,
                words(["scontrol", "--oneliner", "show", "partition", partition]),
            )
            .await
            .ok()?,
        )
    }

    /// `None` if no partition would take the job. Where a lost job is not replaced, none that preempts is chosen.
    pub async fn best(&self) -> Option<&Partition> {
        let mut ranked = Vec::new();
        let now = Timestamp::now();
        let safe = |partition: &&Partition| !partition.preempts || self.needs.outlasts_preemption;
        for partition in self
            .partitions
            .iter()
            .filter(safe)
            .filter(|partition| self.can_serve(partition))
        {
            if let Ok(start) = self.try_in(partition, self.wanted()).await {
                let minutes =
                    start.map_or(i64::MAX, |start| start.duration_since(now).as_mins().max(0));
                let rate = self
                    .tariff(&partition.name)
                    .await
                    .map_or(1.0, |tariff| tariff.rate(&sample(self.wanted())));
                ranked.push((minutes, rate, partition));
            }
        }
        let order = |a: &(i64, f64, &Partition), b: &(i64, f64, &Partition)| {
            a.0.cmp(&b.0)
                .then(a.1.total_cmp(&b.1))
                .then(b.2.is_default.cmp(&a.2.is_default))
        };
        ranked
            .into_iter()
            .min_by(order)
            .map(|(.., partition)| partition)
    }

    pub async fn supply(&self) -> Vec<Supply> {
        let mut supplies = Vec::new();
        for partition in &self.partitions {
            let mut kinds = partition.stock();
            // Where the site declares no GPUs, a profile can say how many a node has.
            if let Some(each) = self.site.node_gpus.filter(|_| kinds.is_empty()) {
                kinds.insert(None, partition.stock_of_whole_nodes(each));
            }
            for (kind, (free, total)) in kinds {
                let one = Gpus {
                    kind: kind.clone(),
                    count: 1,
                };
                let start = self.try_in(partition, one.clone()).await;
                let refusal = start
                    .as_ref()
                    .err()
                    .and_then(|error| error.causes().last().map(Error::to_string));
                let traits = [
                    ("whole nodes", partition.whole_node),
                    ("preemptible", partition.preempts),
                ];
                let notes: Vec<_> = traits
                    .into_iter()
                    .filter(|(_, holds)| *holds)
                    .map(|(name, _)| name.to_owned())
                    .chain(refusal)
                    .collect();
                supplies.push(Supply {
                    pool: partition.name.clone(),
                    default: partition.is_default,
                    gpu: kind,
                    free: Some(free),
                    total,
                    time_limit: partition.longest_time.map(Span),
                    charge: self
                        .tariff(&partition.name)
                        .await
                        .map(|tariff| tariff.rate(&sample(one))),
                    expected_start: start.ok().flatten(),
                    note: (!notes.is_empty()).then(|| notes.join("; ").replace('\n', " ")),
                });
            }
        }
        supplies
    }
}

/// Reads `TRESBillingWeights=CPU=1,Mem=0.25G,GRES/gpu=2`. A weight for memory is by the MiB, unless it names a unit.
fn billing_weights(description: &str) -> Option<Tariff> {
    let weights = description
        .split_whitespace()
        .find_map(|field| field.strip_prefix("TRESBillingWeights="))?
        .to_lowercase();
    let mut tariff = Tariff::default();
    for (name, weight) in weights.split(',').filter_map(|item| item.split_once('=')) {
        let (number, unit) = weight.split_at(
            weight
                .find(|c: char| c.is_ascii_alphabetic())
                .unwrap_or(weight.len()),
        );
        let number: f64 = number.parse().ok()?;
        match name {
            "cpu" => tariff.per_cpu = number,
            "node" => tariff.per_node = number,
            "mem" => {
                tariff.per_gibibyte =
                    number * GIB as f64 / format!("1{unit}").parse::<Size>().ok()?.0 as f64;
            }
            _ if name.starts_with("gres/gpu") => tariff.per_gpu = tariff.per_gpu.max(number),
            _ => {}
        }
    }
    Some(tariff)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn billing_weights_give_a_jobs_hourly_rate() {
        let rate =
            |text| billing_weights(text).map(|tariff| tariff.rate(&sample("2".parse().unwrap())));
        assert_eq!(
            rate("PartitionName=gpu TRESBillingWeights=CPU=1,Mem=0.25G,GRES/gpu:a100=10 State=UP"),
            Some(26.0)
        );
        assert_eq!(rate("TRESBillingWeights=Mem=1"), Some(8192.0));
        assert_eq!(rate("PartitionName=devel"), None);
    }

    #[test]
    fn billing_weights_withstand_damage() {
        crate::testing::withstands_damage(
            &["TRESBillingWeights=CPU=1,Mem=0.25G,GRES/gpu:a100=10"],
            billing_weights,
        );
    }
}
