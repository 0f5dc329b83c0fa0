//! What the two machines tell each other of an unattended batch. The login node saves the first two as they are.

use serde::{Deserialize, Serialize};

use crate::batch::BatchCounts;
use crate::batch::questions::Portable;
use crate::error::Result;
use crate::supervisor::Assignment;

/// What is to be run. Its files are named from the batch's directory.
#[derive(Serialize, Deserialize)]
pub(crate) struct BatchOrder {
    pub assignment: Assignment,
    pub fingerprint: String,
    pub input: String,
    pub output: String,
    pub limit: Option<u64>,
    pub model: Option<String>,
    pub questions: Option<Portable>,
    /// Whether earlier failures were left out of the results that came with it.
    #[serde(default)]
    pub is_retry: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct BatchProgress {
    counts: BatchCounts,
    tokens: u64,
    gpu_seconds: u64,
    /// Set once the runner has finished.
    pub outcome: Option<Result<()>>,
}

/// What a login node has under a batch's name.
#[derive(Serialize, Deserialize)]
pub(crate) enum Holding {
    Nothing,
    Same {
        is_retry: bool,
    },
    /// A batch that has ended, with another input or other questions.
    Other,
}

impl BatchProgress {
    pub fn new(counts: BatchCounts, outcome: Option<Result<()>>) -> Self {
        Self {
            counts,
            tokens: counts.tokens,
            gpu_seconds: counts.gpu_seconds,
            outcome,
        }
    }

    pub fn counts(&self) -> BatchCounts {
        BatchCounts {
            tokens: self.tokens,
            gpu_seconds: self.gpu_seconds,
            ..self.counts
        }
    }
}
