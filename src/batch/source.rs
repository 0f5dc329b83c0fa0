//! Where a batch's requests go.

use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;

use super::answer::Answer;
use super::model::BatchModel;
use crate::openai::ApiError;
use crate::types::status::{BatchStatus, Status};

/// The pauses after a passing error double, and add up to half a minute.
const ATTEMPTS: u32 = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(60);

pub(crate) trait AnswerSource: Sync {
    /// The body is JSON unless the headers say otherwise. `None` if the endpoint has ended, which leaves the request without a result.
    fn answer(
        &self,
        url: &str,
        body: Bytes,
        headers: HeaderMap,
    ) -> impl Future<Output = Option<Answer>> + Send;

    fn served_models(&self) -> Vec<BatchModel>;

    fn status(&self) -> Status;

    /// The most slots that a batch can fill, of an endpoint that has this many.
    fn usable_slots(&self, slots: usize) -> usize {
        slots
    }

    /// Lets the endpoint show a batch's progress.
    fn show(&self, batch: BatchStatus) -> impl Future<Output = ()> + Send;
}

pub(super) async fn with_retries(
    source: &impl AnswerSource,
    url: &str,
    body: Bytes,
    headers: HeaderMap,
) -> Option<Answer> {
    let mut answer = source.answer(url, body.clone(), headers.clone()).await;
    for attempt in 1..ATTEMPTS {
        let Some(least) = answer.as_ref().and_then(|answer| answer.retry_after) else {
            break;
        };
        // Lines that failed together should not come back together.
        let jitter = Duration::from_millis(u64::from(getrandom::u32().unwrap_or(0) % 250));
        tokio::time::sleep(
            (FIRST_PAUSE * (1 << (attempt - 1)))
                .max(least)
                .min(MAX_PAUSE)
                + jitter,
        )
        .await;
        answer = source.answer(url, body.clone(), headers.clone()).await;
    }
    answer
}

/// What ends the work on an item that takes several requests: an error, or `None` for the endpoint's end.
pub(super) type Setback = Option<Box<Answer>>;

pub(super) fn refusal(message: &str) -> Setback {
    Some(Answer::refusal(&ApiError::invalid(message)).into())
}

pub(super) async fn post(
    source: &impl AnswerSource,
    url: &str,
    body: Bytes,
    headers: HeaderMap,
) -> Result<Answer, Setback> {
    match with_retries(source, url, body, headers).await {
        Some(answer) if answer.status.is_success() => Ok(answer),
        setback => Err(setback.map(Box::new)),
    }
}

pub(super) async fn post_json(
    source: &impl AnswerSource,
    url: &str,
    request: &serde_json::Value,
) -> Result<Answer, Setback> {
    post(source, url, request.to_string().into(), HeaderMap::new()).await
}
