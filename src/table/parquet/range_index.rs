//! An index of evenly spaced numbers, such as ids. pandas saves only its start and its step, in the file's metadata.

use std::sync::Arc;

use arrow_array::{Int64Array, RecordBatch};
use arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};
use serde::Deserialize;
use serde_json::{Value, json};

const METADATA_KEY: &str = "pandas";

#[derive(Deserialize)]
pub(super) struct RangeIndex {
    name: String,
    /// The value for the next row.
    start: i64,
    stop: i64,
    step: i64,
}

fn pandas_metadata(schema: &Schema) -> Option<Value> {
    serde_json::from_str(schema.metadata().get(METADATA_KEY)?).ok()
}

impl RangeIndex {
    /// `None` unless it has a name. Another program may have changed the rows and kept the metadata, which then does not fit.
    pub fn of(schema: &Schema, rows: i64) -> Option<Self> {
        let index = Self::deserialize(&pandas_metadata(schema)?["index_columns"][0]).ok()?;
        let span = index.stop.checked_sub(index.start)?;
        let length = span
            .unsigned_abs()
            .div_ceil(index.step.unsigned_abs().max(1));
        let fits = length == rows.unsigned_abs() && span.signum() == index.step.signum();
        (fits && schema.field_with_name(&index.name).is_err()).then_some(index)
    }

    /// As a last column, which pandas would read as the index again.
    pub fn add_to_schema(&self, schema: &Schema) -> SchemaRef {
        let mut metadata = schema.metadata().clone();
        if let Some(mut pandas) = pandas_metadata(schema) {
            pandas["index_columns"] = json!([self.name]);
            if let Some(columns) = pandas["columns"].as_array_mut() {
                columns.push(json!({
                    "name": self.name, "field_name": self.name, "pandas_type": "int64", "numpy_type": "int64", "metadata": null,
                }));
            }
            metadata.insert(METADATA_KEY, pandas.to_string());
        }
        let mut fields = schema.fields().to_vec();
        fields.push(Field::new(&self.name, DataType::Int64, true).into());
        Arc::new(Schema::new_with_metadata(fields, metadata))
    }

    pub fn add_to_next_batch(&mut self, batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        let mut values = Vec::with_capacity(batch.num_rows());
        for _ in 0..batch.num_rows() {
            values.push(self.start);
            self.start = self.start.saturating_add(self.step);
        }
        let mut columns = batch.columns().to_vec();
        columns.push(Arc::new(Int64Array::from(values)));
        RecordBatch::try_new(self.add_to_schema(&batch.schema()), columns)
    }
}
