//! How busy each replica is, and which of them gets a request.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::{Class, Want};
use crate::engine::{Engine, Quirks};
use crate::gateway::affinity::{Affinity, Match};
use crate::link::Link;
use crate::openai::Sequence;
use crate::types::status::ASSUMED_SLOTS;
use crate::types::{JobId, ModelId, ReplicaId, Serving};

/// Each further crash that a request is part of divides the company that it may have by this.
const NARROWING: usize = 8;

/// A shared prefix draws prompts to one replica until that has read this many times its length more than another.
const LEAD_FOR_A_PREFIX: usize = 2;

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

/// The requests in flight on one replica.
#[derive(Default)]
struct ReplicaLoad {
    model: ModelId,
    count: usize,
    /// How many it has been given since it last had none.
    admitted: u64,
    /// The company that each suspect among them may have.
    companies: Vec<usize>,
}

/// One request's part in a [`Load`].
pub(super) struct Share {
    pub replica: Arc<Replica>,
    pub company: Option<usize>,
}

#[derive(Default)]
pub(super) struct ReplicaPool {
    all: Vec<Arc<Replica>>,
    slots: usize,
    /// Also of replicas that take no more.
    loads: BTreeMap<ReplicaKey, ReplicaLoad>,
    /// When each replica answered the requests whose followers have yet to come.
    awaited: BTreeMap<ReplicaKey, VecDeque<Instant>>,
    affinity: Affinity<ReplicaKey>,
    /// For each of `all`: the bytes of prompts that it has been sent and did not have. They are what fills its cache.
    read: Vec<usize>,
    /// Where the search starts. It moves on, so that equally idle replicas all get work.
    first: usize,
    /// Whether several people share them.
    pub is_shared: bool,
}

impl Replica {
    pub(in crate::gateway) fn quirks(&self) -> Quirks {
        self.engine
            .map(|engine| engine.quirks())
            .unwrap_or_default()
    }

    fn slots(&self) -> usize {
        self.serving
            .parallel
            .map_or(ASSUMED_SLOTS, |slots| slots as usize)
    }

    /// The most requests, itself included, that this replica may have while it has a suspect.
    fn company_for(&self, want: &Want) -> Option<usize> {
        (want.suspicion > 0)
            .then(|| (self.slots() / NARROWING.saturating_pow(want.suspicion)).max(1))
    }
}

