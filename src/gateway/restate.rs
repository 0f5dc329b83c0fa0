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
use crate::translate::Restater;

/// The engine may have been asked for a stream, though the client was not.
pub(super) async fn answer(
    response: Response,
    restater: Restater,
    dialect: Dialect,
    wants_stream: bool,
) -> Response {
    if !response.status().is_success() {
        return error_of(response).await.into_response();
    }
    if wants_stream && openai::is_stream(response.headers()) {
        let body = stream(Events::of(response.into_body()), restater, dialect);
        return ([(CONTENT_TYPE, dialect.content_type())], body).into_response();
    }
    if wants_stream {
        return broken("the engine did not stream its answer").into_response();
    }
    // They tell a batch which replica answered.
    let extensions = response.extensions().clone();
    (extensions, whole(response, restater).await.map(Json)).into_response()
}

async fn whole(response: Response, mut restater: Restater) -> Result<Value, ApiError> {
    if openai::is_stream(response.headers()) {
        let mut events = Events::of(response.into_body());
        while let Some(event) = events.next().await? {
            restater.take(&event, &mut Vec::new());
        }
    } else {
        restater.take(&json_of(response).await?, &mut Vec::new());
    }
    Ok(restater.finish(&mut Vec::new()))
}

fn stream(events: Events, restater: Restater, dialect: Dialect) -> Body {
    Body::from_stream(stream::unfold(
        Some((events, restater)),
        move |state| async move {
            let (mut events, mut restater) = state?;
            let mut restated = Vec::new();
            let rest = match events.next().await {
                Ok(Some(event)) => {
                    restater.take(&event, &mut restated);
                    Some((events, restater))
                }
                Ok(None) => {
                    restater.finish(&mut restated);
                    None
                }
                Err(error) => return Some((Ok(dialect.error_event(&error)), None)),
            };
            let text: String = restated.iter().map(|event| dialect.frame(event)).collect();
            Some((Ok::<_, Infallible>(Bytes::from(text)), rest))
        },
    ))
}
