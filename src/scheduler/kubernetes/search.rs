//! The form in which a cluster wants to be asked for a Job, and finding that out without creating anything.

use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, GroupVersionKind, ListParams};
use serde_json::{Value, json};

use super::cluster::{Cluster, ask};
use super::form::JobForm;
use super::labels::QUEUE_LABEL;
use super::manifest::PodTask;
use super::supply::{self, Stock};
use crate::gpu;
use crate::scheduler::JOB_PREFIX;
use crate::types::Resources;
use crate::types::units::{GIB, Gpus, Size};

/// Kueue's, newest first.
const QUEUE_VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
const DEFAULT_RESOURCE: &str = "nvidia.com/gpu";

/// The pod that a Job's controller would create. Policies that forbid bare pods go by its owner.
pub(super) fn pod_of(job: &Value, name: &str) -> Value {
    let mut pod = job["spec"]["template"].clone();
    pod["apiVersion"] = "v1".into();
    pod["kind"] = "Pod".into();
    pod["metadata"]["name"] = name.into();
    pod["metadata"]["ownerReferences"] = json!([{
        "apiVersion": "batch/v1",
        "kind": "Job",
        "name": name,
        "uid": "00000000-0000-0000-0000-000000000000",
        "controller": true,
    }]);
    pod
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
    pub(super) async fn find_form(&self, gpus: Option<&Gpus>) -> JobForm {
        let mut form = JobForm {
            queue: self.sole_queue().await,
            gpu_resource: self.site.options.gpu_resource.clone(),
            ..JobForm::default()
        };
        if form.gpu_resource.is_none() && gpus.is_none_or(|gpus| gpus.count > 0) {
            let stocks = supply::stocks(self).await.unwrap_or_default();
            form.gpu_resource = gpu_resource(&stocks, gpus.and_then(|gpus| gpus.kind.as_deref()));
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
                    return other;
                }
            }
        }
        form
    }

    /// The profile's own label wins. Of several queues, none is picked.
    async fn sole_queue(&self) -> Option<String> {
        if self
            .site
            .options
            .labels
            .iter()
            .any(|label| label.key == QUEUE_LABEL)
        {
            return None;
        }
        for version in QUEUE_VERSIONS {
            let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(
                "kueue.x-k8s.io",
                version,
                "LocalQueue",
            ));
            if let Ok(queues) = ask(
                "list Kueue's queues",
                self.api_of(&kind).list(&ListParams::default()),
            )
            .await
            {
                let [queue] = &queues.items[..] else {
                    return None;
                };
                return queue.metadata.name.clone();
            }
        }
        None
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
        let pod = pod_of(&self.sample(form), &format!("{JOB_PREFIX}trial"));
        match ask("try a pod", self.try_creating::<Pod>(pod)).await {
            Ok(_) => true,
            Err(error) => format!("{error:#}").contains("exceeded quota"),
        }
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
}
