//! A model's tokenizer as Transformers would build it: from its own files, or from what a GGUF header keeps of them.

use std::path::Path;

use serde_json::{Map, Value, json};
use tokenizers::EncodeOptions;
use unicode_normalization::is_nfd;

use crate::error::{Context, Error, Hint, Result};
use crate::os::files;
use crate::store::documents::{Configs, SENTENCE_CONFIG, TOKENIZER, TOKENIZER_CONFIG};
use crate::store::gguf::GgufHeader;
use crate::store::{FileKind, Stored};
use crate::translate::{items, text};

/// The special tokens that a chat template may name.
pub(in crate::engine) const SPECIAL_ROLES: [&str; 7] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
];
/// In GGUF, this marks the pieces that start a word. WordPiece itself marks the others.
pub(in crate::engine) const WORD_START: char = '▁';

pub(in crate::engine) struct Tokenizer(tokenizers::Tokenizer);

/// `Llama`, for `LlamaTokenizerFast`.
pub(in crate::engine) fn class(configs: &Configs) -> &str {
    text(&configs.get(TOKENIZER_CONFIG)["tokenizer_class"])
        .trim_end_matches("Fast")
        .trim_end_matches("Tokenizer")
}

pub(in crate::engine) fn is_sentencepiece(configs: &Configs) -> bool {
    configs.get(TOKENIZER)["model"]["byte_fallback"] == true
}

/// Whether it reads a text as if that began with a space.
pub(super) fn adds_space(configs: &Configs) -> bool {
    is_sentencepiece(configs)
        && class(configs) == "Llama"
        && configs.get(TOKENIZER_CONFIG)["add_prefix_space"] != false
}

/// Whether it puts special tokens around a text. One that has no `tokenizer.json` is taken to.
pub(in crate::engine) fn frames_texts(configs: &Configs) -> bool {
    let steps = steps(&configs.get(TOKENIZER)["post_processor"], "processors");
    let adds_any = |step: &Value| step.get("cls").is_some() || items(&step["single"]).len() > 1;
    !configs.has(TOKENIZER) || steps.iter().any(adds_any)
}

/// The steps of a stage, which may have none, one, or a sequence of them under `key`.
pub(in crate::engine) fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match stage["type"].as_str() {
        None => &[],
        Some("Sequence") => items(&stage[key]),
        Some(_) => std::slice::from_ref(stage),
    }
}

impl Tokenizer {
    /// `None` for a model whose tokenizer only its engine knows.
    pub fn of(model: &Stored) -> Result<Option<Self>> {
        let definition = match (model.file_named(TOKENIZER), model.file(FileKind::Weights)) {
            (Some(original), Some(_)) => Some(from_files(&original.path, &model.outline.configs)?),
            (None, Some(weights)) if model.outline.shape.embeds => from_header(&weights.path)?,
            _ => None,
        };
        let load = |definition: Value| {
            let loaded = tokenizers::from_str(&definition.to_string()).map(Self);
            loaded
                .map_err(|error| Error::new("cannot read the model's tokenizer").because(error))
                .hint("serve its safetensors with --engine vllm")
        };
        definition.map(load).transpose()
    }

    /// With the special tokens that it puts around a text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::default())
    }

    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::no_specials())
    }

    fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let encodings = self
            .0
            .encode(text, &options.without_padding().without_truncation())
            .wait();
        let encodings =
            encodings.map_err(|error| Error::new("cannot tokenize a text").because(error))?;
        Ok(encodings
            .iter()
            .flat_map(|encoding| encoding.ids())
            .copied()
            .collect())
    }

    /// The special tokens that it puts before a text, and those that it puts after it.
    pub fn frame(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let (framed, bare) = (self.encode("a")?, self.encode_bare("a")?);
        let start = (0..=framed.len()).find(|start| framed[*start..].starts_with(&bare));
        let start = start
            .context("the model's tokenizer changes a text when it adds its special tokens")?;
        Ok((framed[..start].into(), framed[start + bare.len()..].into()))
    }

    pub fn spell(&self, tokens: &[u32]) -> String {
        tokens
            .iter()
            .filter_map(|id| self.0.id_to_token(*id))
            .collect()
    }
}

fn bert_normalizer(lowercases: bool, strips_accents: Option<bool>, splits_chinese: bool) -> Value {
    json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "handle_chinese_chars": splits_chinese,
        "strip_accents": strips_accents,
        "lowercase": lowercases,
    })
}

