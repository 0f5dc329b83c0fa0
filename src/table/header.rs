//! Finding a table's header among its first rows, and with it the delimiter.
//!
//! Both are found from the table's shape. The names that the prompt needs can keep a row from being skipped as a
//! title, but are never searched for: a cell further down may hold the same word.

use std::collections::{BTreeMap, HashMap, HashSet};

use std::ops::RangeFrom;

use csv::StringRecord;

use crate::error::{Error, Result};

const MAX_NAMES_SHOWN: usize = 40;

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

fn has(row: &StringRecord, name: &str) -> bool {
    row.iter().any(|cell| cell.trim() == name.trim())
}

impl Sample {
    /// Each with its position.
    fn filled_rows(&self) -> impl Iterator<Item = (usize, &StringRecord)> + Clone {
        self.rows
            .iter()
            .enumerate()
            .filter(|(_, row)| width(row) > 0)
    }

    /// How many cells most rows have, of those that this delimiter splits, and how many rows have that many.
    /// `None` if it splits only the odd row, as a comma does in a column of sentences.
    fn usual_length(&self) -> Option<(usize, usize)> {
        let mut counts = BTreeMap::new();
        for (_, row) in self.filled_rows().filter(|(_, row)| row.len() > 1) {
            *counts.entry(row.len()).or_insert(0) += 1;
        }
        let (length, count) = counts.into_iter().max_by_key(|(_, count)| *count)?;
        let from_first = self
            .filled_rows()
            .skip_while(|(_, row)| row.len() != length)
            .count();
        let splits_first = self
            .filled_rows()
            .next()
            .is_some_and(|(_, row)| row.len() > 1);
        (splits_first || (count > 1 && count * 2 > from_first)).then_some((length, count))
    }

    /// The first row that is no title. A title has fewer cells than the table, or leaves half of them empty, or reads
    /// as prose or as a date while the next row names a column of numbers.
    fn header_position(&self) -> Option<usize> {
        let mut rows = self.filled_rows();
        let Some((length, _)) = self.usual_length() else {
            return rows.next().map(|(position, _)| position);
        };
        let usual_rows = rows.clone().filter(|(_, row)| row.len() == length);
        let table_width = usual_rows.map(|(_, row)| width(row)).max().unwrap_or(0);
        let is_full = |row: &StringRecord| {
            // pandas gives its index no name.
            let names = 1 + row
                .iter()
                .skip(1)
                .filter(|cell| !cell.trim().is_empty())
                .count();
            row.len() >= length && names * 2 > table_width
        };
        let mut full_rows = rows.clone().filter(|(_, row)| is_full(row));
        let is_prose = |row: &StringRecord| {
            row.iter()
                .any(|cell| cell.starts_with(|c: char| c == ' ' || c.is_ascii_digit()))
        };
        match (full_rows.next(), full_rows.next()) {
            (Some((_, first)), Some((next, second)))
                if is_prose(first)
                    && !is_prose(second)
                    && width(second) == table_width
                    && self.names_numbers(next) =>
            {
                Some(next)
            }
            (first, _) => first.or_else(|| rows.next()).map(|(position, _)| position),
        }
    }

    /// Whether this row has a word above a column in which every later row has a number.
    fn names_numbers(&self, position: usize) -> bool {
        let is_number = |cell: &str| cell.trim().starts_with(|c: char| c.is_ascii_digit());
        let later = self.filled_rows().filter(|(other, _)| *other > position);
        let holds_numbers = |column| {
            later
                .clone()
                .all(|(_, row)| row.get(column).is_some_and(is_number))
        };
        later.clone().next().is_some() && (0..self.rows[position].len()).any(holds_numbers)
    }

    fn header_at(&self, position: usize) -> Header {
        let row = &self.rows[position];
        Header {
            delimiter: self.delimiter,
            position,
            offset: row.position().map_or(0, csv::Position::byte),
            names: row.iter().map(String::from).collect(),
        }
    }
}

