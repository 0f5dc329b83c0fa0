//! Choosing a slot for each request, so that it reuses only what its own owner has left there.
//!
//! llama.cpp has no salt for its cache. But a request that names its slot is matched with that slot alone, and one with
//! `cache_prompt` off reads nothing.
//!
//! In a shared cache, each step attends over what the idle slots hold too. So those that are unlikely to be used again
//! are the first to be overwritten, or else are emptied.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use memchr::memmem;

use crate::engine::CacheOwner;
use crate::openai::{Fields, Sequence};
use crate::os::lock;

/// This many of the idle slots that were used last keep their prompts, and others do up to [`IDLE_TOKENS`] in all.
pub(super) const RECENT_SLOTS: usize = 4;
const IDLE_TOKENS: u32 = 16_384;
/// A prompt that has been carried on from is kept this long, whatever its size.
const CONVERSATION_PAUSE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(super) struct Slots(Arc<Mutex<SlotTable>>);

struct SlotTable {
    slots: Vec<CacheSlot>,
    /// Requests in flight that llama.cpp may put in any slot.
    unplaced: usize,
    /// Counts requests. It tells which slot was used longest ago.
    clock: u64,
    /// When the latest of the unplaced requests ended.
    unplaced_until: u64,
}

#[derive(Clone, Default)]
struct CacheSlot {
    is_busy: bool,
    used_at: u64,
    /// `None` unless it is certain whose prompt the slot holds.
    holds: Option<(CacheOwner, Bytes)>,
    /// What its prompt takes of a shared cache.
    tokens: u32,
    /// When a request last carried on from its prompt.
    continued_at: Option<Instant>,
    /// When it answered a request that another was to follow.
    awaited_since: Option<Instant>,
}

impl CacheSlot {
    fn is_awaited(&self) -> bool {
        self.awaited_since
            .is_some_and(|since| since.elapsed() < Sequence::FOLLOWER_TIMEOUT)
    }
}

/// One request's hold on a slot, for as long as it is answered.
pub(super) struct Booking {
    slots: Slots,
    /// `None` if llama.cpp chooses.
    position: Option<usize>,
    booked_at: u64,
    contents: (CacheOwner, Bytes),
    has_answered: bool,
    /// Whether a request that starts alike is sent as soon as this one is answered.
    is_followed: bool,
}

fn shared_length(one: &[u8], other: &[u8]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}

impl Slots {
    pub fn new(count: u32) -> Self {
        let slots = vec![CacheSlot::default(); count as usize];
        Self(Arc::new(Mutex::new(SlotTable {
            slots,
            unplaced: 0,
            clock: 0,
            unplaced_until: 0,
        })))
    }

    /// For a request that shares the cache with anyone.
    pub fn book_any(&self) -> Booking {
        self.booking(&mut lock(&self.0), None, Default::default())
    }

    /// Books each slot that should be emptied, and gives its number.
    pub fn book_stale(&self) -> Vec<(usize, Booking)> {
        let mut table = lock(&self.0);
        let mut bookings = Vec::new();
        for at in table.stale() {
            bookings.push((at, self.booking(&mut table, Some(at), Default::default())));
            table.slots[at].used_at = 0;
        }
        bookings
    }

    /// Names the slot in the request, and says whether it may read that slot's cache. Its prompt takes `tokens` of a
    /// shared cache, or 0 if there is none.
    pub fn book(
        &self,
        owner: CacheOwner,
        tokens: u32,
        sequence: Sequence,
        fields: &mut Fields,
    ) -> Booking {
        let prompt = ["messages", "prompt"]
            .into_iter()
            .find_map(|name| fields.raw(name));
        let prompt = Bytes::copy_from_slice(prompt.unwrap_or_default());
        // Each further choice is copied to another slot, and a request for vectors cannot name one.
        let takes_one_slot = !prompt.is_empty()
            && ["n", "n_cmpl"]
                .iter()
                .all(|name| fields.get::<f64>(name) <= Some(1.0));

        let mut table = lock(&self.0);
        let continued = table.continued_by(owner, &prompt, sequence.follows);
        let chosen = continued.or_else(|| table.least_useful());
        let position = chosen.filter(|_| takes_one_slot);
        let holder = position.and_then(|at| table.slots[at].holds.as_ref());
        let may_read_any = owner == CacheOwner::default();
        if !may_read_any && holder.is_none_or(|(holder, _)| *holder != owner) {
            fields.set("cache_prompt", &false);
        }
        // Left to itself it takes the slot with the most similar prompt, and its answer tells which that was.
        fields.set("id_slot", &chosen.map_or(-1, |at| at as i64));
        let mut booking = self.booking(&mut table, position, (owner, prompt));
        booking.is_followed = sequence.is_followed;
        if let Some(at) = position {
            table.slots[at].tokens = tokens;
            // A batch says for itself whether more will come.
            let is_conversation = continued.is_some() && sequence == Sequence::default();
            table.slots[at].continued_at = is_conversation.then(Instant::now);
        }
        booking
    }

