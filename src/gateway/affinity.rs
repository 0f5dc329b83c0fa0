//! Which replica has seen the start of a prompt, and so probably has it cached. Only hashes are kept.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::value::RawValue;

/// In bytes. Shorter prefixes are quick to evaluate anywhere.
const BLOCK: usize = 512;
const MAX_PREFIXES: usize = 256;
const GENERATION: usize = 1 << 15;

/// A prompt up to the end of each of its messages, and of each block within one. The shortest is first.
#[derive(Clone, Debug, Default)]
pub(super) struct Prefixes {
    hashes: Vec<Prefix>,
    /// Of the whole prompt.
    length: usize,
}

#[derive(Clone, Copy, Debug)]
struct Prefix {
    is_within_message: bool,
    hash: u64,
    length: usize,
}

/// Where the longest prefix of a prompt has gone before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Match<K> {
    pub replica: K,
    /// In bytes. Within a message, the two may be alike for most of one more block, which is counted.
    pub length: usize,
    /// Whether it was a whole prompt, as a conversation's last turn is. Otherwise the two only begin alike.
    pub continues: bool,
}

impl Prefixes {
    /// `prompt` is JSON: a list of messages, or anything else. `system` comes before it. They can match only prompts
    /// that use the same `cache`.
    pub fn of(cache: impl Hash, system: &[u8], prompt: &[u8]) -> Self {
        let mut prefixes = Self::default();
        if system.len() + prompt.len() < BLOCK {
            return prefixes;
        }
        let is_list_of_messages = prompt
            .strip_prefix(b"[")
            .is_some_and(|rest| rest.trim_ascii_start().starts_with(b"{"));
        let messages = is_list_of_messages
            .then(|| serde_json::from_slice::<Vec<&RawValue>>(prompt).ok())
            .flatten();
        let pieces = messages.map_or(vec![prompt], |all| {
            all.iter().map(|message| message.get().as_bytes()).collect()
        });
        let mut hasher = DefaultHasher::new();
        cache.hash(&mut hasher);
        for block in [system]
            .into_iter()
            .chain(pieces)
            .flat_map(|piece| piece.chunks(BLOCK))
        {
            hasher.write(block);
            prefixes.length += block.len();
            if prefixes.length >= BLOCK {
                prefixes.hashes.push(Prefix {
                    is_within_message: block.len() == BLOCK,
                    hash: hasher.finish(),
                    length: prefixes.length,
                });
            }
            if prefixes.hashes.len() == MAX_PREFIXES {
                break;
            }
        }
        prefixes
    }

    /// In bytes. It is 0 for a prompt too short to be worth a detour.
    pub fn length(&self) -> usize {
        self.length
    }
}

/// Two generations, of which the older is dropped whole, bound the memory.
#[derive(Default)]
pub(super) struct Affinity<K> {
    recent: HashMap<u64, Match<K>>,
    older: HashMap<u64, Match<K>>,
}

impl<K: Copy> Affinity<K> {
    pub fn longest_match(&self, prefixes: &Prefixes) -> Option<Match<K>> {
        let known = |prefix: &Prefix| {
            self.recent
                .get(&prefix.hash)
                .or(self.older.get(&prefix.hash))
        };
        prefixes.hashes.iter().rev().find_map(known).copied()
    }

    pub fn remember(&mut self, prefixes: &Prefixes, replica: K) {
        if self.recent.len() >= GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        for prefix in &prefixes.hashes {
            let length = prefix.length + if prefix.is_within_message { BLOCK } else { 0 };
            let continues = prefix.length == prefixes.length;
            self.recent.insert(
                prefix.hash,
                Match {
                    replica,
                    length,
                    continues,
                },
            );
        }
    }
}
