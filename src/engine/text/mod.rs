//! Giving a model the tokens that it was trained on, where its engine would make others of the same text.
//!
//! | Model | What llmjob does |
//! |---|---|
//! | A conversion that writes text | Normalizes each text, and puts the tokenizer's special tokens around a plain prompt |
//! | An encoder in GGUF | Tokenizes each text itself |
//! | Any model of Sentence Transformers | Puts its default prompt before each text |
//!
//! Before such a model is called ready, [`check`] compares the engine's tokens with ours.

pub(super) mod check;
pub(super) mod template;
pub(super) mod tokenizer;

use bytes::Bytes;
use http::Request;
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use self::check::Sample;
use self::tokenizer::Tokenizer;
use crate::error::Result;
use crate::openai::{ApiError, Fields};
use crate::store::Stored;
use crate::store::documents::TOKENIZER;
use crate::store::sentence::Pipeline;

/// The fields that hold texts which pass through no chat template, or a chat's.
const TEXT_FIELDS: [&str; 6] = ["prompt", "input", "content", "messages", "system", "suffix"];

#[derive(Default)]
pub(crate) struct Preprocessor {
    /// What goes before and after a plain text.
    prefix: String,
    suffix: String,
    /// Whether such a text gets a space, unless it starts with one.
    adds_space: bool,
    lowercases: bool,
    /// Whether all text is put in Unicode's composed form.
    composes: bool,
    /// Set for an encoder that is given tokens.
    encoder: Option<Tokenizer>,
    samples: Vec<Sample>,
}

impl std::fmt::Debug for Preprocessor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Preprocessor").finish_non_exhaustive()
    }
}

/// The field of a request on this route whose texts go to the model as they are.
fn plain_text_field(route: &str, fields: &Fields) -> Option<&'static str> {
    match route {
        "/v1/completions" | "/completion" | "/api/embeddings" => Some("prompt"),
        "/api/generate" if fields.has("raw") => Some("prompt"),
        "/v1/embeddings" | "/pooling" | "/api/embed" => Some("input"),
        "/tokenize" if fields.has("add_special") => Some("content"),
        _ => None,
    }
}

fn compose(value: &mut Value) {
    match value {
        Value::String(text) => *text = text.nfc().collect(),
        Value::Array(items) => items.iter_mut().for_each(compose),
        Value::Object(fields) => fields.values_mut().for_each(compose),
        _ => {}
    }
}

impl Preprocessor {
    /// It reads the model's tokenizer, which takes a moment.
    pub fn of(model: &Stored, ignored_settings: &[String]) -> Result<Self> {
        let outline = &model.outline;
        let mut preprocessor = Self::default();
        if let Some(pipeline) = Pipeline::of(outline) {
            if !ignored_settings
                .iter()
                .any(|key| key == "default_prompt_name")
            {
                preprocessor.prefix = pipeline.prompt;
            }
            preprocessor.lowercases = pipeline.lowercases;
        }
        let Some(tokenizer) = Tokenizer::of(model)? else {
            return Ok(preprocessor);
        };

        if outline.shape.embeds {
            // The tokenizer does that, and leaves its special tokens alone.
            preprocessor.lowercases = false;
            preprocessor.samples =
                check::samples_of_encoder(&tokenizer, |text| preprocessor.frame(text))?;
            preprocessor.encoder = Some(tokenizer);
            return Ok(preprocessor);
        }
        let (before, after) = tokenizer.frame()?;
        let normalizers =
            tokenizer::steps(&outline.configs.get(TOKENIZER)["normalizer"], "normalizers");
        Ok(Self {
            prefix: tokenizer.spell(&before),
            suffix: tokenizer.spell(&after),
            adds_space: tokenizer::adds_space(&outline.configs),
            composes: normalizers.iter().any(|step| step["type"] == "NFC"),
            samples: check::samples_of_generator(&tokenizer, outline)?,
            ..preprocessor
        })
    }

    pub(super) fn encoder(&self) -> Option<&Tokenizer> {
        self.encoder.as_ref()
    }

    fn changes_nothing(&self) -> bool {
        let changes_texts =
            self.adds_space || self.lowercases || self.composes || self.encoder.is_some();
        !changes_texts && self.prefix.is_empty() && self.suffix.is_empty()
    }

    fn frame(&self, text: &str) -> String {
        let space = if self.adds_space && !text.starts_with(' ') {
            " "
        } else {
            ""
        };
        let framed = format!("{}{space}{text}{}", self.prefix, self.suffix);
        if self.lowercases {
            framed.chars().flat_map(char::to_lowercase).collect()
        } else {
            framed
        }
    }

    /// Rewrites a request's texts. `spell` puts an encoder's tokens in the form in which the engine takes them.
    pub(super) fn apply(
        &self,
        request: &mut Request<Bytes>,
        spell: impl Fn(Vec<u32>) -> Value,
    ) -> Result<(), ApiError> {
        if self.changes_nothing() {
            return Ok(());
        }
        let Ok(mut fields) = Fields::parse(request.body()) else {
            return Ok(());
        };

        if self.composes {
            for name in TEXT_FIELDS {
                if let Some(mut value) = fields.take(name) {
                    compose(&mut value);
                    fields.set(name, &value);
                }
            }
        }
        if let Some(name) = plain_text_field(request.uri().path(), &fields) {
            let prepare = |value: Value| match (value.as_str(), &self.encoder) {
                (None, _) => Ok(value),
                (Some(text), None) => Ok(self.frame(text).into()),
                (Some(text), Some(encoder)) => encoder.encode(&self.frame(text)).map(&spell),
            };
            let prepared = match fields.value(name) {
                Value::Array(several) => several.into_iter().map(prepare).collect(),
                one => prepare(one),
            };
            fields.set(
                name,
                &prepared
                    .map_err(|error| ApiError::invalid(format!("{error:#}")).of_field(name))?,
            );
        }
        if fields.is_changed() {
            *request.body_mut() = fields.to_bytes();
        }
        Ok(())
    }
}
