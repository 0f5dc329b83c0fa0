//! What is known in advance of the requests that an endpoint will get, if it is started for one batch.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::text::counted;

pub(crate) const TOO_LONG_HINT: &str = "give a larger --context if the model was made for more; or for a table, --too-long cut or split";
/// An estimate of a prompt's tokens is not too high by this factor.
const ESTIMATE_MARGIN: u32 = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Workload {
    pub has_labels: bool,
    /// Whether some labels are for a picture or a recording.
    pub labels_media: bool,
    /// Whether every request has a picture that it cannot do without.
    pub needs_sight: bool,
    /// Whether long rows are to be cut or split, for which the engine must count their tokens.
    pub counts_tokens: bool,
    /// A context that certainly holds each request with its answer. `None` if an answer has no limit.
    pub sufficient_context: Option<u32>,
    /// How many prompts there are of each estimated length in tokens. The lengths are rounded down, by up to an eighth.
    pub lengths: BTreeMap<u32, u64>,
    /// Such as `row 7`.
    pub longest: String,
}

impl Workload {
    pub fn count_prompt(&mut self, tokens: u32) {
        let dropped_bits = tokens.max(1).ilog2().saturating_sub(3);
        *self
            .lengths
            .entry(tokens >> dropped_bits << dropped_bits)
            .or_default() += 1;
    }

    /// `None` if every prompt seems to fit, or is to be cut until it does.
    pub fn too_long_warning(&self, model: &str, context: u32) -> Option<String> {
        let count: u64 = self.lengths.range(context..).map(|(_, count)| count).sum();
        (count > 0 && !self.counts_tokens).then(|| {
            format!(
                "by an estimate, {} will be too long for the {context} tokens of {model}, above all {}: {TOO_LONG_HINT}",
                counted(count, "prompt"),
                self.longest
            )
        })
    }

    /// Whether no prompt can fit, however far off the estimates are.
    pub fn is_all_beyond(&self, context: u32) -> bool {
        let shortest = self.lengths.keys().next();
        !self.counts_tokens && shortest.is_some_and(|tokens| tokens / ESTIMATE_MARGIN > context)
    }
}
