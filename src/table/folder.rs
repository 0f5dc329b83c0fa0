//! Files as a table: a row for each, or for each page, with its `path`, its `page` and its `text`.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::listing::ListedFile;
use super::reading::as_utf8;
use super::{Cell, Column, ReadOptions, Rows, Type};
use crate::error::{Context, Error, Hint, Result};
use crate::media::{self, Medium};
use crate::store::Digest;

/// So many files are read side by side, and then their texts are put away.
const FILES_AT_ONCE: usize = 256;
const MAX_READERS: usize = 8;
const TEXT: &str = "text";

pub(crate) struct FileRow {
    pub path: PathBuf,
    name: String,
    pub medium: Medium,
    /// It counts from 1, in a kind of file that has pages.
    pub page: Option<usize>,
    /// Of the whole file, or why that cannot be used.
    pub digest: Result<Digest, Box<str>>,
    text: Range<u64>,
}

impl FileRow {
    /// It stays the same while other files come and go, and changes with this file's contents.
    pub fn key(&self) -> u64 {
        let hex = Digest::of(format!(
            "{:?} {:?} {}",
            self.page,
            self.digest.as_ref().ok().map(Digest::hex),
            self.name
        ))
        .hex();
        u64::from_str_radix(&hex[..16], 16).unwrap_or_default()
    }

    pub fn has_text(&self) -> bool {
        !self.text.is_empty()
    }
}

pub(crate) struct Folder {
    pub rows: Vec<FileRow>,
    /// Each row's position, by its key.
    positions: HashMap<u64, usize>,
    /// All the rows' texts. It has no name.
    texts: File,
    pub columns: Vec<Column>,
}

struct Inspection {
    digest: Digest,
    /// The text of each page.
    pages: Vec<String>,
}

fn inspect(file: &ListedFile, reading: &ReadOptions, wants_text: bool) -> Result<Inspection> {
    if matches!(file.medium, Medium::Picture | Medium::Recording) {
        media::open(&file.path)?;
        return Ok(Inspection {
            digest: Digest::of_file(&file.path)?,
            pages: vec![String::new()],
        });
    }
    let bytes = media::read(&file.path)?;
    let digest = Digest::of(&bytes);
    let pages = match file.medium {
        Medium::Pdf => media::pdf::texts(bytes, wants_text)?,
        Medium::Text => vec![crate::text::read("it", as_utf8(&bytes[..], reading)?)?],
        _ => vec![String::new(); media::picture::count_pages(&bytes)?],
    };
    Ok(Inspection { digest, pages })
}

fn inspect_all(
    files: &[ListedFile],
    reading: &ReadOptions,
    wants_text: bool,
) -> Vec<Result<Inspection>> {
    let readers = std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MAX_READERS);
    let inspect_part = |part: &[ListedFile]| {
        Vec::from_iter(
            part.iter()
                .map(|file| media::guarded(|| inspect(file, reading, wants_text))),
        )
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(
            files
                .chunks(files.len().div_ceil(readers))
                .map(|part| scope.spawn(move || inspect_part(part))),
        );
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap_or_default())
            .collect()
    })
}

impl Folder {
    pub const COLUMNS: [&str; 3] = ["path", "page", TEXT];

    /// There is a column of texts only if it is among the `needed`, since finding them takes time.
    pub fn read(files: &[ListedFile], reading: &ReadOptions, needed: &[&str]) -> Result<Self> {
        const UNWRITABLE: &str = "cannot put the files' texts aside";
        const ROOM_HINT: &str = "make room in TMPDIR, or set that to another folder";
        let wants_text = needed.contains(&TEXT);
        let mut texts = tempfile::tempfile().context(UNWRITABLE).hint(ROOM_HINT)?;
        let mut rows = Vec::with_capacity(files.len());
        let mut length = 0;
        for (file, inspection) in files
            .chunks(FILES_AT_ONCE)
            .flat_map(|some| some.iter().zip(inspect_all(some, reading, wants_text)))
        {
            let row = |page, digest, text| FileRow {
                path: file.path.clone(),
                name: file.name.clone(),
                medium: file.medium,
                page,
                digest,
                text,
            };
            let Inspection { digest, pages } = match inspection {
                Ok(inspection) => inspection,
                Err(error) => {
                    rows.push(row(None, Err(format!("{error:#}").into()), 0..0));
                    continue;
                }
            };
            for (page, text) in (1..).zip(pages) {
                let text = if wants_text && !text.trim().is_empty() {
                    text.as_bytes()
                } else {
                    &[]
                };
                texts.write_all(text).context(UNWRITABLE).hint(ROOM_HINT)?;
                let has_pages = matches!(file.medium, Medium::Pdf | Medium::Tiff);
                rows.push(row(
                    has_pages.then_some(page),
                    Ok(digest),
                    length..length + text.len() as u64,
                ));
                length += text.len() as u64;
            }
        }

        let mut columns = vec![Column::new("path", Type::Text)];
        if needed.contains(&"page")
            || files
                .iter()
                .any(|file| matches!(file.medium, Medium::Pdf | Medium::Tiff))
        {
            columns.push(Column::new("page", Type::Integer));
        }
        if wants_text {
            columns.push(Column::new(TEXT, Type::Text));
        }
        let positions: HashMap<_, _> = rows
            .iter()
            .enumerate()
            .map(|(position, row)| (row.key(), position))
            .collect();
        if positions.len() < rows.len() {
            return Err(
                Error::usage("a file is named twice among the inputs").with_hint("name each once")
            );
        }
        Ok(Self {
            rows,
            positions,
            texts,
            columns,
        })
    }

    pub fn position_of(&self, key: u64) -> Option<usize> {
        self.positions.get(&key).copied()
    }

    /// Stands for all its files.
    pub fn digest(&self) -> Digest {
        Digest::of(Vec::from_iter(
            self.rows.iter().flat_map(|row| row.key().to_le_bytes()),
        ))
    }

    fn cell(&self, row: &FileRow, column: usize) -> Result<Cell> {
        Ok(match self.columns[column].name.as_str() {
            "path" => Cell::Text(row.name.clone()),
            "page" => row
                .page
                .map_or(Cell::Null, |page| Cell::Json(page.to_string())),
            _ => {
                let mut text = vec![0; (row.text.end - row.text.start) as usize];
                self.texts
                    .read_exact_at(&mut text, row.text.start)
                    .context("cannot read back the files' texts")?;
                Cell::Text(String::from_utf8_lossy(&text).into())
            }
        })
    }

    pub fn cells(self: Arc<Self>, columns: Vec<usize>) -> Rows {
        Box::new((0..self.rows.len()).map(move |row| {
            columns
                .iter()
                .map(|column| self.cell(&self.rows[row], *column))
                .collect()
        }))
    }
}
