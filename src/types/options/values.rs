//! The types that an option's value can have, and how each is read from a flag's text or a profile's TOML.

use std::net::IpAddr;

use serde::Serialize;
use serde_json::{Value, json};

use super::Arity;
use crate::types::resources::Vendor;
use crate::types::units::{Gpus, Pair, Port, Replicas, Size, Span, Tokens};

/// The type of a field in a group of options.
pub(crate) trait OptionField {
    const ARITY: Arity;

    fn read(value: &Value) -> Result<Value, String>;
}

/// One value.
pub(crate) trait OptionItem: Serialize + Sized {
    /// Whether a table is one such value. Otherwise it stands for a list of `KEY=VALUE`.
    const IS_TABLE: bool = false;

    fn read(value: &Value) -> Result<Self, String>;
}

impl OptionField for bool {
    const ARITY: Arity = Arity::Switch;

    fn read(value: &Value) -> Result<Value, String> {
        match text_of(value)?.as_str() {
            "true" => Ok(true.into()),
            "false" => Ok(Value::Null),
            text => Err(format!("{text:?} is neither true nor false")),
        }
    }
}

/// A switch whose default depends on other options, so that off is not the same as unset.
impl OptionField for Option<bool> {
    const ARITY: Arity = Arity::Switch;

    fn read(value: &Value) -> Result<Value, String> {
        Ok((<bool as OptionField>::read(value)? == true).into())
    }
}

impl<T: OptionItem> OptionField for Option<T> {
    const ARITY: Arity = Arity::One;

    fn read(value: &Value) -> Result<Value, String> {
        Ok(json!(T::read(value)?))
    }
}

impl<T: OptionItem> OptionField for Vec<T> {
    const ARITY: Arity = Arity::Many;

    fn read(value: &Value) -> Result<Value, String> {
        let items = match value {
            Value::Array(items) => items.clone(),
            Value::Object(table) if !T::IS_TABLE => {
                let pair = |(key, value)| Ok(format!("{key}={}", text_of(value)?).into());
                table.iter().map(pair).collect::<Result<_, String>>()?
            }
            one => vec![one.clone()],
        };
        items.iter().map(|item| Ok(json!(T::read(item)?))).collect()
    }
}

impl OptionItem for Value {
    const IS_TABLE: bool = true;

    fn read(value: &Value) -> Result<Self, String> {
        Ok(value.clone())
    }
}

/// People quote numbers and leave names unquoted, so either is read as text.
pub(crate) fn text_of(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("{value} is not a single value")),
    }
}

/// Makes an [`Item`] of each type, by its `FromStr`.
macro_rules! items_from_text {
    ($($type:ty),+) => {$(
        impl $crate::types::options::OptionItem for $type {
            fn read(value: &serde_json::Value) -> Result<Self, String> {
                <String as $crate::types::options::OptionItem>::read(value)?.parse::<Self>().map_err(|error| error.to_string())
            }
        }
    )+};
}
pub(crate) use items_from_text;

items_from_text!(
    u32, u64, IpAddr, Span, Size, Gpus, Replicas, Port, Pair, Tokens, Vendor
);

impl OptionItem for String {
    fn read(value: &Value) -> Result<Self, String> {
        text_of(value)
    }
}

/// JSON has no NaN or infinity, which would become `null` and turn the option off.
impl OptionItem for f64 {
    fn read(value: &Value) -> Result<Self, String> {
        let text = text_of(value)?;
        let number = text.parse().ok().filter(|number: &f64| number.is_finite());
        number.ok_or_else(|| format!("{text:?} is not a number"))
    }
}
