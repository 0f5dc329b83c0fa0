//! What kind of model a model is, and how much memory it takes, from its header.

mod of_gguf;
mod of_repository;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::types::units::Size;

/// Tokens that llama.cpp evaluates in one step, unless it is told another number.
pub(crate) const STEP: u32 = 512;
/// The cache holds 16-bit numbers, and is allocated in multiples of 256 tokens.
const CACHE_BYTES: u64 = 2;
const CACHE_PADDING: u64 = 256;
/// No real model has a dimension near this. Capping them keeps the sums from overflowing.
const LARGEST: u64 = 1 << 20;
const MAX_LAYERS: u64 = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Shape {
    /// As its format names it: `qwen3` in GGUF, `Qwen3ForCausalLM` beside safetensors.
    pub architecture: String,
    pub weights: u64,
    pub trained_context: Option<u32>,
    /// What its Modelfile sets.
    pub own_context: Option<u32>,
    /// Whether it gives embeddings or scores, and no text.
    pub embeds: bool,
    /// Whether those are scores, as a reranker's are.
    pub ranks: bool,
    /// Whether it takes only recordings, and writes down their speech.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub transcribes: bool,
    /// Whether its vector is its last token's, so that it can read an input in several steps.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pools_last_token: bool,
    /// Whether its safetensors include a part that reads pictures or sound.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_multimodal: bool,
    /// Whether it is a LoRA adapter, and no whole model.
    pub is_adapter: bool,
    /// Whether the name that its header gives it is a chat model's.
    pub is_tuned_for_chat: bool,
    /// Whether its Modelfile makes prompts in a way that its weights' own template does not.
    pub has_custom_template: bool,
    /// Whether it is laid out in a way of Ollama's own, which llama.cpp does not read.
    pub ollama_only: bool,
    pub heads: u64,
    pub kv_heads: u64,
    /// 0 if they are unknown.
    pub layers: u64,
    vocabulary: u64,
    width: u64,
    /// Cache bytes for each token, over the layers that see the whole context.
    full_per_token: u64,
    /// The same over the layers that see only the last `window` tokens.
    sliding_per_token: u64,
    window: u64,
    /// Bytes for each request, over the layers that keep a fixed state in place of a cache.
    recurrent_state: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// The part of a request's cache that cannot be wound back to an earlier token, and so is copied to be reused.
    pub fn checkpoint(&self) -> u64 {
        self.sliding_per_token
            .saturating_mul(self.window)
            .saturating_add(self.recurrent_state)
    }

    /// The most of `whole` that falls to any one stage of a pipeline. Stages take whole layers, and the first and the
    /// last also hold a matrix as large as the vocabulary.
    pub fn largest_stage(&self, whole: Estimate, stages: u32) -> Estimate {
        if stages == 1 {
            return whole;
        }
        let layers = self.layers.max(stages.into());
        let part = |bytes: u64| bytes.div_ceil(layers) * layers.div_ceil(stages.into());
        let matrix = (self.vocabulary * self.width * 2).min(whole.weights / 2);
        Estimate {
            weights: part(whole.weights - 2 * matrix) + matrix,
            cache: part(whole.cache),
            compute: whole.compute,
        }
    }

    /// The tokens in a step. Most embedding models must take a whole input in one.
    pub fn step(&self, context: u32) -> u32 {
        if self.embeds && !self.pools_last_token {
            return context;
        }
        STEP.min(context)
    }

    /// The memory to serve `parallel` requests of `context` tokens each.
    pub fn needs(&self, context: u32, parallel: u32) -> Estimate {
        let tokens = u64::from(context).next_multiple_of(CACHE_PADDING);
        let sliding = tokens.min((self.window + u64::from(STEP)).next_multiple_of(CACHE_PADDING));
        let slot = self
            .full_per_token
            .saturating_mul(tokens)
            .saturating_add(self.sliding_per_token.saturating_mul(sliding))
            .saturating_add(self.recurrent_state);
        // For each token of a step: its logits, a few hidden states, and a row of the attention mask.
        let for_token = 4 * (self.vocabulary + 4 * self.width) + 2 * tokens;
        Estimate {
            weights: self.weights,
            cache: slot.saturating_mul(parallel.into()).min(1 << 60),
            compute: for_token.saturating_mul(self.step(context).into()),
        }
    }

    /// The memory for one cache of `tokens` that `slots` requests share, filled in steps of `step` tokens.
    pub fn needs_shared(&self, tokens: u32, slots: u32, step: u32) -> Estimate {
        let [tokens, slots, step] = [tokens, slots, step].map(u64::from);
        let tokens = tokens.next_multiple_of(CACHE_PADDING);
        let step = step.min(tokens);
        let sliding = tokens.min((self.window * slots + step).next_multiple_of(CACHE_PADDING));
        let cache = self
            .full_per_token
            .saturating_mul(tokens)
            .saturating_add(self.sliding_per_token.saturating_mul(sliding))
            .saturating_add(self.recurrent_state.saturating_mul(slots));
        // A token's row of the mask spans the whole cache, in 32 bits and again in 16. Its logits reuse that memory.
        let for_token = (4 * self.vocabulary).max(6 * tokens) + 16 * self.width;
        Estimate {
            weights: self.weights,
            cache: cache.min(1 << 60),
            compute: for_token.saturating_mul(step),
        }
    }
}

