//! The GPUs of the Slurm job that this process is in, where no variable of the driver's names them.
//!
//! Without device cgroups, a job that has asked for no GPU still sees all of its node's, and they are other people's.

use std::process::Command;

use crate::os::{self, cluster_node};

/// As a list for `CUDA_VISIBLE_DEVICES`, which is empty if the job has none. `None` if it may use all that it sees.
pub(super) fn granted_gpus() -> Option<String> {
    let job = cluster_node::job_id()?;
    if let Some(ids) = os::var("SLURM_STEP_GPUS").or_else(|| os::var("SLURM_JOB_GPUS")) {
        return Some(ids);
    }
    let is_without_gres =
        show("node", &cluster_node::name()).is_some_and(|node| !declares_gpus(&node));
    let may_use_all = is_without_gres || show("job", &job).is_some_and(|job| holds_gpus(&job));
    (!may_use_all).then(String::new)
}

fn show(kind: &str, name: &str) -> Option<String> {
    let output = Command::new("scontrol")
        .args(["--details", "show", kind, name])
        .output()
        .ok()?;
    output
        .status
        .success()
        .then(|| String::from_utf8_lossy(&output.stdout).into())
}

/// A site that declares none gives out whole nodes, GPUs and all.
fn declares_gpus(node: &str) -> bool {
    node.split_whitespace()
        .any(|field| field.starts_with("Gres=") && field.contains("gpu"))
}

fn holds_gpus(job: &str) -> bool {
    job.split_whitespace()
        .any(|field| field.starts_with("GRES=") && field.contains("gpu") && field.contains("(IDX:"))
}
