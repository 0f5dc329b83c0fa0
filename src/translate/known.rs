//! The fields that can change an answer, from OpenAI's and Anthropic's specifications and from Ollama's source.
//! Any other field passes: it is bookkeeping, a hint, something with nothing to act on here, or unknown.

use serde_json::Value;

use super::Api;
use crate::openai::Fields;

pub(crate) struct Field {
    pub name: &'static str,
    /// Values that ask for nothing, as JSON. So do null, false and an empty string, list or object.
    neutral: &'static [&'static str],
}

const fn field(name: &'static str) -> Field {
    with_default(name, &[])
}

const fn with_default(name: &'static str, neutral: &'static [&'static str]) -> Field {
    Field { name, neutral }
}

/// Chats and completions share these.
const SAMPLING: &[Field] = &[
    field("max_tokens"),
    field("temperature"),
    with_default("top_p", &["1"]),
    field("seed"),
    field("stop"),
    with_default("n", &["1"]),
    with_default("frequency_penalty", &["0"]),
    with_default("presence_penalty", &["0"]),
    field("logit_bias"),
    field("logprobs"),
    field("response_format"),
    field("stream_options"),
    with_default("top_k", &["0", "-1"]),
    with_default("min_p", &["0"]),
    with_default("typical_p", &["1"]),
    with_default("repetition_penalty", &["1"]),
    with_default("repeat_penalty", &["1"]),
    with_default("min_tokens", &["0"]),
    field("ignore_eos"),
];

const CHAT: &[Field] = &[
    field("messages"),
    field("max_completion_tokens"),
    with_default("top_logprobs", &["0"]),
    field("tools"),
    with_default("tool_choice", &[r#""auto""#]),
    field("parallel_tool_calls"),
    field("functions"),
    with_default("function_call", &[r#""auto""#]),
    field("reasoning_effort"),
    field("chat_template_kwargs"),
    with_default("modalities", &[r#"["text"]"#]),
    field("audio"),
    field("web_search_options"),
    field("moderation"),
];

const COMPLETIONS: &[Field] = &[
    field("prompt"),
    field("echo"),
    field("suffix"),
    with_default("best_of", &["1"]),
];

const EMBEDDINGS: &[Field] = &[
    field("input"),
    field("dimensions"),
    with_default("encoding_format", &[r#""float""#]),
];

const RESPONSES: &[Field] = &[
    field("input"),
    field("instructions"),
    field("max_output_tokens"),
    field("temperature"),
    field("top_p"),
    field("text"),
    field("tools"),
    field("tool_choice"),
    field("parallel_tool_calls"),
    field("reasoning"),
    field("include"),
    field("top_logprobs"),
    field("previous_response_id"),
    field("conversation"),
    field("prompt"),
    field("background"),
    field("moderation"),
];

const MESSAGES: &[Field] = &[
    field("messages"),
    field("system"),
    field("max_tokens"),
    field("temperature"),
    field("top_p"),
    field("top_k"),
    field("stop_sequences"),
    field("tools"),
    field("tool_choice"),
    field("thinking"),
    field("output_config"),
    field("output_format"),
    field("container"),
    field("mcp_servers"),
];

const OLLAMA: &[Field] = &[
    field("options"),
    field("format"),
    field("think"),
    field("logprobs"),
    field("top_logprobs"),
];

const OLLAMA_CHAT: &[Field] = &[field("messages"), field("tools")];

const OLLAMA_GENERATE: &[Field] = &[
    field("prompt"),
    field("system"),
    field("images"),
    field("raw"),
    field("suffix"),
    field("template"),
    field("context"),
];

const OLLAMA_EMBED: &[Field] = &[field("input"), field("dimensions")];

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

impl Field {
    pub(super) fn is_asked_in(&self, fields: &Fields) -> bool {
        let Some(raw) = fields.raw(self.name) else {
            return false;
        };
        let is_empty = match raw {
            b"null" | b"false" | b"\"\"" => true,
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
