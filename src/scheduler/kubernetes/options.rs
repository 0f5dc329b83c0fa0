//! The options that only Kubernetes has.

use serde_json::Value;

use crate::types::options::{Key, option_group};
use crate::types::units::Pair;

option_group! {
    struct KubernetesOptions under "Kubernetes" {
        /// The namespace [default: the context's]
        namespace: Option<String> = Key::flag("namespace", "NAMESPACE").for_reaching(),
        /// A label that the node must have
        node_selector: Vec<Pair> = Key::flag("node-selector", "K=V"),
        /// The volume claim that holds the store, mounted at /models
        claim: Option<String> = Key::flag("claim", "PVC"),
        /// The resource that GPUs are asked for by, such as nvidia.com/a100 [default: from the quotas and nodes]
        gpu_resource: Option<String> = Key::flag("gpu-resource", "NAME"),
        /// Labels for each Job and pod
        labels: Vec<Pair> = Key::site("labels"),
        /// The taints that pods tolerate
        tolerations: Vec<Value> = Key::site("tolerations"),
        /// Secrets for a private registry
        pull_secrets: Vec<String> = Key::site("pull-secrets"),
        /// The numbers of further groups for the pods' user, such as the one that may use AMD's GPUs
        groups: Vec<u32> = Key::site("groups"),
        /// The runtime class of pods that serve
        runtime_class: Option<String> = Key::site("runtime-class"),
        /// Merged into each pod
        pod_patch: Option<Value> = Key::site("pod-patch"),
    }
}
