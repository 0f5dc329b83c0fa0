//! A model that the user has named.

use serde::{Deserialize, Serialize};

use super::catalogue::Catalogue;
use super::settings::Settings;
use crate::batch;
use crate::engine::{Engine, Weights};
use crate::error::{Error, Result};
use crate::os::files;
use crate::store::{self, BareWord, Digest};
use crate::types::{AdapterSpec, Reference};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Model {
    /// What clients ask for.
    pub name: String,
    /// Where the weights come from. `None` if its engine brings its own.
    pub reference: Option<Reference>,
    /// The catalogue's, used where the user gives none.
    pub advised_context: Option<u32>,
    pub adapters: Vec<AdapterSpec>,
    /// Those of its names and its adapters' that the target may have as paths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bare_words: Vec<BareWord>,
}

/// However it was spelt.
impl PartialEq for Model {
    fn eq(&self, other: &Self) -> bool {
        (
            &self.name,
            &self.reference,
            self.advised_context,
            &self.adapters,
        ) == (
            &other.name,
            &other.reference,
            other.advised_context,
            &other.adapters,
        )
    }
}

impl Model {
    /// Reads `[ALIAS=]REF`.
    pub fn parse(text: &str, catalogue: &Catalogue, settings: &Settings) -> Result<Self> {
        let (alias, written) = split_alias(text)?;
        let entry = catalogue.find(written);
        let reference = entry.map_or_else(|| written.parse(), |entry| Ok(entry.source.clone()));
        let name = match (alias, &reference) {
            (Some(alias), _) => alias,
            (None, Ok(Reference::Path(_))) if entry.is_none() => stem(written),
            (None, _) => written,
        };
        let own = &settings.of_model(name).engine;
        let engine = own.asked_engine();
        if engine.is_some_and(|engine| engine.weights() == Weights::ItsOwn) {
            return Ok(Self {
                name: alias.unwrap_or(written).into(),
                reference: None,
                advised_context: None,
                adapters: Vec::new(),
                bare_words: Vec::new(),
            });
        }
        let mut bare_words = Vec::new();
        if let Ok(meaning) = &reference {
            bare_words.extend(BareWord::of(written, meaning, entry.is_some()));
        }
        for text in &own.lora {
            bare_words.extend(BareWord::of(
                split_alias(text)?.1,
                &adapter(text)?.reference,
                false,
            ));
        }
        bare_words.iter().try_for_each(BareWord::check)?;
        let reference = match engine.filter(|engine| engine.weights() == Weights::Safetensors) {
            Some(engine) => as_safetensors(
                entry
                    .and_then(|entry| entry.safetensors.clone())
                    .map_or(reference, Ok)?,
                engine,
            )?,
            None => reference?,
        };
        Ok(Self {
            name: name.into(),
            reference: Some(reference),
            advised_context: entry.and_then(|entry| entry.context),
            adapters: own
                .lora
                .iter()
                .map(|text| adapter(text))
                .collect::<Result<_>>()?,
            bare_words,
        })
    }

    /// Its own and its adapters'.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.name.as_str())
            .chain(self.adapters.iter().map(|adapter| adapter.name.as_str()))
    }

    /// Its own and its adapters'.
    pub fn references(&self) -> impl Iterator<Item = &Reference> {
        self.reference
            .iter()
            .chain(self.adapters.iter().map(|adapter| &adapter.reference))
    }

    /// For a supervisor in another folder of this machine. A file name that is not here may be that of a pushed model.
    pub fn make_paths_absolute(&mut self) -> Result<()> {
        let of_adapters = self
            .adapters
            .iter_mut()
            .map(|adapter| &mut adapter.reference);
        for reference in self.reference.iter_mut().chain(of_adapters) {
            if let Some(path) = reference.relative_path()
                && (path.exists() || path.components().count() > 1)
            {
                let absolute = files::expand(&path.to_string_lossy())?;
                *reference = Reference::Path(absolute.to_string_lossy().into());
            }
        }
        Ok(())
    }

    /// As much as tells it from other models before it is loaded.
    pub fn for_batches(&self, settings: &Settings) -> batch::BatchModel {
        let source = match &self.reference {
            Some(reference) => reference.to_string(),
            // A command may hold a secret, and an output is passed around.
            None => {
                let line = settings
                    .of_model(&self.name)
                    .engine
                    .command
                    .clone()
                    .unwrap_or_default();
                format!(
                    "command:{}",
                    &Digest::of(shlex::split(&line).unwrap_or_default().join("\0")).hex()[..16]
                )
            }
        };
        let adapted = |adapter: &AdapterSpec| batch::BatchModel {
            name: adapter.name.clone(),
            source: format!("{source} with {}", adapter.reference),
            base: self.name.clone(),
            adapters: Vec::new(),
        };
        let adapters = self.adapters.iter().map(adapted).collect();
        batch::BatchModel {
            name: self.name.clone(),
            base: self.name.clone(),
            source,
            adapters,
        }
    }
}

pub(super) fn check_adapters(models: &[Model], settings: &Settings) -> Result<()> {
    let shared = &settings.shared.engine;
    if let (Some(adapter), [first, _, ..]) = (shared.lora.first(), models) {
        let error = Error::usage("--lora does not say which of the models it is for");
        return Err(error.with_hint(format!(
            "write --model-option {}.lora={adapter}",
            first.name
        )));
    }
    models
        .iter()
        .try_for_each(|model| settings.of_model(&model.name).engine.check())
}

fn split_alias(text: &str) -> Result<(Option<&str>, &str)> {
    // A path or a URL may hold `=` too, but never before its first `/`.
    let split = text
        .split_once('=')
        .filter(|(alias, _)| !Reference::is_rooted(alias) && !alias.contains('?'));
    let (alias, written) = split.map_or((None, text), |(alias, written)| (Some(alias), written));
    if written.is_empty() || alias == Some("") || text.contains(char::is_control) {
        return Err(Error::usage(format!("{text:?} is not a model"))
            .with_hint("write MODEL or ALIAS=MODEL"));
    }
    Ok((alias, written))
}

fn adapter(text: &str) -> Result<AdapterSpec> {
    let (alias, written) = split_alias(text)?;
    let reference = written.parse()?;
    let unaliased = if matches!(reference, Reference::Path(_)) {
        stem(written)
    } else {
        written
    };
    Ok(AdapterSpec {
        name: alias.unwrap_or(unaliased).into(),
        reference,
    })
}

fn as_safetensors(reference: Reference, engine: Engine) -> Result<Reference> {
    store::as_safetensors(&reference).ok_or_else(|| {
        Error::usage(format!(
            "{} loads safetensors, and {reference} is GGUF",
            engine.title()
        ))
        .with_hint("name the model's original repository, as hf:OWNER/REPO")
    })
}

/// A folder's name may hold dots, as `Qwen2.5-7B` does, and has no ending to drop.
fn stem(path: &str) -> &str {
    let name = std::path::Path::new(path)
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or(path);
    match name.rsplit_once('.') {
        Some((stem, ending))
            if !stem.is_empty() && ending.chars().all(|c| c.is_ascii_alphabetic()) =>
        {
            stem
        }
        _ => name,
    }
}
