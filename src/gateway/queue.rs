//! The replicas that can serve, and the requests that wait for one.
//!
//! Requests queue here and not in the engines, so that whichever replica is free first takes the next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use tokio::sync::{Notify, oneshot};

use super::affinity::{Affinity, Prefixes};
use crate::engine::{Engine, Quirks};
use crate::link::Link;
use crate::openai::ApiError;
use crate::os::lock;
use crate::types::{JobId, ModelId, ReplicaId, Serving};

/// Clients' requests that may wait at once.
const LONGEST_QUEUE: usize = 4096;

/// What an engine that does not tell its slots is taken to have, for sizing a batch and for scaling.
pub(crate) const ASSUMED_SLOTS: usize = 8;

/// Each further crash that a request is part of divides the company that it may have by this.
const NARROWING: usize = 8;

/// One replica among all of an endpoint's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ReplicaKey {
    pub job: JobId,
    pub replica: ReplicaId,
}

pub(crate) struct Replica {
    pub key: ReplicaKey,
    pub model: ModelId,
    pub link: Link,
    pub serving: Serving,
    /// `None` for one that this release does not know.
    pub engine: Option<Engine>,
    pub gpu: Option<String>,
}

impl Replica {
    pub(super) fn quirks(&self) -> Quirks {
        self.engine
            .map(|engine| engine.quirks())
            .unwrap_or_default()
    }

    fn slots(&self) -> usize {
        self.serving
            .parallel
            .map_or(ASSUMED_SLOTS, |slots| slots as usize)
    }

    /// A few more than its slots, so that none stands empty for a round trip. `None` if its slots are unknown.
    fn capacity(&self) -> Option<usize> {
        self.serving
            .parallel
            .map(|slots| slots as usize + slots as usize / 4)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Want {
    pub model: ModelId,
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
        (self.suspicion > 0)
            .then(|| (replica.slots() / NARROWING.saturating_pow(self.suspicion)).max(1))
    }
}

/// The requests in flight on one replica.
#[derive(Default)]
struct Load {
    model: ModelId,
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
pub(crate) struct Queue {
    state: Mutex<State>,
    /// Told of the first request since [`Self::traffic`] was last asked.
    pub woken: Notify,
}

/// Where requests can go, as the supervisor sees it.
#[derive(Default)]
pub(crate) struct Routes {
    pub replicas: Vec<Arc<Replica>>,
    /// The models that will get a replica if they have none. A request for any other does not wait for one.
    pub expected: BTreeSet<ModelId>,
    /// Why nothing can serve, for those who wait in vain.
    pub reason: String,
    /// Whether new requests are refused.
    pub is_closed: bool,
}

#[derive(Default)]
struct State {
    routes: Routes,
    /// Requests in flight, also on replicas that take no more.
    load: BTreeMap<ReplicaKey, Load>,
    clients: VecDeque<Waiter>,
    batches: VecDeque<Waiter>,
    affinity: Affinity<ReplicaKey>,
    /// Rotates, so that equally idle replicas all get work.
    turn: usize,
    was_asked: bool,
}

/// The right to one request on a replica. Dropping it lets the next in.
pub(super) struct Slot {
    /// `None` for a question, which is not counted.
    queue: Option<Arc<Queue>>,
    pub replica: Arc<Replica>,
    limit: Option<usize>,
}

/// What the queue has seen since it was last asked.
#[derive(Clone, Debug, Default)]
pub(crate) struct Traffic {
    /// Whether any request for inference has arrived, waited or run.
    pub demand: bool,
    /// Each count is there only if it is above 0.
    pub waiting: BTreeMap<ModelId, usize>,
    pub in_flight: BTreeMap<(JobId, ModelId), usize>,
    pub slots: BTreeMap<(JobId, ModelId), usize>,
}

fn unavailable(message: String) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
}

impl State {
    fn waiters(&self) -> impl Iterator<Item = &Waiter> {
        self.clients
            .iter()
            .chain(&self.batches)
            .filter(|waiter| !waiter.grant.is_closed())
    }

    fn serving(&self, model: ModelId) -> impl Iterator<Item = &Arc<Replica>> + Clone {
        self.routes
            .replicas
            .iter()
            .filter(move |replica| replica.model == model && !replica.link.is_closed())
    }

    fn in_flight(&self, replica: &Replica) -> usize {
        self.load.get(&replica.key).map_or(0, |load| load.count)
    }

    fn has_room(&self, replica: &Replica, want: &Want) -> bool {
        // A batch must leave room for clients' requests to go first, so it never queues inside an engine unasked.
        let capacity = replica
            .capacity()
            .or((want.class == Class::Batch).then_some(ASSUMED_SLOTS));
        let of_suspects = self
            .load
            .get(&replica.key)
            .into_iter()
            .flat_map(|load| load.limits.iter().copied());
        let mut limits = capacity
            .into_iter()
            .chain(want.company(replica))
            .chain(of_suspects);
        limits.all(|limit| self.in_flight(replica) < limit)
    }

