//! A shape from the small files that lie beside safetensors.

use serde_json::Value;

use super::{CACHE_BYTES, LARGEST, MAX_LAYERS, Recurrence, Shape, positive};
use crate::store::documents::{
    ADAPTER_CONFIG, CONFIG, Documents, MODULES, SENTENCE_CONFIG, TOKENIZER_CONFIG,
};

/// The starts of the names of the architectures that vLLM serves only on its routes for audio.
const SPEECH_ARCHITECTURES: [&str; 5] = [
    "CohereAsr",
    "FireRedASR",
    "FunASR",
    "Nemotron3_5Asr",
    "Whisper",
];

/// The part of `config.json` that is about the language model.
struct ModelConfig<'a>(&'a Value);

impl ModelConfig<'_> {
    /// Older families have other names for the same thing.
    fn first_of(&self, names: &[&str]) -> Option<u64> {
        let number = names
            .iter()
            .find_map(|name| self.0[name].as_f64().filter(|number| *number >= 0.0))?;
        Some(number as u64)
    }

    fn get(&self, names: &[&str]) -> Option<u64> {
        Some(self.first_of(names)?.min(LARGEST))
    }

    fn or_zero(&self, name: &str) -> u64 {
        self.get(&[name]).unwrap_or(0)
    }

    fn cache_per_token(&self, shape: &Shape) -> u64 {
        if let Some(latent) = self.get(&["kv_lora_rank"]) {
            return (latent + self.or_zero("qk_rope_head_dim")) * CACHE_BYTES;
        }
        let head = self
            .get(&["head_dim"])
            .or(shape.width.checked_div(shape.heads));
        shape.kv_heads * 2 * head.unwrap_or(0) * CACHE_BYTES
    }

    fn recurrence(&self) -> Recurrence {
        let inner = self.or_zero("linear_num_value_heads") * self.or_zero("linear_value_head_dim");
        Recurrence {
            kernel: self.or_zero("linear_conv_kernel_dim"),
            inner: inner.min(LARGEST),
            groups: self.or_zero("linear_num_key_heads"),
            state: self.or_zero("linear_key_head_dim"),
        }
    }
}

impl Shape {
    pub(in crate::store) fn of_repository(documents: &Documents, weights: u64) -> Self {
        let whole = documents.json(CONFIG);
        let config = ModelConfig(whole.get("text_config").unwrap_or(&whole));
        let architecture = whole["architectures"][0].as_str().unwrap_or_default();
        let ranks = architecture.ends_with("ForSequenceClassification");
        let is_encoder = whole["model_type"]
            .as_str()
            .is_some_and(|kind| kind.contains("bert"));
        let has_no_head = architecture.ends_with("Model") && !is_named_for_text(architecture);
        let heads = config.get(&["num_attention_heads", "n_head"]).unwrap_or(0);
        let mut shape = Self {
            architecture: architecture.into(),
            weights,
            trained_context: positive(config.first_of(&[
                "max_position_embeddings",
                "n_positions",
                "seq_length",
                "max_seq_len",
                "max_target_positions",
            ])),
            transcribes: SPEECH_ARCHITECTURES
                .iter()
                .any(|start| architecture.starts_with(start)),
            embeds: ranks || is_encoder || has_no_head || has_pooling(documents),
            ranks,
            is_multimodal: ["vision_config", "audio_config"]
                .iter()
                .any(|part| whole[part].is_object()),
            is_adapter: documents.has(ADAPTER_CONFIG) && !documents.has(CONFIG),
            heads,
            kv_heads: config.get(&["num_key_value_heads"]).unwrap_or(heads),
            vocabulary: config.or_zero("vocab_size"),
            width: config.get(&["hidden_size", "n_embd"]).unwrap_or(0),
            window: config.or_zero("sliding_window"),
            ..Self::default()
        };
        shape.limit_to_longest_input(documents);
        if is_encoder {
            return shape;
        }

        let cache = config.cache_per_token(&shape);
        let layers = config.get(&["num_hidden_layers", "n_layer"]).unwrap_or(0);
        shape.layers = layers.min(MAX_LAYERS);
        for layer in 0..shape.layers as usize {
            match config.0["layer_types"][layer].as_str() {
                Some("linear_attention") => shape.recurrent_state += config.recurrence().bytes(),
                Some("sliding_attention") if shape.window > 0 => shape.sliding_per_token += cache,
                _ => shape.full_per_token += cache,
            }
        }
        shape
    }

    /// An embedding model may be held to less than its positions allow.
    pub(in crate::store) fn limit_to_longest_input(&mut self, documents: &Documents) {
        if self.embeds {
            let limits = [
                (SENTENCE_CONFIG, "max_seq_length"),
                (TOKENIZER_CONFIG, "model_max_length"),
            ]
            .map(|(file, key)| positive(documents.json(file)[key].as_u64()));
            self.trained_context = limits
                .into_iter()
                .chain([self.trained_context])
                .flatten()
                .min();
        }
    }
}

fn is_named_for_text(architecture: &str) -> bool {
    ["LMHead", "Chat"]
        .iter()
        .any(|word| architecture.contains(word))
}

fn has_pooling(documents: &Documents) -> bool {
    let is_pooling = |module: &Value| {
        module["type"]
            .as_str()
            .is_some_and(|kind| kind.ends_with("Pooling"))
    };
    documents
        .json(MODULES)
        .as_array()
        .is_some_and(|modules| modules.iter().any(is_pooling))
}
