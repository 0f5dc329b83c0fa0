//! One engine's life: start it, prove it, watch it, and start it again.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout};

use tokio_util::sync::CancellationToken;

use super::Agent;
use super::counter::Counter;
use super::setup::{self, Setup};
use crate::engine::fit::Shortage;
use crate::engine::process::{KILLED, Running, Wiring};
use crate::engine::{Client, Invocation, Placement};
use crate::error::{Context, Error, Kind, Result};
use crate::gpu::{self, Inventory};
use crate::os::{self, lock, process};
use crate::store::upkeep::LEASE_RENEWAL;
use crate::store::{Digest, Progress};
use crate::types::units::{Size, Span};
use crate::types::{Isolation, LONGEST_REMOVAL, ReplicaSpec, ReplicaState, Serving};

/// Runs in a row that fail before any request has reached them, before the GPUs are given up. An engine that has
/// proved itself and then fails on a request is not at fault: the gateway finds the request, and fails that.
const MOST_FAILURES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A run this long was a success, even if nobody used it.
const STEADY: Duration = Duration::from_secs(600);
const LOAD_TIMEOUT: Duration = Duration::from_secs(3600);
/// llama.cpp notices that a client has left only after a second without other business.
const SHORTEST_PROBE_GAP: Duration = Duration::from_millis(1200);
const LONGEST_PROBE_GAP: Duration = Duration::from_secs(10);
const TAIL_LINES: usize = 12;
/// An engine that lives this long after it has complained of memory has got over it.
const COMPLAINT_LASTS: Duration = Duration::from_secs(120);

pub(super) struct Replica {
    pub spec: ReplicaSpec,
    /// The GPUs as they were before it started.
    inventory: Inventory,
    folder: PathBuf,
    /// How many replicas share the job's cores.
    neighbours: usize,
    dismissed: CancellationToken,
    has_been_ready: AtomicBool,
    ready: Mutex<Option<Arc<Ready>>>,
    digest: OnceCell<Option<Digest>>,
}

/// An engine that can take requests.
pub(super) struct Ready {
    pub setup: Arc<Setup>,
    pub client: Client,
    pub in_flight: Counter,
    /// Counts the pieces of responses that have come from it.
    pub pieces: AtomicU64,
    /// Counts the requests that have reached it.
    pub requests: AtomicU64,
    /// Set when it has failed a request, until it is known to be alive.
    pub is_in_doubt: AtomicBool,
}

impl Ready {
    /// A server can outlive its model by seconds, and fail every request meanwhile. One that is slow to say is alive.
    pub async fn check_alive(&self) -> bool {
        let placement = timeout(
            SHORTEST_PROBE_GAP,
            self.setup.server.placement(&self.client),
        )
        .await;
        let is_dead = matches!(placement, Ok(Err(_) | Ok(Placement::Unloaded)));
        self.is_in_doubt.store(is_dead, Relaxed);
        !is_dead
    }
}

enum Failure {
    /// Another try may go better.
    Passing(Error),
    Lasting(Error),
    /// Another try may go better with less, and else this stands.
    TooLarge(Shortage, Box<Failure>),
}

/// How one run of an engine went.
struct Run {
    /// `None` if it was no longer wanted.
    failure: Option<Failure>,
    /// Whether a request had reached it.
    was_used: bool,
}

/// Tells a lack of memory from other failures: by what the engine printed or answered, or by its being killed as it loads.
fn diagnose(
    error: Error,
    complaint: Option<Shortage>,
    was_ready: bool,
    setup: &Setup,
    agent: &Agent,
) -> Failure {
    let account = format!("{error:#}");
    let Some(shortage) = complaint.or_else(|| setup.engine.shortage(&account)) else {
        if account == KILLED && !was_ready {
            let error =
                error.with_hint("if the job has run out of memory, ask for more with --mem");
            return Failure::TooLarge(Shortage::Slots, Failure::Passing(error).into());
        }
        return Failure::Passing(error);
    };
    // It may be one request that it cannot bear.
    if was_ready {
        return Failure::TooLarge(shortage, Failure::Passing(error).into());
    }
    let error = Error::new(format!(
        "the engine runs out of memory, even with {}",
        setup.size()
    ))
    .because(agent.log.tail(TAIL_LINES))
    .with_hint("use more --gpus or --mem, less --context or --parallel, or a smaller quantisation");
    Failure::TooLarge(shortage, Failure::Lasting(error).into())
}

