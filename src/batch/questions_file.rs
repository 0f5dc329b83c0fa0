//! Questions in files: a study in TOML, with a table for each question, and a JSON schema.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use super::questions::Questions;
use crate::error::{Error, Kind, Result};
use crate::text;

const EXAMPLE: &str = "give each question a table, such as [tone], with its `prompt` and any of `system`, `labels`, `schema`, `gold` and the sampling options";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Entry {
    prompt: Option<String>,
    #[serde(alias = "prompt_file")]
    prompt_file: Option<PathBuf>,
    messages: Option<String>,
    system: Option<String>,
    labels: Option<OneOrList>,
    /// A file's path, or the schema itself.
    schema: Option<Value>,
    gold: Option<String>,
    attach: Option<String>,
    temperature: Option<f64>,
    #[serde(alias = "top_p")]
    top_p: Option<f64>,
    #[serde(alias = "top_k")]
    top_k: Option<u32>,
    #[serde(alias = "max_tokens")]
    max_tokens: Option<std::num::NonZeroU32>,
    seed: Option<u32>,
    stop: Option<OneOrList>,
    #[serde(alias = "reasoning_effort")]
    reasoning_effort: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a text, or a list of texts")]
enum OneOrList {
    One(String),
    Texts(Vec<String>),
    Numbers(Vec<i64>),
}

impl OneOrList {
    fn into_list(self, split: impl FnOnce(String) -> Vec<String>) -> Vec<String> {
        match self {
            Self::One(text) => split(text),
            Self::Texts(texts) => texts,
            Self::Numbers(numbers) => numbers.iter().map(i64::to_string).collect(),
        }
    }
}

impl Questions {
    /// Reads a TOML file that has a table for each question, whose keys are the names of the command's flags. Also
    /// returns the files that it names, which lie relative to it.
    ///
    /// # Errors
    ///
    /// If a file cannot be read, or has a key that means nothing.
    pub fn from_file(path: &Path) -> Result<(Self, Vec<PathBuf>)> {
        let wrong = |problem: String| {
            Error::usage(format!("cannot use {}", path.display()))
                .because(problem)
                .with_hint(EXAMPLE)
        };
        let tables: toml::Table = text::read_file(path)?
            .parse()
            .map_err(|error: toml::de::Error| wrong(error.to_string()))?;
        if tables.is_empty() {
            return Err(wrong("it has no question".into()));
        }
        let mut questions = Self::default();
        let mut files = Vec::new();
        for (name, table) in tables {
            if !table.is_table() {
                return Err(wrong(format!("`{name}` stands outside any question")));
            }
            let entry: Entry = table
                .try_into()
                .map_err(|error: toml::de::Error| wrong(format!("in [{name}]: {error}")))?;
            let question = entry.read(path, &mut files);
            questions = questions.and(
                &name,
                question.map_err(|error| {
                    error.during(format!("cannot use [{name}] of {}", path.display()))
                })?,
            );
        }
        Ok((questions, files))
    }

    /// As [`prompt`](Self::prompt), from a file.
    ///
    /// # Errors
    ///
    /// If it cannot be read.
    pub fn prompt_file(path: &Path) -> Result<Self> {
        // An editor ends the file with a line break that nobody meant.
        Ok(Self::prompt(
            text::read_file(path)?.trim_end_matches(['\r', '\n']),
        ))
    }

    /// As [`schema`](Self::schema), from a file.
    ///
    /// # Errors
    ///
    /// If it cannot be read, or holds no JSON object.
    pub fn schema_file(self, path: &Path) -> Result<Self> {
        let schema: serde_json::Map<_, _> = serde_json::from_str(&text::read_file(path)?).map_err(|error| {
            let example = r#"a schema is such as {"type": "object", "properties": {"positive": {"type": "boolean"}}}"#;
            Error::usage(format!("{} is no JSON object", path.display())).because(error).with_hint(example)
        })?;
        Ok(self.schema(schema.into()))
    }

    /// As [`labels`](Self::labels), from a list with commas. Spaces around each are dropped.
    pub fn label_list(self, list: &str) -> Self {
        self.labels(split_labels(list.into()))
    }
}

fn split_labels(list: String) -> Vec<String> {
    list.split(',').map(|label| label.trim().into()).collect()
}

impl Entry {
    /// Adds the files that it names to `files`.
    fn read(self, study: &Path, files: &mut Vec<PathBuf>) -> Result<Questions> {
        let mut beside = |name: &Path| {
            let path = study.with_file_name("").join(name);
            files.push(path.clone());
            path
        };
        let mut questions = match (self.prompt, self.prompt_file, self.messages) {
            (Some(prompt), None, None) => Questions::prompt(prompt),
            (None, Some(file), None) => Questions::prompt_file(&beside(&file))?,
            (None, None, Some(column)) => Questions::messages(column),
            _ => {
                return Err(
                    Error::usage("it needs one of `prompt`, `prompt-file` and `messages`")
                        .with_hint(EXAMPLE),
                );
            }
        };
        questions = match self.schema {
            Some(Value::String(file)) => questions
                .schema_file(&beside(file.as_ref()))
                .map_err(|error| error.of_kind(Kind::Usage))?,
            Some(schema) => questions.schema(schema),
            None => questions,
        };
        questions.common.system = self.system;
        questions.common.gold = self.gold;
        questions.common.attach = self.attach;
        questions.common.labels = self.labels.map(|labels| labels.into_list(split_labels));
        if [self.temperature, self.top_p]
            .iter()
            .flatten()
            .any(|number| !number.is_finite())
        {
            return Err(Error::usage("its `temperature` or `top-p` is not a number")
                .with_hint("write one such as 0.7"));
        }
        let settings = [
            ("temperature", json!(self.temperature)),
            ("top_p", json!(self.top_p)),
            ("top_k", json!(self.top_k)),
            ("max_tokens", json!(self.max_tokens)),
            ("seed", json!(self.seed)),
            (
                "stop",
                json!(self.stop.map(|stop| stop.into_list(|one| vec![one]))),
            ),
            ("reasoning_effort", json!(self.reasoning_effort)),
        ];
        let given = settings.into_iter().filter(|(_, value)| !value.is_null());
        Ok(given.fold(questions, |questions, (name, value)| {
            questions.setting(name, value)
        }))
    }
}
