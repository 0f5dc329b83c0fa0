//! Reading as much of a request as the gateway needs: its model, its prompt's start, and whether it is any work.

use std::sync::Arc;

use bytes::Bytes;
use http::Method;

use super::affinity::Prefixes;
use super::meter::ServedModel;
use super::queue::{Class, Want};
use super::sse::Dialect;
use super::{Gateway, limits};
use crate::openai::{ApiError, Fields};

/// Parsing more than this would hold up other clients' tokens, so it is done on another thread.
const LARGE: usize = 256 << 10;
/// The last parts of routes that are posted to, and make the model do no work.
const QUESTIONS: [&str; 6] = [
    "health",
    "tokenize",
    "detokenize",
    "count_tokens",
    "input_tokens",
    "cancel",
];

/// A request's body, and what it asks of the queue.
pub(super) struct Parsed {
    pub body: Bytes,
    pub fields: Fields,
    pub dialect: Dialect,
    pub model: Arc<ServedModel>,
    pub want: Want,
}

impl Parsed {
    pub async fn of(
        gateway: &Gateway,
        method: &Method,
        path: &str,
        body: Bytes,
        class: Class,
    ) -> Result<Self, ApiError> {
        let fields = match body.clone() {
            body if body.len() < LARGE => fields_of(&body)?,
            body => tokio::task::spawn_blocking(move || fields_of(&body))
                .await
                .map_err(ApiError::invalid)??,
        };
        let route = path.split('?').next().unwrap_or(path);
        let is_question = class == Class::Client && !is_inference(method, route, &body, &fields);
        let name = fields.get::<String>("model");
        let model = if is_question {
            gateway.model_or_first(name.as_deref())?
        } else {
            gateway.model(name.as_deref())?
        };
        let prompt = ["messages", "prompt", "input"]
            .into_iter()
            .find_map(|name| fields.raw(name));
        let want = Want {
            model: model.id,
            prefixes: Prefixes::of(
                model.id,
                prompt
                    .filter(|_| gateway.queue.is_shared())
                    .unwrap_or_default(),
            ),
            class: if is_question { Class::Question } else { class },
            suspicion: 0,
        };
        Ok(Self {
            body,
            fields,
            dialect: Dialect::of(route),
            model,
            want,
        })
    }
}

fn fields_of(body: &Bytes) -> Result<Fields, ApiError> {
    limits::check_shape(body)?;
    match Fields::parse(body) {
        Ok(fields) => Ok(fields),
        Err(_) if body.trim_ascii_start().starts_with(b"{") => {
            Err(ApiError::invalid("the request's body is not valid JSON"))
        }
        Err(_) => Ok(Fields::default()),
    }
}

/// Whether a request gives the model something to work on. Any route may, since a `command` engine has its own.
fn is_inference(method: &Method, route: &str, body: &[u8], fields: &Fields) -> bool {
    let last_part = route
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    let has_input = match body.trim_ascii_start() {
        [] => false,
        [b'{', ..] => fields.names().any(|name| name != "model"),
        _ => true,
    };
    method == Method::POST && has_input && !QUESTIONS.contains(&last_part)
}
