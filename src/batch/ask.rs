//! Getting the answers to one planned request.

use super::answer::Answer;
use super::attacher::Attacher;
use super::cutter::Cutter;
use super::input_table::InputTable;
use super::item::{Item, TRANSCRIPTIONS};
use super::packing;
use super::schedule::Request;
use super::source::{AnswerSource, Setback, post, refusal, with_retries};
use super::transcription::transcribe;
use crate::openai::Sequence;

/// Each item with its last answer, which it lacks if the endpoint has ended.
pub(super) type Answered = Vec<(Item, Option<Answer>)>;

/// Asks one model.
pub(super) struct Asker<'a, S> {
    source: &'a S,
    cutter: Option<Cutter<'a>>,
    attacher: Attacher,
}

impl<'a, S: AnswerSource> Asker<'a, S> {
    pub fn new(source: &'a S, model: &str, table: Option<&'a InputTable>) -> Self {
        Self {
            source,
            cutter: table.and_then(Cutter::new),
            attacher: Attacher::new(model),
        }
    }

    /// Several items go in one request. If that is refused, each is asked alone, so that only those at fault fail.
    pub async fn ask(&self, Request(items): Request, sequence: Sequence) -> Answered {
        let mut answered = Vec::new();
        let mut plain = Vec::new();
        for item in items {
            if item.refusal.is_none() && item.attachment.is_none() && self.cutter.is_none() {
                plain.push(item);
                continue;
            }
            match Box::pin(self.ask_unless_plain(&item, sequence)).await {
                Ok(None) => plain.push(item),
                Ok(answer) => answered.push((item, answer)),
                Err(setback) => answered.push((item, setback.map(|answer| *answer))),
            }
        }

        let mut together = None;
        if let [first, _, ..] = &plain[..] {
            let answer = with_retries(
                self.source,
                &first.url,
                packing::pack(&plain),
                sequence.to_headers(),
            )
            .await;
            together = answer.and_then(|answer| packing::unpack(&answer, plain.len()));
        }
        let mut together = together.into_iter().flatten();
        for item in plain {
            let answer = match together.next() {
                Some(answer) => Some(answer),
                None => {
                    with_retries(
                        self.source,
                        &item.url,
                        item.body_to_send().to_bytes(),
                        sequence.to_headers(),
                    )
                    .await
                }
            };
            answered.push((item, answer));
        }
        answered
    }

    /// `None` if the item is to be sent as it is.
    async fn ask_unless_plain(
        &self,
        item: &Item,
        sequence: Sequence,
    ) -> Result<Option<Answer>, Setback> {
        if let Some(reason) = &item.refusal {
            return Err(refusal(reason));
        }
        if let Some(recording) = item
            .attachment
            .as_ref()
            .filter(|_| item.url == TRANSCRIPTIONS)
        {
            return transcribe(self.source, item, recording).await.map(Some);
        }
        if let Some(chat) = self.attacher.attach(self.source, item).await? {
            let body = chat.to_bytes();
            drop(chat);
            return post(self.source, &item.url, body, sequence.to_headers())
                .await
                .map(Some);
        }
        match &self.cutter {
            Some(cutter) => cutter.ask_if_too_long(self.source, item).await,
            None => Ok(None),
        }
    }
}
