//! Streams of events: where one event ends, and whether the stream has.

use std::sync::LazyLock;

use bytes::{Bytes, BytesMut};
use memchr::memmem::{self, Finder};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::failures::broken;
use crate::openai::ApiError;

/// The API that a stream belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    Chat,
    Completions,
    Responses,
    Messages,
    /// Ollama's own: a line of JSON for each event.
    Ollama,
    Other,
}

/// The fields at an event's top level that may end its stream.
#[derive(Default, Deserialize)]
#[serde(default)]
struct EventHead {
    #[serde(rename = "type")]
    kind: String,
    done: bool,
}

impl Dialect {
    pub fn of(path: &str) -> Self {
        match path {
            "/v1/chat/completions" => Self::Chat,
            "/v1/completions" => Self::Completions,
            "/v1/responses" => Self::Responses,
            "/v1/messages" => Self::Messages,
            _ if path.starts_with("/api/") => Self::Ollama,
            _ => Self::Other,
        }
    }

    pub fn has_choices(self) -> bool {
        matches!(self, Self::Chat | Self::Completions)
    }

    /// How many answers an event finishes.
    pub fn finishes(self, event: &[u8]) -> usize {
        static FINISH_REASON: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"finish_reason\""));
        let value_starts = |at: usize, with: &[u8]| {
            event[at..]
                .trim_ascii_start()
                .strip_prefix(b":")
                .is_some_and(|value| value.trim_ascii_start().starts_with(with))
        };
        // A scan is quick, but also finds what the model has written. The event's own fields settle it.
        let has = |mark: &str| memmem::find(event, mark.as_bytes()).is_some();
        let head = || serde_json::from_slice::<EventHead>(payload(event)).unwrap_or_default();
        let is_of_type = |types: &[&str]| {
            types.iter().any(|name| has(name)) && types.contains(&head().kind.as_str())
        };
        match self {
            Self::Chat | Self::Completions => {
                let ends = FINISH_REASON
                    .find_iter(event)
                    .map(|at| at + FINISH_REASON.needle().len());
                ends.filter(|at| value_starts(*at, b"\"") && !value_starts(*at, b"\"\""))
                    .count()
            }
            Self::Responses => is_of_type(&["response.completed", "response.incomplete"]).into(),
            Self::Messages => is_of_type(&["message_stop"]).into(),
            Self::Ollama => {
                let mut flags = memmem::find_iter(event, b"\"done\"");
                (flags.any(|at| value_starts(at + 6, b"true")) && head().done).into()
            }
            Self::Other => 0,
        }
    }

    /// Whether an event carries any of what the model writes.
    pub fn has_text(self, event: &[u8]) -> bool {
        static TEXT_VALUE: LazyLock<Finder> = LazyLock::new(|| Finder::new("\":"));
        let keys: &[&str] = match self {
            Self::Chat => &[
                "\"content",
                "\"reasoning_content",
                "\"reasoning",
                "\"arguments",
            ],
            Self::Completions => &["\"text"],
            Self::Responses => &["\"delta"],
            Self::Messages => &["\"text", "\"thinking", "\"partial_json"],
            Self::Ollama => &["\"content", "\"response", "\"thinking"],
            Self::Other => &["\"content"],
        };
        TEXT_VALUE.find_iter(event).any(|at| {
            keys.iter().any(|key| event[..at].ends_with(key.as_bytes()))
                && matches!(event[at + 2..].trim_ascii_start(), [b'"', first, ..] if *first != b'"')
        })
    }

    pub fn content_type(self) -> &'static str {
        if self == Self::Ollama {
            "application/x-ndjson"
        } else {
            "text/event-stream"
        }
    }

    /// Something between events that this API's clients skip.
    ///
    /// Codex and Claude Code time the gaps between events, which a comment does not end. But OpenAI's SDKs take no event
    /// before a response's first, and Ollama's clients would fail on an empty line.
    pub fn filler(self, has_begun: bool) -> Bytes {
        match self {
            Self::Ollama => Bytes::from_static(b" "),
            Self::Messages => self.frame(&json!({ "type": "ping" })).into(),
            Self::Responses if has_begun => self.frame(&json!({ "type": "keepalive" })).into(),
            _ => Bytes::from_static(b":\n\n"),
        }
    }

    /// One event, as it is sent.
    pub fn frame(self, event: &Value) -> String {
        match event["type"].as_str() {
            _ if self == Self::Ollama => format!("{event}\n"),
            Some(name) => format!("event: {name}\ndata: {event}\n\n"),
            None => format!("data: {event}\n\n"),
        }
    }

    /// An event that makes this API's clients raise.
    pub fn error_event(self, error: &ApiError) -> Bytes {
        let mut body = error.to_json();
        match self {
            Self::Ollama => body = json!({ "error": error.message() }),
            Self::Responses | Self::Messages => {
                body["type"] = "error".into();
                body["message"] = error.message().into();
            }
            Self::Chat | Self::Completions | Self::Other => {}
        }
        let mut events = self.frame(&body);
        // The SDKs raise at the first event, and Codex reads only this one.
        if self == Self::Responses {
            let response =
                json!({ "object": "response", "status": "failed", "error": body["error"] });
            events += &self.frame(&json!({ "type": "response.failed", "response": response }));
        }
        events.into()
    }
}

