//! A batch whose files stay on the login node. It is checked, run and finished there, and only figures come back.

use std::path::Path;

use super::batch_dir::BatchDir;
use super::batch_order::{BatchOrder, Holding};
use super::batch_transfer::named_there;
use super::calls::{CheckBatch, FindBatch, RemoveBatch};
use super::handle::Control;
use super::this_machine::ThisMachine;
use crate::batch::{Batch, BatchCounts, BatchSummary, OpenBatch, RESUME_HINT};
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files};

/// How far one call has taken such a batch.
pub(crate) enum InPlaceOutcome {
    Sent,
    Ended {
        summary: Box<BatchSummary>,
        outcome: Result<()>,
    },
}

/// An error's causes and its hint may quote the data, so they are written beside the output and left out. Its first line
/// has only paths, numbers and the user's own words.
pub(crate) fn keeping_data_private<T>(batch: &Batch, outcome: Result<T>) -> Result<T> {
    let path = batch.output.with_added_extension("error.txt");
    let Err(error) = outcome else { return outcome };
    let text = format!(
        "error: {error:#}\nhint: {}\n",
        error.hint().unwrap_or_default()
    );
    let hint = match files::replace(&path, text.as_bytes(), files::PRIVATE) {
        Ok(()) => format!(
            "the details may quote the data, so they stay on {}, in {}",
            os::hostname(),
            path.display()
        ),
        Err(_) => format!(
            "check that the output's folder exists on {}, and has room",
            os::hostname()
        ),
    };
    Err(Error::new(&error).of_kind(error.kind()).with_hint(hint))
}

impl ThisMachine {
    /// Unless it is a preview, it also writes a table that has all its results.
    pub(super) async fn check_batch(&self, call: &CheckBatch) -> Result<BatchSummary> {
        let dir = BatchDir::of(&self.home, call.order.assignment.name())?;
        let batch = call
            .order
            .batch(&dir.path)?
            .retry_failed(call.order.is_retry);
        std::fs::metadata(&batch.input)
            .context(format!(
                "cannot read {} on {}",
                batch.input.display(),
                os::hostname()
            ))
            .hint(
                "check the input's path; one that does not start with / is taken from the home",
            )?;
        let (models, is_preview, machine) = (call.order.models()?, call.is_preview, self.clone());
        os::blocking(move || {
            let emit = |event| machine.emit(event);
            let summary = if is_preview {
                batch.preview(models, &emit)
            } else {
                OpenBatch::open(&batch, models, &emit)
                    .and_then(|open| open.finish().map(|()| open.summary()))
            };
            keeping_data_private(&batch, summary)
        })
        .await
    }
}

impl Control {
    /// Sends the input, if it is a file of this machine, and has it checked there.
    pub async fn check_in_place(
        &self,
        order: &mut BatchOrder,
        local_input: Option<&Path>,
        is_preview: bool,
    ) -> Result<BatchSummary> {
        if let Some(path) = local_input {
            order.input = named_there(if is_preview { "preview" } else { "in" }, path);
            self.put_batch_file(path, &order.input).await?;
        }
        self.call(CheckBatch {
            order: order.clone(),
            is_preview,
        })
        .await
    }

    /// Joins the batch if it has been started, and otherwise starts it. `fitted` gives its order once its needs are known.
    pub async fn run_in_place(
        &self,
        mut order: BatchOrder,
        local_input: Option<&Path>,
        fitted: impl Fn(&BatchSummary) -> Result<BatchOrder>,
        waits: bool,
        progress: impl Fn(BatchCounts),
    ) -> Result<InPlaceOutcome> {
        let holding = self.call(FindBatch(order.clone())).await?;
        if let Holding::Same { .. } = holding {
            order.input = local_input.map_or(order.input, |path| named_there("in", path));
        } else {
            let summary = self.check_in_place(&mut order, local_input, false).await?;
            if summary.is_complete() {
                self.call(RemoveBatch(self.name.clone())).await?;
                return Ok(InPlaceOutcome::Ended {
                    summary: summary.into(),
                    outcome: Ok(()),
                });
            }
            self.start_batch(BatchOrder {
                input: order.input.clone(),
                ..fitted(&summary)?
            })
            .await?;
            if !waits {
                return Ok(InPlaceOutcome::Sent);
            }
        }

        let (last, detail) = self.follow_batch(progress).await?;
        let summary = self
            .call(CheckBatch {
                order: BatchOrder {
                    is_retry: false,
                    ..order
                },
                is_preview: false,
            })
            .await;
        self.call(RemoveBatch(self.name.clone())).await?;
        let mut summary = summary?;
        summary.counts.tokens_saved = last.counts.tokens_saved;
        let outcome = match last.outcome {
            _ if summary.is_complete() => Ok(()),
            Some(Err(error)) => Err(error.or_hint(RESUME_HINT)),
            _ => Err(summary.unfinished(&detail)),
        };
        Ok(InPlaceOutcome::Ended {
            summary: summary.into(),
            outcome,
        })
    }
}