    fn booking(
        &self,
        table: &mut SlotTable,
        position: Option<usize>,
        contents: (CacheOwner, Bytes),
    ) -> Booking {
        table.clock += 1;
        match position {
            Some(at) => {
                table.slots[at] = CacheSlot {
                    is_busy: true,
                    used_at: table.clock,
                    ..CacheSlot::default()
                }
            }
            None => {
                if table.unplaced == 0 {
                    table.slots.iter_mut().for_each(|slot| slot.holds = None);
                }
                table.unplaced += 1;
            }
        }
        Booking {
            slots: self.clone(),
            position,
            booked_at: table.clock,
            contents,
            has_answered: false,
            is_followed: false,
        }
    }
}

impl SlotTable {
    fn idle(&self) -> impl Iterator<Item = (usize, &CacheSlot)> {
        self.slots
            .iter()
            .enumerate()
            .filter(|(_, slot)| !slot.is_busy)
    }

    /// The owner's slot that holds most of the prompt, unless that would lose most of what it holds. A slot that awaits
    /// a follower is only for one, and is for it however little they share.
    fn continued_by(&self, owner: CacheOwner, prompt: &[u8], follows: bool) -> Option<usize> {
        let reuse = |(at, slot): (usize, &CacheSlot)| {
            let (_, held) = slot.holds.as_ref().filter(|(holder, _)| *holder == owner)?;
            let shared = shared_length(held, prompt);
            let is_worth_it = if slot.is_awaited() {
                follows
            } else {
                shared * 2 >= held.len()
            };
            is_worth_it.then_some((shared, at))
        };
        self.idle().filter_map(reuse).max().map(|(_, at)| at)
    }

    /// One that would be emptied anyway, or else the one that has been idle longest.
    fn least_useful(&self) -> Option<usize> {
        let oldest = self
            .idle()
            .min_by_key(|(_, slot)| (slot.is_awaited(), slot.used_at));
        self.stale().pop().or(oldest.map(|(at, _)| at))
    }

    /// The idle slots whose prompts are not worth their room, the oldest last.
    fn stale(&self) -> Vec<usize> {
        let mut filled: Vec<_> = self
            .idle()
            .filter(|(_, slot)| slot.tokens > 0 && !slot.is_awaited())
            .collect();
        filled.sort_by_key(|(_, slot)| Reverse(slot.used_at));
        let mut tokens: u32 = 0;
        let mut stale = Vec::new();
        for (rank, (at, slot)) in filled.into_iter().enumerate() {
            if slot
                .continued_at
                .is_some_and(|at| at.elapsed() < CONVERSATION_PAUSE)
            {
                continue;
            }
            tokens = tokens.saturating_add(slot.tokens);
            if rank >= RECENT_SLOTS && tokens > IDLE_TOKENS {
                stale.push(at);
            }
        }
        stale
    }
}

impl Booking {
    /// A request that is refused or abandoned may never reach its slot. One that has had a token has.
    pub fn note_output(&mut self, output: &[u8]) {
        let has = |mark: &[u8]| memmem::find(output, mark).is_some();
        self.has_answered = self.has_answered
            || (self.position.is_some()
                && (has(b"\"choices\"") || has(b"\"content\"") || has(b"\"timings\"")));
    }
}

