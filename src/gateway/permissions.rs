//! What a personal key may do: ask for answers, and see what is its own. Engines have routes that change them, or that
//! show other people's requests, so only what is listed here is open.

use http::{Method, StatusCode};

use super::users::User;

use crate::openai::ApiError;

/// Engines have these outside `/v1`. None of them changes anything.
pub(super) const BESIDE_V1: [&str; 10] = [
    "/tokenize",
    "/detokenize",
    "/completion",
    "/infill",
    "/apply-template",
    "/rerank",
    "/v2/rerank",
    "/score",
    "/classify",
    "/pooling",
];
const READABLE: [&str; 7] = [
    "/",
    "/dashboard.json",
    "/health",
    "/v1/usage",
    "/api/tags",
    "/api/ps",
    "/api/version",
];
const ANSWERING: [&str; 20] = [
    crate::openai::LABELS_ROUTE,
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/rerank",
    "/v1/score",
    "/v1/moderations",
    "/v1/audio/speech",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/images/generations",
    "/api/chat",
    "/api/generate",
    "/api/embed",
    "/api/embeddings",
    "/api/show",
];

/// Whether the gateway itself answers this, from the person's own store or from its list of models.
fn is_own_or_public(method: &Method, route: &str) -> bool {
    let parts: Vec<_> = route.split('/').skip(1).collect();
    match parts[..] {
        ["v1", "models", ..] => matches!(*method, Method::GET | Method::HEAD),
        ["v1", "files" | "batches"]
        | ["v1", "files" | "batches", _]
        | ["v1", "files", _, "content"]
        | ["v1", "batches", _, "cancel"] => true,
        _ => false,
    }
}

fn refusal(person: &User, method: &Method, route: &str) -> ApiError {
    let message = format!(
        "{method} {route:.100} is for the endpoint's owner: the key of {} may ask for answers, and see its own files, batches and /v1/usage",
        person.name
    );
    ApiError::new(StatusCode::FORBIDDEN, "forbidden", message)
}

/// For a request as it arrives.
pub(super) fn check(person: &User, method: &Method, route: &str) -> Result<(), ApiError> {
    if person.is_owner()
        || (matches!(*method, Method::GET | Method::HEAD) && READABLE.contains(&route))
        || is_own_or_public(method, route)
    {
        return Ok(());
    }
    check_for_engine(person, method, route)
}

/// For whatever is about to be sent to an engine, a line of a batch too.
pub(super) fn check_for_engine(
    person: &User,
    method: &Method,
    route: &str,
) -> Result<(), ApiError> {
    if person.is_owner()
        || (method == Method::POST && (ANSWERING.contains(&route) || BESIDE_V1.contains(&route)))
    {
        return Ok(());
    }
    Err(refusal(person, method, route))
}
