//! The replicas that can serve, and the requests that wait for one.
//!
//! Requests queue here and not in the engines, so that whichever replica is free first takes the next.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use tokio::sync::{Notify, oneshot};

use super::affinity::{Affinity, Prefixes};
use crate::link::Link;
use crate::link::messages::Serving;
use crate::openai::ApiError;
use crate::os::lock;

/// Clients' requests that may wait at once.
const LONGEST_QUEUE: usize = 4096;

/// What an engine that does not tell its slots is taken to have, for sizing a batch and for scaling.
pub(crate) const ASSUMED_SLOTS: usize = 8;

/// Each further crash that a request is part of divides the company that it may have by this.
const NARROWING: usize = 8;

/// A job's number, and an engine's position in it.
pub(crate) type ReplicaId = (u32, usize);

pub(crate) struct Replica {
    pub id: ReplicaId,
    pub model: usize,
    pub link: Link,
    pub serving: Serving,
    pub gpu: Option<String>,
}

impl Replica {
    fn slots(&self) -> usize {
        self.serving.parallel.map_or(ASSUMED_SLOTS, |slots| slots as usize)
    }

    /// A few more than its slots, so that none stands empty for a round trip. `None` if its slots are unknown.
    fn capacity(&self) -> Option<usize> {
        self.serving.parallel.map(|slots| slots as usize + slots as usize / 4)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Want {
    pub model: usize,
    pub prefixes: Prefixes,
    pub class: Class,
    /// Above 0 for a request that may be what keeps crashing engines.
    pub suspicion: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Client,
    /// A batch's request, which lets clients' go first.
    Batch,
    /// It is no work for the model. So it does not wait, takes no slot, and neither wakes an endpoint nor keeps it awake.
    Question,
}

impl Want {
    /// The most requests, itself included, that a replica may have while it has this one.
    fn company(&self, replica: &Replica) -> Option<usize> {
        (self.suspicion > 0).then(|| (replica.slots() / NARROWING.saturating_pow(self.suspicion)).max(1))
    }
}

/// The requests in flight on one replica.
#[derive(Default)]
struct Load {
    count: usize,
    /// How many it has been given since it last had none.
    admitted: u64,
    /// The company that each suspect among them may have.
    limits: Vec<usize>,
}

/// One request's part in a [`Load`].
struct Share {
    replica: Arc<Replica>,
    limit: Option<usize>,
}

struct Waiter {
    want: Want,
    grant: oneshot::Sender<Slot>,
}

#[derive(Default)]
pub(crate) struct Pool {
    state: Mutex<State>,
    /// Told of the first request since [`Self::demand`] was last asked.
    pub woken: Notify,
}

#[derive(Default)]
struct State {
    replicas: Vec<Arc<Replica>>,
    /// Requests in flight, also on replicas that take no more.
    load: BTreeMap<ReplicaId, Load>,
    /// Clients' requests, then batches'.
    queues: [VecDeque<Waiter>; 2],
    affinity: Affinity<ReplicaId>,
    /// Rotates, so that equally idle replicas all get work.
    turn: usize,
    /// Why nothing can serve, for those who wait in vain.
    excuse: String,
    closed: bool,
    wanted: bool,
}

/// The right to one request on a replica. Dropping it lets the next in.
pub(super) struct Slot {
    /// `None` for a question, which is not counted.
    pool: Option<Arc<Pool>>,
    pub replica: Arc<Replica>,
    limit: Option<usize>,
}

/// What the pool has seen since it was last asked.
pub(crate) struct Demand {
    pub any: bool,
    pub waiting: usize,
    /// Requests in flight, and slots, for each job.
    pub in_flight: BTreeMap<u32, usize>,
    pub slots: BTreeMap<u32, usize>,
}

fn unavailable(message: String) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
}

impl State {
    fn serving(&self, model: usize) -> impl Iterator<Item = &Arc<Replica>> + Clone {
        self.replicas.iter().filter(move |replica| replica.model == model && !replica.link.is_closed())
    }

    fn in_flight(&self, replica: &Replica) -> usize {
        self.load.get(&replica.id).map_or(0, |load| load.count)
    }

