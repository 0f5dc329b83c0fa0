//! Getting an answer for each line of a file, from an endpoint of this process or of another.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::client::Client;
use super::endpoint::Endpoint;
use super::remote::RemoteEndpoint;
use super::spec::Spec;
use crate::batch::assemble::Destination;
use crate::batch::input::Input;
use crate::batch::input_table::InputTable;
use crate::batch::output::{Counts, Job, Output};
use crate::batch::questions::Questions;
use crate::batch::watch::{InputWatch, Stamp};
use crate::batch::{self, input};
use crate::config::DesiredState;
use crate::engine::Engine;
use crate::error::{Context, Error, Hint, Result};
use crate::os::readers::Readers;
use crate::table::{Format, Table};
use crate::text::counted;
use crate::types::status::Event;

/// In lines.
const LARGE_BATCH: u64 = 1000;
pub(super) const RESUME_HINT: &str =
    "run the same command again, and it resumes; --for carries on across walltimes";

/// A file of requests or a table, and the file that gets the answers. Running it again resumes it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Batch {
    pub(super) input: PathBuf,
    pub(super) output: PathBuf,
    pub(super) retry_failed: bool,
    pub(super) limit: Option<u64>,
    pub(super) model: Option<String>,
    pub(super) questions: Option<Questions>,
    pub(super) other_sources: Vec<PathBuf>,
}

/// A batch whose input has been checked, and whose output is locked and knows which lines are done.
pub struct OpenBatch {
    pub(super) batch: Batch,
    /// Of the whole input, whatever the limit.
    pub(super) lines: u64,
    pub(super) job: Job,
    pub(super) output: Output,
    /// For a table.
    destination: Option<Destination>,
}

