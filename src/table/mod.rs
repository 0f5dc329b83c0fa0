//! Tables in files: CSV, TSV, JSON lines, Parquet and workbooks, read and written a row at a time. Several files of one
//! shape are one table, and so is a folder of pictures, documents or recordings.

mod compression;
mod delimited;
#[cfg(feature = "parquet")]
mod floats;
mod folder;
mod header;
#[cfg(feature = "parquet")]
mod int96;
mod json_lines;
mod listing;
mod npy;
#[cfg_attr(not(feature = "parquet"), path = "no_parquet.rs")]
mod parquet;
mod partition;
mod quotes;
pub(crate) mod records;
#[cfg_attr(not(feature = "media"), path = "no_workbook.rs")]
mod workbook;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use std::sync::Arc;

pub(crate) use self::compression::Compression;
pub(crate) use self::folder::{FileRow, Folder};
pub(crate) use self::listing::{ListedFile, Listing, is_data_name};
use bytes::{Buf, Bytes};
use encoding_rs::Encoding;
use serde_json::Value;

use crate::error::{Context, Error, Hint, Kind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Csv,
    Tsv,
    JsonLines,
    Parquet,
    Xlsx,
    /// `.xls` and `.ods`, which are only read.
    OtherWorkbook,
    /// NumPy's, for vectors. It is only written.
    Npy,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        let extension = Compression::without(path)
            .extension()
            .unwrap_or_default()
            .to_string_lossy();
        let is_plain = Compression::of(path).is_none();
        match extension.to_ascii_lowercase().as_str() {
            "csv" => Ok(Self::Csv),
            "tsv" | "tab" | "txt" => Ok(Self::Tsv),
            "jsonl" | "ndjson" | "json" => Ok(Self::JsonLines),
            "parquet" | "pq" if is_plain => Ok(Self::Parquet),
            "xlsx" if is_plain => Ok(Self::Xlsx),
            "xlsm" | "xls" | "ods" if is_plain => Ok(Self::OtherWorkbook),
            "npy" if is_plain => Ok(Self::Npy),
            _ => Err(Error::usage(format!("cannot tell the format of {} from its name", path.display()))
                .with_hint("a table's name ends in .parquet or .xlsx; or in .csv, .tsv or .jsonl, which .gz or .zst may follow")),
        }
    }

    pub fn is_delimited(self) -> bool {
        matches!(self, Self::Csv | Self::Tsv)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cell {
    /// A JSON line that lacks the key.
    Missing,
    Null,
    Text(String),
    /// A number, a truth value, a list or an object, as it was written.
    Json(String),
    /// A float's NaN, which is also how pandas marks a missing number.
    NotANumber,
    Vector(Vec<f32>),
}

impl Cell {
    pub fn is_empty(&self) -> bool {
        *self == Self::NotANumber || self.text().trim().is_empty()
    }
    pub fn of_json(json: &[u8]) -> Self {
        let json = String::from_utf8_lossy(json);
        match json.as_bytes() {
            b"null" => Self::Null,
            [b'"', ..] => Self::Text(serde_json::from_str(&json).unwrap_or_default()),
            // Outside its strings, JSON may hold line breaks, and a line may not.
            _ => Self::Json(json.replace(['\n', '\r'], "")),
        }
    }

    pub fn text(&self) -> &str {
        match self {
            Self::Text(text) | Self::Json(text) => text,
            Self::NotANumber => "NaN",
            Self::Missing | Self::Null | Self::Vector(_) => "",
        }
    }

    fn to_json(&self) -> String {
        match self {
            Self::Missing | Self::Null => "null".into(),
            Self::NotANumber => "\"NaN\"".into(),
            Self::Text(text) => Value::from(text.as_str()).to_string(),
            Self::Json(json) => json.clone(),
            Self::Vector(numbers) => serde_json::to_string(numbers).unwrap_or_default(),
        }
    }
}

/// What a column holds, for a format that has types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Text,
    Integer,
    Number,
    Boolean,
    Vector,
}

