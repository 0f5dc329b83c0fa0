//! Reading a table's results back in the order of its rows, as the rows of the output.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Deserialize;

use super::answerers::Answerers;
use super::input_table::InputTable;
use super::item::Item;
use super::origin::Origin;
use super::pieces::Pieces;
use super::questions::TooLong;
use super::row_question::RowQuestion;
use super::verdict::{RowVerdict, body_of};
use crate::error::{Context, Error, Result};
use crate::table::{Cell, Format};

const UNREADABLE: &str = "cannot read the results";
const BEYOND_LIMIT: &str = "it lies beyond --limit, and has not been asked";

/// The characters of a row's longest cell that an answer is about. `None` for the whole row.
pub(super) type Extent = Option<(usize, usize)>;

/// One model's answers to one row, or to a piece of it, in one sample.
pub(super) struct OutputRow {
    pub model: usize,
    pub sample: u32,
    /// It counts from 1.
    part: usize,
    pub extent: Extent,
    /// For each question. There is none if that was asked about other pieces.
    pub answers: Vec<Option<RowAnswer>>,
}

#[derive(Clone)]
pub(super) struct RowAnswer {
    pub cells: Vec<Cell>,
    pub has_failed: bool,
}

impl OutputRow {
    /// In the order of the table's added columns.
    pub fn into_cells(self, table: &InputTable) -> impl Iterator<Item = Cell> {
        let integer = |number: usize| Cell::Json(number.to_string());
        let [start, end] = self
            .extent
            .map_or([Cell::Null, Cell::Null], |(start, end)| {
                [integer(start), integer(end)]
            });
        let mut cells = Vec::from_iter(table.models.get(self.model).cloned().map(Cell::Text));
        cells.extend(table.asked.samples.map(|_| integer(self.sample as usize)));
        match table.asked.too_long {
            Some(TooLong::Split) => cells.extend([integer(self.part), start, end]),
            Some(TooLong::Cut) if table.format != Format::Npy => cells.push(end),
            _ => {}
        }
        for (answer, question) in self.answers.into_iter().zip(&table.questions) {
            cells.extend(answer.map_or_else(
                || vec![Cell::Null; question.columns.len()],
                |answer| answer.cells,
            ));
        }
        cells.into_iter()
    }
}

/// Where a result stands in the file.
#[derive(Clone, Copy, Default)]
struct Position {
    offset: u64,
    length: usize,
}

#[derive(Deserialize)]
struct StoredResult {
    error: Option<StoredError>,
    llmjob: Origin,
}

#[derive(Deserialize)]
struct StoredError {
    message: String,
}

pub(super) struct RowResults<'a> {
    table: &'a InputTable,
    file: File,
    /// For each item.
    positions: Vec<Position>,
    /// Of the results that have been read.
    pub answerers: Answerers,
}

impl<'a> RowResults<'a> {
    /// By now the file has one result to a line.
    pub fn open(path: &Path, table: &'a InputTable, rows: u64) -> Result<Self> {
        #[derive(Deserialize)]
        struct Named {
            custom_id: String,
            llmjob: NamedModel,
        }
        #[derive(Deserialize)]
        struct NamedModel {
            model: Option<String>,
        }
        let file = File::open(path).context(UNREADABLE)?;
        let mut positions = vec![Position::default(); (rows * table.items_in_row()) as usize];
        let mut offset = 0;
        for line in BufReader::new(&file).split(b'\n') {
            let line = line.context(UNREADABLE)?;
            let named: Named = serde_json::from_slice(&line).context(UNREADABLE)?;
            let item = table.position_of(&named.custom_id, named.llmjob.model.as_deref());
            if let Some(position) = item.and_then(|item| positions.get_mut(item as usize)) {
                *position = Position {
                    offset,
                    length: line.len(),
                };
            }
            offset += line.len() as u64 + 1;
        }
        Ok(Self {
            table,
            file,
            positions,
            answerers: Answerers::default(),
        })
    }

