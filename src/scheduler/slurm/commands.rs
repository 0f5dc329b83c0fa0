//! Running Slurm's commands, in an environment that cannot change what they print or do.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::gpu;
use crate::scheduler::job_dirs::JobDirs;
use crate::transport::{Command, Host, Output};
use crate::types::units::Span;
use crate::types::{ENDS_VARIABLE, RANK_VARIABLE};

/// Variables that change what Slurm's commands print or do, or that describe a job that we happen to be inside.
const SCRUBBED: [&str; 10] = [
    ENDS_VARIABLE,
    "SLURM_",
    "SLURMD_",
    "SBATCH_",
    "SQUEUE_",
    "SCANCEL_",
    "SINFO_",
    "SRUN_",
    "SALLOC_",
    "SCONTROL_",
];
/// Those by which a site says how to reach it, and whom to charge.
const KEPT: [&str; 11] = [
    "SLURM_SACK_SOCKET",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_JWT",
    "SLURM_CLUSTERS",
    "SBATCH_ACCOUNT",
    "SBATCH_PARTITION",
    "SBATCH_QOS",
    "SBATCH_RESERVATION",
    "SBATCH_CONSTRAINT",
    "SBATCH_WCKEY",
];
const NO_SLURM_HINT: &str = "check that Slurm's commands work in a login shell there; for a machine without Slurm use \
                             --on ssh:HOST or --on local";

pub(super) fn command<S: Into<String>>(argv: impl IntoIterator<Item = S>) -> Command {
    Command {
        scrub: SCRUBBED
            .into_iter()
            .chain(gpu::SELECTORS)
            .map(Into::into)
            .collect(),
        keep: KEPT.map(Into::into).into(),
        env: vec![("SLURM_TIME_FORMAT".into(), "%s".into())],
        ..Command::new(argv)
    }
}

async fn run(host: &Host, command: Command) -> Result<Output> {
    host.run(command)
        .await
        .map_err(|error| error.or_hint(NO_SLURM_HINT))
}

/// Some sites take jobs only from their scratch space, where the jobs' folders then are.
pub(super) async fn sbatch(
    folders: &JobDirs,
    mode: &str,
    arguments: Vec<String>,
) -> Result<Output> {
    let folder = folders.working_folder();
    let mut argv = words(["sbatch", mode]);
    argv.extend(folder.as_ref().map(|folder| format!("--chdir={folder}")));
    argv.extend(arguments);
    run(
        &folders.host,
        Command {
            folder,
            ..command(argv)
        },
    )
    .await
}

/// Runs a command that must succeed, and returns what it printed.
pub(super) async fn query(host: &Host, argv: Vec<String>) -> Result<String> {
    let program = argv.first().cloned().unwrap_or_default();
    let output = run(host, command(argv)).await?;
    if !output.success {
        let error = Error::new(format!("{program} failed")).because(output.stderr);
        return Err(error.with_hint("try again when Slurm answers"));
    }
    Ok(output.stdout)
}

pub(super) fn unexpected_output(program: &str, output: &str) -> Error {
    Error::new(format!("{program} did not print what it was asked for"))
        .because(crate::text::last_lines(output, 5))
        .with_hint(format!("try again; if the site wraps {program}, put Slurm's own first on PATH in your login profile"))
}

/// The clusters that the user's environment sends `sbatch` to. Slurm's other commands do not read that variable.
pub(super) async fn default_clusters(host: &Host) -> Result<Option<String>> {
    let output = host
        .run_unlogged(Command::new(["sh", "-c", r#"echo "$SBATCH_CLUSTERS""#]))
        .await?;
    Ok(Some(output.stdout.trim().to_owned()).filter(|clusters| !clusters.is_empty()))
}

pub(super) fn words<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(Into::into).into()
}

/// How long a job has left, if it has a limit and Slurm answers.
pub(in crate::scheduler) async fn time_left(host: &Host, id: &str) -> Option<Duration> {
    let left = query(
        host,
        words(["squeue", "--noheader", "--jobs", id, "--format=%L"]),
    )
    .await
    .ok()?;
    Span::from_slurm(left.trim()).map(|span| span.0)
}

/// A job's id, and the option that names its cluster if `sbatch` gave one, as in `123;gpu`.
pub(super) fn split_id(id: &str) -> (&str, Option<String>) {
    id.split_once(';').map_or((id, None), |(id, cluster)| {
        (id, Some(format!("--clusters={cluster}")))
    })
}

/// The words that start one task on each of some nodes of a job, beside whatever runs there.
pub(super) fn srun_in(id: &str, nodes: u32) -> Vec<String> {
    let (id, cluster) = split_id(id);
    let mut argv = words(["srun", &format!("--jobid={id}"), "--overlap"]);
    argv.extend(one_task_on_each(nodes));
    argv.extend(cluster);
    argv
}

/// For `sbatch` and `srun` alike.
pub(super) fn one_task_on_each(nodes: u32) -> Vec<String> {
    let mut argv = vec![format!("--nodes={nodes}"), format!("--ntasks={nodes}")];
    argv.extend((nodes > 1).then(|| "--ntasks-per-node=1".into()));
    argv
}

/// What `srun` needs for a step of agents. They end each other in good order, so Slurm steps in only if one hangs.
pub(super) fn for_agents() -> Vec<String> {
    words([
        "--whole",
        "--export=ALL",
        "--cpu-bind=none",
        "--mpi=none",
        "--kill-on-bad-exit=0",
        "--wait=15",
    ])
}

/// The line of a job's script that tells each node's agent which it is.
pub(super) fn rank_line() -> String {
    format!("export {RANK_VARIABLE}=\"$SLURM_PROCID\"\n")
}
