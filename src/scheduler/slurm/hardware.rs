//! Which of a partition's GPUs suit a job, and how to ask for just those. No I/O happens here.

use super::partitions::{Node, Partition};
use crate::engine::fit;
use crate::gpu;
use crate::scheduler::Needs;
use crate::types::units::Gpus;

/// The GPUs that a job would get in one partition.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct GpuChoice {
    /// Of several that it may get, the smallest.
    pub name: Option<String>,
    /// Their type, if they have only one.
    pub kind: Option<String>,
    /// The features that their nodes all have.
    pub feature: Option<String>,
    /// Whether the partition has others, which the job must not get.
    pub has_others: bool,
    /// What the job asks for on each node, and the most that it could.
    pub count: u32,
    pub on_node: Option<u32>,
    /// Whether they hold the models, as far as is known.
    pub fits: bool,
    pub is_slice: bool,
}

/// Like GPUs, on any number of nodes.
struct NodeClass {
    choice: GpuChoice,
    memory: Option<u64>,
    free: u32,
}

/// The features of a node that tell of its GPUs. Others may state a size too: that of its own memory.
fn telling_features(node: &Node) -> Vec<&str> {
    let tells = |feature: &&str| {
        let lower = feature.to_ascii_lowercase();
        gpu::by_name(feature).is_some()
            || ["gpu_mem", "gpumem", "vram"]
                .iter()
                .any(|word| lower.contains(word))
    };
    node.features
        .iter()
        .map(String::as_str)
        .filter(tells)
        .collect()
}

fn class_of(node: &Node, gpus: &Gpus, needs: &Needs, stated_memory: Option<u64>) -> NodeClass {
    let is_slice = gpus.kind.as_deref().is_some_and(gpu::is_slice);
    // A node's features cannot tell its own GPUs apart.
    let features = if node.gpus.len() == 1 {
        telling_features(node)
    } else {
        Vec::new()
    };
    let words: Vec<_> = gpus
        .kind
        .as_deref()
        .into_iter()
        .chain(features.iter().copied())
        .collect();
    let by_kind_alone = gpus
        .kind
        .as_deref()
        .and_then(gpu::by_name)
        .and_then(|gpu| gpu.memory);
    let by_all = gpu::by_name(&words.join(" ")).and_then(|gpu| gpu.memory);
    let features_add = !is_slice && by_all != by_kind_alone;
    let memory = stated_memory.or(if features_add { by_all } else { by_kind_alone });

    // Slices cannot work together.
    let on_node = if is_slice { 1 } else { gpus.count };
    let holds = |count: &u32| {
        memory
            .zip(needs.gpu_memory)
            .is_none_or(|(each, all)| fit::usable(each, *count) >= all)
    };
    let asked = needs.gpus.as_ref().map(|gpus| gpus.count);
    let count = asked.or((1..=on_node).find(holds)).unwrap_or(on_node);
    let choice = GpuChoice {
        name: if features_add {
            Some(words.join(" "))
        } else {
            gpus.kind.clone()
        },
        kind: gpus.kind.clone(),
        feature: features_add.then(|| features.join("&")),
        has_others: false,
        count,
        on_node: Some(on_node),
        fits: count <= on_node && holds(&count),
        is_slice,
    };
    NodeClass {
        choice,
        memory,
        free: node.free(gpus),
    }
}

