//! The small files that describe a model. They are read before its weights are downloaded.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::FileKind;
use crate::error::{Context, Hint, Result};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
pub(crate) const PROCESSOR_CONFIG: &str = "processor_config.json";
/// Sentence Transformers' list of the steps from a text to its vector.
pub(crate) const MODULES: &str = "modules.json";
/// The settings of the first of those steps.
pub(crate) const SENTENCE_CONFIG: &str = "sentence_bert_config.json";
/// The settings of all of them together.
pub(crate) const PIPELINE_CONFIG: &str = "config_sentence_transformers.json";
/// Which shard holds each tensor.
pub(super) const INDEX: &str = "model.safetensors.index.json";
const TEMPLATE: &str = "chat_template.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
/// The names that the layers of an Ollama model get.
pub(super) const MODELFILE_TEMPLATE: &str = "template";
pub(super) const MODELFILE_PARAMETERS: &str = "parameters.json";
pub(super) const MODELFILE_CONFIG: &str = "ollama.json";
/// The largest tokenizers take half of this.
pub(super) const LARGEST: u64 = 64 << 20;

/// The files of which an outline keeps the contents, beside the `config.json` of each later module.
const CONFIGS: [&str; 11] = [
    CONFIG,
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    PREPROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    MODULES,
    SENTENCE_CONFIG,
    PIPELINE_CONFIG,
];

/// Their contents, by name.
#[derive(Default)]
pub(super) struct Documents(BTreeMap<String, Vec<u8>>);

/// The settings in a model's JSON files, by each file's name. Of a tokenizer, the vocabulary is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Configs(BTreeMap<String, Value>);

/// The parts of `tokenizer.json` that say how it works.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct TokenizerSettings {
    added_tokens: Value,
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    model: VocabularySettings,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct VocabularySettings {
    byte_fallback: Value,
    continuing_subword_prefix: Value,
    dropout: Value,
    ignore_merges: Value,
}

fn is_config(name: &str) -> bool {
    CONFIGS.contains(&name) || name.ends_with("/config.json")
}

pub(crate) fn is_document(role: FileKind, name: &str) -> bool {
    match role {
        FileKind::Template | FileKind::Parameters | FileKind::Config | FileKind::Original => true,
        FileKind::Unconverted | FileKind::Safetensors => {
            is_config(name) || [TEMPLATE, PROCESSOR_TEMPLATE, INDEX].contains(&name)
        }
        _ => false,
    }
}

impl FromIterator<(String, Vec<u8>)> for Documents {
    fn from_iter<I: IntoIterator<Item = (String, Vec<u8>)>>(files: I) -> Self {
        Self(files.into_iter().collect())
    }
}

impl Documents {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        Some(String::from_utf8_lossy(self.0.get(name)?).into_owned())
    }

    /// Null if there is no such file.
    fn parse(&self, name: &str) -> serde_json::Result<Value> {
        let Some(text) = self.text(name) else {
            return Ok(Value::Null);
        };
        if name == TOKENIZER {
            return serde_json::to_value(serde_json::from_str::<TokenizerSettings>(&text)?);
        }

        // Python writes these for floats, and reads them back.
        let text = text
            .replace("-Infinity", "null")
            .replace("Infinity", "null")
            .replace(": NaN", ": null");
        serde_json::from_str(&text)
    }

    /// Null if the file is absent or damaged. [`configs`](Self::configs) reports the damage.
    pub fn json(&self, name: &str) -> Value {
        self.parse(name).unwrap_or_default()
    }

    pub fn configs(&self) -> Result<Configs> {
        let read = |name: &String| {
            let parsed = self.parse(name).context(format!("cannot read its {name}"));
            Ok((
                name.clone(),
                parsed.hint("it must be JSON in UTF-8, with no byte-order mark")?,
            ))
        };
        let names = self.0.keys().filter(|name| is_config(name));
        names.map(read).collect::<Result<_>>().map(Configs)
    }

    /// Says whether Transformers would read a file that lies beside these. A folder may hold the shards of an earlier
    /// save, and scripts that are no part of the model.
    pub fn usage(&self) -> impl Fn(&str) -> bool + use<> {
        let shards = self.shards();
        let has_code = [
            CONFIG,
            TOKENIZER_CONFIG,
            PREPROCESSOR_CONFIG,
            PROCESSOR_CONFIG,
        ]
        .into_iter()
        .any(|name| self.json(name).get("auto_map").is_some());
        move |name| {
            if name.ends_with(".py") {
                return has_code;
            }
            let is_shard = name.ends_with(".safetensors") && !name.contains('/');
            !is_shard || shards.is_empty() || shards.iter().any(|shard| shard == name)
        }
    }

    /// The files that the index names, if there is one.
    pub fn shards(&self) -> Vec<String> {
        let index = self.json(INDEX);
        let files = index["weight_map"]
            .as_object()
            .into_iter()
            .flat_map(|map| map.values());
        let names: std::collections::BTreeSet<_> = files.filter_map(Value::as_str).collect();
        names.into_iter().map(String::from).collect()
    }

    /// From wherever Transformers would take it. A tokenizer may have several, by name.
    pub fn chat_template(&self) -> Option<String> {
        let stated_in = |file| match &self.json(file)["chat_template"] {
            Value::String(template) => Some(template.clone()),
            Value::Array(named) => {
                let usual = named.iter().find(|one| one["name"] == "default")?;
                usual["template"].as_str().map(String::from)
            }
            _ => None,
        };
        self.text(TEMPLATE)
            .or_else(|| stated_in(TOKENIZER_CONFIG))
            .or_else(|| stated_in(PROCESSOR_TEMPLATE))
    }
}

impl Configs {
    /// Null if there is no such file.
    pub fn get(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Where the model has no file for these settings, Transformers takes them from `config.json`.
    pub fn generation(&self) -> &Value {
        self.get(if self.has(GENERATION_CONFIG) {
            GENERATION_CONFIG
        } else {
            CONFIG
        })
    }

    /// The text of a token such as `bos_token`.
    pub fn special_token(&self, role: &str) -> Option<&str> {
        [TOKENIZER_CONFIG, SPECIAL_TOKENS]
            .into_iter()
            .find_map(|file| {
                let token = &self.get(file)[role];
                token.as_str().or(token["content"].as_str())
            })
    }
}

#[cfg(test)]
impl<const N: usize> From<[(&str, Value); N]> for Configs {
    fn from(files: [(&str, Value); N]) -> Self {
        Self(
            files
                .into_iter()
                .map(|(name, value)| (name.into(), value))
                .collect(),
        )
    }
}
