//! What an Ollama model brings beside its weights: the lines of its Modelfile.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::documents::{Documents, MODELFILE_CONFIG, MODELFILE_TEMPLATE};
use super::{Digest, FileKind, Stored};
use crate::error::{Context, Hint, Result};

/// The templates of Llama 3.1 and 3.2 in Ollama's library. They are Meta's format, but word the call for tools otherwise.
const RENDITIONS: [&str; 2] = [
    "948af2743fc78a328dcb3b0f5a31b3d75f415840fdb699e8b1235978392ecf85",
    "966de95ca8a62200913e3f8bfbf84c8494536f1b94b49166851e76644e966396",
];

/// For a model from anywhere else, it has only the parameters that the model's own files amount to.
#[derive(Debug, Default)]
pub(crate) struct Modelfile {
    /// In Go's template language.
    pub template: Option<String>,
    pub system: Option<String>,
    /// What every chat starts with.
    pub messages: Vec<Value>,
    pub parameters: Map<String, Value>,
    /// It names the code, if any, that Ollama has in place of a template.
    pub config: Map<String, Value>,
}

impl Modelfile {
    pub fn of(model: &Stored) -> Result<Self> {
        let mut parameters: Map<String, Value> = json(model, FileKind::Parameters)?;
        let generation = model.outline.configs.generation();
        // Transformers penalises a repetition of anything in the context.
        if generation["repetition_penalty"].is_number() {
            parameters.insert("repeat_last_n".into(), (-1).into());
        }
        if let Some(limit) = generation["max_new_tokens"].as_u64() {
            parameters.insert("num_predict".into(), limit.into());
        }
        Ok(Self {
            template: text(model, FileKind::Template)?,
            system: text(model, FileKind::System)?.filter(|text| !text.is_empty()),
            messages: json(model, FileKind::Messages)?,
            parameters,
            config: json(model, FileKind::Config)?,
        })
    }

    /// As Ollama does, puts its messages first, and its system text unless the chat opens with its own.
    pub fn open_chat(&self, turns: &mut Vec<Value>) {
        let opens_with_system = turns
            .first()
            .is_some_and(|first| first["role"] == "system" || first["role"] == "developer");
        // Templates take a system text only at the start.
        let start = usize::from(opens_with_system);
        let earlier = self
            .messages
            .iter()
            .map(|turn| json!({ "role": turn["role"], "content": turn["content"] }));
        turns.splice(start..start, earlier);
        if let Some(system) = self.system.as_ref().filter(|_| !opens_with_system) {
            turns.insert(0, json!({ "role": "system", "content": system }));
        }
    }
}

fn text(model: &Stored, role: FileKind) -> Result<Option<String>> {
    let Some(file) = model.file(role) else {
        return Ok(None);
    };
    std::fs::read_to_string(&file.path)
        .context(format!("cannot read {}", file.path.display()))
        .map(Some)
}

fn json<T: Default + DeserializeOwned>(model: &Stored, role: FileKind) -> Result<T> {
    let Some(text) = text(model, role)? else {
        return Ok(T::default());
    };
    serde_json::from_str(&text)
        .context("cannot understand the model's Modelfile")
        .hint("create or pull the model again")
}

/// Whether only Ollama would make the prompts that the Modelfile asks for. `own` is the weights' template.
pub(super) fn has_custom_template(documents: &Documents, own: Option<&str>) -> bool {
    let has_renderer = documents.json(MODELFILE_CONFIG)["renderer"]
        .as_str()
        .is_some_and(|name| !name.is_empty());
    match (documents.text(MODELFILE_TEMPLATE), own) {
        (_, own) if has_renderer => own.is_none(),
        (None, _) => false,
        (Some(_), None) => true,
        (Some(template), Some(own)) => !is_rendition(&template, own),
    }
}

/// Whether a Go template prints something of its own, and no word that the Jinja one lacks.
fn is_rendition(go: &str, jinja: &str) -> bool {
    let printed = go.split("}}").filter_map(|piece| piece.split("{{").next());
    let mut words = printed
        .flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_'))
        .filter(|word| !word.is_empty())
        .peekable();
    let has_same_words = words.peek().is_some() && words.all(|word| jinja.contains(word));
    has_same_words || RENDITIONS.contains(&Digest::of(go).hex().as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_that_adds_words_or_drops_the_markers_is_a_custom_one() {
        let jinja = "{% for m in messages %}{{ '<|start|>' + m.role + m.content + '<|end|>' }}{% endfor %}<|start|>assistant";
        let same = "{{ range .Messages }}<|start|>{{ .Role }}\n{{ .Content }}<|end|>{{ end }}<|start|>assistant\n";
        assert!(is_rendition(same, jinja));
        assert!(!is_rendition(&format!("{same}Ahoy!"), jinja));
        assert!(!is_rendition("{{ .Prompt }}", jinja));
    }
}
