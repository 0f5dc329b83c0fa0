//! Floats in Arrow's JSON, which by itself writes `null` for an infinity or a NaN and so would empty those cells.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float16Type, Float32Type, Float64Type};
use arrow_array::{Array, ArrowPrimitiveType, PrimitiveArray};
use arrow_json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder};
use arrow_schema::{ArrowError, DataType, FieldRef};

/// Writes those as the strings `inf`, `-inf` and `NaN`, which pandas and Polars read back from a CSV file.
#[derive(Debug)]
pub(super) struct EveryFloat;

struct Floats<'a, T: ArrowPrimitiveType>(&'a PrimitiveArray<T>);

impl EncoderFactory for EveryFloat {
    fn make_default_encoder<'a>(
        &self,
        _field: &'a FieldRef,
        array: &'a dyn Array,
        _options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder: Box<dyn Encoder> = match array.data_type() {
            DataType::Float16 => Box::new(Floats(array.as_primitive::<Float16Type>())),
            DataType::Float32 => Box::new(Floats(array.as_primitive::<Float32Type>())),
            DataType::Float64 => Box::new(Floats(array.as_primitive::<Float64Type>())),
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

impl<T: ArrowPrimitiveType<Native: Into<f64>>> Encoder for Floats<'_, T> {
    fn encode(&mut self, index: usize, out: &mut Vec<u8>) {
        let value = self.0.value(index);
        // `Debug` gives the shortest digits that read back as this value, with an exponent where it is large.
        let json = if value.into().is_finite() {
            format!("{value:?}")
        } else {
            format!("\"{value:?}\"")
        };
        out.extend(json.as_bytes());
    }
}
