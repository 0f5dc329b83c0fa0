//! All that decides which engines can serve a model, as it is known before the weights are at hand.

use serde::{Deserialize, Serialize};

use super::documents::{
    ADAPTER_CONFIG, CONFIG, Configs, Documents, MODELFILE_PARAMETERS, PREPROCESSOR_CONFIG,
    PROCESSOR_CONFIG, TOKENIZER_CONFIG,
};
use super::gguf::GgufHeader;
use super::shape::is_named_for_chat;
use super::{FileKind, Reference, Shape, modelfile};
use crate::error::{Error, Result};

/// Mistral's own tokenizer, which makes a chat's prompt without a template.
const TEKKEN: &str = "tekken.json";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Outline {
    /// The kind and name of each file.
    pub files: Vec<(FileKind, String)>,
    pub shape: Shape,
    /// The model's own, in Jinja.
    pub chat_template: Option<String>,
    /// The kind of each adapter that is to be served with it: [`FileKind::Weights`] or [`FileKind::Safetensors`].
    pub adapters: Vec<FileKind>,
    /// Empty for a model that was published as GGUF.
    pub configs: Configs,
}

/// One key in one of a model's files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Setting {
    pub file: String,
    pub key: String,
    /// How the user can get it applied, if there is a way.
    pub remedy: Option<&'static str>,
}

impl Setting {
    pub fn new(file: &str, key: &str) -> Self {
        Self {
            file: file.into(),
            key: key.into(),
            remedy: None,
        }
    }
}

impl Outline {
    /// `header` is that of its first GGUF file, if it has any, and `size` counts every file.
    pub(super) fn of(
        files: Vec<(FileKind, String)>,
        header: Option<&GgufHeader>,
        documents: &Documents,
        size: u64,
    ) -> Result<Self> {
        let configs = documents.configs()?;
        let Some(header) = header else {
            if !configs.has(CONFIG) && !configs.has(ADAPTER_CONFIG) {
                return Err(Error::new(format!("it has no {CONFIG}"))
                    .with_hint("save the whole model, or name a GGUF build of it"));
            }
            return Ok(Self {
                files,
                shape: Shape::of_repository(documents, size),
                chat_template: documents.chat_template(),
                adapters: Vec::new(),
                configs,
            });
        };
        if let Some(what) = header.accessory() {
            return Err(Error::new(format!("it is {what}, and no model"))
                .with_hint("name the file of the model itself"));
        }
        let chat_template = header.chat_template().map(String::from);
        let mut shape = Shape::of_gguf(header, size);
        let own_context = documents.json(MODELFILE_PARAMETERS)["num_ctx"].as_u64();
        shape.own_context = own_context
            .and_then(|tokens| tokens.try_into().ok())
            .filter(|tokens| *tokens > 0);
        shape.limit_to_longest_input(documents);
        shape.has_custom_template =
            !shape.embeds && modelfile::has_custom_template(documents, chat_template.as_deref());
        Ok(Self {
            files,
            shape,
            chat_template,
            adapters: Vec::new(),
            configs,
        })
    }

    /// Notes an adapter that is to be served with it, and the memory that it takes.
    pub fn add_adapter(&mut self, adapter: &Self) {
        self.adapters.push(if adapter.is_gguf() {
            FileKind::Weights
        } else {
            FileKind::Safetensors
        });
        self.shape.weights = self.shape.weights.saturating_add(adapter.shape.weights);
    }

    pub fn count(&self, kind: FileKind) -> usize {
        self.files.iter().filter(|(role, _)| *role == kind).count()
    }

    pub fn has(&self, kind: FileKind) -> bool {
        self.count(kind) > 0
    }

    pub fn has_file(&self, name: &str) -> bool {
        self.files.iter().any(|(_, known)| known == name)
    }

    pub fn is_gguf(&self) -> bool {
        self.has(FileKind::Weights)
    }

    /// Whether llmjob has made it from safetensors, and has kept the small files that lay beside them.
    pub fn is_conversion(&self) -> bool {
        self.has(FileKind::Original)
    }

    /// Whether its files include a part that reads pictures.
    pub fn sees(&self) -> bool {
        let has_processor = [PREPROCESSOR_CONFIG, PROCESSOR_CONFIG]
            .iter()
            .any(|file| self.configs.get(file).to_string().contains("image_"));
        self.has(FileKind::Projector)
            || has_processor
            || self.configs.get(CONFIG)["vision_config"].is_object()
    }

    /// Whether its safetensors are a mixture of experts that has been quantised to integers.
    pub fn has_integer_experts(&self) -> bool {
        let whole = self.configs.get(CONFIG);
        let has = |key: &str| {
            [&whole[key], &whole["text_config"][key]]
                .into_iter()
                .find(|value| !value.is_null())
        };
        let has_experts = ["num_experts", "num_local_experts", "n_routed_experts"]
            .into_iter()
            .any(|key| has(key).is_some());
        let is_in_integers = |quantisation: &serde_json::Value| {
            quantisation["quant_method"] == "awq"
                || quantisation["quant_method"] == "gptq"
                || quantisation["format"] == "pack-quantized"
        };
        has_experts && has("quantization_config").is_some_and(is_in_integers)
    }

    /// Whether it has some way to turn a chat into a prompt.
    pub fn can_chat(&self) -> bool {
        self.chat_template.is_some() || self.shape.has_custom_template || self.has_file(TEKKEN)
    }

    /// Whether it is a chat model by name, and yet has no template. Engines would make one up, or refuse each chat.
    pub fn has_lost_its_template(&self, reference: &Reference) -> bool {
        let written = reference.to_string();
        let name = written
            .trim_end_matches('/')
            .rsplit('/')
            .next()
            .unwrap_or_default();
        let is_for_chat = self.shape.is_tuned_for_chat || is_named_for_chat(name);
        let has_tokenizer = self.is_gguf() || self.has_file(TOKENIZER_CONFIG);
        is_for_chat && has_tokenizer && !self.shape.embeds && !self.can_chat()
    }
}
