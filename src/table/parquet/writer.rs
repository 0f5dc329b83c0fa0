//! Writing Parquet: the columns of other Parquet files as they are, and then those that come as cells.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::{RecordBatch, UInt32Array};
use arrow_json::reader::Decoder;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::{Batches, DAMAGED, ROWS_AT_ONCE, contains, shards};
use crate::error::{Context, Result};
use crate::table::{Cell, Column, TableWriter, Type, UNWRITABLE, json_lines};

/// A row group is held in memory until it is written.
const MAX_ROW_GROUP_BYTES: usize = 16 << 20;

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
    batches: Batches,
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

/// The columns of the `sources` come first.
pub(in crate::table) fn writer(
    file: File,
    sources: Vec<PathBuf>,
    columns: Vec<Column>,
) -> Result<Box<dyn TableWriter>> {
    let own = Arc::new(Schema::new(Vec::from_iter(columns.iter().map(field))));
    let mut schema = own.clone();
    let mut source = None;
    if !sources.is_empty() {
        let theirs = shards::common_schema(&sources)?;
        let fields = Vec::from_iter(theirs.fields().iter().chain(own.fields()).cloned());
        // Such as pandas' note of which column is the index.
        schema = Arc::new(Schema::new_with_metadata(fields, theirs.metadata().clone()));
        source = Some(SourceRows {
            batches: shards::batches(sources, theirs.clone()),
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
