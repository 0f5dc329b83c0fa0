//! Getting the answers to one planned request.

use std::time::Duration;

use bytes::Bytes;

use super::answer::Answer;
use super::item::Item;
use super::packing;
use super::pieces::Cutter;
use super::schedule::Request;
use super::source::AnswerSource;
use crate::openai::{ApiError, Sequence};

/// The pauses after a passing error double, and add up to half a minute.
const ATTEMPTS: u32 = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(60);

/// Each item with its last answer, which it lacks if the endpoint has ended.
pub(super) type Answered = Vec<(Item, Option<Answer>)>;

/// Several items go in one request. If that is refused, each is asked alone, so that only those at fault fail.
pub(super) async fn ask(
    source: &impl AnswerSource,
    cutter: Option<&Cutter<'_>>,
    Request(items): Request,
    sequence: Sequence,
) -> Answered {
    let mut answered = Vec::new();
    let mut whole = Vec::new();
    for item in items {
        if let Some(refusal) = &item.refusal {
            let answer = Answer::refusal(&ApiError::invalid(refusal));
            answered.push((item, Some(answer)));
        } else if let Some(cutter) = cutter
            && let Some(answer) = Box::pin(cutter.ask_if_too_long(source, &item)).await
        {
            answered.push((item, answer));
        } else {
            whole.push(item);
        }
    }

    let mut together = None;
    if let [first, _, ..] = &whole[..] {
        let answer = with_retries(source, &first.url, packing::pack(&whole), sequence).await;
        together = answer.and_then(|answer| packing::unpack(&answer, whole.len()));
    }
    let mut together = together.into_iter().flatten();
    for item in whole {
        let answer = match together.next() {
            Some(answer) => Some(answer),
            None => with_retries(source, &item.url, item.body.to_bytes(), sequence).await,
        };
        answered.push((item, answer));
    }
    answered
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
