//! Cells and columns, as every format shares them.

use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cell {
    /// A JSON line that lacks the key.
    Missing,
    Null,
    Text(String),
    /// A number, a truth value, a list or an object, as it was written.
    Json(String),
    /// A float's NaN, which is also how pandas marks a missing number.
    NotANumber,
    Vector(Vec<f32>),
}

impl Cell {
    pub fn is_empty(&self) -> bool {
        *self == Self::NotANumber || self.text().trim().is_empty()
    }

    pub fn of_json(json: &[u8]) -> Self {
        let json = String::from_utf8_lossy(json);
        match json.as_bytes() {
            b"null" => Self::Null,
            [b'"', ..] => Self::Text(serde_json::from_str(&json).unwrap_or_default()),
            // Outside its strings, JSON may hold line breaks, and a line may not.
            _ => Self::Json(json.replace(['\n', '\r'], "")),
        }
    }

    pub fn text(&self) -> &str {
        match self {
            Self::Text(text) | Self::Json(text) => text,
            Self::NotANumber => "NaN",
            Self::Missing | Self::Null | Self::Vector(_) => "",
        }
    }

    pub(super) fn to_json(&self) -> String {
        match self {
            Self::Missing | Self::Null => "null".into(),
            Self::NotANumber => "\"NaN\"".into(),
            Self::Text(text) => Value::from(text.as_str()).to_string(),
            Self::Json(json) => json.clone(),
            Self::Vector(numbers) => serde_json::to_string(numbers).unwrap_or_default(),
        }
    }
}

/// What a column holds, for a format that has types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Text,
    Integer,
    Number,
    Boolean,
    Vector,
}

impl Type {
    /// Whether a typed column keeps this cell's number as it is.
    pub fn can_hold(self, cell: &Cell) -> bool {
        /// More than this many digits do not come back from a 64-bit float.
        const FLOAT_DIGITS: usize = 17;
        const MAX_EXACT_FLOAT: u64 = 1 << 53;
        let Cell::Json(number) = cell else {
            return true;
        };
        let is_whole = !number.contains(['.', 'e', 'E']);
        let is_exact = match number.parse::<f64>() {
            Ok(_) if is_whole => number
                .parse::<i64>()
                .is_ok_and(|whole| whole.unsigned_abs() <= MAX_EXACT_FLOAT),
            Ok(float) => {
                let digits = number
                    .split(['e', 'E'])
                    .next()
                    .unwrap_or_default()
                    .replace(['-', '.'], "");
                let digits = digits.trim_matches('0');
                float.is_finite()
                    && digits.len() <= FLOAT_DIGITS
                    && (float != 0.0 || digits.is_empty())
            }
            Err(_) => false,
        };
        match self {
            Self::Integer => {
                number.parse::<i64>().is_ok()
                    || (is_exact
                        && number
                            .parse::<f64>()
                            .is_ok_and(|float| float.abs() <= MAX_EXACT_FLOAT as f64))
            }
            Self::Number => is_exact,
            Self::Text | Self::Boolean | Self::Vector => true,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Column {
    pub name: String,
    pub holds: Type,
}

impl Column {
    pub fn new(name: impl Into<String>, holds: Type) -> Self {
        Self {
            name: name.into(),
            holds,
        }
    }
}
