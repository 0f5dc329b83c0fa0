//! Pushing a file of requests through an endpoint: for `llmjob batch`, and behind OpenAI's Batch API.

mod about;
mod answers;
pub(crate) mod api;
pub(crate) mod assemble;
mod earlier;
pub(crate) mod input;
pub(crate) mod input_table;
mod mistakes;
mod origin;
pub(crate) mod output;
mod packing;
mod properties;
mod providers;
pub(crate) mod questions;
mod store;
mod template;
pub(crate) mod watch;

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{HeaderMap, StatusCode};

use self::answers::Verdict;
use self::input::{Item, Items};
pub(crate) use self::origin::Origin;
use self::output::{Counts, Job, Output};
pub(crate) use self::store::BatchStore;
use crate::error::{Error, Result};
use crate::openai::{self, ApiError, SHOULD_RETRY_HEADER};
use crate::translate::INVALID_ANSWER;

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

/// A model, as far as it can be told from others before it is loaded.
#[derive(Clone, Debug)]
pub(crate) struct Model {
    pub name: String,
    /// Where its weights come from.
    pub source: String,
    /// Itself with each of its adapters, which clients ask for as they do for other models.
    pub adapters: Vec<Model>,
}

impl Model {
    /// Itself, and then each of those.
    pub fn with_adapters(mut self) -> impl Iterator<Item = Self> {
        let adapters = std::mem::take(&mut self.adapters);
        std::iter::once(self).chain(adapters)
    }
}

/// The model that a line is for.
pub(crate) fn model_of<'a>(served: &'a [Model], item: &Item) -> Result<&'a Model> {
    let name = item.model();
    let hint = match name {
        Some(_) => "correct the name, or serve a model under it, as ALIAS=MODEL",
        None => "give --model NAME, or a `model` in each request",
    };
    openai::find_model(served, |model| &model.name, name.as_deref())
        .map_err(|error| Error::new(error.message()).with_hint(hint))
}

/// An endpoint's whole answer to one line.
#[derive(Clone)]
pub(crate) struct Answer {
    pub status: StatusCode,
    pub body: Bytes,
    pub origin: Origin,

    /// Set if asking again may go better: the least time to wait first.
    retry_after: Option<Duration>,
}

impl Answer {
    pub fn new(status: StatusCode, headers: &HeaderMap, body: Bytes) -> Self {
        let is_passing = matches!(status.as_u16(), 408 | 429 | 500 | 502..)
            && headers
                .get(SHOULD_RETRY_HEADER)
                .is_none_or(|advice| advice != "false")
            // The model has done its work, and would mostly do the same again.
            && openai::last_value(&body, "\"code\"").is_none_or(|code| code != INVALID_ANSWER);
        let asked = headers
            .get(http::header::RETRY_AFTER)
            .and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        let retry_after = is_passing.then(|| Duration::from_secs(asked.unwrap_or(0)));
        Self {
            status,
            body,
            origin: Origin::from_headers(headers).unwrap_or_default(),
            retry_after,
        }
    }

    /// Those that were written, or else those that were embedded.
    fn tokens(&self) -> u64 {
        let count = |key| openai::last_value(&self.body, key)?.as_u64();
        let keys = [
            "\"completion_tokens\"",
            "\"output_tokens\"",
            "\"prompt_tokens\"",
        ];
        keys.into_iter().find_map(count).unwrap_or(0)
    }

    fn tie_to(&mut self, item: &Item, model: &Model) {
        self.origin.version = earlier::VERSION.into();
        self.origin.request = Some(item.request_id());
        self.origin.model = Some(model.name.clone());
        self.origin.max_tokens = item.max_tokens();
        self.origin
            .source
            .get_or_insert_with(|| model.source.clone());
    }
}

/// Where a batch's requests go.
pub(crate) trait Server {
    /// `None` if the endpoint has ended, which leaves the line without a result.
    fn answer(&self, url: &str, body: Bytes) -> impl Future<Output = Option<Answer>> + Send;

    fn served_models(&self) -> Vec<Model>;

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
async fn ask(server: &impl Server, items: Vec<Item>, bytes: usize, model: &Model) -> GroupOutcome {
    let mut together = None;
    let asked: Vec<_> = items.iter().filter(|item| item.refusal.is_none()).collect();
    if let [first, _, ..] = &asked[..] {
        let answer = ask_patiently(server, &first.url, packing::pack(&asked)).await;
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
            ask_patiently(server, &item.url, item.body.to_bytes()).await
        };
        if let Some(answer) = &mut answer {
            answer.tie_to(&item, model);
        }
        answers.push((item.custom_id, answer));
    }
    GroupOutcome { bytes, answers }
}

async fn ask_patiently(server: &impl Server, url: &str, body: Bytes) -> Option<Answer> {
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
async fn await_digest(server: &impl Server, model: &str) -> Option<String> {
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
    job: &Job,
    output: &mut Output,
    server: &impl Server,
    report: impl Fn(Counts),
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
    output: &Output,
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
    job: &Job,
    output: &mut Output,
    server: &impl Server,
    custom_id: &str,
    mut answer: Answer,
) -> Result<()> {
    let name = answer.origin.model.clone().unwrap_or_default();
    let is_expected =
        |model: &Model| model.name == name && Some(&model.source) == answer.origin.source.as_ref();
    if !job.models.iter().any(is_expected) {
        let source = answer.origin.source.unwrap_or_default();
        return Err(Error::new(format!(
            "{name} has become another model, {source}, while the batch ran"
        ))
        .with_hint(
            "serve the first model again, and the same command resumes; or name another output",
        ));
    }
    let mut verdict = Verdict::Whole { tokens: 0 };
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
