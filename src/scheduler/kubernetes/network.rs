//! What the pods of a Job with several need around them: names to find each other by, and a wall against the rest.

use serde_json::{Value, json};

use super::manifest::{JOB_LABEL, MANAGED_BY};

fn metadata(job: &str) -> Value {
    json!({ "name": job, "labels": { MANAGED_BY.0: MANAGED_BY.1, JOB_LABEL: job } })
}

/// With `{}` for the rank. Kubernetes names an Indexed Job's pods so, within the Service that is their subdomain.
pub(super) fn host_names(job: &str) -> String {
    format!("{job}-{{}}.{job}")
}

pub(super) fn service(job: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata(job),
        "spec": { "clusterIP": "None", "publishNotReadyAddresses": true, "selector": { JOB_LABEL: job } },
    })
}

/// Lets in only the Job's own pods, and lets them through to each other where a namespace closes all else.
pub(super) fn policy(job: &str) -> Value {
    let own_pods = json!({ "matchLabels": { JOB_LABEL: job } });
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": metadata(job),
        "spec": {
            "podSelector": own_pods,
            "policyTypes": ["Ingress"],
            "ingress": [{ "from": [{ "podSelector": own_pods }] }],
        },
    })
}
