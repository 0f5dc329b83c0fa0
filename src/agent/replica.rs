//! One engine's life: start it, prove it, watch it, and start it again.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{try_join, try_join_all};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Agent;
use super::health::{self, HealthFailure, Ready};
use super::peers::head::Peer;
use super::rank_health::Diagnosis;
use super::ranks::{Observer, Ranks};
use super::setup::{self, Setup};
use crate::engine::EngineClient;
use crate::engine::fit::Shortage;
use crate::engine::process::{KILLED, Wiring};
use crate::error::{Context, Error, Kind, Result};
use crate::gpu::Inventory;
use crate::os::{self, lock};
use crate::store::upkeep::{LEASE_RENEWAL, ModelLease};
use crate::store::{Digest, Progress};
use crate::types::units::Size;
use crate::types::{REMOVAL_TIMEOUT, ReplicaSpec, ReplicaState, Serving};

/// Runs in a row that fail before any request has reached them, before the GPUs are given up. An engine that has
/// proved itself and then fails on a request is not at fault: the gateway finds the request, and fails that.
const MAX_FAILURES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A run this long was a success, even if nobody used it.
const STEADY: Duration = Duration::from_secs(600);
const LOAD_TIMEOUT: Duration = Duration::from_secs(3600);
/// A stage of loading is announced once it has lasted this long, so that a quick start prints none.
const STAGE_DELAY: Duration = Duration::from_secs(3);
pub(super) struct LocalReplica {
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

/// How one run of an engine went.
struct EngineRun {
    /// `None` if it was no longer wanted.
    failure: Option<HealthFailure>,
    /// The lines that explain that.
    output: String,
    /// Whether a request had reached it.
    was_used: bool,
}

/// Tells a lack of memory from other failures: by what the engine printed or answered, or by its being killed as it loads.
fn diagnose(
    verdict: &Diagnosis,
    complaint: Option<Shortage>,
    was_ready: bool,
    setup: &Setup,
) -> HealthFailure {
    let error = verdict.error.clone();
    if !setup.is_sized() {
        return HealthFailure::Passing(error);
    }
    if !was_ready && verdict.output.contains("trust_remote_code=True") {
        let error = error.because(&verdict.output);
        return HealthFailure::Lasting(error.with_hint(
            "if you trust the code that comes with the model, add --trust-remote-code",
        ));
    }

    let failure = format!("{error:#}");
    let Some(shortage) = complaint.or_else(|| setup.engine.shortage(&failure)) else {
        if failure.ends_with(KILLED) && !was_ready {
            let error =
                error.with_hint("if the job has run out of memory, ask for more with --mem");
            return HealthFailure::TooLarge(Shortage::Slots, HealthFailure::Passing(error).into());
        }
        return HealthFailure::Passing(error);
    };
    // It may be one request that it cannot bear.
    if was_ready {
        return HealthFailure::TooLarge(shortage, HealthFailure::Passing(error).into());
    }
    let error = Error::new(format!(
        "the engine runs out of memory, even with {}",
        setup.size()
    ))
    .because(&verdict.output)
    .with_hint("use more --gpus or --mem, less --context or --parallel, or a smaller quantisation");
    HealthFailure::TooLarge(shortage, HealthFailure::Lasting(error).into())
}

impl LocalReplica {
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
                timeout(REMOVAL_TIMEOUT, ready.in_flight.reaches(|count| count == 0))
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

    /// Gets its files and its engine on each of its nodes. Returns the peers among those.
    async fn prepare(&self, agent: &Agent) -> Result<(Setup, Vec<ModelLease>, Vec<Peer>)> {
        if agent.orders.nodes.count > 1 {
            let detail = "waiting for the job's other nodes".into();
            self.announce(agent, ReplicaState::Loading { detail });
        }
        let mut peers = agent.all_peers().await;
        peers.truncate(self.spec.nodes.saturating_sub(1) as usize);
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
        let place = setup::ReplicaPlace {
            inventory: &self.inventory,
            folder: &self.folder,
            neighbours: self.neighbours,
        };
        let ((setup, leases), _) = tokio::try_join!(
            setup::prepare(agent, &self.spec, &place, &report),
            try_join_all(peers.iter().map(|peer| peer.prepare(agent, &self.spec))),
        )?;
        Ok((setup, leases, peers))
    }

    /// Returns when it is no longer wanted, or the engine is given up.
    pub async fn run(&self, agent: &Agent) -> Result<()> {
        let (setup, leases, peers) = tokio::select! {
            prepared = self.prepare(agent) => prepared?,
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
            outcome = self.keep_running(agent, Arc::new(setup), &peers) => outcome.context(format!("cannot serve {}", self.spec.model)),
            never = keep_lease => never,
        }
    }

