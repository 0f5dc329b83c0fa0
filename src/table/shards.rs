//! Several files of one shape as one table.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Column, ReadOptions, Rows, Table, TableSource, Type};
use crate::error::{Context, Error, Result};

impl Table {
    /// Shards must have the same columns, in any order. `root` is the input that was named first.
    pub fn of_shards(
        root: &Path,
        paths: &[PathBuf],
        reading: &ReadOptions,
        needed: &[&str],
    ) -> Result<Self> {
        let is_one_folder = paths
            .windows(2)
            .all(|pair| pair[0].parent() == pair[1].parent());
        let mut shards = Vec::new();
        for path in paths {
            // The folders above what was named may be called anything, such as `lr=0.1`.
            let partitions = if is_one_folder {
                path.strip_prefix(root).unwrap_or(Path::new(""))
            } else {
                path
            };
            shards.push(Self::open(path, reading, needed)?.with_partition(partitions));
        }
        if shards.len() == 1 {
            return Ok(shards.remove(0));
        }
        let first = shards.first().context("there is no input")?;
        let mut columns = first.columns.clone();
        for shard in &shards {
            let positions = shard
                .positions_of(&columns)
                .filter(|_| shard.columns.len() == columns.len())
                .ok_or_else(|| {
                    Error::usage(format!(
                        "{} has other columns than {}",
                        shard.path.display(),
                        first.path.display()
                    ))
                    .because(format!(
                        "they are {}, and not {}",
                        shard.listed_columns(),
                        first.listed_columns()
                    ))
                    .with_hint("name only the parts of one table")
                })?;
            for (column, position) in columns.iter_mut().zip(positions) {
                if column.holds != shard.columns[position].holds {
                    column.holds = Type::Text;
                }
            }
        }
        let notes = shards
            .iter()
            .flat_map(|shard| shard.notes.clone())
            .collect();
        Ok(Self {
            path: first.path.clone(),
            columns,
            notes,
            source: TableSource::Shards(shards.into()),
            partition: Vec::new(),
        })
    }
}

/// Only one shard is open at a time.
pub(super) fn rows(shards: Arc<[Table]>, columns: Vec<Column>) -> Rows {
    Box::new((0..shards.len()).flat_map(move |shard| {
        let shard = &shards[shard];
        let rows = shard.rows(&shard.positions_of(&columns).unwrap_or_default());
        rows.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
    }))
}