impl Replica {
    pub fn new(
        spec: ReplicaSpec,
        inventory: Inventory,
        folder: PathBuf,
        neighbours: usize,
    ) -> Self {
        Self {
            spec,
            inventory,
            folder,
            neighbours,
            dismissed: CancellationToken::new(),
            has_been_ready: false.into(),
            ready: Mutex::default(),
            digest: OnceCell::new(),
        }
    }

    /// Its engine, if that takes requests.
    pub fn ready(&self) -> Option<Arc<Ready>> {
        lock(&self.ready)
            .clone()
            .filter(|_| !self.dismissed.is_cancelled())
    }

    /// Has it finish the requests in flight, and then stop.
    pub fn dismiss(&self) {
        self.dismissed.cancel();
    }

    /// Whether the job is to go on if it fails.
    pub fn is_dispensable(&self) -> bool {
        self.dismissed.is_cancelled()
            || (self.spec.is_optional && !self.has_been_ready.load(Relaxed))
    }

    /// Returns when its engine is to stop.
    async fn unwanted(&self, agent: &Agent) {
        let drained = async {
            self.dismissed.cancelled().await;
            let ready = lock(&self.ready).clone();
            if let Some(ready) = ready {
                timeout(LONGEST_REMOVAL, ready.in_flight.reaches(|count| count == 0))
                    .await
                    .ok();
            }
        };
        agent.stopping.run_until_cancelled(drained).await;
    }

    fn announce(&self, agent: &Agent, state: ReplicaState) {
        if !self.dismissed.is_cancelled() {
            agent.report.send_modify(|report| {
                report.replicas.insert(self.spec.id, state);
            });
        }
    }

    /// Returns when it is no longer wanted, or the engine is given up.
    pub async fn run(&self, agent: &Agent) -> Result<()> {
        let report = |Progress { what, bytes }| {
            let share = bytes.map(|(done, all)| {
                format!(", {}% of {}", done * 100 / all.max(1), Size(all).rounded())
            });
            self.announce(
                agent,
                ReplicaState::Loading {
                    detail: what + &share.unwrap_or_default(),
                },
            );
        };
        let place = setup::Place {
            inventory: &self.inventory,
            folder: &self.folder,
            neighbours: self.neighbours,
        };
        let (setup, leases) = tokio::select! {
            prepared = setup::prepare(agent, &self.spec, &place, &report) => prepared?,
            () = self.unwanted(agent) => return Ok(()),
        };
        let keep_lease = async {
            loop {
                for lease in &leases {
                    lease.renew();
                }
                sleep(LEASE_RENEWAL).await;
            }
        };
        tokio::select! {
            outcome = self.keep_running(agent, Arc::new(setup)) => outcome.context(format!("cannot serve {}", self.spec.model)),
            never = keep_lease => never,
        }
    }

    async fn keep_running(&self, agent: &Agent, mut setup: Arc<Setup>) -> Result<()> {
        let mut failures = 0;
        let mut detail = format!("starting {}", setup.serving.engine);
        loop {
            self.announce(agent, ReplicaState::Loading { detail });
            let started = Instant::now();
            let Run {
                mut failure,
                was_used,
            } = self.run_once(agent, &setup).await?;
            if let Some(Failure::TooLarge(shortage, otherwise)) = failure {
                if let Some(smaller) = setup.smaller(&self.spec, shortage)? {
                    detail = format!(
                        "out of memory with {}: trying {}",
                        setup.size(),
                        smaller.size()
                    );
                    agent.log.say(&detail);
                    setup = Arc::new(smaller);
                    continue;
                }
                failure = Some(*otherwise);
            }
            let error = match failure {
                Some(Failure::Passing(error)) => error,
                Some(Failure::Lasting(error)) => return Err(error),
                Some(Failure::TooLarge(..)) | None => return Ok(()),
            };
            failures = if was_used || started.elapsed() > STEADY {
                1
            } else {
                failures + 1
            };
            if failures == MOST_FAILURES {
                let hint = error
                    .hint()
                    .unwrap_or("`llmjob logs` has the engine's whole output");
                let problem = format!("{error:#}, {failures} times in a row");
                return Err(Error::new(problem)
                    .because(agent.log.tail(TAIL_LINES))
                    .with_hint(hint));
            }
            detail = format!("restarting: {error:#}");
            agent.log.say(&detail);
            self.announce(
                agent,
                ReplicaState::Loading {
                    detail: detail.clone(),
                },
            );
            if timeout(FIRST_PAUSE * (1 << (failures - 1)), self.unwanted(agent))
                .await
                .is_ok()
            {
                return Ok(());
            }
        }
    }