    /// `number` counts from 1, and `cells` are the row's needed ones.
    pub fn of_row(&mut self, number: u64, cells: &[Cell]) -> Result<Vec<OutputRow>> {
        let table = self.table;
        let questions = table.questions.len();
        let mut rows = Vec::new();
        for copy in 0..table.copies() {
            let mut by_extent = BTreeMap::<Extent, Vec<_>>::new();
            let mut failures = vec![None; questions];
            for (index, question) in table.questions.iter().enumerate() {
                let position = copy * questions + index;
                for (extent, answer) in self.answers_to(
                    question,
                    number,
                    position,
                    &table.item(number, position, cells),
                )? {
                    if answer.has_failed {
                        failures[index] = Some(answer);
                    } else {
                        by_extent
                            .entry(extent)
                            .or_insert_with(|| vec![None; questions])[index] = Some(answer);
                    }
                }
            }
            if table.asked.too_long != Some(TooLong::Split) {
                by_extent = in_one_row(by_extent);
            }
            if by_extent.is_empty() {
                by_extent.insert(None, vec![None; questions]);
            }
            let (model, sample) = table.model_and_sample(copy);
            for (part, (extent, answers)) in (1..).zip(by_extent) {
                let answers = answers
                    .into_iter()
                    .zip(&failures)
                    .map(|(answer, failure)| answer.or_else(|| failure.clone()));
                rows.push(OutputRow {
                    model,
                    sample,
                    part,
                    extent,
                    answers: answers.collect(),
                });
            }
        }
        Ok(rows)
    }

    fn answers_to(
        &mut self,
        question: &RowQuestion,
        row: u64,
        position: usize,
        item: &Item,
    ) -> Result<Vec<(Extent, RowAnswer)>> {
        let failure = |body: &[u8], error: String| {
            Ok(vec![(
                None,
                RowAnswer {
                    cells: question.cells_of(body, Some(error)),
                    has_failed: true,
                },
            )])
        };
        let Position { offset, length } =
            self.positions[((row - 1) * self.table.items_in_row()) as usize + position];
        if length == 0 {
            return failure(b"", BEYOND_LIMIT.into());
        }
        let mut json = vec![0; length];
        self.file
            .read_exact_at(&mut json, offset)
            .context(UNREADABLE)?;
        let result: StoredResult = serde_json::from_slice(&json).context(UNREADABLE)?;
        let body = body_of(&json).context(UNREADABLE)?.get().as_bytes();
        if !item.is_answered_by(&result.llmjob) {
            return Err(Error::new(format!(
                "row {row} of the input has changed since it was answered"
            ))
            .with_hint("put the input back as it was, and run the same command again"));
        }

        if let Some(refusal) = &item.refusal {
            return failure(b"", refusal.clone());
        }
        if let Some(error) = result.error {
            return failure(body, error.message);
        }
        if let RowVerdict::Failed(fault) =
            self.table
                .judge(&item.custom_id, body, result.llmjob.max_tokens)
        {
            return failure(body, fault);
        }
        self.answerers.count(&question.name, result.llmjob);
        let answer = |body: &[u8]| RowAnswer {
            cells: question.cells_of(body, None),
            has_failed: false,
        };
        Ok(match Pieces::of(body) {
            Some(Pieces { pieces, .. }) => pieces
                .iter()
                .map(|piece| {
                    (
                        Some((piece.range.start, piece.range.end)),
                        answer(piece.body.get().as_bytes()),
                    )
                })
                .collect(),
            None => vec![(None, answer(body))],
        })
    }
}

/// Questions about different cells may have been cut at different places. The row tells of the earliest.
fn in_one_row(
    by_extent: BTreeMap<Extent, Vec<Option<RowAnswer>>>,
) -> BTreeMap<Extent, Vec<Option<RowAnswer>>> {
    let earliest = by_extent.keys().copied().flatten().next();
    let merged = by_extent.into_values().reduce(|some, others| {
        some.into_iter()
            .zip(others)
            .map(|(one, other)| one.or(other))
            .collect()
    });
    merged
        .map(|answers| (earliest, answers))
        .into_iter()
        .collect()
}
