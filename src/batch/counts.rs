//! How far a batch has come.

use serde::{Deserialize, Serialize};

/// How far a batch has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BatchCounts {
    /// Its requests: the lines of its input, or one for each row, question, model and sample of a table.
    pub total: u64,
    /// Those that have an answer.
    pub completed: u64,
    /// Those whose result is an error.
    pub failed: u64,
    /// Those among a table's answers that its own `max_tokens` has cut short.
    #[serde(skip)]
    pub cut: u64,
    /// The tokens that this run has had written, or has had embedded.
    #[serde(skip)]
    pub tokens: u64,
    /// The tokens that no engine had to compute in this run: they were cached, or an equal request had been answered.
    #[serde(skip)]
    pub tokens_saved: u64,
    /// What the endpoint has spent so far.
    #[serde(skip)]
    pub gpu_seconds: u64,
    /// At the rate of this run.
    #[serde(skip)]
    pub seconds_left: Option<u64>,
}

/// All of the counts, for another machine. By themselves they are written as in OpenAI's Batch API.
#[derive(Serialize, Deserialize)]
#[serde(remote = "BatchCounts")]
pub(crate) struct AllCounts {
    total: u64,
    completed: u64,
    failed: u64,
    #[serde(default)]
    cut: u64,
    #[serde(default)]
    tokens: u64,
    #[serde(default)]
    tokens_saved: u64,
    #[serde(default)]
    gpu_seconds: u64,
    #[serde(default)]
    seconds_left: Option<u64>,
}

impl BatchCounts {
    /// The lines that have a result of either kind.
    pub fn done(&self) -> u64 {
        self.completed + self.failed
    }
}
