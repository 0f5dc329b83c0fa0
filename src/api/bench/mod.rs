//! Measuring what an endpoint's models give on its own hardware, with more and more clients.

mod load;

use std::time::Duration;

use serde::Serialize;

use self::load::{BenchTarget, StepOutcome};
use super::client::Client;
use super::endpoint::Endpoint;
use crate::control::Credentials;
use crate::error::{Context, Error, Result};
use crate::os;
use crate::types::status::ASSUMED_SLOTS;
use crate::types::status::{JobStage, ModelStatus, Status};

const DEFAULT_STEP_TIME: Duration = Duration::from_secs(10);
const MAX_CLIENTS: u32 = 4096;

/// How to measure. The clients double from one, and each sends a new request as soon as its last is answered.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Bench {
    step_time: Option<Duration>,
    most_clients: Option<u32>,
}

/// What one model gave.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BenchReport {
    /// What clients ask for.
    pub model: String,
    /// As `--engine` names it.
    pub engine: Option<String>,
    /// As the engine gives it.
    pub engine_version: Option<String>,
    /// As the driver names it.
    pub gpu: Option<String>,
    /// The one that the requests went to.
    pub route: &'static str,
    /// From the fewest clients to the most.
    pub steps: Vec<BenchStep>,
}

/// What some number of clients got.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BenchStep {
    /// Requests under way at once.
    pub clients: u32,
    /// Those that were answered.
    pub requests: u64,
    /// Those that were not.
    pub errors: u64,
    /// From the first request to the last answer.
    pub seconds: f64,
    /// Those that the model wrote; or those that it read, if it writes none.
    pub tokens: u64,
    /// Over all the clients.
    pub tokens_per_second: f64,
    /// The median. `None` for a model that writes no text.
    pub first_token_seconds: Option<f64>,
    /// What 95 in 100 requests kept within.
    pub first_token_seconds_p95: Option<f64>,
    /// All that the endpoint held, whichever of its models they serve.
    pub gpus: u32,
    /// `None` without GPUs.
    pub gpu_hours_per_million_tokens: Option<f64>,
}

impl Bench {
    /// Steps of ten seconds, up to as many clients as the endpoint has slots.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long each step sends new requests. It then waits for those under way.
    pub fn step_time(self, time: Duration) -> Self {
        Self {
            step_time: Some(time),
            ..self
        }
    }

    /// The clients of the last step.
    pub fn most_clients(self, clients: u32) -> Self {
        Self {
            most_clients: Some(clients),
            ..self
        }
    }

    fn steps_for(&self, model: &ModelStatus) -> Vec<u32> {
        let slots = model
            .parallel
            .unwrap_or(ASSUMED_SLOTS as u32)
            .saturating_mul(model.replicas.max(1) as u32);
        let connections = os::spare_descriptors() as u32 / 2;
        let most = self
            .most_clients
            .unwrap_or(slots)
            .min(MAX_CLIENTS)
            .min(connections)
            .max(1);
        (0..)
            .map(|power| 1 << power)
            .take_while(|clients| *clients < most)
            .chain([most])
            .collect()
    }

    async fn run(
        &self,
        credentials: &Credentials,
        status: impl Fn() -> Status,
        progress: impl Fn(&str, &BenchStep),
    ) -> Result<Vec<BenchReport>> {
        let mut reports = Vec::new();
        for name in status().models.into_iter().map(|model| model.name) {
            let report = self.measure(&name, credentials, &status, &progress).await;
            reports.push(report.context(format!("cannot measure {name}"))?);
        }
        Ok(reports)
    }

