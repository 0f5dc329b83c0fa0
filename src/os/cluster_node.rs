//! What kind of machine this is: a cluster's login node, a node of a job, or neither.

use std::path::Path;

/// Whether this process runs on a node of its own Slurm job. `salloc`'s shell has a job too, but is on the login node.
/// A shell that ssh started on the node has only the job's id, which `pam_slurm_adopt` records in its cgroup.
pub(crate) fn is_in_job() -> bool {
    super::var("SLURMD_NODENAME").is_some() || adopting_cgroups().is_some()
}

fn adopting_cgroups() -> Option<String> {
    std::fs::read_to_string("/proc/self/cgroup")
        .ok()
        .filter(|groups| groups.contains("/step_extern"))
}

/// The id of that job.
pub(crate) fn job_id() -> Option<String> {
    let adopted = || {
        Some(
            adopting_cgroups()?
                .split_once("/job_")?
                .1
                .split('/')
                .next()?
                .to_owned(),
        )
    };
    super::var("SLURM_JOB_ID")
        .filter(|_| is_in_job())
        .or_else(adopted)
}

/// The name by which the rest of the cluster knows this machine.
pub(crate) fn name() -> String {
    super::var("SLURMD_NODENAME").unwrap_or_else(super::hostname)
}

/// Whether this machine is set up to submit to a cluster. Having the commands installed is not enough.
pub(crate) fn can_submit() -> bool {
    let Some(sbatch) = super::which("sbatch") else {
        return false;
    };
    let usual = [
        "/etc/slurm",
        "/etc/slurm-llnl",
        "/run/slurm/conf",
        "/usr/local/etc",
    ]
    .map(Path::new);
    let beside = sbatch.ancestors().nth(2).map(|prefix| prefix.join("etc"));
    super::var("SLURM_CONF")
        .or_else(|| super::var("SLURM_CONF_SERVER"))
        .is_some()
        || usual
            .into_iter()
            .chain(beside.as_deref())
            .any(|folder| folder.join("slurm.conf").exists())
}
