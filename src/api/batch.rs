//! Getting an answer for each line of a file, from an endpoint of this process or of another.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::client::Client;
use super::endpoint::Endpoint;
use super::remote::RemoteEndpoint;
use super::spec::Spec;
use crate::batch::output::{Counts, Job, Output};
use crate::batch::{self, input};
use crate::config::DesiredState;
use crate::engine::Engine;
use crate::error::{Context, Error, Hint, Result};
use crate::text::counted;
use crate::types::status::Event;

/// In lines.
const LARGE_BATCH: u64 = 1000;
const RESUME_HINT: &str =
    "run the same command again, and it resumes; --for carries on across walltimes";

/// A JSONL file of requests, and the file that their results are added to. Running it again resumes it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Batch {
    input: PathBuf,
    output: PathBuf,
    retry_failed: bool,
}

/// A batch whose input has been checked, and whose output is locked and knows which lines are done.
pub struct OpenBatch {
    job: Job,
    output: Output,
}

impl Batch {
    /// The input's lines are in OpenAI's batch format, or plain ones with `prompt`, `messages` or `input`.
    pub fn new(input: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            input: input.into(),
            output: output.into(),
            retry_failed: false,
        }
    }

    /// Whether to ask again each line whose result is an error.
    pub fn retry_failed(self, retry_failed: bool) -> Self {
        Self {
            retry_failed,
            ..self
        }
    }

    /// The models that the input's lines name.
    ///
    /// # Errors
    ///
    /// If the input cannot be read, or a line names none.
    pub fn models(&self) -> Result<Vec<String>> {
        let mut names = BTreeSet::new();
        input::validate(&self.input, |item| {
            names.insert(
                item.model()
                    .context("it names no model")
                    .hint("give a MODEL, or --endpoint NAME")?,
            );
            Ok(())
        })?;
        Ok(names.into_iter().collect())
    }
}

impl Client {
    /// Runs a batch on an endpoint, which is left running. [`open_batch`](Self::open_batch) gives more control.
    ///
    /// # Errors
    ///
    /// If any line is left without a result. A line whose result is an error has one.
    pub async fn batch(&self, name: &str, batch: &Batch) -> Result<Counts> {
        let mut open = self.open_batch(name, batch)?;
        let ran = open.run_on_named(self, name, |_| {}).await;
        open.finish()?;
        ran.map(|()| open.counts())
    }

    /// Opens a batch for the models of a running endpoint.
    ///
    /// # Errors
    ///
    /// If a line is wrong, or the output holds results of another input or model.
    pub fn open_batch(&self, name: &str, batch: &Batch) -> Result<OpenBatch> {
        let record = self.folder(name)?.record()?;
        record.check_supervised()?;
        self.open_batch_with(batch, &record.desired)
    }

    /// Opens a batch for the models of an endpoint that has yet to be started, so that a mistake costs no GPU time.
    ///
    /// # Errors
    ///
    /// As for [`open_batch`](Self::open_batch), or if the spec is wrong.
    pub fn open_batch_for(&self, spec: &Spec, batch: &Batch) -> Result<OpenBatch> {
        self.open_batch_with(batch, &spec.resolve(&self.home)?.desired)
    }

    fn open_batch_with(&self, batch: &Batch, desired: &DesiredState) -> Result<OpenBatch> {
        let models = desired.models_for_batches();
        let Batch {
            input,
            output,
            retry_failed,
        } = batch.clone();
        let job = Job {
            input,
            results: output,
            errors: None,
            models,
            retry_failed,
        };
        let total = input::validate(&job.input, |item| {
            batch::model_of(&job.models, item).map(|_| ())
        })?;
        let output = Output::resume(&job, total)?;
        if output.unchecked() > 0 {
            self.tell(Event::Warning(format!(
                "an earlier release wrote {} in {}, which cannot be checked against the input: if its lines have \
                 changed or moved since, name another output file",
                counted(output.unchecked(), "result"),
                job.results.display()
            )));
        }
        if total.saturating_sub(output.counts.done()) >= LARGE_BATCH
            && desired.could_gain_throughput()
        {
            let engine = Engine::FOR_THROUGHPUT;
            self.tell(Event::Note(format!(
                "on a GPU, {} works on hundreds of requests at once, and may finish a batch this large much sooner: see --engine {engine}",
                engine.title()
            )));
        }
        Ok(OpenBatch { job, output })
    }
}

impl OpenBatch {
    /// How far it has come, with what earlier runs did.
    pub fn counts(&self) -> Counts {
        self.output.counts
    }

    /// Gets the missing results from an endpoint of this process. `progress` is called twice a second.
    ///
    /// # Errors
    ///
    /// If the output cannot be written, or the endpoint ends first.
    pub async fn run_on(&mut self, endpoint: &Endpoint, progress: impl Fn(Counts)) -> Result<()> {
        let is_complete = tokio::select! {
            biased;
            is_complete = batch::run(&self.job, &mut self.output, endpoint.gateway(), progress) => is_complete?,
            _ = endpoint.wait() => false,
        };
        if is_complete {
            return Ok(());
        }
        endpoint
            .wait()
            .await
            .map_err(|error| error.or_hint(RESUME_HINT))?;
        Err(self.unfinished(&endpoint.status().detail))
    }

    /// As [`run_on`](Self::run_on), from an endpoint that any process on this machine supervises.
    ///
    /// # Errors
    ///
    /// If the output cannot be written, or the endpoint ends first.
    pub async fn run_on_named(
        &mut self,
        client: &Client,
        name: &str,
        progress: impl Fn(Counts),
    ) -> Result<()> {
        let endpoint = RemoteEndpoint::in_folder(client.folder(name)?)?;
        if batch::run(&self.job, &mut self.output, &endpoint, progress).await? {
            return Ok(());
        }
        Err(self.unfinished(&endpoint.status().detail))
    }

    fn unfinished(&self, reason: &str) -> Error {
        let counts = self.counts();
        let missing = counts.total.saturating_sub(counts.done());
        Error::new(format!(
            "{missing} of {} lines have no result",
            counts.total
        ))
        .because(reason)
        .with_hint(RESUME_HINT)
    }

    /// Makes sure that the output holds, on the disk, every result that has been counted.
    ///
    /// # Errors
    ///
    /// If it cannot be written, or another program has changed it.
    pub fn finish(&self) -> Result<()> {
        self.output.finish()
    }
}

impl std::fmt::Debug for OpenBatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenBatch")
            .field("counts", &self.counts())
            .finish_non_exhaustive()
    }
}