    async fn measure(
        &self,
        name: &str,
        credentials: &Credentials,
        status: &impl Fn() -> Status,
        progress: &impl Fn(&str, &BenchStep),
    ) -> Result<BenchReport> {
        // Its first request also wakes an endpoint that is idle, which only then has slots to count.
        let target = BenchTarget::find(&status(), credentials, name).await?;
        let model = status()
            .models
            .into_iter()
            .find(|model| model.name == name)
            .unwrap_or_default();
        let mut steps = Vec::new();
        for clients in self.steps_for(&model) {
            let outcome = target
                .load(clients, self.step_time.unwrap_or(DEFAULT_STEP_TIME))
                .await;
            if let Some(error) = outcome.last_error.clone().filter(|_| outcome.requests == 0) {
                return Err(error.or_hint("`llmjob logs` has the engine's output"));
            }
            if outcome.tokens == 0 {
                return Err(Error::new("its engine counts no tokens")
                    .with_hint("a --command must report `usage`, as OpenAI's API does"));
            }
            let step = BenchStep::of(clients, outcome, gpus_held(&status()));
            progress(name, &step);
            steps.push(step);
        }
        Ok(BenchReport {
            model: model.name,
            engine: model.engine,
            engine_version: model.engine_version,
            gpu: status().jobs.into_iter().rev().find_map(|job| job.gpu),
            route: target.route(),
            steps,
        })
    }
}

fn gpus_held(status: &Status) -> u32 {
    status
        .jobs
        .iter()
        .filter(|job| job.state == JobStage::Running)
        .map(|job| job.gpus)
        .sum()
}

impl BenchStep {
    fn of(clients: u32, mut outcome: StepOutcome, gpus: u32) -> Self {
        outcome.first_tokens.sort();
        let percentile = |rank: usize| {
            let position = (outcome.first_tokens.len() * rank)
                .div_ceil(100)
                .checked_sub(1)?;
            outcome
                .first_tokens
                .get(position)
                .map(Duration::as_secs_f64)
        };
        let seconds = outcome.took.as_secs_f64();
        let tokens_per_second = outcome.tokens as f64 / seconds;
        Self {
            clients,
            requests: outcome.requests,
            errors: outcome.errors,
            seconds,
            tokens: outcome.tokens,
            tokens_per_second,
            first_token_seconds: percentile(50),
            first_token_seconds_p95: percentile(95),
            gpus,
            gpu_hours_per_million_tokens: (gpus > 0)
                .then(|| f64::from(gpus) * 1e6 / tokens_per_second / 3600.0),
        }
    }
}

impl Client {
    /// Measures each model of an endpoint in turn, and leaves it running. `progress` is told of each step.
    ///
    /// # Errors
    ///
    /// If the endpoint does not run, or answers none of a step's requests.
    pub async fn bench(
        &self,
        name: &str,
        bench: &Bench,
        progress: impl Fn(&str, &BenchStep),
    ) -> Result<Vec<BenchReport>> {
        let control = self.control(name)?;
        let credentials = control.contact()?.credentials;
        bench
            .run(&credentials, || control.saved_status(), progress)
            .await
    }
}

impl Endpoint {
    /// Waits until it is ready, and measures each of its models in turn. `progress` is told of each step.
    ///
    /// # Errors
    ///
    /// If it ends first, or answers none of a step's requests.
    pub async fn bench(
        &self,
        bench: &Bench,
        progress: impl Fn(&str, &BenchStep),
    ) -> Result<Vec<BenchReport>> {
        self.ready().await?;
        let credentials = self.credentials();
        tokio::select! {
            reports = bench.run(&credentials, || self.status(), progress) => reports,
            ended = self.wait() => {
                ended?;
                Err(Error::new("the endpoint ended before the last step").with_hint("ask for more --time, or a shorter --step-time"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steps_figures_follow_from_its_answers() {
        let first_tokens = (1..=20).rev().map(Duration::from_secs).collect();
        let outcome = StepOutcome {
            tokens: 1_000_000,
            took: Duration::from_secs(1800),
            first_tokens,
            ..StepOutcome::default()
        };
        let step = BenchStep::of(4, outcome, 2);
        assert_eq!(
            (step.first_token_seconds, step.first_token_seconds_p95),
            (Some(10.0), Some(19.0))
        );
        assert!((step.gpu_hours_per_million_tokens.unwrap() - 1.0).abs() < 1e-9);
    }

    #[test]
    fn the_clients_double_up_to_the_slots_of_all_replicas() {
        let model = ModelStatus {
            parallel: Some(6),
            replicas: 2,
            ..ModelStatus::default()
        };
        assert_eq!(Bench::new().steps_for(&model), [1, 2, 4, 8, 12]);
        assert_eq!(Bench::new().most_clients(1).steps_for(&model), [1]);
    }
}
