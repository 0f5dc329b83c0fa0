//! Putting a table's answers beside its rows. They wait in a file of results until every row has one.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};

use super::earlier::Origin;
use super::sheet::Sheet;
use crate::error::{Context, Error, Hint, Result};
use crate::openai::Fields;
use crate::os::files;
use crate::store::Digest;
use crate::table::{Cell, Format, Type};
use crate::translate::{items, text};

/// Of the file that says what gave the answers.
const ABOUT_VERSION: u32 = 1;
const READABLE: u32 = 0o666;

/// A table that a batch writes, and the files beside it.
#[derive(Clone, Debug)]
pub(crate) struct Destination(pub PathBuf);

#[derive(Deserialize)]
struct Line {
    response: Response,
    error: Value,
    llmjob: Origin,
}

#[derive(Deserialize)]
struct Response {
    body: Value,
}

/// Where a row's result stands in the file of results.
#[derive(Clone, Copy, Default)]
struct Place {
    offset: u64,
    length: usize,
}

impl Destination {
    pub fn results(&self) -> PathBuf {
        self.0.with_added_extension("results.jsonl")
    }

    fn about(&self) -> PathBuf {
        self.0.with_added_extension("about.json")
    }

    /// Only a table that is as an earlier run left it may be replaced.
    pub fn check_replaceable(&self) -> Result<()> {
        if fs::metadata(&self.0).map_or(true, |file| file.is_file() && file.len() == 0) {
            return Ok(());
        }
        let about: Option<Value> = files::read_versioned(&self.about(), ABOUT_VERSION)?;
        let problem = match about {
            Some(about) if about["output_digest"] == Digest::of_file(&self.0)?.to_string() => {
                return Ok(());
            }
            Some(_) => "has been changed since llmjob wrote it",
            None => "exists, and llmjob did not write it",
        };
        Err(Error::usage(format!("{} {problem}", self.0.display()))
            .with_hint("move it away, or name another output"))
    }

    /// Writes the first `count` rows, whole or not at all.
    pub fn write(&self, sheet: &Sheet, count: u64) -> Result<()> {
        let unwritable = format!("cannot write {}", self.0.display());
        // With a fixed name, the draft that a crash leaves is replaced by the next. The results' lock guards it.
        let draft = self.0.with_added_extension("part");
        let written = self.write_draft(sheet, count, &draft).and_then(|makers| {
            self.check_replaceable()?;
            let about = json!({
                "version": ABOUT_VERSION,
                "llmjob": env!("CARGO_PKG_VERSION"),
                "input": sheet.table.path.to_string_lossy(),
                "rows": count,
                "questions": sheet.questions,
                "columns": Vec::from_iter(sheet.added.iter().map(|column| &column.name)),
                "answered_by": makers,
                "output_digest": Digest::of_file(&draft)?,
            });
            let mode = fs::metadata(&draft).map_or(READABLE, |file| file.permissions().mode());
            // In this order, a crash leaves no table that the file beside it does not describe.
            fs::remove_file(&self.0).ok();
            files::write_json(&self.about(), &about, mode & READABLE)?;
            fs::rename(&draft, &self.0).context("it cannot be put in place")
        });
        written.map_err(|error| {
            fs::remove_file(&draft).ok();
            error
                .or_hint("make room, and run the same command again: the answers are kept")
                .during(unwritable)
        })
    }

    /// Returns each model, engine and GPU that gave an answer.
    fn write_draft(&self, sheet: &Sheet, count: u64, draft: &Path) -> Result<Vec<Value>> {
        let format = Format::of(&self.0)?;
        let results = File::open(self.results()).context("cannot read the results")?;
        let places = places_of_rows(&results, count).context("cannot read the results")?;
        let file = File::create(draft).context("cannot create it")?;
        let own_file = file.try_clone().context("cannot create it")?;
        let (mut writer, positions) = sheet.table.writer(format, own_file, &sheet.added)?;
        let mut rows = sheet.table.rows(&positions)?;
        let mut asked = sheet.rows()?;
        let mut makers = BTreeSet::new();
        let mut json = Vec::new();
        for (number, Place { offset, length }) in (1..).zip(places) {
            json.resize(length, 0);
            results
                .read_exact_at(&mut json, offset)
                .context("cannot read the results")?;
            let line: Line =
                serde_json::from_slice(&json).context(format!("row {number} has no result"))?;
            let request = asked
                .next()
                .transpose()?
                .map(|cells| sheet.item(number, &cells).request_id());
            let row = rows
                .next()
                .transpose()?
                .filter(|_| request == line.llmjob.request);
            let mut row = row
                .context(format!(
                    "row {number} of the input has changed since it was answered"
                ))
                .hint("put the input back as it was, and run the same command again")?;
            let guards_formulas = format.is_delimited() && !sheet.questions.allows_formulas;
            let added = cells_of(&line, sheet).into_iter();
            row.extend(added.map(|cell| {
                if guards_formulas {
                    kept_as_text(cell)
                } else {
                    cell
                }
            }));
            writer.write(&row)?;
            if line.error.is_null() {
                let Origin {
                    model,
                    source,
                    digest,
                    engine,
                    engine_version,
                    gpu,
                    ..
                } = line.llmjob;
                makers.insert([model, source, digest, engine, engine_version, gpu]);
            }
        }
        writer.finish()?;
        file.sync_all().context("cannot save it")?;
        let describe = |[model, source, digest, engine, version, gpu]: [Option<String>; 6]| json!({ "model": model, "source": source, "digest": digest, "engine": engine, "engine_version": version, "gpu": gpu });
        Ok(makers.into_iter().map(describe).collect())
    }
}

