//! The pieces of the OpenAI API that gateway and agent share: errors, streams, and a request's top-level fields.

mod fields;
mod names;
mod sequence;
mod surrogates;

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use memchr::memmem;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

pub(crate) use self::fields::Fields;
pub(crate) use self::names::find_model;
pub(crate) use self::sequence::Sequence;
pub(crate) use self::surrogates::without_lone_surrogates;

/// OpenAI's and Anthropic's SDKs obey this on a response, whatever its status.
pub(crate) const SHOULD_RETRY_HEADER: &str = "x-should-retry";

/// Requests that differ in this header, or of which only one has it, share nothing that an engine has cached.
pub(crate) const CACHE_OWNER_HEADER: &str = "llmjob-cache-owner";

/// llmjob's own route, which takes a chat and `labels`, and gives the probability of each as the answer.
pub(crate) const LABELS_ROUTE: &str = "/v1/labels";

/// The code of the error for an input that the context cannot hold.
pub(crate) const TOO_LONG: &str = "context_length_exceeded";

/// An error in the shape that OpenAI's clients raise.
#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    /// The field of the request that is at fault.
    param: Option<Box<str>>,
    is_final: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self {
            status,
            code,
            message: message.to_string(),
            param: None,
            is_final: false,
        }
    }

    /// Tells clients not to send the request again.
    pub fn for_good(self) -> Self {
        Self {
            is_final: true,
            ..self
        }
    }

    pub fn of_field(self, name: &str) -> Self {
        Self {
            param: Some(name.into()),
            ..self
        }
    }

    /// What an engine has answered, in any of the shapes in which they report errors.
    pub fn of_engine(status: StatusCode, body: &[u8]) -> Self {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let places = [&json["error"]["message"], &json["error"], &json["message"]];
        let message = places.into_iter().find_map(Value::as_str);
        let code = if json["error"]["code"] == TOO_LONG {
            TOO_LONG
        } else {
            "engine_refused"
        };
        Self::new(
            status,
            code,
            message.unwrap_or(&String::from_utf8_lossy(body)),
        )
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn code(&self) -> &'static str {
        self.code
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    /// By these words Claude Code, opencode and LiteLLM know that they must shorten a history. Codex goes by the code.
    pub fn too_long(tokens: Option<u64>, context: u32) -> Self {
        let excess = tokens
            .map(|tokens| format!(": {tokens} tokens > {} maximum", context.saturating_sub(1)));
        let message = format!(
            "prompt is too long{}. This model's maximum context length is {context} tokens: shorten the input, or serve with a larger --context if the model was made for more",
            excess.unwrap_or_default()
        );
        Self::new(StatusCode::BAD_REQUEST, TOO_LONG, message)
    }

    pub fn cannot_chat(model: &str) -> Self {
        Self::invalid(format!(
            "{model} has no chat template, as a base model does not: use /v1/completions, or serve a chat model"
        ))
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// A whole response, for a connection that is closed without being read.
    pub fn to_http(&self) -> String {
        let body = self.to_json().to_string();
        let retry = if self.status.is_server_error() {
            "retry-after: 5\r\n"
        } else {
            ""
        };
        format!(
            "HTTP/1.1 {}\r\ncontent-type: application/json\r\n{retry}connection: close\r\ncontent-length: {}\r\n\r\n{body}",
            self.status,
            body.len()
        )
    }

    pub fn to_json(&self) -> Value {
        let kind = if self.status.is_server_error() {
            "server_error"
        } else {
            "invalid_request_error"
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, axum::Json(self.to_json())).into_response();
        if matches!(
            self.status,
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS
        ) {
            response
                .headers_mut()
                .insert(http::header::RETRY_AFTER, 5.into());
        }
        if self.is_final {
            response
                .headers_mut()
                .insert(SHOULD_RETRY_HEADER, http::HeaderValue::from_static("false"));
        }
        // For those that pass it on in another shape.
        response.extensions_mut().insert(self);
        response
    }
}

pub(crate) fn has_content_type(headers: &http::HeaderMap, kind: &str) -> bool {
    let given = headers
        .get(http::header::CONTENT_TYPE)
        .and_then(|given| given.as_bytes().get(..kind.len()));
    given.is_some_and(|given| given.eq_ignore_ascii_case(kind.as_bytes()))
}

/// Whether a response is a stream of events, in OpenAI's format or in Ollama's.
pub(crate) fn is_stream(headers: &http::HeaderMap) -> bool {
    has_content_type(headers, "text/event-stream")
        || has_content_type(headers, "application/x-ndjson")
}

/// Engines and SDKs skip a byte order mark before JSON or events.
pub(crate) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

pub(crate) fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(bytes).is_ok()
}

/// The value of the last `"key":` in some JSON, without parsing the rest. Inside a string the quotes would be escaped.
pub(crate) fn last_value(json: &[u8], quoted_key: &str) -> Option<Value> {
    let rest = json[memmem::rfind(json, quoted_key.as_bytes())? + quoted_key.len()..]
        .trim_ascii_start()
        .strip_prefix(b":")?;
    let number = rest
        .trim_ascii_start()
        .split(|byte| !byte.is_ascii_digit())
        .next()
        .filter(|digits| !digits.is_empty());
    serde_json::Deserializer::from_slice(number.unwrap_or(rest))
        .into_iter()
        .next()?
        .ok()
}
