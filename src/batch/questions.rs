//! What to ask of each row of a table.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::table::ReadOptions;

/// What a [`Batch`](crate::Batch) asks of each row of a table.
#[derive(Clone, Debug, Default, Serialize)]
#[must_use]
pub struct Questions {
    pub(super) prompt: Option<String>,
    pub(super) embed: Option<String>,
    pub(super) system: Option<String>,
    pub(super) schema: Option<Value>,
    pub(super) settings: Map<String, Value>,
    #[serde(skip)]
    pub(super) reading: ReadOptions,
    #[serde(skip)]
    pub(super) allows_formulas: bool,
}

/// All of them, for another machine. By themselves they are written without what changes no answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Portable(#[serde(with = "AllFields")] pub Questions);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Questions")]
struct AllFields {
    prompt: Option<String>,
    embed: Option<String>,
    system: Option<String>,
    schema: Option<Value>,
    settings: Map<String, Value>,
    reading: ReadOptions,
    allows_formulas: bool,
}

impl Questions {
    /// `{column}` is replaced from each row, and `{{` is a brace.
    pub fn prompt(template: impl Into<String>) -> Self {
        Self {
            prompt: Some(template.into()),
            ..Self::default()
        }
    }

    /// Asks for a vector for this column's text.
    pub fn embed(column: impl Into<String>) -> Self {
        Self {
            embed: Some(column.into()),
            ..Self::default()
        }
    }

    /// The system message.
    pub fn system(mut self, text: impl Into<String>) -> Self {
        self.system = Some(text.into());
        self
    }

    /// A JSON schema that each answer is held to and checked against. Its properties become columns.
    pub fn schema(mut self, schema: Value) -> Self {
        self.schema = Some(super::properties::unwrapped(&schema).clone());
        self
    }

    /// A field of each request, such as `temperature` or `model`.
    pub fn setting(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.settings.insert(name.into(), value.into());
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