    /// The replica that has the prompt's prefix cached unless it is much busier, else the least busy.
    fn choose(&mut self, want: &Want) -> Option<Share> {
        let load = |replica: &Replica| self.in_flight(replica);
        let free: Vec<_> = self
            .serving(want.model)
            .filter(|replica| self.has_room(replica, want))
            .collect();
        let least = free
            .iter()
            .cycle()
            .skip(self.turn % free.len().max(1))
            .take(free.len())
            .min_by_key(|replica| load(replica))?;
        let favourite = self
            .affinity
            .favourite(&want.prefixes)
            .and_then(|id| free.iter().find(|replica| replica.key == id));
        let tolerable = |replica: &&&Arc<Replica>| {
            load(replica) <= load(least) + replica.capacity().map_or(8, |most| most / 2).max(2)
        };
        let chosen = Arc::clone(favourite.filter(tolerable).unwrap_or(least));
        self.turn += usize::from(favourite.is_none());
        self.affinity.remember(&want.prefixes, chosen.key);
        let limit = want.company(&chosen);
        let load = self.load.entry(chosen.key).or_default();
        load.model = chosen.model;
        load.count += 1;
        load.admitted += 1;
        load.limits.extend(limit);
        Some(Share {
            replica: chosen,
            limit,
        })
    }

    /// Takes from the queues every request that can be served now, in order: clients' first.
    fn admit(&mut self) -> Vec<(oneshot::Sender<Slot>, Share)> {
        let mut admitted = Vec::new();
        if self.clients.is_empty() && self.batches.is_empty() {
            return admitted;
        }
        let mut with_room = self
            .routes
            .replicas
            .iter()
            .map(|replica| replica.model)
            .collect();
        let clients = std::mem::take(&mut self.clients);
        self.clients = self.admit_from(clients, &mut with_room, &mut admitted);
        let batches = std::mem::take(&mut self.batches);
        self.batches = self.admit_from(batches, &mut with_room, &mut admitted);
        admitted
    }

    /// Returns those that still wait. A model leaves `with_room` once one of its requests has found none.
    fn admit_from(
        &mut self,
        mut waiters: VecDeque<Waiter>,
        with_room: &mut BTreeSet<ModelId>,
        admitted: &mut Vec<(oneshot::Sender<Slot>, Share)>,
    ) -> VecDeque<Waiter> {
        let mut at = 0;
        while !with_room.is_empty()
            && let Some(waiter) = waiters.get(at)
        {
            if waiter.grant.is_closed() {
                waiters.remove(at);
            } else if with_room.contains(&waiter.want.model)
                && let Some(share) = self.choose(&waiter.want)
            {
                admitted.extend(waiters.remove(at).map(|waiter| (waiter.grant, share)));
            } else {
                with_room.remove(&waiter.want.model);
                at += 1;
            }
        }
        waiters
    }

    /// Drops the requests whose clients have left, and those that nothing will ever serve.
    fn prune(&mut self) {
        let routes = &self.routes;
        let may_wait =
            |waiter: &Waiter| !waiter.grant.is_closed() && routes.may_serve(waiter.want.model);
        self.clients.retain(may_wait);
        self.batches.retain(may_wait);
    }
}

impl Routes {
    /// Why a request for this model finds no replica.
    fn refusal(&self, model: ModelId) -> ApiError {
        if self.is_closed || self.expected.is_empty() || self.may_serve(model) {
            return unavailable(self.reason.clone());
        }
        unavailable("this model is no longer served here: `llmjob status` says why".into())
    }

    fn may_serve(&self, model: ModelId) -> bool {
        self.expected.contains(&model) || self.replicas.iter().any(|replica| replica.model == model)
    }
}

impl Queue {
    /// Changes the state, and then lets in whoever can now be served.
    fn update(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let admitted = {
            let mut state = lock(&self.state);
            change(&mut state);
            state.admit()
        };
        // Outside the lock: a slot that nobody takes is dropped, which comes back here.
        for (grant, Share { replica, limit }) in admitted {
            grant
                .send(Slot {
                    queue: Some(self.clone()),
                    replica,
                    limit,
                })
                .ok();
        }
    }

    pub fn set(self: &Arc<Self>, routes: Routes) {
        self.update(|state| {
            state.routes = routes;
            state.prune();
        });
    }

    pub fn traffic(&self) -> Traffic {
        let mut state = lock(&self.state);
        state.prune();
        let mut traffic = Traffic::default();
        for waiter in state.waiters() {
            *traffic.waiting.entry(waiter.want.model).or_default() += 1;
        }
        for (key, load) in &state.load {
            *traffic.in_flight.entry((key.job, load.model)).or_default() += load.count;
        }
        for replica in &state.routes.replicas {
            *traffic
                .slots
                .entry((replica.key.job, replica.model))
                .or_default() += replica.slots();
        }
        traffic.demand = std::mem::take(&mut state.was_asked)
            || !traffic.waiting.is_empty()
            || !state.load.is_empty();
        traffic
    }