    fn has_room(&self, replica: &Replica, want: &Want) -> bool {
        // A batch must leave room for clients' requests to go first, so it never queues inside an engine unasked.
        let capacity = replica.capacity().or((want.class == Class::Batch).then_some(ASSUMED_SLOTS));
        let of_suspects = self.load.get(&replica.id).into_iter().flat_map(|load| load.limits.iter().copied());
        let mut limits = capacity.into_iter().chain(want.company(replica)).chain(of_suspects);
        limits.all(|limit| self.in_flight(replica) < limit)
    }

    /// The replica that has the prompt's prefix cached unless it is much busier, else the least busy.
    fn choose(&mut self, want: &Want) -> Option<Share> {
        let load = |replica: &Replica| self.in_flight(replica);
        let free: Vec<_> = self.serving(want.model).filter(|replica| self.has_room(replica, want)).collect();
        let least = free
            .iter()
            .cycle()
            .skip(self.turn % free.len().max(1))
            .take(free.len())
            .min_by_key(|replica| load(replica))?;
        let favourite =
            self.affinity.favourite(&want.prefixes).and_then(|id| free.iter().find(|replica| replica.id == id));
        let tolerable = |replica: &&&Arc<Replica>| {
            load(replica) <= load(least) + replica.capacity().map_or(8, |most| most / 2).max(2)
        };
        let chosen = Arc::clone(favourite.filter(tolerable).unwrap_or(least));
        self.turn += usize::from(favourite.is_none());
        self.affinity.remember(&want.prefixes, chosen.id);
        let limit = want.company(&chosen);
        let load = self.load.entry(chosen.id).or_default();
        load.count += 1;
        load.admitted += 1;
        load.limits.extend(limit);
        Some(Share { replica: chosen, limit })
    }

    /// Takes from the queues every request that can be served now, in order.
    fn admit(&mut self) -> Vec<(oneshot::Sender<Slot>, Share)> {
        let (mut admitted, mut full) = (Vec::new(), Vec::new());
        let models = self.replicas.iter().map(|replica| replica.model).collect::<std::collections::BTreeSet<_>>();
        for class in 0..self.queues.len() {
            let mut queue = std::mem::take(&mut self.queues[class]);
            let mut at = 0;
            while let Some(waiter) = queue.get(at).filter(|_| models.iter().any(|model| !full.contains(model))) {
                if waiter.grant.is_closed() {
                    queue.remove(at);
                } else if let Some(share) =
                    (!full.contains(&waiter.want.model)).then(|| self.choose(&waiter.want)).flatten()
                {
                    admitted.extend(queue.remove(at).map(|waiter| (waiter.grant, share)));
                } else {
                    full.extend(Some(waiter.want.model).filter(|model| !full.contains(model)));
                    at += 1;
                }
            }
            self.queues[class] = queue;
        }
        admitted
    }

    fn forget_those_who_left(&mut self) {
        self.queues.iter_mut().for_each(|queue| queue.retain(|waiter| !waiter.grant.is_closed()));
    }
}

impl Pool {
    /// Changes the state, and then lets in whoever can now be served.
    fn update(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let admitted = {
            let mut state = lock(&self.state);
            change(&mut state);
            if state.closed {
                let served: Vec<_> = state.replicas.iter().map(|replica| replica.model).collect();
                state.queues.iter_mut().for_each(|queue| queue.retain(|waiter| served.contains(&waiter.want.model)));
            }
            state.admit()
        };
        // Outside the lock: a slot that nobody takes is dropped, which comes back here.
        for (grant, Share { replica, limit }) in admitted {
            grant.send(Slot { pool: Some(self.clone()), replica, limit }).ok();
        }
    }

    /// `closed` refuses new requests, and those that nothing is left to serve.
    pub fn set(self: &Arc<Self>, replicas: Vec<Arc<Replica>>, excuse: String, closed: bool) {
        self.update(|state| (state.replicas, state.excuse, state.closed) = (replicas, excuse, closed));
    }

    pub fn demand(&self) -> Demand {
        let mut state = lock(&self.state);
        state.forget_those_who_left();
        let (mut in_flight, mut slots) = (BTreeMap::new(), BTreeMap::new());
        state.load.iter().for_each(|((job, _), load)| *in_flight.entry(*job).or_default() += load.count);
        for replica in &state.replicas {
            *slots.entry(replica.id.0).or_default() += replica.slots();
        }
        let waiting = state.queues.iter().map(VecDeque::len).sum();
        Demand {
            any: std::mem::take(&mut state.wanted) || waiting > 0 || !in_flight.is_empty(),
            waiting,
            in_flight,
            slots,
        }
    }

