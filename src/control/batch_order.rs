//! What the two machines tell each other of an unattended batch. The login node saves the first two as they are.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::batch::AllCounts;
use crate::batch::{Batch, BatchCounts, BatchModel, Questions};
use crate::error::{Error, Result};
use crate::os::files;
use crate::supervisor::Assignment;

/// What is to be run. Its files are named from the batch's directory, from `~` or from the root.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BatchOrder {
    pub assignment: Assignment,
    pub fingerprint: String,
    pub input: String,
    #[serde(default)]
    pub more_inputs: Vec<String>,
    pub output: String,
    pub limit: Option<u64>,
    pub model: Option<String>,
    pub questions: Option<Questions>,
    /// Whether earlier failures were left out of the results that came with it.
    #[serde(default)]
    pub is_retry: bool,
    /// Whether its output is to be finished where it runs, and nothing that quotes its data may leave that machine.
    #[serde(default)]
    pub stays_in_place: bool,
}

impl BatchOrder {
    /// `dir` is the batch's directory.
    pub fn batch(&self, dir: &Path) -> Result<Batch> {
        Ok(Batch {
            more_inputs: self
                .more_inputs
                .iter()
                .map(|path| files::expand_home(path))
                .collect::<Result<_>>()?,
            limit: self.limit,
            model: self.model.clone(),
            questions: self.questions.clone(),
            ..Batch::new(
                dir.join(files::expand_home(&self.input)?),
                dir.join(files::expand_home(&self.output)?),
            )
        })
    }

    pub fn models(&self) -> Result<Vec<BatchModel>> {
        match &self.assignment {
            Assignment::Serve { desired, .. } => Ok(desired.models_for_batches()),
            _ => Err(Error::new("the batch names no models")),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct BatchProgress {
    #[serde(with = "AllCounts")]
    pub counts: BatchCounts,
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
