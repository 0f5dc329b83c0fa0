//! The columns of a partitioned Parquet table that are not in its files, but in their folders' names: `year=2020/0.parquet`.

use std::path::Path;

use percent_encoding::percent_decode_str;

use super::Cell;

const MISSING: &str = "__HIVE_DEFAULT_PARTITION__";

/// Each column's name, with its value for every row of the file at this path.
pub(super) fn cells_of(path: &Path) -> Vec<(String, Cell)> {
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let folders = path.parent().into_iter().flatten();
    let pairs = folders.filter_map(|folder| folder.to_str()?.split_once('='));
    let cell = |value| match value {
        MISSING => Cell::Null,
        _ => Cell::Text(decoded(value)),
    };
    pairs
        .map(|(name, value)| (decoded(name), cell(value)))
        .collect()
}

/// Puts these cells at their positions in a row. The positions rise.
pub(super) fn insert(mut row: Vec<Cell>, cells: &[(usize, Cell)]) -> Vec<Cell> {
    for (position, cell) in cells {
        row.insert(*position, cell.clone());
    }
    row
}
