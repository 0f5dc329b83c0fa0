//! What stands for Parquet in a build without that feature.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Column, Rows, TableWriter};
use crate::error::{Error, Result};

fn missing() -> Error {
    Error::usage("this build has no Parquet")
        .with_hint("build it with the `parquet` feature, or use CSV")
}

pub(super) fn survey(_: &Path) -> Result<Vec<Column>> {
    Err(missing())
}

pub(super) fn check_joinable(_: &[PathBuf]) -> Result<()> {
    Err(missing())
}

pub(super) fn check_has_text(_: &Path, _: &[usize]) -> Result<()> {
    Err(missing())
}

pub(super) fn rows(_: &Path, _: &[usize], _: Vec<String>) -> Result<Rows> {
    Err(missing())
}

pub(super) fn writer(_: File, _: Vec<PathBuf>, _: Vec<Column>) -> Result<Box<dyn TableWriter>> {
    Err(missing())
}
