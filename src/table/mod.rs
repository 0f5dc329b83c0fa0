//! Tables in files: CSV, TSV, JSON lines, Parquet and workbooks, read and written a row at a time. Several files of one
//! shape are one table, and so is a folder of pictures, documents or recordings.

mod cell;
mod compression;
mod delimited;

mod folder;
mod format;
mod header;

mod json_lines;
mod listing;
mod npy;
#[cfg_attr(not(feature = "parquet"), path = "no_parquet.rs")]
mod parquet;
mod partition;
mod quotes;
mod reading;
pub(crate) mod records;
mod shards;
#[cfg_attr(not(feature = "media"), path = "no_workbook.rs")]
mod workbook;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use self::cell::{Cell, Column, Type};
pub(crate) use self::compression::Compression;
pub(crate) use self::folder::{FileRow, Folder};
pub(crate) use self::format::Format;
pub(crate) use self::listing::{ListedFile, Listing, is_data_name};
pub(crate) use self::reading::ReadOptions;
use self::reading::{ENCODING_HINT, READING_HINT, open_text};
use crate::error::{Error, Kind, Result};

pub(crate) type Rows = Box<dyn Iterator<Item = Result<Vec<Cell>>> + Send>;

pub(crate) struct Table {
    pub path: PathBuf,
    pub columns: Vec<Column>,
    /// What its user should know of how it was read.
    pub notes: Vec<String>,
    source: TableSource,
    /// The values of its last columns, which its path gives.
    partition: Vec<Cell>,
}

enum TableSource {
    Delimited(delimited::DelimitedLayout),
    JsonLines(ReadOptions),
    Parquet,
    Shards(Arc<[Table]>),
    Folder(Arc<Folder>),
}

fn unreadable(path: &Path, error: Error) -> Error {
    error
        .of_kind(Kind::Usage)
        .during(format!("cannot read {}", path.display()))
}

impl Table {
    /// `needed` are names of columns, which show where a header is and what separates its cells.
    pub fn open(path: &Path, reading: &ReadOptions, needed: &[&str]) -> Result<Self> {
        let format = Format::of(path)?;
        let mut notes = Vec::new();
        let delimited = |reading: &ReadOptions| {
            delimited::survey(path, format, reading, needed)
                .map(|(columns, layout)| (columns, TableSource::Delimited(layout)))
        };
        let opened = match format {
            Format::Xlsx | Format::OtherWorkbook => {
                crate::media::guarded(|| workbook::sheet_as_csv(path, reading.sheet.as_deref()))
                    .and_then(|(csv, note)| {
                        notes.extend(note);
                        let converted = Some(csv.into());
                        delimited(&ReadOptions {
                            encoding: None,
                            delimiter: Some(','),
                            ignores_quotes: false,
                            converted,
                            ..reading.clone()
                        })
                    })
            }
            _ if reading.sheet.is_some() => {
                Err(Error::new("it is no workbook").with_hint("leave out --sheet"))
            }
            Format::Csv | Format::Tsv => delimited(reading),
            _ if reading.skipped_rows.is_some() => {
                Err(Error::new("it has no header with rows above it")
                    .with_hint("leave out --skip-rows"))
            }
            Format::JsonLines => json_lines::survey(path, reading)
                .map(|columns| (columns, TableSource::JsonLines(reading.clone()))),
            Format::Parquet => parquet::survey(path).map(|columns| (columns, TableSource::Parquet)),
            Format::Npy => {
                Err(Error::new("it holds no text").with_hint("give a table as the input"))
            }
        };
        let (columns, source) =
            opened.map_err(|error| unreadable(path, error.or_hint("check the input's path")))?;
        if let TableSource::Delimited(layout) = &source {
            notes.extend(layout.notes(path));
        }
        Ok(Self {
            path: path.into(),
            columns,
            notes,
            source,
            partition: Vec::new(),
        })
    }

    pub fn of_files(
        root: &Path,
        files: &[ListedFile],
        reading: &ReadOptions,
        needed: &[&str],
    ) -> Result<Self> {
        let folder = Folder::read(files, reading, needed)?;
        Ok(Self {
            path: root.into(),
            columns: folder.columns.clone(),
            notes: Vec::new(),
            source: TableSource::Folder(folder.into()),
            partition: Vec::new(),
        })
    }

    pub fn folder(&self) -> Option<&Folder> {
        match &self.source {
            TableSource::Folder(folder) => Some(folder),
            _ => None,
        }
    }

    /// The files that its rows come from, in their order.
    fn parts(&self) -> &[Self] {
        match &self.source {
            TableSource::Shards(shards) => shards,
            _ => std::slice::from_ref(self),
        }
    }

    fn paths(&self) -> Vec<PathBuf> {
        self.parts().iter().map(|part| part.path.clone()).collect()
    }

    fn is_parquet(&self) -> bool {
        self.parts()
            .iter()
            .all(|part| matches!(part.source, TableSource::Parquet))
    }

    fn positions_of(&self, columns: &[Column]) -> Option<Vec<usize>> {
        columns
            .iter()
            .map(|column| self.position(&column.name))
            .collect()
    }

    fn columns_at(&self, positions: &[usize]) -> Vec<Column> {
        positions
            .iter()
            .map(|position| self.columns[*position].clone())
            .collect()
    }