    fn invocation(&self, agent: &Agent, setup: &Setup, wiring: &Wiring) -> Result<Invocation> {
        let mut invocation = setup.server.invocation(&wiring.listen)?;
        for argument in &self.spec.args {
            invocation.argv.extend(setup.server.spell(argument));
        }
        invocation
            .env
            .extend(self.inventory.variables(&self.spec.gpus));
        invocation.env("CUDA_CACHE_PATH", agent.cache().display());
        for pair in &self.spec.env {
            invocation.env(&pair.key, &pair.value);
        }
        Ok(match &setup.container {
            Some(container) => container.wrap(invocation),
            None => invocation,
        })
    }

    async fn run_once(&self, agent: &Agent, setup: &Arc<Setup>) -> Result<Run> {
        let spec = &self.spec;
        let wiring =
            Wiring::choose(setup.server.takes_socket(), spec.isolation, &self.folder).await?;
        let invocation = self.invocation(agent, setup, &wiring)?;
        agent.log.say(format!(
            "starting {}",
            crate::text::quote_all(&invocation.argv)
        ));

        let mut serving = Serving {
            arguments: invocation.argv.clone(),
            is_seeded: setup.server.is_seeded(),
            ..setup.serving.clone()
        };
        if wiring.is_open() && spec.isolation != Isolation::Off {
            serving.warnings.push(format!(
                "any user of {} can reach the engine's own port",
                os::hostname()
            ));
        }
        let log = agent.log.clone();
        let noting = setup.clone();
        let complaint = Arc::new(Mutex::new(None));
        let latest_complaint = complaint.clone();
        let mut running = Running::start(&invocation, &gpu::SELECTORS, &wiring, move |line| {
            if let Some(shortage) = noting.engine.shortage(&line) {
                *lock(&latest_complaint) = Some((shortage, Instant::now()));
            }
            if noting.server.note(&line) {
                log.add(&line);
            }
        })?;
        let client = Client::new(wiring);
        let ready = Arc::new(Ready {
            setup: setup.clone(),
            client,
            in_flight: Counter::default(),
            pieces: 0.into(),
            requests: 0.into(),
            is_in_doubt: false.into(),
        });
        let tree = running.pid();
        let failure = tokio::select! {
            biased;
            () = self.unwanted(agent) => None,
            error = running.exited() => Some(Failure::Passing(error)),
            Err(failure) = self.load_and_watch(agent, &ready, serving, tree) => Some(failure),
        };
        let was_ready = lock(&self.ready).take().is_some();
        self.announce(
            agent,
            ReplicaState::Loading {
                detail: "the engine has stopped".into(),
            },
        );
        running.stop().await;
        let complaint = lock(&complaint)
            .filter(|(_, at)| at.elapsed() < COMPLAINT_LASTS)
            .map(|(shortage, _)| shortage);
        let failure = match failure {
            Some(Failure::Passing(error)) if setup.is_sized() => {
                Some(diagnose(error, complaint, was_ready, setup, agent))
            }
            failure => failure,
        };
        Ok(Run {
            failure,
            was_used: ready.requests.load(Relaxed) > 0,
        })
    }

