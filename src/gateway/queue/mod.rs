//! The replicas that can serve, and the requests that wait for one.
//!
//! Requests queue here and not in the engines, so that whichever replica is free first takes the next. [`lines`] says
//! whose request is next, and [`replicas`] where it goes.

mod lines;
mod replicas;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use tokio::sync::{Notify, oneshot};

use self::lines::{Waiter, WaitingLines};
pub(crate) use self::replicas::{Replica, ReplicaKey};
use self::replicas::{ReplicaPool, Share};
use super::affinity::Prefixes;
use super::users::{User, UserId};
use crate::openai::{ApiError, Sequence};
use crate::os::lock;
use crate::types::{JobId, ModelId};

/// One person's requests that may wait for a model at once, or this many for each slot if that is more.
const MAX_QUEUE_LENGTH: usize = 4096;
const WAITING_FOR_EACH_SLOT: usize = 2;

#[derive(Clone)]
pub(super) struct Want {
    pub model: ModelId,
    pub person: Arc<User>,
    pub prefixes: Prefixes,
    pub sequence: Sequence,
    pub class: Class,
    /// Above 0 for a request that may be what keeps crashing engines.
    pub suspicion: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    Client,
    /// A batch's request, which lets the same person's others go first.
    Batch,
    /// It is no work for the model. So it does not wait, takes no slot, and neither wakes an endpoint nor keeps it awake.
    Question,
}

#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<QueueState>,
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
struct QueueState {
    replicas: ReplicaPool,
    lines: WaitingLines,
    /// The models that have a replica, or will get one.
    served: BTreeSet<ModelId>,
    expects_any: bool,
    reason: String,
    is_closed: bool,
    was_asked: bool,
}

/// The right to one request on a replica. Dropping it lets the next in.
pub(super) struct Slot {
    pub replica: Arc<Replica>,
    /// `None` for a question, which is not counted.
    claim: Option<SlotClaim>,
}

struct SlotClaim {
    queue: Arc<Queue>,
    person: UserId,
    company: Option<usize>,
    is_followed: bool,
}

enum Joined {
    Served(Slot),
    Waiting(oneshot::Receiver<Slot>),
}

/// What the queue has seen since it was last asked.
#[derive(Clone, Debug, Default)]
pub(crate) struct Traffic {
    /// Whether any request for inference has arrived, waited or run.
    pub demand: bool,
    /// Those that more replicas would serve. Each count is there only if it is above 0.
    pub waiting: BTreeMap<ModelId, usize>,
    pub in_flight: BTreeMap<(JobId, ModelId), usize>,
    pub slots: BTreeMap<(JobId, ModelId), usize>,
    /// The models that will get no more requests than they have.
    pub finishing: BTreeSet<ModelId>,
}

fn unavailable(message: String) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
}

impl QueueState {
    fn start(&mut self, want: &Want) -> Option<Share> {
        let share = self.replicas.choose(want)?;
        self.lines.note_start(want.person.id);
        Some(share)
    }

    /// Takes from the lines every request that can be served now.
    fn admit(&mut self) -> Vec<(Waiter, Share)> {
        let mut admitted = Vec::new();
        let mut full_models = Vec::new();
        while let Some(waiter) = self.lines.take_next(&full_models) {
            match self.start(&waiter.want) {
                Some(share) => admitted.push((waiter, share)),
                None => {
                    full_models.push(waiter.want.model);
                    self.lines.put_back(waiter);
                }
            }
        }
        admitted
    }

    /// Drops the requests whose clients have left, and those that nothing will ever serve.
    fn prune(&mut self) {
        self.lines.prune(&self.served);
    }

    fn check_length(&mut self, want: &Want) -> Result<(), ApiError> {
        let longest = MAX_QUEUE_LENGTH.max(self.replicas.slots() * WAITING_FOR_EACH_SLOT);
        if want.class == Class::Batch || self.lines.length(want) < longest {
            return Ok(());
        }
        self.prune();
        if self.lines.length(want) < longest {
            return Ok(());
        }
        let message = format!(
            "{longest} requests are waiting already: send fewer at once, or add --replicas"
        );
        Err(ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "queue_full",
            message,
        ))
    }

    /// Why a request for this model finds no replica.
    fn refusal(&self, model: ModelId) -> ApiError {
        if self.is_closed || !self.expects_any || self.served.contains(&model) {
            return unavailable(self.reason.clone());
        }
        unavailable("this model is no longer served here: `llmjob status` says why".into())
    }
}

impl Queue {
    /// Changes the state, and then lets in whoever can now be served.
    fn update(self: &Arc<Self>, change: impl FnOnce(&mut QueueState)) {
        let admitted = {
            let mut state = lock(&self.state);
            change(&mut state);
            state.admit()
        };
        // Outside the lock: a slot that nobody takes is dropped, which comes back here.
        for (waiter, share) in admitted {
            waiter.grant.send(self.slot(&waiter.want, share)).ok();
        }
    }

    fn slot(self: &Arc<Self>, want: &Want, share: Share) -> Slot {
        Slot {
            replica: share.replica,
            claim: Some(SlotClaim {
                queue: self.clone(),
                person: want.person.id,
                company: share.company,
                is_followed: want.sequence.is_followed,
            }),
        }
    }

