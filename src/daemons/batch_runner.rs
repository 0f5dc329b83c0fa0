//! Running an unattended batch beside its endpoint's supervisor, and saving its progress for whoever comes to look.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::batch::{Batch, OpenBatch};
use crate::config::Home;
use crate::control::{BatchDir, BatchProgress};
use crate::error::{Context, Error, Hint, Result};
use crate::supervisor::{Assignment, Handle};

const SAVE_EVERY: Duration = Duration::from_secs(2);

pub(super) struct BatchRunner {
    dir: BatchDir,
    batch: OpenBatch,
}

impl BatchRunner {
    /// Also returns the endpoint that the batch needs.
    pub fn open(home: &Home, name: &str) -> Result<(Self, Assignment)> {
        let dir = BatchDir::of(home, name)?;
        let order = dir
            .order()?
            .context("the batch has vanished")
            .hint("run the command again")?;
        let Assignment::Serve { desired, .. } = &order.assignment else {
            return Err(Error::new("the batch names no models"));
        };
        let batch = Batch {
            limit: order.limit,
            model: order.model,
            questions: order.questions.map(|questions| questions.0),
            ..Batch::new(dir.path.join(order.input), dir.path.join(order.output))
        };
        let batch = OpenBatch::open(&batch, desired.models_for_batches(), &drop)?;
        Ok((Self { dir, batch }, order.assignment))
    }

    /// Gets the results, and then stops the endpoint.
    pub async fn run(mut self, supervisor: &Handle) {
        let saved_at = Cell::new(Instant::now());
        let save = |counts| {
            if saved_at.get().elapsed() >= SAVE_EVERY {
                saved_at.set(Instant::now());
                self.dir.save_progress(&BatchProgress::new(counts, None));
            }
        };
        self.dir
            .save_progress(&BatchProgress::new(self.batch.counts(), None));
        let ran = supervisor.run_batch(&mut self.batch, save).await;
        let outcome = self.batch.sync().and(ran);
        self.dir
            .save_progress(&BatchProgress::new(self.batch.counts(), Some(outcome)));
        supervisor.stop();
    }
}