/// By now the file has one result to a line.
fn places_of_rows(results: &File, count: u64) -> std::io::Result<Vec<Place>> {
    #[derive(Deserialize)]
    struct Named<'a> {
        custom_id: &'a str,
    }
    let mut places = vec![Place::default(); count as usize];
    let mut offset = 0;
    for line in BufReader::new(results).split(b'\n') {
        let line = line?;
        let id = serde_json::from_slice::<Named<'_>>(&line)?.custom_id;
        let position = id
            .rsplit('-')
            .next()
            .and_then(|number| number.parse::<usize>().ok()?.checked_sub(1));
        if let Some(place) = position.and_then(|at| places.get_mut(at)) {
            *place = Place {
                offset,
                length: line.len(),
            };
        }
        offset += line.len() as u64 + 1;
    }
    Ok(places)
}

fn cells_of(line: &Line, sheet: &Sheet) -> Vec<Cell> {
    let as_text = |value: &Value| {
        value
            .as_str()
            .map_or(Cell::Null, |text| Cell::Text(text.into()))
    };
    let error = as_text(&line.error["message"]);
    if sheet.embeds() {
        return vec![vector(&line.response.body["data"][0]["embedding"]), error];
    }
    let choice = &line.response.body["choices"][0];
    let answer = &choice["message"]["content"];
    let mut cells = vec![as_text(answer), as_text(&choice["finish_reason"]), error];
    let has_fields = line.error.is_null() && !sheet.properties.is_empty();
    let fields =
        has_fields.then(|| Fields::parse(&text(answer).to_owned().into()).unwrap_or_default());
    for (name, column) in sheet.properties.iter().zip(&sheet.added[cells.len()..]) {
        let cell = fields
            .as_ref()
            .and_then(|fields| fields.raw(name))
            .map_or(Cell::Null, Cell::of_json);
        // No column of integers holds a larger one. The answer itself still has it.
        let is_too_large = column.holds == Type::Integer
            && cell
                .text()
                .parse()
                .is_ok_and(|number: f64| number.abs() >= i64::MAX as f64);
        cells.push(if is_too_large { Cell::Null } else { cell });
    }
    cells
}

/// A server may send numbers, whatever encoding it was asked for.
fn vector(embedding: &Value) -> Cell {
    let numbers: Vec<f32> = match embedding.as_str() {
        Some(encoded) => {
            let bytes = STANDARD.decode(encoded).unwrap_or_default();
            bytes
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(f32::from_le_bytes)
                .collect()
        }
        None => items(embedding)
            .iter()
            .map(|number| number.as_f64().unwrap_or(f64::NAN) as f32)
            .collect(),
    };
    if numbers.is_empty() {
        Cell::Null
    } else {
        Cell::Vector(numbers)
    }
}

/// With an apostrophe before anything that a spreadsheet would run as a formula.
fn kept_as_text(cell: Cell) -> Cell {
    let text = cell.text().trim();
    let is_number = text.parse().is_ok_and(f64::is_finite);
    if text.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) && !is_number {
        return Cell::Text(format!("'{}", cell.text()));
    }
    cell
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_formula_stays_text_and_a_number_stays_a_number() {
        let written = |text: &str| kept_as_text(Cell::Text(text.into())).text().to_owned();
        for text in ["=1+1", "\t=A1", " @SUM(A1)", "-2+3", "+cmd|x", "-inf"] {
            assert_eq!(written(text), format!("'{text}"));
        }
        for text in ["-3", "+1.5", "-1e-3", " -3\n", "a=b", ""] {
            assert_eq!(written(text), text);
        }
    }
}
