//! When each of one model's planned requests is sent. It does no I/O.
//!
//! A group's first request fills the cache, and the others wait for it. Where requests that run together share their
//! cache, the others then all go. Elsewhere a busy slot shares nothing, so they go one by one through the same slot, and no
//! more requests are under way than there are slots. In both cases, the open groups must fit in the cache together.

use std::collections::{BTreeMap, VecDeque};

use super::item::{BYTES_PER_TOKEN, Item, WRITING_COST};
use crate::openai::{LABELS_ROUTE, Sequence};
use crate::types::status::{ASSUMED_SLOTS, ModelStatus, PromptCache};

/// Beyond the slots, so that the gateway's queue is never empty.
const SPARE_REQUESTS: usize = 16;
const MAX_REQUESTS: usize = 32_768;
/// No more groups are opened while those that are open hold this many bytes.
const MAX_BYTES: usize = 32 << 20;
/// Taken for the length of an answer that has no limit.
const USUAL_ANSWER_TOKENS: u64 = 256;

/// The items that go in one request: one, or several texts to embed.
pub(super) struct Request(pub Vec<Item>);

impl Request {
    fn size(&self) -> usize {
        self.0.iter().map(Item::size).sum()
    }

    /// `None` if it has no limit.
    fn answer_tokens(&self) -> Option<u64> {
        self.0.first()?.answer_limit()
    }
}

/// Requests whose prompts start alike.
pub(super) struct Group {
    pub requests: VecDeque<Request>,
    pub shared_bytes: usize,
}

impl Group {
    /// Labels may take several steps of the engine's, each of which needs the prompt again.
    fn needs_cache(&self) -> bool {
        let items = self.requests.iter().flat_map(|request| &request.0);
        self.requests.len() > 1 || items.take(1).any(|item| item.url == LABELS_ROUTE)
    }

    /// What it takes of the cache while it is open. Tokens are taken to be short, to stay on the safe side.
    fn tokens_in(&self, cache: PromptCache) -> u64 {
        let share = u64::from(cache.open_ended_tokens);
        let of_request = |request: &Request| {
            let prompt = request.size() as u64 / (BYTES_PER_TOKEN - 1);
            request
                .answer_tokens()
                .map_or(share.max(prompt + share / 2), |answer| {
                    prompt.saturating_add(answer)
                })
        };
        self.requests.iter().map(of_request).max().unwrap_or(0)
    }

    /// Whether the later half of its requests is more work than reading their shared start once more.
    fn is_worth_halving(&self) -> bool {
        let own_work = |request: &Request| {
            let unshared =
                request.size().saturating_sub(self.shared_bytes) as u64 / BYTES_PER_TOKEN;
            unshared
                + request
                    .answer_tokens()
                    .unwrap_or(USUAL_ANSWER_TOKENS)
                    .min(USUAL_ANSWER_TOKENS)
                    * WRITING_COST
        };
        let later_half = self.requests.iter().skip(self.requests.len() / 2);
        later_half.map(own_work).sum::<u64>() > self.shared_bytes as u64 / BYTES_PER_TOKEN
    }
}

/// What all the replicas of a model can work on at once.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Capacity {
    pub slots: usize,
    pub replicas: usize,
    /// Of each replica.
    pub cache: Option<PromptCache>,
}

impl Capacity {
    pub fn of(model: &ModelStatus) -> Self {
        let slots = model.parallel.map_or(ASSUMED_SLOTS, |slots| slots as usize);
        Self {
            slots: slots * model.replicas,
            replicas: model.replicas,
            cache: model.cache,
        }
    }

    fn is_pooled(&self) -> bool {
        self.cache.is_some_and(|cache| cache.is_pooled)
    }

