//! An unattended batch from this machine: sending it to the login node, and fetching its results.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use super::protocol::{Request, Session, lost};
use super::runner::{Holding, Order, Progress};
use crate::api::batch::{Batch, OpenBatch, RESUME_HINT};
use crate::api::client::Client;
use crate::api::spec::Spec;
use crate::batch::output::{Counts, Job, Output};
use crate::batch::questions::Portable;
use crate::config::{PoolSpec, Supervision};
use crate::error::{Context, Error, Hint, Result};
use crate::os::draft::Draft;
use crate::os::files;
use crate::os::readers::Readers;
use crate::scheduler::Target;
use crate::store::Digest;
use crate::supervisor::{Assignment, Pointer, Snapshot};
use crate::types::options::Options;
use crate::types::status::Event;

const FETCH_HINT: &str =
    "they stay on the login node: check this folder's free space, and run the command again";

/// How far one call has taken an unattended batch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unattended {
    /// It has been sent, and runs by itself. The same call later waits for it, and fetches its results.
    Sent {
        /// The name of its endpoint.
        endpoint: String,
    },
    /// Every line's result is now on this machine.
    Fetched,
}

/// One batch's place on the login node.
struct RemoteBatch {
    client: Client,
    pool: PoolSpec,
    name: String,
}

/// Files keep their names there, since those give their formats.
fn named_there(folder: &str, path: &Path) -> String {
    format!("{folder}/{}", files::name(path))
}

impl OpenBatch {
    /// Gets the missing results from an endpoint of its own, whose supervisor runs on the target's login node.
    ///
    /// # Errors
    ///
    /// If it cannot be sent or fetched, or has ended before its last line. Whatever results it had are then fetched.
    pub async fn run_unattended(
        &mut self,
        client: &Client,
        spec: &Spec,
        progress: impl Fn(Counts),
    ) -> Result<Unattended> {
        let resolved = spec.resolve_unattended_batch(&client.home, &self.batch.output)?;
        let (assignment, pool) = resolved.moved_to_login_node(Supervision::UnattendedBatch)?;
        let mut there = RemoteBatch {
            client: client.clone(),
            pool: pool.unwrap_or(PoolSpec {
                target: Target::LOCAL,
                options: Options::default(),
            }),
            name: assignment.name().into(),
        };
        there.client.prompter = client.prompter_for(spec);
        let outcome = self.send_or_fetch(&there, assignment, progress).await;
        // An empty output would look like a batch that has finished.
        if self.counts().done() == 0 {
            self.remove_empty_results();
        }
        outcome
    }

    fn order(&self, assignment: &Assignment) -> Result<Order> {
        let Batch { limit, model, .. } = self.batch.clone();
        let questions = self.batch.questions.clone().map(Portable);
        let models: Vec<_> = self
            .models()
            .iter()
            .map(|model| [&model.name, &model.source])
            .collect();
        let files = [self.job.watch.digest, self.job.digest_of_answers()?];
        Ok(Order {
            fingerprint: Digest::of(json!([files, models, questions, limit, model]).to_string())
                .hex(),
            input: named_there("in", &self.batch.input),
            output: named_there("out", &self.batch.output),
            limit,
            model,
            questions,
            assignment: assignment.clone(),
            is_retry: self.batch.retry_failed,
        })
    }

    fn results_there(&self) -> String {
        named_there("out", self.results_path())
    }

    fn is_complete(&self) -> bool {
        self.counts().done() >= self.counts().total
    }

    async fn send_or_fetch(
        &mut self,
        there: &RemoteBatch,
        assignment: Assignment,
        progress: impl Fn(Counts),
    ) -> Result<Unattended> {
        match there
            .ask(Request::HasBatch(self.order(&assignment)?.into()))
            .await?
        {
            Holding::Nothing => {}
            Holding::Other => self.salvage(there).await?,
            Holding::Same { is_retry } => {
                self.fetch(there, progress).await?;
                // The failures of a retry are new, and stay.
                self.reopen(self.batch.retry_failed && !is_retry)?;
            }
        }
        if self.is_complete() {
            return Ok(Unattended::Fetched);
        }
        let order = self.order(&assignment)?;
        there.put(&self.batch.input, &order.input).await?;
        there
            .put(self.results_path(), &self.results_there())
            .await?;
        self.job.watch.check()?;
        there.start(order).await?;
        there.client.note_sent(&self.batch.output, &there.name)?;
        Ok(Unattended::Sent {
            endpoint: there.name.clone(),
        })
    }

    /// Keeps the results of a batch that has ended if they still answer the input, as after rows were added to it.
    async fn salvage(&mut self, there: &RemoteBatch) -> Result<()> {
        let job = |results: &Path| Job {
            results: results.into(),
            retry_failed: false,
            ..self.job.clone()
        };
        let has_more = |draft: &Draft| {
            Output::resume(&job(draft.path()), self.lines)
                .is_ok_and(|theirs| theirs.counts.done() >= self.counts().done())
        };
        let fetched = there
            .get(&self.results_there(), self.results_path(), self.job.readers)
            .await;
        match fetched.ok().filter(has_more) {
            Some(draft) => self.adopt(there, draft, self.batch.retry_failed).await,
            None => {
                there.client.note_fetched(&self.batch.output);
                there
                    .ask(Request::SetBatchAside {
                        name: there.name.clone(),
                    })
                    .await
            }
        }
    }