    async fn load_and_watch(
        &self,
        agent: &Agent,
        ready: &Arc<Ready>,
        mut serving: Serving,
        tree: u32,
    ) -> Result<Infallible, Failure> {
        let engine = &ready.setup.server;
        let client = &ready.client;
        let loaded = timeout(LOAD_TIMEOUT, engine.load(client))
            .await
            .context("the model does not finish loading");
        serving.continues = match loaded.flatten() {
            Ok(proof) => proof.continues,
            Err(error) if error.kind() == Kind::Unsuitable => return Err(Failure::Lasting(error)),
            Err(error) => return Err(Failure::Passing(error)),
        };
        serving.version = engine.version(client).await;
        serving
            .warnings
            .extend(self.judge(engine.placement(client).await.map_err(Failure::Passing)?)?);
        *lock(&self.ready) = Some(ready.clone());
        self.has_been_ready.store(true, Relaxed);
        self.announce(agent, ReplicaState::Ready(serving.clone()));
        let recovery = if serving.continues {
            "continued"
        } else {
            "replayed"
        };
        agent.log.say(format!(
            "{} is ready; a stream that breaks can be {recovery}",
            self.spec.model
        ));

        // A file of the user's own is hashed for the record, now that it is in memory and nobody waits for it.
        let record_digest = async {
            if let Some(path) = serving
                .path
                .clone()
                .filter(|path| serving.digest.is_none() && path.is_file())
            {
                let digest = self.digest.get_or_init(|| async {
                    os::blocking(move || Digest::of_file(&path)).await.ok()
                });
                let digest = digest.await.map(|digest| digest.to_string());
                self.announce(agent, ReplicaState::Ready(Serving { digest, ..serving }));
            }
            Ok(())
        };
        tokio::try_join!(record_digest, self.watch(ready, tree)).map(|((), never)| never)
    }

    /// Refuses a model that is not where it was asked to be, or returns a warning if that is allowed.
    fn judge(&self, placement: Placement) -> Result<Option<String>, Failure> {
        let (Placement::Cpu(account) | Placement::Spilled(account)) = &placement else {
            if placement == Placement::Unloaded {
                return Err(Failure::Passing(Error::new(
                    "the engine has lost the model",
                )));
            }
            return Ok(None);
        };
        if self.spec.gpus.is_empty() {
            return Ok(None);
        }
        if self.spec.allow_cpu {
            return Ok(Some(format!("serving from the CPU: {account}")));
        }
        let refusal = Failure::Lasting(Error::new("the model did not land wholly on the GPU").because(account).with_hint(
            "use an engine built for this node's GPUs, more --gpus or less --context; or serve anyway with --allow-cpu",
        ));
        if matches!(placement, Placement::Spilled(_)) {
            return Err(Failure::TooLarge(Shortage::Slots, refusal.into()));
        }
        Err(refusal)
    }

    /// Busy is not dead: an engine with work shows life by its output or its steps, and only an idle one by answering.
    async fn watch(&self, ready: &Ready, tree: u32) -> Result<Infallible, Failure> {
        let engine = &ready.setup.server;
        let stall = self.spec.stall;
        let gap = (stall / 4).clamp(SHORTEST_PROBE_GAP, LONGEST_PROBE_GAP);
        // An idle Go or Python runtime uses a little CPU too, so it takes a twentieth of a core to count.
        let least_effort = if engine.counts_steps() {
            1
        } else {
            gap.as_millis() as u64 / 200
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
                self.judge(placement)?;
            }
            let pieces_before = std::mem::replace(&mut pieces, ready.pieces.load(Relaxed));
            let flowed = pieces != pieces_before;
            let alive = if flowed || ready.in_flight.get() == 0 {
                effort = None;
                flowed || placement.is_some()
            } else {
                let now = if engine.counts_steps() {
                    let time_left = stall.saturating_sub(alive_at.elapsed()).max(gap);
                    timeout(time_left, engine.steps(&ready.client))
                        .await
                        .ok()
                        .flatten()
                } else {
                    process::cpu_ticks_below(tree)
                };
                let before = std::mem::replace(&mut effort, now);
                now.is_some_and(|now| {
                    before.is_none_or(|before| now.abs_diff(before) >= least_effort)
                })
            };
            if alive {
                alive_at = Instant::now();
            } else if alive_at.elapsed() >= stall {
                let error = Error::new(format!("the engine made no progress for {}", Span(stall)));
                return Err(Failure::Passing(
                    error.with_hint("if it is only slow, raise --stall"),
                ));
            }
        }
    }
}
