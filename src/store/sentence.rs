//! The steps by which Sentence Transformers turns a text into a vector, as a model's files give them.

use serde_json::Value;

use super::documents::{MODULES, PIPELINE_CONFIG, SENTENCE_CONFIG};
use super::{Outline, Setting};
use crate::translate::{items, text};

/// Encoders that Sentence Transformers gives mean pooling, if they have no list of modules.
const PLAIN_ENCODERS: [&str; 4] = [
    "BertModel",
    "ModernBertModel",
    "RobertaModel",
    "XLMRobertaModel",
];
/// The first module passes these on to Transformers, in place of what the model's other files say.
const OVERRIDES: [&str; 7] = [
    "config_args",
    "config_kwargs",
    "model_args",
    "model_kwargs",
    "processing_kwargs",
    "processor_kwargs",
    "tokenizer_args",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pooling {
    Mean,
    FirstToken,
    LastToken,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pipeline {
    /// What is put before each text.
    pub prompt: String,
    pub lowercases: bool,
    pub pooling: Pooling,
    /// Whether trained layers follow the pooling.
    pub has_dense_layers: bool,
    /// Whether each vector is scaled to length 1.
    pub normalizes: bool,
    /// Whether its vectors are compared by more than their directions.
    pub needs_lengths: bool,
    /// What its files ask for beyond all this, which no engine would do.
    pub unsupported: Vec<Setting>,
}

/// Its class, whose package has changed between versions.
fn kind_of(module: &Value) -> &str {
    text(&module["type"]).rsplit('.').next().unwrap_or_default()
}

impl Pipeline {
    /// `None` for a model that gives no single vector for a text, or whose files do not say how.
    pub fn of(model: &Outline) -> Option<Self> {
        let modules = items(model.configs.get(MODULES));
        let is_plain =
            modules.is_empty() && PLAIN_ENCODERS.contains(&model.shape.architecture.as_str());
        let has_pooling = modules.iter().any(|module| kind_of(module) == "Pooling");
        if model.shape.ranks || !(is_plain || has_pooling) {
            return None;
        }

        let whole = model.configs.get(PIPELINE_CONFIG);
        let first = model.configs.get(SENTENCE_CONFIG);
        let normalizes = is_plain
            || modules
                .last()
                .is_some_and(|module| kind_of(module) == "Normalize");
        let mut pipeline = Self {
            prompt: text(&whole["prompts"][text(&whole["default_prompt_name"])]).into(),
            lowercases: first["do_lower_case"] == true,
            pooling: Pooling::Mean,
            has_dense_layers: false,
            normalizes,
            needs_lengths: !normalizes
                && whole["similarity_fn_name"]
                    .as_str()
                    .is_some_and(|name| name != "cosine"),
            unsupported: Vec::new(),
        };
        if !whole["truncate_dim"].is_null() {
            pipeline.note_unsupported(PIPELINE_CONFIG, "truncate_dim");
        }
        for key in OVERRIDES {
            if first[key]
                .as_object()
                .is_some_and(|overrides| !overrides.is_empty())
            {
                pipeline.note_unsupported(SENTENCE_CONFIG, key);
            }
        }
        // Such a model has each text put in its chat template.
        if first["modality_config"].get("message").is_some() {
            pipeline.note_unsupported(SENTENCE_CONFIG, "modality_config");
        }
        for (position, module) in modules.iter().enumerate() {
            pipeline.read_module(model, module, position + 1 == modules.len());
        }
        Some(pipeline)
    }

    fn note_unsupported(&mut self, file: &str, key: &str) {
        self.unsupported.push(Setting::new(file, key));
    }

    fn read_module(&mut self, model: &Outline, module: &Value, is_last: bool) {
        let folder = text(&module["path"]);
        let file = format!("{folder}/config.json");
        let config = model.configs.get(&file);
        match kind_of(module) {
            "Transformer" => {}
            "Normalize" if is_last => {}
            "Pooling" => {
                match pooling_in(config) {
                    Some(pooling) => self.pooling = pooling,
                    None => self.note_unsupported(&file, "pooling_mode"),
                }
                if config["include_prompt"] == false && !self.prompt.is_empty() {
                    self.note_unsupported(&file, "include_prompt");
                }
            }
            "Dense" => {
                self.has_dense_layers = true;
                if !model.has_file(&format!("{folder}/model.safetensors")) {
                    let remedy = "its weights are pickled or missing: load the model in Sentence Transformers, and save it again";
                    self.unsupported.push(Setting {
                        remedy: Some(remedy),
                        ..Setting::new(MODULES, folder)
                    });
                }
                // Where this is left out, Sentence Transformers takes Tanh, and vLLM nothing.
                let activation = text(&config["activation_function"]);
                if !activation.ends_with(".Identity") && !activation.ends_with(".Tanh") {
                    self.note_unsupported(&file, "activation_function");
                }
                if config["use_residual"] == true {
                    self.note_unsupported(&file, "use_residual");
                }
            }
            _ => self.note_unsupported(MODULES, folder),
        }
    }
}

/// Before version 5.4, each mode had a switch of its own.
fn pooling_in(config: &Value) -> Option<Pooling> {
    let switches = config
        .as_object()?
        .iter()
        .filter(|(_, is_on)| **is_on == true);
    let switched_on: Vec<_> = switches
        .filter_map(|(key, _)| key.strip_prefix("pooling_mode_"))
        .collect();
    match (config["pooling_mode"].as_str(), &switched_on[..]) {
        (Some("mean"), []) | (None, ["mean_tokens"]) => Some(Pooling::Mean),
        (Some("cls"), []) | (None, ["cls_token"]) => Some(Pooling::FirstToken),
        (Some("lasttoken"), []) | (None, ["lasttoken"]) => Some(Pooling::LastToken),
        _ => None,
    }
}
