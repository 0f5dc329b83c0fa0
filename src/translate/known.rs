//! The fields that can change an answer, from OpenAI's and Anthropic's specifications and from Ollama's source.
//! [`extensions`] has those beyond each API. Any other field passes, unless it is a misspelling of one of these.

use serde_json::Value;

use super::{Api, extensions};
use crate::openai::Fields;

#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub name: &'static str,
    kind: ValueKind,
    /// Values that ask for nothing, as JSON. So do null, and an empty string, list or object.
    neutral: &'static [&'static str],
    is_false_neutral: bool,
    /// The field of OpenAI's API that does the same.
    pub(super) equivalent: Option<&'static str>,
}

/// Engines take a value of another type for a missing one.
#[derive(Clone, Copy)]
enum ValueKind {
    Any,
    Whole,
    Number,
    Switch,
    String,
    List,
    Object,
}

pub(super) const fn field(name: &'static str) -> Field {
    Field {
        name,
        kind: ValueKind::Any,
        neutral: &[],
        is_false_neutral: true,
        equivalent: None,
    }
}

const fn whole(name: &'static str) -> Field {
    Field {
        kind: ValueKind::Whole,
        ..field(name)
    }
}

const fn number(name: &'static str) -> Field {
    Field {
        kind: ValueKind::Number,
        ..field(name)
    }
}

const fn switch(name: &'static str) -> Field {
    Field {
        kind: ValueKind::Switch,
        ..field(name)
    }
}

const fn string(name: &'static str) -> Field {
    Field {
        kind: ValueKind::String,
        ..field(name)
    }
}

const fn list(name: &'static str) -> Field {
    Field {
        kind: ValueKind::List,
        ..field(name)
    }
}

const fn object(name: &'static str) -> Field {
    Field {
        kind: ValueKind::Object,
        ..field(name)
    }
}

/// Chats and completions share these.
const SAMPLING: &[Field] = &[
    whole("max_tokens"),
    number("temperature"),
    number("top_p").unless(&["1"]),
    whole("seed"),
    field("stop"),
    whole("n").unless(&["1"]),
    number("frequency_penalty").unless(&["0"]),
    number("presence_penalty").unless(&["0"]),
    field("logit_bias"),
    field("logprobs"),
    object("response_format"),
    object("stream_options"),
    whole("top_k").unless(&["0", "-1"]),
    number("min_p").unless(&["0"]),
    number("typical_p").unless(&["1"]),
    number("repetition_penalty").unless(&["1"]),
    number("repeat_penalty").unless(&["1"]),
    whole("min_tokens").unless(&["0"]),
    switch("ignore_eos"),
];

