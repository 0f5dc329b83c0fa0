//! The user's changes to a running endpoint.

use std::time::Duration;

use super::{World, chain_spec};
use crate::config::End;
use crate::error::Result;
use crate::supervisor::planner::{Amendment, Clock, Planner};
use crate::types::ChainId;

const MAX_CHAINS: usize = 3;

/// All that a planner holds, but for the time at which it was last asked.
fn snapshot(planner: &Planner) -> String {
    format!(
        "{:?}",
        Planner {
            clock: Clock::default(),
            ..planner.clone()
        }
    )
}

impl World {
    /// As `llmjob set` does it: a change is saved at once, or else refused.
    pub fn set(&mut self, change: impl FnOnce(&mut Amendment)) -> Result<()> {
        let mut amendment = self.planner.unamended();
        change(&mut amendment);
        let before = self.planner.clone();
        if let Err(error) = self.planner.amend(amendment.clone(), self.clock()) {
            assert!(error.hint().is_some(), "{error} has no hint");
            assert_eq!(
                snapshot(&self.planner),
                snapshot(&before),
                "a refusal changed something"
            );
            return Err(error);
        }
        self.saved = self.planner.clone();
        self.highest_budget = self
            .highest_budget
            .max(amendment.budget.unwrap_or(u64::MAX));
        if amendment.end.is_some() || amendment.budget != before.policy.budget {
            // To ask for more is to take back the cancelling of a successor.
            self.cancellations
                .retain(|cancelled| !cancelled.was_successor);
        }
        if let Some(chains) = amendment.chains {
            self.chains = chains;
        }
        Ok(())
    }

    pub fn add_chain(&mut self, is_on_demand: bool) -> Result<()> {
        let mut chains = self.chains.clone();
        chains.insert(ChainId(self.chains_ever), chain_spec(is_on_demand));
        self.chains_ever += 1;
        self.set(|amendment| amendment.chains = Some(chains))
    }

    pub fn remove_last_chain(&mut self) -> Result<()> {
        let mut chains = self.chains.clone();
        chains.pop_last();
        self.set(|amendment| amendment.chains = Some(chains))
    }

    /// Gives the first chain other replicas.
    pub fn change_replicas(&mut self, needs_new_job: bool) -> Result<()> {
        let mut chains = self.chains.clone();
        let spec = chains.values_mut().next().unwrap();
        spec.generation += 1;
        if needs_new_job {
            spec.resized_at = spec.generation;
        }
        self.set(|amendment| amendment.chains = Some(chains))
    }

    /// It may well be refused.
    pub(super) fn change_at_random(&mut self) {
        let length = Duration::from_secs(100 + self.dice.below(400));
        let idle = self.dice.maybe(2, 20..120).map(Duration::from_secs);
        let budget = self.dice.maybe(4, 300..6000);
        let is_on_demand = self.dice.below(3) == 0;
        let outcome = match self.dice.below(10) {
            0 => self.set(|amendment| amendment.end = Some(End::Later(length))),
            1 => self.set(|amendment| amendment.end = Some(End::FromNow(length))),
            2 => self.set(|amendment| amendment.walltime = Some(length)),
            3 => self.set(|amendment| amendment.idle = idle),
            4 => self.set(|amendment| amendment.budget = budget),
            5 if self.chains.len() < MAX_CHAINS => self.add_chain(is_on_demand),
            6 if self.chains.len() > 1 => self.remove_last_chain(),
            7 => self.change_replicas(true),
            8 if self.chains.len() < MAX_CHAINS => {
                let is_broken = self.dice.below(2) == 0;
                self.add_model(is_broken).map(drop)
            }
            _ => self.change_replicas(false),
        };
        outcome.ok();
    }
}
