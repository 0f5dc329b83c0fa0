//! A table with a JSON object for each row.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::Path;

use serde_json::Value;

use super::records::Records;
use super::{
    Cell, Column, ENCODING_HINT, ReadOptions, Rows, TableWriter, Type, UNWRITABLE, open_text,
};
use crate::error::{Context, Error, Hint, Result};
use crate::openai::{self, Fields};

const MAX_ROW_LENGTH: usize = 64 << 20;
const MAX_COLUMNS: usize = 16_384;

fn objects(
    path: &Path,
    reading: &ReadOptions,
) -> Result<impl Iterator<Item = Result<Fields>> + Send + use<>> {
    let mut records = Records::new(BufReader::new(open_text(path, reading)?), MAX_ROW_LENGTH);
    let mut next = move || {
        let record = records
            .read()
            .context("reading it failed")
            .hint(super::READING_HINT)?;
        let Some(record) = record else {
            if records.is_in_array() {
                return Err(Error::new("its array is never closed")
                    .with_hint("check whether it was cut short"));
            }
            return Ok(None);
        };
        let line = record.line;
        if str::from_utf8(&record.bytes).is_err() || record.bytes.contains(&0) {
            return Err(
                Error::new(format!("line {line} is not UTF-8 text")).with_hint(ENCODING_HINT)
            );
        }
        let json = openai::without_lone_surrogates(&record.bytes).unwrap_or(record.bytes.into());
        let fields = Fields::parse(&json).context(format!("line {line} is no JSON object"));
        fields
            .hint("write each row as an object, with null for NaN")
            .map(Some)
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}

/// `None` for null, which any column can hold.
fn type_of(json: &[u8]) -> Option<Type> {
    let is_integer = || str::from_utf8(json).is_ok_and(|text| text.parse::<i64>().is_ok());
    let is_fraction = || json.iter().any(|byte| b".eE".contains(byte));
    match json {
        b"null" => None,
        b"true" | b"false" => Some(Type::Boolean),
        _ if is_integer() => Some(Type::Integer),
        [b'-' | b'0'..=b'9', ..] if is_fraction() => Some(Type::Number),
        _ => Some(Type::Text),
    }
}

/// As pandas writes a frame by default: `{"text": {"0": "a", "1": "b"}}`.
fn holds_whole_columns(fields: &Fields) -> bool {
    let row_labels = |name| {
        Some(Vec::from_iter(
            fields.object(name)?.names().map(String::from),
        ))
    };
    let Some(columns) = fields.names().map(row_labels).collect::<Option<Vec<_>>>() else {
        return false;
    };
    match &columns[..] {
        [] => false,
        [only] => !only.is_empty() && only.iter().all(|label| label.parse::<i64>().is_ok()),
        [first, others @ ..] => first.len() > 1 && others.iter().all(|labels| labels == first),
    }
}

/// Every key that any row has, in the order in which they first appear. Mixed values make a column of text, and so do
/// numbers that a float would round.
pub(super) fn survey(path: &Path, reading: &ReadOptions) -> Result<Vec<Column>> {
    let mut names = Vec::new();
    let mut beyond_floats = HashSet::new();
    let mut types: HashMap<String, Option<Type>> = HashMap::new();
    let mut rows = objects(path, reading)?.enumerate().peekable();
    while let Some((position, fields)) = rows.next() {
        let fields = fields?;
        if position == 0 && rows.peek().is_none() && holds_whole_columns(&fields) {
            return Err(
                Error::new("it is one object, with a key for each column").with_hint(
                    "save it with an object for each row, which in pandas is orient='records'",
                ),
            );
        }
        for (name, json) in fields.in_written_order() {
            if !types.contains_key(name) {
                names.push(name.to_owned());
            }
            if matches!(json, [b'-' | b'0'..=b'9', ..])
                && !Type::Number.can_hold(&Cell::of_json(json))
            {
                beyond_floats.insert(name.to_owned());
            }
            let known = types.entry(name.into()).or_default();
            *known = match (*known, type_of(json)) {
                (None, one) | (one, None) => one,
                (one, other) if one == other => one,
                (Some(Type::Integer | Type::Number), Some(Type::Integer | Type::Number)) => {
                    Some(Type::Number)
                }
                _ => Some(Type::Text),
            };
        }
        if names.len() > MAX_COLUMNS {
            let problem = format!("its rows have over {MAX_COLUMNS} different keys");
            return Err(Error::new(problem).with_hint("give every row the same keys"));
        }
    }
    let column = |name: &String| {
        let holds =
            types[name].filter(|holds| *holds != Type::Number || !beyond_floats.contains(name));
        Column::new(name, holds.unwrap_or(Type::Text))
    };
    Ok(names.iter().map(column).collect())
}

pub(super) fn cells(fields: &Fields, names: &[String]) -> Vec<Cell> {
    let cell = |name: &String| fields.raw(name).map_or(Cell::Missing, Cell::of_json);
    names.iter().map(cell).collect()
}

pub(super) fn rows(path: &Path, reading: &ReadOptions, names: Vec<String>) -> Result<Rows> {
    Ok(Box::new(
        objects(path, reading)?.map(move |fields| Ok(cells(&fields?, &names))),
    ))
}

pub(super) fn line(columns: &[Column], row: &[Cell]) -> String {
    let present = columns
        .iter()
        .zip(row)
        .filter(|(_, cell)| **cell != Cell::Missing);
    let members: Vec<_> = present
        .map(|(column, cell)| format!("{}:{}", Value::from(column.name.as_str()), cell.to_json()))
        .collect();
    format!("{{{}}}\n", members.join(","))
}

struct JsonLinesWriter {
    file: BufWriter<File>,
    columns: Vec<Column>,
}

pub(super) fn writer(file: File, columns: Vec<Column>) -> Box<dyn TableWriter> {
    Box::new(JsonLinesWriter {
        file: BufWriter::new(file),
        columns,
    })
}

impl TableWriter for JsonLinesWriter {
    fn write(&mut self, row: &[Cell]) -> Result<()> {
        self.file
            .write_all(line(&self.columns, row).as_bytes())
            .context(UNWRITABLE)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.file.flush().context(UNWRITABLE)
    }
}