const CHAT: &[Field] = &[
    list("messages"),
    whole("max_completion_tokens"),
    whole("top_logprobs").unless(&["0"]),
    list("tools"),
    field("tool_choice").unless(&[r#""auto""#]),
    switch("parallel_tool_calls"),
    list("functions"),
    field("function_call").unless(&[r#""auto""#]),
    string("reasoning_effort"),
    whole("thinking_budget_tokens").unless(&["-1"]),
    whole("reasoning_budget_tokens").unless(&["-1"]),
    whole("thinking_token_budget").unless(&["-1"]),
    switch("continue_final_message"),
    switch("add_generation_prompt").on_by_default(),
    object("chat_template_kwargs"),
    field("modalities").unless(&[r#"["text"]"#]),
    field("audio"),
    field("web_search_options"),
    field("moderation"),
];

const COMPLETIONS: &[Field] = &[
    field("prompt"),
    switch("echo"),
    string("suffix"),
    whole("best_of").unless(&["1"]),
];

const EMBEDDINGS: &[Field] = &[
    field("input"),
    whole("dimensions"),
    string("encoding_format").unless(&[r#""float""#]),
];

const RESPONSES: &[Field] = &[
    field("input"),
    string("instructions"),
    whole("max_output_tokens"),
    number("temperature"),
    number("top_p"),
    object("text"),
    list("tools"),
    field("tool_choice"),
    switch("parallel_tool_calls"),
    object("reasoning"),
    list("include"),
    whole("top_logprobs"),
    field("previous_response_id"),
    field("conversation"),
    field("prompt"),
    field("background"),
    field("moderation"),
];

const MESSAGES: &[Field] = &[
    list("messages"),
    field("system"),
    whole("max_tokens"),
    number("temperature"),
    number("top_p"),
    whole("top_k"),
    list("stop_sequences"),
    list("tools"),
    field("tool_choice"),
    object("thinking"),
    object("output_config"),
    object("output_format"),
    field("container"),
    field("mcp_servers"),
];

const OLLAMA: &[Field] = &[
    object("options"),
    field("format"),
    field("think"),
    field("logprobs"),
    whole("top_logprobs"),
];

const OLLAMA_CHAT: &[Field] = &[list("messages"), list("tools")];

const OLLAMA_GENERATE: &[Field] = &[
    string("prompt"),
    string("system"),
    list("images"),
    switch("raw"),
    string("suffix"),
    string("template"),
    field("context"),
];

const OLLAMA_EMBED: &[Field] = &[field("input"), whole("dimensions")];

pub(crate) fn of(api: Api) -> impl Iterator<Item = &'static Field> {
    let (own, shared): (&[Field], &[Field]) = match api {
        Api::Chat => (CHAT, SAMPLING),
        Api::Completions => (COMPLETIONS, SAMPLING),
        Api::Embeddings => (EMBEDDINGS, &[]),
        Api::Responses => (RESPONSES, &[]),
        Api::Messages => (MESSAGES, &[]),
        Api::OllamaChat => (OLLAMA_CHAT, OLLAMA),
        Api::OllamaGenerate => (OLLAMA_GENERATE, OLLAMA),
        Api::OllamaEmbed => (OLLAMA_EMBED, &[]),
        Api::OllamaEmbeddings => (&[], &[]),
    };
    own.iter().chain(shared)
}

/// Ollama's `options` that bear on an answer. All but `num_predict` have the same name in a chat.
pub(crate) const OLLAMA_OPTIONS: &[Field] = &[
    whole("num_predict"),
    number("temperature"),
    whole("top_k"),
    number("top_p"),
    number("min_p"),
    number("typical_p").unless(&["1"]),
    number("repeat_penalty").unless(&["1"]),
    whole("repeat_last_n"),
    number("presence_penalty").unless(&["0"]),
    number("frequency_penalty").unless(&["0"]),
    whole("seed"),
    list("stop"),
];

pub(super) const STREAM: Field = switch("stream");

/// Names that are meant as they are, though they are close to that of a known field.
const NOT_MISSPELT: [&str; 7] = [
    "return_tokens",
    "speed",
    "store",
    "top_n",
    "prompt_id",
    "tool_config",
    "content",
];

/// The field that a request in this API may have meant by this name, be it the API's own or not.
pub(super) fn named(api: Api, name: &str) -> Option<&'static Field> {
    every(api).find(|field| field.name == name)
}

fn every(api: Api) -> impl Iterator<Item = &'static Field> {
    // Whatever is about writing text has nothing to act on in a request for vectors.
    let of_chats = [CHAT, COMPLETIONS, SAMPLING]
        .into_iter()
        .flatten()
        .filter(move |_| !api.embeds());
    let is_about_vectors = |field: &&Field| extensions::FOR_EMBEDDINGS.contains(&field.name);
    let beyond = extensions::all().filter(move |field| !api.embeds() || is_about_vectors(field));
    of(api).chain([&STREAM]).chain(of_chats).chain(beyond)
}

/// The known field of which an unknown name is a misspelling.
pub(super) fn misspelt_as(api: Api, unknown: &str) -> Option<&'static str> {
    if NOT_MISSPELT.contains(&unknown) {
        return None;
    }
    let letters = |name: &str| name.replace(['_', '-', ' '], "").to_lowercase();
    let given = letters(unknown);
    let near_miss = |field: &Field| {
        let known = letters(field.name);
        let tolerance = match known.len() {
            ..4 => 0,
            4..9 => 1,
            9.. => 2,
        };
        if given.len().abs_diff(known.len()) > tolerance {
            return None;
        }
        let distance = strsim::damerau_levenshtein(&given, &known);
        (distance <= tolerance).then_some((distance, field.name))
    };
    let nearest = every(api)
        .filter_map(near_miss)
        .min_by_key(|(distance, _)| *distance);
    nearest.map(|(_, name)| name)
}

impl Field {
    pub(super) const fn unless(self, neutral: &'static [&'static str]) -> Self {
        Self { neutral, ..self }
    }

    /// For a switch with which both values ask for something.
    pub(super) const fn or_false(self) -> Self {
        Self {
            is_false_neutral: false,
            ..self
        }
    }

    pub(super) const fn on_by_default(self) -> Self {
        self.or_false().unless(&["true"])
    }

    pub(super) const fn instead(self, equivalent: &'static str) -> Self {
        Self {
            equivalent: Some(equivalent),
            ..self
        }
    }

    /// Writes a whole number without its fraction of 0. Returns what is wrong with a value of another type.
    pub(super) fn normalise(&self, fields: &mut Fields) -> Result<(), &'static str> {
        let Some(raw) = fields.raw(self.name) else {
            return Ok(());
        };
        match (self.kind, raw) {
            (ValueKind::Any, _) | (_, b"null") => Ok(()),
            (ValueKind::Whole, _) if raw.iter().all(|byte| matches!(byte, b'-' | b'0'..=b'9')) => {
                Ok(())
            }
            (ValueKind::Whole, _) => {
                let number = fields
                    .get::<f64>(self.name)
                    .filter(|number| number.fract() == 0.0);
                fields.set(
                    self.name,
                    &(number.ok_or("it must be a whole number")? as i64),
                );
                Ok(())
            }
            (ValueKind::Number, [b'-' | b'0'..=b'9', ..])
            | (ValueKind::Switch, b"true" | b"false")
            | (ValueKind::String, [b'"', ..])
            | (ValueKind::List, [b'[', ..])
            | (ValueKind::Object, [b'{', ..]) => Ok(()),
            (ValueKind::Number, _) => Err("it must be a number"),
            (ValueKind::Switch, _) => Err("it must be true or false"),
            // PHP and Lua write an empty object as an empty list.
            _ if !self.is_asked_in(fields) => Ok(()),
            (ValueKind::String, _) => Err("it must be a string"),
            (ValueKind::List, _) => Err("it must be a list"),
            (ValueKind::Object, _) => Err("it must be an object"),
        }
    }

    pub(super) fn is_asked_in(&self, fields: &Fields) -> bool {
        let Some(raw) = fields.raw(self.name) else {
            return false;
        };
        let is_empty = match raw {
            b"null" | b"\"\"" => true,
            b"false" => self.is_false_neutral,
            [b'[' | b'{', inside @ .., _] => inside.trim_ascii().is_empty(),
            _ => false,
        };
        !is_empty && !self.neutral.iter().any(|json| is_same(raw, json))
    }
}

fn is_same(given: &[u8], neutral: &str) -> bool {
    let [given, neutral] = [given, neutral.as_bytes()]
        .map(|json| serde_json::from_slice::<Value>(json).unwrap_or_default());
    given == neutral || (given.is_number() && given.as_f64() == neutral.as_f64())
}