    pub fn set(self: &Arc<Self>, routes: Routes) {
        self.update(|state| {
            state.expects_any = !routes.expected.is_empty();
            state.served = routes.expected;
            state
                .served
                .extend(routes.replicas.iter().map(|replica| replica.model));
            state.replicas.set(routes.replicas);
            state.reason = routes.reason;
            state.is_closed = routes.is_closed;
            state.prune();
        });
    }

    /// Whether several people share the endpoint. No request then waits inside an engine, where nothing could pass it.
    pub(super) fn set_sharing(self: &Arc<Self>, is_shared: bool) {
        self.update(|state| state.replicas.is_shared = is_shared);
    }

    pub fn traffic(&self) -> Traffic {
        let mut state = lock(&self.state);
        state.prune();
        let in_flight = state.replicas.in_flight_by_job();
        Traffic {
            demand: std::mem::take(&mut state.was_asked)
                || !state.lines.is_empty()
                || !in_flight.is_empty(),
            waiting: state.lines.wanting_replicas(),
            in_flight,
            slots: state.replicas.slots_by_job(),
            finishing: BTreeSet::new(),
        }
    }

    /// Requests for a model that wait, and that are in flight.
    pub fn pressure(&self, model: ModelId) -> (usize, usize) {
        let state = lock(&self.state);
        (
            state.lines.count(|want| want.model == model),
            state.replicas.in_flight_for(model),
        )
    }

    /// A person's requests that wait, and that are in flight.
    pub(super) fn pressure_from(&self, person: UserId) -> (usize, usize) {
        let lines = &lock(&self.state).lines;
        (
            lines.count(|want| want.person.id == person),
            lines.in_flight(person),
        )
    }

    /// A replica of a model, for a question that is no work and so neither waits nor counts as demand.
    pub(super) fn any(&self, model: ModelId) -> Result<Arc<Replica>, ApiError> {
        self.check_open()?;
        let state = lock(&self.state);
        let replica = state.replicas.serving(model).next();
        replica.cloned().ok_or_else(|| state.refusal(model))
    }

    pub fn slots(&self) -> usize {
        lock(&self.state).replicas.slots()
    }

    pub(super) fn has_choice(&self) -> bool {
        lock(&self.state).replicas.count() > 1
    }

    pub(super) fn check_open(&self) -> Result<(), ApiError> {
        let state = lock(&self.state);
        if state.is_closed {
            return Err(unavailable(state.reason.clone()));
        }
        Ok(())
    }

    /// Gives a request a slot, or else puts it at the end of its line.
    fn join(self: &Arc<Self>, want: &Want) -> Result<Joined, ApiError> {
        let mut state = lock(&self.state);
        if !state.served.contains(&want.model) {
            return Err(state.refusal(want.model));
        }
        if !std::mem::replace(&mut state.was_asked, true) {
            self.woken.notify_one();
        }
        if state.lines.is_first(want)
            && let Some(share) = state.start(want)
        {
            return Ok(Joined::Served(self.slot(want, share)));
        }
        state.check_length(want)?;
        drop(state);
        let (grant, granted) = oneshot::channel();
        self.update(|state| {
            state.lines.add(Waiter {
                want: want.clone(),
                grant,
            })
        });
        Ok(Joined::Waiting(granted))
    }

    /// Waits its turn behind busy replicas for as long as that takes, and up to `timeout` while there are none.
    pub(super) async fn acquire(
        self: &Arc<Self>,
        want: &Want,
        timeout: Duration,
    ) -> Result<Slot, ApiError> {
        if want.class == Class::Question {
            return Ok(Slot {
                replica: self.any(want.model)?,
                claim: None,
            });
        }
        let mut granted = match self.join(want)? {
            Joined::Served(slot) => return Ok(slot),
            Joined::Waiting(granted) => granted,
        };
        let step = timeout.clamp(Duration::from_millis(50), Duration::from_secs(1));
        let mut unserved = Duration::ZERO;
        loop {
            let refused = match tokio::time::timeout(step, &mut granted).await {
                Ok(Ok(slot)) => return Ok(slot),
                outcome => outcome.is_ok(),
            };
            let state = lock(&self.state);
            let is_served = state.replicas.serving(want.model).next().is_some();
            unserved = if is_served {
                Duration::ZERO
            } else {
                unserved + step
            };
            if refused || (!is_served && unserved >= timeout) {
                return Err(state.refusal(want.model));
            }
        }
    }
}

impl Slot {
    /// Whether the replica has had no other request since it took this one.
    pub fn has_been_alone(&self) -> bool {
        self.claim.as_ref().is_some_and(|claim| {
            lock(&claim.queue.state)
                .replicas
                .has_had_one(self.replica.key)
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let Some(claim) = &self.claim else { return };
        claim.queue.update(|state| {
            state.replicas.release(self.replica.key, claim.company);
            if claim.is_followed {
                state.replicas.await_follower(self.replica.key);
            }
            state.lines.note_end(claim.person);
        });
    }
}
