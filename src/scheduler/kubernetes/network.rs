//! What the pods of a Job with several need around them: names to find each other by, and a wall against the rest.

use serde_json::{Value, json};

use super::labels::{JOB_LABEL, MANAGED_BY, RANK_ANNOTATION};
use crate::types::{NODE_NAMES_VARIABLE, RANK_VARIABLE};

fn metadata(job: &str) -> Value {
    json!({ "name": job, "labels": { MANAGED_BY.0: MANAGED_BY.1, JOB_LABEL: job } })
}

/// The variables that give a pod its rank and the others' names, with `{}` for theirs. Kubernetes names an Indexed Job's
/// pods after the Job, whose name it may have chosen itself, within the Service that is their subdomain.
pub(super) fn variables(job: &str) -> Value {
    let from = |field: String| json!({ "fieldRef": { "fieldPath": format!("metadata.{field}") } });
    json!([
        { "name": RANK_VARIABLE, "valueFrom": from(format!("annotations['{RANK_ANNOTATION}']")) },
        { "name": "LLMJOB_JOB", "valueFrom": from("labels['job-name']".into()) },
        { "name": NODE_NAMES_VARIABLE, "value": format!("$(LLMJOB_JOB)-{{}}.{job}") },
    ])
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
