//! The small files that describe a model. They are read before its weights are downloaded.

use std::collections::BTreeMap;

use serde_json::Value;

use super::FileKind;

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const MODULES: &str = "modules.json";
pub(super) const SENTENCE_CONFIG: &str = "sentence_bert_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
/// The names that the layers of an Ollama model get.
pub(super) const MODELFILE_TEMPLATE: &str = "template";
pub(crate) const MODELFILE_PARAMETERS: &str = "parameters.json";
pub(super) const MODELFILE_CONFIG: &str = "ollama.json";
pub(super) const LARGEST: u64 = 16 << 20;

/// Their contents, by name.
#[derive(Default)]
pub(super) struct Documents(BTreeMap<String, Vec<u8>>);

pub(super) fn is_document(role: FileKind, name: &str) -> bool {
    match role {
        FileKind::Template | FileKind::Parameters | FileKind::Config => true,
        FileKind::Unconverted | FileKind::Safetensors => [
            CONFIG,
            ADAPTER_CONFIG,
            TOKENIZER_CONFIG,
            MODULES,
            SENTENCE_CONFIG,
            TEMPLATE,
            PROCESSOR_TEMPLATE,
        ]
        .contains(&name),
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

    /// `None` if there is no such file.
    pub fn parse(&self, name: &str) -> Option<serde_json::Result<Value>> {
        // Python writes these for floats, and reads them back.
        let text = self
            .text(name)?
            .replace("-Infinity", "null")
            .replace("Infinity", "null")
            .replace(": NaN", ": null");
        Some(serde_json::from_str(&text))
    }

    /// Null if the file is absent or damaged.
    pub fn json(&self, name: &str) -> Value {
        self.parse(name).and_then(Result::ok).unwrap_or_default()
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
