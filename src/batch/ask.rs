//! Getting the answers to one planned request.

use super::answer::Answer;
use super::cutter::Cutter;
use super::item::Item;
use super::packing;
use super::schedule::Request;
use super::source::{AnswerSource, with_retries};
use crate::openai::{ApiError, Sequence};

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
