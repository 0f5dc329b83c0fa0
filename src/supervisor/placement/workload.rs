//! Fitting a model to the one batch that its endpoint is for.

use super::{Candidate, Placer};
use crate::engine::fit::Fit;
use crate::error::{Error, Result};
use crate::store::FileKind;
use crate::types::TOO_LONG_HINT;

impl Placer<'_> {
    /// A context that holds every request of the batch, and is smaller than the usual one, so that more slots fit.
    pub(super) fn context_for_workload(&self, candidate: &Candidate) -> Option<u32> {
        let sufficient = self.desired.workload.as_ref()?.sufficient_context?;
        let outline = candidate.outline.as_ref()?;
        let adds_to_prompts =
            outline.count(FileKind::System) + outline.count(FileKind::Messages) > 0;
        let sizing = candidate.sizing()?;
        (sizing.may_grow() && !adds_to_prompts && sufficient < sizing.least_context())
            .then_some(sufficient)
    }

    /// Warns of the prompts that the model will have no room for, and refuses a batch that has no others.
    pub(super) fn check_workload_fits(&self, candidate: &Candidate, fit: Fit) -> Result<()> {
        let Some(workload) = &self.desired.workload else {
            return Ok(());
        };
        let trained = candidate.shape().and_then(|shape| shape.trained_context);
        let context = trained.filter(|_| fit.may_grow).unwrap_or(fit.context);
        let name = &candidate.model.name;
        if workload.is_all_beyond(context) {
            return Err(Error::usage(format!(
                "every prompt is longer than the context of {name}, {context} tokens"
            ))
            .with_hint(TOO_LONG_HINT));
        }
        if let Some(warning) = workload.too_long_warning(name, context) {
            self.warn(warning);
        }
        Ok(())
    }
}