    /// Requests for a model that wait, and that are in flight.
    pub fn pressure(&self, model: ModelId) -> (usize, usize) {
        let state = lock(&self.state);
        let waiting = state
            .waiters()
            .filter(|waiter| waiter.want.model == model)
            .count();
        (
            waiting,
            state
                .load
                .values()
                .filter(|load| load.model == model)
                .map(|load| load.count)
                .sum(),
        )
    }

    /// A replica of a model, for a question that is no work and so neither waits nor counts as demand.
    pub(super) fn any(&self, model: ModelId) -> Result<Arc<Replica>, ApiError> {
        self.check_open()?;
        let state = lock(&self.state);
        state
            .serving(model)
            .next()
            .cloned()
            .ok_or_else(|| state.routes.refusal(model))
    }

    pub fn slots(&self) -> usize {
        lock(&self.state)
            .routes
            .replicas
            .iter()
            .map(|replica| replica.slots())
            .sum()
    }

    pub(super) fn is_shared(&self) -> bool {
        lock(&self.state).routes.replicas.len() > 1
    }

    pub(super) fn check_open(&self) -> Result<(), ApiError> {
        let routes = &lock(&self.state).routes;
        if routes.is_closed {
            Err(unavailable(routes.reason.clone()))
        } else {
            Ok(())
        }
    }

    /// Puts a request at the end of its queue.
    fn join(self: &Arc<Self>, want: &Want) -> Result<oneshot::Receiver<Slot>, ApiError> {
        let (grant, granted) = oneshot::channel();
        let mut joined = Ok(granted);
        self.update(|state| {
            if !state.routes.may_serve(want.model) {
                joined = Err(state.routes.refusal(want.model));
                return;
            }
            if !std::mem::replace(&mut state.was_asked, true) {
                self.woken.notify_one();
            }
            if state.clients.len() >= LONGEST_QUEUE {
                state.prune();
            }
            let waiter = Waiter { want: want.clone(), grant };
            if want.class == Class::Batch {
                state.batches.push_back(waiter);
            } else if state.clients.len() < LONGEST_QUEUE {
                state.clients.push_back(waiter);
            } else {
                let message = format!("{LONGEST_QUEUE} requests are waiting already: send fewer at once, or add --replicas");
                joined = Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
            }
        });
        joined
    }

    /// Waits its turn behind busy replicas for as long as that takes, and up to `timeout` while there are none.
    pub(super) async fn acquire(
        self: &Arc<Self>,
        want: &Want,
        timeout: Duration,
    ) -> Result<Slot, ApiError> {
        if want.class == Class::Question {
            return Ok(Slot {
                queue: None,
                replica: self.any(want.model)?,
                limit: None,
            });
        }
        let mut granted = self.join(want)?;
        let step = timeout.clamp(Duration::from_millis(50), Duration::from_secs(1));
        let mut unserved = Duration::ZERO;
        loop {
            let refused = match tokio::time::timeout(step, &mut granted).await {
                Ok(Ok(slot)) => return Ok(slot),
                outcome => outcome.is_ok(),
            };
            let state = lock(&self.state);
            let is_served = state.serving(want.model).next().is_some();
            unserved = if is_served {
                Duration::ZERO
            } else {
                unserved + step
            };
            if refused || (!is_served && unserved >= timeout) {
                return Err(state.routes.refusal(want.model));
            }
        }
    }
}

impl Slot {
    /// Whether the replica has had no other request since it took this one.
    pub fn has_been_alone(&self) -> bool {
        let Some(queue) = &self.queue else {
            return false;
        };
        lock(&queue.state)
            .load
            .get(&self.replica.key)
            .is_some_and(|load| load.admitted == 1)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Some(queue) = &self.queue else { return };
        queue.update(|state| {
            let Some(load) = state.load.get_mut(&self.replica.key) else {
                return;
            };
            load.count -= 1;
            if let Some(at) = load
                .limits
                .iter()
                .position(|limit| Some(*limit) == self.limit)
            {
                load.limits.swap_remove(at);
            }
            if load.count == 0 {
                state.load.remove(&self.replica.key);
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
        let queue = Arc::<Queue>::default();
        queue.set(Routes {
            expected: [ModelId(0)].into(),
            ..Routes::default()
        });
        let want = Want {
            model: ModelId(0),
            prefixes: Prefixes::default(),
            class: Class::Client,
            suspicion: 0,
        };
        let ask = || Box::pin(queue.acquire(&want, Duration::from_secs(600)));
        let mut waiting: Vec<_> = (0..LONGEST_QUEUE).map(|_| ask()).collect();
        assert!(
            waiting
                .iter_mut()
                .all(|request| request.now_or_never().is_none())
        );
        let refusal = ask().await.err().unwrap().into_response();
        assert!(
            refusal.status() == StatusCode::TOO_MANY_REQUESTS
                && refusal.headers().contains_key("retry-after")
        );
        waiting.pop();
        assert!(ask().now_or_never().is_none());
    }
}
