//! The tokenizers that survive a conversion, and what the engines must be told of them.
//!
//! The engines do not run `tokenizer.json`. They have a few ways of splitting text, and GGUF names one of them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::Corrections;
use crate::engine::text::tokenizer::{self, SPECIAL_ROLES};
use crate::store::Outline;
use crate::store::documents::{SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG};
use crate::store::gguf::Metadata;
use crate::translate::{items, text};

const SENTENCEPIECE_FILE: &str = "tokenizer.model";
const LLAMA_3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN_2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// GGUF has one key for each token that ends an answer.
const STOP_KEYS: [&str; 3] = ["eos_token_id", "eot_token_id", "eom_token_id"];

fn unlike_any(part: &str) -> String {
    format!("the {part} of its tokenizer is unlike any that llama.cpp and Ollama have")
}

pub(super) fn is_sentencepiece_file(model: &Outline, name: &str) -> bool {
    name == SENTENCEPIECE_FILE && tokenizer::is_sentencepiece(&model.configs)
}

pub(super) fn corrections(model: &Outline) -> Corrections {
    if !model.configs.has(TOKENIZER) {
        return Err(format!(
            "it has no {TOKENIZER}, which a conversion to GGUF needs"
        ));
    }
    let settings = model.configs.get(TOKENIZER);
    check_added_tokens(model)?;
    // An encoder is given our own tokens, so only the converter has to read its vocabulary.
    if model.shape.embeds {
        let is_wordpiece = settings["model"]["continuing_subword_prefix"] == "##";
        return if is_wordpiece {
            Ok(BTreeMap::new())
        } else {
            Err(unlike_any("vocabulary"))
        };
    }

    let eats_spaces = |token: &&Value| {
        ["lstrip", "rstrip", "single_word"]
            .iter()
            .any(|key| token[key] == true)
    };
    if let Some(token) = added_tokens(model).iter().find(eats_spaces) {
        return Err(format!(
            "its token {} depends on the spaces around it, which a conversion to GGUF would lose",
            token["content"]
        ));
    }

    // Transformers adds these two to a plain prompt and not to a chat, whereas the engines would add them to both. So
    // llmjob adds them itself.
    let mut keys = BTreeMap::from([
        ("add_bos_token", Metadata::Switch(false)),
        ("add_eos_token", Metadata::Switch(false)),
    ]);
    if tokenizer::is_sentencepiece(&model.configs) {
        check_sentencepiece(model)?;
        keys.insert("add_space_prefix", Metadata::Switch(false));
    } else {
        keys.insert("pre", Metadata::Text(byte_level_kind(model)?.into()));
    }

    let stops = stop_tokens(model);
    if stops.len() > STOP_KEYS.len() {
        return Err(format!(
            "it has {} tokens that end an answer, and GGUF holds {}",
            stops.len(),
            STOP_KEYS.len()
        ));
    }
    for (position, key) in STOP_KEYS.into_iter().enumerate() {
        keys.insert(
            key,
            stops
                .get(position)
                .map_or(Metadata::Absent, |id| Metadata::Number(*id)),
        );
    }
    Ok(keys
        .into_iter()
        .map(|(key, value)| (format!("tokenizer.ggml.{key}"), value))
        .collect())
}

fn added_tokens(model: &Outline) -> &[Value] {
    items(&model.configs.get(TOKENIZER)["added_tokens"])
}

/// Transformers also takes special tokens from the tokenizer's other file, and may be told there to split them.
fn check_added_tokens(model: &Outline) -> Result<(), String> {
    let config = model.configs.get(TOKENIZER_CONFIG);
    if config["split_special_tokens"] == true {
        return Err(format!(
            "its {TOKENIZER_CONFIG} sets `split_special_tokens`, which a conversion to GGUF would lose"
        ));
    }

    let known: BTreeSet<_> = added_tokens(model)
        .iter()
        .map(|token| text(&token["content"]))
        .collect();
    let by_id = config["added_tokens_decoder"]
        .as_object()
        .into_iter()
        .flat_map(|tokens| tokens.values());
    let listed = ["additional_special_tokens", "extra_special_tokens"]
        .into_iter()
        .flat_map(|key| items(&config[key]));
    let mut named = by_id
        .chain(listed)
        .filter_map(|token| token.as_str().or(token["content"].as_str()));
    match named.find(|token| !known.contains(token)) {
        Some(token) => Err(format!(
            "its token {token:?} is not in its {TOKENIZER}, so a conversion to GGUF would lose it"
        )),
        None => Ok(()),
    }
}

