//! Comparing the tokens that an engine makes of some prompts with those that the model's own files give.

use serde_json::{Value, json};

use super::template::{ChatEnd, ChatTemplate};
use super::tokenizer::{SPECIAL_ROLES, Tokenizer};
use crate::engine::Load;
use crate::engine::proof::Prober;
use crate::error::{Context, Error, Kind, Result};
use crate::store::Outline;
use crate::translate::Api;

/// Each is short, to fit any context. They have what tokenizers disagree on: runs of digits and of spaces, contractions,
/// case, accents in either form, and other scripts.
const TEXTS: [&str; 2] = [
    "It'S 12345,  or 3.14?\n\n\tf(x) => {y} ",
    "Cre\u{300}me à Zürich — 사람 你好。Мир",
];

/// A request, and the tokens that the model should get for it.
pub(super) struct Sample {
    api: Api,
    input: Value,
    tokens: Vec<u32>,
}

/// What an engine can tell of a prompt's tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Evidence {
    Count,
    /// It has llama.cpp's `/tokenize` and `/apply-template` too.
    Tokens,
}

pub(super) fn samples_of_encoder(
    tokenizer: &Tokenizer,
    frame: impl Fn(&str) -> String,
) -> Result<Vec<Sample>> {
    let sample = |text: &str| {
        Ok(Sample {
            api: Api::Embeddings,
            input: text.into(),
            tokens: tokenizer.encode(&frame(text))?,
        })
    };
    TEXTS.into_iter().map(sample).collect()
}

pub(super) fn samples_of_generator(tokenizer: &Tokenizer, model: &Outline) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for text in TEXTS {
        samples.push(Sample {
            api: Api::Completions,
            input: text.into(),
            tokens: tokenizer.encode(text)?,
        });
    }
    let Some(source) = &model.chat_template else {
        return Ok(samples);
    };

    let special_tokens = SPECIAL_ROLES
        .into_iter()
        .filter_map(|role| Some((role, model.configs.special_token(role)?.into())));
    let unreadable = |error| unsuitable("cannot render the model's chat template", error);
    let template = ChatTemplate::new(source, special_tokens.collect()).map_err(unreadable)?;
    let message = |role: &str, content: &str| json!({ "role": role, "content": content });
    let question = vec![message("user", "Hi")];
    let conversation = vec![
        message("system", "Be brief."),
        message("user", " A "),
        message("assistant", "B"),
        message("user", "C"),
    ];
    for messages in [question, conversation] {
        let prompt = match template.render(&messages, ChatEnd::NewTurn) {
            Ok(prompt) => prompt,
            // Some templates take no system text.
            Err(_) if messages.len() > 1 => continue,
            Err(error) => return Err(unreadable(error)),
        };
        samples.push(Sample {
            api: Api::Chat,
            input: messages.into(),
            tokens: tokenizer.encode_bare(&prompt)?,
        });
    }
    Ok(samples)
}

fn unsuitable(problem: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(problem)
        .because(cause)
        .of_kind(Kind::Unsuitable)
        .with_hint("serve the model's safetensors with --engine vllm")
}

/// `has_own_template` is false where the user has replaced the model's template.
pub(in crate::engine) async fn run(
    prober: Prober<'_>,
    load: &Load,
    has_own_template: bool,
    evidence: Evidence,
) -> Result<()> {
    for sample in &load.preprocessor.samples {
        let expected = &sample.tokens;
        let fits = expected.len() + 1 < load.fit.context as usize;
        if !fits || load.shape().ranks || (sample.api == Api::Chat && !has_own_template) {
            continue;
        }

        let difference = if evidence == Evidence::Tokens && sample.api != Api::Embeddings {
            let tokens = sample.tokens_in(prober).await?;
            (tokens != *expected)
                .then(|| format!("{tokens:?}, and the model's own files give {expected:?}"))
        } else {
            let count = sample.count_in(prober).await?;
            (count != expected.len() as u64).then(|| {
                format!(
                    "{count} tokens, and the model's own files give {}",
                    expected.len()
                )
            })
        };
        if let Some(difference) = difference {
            let problem = "the engine would give the model other tokens than it was trained on";
            return Err(unsuitable(
                problem,
                format!("of {} it makes {difference}", sample.input),
            ));
        }
    }
    Ok(())
}

impl Sample {
    async fn count_in(&self, prober: Prober<'_>) -> Result<u64> {
        let request = match self.api {
            Api::Embeddings => json!({ "input": self.input }),
            Api::Chat => json!({ "messages": self.input, "max_tokens": 1 }),
            _ => json!({ "prompt": self.input, "max_tokens": 1 }),
        };
        let reply = prober.ask(self.api.route(), request).await?;
        reply["usage"]["prompt_tokens"]
            .as_u64()
            .context("the engine's reply has no count of tokens")
    }

    async fn tokens_in(&self, prober: Prober<'_>) -> Result<Vec<u32>> {
        let request = if self.api == Api::Chat {
            let rendered = prober
                .ask("/apply-template", json!({ "messages": self.input }))
                .await?;
            json!({ "content": rendered["prompt"] })
        } else {
            json!({ "content": self.input, "add_special": true })
        };
        let mut reply = prober.ask("/tokenize", request).await?;
        serde_json::from_value(reply["tokens"].take()).context("the engine's reply has no tokens")
    }
}
