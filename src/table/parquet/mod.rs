//! Parquet. Cells pass through Arrow's JSON, but the columns of one file go into another as they are.

mod floats;
mod int96;
mod range_index;
mod shards;
mod writer;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_json::writer::LineDelimited;
use arrow_schema::{DataType, SchemaRef};
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};

use self::floats::EveryFloat;
use self::range_index::RangeIndex;
pub(super) use self::shards::check_joinable;
pub(super) use self::writer::writer;
use super::reading::open;
use super::{Cell, Column, Rows, Type, header, json_lines};
use crate::error::{Context, Error, Hint, Result};
use crate::openai::Fields;

type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

const ROWS_AT_ONCE: usize = 256;
const DAMAGED: &str = "it is not Parquet that llmjob can read";
const DAMAGED_HINT: &str = "check whether it was cut short, or save it again with Snappy or zstd";

fn reader(path: &Path) -> Result<ParquetRecordBatchReaderBuilder<File>> {
    let build = |options| {
        let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(open(path)?, options);
        builder.context(DAMAGED).hint(DAMAGED_HINT)
    };
    let mut builder = build(ArrowReaderOptions::new())?;
    if let Some(schema) = int96::widened(open(path)?, builder.schema())
        .map_err(|error| error.or_hint(DAMAGED_HINT))?
    {
        builder = build(ArrowReaderOptions::new().with_schema(schema))?;
    }
    Ok(builder.with_batch_size(ROWS_AT_ONCE))
}

fn range_index(reader: &ParquetRecordBatchReaderBuilder<File>) -> Option<RangeIndex> {
    RangeIndex::of(
        reader.schema(),
        reader.metadata().file_metadata().num_rows(),
    )
}

/// With a last column for an index that pandas has not stored as one.
fn schema_of(path: &Path) -> Result<SchemaRef> {
    let reader = reader(path)?;
    Ok(match range_index(&reader) {
        Some(index) => index.add_to_schema(reader.schema()),
        None => reader.schema().clone(),
    })
}

/// They have at least the columns at these positions in that schema.
fn batches_of(path: &Path, positions: &[usize]) -> Result<Batches> {
    let reader = reader(path)?;
    let stored = reader.schema().fields().len();
    let mut index = range_index(&reader).filter(|_| positions.contains(&stored));
    let wanted = positions
        .iter()
        .copied()
        .filter(|position| *position < stored);
    let wanted = ProjectionMask::roots(reader.parquet_schema(), wanted);
    let batches = reader
        .with_projection(wanted)
        .build()
        .context(DAMAGED)
        .hint(DAMAGED_HINT)?;
    Ok(Box::new(batches.map(move |batch| {
        let batch = match &mut index {
            Some(index) => batch.and_then(|batch| index.add_to_next_batch(&batch)),
            None => batch,
        };
        batch.context(DAMAGED)
    })))
}

fn is_binary(data_type: &DataType) -> bool {
    matches!(
        data_type,
        DataType::Binary
            | DataType::LargeBinary
            | DataType::BinaryView
            | DataType::FixedSizeBinary(_)
    )
}

/// Whether a column's values, or any part of them, are of such a type.
fn contains(data_type: &DataType, is_such: fn(&DataType) -> bool) -> bool {
    match data_type {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => contains(item.data_type(), is_such),
        DataType::Struct(fields) => fields
            .iter()
            .any(|field| contains(field.data_type(), is_such)),
        DataType::Dictionary(_, values) => contains(values, is_such),
        plain => is_such(plain),
    }
}

/// Bytes would be sent as hexadecimal digits.
pub(super) fn check_has_text(path: &Path, positions: &[usize]) -> Result<()> {
    let schema = schema_of(path)?;
    let mut fields = positions
        .iter()
        .filter_map(|position| schema.fields().get(*position));
    match fields.find(|field| contains(field.data_type(), is_binary)) {
        Some(field) => Err(Error::new(format!(
            "its column {} holds bytes, not text",
            field.name()
        ))
        .with_hint("give a picture or a recording with --attach, and keep it out of the prompt; if the bytes are text, save it again as strings")),
        None => Ok(()),
    }
}

pub(super) fn survey(path: &Path) -> Result<Vec<Column>> {
    let schema = schema_of(path)?;
    let names = schema.fields().iter().map(|field| field.name().clone());
    let names = header::distinct(names.collect(), false)
        .map_err(|error| error.rehinted("rename one of them"))?;
    let types = schema.fields().iter().map(|field| match field.data_type() {
        DataType::UInt64 => Type::Text,
        whole if whole.is_integer() => Type::Integer,
        number if number.is_floating() => Type::Number,
        _ => Type::Text,
    });
    Ok(names
        .into_iter()
        .zip(types)
        .map(|(name, holds)| Column::new(name, holds))
        .collect())
}

pub(super) fn rows(path: &Path, positions: &[usize], names: Vec<String>) -> Result<Rows> {
    Ok(Box::new(batches_of(path, positions)?.flat_map(
        move |batch| {
            let rows = batch.and_then(|batch| rows_of(&batch, &names));
            match rows.map_err(|error| error.or_hint(DAMAGED_HINT)) {
                Ok(rows) => rows.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            }
        },
    )))
}

fn rows_of(batch: &RecordBatch, names: &[String]) -> Result<Vec<Vec<Cell>>> {
    if names.is_empty() {
        return Ok(vec![Vec::new(); batch.num_rows()]);
    }
    let schema = batch.schema();
    for field in schema.fields() {
        if let Some(kind @ "pandas.period") = field.extension_type_name() {
            return Err(Error::new(format!(
                "its column {} is a {kind}, which is stored as a bare number",
                field.name()
            ))
            .with_hint("save it again with that column as strings"));
        }
    }
    let mut writer = arrow_json::WriterBuilder::new()
        .with_explicit_nulls(true)
        .with_encoder_factory(Arc::new(EveryFloat))
        .build::<_, LineDelimited>(Vec::new());
    writer
        .write(batch)
        .context("one of its columns has no form as text")
        .hint("keep that column out of the prompt, and name an output that ends in .parquet")?;
    let json = Bytes::from(writer.into_inner());
    let lines = json
        .split(|byte| *byte == b'\n')
        .filter(|line| !line.is_empty());
    let temporal = schema
        .fields()
        .iter()
        .filter(|field| contains(field.data_type(), DataType::is_temporal));
    let temporal: Vec<_> = temporal.map(|field| field.name()).collect();
    let floats = schema
        .fields()
        .iter()
        .filter(|field| field.data_type().is_floating());
    let float_columns: Vec<_> = floats.map(|field| field.name()).collect();
    let row = |line| {
        let fields = Fields::parse(&json.slice_ref(line)).context(DAMAGED)?;
        // For a time that it cannot write, Arrow writes why.
        let is_unwritten = |name: &&&String| {
            memchr::memmem::find(fields.raw(name).unwrap_or_default(), b"\"ERROR: Cast error")
                .is_some()
        };
        if let Some(name) = temporal.iter().find(is_unwritten) {
            return Err(
                Error::new(format!("its column {name} has a time beyond any calendar")).with_hint(
                    "keep that column out of the prompt, and name an output that ends in .parquet",
                ),
            );
        }
        let mut cells = json_lines::cells(&fields, names);
        for (cell, name) in cells.iter_mut().zip(names) {
            if float_columns.contains(&name) && cell.text() == "NaN" {
                *cell = Cell::NotANumber;
            }
        }
        Ok(cells)
    };
    lines.map(row).collect()
}
