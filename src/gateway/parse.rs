//! Reading as much of a request as the gateway needs: its model, its prompt's start, and whether it is any work.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method};

use super::affinity::Prefixes;
use super::meter::ServedModel;
use super::queue::{Class, Want};
use super::sse::Dialect;
use super::users::User;
use super::{Gateway, limits, permissions};
use crate::openai::{self, ApiError, Fields, Sequence};
use crate::translate::system_prompt;
use crate::types::ModelId;

/// Parsing more than this would hold up other clients' tokens, so it is done on another thread.
pub(super) const LARGE: usize = 256 << 10;
/// The last parts of routes that are posted to, and make the model do no work.
const QUESTIONS: [&str; 7] = [
    "apply-template",
    "health",
    "tokenize",
    "detokenize",
    "count_tokens",
    "input_tokens",
    "cancel",
];

/// A request's body, and what it asks of the queue.
pub(super) struct ParsedRequest {
    pub body: Bytes,
    pub fields: Fields,
    pub dialect: Dialect,
    pub model: Arc<ServedModel>,
    pub want: Want,
}

impl ParsedRequest {
    pub async fn of(
        gateway: &Gateway,
        person: Arc<User>,
        method: &Method,
        path: &str,
        headers: &HeaderMap,
        body: Bytes,
        class: Class,
    ) -> Result<Self, ApiError> {
        let route = path.split('?').next().unwrap_or(path);
        permissions::check_for_engine(&person, method, route)?;
        let (mut body, mut fields) = match body {
            body if body.len() < LARGE => read(body)?,
            body => tokio::task::spawn_blocking(move || read(body))
                .await
                .map_err(ApiError::invalid)??,
        };

        let is_question = class == Class::Client && !is_inference(method, route, &body, &fields);
        let name = match fields.get::<String>("model") {
            None => model_in_form(headers, &body).await,
            name => name,
        };
        let model = if is_question {
            gateway.model_or_first(name.as_deref())?
        } else {
            gateway.model(name.as_deref())?
        };
        // An engine knows a model by one spelling only.
        let own_name = model.own_name(name.as_deref());
        if fields.has("model") && name.as_deref() != Some(own_name) {
            fields.set("model", &own_name);
            body = fields.to_bytes();
            fields = Fields::parse(&body).unwrap_or_default();
        }
        let sequence = Sequence::of(headers);
        let want = Want {
            model: model.id,
            prefixes: prefixes_of(gateway, model.id, &person, &fields, sequence),
            person,
            sequence,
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

/// With one replica there is no choice to make, and none are taken unless a follower may have one.
pub(super) fn prefixes_of(
    gateway: &Gateway,
    model: ModelId,
    person: &User,
    fields: &Fields,
    sequence: Sequence,
) -> Prefixes {
    if !sequence.is_followed && !gateway.queue.has_choice() {
        return Prefixes::default();
    }
    // The APIs that have their system text in a field of its own.
    let system = match fields.raw("instructions") {
        Some(instructions) => instructions.to_vec(),
        None if fields.has("system") => system_prompt(fields).to_string().into_bytes(),
        None => Vec::new(),
    };
    let prompt = ["messages", "prompt", "input"]
        .into_iter()
        .find_map(|name| fields.raw(name));
    let cache_owner = gateway.separates_caches().then_some(&person.cache_owner);
    Prefixes::of((model.0, cache_owner), &system, prompt.unwrap_or_default())
}

fn read(body: Bytes) -> Result<(Bytes, Fields), ApiError> {
    let json = body.slice_ref(openai::without_bom(&body));
    limits::check_shape(&json)?;
    if !json.trim_ascii_start().starts_with(b"{") {
        return Ok((body, Fields::default()));
    }
    let json = openai::without_lone_surrogates(&json).unwrap_or(json);
    match Fields::parse(&json) {
        Ok(fields) => Ok((json, fields)),
        Err(error) => Err(ApiError::invalid(format!(
            "the request's body is not valid JSON: {error}"
        ))),
    }
}

/// The model that an upload, such as of audio, is for.
async fn model_in_form(headers: &HeaderMap, body: &Bytes) -> Option<String> {
    let content_type = headers.get(http::header::CONTENT_TYPE)?.to_str().ok()?;
    let boundary = multer::parse_boundary(content_type).ok()?;
    let pieces = body
        .chunks(LARGE)
        .map(|piece| Ok::<_, std::io::Error>(body.slice_ref(piece)));
    let mut form = multer::Multipart::new(futures_util::stream::iter(pieces), boundary);
    while let Some(field) = form.next_field().await.ok()? {
        if field.name() == Some("model") {
            return field.text().await.ok();
        }
    }
    None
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