/// The dimensions of a state-space or linear-attention layer.
struct Recurrence {
    kernel: u64,
    inner: u64,
    groups: u64,
    state: u64,
}

impl Recurrence {
    /// Its convolution's window and its state, both in 32-bit numbers.
    fn bytes(&self) -> u64 {
        let channels = self.inner + 2 * self.groups * self.state;
        let window = self.kernel.saturating_sub(1).saturating_mul(channels);
        window.saturating_add(self.state * self.inner).min(1 << 40) * 4
    }
}

/// Whether a name has one of the words by which authors mark a model that was tuned to chat.
pub(super) fn is_named_for_chat(name: &str) -> bool {
    let mut words = name.split(|c: char| !c.is_ascii_alphanumeric());
    words.any(|word| ["instruct", "chat", "it"].contains(&word.to_ascii_lowercase().as_str()))
}

fn positive(number: Option<u64>) -> Option<u32> {
    number?.try_into().ok().filter(|number| *number > 0)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::store::documents::Documents;
    use crate::store::gguf::GgufHeader;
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
        Shape::of_gguf(
            &GgufHeader::read(&bytes[..], bytes.len() as u64).unwrap(),
            0,
        )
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

    pub fn of_config(config: &str, weights: u64) -> Shape {
        Shape::of_repository(
            &Documents::from_iter([("config.json".into(), config.into())]),
            weights,
        )
    }

    /// Qwen3.5-27B, in both forms.
    #[test]
    fn a_recurrent_layers_state_is_counted_for_each_slot() {
        let keys = [
            ("full_attention_interval", 4),
            ("attention.key_length", 256),
            ("attention.value_length", 256),
            ("ssm.conv_kernel", 4),
            ("ssm.inner_size", 6144),
            ("ssm.group_count", 16),
            ("ssm.state_size", 128),
        ];
        let layers = [
            "linear_attention",
            "linear_attention",
            "linear_attention",
            "full_attention",
        ]
        .repeat(16);
        let config = serde_json::json!({ "text_config": {
            "num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256,
            "layer_types": layers, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16,
            "linear_key_head_dim": 128, "linear_num_value_heads": 48, "linear_value_head_dim": 128,
        } });
        for shape in [
            shape("qwen35", [64, 5120, 24, 4], &keys),
            of_config(&config.to_string(), 0),
        ] {
            assert_eq!(shape.checkpoint().div_ceil(MIB), 150);
            assert_eq!(
                shape.needs(4096, 2).cache,
                2 * (256 * MIB + shape.checkpoint())
            );
        }
    }

    #[test]
    fn a_pooling_module_or_a_classifier_means_that_a_model_gives_no_text() {
        let task = |architecture: &str, modules: &str| {
            let config = format!(r#"{{"architectures":["{architecture}"]}}"#);
            let files = [
                ("config.json".into(), config.into()),
                ("modules.json".into(), modules.into()),
            ];
            let shape = Shape::of_repository(&Documents::from_iter(files), 0);
            (shape.embeds, shape.ranks)
        };
        let pooling = r#"[{"type":"sentence_transformers.models.Pooling"}]"#;
        assert_eq!(task("Qwen3ForCausalLM", ""), (false, false));
        assert_eq!(task("Qwen3ForCausalLM", pooling), (true, false));
        assert_eq!(task("XLMRobertaModel", ""), (true, false));
        assert_eq!(task("BertForSequenceClassification", ""), (true, true));
    }

    #[test]
    fn a_models_config_withstands_damage() {
        let config = r#"{"hidden_size":4096,"num_attention_heads":32,"num_hidden_layers":32,"vocab_size":9,"head_dim":128,"max_position_embeddings":8192}"#;
        crate::testing::withstands_damage(&[config], |text| {
            let shape = of_config(text, u64::MAX);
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