impl ReplicaPool {
    pub fn set(&mut self, replicas: Vec<Arc<Replica>>) {
        self.slots = replicas.iter().map(|replica| replica.slots()).sum();
        let read_by = |key| {
            self.all
                .iter()
                .position(|known| known.key == key)
                .map(|at| self.read[at])
        };
        let least = replicas
            .iter()
            .filter_map(|replica| read_by(replica.key))
            .min()
            .unwrap_or(0);
        self.read = replicas
            .iter()
            .map(|replica| read_by(replica.key).unwrap_or(least))
            .collect();
        self.awaited
            .retain(|key, _| replicas.iter().any(|replica| replica.key == *key));
        self.all = replicas;
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    pub fn serving(&self, model: ModelId) -> impl Iterator<Item = &Arc<Replica>> {
        self.all
            .iter()
            .filter(move |replica| replica.model == model && !replica.link.is_closed())
    }

    fn capacity(&self, replica: &Replica, want: &Want) -> usize {
        match replica.serving.parallel {
            Some(slots) if self.is_shared => slots as usize,
            // A few more than its slots, so that none stands empty for a round trip. Slots that finish in the same step
            // are then refilled together, and reading their prompts together is quicker.
            Some(slots) => slots as usize + (slots as usize / 4).next_multiple_of(4),
            // A batch must leave room for clients' requests to go first, so it never queues inside an engine unasked.
            None if want.class == Class::Batch => ASSUMED_SLOTS,
            None => usize::MAX,
        }
    }

    /// Its requests in flight, if it can take this one too.
    fn load_if_free(&self, replica: &Replica, want: &Want) -> Option<usize> {
        if replica.model != want.model {
            return None;
        }
        let load = self.loads.get(&replica.key);
        let count = load.map_or(0, |load| load.count);
        let of_suspects = load
            .into_iter()
            .flat_map(|load| load.companies.iter().copied());
        let mut limits = of_suspects
            .chain(replica.company_for(want))
            .chain([self.capacity(replica, want)]);
        (limits.all(|limit| count < limit) && !replica.link.is_closed()).then_some(count)
    }

    /// The position and the load of the least busy replica that has room. Among equals, a long prompt goes to the one
    /// that has read least.
    fn least_busy(&self, want: &Want) -> Option<(usize, usize)> {
        let first = self.first.min(self.all.len());
        let is_long = want.prefixes.length() > 0;
        (first..self.all.len())
            .chain(0..first)
            .filter_map(|at| Some((at, self.load_if_free(&self.all[at], want)?)))
            .min_by_key(|(at, load)| {
                (
                    *load + self.followers_of(*at),
                    if is_long { self.read[*at] } else { 0 },
                )
            })
    }

    /// The position of the replica that has the prompt's start cached, unless it is much busier than the least busy.
    fn favourite(
        &self,
        want: &Want,
        cached: Match<ReplicaKey>,
        least: usize,
        least_load: usize,
    ) -> Option<usize> {
        let at = self
            .all
            .iter()
            .position(|replica| replica.key == cached.replica)?;
        let is_open = !self.all[at].link.is_closed();
        if want.sequence.follows
            && is_open
            && want.suspicion == 0
            && !self.is_shared
            && !self.has_suspects(cached.replica)
        {
            return Some(at);
        }
        // A system prompt that all conversations share would otherwise crowd them all into one cache.
        if !cached.continues && self.read[at] > self.read[least] + LEAD_FOR_A_PREFIX * cached.length
        {
            return None;
        }
        let replica = &self.all[at];
        let tolerance = replica
            .serving
            .parallel
            .map_or(ASSUMED_SLOTS, |slots| slots as usize * 5 / 8);
        (self.load_if_free(replica, want)? <= least_load + tolerance.max(2)).then_some(at)
    }

    pub fn await_follower(&mut self, key: ReplicaKey) {
        let awaited = self.awaited.entry(key).or_default();
        awaited.retain(|since| since.elapsed() < Sequence::FOLLOWER_TIMEOUT);
        awaited.push_back(Instant::now());
    }

    /// The slots of the replica at this position that are free only until a follower comes.
    fn followers_of(&self, at: usize) -> usize {
        let awaited = self.awaited.get(&self.all[at].key).into_iter().flatten();
        awaited
            .filter(|since| since.elapsed() < Sequence::FOLLOWER_TIMEOUT)
            .count()
    }

    fn has_suspects(&self, key: ReplicaKey) -> bool {
        self.loads
            .get(&key)
            .is_some_and(|load| !load.companies.is_empty())
    }

    /// Counts the request on the replica that suits it best. `None` if none has room.
    pub fn choose(&mut self, want: &Want) -> Option<Share> {
        let (least, least_load) = self.least_busy(want)?;
        let cached = self.affinity.longest_match(&want.prefixes);
        let favourite = cached.and_then(|cached| {
            Some((
                self.favourite(want, cached, least, least_load)?,
                cached.length,
            ))
        });
        if favourite.is_none() {
            self.first = least + 1;
        }
        let (at, cached_length) = favourite.unwrap_or((least, 0));
        self.read[at] += want.prefixes.length().saturating_sub(cached_length);
        let replica = self.all[at].clone();
        self.affinity.remember(&want.prefixes, replica.key);
        if let Some(awaited) = self
            .awaited
            .get_mut(&replica.key)
            .filter(|_| want.sequence.follows)
        {
            awaited.pop_front();
        }
        let company = replica.company_for(want);
        let load = self.loads.entry(replica.key).or_default();
        load.model = replica.model;
        load.count += 1;
        load.admitted += 1;
        load.companies.extend(company);
        Some(Share { replica, company })
    }

    pub fn release(&mut self, key: ReplicaKey, company: Option<usize>) {
        let Some(load) = self.loads.get_mut(&key) else {
            return;
        };
        load.count -= 1;
        if let Some(at) = load
            .companies
            .iter()
            .position(|other| Some(*other) == company)
        {
            load.companies.swap_remove(at);
        }
        if load.count == 0 {
            self.loads.remove(&key);
        }
    }

    /// Whether it has been given only one request since it last had none.
    pub fn has_had_one(&self, key: ReplicaKey) -> bool {
        self.loads.get(&key).is_some_and(|load| load.admitted == 1)
    }

    pub fn in_flight_for(&self, model: ModelId) -> usize {
        self.loads
            .values()
            .filter(|load| load.model == model)
            .map(|load| load.count)
            .sum()
    }

    pub fn in_flight_by_job(&self) -> BTreeMap<(JobId, ModelId), usize> {
        let mut counts = BTreeMap::new();
        for (key, load) in &self.loads {
            *counts.entry((key.job, load.model)).or_default() += load.count;
        }
        counts
    }

    pub fn slots_by_job(&self) -> BTreeMap<(JobId, ModelId), usize> {
        let mut counts = BTreeMap::new();
        for replica in &self.all {
            *counts.entry((replica.key.job, replica.model)).or_default() += replica.slots();
        }
        counts
    }
}
