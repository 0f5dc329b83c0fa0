//! The GPUs that a namespace may use, and those that nodes have.

use serde_json::Value;

use super::status::quantity;
use crate::scheduler::Supply;

const CLASS_LABELS: [&str; 4] = [
    "gpu.nvidia.com/class",
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
];

fn count(amount: &Value) -> u32 {
    amount.as_str().and_then(quantity).unwrap_or(0.0) as u32
}

/// The GPU resources in a table of amounts.
fn gpus(amounts: &Value) -> impl Iterator<Item = (&String, u32)> {
    amounts
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| name.ends_with("/gpu"))
        .map(|(name, amount)| (name, count(amount)))
}

pub(super) fn in_quotas(quotas: &[Value]) -> Vec<Supply> {
    let supplies = quotas.iter().flat_map(|quota| {
        gpus(&quota["spec"]["hard"]).map(move |(resource, total)| Supply {
            pool: format!(
                "quota {}",
                quota["metadata"]["name"].as_str().unwrap_or_default()
            ),
            gpu: Some(resource.trim_start_matches("requests.").into()),
            free: Some(total.saturating_sub(count(&quota["status"]["used"][resource]))),
            total,
            ..Supply::default()
        })
    });
    supplies.collect()
}

/// By class of node. How many are free would take a look at everyone's pods.
pub(super) fn on_nodes(nodes: &[Value]) -> Vec<Supply> {
    let mut totals = std::collections::BTreeMap::<_, u32>::new();
    for node in nodes {
        let class = CLASS_LABELS.iter().find_map(|label| {
            Some(format!(
                "{label}={}",
                node["metadata"]["labels"][label].as_str()?
            ))
        });
        for (resource, count) in
            gpus(&node["status"]["allocatable"]).filter(|(_, count)| *count > 0)
        {
            *totals
                .entry((class.clone().unwrap_or("nodes".into()), resource.clone()))
                .or_default() += count;
        }
    }
    totals
        .into_iter()
        .map(|((pool, resource), total)| Supply {
            pool,
            gpu: Some(resource),
            total,
            ..Supply::default()
        })
        .collect()
}
