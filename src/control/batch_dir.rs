//! An unattended batch's directory on the login node, and looking after the process that runs it.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWriteExt, BufReader};

use super::batch_order::{BatchOrder, BatchProgress, Holding};
use super::daemon::{Daemon, DaemonTask, Until};
use super::this_machine::ThisMachine;
use crate::config::Home;
use crate::error::{Context, Error, Hint, Result};
use crate::os::process::{Liveness, Process};
use crate::os::{self, files};
use crate::registry::{EndpointDir, Record, Snapshot};
use crate::rpc::Parts;
use crate::supervisor::{Assignment, detached};
use crate::types;
use crate::types::status::{Event, State, Status};

const ORDER: &str = "order.json";
const PROGRESS: &str = "progress.json";
const RUNNER: &str = "runner.json";
const CHECK_EVERY: Duration = Duration::from_millis(500);
/// For a runner to write its last after its endpoint has ended.
const LAST_WORDS_TIMEOUT: Duration = Duration::from_secs(5);
/// A site that keeps killing the runner means it.
const MAX_RESTARTS: u32 = 3;

pub(crate) struct BatchDir {
    name: String,
    pub path: PathBuf,
    endpoint: EndpointDir,
}

impl BatchDir {
    pub fn of(home: &Home, name: &str) -> Result<Self> {
        let name = types::checked_name(name.into())?;
        Ok(Self {
            path: home.state.join("batches").join(&name),
            endpoint: EndpointDir::of(home, &name)?,
            name,
        })
    }

    pub fn order(&self) -> Result<Option<BatchOrder>> {
        files::read_json(&self.path.join(ORDER)).hint(format!(
            "on the login node, move {} away",
            self.path.display()
        ))
    }

