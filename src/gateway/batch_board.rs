//! What the owner's batches have said of their progress, from this process or from others.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::os::lock;
use crate::types::status::BatchStatus;

/// Where another process posts a [`BatchStatus`].
pub(crate) const BATCH_STATUS_ROUTE: &str = "/llmjob/batch";
/// A batch that has been silent for this long without finishing has been interrupted.
const SILENCE: Duration = Duration::from_secs(15);
const FINISHED_KEPT: usize = 5;

#[derive(Default)]
pub(crate) struct BatchBoard(Mutex<Vec<(BatchStatus, Instant)>>);

impl BatchBoard {
    pub fn post(&self, batch: BatchStatus) {
        let mut batches = lock(&self.0);
        match batches
            .iter_mut()
            .find(|(known, _)| known.name == batch.name)
        {
            Some(known) => *known = (batch, Instant::now()),
            None => batches.push((batch, Instant::now())),
        }
        let finished = Vec::from_iter((0..batches.len()).filter(|at| batches[*at].0.left == 0));
        if finished.len() > FINISHED_KEPT {
            batches.remove(finished[0]);
        }
    }

    /// Oldest first.
    pub fn current(&self) -> Vec<BatchStatus> {
        let mut batches = lock(&self.0);
        batches.retain(|(batch, posted_at)| batch.left == 0 || posted_at.elapsed() < SILENCE);
        batches.iter().map(|(batch, _)| batch.clone()).collect()
    }
}
