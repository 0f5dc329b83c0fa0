//! Options: the keys that flags and profiles share, and the typed groups that they are read into.
//!
//! Each part of llmjob declares its own group with [`option_group!`], and is given only that.

mod groups;
mod parsed;
mod values;

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::groups::ModelSetting;
pub(crate) use self::groups::{EndpointOptions, LifetimeOptions, ResourceOptions, TargetOptions};
pub(crate) use self::parsed::{FromOptions, Parsed};
pub(crate) use self::values::{OptionField, OptionItem, items_from_text};
use crate::error::{Context, Error, Result};

/// Options that belong together.
#[derive(Clone, Copy, Debug)]
pub struct Group {
    /// For a page of help.
    pub heading: &'static str,
    /// In the order in which they are best shown.
    pub keys: &'static [Key],
}

impl Group {
    pub(crate) fn find(&self, name: &str) -> Option<&'static Key> {
        self.keys.iter().find(|key| key.name == name)
    }
}

/// How many values an option takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arity {
    /// It is on or off.
    Switch,
    /// A later value replaces an earlier one.
    One,
    /// Values add up.
    Many,
}

/// One option.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Key {
    /// In a profile, and after `--` on the command line.
    pub name: &'static str,
    /// Its one-letter flag.
    pub short: Option<char>,
    /// What stands for its value in help. `None` for a key that describes a site, and stands only in profiles.
    pub value_name: Option<&'static str>,
    /// One line.
    pub help: &'static str,
    /// How many values it takes.
    pub arity: Arity,
    /// The only values that it takes, where they are few.
    pub choices: Option<fn() -> Vec<&'static str>>,
    /// Whether its value is another program's argument, and so may start with a hyphen.
    pub is_argument: bool,
    /// Whether its value may be a secret, and is not to be shown.
    pub is_secret: bool,
    /// Whether it is needed to reach a target, and to find and price the jobs there.
    pub(crate) is_for_reaching: bool,
    is_comma_separated: bool,
    read: fn(&Value) -> Result<Value, String>,
}

impl Key {
    /// An option that is also a flag.
    pub(crate) const fn flag(name: &'static str, value_name: &'static str) -> Self {
        Self {
            value_name: Some(value_name),
            ..Self::site(name)
        }
    }

    pub(crate) const fn switch(name: &'static str) -> Self {
        Self::flag(name, "BOOL")
    }

    /// An option that stands only in profiles.
    pub(crate) const fn site(name: &'static str) -> Self {
        Self {
            name,
            short: None,
            value_name: None,
            help: "",
            arity: Arity::Switch,
            choices: None,
            is_argument: false,
            is_secret: false,
            is_for_reaching: false,
            is_comma_separated: false,
            read: <bool as OptionField>::read,
        }
    }

    pub(crate) const fn short(self, letter: char) -> Self {
        Self {
            short: Some(letter),
            ..self
        }
    }

    pub(crate) const fn choices(self, choices: fn() -> Vec<&'static str>) -> Self {
        Self {
            choices: Some(choices),
            ..self
        }
    }

    pub(crate) const fn argument(self) -> Self {
        Self {
            is_argument: true,
            ..self
        }
    }

    pub(crate) const fn secret(self) -> Self {
        Self {
            is_secret: true,
            ..self
        }
    }

    pub(crate) const fn for_reaching(self) -> Self {
        Self {
            is_for_reaching: true,
            ..self
        }
    }

    pub(crate) const fn comma_separated(self) -> Self {
        Self {
            is_comma_separated: true,
            ..self
        }
    }

    pub(crate) const fn of_field<F: OptionField>(self, help: &'static str) -> Self {
        Self {
            help: help.trim_ascii(),
            arity: F::ARITY,
            read: F::read,
            ..self
        }
    }

    /// Reads a value as people write it, and returns it in its one spelling. `null` stands for turning the option off.
    ///
    /// # Errors
    ///
    /// If this option cannot have that value.
    pub fn read(&self, value: &Value) -> Result<Value, Error> {
        let read = match value {
            Value::Null => Ok(Value::Null),
            Value::Bool(false) if self.arity != Arity::Switch => Ok(Value::Null),
            Value::String(list) if self.is_comma_separated => {
                (self.read)(&list.split(',').collect())
            }
            _ => (self.read)(value),
        };
        match read {
            Err(_) if value == "off" || value == "none" => Ok(Value::Null),
            read => read.map_err(|problem| {
                Error::usage(problem).with_hint("`llmjob serve --help` describes each option")
            }),
        }
    }
}

/// Options by their keys, each as [`Key::read`] gave it. This is how layers are merged and saved. Code that acts on
/// them takes a struct: see [`Parsed`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Options(BTreeMap<String, Value>);

impl Options {
    /// `null` turns the option off. Else a list grows, and any other value is replaced.
    pub fn apply(&mut self, key: &Key, value: Value) {
        match (self.0.get_mut(key.name), value) {
            (_, Value::Null) => self.remove(key.name),
            (Some(Value::Array(list)), Value::Array(more)) if key.arity == Arity::Many => {
                list.extend(more);
            }
            (None, Value::Array(none)) if none.is_empty() => {}
            (_, value) => {
                self.0.insert(key.name.into(), value);
            }
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn value(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    pub fn get<F: DeserializeOwned + Default>(&self, name: &str) -> Result<F> {
        match self.0.get(name) {
            Some(value) => F::deserialize(value).context(format!("`{name}` has a wrong value")),
            None => Ok(F::default()),
        }
    }

    pub fn parse<T: FromOptions>(&self) -> Result<T> {
        T::from_options(self)
    }

    /// Replaces an option's value by one in the spelling that [`Key::read`] gives.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.into(), value.into());
    }

    /// Those that have one of these keys.
    pub fn only<'a>(&self, keys: impl IntoIterator<Item = &'a Key>) -> Self {
        let entry = |key: &Key| Some((key.name.to_owned(), self.0.get(key.name)?.clone()));
        Self(keys.into_iter().filter_map(entry).collect())
    }
}

/// Declares a struct of options. Each field gives its help, its type and its [`Key`].
macro_rules! option_group {
    (
        $(#[$doc:meta])*
        struct $name:ident under $heading:literal {
            $(#[doc = $help:literal] $field:ident: $type:ty = $key:expr,)+
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default)]
        pub(crate) struct $name {
            $(#[doc = $help] pub $field: $type,)+
        }

        impl $name {
            pub const GROUP: $crate::types::options::Group =
                $crate::types::options::Group { heading: $heading, keys: &[$($key.of_field::<$type>($help)),+] };

            }

        impl $crate::types::options::FromOptions for $name {
            fn from_options(options: &$crate::types::options::Options) -> $crate::error::Result<Self> {
                Ok(Self { $($field: options.get($key.name)?),+ })
            }
        }
    };
}
pub(crate) use option_group;
