//! One question about a table's rows: the request that it makes of a row's cells, and the columns that its answer fills.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::cell_path::NeededCells;
use super::item::{CHAT, EMBEDDINGS, TRANSCRIPTIONS};
use super::properties;
use super::questions::{NamedQuestion, Question};
use super::row_id::ONLY_QUESTION;
use super::template::Template;
use crate::error::{Error, Result};
use crate::openai::{Fields, LABELS_ROUTE};
use crate::table::{Cell, Column, Format, Table, Type};
use crate::translate::Schema;

const EMPTY_ROW: &str = "the row's cells for the prompt are empty, so nothing was asked";
const NO_CHAT: &str = "the row's cell is no list of messages, each with a `role` and a `content`, so nothing was asked";
const HOLDS_FILE: &str =
    "the row's cell holds a file, which is not sent as text: name its column with --attach";
/// It has no factor in common with the range of seeds, so a row's samples never share one.
const SEED_STRIDE: u64 = 0x9E37_79B9;
const SEED_RANGE: u64 = 1 << 31;

pub(super) struct RowQuestion {
    pub name: String,
    pub asked: Question,
    prompt: BoundTemplate,
    /// Set if the system message names a column.
    system: Option<BoundTemplate>,
    pub schema: Option<Schema>,
    /// The schema's properties, whose columns come last.
    pub properties: Vec<String>,
    pub columns: Vec<Column>,
    /// Whether the output's columns have types, which may not hold every number.
    pub is_typed: bool,
    /// The position of the right answer among the table's needed cells.
    pub gold: Option<usize>,
    /// The same for the picture or the recording.
    pub attached: Option<usize>,
}

/// A template, and the position of each of its cells among the table's needed cells.
struct BoundTemplate {
    template: Template,
    cells: Vec<usize>,
}

impl BoundTemplate {
    fn new(template: Template, needed: &mut NeededCells<'_>) -> Result<Self> {
        let cells = template
            .columns
            .iter()
            .map(|name| needed.position(name))
            .collect::<Result<_>>()?;
        Ok(Self { template, cells })
    }

    fn fill(&self, row: &[Cell]) -> String {
        self.template.fill(self.cells.iter().map(|at| &row[*at]))
    }
}

impl Question {
    pub(super) fn template(&self) -> Result<Template> {
        match self.embed.as_ref().or(self.messages.as_ref()) {
            Some(column) => Ok(Template::of_column(column)),
            None => Template::parse(self.prompt.as_deref().unwrap_or_default()),
        }
    }

    fn check(&self, format: Format) -> Result<()> {
        let refuse = |problem: &str, hint: &str| Err(Error::usage(problem).with_hint(hint));
        if self.embed.is_some() && (format.is_delimited() || format == Format::Xlsx) {
            return refuse(
                "CSV, TSV and workbooks cannot hold vectors",
                "name an output that ends in .npy, .parquet or .jsonl",
            );
        }
        if self.embed.is_none() && format == Format::Npy {
            return refuse(
                "only vectors go into .npy",
                "give --embed COLUMN, or name another output",
            );
        }
        if self.embed.is_some() && self.attach.is_some() {
            return refuse("only text can be embedded", "leave out --attach");
        }
        let Some(labels) = &self.labels else {
            return Ok(());
        };
        if self.schema.is_some() || self.embed.is_some() {
            return refuse(
                "labels cannot go with a schema or with vectors",
                "ask them as separate questions, with --questions",
            );
        }
        if let Some(name) = self.settings.keys().find(|name| *name != "model") {
            return refuse(
                &format!("{name} means nothing for labels"),
                "leave it out: labels are read from the model's own probabilities, and no text is sampled",
            );
        }
        let distinct = BTreeSet::from_iter(labels.iter().filter(|label| !label.is_empty()));
        if labels.len() < 2 || distinct.len() < labels.len() {
            return refuse(
                "there must be two or more labels, all different and none empty",
                "list them with commas, as in --labels yes,no",
            );
        }
        Ok(())
    }
}

fn compile(schema: &Value) -> Result<Schema> {
    let refusal = |why: String| Error::usage("the schema is no JSON schema").because(why);
    if !properties::constrains(schema) {
        return Err(
            refusal("it has no `type` or `properties`, so any answer would pass".into()).with_hint(
                r#"write it as {"type": "object", "properties": {"score": {"type": "integer"}}}"#,
            ),
        );
    }
    Schema::compile(schema)
        .map_err(|why| refusal(why).with_hint("correct it; it may refer to no other file"))
}

