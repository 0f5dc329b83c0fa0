//! What to ask of each row of a table.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::row_id::ONLY_QUESTION;
use crate::table::ReadOptions;
use crate::types::status::Task;

/// What a [`Batch`](crate::Batch) asks of each row of a table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[must_use]
pub struct Questions {
    /// The only question; or, if there are `named` ones, what holds for each that does not say otherwise.
    #[serde(flatten)]
    pub(super) common: Question,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) named: Vec<NamedQuestion>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) samples: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) too_long: Option<TooLong>,
    pub(super) reading: ReadOptions,
    pub(super) allows_formulas: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Question {
    pub prompt: Option<String>,
    pub embed: Option<String>,
    pub system: Option<String>,
    pub schema: Option<Value>,
    pub settings: Map<String, Value>,
    /// The column that holds the chat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub messages: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gold: Option<String>,
    /// The column that holds a picture or a recording.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attach: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub transcribes: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct NamedQuestion {
    pub name: String,
    #[serde(flatten)]
    pub question: Question,
}

/// What to do with a row that leaves no room for its answer in the model's context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TooLong {
    /// Leave out the end of its longest cell.
    Cut,
    /// Ask about each piece of its longest cell. The output has a row for each.
    Split,
}

impl Question {
    /// With what it leaves unsaid taken from `common`. Labels take no schema and no sampling settings from there.
    fn over(mut self, common: &Self) -> Self {
        if self.prompt.is_none() && self.messages.is_none() {
            self.prompt.clone_from(&common.prompt);
            self.messages.clone_from(&common.messages);
        }
        if self.labels.is_none() && self.schema.is_none() {
            self.labels.clone_from(&common.labels);
            self.schema.clone_from(&common.schema);
        }
        self.system = self.system.or(common.system.clone());
        self.gold = self.gold.or(common.gold.clone());
        self.attach = self.attach.or(common.attach.clone());
        for (name, value) in &common.settings {
            if self.labels.is_none() || name == "model" {
                self.settings.entry(name).or_insert(value.clone());
            }
        }
        self
    }
}

impl Questions {
    /// `{column}` is replaced from each row, and `{{` is a brace.
    pub fn prompt(template: impl Into<String>) -> Self {
        Self::of(Question {
            prompt: Some(template.into()),
            ..Question::default()
        })
    }

    /// Asks for a vector for this column's text.
    pub fn embed(column: impl Into<String>) -> Self {
        Self::of(Question {
            embed: Some(column.into()),
            ..Question::default()
        })
    }

    /// Sends the chat that this column holds, as a list of messages.
    pub fn messages(column: impl Into<String>) -> Self {
        Self::of(Question {
            messages: Some(column.into()),
            ..Question::default()
        })
    }

    /// Asks for the text of each recording: of a folder, or in the column that is [attached](Self::attach).
    pub fn transcribe() -> Self {
        Self::of(Question {
            transcribes: true,
            ..Question::default()
        })
    }

    /// Sends the picture or the recording that this column holds, as a path from the table's folder or as bytes.
    pub fn attach(mut self, column: impl Into<String>) -> Self {
        self.common.attach = Some(column.into());
        self
    }

    /// The sheet of a workbook, by its name or its number from 1. Otherwise it is the first.
    pub fn sheet(mut self, name: impl Into<String>) -> Self {
        self.reading.sheet = Some(name.into());
        self
    }

    fn of(common: Question) -> Self {
        Self {
            common,
            ..Self::default()
        }
    }

    /// Adds one of several questions, whose answer is the column `name`. What is set on `self` holds for each of them
    /// that does not say otherwise.
    pub fn and(mut self, name: impl Into<String>, question: Self) -> Self {
        self.named.push(NamedQuestion {
            name: name.into(),
            question: question.common,
        });
        self
    }

    /// What a model must be made for, to answer them.
    pub(crate) fn task(&self) -> Task {
        if self.common.transcribes {
            Task::Transcription
        } else if self.common.embed.is_some() {
            Task::Embedding
        } else {
            Task::Chat
        }
    }

    pub(crate) fn attaches(&self) -> bool {
        self.each()
            .iter()
            .any(|named| named.question.attach.is_some())
    }

    pub(super) fn each(&self) -> Vec<NamedQuestion> {
        if self.named.is_empty() {
            return vec![NamedQuestion {
                name: ONLY_QUESTION.into(),
                question: self.common.clone(),
            }];
        }
        let complete = |named: &NamedQuestion| NamedQuestion {
            name: named.name.clone(),
            question: named.question.clone().over(&self.common),
        };
        self.named.iter().map(complete).collect()
    }

    /// The system message.
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.common.system = Some(text.into());
        self
    }

    /// A JSON schema that each answer is held to and checked against. Its properties become columns.
    pub fn schema(mut self, schema: Value) -> Self {
        self.common.schema = Some(super::properties::unwrapped(&schema));
        self
    }

    /// Asks for the model's probability of each of these as its answer, and has it write nothing.
    pub fn labels(mut self, labels: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.common.labels = Some(labels.into_iter().map(Into::into).collect());
        self
    }

    /// The column of right answers, against which the model's are scored.
    pub fn gold(mut self, column: impl Into<String>) -> Self {
        self.common.gold = Some(column.into());
        self
    }

    /// Asks for this many independent answers to each row. The output has a row for each.
    pub fn samples(mut self, count: u32) -> Self {
        self.samples = Some(count);
        self
    }

    /// Otherwise such a row gets an error.
    pub fn too_long(mut self, remedy: TooLong) -> Self {
        self.too_long = Some(remedy);
        self
    }

    /// A field of each request, such as `temperature` or `model`.
    pub fn setting(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.common.settings.insert(name.into(), value.into());
        self
    }

    /// The input's encoding, such as `windows-1252`, if it is not UTF-8 and has no byte order mark.
    pub fn encoding(mut self, label: impl Into<String>) -> Self {
        self.reading.encoding = Some(label.into());
        self
    }

    /// What separates the input's cells. Otherwise it is found from the header.
    pub fn delimiter(mut self, delimiter: char) -> Self {
        self.reading.delimiter = Some(delimiter);
        self
    }

    /// How many rows stand above the input's header, not counting empty lines. Otherwise the header is looked for.
    pub fn skip_rows(mut self, count: usize) -> Self {
        self.reading.skipped_rows = Some(count);
        self
    }

    /// Whether quotes in the input are plain text.
    pub fn ignore_quotes(mut self, ignores: bool) -> Self {
        self.reading.ignores_quotes = ignores;
        self
    }

    /// Whether a second column `text` is to be called `text.1`. Otherwise it is an error.
    pub fn rename_duplicates(mut self, renames: bool) -> Self {
        self.reading.renames_duplicates = renames;
        self
    }

    /// Whether answers go into CSV and TSV as they are, even those that a spreadsheet would run.
    pub fn allow_formulas(mut self, allows: bool) -> Self {
        self.allows_formulas = allows;
        self
    }
}
