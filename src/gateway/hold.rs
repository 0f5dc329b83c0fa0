//! Keeping a silent stream open. Node's `fetch` gives up after 300 s without headers, and as long without a byte.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use http_body::Frame;
use tokio::time::{Instant, Sleep};

use super::call::error_of;
use super::failures::broken;
use super::sse::Dialect;
use crate::openai::{self, ApiError};

/// Until then a failure can still have its own status, which tells clients whether to try again.
const MAX_WITHOUT_HEADERS: Duration = Duration::from_secs(240);
const CHECK_GAP: Duration = Duration::from_secs(15);

pub(super) async fn stream(dialect: Dialect, mut answer: BoxFuture<'static, Response>) -> Response {
    let keep_alive = |body| Body::new(KeptAlive::new(body, dialect));
    match tokio::time::timeout(MAX_WITHOUT_HEADERS, &mut answer).await {
        Ok(response) if openai::is_stream(response.headers()) => response.map(keep_alive),
        // OpenAI reports this error within the stream, and only there does Codex take it for a sign to compact.
        Ok(response) if dialect == Dialect::Responses && is_too_long(&response) => {
            let events = events_of(response, dialect).await;
            ([(CONTENT_TYPE, dialect.content_type())], events).into_response()
        }
        Ok(response) => response,
        Err(_) => {
            let events = stream::once(async move { events_of(answer.await, dialect).await });
            let body = keep_alive(Body::from_stream(events.flat_map(Body::into_data_stream)));
            ([(CONTENT_TYPE, dialect.content_type())], body).into_response()
        }
    }
}

fn is_too_long(response: &Response) -> bool {
    let error = response.extensions().get::<ApiError>();
    error.is_some_and(|error| error.code() == openai::TOO_LONG)
}

/// The client has had its 200, so any other answer becomes an event that makes it raise.
pub(super) async fn events_of(response: Response, dialect: Dialect) -> Body {
    let error = if !response.status().is_success() {
        error_of(response).await
    } else if openai::has_content_type(response.headers(), "application/json") {
        broken("the engine did not stream its answer")
    } else {
        return response.into_body();
    };
    dialect.error_event(&error).into()
}

/// A body of whole events, between which it puts something that clients skip.
struct KeptAlive {
    body: Body,
    dialect: Dialect,
    check: Pin<Box<Sleep>>,
    has_begun: bool,
    was_silent: bool,
}

impl KeptAlive {
    fn new(body: Body, dialect: Dialect) -> Self {
        Self {
            body,
            dialect,
            check: Box::pin(tokio::time::sleep(CHECK_GAP)),
            has_begun: false,
            was_silent: true,
        }
    }
}

impl http_body::Body for KeptAlive {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        while let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(context) {
            // That is all that comes of a tool call, while it is being held back.
            if matches!(&frame, Some(Ok(frame)) if frame.data_ref().is_some_and(Bytes::is_empty)) {
                continue;
            }
            self.has_begun = true;
            self.was_silent = false;
            return Poll::Ready(frame);
        }
        loop {
            ready!(self.check.as_mut().poll(context));
            self.check.as_mut().reset(Instant::now() + CHECK_GAP);
            if std::mem::replace(&mut self.was_silent, true) {
                return Poll::Ready(Some(Ok(Frame::data(self.dialect.filler(self.has_begun)))));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    async fn after(seconds: u64, dialect: Dialect, response: Response) -> (u16, u64, String) {
        let began = Instant::now();
        let late = async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            response
        };
        let (head, body) = stream(dialect, Box::pin(late)).await.into_parts();
        let waited = began.elapsed().as_secs();
        let text = String::from_utf8(body.collect().await.unwrap().to_bytes().into());
        (head.status.as_u16(), waited, text.unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn a_held_stream_gets_its_headers_at_four_minutes_and_still_raises() {
        let failure = || broken("no GPU").into_response();
        let (status, waited, _) = after(239, Dialect::Chat, failure()).await;
        assert_eq!((status, waited), (502, 239));

        let (status, waited, text) = after(280, Dialect::Chat, failure()).await;
        assert_eq!((status, waited), (200, 240));
        assert!(
            text.starts_with(":\n\n:\n\ndata: {\"error\":{\"message\":\"no GPU"),
            "{text}"
        );

        let line = ([(CONTENT_TYPE, "application/x-ndjson")], "{}\n").into_response();
        assert_eq!(after(280, Dialect::Ollama, line).await.2, "  {}\n");
    }

    #[tokio::test(start_paused = true)]
    async fn a_stream_gets_events_while_a_long_tool_call_is_held_back() {
        for (dialect, event) in [
            (Dialect::Responses, "event: keepalive\n"),
            (Dialect::Messages, "event: ping\n"),
        ] {
            let held_back = stream::iter(0..100).then(async |second| {
                tokio::time::sleep(Duration::from_secs(1)).await;
                Ok::<_, axum::Error>(if second == 0 { "data: {}\n\n" } else { "" })
            });
            let response = (
                [(CONTENT_TYPE, "text/event-stream")],
                Body::from_stream(held_back),
            );
            let (_, _, text) = after(0, dialect, response.into_response()).await;
            assert_eq!(text.matches(event).count(), 5, "{text}");
        }
    }
}
