//! Changing the endpoint, one change at a time: planning it in the background, saving it, and only then making it.
//!
//! The owner asks for most changes. The executor itself places a model that has been fetched, and drops a model or a
//! replica that cannot be served. A new supervisor finds those from the saved state and the agents' reports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{info, warn};

use super::{Executor, TICK};
use crate::config::{ChangeSet, DesiredState};
use crate::error::{Error, Kind, Result};
use crate::os::{self, lock};
use crate::supervisor::control::{Request, Ticket};
use crate::supervisor::placement::{Candidate, Placer, Revision, Situation};
use crate::supervisor::planner::{Input, Outcome};
use crate::supervisor::view::warnings;
use crate::types::ModelId;
use crate::types::status::{EndReason, Event};

/// After one of the executor's own changes has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// The answer to a change waits this long for the jobs that it needs to be submitted, and for new time limits to be set.
/// Should the supervisor die in the middle of that, the next would have to look for a job for minutes before it could
/// ask for another, or a job would outlast its budget.
const SUBMISSION_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Changes {
    /// The change that is being planned.
    current: Option<Origin>,
    background: FuturesUnordered<LocalBoxFuture<'static, Option<Step>>>,
    /// Dropping one ends its download.
    fetching: BTreeMap<ModelId, DropGuard>,
    fetched: Vec<Candidate>,
    /// The models that are to be dropped, and why.
    failed: BTreeMap<ModelId, Error>,
    unanswered: Vec<Accepted>,
    /// When to look for a request again, and when for a change of our own.
    next_look: Instant,
    next_own_change: Instant,
}

/// A request whose change has been saved.
struct Accepted {
    ticket: Ticket,
    events: Vec<Event>,
    at: Instant,
}

enum Origin {
    Request(Ticket),
    Placing(BTreeSet<ModelId>),
    /// `warning` says what has been dropped.
    Dropping {
        warning: String,
        error: Error,
    },
}

pub(super) enum Step {
    Planned(Box<Result<Planned>>),
    Fetched {
        model: ModelId,
        outcome: Box<Result<Candidate>>,
    },
}

pub(super) struct Planned {
    desired: DesiredState,
    revision: Revision,
    /// What there is to tell, if it is made.
    events: Vec<Event>,
}

impl Changes {
    pub fn new() -> Self {
        Self {
            current: None,
            background: FuturesUnordered::new(),
            fetching: BTreeMap::new(),
            fetched: Vec::new(),
            failed: BTreeMap::new(),
            unanswered: Vec::new(),
            next_look: Instant::now(),
            next_own_change: Instant::now(),
        }
    }

    /// Runs the background work. It never returns while there is none.
    pub async fn next_step(&mut self) -> Step {
        while let Some(step) = self.background.next().await {
            if let Some(step) = step {
                return step;
            }
        }
        std::future::pending().await
    }

    pub fn give_up(&mut self, model: ModelId, error: Error) {
        self.failed.entry(model).or_insert(error);
    }

    /// To be called once the status tells of every change that has been saved.
    pub fn answer_requests(&mut self, is_busy: bool) {
        let is_due =
            |accepted: &mut Accepted| !is_busy || accepted.at.elapsed() > SUBMISSION_TIMEOUT;
        for accepted in self.unanswered.extract_if(.., is_due) {
            accepted.ticket.reply(&Ok(accepted.events));
        }
    }

    pub fn abandon(&mut self) {
        self.answer_requests(false);
        self.background.clear();
        if let Some(Origin::Request(ticket)) = self.current.take() {
            ticket.reply(&Err(
                Error::new("its supervisor is ending").with_hint("`llmjob status` says why")
            ));
        }
    }
}

