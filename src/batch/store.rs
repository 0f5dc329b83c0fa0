//! The Batch API's files and batches. They are kept in the endpoint's folder, so a new supervisor carries on.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::counts::BatchCounts;
use super::input;
use super::job::BatchJob;
use super::output::BatchOutput;
use super::run::run;
use super::source::AnswerSource;
use super::survey::Survey;
use super::watch::{InputWatch, Stamp};
use crate::error::{Error, Hint, Result};
use crate::os::readers::Readers;
use crate::os::{self, files, lock};

const VERSION: u32 = 1;

/// OpenAI's file object.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredFile {
    pub id: String,
    pub bytes: u64,
    pub created_at: i64,
    pub filename: String,
    pub purpose: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Stage {
    Validating,
    InProgress,
    Cancelling,
    Cancelled,
    Completed,
    Failed,
}

/// OpenAI's batch object.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredBatch {
    pub id: String,
    pub endpoint: String,
    pub input_file_id: String,
    pub completion_window: String,
    pub metadata: Value,
    pub status: Stage,
    pub created_at: i64,
    pub request_counts: BatchCounts,
    pub output_file_id: Option<String>,
    pub error_file_id: Option<String>,
    pub errors: Value,
    /// `in_progress_at`, `completed_at` and the like.
    #[serde(flatten)]
    pub times: serde_json::Map<String, Value>,
}

impl StoredBatch {
    pub fn is_open(&self) -> bool {
        matches!(
            self.status,
            Stage::Validating | Stage::InProgress | Stage::Cancelling
        )
    }

    pub fn advance(&mut self, stage: Stage) {
        self.status = stage;
        self.times.insert(
            format!("{}_at", json!(stage).as_str().unwrap_or_default()),
            Timestamp::now().as_second().into(),
        );
    }
}

#[derive(Serialize, Deserialize)]
struct Saved<T> {
    version: u32,
    object: T,
}

pub(crate) struct BatchStore {
    folder: PathBuf,
    /// Oldest first.
    batches: Mutex<Vec<StoredBatch>>,
    changes: watch::Sender<()>,
}

impl BatchStore {
    pub fn open(folder: PathBuf) -> Result<Arc<Self>> {
        let store = Self {
            folder,
            batches: Mutex::default(),
            changes: watch::Sender::default(),
        };
        let mut batches: Vec<StoredBatch> = store
            .load("batch_")
            .hint("if that file is damaged, remove it")?;
        batches.sort_by(|a, b| a.id.cmp(&b.id));
        *lock(&store.batches) = batches;
        Ok(store.into())
    }

    /// An id that sorts by age.
    pub(super) fn new_id(&self, prefix: &str) -> Result<String> {
        files::private_folder(&self.folder)?;
        Ok(format!(
            "{prefix}{:012x}{}",
            Timestamp::now().as_millisecond(),
            os::random_hex(6)?
        ))
    }

    /// Where a file's contents are.
    pub(super) fn contents(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.jsonl"))
    }

    fn load<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<T>> {
        let paths = files::entries(&self.folder).into_iter().filter(|path| {
            files::name(path).starts_with(prefix) && files::name(path).ends_with(".json")
        });
        paths
            .filter_map(|path| files::read_versioned(&path, VERSION).transpose())
            .map(|saved| saved.map(|saved: Saved<T>| saved.object))
            .collect()
    }

    fn save(&self, id: &str, object: &impl Serialize) -> Result<()> {
        files::write_json(
            &self.folder.join(format!("{id}.json")),
            &Saved {
                version: VERSION,
                object,
            },
            files::PRIVATE,
        )
    }

    pub(super) fn files(&self) -> Result<Vec<StoredFile>> {
        self.load("file-")
    }

    /// Lists a file whose contents have been written.
    pub(super) fn add_file(
        &self,
        id: String,
        filename: String,
        purpose: String,
    ) -> Result<StoredFile> {
        let bytes = std::fs::metadata(self.contents(&id)).map_or(0, |file| file.len());
        let file = StoredFile {
            id,
            bytes,
            created_at: Timestamp::now().as_second(),
            filename,
            purpose,
        };
        self.save(&file.id, &file).map(|()| file)
    }

    pub(super) fn remove_file(&self, id: &str) {
        for path in [self.folder.join(format!("{id}.json")), self.contents(id)] {
            std::fs::remove_file(path).ok();
        }
    }

    pub(super) fn batches(&self) -> Vec<StoredBatch> {
        lock(&self.batches).clone()
    }

