//! The columns of a partitioned Parquet table that are not in its files, but in their folders' names: `year=2020/0.parquet`.

use std::path::Path;

use percent_encoding::percent_decode_str;

use super::{Cell, Column, Table, TableSource, Type};

const MISSING: &str = "__HIVE_DEFAULT_PARTITION__";

impl Table {
    /// `path` is the part of its own that may name partitions.
    pub(super) fn with_partition(mut self, path: &Path) -> Self {
        for (name, cell) in cells_of(path) {
            if matches!(self.source, TableSource::Parquet) && self.position(&name).is_none() {
                self.columns.push(Column::new(name, Type::Text));
                self.partition.push(cell);
            }
        }
        self
    }

    /// Parts these positions into those of its file's own columns, and the cells for the others.
    pub(super) fn split_partition(&self, positions: &[usize]) -> (Vec<usize>, Vec<(usize, Cell)>) {
        let own = self.columns.len() - self.partition.len();
        let cell = |(at, position): (usize, &usize)| {
            Some((at, self.partition[position.checked_sub(own)?].clone()))
        };
        (
            positions
                .iter()
                .copied()
                .filter(|position| *position < own)
                .collect(),
            positions.iter().enumerate().filter_map(cell).collect(),
        )
    }

    /// Its last columns, which its file lacks.
    pub(super) fn partition_columns(&self) -> &[Column] {
        &self.columns[self.columns.len() - self.partition.len()..]
    }
}

/// Each column's name, with its value for every row of the file at this path.
fn cells_of(path: &Path) -> Vec<(String, Cell)> {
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
