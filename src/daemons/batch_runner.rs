//! Running an unattended batch beside its endpoint's supervisor, and saving its progress for whoever comes to look.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::batch::OpenBatch;
use crate::config::Home;
use crate::control::{BatchDir, BatchProgress, keeping_data_private};
use crate::error::{Context, Hint, Result};
use crate::supervisor::{Assignment, Handle};

const SAVE_EVERY: Duration = Duration::from_secs(2);

pub(super) struct BatchRunner {
    dir: BatchDir,
    batch: OpenBatch,
    stays_in_place: bool,
}

impl BatchRunner {
    /// Also returns the endpoint that the batch needs.
    pub fn open(home: &Home, name: &str) -> Result<(Self, Assignment)> {
        let dir = BatchDir::of(home, name)?;
        let order = dir
            .order()?
            .context("the batch has vanished")
            .hint("run the command again")?;
        let batch = order.batch(&dir.path)?;
        let mut opened = OpenBatch::open(&batch, order.models()?, &drop);
        if order.stays_in_place {
            opened = keeping_data_private(&batch, opened);
        }
        Ok((
            Self {
                dir,
                batch: opened?,
                stays_in_place: order.stays_in_place,
            },
            order.assignment,
        ))
    }

    /// Gets the results, and then stops the endpoint.
    pub async fn run(mut self, supervisor: &Handle) {
        let saved_at = Cell::new(Instant::now());
        let save = |counts| {
            if saved_at.get().elapsed() >= SAVE_EVERY {
                saved_at.set(Instant::now());
                self.dir.save_progress(&BatchProgress {
                    counts,
                    outcome: None,
                });
            }
        };
        self.dir.save_progress(&BatchProgress {
            counts: self.batch.counts(),
            outcome: None,
        });
        let ran = supervisor.run_batch(&mut self.batch, save).await;
        let outcome = if self.stays_in_place {
            // The GPUs do not wait for the table.
            supervisor.stop();
            keeping_data_private(&self.batch.batch, ran.and(self.batch.finish()))
        } else {
            self.batch.sync().and(ran)
        };
        let counts = self.batch.counts();
        // Whoever learns of the end may open the results at once.
        drop(self.batch);
        self.dir.save_progress(&BatchProgress {
            counts,
            outcome: Some(outcome),
        });
        supervisor.stop();
    }
}
