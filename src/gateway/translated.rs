//! Giving a client the answer to a chat in the API in which it asked.

use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream;
use http::header::CONTENT_TYPE;
use serde_json::Value;

use super::call::{error_of, json_of};
use super::events::Events;
use super::failures::broken;
use super::sse::Dialect;
use crate::openai::{self, ApiError};
use crate::translate::AnswerTranslator;

/// The engine may have been asked for a stream, though the client was not.
pub(super) async fn answer(
    response: Response,
    translator: AnswerTranslator,
    dialect: Dialect,
    wants_stream: bool,
) -> Response {
    if !response.status().is_success() {
        return error_of(response).await.into_response();
    }
    if wants_stream && openai::is_stream(response.headers()) {
        let body = stream(Events::of(response.into_body()), translator, dialect);
        return ([(CONTENT_TYPE, dialect.content_type())], body).into_response();
    }
    if wants_stream {
        return broken("the engine did not stream its answer").into_response();
    }
    // They tell a batch which replica answered.
    let extensions = response.extensions().clone();
    (extensions, whole(response, translator).await.map(Json)).into_response()
}

async fn whole(response: Response, mut translator: AnswerTranslator) -> Result<Value, ApiError> {
    if openai::is_stream(response.headers()) {
        let mut events = Events::of(response.into_body());
        while let Some(event) = events.next().await? {
            translator.take(&event, &mut Vec::new());
        }
    } else {
        translator.take(&json_of(response).await?, &mut Vec::new());
    }
    Ok(translator.finish(&mut Vec::new()))
}

fn stream(events: Events, translator: AnswerTranslator, dialect: Dialect) -> Body {
    Body::from_stream(stream::unfold(
        Some((events, translator)),
        move |state| async move {
            let (mut events, mut translator) = state?;
            let mut translated = Vec::new();
            let rest = match events.next().await {
                Ok(Some(event)) => {
                    translator.take(&event, &mut translated);
                    Some((events, translator))
                }
                Ok(None) => {
                    translator.finish(&mut translated);
                    None
                }
                Err(error) => return Some((Ok(dialect.error_event(&error)), None)),
            };
            let text: String = translated
                .iter()
                .map(|event| dialect.frame(event))
                .collect();
            Some((Ok::<_, Infallible>(Bytes::from(text)), rest))
        },
    ))
}
