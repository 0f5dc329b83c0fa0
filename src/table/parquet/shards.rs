//! Parquet files with the same columns as one, though each program that wrote one may have chosen other types.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_cast::CastOptions;
use arrow_schema::{DataType, Field, Schema, SchemaRef};

use super::{Batches, DAMAGED, batches_of, is_binary, schema_of};
use crate::error::{Context, Error, Result};

/// Refuses files whose columns could not go into one Parquet file.
pub(in crate::table) fn check_joinable(paths: &[PathBuf]) -> Result<()> {
    common_schema(paths).map(drop)
}

/// It has the first file's order of columns, and its metadata.
pub(super) fn common_schema(paths: &[PathBuf]) -> Result<SchemaRef> {
    let (first, others) = paths.split_first().context("there is no input")?;
    let schema = schema_of(first)?;
    let mut fields = Vec::from_iter(schema.fields().iter().map(|field| Field::clone(field)));
    for path in others {
        let other = schema_of(path)?;
        for field in &mut fields {
            let theirs = other.field_with_name(field.name()).context(DAMAGED)?;
            *field = common_field(field, theirs).ok_or_else(|| {
                Error::usage(format!(
                    "the column {} holds {} in {}, and {} in the files before it",
                    field.name(),
                    theirs.data_type(),
                    path.display(),
                    field.data_type()
                ))
                .with_hint("save them with one type, or name an output that ends in .jsonl")
            })?;
        }
    }
    Ok(Arc::new(Schema::new_with_metadata(
        fields,
        schema.metadata().clone(),
    )))
}

/// A column that has only nulls takes the other's type. Plain values of two types become text, which loses nothing.
fn common_field(one: &Field, other: &Field) -> Option<Field> {
    let mut merged = one.clone();
    if merged.try_merge(other).is_ok() {
        return Some(merged);
    }
    let types = [one.data_type(), other.data_type()];
    let data_type = if types.into_iter().all(is_binary) {
        DataType::LargeBinary
    } else if types
        .into_iter()
        .any(|kind| kind.is_nested() || is_binary(kind))
    {
        return None;
    } else {
        DataType::LargeUtf8
    };
    Some(Field::new(one.name(), data_type, true))
}

/// Only one file is open at a time.
pub(super) fn batches(paths: Vec<PathBuf>, schema: SchemaRef) -> Batches {
    Box::new(paths.into_iter().flat_map(move |path| {
        conforming_batches(&path, schema.clone())
            .unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
    }))
}

fn conforming_batches(path: &Path, schema: SchemaRef) -> Result<Batches> {
    let all = Vec::from_iter(0..schema.fields().len());
    Ok(Box::new(
        batches_of(path, &all)?.map(move |batch| conform(&batch?, &schema)),
    ))
}

fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    // By default, a value that cannot be cast would become null.
    let strict = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    let mut columns = Vec::new();
    for field in schema.fields() {
        let column = batch.column_by_name(field.name()).context(DAMAGED)?;
        let cast = arrow_cast::cast_with_options(column, field.data_type(), &strict);
        columns.push(cast.context(format!(
            "the column {} differs between the files",
            field.name()
        ))?);
    }
    RecordBatch::try_new(schema.clone(), columns).context(DAMAGED)
}
