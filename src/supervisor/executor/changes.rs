//! Changing the endpoint, one change at a time. Each is planned in the background, saved, and only then made.
//!
//! A change is either the owner's request or one of the planner's repairs.

use std::collections::BTreeSet;

use tracing::{info, warn};

use super::Executor;
use super::revisions::{Finished, Proposal};
use crate::config::ChangeSet;
use crate::error::{Error, Result};
use crate::os;
use crate::registry::Condition;
use crate::registry::mailbox::Amend;
use crate::rpc::Ticket;
use crate::supervisor::placement::Situation;
use crate::supervisor::planner::{Input, Placement, Placements, Repair};
use crate::supervisor::status::warnings;
use crate::types::ModelId;
use crate::types::status::Event;

/// Why a change is being planned.
pub(super) enum Motive {
    Request(Ticket<Amend>),
    Placing(BTreeSet<ModelId>),
    Dropping { warning: String },
}

impl Executor<'_> {
    pub(super) fn placements(&self) -> Placements {
        let placement = |model: ModelId| match self.plan.layout.member(model) {
            Some(_) if self.plan.layout.turn.is_some_and(|turn| turn != model) => {
                Placement::Waiting
            }
            Some(member) if member.is_on_trial => Placement::OnTrial,
            Some(_) => Placement::Established,
            None if self.revisions.is_fetching(model) => Placement::Fetching,
            None => Placement::Unplaced,
        };
        self.publisher
            .record
            .desired
            .models
            .keys()
            .map(|model| (*model, placement(*model)))
            .collect()
    }

    /// Starts on the next change, if there is one. Returns whether there is something new to save.
    pub(super) fn take_up_changes(&mut self) -> bool {
        if self.change_under_way.is_some() {
            return false;
        }
        let was_stopping = self.plan.planner.is_stopping();
        let has_news = !was_stopping && self.review_models();

        if let Some((ticket, Amend(changes))) = self.requests.take() {
            self.start_change(Motive::Request(ticket), changes);
        } else {
            let (placements, reading) = (self.placements(), self.read_clock());
            if let Some(repair) = self.plan.planner.next_repair(&placements, reading) {
                self.start_repair(repair);
            }
        }
        has_news || self.plan.planner.is_stopping() != was_stopping
    }

    fn review_models(&mut self) -> bool {
        let (placements, reading) = (self.placements(), self.read_clock());
        let review = self.plan.planner.review_models(&placements, reading);
        let mut has_news = !review.passed_trial.is_empty();
        for model in review.passed_trial {
            self.plan.layout.end_trial(model);
        }
        let mut warnings =
            warnings::about_lost_models(&self.publisher.record.desired, &review.lost);
        warnings.extend(warnings::about_lost_replicas(&self.plan));
        for warning in warnings {
            has_news |= self.publisher.warn_once(&warning);
        }
        has_news
    }

    fn start_repair(&mut self, repair: Repair) {
        let mut changes = ChangeSet::default();
        let motive = match repair {
            Repair::Place(models) => Motive::Placing(models),
            Repair::DropModel { model, error } => {
                let name = self.publisher.record.desired.name_of(model);
                changes.remove.push(name.into());
                Motive::Dropping {
                    warning: warnings::with_cause(
                        format!("{name} cannot be served, and has been removed"),
                        &error,
                    ),
                }
            }
            Repair::LowerReplicas { count, error } => {
                changes.options.set("replicas", &count.into()).ok();
                Motive::Dropping {
                    warning: warnings::with_cause(
                        format!("a new replica cannot start, so --replicas is now {count}"),
                        &error,
                    ),
                }
            }
        };
        self.start_change(motive, changes);
    }

    fn start_change(&mut self, motive: Motive, changes: ChangeSet) {
        let desired = &self.publisher.record.desired;
        // To this change, a model that has no place and is not being placed now is still on its way.
        let mut fetching: BTreeSet<_> = desired.models.keys().copied().collect();
        fetching.retain(|model| self.plan.layout.member(*model).is_none());
        let mut fetched = Vec::new();
        if let Motive::Placing(models) = &motive {
            fetching.retain(|model| !models.contains(model));
            fetched = self.revisions.take_fetched(models);
        }
        let usage = self
            .linked
            .iter()
            .filter_map(|(job, linked)| Some((*job, linked.usage.clone()?)))
            .collect();
        let situation = Situation {
            plan: self.plan.clone(),
            usage,
            fetching,
            fetched,
        };
        self.revisions.start_planning(desired, changes, situation);
        self.change_under_way = Some(motive);
    }

    pub(super) async fn take_finished(&mut self, finished: Finished) {
        match finished {
            Finished::Fetching { model, outcome } => {
                if let Err(error) = self.revisions.finish_fetching(model, *outcome) {
                    self.repair_failed([model].into(), error);
                }
            }
            Finished::Planning(proposal) => {
                let Some(motive) = self.change_under_way.take() else {
                    return;
                };
                let outcome = match *proposal {
                    Ok(proposal) => self.commit(proposal).await,
                    Err(error) => Err(error),
                };
                self.conclude(motive, outcome);
            }
        }
    }

    fn conclude(&mut self, motive: Motive, outcome: Result<Vec<Event>>) {
        match (motive, outcome) {
            (Motive::Request(ticket), Ok(events)) => {
                info!(
                    reason = "its owner has asked",
                    "the endpoint has been changed"
                );
                self.publisher.clear(Condition::ChangeUndone);
                self.requests.accept(ticket, events);
            }
            (Motive::Request(ticket), Err(error)) => {
                info!(reason = format!("{error:#}"), "a change was refused");
                ticket.reply(Err(error));
            }
            (Motive::Placing(_), Ok(_)) => {}
            (Motive::Placing(models), Err(error)) => self.repair_failed(models, error),
            (Motive::Dropping { warning }, Ok(_)) => {
                // Of several, the first is the one that `wait` fails with.
                if self
                    .publisher
                    .record
                    .conditions
                    .contains_key(&Condition::ChangeUndone)
                {
                    self.publisher.warn_once(&warning);
                } else {
                    self.publisher.raise(Condition::ChangeUndone, warning);
                }
            }
            (Motive::Dropping { .. }, Err(error)) => self.repair_failed(BTreeSet::new(), error),
        }
    }

    fn repair_failed(&mut self, models: BTreeSet<ModelId>, error: Error) {
        warn!(
            error = format!("{error:#}"),
            "a change has not gone through"
        );
        if models.is_empty() || error.is_unanswered() {
            self.note_fault(error.clone());
        }
        self.absorb(Input::RepairFailed { models, error });
    }

    /// Nothing is changed unless the planner takes the amendment, and the disk the new record.
    async fn commit(
        &mut self,
        Proposal {
            mut desired,
            revision,
            events,
        }: Proposal,
    ) -> Result<Vec<Event>> {
        let has_new_end = revision.amendment.end.is_some();
        let reading = self.read_clock();
        let former_end = self.plan.planner.expected_end();
        let mut plan = self.plan.clone();
        plan.planner.amend(revision.amendment, reading)?;
        plan.layout = revision.layout;
        if let Some(length) = plan.planner.policy().keep_for.filter(|_| has_new_end) {
            desired.keep_for(length)?;
        }

        let mut record = self.publisher.record.clone();
        record.status.change_models(&record.desired, &desired);
        record.status.changing = true;
        let before = std::mem::replace(&mut record.desired, desired);
        record.first_desired.get_or_insert(before);
        record.plan = Some(plan.to_saved());
        let dir = self.publisher.dir.clone();
        self.publisher.record = os::blocking(move || dir.save(&record).map(|()| record)).await?;

        for (chain, template) in &self.plan.layout.chains {
            self.former_replicas.extend(
                template
                    .replicas()
                    .map(|(replica, model)| ((*chain, replica), model)),
            );
        }
        self.plan = plan;
        // The queue turns away a request for a model that it does not expect, so it hears of a new one before clients do.
        self.update_routes();
        self.publisher.offer_models();
        if self.plan.planner.expected_end() != former_end {
            self.publisher.clear(Condition::TimeNearlyUp);
            self.publisher.clear(Condition::BatchOverruns);
        }
        self.publisher.clear(Condition::BudgetTooSmall);

        let desired = &self.publisher.record.desired;
        self.revisions.stop_fetching_unless_wanted(desired);
        for candidate in revision.to_fetch {
            self.revisions
                .start_fetching(desired.clone(), candidate, self.publisher.event_sink());
        }
        for event in &events {
            self.publisher.emit(event.clone());
        }
        Ok(events)
    }

    pub(super) fn abandon_changes(&mut self) {
        self.requests.answer_accepted(false);
        self.revisions.abandon();
        if let Some(Motive::Request(ticket)) = self.change_under_way.take() {
            ticket.reply(Err(
                Error::new("its supervisor is ending").with_hint("`llmjob status` says why")
            ));
        }
    }
}
