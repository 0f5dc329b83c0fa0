//! A folder for each job on a shared disk: its script, its log, and the notes that its agent leaves.
//! A site's support desk can read what happened from it.

use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;

use super::job::{Cause, JOB_PREFIX, JobState, Submission};
use crate::error::{Context, Error, Result};
use crate::os::process::{Liveness, Process};
use crate::os::role::Role;
use crate::os::sockets::{Address, Stream};
use crate::text::{quote, quote_all, quote_path};
use crate::transport::shell::READ_PROFILE;
use crate::transport::{Command, Host, Prompter, Transport};
use crate::types::options::TargetOptions;
use crate::types::{ExitRecord, JobRef, STARTED_VARIABLE, job_files};

pub(super) const SCRIPT: &str = "job.sh";
/// Notes the process that runs the script, where no scheduler does.
const PROCESS: &str = "process.json";

/// The folders of jobs that have ended are kept for this many days, and only this many of them.
const KEPT_DAYS: u32 = 14;
const KEPT_FOLDERS: u32 = 20;

pub(super) struct JobDirs {
    pub host: Host,
    setup: Vec<String>,
    elsewhere: Option<Elsewhere>,
}

/// A place for the folders of new jobs other than that of llmjob's own files, which nodes may be unable to write to.
struct Elsewhere {
    root: String,
    /// Where the user's commands are to run all the same.
    users_folder: String,
    /// The jobs whose folders are in the usual place.
    earlier_jobs: Vec<String>,
}

impl JobDirs {
    pub fn new(host: Host, setup: Vec<String>) -> Self {
        Self {
            host,
            setup,
            elsewhere: None,
        }
    }

    /// The profile's `job-dir`, else the user's scratch space if the site has one.
    async fn find_elsewhere(&self, job_dir: Option<&str>) -> Result<Option<Elsewhere>> {
        let folder = job_dir.map_or(r#""${SCRATCH:+$SCRATCH/.llmjob/jobs}""#.into(), quote_path);
        let script = format!(
            "umask 077; pwd; d={folder}; mkdir -p \"$d\" && [ -w \"$d\" ] && cd \"$d\" && pwd"
        );
        let output = self
            .host
            .run_unlogged(Command::new(["sh", "-c", &script]))
            .await?;
        let [users_folder, root] = output.stdout.lines().collect::<Vec<_>>()[..] else {
            return match job_dir {
                Some(folder) => Err(Error::new(format!("cannot write to {folder}"))
                    .because(output.stderr)
                    .with_hint("correct `job-dir` in the profile")),
                None => Ok(None),
            };
        };
        Ok(Some(Elsewhere {
            root: root.into(),
            users_folder: users_folder.into(),
            earlier_jobs: self.host.list(self.usual_root()).await?,
        }))
    }

    /// On the host at `address`, or else on this machine, from which other nodes may have to run the agent.
    pub async fn reach(
        address: Option<&str>,
        site: &TargetOptions,
        has_nodes: bool,
        prompter: Prompter,
    ) -> Result<Self> {
        let host = match address {
            Some(name) => Host::over_ssh(name, site.agent.as_deref(), prompter).await?,
            None => Host::here(site.agent.as_deref(), has_nodes).await?,
        };
        let mut folders = Self::new(host, site.setup.clone());
        if has_nodes {
            folders.elsewhere = folders.find_elsewhere(site.job_dir.as_deref()).await?;
        }
        Ok(folders)
    }

    fn usual_root(&self) -> String {
        format!("{}/jobs", self.host.installed.base)
    }

    /// Where jobs are to be submitted from, if that matters.
    pub fn working_folder(&self) -> Option<String> {
        self.elsewhere
            .as_ref()
            .map(|elsewhere| elsewhere.root.clone())
    }

    /// That of new jobs.
    pub fn root(&self) -> String {
        self.working_folder().unwrap_or(self.usual_root())
    }

    fn folder(&self, job: &str) -> String {
        let mut earlier = self
            .elsewhere
            .iter()
            .flat_map(|elsewhere| &elsewhere.earlier_jobs);
        if earlier.any(|name| name == job) {
            return format!("{}/{job}", self.usual_root());
        }
        format!("{}/{job}", self.root())
    }

    pub fn path(&self, job: &str, file: &str) -> String {
        format!("{}/{file}", self.folder(job))
    }

    fn shell(&self) -> &'static str {
        if self.setup.is_empty() {
            "/bin/sh"
        } else {
            "/bin/bash"
        }
    }

