//! Telling an engine that works, or is only busy, from one that has hung or has lost its GPU.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::counter::Counter;
use super::ranks::Observer;
use super::setup::Setup;
use crate::engine::fit::Shortage;
use crate::engine::{DevicePlacement, EngineClient};
use crate::error::Error;
use crate::types::ReplicaSpec;
use crate::types::units::Span;

/// llama.cpp notices that a client has left only after a second without other business.
const MIN_PROBE_GAP: Duration = Duration::from_millis(1200);
const MAX_PROBE_GAP: Duration = Duration::from_secs(10);

/// An engine that can take requests.
pub(super) struct Ready {
    pub setup: Arc<Setup>,
    pub client: EngineClient,
    pub in_flight: Counter,
    /// Counts the pieces of responses that have come from it.
    pub pieces: AtomicU64,
    /// Counts the requests that have reached it.
    pub requests: AtomicU64,
    /// Set when it has failed a request, until it is known to be alive.
    pub is_in_doubt: AtomicBool,
}

pub(super) enum HealthFailure {
    /// Another try may go better.
    Passing(Error),
    Lasting(Error),
    /// Another try may go better with less, and else this stands.
    TooLarge(Shortage, Box<HealthFailure>),
}

impl Ready {
    pub fn new(setup: Arc<Setup>, client: EngineClient) -> Self {
        Self {
            setup,
            client,
            in_flight: Counter::default(),
            pieces: 0.into(),
            requests: 0.into(),
            is_in_doubt: false.into(),
        }
    }

    /// A server can outlive its model by seconds, and fail every request meanwhile. One that is slow to say is alive.
    pub async fn check_alive(&self) -> bool {
        let placement = timeout(MIN_PROBE_GAP, self.setup.server.placement(&self.client)).await;
        let is_dead = matches!(placement, Ok(Err(_) | Ok(DevicePlacement::Unloaded)));
        self.is_in_doubt.store(is_dead, Relaxed);
        !is_dead
    }
}

/// Refuses a model that is not where it was asked to be, or returns a warning if that is allowed.
pub(super) fn judge(
    spec: &ReplicaSpec,
    placement: DevicePlacement,
) -> Result<Option<String>, HealthFailure> {
    if let DevicePlacement::Trespassing(reason) = placement {
        let error =
            Error::new("the model has spread onto GPUs that are not its own").because(reason);
        return Err(HealthFailure::Lasting(error.with_hint(
            "use a build for CUDA or ROCm; or name its GPUs, with --env GGML_VK_VISIBLE_DEVICES=N",
        )));
    }
    let (DevicePlacement::Cpu(reason) | DevicePlacement::Spilled(reason)) = &placement else {
        if placement == DevicePlacement::Unloaded {
            return Err(HealthFailure::Passing(Error::new(
                "the engine has lost the model",
            )));
        }
        return Ok(None);
    };
    if spec.gpus.is_empty() {
        return Ok(None);
    }
    if spec.allow_cpu {
        return Ok(Some(format!("serving from the CPU: {reason}")));
    }
    let error = Error::new("the model did not land wholly on the GPU").because(reason);
    let refusal = HealthFailure::Lasting(error.with_hint(
        "use an engine built for this node's GPUs, more --gpus or less --context; or serve anyway with --allow-cpu",
    ));
    if matches!(placement, DevicePlacement::Spilled(_)) {
        return Err(HealthFailure::TooLarge(Shortage::Slots, refusal.into()));
    }
    Err(refusal)
}

fn probe_gap(spec: &ReplicaSpec) -> Duration {
    (spec.stall / 4).clamp(MIN_PROBE_GAP, MAX_PROBE_GAP)
}

/// An idle Go or Python runtime uses a little CPU too, so it takes a twentieth of a core on each node to count.
fn least_cpu_ticks(spec: &ReplicaSpec) -> u64 {
    probe_gap(spec).as_millis() as u64 / 200 * u64::from(spec.nodes)
}

fn stalled(spec: &ReplicaSpec) -> Error {
    Error::new(format!(
        "the engine made no progress for {}",
        Span(spec.stall)
    ))
    .with_hint("if it is only slow, raise --stall")
}

/// Returns if the ranks of an engine that is loading all wait, as they do for one that never comes.
pub(super) async fn watch_rendezvous(spec: &ReplicaSpec, ranks: &Observer) -> Error {
    let mut alive_at = Instant::now();
    let mut ticks = 0;
    while alive_at.elapsed() < spec.stall {
        sleep(probe_gap(spec)).await;
        let before = std::mem::replace(&mut ticks, ranks.cpu_ticks().unwrap_or(0));
        if ticks.abs_diff(before) >= least_cpu_ticks(spec) {
            alive_at = Instant::now();
        }
    }
    stalled(spec).with_hint(
        "check that the nodes can reach each other on the profile's `interface`; if it is only slow, raise --stall",
    )
}

/// Busy is not dead: an engine with work shows life by its output or its steps, and only an idle one by answering.
pub(super) async fn watch(
    spec: &ReplicaSpec,
    ready: &Ready,
    ranks: &Observer,
) -> Result<Infallible, HealthFailure> {
    let engine = &ready.setup.server;
    let gap = probe_gap(spec);
    let least_effort = if engine.counts_steps() {
        1
    } else {
        least_cpu_ticks(spec)
    };
    let mut alive_at = Instant::now();
    let mut pieces = 0;
    let mut effort: Option<u64> = None;
    loop {
        sleep(gap).await;
        let placement = timeout(gap, engine.placement(&ready.client))
            .await
            .ok()
            .and_then(Result::ok);
        if let Some(placement) = placement.clone() {
            judge(spec, placement)?;
        }
        let pieces_before = std::mem::replace(&mut pieces, ready.pieces.load(Relaxed));
        let flowed = pieces != pieces_before;
        let alive = if flowed || ready.in_flight.get() == 0 {
            effort = None;
            flowed || placement.is_some()
        } else {
            let now = if engine.counts_steps() {
                let time_left = spec.stall.saturating_sub(alive_at.elapsed()).max(gap);
                timeout(time_left, engine.steps(&ready.client))
                    .await
                    .ok()
                    .flatten()
            } else {
                ranks.cpu_ticks()
            };
            let before = std::mem::replace(&mut effort, now);
            now.is_some_and(|now| before.is_none_or(|before| now.abs_diff(before) >= least_effort))
        };
        if alive {
            alive_at = Instant::now();
        } else if alive_at.elapsed() >= spec.stall {
            return Err(HealthFailure::Passing(stalled(spec)));
        }
    }
}
