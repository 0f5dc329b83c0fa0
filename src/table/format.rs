//! A table's format, which its file's name gives.

use std::path::Path;

use super::Compression;
use crate::error::{Error, Result};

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
