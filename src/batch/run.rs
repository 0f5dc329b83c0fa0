//! Asking a batch's requests, as many at once as the endpoint can take, and filing each answer as it comes.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{HeaderMap, StatusCode};

use super::answer::Answer;
use super::input::Items;
use super::item::Item;
use super::model::{BatchModel, model_of};
use super::output::{BatchCounts, BatchJob, BatchOutput};
use super::packing;
use super::verdict::RowVerdict;
use crate::error::{Error, Result};
use crate::openai::ApiError;

/// Beyond the slots, so that the gateway's queue is never empty and can call for more replicas.
const SPARE_REQUESTS: usize = 16;
const MAX_REQUESTS: usize = 32_768;
/// No more lines are read while those under way hold this many bytes.
const MAX_BYTES: usize = 32 << 20;
/// The pauses after a passing error double, and add up to half a minute.
const ATTEMPTS: u32 = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(60);
const REPORT_EVERY: Duration = Duration::from_millis(500);
/// For the agent to hash a model's file.
const HASHING_TIMEOUT: Duration = Duration::from_secs(1800);

/// Where a batch's requests go.
pub(crate) trait AnswerSource {
    /// `None` if the endpoint has ended, which leaves the line without a result.
    fn answer(&self, url: &str, body: Bytes) -> impl Future<Output = Option<Answer>> + Send;

    fn served_models(&self) -> Vec<BatchModel>;

    /// How many requests its engines work on at once, as far as is known now.
    fn slots(&self) -> usize;

    /// What the endpoint has spent.
    fn gpu_hours(&self) -> f64;

    /// The digest of a model's weights, once it is known.
    fn digest(&self, model: &str) -> Option<String>;
}

/// What came of some items that were asked together.
struct GroupOutcome {
    /// The size of their requests.
    bytes: usize,
    /// Each one's id and last answer. An item lacks its answer if the endpoint has ended.
    answers: Vec<(String, Option<Answer>)>,
}

/// Several items go in one request. If that is refused, each is asked alone, so that only those at fault fail.
async fn ask(
    server: &impl AnswerSource,
    items: Vec<Item>,
    bytes: usize,
    model: &BatchModel,
) -> GroupOutcome {
    let mut together = None;
    let asked: Vec<_> = items.iter().filter(|item| item.refusal.is_none()).collect();
    if let [first, _, ..] = &asked[..] {
        let answer = ask_with_retries(server, &first.url, packing::pack(&asked)).await;
        together = answer.and_then(|answer| packing::unpack(&answer, asked.len()));
    }
    let mut together = together.into_iter().flatten();
    let mut answers = Vec::new();
    for item in items {
        let mut answer = if let Some(refusal) = item.refusal {
            let body = ApiError::invalid(refusal).to_json().to_string();
            Some(Answer::new(
                StatusCode::BAD_REQUEST,
                &HeaderMap::new(),
                body.into(),
            ))
        } else if let Some(answer) = together.next() {
            Some(answer)
        } else {
            ask_with_retries(server, &item.url, item.body.to_bytes()).await
        };
        if let Some(answer) = &mut answer {
            answer.tie_to(&item, model);
        }
        answers.push((item.custom_id, answer));
    }
    GroupOutcome { bytes, answers }
}

async fn ask_with_retries(server: &impl AnswerSource, url: &str, body: Bytes) -> Option<Answer> {
    let mut answer = server.answer(url, body.clone()).await;
    for attempt in 1..ATTEMPTS {
        let Some(least) = answer.as_ref().and_then(|answer| answer.retry_after) else {
            break;
        };
        // Lines that failed together should not come back together.
        let jitter = Duration::from_millis(u64::from(getrandom::u32().unwrap_or(0) % 250));
        tokio::time::sleep(
            (FIRST_PAUSE * (1 << (attempt - 1)))
                .max(least)
                .min(MAX_PAUSE)
                + jitter,
        )
        .await;
        answer = server.answer(url, body.clone()).await;
    }
    answer
}

/// The user's own files are hashed only once they serve, so an answer may have to wait for that.
async fn await_digest(server: &impl AnswerSource, model: &str) -> Option<String> {
    let started = tokio::time::Instant::now();
    loop {
        let digest = server.digest(model);
        if digest.is_some() || started.elapsed() > HASHING_TIMEOUT || server.slots() == 0 {
            return digest;
        }
        tokio::time::sleep(REPORT_EVERY / 5).await;
    }
}