/// Whether an event is whole, and is one with which any API that we know of ends its stream.
pub(super) fn is_last_of_any(event: &[u8]) -> bool {
    let known = [
        Dialect::Chat,
        Dialect::Responses,
        Dialect::Messages,
        Dialect::Ollama,
    ];
    // Such as OpenAI's `transcript.text.done` and `image_generation.completed`.
    let is_final_type = |kind: &str| kind.ends_with(".done") || kind.ends_with(".completed");
    let has_final_type = || {
        let data = serde_json::from_slice::<Value>(payload(event));
        data.is_ok_and(|data| data["type"].as_str().is_some_and(is_final_type))
    };
    is_whole(event)
        && (is_done(event)
            || known.iter().any(|dialect| dialect.finishes(event) > 0)
            || has_final_type())
}

pub(super) fn is_done(event: &[u8]) -> bool {
    data(event) == b"[DONE]"
}

/// For an event that lacks its blank line: whether that is all that it lacks.
pub(super) fn is_whole(event: &[u8]) -> bool {
    is_done(event) || crate::openai::is_json(payload(event))
}

/// Of a stream that has been read to its end, and trimmed.
pub(super) fn last_event(stream: &[u8]) -> &[u8] {
    &stream[memmem::rfind(stream, b"\ndata:").map_or(0, |at| at + 1)..]
}

/// Whether a `finish_reason` means that the engine dropped the answer, as vLLM does when it is told to stop.
pub(super) fn is_given_up(reason: &str) -> bool {
    ["abort", "error"].contains(&reason)
}

pub(super) const DONE: &[u8] = b"data: [DONE]\n\n";

pub(super) fn event(data: &Value) -> Bytes {
    format!("data: {data}\n\n").into()
}

/// What follows `data:` in an event.
pub(super) fn data(event: &[u8]) -> &[u8] {
    let event = crate::openai::without_bom(event);
    let mut lines = event.split(|byte| *byte == b'\n');
    event
        .strip_prefix(b"data:")
        .or_else(|| lines.find_map(|line| line.strip_prefix(b"data:")))
        .unwrap_or_default()
        .trim_ascii()
}

/// Refuses an event with a line that is none of the format's. SDKs skip such a line, and would lose what it says.
pub(super) fn check_lines(event: &[u8]) -> Result<(), ApiError> {
    const STARTS: [&[u8]; 5] = [b"data:", b":", b"event:", b"id:", b"retry:"];
    let mut rest = crate::openai::without_bom(event).trim_ascii_start();
    while !rest.is_empty() {
        if !STARTS.iter().any(|start| rest.starts_with(start)) {
            return Err(unreadable(event));
        }
        rest = memchr::memchr(b'\n', rest).map_or(&[], |end| rest[end..].trim_ascii_start());
    }
    Ok(())
}