/// `None` if the partition has no such GPUs. `stated_memory` is the profile's word on their size.
pub(super) fn choose(
    partition: &Partition,
    needs: &Needs,
    stated_memory: Option<u64>,
) -> Option<GpuChoice> {
    let mut classes: Vec<_> = partition
        .nodes_with(needs.gpu_kind())
        .map(|(node, gpus)| class_of(node, gpus, needs, stated_memory))
        .collect();
    classes.sort_by_key(
        |NodeClass {
             choice,
             memory,
             free,
         }| {
            let whole_node = memory
                .unwrap_or(0)
                .saturating_mul(choice.on_node.unwrap_or(0).into());
            // Of those that do not fit, the largest gives the most useful refusal.
            let shortfall = if choice.fits {
                0
            } else {
                u64::MAX - whole_node
            };
            (
                shortfall,
                choice.is_slice,
                choice.count,
                *free < choice.count,
                *memory,
            )
        },
    );
    let best = &classes.first()?.choice;
    let vendor = |choice: &GpuChoice| Some(gpu::by_name(choice.name.as_deref()?)?.vendor);
    let is_same = |other: &NodeClass| other.choice.name == best.name;
    let does_as_well = |other: &NodeClass| {
        let other = &other.choice;
        other.fits && !other.is_slice && other.count == best.count && vendor(other) == vendor(best)
    };
    if classes.iter().all(is_same) || !classes.iter().all(does_as_well) {
        return Some(GpuChoice {
            has_others: !classes.iter().all(is_same),
            on_node: classes
                .iter()
                .filter(|class| is_same(class))
                .filter_map(|class| class.choice.on_node)
                .max(),
            ..best.clone()
        });
    }
    // Any will do, and so the job starts sooner.
    let smallest = classes.iter().min_by_key(|class| class.memory)?;
    Some(GpuChoice {
        name: smallest
            .choice
            .name
            .clone()
            .filter(|_| smallest.memory.is_some()),
        on_node: classes
            .iter()
            .filter_map(|class| class.choice.on_node)
            .max(),
        ..best.clone()
    })
}

#[cfg(test)]
mod tests {
    use super::super::partitions;
    use super::*;
    use crate::types::units::GIB;

    /// Each node is its GRES and its features.
    fn chosen(nodes: &[(&str, &str)], gibibytes: u64) -> GpuChoice {
        let line = |(gres, features): &(&str, &str)| {
            format!("p|5|NO|8|9|idle|{gres}|gpu:0|OFF|n|{features}\n")
        };
        let partitions = partitions::parse(&nodes.iter().map(line).collect::<String>(), "");
        let needs = Needs {
            gpu_memory: Some(gibibytes * GIB),
            ..Needs::default()
        };
        choose(&partitions[0], &needs, None).unwrap()
    }

    #[test]
    fn a_type_is_named_only_if_another_would_not_do_as_well() {
        let nodes = [("gpu:v100-16:4", ""), ("gpu:v100-32:4", "")];
        let small = chosen(&nodes, 10);
        assert_eq!(
            (small.name.unwrap().as_str(), small.has_others),
            ("v100-16", false)
        );
        let large = chosen(&nodes, 20);
        assert_eq!(
            (large.kind.unwrap().as_str(), large.has_others, large.count),
            ("v100-32", true, 1)
        );
        assert_eq!(chosen(&nodes[..1], 20).count, 2);
    }

    #[test]
    fn slices_are_never_joined_and_a_whole_gpu_comes_first() {
        let slices = ("gpu:nvidia_a100_3g.20gb:4", "");
        assert!(!chosen(&[slices], 20).fits && chosen(&[slices], 10).fits);
        for gibibytes in [10, 20] {
            let whole = chosen(&[slices, ("gpu:a100:4", "")], gibibytes);
            assert_eq!(
                (whole.kind.unwrap().as_str(), whole.has_others),
                ("a100", true)
            );
        }
    }

    #[test]
    fn features_size_gpus_that_have_no_type() {
        let nodes = [
            ("gpu:4", "GPU_SKU:V100_PCIE,GPU_MEM:16GB,512GB"),
            ("gpu:4", "GPU_SKU:A100_SXM4,GPU_MEM:40GB,1024GB"),
        ];
        let choice = chosen(&nodes, 30);
        assert_eq!(
            (choice.feature.unwrap().as_str(), choice.has_others),
            ("GPU_SKU:A100_SXM4&GPU_MEM:40GB", true)
        );
    }
}
