//! How much memory a model takes, from its header.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::gguf::Header;
use crate::types::units::Size;

const TEMPLATE: &str = "tokenizer.chat_template";
/// Tokens that llama.cpp evaluates in one step.
const STEP: u64 = 512;
/// The cache holds 16-bit numbers, and is allocated in multiples of 256 tokens.
const CACHE_BYTES: u64 = 2;
const CACHE_PADDING: u64 = 256;
/// No real model has a dimension near this. Capping them keeps the sums from overflowing.
const LARGEST: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub weights: u64,
    pub trained_context: Option<u32>,
    /// Whether it gives embeddings and no text.
    pub embeds: bool,
    pub has_template: bool,
    /// Whether it is laid out in a way of Ollama's own, which llama.cpp does not read.
    pub ollama_only: bool,
    vocabulary: u64,
    width: u64,
    /// Cache bytes for each token, over the layers that see the whole context.
    full_per_token: u64,
    /// The same over the layers that see only the last `window` tokens.
    sliding_per_token: u64,
    window: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Estimate {
    pub weights: u64,
    pub cache: u64,
    pub compute: u64,
}

impl Estimate {
    pub fn total(self) -> u64 {
        self.weights
            .saturating_add(self.cache)
            .saturating_add(self.compute)
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [weights, cache, compute, total] =
            [self.weights, self.cache, self.compute, self.total()]
                .map(|bytes| Size(bytes).rounded());
        write!(
            f,
            "{weights} weights + {cache} KV cache + {compute} working memory = {total}"
        )
    }
}

impl Shape {
    /// `size` counts every file of the model.
    pub fn of_gguf(header: &Header, size: u64) -> Self {
        let architecture = header
            .text("general.architecture")
            .map_or("", |(name, _)| name);
        let key = |name: &str| format!("{architecture}.{name}");
        let get = |name: &str| header.number(&key(name)).map(|number| number.min(LARGEST));
        let of_layer = |name: &str, layer| {
            header
                .element(&key(name), layer)
                .map(|n| n.min(LARGEST))
                .or(get(name))
        };
        let bidirectional = get("attention.causal") == Some(0);
        let mut shape = Self {
            weights: size.saturating_sub(header.data_start),
            trained_context: header
                .number(&key("context_length"))
                .and_then(|n| n.try_into().ok())
                .filter(|n| *n > 0),
            embeds: bidirectional || get("pooling_type").is_some_and(|pooling| pooling > 0),
            has_template: header.text(TEMPLATE).is_some() || header.length(TEMPLATE).is_some(),
            ollama_only: architecture == "gptoss" || get("vision.block_count").is_some(),
            vocabulary: header
                .length("tokenizer.ggml.tokens")
                .or(get("vocab_size"))
                .unwrap_or(0)
                .min(LARGEST),
            width: get("embedding_length").unwrap_or(0),
            window: get("attention.sliding_window").unwrap_or(0),
            ..Self::default()
        };
        let layers = get("block_count")
            .unwrap_or(0)
            .saturating_sub(get("attention.shared_kv_layers").unwrap_or(0));
        // A hybrid model attends in every nth layer, and the rest keep only a small, fixed state.
        let attends =
            |layer: &u64| (layer + 1).is_multiple_of(get("full_attention_interval").unwrap_or(1));
        for layer in (0..layers.min(1024))
            .filter(attends)
            .filter(|_| !bidirectional)
        {
            let pattern = header
                .element(&key("attention.sliding_window_pattern"), layer)
                .map(|slides| slides != 0);
            let slides = shape.window > 0
                && pattern.unwrap_or(!(layer + 1).is_multiple_of(window_period(architecture)));
            let heads = of_layer("attention.head_count", layer).unwrap_or(0);
            let length = |of: &str| {
                let sliding = get(&format!("attention.{of}_length_swa")).filter(|_| slides);
                sliding
                    .or(get(&format!("attention.{of}_length")))
                    .or(shape.width.checked_div(heads))
                    .unwrap_or(0)
            };
            // Latent attention derives its values from the keys.
            let values = if get("attention.value_length_mla").unwrap_or(0) > 0 {
                0
            } else {
                length("value")
            };
            let bytes = of_layer("attention.head_count_kv", layer).unwrap_or(heads)
                * (length("key") + values)
                * CACHE_BYTES;
            *(if slides {
                &mut shape.sliding_per_token
            } else {
                &mut shape.full_per_token
            }) += bytes;
        }
        shape
    }

