//! Parquet. Cells pass through Arrow's JSON, but the columns of one file go into another as they are.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchReader, UInt32Array};
use arrow_json::reader::Decoder;
use arrow_json::writer::LineDelimited;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::floats::EveryFloat;
use super::reading::open;
use super::{Cell, Column, Rows, TableWriter, Type, UNWRITABLE, header, int96, json_lines};
use crate::error::{Context, Error, Hint, Result};
use crate::openai::Fields;

const ROWS_AT_ONCE: usize = 256;
/// A row group is held in memory until it is written.
const MAX_ROW_GROUP_BYTES: usize = 16 << 20;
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
    let schema = reader(path)?.schema().clone();
    let is_binary = |data_type: &DataType| {
        matches!(
            data_type,
            DataType::Binary
                | DataType::LargeBinary
                | DataType::BinaryView
                | DataType::FixedSizeBinary(_)
        )
    };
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

/// The types are not needed: they matter only to Parquet, which is given the columns themselves.
pub(super) fn survey(path: &Path) -> Result<Vec<Column>> {
    let schema = reader(path)?.schema().clone();
    let names = schema.fields().iter().map(|field| field.name().clone());
    let names = header::distinct(names.collect(), false)
        .map_err(|error| error.rehinted("rename one of them"))?;
    Ok(names
        .into_iter()
        .map(|name| Column::new(name, Type::Text))
        .collect())
}

pub(super) fn rows(path: &Path, positions: &[usize], names: Vec<String>) -> Result<Rows> {
    let reader = reader(path)?;
    let wanted = ProjectionMask::roots(reader.parquet_schema(), positions.iter().copied());
    let batches = reader
        .with_projection(wanted)
        .build()
        .context(DAMAGED)
        .hint(DAMAGED_HINT)?;
    Ok(Box::new(batches.flat_map(move |batch| {
        let rows = batch
            .context(DAMAGED)
            .and_then(|batch| rows_of(&batch, &names));
        match rows.map_err(|error| error.or_hint(DAMAGED_HINT)) {
            Ok(rows) => rows.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }
    })))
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

struct ParquetWriter {
    writer: ArrowWriter<File>,
    schema: SchemaRef,
    /// Of the table whose columns come first.
    source: Option<SourceRows>,
    /// Those that come as cells.
    columns: Vec<Column>,
    decoder: Decoder,
}

struct SourceRows {
    batches: Box<dyn Iterator<Item = Result<RecordBatch>>>,
    current: RecordBatch,
    /// How many rows of that have been started.
    started: u32,
    /// For each row that has yet to be written, the position of its input row in that batch.
    pending: Vec<u32>,
}

fn field(column: &Column) -> Field {
    let data_type = match column.holds {
        Type::Text => DataType::Utf8,
        Type::Integer => DataType::Int64,
        Type::Number => DataType::Float64,
        Type::Boolean => DataType::Boolean,
        Type::Vector => DataType::new_list(DataType::Float32, true),
    };
    Field::new(&column.name, data_type, true)
}

/// Whether the files' columns have the same order and types.
pub(super) fn are_alike(paths: &[PathBuf]) -> Result<bool> {
    let schemas = paths
        .iter()
        .map(|path| Ok(reader(path)?.schema().clone()))
        .collect::<Result<Vec<_>>>()?;
    Ok(schemas
        .windows(2)
        .all(|pair| pair[0].fields() == pair[1].fields()))
}

fn batches_of(path: PathBuf) -> Box<dyn Iterator<Item = Result<RecordBatch>>> {
    match reader(&path).and_then(|reader| reader.build().context(DAMAGED)) {
        Ok(batches) => Box::new(batches.map(|batch| batch.context(DAMAGED))),
        Err(error) => Box::new(std::iter::once(Err(error))),
    }
}

/// The columns of the `sources`, which must be alike, come first.
pub(super) fn writer(
    file: File,
    sources: Vec<PathBuf>,
    columns: Vec<Column>,
) -> Result<Box<dyn TableWriter>> {
    let own = Arc::new(Schema::new(Vec::from_iter(columns.iter().map(field))));
    let mut schema = own.clone();
    let mut source = None;
    if let Some(path) = sources.first() {
        let reader = reader(path)?;
        // Such as pandas' note of which column is the index.
        let metadata = reader.schema().metadata().clone();
        let theirs = reader.build().context(DAMAGED)?.schema();
        let fields = Vec::from_iter(theirs.fields().iter().chain(own.fields()).cloned());
        schema = Arc::new(Schema::new_with_metadata(fields, metadata));
        let batches = Box::new(sources.into_iter().flat_map(batches_of));
        source = Some(SourceRows {
            batches,
            current: RecordBatch::new_empty(theirs),
            started: 0,
            pending: Vec::new(),
        });
    }
    // Without that, a `date64` would be written as a bare number. It also renames the items of lists, so it is kept for this.
    let has_date64 = schema
        .fields()
        .iter()
        .any(|field| contains(field.data_type(), |kind| *kind == DataType::Date64));
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_coerce_types(has_date64);
    let decoder = arrow_json::ReaderBuilder::new(own).with_batch_size(ROWS_AT_ONCE);
    Ok(Box::new(ParquetWriter {
        writer: ArrowWriter::try_new(file, schema.clone(), Some(properties.build()))
            .context(UNWRITABLE)?,
        schema,
        source,
        columns,
        decoder: decoder.build_decoder().context(UNWRITABLE)?,
    }))
}

impl ParquetWriter {
    fn write_batch(&mut self) -> Result<()> {
        let Some(own) = self.decoder.flush().context(UNWRITABLE)? else {
            return Ok(());
        };
        let mut arrays = Vec::new();
        if let Some(source) = &mut self.source {
            let positions = UInt32Array::from(std::mem::take(&mut source.pending));
            arrays = arrow_select::take::take_arrays(source.current.columns(), &positions, None)
                .context(UNWRITABLE)?;
        }
        arrays.extend_from_slice(own.columns());
        let batch = RecordBatch::try_new(self.schema.clone(), arrays).context(UNWRITABLE)?;
        self.writer.write(&batch).context(UNWRITABLE)?;
        if self.writer.memory_size() > MAX_ROW_GROUP_BYTES {
            self.writer.flush().context(UNWRITABLE)?;
        }
        Ok(())
    }
}

impl TableWriter for ParquetWriter {
    fn start_input_row(&mut self) -> Result<()> {
        if self
            .source
            .as_ref()
            .is_some_and(|source| source.started as usize == source.current.num_rows())
        {
            self.write_batch()?;
        }
        let Some(source) = &mut self.source else {
            return Ok(());
        };
        if source.started as usize == source.current.num_rows() {
            source.current = source.batches.next().context(DAMAGED)??;
            source.started = 0;
        }
        source.started += 1;
        Ok(())
    }

    fn write(&mut self, row: &[Cell]) -> Result<()> {
        if let Some(source) = &mut self.source {
            source.pending.push(source.started.saturating_sub(1));
        }
        let typed = |(cell, column): (&Cell, &Column)| match cell {
            Cell::Json(json) if column.holds == Type::Text => Cell::Text(json.clone()),
            cell => cell.clone(),
        };
        let row: Vec<_> = row.iter().zip(&self.columns).map(typed).collect();
        let line = json_lines::line(&self.columns, &row);
        self.decoder.decode(line.as_bytes()).context(UNWRITABLE)?;
        if self.decoder.len() == ROWS_AT_ONCE {
            self.write_batch()?;
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.write_batch()?;
        self.writer.close().map(drop).context(UNWRITABLE)
    }
}
