//! Sending an unattended batch to the login node, and fetching its results.

use std::path::Path;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::batch_order::{BatchOrder, Holding};
use super::calls::{FindBatch, GetBatchFile, RemoveBatch, SetBatchAside};
use super::handle::Control;
use super::sent_note::SentNote;
use crate::batch::{Batch, BatchCounts, OpenBatch, RESUME_HINT};
use crate::batch::{BatchJob, BatchOutput};
use crate::error::{Context, Hint, Result};
use crate::os::draft::Draft;
use crate::os::files;
use crate::os::readers::Readers;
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
pub(super) fn named_there(folder: &str, path: &Path) -> String {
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
            more_inputs: Vec::new(),
            stays_in_place: false,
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
        self.control
            .put_batch_file(&self.open.batch.input, &order.input)
            .await?;
        self.control
            .put_batch_file(self.open.results_path(), &self.results_there())
            .await?;
        self.open.job.watch.check()?;
        self.control.start_batch(order).await?;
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
            BatchOutput::resume(&job)
                .is_ok_and(|theirs| theirs.progress.counts.done() >= open.counts().done())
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
        let (last, detail) = self.control.follow_batch(progress).await?;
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
}
