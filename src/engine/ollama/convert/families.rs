//! The architectures that can be converted, and what becomes of the keys of their `config.json`.
//!
//! A key that changes the answer is read by the converter, set by [`corrections`], or held to the value that the
//! engines assume. `tests/conformance/` varies every key that Transformers has for these architectures.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::Corrections;
use crate::store::Outline;
use crate::store::documents::CONFIG;
use crate::store::gguf::Metadata;
use crate::store::sentence::{Pipeline, Pooling};
use crate::translate::items;

struct Family {
    architecture: &'static str,
    /// The start of its keys in GGUF.
    prefix: &'static str,
    /// Keys that must be absent or null, or else have this value, written as in JSON.
    assumed: &'static [(&'static str, &'static str)],
    /// What Transformers takes for a missing `rope_theta`. `None` where positions are not encoded by rotation.
    rope_theta: Option<f64>,
    /// The ways of stretching those rotations that the engines do as Transformers does.
    rope_types: &'static [&'static str],
}

const ASSUMED_BY_ALL: [(&str, &str); 7] = [
    ("quantization_config", "null"),
    ("transformers_weights", "null"),
    ("attention_bias", "false"),
    ("mlp_bias", "false"),
    ("is_causal", "true"),
    ("use_bidirectional_attention", "false"),
    ("partial_rotary_factor", "1.0"),
];
const SILU: (&str, &str) = ("hidden_act", r#""silu""#);
const TIED: (&str, &str) = ("tie_word_embeddings", "true");
/// The engines take Transformers' defaults for YaRN's other parameters.
const ROPE_PARAMETERS: [&str; 7] = [
    "type",
    "rope_type",
    "rope_theta",
    "factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
];

/// The converter knows Mixtral too, but swaps two of each expert's matrices.
const FAMILIES: [Family; 7] = [
    Family {
        architecture: "BertModel",
        prefix: "bert",
        assumed: &[
            ("hidden_act", r#""gelu""#),
            ("position_embedding_type", r#""absolute""#),
            ("type_vocab_size", "2"),
            ("is_decoder", "false"),
            ("add_cross_attention", "false"),
        ],
        rope_theta: None,
        rope_types: &[],
    },
    Family {
        architecture: "CohereForCausalLM",
        prefix: "command-r",
        assumed: &[SILU, TIED, ("use_qk_norm", "false")],
        rope_theta: Some(500_000.0),
        rope_types: &[],
    },
    Family {
        architecture: "GemmaForCausalLM",
        prefix: "gemma",
        assumed: &[TIED, ("hidden_act", r#""gelu_pytorch_tanh""#)],
        rope_theta: Some(10_000.0),
        rope_types: &[],
    },
    Family {
        architecture: "Gemma2ForCausalLM",
        prefix: "gemma2",
        assumed: &[TIED, ("hidden_activation", r#""gelu_pytorch_tanh""#)],
        rope_theta: Some(10_000.0),
        rope_types: &[],
    },
    Family {
        architecture: "LlamaForCausalLM",
        prefix: "llama",
        assumed: &[SILU],
        rope_theta: Some(10_000.0),
        rope_types: &["linear", "llama3", "yarn"],
    },
    Family {
        architecture: "Phi3ForCausalLM",
        prefix: "phi3",
        assumed: &[SILU, ("sliding_window", "null")],
        rope_theta: Some(10_000.0),
        rope_types: &[],
    },
    Family {
        architecture: "Qwen2ForCausalLM",
        prefix: "qwen2",
        assumed: &[SILU, ("use_sliding_window", "false")],
        rope_theta: Some(10_000.0),
        rope_types: &["linear", "yarn"],
    },
];

fn lost(key: &str, value: &Value) -> String {
    format!(
        "its {CONFIG} sets `{key}` to {:.60}, which a conversion to GGUF would lose",
        value.to_string()
    )
}

pub(super) fn corrections(model: &Outline) -> Corrections {
    let architecture = &model.shape.architecture;
    let Some(family) = FAMILIES
        .iter()
        .find(|family| family.architecture == architecture)
    else {
        return Err(format!(
            "it is safetensors of the architecture {architecture:?}, which cannot be converted to GGUF"
        ));
    };
    let config = model.configs.get(CONFIG);
    for (key, assumed) in ASSUMED_BY_ALL.iter().chain(family.assumed) {
        let given = &config[key];
        if !given.is_null() && given.to_string().as_str() != *assumed {
            return Err(lost(key, given));
        }
    }
    check_layers(family, config)?;

    let keys = match family.rope_theta {
        Some(_) if model.shape.embeds => {
            return Err(
                "it is a decoder that gives vectors, which a conversion to GGUF would lose".into(),
            );
        }
        Some(theta) => rope_keys(family, theta, config)?,
        None => pooling_keys(model)?,
    };
    Ok(keys
        .into_iter()
        .map(|(key, value)| (format!("{}.{key}", family.prefix), value))
        .collect())
}

fn head_size(config: &Value) -> Option<u64> {
    config["head_dim"]
        .as_u64()
        .or_else(|| usual_head_size(config))
}

fn usual_head_size(config: &Value) -> Option<u64> {
    config["hidden_size"]
        .as_u64()?
        .checked_div(config["num_attention_heads"].as_u64()?)
}

/// The settings whose right value depends on others.
fn check_layers(family: &Family, config: &Value) -> Result<(), String> {
    let is_gemma2 = family.prefix == "gemma2";
    let has_usual_kind = |(layer, kind): (usize, &Value)| {
        kind == if is_gemma2 && layer % 2 == 0 {
            "sliding_attention"
        } else {
            "full_attention"
        }
    };
    if !items(&config["layer_types"])
        .iter()
        .enumerate()
        .all(has_usual_kind)
    {
        return Err(lost("layer_types", &config["layer_types"]));
    }

    let takes_head_size =
        ["llama", "gemma", "gemma2"].contains(&family.prefix) && rope_type(config) != "llama3";
    if !takes_head_size && head_size(config) != usual_head_size(config) {
        return Err(lost("head_dim", &config["head_dim"]));
    }

    if is_gemma2 {
        // Older builds assume this for the layers with a sliding window.
        if let Some(theta) = rope_theta(config).filter(|theta| *theta != 10_000.0) {
            return Err(lost("rope_theta", &theta.into()));
        }
        // llama.cpp knows the 27B model, whose scale differs, by its count of layers.
        let scale = if config["num_hidden_layers"] == 46 {
            usual_head_size(config)
        } else {
            head_size(config)
        };
        if config["query_pre_attn_scalar"].as_u64() != scale {
            return Err(lost(
                "query_pre_attn_scalar",
                &config["query_pre_attn_scalar"],
            ));
        }
        let numbers = [
            "attn_logit_softcapping",
            "final_logit_softcapping",
            "sliding_window",
        ];
        if let Some(key) = numbers.into_iter().find(|key| !config[key].is_number()) {
            return Err(lost(key, &config[key]));
        }
    }
    Ok(())
}

/// Transformers 5 saves these under a new key, and still prefers the old one.
fn rope(config: &Value) -> &Value {
    &config[if config["rope_scaling"].is_object() {
        "rope_scaling"
    } else {
        "rope_parameters"
    }]
}

fn rope_type(config: &Value) -> &str {
    let rope = rope(config);
    rope["rope_type"]
        .as_str()
        .or(rope["type"].as_str())
        .unwrap_or("default")
}

fn rope_theta(config: &Value) -> Option<f64> {
    rope(config)["rope_theta"]
        .as_f64()
        .or(config["rope_theta"].as_f64())
}

fn rope_keys(
    family: &Family,
    usual_theta: f64,
    config: &Value,
) -> Result<BTreeMap<&'static str, Metadata>, String> {
    let (rope, kind) = (rope(config), rope_type(config));
    if kind != "default" && !family.rope_types.contains(&kind) {
        return Err(lost("rope_type", &kind.into()));
    }
    for (key, value) in rope.as_object().into_iter().flatten() {
        let is_neutral = value.is_null() || (key == "partial_rotary_factor" && *value == 1.0);
        if !is_neutral && !ROPE_PARAMETERS.contains(&key.as_str()) {
            return Err(lost(key, value));
        }
    }

    let count = |value: Option<u64>| Metadata::Number(value.unwrap_or(0) as u32);
    let mut keys = BTreeMap::from([
        (
            "rope.freq_base",
            Metadata::Float(rope_theta(config).unwrap_or(usual_theta) as f32),
        ),
        ("rope.dimension_count", count(head_size(config))),
    ]);
    if ["linear", "yarn"].contains(&kind) {
        let factor = rope["factor"]
            .as_f64()
            .ok_or_else(|| lost("factor", &rope["factor"]))?;
        let original = rope["original_max_position_embeddings"]
            .as_u64()
            .or(config["max_position_embeddings"].as_u64());
        keys.insert("rope.scaling.type", Metadata::Text(kind.into()));
        keys.insert("rope.scaling.factor", Metadata::Float(factor as f32));
        keys.insert("rope.scaling.original_context_length", count(original));
    }
    Ok(keys)
}

fn pooling_keys(model: &Outline) -> Result<BTreeMap<&'static str, Metadata>, String> {
    let pipeline =
        Pipeline::of(model).ok_or("it has no pooling that a conversion to GGUF would keep")?;
    if pipeline.has_dense_layers {
        return Err(
            "it has layers after its pooling, which a conversion to GGUF would drop".into(),
        );
    }
    let pooling = match pipeline.pooling {
        Pooling::Mean => 1,
        Pooling::FirstToken => 2,
        Pooling::LastToken => 3,
    };
    Ok(BTreeMap::from([
        ("pooling_type", Metadata::Number(pooling)),
        (
            "normalize_embeddings",
            Metadata::Switch(pipeline.normalizes),
        ),
    ]))
}

/// The converter knows the rotations' settings only by their old keys. It needs only those that it writes as tensors.
pub(super) fn config_for_converter(model: &Outline) -> Value {
    let config = model.configs.get(CONFIG);
    let mut amended: Map<String, Value> = config.as_object().cloned().unwrap_or_default();
    amended.remove("rope_scaling");
    if model.shape.architecture == "Phi3ForCausalLM" {
        // It writes these even if there are none, and the engines then fail on the empty tensors.
        let ones = vec![1.0; head_size(config).unwrap_or(0).min(1 << 16) as usize / 2];
        amended.insert(
            "rope_scaling".into(),
            json!({ "long_factor": ones, "short_factor": ones }),
        );
    }
    if rope_type(config) == "llama3" {
        let mut scaling = rope(config).clone();
        scaling["rope_type"] = "llama3".into();
        amended.insert("rope_scaling".into(), scaling);
        amended.insert(
            "rope_theta".into(),
            rope_theta(config).unwrap_or(10_000.0).into(),
        );
    }
    amended.into()
}
