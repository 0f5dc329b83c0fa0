//! Those who may use an endpoint: its owner, and each person whom the owner has given a key.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::HeaderValue;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::meter::Counters;
use crate::batch::BatchStore;
use crate::store::Digest;
use crate::types::status::{KeyStatus, OWNER};

/// How each personal key starts. It tells one that has been removed from the filler that clients send in place of a key.
pub(crate) const KEY_PREFIX: &str = "llmjob-key-";

/// A personal key, as it is saved. A key is random, so its digest needs no salt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SavedKey {
    pub version: u32,
    pub person: String,
    pub digest: Digest,
    pub created_at: Timestamp,
    pub max_in_flight: Option<u32>,
}

/// A person who is given a new key gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct UserId(u32);

const OWNERS_ID: UserId = UserId(0);

pub(crate) struct User {
    pub(super) id: UserId,
    pub name: String,
    /// Comparing digests takes the same time wherever a guess goes wrong.
    key: Digest,
    /// Stands for them to the engines, which keep each one's cache apart.
    pub(super) cache_owner: HeaderValue,
    created_at: Option<Timestamp>,
    pub(super) max_in_flight: Option<u32>,
    pub(super) counters: Counters,
    pub(super) batches: Arc<BatchStore>,
    /// Cancelled when their key is removed.
    pub(super) removal: CancellationToken,
}

pub(super) struct Users {
    pub owner: Arc<User>,
    holders: Vec<Arc<User>>,
    /// Of everyone but the owner who has ever had a key. They go on if that person gets another.
    counters: BTreeMap<String, Counters>,
    keys_ever: u32,
}

/// It stays the same under a new supervisor, and tells nothing of the key.
fn cache_owner(key: Digest) -> HeaderValue {
    let digits = &Digest::of(format!("cache of {key}")).hex()[..16];
    u64::from_str_radix(digits, 16).unwrap_or_default().into()
}

impl User {
    pub(super) fn is_owner(&self) -> bool {
        self.id == OWNERS_ID
    }

    /// All but the requests that wait and are in flight, which the queue knows.
    pub(super) fn status(&self) -> KeyStatus {
        KeyStatus {
            name: self.name.clone(),
            created_at: self.created_at,
            max_in_flight: self.max_in_flight,
            removed: false,
            counts: self.counters.counts(),
        }
    }
}

impl Users {
    /// The counts carry on from `earlier`, which another supervisor may have made.
    pub fn new(owners_key: &str, owners_batches: Arc<BatchStore>, earlier: &[KeyStatus]) -> Self {
        let mut counters: BTreeMap<_, _> = earlier
            .iter()
            .map(|key| (key.name.clone(), Counters::starting_at(&key.counts)))
            .collect();
        let owner = User {
            id: OWNERS_ID,
            name: OWNER.into(),
            key: Digest::of(owners_key),
            cache_owner: cache_owner(Digest::of(owners_key)),
            created_at: None,
            max_in_flight: None,
            counters: counters.remove(OWNER).unwrap_or_default(),
            batches: owners_batches,
            removal: CancellationToken::new(),
        };
        Self {
            owner: owner.into(),
            holders: Vec::new(),
            counters,
            keys_ever: 0,
        }
    }

    /// The owner, and then the others.
    pub fn all(&self) -> impl Iterator<Item = &Arc<User>> {
        std::iter::once(&self.owner).chain(&self.holders)
    }

    /// Also if their keys have been removed since.
    pub fn has_had_holders(&self) -> bool {
        !self.counters.is_empty()
    }

    pub fn has_holders(&self) -> bool {
        !self.holders.is_empty()
    }

    pub fn with_key(&self, key: &Digest) -> Option<&Arc<User>> {
        self.all().find(|person| person.key == *key)
    }

    pub fn add(&mut self, key: SavedKey, batches: Arc<BatchStore>) -> Arc<User> {
        self.keys_ever += 1;
        let person = Arc::new(User {
            id: UserId(self.keys_ever),
            counters: self.counters.entry(key.person.clone()).or_default().clone(),
            name: key.person,
            key: key.digest,
            cache_owner: cache_owner(key.digest),
            created_at: Some(key.created_at),
            max_in_flight: key.max_in_flight,
            batches,
            removal: CancellationToken::new(),
        });
        self.holders.push(person.clone());
        person
    }

    /// Returns the names of those who have lost their key.
    pub fn keep_only(&mut self, keys: &[SavedKey]) -> Vec<String> {
        let mut names = Vec::new();
        for person in self
            .holders
            .extract_if(.., |person| keys.iter().all(|key| key.digest != person.key))
        {
            person.removal.cancel();
            names.push(person.name.clone());
        }
        names
    }

    /// Those who have used a key that they no longer have.
    pub fn former(&self) -> impl Iterator<Item = KeyStatus> {
        let is_former = |name: &str| self.holders.iter().all(|person| person.name != name);
        self.counters
            .iter()
            .filter(move |(name, counters)| is_former(name) && counters.requests.get() > 0)
            .map(|(name, counters)| KeyStatus {
                name: name.clone(),
                removed: true,
                counts: counters.counts(),
                ..KeyStatus::default()
            })
    }
}

#[cfg(test)]
impl User {
    pub(super) fn for_test(id: u32, max_in_flight: Option<u32>) -> Arc<Self> {
        Arc::new(Self {
            id: UserId(id),
            name: id.to_string(),
            key: Digest::of(""),
            cache_owner: id.into(),
            created_at: None,
            max_in_flight,
            counters: Counters::default(),
            batches: BatchStore::open("/nonexistent".into()).unwrap(),
            removal: CancellationToken::new(),
        })
    }
}