    fn progress(&self) -> BatchProgress {
        files::read_json(&self.path.join(PROGRESS))
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    pub fn save_progress(&self, progress: &BatchProgress) {
        files::write_json(&self.path.join(PROGRESS), progress, files::PRIVATE).ok();
    }

    /// The record of its endpoint, unless that has ended.
    async fn live_endpoint(&self) -> Result<Option<Record>> {
        self.endpoint.settle().await;
        let Some(record) = self.endpoint.read()? else {
            return Ok(None);
        };
        let record = detached::refresh(&self.endpoint, record).await;
        Ok((!record.has_ended()).then_some(record))
    }

    pub async fn compare_with(&self, wanted: &BatchOrder) -> Result<Holding> {
        let Some(order) = self.order()? else {
            return Ok(Holding::Nothing);
        };
        let running = self.live_endpoint().await?;
        if order.fingerprint == wanted.fingerprint {
            if let (Some(record), Assignment::Serve { desired, .. }) = (running, &wanted.assignment)
                && !record.is_meant_by(desired)
            {
                return Err(Error::usage("this batch is running there already, with other options").with_hint(format!(
                    "give those that it was sent with; `llmjob set {0}` changes its --budget, --for or --replicas, and `llmjob stop {0}` ends it",
                    self.name
                )));
            }
            return Ok(Holding::Same {
                is_retry: order.is_retry,
            });
        }
        if running.is_some() {
            return Err(Error::new("a batch for this output is running there, and its input, output or options have changed here")
                .with_hint(format!("change them back, name another output, or end it with `llmjob stop {}`", self.name)));
        }
        Ok(Holding::Other)
    }

    pub fn set_aside(&self, machine: &ThisMachine) -> Result<()> {
        let aside = self.path.with_added_extension(os::random_hex(4)?);
        fs::rename(&self.path, &aside)
            .context(format!("cannot move {}", self.path.display()))
            .hint(files::SPACE_HINT)?;
        machine.emit(Event::Warning(format!(
            "the input, output or options have changed since a batch for this output was sent: its results stay in {} on {}",
            aside.display(),
            os::hostname())));
        Ok(())
    }

    pub async fn write(
        &self,
        file: &str,
        contents: &mut (impl AsyncBufRead + Unpin),
    ) -> Result<()> {
        let path = self.path.join(file);
        path.parent().map(files::private_folder).transpose()?;
        let copy = async {
            let mut options = tokio::fs::File::options();
            let mut file = options
                .write(true)
                .create(true)
                .truncate(true)
                .mode(files::PRIVATE)
                .open(&path)
                .await?;
            tokio::io::copy_buf(contents, &mut file).await?;
            file.flush().await?;
            file.sync_all().await
        };
        copy.await
            .context(format!(
                "cannot write {} on {}",
                path.display(),
                os::hostname()
            ))
            .hint(files::SPACE_HINT)
    }

    /// Returns a file's length, and that many of its bytes.
    pub fn open(&self, file: &str) -> Result<(u64, impl AsyncBufRead + Unpin + use<>)> {
        let path = self.path.join(file);
        let (length, file) = fs::File::open(&path)
            .and_then(|file| Ok((file.metadata()?.len(), file)))
            .context(format!(
                "cannot read {} on {}",
                path.display(),
                os::hostname()
            ))
            .hint(format!(
                "to start again, remove {} there",
                self.path.display()
            ))?;
        Ok((
            length,
            BufReader::with_capacity(1 << 20, tokio::fs::File::from_std(file).take(length)),
        ))
    }

    /// Returns once its first job is queued.
    pub async fn start(&self, machine: &ThisMachine, order: &BatchOrder) -> Result<Snapshot> {
        files::private_folder(&self.path)?;
        fs::remove_file(self.path.join(PROGRESS)).ok();
        files::write_json(&self.path.join(ORDER), order, files::PRIVATE)?;
        let started = async {
            self.launch()
                .await?
                .wait_until_done(&machine.prompter, &*machine.listener)
                .await
        };
        // A short batch may be over before its job is seen in the queue.
        if let Err(error) = started.await
            && self.progress().outcome != Some(Ok(()))
        {
            self.remove()?;
            return Err(error);
        }
        machine.saved_snapshot(&self.name)
    }

    async fn launch(&self) -> Result<Daemon> {
        let runner = Daemon::launch(DaemonTask::RunBatch(self.name.clone()), Until::Queued).await?;
        files::write_json(
            &self.path.join(RUNNER),
            &Process::of(runner.pid()),
            files::PRIVATE,
        )
        .ok();
        Ok(runner)
    }

    /// Whether a runner on this node has yet to say how the batch has ended.
    fn is_runner_at_work(&self) -> bool {
        let runner = files::read_json::<Process>(&self.path.join(RUNNER))
            .ok()
            .flatten();
        runner.is_some_and(|runner| runner.liveness() == Liveness::Alive)
            && self.progress().outcome.is_none()
    }

    /// Whether it is still checking the input, and has yet to take its endpoint.
    async fn is_starting(&self) -> Result<bool> {
        Ok(self.is_runner_at_work()
            && !self
                .live_endpoint()
                .await?
                .is_some_and(|record| record.is_supervised()))
    }

    /// Sends its progress until it has ended, and returns the last. A runner that was killed is started again, and adopts its jobs.
    pub async fn follow(
        &self,
        machine: &ThisMachine,
        parts: &Parts<BatchProgress>,
    ) -> Result<BatchProgress> {
        let mut reported = Status::default();
        let mut restarts = 0;
        while self.is_starting().await? {
            tokio::time::sleep(CHECK_EVERY).await;
        }
        while let Some(record) = self.live_endpoint().await? {
            if record.status.state == State::Detached && self.progress().outcome.is_some() {
                // It was killed as it released its jobs.
                machine
                    .stop(vec![self.endpoint.clone()])
                    .await
                    .into_iter()
                    .try_for_each(|stopped| stopped.outcome)?;
                break;
            }
            if record.status.state == State::Detached {
                restarts += 1;
                if restarts > MAX_RESTARTS {
                    return Err(Error::new(
                        "the batch's process on the login node keeps being killed",
                    )
                    .with_hint(
                        "the site may not allow it: ask its support, or leave out --unattended",
                    ));
                }
                self.launch()
                    .await?
                    .wait_until_started(&machine.prompter, &*machine.listener)
                    .await?;
                continue;
            }
            machine.emit_differences(&reported, &record.status);
            reported = record.status;
            parts.send(self.progress());
            tokio::time::sleep(CHECK_EVERY).await;
        }
        let ended_at = Instant::now();
        while self.is_runner_at_work()
            || (self.progress().outcome.is_none() && ended_at.elapsed() < LAST_WORDS_TIMEOUT)
        {
            tokio::time::sleep(CHECK_EVERY).await;
        }
        Ok(self.progress())
    }

    pub fn remove(&self) -> Result<()> {
        if !self.path.exists() {
            return Ok(());
        }
        fs::remove_dir_all(&self.path)
            .context(format!(
                "cannot remove {} on {}",
                self.path.display(),
                os::hostname()
            ))
            .hint(files::SPACE_HINT)
    }
}
