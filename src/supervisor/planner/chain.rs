//! What the planner knows of one chain.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::outcome::Outcome;
use crate::types::{ModelId, PoolId, Resources};

/// As much of a chain's template as the planner needs.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ChainSpec {
    pub pool: PoolId,
    pub resources: Resources,
    /// The GPUs that each of its jobs is charged for.
    pub gpus: u32,
    pub models: BTreeSet<ModelId>,
    /// Whether it has a job only while requests queue.
    pub is_on_demand: bool,
    /// Whether a job takes up more or fewer GPUs as its replicas change.
    pub is_elastic: bool,
    /// Counts the changes to its replicas. A job from before `resized_at` is of the wrong size.
    pub generation: u32,
    pub resized_at: u32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Chain {
    pub spec: ChainSpec,
    /// It runs on demand, and there is none.
    pub is_resting: bool,
    /// It is no longer part of the endpoint.
    pub is_retired: bool,
    /// Why it gets no more jobs.
    pub closed: Option<Outcome>,
    /// Jobs in a row that failed without ever being ready.
    pub failures: u32,
    /// Jobs in a row that were never ready, whoever's fault that was. Each makes the pause before the next longer.
    pub setbacks: u32,
    pub not_before: Option<Timestamp>,
    /// Since when requests for its models have queued while it rests, or the other chains could have done without it.
    pub out_of_step_since: Option<Timestamp>,
}

impl Chain {
    pub fn new(spec: ChainSpec) -> Self {
        Self {
            is_resting: spec.is_on_demand,
            spec,
            ..Self::default()
        }
    }

    /// Whether it should have a job.
    pub fn is_open(&self) -> bool {
        self.closed.is_none() && !self.is_resting && !self.is_retired
    }
}
