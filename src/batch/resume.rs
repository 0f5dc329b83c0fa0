//! How far earlier runs have taken a batch. Nothing is written here.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::counts::BatchCounts;
use super::earlier::{Earlier, read_results};
use super::input;
use super::job::BatchJob;
use super::model::model_of;
use super::pace::Spent;
use crate::error::{Error, Result};

#[derive(Clone, Default)]
pub(crate) struct Progress {
    pub counts: BatchCounts,
    /// The requests within the limit that have no result, by the model whose replicas are to answer them.
    pub missing: BTreeMap<String, u64>,
    /// The number of the last item that is within the limit or has a result.
    pub last_item: u64,
    /// The results for files that have since changed or left their folder. They are kept, and not counted.
    pub former: u64,

    pub(super) spent: Spent,
}

pub(super) struct Resumption {
    pub earlier: Earlier,
    pub progress: Progress,
    /// The files that must be rewritten before more is added to them.
    pub untidy: Vec<PathBuf>,
}

impl Resumption {
    /// Refuses results that are not this job's.
    pub fn read(job: &BatchJob) -> Result<Self> {
        let mut this = Self {
            earlier: Earlier::default(),
            progress: Progress::default(),
            untidy: Vec::new(),
        };
        let mut retried = 0;
        for path in [&job.results]
            .into_iter()
            .chain(&job.errors)
            .filter(|path| path.is_file())
        {
            retried += this.read_file(job, path)?;
        }
        let failed = this.earlier.failed();
        this.progress.counts = BatchCounts {
            total: job.survey.asked,
            completed: this.earlier.len() - failed,
            failed,
            cut: this.earlier.cut(),
            ..BatchCounts::default()
        };
        this.progress.missing = job.survey.by_model.clone();
        this.progress.last_item = job.survey.asked;
        if this.earlier.len() + retried == 0 && this.progress.former > 1 {
            let problem = format!(
                "{} holds results only of other files",
                job.results.display()
            );
            return Err(Error::usage(problem)
                .with_hint("name another output file, or remove that one to start again"));
        }
        if this.earlier.len() > 0 {
            this.compare_with_input(job).map_err(|error| match job.input.input_table() {
                Some(_) => error.rehinted(format!(
                    "a study can gain rows at its end, questions, models and samples; after any other change, name another output, or remove {} to start again; a higher --max-tokens, or a row that failed and was mended, needs --retry-failed",
                    job.results.display()
                )),
                None => error,
            })?;
        }
        Ok(this)
    }

    /// Returns how many of its results are dropped, to be asked again.
    fn read_file(&mut self, job: &BatchJob, path: &Path) -> Result<u64> {
        let mut retried = 0;
        let is_tidy = read_results(path, |line, json| {
            let verdict = job.judge(&line, json);
            if job.retries(&line, &verdict) {
                retried += 1;
                return Ok(());
            }
            if job
                .input
                .input_table()
                .is_some_and(|table| table.is_of_former_file(&line.custom_id))
            {
                self.progress.former += 1;
                return Ok(());
            }
            if let Some(share) = line.llmjob.time {
                self.progress.spent.add(share);
            }
            self.earlier
                .record(line, job.input.input_table().is_some(), &verdict, path)
        })?;
        if retried > 0 || !is_tidy {
            self.untidy.push(path.into());
        }
        Ok(retried)
    }

    fn compare_with_input(&mut self, job: &BatchJob) -> Result<()> {
        let Self {
            earlier, progress, ..
        } = self;
        let results = job.results.display();
        let (mut number, mut known) = (0, 0);
        let mut asked_models = Vec::new();
        input::validate(&job.input, |item, _| {
            number += 1;
            let model = model_of(&job.models, item)?;
            if !asked_models.contains(&model.name.as_str()) {
                asked_models.push(&model.name);
            }
            if !earlier.check(item, model, &job.results)? {
                return Ok(());
            }
            known += 1;
            progress.last_item = progress.last_item.max(number);
            match progress
                .missing
                .get_mut(&model.base)
                .filter(|_| number <= job.survey.asked)
            {
                Some(missing) => *missing -= 1,
                None => progress.counts.total += 1,
            }
            Ok(())
        })?;
        // A result may have come to count as a failure.
        progress.counts.failed = earlier.failed();
        progress.counts.completed = earlier.len() - progress.counts.failed;
        if known == earlier.len() {
            return Ok(());
        }
        let problem = match earlier
            .model_names()
            .find(|name| !asked_models.contains(name))
        {
            Some(name) => format!(
                "{results} holds results from the model {name}, not {}",
                asked_models.join(" or ")
            ),
            None if job.input.input_table().is_some() => format!(
                "{results} holds results of another input, or of other questions or samples"
            ),
            None => format!("{results} holds results of another input"),
        };
        Err(Error::usage(problem).with_hint("name another output file"))
    }
}
