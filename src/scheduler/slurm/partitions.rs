//! Reading `sinfo`: the partitions, and the GPUs in them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::commands::{query, words};
use crate::error::Result;
use crate::transport::Host;
use crate::types::units::{Gpus, Size, Span};

/// One line for each node of each partition. A size of 0 cuts nothing short.
const FORMAT: &str = "--Format=Partition:0|,Time:0|,OverSubscribe:0|,CPUs:0|,Memory:0|,StateCompact:0|,Gres:0|,GresUsed:0|,PreemptMode:0";
const USUAL_TIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default)]
pub(super) struct Partition {
    pub name: String,
    pub is_default: bool,
    pub longest_time: Option<Duration>,
    pub whole_node: bool,
    pub preempts: bool,
    pub nodes: Vec<Node>,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub cpus: Option<u32>,
    mebibytes: Option<u64>,
    pub gpus: Vec<Gpus>,
    used: Vec<Gpus>,
    state: String,
}

pub(super) async fn list(host: &Host, cluster: Option<String>) -> Result<Vec<Partition>> {
    let argv = words(["sinfo", "--noheader", "--all", "--Node", FORMAT])
        .into_iter()
        .chain(cluster)
        .collect();
    let mut partitions = parse(&query(host, argv).await?);
    // From Slurm 26.05, only scontrol tells which partitions give out whole nodes.
    let described = query(host, words(["scontrol", "--oneliner", "show", "partition"]))
        .await
        .unwrap_or_default();
    for line in described
        .lines()
        .filter(|line| line.contains(" Exclusive=NODE") || line.contains(" Exclusive=TOPO"))
    {
        let named = partitions
            .iter_mut()
            .filter(|partition| line.starts_with(&format!("PartitionName={} ", partition.name)));
        for partition in named {
            partition.whole_node = true;
        }
    }
    Ok(partitions)
}

fn parse(listing: &str) -> Vec<Partition> {
    let mut partitions: Vec<Partition> = Vec::new();
    for line in listing.lines() {
        let fields: Vec<_> = line.split('|').map(str::trim).collect();
        let [
            marked,
            time,
            sharing,
            cpus,
            memory,
            state,
            gres,
            used,
            preemption,
        ] = fields[..]
        else {
            continue;
        };
        let name = marked.trim_end_matches('*');
        let node = Node {
            cpus: cpus.trim_end_matches('+').parse().ok(),
            mebibytes: memory.trim_end_matches('+').parse().ok(),
            gpus: gpus_in(gres),
            used: gpus_in(used),
            state: state.into(),
        };
        match partitions
            .iter_mut()
            .find(|partition| partition.name == name)
        {
            Some(partition) => partition.nodes.push(node),
            None => partitions.push(Partition {
                name: name.into(),
                is_default: marked != name,
                longest_time: Span::from_slurm(time).map(|span| span.0),
                whole_node: sharing == "EXCLUSIVE",
                preempts: ["REQUEUE", "CANCEL", "SUSPEND"]
                    .iter()
                    .any(|mode| preemption.contains(mode)),
                nodes: vec![node],
            }),
        }
    }
    partitions
}

/// The GPUs in a list such as `gpu:a100:4(S:0-1),shard:8`, or a job's `gres/gpu:2`.
pub(super) fn gpus_in(gres: &str) -> Vec<Gpus> {
    // What stands in brackets can hold commas too.
    let bare: String = gres
        .split('(')
        .map(|part| part.split_once(')').map_or(part, |(_, rest)| rest))
        .collect();
    let gpus = |item: &str| match item
        .trim_start_matches("gres:")
        .trim_start_matches("gres/")
        .replace('=', ":")
        .as_str()
    {
        "gpu" => Some(Gpus {
            kind: None,
            count: 1,
        }),
        item => item
            .strip_prefix("gpu:")?
            .replace("(null):", "")
            .trim_start_matches(':')
            .parse()
            .ok(),
    };
    bare.split(',').filter_map(gpus).collect()
}

impl Partition {
    /// Of a list, Slurm takes whichever starts first, so a job must be ready for the dearest.
    pub fn any_of(name: &str, partitions: &[&Self]) -> Self {
        Self {
            name: name.into(),
            longest_time: partitions
                .iter()
                .map(|partition| partition.longest_time)
                .min_by_key(|limit| limit.unwrap_or(Duration::MAX))
                .flatten(),
            whole_node: partitions.iter().any(|partition| partition.whole_node),
            nodes: partitions
                .iter()
                .flat_map(|partition| partition.nodes.clone())
                .collect(),
            ..Self::default()
        }
    }

    pub fn usual_time(&self) -> Duration {
        self.longest_time.unwrap_or(USUAL_TIME).min(USUAL_TIME)
    }

