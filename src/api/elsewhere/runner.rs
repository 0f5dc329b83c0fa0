//! An unattended batch on the login node: its folder, and the process that runs it.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use super::answer::Parts;
use super::protocol::{Reply, lost};
use crate::api::background::Task;
use crate::api::batch::{Batch, OpenBatch};
use crate::api::client::Client;
use crate::api::detach::{Background, Until};
use crate::api::endpoint::Endpoint;
use crate::batch::output::Counts;
use crate::batch::questions::Portable;
use crate::config::Home;
use crate::error::{Context, Error, Hint, Result};
use crate::os::process::{Liveness, Process};
use crate::os::sockets::{self, Stream};
use crate::os::{self, files};
use crate::supervisor::{Assignment, EndpointDir, Record, Snapshot, detached};
use crate::types;
use crate::types::status::{Event, State, Status};

const ORDER: &str = "order.json";
const PROGRESS: &str = "progress.json";
const RUNNER: &str = "runner.json";
const SAVE_EVERY: Duration = Duration::from_secs(2);
const CHECK_EVERY: Duration = Duration::from_millis(500);
/// For a runner to write its last after its endpoint has ended.
const LAST_WORDS_TIMEOUT: Duration = Duration::from_secs(5);
/// A site that keeps killing the runner means it.
const MAX_RESTARTS: u32 = 3;

/// What is to be run. Its files are named from the batch's folder.
#[derive(Serialize, Deserialize)]
pub(in crate::api) struct Order {
    pub assignment: Assignment,
    pub fingerprint: String,
    pub input: String,
    pub output: String,
    pub limit: Option<u64>,
    pub model: Option<String>,
    pub questions: Option<Portable>,
    /// Whether earlier failures were left out of the results that came with it.
    #[serde(default)]
    pub is_retry: bool,
}

/// What a login node has under a batch's name.
#[derive(Serialize, Deserialize)]
pub(super) enum Holding {
    Nothing,
    Same {
        is_retry: bool,
    },
    /// One that has ended, with another input or other questions.
    Other,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Progress {
    counts: Counts,
    tokens: u64,
    gpu_seconds: u64,
    /// Set once the runner has finished.
    pub outcome: Option<Result<()>>,
    /// Set in the last that is sent.
    pub endpoint: Option<Snapshot>,
}

pub(super) struct BatchFolder {
    name: String,
    path: PathBuf,
}

pub(in crate::api) struct Runner {
    folder: BatchFolder,
    batch: OpenBatch,
    pub assignment: Assignment,
}

impl Progress {
    fn of(counts: Counts) -> Self {
        Self {
            counts,
            tokens: counts.tokens,
            gpu_seconds: counts.gpu_seconds,
            ..Self::default()
        }
    }

    pub fn counts(&self) -> Counts {
        Counts {
            tokens: self.tokens,
            gpu_seconds: self.gpu_seconds,
            ..self.counts
        }
    }
}

impl BatchFolder {
    pub fn of(home: &Home, name: &str) -> Result<Self> {
        let name = types::checked_name(name.into())?;
        Ok(Self {
            path: home.state.join("batches").join(&name),
            name,
        })
    }

    fn order(&self) -> Result<Option<Order>> {
        files::read_json(&self.path.join(ORDER)).hint(format!(
            "on the login node, move {} away",
            self.path.display()
        ))
    }

