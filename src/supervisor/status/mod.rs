//! Putting the planner's state and the agents' reports into words, and into the public status.
//!
//! It is written for readers. No decision depends on it.

mod figures;
mod headline;
#[cfg(test)]
mod tests;
pub(super) mod warnings;

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::plan::Plan;
use crate::config::DesiredState;
use crate::types::status::Usage;
use crate::types::{JobId, ModelId, Report, Serving};

/// All that is known of an endpoint at one moment.
pub(super) struct View<'a> {
    pub desired: &'a DesiredState,
    pub plan: &'a Plan,
    pub linked: BTreeMap<JobId, LinkedJob<'a>>,
    /// The replicas that take requests.
    pub replicas: Vec<ReadyReplica<'a>>,
}

pub(super) struct LinkedJob<'a> {
    pub report: &'a Report,
    pub usage: Option<&'a Usage>,
}

pub(super) struct ReadyReplica<'a> {
    pub job: JobId,
    pub model: ModelId,
    pub serving: &'a Serving,
}

impl<'a> View<'a> {
    /// The view of a process that has no link to any job.
    pub fn unlinked(desired: &'a DesiredState, plan: &'a Plan) -> Self {
        Self {
            desired,
            plan,
            linked: BTreeMap::new(),
            replicas: Vec::new(),
        }
    }

    fn ends_at(&self) -> Option<Timestamp> {
        let planner = &self.plan.planner;
        planner
            .expected_end()
            .map(|end| planner.clock().on_the_wall(end))
    }
}