    /// Set-up lines may use `module`, which the login profile defines. Without them the user's own PATH is left alone.
    fn setting_up(&self) -> String {
        if self.setup.is_empty() {
            return String::new();
        }
        format!("{READ_PROFILE}\n{}", setup_script(&self.setup))
    }

    /// `preamble` is lines that come before the profile's.
    pub fn script(&self, job: &str, preamble: &str) -> String {
        let agent = self.top_process(job);
        let shell = self.shell();
        let mut setup = self.setting_up();
        if let Some(Elsewhere { users_folder, .. }) = &self.elsewhere {
            setup.insert_str(0, &format!("cd {}\n", quote(users_folder)));
        }
        format!(
            "#!{shell}\n{preamble}export {STARTED_VARIABLE}=\"$(date +%s)\"\n{setup}exec {}\n",
            quote_all(&agent)
        )
    }

    fn top_process(&self, job: &str) -> Vec<String> {
        Role::Job.argv(&self.host.installed.agent, &[&self.folder(job)])
    }

    /// The process that [`Self::launch`] started, by its note; or, if that is lost or damaged, by its arguments.
    pub async fn process(&self, job: &str) -> Result<Option<(Process, Liveness)>> {
        self.host
            .probe(self.path(job, PROCESS), self.top_process(job).split_off(1))
            .await
    }

    pub async fn terminate(&self, job: &str) -> Result<()> {
        self.host
            .terminate(self.path(job, PROCESS), self.top_process(job).split_off(1))
            .await
    }

    /// The words that run a job's script, even from a folder that is mounted `noexec`.
    pub fn run_script(&self, job: &str) -> Vec<String> {
        vec![self.shell().into(), self.path(job, SCRIPT)]
    }

    pub async fn write(&self, submission: &Submission, script: String) -> Result<()> {
        let orders =
            serde_json::to_string(&submission.orders).context("cannot encode the job's orders")?;
        let path = |file| self.path(&submission.name, file);
        // This may make the room that the new job needs.
        self.prune().await?;
        tokio::try_join!(
            self.host.write(path(job_files::ORDERS), orders),
            self.host.write(path(SCRIPT), script)
        )
        .map(drop)
    }

    /// Starts a process that outlives us, and returns its pid.
    pub async fn launch(&self, job: &str, command: Command) -> Result<u32> {
        Ok(self
            .host
            .launch(
                command,
                self.path(job, job_files::LOG),
                self.path(job, PROCESS),
            )
            .await?
            .pid)
    }

    async fn read_json<T: DeserializeOwned>(&self, job: &JobRef, file: &str) -> Result<Option<T>> {
        Ok(self
            .host
            .read(self.path(&job.name, file))
            .await?
            .and_then(|text| serde_json::from_str(&text).ok()))
    }

    pub async fn address(&self, job: &JobRef) -> Result<Option<Address>> {
        self.read_json(job, job_files::ADDRESS).await
    }

    pub async fn exit_record(&self, job: &JobRef) -> Result<Option<ExitRecord>> {
        self.read_json(job, job_files::EXIT_RECORD).await
    }

    pub async fn log(&self, job: &JobRef) -> Result<Option<String>> {
        self.host.read(self.path(&job.name, job_files::LOG)).await
    }

    /// How a job ended that no scheduler has a word on.
    pub async fn ending(&self, job: &JobRef) -> Result<(Cause, Option<Duration>)> {
        Ok(match self.exit_record(job).await? {
            Some(ExitRecord { ending, ran, .. }) => (ending.into(), Some(ran)),
            None => (
                Cause::lost(
                    "the job stopped without a word from its agent",
                    &self.log(job).await?.unwrap_or_default(),
                ),
                None,
            ),
        })
    }

    pub async fn ended(&self, job: &JobRef) -> Result<JobState> {
        self.ending(job)
            .await
            .map(|(cause, ran)| JobState::Ended { cause, ran })
    }

    /// Keeps a submission that is still under way from making a job: `sbatch` fails if it has yet to read the script,
    /// and else the job finds its folder closed.
    pub async fn withdraw(&self, job: &JobRef) -> Result<()> {
        self.run_in(
            &job.name,
            &format!(
                "mv {SCRIPT} {SCRIPT}.withdrawn; touch {}",
                job_files::CLOSED
            ),
        )
        .await
    }