impl Executor<'_> {
    /// Whether a change that was accepted has yet to take its full effect.
    pub(super) fn is_changing(&self) -> bool {
        let planner = &self.plan.planner;
        let is_on_its_way = |model: &ModelId| {
            self.plan.layout.member(*model).is_none() || self.changes.failed.contains_key(model)
        };
        planner.is_changing()
            || (!planner.is_stopping()
                && self
                    .publisher
                    .record
                    .desired
                    .models
                    .keys()
                    .any(is_on_its_way))
    }

    /// Starts on the next change, if there is one. Returns whether there is something new to save.
    pub(super) fn take_up_changes(&mut self) -> bool {
        if self.changes.current.is_some() {
            return false;
        }
        let has_news = !self.plan.planner.is_stopping() && self.judge_models();
        let now = Instant::now();
        if now >= self.changes.next_look {
            self.changes.next_look = now + TICK / 2;
            if let Some((ticket, Request::Change(changes))) = self.channel.take_request() {
                self.start_planning(Origin::Request(ticket), changes);
                return has_news;
            }
        }
        if now >= self.changes.next_own_change && !self.plan.planner.is_stopping() {
            self.start_own_change();
        }
        has_news
    }

    /// Ends the trial of each model that serves, and gives up on each that has lost its jobs without ever serving.
    fn judge_models(&mut self) -> bool {
        let record = &self.publisher.record;
        let has_served = |model: &ModelId| {
            let mut statuses = record.desired.models.keys().zip(&record.status.models);
            statuses.any(|(id, status)| id == model && status.engine.is_some())
        };
        let lost = self.plan.planner.lost_models();
        let has_others = record
            .desired
            .models
            .keys()
            .any(|model| !lost.contains_key(model));
        let mut abort = None;
        let mut warnings = Vec::new();
        for (id, outcome) in lost.into_iter().filter(|_| has_others) {
            let (Some(model), Some(member)) =
                (record.desired.models.get(&id), self.plan.layout.member(id))
            else {
                continue;
            };
            if member.is_on_trial && !has_served(&id) {
                self.changes.give_up(
                    id,
                    outcome.error.clone().unwrap_or(Error::new(&outcome.detail)),
                );
            } else if !has_served(&id) && outcome.error.is_some() {
                // The endpoint was asked for with this model, and will never have it.
                abort = Some(outcome.clone());
            } else {
                warnings.push(format!(
                    "{} is no longer served: {}",
                    model.name, outcome.detail
                ));
            }
        }
        warnings.extend(warnings::about_lost_replicas(&self.plan));
        let mut has_news = abort.is_some();
        if !self.plan.planner.is_changing() {
            for group in self.plan.layout.groups.values_mut() {
                for (_, member) in group.members.iter_mut().filter(|(id, _)| has_served(id)) {
                    has_news |= std::mem::take(&mut member.is_on_trial);
                }
            }
        }
        for warning in warnings {
            has_news |= self.publisher.warn_once(&warning);
        }
        if let Some(outcome) = abort {
            self.absorb(Input::Abort(outcome));
        }
        has_news
    }

    fn start_own_change(&mut self) {
        let models = &self.publisher.record.desired.models;
        self.changes
            .failed
            .retain(|model, _| models.contains_key(model));
        if let Some((id, error)) = self.changes.failed.first_key_value() {
            let name = models[id].name.clone();
            if models.len() == 1 {
                return self.absorb(Input::Abort(Outcome::bad(EndReason::Failed, error.clone())));
            }
            let changes = ChangeSet {
                remove: vec![name.clone()],
                ..ChangeSet::default()
            };
            let warning = format!("{name} cannot be served, and has been removed");
            let error = error.clone();
            return self.start_planning(Origin::Dropping { warning, error }, changes);
        }
        if let Some((count, error)) = self.replicas_that_can_run() {
            let mut changes = ChangeSet::default();
            changes.options.set("replicas", &count.into()).ok();
            let warning = format!("a new replica cannot start, so --replicas is now {count}");
            return self.start_planning(Origin::Dropping { warning, error }, changes);
        }
        let has_no_place = |id: &ModelId| {
            self.plan.layout.member(*id).is_none() && !self.changes.fetching.contains_key(id)
        };
        let unplaced: BTreeSet<_> = models.keys().copied().filter(has_no_place).collect();
        if !unplaced.is_empty() {
            self.start_planning(Origin::Placing(unplaced), ChangeSet::default());
        }
    }

    fn start_planning(&mut self, origin: Origin, changes: ChangeSet) {
        // What has no place and is not being placed now is, to this change, still on its way.
        let mut fetching: BTreeSet<_> = self
            .publisher
            .record
            .desired
            .models
            .keys()
            .copied()
            .collect();
        fetching.retain(|model| self.plan.layout.member(*model).is_none());
        let mut fetched = Vec::new();
        if let Origin::Placing(models) = &origin {
            fetching.retain(|model| !models.contains(model));
            fetched = std::mem::take(&mut self.changes.fetched);
            fetched.retain(|candidate| models.contains(&candidate.id));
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
        let desired = changes.applied_to(&self.publisher.record.desired);
        let home = self.home.clone();
        let connections = self.connections.clone();
        let identity = self.keys.agent.clone();
        let plan = async move {
            let desired = desired?;
            let events = Mutex::new(Vec::new());
            let tell = |event| lock(&events).push(event);
            let revision = Placer::new(&home, &desired, &connections, &identity, &tell)
                .await?
                .revise(&changes, situation)
                .await?;
            let events = std::mem::take(&mut *lock(&events));
            Ok(Planned {
                desired,
                revision,
                events,
            })
        };
        self.changes.current = Some(origin);
        self.changes.background.push(
            plan.map(|planned| Some(Step::Planned(planned.into())))
                .boxed_local(),
        );
    }

    fn start_fetching(&mut self, candidate: Candidate) {
        let model = candidate.id;
        let home = self.home.clone();
        let desired = self.publisher.record.desired.clone();
        let connections = self.connections.clone();
        let identity = self.keys.agent.clone();
        let tell = self.publisher.event_sink();
        let fetch = async move {
            Placer::new(&home, &desired, &connections, &identity, &tell)
                .await?
                .fetch(candidate)
                .await
        };
        let fetch = fetch.map(move |outcome| Step::Fetched {
            model,
            outcome: outcome.into(),
        });
        let token = CancellationToken::new();
        self.changes
            .fetching
            .insert(model, token.clone().drop_guard());
        self.changes
            .background
            .push(token.run_until_cancelled_owned(fetch).boxed_local());
    }

    pub(super) async fn take_step(&mut self, step: Step) {
        match step {
            Step::Fetched { model, outcome } => {
                self.changes.fetching.remove(&model);
                match *outcome {
                    Ok(candidate) => self.changes.fetched.push(candidate),
                    Err(error) => self.own_change_failed([model], error),
                }
            }
            Step::Planned(planned) => {
                let Some(origin) = self.changes.current.take() else {
                    return;
                };
                let outcome = match *planned {
                    Ok(planned) => self.commit(planned).await,
                    Err(error) => Err(error),
                };
                self.conclude(origin, outcome);
            }
        }
    }

    fn conclude(&mut self, origin: Origin, outcome: Result<Vec<Event>>) {
        match (origin, outcome) {
            (Origin::Request(ticket), Ok(events)) => {
                info!(
                    reason = "its owner has asked",
                    "the endpoint has been changed"
                );
                self.changes.unanswered.push(Accepted {
                    ticket,
                    events,
                    at: Instant::now(),
                });
            }
            (Origin::Request(ticket), Err(error)) => {
                info!(reason = format!("{error:#}"), "a change was refused");
                ticket.reply(&Err(error));
            }
            (Origin::Placing(_), Ok(_)) => {}
            (Origin::Placing(models), Err(error)) => self.own_change_failed(models, error),
            (Origin::Dropping { warning, error }, Ok(_)) => {
                let hint = error
                    .hint()
                    .map(|hint| format!(" ({hint})"))
                    .unwrap_or_default();
                // The causes may quote its engine, which has never seen a prompt.
                self.publisher
                    .warn_once(&format!("{warning}: {error:#}{hint}"));
            }
            (Origin::Dropping { .. }, Err(error)) => self.own_change_failed([], error),
        }
    }

    /// A target that is out of reach is no reason to give up on a model.
    fn own_change_failed(&mut self, models: impl IntoIterator<Item = ModelId>, error: Error) {
        warn!(
            error = format!("{error:#}"),
            "a change has not gone through"
        );
        let mut models = models.into_iter().peekable();
        if matches!(error.kind(), Kind::Offline | Kind::Unanswered) || models.peek().is_none() {
            self.changes.next_own_change = Instant::now() + RETRY_PAUSE;
            self.trouble = Some(error);
            return;
        }
        for model in models {
            self.changes.give_up(model, error.clone());
        }
    }

    /// Nothing is changed unless the planner takes the amendment, and the disk the new record.
    async fn commit(
        &mut self,
        Planned {
            mut desired,
            revision,
            events,
        }: Planned,
    ) -> Result<Vec<Event>> {
        let Revision {
            layout,
            amendment,
            to_fetch,
        } = revision;
        let has_new_end = amendment.end.is_some();
        let reading = self.read_clock();
        let former_end = self.plan.planner.expected_end();
        let mut plan = self.plan.clone();
        plan.planner.amend(amendment, reading)?;
        plan.layout = layout;
        if let Some(length) = plan.planner.policy().keep_for.filter(|_| has_new_end) {
            desired.keep_for(length);
        }
        let mut record = self.publisher.record.clone();
        record.status.change_models(&record.desired, &desired);
        record.status.changing = true;
        let before = std::mem::replace(&mut record.desired, desired);
        record.first_desired.get_or_insert(before);
        record.plan = Some(plan.clone());
        let folder = self.publisher.folder.clone();
        self.publisher.record = os::blocking(move || folder.save(&record).map(|()| record)).await?;

        for (chain, template) in &self.plan.layout.chains {
            self.former_replicas.extend(
                template
                    .replicas()
                    .map(|(replica, model)| ((*chain, replica), model)),
            );
        }
        self.plan = plan;
        self.publisher.offer_models();
        // Before any client's task runs: the queue turns away a request for a model that it does not expect.
        let (_, _, routes) = self.refresh_status();
        self.publisher.gateway.queue.set(routes);
        if self.plan.planner.expected_end() != former_end {
            self.publisher.withdraw_warnings(warnings::NEARLY_UP);
        }
        self.publisher.withdraw_warnings(warnings::SHORT_BUDGET);
        let models = &self.publisher.record.desired.models;
        self.changes
            .fetching
            .retain(|model, _| models.contains_key(model));
        for candidate in to_fetch {
            self.start_fetching(candidate);
        }
        for event in &events {
            self.publisher.tell(event.clone());
        }
        Ok(events)
    }
}
