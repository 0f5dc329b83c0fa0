//! A table as a batch's input: a request for each row, model, sample and question, in that order.

use std::path::Path;

use super::cell_path::{CellPath, NeededCells};
use super::item::Item;
use super::questions::{Questions, TooLong};
use super::row_id::RowId;
use super::row_question::RowQuestion;
use crate::error::{Error, Result};
use crate::table::{Cell, Column, Format, Rows, Table, Type};
use crate::text::counted;

const PREFIX: &str = "llmjob_";
const MAX_SAMPLES: u32 = 1000;

pub(crate) struct InputTable {
    pub(super) table: Table,
    /// As the user gave them.
    pub(super) asked: Questions,
    pub(super) questions: Vec<RowQuestion>,
    /// The names of the models, if several are to answer each row.
    pub(super) models: Vec<String>,
    /// Of the output.
    pub(super) format: Format,
    /// The cells of each row that any question needs.
    needed: Vec<CellPath>,
    /// Those that tell an output row from others of the same input row, and then each question's.
    pub(super) added: Vec<Column>,
    pub notes: Vec<String>,
}

fn check_study(asked: &Questions, models: &[String], format: Format) -> Result<()> {
    let refuse = |problem: &str, hint: &str| Err(Error::usage(problem).with_hint(hint));
    if asked
        .samples
        .is_some_and(|count| !(1..=MAX_SAMPLES).contains(&count))
    {
        return refuse(
            &format!("--samples must be from 1 to {MAX_SAMPLES}"),
            "ask for fewer",
        );
    }
    if format == Format::Npy
        && (!models.is_empty() || asked.samples.is_some() || asked.too_long == Some(TooLong::Split))
    {
        return refuse(
            ".npy holds one vector for each row, and this would give several",
            "name an output that ends in .parquet or .jsonl; or one model, with --model",
        );
    }
    let questions = asked.each();
    if asked.too_long.is_some()
        && questions
            .iter()
            .any(|named| named.question.messages.is_some())
    {
        return refuse(
            "--too-long cannot cut a chat",
            "leave it out, or ask with a --prompt",
        );
    }
    for (position, named) in questions.iter().enumerate() {
        let name = &named.name;
        let is_plain = name.starts_with(char::is_alphanumeric) && !name.contains('/');
        if !is_plain
            || questions[..position]
                .iter()
                .any(|earlier| earlier.name == *name)
        {
            return refuse(
                &format!("{name:?} cannot be a question's name"),
                "give each its own, which starts with a letter and has no /",
            );
        }
    }
    Ok(())
}

impl InputTable {
    /// Each of `served` answers every row, unless the questions name a model.
    pub fn open(input: &Path, output: &Path, asked: &Questions, served: &[String]) -> Result<Self> {
        let format = Format::of(output)?;
        let asks_several = served.len() > 1 && !asked.common.settings.contains_key("model");
        let models = if asks_several {
            served.to_vec()
        } else {
            Vec::new()
        };
        check_study(asked, &models, format)?;

        let has_names = !asked.named.is_empty();
        let in_question = |name: &str, error: Error| {
            if has_names {
                error.during(format!("cannot ask [{name}]"))
            } else {
                error
            }
        };
        let mut names = Vec::new();
        for named in asked.each() {
            names.extend(
                named
                    .question
                    .template()
                    .map_err(|error| in_question(&named.name, error))?
                    .columns,
            );
        }
        let table = Table::open(
            input,
            &asked.reading,
            &Vec::from_iter(names.iter().map(String::as_str)),
        )?;
        let mut needed = NeededCells {
            table: &table,
            paths: Vec::new(),
        };
        let mut questions = Vec::new();
        for named in asked.each() {
            let name = named.name.clone();
            questions.push(
                RowQuestion::new(named, has_names, format, &mut needed)
                    .map_err(|error| in_question(&name, error))?,
            );
        }
        let needed = needed.paths;
        table.check_has_text(&Vec::from_iter(needed.iter().map(|path| path.column)))?;
        table.check_writable_as(format)?;

        let mut this = Self {
            notes: reading_notes(&table),
            table,
            asked: asked.clone(),
            questions,
            models,
            format,
            needed,
            added: Vec::new(),
        };
        this.add_columns();
        Ok(this)
    }

