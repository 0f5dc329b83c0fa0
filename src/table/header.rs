//! Finding a table's header among its first rows, and with it the delimiter.

use std::cmp::Reverse;
use std::collections::HashSet;

use csv::StringRecord;

use crate::error::{Error, Result};

/// The first rows, as they read with one delimiter.
pub(super) struct Sample {
    pub delimiter: u8,
    pub rows: Vec<StringRecord>,
}

pub(super) struct Header {
    pub delimiter: u8,
    pub position: usize,
    pub names: Vec<String>,
}

/// Without the empty cells that a spreadsheet leaves at the end.
fn width(row: &StringRecord) -> usize {
    let blank = row.iter().rev().take_while(|cell| cell.trim().is_empty());
    row.len() - blank.count()
}

/// The first row that has the needed names, and is as wide as the rows beneath it. If none has them, it is the likeliest
/// header, whose names the user can then be told. Of equal samples the first wins.
pub(super) fn find(samples: &[Sample], needed: &[&str]) -> Option<Header> {
    let mut candidates = Vec::new();
    for sample in samples {
        for (position, row) in sample
            .rows
            .iter()
            .enumerate()
            .filter(|(_, row)| width(row) > 0)
        {
            let has = |name: &&&str| row.iter().any(|cell| cell.trim() == name.trim());
            let known_names = needed.iter().filter(has).count();
            let beneath = &sample.rows[position + 1..];
            let as_wide = beneath
                .iter()
                .filter(|below| below.len() == row.len() && width(below) <= width(row));
            let fitting_rows = if width(row) > 1 || known_names > 0 {
                1 + as_wide.count()
            } else {
                0
            };
            let rank = (Reverse((known_names, fitting_rows, width(row))), position);
            candidates.push((rank, sample.delimiter, row));
        }
    }
    let ((_, position), delimiter, row) = candidates.into_iter().min_by_key(|(rank, ..)| *rank)?;
    let names = row.iter().take(width(row)).map(String::from).collect();
    Some(Header {
        delimiter,
        position,
        names,
    })
}

/// A second `text` becomes `text.1`, as in pandas, if the user allows it. Columns without a name need no leave.
pub(super) fn distinct(names: Vec<String>, may_rename: bool) -> Result<Vec<String>> {
    let given: HashSet<_> = names.iter().cloned().collect();
    let mut taken = HashSet::new();
    let mut distinct = Vec::new();
    for mut name in names {
        if taken.contains(name.trim()) {
            if !may_rename && !name.trim().is_empty() {
                let hint = format!("give --rename-duplicates, which calls the second one {name}.1");
                return Err(Error::new(format!("it has two columns called {name}")).with_hint(hint));
            }
            let mut numbered = (1..).map(|number| format!("{name}.{number}"));
            let free = numbered.find(|other| !taken.contains(other) && !given.contains(other));
            name = free.unwrap_or_default();
        }
        taken.insert(name.trim().to_owned());
        distinct.push(name);
    }
    Ok(distinct)
}
