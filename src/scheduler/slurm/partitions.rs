//! The partitions and their nodes, from `sinfo` and `scontrol`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::types::units::{Gpus, Size, Span};

/// One line for each node of each partition. A size of 0 cuts nothing short. Features can hold anything, so come last.
pub(super) const FORMAT: &str = "--Format=Partition:0|,Time:0|,OverSubscribe:0|,CPUs:0|,Memory:0|,StateCompact:0|,\
                                 Gres:0|,GresUsed:0|,PreemptMode:0|,NodeList:0|,Features:0";

#[derive(Clone, Debug, Default)]
pub(super) struct Partition {
    /// Several, with commas, for a job that may start in any of them.
    pub name: String,
    pub is_default: bool,
    pub longest_time: Option<Duration>,
    pub whole_node: bool,
    /// Whether Slurm has a way to preempt its jobs. That does not say that anything may.
    pub has_preempt_mode: bool,
    pub nodes: Vec<Node>,
    /// What `scontrol show partition` says of it.
    details: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub name: String,
    pub cpus: Option<u32>,
    mebibytes: Option<u64>,
    pub gpus: Vec<Gpus>,
    used: Vec<Gpus>,
    pub features: Vec<String>,
    state: String,
}

/// `listing` is from `sinfo` with [`FORMAT`], and `described` from `scontrol --oneliner show partition`.
pub(super) fn parse(listing: &str, described: &str) -> Vec<Partition> {
    let mut partitions: Vec<Partition> = Vec::new();
    for line in listing.lines() {
        let fields: Vec<_> = line.splitn(11, '|').map(str::trim).collect();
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
            node,
            features,
        ] = fields[..]
        else {
            continue;
        };
        let name = marked.trim_end_matches('*');
        let node = Node {
            name: node.into(),
            cpus: cpus.trim_end_matches('+').parse().ok(),
            mebibytes: memory.trim_end_matches('+').parse().ok(),
            gpus: gpus_in(gres),
            used: gpus_in(used),
            features: features
                .split(',')
                .filter(|one| *one != "(null)")
                .map(String::from)
                .collect(),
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
                has_preempt_mode: can_preempt(preemption),
                nodes: vec![node],
                details: BTreeMap::new(),
            }),
        }
    }
    // By node, `sinfo` lists them in an order that varies. This is slurm.conf's, so that a tie always falls one way.
    partitions.sort_by_cached_key(|partition| {
        described.find(&format!("PartitionName={} ", partition.name))
    });
    for details in described.lines().map(fields_of) {
        let is_described =
            |partition: &&mut Partition| details.get("PartitionName") == Some(&partition.name);
        if let Some(partition) = partitions.iter_mut().find(is_described) {
            partition.details = details;
            // From Slurm 26.05, only scontrol tells this.
            partition.whole_node |= matches!(partition.detail("Exclusive"), Some("NODE" | "TOPO"));
        }
    }
    partitions
}

/// The partitions without their nodes, for a site that hides those.
pub(super) fn parse_without_nodes(described: &str) -> Vec<Partition> {
    let partition = |details: BTreeMap<String, String>| {
        let detail = |key| details.get(key).map_or("", String::as_str);
        Some(Partition {
            name: details.get("PartitionName")?.clone(),
            is_default: detail("Default") == "YES",
            longest_time: Span::from_slurm(detail("MaxTime")).map(|span| span.0),
            whole_node: detail("OverSubscribe") == "EXCLUSIVE"
                || matches!(detail("Exclusive"), "NODE" | "TOPO"),
            has_preempt_mode: can_preempt(detail("PreemptMode")),
            nodes: Vec::new(),
            details,
        })
    };
    described
        .lines()
        .map(fields_of)
        .filter_map(partition)
        .collect()
}

fn can_preempt(preempt_mode: &str) -> bool {
    ["REQUEUE", "CANCEL", "SUSPEND"]
        .iter()
        .any(|mode| preempt_mode.contains(mode))
}

