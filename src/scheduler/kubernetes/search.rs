//! The form in which a cluster wants to be asked for a Job, and finding that out without creating anything.

use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, GroupVersionKind, ListParams};
use serde_json::{Value, json};

use super::cluster::{Cluster, ask};
use super::form::JobForm;
use super::labels::{PRODUCT_LABEL, QUEUE_LABEL};
use super::manifest::PodTask;
use super::status::is_about_ownership;
use super::supply::{self, Stock};
use crate::error::Result;
use crate::gpu;
use crate::scheduler::JOB_PREFIX;
use crate::types::Resources;
use crate::types::units::{GIB, Gpus, Size};

/// Kueue's, newest first.
const QUEUE_VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
const DEFAULT_RESOURCE: &str = "nvidia.com/gpu";

/// The values of the nodes' product label that have each word of a type, so that `a10` does not mean an A100.
fn gpu_products(stocks: &[Stock], kind: &str) -> Vec<String> {
    let words = |name: &str| -> Vec<_> {
        name.split(['-', '_', ' '])
            .map(str::to_ascii_lowercase)
            .collect()
    };
    let wanted = words(kind);
    let is_meant = |product: &&str| {
        let own = words(product);
        let is_part_of_one = ["mig", "shared"].iter().any(|part| {
            own.iter().any(|word| word == part) && !wanted.iter().any(|word| word == part)
        });
        wanted.iter().all(|word| own.contains(word)) && !is_part_of_one
    };
    let products = stocks
        .iter()
        .filter_map(|stock| stock.place.strip_prefix(PRODUCT_LABEL)?.strip_prefix('='));
    products.filter(is_meant).map(String::from).collect()
}

/// Whether a LocalQueue's status lists the resources that it has quota for, and a node's disk is not among them.
fn lacks_disk_quota(queue: &Value) -> bool {
    let flavors = queue["status"]["flavorsReservation"]
        .as_array()
        .into_iter()
        .flatten();
    let resources: Vec<_> = flavors
        .filter_map(|flavor| flavor["resources"].as_array())
        .flatten()
        .collect();
    !resources.is_empty()
        && resources
            .iter()
            .all(|resource| resource["name"] != "ephemeral-storage")
}

/// `None` where the usual one will do. Some clusters have a resource for each type of GPU.
fn gpu_resource(stocks: &[Stock], kind: Option<&str>) -> Option<String> {
    let is_barred = |name: &str| {
        stocks
            .iter()
            .any(|stock| stock.resource == name && stock.total == 0)
    };
    let mut offered: Vec<_> = stocks
        .iter()
        .map(|stock| stock.resource.as_str())
        .filter(|name| !is_barred(name))
        .collect();
    if let Some(kind) = kind {
        let is_of_kind = |name: &&str| {
            name.rsplit('/')
                .next()
                .is_some_and(|own| own.eq_ignore_ascii_case(kind))
        };
        return offered.into_iter().find(is_of_kind).map(String::from);
    }
    offered.sort_by_key(|name| {
        (
            *name != DEFAULT_RESOURCE,
            gpu::is_slice(name) || name.contains("/mig-"),
        )
    });
    offered
        .first()
        .filter(|name| **name != DEFAULT_RESOURCE)
        .map(ToString::to_string)
}

impl Cluster {
    /// Whatever cannot be found out stays as usual. The trial of the real Job then gives the cluster's own words.
    pub(super) async fn find_form(&self, gpus: Option<&Gpus>) -> Result<JobForm> {
        let (queue, omits_disk) = self.queue().await;
        let mut form = JobForm {
            queue,
            omits_disk,
            gpu_resource: self.site.options.gpu_resource.clone(),
            ..JobForm::default()
        };
        if form.gpu_resource.is_none() && gpus.is_none_or(|gpus| gpus.count > 0) {
            let stocks = supply::stocks(self).await.unwrap_or_default();
            supply::check_not_only_by_claim(self, &stocks).await?;
            let kind = gpus.and_then(|gpus| gpus.kind.as_deref());
            form.gpu_resource = gpu_resource(&stocks, kind);
            form.gpu_products = kind
                .map(|kind| gpu_products(&stocks, kind))
                .unwrap_or_default();
        }
        let with_generated_name = JobForm {
            generates_name: true,
            ..form.clone()
        };
        if !self.takes_job(&form).await && self.takes_job(&with_generated_name).await {
            form = with_generated_name;
        }
        let without_user = JobForm {
            omits_user: true,
            ..form.clone()
        };
        if !self.takes_pod(&form).await && self.takes_pod(&without_user).await {
            form = without_user;
        }
        if !self.takes_job(&form).await {
            let with_both = JobForm {
                generates_name: true,
                omits_user: true,
                ..form.clone()
            };
            for other in [
                JobForm {
                    omits_user: true,
                    ..form.clone()
                },
                with_both,
            ] {
                if self.takes_job(&other).await {
                    return Ok(other);
                }
            }
        }
        Ok(form)
    }

