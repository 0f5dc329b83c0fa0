//! Sending an unattended batch to the login node, and fetching its results.

use std::path::Path;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use super::batch_order::{BatchOrder, Holding};
use super::calls::{
    FindBatch, FollowBatch, GetBatchFile, GetStatus, PutBatchFile, RemoveBatch, SetBatchAside,
    StartBatch,
};
use super::handle::{Control, Route};
use super::sent_note::SentNote;
use crate::batch::output::{BatchJob, BatchOutput};
use crate::batch::questions::Portable;
use crate::batch::{Batch, BatchCounts, OpenBatch, RESUME_HINT};
use crate::error::{Context, Error, Hint, Result};
use crate::os::draft::Draft;
use crate::os::files;
use crate::os::readers::Readers;
use crate::registry::{Pointer, Snapshot};
use crate::rpc::Received;
use crate::store::Digest;
use crate::supervisor::Assignment;
use crate::types::status::Event;

const FETCH_HINT: &str =
    "they stay on the login node: check this folder's free space, and run the command again";

/// How far one call has taken an unattended batch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unattended {
    /// It has been sent, and runs by itself. The same call later waits for it, and fetches its results.
    Sent {
        /// The name of its endpoint.
        endpoint: String,
    },
    /// Every line's result is now on this machine.
    Fetched,
}

struct BatchTransfer<'a> {
    control: &'a Control,
    open: &'a mut OpenBatch,
    assignment: Assignment,
    note: SentNote,
}

impl Control {
    /// Fetches whatever results the login node has, and sends it the batch if any are then missing.
    pub async fn send_or_fetch(
        &self,
        open: &mut OpenBatch,
        assignment: Assignment,
        progress: impl Fn(BatchCounts),
    ) -> Result<Unattended> {
        let note = SentNote::for_output(&self.machines.here.home, &open.batch.output);
        let outcome = BatchTransfer {
            control: self,
            open,
            assignment,
            note,
        }
        .run(progress)
        .await;
        // An empty output would look like a batch that has finished.
        if open.counts().done() == 0 {
            open.remove_empty_results();
        }
        outcome
    }
}

/// Files keep their names there, since those give their formats.
fn named_there(folder: &str, path: &Path) -> String {
    format!("{folder}/{}", files::name(path))
}