    /// Requests for a model that wait, and that are in flight.
    pub fn pressure(&self, model: usize) -> (usize, usize) {
        let state = lock(&self.state);
        let waiting =
            state.queues.iter().flatten().filter(|waiter| waiter.want.model == model && !waiter.grant.is_closed());
        (waiting.count(), state.serving(model).map(|replica| state.in_flight(replica)).sum())
    }

    /// A replica of a model, for a question that is no work and so neither waits nor counts as demand.
    pub(super) fn any(&self, model: usize) -> Result<Arc<Replica>, ApiError> {
        let state = lock(&self.state);
        state.serving(model).next().filter(|_| !state.closed).cloned().ok_or_else(|| unavailable(state.excuse.clone()))
    }

    pub fn slots(&self) -> usize {
        lock(&self.state).replicas.iter().map(|replica| replica.slots()).sum()
    }

    pub(super) fn is_shared(&self) -> bool {
        lock(&self.state).replicas.len() > 1
    }

    pub(super) fn check_open(&self) -> Result<(), ApiError> {
        let state = lock(&self.state);
        if state.closed { Err(unavailable(state.excuse.clone())) } else { Ok(()) }
    }

    /// Waits its turn behind busy replicas for as long as that takes, and up to `patience` while there are none.
    pub(super) async fn acquire(self: &Arc<Self>, want: &Want, patience: Duration) -> Result<Slot, ApiError> {
        if want.class == Class::Question {
            return Ok(Slot { pool: None, replica: self.any(want.model)?, limit: None });
        }
        let is_batch = want.class == Class::Batch;
        let (grant, mut granted) = oneshot::channel();
        let mut refused = false;
        self.update(|state| {
            if !std::mem::replace(&mut state.wanted, true) {
                self.woken.notify_one();
            }
            if state.queues[0].len() >= LONGEST_QUEUE {
                state.forget_those_who_left();
            }
            refused = !is_batch && state.queues[0].len() >= LONGEST_QUEUE;
            if !refused {
                state.queues[usize::from(is_batch)].push_back(Waiter { want: want.clone(), grant });
            }
        });
        if refused {
            let message =
                format!("{LONGEST_QUEUE} requests are waiting already: send fewer at once, or add --replicas");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
        }
        let (step, mut unserved) = (patience.clamp(Duration::from_millis(50), Duration::from_secs(1)), Duration::ZERO);
        loop {
            let refused = match tokio::time::timeout(step, &mut granted).await {
                Ok(Ok(slot)) => return Ok(slot),
                outcome => outcome.is_ok(),
            };
            let (excuse, served) = {
                let state = lock(&self.state);
                (state.excuse.clone(), state.serving(want.model).next().is_some())
            };
            unserved = if served { Duration::ZERO } else { unserved + step };
            if refused || (!served && unserved >= patience) {
                return Err(unavailable(excuse));
            }
        }
    }
}

impl Slot {
    /// Whether the replica has had no other request since it took this one.
    pub fn has_been_alone(&self) -> bool {
        let Some(pool) = &self.pool else { return false };
        lock(&pool.state).load.get(&self.replica.id).is_some_and(|load| load.admitted == 1)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Some(pool) = &self.pool else { return };
        pool.update(|state| {
            let Some(load) = state.load.get_mut(&self.replica.id) else { return };
            load.count -= 1;
            if let Some(at) = load.limits.iter().position(|limit| Some(*limit) == self.limit) {
                load.limits.swap_remove(at);
            }
            if load.count == 0 {
                state.load.remove(&self.replica.id);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn past_the_bound_a_client_is_told_to_retry_until_someone_leaves() {
        let (pool, want) = (
            Arc::<Pool>::default(),
            Want { model: 0, prefixes: Prefixes::default(), class: Class::Client, suspicion: 0 },
        );
        let ask = || Box::pin(pool.acquire(&want, Duration::from_secs(600)));
        let mut waiting: Vec<_> = (0..LONGEST_QUEUE).map(|_| ask()).collect();
        assert!(waiting.iter_mut().all(|request| request.now_or_never().is_none()));
        let refusal = ask().await.err().unwrap().into_response();
        assert!(refusal.status() == StatusCode::TOO_MANY_REQUESTS && refusal.headers().contains_key("retry-after"));
        waiting.pop();
        assert!(ask().now_or_never().is_none());
    }
}
