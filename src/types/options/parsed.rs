//! Options that have been read into a struct, once.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Key, Options};
use crate::error::Result;

pub(crate) trait FromOptions: Sized {
    fn from_options(options: &Options) -> Result<Self>;
}

/// Typed options, with the map that they were read from. It is the map that is saved and compared, and a saved map
/// that cannot be read into `T` is an error.
#[derive(Clone, Default)]
pub(crate) struct Parsed<T> {
    map: Options,
    values: Arc<T>,
}

impl<T: FromOptions + Clone> Parsed<T> {
    pub fn new(map: Options) -> Result<Self> {
        Ok(Self {
            values: T::from_options(&map)?.into(),
            map,
        })
    }

    /// For merging another layer into them, and for showing them.
    pub fn map(&self) -> &Options {
        &self.map
    }

    pub fn edit(&mut self, edit: impl FnOnce(&mut Options)) -> Result<()> {
        let mut map = self.map.clone();
        edit(&mut map);
        *self = Self::new(map)?;
        Ok(())
    }

    /// Keeps only these keys. Each value has been read before, so this cannot fail.
    pub fn only<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> Self {
        Self::new(self.map.only(keys)).unwrap_or_else(|_| self.clone())
    }
}

impl<T> Deref for Parsed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.values
    }
}

impl<T> PartialEq for Parsed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.map == other.map
    }
}

impl<T> fmt::Debug for Parsed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.map.fmt(f)
    }
}

impl<T> Serialize for Parsed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.map.serialize(serializer)
    }
}

impl<'de, T: FromOptions + Clone> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(Options::deserialize(deserializer)?)
            .map_err(|error| de::Error::custom(format!("{error:#}")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::types::options::LifetimeOptions;

    #[test]
    fn a_saved_value_of_the_wrong_type_is_an_error_and_not_unset() {
        let read = serde_json::from_value::<Parsed<LifetimeOptions>>;
        assert_eq!(read(json!({ "budget": 2.5 })).unwrap().budget, Some(2.5));
        let error = read(json!({ "budget": "lots" })).unwrap_err();
        assert!(error.to_string().contains("`budget`"), "{error}");
    }
}