    /// Returns the queue to add to the Job, and whether its queue has no quota for a node's disk. The profile's own label
    /// wins. Of several queues, none is picked.
    async fn queue(&self) -> (Option<String>, bool) {
        let queues = self
            .kueue_objects("LocalQueue", &ListParams::default())
            .await;
        match (
            self.site
                .options
                .labels
                .iter()
                .rfind(|label| label.key == QUEUE_LABEL),
            &queues[..],
        ) {
            (Some(label), _) => (
                None,
                queues.iter().any(|queue| {
                    queue["metadata"]["name"] == label.value && lacks_disk_quota(queue)
                }),
            ),
            (None, [queue]) => (
                queue["metadata"]["name"].as_str().map(String::from),
                lacks_disk_quota(queue),
            ),
            // Kueue puts a Job without a label in the queue of this name.
            (None, _) => (
                None,
                queues
                    .iter()
                    .any(|queue| queue["metadata"]["name"] == "default" && lacks_disk_quota(queue)),
            ),
        }
    }

    /// Is empty where there is no Kueue, or the user may not look.
    pub(super) async fn kueue_objects(&self, kind: &str, which: &ListParams) -> Vec<Value> {
        for version in QUEUE_VERSIONS {
            let resource =
                ApiResource::from_gvk(&GroupVersionKind::gvk("kueue.x-k8s.io", version, kind));
            if let Ok(found) = ask(
                &format!("list Kueue's {kind}s"),
                self.api_of(&resource).list(which),
            )
            .await
            {
                return found.items.iter().map(|object| json!(object)).collect();
            }
        }
        Vec::new()
    }

    /// Tries the pod that a Job's controller would create. Returns the cluster's objection, if it has one that the real
    /// pod would meet too.
    pub(super) async fn objection_to_pod(&self, job: &Value, name: &str) -> Option<String> {
        let objection = async |pod: Value| match self.try_creating::<Pod>(pod).await {
            Err(kube::Error::Api(status)) if !status.message.contains("cannot create resource") => {
                Some(status.message)
            }
            _ => None,
        };
        let mut pod = job["spec"]["template"].clone();
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
        pod["metadata"]["name"] = name.into();
        let to_bare_pod = objection(pod.clone()).await?;

        // Policies that forbid bare pods go by a pod's owner. Kueue looks the owner up, and refuses one that is invented.
        pod["metadata"]["ownerReferences"] = json!([{
            "apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": "00000000-0000-0000-0000-000000000000", "controller": true,
        }]);
        let to_owned_pod = objection(pod).await?;
        let objection = [to_owned_pod, to_bare_pod]
            .into_iter()
            .find(|words| !is_about_ownership(words));
        if objection.is_none() {
            tracing::warn!(
                "a pod cannot be tried by itself, so the Job's events will show any objection"
            );
        }
        objection
    }

    fn sample(&self, form: &JobForm) -> Value {
        self.site.job(&PodTask {
            name: &format!("{JOB_PREFIX}trial-000000-0"),
            form: form.clone(),
            resources: &Resources {
                cpus: Some(1),
                mem: Some(Size(GIB)),
                ..Resources::default()
            },
            image: None,
            walltime: Duration::from_secs(60),
            linger: Duration::from_secs(60),
            queue_timeout: Duration::from_secs(60),
            serves: true,
        })
    }

    async fn takes_job(&self, form: &JobForm) -> bool {
        ask("try a Job", self.try_creating::<Job>(self.sample(form)))
            .await
            .is_ok()
    }

    /// Quotas are judged last, so a pod that they refuse has passed every policy.
    async fn takes_pod(&self, form: &JobForm) -> bool {
        let objection = self
            .objection_to_pod(&self.sample(form), &format!("{JOB_PREFIX}trial"))
            .await;
        objection.is_none_or(|words| words.contains("exceeded quota"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_resource_is_taken_only_where_the_usual_one_is_not_offered() {
        let chosen = |stocks: &[(&str, u32)], kind| {
            let stock = |(resource, total): &(&str, u32)| Stock {
                resource: format!("nvidia.com/{resource}"),
                total: *total,
                ..Stock::default()
            };
            gpu_resource(&stocks.iter().map(stock).collect::<Vec<_>>(), kind)
        };
        assert_eq!(chosen(&[("a100", 4), ("gpu", 8)], None), None);
        assert_eq!(chosen(&[("a100", 0)], None), None);
        assert_eq!(
            chosen(&[("a100", 4), ("gpu", 8)], Some("A100")).unwrap(),
            "nvidia.com/a100"
        );
        assert_eq!(
            chosen(
                &[("gpu", 0), ("gpu", 8), ("mig-small", 7), ("h100", 2)],
                None
            )
            .unwrap(),
            "nvidia.com/h100"
        );
    }

    #[test]
    fn a_type_means_the_whole_gpus_whose_label_has_its_words() {
        let labels = [
            "NVIDIA-A100-SXM4-80GB",
            "NVIDIA-A100-PCIE-40GB",
            "NVIDIA-A10",
            "NVIDIA-A100-SXM4-80GB-MIG-1g.10gb",
        ];
        let stocks = labels.map(|label| Stock {
            place: format!("{PRODUCT_LABEL}={label}"),
            ..Stock::default()
        });
        assert_eq!(gpu_products(&stocks, "a100"), labels[..2]);
        assert_eq!(gpu_products(&stocks, "a100-80gb"), labels[..1]);
        assert_eq!(gpu_products(&stocks, "A10"), labels[2..3]);
        assert_eq!(gpu_products(&stocks, labels[3]), labels[3..]);
    }
}