    pub fn listed_columns(&self) -> String {
        header::listed(self.columns.iter().map(|column| column.name.as_str()))
    }

    /// Refuses columns that would reach a prompt as something other than what they hold.
    pub fn check_has_text(&self, positions: &[usize]) -> Result<()> {
        for part in self
            .parts()
            .iter()
            .filter(|part| matches!(part.source, TableSource::Parquet))
        {
            let positions = part
                .positions_of(&self.columns_at(positions))
                .unwrap_or_default();
            parquet::check_has_text(&part.path, &part.split_partition(&positions).0)
                .map_err(|error| unreadable(&part.path, error))?;
        }
        Ok(())
    }

    /// Parquet has values that no other format can take, and NumPy's rows are known only by their positions.
    pub fn check_writable_as(&self, format: Format) -> Result<()> {
        match (&self.source, format) {
            (_, Format::OtherWorkbook) => {
                Err(Error::usage("llmjob writes workbooks only as .xlsx")
                    .with_hint("name such an output"))
            }
            (TableSource::Folder(_), Format::Npy) => Err(Error::usage(
                ".npy would not say which file each vector is of",
            )
            .with_hint("name an output that ends in .parquet or .jsonl")),
            (TableSource::Shards(_), Format::Parquet) if self.is_parquet() => {
                parquet::check_joinable(&self.paths())
            }
            (TableSource::Shards(shards), _) => shards
                .iter()
                .try_for_each(|shard| shard.check_writable_as(format)),
            (
                TableSource::Delimited(delimited::DelimitedLayout {
                    first_gap: Some(line),
                    ..
                }),
                Format::Npy,
            ) => {
                let problem = format!(
                    "line {line} of {} is empty, so the vectors after it would be out of step with its rows",
                    self.path.display()
                );
                Err(Error::usage(problem).with_hint(
                    "remove the empty rows, or name an output that ends in .parquet or .jsonl",
                ))
            }
            (
                TableSource::Parquet,
                Format::Csv | Format::Tsv | Format::JsonLines | Format::Xlsx,
            ) => {
                let all = Vec::from_iter(0..self.columns.len());
                self.rows(&all)?.try_for_each(|row| row.map(drop))
            }
            _ => Ok(()),
        }
    }

    /// Spaces around a name in a header do not matter.
    pub fn position(&self, name: &str) -> Option<usize> {
        let names = || self.columns.iter().map(|column| column.name.as_str());
        names()
            .position(|known| known == name)
            .or_else(|| names().position(|known| known.trim() == name.trim()))
    }

    /// Each row's cells in these columns.
    pub fn rows(&self, positions: &[usize]) -> Result<Rows> {
        let (positions, of_partition) = self.split_partition(positions);
        let positions = &positions[..];
        let names = || Vec::from_iter(positions.iter().map(|at| self.columns[*at].name.clone()));
        let rows = match &self.source {
            TableSource::Delimited(layout) => {
                delimited::rows(&self.path, layout, positions.to_vec())
            }
            TableSource::JsonLines(reading) => json_lines::rows(&self.path, reading, names()),
            TableSource::Parquet => parquet::rows(&self.path, positions, names()),
            TableSource::Folder(folder) => return Ok(folder.clone().cells(positions.to_vec())),
            TableSource::Shards(shards) => {
                return Ok(shards::rows(shards.clone(), self.columns_at(positions)));
            }
        };
        let path = self.path.clone();
        let rows = rows.map_err(|error| unreadable(&path, error))?;
        Ok(Box::new(rows.map(move |row| {
            row.map(|row| partition::insert(row, &of_partition))
                .map_err(|error| unreadable(&path, error))
        })))
    }

    /// Writes this table's columns and then `added`. Returns which of its own the writer must be given for each row.
    pub fn writer(
        &self,
        format: Format,
        file: File,
        added: &[Column],
    ) -> Result<(Box<dyn TableWriter>, Vec<usize>)> {
        let columns = [&self.columns[..], added].concat();
        let all = Vec::from_iter(0..self.columns.len());
        Ok(match format {
            Format::Csv | Format::Tsv => (delimited::writer(file, format, &columns)?, all),
            Format::JsonLines => (json_lines::writer(file, columns), all),
            Format::Xlsx | Format::OtherWorkbook => (workbook::writer(file, &columns)?, all),
            // It copies them itself, with their types.
            Format::Parquet if self.is_parquet() => {
                let of_partition = self.parts()[0].partition_columns();
                let positions = self.positions_of(of_partition).unwrap_or_default();
                (
                    parquet::writer(file, self.paths(), [of_partition, added].concat())?,
                    positions,
                )
            }
            Format::Parquet => (parquet::writer(file, Vec::new(), columns)?, all),
            Format::Npy => (npy::writer(file), Vec::new()),
        })
    }
}

pub(crate) trait TableWriter {
    /// Comes before the one or more rows that are written for each of the input's.
    fn start_input_row(&mut self) -> Result<()> {
        Ok(())
    }

    fn write(&mut self, row: &[Cell]) -> Result<()>;

    fn finish(self: Box<Self>) -> Result<()>;
}

const UNWRITABLE: &str = "the table cannot be written";
