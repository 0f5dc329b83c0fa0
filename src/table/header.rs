//! Finding a table's header among its first rows, and with it the delimiter.

use std::cmp::Reverse;
use std::collections::HashSet;

use csv::StringRecord;

use crate::error::{Error, Result};

const MOST_NAMES_SHOWN: usize = 40;

/// The first rows, as they read with one delimiter.
pub(super) struct Sample {
    pub delimiter: u8,
    pub rows: Vec<StringRecord>,
}

pub(super) struct Header {
    pub delimiter: u8,
    pub position: usize,
    /// Where it starts in the text.
    pub offset: u64,
    pub names: Vec<String>,
}

/// Without the empty cells that a spreadsheet leaves at the end.
fn width(row: &StringRecord) -> usize {
    let blank = row.iter().rev().take_while(|cell| cell.trim().is_empty());
    row.len() - blank.count()
}

/// The first row that has the needed names, and is as wide as the rows beneath it. If none has them, it is the likeliest
/// header, whose names the user can then be told. Of equal samples the first wins.
pub(super) fn find(
    samples: &[Sample],
    needed: &[&str],
    given_position: Option<usize>,
) -> Result<Header> {
    let mut candidates = Vec::new();
    for sample in samples {
        for (position, row) in sample.rows.iter().enumerate() {
            if width(row) == 0 || given_position.is_some_and(|given| given != position) {
                continue;
            }
            let known_names = needed.iter().filter(|name| has(row, name)).count();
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
            candidates.push((rank, sample));
        }
    }
    let best = candidates.into_iter().min_by_key(|(rank, _)| *rank);
    let Some(((_, position), sample)) = best else {
        return Err(match given_position {
            None => {
                Error::new("it is empty").with_hint("a table has a header, and rows beneath it")
            }
            Some(count) => Error::new(format!("it has no header after {count} rows"))
                .with_hint("correct --skip-rows, which does not count empty lines"),
        });
    };
    let row = &sample.rows[position];
    if given_position.is_none() {
        check_is_no_data(row, &sample.rows[..position], needed)?;
    }
    // A column may have no name, and still hold something.
    let widest = sample.rows[position..].iter().map(width).max().unwrap_or(0);
    Ok(Header {
        delimiter: sample.delimiter,
        position,
        offset: row.position().map_or(0, csv::Position::byte),
        names: row.iter().take(widest).map(String::from).collect(),
    })
}

fn has(row: &StringRecord, name: &str) -> bool {
    row.iter().any(|cell| cell.trim() == name.trim())
}

/// A cell may happen to hold the name that the user has misspelt. A title is narrower than a header, or reads as prose
/// or as a date.
fn check_is_no_data(row: &StringRecord, above: &[StringRecord], needed: &[&str]) -> Result<()> {
    let could_be_name = |cell: &str| !cell.starts_with(|c: char| c == ' ' || c.is_ascii_digit());
    let names = width(row).max(2);
    let could_be_header = |other: &&StringRecord| {
        // pandas gives its index no name.
        let filled = other.iter().skip(1).filter(|cell| !cell.is_empty());
        1 + filled.count() >= names && other.iter().all(could_be_name)
    };
    let Some(other) = above.iter().find(could_be_header) else {
        return Ok(());
    };
    let Some(name) = needed
        .iter()
        .find(|name| has(row, name) && !has(other, name))
    else {
        return Ok(());
    };
    let count = above.len();
    Err(Error::new(format!("it has no column {name:?}")).with_hint(format!(
        "its columns are {}; if its header is rather row {}, which has that name, give --skip-rows {count}",
        listed(other.iter()),
        count + 1,
    )))
}

/// For a message. What cannot be seen, such as a no-break space, is spelt out.
pub(crate) fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let spelt_out = |name: &str| {
        name.chars()
            .flat_map(char::escape_debug)
            .collect::<String>()
    };
    Vec::from_iter(names.take(MOST_NAMES_SHOWN).map(spelt_out)).join(", ")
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
