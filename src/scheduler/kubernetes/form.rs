//! The ways in which a cluster may want a Job to differ from the usual one.

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct JobForm {
    /// Whether the cluster is left to choose the pod's user and group, as OpenShift must be.
    pub omits_user: bool,
    /// Whether it is left to name the Job.
    pub generates_name: bool,
    /// Kueue's LocalQueue.
    pub queue: Option<String>,
    /// The resource that GPUs are asked for by, if not their vendor's usual one.
    pub gpu_resource: Option<String>,
    /// The values of the nodes' product label that the type of GPU means, if any node is known to have it.
    pub gpu_products: Vec<String>,
    /// Whether the queue has no quota for a node's disk, and so would never admit a pod that asks for some.
    pub omits_disk: bool,
}

impl JobForm {
    pub fn read(form: &Value) -> Self {
        Self::deserialize(form).unwrap_or_default()
    }

    /// How it differs from the usual request, for people to read.
    pub fn changes(&self) -> Vec<String> {
        let mut changes = Vec::new();
        changes.extend(
            self.gpu_resource
                .as_ref()
                .map(|resource| format!("the resource {resource}")),
        );
        changes.extend(
            self.queue
                .as_ref()
                .map(|queue| format!("the queue {queue}")),
        );
        changes.extend(self.generates_name.then(|| "a generated name".into()));
        changes.extend(self.omits_disk.then(|| "no ephemeral storage".into()));
        changes.extend(self.omits_user.then(|| "no user id".into()));
        changes
    }
}
