//! A batch whose files are open: from checking its input to writing its table.

use std::sync::Mutex;

use super::assemble::Destination;
use super::counts::BatchCounts;
use super::job::BatchJob;
use super::model::BatchModel;
use super::output::BatchOutput;
use super::report::Score;
use super::run::run;
use super::source::AnswerSource;
use super::spec::Batch;
use super::summary::BatchSummary;
use crate::error::{Error, Result};
use crate::os::lock;
use crate::text::counted;
use crate::types::status::{Event, EventSink};

/// A batch whose input has been checked, and whose output is locked and knows which lines are done.
pub struct OpenBatch {
    pub(crate) batch: Batch,
    pub(crate) job: BatchJob,
    pub(crate) output: BatchOutput,
    /// Set once its table has been written.
    scores: Mutex<Vec<Score>>,
}

impl OpenBatch {
    pub(crate) fn open(
        batch: &Batch,
        models: Vec<BatchModel>,
        emit: EventSink<'_>,
    ) -> Result<Self> {
        let job = batch.job_for(models, emit)?;
        let output = BatchOutput::resume(&job)?;
        if let count @ 1.. = output.progress.former {
            emit(Event::Note(format!(
                "leaving out {} for files that have changed or gone",
                counted(count, "earlier result")
            )));
        }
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
            job,
            output,
            scores: Mutex::default(),
        })
    }

    /// All that there is to say of it. The scores are there after [`finish`](Self::finish).
    pub fn summary(&self) -> BatchSummary {
        BatchSummary {
            scores: lock(&self.scores).clone(),
            first_error: self.output.first_error.clone(),
            ..BatchSummary::of(&self.job, &self.output.progress)
        }
    }

    /// How far it has come, with what earlier runs did.
    pub fn counts(&self) -> BatchCounts {
        self.output.progress.counts
    }

    /// Why the first of the lines that have failed in this run did so.
    pub fn first_error(&self) -> Option<&str> {
        self.output.first_error.as_deref()
    }

    /// Begins a run. Returns the models that have requests left, in the order in which they were named.
    pub(crate) fn models_with_work(&mut self) -> Result<Vec<String>> {
        if self.output.earlier.len() < self.counts().done() {
            self.reopen(false)?;
        }
        Ok(self.summary().needs.models)
    }

    /// Gets these models' missing results. Returns `false` if the endpoint has ended first.
    pub(crate) async fn run(
        &mut self,
        server: &impl AnswerSource,
        models: &[String],
        progress: impl Fn(BatchCounts),
    ) -> Result<bool> {
        run(&self.job, &mut self.output, server, models, progress).await
    }

    /// The number of lines that have no result yet.
    pub(crate) fn missing(&self) -> u64 {
        self.counts().total.saturating_sub(self.counts().done())
    }

    /// For results that have been replaced.
    pub(crate) fn reopen(&mut self, retry_failed: bool) -> Result<()> {
        self.job.retry_failed = retry_failed;
        self.output.unlock();
        self.output = BatchOutput::resume(&self.job)?;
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
        self.summary().unfinished(reason)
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
        if self.missing() > 0 {
            return Ok(());
        }
        let destination = Destination(self.batch.output.clone());
        let Some(input_table) = self.job.input.input_table() else {
            return destination.compress_results(&self.job);
        };
        let rows = self
            .output
            .progress
            .last_item
            .div_ceil(input_table.items_in_row());
        *lock(&self.scores) = destination.write(&self.job, input_table, rows)?;
        Ok(())
    }
}

impl std::fmt::Debug for OpenBatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenBatch")
            .field("counts", &self.counts())
            .finish_non_exhaustive()
    }
}