    async fn keep_running(
        &self,
        agent: &Agent,
        mut setup: Arc<Setup>,
        peers: &[Peer],
    ) -> Result<()> {
        let mut failures = 0;
        let mut detail = format!("starting {}", setup.serving.engine);
        let stamps = setup.stamps_now();
        loop {
            // Its answers would be recorded as those of the weights that it first loaded.
            if setup.stamps_now() != stamps {
                return Err(
                    Error::new("its weights have changed since they were first loaded")
                        .with_hint("serve it again, and save checkpoints under new names"),
                );
            }
            self.announce(agent, ReplicaState::Loading { detail });
            let started = Instant::now();
            let EngineRun {
                mut failure,
                output,
                was_used,
            } = self.run_once(agent, &setup, peers).await?;
            if let Some(HealthFailure::TooLarge(shortage, otherwise)) = failure {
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
                Some(HealthFailure::Passing(error)) => error,
                Some(HealthFailure::Lasting(error)) => return Err(error),
                Some(HealthFailure::TooLarge(..)) | None => return Ok(()),
            };
            failures = if was_used || started.elapsed() > STEADY {
                1
            } else {
                failures + 1
            };
            if failures == MAX_FAILURES {
                let hint = error
                    .hint()
                    .unwrap_or("`llmjob logs` has the engine's whole output");
                let problem = format!("{error:#}, {failures} times in a row");
                return Err(Error::new(problem).because(output).with_hint(hint));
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

    async fn run_once(
        &self,
        agent: &Agent,
        setup: &Arc<Setup>,
        peers: &[Peer],
    ) -> Result<EngineRun> {
        let spec = &self.spec;
        let wiring = Wiring::choose(setup.server.listens(), spec.isolation, &self.folder).await?;
        let rank = agent.first_rank(peers)?;
        let invocation = setup.invocation(spec, &self.inventory, &wiring, rank.as_ref())?;
        agent.log.say(format!(
            "starting {}",
            crate::text::quote_all(&invocation.argv)
        ));

        let serving = Serving {
            arguments: invocation.argv.clone(),
            is_seeded: setup.server.is_seeded(),
            ..setup.serving.clone()
        };

        let mut ranks = Ranks::start(agent, setup, &invocation, &wiring, peers)?;
        if let Some(rank) = rank {
            ranks
                .start_others(agent, spec, self.neighbours, rank.rendezvous, peers)
                .await;
        }
        let observer = ranks.observer.clone();
        let ready = Arc::new(Ready::new(setup.clone(), EngineClient::new(wiring)));
        let failure = tokio::select! {
            biased;
            () = self.unwanted(agent) => None,
            error = ranks.exited() => Some(HealthFailure::Passing(error)),
            Err(failure) = self.load_and_watch(agent, &ready, serving, &observer) => Some(failure),
        };
        let was_ready = lock(&self.ready).take().is_some();
        let detail = "the engine has stopped".into();
        self.announce(agent, ReplicaState::Loading { detail });

        let (failure, output) = if let Some(HealthFailure::Passing(error)) = failure {
            let verdict = ranks.stop_after(error).await;
            let failure = diagnose(&verdict, observer.shortage(), was_ready, setup);
            (Some(failure), verdict.output)
        } else {
            ranks.stop().await;
            (failure, observer.output())
        };
        Ok(EngineRun {
            failure,
            output,
            was_used: ready.requests.load(Relaxed) > 0,
        })
    }

    async fn announce_stages(&self, agent: &Agent, engine: &str, ranks: &Observer) -> Infallible {
        let mut announced = None;
        loop {
            let before = ranks.stage();
            sleep(STAGE_DELAY).await;
            if let Some(stage) = ranks
                .stage()
                .filter(|stage| before == Some(stage) && announced != before)
            {
                announced = before;
                self.announce(
                    agent,
                    ReplicaState::Loading {
                        detail: format!("starting {engine}: {stage}"),
                    },
                );
            }
        }
    }

    async fn load_and_watch(
        &self,
        agent: &Agent,
        ready: &Arc<Ready>,
        mut serving: Serving,
        ranks: &Observer,
    ) -> Result<Infallible, HealthFailure> {
        let engine = &ready.setup.server;
        let client = &ready.client;
        let loaded = tokio::select! {
            loaded = engine.load(client) => loaded,
            _ = timeout(LOAD_TIMEOUT, self.announce_stages(agent, &serving.engine, ranks)) => Err(Error::new("the model does not finish loading")),
            error = health::watch_rendezvous(&self.spec, ranks), if self.spec.nodes > 1 => Err(error),
        };
        let proof = match loaded {
            Ok(proof) => proof,
            Err(error) if error.kind() == Kind::Unsuitable => {
                return Err(HealthFailure::Lasting(error));
            }
            Err(error) => return Err(HealthFailure::Passing(error)),
        };
        serving.continues = proof.continues;
        serving.task = Some(proof.task);
        serving.version = engine.version(client).await;
        serving.context = engine.context(client).await.or(serving.context);
        serving.cache = engine.cache(client).await;
        serving.abilities = engine.abilities(client).await;
        if let Some(abilities) = &mut serving.abilities {
            abilities.takes_prefill |= proof.continues;
        }
        let placement = engine
            .placement(client)
            .await
            .map_err(HealthFailure::Passing)?;
        serving
            .warnings
            .extend(health::judge(&self.spec, placement)?);
        ranks.note_ready();
        *lock(&self.ready) = Some(ready.clone());
        self.has_been_ready.store(true, Relaxed);
        self.announce(agent, ReplicaState::Ready(serving.clone().into()));
        let recovery = if serving.continues {
            "continued"
        } else {
            "replayed"
        };
        agent.log.say(format!(
            "{} is ready; a stream that breaks can be {recovery}",
            self.spec.model
        ));

        // The user's own files are hashed for the record, now that they are in memory and nobody waits for them.
        let record_digest = async {
            if let Some(model) = ready
                .setup
                .model()
                .filter(|_| serving.digest.is_none())
                .cloned()
            {
                let digest = self
                    .digest
                    .get_or_init(|| async { os::blocking(move || model.hash()).await.ok() });
                let digest = digest.await.map(|digest| digest.to_string());
                self.announce(
                    agent,
                    ReplicaState::Ready(Serving { digest, ..serving }.into()),
                );
            }
            Ok(())
        };
        let watch = health::watch(&self.spec, ready, ranks);
        tokio::select! {
            outcome = try_join(record_digest, watch) => outcome.map(|((), never)| never),
            never = ready.setup.compile_cache.keep_published(agent) => Ok(never),
        }
    }
}