    fn add_columns(&mut self) {
        let mut columns = Vec::new();
        if !self.models.is_empty() {
            columns.push(Column::new("model", Type::Text));
        }
        if self.asked.samples.is_some() {
            columns.push(Column::new("sample", Type::Integer));
        }
        match self.asked.too_long {
            Some(TooLong::Split) => columns.extend(
                ["part", "part_start", "part_end"].map(|name| Column::new(name, Type::Integer)),
            ),
            Some(TooLong::Cut) if self.format != Format::Npy => {
                columns.push(Column::new("cut_at", Type::Integer))
            }
            _ => {}
        }
        columns.extend(
            self.questions
                .iter()
                .flat_map(|question| question.columns.clone()),
        );
        for Column {
            name: wanted,
            holds,
        } in columns
        {
            let is_taken = |name: &str| {
                self.table
                    .columns
                    .iter()
                    .chain(&self.added)
                    .any(|column| column.name.trim() == name)
            };
            let mut name = wanted.clone();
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
    }

    pub(super) fn samples(&self) -> u32 {
        self.asked.samples.unwrap_or(1)
    }

    /// The output's rows for each of the input's, before any is split.
    pub(super) fn copies(&self) -> usize {
        self.models.len().max(1) * self.samples() as usize
    }

    pub(super) fn items_in_row(&self) -> u64 {
        (self.copies() * self.questions.len()) as u64
    }

    /// The position of a copy's model, and its sample's number.
    pub(super) fn model_and_sample(&self, copy: usize) -> (usize, u32) {
        let samples = self.samples() as usize;
        (copy / samples, (copy % samples) as u32 + 1)
    }

    /// The question that a result with this id answers.
    pub(super) fn question_of(&self, custom_id: &str) -> Option<&RowQuestion> {
        let name = RowId::parse(custom_id)?.question;
        self.questions.iter().find(|question| question.name == name)
    }

    /// Where such a result's item stands among all.
    pub(super) fn position_of(&self, custom_id: &str, model: Option<&str>) -> Option<u64> {
        let id = RowId::parse(custom_id)?;
        let question = self
            .questions
            .iter()
            .position(|question| question.name == id.question)?;
        let model = if self.models.is_empty() {
            0
        } else {
            self.models
                .iter()
                .position(|name| Some(name.as_str()) == model)?
        };
        let copy = model * self.samples() as usize
            + id.sample
                .checked_sub(1)
                .filter(|sample| *sample < self.samples())? as usize;
        id.row
            .checked_sub(1)?
            .checked_mul(self.items_in_row())?
            .checked_add((copy * self.questions.len() + question) as u64)
    }

    /// Each row's needed cells.
    pub(super) fn rows(&self) -> Result<Rows> {
        let paths = self.needed.clone();
        let rows = self
            .table
            .rows(&Vec::from_iter(paths.iter().map(|path| path.column)))?;
        Ok(Box::new(rows.map(move |row| {
            Ok(row?
                .into_iter()
                .zip(&paths)
                .map(|(cell, path)| path.follow(cell))
                .collect())
        })))
    }

    pub(super) fn name_of_cell(&self, position: usize) -> &str {
        &self.table.columns[self.needed[position].column].name
    }

    /// `row` counts from 1, and `position` is among that row's items.
    pub(super) fn item(&self, row: u64, position: usize, cells: &[Cell]) -> Item {
        let question = &self.questions[position % self.questions.len()];
        let (model, sample) = self.model_and_sample(position / self.questions.len());
        let mut body = question.body(cells, sample);
        if let Some(name) = self.models.get(model) {
            body.set("model", name);
        }
        let texts = cells.iter().map(|cell| cell.text().into());
        Item {
            custom_id: RowId {
                row,
                question: &question.name,
                sample,
            }
            .to_string(),
            url: question.url().into(),
            body,
            is_row: true,
            refusal: question.refusal(cells).map(String::from),
            cells: if self.asked.too_long.is_some() {
                texts.collect()
            } else {
                Vec::new()
            },
            copies: Vec::new(),
        }
    }
}

fn reading_notes(table: &Table) -> Vec<String> {
    let input = table.path.display();
    let mut notes = Vec::new();
    if let count @ 1.. = table.title_rows() {
        notes.push(format!(
            "skipping {} above the header of {input}",
            counted(count as u64, "row")
        ));
    }
    if let count @ 1.. = table.empty_rows() {
        notes.push(format!(
            "skipping {} of {input}, so the output is that much shorter",
            counted(count as u64, "empty row")
        ));
    }
    if let Some(line) = table.first_short_row() {
        notes.push(format!("line {line} of {input} has fewer cells than the header: if a text there has a line break, put it in quotes"));
    }
    notes
}
