//! What a build without the feature `media` has in place of workbooks.

use std::fs::File;
use std::path::Path;

use super::{Column, TableWriter};
use crate::error::{Error, Result};

fn missing<T>() -> Result<T> {
    Err(
        Error::usage("this build of llmjob lacks the feature `media`")
            .with_hint("use CSV in place of a workbook"),
    )
}

pub(super) fn sheet_as_csv(
    _path: &Path,
    _wanted: Option<&str>,
) -> Result<(Vec<u8>, Option<String>)> {
    missing()
}

pub(super) fn writer(_file: File, _columns: &[Column]) -> Result<Box<dyn TableWriter>> {
    missing()
}