/// Some of Transformers' classes take part of their settings from `tokenizer_config.json`, whatever `tokenizer.json` says.
fn from_files(path: &Path, configs: &Configs) -> Result<Value> {
    let mut definition: Map<String, Value> =
        files::read_json(path)?.context("the model's tokenizer has vanished")?;
    let config = configs.get(TOKENIZER_CONFIG);
    let is_wordpiece = configs.get(TOKENIZER)["model"]["continuing_subword_prefix"] == "##";
    if is_wordpiece && !["PreTrained", "TokenizersBackend"].contains(&class(configs)) {
        let is_on = |key: &str| config[key] != false;
        let normalizer = bert_normalizer(
            is_on("do_lower_case"),
            config["strip_accents"].as_bool(),
            is_on("tokenize_chinese_chars"),
        );
        definition.insert("normalizer".into(), normalizer);
    }
    if configs.get(SENTENCE_CONFIG)["do_lower_case"] == true {
        let own = definition.remove("normalizer").unwrap_or_default();
        let all = [
            &[json!({ "type": "Lowercase" })],
            steps(&own, "normalizers"),
        ]
        .concat();
        definition.insert(
            "normalizer".into(),
            json!({ "type": "Sequence", "normalizers": all }),
        );
    }
    if is_sentencepiece(configs) && class(configs) == "Llama" {
        let scheme = if adds_space(configs) {
            "first"
        } else {
            "never"
        };
        let spaces = json!({ "type": "Metaspace", "replacement": WORD_START, "prepend_scheme": scheme, "split": false });
        definition.insert("normalizer".into(), Value::Null);
        definition.insert("pre_tokenizer".into(), spaces);
    }
    Ok(definition.into())
}

/// `None` unless the file has a WordPiece vocabulary.
fn from_header(path: &Path) -> Result<Option<Value>> {
    let header = GgufHeader::of_file(path)?;
    if header.text("tokenizer.ggml.model") != Some("bert") {
        return Ok(None);
    }
    let pieces = header.vocabulary(path)?;
    let number = |key: &str| header.number(&format!("tokenizer.ggml.{key}"));
    let special = |keys: &[&str], usual: u64| {
        let id = keys.iter().find_map(|key| number(key)).unwrap_or(usual);
        let piece = pieces
            .get(id as usize)
            .context("the model's header names a token that it does not have");
        piece.map(|piece| (piece.as_str(), id))
    };
    let first = special(&["cls_token_id", "bos_token_id"], 101)?;
    let last = special(
        &["seperator_token_id", "separator_token_id", "eos_token_id"],
        102,
    )?;
    let unknown = special(&["unknown_token_id"], 100)?;
    let mut specials = vec![first, last, unknown];
    for key in ["padding_token_id", "mask_token_id"]
        .into_iter()
        .filter(|key| number(key).is_some())
    {
        specials.push(special(&[key], 0)?);
    }
    specials.sort_by_key(|(_, id)| *id);
    specials.dedup();

    let mut vocabulary = Map::new();
    let mut words = Vec::new();
    for (id, piece) in (0..).zip(&pieces) {
        let is_reserved =
            specials.contains(&(piece, id)) || (piece.starts_with('[') && piece.ends_with(']'));
        let spelling = match piece.strip_prefix(WORD_START) {
            Some(word) if !word.is_empty() => {
                words.push(word);
                word.into()
            }
            _ if is_reserved => piece.clone(),
            _ => format!("##{piece}"),
        };
        vocabulary.insert(spelling, id.into());
    }

    // Few headers say how text is normalized. But a vocabulary has only what the normalizer lets through.
    let has_capitals = words
        .iter()
        .any(|word| word.starts_with(|letter: char| letter.is_ascii_uppercase()));
    let has_accents = words
        .iter()
        .any(|word| word.contains(|letter| ('à'..='ÿ').contains(&letter)) && !is_nfd(word));
    let lowercases = number("normalizer.lowercase").map_or(!has_capitals, |is_on| is_on != 0);
    let strips_accents =
        number("normalizer.strip_accents").map_or(lowercases && !has_accents, |is_on| is_on != 0);

    let added = |(content, id): &(&str, u64)| json!({ "id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false });
    Ok(Some(json!({
        "version": "1.0",
        "added_tokens": Value::from_iter(specials.iter().map(added)),
        "normalizer": bert_normalizer(lowercases, Some(strips_accents), true),
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": first, "sep": last },
        "model": {
            "type": "WordPiece",
            "unk_token": unknown.0,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    })))
}
