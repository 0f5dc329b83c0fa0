//! A table as a batch's input: a request for each row, model, sample and question, in that order.

use std::path::Path;

use super::attachment::{Attachment, AttachmentFinder};
use super::cell_path::{CellPath, NeededCells};
use super::item::Item;
use super::questions::{NamedQuestion, Questions, TooLong};
use super::row_id::RowId;
use super::row_question::RowQuestion;
use super::template::Template;
use crate::error::{Error, Result};
use crate::media::Medium;
use crate::table::{Cell, Column, FileRow, Folder, Format, Listing, Rows, Table, Type};
use crate::text::counted;

const PREFIX: &str = "llmjob_";
const NO_TEXT: &str =
    "the file is text, and this question's prompt has no {text}, so nothing was asked";
const BLANK_FILE: &str = "it is empty, or a scan with no text layer, so nothing was asked";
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
    pub(super) attachments: AttachmentFinder,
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
    let has_own_form =
        |named: &NamedQuestion| named.question.labels.is_some() || named.question.schema.is_some();
    if (asked.common.labels.is_some() || asked.common.schema.is_some())
        && !asked.named.is_empty()
        && asked.named.iter().all(has_own_form)
    {
        return refuse(
            "--labels and --schema reach no question, since each has its own labels or schema",
            "leave the flag out, or change the questions",
        );
    }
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
    pub fn open(
        input: Listing,
        attachments: AttachmentFinder,
        output: &Path,
        asked: &Questions,
        served: &[String],
    ) -> Result<Self> {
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
            names.extend(named.question.attach);
            if let (Listing::Files { .. }, Some(system)) = (&input, &named.question.system) {
                names.extend(
                    Template::naming(system, |name| Folder::COLUMNS.contains(&name)).columns,
                );
            }
        }
        let table = open_table(
            input,
            asked,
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
        let as_text = questions
            .iter()
            .flat_map(|question| question.used_cells().chain(question.gold));
        table.check_has_text(&Vec::from_iter(as_text.map(|cell| needed[cell].column)))?;
        table.check_writable_as(format)?;

        let mut this = Self {
            notes: table.notes.clone(),
            attachments,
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
        self.row_position(id.row)?
            .checked_mul(self.items_in_row())?
            .checked_add((copy * self.questions.len() + question) as u64)
    }

    /// For the row that an id names: by its number, or in a folder by its file.
    fn row_position(&self, key: u64) -> Option<u64> {
        match self.table.folder() {
            Some(folder) => folder.position_of(key).map(|position| position as u64),
            None => key.checked_sub(1),
        }
    }

    /// Whether a result is for a file that has since changed or left its folder.
    pub(super) fn is_of_former_file(&self, custom_id: &str) -> bool {
        self.table.folder().is_some()
            && RowId::parse(custom_id).is_some_and(|id| self.row_position(id.row).is_none())
    }

    /// Each row's needed cells.
    pub(super) fn rows(&self) -> Result<Rows> {
        let paths = self.needed.clone();
        let rows = self
            .table
            .rows(&Vec::from_iter(paths.iter().map(|path| path.column)))?;
        let follow = move |(number, row): (u64, Result<Vec<Cell>>)| {
            let cells = row?.into_iter().zip(&paths);
            cells
                .map(|(cell, path)| path.follow(cell, number))
                .collect()
        };
        Ok(Box::new((1..).zip(rows).map(follow)))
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
        let file = self
            .table
            .folder()
            .and_then(|folder| folder.rows.get(row as usize - 1));
        let mut item = Item {
            custom_id: RowId {
                row: file.map_or(row, FileRow::key),
                question: &question.name,
                sample,
            }
            .to_string(),
            url: question.url().into(),
            body,
            is_row: true,
            cells: if self.asked.too_long.is_some() {
                texts.collect()
            } else {
                Vec::new()
            },
            ..Item::default()
        };
        let has_text = || {
            question
                .used_cells()
                .any(|cell| self.name_of_cell(cell) == "text")
        };
        let attachment = match (question.attached, file) {
            (Some(cell), _) => Some(self.attachments.find(&cells[cell])),
            (None, Some(file)) => {
                Attachment::of_file(file, has_text())
                    .transpose()
                    .filter(|found| {
                        let is_of_text =
                            question.embeds() || (question.asked.labels.is_some() && has_text());
                        found.is_err() || !is_of_text
                    })
            }
            (None, None) => None,
        };
        match attachment {
            Some(found) => item.attach(found),
            None if file.is_some() && !has_text() => item.refusal = Some(NO_TEXT.into()),
            None if file.is_some_and(|file| !file.has_text()) => {
                item.refusal = Some(BLANK_FILE.into())
            }
            None => item.refusal = question.refusal(cells).map(String::from),
        }
        item.refusal = question.misuse(cells).map(String::from).or(item.refusal);
        item
    }
}

/// Of a folder, it takes the files that the questions are for.
fn open_table(input: Listing, asked: &Questions, needed: &[&str]) -> Result<Table> {
    let (root, mut files, others, first_table) = match input {
        Listing::Shards { root, paths, .. } => {
            return Table::of_shards(&root, &paths, &asked.reading, needed);
        }
        Listing::Files {
            root,
            files,
            others,
            first_table,
        } => (root, files, others, first_table),
    };
    if let Some(table) = first_table
        && let Some(column) = needed.iter().find(|name| !Folder::COLUMNS.contains(name))
    {
        return Err(Error::usage(format!(
            "each file in {} is a row, and those have no column {column:?}",
            root.display()
        ))
        .with_hint(format!(
            "to ask about a table in it, name that: {}",
            table.display()
        )));
    }
    let listed = files.len();
    let is_wanted = |medium: Medium| match medium {
        _ if asked.common.transcribes => medium == Medium::Recording,
        Medium::Recording => false,
        Medium::Text => needed.contains(&"text"),
        Medium::Pdf => true,
        Medium::Picture | Medium::Tiff => asked.common.embed.is_none(),
    };
    files.retain(|file| is_wanted(file.medium));
    if files.is_empty() {
        return Err(Error::usage(format!("{} has no file of a kind that is asked about", root.display()))
            .with_hint("recordings take --transcribe, pictures and PDFs a --prompt, and text files a prompt with {text}"));
    }
    let mut table = Table::of_files(&root, &files, &asked.reading, needed)?;
    if let count @ 1.. = others + (listed - files.len()) as u64 {
        table.notes.push(format!(
            "skipping {} of other kinds in {}",
            counted(count, "file"),
            root.display()
        ));
    }
    Ok(table)
}
