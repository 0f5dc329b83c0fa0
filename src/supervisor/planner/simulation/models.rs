//! Models that the user adds to a running endpoint, some of which can never load, and the planner's repairs.

use super::{MODEL, World, chain_spec};
use crate::error::{Error, Result};
use crate::supervisor::planner::{ChainSpec, Placement, Repair, ReplicaOutcome};
use crate::types::{ChainId, ModelId};

impl World {
    /// Gives it a chain of its own. A broken one fails in every job.
    pub fn add_model(&mut self, is_broken: bool) -> Result<ModelId> {
        let model = ModelId(self.chains_ever);
        let mut chains = self.chains.clone();
        chains.insert(
            ChainId(self.chains_ever),
            ChainSpec {
                models: [model].into(),
                ..chain_spec(false)
            },
        );
        self.chains_ever += 1;
        self.set(|amendment| amendment.chains = Some(chains))?;
        self.placements.insert(model, Placement::OnTrial);
        if is_broken {
            self.broken_models.insert(model);
        }
        Ok(model)
    }

    /// What the agent of a job that has loaded says of its replicas.
    pub(super) fn replica_outcomes(&self, chain: ChainId) -> Vec<ReplicaOutcome> {
        let outcome = |model: &ModelId| ReplicaOutcome {
            model: *model,
            is_on_trial: self.placements.get(model) == Some(&Placement::OnTrial),
            earlier_copies: 0,
            failure: self
                .broken_models
                .contains(model)
                .then(|| Error::new("it cannot load")),
        };
        self.chains
            .get(&chain)
            .into_iter()
            .flat_map(|spec| &spec.models)
            .map(outcome)
            .collect()
    }

    pub(super) fn repair_models(&mut self) {
        let chains = &self.chains;
        self.placements
            .retain(|model, _| chains.values().any(|spec| spec.models.contains(model)));
        for model in self
            .planner
            .review_models(&self.placements, self.clock())
            .passed_trial
        {
            assert!(
                !self.broken_models.contains(&model),
                "a model that never served has passed its trial"
            );
            self.placements.insert(model, Placement::Established);
        }
        match self.planner.next_repair(&self.placements, self.clock()) {
            None => {}
            Some(Repair::DropModel { model, .. }) => {
                assert!(
                    model != MODEL && self.placements[&model] == Placement::OnTrial,
                    "a model that has served was dropped"
                );
                let mut chains = self.chains.clone();
                chains.retain(|_, spec| !spec.models.contains(&model));
                self.set(|amendment| amendment.chains = Some(chains))
                    .unwrap();
                self.placements.remove(&model);
            }
            Some(repair) => panic!("nothing called for {repair:?}"),
        }
    }
}
