//! Whose request is next. Each person has lines of their own, and a free slot goes to whoever has the fewest.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tokio::sync::oneshot;

use super::{Class, Slot, Want};
use crate::gateway::users::{User, UserId};
use crate::types::ModelId;

pub(super) struct Waiter {
    pub want: Want,
    pub grant: oneshot::Sender<Slot>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LineKey {
    model: ModelId,
    person: UserId,
    class: Class,
}

/// The least goes first: whoever has the fewest requests in flight, and then whoever was served longest ago.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Priority {
    in_flight: usize,
    last_turn: u64,
}

#[derive(Default)]
pub(super) struct WaitingLines {
    /// None of them is empty.
    lines: BTreeMap<LineKey, VecDeque<Waiter>>,
    priorities: BTreeMap<UserId, Priority>,
    turns: u64,
}

impl LineKey {
    fn of(want: &Want) -> Self {
        Self {
            model: want.model,
            person: want.person.id,
            class: want.class,
        }
    }
}

impl WaitingLines {
    fn priority(&self, person: UserId) -> Priority {
        self.priorities.get(&person).copied().unwrap_or_default()
    }

    pub fn in_flight(&self, person: UserId) -> usize {
        self.priority(person).in_flight
    }

    /// How many more requests their key allows them in flight.
    fn allowance(&self, person: &User) -> usize {
        person.max_in_flight.map_or(usize::MAX, |most| {
            (most as usize).saturating_sub(self.in_flight(person.id))
        })
    }

    pub fn note_start(&mut self, person: UserId) {
        self.turns += 1;
        let priority = self.priorities.entry(person).or_default();
        priority.in_flight += 1;
        priority.last_turn = self.turns;
    }

    pub fn note_end(&mut self, person: UserId) {
        self.priorities
            .entry(person)
            .and_modify(|priority| priority.in_flight -= 1);
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Whether a request that has just come need wait for nobody.
    pub fn is_first(&self, want: &Want) -> bool {
        self.is_empty() && self.allowance(&want.person) > 0
    }

    /// Of the line that this request would join.
    pub fn length(&self, want: &Want) -> usize {
        self.lines.get(&LineKey::of(want)).map_or(0, VecDeque::len)
    }

    pub fn add(&mut self, waiter: Waiter) {
        self.lines
            .entry(LineKey::of(&waiter.want))
            .or_default()
            .push_back(waiter);
    }

    pub fn put_back(&mut self, waiter: Waiter) {
        self.lines
            .entry(LineKey::of(&waiter.want))
            .or_default()
            .push_front(waiter);
    }

    /// The request whose turn it is, for any model but these.
    pub fn take_next(&mut self, full_models: &[ModelId]) -> Option<Waiter> {
        loop {
            let may_start = |waiter: &&Waiter| {
                !full_models.contains(&waiter.want.model) && self.allowance(&waiter.want.person) > 0
            };
            let firsts = self
                .lines
                .values()
                .filter_map(VecDeque::front)
                .filter(may_start);
            let key = firsts
                .map(|waiter| LineKey::of(&waiter.want))
                .min_by_key(|key| (self.priority(key.person), key.class))?;
            let line = self.lines.get_mut(&key)?;
            let waiter = line.pop_front()?;
            if line.is_empty() {
                self.lines.remove(&key);
            }
            if !waiter.grant.is_closed() {
                return Some(waiter);
            }
        }
    }

    /// Keeps only the requests for these models whose clients are still there.
    pub fn prune(&mut self, served: &BTreeSet<ModelId>) {
        self.lines.retain(|key, line| {
            line.retain(|waiter| !waiter.grant.is_closed());
            served.contains(&key.model) && !line.is_empty()
        });
    }

    /// `is_meant` is asked once for each line.
    pub fn count(&self, is_meant: impl Fn(&Want) -> bool) -> usize {
        let meant = self
            .lines
            .values()
            .filter(|line| line.front().is_some_and(|waiter| is_meant(&waiter.want)));
        meant
            .flatten()
            .filter(|waiter| !waiter.grant.is_closed())
            .count()
    }

    /// The requests that wait for a slot, and not for their key's limit.
    pub fn wanting_replicas(&self) -> BTreeMap<ModelId, usize> {
        let mut counts = BTreeMap::new();
        for (key, line) in &self.lines {
            let allowance = line
                .front()
                .map_or(0, |waiter| self.allowance(&waiter.want.person));
            if allowance > 0 {
                *counts.entry(key.model).or_default() += line.len().min(allowance);
            }
        }
        counts
    }
}
