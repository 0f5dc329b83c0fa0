//! The settings in a model's files that would change its answers, and that no engine applies.

use serde_json::Value;

use crate::store::documents::{ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG};
use crate::store::sentence::Pipeline;
use crate::store::{Outline, Setting};

/// The keys of Transformers' `GenerationConfig` that are in effect unless they are empty or have this value.
const GENERATION_KEYS: [(&str, Option<f64>); 25] = [
    ("bad_words_ids", None),
    ("begin_suppress_tokens", None),
    ("constraints", None),
    ("dola_layers", None),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("guidance_scale", Some(1.0)),
    ("min_length", Some(0.0)),
    ("min_new_tokens", Some(0.0)),
    ("no_repeat_ngram_size", Some(0.0)),
    ("num_beams", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("sequence_bias", None),
    ("stop_strings", None),
    ("suppress_tokens", None),
    ("token_healing", None),
    ("top_h", None),
    ("typical_p", Some(1.0)),
    ("watermarking_config", None),
];
/// The keys of PEFT's `LoraConfig` that vLLM rejects after it has started, or passes over.
const ADAPTER_KEYS: [&str; 7] = [
    "alora_invocation_tokens",
    "alpha_pattern",
    "layer_replication",
    "lora_bias",
    "rank_pattern",
    "trainable_token_indices",
    "use_dora",
];

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

pub(super) fn in_model(model: &Outline) -> Vec<Setting> {
    if model.shape.embeds {
        return Pipeline::of(model)
            .map(|pipeline| pipeline.unsupported)
            .unwrap_or_default();
    }
    // A speech model's settings are for decoding a recording, which vLLM does in a way of its own.
    if model.shape.transcribes {
        return Vec::new();
    }

    let file = if model.configs.has(GENERATION_CONFIG) {
        GENERATION_CONFIG
    } else {
        CONFIG
    };
    let mut settings = Vec::new();
    for (key, neutral) in GENERATION_KEYS {
        let value = &model.configs.get(file)[key];
        let is_applied = key == "suppress_tokens" && model.shape.architecture.starts_with("Gemma4");
        if is_set(value) && !(value.is_number() && value.as_f64() == neutral) && !is_applied {
            settings.push(Setting::new(file, key));
        }
    }
    settings
}

pub(super) fn in_adapter(adapter: &Outline) -> Vec<Setting> {
    let config = adapter.configs.get(ADAPTER_CONFIG);
    let mut keys = Vec::from_iter(ADAPTER_KEYS.into_iter().filter(|key| is_set(&config[key])));
    let mut whole_modules = crate::translate::items(&config["modules_to_save"]).iter();
    if whole_modules.any(|name| name != "classifier" && name != "score") {
        keys.push("modules_to_save");
    }
    for (key, usual) in [("peft_type", "LORA"), ("bias", "none")] {
        if config[key].as_str().is_some_and(|value| value != usual) {
            keys.push(key);
        }
    }

    let remedy = Some(
        "merge the adapter into its model, with PEFT's `merge_and_unload`, and serve the result",
    );
    keys.into_iter()
        .map(|key| Setting {
            remedy,
            ..Setting::new(ADAPTER_CONFIG, key)
        })
        .collect()
}