/// The clusters that have GPUs, from `sinfo --clusters=all --Format=Gres`.
pub(super) fn clusters_with_gpus(listing: &str) -> Vec<String> {
    let name_if_it_has_gpus = |section: &str| {
        let (name, nodes) = section.split_once('\n')?;
        nodes
            .lines()
            .any(|gres| !gpus_in(gres.trim()).is_empty())
            .then(|| name.trim().to_owned())
    };
    listing
        .split("CLUSTER: ")
        .skip(1)
        .filter_map(name_if_it_has_gpus)
        .collect()
}

/// Those of a line of `scontrol --oneliner`.
pub(super) fn fields_of(line: &str) -> BTreeMap<String, String> {
    let pairs = line
        .split_whitespace()
        .filter_map(|field| field.split_once('='));
    pairs
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

/// The GPUs in a list such as `gpu:a100:4(S:0-1),shard:8`, or a job's `gres/gpu:2`.
pub(super) fn gpus_in(gres: &str) -> Vec<Gpus> {
    // What stands in brackets can hold commas too.
    let bare: String = gres
        .split('(')
        .map(|part| part.split_once(')').map_or(part, |(_, rest)| rest))
        .collect();
    let gpus = |item: &str| {
        let item = item
            .trim_start_matches("gres:")
            .trim_start_matches("gres/")
            .replace('=', ":");
        if item == "gpu" {
            return Some(Gpus {
                kind: None,
                count: 1,
            });
        }
        item.strip_prefix("gpu:")?
            .replace("(null):", "")
            .trim_start_matches(':')
            .parse()
            .ok()
    };
    bare.split(',').filter_map(gpus).collect()
}

impl Node {
    /// Whether it takes jobs, now or once others have ended.
    pub fn is_in_service(&self) -> bool {
        !["down", "drain", "drng", "fail", "inval", "futr"]
            .iter()
            .any(|state| self.state.starts_with(state))
    }

    /// Of one of its own entries.
    pub fn free(&self, gpus: &Gpus) -> u32 {
        if !matches!(
            self.state.trim_end_matches('~'),
            "idle" | "mix" | "mix-" | "plnd"
        ) {
            return 0;
        }
        let used = self
            .used
            .iter()
            .filter(|used| used.kind.is_none() || used.kind == gpus.kind);
        used.fold(gpus.count, |free, used| free.saturating_sub(used.count))
    }

    pub fn has_room_for(&self, cpus: Option<u32>, mem: Option<Size>) -> bool {
        self.cpus >= cpus && self.mebibytes >= mem.map(Size::mebibytes)
    }
}

impl Partition {
    /// Of a list, Slurm takes whichever starts first, so a job must be ready for the dearest.
    pub fn any_of(name: &str, partitions: &[&Self]) -> Self {
        let limits = partitions.iter().map(|partition| partition.longest_time);
        let mut nodes: Vec<_> = partitions
            .iter()
            .flat_map(|partition| partition.nodes.clone())
            .collect();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        nodes.dedup_by(|a, b| a.name == b.name);
        Self {
            name: name.into(),
            longest_time: limits
                .min_by_key(|limit| limit.unwrap_or(Duration::MAX))
                .flatten(),
            whole_node: partitions.iter().any(|partition| partition.whole_node),
            nodes,
            ..partitions.first().copied().cloned().unwrap_or_default()
        }
    }

    /// `None` also where Slurm has a word for "no limit" or "none".
    pub fn detail(&self, key: &str) -> Option<&str> {
        let value = self.details.get(key).map(String::as_str);
        value.filter(|value| !["ALL", "N/A", "(null)"].contains(value))
    }

    /// Whether its `AllowKIND` and `DenyKIND` let in any of these. If none is known, they may.
    pub fn admits(&self, kind: &str, names: &[&str]) -> bool {
        let lists = |rule: &str, name: &str| {
            let list = self.detail(&format!("{rule}{kind}"))?;
            Some(list.split(',').any(|listed| listed == name))
        };
        let is_admitted =
            |name: &&str| lists("Allow", name) != Some(false) && lists("Deny", name) != Some(true);
        names.is_empty() || names.iter().any(is_admitted)
    }

    /// Whether its jobs go before another's, on nodes that both have, or may have.
    pub fn outranks(&self, other: &Self) -> bool {
        let tier = |partition: &Self| partition.detail("PriorityTier")?.parse::<u32>().ok();
        let own: BTreeSet<_> = self.nodes.iter().map(|node| &node.name).collect();
        let are_nodes_hidden = own.is_empty() && other.nodes.is_empty();
        tier(self) > tier(other)
            && (are_nodes_hidden || other.nodes.iter().any(|node| own.contains(&node.name)))
    }

    /// For each type of GPU: how many are free, and how many there are.
    pub fn stock(&self) -> BTreeMap<Option<String>, (u32, u32)> {
        let mut stock = BTreeMap::<_, (u32, u32)>::new();
        for (node, gpus) in self.nodes_with(None) {
            let (free, total) = stock.entry(gpus.kind.clone()).or_default();
            *free = free.saturating_add(node.free(gpus));
            *total = total.saturating_add(gpus.count);
        }
        stock
    }

    pub fn stock_of_whole_nodes(&self, each: u32) -> (u32, u32) {
        let idle = self
            .nodes
            .iter()
            .filter(|node| node.state.trim_end_matches('~') == "idle");
        [idle.count(), self.nodes.len()]
            .map(|nodes| each.saturating_mul(nodes as u32))
            .into()
    }

    /// The nodes that have GPUs of this kind, or of any, with how many.
    pub fn nodes_with<'a>(
        &'a self,
        kind: Option<&'a str>,
    ) -> impl Iterator<Item = (&'a Node, &'a Gpus)> {
        let all = self
            .nodes
            .iter()
            .flat_map(|node| node.gpus.iter().map(move |gpus| (node, gpus)));
        all.filter(move |(_, gpus)| kind.is_none() || gpus.kind.as_deref() == kind)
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
    fn each_type_of_gpu_has_its_own_stock_and_nodes() {
        let partitions = parse(
            "mix*|infinite|NO|64|900|idle|gpu:a100:4|gpu:0|OFF|a|(null)\nmix*|infinite|NO|32|500|mix|gpu:t4:2|gpu:t4:1|OFF|b|x",
            "PartitionName=mix AllowAccounts=ALL DenyQos=low Exclusive=NODE",
        );
        let [mix] = &partitions[..] else { panic!() };
        assert_eq!(
            Vec::from_iter(mix.stock()),
            [(Some("a100".into()), (4, 4)), (Some("t4".into()), (1, 2))]
        );
        assert!(mix.is_default && mix.whole_node && mix.longest_time.is_none());
        assert_eq!(
            (mix.node_gpus(None), mix.node_cpus(Some("t4"))),
            (Some(4), Some(32))
        );
        assert!(mix.admits("Accounts", &["lab"]) && !mix.admits("Qos", &["low"]));
    }

    #[test]
    fn a_listing_withstands_damage() {
        let listing = "a*|1-00:00:00|NO|64+|900+|mix|gpu:a100:4(S:0,1),gpu:2|gres/gpu:a100=3(IDX:0-2)|OFF|n1|a,b\n\
                       a*|5|EXCLUSIVE|8|1|idle~|gpu|gpu:0|REQUEUE|n2|(null)\nPartitionName=a PriorityTier=3";
        crate::testing::withstands_damage(&[listing], |text| {
            let read = |one: &Partition| {
                (
                    one.stock(),
                    one.outranks(one),
                    one.stock_of_whole_nodes(u32::MAX),
                )
            };
            Vec::from_iter(parse(text, text).iter().map(read))
        });
    }
}
