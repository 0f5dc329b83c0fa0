//! A table as a batch's input: a request for each row, and the columns that the answers will fill.

use std::path::Path;

use serde_json::{Value, json};

use super::input::{CHAT, EMBEDDINGS, Item};
use super::properties;
use super::questions::Questions;
use super::template::{BRACE_HINT, Template};
use crate::error::{Error, Result};
use crate::openai::Fields;
use crate::table::{Cell, Column, Format, Rows, Table, Type};
use crate::text::counted;
use crate::translate::{Schema, text};

const PREFIX: &str = "llmjob_";

pub(crate) struct Sheet {
    pub(super) table: Table,
    pub(super) questions: Questions,
    template: Template,
    /// Of the template's columns.
    positions: Vec<usize>,
    schema: Option<Schema>,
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

impl Sheet {
    pub fn open(input: &Path, output: &Path, questions: &Questions) -> Result<Self> {
        let format = Format::of(output)?;
        check_output_format(format, questions)?;
        let template = match &questions.embed {
            Some(column) => Template::of_column(column),
            None => Template::parse(questions.prompt.as_deref().unwrap_or_default())?,
        };
        let needed: Vec<_> = template.columns.iter().map(String::as_str).collect();
        let table = Table::open(input, &questions.reading, &needed)?;
        let positions = find_columns(&table, &needed)?;
        table.check_writable_as(format)?;
        let mut sheet = Self {
            schema: questions.schema.as_ref().map(compile).transpose()?,
            questions: questions.clone(),
            table,
            template,
            positions,
            properties: Vec::new(),
            added: Vec::new(),
            notes: Vec::new(),
        };
        if let count @ 1.. = sheet.table.title_rows() {
            let rows = counted(count as u64, "row");
            sheet.notes.push(format!(
                "passing over {rows} above the header of {}",
                input.display()
            ));
        }
        if let count @ 1.. = sheet.table.empty_rows() {
            let rows = counted(count as u64, "empty row");
            sheet.notes.push(format!(
                "passing over {rows} of {}, so the output is that much shorter",
                input.display()
            ));
        }
        if sheet.embeds() {
            sheet.add_column("embedding", Type::Vector);
        } else {
            sheet.add_column("answer", Type::Text);
            sheet.add_column("finish_reason", Type::Text);
        }
        sheet.add_column("error", Type::Text);
        for Column { name, holds } in questions.schema.iter().flat_map(properties::columns) {
            sheet.add_column(&name, holds);
            sheet.properties.push(name);
        }
        Ok(sheet)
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
        let text = self.template.fill(cells);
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
        }
    }

    /// What is wrong with an answer that the engine gave as a success.
    pub(super) fn fault_in(&self, answer: &[u8]) -> Option<String> {
        let schema = self.schema.as_ref()?;
        let answer: Value = serde_json::from_slice(answer).unwrap_or_default();
        let choice = &answer["choices"][0];
        let fault = schema
            .check(serde_json::from_str(text(&choice["message"]["content"])).ok())
            .err()?;
        Some(if choice["finish_reason"] == "length" {
            "the answer ran out of tokens before it fitted the schema".into()
        } else {
            format!("the answer does not fit the schema: {fault}")
        })
    }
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
