//! One engine's life: start it, prove it, watch it, and start it again.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout};

use super::Agent;
use super::outfit::{self, Outfit};
use crate::engine::process::{Running, Wiring};
use crate::engine::{Client, Placement, gpus};
use crate::error::{Context, Error, Result};
use crate::link::messages::{EngineOrder, EngineState, Isolation, Serving};
use crate::os::{self, lock, process};
use crate::spec::units::{Size, Span};
use crate::store::upkeep::LEASE_RENEWAL;
use crate::store::{Digest, Progress};
use crate::tally::Tally;

/// Runs in a row that fail before any request has reached them, before the GPUs are given up. An engine that has
/// proved itself and then fails on a request is not at fault: the gateway finds the request, and fails that.
const MOST_FAILURES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A run this long was a success, even if nobody used it.
const STEADY: Duration = Duration::from_secs(600);
const LOAD_PATIENCE: Duration = Duration::from_secs(3600);
/// llama.cpp notices that a client has left only after a second without other business.
const SHORTEST_PROBE_GAP: Duration = Duration::from_millis(1200);
const LONGEST_PROBE_GAP: Duration = Duration::from_secs(10);
const TAIL_LINES: usize = 12;

pub(super) struct Replica {
    index: usize,
    folder: PathBuf,
    ready: Mutex<Option<Arc<Ready>>>,
    digest: OnceCell<Option<Digest>>,
}

/// An engine that can take requests.
pub(super) struct Ready {
    pub outfit: Arc<Outfit>,
    pub client: Client,
    pub in_flight: Tally,
    /// Counts the pieces of responses that have come from it.
    pub pulse: AtomicU64,
    /// Counts the requests that have reached it.
    pub requests: AtomicU64,
    /// Set when it has failed a request, until it is known to be alive.
    pub is_in_doubt: AtomicBool,
}

impl Ready {
    /// A server can outlive its model by seconds, and fail every request meanwhile. One that is slow to say is alive.
    pub async fn check_alive(&self) -> bool {
        let placement = timeout(SHORTEST_PROBE_GAP, self.outfit.engine.placement(&self.client)).await;
        let is_dead = matches!(placement, Ok(Err(_) | Ok(Placement::Unloaded)));
        self.is_in_doubt.store(is_dead, Relaxed);
        !is_dead
    }
}

enum Failure {
    /// Another try may go better.
    Passing(Error),
    Lasting(Error),
}

impl Replica {
    pub fn new(index: usize, folder: PathBuf) -> Self {
        Self { index, folder, ready: Mutex::default(), digest: OnceCell::new() }
    }

    pub fn ready(&self) -> Option<Arc<Ready>> {
        lock(&self.ready).clone()
    }