    fn progress(&self) -> Progress {
        files::read_json(&self.path.join(PROGRESS))
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    fn save_progress(&self, progress: &Progress) {
        files::write_json(&self.path.join(PROGRESS), progress, files::PRIVATE).ok();
    }

    async fn endpoint(&self, client: &Client) -> Result<Option<Record>> {
        let folder = EndpointDir::of(&client.home, &self.name)?;
        folder.settle().await;
        match folder.read()? {
            Some(record) => Ok(Some(detached::refresh(&folder, record).await)),
            None => Ok(None),
        }
    }

    pub async fn holds(&self, client: &Client, wanted: &Order) -> Result<Holding> {
        let Some(order) = self.order()? else {
            return Ok(Holding::Nothing);
        };
        let running = self
            .endpoint(client)
            .await?
            .filter(|record| !record.has_ended());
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

    pub fn set_aside(&self, client: &Client) -> Result<()> {
        let aside = self.path.with_added_extension(os::random_hex(4)?);
        fs::rename(&self.path, &aside)
            .context(format!("cannot move {}", self.path.display()))
            .hint(files::SPACE_HINT)?;
        client.tell(Event::Warning(format!(
            "the input, output or options have changed since a batch for this output was sent: its results stay in {} on {}",
            aside.display(),
            os::hostname())));
        Ok(())
    }

    pub async fn take_in(
        &self,
        file: &str,
        length: u64,
        mut stream: BufReader<Stream>,
    ) -> Result<()> {
        let path = self.path.join(file);
        let mut contents = (&mut stream).take(length);
        let write = async {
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
                tokio::io::copy_buf(&mut contents, &mut file).await?;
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
        };
        let written = write.await;
        // The sender reads no answer until it has sent all.
        tokio::io::copy_buf(&mut contents, &mut tokio::io::sink())
            .await
            .map_err(lost)?;
        sockets::send(&mut stream, &Reply::Done(written.map(|()| json!(null))))
            .await
            .map_err(lost)
    }

    pub async fn hand_out(&self, file: &str, mut stream: BufReader<Stream>) -> Result<()> {
        let path = self.path.join(file);
        let opened = fs::File::open(&path)
            .and_then(|file| Ok((file.metadata()?.len(), file)))
            .context(format!(
                "cannot read {} on {}",
                path.display(),
                os::hostname()
            ))
            .hint(format!(
                "to start again, remove {} there",
                self.path.display()
            ));
        let length = opened
            .as_ref()
            .map(|(length, _)| json!(length))
            .map_err(Clone::clone);
        sockets::send(&mut stream, &Reply::Done(length))
            .await
            .map_err(lost)?;
        let (length, file) = opened?;
        let mut contents =
            BufReader::with_capacity(1 << 20, tokio::fs::File::from_std(file).take(length));
        tokio::io::copy_buf(&mut contents, &mut stream)
            .await
            .map_err(lost)?;
        // It stays until the other side has it all, and leaves.
        stream.read_u8().await.ok();
        Ok(())
    }

    /// Returns once its first job is queued.
    pub async fn start(&self, client: &Client, order: &Order) -> Result<Snapshot> {
        files::write_json(&self.path.join(ORDER), order, files::PRIVATE)?;
        let started = async {
            self.launch()
                .await?
                .receive_until_done(client, &client.prompter)
                .await
        };
        // A short batch may be over by the time that it is heard of.
        if let Err(error) = started.await
            && self.progress().outcome != Some(Ok(()))
        {
            self.remove()?;
            return Err(error);
        }
        client.snapshot(&self.name)
    }

    async fn launch(&self) -> Result<Background> {
        let runner = Background::launch(
            Task::Batch {
                name: self.name.clone(),
            },
            Until::Queued,
        )
        .await?;
        files::write_json(
            &self.path.join(RUNNER),
            &Process::of(runner.pid()),
            files::PRIVATE,
        )
        .ok();
        Ok(runner)
    }

    /// Whether a runner on this node is still checking the input, and has yet to take its endpoint.
    async fn is_starting(&self, client: &Client) -> Result<bool> {
        let runner = files::read_json::<Process>(&self.path.join(RUNNER))
            .ok()
            .flatten();
        Ok(
            runner.is_some_and(|runner| runner.liveness() == Liveness::Alive)
                && self.progress().outcome.is_none()
                && !self
                    .endpoint(client)
                    .await?
                    .is_some_and(|record| record.is_supervised()),
        )
    }

    /// Tells of its progress until it has ended. A runner that was killed is started again, and adopts its jobs.
    pub async fn follow(&self, client: &Client, parts: &Parts) -> Result<()> {
        let mut told = Status::default();
        let mut restarts = 0;
        while self.is_starting(client).await? {
            tokio::time::sleep(CHECK_EVERY).await;
        }
        while let Some(record) = self
            .endpoint(client)
            .await?
            .filter(|record| !record.has_ended())
        {
            if record.status.state == State::Detached && self.progress().outcome.is_some() {
                // It was killed as it released its jobs.
                client.stop(&self.name).await?;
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
                    .receive_until_started(client, &client.prompter)
                    .await?;
                continue;
            }
            client.tell_differences(&told, &record.status);
            told = record.status;
            parts.send(self.progress());
            tokio::time::sleep(CHECK_EVERY).await;
        }
        let ended_at = Instant::now();
        while self.progress().outcome.is_none() && ended_at.elapsed() < LAST_WORDS_TIMEOUT {
            tokio::time::sleep(CHECK_EVERY).await;
        }
        parts.send(Progress {
            endpoint: client.snapshot(&self.name).ok(),
            ..self.progress()
        });
        Ok(())
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_dir_all(&self.path)
            .context(format!(
                "cannot remove {} on {}",
                self.path.display(),
                os::hostname()
            ))
            .hint(files::SPACE_HINT)
    }
}

impl Runner {
    pub fn open(client: &Client, name: &str) -> Result<Self> {
        let folder = BatchFolder::of(&client.home, name)?;
        let order = folder
            .order()?
            .context("the batch has vanished")
            .hint("run the command again")?;
        let Assignment::Serve { desired, .. } = &order.assignment else {
            return Err(Error::new("the batch names no models"));
        };
        let batch = Batch {
            limit: order.limit,
            model: order.model,
            questions: order.questions.map(|questions| questions.0),
            ..Batch::new(
                folder.path.join(order.input),
                folder.path.join(order.output),
            )
        };
        Ok(Self {
            batch: client.open_batch_with(&batch, desired)?,
            folder,
            assignment: order.assignment,
        })
    }

    /// Gets the results, and then has the endpoint end.
    pub async fn run(mut self, endpoint: &Endpoint) {
        let saved_at = Cell::new(Instant::now());
        let save = |counts| {
            if saved_at.get().elapsed() >= SAVE_EVERY {
                saved_at.set(Instant::now());
                self.folder.save_progress(&Progress::of(counts));
            }
        };
        self.folder
            .save_progress(&Progress::of(self.batch.counts()));
        let ran = self.batch.run_on(endpoint, save).await;
        let outcome = Some(self.batch.sync().and(ran));
        self.folder.save_progress(&Progress {
            outcome,
            ..Progress::of(self.batch.counts())
        });
        endpoint.stop();
    }
}
