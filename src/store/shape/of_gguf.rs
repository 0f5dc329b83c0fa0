//! A shape from the keys of a GGUF header.

use super::{CACHE_BYTES, LARGEST, MAX_LAYERS, Recurrence, Shape, is_named_for_chat, positive};
use crate::store::gguf::{GgufHeader, TOKENS};

/// Values of `pooling_type`. The second is a reranker's.
const LAST_POOLING: u64 = 3;
const RANK_POOLING: u64 = 4;

/// The keys that start with the architecture's name.
struct MetadataKeys<'a>(&'a GgufHeader);

impl MetadataKeys<'_> {
    fn full_name(&self, name: &str) -> String {
        format!("{}.{name}", self.0.architecture())
    }

    fn get(&self, name: &str) -> Option<u64> {
        Some(self.0.number(&self.full_name(name))?.min(LARGEST))
    }

    fn or_zero(&self, name: &str) -> u64 {
        self.get(name).unwrap_or(0)
    }

    fn of_layer(&self, name: &str, layer: u64) -> Option<u64> {
        let own = self.0.element(&self.full_name(name), layer);
        own.map(|number| number.min(LARGEST)).or(self.get(name))
    }

    fn slides(&self, layer: u64) -> bool {
        let stated = self
            .0
            .element(&self.full_name("attention.sliding_window_pattern"), layer);
        let usual = !(layer + 1).is_multiple_of(window_period(self.0.architecture()));
        self.or_zero("attention.sliding_window") > 0 && stated.map_or(usual, |slides| slides != 0)
    }

    /// 0 for the layers of a hybrid model that do not attend.
    fn cache_per_token(&self, layer: u64) -> u64 {
        if !(layer + 1).is_multiple_of(self.get("full_attention_interval").unwrap_or(1)) {
            return 0;
        }
        let heads = self.of_layer("attention.head_count", layer).unwrap_or(0);
        let length = |of: &str| {
            let sliding = self
                .get(&format!("attention.{of}_length_swa"))
                .filter(|_| self.slides(layer));
            let stated = sliding.or(self.get(&format!("attention.{of}_length")));
            stated
                .or(self.or_zero("embedding_length").checked_div(heads))
                .unwrap_or(0)
        };
        // Latent attention derives its values from the keys.
        let is_latent = self.or_zero("attention.value_length_mla") > 0;
        let values = if is_latent { 0 } else { length("value") };
        let kv_heads = self
            .of_layer("attention.head_count_kv", layer)
            .unwrap_or(heads);
        kv_heads * (length("key") + values) * CACHE_BYTES
    }

    fn recurrence(&self) -> Recurrence {
        Recurrence {
            kernel: self.or_zero("ssm.conv_kernel"),
            inner: self.or_zero("ssm.inner_size"),
            groups: self.or_zero("ssm.group_count"),
            state: self.or_zero("ssm.state_size"),
        }
    }
}

impl Shape {
    /// `size` counts every file of the model.
    pub fn of_gguf(header: &GgufHeader, size: u64) -> Self {
        let keys = MetadataKeys(header);
        let architecture = header.architecture();
        let is_bidirectional = keys.get("attention.causal") == Some(0);
        let pooling = keys.or_zero("pooling_type");
        let ranks = pooling == RANK_POOLING || header.has_classifier;
        let vocabulary = header.length(TOKENS).or(keys.get("vocab_size"));
        let mut names = ["general.name", "general.finetune"]
            .into_iter()
            .filter_map(|key| header.text(key));
        let mut shape = Self {
            architecture: architecture.into(),
            weights: size.saturating_sub(header.data_start),
            trained_context: positive(header.number(&keys.full_name("context_length"))),
            embeds: is_bidirectional || pooling > 0 || ranks,
            ranks,
            pools_last_token: pooling == LAST_POOLING
                && !is_bidirectional
                && !architecture.contains("bert"),
            is_adapter: header.is_adapter(),
            is_tuned_for_chat: names.any(is_named_for_chat),
            ollama_only: architecture == "gptoss" || keys.get("vision.block_count").is_some(),
            heads: keys.of_layer("attention.head_count", 0).unwrap_or(0),
            kv_heads: keys.of_layer("attention.head_count_kv", 0).unwrap_or(0),
            layers: keys.or_zero("block_count").min(MAX_LAYERS),
            vocabulary: vocabulary.unwrap_or(0).min(LARGEST),
            width: keys.or_zero("embedding_length"),
            window: keys.or_zero("attention.sliding_window"),
            ..Self::default()
        };
        if is_bidirectional {
            return shape;
        }

        let layers = keys
            .or_zero("block_count")
            .saturating_sub(keys.or_zero("attention.shared_kv_layers"));
        for layer in 0..layers.min(MAX_LAYERS) {
            let cache = keys.cache_per_token(layer);
            if keys.slides(layer) {
                shape.sliding_per_token += cache;
            } else {
                shape.full_per_token += cache;
            }
            // Falcon-H1 has both kinds in every layer.
            if cache == 0 || architecture == "falcon-h1" {
                shape.recurrent_state += keys.recurrence().bytes();
            }
        }
        shape
    }
}

/// One layer in this many sees the whole context. llama.cpp fixes it for each architecture.
fn window_period(architecture: &str) -> u64 {
    match architecture {
        "gemma2" | "gpt-oss" | "gptoss" => 2,
        "cohere2" | "olmo2" | "exaone4" => 4,
        "gemma3n" => 5,
        "gemma3" => 6,
        _ => 1,
    }
}
