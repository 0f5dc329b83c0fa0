//! Short names for models: the built-in catalogue, and those that a user or a lab adds.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::file::{Config, parse_toml};
use super::home::Home;
use crate::error::Result;
use crate::os::files;
use crate::types::Reference;

const VERSION: u32 = 1;
const BUILT_IN: &str = include_str!("../../models/catalogue.toml");

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Catalogue {
    version: u64,
    /// Later entries win.
    #[serde(rename = "model")]
    pub entries: Vec<CatalogueEntry>,
}

/// A model that is known by name.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CatalogueEntry {
    /// What to write for it.
    pub name: String,
    /// Other names for it.
    #[serde(default)]
    pub aliases: Vec<String>,
    pub(crate) source: Reference,
    /// For an engine that loads no GGUF, where `source` is that.
    pub(crate) safetensors: Option<Reference>,
    /// What it is for.
    pub kind: Option<String>,
    /// How many it has, for people to read.
    pub parameters: Option<String>,
    /// Of its files, for people to read.
    pub size: Option<String>,
    /// Its name.
    pub licence: Option<String>,
    /// The least context that suits the model's usual work.
    pub context: Option<u32>,
    /// The longest context that it was trained for.
    pub trained_context: Option<u32>,
}

impl CatalogueEntry {
    /// Where it is downloaded from, as a model can be written.
    pub fn source(&self) -> String {
        self.source.to_string()
    }
}

impl Catalogue {
    /// The built-in entries, then the files that the config lists, then `catalogue.toml` beside the config.
    pub fn load(home: &Home, config: &Config) -> Result<Self> {
        let mut catalogue = Self::parse(BUILT_IN, "the built-in catalogue".as_ref())?;
        let listed = config
            .catalogues
            .iter()
            .map(|path| files::expand(path))
            .collect::<Result<Vec<_>>>()?;
        for path in listed
            .into_iter()
            .chain(Some(home.config.join("catalogue.toml")).filter(|path| path.exists()))
        {
            catalogue
                .entries
                .extend(Self::parse(&crate::text::read_file(&path)?, &path)?.entries);
        }
        Ok(catalogue)
    }

    fn parse(text: &str, path: &Path) -> Result<Self> {
        let version = parse_toml::<toml::Table>(text, path)?
            .get("version")
            .and_then(toml::Value::as_integer);
        files::check_version(path, version.unwrap_or(0).unsigned_abs(), VERSION)?;
        parse_toml(text, path)
    }

    pub fn find(&self, name: &str) -> Option<&CatalogueEntry> {
        self.entries
            .iter()
            .rfind(|entry| entry.name == name || entry.aliases.iter().any(|alias| alias == name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_entry_is_complete_and_has_names_of_its_own() {
        let catalogue = Catalogue::parse(BUILT_IN, "built-in".as_ref()).unwrap();
        assert!(catalogue.entries.len() >= 20 && catalogue.version == u64::from(VERSION));
        for entry in &catalogue.entries {
            assert!(
                [&entry.kind, &entry.parameters, &entry.size, &entry.licence]
                    .iter()
                    .all(|fact| fact.is_some())
            );
            assert!(
                entry.context.unwrap() <= entry.trained_context.unwrap(),
                "{}",
                entry.name
            );
            assert!(
                matches!(entry.safetensors, Some(Reference::Hub { quant: None, .. })),
                "{}",
                entry.name
            );
            for name in entry.aliases.iter().chain([&entry.name]) {
                assert_eq!(catalogue.find(name).unwrap().name, entry.name);
            }
        }
    }

    #[test]
    fn a_users_file_overrides_a_built_in_name() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(
            folder.path().join("catalogue.toml"),
            "[[model]]\nname = 'llama3'\nsource = '/lab/l.gguf'",
        )
        .unwrap();
        let home = Home {
            config: folder.path().into(),
            state: folder.path().into(),
        };
        let catalogue = Catalogue::load(&home, &Config::default()).unwrap();
        assert_eq!(
            catalogue.find("llama3").unwrap().source,
            Reference::Path("/lab/l.gguf".into())
        );
    }
}