/// `None` if the text is to be sent as it is. A column's name that is misspelt counts too, and is then refused.
fn system_template(text: &str, table: &Table) -> Option<Template> {
    let is_column = |name: &str| {
        let name = name.trim().to_lowercase();
        let typos = usize::from(name.len() >= 5);
        let is_alike = |column: &Column| {
            let column = column.name.trim().to_lowercase();
            let is_nested = name
                .strip_prefix(&column)
                .is_some_and(|keys| keys.starts_with('.'));
            is_nested || strsim::osa_distance(&column, &name) <= typos
        };
        !name.is_empty() && name.len() <= 200 && table.columns.iter().any(is_alike)
    };
    let template = Template::naming(text, is_column);
    (template != Template::naming(text, |_| false)).then_some(template)
}

impl RowQuestion {
    /// `has_own_name` is false for the only question, whose other columns do not start with its name.
    pub fn new(
        NamedQuestion { name, question }: NamedQuestion,
        has_own_name: bool,
        format: Format,
        needed: &mut NeededCells<'_>,
    ) -> Result<Self> {
        question.check(format)?;
        let system = question
            .system
            .as_deref()
            .and_then(|text| system_template(text, needed.table));
        let mut this = Self {
            prompt: BoundTemplate::new(question.template()?, needed)?,
            system: system
                .map(|template| BoundTemplate::new(template, needed))
                .transpose()?,
            schema: question.schema.as_ref().map(compile).transpose()?,
            gold: question
                .gold
                .as_ref()
                .map(|name| needed.position(name))
                .transpose()?,
            attached: question
                .attach
                .as_ref()
                .map(|name| needed.position(name))
                .transpose()?,
            properties: Vec::new(),
            columns: Vec::new(),
            is_typed: format == Format::Parquet,
            name,
            asked: question,
        };
        let has_attachments = this.attached.is_some() || needed.table.folder().is_some();
        if this.asked.transcribes && !has_attachments {
            return Err(Error::usage("--transcribe needs recordings")
                .with_hint("give a folder of them, or --attach the column that holds them"));
        }

        if this.used_cells().next().is_none() && !has_attachments {
            return Err(needed.names_no_column());
        }
        this.name_columns(has_own_name);
        if this.gold.is_some() && this.scored_column().is_none() {
            return Err(Error::usage("it is not clear what the gold column is to be compared with")
                .with_hint("use labels, a schema with one property, or a gold column that is named like one of its properties"));
        }
        Ok(this)
    }

    fn name_columns(&mut self, has_own_name: bool) {
        let mut columns = match &self.asked.labels {
            _ if self.embeds() => vec![Column::new("embedding", Type::Vector)],
            _ if self.asked.transcribes => vec![
                Column::new(ONLY_QUESTION, Type::Text),
                Column::new("segments", Type::Text),
            ],
            Some(labels) => {
                let of_labels = labels
                    .iter()
                    .map(|label| Column::new(format!("p_{label}"), Type::Number));
                [Column::new(ONLY_QUESTION, Type::Text)]
                    .into_iter()
                    .chain(of_labels)
                    .chain([Column::new("label_mass", Type::Number)])
                    .collect()
            }
            None => vec![
                Column::new(ONLY_QUESTION, Type::Text),
                Column::new("finish_reason", Type::Text),
            ],
        };
        columns.push(Column::new("error", Type::Text));
        for property in self.asked.schema.iter().flat_map(properties::columns) {
            self.properties.push(property.name.clone());
            columns.push(property);
        }
        if has_own_name {
            columns[0].name.clone_from(&self.name);
            for column in &mut columns[1..] {
                column.name = format!("{}_{}", self.name, column.name);
            }
        }
        self.columns = columns;
    }

    pub fn embeds(&self) -> bool {
        self.asked.embed.is_some()
    }

    pub fn max_tokens(&self) -> Option<u64> {
        self.asked.settings.get("max_tokens")?.as_u64()
    }

