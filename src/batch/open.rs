//! A batch whose files are open: from checking its input to writing its table.

use super::assemble::Destination;
use super::input;
use super::model::{BatchModel, model_of};
use super::output::{BatchCounts, BatchJob, BatchOutput};
use super::run::{AnswerSource, run};
use super::spec::Batch;
use super::watch::{InputWatch, Stamp};
use crate::error::{Error, Result};
use crate::text::counted;
use crate::types::status::{Event, EventSink};

pub(crate) const RESUME_HINT: &str =
    "run the same command again, and it resumes; --for carries on across walltimes";

/// A batch whose input has been checked, and whose output is locked and knows which lines are done.
pub struct OpenBatch {
    pub(crate) batch: Batch,
    /// Of the whole input, whatever the limit.
    pub(crate) lines: u64,
    pub(crate) job: BatchJob,
    pub(crate) output: BatchOutput,
    /// For a table.
    destination: Option<Destination>,
}

impl OpenBatch {
    pub(crate) fn open(
        batch: &Batch,
        models: Vec<BatchModel>,
        emit: EventSink<'_>,
    ) -> Result<Self> {
        let destination = batch
            .questions
            .as_ref()
            .map(|_| Destination(batch.output.clone()));
        let opened = Stamp::of(&batch.input);
        let job = BatchJob {
            input: batch.open_input()?,
            watch: InputWatch::start(&batch.input, opened)?.into(),
            readers: batch.readers(),
            limit: batch.limit,
            results: destination
                .as_ref()
                .map_or(batch.output.clone(), Destination::results),
            errors: None,
            models,
            retry_failed: batch.retry_failed,
        };
        if let Some(destination) = &destination {
            destination.check_replaceable()?;
        }
        for note in job
            .input
            .input_table()
            .into_iter()
            .flat_map(|input_table| &input_table.notes)
        {
            emit(Event::Note(note.clone()));
        }
        let total = input::validate(&job.input, |item| model_of(&job.models, item).map(|_| ()))?;
        let output = BatchOutput::resume(&job, total)?;
        if output.unchecked() > 0 {
            emit(Event::Warning(format!(
                "an earlier release wrote {} in {}, which cannot be checked against the input: if its lines have \
                 changed or moved since, name another output file",
                counted(output.unchecked(), "result"),
                job.results.display()
            )));
        }
        Ok(Self {
            batch: batch.clone(),
            lines: total,
            job,
            output,
            destination,
        })
    }
    /// How far it has come, with what earlier runs did.
    pub fn counts(&self) -> BatchCounts {
        self.output.counts
    }

    /// Why the first of the lines that have failed in this run did so.
    pub fn first_error(&self) -> Option<&str> {
        self.output.first_error.as_deref()
    }

    /// Gets the missing results. Returns `false` if the endpoint has ended first.
    pub(crate) async fn run(
        &mut self,
        server: &impl AnswerSource,
        progress: impl Fn(BatchCounts),
    ) -> Result<bool> {
        run(&self.job, &mut self.output, server, progress).await
    }

    /// The number of lines that have no result yet.
    pub(crate) fn missing(&self) -> u64 {
        self.counts().total.saturating_sub(self.counts().done())
    }

    /// For results that have been replaced.
    pub(crate) fn reopen(&mut self, retry_failed: bool) -> Result<()> {
        self.job.retry_failed = retry_failed;
        self.output.unlock();
        self.output = BatchOutput::resume(&self.job, self.lines)?;
        Ok(())
    }

    pub(crate) fn remove_empty_results(&self) {
        if std::fs::symlink_metadata(self.results_path())
            .is_ok_and(|file| file.is_file() && file.len() == 0)
        {
            std::fs::remove_file(self.results_path()).ok();
        }
    }

    /// Makes sure that every result that has been counted is on the disk.
    pub(crate) fn sync(&self) -> Result<()> {
        self.output.finish()
    }

    pub(crate) fn unfinished(&self, reason: &str) -> Error {
        Error::new(format!(
            "{} of {} lines have no result",
            self.missing(),
            self.counts().total
        ))
        .because(reason)
        .with_hint(RESUME_HINT)
    }

    /// The file that each result is added to as it comes: the output, or for a table one beside it.
    pub fn results_path(&self) -> &std::path::Path {
        &self.job.results
    }

    /// Makes sure that every result that has been counted is on the disk. If each row of a table has one, it writes the table.
    ///
    /// # Errors
    ///
    /// If it cannot be written, or another program has changed it.
    pub fn finish(&self) -> Result<()> {
        self.sync()?;
        self.job.watch.check()?;
        let counts = self.counts();
        match (&self.destination, self.job.input.input_table()) {
            (Some(destination), Some(input_table)) if counts.done() >= counts.total => {
                destination.write(&self.job, input_table, counts.total)
            }
            _ => Ok(()),
        }
    }
}

impl std::fmt::Debug for OpenBatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenBatch")
            .field("counts", &self.counts())
            .finish_non_exhaustive()
    }
}