impl Batch {
    /// The input's lines are in OpenAI's batch format, or plain ones with `prompt`, `messages` or `input`.
    pub fn new(input: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            input: input.into(),
            output: output.into(),
            retry_failed: false,
            limit: None,
            model: None,
            questions: None,
            other_sources: Vec::new(),
        }
    }

    /// Names a file that the questions were read from. The output is no more readable than that, or than the input.
    pub fn also_made_from(mut self, path: impl Into<PathBuf>) -> Self {
        self.other_sources.push(path.into());
        self
    }

    pub(super) fn readers(&self) -> Readers {
        Readers::of(
            [&self.input, &self.output]
                .into_iter()
                .chain(&self.other_sources)
                .map(PathBuf::as_path),
        )
    }

    /// Takes the input for a table, and asks this of each row. The files' names give their formats.
    pub fn of_table(self, questions: Questions) -> Self {
        Self {
            questions: Some(questions),
            ..self
        }
    }

    /// Asks only the first lines or rows. A later run without a limit keeps their answers.
    pub fn limit(self, count: u64) -> Self {
        Self {
            limit: Some(count),
            ..self
        }
    }

    /// The model or adapter to ask for each row, and for each line that names none.
    pub fn model(self, name: impl Into<String>) -> Self {
        Self {
            model: Some(name.into()),
            ..self
        }
    }

    /// The `url` and `body` of the first request, once the whole input has been checked.
    ///
    /// # Errors
    ///
    /// If the input cannot be read, or lacks a column.
    pub fn first_request(&self) -> Result<serde_json::Value> {
        let mut first = None;
        input::validate(&self.open_input()?, |item| {
            first.get_or_insert_with(|| {
                let body: serde_json::Value =
                    serde_json::from_slice(&item.body.to_bytes()).unwrap_or_default();
                serde_json::json!({ "url": item.url, "body": body })
            });
            Ok(())
        })?;
        Ok(first.unwrap_or_default())
    }

    fn open_input(&self) -> Result<Input> {
        let real_path = |path: &std::path::Path| path.canonicalize().ok();
        if real_path(&self.output).is_some_and(|output| Some(output) == real_path(&self.input)) {
            return Err(Error::usage("the output is the input").with_hint("name another output"));
        }
        if let Some(mut questions) = self.questions.clone() {
            if let Some(name) = &self.model {
                questions = questions.setting("model", name.as_str());
            }
            return Ok(Input::Table(
                InputTable::open(&self.input, &self.output, &questions)?.into(),
            ));
        }
        let is_table = |path| {
            let is_named_text =
                std::path::Path::extension(path).is_some_and(|extension| extension == "txt");
            Format::of(path).is_ok_and(|format| format != Format::JsonLines) && !is_named_text
        };
        if is_table(&self.input) && !input::starts_like_json(&self.input) {
            let table = Table::open(&self.input, &Default::default(), &[])?;
            let hint = format!(
                "give --prompt 'Is this positive? {{COLUMN}}', or --embed COLUMN; its columns are {}",
                table.listed_columns()
            );
            return Err(Error::usage(format!(
                "{} is a table, and nothing is asked of its rows",
                self.input.display()
            ))
            .with_hint(hint));
        }
        if is_table(&self.output) && !input::starts_like_json(&self.output) {
            let problem = format!(
                "{} would be no table, but JSON lines",
                self.output.display()
            );
            return Err(Error::usage(problem)
                .with_hint("give --prompt to get a table, or name an output that ends in .jsonl"));
        }
        let input = Input::Lines {
            path: self.input.clone(),
            model: self.model.clone(),
        };
        input.check_readable().map(|()| input)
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
        input::validate(&self.open_input()?, |item| {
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
        self.check_not_sent(&batch.output)?;
        let contact = self.contact(name)?;
        let mut open = self.open_batch_with(batch, &contact.desired)?;
        open.check_served_weights(&contact.status)?;
        Ok(open)
    }

    /// Opens a batch for the models of an endpoint that has yet to be started, so that a mistake costs no GPU time.
    ///
    /// # Errors
    ///
    /// As for [`open_batch`](Self::open_batch), or if the spec is wrong.
    pub fn open_batch_for(&self, spec: &Spec, batch: &Batch) -> Result<OpenBatch> {
        self.open_batch_with(batch, &spec.resolve(&self.home)?.desired)
    }

    pub(super) fn open_batch_with(
        &self,
        batch: &Batch,
        desired: &DesiredState,
    ) -> Result<OpenBatch> {
        let models = desired.models_for_batches();
        let destination = batch
            .questions
            .as_ref()
            .map(|_| Destination(batch.output.clone()));
        let opened = Stamp::of(&batch.input);
        let job = Job {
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
            self.tell(Event::Note(note.clone()));
        }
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
        if output.counts.total.saturating_sub(output.counts.done()) >= LARGE_BATCH
            && desired.could_gain_throughput()
        {
            let engine = Engine::FOR_THROUGHPUT;
            self.tell(Event::Note(format!(
                "on a GPU, {} works on hundreds of requests at once, and may finish a batch this large much sooner: see --engine {engine}",
                engine.title()
            )));
        }
        Ok(OpenBatch {
            batch: batch.clone(),
            lines: total,
            job,
            output,
            destination,
        })
    }
}

impl OpenBatch {
    /// How far it has come, with what earlier runs did.
    pub fn counts(&self) -> Counts {
        self.output.counts
    }

    /// Why the first of the lines that have failed in this run did so.
    pub fn first_error(&self) -> Option<&str> {
        self.output.first_error.as_deref()
    }

    /// Gets the missing results from an endpoint of this process. `progress` is called twice a second.
    ///
    /// # Errors
    ///
    /// If the output cannot be written, or the endpoint ends first.
    pub async fn run_on(&mut self, endpoint: &Endpoint, progress: impl Fn(Counts)) -> Result<()> {
        let server = endpoint.batch_server();
        let is_complete = tokio::select! {
            biased;
            is_complete = batch::run(&self.job, &mut self.output, &server, progress) => is_complete?,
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

    /// As [`run_on`](Self::run_on), from an endpoint that any process supervises, if it has a port on this machine.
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
        let endpoint = RemoteEndpoint::named(client, name)?;
        if batch::run(&self.job, &mut self.output, &endpoint, progress).await? {
            return Ok(());
        }
        Err(self.unfinished(&endpoint.status().detail))
    }

    pub(super) fn models(&self) -> &[batch::Model] {
        &self.job.models
    }

    /// For results that have been replaced.
    pub(super) fn reopen(&mut self, retry_failed: bool) -> Result<()> {
        self.job.retry_failed = retry_failed;
        self.output.unlock();
        self.output = Output::resume(&self.job, self.lines)?;
        Ok(())
    }

    pub(super) fn remove_empty_results(&self) {
        if std::fs::symlink_metadata(self.results_path())
            .is_ok_and(|file| file.is_file() && file.len() == 0)
        {
            std::fs::remove_file(self.results_path()).ok();
        }
    }

    /// Makes sure that every result that has been counted is on the disk.
    pub(super) fn sync(&self) -> Result<()> {
        self.output.finish()
    }

    pub(super) fn unfinished(&self, reason: &str) -> Error {
        let counts = self.counts();
        let missing = counts.total.saturating_sub(counts.done());
        Error::new(format!(
            "{missing} of {} lines have no result",
            counts.total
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