/// The tokenizer's own comes first, since a template calls that one `eos_token`.
fn stop_tokens(model: &Outline) -> Vec<u32> {
    let own = model.configs.special_token("eos_token");
    let own = added_tokens(model)
        .iter()
        .filter(|token| token["content"].as_str() == own)
        .map(|token| &token["id"]);
    let stated = &model.configs.generation()["eos_token_id"];

    let mut stops = Vec::new();
    for id in own
        .chain([stated])
        .chain(items(stated))
        .filter_map(|id| u32::try_from(id.as_u64()?).ok())
    {
        if !stops.contains(&id) {
            stops.push(id);
        }
    }
    stops
}

fn check_sentencepiece(model: &Outline) -> Result<(), String> {
    if !model.has_file(SENTENCEPIECE_FILE) {
        return Err(format!(
            "it has no {SENTENCEPIECE_FILE}, which a conversion to GGUF needs"
        ));
    }
    let class = tokenizer::class(&model.configs);
    let is_known = class == "Gemma"
        || (class == "Llama" && model.configs.get(TOKENIZER_CONFIG)["legacy"] != true);
    if is_known {
        Ok(())
    } else {
        Err(unlike_any("handling of spaces"))
    }
}

/// llama.cpp's name for the way in which a byte-level tokenizer splits text.
fn byte_level_kind(model: &Outline) -> Result<&'static str, String> {
    let settings = model.configs.get(TOKENIZER);
    if !tokenizer::steps(&settings["normalizer"], "normalizers")
        .iter()
        .all(|step| step["type"] == "NFC")
    {
        return Err(unlike_any("normalizer"));
    }

    let vocabulary = &settings["model"];
    let is_plain = text(&vocabulary["continuing_subword_prefix"]).is_empty()
        && vocabulary["dropout"].as_f64().unwrap_or(0.0) == 0.0;
    let steps = tokenizer::steps(&settings["pre_tokenizer"], "pretokenizers");
    let Some((bytes, earlier)) = steps
        .split_last()
        .filter(|(last, _)| is_plain && last["type"] == "ByteLevel")
    else {
        return Err(unlike_any("vocabulary"));
    };
    if bytes["add_prefix_space"] == true
        || model.configs.get(TOKENIZER_CONFIG)["add_prefix_space"] == true
    {
        return Err(unlike_any("handling of spaces"));
    }

    let has_own_pattern = bytes["use_regex"] != false;
    let takes_whole_words = vocabulary["ignore_merges"] == true;
    match (earlier, has_own_pattern, takes_whole_words) {
        ([], true, false) => Ok("gpt-2"),
        ([digits], true, false) if digits["individual_digits"] == true => Ok("smollm"),
        ([split], false, true) if splits_by(split, LLAMA_3_PATTERN) => Ok("llama-bpe"),
        ([split], false, false) if splits_by(split, LLAMA_3_PATTERN) => Ok("dbrx"),
        ([split], false, false) if splits_by(split, QWEN_2_PATTERN) => Ok("qwen2"),
        _ => Err(unlike_any("pre-tokenizer")),
    }
}

/// Each pattern matches all of a text, so to keep its matches is the same as to drop what lies between them.
fn splits_by(step: &Value, pattern: &str) -> bool {
    let behaviour = if step["invert"] == true {
        "Removed"
    } else {
        "Isolated"
    };
    step["pattern"]["Regex"] == pattern && step["behavior"] == behaviour
}

/// The files in which the converter looks for the template and for the tokens that have been added to a vocabulary.
pub(super) fn files_for_converter(model: &Outline) -> [(&'static str, Value); 3] {
    let mut config = json!({ "chat_template": model.chat_template.as_deref().unwrap_or_default() });
    for role in SPECIAL_ROLES {
        if let Some(token) = model.configs.special_token(role) {
            config[role] = token.into();
        }
    }

    let added = added_tokens(model).iter();
    let ids = added
        .clone()
        .map(|token| (text(&token["content"]), token["id"].clone()));
    // Transformers takes plain texts here too, but they crash the converter.
    let specials = added
        .filter(|token| token["special"] == true)
        .map(|token| json!({ "content": token["content"] }));
    [
        (TOKENIZER_CONFIG, config),
        ("added_tokens.json", ids.collect()),
        (
            SPECIAL_TOKENS,
            json!({ "additional_special_tokens": Value::from_iter(specials) }),
        ),
    ]
}