/// Gets a result for each line of the input that has none in `output`. Returns whether every line now has one.
pub(crate) async fn run(
    job: &BatchJob,
    output: &mut BatchOutput,
    server: &impl AnswerSource,
    report: impl Fn(BatchCounts),
) -> Result<bool> {
    let mut items = Items::open(&job.input)?.take(output.counts.total as usize);
    let embeds_rows = job
        .input
        .input_table()
        .is_some_and(|input_table| input_table.embeds());
    let at_once = if embeds_rows {
        packing::TEXTS_AT_ONCE
    } else {
        1
    };
    let mut under_way = FuturesUnordered::new();
    let mut bytes_under_way = 0;
    let mut window = SPARE_REQUESTS;
    let mut is_served = true;
    // Once the input has changed, no more of it is asked, and what is under way is still filed.
    let mut input_state = Ok(());
    let mut ticks = tokio::time::interval(REPORT_EVERY);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        while is_served
            && input_state.is_ok()
            && under_way.len() < window
            && bytes_under_way < MAX_BYTES
        {
            let group = next_unanswered(&mut items, output, at_once).await;
            input_state = job.watch.check();
            if input_state.is_err() {
                break;
            }
            let mut group = group?;
            let Some(first) = group.first() else { break };
            let model = model_of(&job.models, first)?;
            // Some APIs repeat the request's model in their answer.
            for item in &mut group {
                item.fall_back_on(&model.name);
            }
            let bytes = group.iter().map(|item| item.body.size()).sum();
            bytes_under_way += bytes;
            under_way.push(ask(server, group, bytes, model));
        }
        tokio::select! {
            outcome = under_way.next() => {
                let Some(GroupOutcome { bytes, answers }) = outcome else { break };
                bytes_under_way -= bytes;
                for (custom_id, answer) in answers {
                    match answer {
                        Some(answer) => file_answer(job, output, server, &custom_id, answer).await?,
                        None => is_served = false,
                    }
                }
            }
            _ = ticks.tick() => {
                window = (server.slots() * 2 + SPARE_REQUESTS).min(MAX_REQUESTS);
                output.check_undisturbed()?;
                output.counts.gpu_seconds = (server.gpu_hours() * 3600.0) as u64;
                report(output.counts);
            }
        }
    }
    report(output.counts);
    input_state.map(|()| is_served)
}

async fn next_unanswered(
    items: &mut impl Iterator<Item = Result<Item>>,
    output: &BatchOutput,
    count: usize,
) -> Result<Vec<Item>> {
    let mut group = Vec::new();
    while group.len() < count
        && let Some(item) = items.next().transpose()?
    {
        if output.earlier.has(&item.custom_id) {
            // Clients may be waiting on this thread while a long run is skipped.
            tokio::task::coop::consume_budget().await;
        } else {
            group.push(item);
        }
    }
    Ok(group)
}

async fn file_answer(
    job: &BatchJob,
    output: &mut BatchOutput,
    server: &impl AnswerSource,
    custom_id: &str,
    mut answer: Answer,
) -> Result<()> {
    let name = answer.origin.model.clone().unwrap_or_default();
    let is_expected = |model: &BatchModel| {
        model.name == name && Some(&model.source) == answer.origin.source.as_ref()
    };
    if !job.models.iter().any(is_expected) {
        let source = answer.origin.source.unwrap_or_default();
        return Err(Error::new(format!(
            "{name} has become another model, {source}, while the batch ran"
        ))
        .with_hint(
            "serve the first model again, and the same command resumes; or name another output",
        ));
    }
    let mut verdict = RowVerdict::Whole { tokens: 0 };
    if answer.status.is_success() {
        let is_last = output.counts.done() + 1 == output.counts.total;
        let wants_digest = is_last
            && answer.origin.default_sampling.is_some()
            && !output.earlier.has_digest(&name);
        if answer.origin.digest.is_none()
            && (wants_digest || output.earlier.needs_digest(&answer.origin))
        {
            answer.origin.digest = await_digest(server, &name).await;
        }
        if let Some(input_table) = job.input.input_table() {
            verdict = input_table.judge(&answer.body, input_table.max_tokens());
        }
    }
    output.counts.tokens = output.counts.tokens.saturating_add(answer.tokens());
    output.add(custom_id, &answer, &verdict)
}