    /// A pooled cache keeps an answered prompt only until its room is needed, so half of it is left for that.
    fn tokens_for_groups(&self) -> u64 {
        let Some(cache) = self.cache else {
            return u64::MAX;
        };
        u64::from(cache.tokens) * self.replicas as u64 / if cache.is_pooled { 2 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GroupId(u64);

/// A request that is to be sent now.
pub(super) struct Dispatch {
    pub group: GroupId,
    pub request: Request,
    pub sequence: Sequence,
}

struct OpenGroup {
    unsent: Group,
    in_flight: usize,
    bytes: usize,
    /// `None` if it does not depend on the cache.
    tokens: Option<u64>,
}

#[derive(Default)]
pub(super) struct Schedule {
    pub capacity: Capacity,
    open: BTreeMap<GroupId, OpenGroup>,
    groups_ever: u64,
    in_flight: usize,
    unsent: usize,
    bytes: usize,
    /// The open groups that depend on the cache, and what they take of it.
    cached_groups: usize,
    cached_tokens: u64,
}

impl Schedule {
    pub fn has_unsent(&self) -> bool {
        self.unsent > 0
    }

    pub fn can_open(&self, group: &Group) -> bool {
        if self.in_flight == 0 {
            return true;
        }
        let needs_cache = group.needs_cache();
        let window = if (needs_cache || self.cached_groups > 0) && !self.capacity.is_pooled() {
            self.capacity.slots
        } else {
            (self.capacity.slots * 2 + SPARE_REQUESTS).min(MAX_REQUESTS)
        };
        let fits_cache = || {
            self.cached_tokens.saturating_add(self.tokens_of(group))
                <= self.capacity.tokens_for_groups()
        };
        self.in_flight < window && self.bytes < MAX_BYTES && (!needs_cache || fits_cache())
    }

    fn tokens_of(&self, group: &Group) -> u64 {
        self.capacity
            .cache
            .map_or(0, |cache| group.tokens_in(cache))
    }

    /// Returns its first request.
    pub fn open(&mut self, group: Group) -> Option<Dispatch> {
        let id = GroupId(self.groups_ever);
        let bytes = group
            .requests
            .iter()
            .flat_map(|request| &request.0)
            .map(Item::memory)
            .sum();
        let tokens = group.needs_cache().then(|| self.tokens_of(&group));
        self.groups_ever += 1;
        self.unsent += group.requests.len();
        self.bytes += bytes;
        self.cached_groups += usize::from(tokens.is_some());
        self.cached_tokens += tokens.unwrap_or(0);
        self.open.insert(
            id,
            OpenGroup {
                unsent: group,
                in_flight: 0,
                bytes,
                tokens,
            },
        );
        self.dispatch(id, false)
    }

    /// Returns the requests that have waited for this answer.
    pub fn answered(&mut self, id: GroupId) -> Vec<Dispatch> {
        let count = if self.capacity.is_pooled() {
            usize::MAX
        } else {
            1
        };
        let next = Vec::from_iter(std::iter::from_fn(|| self.dispatch(id, true)).take(count));
        self.in_flight -= 1;
        let Some(group) = self.open.get_mut(&id) else {
            return next;
        };
        group.in_flight -= 1;
        if group.in_flight == 0 {
            self.bytes -= group.bytes;
            self.cached_groups -= usize::from(group.tokens.is_some());
            self.cached_tokens -= group.tokens.unwrap_or(0);
            self.open.remove(&id);
        }
        next
    }

    /// For when no group is left to open: gives a free slot half of the longest group, if that saves time.
    pub fn share_out(&mut self) -> Option<Dispatch> {
        if self.capacity.is_pooled() || self.unsent == 0 {
            return None;
        }
        let (id, longest) = self
            .open
            .iter()
            .max_by_key(|(_, group)| group.unsent.requests.len())?;
        if !longest.unsent.is_worth_halving() || !self.can_open(&longest.unsent) {
            return None;
        }
        let id = *id;
        let longest = &mut self.open.get_mut(&id)?.unsent;
        let half = Group {
            requests: longest.requests.split_off(longest.requests.len() / 2),
            shared_bytes: longest.shared_bytes,
        };
        self.unsent -= half.requests.len();
        self.open(half)
    }

    fn dispatch(&mut self, id: GroupId, follows: bool) -> Option<Dispatch> {
        let group = self.open.get_mut(&id)?;
        let request = group.unsent.requests.pop_front()?;
        group.in_flight += 1;
        self.in_flight += 1;
        self.unsent -= 1;
        let is_followed =
            !(group.unsent.requests.is_empty() || (follows && self.capacity.is_pooled()));
        let sequence = Sequence {
            follows,
            is_followed,
        };
        Some(Dispatch {
            group: id,
            request,
            sequence,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::batch::lines;
    use crate::openai::Fields;

    /// About 1000 tokens, shared by all its requests.
    fn group(requests: usize, max_tokens: u32) -> Group {
        let line = || Fields::of(json!({ "prompt": "a".repeat(3000), "max_tokens": max_tokens }));
        let request = |_| Request(vec![lines::item(line(), 1).unwrap()]);
        Group {
            requests: (0..requests).map(request).collect(),
            shared_bytes: 3000,
        }
    }

    fn with_cache(slots: usize, tokens: u32, is_pooled: bool) -> Schedule {
        let cache = Some(PromptCache {
            tokens,
            open_ended_tokens: 0,
            is_pooled,
        });
        Schedule {
            capacity: Capacity {
                slots,
                replicas: 1,
                cache,
            },
            ..Schedule::default()
        }
    }

    fn open_all(schedule: &mut Schedule, requests: usize) -> Vec<Dispatch> {
        let next = || {
            schedule
                .can_open(&group(requests, 4))
                .then(|| schedule.open(group(requests, 4)))?
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn with_slots_a_group_goes_one_by_one_and_keeps_its_slot() {
        let mut schedule = with_cache(4, 100_000, false);
        let first = open_all(&mut schedule, 3);
        assert_eq!(first.len(), 4);
        for is_followed in [true, false] {
            let next = schedule.answered(first[0].group);
            assert_eq!(
                Vec::from_iter(next.iter().map(|next| next.sequence)),
                [Sequence {
                    follows: true,
                    is_followed
                }]
            );
            assert!(!schedule.can_open(&group(1, 4)));
        }
        assert!(schedule.answered(first[0].group).is_empty());
        assert!(schedule.can_open(&group(3, 4)));
    }

    #[test]
    fn with_a_pool_the_rest_go_together_and_the_open_groups_fit_half_of_it() {
        let mut schedule = with_cache(256, 11_000, true);
        let first = open_all(&mut schedule, 4);
        assert_eq!(first.len(), 5);
        assert_eq!(schedule.answered(first[0].group).len(), 3);
    }

    #[test]
    fn requests_that_share_nothing_are_not_held_back() {
        assert_eq!(
            open_all(&mut with_cache(4, 2000, false), 1).len(),
            4 * 2 + SPARE_REQUESTS
        );
    }

    #[test]
    fn free_slots_share_a_group_only_if_its_answers_outweigh_its_prompt() {
        for (max_tokens, slots_used) in [(4, 1), (500, 4)] {
            let mut schedule = with_cache(4, 100_000, false);
            schedule.open(group(8, max_tokens));
            assert_eq!(
                1 + std::iter::from_fn(|| schedule.share_out()).count(),
                slots_used
            );
        }
    }
}
