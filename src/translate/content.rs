//! Reading what an engine's answer says, in any API. Whatever cannot be read is an error, never an empty answer.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Api;

/// One choice of a whole answer, or as much of it as one event of a stream holds.
#[derive(Debug, Default)]
pub(crate) struct Content {
    pub index: u64,
    pub text: String,
    pub has_reasoning: bool,
    /// Whether the text is the model's refusal to answer.
    pub is_refusal: bool,
    pub(super) calls: Vec<CallPiece>,
    /// Whether the reason for its end is that it calls tools.
    pub(super) ends_for_calls: bool,
    pub finish: Option<Finish>,
}

impl Content {
    pub fn calls_tools(&self) -> bool {
        !self.calls.is_empty()
    }
}

#[derive(Debug, Default)]
pub(super) struct CallPiece {
    /// Pieces with one index belong to one call. `None` for a call that is whole.
    pub index: Option<u64>,
    pub name: String,
    pub arguments: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Finish {
    Whole,
    /// It ran out of tokens.
    Cut,
    /// It ended early for another reason, such as `content_filter`.
    Other(String),
}

impl Finish {
    /// By the reason that any of the APIs gives.
    pub(super) fn named(reason: &str) -> Option<Self> {
        Some(match reason {
            "" => return None,
            "stop" | "eos" | "eos_token" | "end_turn" | "stop_sequence" | "completed" => {
                Self::Whole
            }
            "tool_calls" | "function_call" | "tool_use" => Self::Whole,
            "length" | "max_tokens" | "incomplete" => Self::Cut,
            other => Self::Other(other.into()),
        })
    }
}

pub(crate) fn ended_early(reason: &str) -> String {
    format!("the engine ended the answer early, with the reason {reason:?}")
}

/// The choices of a whole answer, of which there is at least one.
pub(crate) fn of_answer(api: Api, json: &[u8]) -> Result<Vec<Content>, String> {
    let mut choices = read(api, json, true)?;
    if choices.is_empty() {
        return Err(lacks("choices", json));
    }
    for choice in &mut choices {
        choice.finish.get_or_insert(Finish::Whole);
    }
    Ok(choices)
}

pub(crate) fn of_event(api: Api, json: &[u8]) -> Result<Vec<Content>, String> {
    read(api, json, false)
}

fn read(api: Api, json: &[u8], is_whole: bool) -> Result<Vec<Content>, String> {
    match api {
        Api::Responses if is_whole => parse::<ContentResponse>(json)?.content(json),
        Api::Responses => parse::<ResponseEvent>(json)?.content(json),
        Api::Messages if is_whole => parse::<AnthropicMessage>(json)?.content(json),
        Api::Messages => parse::<AnthropicEvent>(json)?.content(),
        Api::OllamaChat | Api::OllamaGenerate => parse::<OllamaLine>(json)?.content(json, is_whole),
        _ => parse::<Completion>(json)?.content(json, api, is_whole),
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, String> {
    // serde would take a list for a struct's fields in order.
    if !json.trim_ascii_start().starts_with(b"{") {
        return Err(format!(
            "the engine sent no JSON object, but: {}",
            excerpt(json)
        ));
    }
    serde_json::from_slice(json).map_err(|error| {
        format!(
            "the engine's answer cannot be read ({error}): {}",
            excerpt(json)
        )
    })
}

fn excerpt(json: &[u8]) -> String {
    String::from_utf8_lossy(&json[..json.len().min(300)])
        .trim()
        .into()
}

fn lacks(part: &str, json: &[u8]) -> String {
    format!("the engine's answer has no {part}: {}", excerpt(json))
}

fn check_no_error(error: Option<Value>) -> Result<(), String> {
    let Some(error) = error else { return Ok(()) };
    let words = error["message"].as_str().or(error.as_str());
    let words = words.map_or_else(|| error.to_string(), String::from);
    Err(format!("the engine reports an error: {words}"))
}

/// A call's arguments as JSON text. Some APIs give that text in a string, and some the object itself.
fn arguments_text(arguments: Option<Value>) -> String {
    match arguments {
        None => String::new(),
        Some(Value::String(text)) => text,
        Some(object) => object.to_string(),
    }
}

#[derive(Deserialize)]
struct Completion {
    error: Option<Value>,
    choices: Option<Vec<ContentChoice>>,
    usage: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
struct ContentChoice {
    index: Option<u64>,
    message: Option<ChatMessage>,
    delta: Option<ChatMessage>,
    text: Option<String>,
    finish_reason: Option<String>,
}

/// Of OpenAI's chats and of Ollama's.
#[derive(Default, Deserialize)]
struct ChatMessage {
    content: Option<String>,
    refusal: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    thinking: Option<String>,
    tool_calls: Option<Vec<ContentCall>>,
    function_call: Option<Function>,
}

#[derive(Deserialize)]
struct ContentCall {
    index: Option<u64>,
    function: Option<Function>,
}

#[derive(Default, Deserialize)]
struct Function {
    name: Option<String>,
    arguments: Option<Value>,
}

impl Function {
    fn piece(self, index: Option<u64>) -> CallPiece {
        CallPiece {
            index,
            name: self.name.unwrap_or_default(),
            arguments: arguments_text(self.arguments),
        }
    }
}

impl ChatMessage {
    fn content(self, has_whole_calls: bool) -> Content {
        let thoughts = [&self.reasoning, &self.reasoning_content, &self.thinking];
        let has_reasoning = thoughts.into_iter().flatten().any(|text| !text.is_empty());
        let older_call = self.function_call.map(|function| ContentCall {
            index: None,
            function: Some(function),
        });
        let calls = self.tool_calls.into_iter().flatten().chain(older_call);
        let piece = |(position, call): (u64, ContentCall)| {
            let index = (!has_whole_calls).then(|| call.index.unwrap_or(position));
            call.function.unwrap_or_default().piece(index)
        };
        Content {
            has_reasoning,
            is_refusal: self.refusal.as_ref().is_some_and(|text| !text.is_empty()),
            calls: (0..).zip(calls).map(piece).collect(),
            text: self.content.into_iter().chain(self.refusal).collect(),
            ..Content::default()
        }
    }
}

impl Completion {
    fn content(self, json: &[u8], api: Api, is_whole: bool) -> Result<Vec<Content>, String> {
        check_no_error(self.error)?;
        if self.choices.is_none() && self.usage.is_none() {
            return Err(lacks("choices", json));
        }
        let mut contents = Vec::new();
        for (position, choice) in (0..).zip(self.choices.unwrap_or_default()) {
            let ends_for_calls = choice.finish_reason.as_deref() == Some("tool_calls");
            let finish = Finish::named(&choice.finish_reason.unwrap_or_default());
            let content = match (api, choice.text, choice.message.or(choice.delta)) {
                (Api::Completions, Some(text), _) => Content {
                    text,
                    ..Content::default()
                },
                (Api::Chat, _, Some(message)) => message.content(is_whole),
                (_, None, None) if !is_whole => Content::default(),
                _ => return Err(lacks("text", json)),
            };
            contents.push(Content {
                index: choice.index.unwrap_or(position),
                finish,
                ends_for_calls,
                ..content
            });
        }
        Ok(contents)
    }
}

#[derive(Deserialize)]
struct OllamaLine {
    error: Option<Value>,
    message: Option<ChatMessage>,
    response: Option<String>,
    done: Option<bool>,
    done_reason: Option<String>,
}

impl OllamaLine {
    fn content(self, json: &[u8], is_whole: bool) -> Result<Vec<Content>, String> {
        check_no_error(self.error)?;
        let is_done = self.done == Some(true);
        let mut content = match (self.message, self.response) {
            (Some(message), _) => message.content(true),
            (None, Some(text)) => Content {
                text,
                ..Content::default()
            },
            (None, None) if is_done && !is_whole => Content::default(),
            (None, None) => return Err(lacks("text", json)),
        };
        if is_done {
            content.finish =
                Finish::named(&self.done_reason.unwrap_or_default()).or(Some(Finish::Whole));
        } else if is_whole {
            return Err(lacks("end", json));
        }
        Ok(vec![content])
    }
}

#[derive(Deserialize)]
struct ContentResponse {
    error: Option<Value>,
    status: Option<String>,
    output: Option<Vec<Block>>,
}

/// An item of a response's output, a part of its content, or a block of one of Anthropic's messages.
#[derive(Deserialize)]
struct Block {
    #[serde(rename = "type", default)]
    kind: String,
    content: Option<Value>,
    text: Option<String>,
    name: Option<String>,
    #[serde(alias = "input")]
    arguments: Option<Value>,
}

impl Block {
    fn add_to(self, content: &mut Content) {
        match self.kind.as_str() {
            "text" => content.text.extend(self.text),
            "message" => {
                let parts = super::items(self.content.as_ref().unwrap_or(&Value::Null));
                content
                    .text
                    .extend(parts.iter().map(|part| super::text(&part["text"])));
            }
            "function_call" | "tool_use" => {
                content.calls.push(
                    Function {
                        name: self.name,
                        arguments: self.arguments,
                    }
                    .piece(None),
                );
            }
            _ => {}
        }
    }
}

fn content_of_blocks(blocks: Vec<Block>, reason: Option<String>) -> Vec<Content> {
    let mut content = Content {
        finish: Finish::named(&reason.unwrap_or_default()),
        ..Content::default()
    };
    for block in blocks {
        block.add_to(&mut content);
    }
    vec![content]
}

impl ContentResponse {
    fn content(self, json: &[u8]) -> Result<Vec<Content>, String> {
        check_no_error(self.error)?;
        let output = self
            .output
            .filter(|_| self.status.as_deref() != Some("failed"));
        Ok(content_of_blocks(
            output.ok_or_else(|| lacks("output", json))?,
            self.status,
        ))
    }
}

#[derive(Deserialize)]
struct ResponseEvent {
    #[serde(rename = "type", default)]
    kind: String,
    error: Option<Value>,
    response: Option<ContentResponse>,
}

impl ResponseEvent {
    /// The last event repeats the whole response, so the others need not be read.
    fn content(self, json: &[u8]) -> Result<Vec<Content>, String> {
        check_no_error(self.error)?;
        match self.kind.as_str() {
            "response.completed" | "response.incomplete" | "response.failed" | "error" => self
                .response
                .ok_or_else(|| lacks("response", json))?
                .content(json),
            _ => Ok(Vec::new()),
        }
    }
}

#[derive(Deserialize)]
struct AnthropicMessage {
    error: Option<Value>,
    content: Option<Vec<Block>>,
    stop_reason: Option<String>,
}

impl AnthropicMessage {
    fn content(self, json: &[u8]) -> Result<Vec<Content>, String> {
        check_no_error(self.error)?;
        Ok(content_of_blocks(
            self.content.ok_or_else(|| lacks("content", json))?,
            self.stop_reason,
        ))
    }
}

#[derive(Deserialize)]
struct AnthropicEvent {
    error: Option<Value>,
    index: Option<u64>,
    content_block: Option<Block>,
    delta: Option<AnthropicDelta>,
}

#[derive(Default, Deserialize)]
struct AnthropicDelta {
    text: Option<String>,
    partial_json: Option<String>,
    stop_reason: Option<String>,
}

impl AnthropicEvent {
    fn content(self) -> Result<Vec<Content>, String> {
        check_no_error(self.error)?;
        let delta = self.delta.unwrap_or_default();
        let name = self.content_block.and_then(|block| block.name);
        let is_of_call = name.is_some() || delta.partial_json.is_some();
        let call = is_of_call.then(|| CallPiece {
            index: self.index,
            name: name.unwrap_or_default(),
            arguments: delta.partial_json.unwrap_or_default(),
        });
        Ok(vec![Content {
            text: delta.text.unwrap_or_default(),
            calls: call.into_iter().collect(),
            finish: Finish::named(&delta.stop_reason.unwrap_or_default()),
            ..Content::default()
        }])
    }
}

#[derive(Deserialize)]
struct Embeddings<'a> {
    error: Option<Value>,
    /// OpenAI's.
    #[serde(borrow)]
    data: Option<Vec<EmbeddingItem<'a>>>,
    /// Ollama's two routes have one of these each.
    embeddings: Option<Vec<&'a RawValue>>,
    embedding: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct EmbeddingItem<'a> {
    index: Option<usize>,
    #[serde(borrow)]
    embedding: &'a RawValue,
}

/// The vectors of an answer to `count` inputs, in the order of those inputs.
pub(crate) fn vectors(json: &[u8], count: usize) -> Result<Vec<Vec<f32>>, String> {
    let answer: Embeddings<'_> = parse(json)?;
    check_no_error(answer.error)?;
    let mut items = answer.data.unwrap_or_default();
    items.sort_by_key(|item| item.index);
    if (0..)
        .zip(&items)
        .any(|(position, item)| item.index.is_some_and(|index| index != position))
    {
        return Err("the engine's vectors are not numbered as the inputs are".into());
    }
    let listed = items.into_iter().map(|item| item.embedding);
    let listed = listed
        .chain(answer.embeddings.unwrap_or_default())
        .chain(answer.embedding);
    let vectors: Option<Vec<_>> = listed.map(vector).collect();
    match vectors {
        Some(vectors) if vectors.len() == count => Ok(vectors),
        _ => Err(lacks("vector of finite numbers for each input", json)),
    }
}

/// A server may send numbers, whatever encoding it was asked for.
fn vector(json: &RawValue) -> Option<Vec<f32>> {
    let numbers: Vec<f32> = if json.get().starts_with('"') {
        let bytes = STANDARD
            .decode(serde_json::from_str::<String>(json.get()).ok()?)
            .ok()?;
        let (floats, []) = bytes.as_chunks() else {
            return None;
        };
        floats.iter().copied().map(f32::from_le_bytes).collect()
    } else {
        serde_json::from_str(json.get()).ok()?
    };
    let is_sound = !numbers.is_empty() && numbers.iter().all(|number| number.is_finite());
    is_sound.then_some(numbers)
}
