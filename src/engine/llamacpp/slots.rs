//! Choosing a slot for each request, so that it reuses only what its own owner has left there.
//!
//! llama.cpp has no salt for its cache. But a request that names its slot is matched with that slot alone, and one with
//! `cache_prompt` off reads nothing.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use memchr::memmem;

use crate::engine::CacheOwner;
use crate::openai::Fields;
use crate::os::lock;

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
}

/// One request's hold on a slot, for as long as it is answered.
pub(super) struct Booking {
    slots: Slots,
    /// `None` if llama.cpp chooses.
    position: Option<usize>,
    booked_at: u64,
    contents: (CacheOwner, Bytes),
    has_answered: bool,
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

    /// Names the slot in the request, and says whether it may read that slot's cache.
    pub fn book(&self, owner: CacheOwner, fields: &mut Fields) -> Booking {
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
        let chosen = table.choose(owner, &prompt);
        let position = chosen.filter(|_| takes_one_slot);
        let holder = position.and_then(|at| table.slots[at].holds.as_ref());
        if holder.is_none_or(|(holder, _)| *holder != owner) {
            fields.set("cache_prompt", &false);
        }
        // Left to itself it takes the slot with the most similar prompt, and its answer tells which that was.
        fields.set("id_slot", &chosen.map_or(-1, |at| at as i64));
        self.booking(&mut table, position, (owner, prompt))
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
                    holds: None,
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
        }
    }
}

impl SlotTable {
    /// The owner's slot that holds most of the prompt, unless that would lose most of what it holds; else the one that
    /// has been idle longest.
    fn choose(&self, owner: CacheOwner, prompt: &[u8]) -> Option<usize> {
        let free = || {
            self.slots
                .iter()
                .enumerate()
                .filter(|(_, slot)| !slot.is_busy)
        };
        let reuse = |(at, slot): (usize, &CacheSlot)| {
            let (_, held) = slot.holds.as_ref().filter(|(holder, _)| *holder == owner)?;
            let shared = shared_length(held, prompt);
            (shared * 2 >= held.len()).then_some((shared, at))
        };
        let best = free().filter_map(reuse).max().map(|(_, at)| at);
        best.or_else(|| {
            free()
                .min_by_key(|(_, slot)| slot.used_at)
                .map(|(at, _)| at)
        })
    }
}

impl Booking {
    /// A request that is refused or abandoned may never reach its slot. One that has had a token has.
    pub fn note_output(&mut self, output: &[u8]) {
        let has = |mark: &[u8]| memmem::find(output, mark).is_some();
        self.has_answered = self.has_answered
            || (self.position.is_some() && (has(b"\"choices\"") || has(b"\"content\"")));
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
            .book(owner, &mut fields)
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
        slots.book(BEN, &mut fields);
        assert_eq!(
            (fields.get("id_slot"), fields.get("cache_prompt")),
            (Some(1), Some(false))
        );
    }
}
