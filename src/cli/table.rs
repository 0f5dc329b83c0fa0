//! The flags that make a batch's input a table.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use llmjob::{Questions, Result, TooLong};
use serde_json::{Value, json};

#[derive(Args)]
#[command(next_help_heading = "Tables", group(ArgGroup::new("asks")))]
pub(super) struct TableFlags {
    /// Ask this of each row. {column} is replaced from the row, and {{ is a brace
    #[arg(
        long,
        value_name = "TEMPLATE",
        group = "asks",
        allow_hyphen_values = true
    )]
    prompt: Option<String>,
    /// Read the prompt from a file
    #[arg(long, value_name = "FILE", group = "asks")]
    prompt_file: Option<PathBuf>,
    /// Get a vector for this column's text
    #[arg(long, value_name = "COLUMN", group = "asks")]
    embed: Option<String>,
    /// Send the chat that this column holds, as a list of messages
    #[arg(long, value_name = "COLUMN", group = "asks")]
    messages: Option<String>,
    /// Ask several questions: a TOML file with a table for each. Other flags hold where a question does not say
    #[arg(long, value_name = "FILE", group = "asks")]
    questions: Option<PathBuf>,
    /// Write down the speech in each recording: of a folder, or of the column that --attach names
    #[arg(long, group = "asks", conflicts_with_all = ["system", "schema", "labels", "too_long", "top_p", "top_k", "max_tokens", "stop", "reasoning_effort", "dimensions"])]
    transcribe: bool,
    /// The recordings' language, such as de [default: the engine's choice]
    #[arg(long, value_name = "CODE", conflicts_with_all = ["prompt", "prompt_file", "embed", "messages", "questions"], requires = "asks")]
    language: Option<String>,
    /// Send the picture or the recording that this column holds, as a path from the table's folder or as bytes
    #[arg(
        long,
        value_name = "COLUMN",
        requires = "asks",
        conflicts_with = "embed"
    )]
    attach: Option<String>,
    /// Give the model's probability of each of these as its answer, and write no text
    #[arg(long, value_name = "A,B", requires = "asks", conflicts_with_all = ["embed", "schema"], allow_hyphen_values = true)]
    labels: Vec<String>,
    /// Score the answers against this column: accuracy, macro-F1 and Cohen's kappa
    #[arg(
        long,
        value_name = "COLUMN",
        requires = "asks",
        conflicts_with = "embed"
    )]
    gold: Option<String>,
    /// Get N independent answers for each row, each in a row of its own
    #[arg(long, value_name = "N", requires = "asks", conflicts_with = "embed")]
    samples: Option<u32>,
    /// Cut a row's longest cell to fit the context, or split it into a row for each piece [default: the row fails]
    #[arg(long, value_name = "HOW", requires = "asks", value_parser = ["cut", "split"])]
    too_long: Option<String>,
    /// The system message. {column} is replaced where it names one
    #[arg(
        long,
        value_name = "TEXT",
        requires = "asks",
        conflicts_with = "embed",
        allow_hyphen_values = true
    )]
    system: Option<String>,
    /// Hold each answer to this JSON schema, check it, and make its properties columns
    #[arg(long, value_name = "FILE", requires = "asks", conflicts_with = "embed")]
    schema: Option<PathBuf>,
    /// 0 gives the likeliest answer [default: the model's]
    #[arg(long, value_name = "X", requires = "asks", conflicts_with = "embed", value_parser = finite)]
    temperature: Option<f64>,
    /// Sample from this share of the probability
    #[arg(long, value_name = "X", requires = "asks", conflicts_with = "embed", value_parser = finite)]
    top_p: Option<f64>,
    /// Sample from this many tokens
    #[arg(long, value_name = "N", requires = "asks", conflicts_with = "embed")]
    top_k: Option<u32>,
    /// The most tokens of each answer
    #[arg(long, value_name = "N", requires = "asks", conflicts_with = "embed", value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// The seed of each row's sampling
    #[arg(long, value_name = "N", requires = "asks", conflicts_with = "embed")]
    seed: Option<u32>,
    /// End an answer before this text
    #[arg(
        long,
        value_name = "TEXT",
        requires = "asks",
        conflicts_with = "embed",
        allow_hyphen_values = true
    )]
    stop: Vec<String>,
    /// How long a model that reasons may do so
    #[arg(long, value_name = "EFFORT", requires = "asks", conflicts_with = "embed", value_parser = ["none", "low", "medium", "high"])]
    reasoning_effort: Option<String>,
    /// Cut each vector to this many numbers
    #[arg(long, value_name = "N", requires = "embed", conflicts_with_all = ["prompt", "prompt_file", "messages", "questions"], value_parser = clap::value_parser!(u32).range(1..))]
    dimensions: Option<u32>,
    /// The input's encoding, such as windows-1252 [default: UTF-8, or what its byte order mark says]
    #[arg(long, value_name = "NAME", requires = "asks")]
    encoding: Option<String>,
    /// What separates the input's cells [default: the one of , ; | and tab that fits the header]
    #[arg(long, value_name = "CHAR", requires = "asks", value_parser = delimiter)]
    delimiter: Option<char>,
    /// The rows above the input's header, not counting empty lines [default: those that look like a title]
    #[arg(long, value_name = "N", requires = "asks")]
    skip_rows: Option<usize>,
    /// A workbook's sheet, by its name or its number [default: the first that is visible]
    #[arg(long, value_name = "NAME", requires = "asks")]
    sheet: Option<String>,
    /// Take quotes in the input for plain text
    #[arg(long, requires = "asks")]
    no_quotes: bool,
    /// Call a second column of one name NAME.1
    #[arg(long, requires = "asks")]
    rename_duplicates: bool,
    /// Write answers to CSV and TSV as they are, even those that a spreadsheet would run as a formula
    #[arg(long, requires = "asks")]
    allow_formulas: bool,
}