/// Of samples that are equally good, the first wins.
pub(super) fn find(
    samples: &[Sample],
    needed: &[&str],
    given_position: Option<usize>,
) -> Result<Header> {
    if let Some(position) = given_position {
        return at(samples, needed, position).ok_or_else(|| {
            Error::new(format!("it has no header after {position} rows"))
                .with_hint("correct --skip-rows, which does not count empty lines")
        });
    }
    let regularity =
        |sample: &&Sample| sample.usual_length().map(|(length, count)| (count, length));
    let best = samples.iter().rev().max_by_key(regularity);
    let Some((sample, position)) =
        best.and_then(|sample| Some((sample, sample.header_position()?)))
    else {
        return Err(
            Error::new("it is empty").with_hint("a table has a header, and rows beneath it")
        );
    };
    let header = &sample.rows[position];
    let Some(first) = needed.first() else {
        return Ok(sample.header_at(position));
    };

    if needed.iter().all(|name| has(header, name)) {
        let has_like = |row: &StringRecord| {
            row.iter()
                .any(|cell| cell.trim().to_lowercase() == first.trim().to_lowercase())
        };
        let Some(other) = sample.rows[..position].iter().position(has_like) else {
            return Ok(sample.header_at(position));
        };
        return Err(Error::new(format!(
            "its header could be row {} or row {}",
            other + 1,
            position + 1
        ))
        .with_hint(format!(
            "give --skip-rows {other} or --skip-rows {position}"
        )));
    }
    // Taking an earlier row, or another delimiter, loses nothing.
    let mut earlier = (0..=position).filter_map(|position| at(samples, needed, position));
    if let Some(header) = earlier.find(|header| {
        needed
            .iter()
            .all(|name| header.names.iter().any(|known| known.trim() == name.trim()))
    }) {
        return Ok(header);
    }
    let missing = needed
        .iter()
        .find(|name| !has(header, name))
        .unwrap_or(first);
    let Some(lower) = sample
        .rows
        .iter()
        .skip(position + 1)
        .position(|row| has(row, missing))
    else {
        return Ok(sample.header_at(position));
    };
    let count = position + 1 + lower;
    Err(Error::new(format!("it has no column {missing:?}")).with_hint(format!(
        "its columns are {}; if its header is rather row {}, which has that name, give --skip-rows {count}", listed(header.iter().take(width(header))),
        count + 1,
    )))
}

/// This row as a header, with the delimiter that gives it most of the needed names, or else most cells.
fn at(samples: &[Sample], needed: &[&str], position: usize) -> Option<Header> {
    let rank = |sample: &&Sample| {
        let row = sample.rows.get(position).filter(|row| width(row) > 0)?;
        Some((
            needed.iter().filter(|name| has(row, name)).count(),
            width(row),
        ))
    };
    let best = samples
        .iter()
        .rev()
        .max_by_key(rank)
        .filter(|sample| rank(sample).is_some());
    best.map(|sample| sample.header_at(position))
}

/// For a message. What cannot be seen, such as a no-break space, is spelt out.
pub(crate) fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let spelt_out = |name: &str| {
        name.chars()
            .flat_map(char::escape_debug)
            .collect::<String>()
    };
    Vec::from_iter(names.take(MAX_NAMES_SHOWN).map(spelt_out)).join(", ")
}

/// A second `text` becomes `text.1`, as in pandas, if the user allows it. Columns without a name need no leave.
pub(super) fn distinct(names: Vec<String>, may_rename: bool) -> Result<Vec<String>> {
    let given: HashSet<_> = names.iter().cloned().collect();
    let mut taken = HashSet::new();
    let mut numbers: HashMap<String, RangeFrom<u64>> = HashMap::new();
    let mut distinct = Vec::new();
    for mut name in names {
        if taken.contains(name.trim()) {
            if !may_rename && !name.trim().is_empty() {
                let hint = format!("give --rename-duplicates, which calls the second one {name}.1");
                return Err(Error::new(format!("it has two columns called {name}")).with_hint(hint));
            }
            let unused = numbers.entry(name.trim().into()).or_insert(1..);
            let mut numbered = unused.map(|number| format!("{name}.{number}"));
            let free = numbered.find(|other| !taken.contains(other) && !given.contains(other));
            name = free.unwrap_or_default();
        }
        taken.insert(name.trim().to_owned());
        distinct.push(name);
    }
    Ok(distinct)
}
