//! Opening a table's file as text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use bytes::{Buf, Bytes};
use encoding_rs::Encoding;
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use super::Compression;
use crate::error::{Context, Error, Hint, Result};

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
    pub(super) converted: Option<Bytes>,
}

pub(super) const READING_HINT: &str =
    "check that the file is whole, and is packed as its name says";
pub(super) const ENCODING_HINT: &str = "give its encoding, such as --encoding windows-1252 for Excel's plain CSV in Western Europe and America, or utf-16le";

pub(super) fn open(path: &Path) -> Result<File> {
    let file = File::open(path)
        .context("it cannot be opened")
        .hint("check the input's path")?;
    if !file.metadata().is_ok_and(|file| file.is_file()) {
        return Err(Error::new("it is not a plain file")
            .with_hint("the input is read more than once, so save it to a file first"));
    }
    Ok(file)
}

pub(super) fn open_text(path: &Path, reading: &ReadOptions) -> Result<impl Read + Send + use<>> {
    let bytes: Box<dyn Read + Send> = match &reading.converted {
        Some(text) => Box::new(text.clone().reader()),
        None => Compression::unpacked(path, open(path)?).context("it cannot be opened")?,
    };
    as_utf8(bytes, reading)
}

/// A byte order mark wins over the user's word. Without either, the bytes are left for the parser to judge.
pub(super) fn as_utf8<R: Read>(
    bytes: R,
    reading: &ReadOptions,
) -> Result<DecodeReaderBytes<R, Vec<u8>>> {
    let named = |label: &String| {
        let encoding = Encoding::for_label(label.as_bytes());
        encoding
            .context(format!("there is no encoding {label}"))
            .hint(ENCODING_HINT)
    };
    Ok(DecodeReaderBytesBuilder::new()
        .encoding(reading.encoding.as_ref().map(named).transpose()?)
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes))
}
