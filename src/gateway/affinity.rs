//! Which replica has seen the start of a prompt, and so probably has it cached. Only hashes are kept.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};

use crate::types::ModelId;

/// Shorter prefixes are quick to evaluate anywhere.
const BLOCK: usize = 512;
const MOST_BLOCKS: usize = 256;
const GENERATION: usize = 1 << 15;

/// A hash for each whole block of a prompt, which covers all the blocks before it too.
#[derive(Clone, Debug, Default)]
pub(super) struct Prefixes(Vec<u64>);

impl Prefixes {
    pub fn of(model: ModelId, prompt: &[u8]) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write_u32(model.0);
        let mut hashes = Vec::new();
        for block in prompt.chunks_exact(BLOCK).take(MOST_BLOCKS) {
            hasher.write(block);
            hashes.push(hasher.finish());
        }
        Self(hashes)
    }
}

/// Two generations, of which the older is dropped whole, bound the memory.
#[derive(Default)]
pub(super) struct Affinity<K> {
    recent: HashMap<u64, K>,
    older: HashMap<u64, K>,
}

impl<K: Copy> Affinity<K> {
    /// The replica that last got the longest prefix that any has seen.
    pub fn favourite(&self, prefixes: &Prefixes) -> Option<K> {
        prefixes
            .0
            .iter()
            .rev()
            .find_map(|hash| self.recent.get(hash).or(self.older.get(hash)))
            .copied()
    }

    pub fn remember(&mut self, prefixes: &Prefixes, replica: K) {
        if self.recent.len() >= GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent
            .extend(prefixes.0.iter().map(|hash| (*hash, replica)));
    }
}
