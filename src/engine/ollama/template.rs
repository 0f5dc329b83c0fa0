//! Applying a model's chat template for an Ollama before 0.30, which reads no Jinja. By itself it would take a template of
//! its own that is merely like the model's, or else give the model the bare prompt.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::is_among;
use crate::engine::text::template::{ChatEnd, ChatTemplate};
use crate::error::{Context, Result};
use crate::openai::{ApiError, Fields};
use crate::store::gguf::GgufHeader;
use crate::store::modelfile::Modelfile;
use crate::store::{FileKind, Outline, Stored};
use crate::translate::{Api, items, put, text};
use crate::types::Reasoning;

/// Ollama is given this template, and then one message that holds the whole prompt.
pub(super) const VERBATIM: &str = "{{ range .Messages }}{{ .Content }}{{ end }}";
/// For these it has code in place of a template.
const WITH_BUILT_IN_FORMAT: &str =
    "gemma4 gpt-oss gptoss laguna nemotron_h nemotron_h_moe nemotron_h_omni";
/// Ollama puts a message's next image in place of this.
const IMAGE_MARK: &str = "[img]";

/// The model's template, unless Ollama has one in a form of its own.
fn jinja_only(model: &Outline) -> Option<&str> {
    let is_provided =
        model.has(FileKind::Template) || is_among(WITH_BUILT_IN_FORMAT, &model.shape.architecture);
    model
        .chat_template
        .as_deref()
        .filter(|_| !is_provided && !model.shape.embeds)
}

pub(super) fn obstacle(model: &Outline) -> Option<String> {
    // A model from Ollama's registry may name a renderer instead.
    let source = jinja_only(model).filter(|_| !model.has(FileKind::Config))?;
    if source.contains("tools") || Reasoning::of_template(source) != Reasoning::Never {
        return Some("its chat template has tools or reasoning, which would be lost, since that version reads no Jinja".into());
    }
    let error = ChatTemplate::new(source, BTreeMap::new()).err()?;
    Some(format!(
        "its chat template would be lost, since that version reads no Jinja, and llmjob cannot render it: {error}"
    ))
}

pub(super) struct Renderer {
    template: ChatTemplate,
    /// The text of the token that Ollama itself puts before every prompt, if it does.
    added_start: String,
}

impl Renderer {
    /// `None` for a model that needs none.
    pub fn of(model: &Stored, modelfile: &Modelfile) -> Result<Option<Self>> {
        let names_renderer = modelfile
            .config
            .get("renderer")
            .is_some_and(|name| name != "");
        let Some(source) = jinja_only(&model.outline).filter(|_| !names_renderer) else {
            return Ok(None);
        };

        let header = GgufHeader::of_file(&model.path())?;
        let vocabulary = header.vocabulary(&model.path())?;
        let mut special_tokens = BTreeMap::new();
        for (role, key) in [
            ("bos_token", "bos"),
            ("eos_token", "eos"),
            ("unk_token", "unknown"),
            ("pad_token", "padding"),
        ] {
            let id = header.number(&format!("tokenizer.ggml.{key}_token_id"));
            special_tokens
                .extend(id.and_then(|id| Some((role, vocabulary.get(id as usize)?.clone()))));
        }
        let adds_start = match header.number("tokenizer.ggml.add_bos_token") {
            Some(is_on) => is_on != 0,
            None => {
                header.text("tokenizer.ggml.model") == Some("llama")
                    || matches!(
                        header.text("tokenizer.ggml.pre"),
                        Some("llama-bpe" | "tekken")
                    )
            }
        };
        Ok(Some(Self {
            added_start: special_tokens
                .get("bos_token")
                .filter(|_| adds_start)
                .cloned()
                .unwrap_or_default(),
            template: ChatTemplate::new(source, special_tokens)
                .context("cannot read the model's chat template")?,
        }))
    }

    /// `request` is in Ollama's own API, where a last message that is the assistant's is carried on unless `wants_new_turn`.
    pub fn apply(
        &self,
        api: Api,
        request: &mut Fields,
        modelfile: &Modelfile,
        wants_new_turn: bool,
    ) -> Result<(), ApiError> {
        match api {
            Api::OllamaChat if request.has("messages") => {
                let turns: Vec<Value> = request.get("messages").unwrap_or_default();
                let images: Vec<_> = turns
                    .iter()
                    .flat_map(|turn| items(&turn["images"]))
                    .cloned()
                    .collect();
                let prompt = self.render(turns, modelfile, wants_new_turn)?;
                request.set(
                    "messages",
                    &[json!({ "role": "user", "content": prompt, "images": images })],
                );
            }
            Api::OllamaGenerate
                if request.has("prompt")
                    && !["raw", "template", "suffix"]
                        .iter()
                        .any(|name| request.has(name)) =>
            {
                let system = request
                    .take("system")
                    .filter(|system| !text(system).is_empty());
                let mut turns = Vec::from_iter(
                    system.map(|system| json!({ "role": "system", "content": system })),
                );
                turns.push(json!({ "role": "user", "content": request.value("prompt"), "images": request.value("images") }));
                request.set("prompt", &self.render(turns, modelfile, true)?);
            }
            _ => {}
        }
        Ok(())
    }

    fn render(
        &self,
        mut turns: Vec<Value>,
        modelfile: &Modelfile,
        wants_new_turn: bool,
    ) -> Result<String, ApiError> {
        modelfile.open_chat(&mut turns);
        for turn in &mut turns {
            let content = IMAGE_MARK.repeat(items(&turn["images"]).len()) + text(&turn["content"]);
            put(turn, "content", content);
            // A template asks whether a message has these keys.
            if let Some(fields) = turn.as_object_mut() {
                fields.retain(|_, value| !value.is_null() && *value != json!([]));
            }
        }
        let is_open =
            !wants_new_turn && turns.last().is_some_and(|last| last["role"] == "assistant");
        let prompt = self.template.render(
            &turns,
            if is_open {
                ChatEnd::Open
            } else {
                ChatEnd::NewTurn
            },
        );
        let prompt = prompt.map_err(|error| {
            ApiError::invalid(format!(
                "the model's chat template does not take these `messages`: {error}"
            ))
            .of_field("messages")
        })?;
        Ok(prompt
            .strip_prefix(&self.added_start)
            .unwrap_or(&prompt)
            .into())
    }
}
