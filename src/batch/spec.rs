//! What a batch is to do, as a program puts it together.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::advice;
use super::assemble::Destination;
use super::input::{self, BatchInput};
use super::input_table::InputTable;
use super::job::BatchJob;
use super::lines;
use super::model::BatchModel;
use super::questions::Questions;
use super::report;
use super::resume::Resumption;
use super::summary::BatchSummary;
use super::survey::Survey;
use super::watch::{InputWatch, Stamp};
use crate::error::{Error, Result};
use crate::os::readers::Readers;
use crate::table::{Format, Table};
use crate::types::status::{Event, EventSink};

/// A file of requests or a table, and the file that gets the answers. Running it again resumes it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Batch {
    pub(crate) input: PathBuf,
    pub(crate) output: PathBuf,
    pub(crate) retry_failed: bool,
    pub(crate) limit: Option<u64>,
    pub(crate) model: Option<String>,
    pub(crate) questions: Option<Questions>,
    pub(crate) other_sources: Vec<PathBuf>,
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

    pub(crate) fn readers(&self) -> Readers {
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

    /// The model or adapter to ask for each row, and for each line that names none. Without it, each of an endpoint's
    /// models answers every row of a table.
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
        input::validate(&self.open_input(&[])?, |item, _| {
            first.get_or_insert_with(
                || serde_json::json!({ "url": item.url, "body": item.body.to_value() }),
            );
            Ok(())
        })?;
        Ok(first.unwrap_or_default())
    }

    /// Checks the whole input, and that the output may be replaced. Nothing is written.
    pub(super) fn job_for(&self, models: Vec<BatchModel>, emit: EventSink<'_>) -> Result<BatchJob> {
        let opened = Stamp::of(&self.input);
        let input = self.open_input(&Vec::from_iter(
            models.iter().map(|model| model.name.clone()),
        ))?;
        let watch = InputWatch::start(&self.input, opened)?.into();
        let mut results = self.output.clone();
        if let Some(input_table) = input.input_table() {
            let destination = Destination(self.output.clone());
            destination.check_replaceable()?;
            results = destination.results();
            for note in input_table
                .notes
                .iter()
                .chain(&report::check_gold(input_table)?)
            {
                emit(Event::Note(note.clone()));
            }
        }
        Ok(BatchJob {
            name: crate::os::files::name(&self.output),
            survey: Survey::of(&input, &models, self.limit, |_| Ok(()))?.into(),
            input,
            watch,
            readers: self.readers(),
            results,
            errors: None,
            models,
            retry_failed: self.retry_failed,
        })
    }

    /// What a run would find, and have to do. Earlier results are looked at only if the `models` are known.
    pub(crate) fn preview(
        &self,
        models: Vec<BatchModel>,
        emit: EventSink<'_>,
    ) -> Result<BatchSummary> {
        let mut job = self.job_for(models, emit)?;
        if job.models.is_empty() {
            job.results = PathBuf::new();
        }
        let advice = job
            .input
            .input_table()
            .map(advice::on_order)
            .transpose()?
            .flatten();
        Ok(BatchSummary {
            advice,
            ..BatchSummary::of(&job, &Resumption::read(&job)?.progress)
        })
    }

    /// `served` are the names of the endpoint's models, if those are known.
    fn open_input(&self, served: &[String]) -> Result<BatchInput> {
        let real_path = |path: &std::path::Path| path.canonicalize().ok();
        if real_path(&self.output).is_some_and(|output| Some(output) == real_path(&self.input)) {
            return Err(Error::usage("the output is the input").with_hint("name another output"));
        }
        if let Some(mut questions) = self.questions.clone() {
            if let Some(name) = &self.model {
                questions = questions.setting("model", name.as_str());
            }
            return Ok(BatchInput::Table(
                InputTable::open(&self.input, &self.output, &questions, served)?.into(),
            ));
        }
        let is_table = |path| {
            let is_named_text =
                std::path::Path::extension(path).is_some_and(|extension| extension == "txt");
            Format::of(path).is_ok_and(|format| format != Format::JsonLines) && !is_named_text
        };
        if is_table(&self.input) && !lines::starts_like_json(&self.input) {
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
        if is_table(&self.output) && !lines::starts_like_json(&self.output) {
            let problem = format!(
                "{} would be no table, but JSON lines",
                self.output.display()
            );
            return Err(Error::usage(problem)
                .with_hint("give --prompt to get a table, or name an output that ends in .jsonl"));
        }
        let input = BatchInput::Lines {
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

    /// The models that the input's lines name. It is empty if none names any.
    ///
    /// # Errors
    ///
    /// If the input cannot be read, or only some lines name one.
    pub fn models(&self) -> Result<Vec<String>> {
        let mut names = BTreeSet::new();
        input::validate(&self.open_input(&[])?, |item, _| {
            names.insert(item.model());
            if names.len() > 1 && names.contains(&None) {
                let error = Error::usage("some lines name a model, and some do not");
                return Err(error.with_hint("give a MODEL, or --endpoint NAME"));
            }
            Ok(())
        })?;
        Ok(names.into_iter().flatten().collect())
    }
}