    /// For a safetensors model that is not yet converted, from its `config.json`. Every layer counts in full.
    pub fn of_config(config: &Value, weights: u64) -> Self {
        let text = config.get("text_config").unwrap_or(config);
        let get = |name: &str| text[name].as_u64().map(|number| number.min(LARGEST));
        let width = get("hidden_size").unwrap_or(0);
        let heads = get("num_attention_heads").unwrap_or(0);
        let head = get("head_dim").or(width.checked_div(heads)).unwrap_or(0);
        let embeds = config["model_type"]
            .as_str()
            .is_some_and(|kind| kind.contains("bert"));
        let layers = if embeds {
            0
        } else {
            get("num_hidden_layers").unwrap_or(0).min(1024)
        };
        Self {
            weights,
            trained_context: text["max_position_embeddings"]
                .as_u64()
                .and_then(|n| n.try_into().ok())
                .filter(|n| *n > 0),
            embeds,
            vocabulary: get("vocab_size").unwrap_or(0),
            width,
            full_per_token: layers
                * get("num_key_value_heads").unwrap_or(heads)
                * 2
                * head
                * CACHE_BYTES,
            ..Self::default()
        }
    }

    /// The memory to serve `parallel` requests of `context` tokens each.
    pub fn needs(&self, context: u32, parallel: u32) -> Estimate {
        let tokens = u64::from(context).next_multiple_of(CACHE_PADDING);
        let sliding = tokens.min((self.window + STEP).next_multiple_of(CACHE_PADDING));
        let slot = self
            .full_per_token
            .saturating_mul(tokens)
            .saturating_add(self.sliding_per_token.saturating_mul(sliding));
        // An embedding model must take a whole input in one step.
        let step = if self.embeds {
            context.into()
        } else {
            STEP.min(tokens)
        };
        // For each token of a step: its logits, a few hidden states, and a row of the attention mask.
        let compute = step.saturating_mul(4 * (self.vocabulary + 4 * self.width) + 2 * tokens);
        Estimate {
            weights: self.weights,
            cache: slot.saturating_mul(parallel.into()).min(1 << 60),
            compute,
        }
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

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::store::gguf::tests::file;
    use crate::types::units::MIB;

    pub fn shape(
        architecture: &str,
        [layers, width, heads, kv_heads]: [u32; 4],
        more: &[(&str, u32)],
    ) -> Shape {
        let keys = [
            ("block_count", layers),
            ("embedding_length", width),
            ("attention.head_count", heads),
        ];
        let bytes = file(
            architecture,
            &[&keys[..], &[("attention.head_count_kv", kv_heads)], more].concat(),
        );
        Shape::of_gguf(&Header::read(&bytes[..], bytes.len() as u64).unwrap(), 0)
    }

    /// The shapes and cache sizes are those in llama.cpp logs that users have published.
    #[test]
    fn the_cache_matches_published_figures_for_large_models() {
        let llama_3_1_70b = shape("llama", [80, 8192, 64, 8], &[]);
        assert_eq!(llama_3_1_70b.needs(4096, 1).cache, 1280 * MIB);
        let mixtral_8x7b = shape("llama", [32, 4096, 32, 8], &[("expert_count", 8)]);
        assert_eq!(mixtral_8x7b.needs(512, 1).cache, 64 * MIB);
        let heads = [
            ("attention.key_length", 128),
            ("attention.value_length", 128),
        ];
        let qwen3_30b_a3b = shape("qwen3moe", [48, 2048, 32, 4], &heads);
        assert_eq!(qwen3_30b_a3b.needs(4096, 1).cache, 384 * MIB);
        assert_eq!(qwen3_30b_a3b.needs(4096, 8).cache, 3072 * MIB);
    }

    #[test]
    fn sliding_layers_keep_only_their_window() {
        let sliding = shape(
            "gemma2",
            [2, 1024, 8, 8],
            &[("attention.sliding_window", 512)],
        );
        assert_eq!(sliding.needs(8192, 1).cache, 4096 * (8192 + 1024));
    }

    #[test]
    fn a_models_config_withstands_damage() {
        let config = r#"{"hidden_size":4096,"num_attention_heads":32,"num_hidden_layers":32,"vocab_size":9,"head_dim":128,"max_position_embeddings":8192}"#;
        crate::testing::withstands_damage(&[config], |text| {
            let shape = Shape::of_config(&serde_json::from_str(text).unwrap_or_default(), u64::MAX);
            [false, true].map(|embeds| {
                Shape {
                    embeds,
                    ..shape.clone()
                }
                .needs(u32::MAX, u32::MAX)
                .total()
            })
        });
    }
}
