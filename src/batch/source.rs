//! Where a batch's requests go.

use bytes::Bytes;

use super::answer::Answer;
use super::model::BatchModel;
use crate::openai::Sequence;
use crate::types::status::{BatchStatus, Status};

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
