//! A batch whose input has been checked, and how it judges the results that it finds.

use std::path::PathBuf;
use std::sync::Arc;

use sha2::{Digest as _, Sha256};

use super::earlier::{self, read_results};
use super::input;
use super::model::BatchModel;
use super::survey::Survey;
use super::verdict::{RowVerdict, body_of};
use super::watch::InputWatch;
use crate::error::Result;
use crate::os::readers::Readers;
use crate::store::Digest;

/// A batch's files, and the models that are to answer it.
#[derive(Clone)]
pub(crate) struct BatchJob {
    /// What an endpoint's status calls it.
    pub name: String,
    pub input: input::BatchInput,
    pub survey: Arc<Survey>,
    pub watch: Arc<InputWatch>,
    /// Who may read the results.
    pub readers: Readers,
    pub results: PathBuf,
    /// Where failures go, if not among the results.
    pub errors: Option<PathBuf>,
    pub models: Vec<BatchModel>,
    /// Whether to drop earlier failures, and ask their lines again.
    pub retry_failed: bool,
}

impl BatchJob {
    /// A table's answers are judged as they are read, since what counts as a failure is part of its questions.
    pub(super) fn judge(&self, line: &earlier::EarlierLine, json: &[u8]) -> RowVerdict {
        match (self.input.input_table(), line.has_failed()) {
            (_, true) => RowVerdict::Failed(String::new()),
            (None, false) => RowVerdict::Whole { tokens: 0 },
            (Some(input_table), false) => match body_of(json) {
                Ok(body) => input_table.judge(
                    &line.custom_id,
                    body.get().as_bytes(),
                    line.llmjob.max_tokens,
                ),
                Err(error) => RowVerdict::Failed(error.to_string()),
            },
        }
    }

    /// Whether an earlier result is to be dropped, and its line asked again.
    pub(super) fn retries(&self, line: &earlier::EarlierLine, verdict: &RowVerdict) -> bool {
        if !self.retry_failed || !self.survey.is_within_limit(&line.custom_id) {
            return false;
        }
        let has_new_limit = || {
            let limit = self
                .input
                .input_table()
                .and_then(|input_table| input_table.question_of(&line.custom_id)?.max_tokens());
            line.llmjob
                .max_tokens
                .is_some_and(|before| Some(before) != limit)
        };
        match verdict {
            RowVerdict::Whole { .. } => false,
            RowVerdict::Cut => has_new_limit(),
            RowVerdict::Failed(_) => true,
        }
    }

    /// Of the results that a retry would keep. It is the file's own digest if none has failed.
    pub fn digest_of_answers(&self) -> Result<Digest> {
        let mut hasher = Sha256::new();
        read_results(&self.results, |line, json| {
            if !matches!(self.judge(&line, json), RowVerdict::Failed(_)) {
                hasher.update(json);
                hasher.update(b"\n");
            }
            Ok(())
        })?;
        Ok(hasher.into())
    }
}
