//! What a batch is to do, as a program puts it together.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::advice;
use super::assemble::Destination;
use super::attachment::AttachmentFinder;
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
use crate::table::{self, Format, Listing, Table};
use crate::types::status::{Event, EventSink};

/// A file of requests or a table, and the file that gets the answers. Running it again resumes it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Batch {
    pub(crate) input: PathBuf,
    pub(crate) more_inputs: Vec<PathBuf>,
    pub(crate) paths_from: Option<PathBuf>,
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
            more_inputs: Vec::new(),
            paths_from: None,
            output: output.into(),
            retry_failed: false,
            limit: None,
            model: None,
            questions: None,
            other_sources: Vec::new(),
        }
    }

    /// One more shard of the input, or one more picture, PDF or recording.
    pub fn and_input(mut self, path: impl Into<PathBuf>) -> Self {
        self.more_inputs.push(path.into());
        self
    }

    /// The folder at which the paths in the input start, if that is not the input's own.
    pub fn paths_from(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            paths_from: Some(folder.into()),
            ..self
        }
    }

    /// Whether a name ends as that of a table, a picture, a PDF, a recording or a text does.
    pub fn is_input_name(name: &str) -> bool {
        table::is_data_name(name.as_ref())
    }

    fn listing(&self) -> Result<Listing> {
        Listing::of(
            &[std::slice::from_ref(&self.input), &self.more_inputs].concat(),
            &self.output,
        )
    }

    pub(crate) fn has_column(&self, name: &str) -> bool {
        let reading = self.questions.as_ref().map(|questions| &questions.reading);
        reading.is_some_and(|reading| {
            Table::open(&self.input, reading, &[name])
                .is_ok_and(|table| table.position(name).is_some())
        })
    }

    /// Refuses an input that cannot be sent to a login node.
    pub(crate) fn check_is_one_file(&self) -> Result<()> {
        let is_one_table = self.listing()?.shards() == std::slice::from_ref(&self.input);
        if is_one_table && !self.questions.as_ref().is_some_and(Questions::attaches) {
            return Ok(());
        }
        Err(Error::usage(
            "only an input of one file, without --attach, can be sent to the login node",
        )
        .with_hint("copy the files there, and name the input and the output as HOST:PATH"))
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

    /// The `url`, the `body` and any `attachment` of the first request, once the whole input has been checked.
    ///
    /// # Errors
    ///
    /// If the input cannot be read, lacks a column, or has no row that would be asked.
    pub fn first_request(&self) -> Result<serde_json::Value> {
        let (mut first, mut refusal) = (None, None);
        input::validate(&self.open_listed(self.listing()?, &[])?, |item, _| {
            match &item.refusal {
                Some(reason) => refusal = refusal.take().or_else(|| Some(reason.clone())),
                None if first.is_none() => {
                    let mut request = serde_json::json!({ "url": item.url, "body": item.body_to_send().to_value() });
                    if let Some(attachment) = &item.attachment {
                        request["attachment"] = attachment.describe().into();
                    }
                    first = Some(request);
                }
                None => {}
            }
            Ok(())
        })?;
        if let (None, Some(reason)) = (&first, refusal) {
            return Err(Error::usage("every row would fail")
                .because(reason)
                .with_hint("check the input, and the prompt"));
        }
        Ok(first.unwrap_or_default())
    }

    /// Checks the whole input, and that the output may be replaced. Nothing is written.
    pub(super) fn job_for(&self, models: Vec<BatchModel>, emit: EventSink<'_>) -> Result<BatchJob> {
        let listing = self.listing()?;
        if let Some(note) = listing.note() {
            emit(Event::Note(note));
        }
        let mut readers = listing
            .paths()
            .into_iter()
            .fold(self.readers(), Readers::and);
        let opened = listing
            .shards()
            .iter()
            .map(|path| Stamp::of(path))
            .collect();
        let input = self.open_listed(
            listing,
            &Vec::from_iter(models.iter().map(|model| model.name.clone())),
        )?;
        let watch = InputWatch::start(opened)?.into();
        let destination = Destination(self.output.clone());
        let results = if input.input_table().is_some() {
            destination.results()
        } else {
            destination.results_of_lines()?
        };
        if let Some(input_table) = input.input_table() {
            destination.check_replaceable()?;
            for note in input_table
                .notes
                .iter()
                .chain(&report::check_gold(input_table)?)
            {
                emit(Event::Note(note.clone()));
            }
        }
        // This finds every attachment too.
        let survey = Survey::of(&input, &models, self.limit, |_| Ok(()))?;
        if let Some(attachments) = input.attachments() {
            readers = attachments.narrow(readers);
        }
        Ok(BatchJob {
            name: crate::os::files::name(&self.output),
            survey: survey.into(),
            input,
            watch,
            readers,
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
    fn open_listed(&self, listing: Listing, served: &[String]) -> Result<BatchInput> {
        let attachments = AttachmentFinder::new(self.paths_from.as_deref(), listing.shards());
        let real_path = |path: &PathBuf| path.canonicalize().ok();
        if real_path(&self.output).is_some_and(|output| {
            listing
                .shards()
                .iter()
                .any(|input| real_path(input).as_ref() == Some(&output))
        }) {
            return Err(Error::usage("the output is the input").with_hint("name another output"));
        }
        if let Some(mut questions) = self.questions.clone() {
            if let Some(name) = &self.model {
                questions = questions.setting("model", name.as_str());
            }
            let table = InputTable::open(listing, attachments, &self.output, &questions, served)?;
            return Ok(BatchInput::Table(table.into()));
        }
        let Some(first) = listing.shards().first() else {
            return Err(Error::usage(format!(
                "nothing is asked of the files in {}",
                self.input.display()
            ))
            .with_hint("give --prompt 'Describe this.', --transcribe, or --embed text"));
        };
        let is_table = |path| {
            let is_named_text =
                std::path::Path::extension(path).is_some_and(|extension| extension == "txt");
            Format::of(path).is_ok_and(|format| format != Format::JsonLines) && !is_named_text
        };
        if is_table(first) && !lines::starts_like_json(first) {
            let table = Table::open(first, &Default::default(), &[])?;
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
            paths: listing.shards().to_vec(),
            model: self.model.clone(),
            attachments: Some(attachments.into()),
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
        input::validate(&self.open_listed(self.listing()?, &[])?, |item, _| {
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