    pub(super) fn add_batch(&self, batch: StoredBatch) -> Result<()> {
        self.save(&batch.id, &batch)?;
        lock(&self.batches).push(batch);
        self.changes.send_replace(());
        Ok(())
    }

    /// Changes a batch. It is saved if its status changes; its counts can be had again from its results.
    pub(super) fn update(
        &self,
        id: &str,
        change: impl FnOnce(&mut StoredBatch),
    ) -> Result<Option<StoredBatch>> {
        let mut batches = lock(&self.batches);
        let Some(batch) = batches.iter_mut().find(|batch| batch.id == id) else {
            return Ok(None);
        };
        let before = batch.status;
        change(batch);
        if batch.status != before {
            self.changes.send_replace(());
            self.save(id, batch)?;
        }
        Ok(Some(batch.clone()))
    }

    /// Works through the batches in order, until the endpoint ends.
    pub async fn work(self: Arc<Self>, server: impl AnswerSource) {
        let mut changes = self.changes.subscribe();
        loop {
            let Some(batch) = self.batches().into_iter().find(StoredBatch::is_open) else {
                changes.changed().await.ok();
                continue;
            };
            let cancelled = changes.wait_for(|()| {
                lock(&self.batches)
                    .iter()
                    .any(|one| one.id == batch.id && one.status == Stage::Cancelling)
            });
            let outcome = tokio::select! {
                biased;
                _ = cancelled => Ok(Stage::Cancelled),
                finished = self.process(&batch, &server) => match finished {
                    Ok(false) => return,
                    finished => finished.map(|_| Stage::Completed),
                },
            };
            self.close(&batch.id, outcome).ok();
        }
    }

    fn result_ids(batch: &str) -> [String; 2] {
        ["output", "errors"]
            .map(|kind| format!("file-{}-{kind}", batch.trim_start_matches("batch_")))
    }

    async fn process(&self, batch: &StoredBatch, server: &impl AnswerSource) -> Result<bool> {
        let [results, errors] = Self::result_ids(&batch.id).map(|id| self.contents(&id));
        let path = self.contents(&batch.input_file_id);
        let (name, endpoint, models) = (
            batch.id.clone(),
            batch.endpoint.clone(),
            server.served_models(),
        );
        let (job, mut output) = os::blocking(move || {
            let watch = InputWatch::start(vec![Stamp::of(&path)])?.into();
            let input = input::BatchInput::lines(&path);
            let survey = Survey::of(&input, &models, None, |item| {
                if item.url != endpoint {
                    return Err(Error::new(format!(
                        "its url is not the batch's endpoint, {endpoint}"
                    )));
                }
                Ok(())
            })?;
            let job = BatchJob {
                name,
                input,
                survey: survey.into(),
                readers: Readers::of([path.as_path()]),
                watch,
                results,
                errors: Some(errors),
                models,
                retry_failed: false,
            };
            let output = BatchOutput::resume(&job)?;
            Ok((job, output))
        })
        .await?;
        self.update(&batch.id, |batch| {
            if batch.status == Stage::Validating {
                batch.advance(Stage::InProgress);
            }
        })?;
        let report = |counts| {
            self.update(&batch.id, |batch| batch.request_counts = counts)
                .ok();
        };
        let models = Vec::from_iter(job.survey.by_model.keys().cloned());
        let is_finished = run(&job, &mut output, server, &models, report).await?;
        os::blocking(move || output.finish()).await?;
        Ok(is_finished)
    }

    /// Lists whatever results there are, also of a batch that was cancelled or failed.
    pub(super) fn close(&self, id: &str, outcome: Result<Stage>) -> Result<Option<StoredBatch>> {
        let [results, errors] = Self::result_ids(id).map(|file| {
            let written =
                std::fs::metadata(self.contents(&file)).is_ok_and(|contents| contents.len() > 0);
            written.then(|| {
                self.add_file(file.clone(), format!("{file}.jsonl"), "batch_output".into())
                    .ok()
                    .map(|_| file)
            })?
        });
        self.update(id, |batch| {
            batch.output_file_id = results;
            batch.error_file_id = errors;
            batch.advance(*outcome.as_ref().unwrap_or(&Stage::Failed));
            if let Err(error) = outcome {
                let message = format!("{error:#}").replace(&format!("{}/", self.folder.display()), "");
                batch.errors = json!({ "object": "list", "data": [{ "code": "invalid_request", "message": message }] });
            }
        })
    }
}
