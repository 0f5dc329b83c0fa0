//! The pieces of the OpenAI API that gateway and agent share: errors, streams, and a request's top-level fields.

use std::collections::BTreeMap;

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::StatusCode;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// OpenAI's and Anthropic's SDKs obey this on a response, whatever its status.
pub(crate) const SHOULD_RETRY_HEADER: &str = "x-should-retry";

/// An error in the shape that OpenAI's clients raise.
#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    is_final: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self {
            status,
            code,
            message: message.to_string(),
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

    pub fn too_long(context: u32) -> Self {
        let message = format!(
            "the input is longer than the context of {context} tokens: shorten it, or serve with a larger --context"
        );
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
    }

    pub fn cannot_chat(model: &str) -> Self {
        Self::invalid(format!(
            "{model} has no chat template, as a base model does not: use /v1/completions, or serve a chat model"
        ))
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn to_json(&self) -> Value {
        let kind = if self.status.is_server_error() {
            "server_error"
        } else {
            "invalid_request_error"
        };
        json!({ "error": { "message": self.message, "type": kind, "param": null, "code": self.code } })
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
        response
    }
}

/// The model among those `served` that a request names. It may leave the name out where there is only one.
pub(crate) fn find_model<'a, M>(
    served: &'a [M],
    name_of: impl Fn(&M) -> &str,
    name: Option<&str>,
) -> Result<&'a M, ApiError> {
    let names = || served.iter().map(&name_of).collect::<Vec<_>>().join(", ");
    let named = |name: &str| served.iter().find(|model| name_of(model) == name);
    match (name, served) {
        (None, [only]) => Ok(only),
        (None, _) => Err(ApiError::invalid(format!("name a model: {}", names()))),
        (Some(name), _) => named(name)
            .or_else(|| named(name.strip_suffix(":latest")?))
            .ok_or_else(|| {
                let message = format!(
                    "the model `{name}` is not served here; this endpoint serves {}",
                    names()
                );
                ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
            }),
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

pub(crate) fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(bytes).is_ok()
}

/// A JSON object whose values stay the very bytes that the client sent, unless they are set. None is copied.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fields(BTreeMap<String, Bytes>);

impl Fields {
    pub fn parse(json: &Bytes) -> serde_json::Result<Self> {
        let values: BTreeMap<String, &RawValue> = serde_json::from_slice(json)?;
        Ok(Self(
            values
                .into_iter()
                .map(|(name, value)| (name, json.slice_ref(value.get().as_bytes())))
                .collect(),
        ))
    }

    /// `None` if the field is absent or of another type.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(self.0.get(name)?).ok()
    }

    /// `None` if the field is absent or no object.
    pub fn object(&self, name: &str) -> Option<Self> {
        Self::parse(self.0.get(name)?).ok()
    }

    /// Whether the field is there and says something.
    pub fn has(&self, name: &str) -> bool {
        self.raw(name)
            .is_some_and(|raw| !matches!(raw, b"null" | b"false" | b"[]"))
    }

    pub fn raw(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(|raw| &raw[..])
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn set(&mut self, name: &str, value: &impl Serialize) {
        if let Ok(json) = serde_json::to_vec(value) {
            self.0.insert(name.into(), json.into());
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn to_bytes(&self) -> Bytes {
        let length: usize = self
            .0
            .iter()
            .map(|(name, value)| name.len() + value.len() + 4)
            .sum();
        let mut json = Vec::with_capacity(length + 2);
        json.push(b'{');
        for (name, value) in &self.0 {
            if json.len() > 1 {
                json.push(b',');
            }
            serde_json::to_writer(&mut json, name).ok();
            json.push(b':');
            json.extend_from_slice(value);
        }
        json.push(b'}');
        json.into()
    }
}
