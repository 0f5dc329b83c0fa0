//! What there is to say of a batch, before it runs or after. None of it quotes a row, but for the first error.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::counts::BatchCounts;
use super::job::BatchJob;
use super::pace::Forecast;
use super::report::Score;
use super::resume::Progress;
use crate::error::Error;
use crate::types::Workload;

pub(crate) const RESUME_HINT: &str =
    "run the same command again, and it resumes; --for carries on across walltimes";

/// How a batch stands.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BatchSummary {
    /// Of its requests. A table has one for each row, question, model and sample.
    #[serde(with = "super::counts::AllCounts")]
    pub counts: BatchCounts,
    /// What each of those is to its user: `lines`, `rows` or `answers`.
    pub unit: String,
    /// An estimate for the prompts within the limit, at four bytes each.
    pub prompt_tokens: u64,
    /// The same for the longest prompt.
    pub longest_tokens: u64,
    /// Where that is, such as `row 7`.
    pub longest: String,
    /// What the requests that have no result would take, those beyond the limit too.
    pub forecast: Option<Forecast>,
    /// How the prompts could be made cheaper. Only a preview looks for that.
    pub advice: Option<String>,
    /// Of a table that has been written.
    pub scores: Vec<Score>,
    /// Where each result goes as it comes.
    pub results: PathBuf,
    /// Why the first request that has failed in this run did so.
    pub first_error: Option<String>,
    pub(crate) needs: BatchNeeds,
}

/// What a batch asks of an endpoint that is started for it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct BatchNeeds {
    pub workload: Workload,
    /// The models that have requests left, in the order in which they were named.
    pub models: Vec<String>,
}

impl BatchSummary {
    pub(super) fn of(job: &BatchJob, progress: &Progress) -> Self {
        let unit = match job.input.input_table().map(|table| table.items_in_row()) {
            None => "lines",
            Some(1) => "rows",
            Some(_) => "answers",
        };
        let has_work = |name: &&String| progress.missing.get(*name).is_some_and(|count| *count > 0);
        let models = job
            .models
            .iter()
            .map(|model| &model.name)
            .filter(has_work)
            .cloned()
            .collect();
        Self {
            counts: progress.counts,
            unit: unit.into(),
            prompt_tokens: job.survey.prompt_tokens,
            longest_tokens: job.survey.longest_tokens,
            longest: job.survey.workload.longest.clone(),
            forecast: progress
                .spent
                .forecast(job.survey.all.saturating_sub(progress.counts.done())),
            results: job.results.clone(),
            needs: BatchNeeds {
                workload: job.survey.workload.clone(),
                models,
            },
            ..Self::default()
        }
    }

    pub(crate) fn unfinished(&self, reason: &str) -> Error {
        let BatchCounts { total, .. } = self.counts;
        let missing = total.saturating_sub(self.counts.done());
        Error::new(format!("{missing} of {total} {} have no result", self.unit))
            .because(reason)
            .with_hint(RESUME_HINT)
    }

    /// Whether every request within the limit has a result.
    pub fn is_complete(&self) -> bool {
        self.counts.done() >= self.counts.total
    }
}