/// `None` for an event that has no data, and for `[DONE]`.
pub(super) fn json(event: &[u8]) -> Result<Option<Map<String, Value>>, ApiError> {
    match data(event) {
        b"" | b"[DONE]" => Ok(None),
        data => serde_json::from_slice(data)
            .map(Some)
            .map_err(|_| unreadable(event)),
    }
}

fn unreadable(event: &[u8]) -> ApiError {
    let start = String::from_utf8_lossy(&event[..event.len().min(300)]);
    broken(format!(
        "the engine sent an event that cannot be read: {}",
        start.trim()
    ))
}

/// An event's JSON, in either format.
pub(super) fn payload(event: &[u8]) -> &[u8] {
    if event.trim_ascii_start().starts_with(b"{") {
        event.trim_ascii()
    } else {
        data(event)
    }
}

/// The engine's own words, if this event reports a failure.
pub(super) fn failure(event: &[u8]) -> Option<String> {
    let payload = payload(event);
    let first_key = payload.strip_prefix(b"{")?.trim_ascii_start();
    // In the APIs that name their events, a failure has a name of its own.
    let is_named =
        event.starts_with(b"event: error") || event.starts_with(b"event: response.failed");
    if !is_named && !first_key.starts_with(b"\"error\"") {
        return None;
    }
    let mut json: Value = serde_json::from_slice(payload).ok()?;
    let places = ["/error", "/response/error", "/message"];
    let error = places
        .into_iter()
        .find_map(|place| json.pointer_mut(place).map(Value::take))?;
    (!error.is_null()).then(|| {
        error["message"]
            .as_str()
            .or(error.as_str())
            .map_or_else(|| error.to_string(), Into::into)
    })
}

/// Cuts a stream of bytes into whole events, each with its ending as it came.
#[derive(Default)]
pub(super) struct Splitter {
    buffer: BytesMut,
    /// No event ends before here.
    searched: usize,
}

impl Splitter {
    pub fn push(&mut self, bytes: Bytes) {
        if self.buffer.is_empty() {
            self.buffer = bytes.into();
        } else {
            self.buffer.extend_from_slice(&bytes);
        }
    }

    pub fn next(&mut self, dialect: Dialect) -> Option<BytesMut> {
        let ends_event = |at: &usize| {
            dialect == Dialect::Ollama
                || matches!(self.buffer[..*at], [.., b'\n'] | [.., b'\n', b'\r'])
        };
        let end = memchr::memchr_iter(b'\n', &self.buffer[self.searched..])
            .map(|at| at + self.searched)
            .find(ends_event);
        self.searched = if end.is_some() { 0 } else { self.buffer.len() };
        Some(self.buffer.split_to(end? + 1))
    }

    pub fn take_unfinished(&mut self) -> Option<BytesMut> {
        Some(std::mem::take(self).buffer).filter(|rest| !rest.is_empty())
    }

    /// The bytes of an event that has not ended.
    pub fn unfinished(&self) -> &[u8] {
        &self.buffer
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn events_come_out_whole_and_unchanged_however_the_bytes_arrive(
            texts in prop::collection::vec(("[a-zé😀 ]{0,9}", any::<bool>()), 0..8),
            size in 1..40usize,
        ) {
            let ending = |crlf| if crlf { "\r\n" } else { "\n" };
            let events: Vec<_> = texts.iter().map(|(text, crlf)| format!("id: 1{0}data: {text}{0}{0}", ending(*crlf))).collect();
            let mut splitter = Splitter::default();
            let mut split = Vec::new();
            for piece in events.concat().as_bytes().chunks(size) {
                splitter.push(Bytes::copy_from_slice(piece));
                split.extend(std::iter::from_fn(|| splitter.next(Dialect::Chat)));
            }
            prop_assert_eq!(split, events);
        }
    }

    #[test]
    fn a_model_that_writes_about_finish_reasons_finishes_nothing() {
        let finishes = |event: &str| Dialect::Chat.finishes(event.as_bytes());
        assert_eq!(
            finishes(r#"data: {"content":"\"finish_reason\":\"stop\"","finish_reason":null}"#),
            0
        );
        assert_eq!(
            finishes(
                r#"data: [{"finish_reason": "stop"},{"finish_reason":"length"},{"finish_reason":""}]"#
            ),
            2
        );
    }
}