    async fn adopt(
        &mut self,
        there: &RemoteBatch,
        results: Draft,
        retry_failed: bool,
    ) -> Result<()> {
        let unwritable = format!("cannot write {}", self.results_path().display());
        results.persist().context(unwritable).hint(FETCH_HINT)?;
        self.reopen(retry_failed)?;
        there.client.note_fetched(&self.batch.output);
        if let Err(error) = there
            .ask::<()>(Request::RemoveBatch {
                name: there.name.clone(),
            })
            .await
        {
            there.client.tell(Event::Warning(format!("{error:#}")));
        }
        Ok(())
    }

    /// Waits for the batch to end. It is an error if any line is then left without a result.
    async fn fetch(&mut self, there: &RemoteBatch, progress: impl Fn(Counts)) -> Result<()> {
        let last = there.follow(progress).await?;
        let readers = self.batch.readers().and(self.results_path());
        let results = there
            .get(&self.results_there(), self.results_path(), readers)
            .await?;
        self.adopt(there, results, false).await?;
        if self.is_complete() {
            return Ok(());
        }
        let detail = last
            .endpoint
            .map(|endpoint| endpoint.status.detail)
            .unwrap_or_default();
        Err(match last.outcome {
            Some(Err(error)) => error.or_hint(RESUME_HINT),
            _ => self.unfinished(&detail),
        })
    }
}

impl RemoteBatch {
    async fn session(&self, request: Request) -> Result<Session> {
        self.client.session_at(&self.pool, &request).await
    }

    async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.session(request)
            .await?
            .answer(|event| self.client.tell(event))
            .await
    }

    async fn put(&self, path: &Path, file: &str) -> Result<()> {
        let unreadable = format!("cannot read {}", path.display());
        let source = tokio::fs::File::open(path).await.context(&unreadable)?;
        let length = source.metadata().await.context(&unreadable)?.len();
        let mut session = self
            .session(Request::PutBatchFile {
                name: self.name.clone(),
                file: file.into(),
                length,
            })
            .await?;
        let mut contents = BufReader::with_capacity(1 << 20, source.take(length));
        if tokio::io::copy_buf(&mut contents, &mut session.stream)
            .await
            .map_err(lost)?
            < length
        {
            return Err(
                Error::new(format!("{} changed while it was sent", path.display()))
                    .with_hint("run the command again"),
            );
        }
        session.answer(drop).await
    }

    /// Returns the file, ready to replace the one at `path`.
    async fn get(&self, file: &str, path: &Path, readers: Readers) -> Result<Draft> {
        let mut session = self
            .session(Request::GetBatchFile {
                name: self.name.clone(),
                file: file.into(),
            })
            .await?;
        let length: u64 = session.answer(drop).await?;
        let fetch = async {
            let draft = Draft::for_target(path, readers)?;
            let mut target = tokio::fs::File::from_std(draft.file.try_clone()?);
            if tokio::io::copy_buf(&mut session.stream.take(length), &mut target).await? < length {
                return Err(std::io::ErrorKind::UnexpectedEof.into());
            }
            target.flush().await.map(|()| draft)
        };
        fetch
            .await
            .context(format!("cannot fetch the results into {}", path.display()))
            .hint(FETCH_HINT)
    }

    async fn start(&self, order: Order) -> Result<()> {
        let mut pointer = None;
        if let Assignment::Serve { desired, .. } = &order.assignment
            && self.pool.target.ssh_host().is_some()
        {
            pointer = Some(
                self.client
                    .point_at(&self.pool, Snapshot::of_new(desired))
                    .await?,
            );
        }
        let mut session = self.session(Request::StartBatch(order.into())).await?;
        pointer.iter().try_for_each(Pointer::save)?;
        match session.answer(|event| self.client.tell(event)).await {
            Ok(snapshot) => {
                self.note(Some(snapshot));
                Ok(())
            }
            Err(error) if session.is_broken => Err(error),
            Err(error) => {
                let last = self
                    .ask(Request::Snapshot {
                        name: Some(self.name.clone()),
                    })
                    .await;
                match last {
                    Ok(snapshot) => self.note(Some(snapshot)),
                    Err(_) => Pointer::forget(&self.client.home, &self.name),
                }
                Err(error)
            }
        }
    }

    async fn follow(&self, show: impl Fn(Counts)) -> Result<Progress> {
        let mut session = self
            .session(Request::FollowBatch {
                name: self.name.clone(),
            })
            .await?;
        let mut last = Progress::default();
        while let Some(progress) = session
            .next_part::<Progress>(|event| self.client.tell(event))
            .await?
        {
            if progress.counts().total > 0 {
                show(progress.counts());
            }
            last = progress;
        }
        self.note(last.endpoint.clone());
        Ok(last)
    }

    fn note(&self, snapshot: Option<Snapshot>) {
        if let (Ok(Some(mut pointer)), Some(snapshot)) = (self.client.pointer(&self.name), snapshot)
        {
            pointer.update(snapshot);
        }
    }
}
