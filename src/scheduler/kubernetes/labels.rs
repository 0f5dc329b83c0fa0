//! The labels and annotations by which llmjob finds its objects again.

pub(super) const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "llmjob");
pub(super) const JOB_LABEL: &str = "llmjob/job";
/// Namespaces can be shared, and each user lists only the jobs that carry their mark.
pub(super) const OWNER_LABEL: &str = "llmjob/owner";
/// On each pod of a Job that has several: how many, and which this is. Kubernetes sets the second.
pub(super) const NODES_ANNOTATION: &str = "llmjob/nodes";
pub(super) const RANK_ANNOTATION: &str = "batch.kubernetes.io/job-completion-index";
pub(super) const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
pub(super) const CLAIM_LABEL: &str = "llmjob/claim";

/// NVIDIA's feature discovery puts a GPU's type in this label of its node, as in `NVIDIA-A100-SXM4-80GB`.
pub(super) const PRODUCT_LABEL: &str = "nvidia.com/gpu.product";
