//! Where a batch's requests go.

use std::time::Duration;

use bytes::Bytes;

use super::answer::Answer;
use super::model::BatchModel;
use crate::openai::Sequence;
use crate::types::status::{BatchStatus, Status};

/// The pauses after a passing error double, and add up to half a minute.
const ATTEMPTS: u32 = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(60);

pub(crate) trait AnswerSource: Sync {
    /// `None` if the endpoint has ended, which leaves the request without a result.
    fn answer(
        &self,
        url: &str,
        body: Bytes,
        sequence: Sequence,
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
    sequence: Sequence,
) -> Option<Answer> {
    let mut answer = source.answer(url, body.clone(), sequence).await;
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
        answer = source.answer(url, body.clone(), sequence).await;
    }
    answer
}
