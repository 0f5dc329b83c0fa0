//! Slurm: a batch job of our own, or a step in an allocation that the user already has.

mod batch;
mod choice;
mod grant;
mod partitions;
mod queue;
mod request;
mod step;

use std::time::Duration;

pub(super) use self::batch::Batch;
pub(super) use self::step::Step;
use super::JobRef;
use super::folder::Folders;
use crate::engine::gpus;
use crate::error::{Error, Result};
use crate::host::{Command, Host, Output};
use crate::os::sockets::{Address, Stream};
use crate::role::Role;
use crate::spec::units::Span;

/// Variables that change what Slurm's commands print or do, or that describe a job that we happen to be inside.
const SCRUBBED: [&str; 9] =
    ["SLURM_", "SLURMD_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SINFO_", "SRUN_", "SALLOC_", "SCONTROL_"];
/// Those by which a site says how to reach it, and whom to charge.
const KEPT: [&str; 10] = [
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

fn command<S: Into<String>>(argv: impl IntoIterator<Item = S>) -> Command {
    Command {
        scrub: SCRUBBED.into_iter().chain(gpus::SELECTORS).map(Into::into).collect(),
        keep: KEPT.map(Into::into).into(),
        env: vec![("SLURM_TIME_FORMAT".into(), "%s".into())],
        ..Command::new(argv)
    }
}

async fn run<S: Into<String>>(host: &Host, argv: impl IntoIterator<Item = S>) -> Result<Output> {
    let hint = "check that Slurm's commands work in a login shell there; for a machine without Slurm use --on ssh:HOST or --on local";
    host.run(command(argv)).await.map_err(|error| if error.hint().is_some() { error } else { error.with_hint(hint) })
}

/// Runs a command that must succeed, and returns what it printed.
async fn query(host: &Host, argv: Vec<String>) -> Result<String> {
    let program = argv.first().cloned().unwrap_or_default();
    match run(host, argv).await? {
        output if output.success => Ok(output.stdout),
        output => Err(Error::new(format!("{program} failed"))
            .because(output.stderr)
            .with_hint("try again when Slurm answers")),
    }
}

fn words<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(Into::into).into()
}

/// How long a job has left, if it has a limit and Slurm answers.
pub(super) async fn time_left(host: &Host, id: &str) -> Option<Duration> {
    let left = query(host, words(["squeue", "--noheader", "--jobs", id, "--format=%L"])).await.ok()?;
    Span::from_slurm(left.trim()).map(|span| span.0)
}

/// Connects from the login node; or, where a firewall forbids that, through a step in the job.
async fn dial(folders: &Folders, job: &JobRef, srun: Option<Vec<String>>) -> Result<Option<Stream>> {
    let Some(address) = folders.address(job).await? else { return Ok(None) };
    match (folders.host.connect(address.clone()).await, address, srun) {
        (Err(_), Address::Tcp { host, port }, Some(mut argv)) => {
            // Before 22.05 steps overlap only in CPUs. `--immediate` keeps attempts from piling up.
            argv.extend(words([
                "--immediate=20",
                "--unbuffered",
                "--gres=none",
                "--mem=0",
                "--job-name=link",
                &format!("--nodelist={host}"),
            ]));
            argv.extend(Role::Bridge.argv(&folders.host.installed.agent, &[&port.to_string()]));
            tracing::info!(reason = "the node cannot be reached directly", "running {}", crate::text::quote_all(&argv));
            folders.host.pipe(command(argv)).await.map(Some)
        }
        (connected, ..) => connected.map(Some),
    }
}

/// The words that start one task in a job, beside whatever runs there.
fn srun_in(id: &str) -> Vec<String> {
    let (id, cluster) = queue::split_id(id);
    words(["srun", &format!("--jobid={id}"), "--overlap", "--nodes=1", "--ntasks=1"])
        .into_iter()
        .chain(cluster)
        .collect()
}
