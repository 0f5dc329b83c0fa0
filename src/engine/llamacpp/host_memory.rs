//! What `llama-server` keeps in the node's memory, also when Ollama runs it.
//!
//! A sliding window or a recurrent state cannot be wound back. So each slot keeps copies of it, by default 32, to reuse
//! a prompt's start.

use crate::engine::Invocation;
use crate::store::Shape;
use crate::types::units::GIB;

/// The prompt cache would take up to 8 GiB, which is more than a job's spare memory.
const PROMPT_CACHE_MIB: u32 = 1024;
const MAX_CHECKPOINTS: u64 = 4;
/// For all slots together, as long as each can have one.
const CHECKPOINT_BUDGET: u64 = 16 * GIB;
/// Each slot's token is sampled on the CPU in turn, so more add little.
const DEFAULT_MAX_SLOTS: u32 = 128;

/// How many checkpoints the budget holds.
fn affordable(shape: &Shape) -> u64 {
    CHECKPOINT_BUDGET
        .checked_div(shape.checkpoint())
        .unwrap_or(u64::MAX)
}

pub(in crate::engine) fn most_slots(shape: &Shape) -> u32 {
    affordable(shape).clamp(1, DEFAULT_MAX_SLOTS.into()) as u32
}

fn checkpoints_each(shape: &Shape, slots: u32) -> u64 {
    (affordable(shape) / u64::from(slots.max(1))).clamp(1, MAX_CHECKPOINTS)
}

/// The most that this many slots, or fewer, keep.
pub(in crate::engine) fn of_checkpoints(shape: &Shape, slots: u32) -> u64 {
    let slots = u64::from(slots);
    affordable(shape)
        .clamp(slots, slots * MAX_CHECKPOINTS)
        .saturating_mul(shape.checkpoint())
}

/// These are variables because an older build ignores those that it does not know, and refuses such flags.
pub(in crate::engine) fn limit(server: &mut Invocation, shape: &Shape, slots: u32) {
    server.env("LLAMA_ARG_CACHE_RAM", PROMPT_CACHE_MIB);
    server.env("LLAMA_ARG_CTX_CHECKPOINTS", checkpoints_each(shape, slots));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::shape_for_tests;

    #[test]
    fn what_is_counted_for_the_most_slots_covers_the_checkpoints_of_any_fewer() {
        let shape = shape_for_tests(
            "gemma3",
            [60, 8192, 32, 16],
            &[("attention.sliding_window", 1024)],
        );
        let counted = of_checkpoints(&shape, most_slots(&shape));
        assert!((15 * GIB..=CHECKPOINT_BUDGET).contains(&counted));
        for slots in 1..=most_slots(&shape) {
            assert!(
                checkpoints_each(&shape, slots) * u64::from(slots) * shape.checkpoint() <= counted
            );
        }
        assert_eq!(
            of_checkpoints(&shape_for_tests("llama", [32, 4096, 32, 8], &[]), 128),
            0
        );
    }
}
