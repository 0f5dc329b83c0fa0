//! Parquet's older timestamps, as Spark and Impala write them. Arrow reads them as nanoseconds in 64 bits, which wrap
//! around outside the years 1677 to 2262.

use std::fs::File;
use std::sync::Arc;

use arrow_schema::{DataType, Schema, SchemaRef, TimeUnit};
use parquet::basic::Type;
use parquet::column::reader::ColumnReader;
use parquet::file::reader::{FileReader, SerializedFileReader};

use crate::error::{Context, Error, Result};

const VALUES_AT_ONCE: usize = 4096;
const UNREADABLE: &str = "its timestamps cannot be read";

/// The schema with microseconds for each column that needs them. `None` if none does.
pub(super) fn widened(file: File, schema: &SchemaRef) -> Result<Option<SchemaRef>> {
    let reader = SerializedFileReader::new(file).context(UNREADABLE)?;
    let layout = reader.metadata().file_metadata().schema_descr();
    let mut fields = schema.fields().to_vec();
    for leaf in
        (0..layout.num_columns()).filter(|leaf| layout.column(*leaf).physical_type() == Type::INT96)
    {
        let range = Range::of(&reader, leaf).context(UNREADABLE)?;
        let Some(field) = fields
            .get_mut(layout.get_column_root_idx(leaf))
            .filter(|_| range.exceeds_nanoseconds)
        else {
            continue;
        };
        match field.data_type() {
            DataType::Timestamp(TimeUnit::Nanosecond, zone) if !range.needs_nanoseconds => {
                let wider = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
                *field = Arc::new(field.as_ref().clone().with_data_type(wider));
            }
            DataType::Timestamp(unit, _) if *unit != TimeUnit::Nanosecond => {}
            _ => {
                let problem = format!(
                    "its column {} has INT96 timestamps that would be read as other dates",
                    field.name()
                );
                return Err(
                    Error::new(problem).with_hint("save it again with timestamps in microseconds")
                );
            }
        }
    }
    let widened = Schema::new_with_metadata(fields, schema.metadata().clone());
    Ok((widened != **schema).then(|| widened.into()))
}

#[derive(Default)]
struct Range {
    exceeds_nanoseconds: bool,
    needs_nanoseconds: bool,
}

impl Range {
    fn of(reader: &SerializedFileReader<File>, leaf: usize) -> parquet::errors::Result<Self> {
        let mut range = Self::default();
        for group in 0..reader.num_row_groups() {
            let ColumnReader::Int96ColumnReader(mut column) =
                reader.get_row_group(group)?.get_column_reader(leaf)?
            else {
                continue;
            };
            loop {
                let (mut definitions, mut repetitions, mut values) =
                    (Vec::new(), Vec::new(), Vec::new());
                let (records, ..) = column.read_records(
                    VALUES_AT_ONCE,
                    Some(&mut definitions),
                    Some(&mut repetitions),
                    &mut values,
                )?;
                if records == 0 {
                    break;
                }
                for value in values {
                    range.exceeds_nanoseconds |= value.to_micros().checked_mul(1000).is_none();
                    let nanoseconds_of_day =
                        u64::from(value.data()[1]) << 32 | u64::from(value.data()[0]);
                    range.needs_nanoseconds |= nanoseconds_of_day as i64 % 1000 != 0;
                }
            }
        }
        Ok(range)
    }
}