fn finite(text: &str) -> std::result::Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite());
    number.ok_or("it is not a number")
}

fn delimiter(text: &str) -> std::result::Result<char, &'static str> {
    match text {
        "tab" | "\\t" => Ok('\t'),
        _ => text.parse().map_err(|_| "it must be one character, or tab"),
    }
}

impl TableFlags {
    /// With the files that they are read from. `None` if the input is requests.
    pub fn questions(self) -> Result<Option<(Questions, Vec<PathBuf>)>> {
        let mut files = Vec::from_iter(
            [&self.prompt_file, &self.questions, &self.schema]
                .into_iter()
                .flatten()
                .cloned(),
        );
        let mut questions = if let Some(prompt) = self.prompt {
            Questions::prompt(prompt)
        } else if let Some(file) = self.prompt_file {
            Questions::prompt_file(&file)?
        } else if let Some(column) = self.embed {
            Questions::embed(column)
        } else if let Some(column) = self.messages {
            Questions::messages(column)
        } else if self.transcribe {
            Questions::transcribe()
        } else if let Some(file) = self.questions {
            let (questions, named_files) = Questions::from_file(&file)?;
            files.extend(named_files);
            questions
        } else {
            return Ok(None);
        };
        // Given several times, each is one label, which may then hold a comma.
        questions = match &self.labels[..] {
            [] => questions,
            [list] => questions.label_list(list),
            labels => questions.labels(labels),
        };
        if let Some(column) = self.attach {
            questions = questions.attach(column);
        }
        if let Some(name) = self.sheet {
            questions = questions.sheet(name);
        }
        if let Some(column) = self.gold {
            questions = questions.gold(column);
        }
        if let Some(count) = self.samples {
            questions = questions.samples(count);
        }
        if let Some(how) = self.too_long {
            questions = questions.too_long(if how == "cut" {
                TooLong::Cut
            } else {
                TooLong::Split
            });
        }
        if let Some(text) = self.system {
            questions = questions.system(text);
        }
        if let Some(count) = self.skip_rows {
            questions = questions.skip_rows(count);
        }
        if let Some(file) = self.schema {
            questions = questions.schema_file(&file)?;
        }
        if let Some(label) = self.encoding {
            questions = questions.encoding(label);
        }
        if let Some(delimiter) = self.delimiter {
            questions = questions.delimiter(delimiter);
        }
        let settings: [(&str, Value); 9] = [
            ("language", json!(self.language)),
            ("temperature", json!(self.temperature)),
            ("top_p", json!(self.top_p)),
            ("top_k", json!(self.top_k)),
            ("max_tokens", json!(self.max_tokens)),
            ("seed", json!(self.seed)),
            ("stop", json!(Some(self.stop).filter(|all| !all.is_empty()))),
            ("reasoning_effort", json!(self.reasoning_effort)),
            ("dimensions", json!(self.dimensions)),
        ];
        for (name, value) in settings.into_iter().filter(|(_, value)| !value.is_null()) {
            questions = questions.setting(name, value);
        }
        let questions = questions
            .ignore_quotes(self.no_quotes)
            .rename_duplicates(self.rename_duplicates)
            .allow_formulas(self.allow_formulas);
        Ok(Some((questions, files)))
    }
}
