//! What becomes of a model that has no place yet, or that cannot be served.
//!
//! A model that was added to a running endpoint is *on trial* until it has served. If it fails, it is dropped and the
//! rest go on. A model that the endpoint was started with ends the endpoint if it never serves. None of this is saved:
//! a new supervisor learns it again from the jobs and their agents' reports.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::{Outcome, Planner, after};
use crate::error::Error;
use crate::os::clock::Reading;
use crate::types::status::EndReason;
use crate::types::{JobId, ModelId};

/// After a repair has failed for a passing reason.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// Where the layout has a model that is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    Unplaced,
    /// It gets its place once it is on the target.
    Fetching,
    /// It is another model's turn.
    Waiting,
    OnTrial,
    Established,
}

pub(crate) type Placements = BTreeMap<ModelId, Placement>;

/// A replica that has either become ready or failed, as its agent reports it.
#[derive(Clone, Debug)]
pub(crate) struct ReplicaOutcome {
    pub model: ModelId,
    pub is_on_trial: bool,
    /// How many copies of its model come before it in its job.
    pub earlier_copies: u32,
    pub failure: Option<Error>,
}

/// A change to the endpoint that its owner has not asked for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Repair {
    Place(BTreeSet<ModelId>),
    DropModel { model: ModelId, error: Error },
    LowerReplicas { count: u32, error: Error },
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Review {
    pub passed_trial: Vec<ModelId>,
    /// Models that have served and no longer will, while others go on. Each comes with the reason.
    pub lost: Vec<(ModelId, String)>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct ModelHealth {
    seen_ready: BTreeSet<ModelId>,
    to_drop: BTreeMap<ModelId, Error>,
    failed_copies: BTreeMap<JobId, FailedCopy>,
    no_repair_before: Timestamp,
}

/// The first further copy of a model that a job could not start.
#[derive(Clone, Debug)]
struct FailedCopy {
    earlier_copies: u32,
    error: Error,
    /// Its chain's generation when this was reported. A later one has other replicas.
    generation: u32,
}

impl Planner {
    pub(super) fn note_replicas(&mut self, job: JobId, mut replicas: Vec<ReplicaOutcome>) {
        let Some(generation) = self.generation_wanted_of(job) else {
            return;
        };
        self.models.failed_copies.remove(&job);
        replicas.sort_by_key(|replica| replica.earlier_copies);
        for ReplicaOutcome {
            model,
            is_on_trial,
            earlier_copies,
            failure,
        } in replicas
        {
            let Some(error) = failure else {
                self.models.seen_ready.insert(model);
                continue;
            };
            if is_on_trial || earlier_copies == 0 {
                self.models.to_drop.entry(model).or_insert(error);
            } else {
                self.models.failed_copies.entry(job).or_insert(FailedCopy {
                    earlier_copies,
                    error,
                    generation,
                });
            }
        }
    }

    /// A target that is out of reach is no reason to give up on a model.
    pub(super) fn repair_failed(
        &mut self,
        models: BTreeSet<ModelId>,
        error: Error,
        now: Timestamp,
    ) {
        if models.is_empty() || error.is_unanswered() {
            self.models.no_repair_before = after(now, RETRY_PAUSE);
            return;
        }
        for model in models {
            self.models.to_drop.entry(model).or_insert(error.clone());
        }
    }

    /// Whether an amendment has yet to take its full effect, or a model has yet to be placed or dropped.
    pub fn is_unsettled(&self, placements: &Placements) -> bool {
        let is_pending = |(model, placement): (&ModelId, &Placement)| {
            matches!(placement, Placement::Unplaced | Placement::Fetching)
                || self.models.to_drop.contains_key(model)
        };
        self.is_changing() || (!self.is_stopping() && placements.iter().any(is_pending))
    }

    /// Ends the trial of each model that serves, and gives up on each that has lost its jobs without ever serving.
    pub fn review_models(&mut self, placements: &Placements, reading: Reading) -> Review {
        let now = self.clock.advance(reading);
        let mut review = Review::default();
        if self.is_stopping() {
            return review;
        }
        if !self.is_changing() {
            let on_trial = placements
                .iter()
                .filter(|(_, placement)| **placement == Placement::OnTrial);
            review.passed_trial = on_trial
                .map(|(model, _)| *model)
                .filter(|model| self.models.seen_ready.contains(model))
                .collect();
        }

        let lost: BTreeMap<_, _> = self
            .lost_models()
            .into_iter()
            .map(|(model, outcome)| (model, outcome.clone()))
            .collect();
        // Once all are lost, the endpoint ends as its last job did.
        if placements
            .iter()
            .all(|(model, placement)| *placement == Placement::Waiting || lost.contains_key(model))
        {
            return review;
        }
        for (model, outcome) in lost {
            let was_seen_ready = self.models.seen_ready.contains(&model);
            match placements.get(&model) {
                None | Some(Placement::Unplaced | Placement::Fetching | Placement::Waiting) => {}
                Some(Placement::OnTrial) if !was_seen_ready => {
                    let error = outcome.error.unwrap_or(Error::new(outcome.detail));
                    self.models.to_drop.entry(model).or_insert(error);
                }
                // The endpoint was asked for with this model, and will never have it.
                Some(_)
                    if outcome.error.is_some() && !was_seen_ready && !self.had_ready_job(model) =>
                {
                    self.begin_stop(outcome, now);
                }
                Some(_) => review.lost.push((model, outcome.detail)),
            }
        }
        review
    }

    /// Is asked while no other change is being planned.
    pub fn next_repair(&mut self, placements: &Placements, reading: Reading) -> Option<Repair> {
        let now = self.clock.advance(reading);
        if self.is_stopping() || now < self.models.no_repair_before {
            return None;
        }
        self.models
            .to_drop
            .retain(|model, _| placements.contains_key(model));
        if let Some((&model, error)) = self.models.to_drop.first_key_value() {
            let error = error.clone();
            if placements.len() > 1 {
                return Some(Repair::DropModel { model, error });
            }
            self.begin_stop(Outcome::bad(EndReason::Failed, error), now);
            return None;
        }

        let still_holds = |(job, copy): &(&JobId, &FailedCopy)| {
            self.job(**job).is_some_and(|job| job.is_linked())
                && self.generation_wanted_of(**job) == Some(copy.generation)
        };
        let failed_copies = self.models.failed_copies.iter().filter(still_holds);
        if let Some((_, copy)) = failed_copies.min_by_key(|(_, copy)| copy.earlier_copies) {
            return Some(Repair::LowerReplicas {
                count: copy.earlier_copies,
                error: copy.error.clone(),
            });
        }

        let unplaced = placements
            .iter()
            .filter(|(_, placement)| **placement == Placement::Unplaced);
        let unplaced: BTreeSet<_> = unplaced.map(|(model, _)| *model).collect();
        (!unplaced.is_empty()).then_some(Repair::Place(unplaced))
    }

    /// `None` if the job's chain is no longer part of the endpoint.
    fn generation_wanted_of(&self, job: JobId) -> Option<u32> {
        let chain = self.chains.get(&self.job(job)?.chain)?;
        (!chain.is_retired).then_some(chain.spec.generation)
    }

    fn had_ready_job(&self, model: ModelId) -> bool {
        let mut were_ready = self.jobs().filter(|job| job.ready_at.is_some());
        were_ready.any(|job| {
            self.chains
                .get(&job.chain)
                .is_some_and(|chain| chain.spec.models.contains(&model))
        })
    }
}
