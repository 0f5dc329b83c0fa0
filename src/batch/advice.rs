//! What a table's prompts would save if one of their cells came first. The prompts themselves are never changed.

use super::input_table::InputTable;
use super::plan::{WORTH_SHARING, common_length};
use crate::error::Result;
use crate::table::Cell;

/// The advice is drawn from the rows that come first, up to this many bytes of prompts.
const SAMPLE_BYTES: usize = 16 << 20;
const LEAST_SAVING: f64 = 0.2;

/// The bytes that an engine reads of these prompts, if it reads each long start once.
fn bytes_read(mut prompts: Vec<String>) -> usize {
    prompts.sort_unstable();
    let shared = prompts
        .windows(2)
        .map(|pair| common_length(pair[0].as_bytes(), pair[1].as_bytes()));
    prompts.iter().map(String::len).sum::<usize>()
        - shared
            .filter(|length| *length >= WORTH_SHARING)
            .sum::<usize>()
}

fn prompts(table: &InputTable, rows: &[Vec<Cell>], moved: Option<usize>) -> Vec<String> {
    let mut prompts = Vec::new();
    for row in rows {
        for question in &table.questions {
            let mut rest = row.clone();
            let moved = moved.filter(|moved| question.used_cells().any(|cell| cell == *moved));
            let front = moved.map_or(Cell::Null, |moved| {
                std::mem::replace(&mut rest[moved], Cell::Null)
            });
            prompts.push(format!("{}{}", front.text(), question.text(&rest)));
        }
    }
    prompts
}

pub(super) fn on_order(table: &InputTable) -> Result<Option<String>> {
    if table
        .questions
        .iter()
        .any(|question| question.asked.prompt.is_none())
    {
        return Ok(None);
    }
    let mut rows = Vec::new();
    let mut bytes = 0;
    for row in table.rows()? {
        let row = row?;
        bytes += table
            .questions
            .iter()
            .map(|question| question.text(&row).len() + size_of::<String>())
            .sum::<usize>();
        rows.push(row);
        if bytes > SAMPLE_BYTES {
            break;
        }
    }
    let as_written = bytes_read(prompts(table, &rows, None)).max(1);
    let cells = 0..rows.first().map_or(0, Vec::len);
    let best = cells
        .map(|cell| (bytes_read(prompts(table, &rows, Some(cell))), cell))
        .min();
    Ok(best.and_then(|(moved, cell)| {
        let saving = 1.0 - moved as f64 / as_written as f64;
        (saving >= LEAST_SAVING).then(|| {
            format!(
                "with {{{}}} at the very start of each prompt, before any system text that differs, the engine would read about {:.0}% less",
                table.name_of_cell(cell),
                saving * 100.0
            )
        })
    }))
}