impl BatchTransfer<'_> {
    fn name(&self) -> String {
        self.control.name.clone()
    }

    fn results_there(&self) -> String {
        named_there("out", self.open.results_path())
    }

    fn order(&self) -> Result<BatchOrder> {
        let Batch {
            input,
            output,
            limit,
            model,
            questions,
            retry_failed,
            ..
        } = self.open.batch.clone();
        let job = &self.open.job;
        let questions = questions.map(Portable);
        let models: Vec<_> = job
            .models
            .iter()
            .map(|model| [&model.name, &model.source])
            .collect();
        let files = [job.watch.digest, job.digest_of_answers()?];
        Ok(BatchOrder {
            fingerprint: Digest::of(json!([files, models, questions, limit, model]).to_string())
                .hex(),
            input: named_there("in", &input),
            output: named_there("out", &output),
            limit,
            model,
            questions,
            assignment: self.assignment.clone(),
            is_retry: retry_failed,
        })
    }

    async fn run(mut self, progress: impl Fn(BatchCounts)) -> Result<Unattended> {
        match self.control.call(FindBatch(self.order()?)).await? {
            Holding::Nothing => {}
            Holding::Other => self.salvage().await?,
            Holding::Same { is_retry } => {
                self.wait_and_fetch(progress).await?;
                // The failures of a retry are new, and stay.
                self.open
                    .reopen(self.open.batch.retry_failed && !is_retry)?;
            }
        }
        if self.open.missing() == 0 {
            return Ok(Unattended::Fetched);
        }

        let order = self.order()?;
        self.put(&self.open.batch.input, &order.input).await?;
        self.put(self.open.results_path(), &self.results_there())
            .await?;
        self.open.job.watch.check()?;
        self.start(order).await?;
        self.note.write(&self.control.name)?;
        Ok(Unattended::Sent {
            endpoint: self.name(),
        })
    }

    /// Keeps the results of a batch that has ended if they still answer the input, as after rows were added to it.
    async fn salvage(&mut self) -> Result<()> {
        let open = &*self.open;
        let has_more = |draft: &Draft| {
            let job = BatchJob {
                results: draft.path().into(),
                retry_failed: false,
                ..open.job.clone()
            };
            BatchOutput::resume(&job, open.lines)
                .is_ok_and(|theirs| theirs.counts.done() >= open.counts().done())
        };
        match self
            .get_results(open.job.readers)
            .await
            .ok()
            .filter(has_more)
        {
            Some(draft) => self.adopt(draft, self.open.batch.retry_failed).await,
            None => {
                self.note.remove();
                self.control.call(SetBatchAside(self.name())).await
            }
        }
    }

    /// It is an error if the batch ends with any line left without a result.
    async fn wait_and_fetch(&mut self, progress: impl Fn(BatchCounts)) -> Result<()> {
        let mut following = self.control.start(FollowBatch(self.name())).await?;
        let (last, endpoint) = loop {
            match following.receive(|event| self.control.emit(event)).await? {
                Received::Part(part) if part.counts().total > 0 => progress(part.counts()),
                Received::Part(_) => {}
                Received::Reply(end) => break end,
            }
        };
        if last.counts().total > 0 {
            progress(last.counts());
        }
        let mut detail = String::new();
        if let Some(snapshot) = endpoint {
            detail.clone_from(&snapshot.status.detail);
            self.update_pointer(snapshot);
        }

        let results = self
            .get_results(self.open.batch.readers().and(self.open.results_path()))
            .await?;
        self.adopt(results, false).await?;
        if self.open.missing() == 0 {
            return Ok(());
        }
        Err(match last.outcome {
            Some(Err(error)) => error.or_hint(RESUME_HINT),
            _ => self.open.unfinished(&detail),
        })
    }

    async fn adopt(&mut self, results: Draft, retry_failed: bool) -> Result<()> {
        let unwritable = format!("cannot write {}", self.open.results_path().display());
        results.persist().context(unwritable).hint(FETCH_HINT)?;
        self.open.reopen(retry_failed)?;
        self.note.remove();
        if let Err(error) = self.control.call(RemoveBatch(self.name())).await {
            self.control.emit(Event::Warning(format!("{error:#}")));
        }
        Ok(())
    }

    async fn put(&self, path: &Path, file: &str) -> Result<()> {
        let unreadable = format!("cannot read {}", path.display());
        let source = tokio::fs::File::open(path).await.context(&unreadable)?;
        let length = source.metadata().await.context(&unreadable)?.len();
        let mut putting = self
            .control
            .start(PutBatchFile {
                name: self.name(),
                file: file.into(),
                length,
            })
            .await?;
        let mut contents = BufReader::with_capacity(1 << 20, source.take(length));
        let sent = tokio::io::copy_buf(&mut contents, putting.stream()).await;
        if sent
            .context(format!("cannot send {}", path.display()))
            .hint("run the command again")?
            < length
        {
            return Err(
                Error::new(format!("{} changed while it was sent", path.display()))
                    .with_hint("run the command again"),
            );
        }
        putting.reply(drop).await
    }

    /// Returns the login node's results, ready to replace those here.
    async fn get_results(&self, readers: Readers) -> Result<Draft> {
        let path = self.open.results_path();
        let mut getting = self
            .control
            .start(GetBatchFile {
                name: self.name(),
                file: self.results_there(),
            })
            .await?;
        let length = getting.reply(drop).await?;
        let fetch = async {
            let draft = Draft::for_target(path, readers)?;
            let mut target = tokio::fs::File::from_std(draft.file.try_clone()?);
            if tokio::io::copy_buf(&mut getting.stream().take(length), &mut target).await? < length
            {
                return Err(std::io::ErrorKind::UnexpectedEof.into());
            }
            target.flush().await.map(|()| draft)
        };
        fetch
            .await
            .context(format!("cannot fetch the results into {}", path.display()))
            .hint(FETCH_HINT)
    }

    async fn start(&self, order: BatchOrder) -> Result<()> {
        let machines = &self.control.machines;
        if let (Route::LoginNode(pool), Assignment::Serve { desired, .. }) =
            (&self.control.route, &self.assignment)
        {
            // From here on the endpoint may exist, and `stop` must find it.
            machines
                .point_at(pool, Snapshot::of_new(desired))
                .await?
                .save()?;
        }
        let mut starting = self.control.start(StartBatch(order)).await?;
        let error = match starting.reply(|event| self.control.emit(event)).await {
            Ok(snapshot) => {
                self.update_pointer(snapshot);
                return Ok(());
            }
            Err(error) => error,
        };
        if !starting.is_broken() {
            match self.control.call(GetStatus(self.name())).await {
                Ok(snapshot) => self.update_pointer(snapshot),
                Err(_) => Pointer::forget(&machines.here.home, &self.control.name),
            }
        }
        Err(error)
    }

    fn update_pointer(&self, snapshot: Snapshot) {
        if let Ok(Some(mut pointer)) =
            Pointer::read(&self.control.machines.here.home, &self.control.name)
        {
            pointer.update(snapshot);
        }
    }
}