    pub fn url(&self) -> &'static str {
        match &self.asked.labels {
            _ if self.embeds() => EMBEDDINGS,
            _ if self.asked.transcribes => TRANSCRIPTIONS,
            Some(_) => LABELS_ROUTE,
            None => CHAT,
        }
    }

    /// The position among its columns of the one that is compared with the gold column and with other answers.
    pub fn scored_column(&self) -> Option<usize> {
        let first_property = self.columns.len() - self.properties.len();
        match self.properties.len() {
            _ if self.embeds() => None,
            0 => Some(0),
            1 => Some(first_property),
            _ => Some(
                first_property
                    + self
                        .properties
                        .iter()
                        .position(|name| Some(name) == self.asked.gold.as_ref())?,
            ),
        }
    }

    /// The positions of the cells that reach the model, once for each time that they do.
    pub fn used_cells(&self) -> impl Iterator<Item = usize> {
        self.system
            .iter()
            .chain([&self.prompt])
            .flat_map(|template| template.cells.iter().copied())
    }

    /// All the text that it sends for a row, in the order in which the model reads it.
    pub fn text(&self, row: &[Cell]) -> String {
        let schema = self.asked.schema.as_ref().map(Value::to_string);
        [self.system_text(row), Some(self.prompt.fill(row)), schema]
            .into_iter()
            .flatten()
            .collect()
    }

    fn system_text(&self, row: &[Cell]) -> Option<String> {
        self.system
            .as_ref()
            .map(|template| template.fill(row))
            .or(self.asked.system.clone())
    }

    /// Why a row is not asked, whatever is attached to it.
    pub fn misuse(&self, row: &[Cell]) -> Option<&'static str> {
        let holds_file = |at: usize| {
            let text = row[at].text();
            let text = text
                .strip_prefix(r#"{"bytes":"#)
                .map_or(text, |rest| rest.trim_start_matches([' ', '"']));
            text.starts_with("data:")
                && text
                    .split_inclusive(',')
                    .next()
                    .is_some_and(|head| head.ends_with(";base64,"))
        };
        self.used_cells().any(holds_file).then_some(HOLDS_FILE)
    }

    /// Why a row that has no attachment is not asked.
    pub fn refusal(&self, row: &[Cell]) -> Option<&'static str> {
        let subject = self
            .system
            .as_ref()
            .filter(|_| self.prompt.cells.is_empty())
            .unwrap_or(&self.prompt);
        if subject.cells.iter().all(|at| row[*at].is_empty()) {
            return Some(EMPTY_ROW);
        }
        self.asked
            .messages
            .as_ref()
            .and(self.turns(row).is_none().then_some(NO_CHAT))
    }

    fn turns(&self, row: &[Cell]) -> Option<Vec<Value>> {
        if self.asked.messages.is_none() {
            return Some(vec![
                json!({ "role": "user", "content": self.prompt.fill(row) }),
            ]);
        }
        let mut turns: Vec<serde_json::Map<_, _>> =
            serde_json::from_str(row[*self.prompt.cells.first()?].text()).ok()?;
        // In a typed table, every message has each key that any has.
        for turn in &mut turns {
            turn.retain(|key, value| key == "content" || !value.is_null());
        }
        let is_chat = !turns.is_empty()
            && turns
                .iter()
                .all(|turn| turn.get("role").is_some_and(Value::is_string));
        is_chat.then(|| turns.into_iter().map(Value::Object).collect())
    }

    /// `sample` counts from 1.
    pub fn body(&self, row: &[Cell], sample: u32) -> Fields {
        let mut body = Fields::default();
        if self.embeds() {
            body.set("input", &self.prompt.fill(row));
            body.set("encoding_format", &"base64");
        } else if !self.asked.transcribes {
            let system = self
                .system_text(row)
                .map(|text| json!({ "role": "system", "content": text }));
            body.set(
                "messages",
                &Vec::from_iter(
                    system
                        .into_iter()
                        .chain(self.turns(row).unwrap_or_default()),
                ),
            );
        }
        if let Some(labels) = &self.asked.labels {
            body.set("labels", labels);
        }
        if let Some(schema) = &self.asked.schema {
            body.set("response_format", &json!({ "type": "json_schema", "json_schema": { "name": "answer", "schema": schema } }));
        }
        for (name, value) in &self.asked.settings {
            body.set(name, value);
        }
        let is_sampled = body.get::<f64>("temperature") != Some(0.0);
        if let Some(seed) = body.get::<u64>("seed").filter(|_| sample > 1 && is_sampled) {
            body.set(
                "seed",
                &(seed.wrapping_add(u64::from(sample - 1) * SEED_STRIDE) % SEED_RANGE),
            );
        }
        body
    }
}
