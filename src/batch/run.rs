//! Asking a batch's requests, as many at once as the endpoint can take, and filing each answer as it comes.

use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::answer::Answer;
use super::ask::Asker;
use super::counts::BatchCounts;
use super::feed::{self, Groups};
use super::item::Item;
use super::job::BatchJob;
use super::model::{BatchModel, model_of};
use super::output::BatchOutput;
use super::schedule::{Capacity, Dispatch, Group, Schedule};
use super::source::AnswerSource;
use super::verdict::RowVerdict;
use crate::error::{Error, Result};
use crate::types::status::{BatchStatus, JobStage};

const REPORT_EVERY: Duration = Duration::from_millis(500);
/// For the agent to hash a model's file.
const HASHING_TIMEOUT: Duration = Duration::from_secs(1800);

/// One model's requests, with those of its adapters.
struct Lane {
    model: String,
    /// `None` once it has given its last.
    groups: Option<Groups>,
    /// The next to be opened.
    waiting: Option<Group>,
    schedule: Schedule,
}

impl Lane {
    fn has_unsent(&self) -> bool {
        self.groups.is_some() || self.waiting.is_some() || self.schedule.has_unsent()
    }

    /// The next request that can be sent without waiting for an answer.
    fn poll_dispatch(&mut self, context: &mut TaskContext<'_>) -> Result<Option<Dispatch>> {
        if self.waiting.is_none()
            && let Some(groups) = &mut self.groups
        {
            match groups.poll_recv(context) {
                Poll::Ready(Some(group)) => self.waiting = Some(group?),
                Poll::Ready(None) => self.groups = None,
                Poll::Pending => return Ok(None),
            }
        }
        if self.waiting.is_none() {
            return Ok(self.schedule.share_out());
        }
        let next = self.waiting.take_if(|group| self.schedule.can_open(group));
        Ok(next.and_then(|group| self.schedule.open(group)))
    }
}

/// Waits for a request that can be sent, and gives its lane's position with it. `None` once all have been sent.
async fn next_dispatch(lanes: &mut [Lane]) -> Result<Option<(usize, Dispatch)>> {
    std::future::poll_fn(|context| {
        for (position, lane) in lanes.iter_mut().enumerate() {
            if let Some(dispatch) = lane.poll_dispatch(context)? {
                return Poll::Ready(Ok(Some((position, dispatch))));
            }
        }
        if lanes.iter().any(Lane::has_unsent) {
            Poll::Pending
        } else {
            Poll::Ready(Ok(None))
        }
    })
    .await
}

struct Runner<'a, S> {
    job: &'a BatchJob,
    output: &'a mut BatchOutput,
    source: &'a S,
    lanes: Vec<Lane>,
}

/// Gets a result for each request to these models that has none in `output`. Returns `false` if the endpoint ends first.
pub(crate) async fn run(
    job: &BatchJob,
    output: &mut BatchOutput,
    source: &impl AnswerSource,
    models: &[String],
    report: impl Fn(BatchCounts),
) -> Result<bool> {
    let mut lanes = Vec::new();
    for model in models {
        let groups = feed::start(job.clone(), output.earlier.answered_items(), model.clone())?;
        lanes.push(Lane {
            model: model.clone(),
            groups: Some(groups),
            waiting: None,
            schedule: Schedule::default(),
        });
    }
    let askers = Vec::from_iter(
        models
            .iter()
            .map(|model| Asker::new(source, model, job.input.input_table())),
    );
    let send = |lane: usize,
                Dispatch {
                    group,
                    request,
                    sequence,
                }| {
        let asking = askers[lane].ask(request, sequence);
        async move { (lane, group, asking.await) }
    };
    let mut runner = Runner {
        job,
        output,
        source,
        lanes,
    };
    let mut under_way = FuturesUnordered::new();
    // After an end of either kind nothing more is asked, and what is under way is still filed.
    let mut outcome = Ok(true);
    let mut is_sending = true;
    let mut ticks = tokio::time::interval(REPORT_EVERY);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    while is_sending || !under_way.is_empty() {
        tokio::select! {
            biased;
            _ = ticks.tick() => {
                runner.output.check_undisturbed()?;
                outcome = outcome.and_then(|is_served| job.watch.check().map(|()| is_served));
                runner.look_at_endpoint();
                runner.show(&report).await;
            }
            next = next_dispatch(&mut runner.lanes), if is_sending => match next {
                Ok(Some((lane, dispatch))) => under_way.push(send(lane, dispatch)),
                Ok(None) => is_sending = false,
                Err(error) => outcome = Err(error),
            },
            Some((lane, group, answered)) = under_way.next() => {
                if runner.lanes[lane].schedule.capacity.slots == 0 {
                    runner.look_at_endpoint();
                }
                for (item, answer) in answered {
                    match answer {
                        Some(answer) => runner.file(&item, answer).await?,
                        None => outcome = outcome.and(Ok(false)),
                    }
                }
                if outcome == Ok(true) {
                    under_way.extend(runner.lanes[lane].schedule.answered(group).into_iter().map(|next| send(lane, next)));
                }
            }
        }
        is_sending &= outcome == Ok(true);
    }
    runner.show(&report).await;
    outcome
}