    /// Whether any node is this large, in service or not.
    pub fn has_room_for(&self, cpus: Option<u32>, mem: Option<Size>) -> bool {
        self.nodes
            .iter()
            .any(|node| node.cpus >= cpus && node.mebibytes >= mem.map(Size::mebibytes))
    }

    /// For each type of GPU: how many are free, and how many there are.
    pub fn stock(&self) -> BTreeMap<Option<String>, (u32, u32)> {
        let mut stock = BTreeMap::<_, (u32, u32)>::new();
        for (node, gpus) in self.nodes_with(None) {
            let used: u32 = node
                .used
                .iter()
                .filter(|used| used.kind.is_none() || used.kind == gpus.kind)
                .map(|used| used.count)
                .sum();
            let open = matches!(
                node.state.trim_end_matches('~'),
                "idle" | "mix" | "mix-" | "plnd"
            );
            let (free, total) = stock.entry(gpus.kind.clone()).or_default();
            if open {
                *free += gpus.count.saturating_sub(used);
            }
            *total += gpus.count;
        }
        stock
    }

    pub fn stock_of_whole_nodes(&self, each: u32) -> (u32, u32) {
        let idle = self
            .nodes
            .iter()
            .filter(|node| node.state.trim_end_matches('~') == "idle")
            .count();
        [idle, self.nodes.len()]
            .map(|nodes| each.saturating_mul(nodes as u32))
            .into()
    }

    /// The nodes that have GPUs of this kind, or of any, with how many.
    fn nodes_with<'a>(
        &'a self,
        kind: Option<&'a str>,
    ) -> impl Iterator<Item = (&'a Node, &'a Gpus)> {
        let all = self
            .nodes
            .iter()
            .flat_map(|node| node.gpus.iter().map(move |gpus| (node, gpus)));
        all.filter(move |(_, gpus)| kind.is_none() || gpus.kind.as_deref() == kind)
    }

    /// The type of GPU that a job will get, if only one is possible.
    pub fn gpu_name(&self, kind: Option<&str>) -> Option<String> {
        let mut names = self.nodes_with(kind).map(|(_, gpus)| &gpus.kind);
        let first = names.next()?;
        names.all(|name| name == first).then(|| first.clone())?
    }

    pub fn node_gpus(&self, kind: Option<&str>) -> Option<u32> {
        self.nodes_with(kind).map(|(_, gpus)| gpus.count).max()
    }

    pub fn node_cpus(&self, kind: Option<&str>) -> Option<u32> {
        let with_gpus = self
            .nodes_with(kind)
            .filter_map(|(node, _)| node.cpus)
            .max();
        with_gpus.or(self.nodes.iter().filter_map(|node| node.cpus).max())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gres_is_read_in_each_of_slurms_spellings() {
        let shown = |gres| {
            gpus_in(gres)
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(
            shown("gpu:a100:4(S:0,1),shard:8,gpu:t4:1(S:0)"),
            "a100:4 t4:1"
        );
        assert_eq!(shown("gres:gpu:2"), "2");
        assert_eq!(shown("gres/gpu:h100=2"), "h100:2");
        assert_eq!(shown("gpu:(null):3(IDX:0-2)"), "3");
        assert_eq!(shown("(null)"), "");
    }

    #[test]
    fn a_partition_with_two_types_of_gpu_names_neither_unless_asked() {
        let partitions = parse(
            "mix*|infinite|NO|64|900|idle|gpu:a100:4|gpu:0|OFF\nmix*|infinite|NO|32|500|mix|gpu:t4:2|gpu:t4:1|OFF",
        );
        let [mix] = &partitions[..] else { panic!() };
        assert_eq!(
            Vec::from_iter(mix.stock()),
            [(Some("a100".into()), (4, 4)), (Some("t4".into()), (1, 2))]
        );
        assert!(mix.is_default && mix.longest_time.is_none());
        assert_eq!((mix.gpu_name(None), mix.node_gpus(None)), (None, Some(4)));
        assert_eq!(
            (mix.gpu_name(Some("t4")), mix.node_cpus(Some("t4"))),
            (Some("t4".into()), Some(32))
        );
    }

    #[test]
    fn a_listing_withstands_damage() {
        let listing = "a*|1-00:00:00|NO|64+|900+|mix|gpu:a100:4(S:0,1),gpu:2|gres/gpu:a100=3(IDX:0-2)|OFF\na*|5|EXCLUSIVE|8|1|idle~|gpu|gpu:0|REQUEUE";
        crate::testing::withstands_damage(&[listing], |text| {
            Vec::from_iter(parse(text).iter().map(|one| {
                (
                    one.stock(),
                    one.gpu_name(None),
                    one.stock_of_whole_nodes(u32::MAX),
                )
            }))
        });
    }
}