impl Drop for Booking {
    fn drop(&mut self) {
        let mut table = lock(&self.slots.0);
        let Some(at) = self.position else {
            table.unplaced -= 1;
            table.unplaced_until = table.clock;
            return;
        };
        let is_certain =
            self.has_answered && table.unplaced == 0 && table.unplaced_until < self.booked_at;
        table.slots[at].is_busy = false;
        table.slots[at].awaited_since = (self.is_followed && self.has_answered).then(Instant::now);
        if !self.has_answered {
            // llama.cpp may not have noticed that its client has left, and the next request would wait for it.
            table.slots[at].tokens = 0;
        }
        table.slots[at].holds = is_certain.then(|| std::mem::take(&mut self.contents));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADA: CacheOwner = CacheOwner(Some(1));
    const BEN: CacheOwner = CacheOwner(Some(2));

    /// The slot, and whether its cache may be read.
    fn ask(slots: &Slots, owner: CacheOwner, prompt: &str, output: &str) -> (i64, bool) {
        let mut fields = Fields::default();
        fields.set("prompt", &prompt);
        fields.set("id_slot", &1);
        slots
            .book(owner, prompt.len() as u32, Sequence::default(), &mut fields)
            .note_output(output.as_bytes());
        (
            fields.get("id_slot").unwrap(),
            fields.get("cache_prompt").unwrap_or(true),
        )
    }

    const TOKEN: &str = r#"{"choices":[]}"#;

    #[test]
    fn a_conversation_returns_to_its_slot_and_nobody_else_reads_it() {
        let slots = Slots::new(2);
        assert_eq!(ask(&slots, ADA, "a secret", TOKEN), (0, false));
        assert_eq!(ask(&slots, BEN, "a secret", TOKEN), (1, false));
        assert_eq!(ask(&slots, BEN, "a secret, and more", TOKEN), (1, true));
        assert_eq!(ask(&slots, ADA, "a secret, too", TOKEN), (0, true));
    }

    #[test]
    fn a_run_of_unrelated_prompts_keeps_to_a_few_slots_and_spares_a_conversation() {
        let slots = Slots::new(64);
        let talk = "talk ".repeat(4000);
        ask(&slots, ADA, &talk, TOKEN);
        ask(&slots, ADA, &format!("{talk} more"), TOKEN);
        let document = |number: u32| format!("{number} ").repeat(3000);
        let used = (10..60).map(|number| ask(&slots, ADA, &document(number), TOKEN).0);
        assert_eq!(used.max(), Some(5));
        assert_eq!(
            ask(&slots, ADA, &format!("{talk} more, yet"), TOKEN),
            (0, true)
        );
    }

    #[test]
    fn a_slot_is_kept_for_the_request_that_is_known_to_follow() {
        let slots = Slots::new(2);
        let ask = |prompt: &str, follows, is_followed| {
            let mut fields = Fields::of(serde_json::json!({ "prompt": prompt }));
            slots
                .book(
                    ADA,
                    100,
                    Sequence {
                        follows,
                        is_followed,
                    },
                    &mut fields,
                )
                .note_output(TOKEN.as_bytes());
            fields.get::<i64>("id_slot").unwrap()
        };
        assert_eq!(ask("Read this: one. Is it long?", false, true), 0);
        assert_eq!(ask("Read this: two. Is it long?", false, false), 1);
        assert_eq!(ask("Read this: one more. Is it long?", false, false), 1);
        assert_eq!(ask("Read this: one. Is it kind?", true, false), 0);
    }

    #[test]
    fn what_a_burst_has_left_behind_is_emptied() {
        let slots = Slots::new(64);
        let book = |number: u32| {
            let mut fields = Fields::default();
            fields.set("prompt", &number);
            let mut booking = slots.book(ADA, 2048, Sequence::default(), &mut fields);
            booking.note_output(TOKEN.as_bytes());
            booking
        };
        drop(Vec::from_iter((0..40).map(book)));
        assert_eq!(slots.book_stale().len(), 32);
        assert_eq!(slots.book_stale().len(), 0);
    }

    #[test]
    fn a_slot_is_not_won_by_a_request_that_was_refused() {
        let slots = Slots::new(1);
        ask(&slots, ADA, "a secret", TOKEN);
        assert_eq!(ask(&slots, BEN, "a secret", r#"{"error":{}}"#), (0, false));
        assert_eq!(ask(&slots, BEN, "a secret", TOKEN), (0, false));
    }

    #[test]
    fn nothing_is_certain_beside_a_request_that_may_take_any_slot() {
        let slots = Slots::new(1);
        ask(&slots, ADA, "a secret", TOKEN);
        let unplaced = slots.book_any();
        assert_eq!(ask(&slots, ADA, "a secret", TOKEN), (0, false));
        drop(unplaced);
        assert_eq!(ask(&slots, ADA, "a secret", TOKEN), (0, false));
        assert_eq!(ask(&slots, ADA, "a secret", TOKEN), (0, true));
    }

    #[test]
    fn a_request_for_several_answers_is_not_drawn_to_a_similar_prompt() {
        let slots = Slots::new(2);
        ask(&slots, ADA, "a secret", TOKEN);
        let mut fields = Fields::parse(&r#"{"prompt": "a secret", "n_cmpl": 2}"#.into()).unwrap();
        slots.book(BEN, 0, Sequence::default(), &mut fields);
        assert_eq!(
            (fields.get("id_slot"), fields.get("cache_prompt")),
            (Some(1), Some(false))
        );
    }
}