impl<S: AnswerSource> Runner<'_, S> {
    fn look_at_endpoint(&mut self) {
        let status = self.source.status();
        for lane in &mut self.lanes {
            let model = status.models.iter().find(|model| model.name == lane.model);
            lane.schedule.capacity = model.map(Capacity::of).unwrap_or_default();
        }
        let slots: usize = self
            .lanes
            .iter()
            .map(|lane| lane.schedule.capacity.slots)
            .sum();
        let usable = self.source.usable_slots(slots);
        for capacity in self
            .lanes
            .iter_mut()
            .map(|lane| &mut lane.schedule.capacity)
        {
            capacity.slots = (capacity.slots * usable).div_ceil(slots.max(1));
        }
        let running = status
            .jobs
            .iter()
            .filter(|job| job.state == JobStage::Running);
        self.output
            .pace
            .note_endpoint(slots, running.map(|job| job.gpus).sum());
        self.output.progress.counts.gpu_seconds = (status.gpu_hours * 3600.0) as u64;
    }

    async fn show(&mut self, report: impl Fn(BatchCounts)) {
        let counts = &mut self.output.progress.counts;
        let left = counts.total.saturating_sub(counts.done());
        counts.seconds_left = self
            .output
            .pace
            .spent
            .forecast(left)
            .map(|forecast| forecast.seconds as u64);
        let counts = *counts;
        report(counts);
        let sending = self.lanes.iter().filter(|lane| lane.has_unsent());
        let status = BatchStatus {
            name: self.job.name.clone(),
            done: counts.completed,
            failed: counts.failed,
            left,
            seconds_left: counts.seconds_left,
            is_rate_steady: self.output.pace.is_steady(),
            tokens_saved: counts.tokens_saved,
            has_more_for: sending.map(|lane| lane.model.clone()).collect(),
        };
        self.source.show(status).await;
    }

    async fn file(&mut self, item: &Item, mut answer: Answer) -> Result<()> {
        let model = model_of(&self.job.models, item)?;
        answer.tie_to(item, model);
        if let Some(source) = answer
            .origin
            .source
            .as_ref()
            .filter(|source| **source != model.source)
        {
            return Err(Error::new(format!(
                "{} has become another model, {source}, while the batch ran",
                model.name
            ))
            .with_hint(
                "serve the first model again, and the same command resumes; or name another output",
            ));
        }
        if answer.status.is_success()
            && answer.origin.digest.is_none()
            && self.wants_digest(item, &answer, model)
        {
            answer.origin.digest = self.await_digest(model).await;
        }

        let counts = &mut self.output.progress.counts;
        counts.tokens = counts.tokens.saturating_add(answer.tokens());
        let of_copies = (answer
            .prompt_tokens()
            .saturating_add(answer.written_tokens()))
        .saturating_mul(item.copies.len() as u64);
        counts.tokens_saved = counts
            .tokens_saved
            .saturating_add(answer.cached_tokens())
            .saturating_add(of_copies);
        for custom_id in [&item.custom_id].into_iter().chain(&item.copies) {
            let verdict = match self.job.input.input_table() {
                Some(table) if answer.status.is_success() => {
                    table.judge(custom_id, &answer.body, None)
                }
                _ => RowVerdict::Whole { tokens: 0 },
            };
            answer.origin.time = Some(self.output.pace.note_result());
            self.output.add(custom_id, model, &answer, &verdict)?;
        }
        Ok(())
    }

    /// An answer needs its weights' digest to be compared with earlier ones, and a model's last one to record it.
    fn wants_digest(&self, item: &Item, answer: &Answer, model: &BatchModel) -> bool {
        let is_last =
            self.output.progress.missing.get(&model.base) == Some(&(1 + item.copies.len() as u64));
        let has_weights = answer.origin.default_sampling.is_some();
        (is_last && has_weights && !self.output.earlier.has_digest(&model.name))
            || self.output.earlier.needs_digest(&answer.origin)
    }

    /// The user's own files are hashed only once they serve, so an answer may have to wait for that.
    async fn await_digest(&self, model: &BatchModel) -> Option<String> {
        let started = tokio::time::Instant::now();
        loop {
            let status = self
                .source
                .status()
                .models
                .into_iter()
                .find(|known| known.name == model.base)?;
            if status.digest.is_some()
                || started.elapsed() > HASHING_TIMEOUT
                || status.replicas == 0
            {
                return status.digest;
            }
            tokio::time::sleep(REPORT_EVERY / 5).await;
        }
    }
}