    fn order<'a>(&self, agent: &'a Agent) -> &'a EngineOrder {
        &agent.orders.work.engines[self.index]
    }

    fn announce(&self, agent: &Agent, state: EngineState) {
        agent.report.send_modify(|report| report.engines[self.index] = state);
    }

    /// Returns when the agent stops, or the engine is given up.
    pub async fn run(&self, agent: &Agent) -> Result<()> {
        let order = self.order(agent);
        let report = |Progress { what, bytes }| {
            let share = bytes.map(|(done, all)| format!(", {}% of {}", done * 100 / all.max(1), Size(all).rounded()));
            self.announce(agent, EngineState::Loading { detail: what + &share.unwrap_or_default() });
        };
        let gathered = agent.stopping.run_until_cancelled(outfit::gather(agent, order, &self.folder, &report)).await;
        let Some(outfit) = gathered.transpose()?.map(Arc::new) else { return Ok(()) };
        let keep_lease = async {
            loop {
                outfit.lease.iter().for_each(|lease| lease.renew());
                sleep(LEASE_RENEWAL).await;
            }
        };
        tokio::select! {
            outcome = self.keep_running(agent, &outfit) => outcome.context(format!("cannot serve {}", order.model.name)),
            never = keep_lease => never,
        }
    }

    async fn keep_running(&self, agent: &Agent, outfit: &Arc<Outfit>) -> Result<()> {
        let (mut failures, mut detail) = (0, format!("starting {}", outfit.serving.engine));
        loop {
            self.announce(agent, EngineState::Loading { detail });
            let started = Instant::now();
            let (failure, was_used) = self.run_once(agent, outfit).await?;
            let error = match failure {
                None => return Ok(()),
                Some(Failure::Lasting(error)) => return Err(error),
                Some(Failure::Passing(error)) => error,
            };
            failures = if was_used || started.elapsed() > STEADY { 1 } else { failures + 1 };
            if failures == MOST_FAILURES {
                let hint = error.hint().unwrap_or("`llmjob logs` has the engine's whole output");
                let problem = format!("{error:#}, {failures} times in a row");
                return Err(Error::new(problem).because(agent.log.tail(TAIL_LINES)).with_hint(hint));
            }
            detail = format!("restarting: {error:#}");
            agent.log.say(&detail);
            self.announce(agent, EngineState::Loading { detail: detail.clone() });
            if agent.stopping.run_until_cancelled(sleep(FIRST_PAUSE * (1 << (failures - 1)))).await.is_none() {
                return Ok(());
            }
        }
    }

    /// Returns why the engine ended, unless the agent is stopping, and whether a request had reached it.
    async fn run_once(&self, agent: &Agent, outfit: &Arc<Outfit>) -> Result<(Option<Failure>, bool)> {
        let work = &agent.orders.work;
        let wiring = Wiring::choose(outfit.engine.takes_socket(), work.isolation, &self.folder).await?;
        let mut invocation = outfit.engine.invocation(&wiring.listen)?;
        invocation.argv = [&outfit.wrapper[..], &invocation.argv, &work.args].concat();
        invocation.env.extend(agent.inventory.variables(&self.order(agent).gpus));
        // Compiled kernels would otherwise be cached in a home that may be small or read-only.
        invocation.env.push(("CUDA_CACHE_PATH".into(), agent.store.root.join("cache").to_string_lossy().into()));
        invocation.env.extend(work.env.iter().map(|pair| (pair.0.clone(), pair.1.clone())));
        agent.log.say(format!("starting {}", crate::text::quote_all(&invocation.argv)));

        let mut serving = Serving { arguments: invocation.argv.clone(), ..outfit.serving.clone() };
        if wiring.is_open() && work.isolation != Isolation::Off {
            serving.warnings.push(format!("any user of {} can reach the engine's own port", os::hostname()));
        }
        let (log, noting) = (agent.log.clone(), outfit.clone());
        let mut running = Running::start(&invocation, &gpus::SELECTORS, &wiring, move |line| {
            if noting.engine.note(&line) {
                log.add(&line);
            }
        })?;
        let client = Client::new(wiring);
        let ready = Arc::new(Ready {
            outfit: outfit.clone(),
            client,
            in_flight: Tally::default(),
            pulse: 0.into(),
            requests: 0.into(),
            is_in_doubt: false.into(),
        });
        let keeper = running.pid();
        let failure = tokio::select! {
            biased;
            () = agent.stopping.cancelled() => None,
            error = running.exited() => Some(Failure::Passing(error)),
            Err(failure) = self.attend(agent, &ready, serving, keeper) => Some(failure),
        };
        *lock(&self.ready) = None;
        self.announce(agent, EngineState::Loading { detail: "the engine has stopped".into() });
        running.stop().await;
        Ok((failure, ready.requests.load(Relaxed) > 0))
    }

    async fn attend(
        &self,
        agent: &Agent,
        ready: &Arc<Ready>,
        mut serving: Serving,
        keeper: u32,
    ) -> Result<Infallible, Failure> {
        let (engine, client) = (&ready.outfit.engine, &ready.client);
        let loaded = timeout(LOAD_PATIENCE, engine.load(client)).await.context("the model does not finish loading");
        serving.continues = loaded.flatten().map_err(Failure::Passing)?.continues;
        serving.version = engine.version(client).await;
        serving.warnings.extend(self.judge(agent, engine.placement(client).await.map_err(Failure::Passing)?)?);
        *lock(&self.ready) = Some(ready.clone());
        self.announce(agent, EngineState::Ready(serving.clone()));
        let recovery = if serving.continues { "continued" } else { "replayed" };
        agent.log.say(format!("{} is ready; a stream that breaks can be {recovery}", self.order(agent).model.name));

        // A file of the user's own is hashed for the record, now that it is in memory and nobody waits for it.
        let record_digest = async {
            if let Some(path) = serving.path.clone().filter(|path| serving.digest.is_none() && path.is_file()) {
                let digest =
                    self.digest.get_or_init(|| async { os::blocking(move || Digest::of_file(&path)).await.ok() });
                let digest = digest.await.map(|digest| digest.to_string());
                self.announce(agent, EngineState::Ready(Serving { digest, ..serving }));
            }
            Ok(())
        };
        tokio::try_join!(record_digest, self.watch(agent, ready, keeper)).map(|((), never)| never)
    }

    /// Refuses a model that is not where it was asked to be, or returns a warning if that is allowed.
    fn judge(&self, agent: &Agent, placement: Placement) -> Result<Option<String>, Failure> {
        match placement {
            Placement::Unloaded => Err(Failure::Passing(Error::new("the engine has lost the model"))),
            Placement::Cpu(_) if self.order(agent).gpus.is_empty() => Ok(None),
            Placement::Cpu(account) if agent.orders.work.allow_cpu => Ok(Some(format!("serving from the CPU: {account}"))),
            Placement::Cpu(account) => Err(Failure::Lasting(
                Error::new("the model did not land wholly on the GPU").because(account).with_hint(
                    "use an engine built for this node's GPUs, more --gpus or less --context; or serve anyway with --allow-cpu",
                ),
            )),
            Placement::Gpu | Placement::Unknown => Ok(None),
        }
    }

    /// Busy is not dead: an engine with work shows life by its output or its steps, and only an idle one by answering.
    async fn watch(&self, agent: &Agent, ready: &Ready, keeper: u32) -> Result<Infallible, Failure> {
        let (engine, stall) = (&ready.outfit.engine, agent.orders.work.stall);
        let gap = (stall / 4).clamp(SHORTEST_PROBE_GAP, LONGEST_PROBE_GAP);
        // An idle Go or Python runtime uses a little CPU too, so it takes a twentieth of a core to count.
        let least_effort = if engine.counts_steps() { 1 } else { gap.as_millis() as u64 / 200 };
        let (mut alive_at, mut pulse, mut effort) = (Instant::now(), 0, None::<u64>);
        loop {
            sleep(gap).await;
            let placement = timeout(gap, engine.placement(&ready.client)).await.ok().and_then(Result::ok);
            placement.clone().map(|placement| self.judge(agent, placement)).transpose()?;
            let flowed = std::mem::replace(&mut pulse, ready.pulse.load(Relaxed)) != pulse;
            let alive = if flowed || ready.in_flight.get() == 0 {
                effort = None;
                flowed || placement.is_some()
            } else {
                let now = match engine.counts_steps() {
                    true => timeout(stall.saturating_sub(alive_at.elapsed()).max(gap), engine.steps(&ready.client))
                        .await
                        .ok()
                        .flatten(),
                    false => process::cpu_ticks_below(keeper),
                };
                let before = std::mem::replace(&mut effort, now);
                now.is_some_and(|now| before.is_none_or(|before| now.abs_diff(before) >= least_effort))
            };
            if alive {
                alive_at = Instant::now();
            } else if alive_at.elapsed() >= stall {
                let error = Error::new(format!("the engine made no progress for {}", Span(stall)));
                return Err(Failure::Passing(error.with_hint("if it is only slow, raise --stall")));
            }
        }
    }
}
