//! Putting the planner's state and the agents' reports into words, and into the public status.

mod figures;
mod headline;
mod status;
pub(super) mod warnings;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::record::Plan;
use crate::config::DesiredState;
use crate::gateway::queue::Replica;
use crate::link::Link;
use crate::types::status::Usage;
use crate::types::{JobId, Report};

/// A job whose link is up.
pub(super) struct Linked {
    pub link: Link,
    pub report: Report,
    pub usage: Option<Usage>,
    /// When its agent has been told that the endpoint ends.
    pub announced_end: Option<Timestamp>,
}

/// All that is known of an endpoint at one moment.
pub(super) struct View<'a> {
    pub desired: &'a DesiredState,
    pub plan: &'a Plan,
    pub linked: &'a BTreeMap<JobId, Linked>,
    /// Those that take requests.
    pub replicas: &'a [Arc<Replica>],
}

impl View<'_> {
    fn ends_at(&self) -> Option<Timestamp> {
        let planner = &self.plan.planner;
        planner
            .expected_end()
            .map(|end| planner.clock().on_the_wall(end))
    }
}