impl Type {
    /// Whether a typed column keeps this cell's number as it is.
    pub fn can_hold(self, cell: &Cell) -> bool {
        /// More than this many digits do not come back from a 64-bit float.
        const FLOAT_DIGITS: usize = 17;
        const MAX_EXACT_FLOAT: u64 = 1 << 53;
        let Cell::Json(number) = cell else {
            return true;
        };
        let is_whole = !number.contains(['.', 'e', 'E']);
        let is_exact = match number.parse::<f64>() {
            Ok(_) if is_whole => number
                .parse::<i64>()
                .is_ok_and(|whole| whole.unsigned_abs() <= MAX_EXACT_FLOAT),
            Ok(float) => {
                let digits = number
                    .split(['e', 'E'])
                    .next()
                    .unwrap_or_default()
                    .replace(['-', '.'], "");
                let digits = digits.trim_matches('0');
                float.is_finite()
                    && digits.len() <= FLOAT_DIGITS
                    && (float != 0.0 || digits.is_empty())
            }
            Err(_) => false,
        };
        match self {
            Self::Integer => {
                number.parse::<i64>().is_ok()
                    || (is_exact
                        && number
                            .parse::<f64>()
                            .is_ok_and(|float| float.abs() <= MAX_EXACT_FLOAT as f64))
            }
            Self::Number => is_exact,
            Self::Text | Self::Boolean | Self::Vector => true,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Column {
    pub name: String,
    pub holds: Type,
}

impl Column {
    pub fn new(name: impl Into<String>, holds: Type) -> Self {
        Self {
            name: name.into(),
            holds,
        }
    }
}

/// What the user has said of a file, where it could be read in more than one way.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct ReadOptions {
    pub encoding: Option<String>,
    pub delimiter: Option<char>,
    /// The rows above the header, not counting empty lines.
    pub skipped_rows: Option<usize>,
    pub ignores_quotes: bool,
    pub renames_duplicates: bool,
    /// A workbook's, by its name or its number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sheet: Option<String>,
    /// The text to read in place of the file's own: that of a workbook's sheet.
    #[serde(skip)]
    converted: Option<Bytes>,
}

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

const READING_HINT: &str = "check that the file is whole, and is packed as its name says";
const ENCODING_HINT: &str = "give its encoding, such as --encoding windows-1252 for Excel's plain CSV in Western Europe and America, or utf-16le";

fn open(path: &Path) -> Result<File> {
    let file = File::open(path)
        .context("it cannot be opened")
        .hint("check the input's path")?;
    if !file.metadata().is_ok_and(|file| file.is_file()) {
        return Err(Error::new("it is not a plain file")
            .with_hint("the input is read more than once, so save it to a file first"));
    }
    Ok(file)
}

/// As UTF-8. A byte order mark wins over the user's word. Without either, the bytes are left for the parser to judge.
fn open_text(path: &Path, reading: &ReadOptions) -> Result<impl Read + Send + use<>> {
    let named = |label: &String| {
        let encoding = Encoding::for_label(label.as_bytes());
        encoding
            .context(format!("there is no encoding {label}"))
            .hint(ENCODING_HINT)
    };
    let bytes: Box<dyn Read + Send> = match &reading.converted {
        Some(text) => Box::new(text.clone().reader()),
        None => Compression::unpacked(path, open(path)?).context("it cannot be opened")?,
    };
    Ok(encoding_rs_io::DecodeReaderBytesBuilder::new()
        .encoding(reading.encoding.as_ref().map(named).transpose()?)
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes))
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

    /// Shards must have the same columns, in any order.
    pub fn of_shards(paths: &[PathBuf], reading: &ReadOptions, needed: &[&str]) -> Result<Self> {
        if let [only] = paths {
            return Self::open(only, reading, needed);
        }
        let is_one_folder = paths
            .windows(2)
            .all(|pair| pair[0].parent() == pair[1].parent());
        let shards = paths
            .iter()
            .map(|path| Self::open(path, reading, needed))
            .map(|shard| {
                if is_one_folder {
                    shard
                } else {
                    shard.map(Self::with_partition)
                }
            })
            .collect::<Result<Vec<_>>>()?;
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

    fn with_partition(mut self) -> Self {
        for (name, cell) in partition::cells_of(&self.path) {
            if matches!(self.source, TableSource::Parquet) && self.position(&name).is_none() {
                self.columns.push(Column::new(name, Type::Text));
                self.partition.push(cell);
            }
        }
        self
    }

    /// Parts these positions into those of its file's own columns, and the cells for the others.
    fn split_partition(&self, positions: &[usize]) -> (Vec<usize>, Vec<(usize, Cell)>) {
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

    pub fn of_files(root: &Path, files: &[ListedFile], needed: &[&str]) -> Result<Self> {
        let folder = Folder::read(files, needed)?;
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
                return Ok(rows_of_shards(shards.clone(), self.columns_at(positions)));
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
        let sources = Vec::from_iter(self.parts().iter().map(|part| part.path.clone()));
        let is_parquet = self
            .parts()
            .iter()
            .all(|part| matches!(part.source, TableSource::Parquet) && part.partition.is_empty());
        Ok(match format {
            Format::Csv | Format::Tsv => (delimited::writer(file, format, &columns)?, all),
            Format::JsonLines => (json_lines::writer(file, columns), all),
            Format::Xlsx | Format::OtherWorkbook => (workbook::writer(file, &columns)?, all),
            // It copies them itself, with their types.
            Format::Parquet if is_parquet && parquet::are_alike(&sources)? => {
                (parquet::writer(file, sources, added.to_vec())?, Vec::new())
            }
            Format::Parquet => (parquet::writer(file, Vec::new(), columns)?, all),
            Format::Npy => (npy::writer(file), Vec::new()),
        })
    }
}

/// Only one shard is open at a time.
fn rows_of_shards(shards: Arc<[Table]>, columns: Vec<Column>) -> Rows {
    Box::new((0..shards.len()).flat_map(move |shard| {
        let shard = &shards[shard];
        let rows = shard.rows(&shard.positions_of(&columns).unwrap_or_default());
        rows.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
    }))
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
