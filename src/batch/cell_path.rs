//! What a name in braces stands for: a column, or a part of one that holds JSON, as in `{data.text}` and `{choices.0}`.

use serde_json::value::RawValue;

use crate::openai::Fields;
use crate::table::{Cell, Table};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct CellPath {
    pub column: usize,
    /// The keys of objects, and the positions in lists, from the outside in.
    keys: Vec<String>,
}

impl CellPath {
    /// A column whose own name has dots comes first.
    pub fn find(table: &Table, name: &str) -> Option<Self> {
        if let Some(column) = table.position(name) {
            return Some(Self {
                column,
                keys: Vec::new(),
            });
        }
        let (outer, key) = name.rsplit_once('.')?;
        let mut path = Self::find(table, outer)?;
        path.keys.push(key.into());
        Some(path)
    }

    pub fn is_nested(&self) -> bool {
        !self.keys.is_empty()
    }

    /// `cell` is the column's.
    pub fn follow(&self, cell: Cell) -> Cell {
        self.keys
            .iter()
            .try_fold(cell, |cell, key| part_of(cell.text(), key))
            .unwrap_or(Cell::Missing)
    }
}

fn part_of(json: &str, key: &str) -> Option<Cell> {
    if json.trim_start().starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
        return Some(Cell::of_json(
            items.get(key.parse::<usize>().ok()?)?.get().as_bytes(),
        ));
    }
    Fields::parse(&json.to_owned().into())
        .ok()?
        .raw(key)
        .map(Cell::of_json)
}
