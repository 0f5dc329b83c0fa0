//! CSV and TSV.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use csv::ByteRecord;

use super::header::{self, Sample};
use super::{
    Cell, Column, ENCODING_HINT, Format, ReadOptions, Rows, TableWriter, Type, UNWRITABLE,
    open_text, quotes,
};
use crate::error::{Context, Error, Hint, Result};
use crate::text::counted;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header is looked for in this many rows, within this many bytes.
const SAMPLE_ROWS: usize = 50;
const SAMPLE_BYTES: u64 = 4 << 20;
const QUOTE_HINT: &str = "close it at the end of its cell, and write \"\" for a quote within; or give --no-quotes, if quotes in this file are plain text";

#[derive(Clone)]
pub(super) struct DelimitedLayout {
    reading: ReadOptions,
    delimiter: u8,
    pub title_rows: usize,
    pub empty_rows: usize,
    /// The first empty line between two rows.
    pub first_gap: Option<u64>,
    /// The first line that has fewer cells than the header has names.
    pub first_short_row: Option<u64>,
    width: usize,
}

impl DelimitedLayout {
    pub fn notes(&self, path: &Path) -> Vec<String> {
        let input = path.display();
        let mut notes = Vec::new();
        if self.title_rows > 0 {
            notes.push(format!(
                "skipping {} above the header of {input}",
                counted(self.title_rows as u64, "row")
            ));
        }
        if self.empty_rows > 0 {
            notes.push(format!(
                "skipping {} of {input}, so the output is that much shorter",
                counted(self.empty_rows as u64, "empty row")
            ));
        }
        // Some spreadsheets write such rows, but so does a line break in a text that has no quotes.
        if let Some(line) = self.first_short_row {
            notes.push(format!("line {line} of {input} has fewer cells than the header: if a text there has a line break, put it in quotes"));
        }
        notes
    }
}

fn reader<R: Read>(text: R, delimiter: u8, reading: &ReadOptions) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .quoting(!reading.ignores_quotes)
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

pub(super) fn survey(
    path: &Path,
    format: Format,
    reading: &ReadOptions,
    needed: &[&str],
) -> Result<(Vec<Column>, DelimitedLayout)> {
    let mut start = Vec::new();
    let read = open_text(path, reading)?
        .take(SAMPLE_BYTES)
        .read_to_end(&mut start);
    read.context("reading it failed")
        .hint(super::READING_HINT)?;
    if start.starts_with(b"PK\x03\x04") || start.starts_with(b"\x1f\x8b") {
        return Err(Error::new("it is a spreadsheet or an archive")
            .with_hint("give it the name of what it is, such as .xlsx or .csv.gz"));
    }
    let is_not_utf8 = str::from_utf8(&start).is_err_and(|error| error.error_len().is_some());
    if is_not_utf8 || start.iter().take(16).any(|byte| *byte == 0) {
        return Err(Error::new("it is not UTF-8 text").with_hint(ENCODING_HINT));
    }
    let usual = if format == Format::Tsv { b'\t' } else { b',' };
    let delimiters = match reading
        .delimiter
        .map(|given| u8::try_from(given).ok().filter(u8::is_ascii))
    {
        None => [&[usual][..], &DELIMITERS].concat(),
        Some(given) => vec![
            given
                .context("its delimiter is no ASCII character")
                .hint("correct --delimiter")?,
        ],
    };
    let sample = |delimiter| {
        let records = reader(&start[..], delimiter, reading).into_records();
        let rows = records
            .take(SAMPLE_ROWS.saturating_add(reading.skipped_rows.unwrap_or(0)))
            .map_while(std::result::Result::ok)
            .collect();
        Sample { delimiter, rows }
    };
    let samples: Vec<_> = delimiters.into_iter().map(sample).collect();
    if reading.skipped_rows.is_none() {
        check_is_no_markdown(&String::from_utf8_lossy(&start))?;
    }
    let found = header::find(&samples, needed, reading.skipped_rows)?;
    let text = BufReader::new(open_text(path, reading)?);
    let quote = (!reading.ignores_quotes).then_some(b'"');
    let findings = quotes::scan(text, found.delimiter, quote, found.offset);
    let findings = findings
        .context("reading it failed")
        .hint(super::READING_HINT)?;
    if let Some(line) = findings.stray_quote {
        let problem = format!("line {line} opens a quote that does not end with its cell");
        return Err(Error::new(problem).with_hint(QUOTE_HINT));
    }
    let mut layout = DelimitedLayout {
        reading: reading.clone(),
        delimiter: found.delimiter,
        title_rows: found.position,
        empty_rows: 0,
        first_gap: findings.first_gap,
        first_short_row: None,
        width: 0,
    };
    let names = survey_rows(path, &mut layout, found.names)?;
    let names = header::distinct(names, reading.renames_duplicates)?;
    let columns = names.into_iter().map(|name| Column::new(name, Type::Text));
    Ok((columns.collect(), layout))
}

