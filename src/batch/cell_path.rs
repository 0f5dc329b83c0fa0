//! What a name in braces stands for: a column, or a part of one that holds JSON, as in `{data.text}` and `{choices.0}`.

use serde_json::value::RawValue;

use super::template::BRACE_HINT;
use crate::error::{Error, Result};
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

    /// `cell` is the column's, in the row of this number.
    pub fn follow(&self, mut cell: Cell, row: u64) -> Result<Cell> {
        for key in &self.keys {
            cell = part_of(cell.text(), key).map_err(|error| {
                Error::usage(format!(
                    "cannot find {key:?} in row {row}, whose cell is not valid JSON"
                ))
                .because(error)
                .with_hint("save that column as JSON, with double quotes, and with null for NaN")
            })?;
        }
        Ok(cell)
    }
}

fn part_of(json: &str, key: &str) -> serde_json::Result<Cell> {
    let part = match json.trim_start().chars().next() {
        Some('[') => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            let item = key
                .parse()
                .ok()
                .and_then(|position: usize| items.get(position));
            item.map(|item| Cell::of_json(item.get().as_bytes()))
        }
        Some('{') => Fields::parse(&json.to_owned().into())?
            .raw(key)
            .map(Cell::of_json),
        _ => None,
    };
    Ok(part.unwrap_or(Cell::Missing))
}

/// Collects the cells that questions name.
pub(super) struct NeededCells<'a> {
    pub table: &'a Table,
    pub paths: Vec<CellPath>,
}

impl NeededCells<'_> {
    pub fn position(&mut self, name: &str) -> Result<usize> {
        let shown = self.table.path.display();
        let Some(path) = CellPath::find(self.table, name) else {
            let listed = format!("its columns are {}", self.table.listed_columns());
            let looks_like_json = name.contains(['"', ':']);
            let hint = if looks_like_json {
                format!("{BRACE_HINT}; {listed}")
            } else {
                listed
            };
            return Err(Error::usage(format!("{shown} has no column {name:?}")).with_hint(hint));
        };
        if let Some(position) = self.paths.iter().position(|known| *known == path) {
            return Ok(position);
        }
        if path.is_nested() && !self.has_any(&path)? {
            return Err(Error::usage(format!("no row of {shown} has {name:?}"))
                .with_hint("after a column's name and a dot comes a key of the JSON object in it, or a position in its list"));
        }
        self.paths.push(path);
        Ok(self.paths.len() - 1)
    }

    fn has_any(&self, path: &CellPath) -> Result<bool> {
        for (number, row) in (1..).zip(self.table.rows(&[path.column])?) {
            for cell in row? {
                if path.follow(cell, number)? != Cell::Missing {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    pub fn names_no_column(&self) -> Error {
        let path = self.table.path.display();
        Error::usage(format!(
            "the prompt names no column of {path}, so every row would get the same one"
        ))
        .with_hint(format!(
            "put a column's name in braces, as in 'Is this positive? {{text}}', or --attach one that holds pictures; its columns are {}",
            self.table.listed_columns()
        ))
    }
}
