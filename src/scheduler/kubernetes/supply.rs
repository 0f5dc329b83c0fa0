//! The GPUs that a namespace may use, and those that nodes have.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, ResourceQuota};
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use serde_json::{Value, json};

use super::cluster::{Cluster, ask};
use super::resources::{is_gpu, quantity};
use crate::error::{Error, Result};
use crate::scheduler::Supply;

const CLASS_LABELS: [&str; 4] = [
    "gpu.nvidia.com/class",
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
];

/// One resource in one quota or class of node.
#[derive(Default)]
pub(super) struct Stock {
    pub place: String,
    pub resource: String,
    pub total: u32,
    pub free: Option<u32>,
}

impl From<Stock> for Supply {
    fn from(stock: Stock) -> Self {
        Self {
            pool: stock.place,
            gpu: Some(stock.resource),
            free: stock.free,
            total: stock.total,
            ..Self::default()
        }
    }
}

fn count(amount: &Value) -> u32 {
    amount.as_str().and_then(quantity).unwrap_or(0.0) as u32
}

/// The GPU resources in a table of amounts, each by its key there and by its name.
fn gpus(amounts: &Value) -> impl Iterator<Item = (&str, &str, u32)> {
    let all = amounts.as_object().into_iter().flatten();
    all.map(|(key, amount)| {
        (
            key.as_str(),
            key.trim_start_matches("requests."),
            count(amount),
        )
    })
    .filter(|(_, name, _)| is_gpu(name))
}

pub(super) async fn stocks(cluster: &Cluster) -> Result<Vec<Stock>> {
    let mut stocks = in_quotas(&cluster.find::<ResourceQuota>(ListParams::default()).await?);
    // An ordinary user often may not list nodes.
    if let Ok(nodes) = ask(
        "list the nodes",
        Api::<Node>::all(cluster.client()).list(&ListParams::default()),
    )
    .await
    {
        stocks.extend(on_nodes(
            &nodes.iter().map(|node| json!(node)).collect::<Vec<_>>(),
        ));
    }
    Ok(stocks)
}

/// Refuses a cluster that gives GPUs only through Dynamic Resource Allocation, where a pod that asks for them as a
/// resource would wait for ever. `stocks` are the cluster's.
pub(super) async fn check_not_only_by_claim(cluster: &Cluster, stocks: &[Stock]) -> Result<()> {
    if !stocks.is_empty() || cluster.site.options.gpu_resource.is_some() {
        return Ok(());
    }

    for version in ["v1", "v1beta1"] {
        let kind = GroupVersionKind::gvk("resource.k8s.io", version, "DeviceClass");
        let classes = Api::<DynamicObject>::all_with(
            cluster.client(),
            &ApiResource::from_gvk_with_plural(&kind, "deviceclasses"),
        );
        let Ok(classes) = ask(
            "list the device classes",
            classes.list(&ListParams::default()),
        )
        .await
        else {
            continue;
        };
        // Such a class serves the pods that ask for a resource, too.
        if classes
            .iter()
            .any(|class| class.data["spec"]["extendedResourceName"].is_string())
        {
            return Ok(());
        }
        if let Some(name) = classes
            .iter()
            .filter_map(|class| class.metadata.name.as_ref())
            .find(|name| name.starts_with("gpu."))
        {
            return Err(Error::new("this cluster gives GPUs only through resource claims (DRA), which llmjob does not make")
                .because(format!("it has the DeviceClass {name}, and no node or quota is seen to have a resource for GPUs"))
                .with_hint("ask its administrator to give that class an extendedResourceName; if there is a resource for GPUs, name it in the profile's `gpu-resource`"));
        }
    }
    Ok(())
}

fn in_quotas(quotas: &[Value]) -> Vec<Stock> {
    let mut stocks = Vec::new();
    for quota in quotas {
        stocks.extend(
            gpus(&quota["spec"]["hard"]).map(|(key, name, total)| Stock {
                place: format!(
                    "quota {}",
                    quota["metadata"]["name"].as_str().unwrap_or_default()
                ),
                resource: name.into(),
                total,
                free: Some(total.saturating_sub(count(&quota["status"]["used"][key]))),
            }),
        );
    }
    stocks
}

/// By class of node. How many are free would take a look at everyone's pods.
fn on_nodes(nodes: &[Value]) -> Vec<Stock> {
    let mut totals = BTreeMap::<_, u32>::new();
    for node in nodes {
        let labelled = |label: &&str| {
            Some(format!(
                "{label}={}",
                node["metadata"]["labels"][label].as_str()?
            ))
        };
        let class = CLASS_LABELS
            .iter()
            .find_map(labelled)
            .unwrap_or("nodes".into());
        for (_, name, count) in
            gpus(&node["status"]["allocatable"]).filter(|(.., count)| *count > 0)
        {
            *totals.entry((class.clone(), name.to_owned())).or_default() += count;
        }
    }
    let stock = |((place, resource), total)| Stock {
        place,
        resource,
        total,
        free: None,
    };
    totals.into_iter().map(stock).collect()
}