/// Completes the layout, and returns the header without the columns at its end that have neither a name nor a cell.
fn survey_rows(
    path: &Path,
    layout: &mut DelimitedLayout,
    mut names: Vec<String>,
) -> Result<Vec<String>> {
    let named = names
        .iter()
        .rposition(|name| !name.trim().is_empty())
        .map_or(0, |last| last + 1);
    let mut widest = named;
    let mut lone_empty_cells = 0;
    for record in records(path, layout)?.map_while(std::result::Result::ok) {
        let line = record.position().map_or(0, csv::Position::line);
        let filled = record.len()
            - record
                .iter()
                .rev()
                .take_while(|cell| is_blank(cell))
                .count();
        if filled == 1 && is_fence(&String::from_utf8_lossy(&record[0])) {
            return Err(fence_on_line(line));
        }
        if filled > 0 && record.len() < named {
            layout.first_short_row.get_or_insert(line);
        }
        widest = widest.max(filled);
        layout.empty_rows += usize::from(filled == 0);
        lone_empty_cells += usize::from(record.iter().eq([b""]));
    }
    names.truncate(widest);
    layout.width = names.len();
    if layout.width == 1 {
        layout.empty_rows -= lone_empty_cells;
    }
    Ok(names)
}

/// A line of three backticks or tildes, perhaps with the name of a language.
fn is_fence(line: &str) -> bool {
    let line = line.trim();
    let after_backticks = line
        .strip_prefix("```")
        .map(|rest| rest.trim_start_matches('`'));
    let language = after_backticks.or(line.strip_prefix("~~~"));
    language.is_some_and(|name| name.chars().all(|c| c.is_ascii_alphanumeric()))
}

fn fence_on_line(number: u64) -> Error {
    Error::new(format!(
        "line {number} is a Markdown fence, as around a table that was copied from a chat"
    ))
    .with_hint("remove both lines of backticks, and any text outside them")
}

/// Only the lines before any quote are looked at, since a quoted cell may hold Markdown of its own.
fn check_is_no_markdown(start: &str) -> Result<()> {
    let unquoted = start.split('"').next().unwrap_or_default();
    for (number, line) in (1..).zip(unquoted.lines().take(SAMPLE_ROWS)) {
        if is_fence(line) {
            return Err(fence_on_line(number));
        }
        if line.contains('|') && line.contains("---") && line.chars().all(|c| "|-: ".contains(c)) {
            return Err(Error::new(format!(
                "it is a Markdown table, with a rule on line {number}"
            ))
            .with_hint("save it as CSV, or remove that line"));
        }
    }
    Ok(())
}

fn is_blank(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

/// In a table of one column, `""` is how pandas writes a missing value. A spreadsheet leaves an empty line.
fn is_empty_row(record: &ByteRecord, width: usize) -> bool {
    let is_missing_value = width == 1 && record.iter().eq([b""]);
    !is_missing_value && record.iter().all(is_blank)
}

/// Those beneath the header.
fn records(
    path: &Path,
    layout: &DelimitedLayout,
) -> Result<impl Iterator<Item = csv::Result<ByteRecord>> + use<>> {
    let text = open_text(path, &layout.reading)?;
    let all = reader(text, layout.delimiter, &layout.reading).into_byte_records();
    Ok(all.skip(layout.title_rows + 1))
}

pub(super) fn rows(path: &Path, layout: &DelimitedLayout, positions: Vec<usize>) -> Result<Rows> {
    let width = layout.width;
    let records = records(path, layout)?
        .filter(move |record| !record.as_ref().is_ok_and(|row| is_empty_row(row, width)));
    Ok(Box::new(records.map(move |record| {
        let record = record
            .context("reading it failed")
            .hint(super::READING_HINT)?;
        let line = record.position().map_or(0, csv::Position::line);
        cells(&record, width, &positions)
            .map_err(|error| error.during(format!("cannot use line {line}")))
    })))
}

fn cells(record: &ByteRecord, width: usize, positions: &[usize]) -> Result<Vec<Cell>> {
    if !record.iter().skip(width).all(is_blank) {
        let problem = format!("it has {} cells, and the header has {width}", record.len());
        return Err(Error::new(problem).with_hint(
            "put a text that holds the delimiter in double quotes, or give --delimiter; in R, write it with row.names = FALSE",
        ));
    }
    // A quote that is left open takes the rows up to the next one for its text.
    if record.len() < width && record.iter().any(|cell| cell.contains(&b'\n')) {
        return Err(
            Error::new("it opens a quote that runs into the next rows").with_hint(QUOTE_HINT)
        );
    }
    let texts: std::result::Result<Vec<_>, _> = record.iter().map(str::from_utf8).collect();
    let texts = texts
        .ok()
        .context("it is not UTF-8 text")
        .hint(ENCODING_HINT)?;
    let cell = |at: &usize| Cell::Text(texts.get(*at).copied().unwrap_or_default().into());
    Ok(positions.iter().map(cell).collect())
}

pub(super) fn writer(
    file: File,
    format: Format,
    columns: &[Column],
) -> Result<Box<dyn TableWriter>> {
    let delimiter = if format == Format::Tsv { b'\t' } else { b',' };
    let mut writer = csv::WriterBuilder::new()
        .delimiter(delimiter)
        .from_writer(file);
    let names = columns.iter().map(|column| &column.name);
    writer.write_record(names).context(UNWRITABLE)?;
    Ok(Box::new(writer))
}

impl TableWriter for csv::Writer<File> {
    fn write(&mut self, row: &[Cell]) -> Result<()> {
        self.write_record(row.iter().map(Cell::text))
            .context(UNWRITABLE)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.flush().context(UNWRITABLE)
    }
}
