//! A table as a batch's input: a request for each row, and the columns that the answers will fill.

use std::path::Path;

use serde_json::{Value, json};

use super::item::{CHAT, EMBEDDINGS, Item};
use super::properties;
use super::questions::Questions;
use super::template::{BRACE_HINT, Template};
use crate::error::{Error, Result};
use crate::openai::Fields;
use crate::table::{Cell, Column, Format, Rows, Table, Type};
use crate::text::counted;
use crate::translate::Schema;

const PREFIX: &str = "llmjob_";
const EMPTY_ROW: &str = "the row's cells for the prompt are empty, so nothing was asked";

pub(crate) struct InputTable {
    pub(super) table: Table,
    pub(super) questions: Questions,
    /// Of the output.
    pub(super) format: Format,
    template: Template,
    /// Set if the system message names a column.
    system: Option<Template>,
    /// Of the template's columns, and then of the system message's.
    positions: Vec<usize>,
    pub(super) schema: Option<Schema>,
    /// The schema's properties.
    pub(super) properties: Vec<String>,
    /// The answer, why it ended, the error and the properties; or the vector and the error.
    pub(super) added: Vec<Column>,
    pub notes: Vec<String>,
}

pub(super) fn row_id(number: u64) -> String {
    format!("row-{number}")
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

impl InputTable {
    pub fn open(input: &Path, output: &Path, questions: &Questions) -> Result<Self> {
        let format = Format::of(output)?;
        check_output_format(format, questions)?;
        let template = match &questions.embed {
            Some(column) => Template::of_column(column),
            None => Template::parse(questions.prompt.as_deref().unwrap_or_default())?,
        };
        let needed: Vec<_> = template.columns.iter().map(String::as_str).collect();
        let table = Table::open(input, &questions.reading, &needed)?;
        let system = questions
            .system
            .as_deref()
            .and_then(|text| system_template(text, &table));
        let of_system = system
            .iter()
            .flat_map(|system| &system.columns)
            .map(String::as_str);
        let positions = find_columns(&table, &Vec::from_iter(needed.into_iter().chain(of_system)))?;
        table.check_has_text(&positions)?;
        table.check_writable_as(format)?;
        let mut input_table = Self {
            schema: questions.schema.as_ref().map(compile).transpose()?,
            questions: questions.clone(),
            table,
            format,
            template,
            system,
            positions,
            properties: Vec::new(),
            added: Vec::new(),
            notes: Vec::new(),
        };
        if let count @ 1.. = input_table.table.title_rows() {
            let rows = counted(count as u64, "row");
            input_table.notes.push(format!(
                "skipping {rows} above the header of {}",
                input.display()
            ));
        }
        if let count @ 1.. = input_table.table.empty_rows() {
            let rows = counted(count as u64, "empty row");
            input_table.notes.push(format!(
                "skipping {rows} of {}, so the output is that much shorter",
                input.display()
            ));
        }
        if let Some(line) = input_table.table.first_short_row() {
            input_table.notes.push(format!("line {line} of {} has fewer cells than the header: if a text there has a line break, put it in quotes", input.display()));
        }
        if input_table.embeds() {
            input_table.add_column("embedding", Type::Vector);
        } else {
            input_table.add_column("answer", Type::Text);
            input_table.add_column("finish_reason", Type::Text);
        }
        input_table.add_column("error", Type::Text);
        for Column { name, holds } in questions.schema.iter().flat_map(properties::columns) {
            input_table.add_column(&name, holds);
            input_table.properties.push(name);
        }
        Ok(input_table)
    }

    pub(super) fn max_tokens(&self) -> Option<u64> {
        self.questions.settings.get("max_tokens")?.as_u64()
    }

    pub(super) fn embeds(&self) -> bool {
        self.questions.embed.is_some()
    }

    fn add_column(&mut self, wanted: &str, holds: Type) {
        let is_taken = |name: &str| {
            self.table
                .columns
                .iter()
                .chain(&self.added)
                .any(|column| column.name.trim() == name)
        };
        let mut name = wanted.to_owned();
        while is_taken(&name) {
            name.insert_str(0, PREFIX);
        }
        if name != wanted {
            self.notes.push(format!(
                "there is a column {wanted} already, so the new one is called {name}"
            ));
        }
        self.added.push(Column::new(name, holds));
    }

    pub(super) fn rows(&self) -> Result<Rows> {
        self.table.rows(&self.positions)
    }

    /// `number` counts from 1.
    pub(super) fn item(&self, number: u64, cells: &[Cell]) -> Item {
        let Questions {
            system,
            schema,
            settings,
            ..
        } = &self.questions;
        let (for_prompt, for_system) = cells.split_at(self.template.columns.len());
        let text = self.template.fill(for_prompt);
        let system = self
            .system
            .as_ref()
            .map(|template| template.fill(for_system))
            .or(system.clone());
        let subject = if for_prompt.is_empty() {
            for_system
        } else {
            for_prompt
        };
        let is_empty = subject.iter().all(Cell::is_empty);
        let mut body = Fields::default();
        if self.embeds() {
            body.set("input", &text);
            body.set("encoding_format", &"base64");
        } else {
            let system = system
                .iter()
                .map(|text| json!({ "role": "system", "content": text }));
            body.set(
                "messages",
                &Vec::from_iter(system.chain([json!({ "role": "user", "content": text })])),
            );
        }
        if let Some(schema) = schema {
            let format = json!({ "type": "json_schema", "json_schema": { "name": "answer", "schema": schema } });
            body.set("response_format", &format);
        }
        for (name, value) in settings {
            body.set(name, value);
        }
        let url = if self.embeds() { EMBEDDINGS } else { CHAT };
        Item {
            custom_id: row_id(number),
            url: url.into(),
            body,
            is_row: true,
            refusal: is_empty.then_some(EMPTY_ROW),
        }
    }
}

/// `None` if the text is to be sent as it is. A column's name that is misspelt counts too, and is then refused.
fn system_template(text: &str, table: &Table) -> Option<Template> {
    let is_column = |name: &str| {
        let name = name.trim().to_lowercase();
        let typos = usize::from(name.len() >= 5);
        let is_alike = |column: &Column| {
            strsim::osa_distance(&column.name.trim().to_lowercase(), &name) <= typos
        };
        !name.is_empty() && name.len() <= 200 && table.columns.iter().any(is_alike)
    };
    let template = Template::naming(text, is_column);
    (template != Template::naming(text, |_| false)).then_some(template)
}

fn check_output_format(format: Format, questions: &Questions) -> Result<()> {
    if questions.embed.is_some() && format.is_delimited() {
        return Err(Error::usage("CSV and TSV cannot hold vectors")
            .with_hint("name an output that ends in .npy, .parquet or .jsonl"));
    }
    if questions.embed.is_none() && format == Format::Npy {
        return Err(Error::usage("only vectors go into .npy")
            .with_hint("give --embed COLUMN, or name another output"));
    }
    Ok(())
}

fn find_columns(table: &Table, needed: &[&str]) -> Result<Vec<usize>> {
    let listed = format!("its columns are {}", table.listed_columns());
    let path = table.path.display();
    if needed.is_empty() {
        let hint =
            format!("put a column's name in braces, as in 'Is this positive? {{text}}'; {listed}");
        return Err(Error::usage(format!(
            "the prompt names no column of {path}, so every row would get the same one"
        ))
        .with_hint(hint));
    }
    let find = |name: &&str| {
        let looks_like_json = name.contains(['"', ':']);
        let hint = if looks_like_json {
            format!("{BRACE_HINT}; {listed}")
        } else {
            listed.clone()
        };
        table
            .position(name)
            .ok_or_else(|| Error::usage(format!("{path} has no column {name:?}")).with_hint(hint))
    };
    needed.iter().map(find).collect()
}