    /// A job that never started leaves its orders, with their keys.
    pub async fn clean_up(&self, job: &JobRef) -> Result<String> {
        let log = self.log(job).await.unwrap_or_default().unwrap_or_default();
        self.run_in(
            &job.name,
            &format!("rm -f {}; touch {}", job_files::ORDERS, job_files::CLOSED),
        )
        .await?;
        self.prune().await?;
        Ok(log)
    }

    /// Removes the folders of jobs that ended long ago. Only that of a job which has been cleaned up after goes sooner, since a
    /// supervisor may yet come back to learn why another ended.
    pub async fn prune(&self) -> Result<()> {
        let orders = job_files::ORDERS;
        let address = job_files::ADDRESS;
        let exit_record = job_files::EXIT_RECORD;
        let closed = job_files::CLOSED;
        let script = format!(
            "find . -mindepth 1 -maxdepth 1 -type d -name '{JOB_PREFIX}*' -mtime +{KEPT_DAYS} | while read -r job; do \
               if [ -e \"$job/{closed}\" ] || [ -e \"$job/{exit_record}\" ] || \
                 ! {{ [ -e \"$job/{orders}\" ] || [ -e \"$job/{address}\" ]; }}; then rm -rf \"$job\"; fi; done; \
             ls -t {JOB_PREFIX}*/{closed} 2>/dev/null | sed 1,{KEPT_FOLDERS}d | while read -r mark; do \
               rm -rf \"${{mark%/*}}\"; done"
        );
        self.run_in(".", &script).await?;
        self.prune_agents().await
    }

    /// Removes other builds' copies of the agent, unless the script of a job that may still run names them.
    async fn prune_agents(&self) -> Result<()> {
        let (root, usual_root) = (quote(&self.root()), quote(&self.usual_root()));
        let (closed, exit_record) = (job_files::CLOSED, job_files::EXIT_RECORD);
        let script = format!(
            "is_needed() {{ for job in {root}/{JOB_PREFIX}* {usual_root}/{JOB_PREFIX}*; do \
             [ -e \"$job/{closed}\" ] || [ -e \"$job/{exit_record}\" ] || ! grep -qsF \"${{1##*/}}\" \"$job/{SCRIPT}\" || return 0; \
             done; return 1; }}; {}",
            self.host.installed.prune_script()
        );
        self.host
            .run_unlogged(Command::new(["sh", "-c", &script]))
            .await
            .map(drop)
    }

    /// Does some housekeeping in a job's folder, which may be gone or read-only.
    async fn run_in(&self, job: &str, script: &str) -> Result<()> {
        let script = format!("cd {} || exit; {script}", quote(&self.path(job, "")));
        self.host
            .run_unlogged(Command::new(["sh", "-c", &script]))
            .await
            .map(drop)
    }
}

/// Connects to a job from the host itself.
#[async_trait]
impl Transport for JobDirs {
    async fn dial(&self, job: &JobRef) -> Result<Option<Stream>> {
        let Some(address) = self.address(job).await? else {
            return Ok(None);
        };
        self.host.connect(address).await.map(Some)
    }

    async fn open_store(&self) -> Result<Stream> {
        let worker = quote_all(&Role::Store.argv(&self.host.installed.agent, &[]));
        let script = format!("exec 2>&1\n{}exec {worker}", self.setting_up());
        tracing::info!("opening the store");
        // As the first shell on a socket, bash would read .bashrc, which could eat the requests.
        self.host
            .pipe(Command::new([
                "env",
                "SHLVL=1",
                self.shell(),
                "-c",
                &script,
            ]))
            .await
    }

    fn login_host(&self) -> Option<&Host> {
        self.host.is_remote().then_some(&self.host)
    }

    fn agent(&self) -> Option<&str> {
        Some(&self.host.installed.agent)
    }

    async fn close(&self) {
        self.host.close().await;
    }
}

/// Shell lines that run the profile's set-up, and stop at the first that fails.
pub(super) fn setup_script(lines: &[String]) -> String {
    let checked = |line: &String| {
        let complaint = quote(&format!("llmjob: this set-up line failed: {line}"));
        format!(
            "eval {} </dev/null || {{ printf '%s\\n' {complaint}; exit 1; }}\n",
            quote(line)
        )
    };
    lines.iter().map(checked).collect()
}
