//! Work on a change that goes on beside the executor: planning one revision at a time, and fetching models.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::config::{ChangeSet, DesiredState, Home};
use crate::error::Result;
use crate::os::lock;
use crate::registry::Connections;
use crate::supervisor::placement::{Candidate, Placer, Revision, Situation};
use crate::types::status::Event;
use crate::types::{Identity, ModelId};

pub(super) struct Revisions {
    home: Home,
    connections: Connections,
    /// The agent's.
    identity: Identity,
    work: FuturesUnordered<LocalBoxFuture<'static, Option<Finished>>>,
    /// Dropping one ends its download.
    fetching: BTreeMap<ModelId, DropGuard>,
    fetched: Vec<Candidate>,
}

pub(super) enum Finished {
    Planning(Box<Result<Proposal>>),
    Fetching {
        model: ModelId,
        outcome: Box<Result<Candidate>>,
    },
}

/// A change that has been planned, and has yet to be saved and made.
pub(super) struct Proposal {
    pub desired: DesiredState,
    pub revision: Revision,
    /// What there is to report, if it is made.
    pub events: Vec<Event>,
}

impl Revisions {
    pub fn new(home: Home, connections: Connections, identity: Identity) -> Self {
        Self {
            home,
            connections,
            identity,
            work: FuturesUnordered::new(),
            fetching: BTreeMap::new(),
            fetched: Vec::new(),
        }
    }

    /// Runs the work. It never returns while there is none.
    pub async fn next_finished(&mut self) -> Finished {
        while let Some(finished) = self.work.next().await {
            if let Some(finished) = finished {
                return finished;
            }
        }
        std::future::pending().await
    }

    pub fn start_planning(
        &mut self,
        desired: &DesiredState,
        changes: ChangeSet,
        situation: Situation,
    ) {
        let desired = changes.applied_to(desired);
        let (home, connections, identity) = (
            self.home.clone(),
            self.connections.clone(),
            self.identity.clone(),
        );
        let plan = async move {
            let desired = desired?;
            let events = Mutex::new(Vec::new());
            let emit = |event| lock(&events).push(event);
            let placer = Placer::new(&home, &desired, &connections, &identity, &emit).await?;
            let revision = placer.revise(&changes, situation).await?;
            let events = std::mem::take(&mut *lock(&events));
            Ok(Proposal {
                desired,
                revision,
                events,
            })
        };
        self.work.push(
            plan.map(|proposal| Some(Finished::Planning(proposal.into())))
                .boxed_local(),
        );
    }

    pub fn start_fetching(
        &mut self,
        desired: DesiredState,
        candidate: Candidate,
        emit: impl Fn(Event) + Send + Sync + 'static,
    ) {
        let model = candidate.id;
        let (home, connections, identity) = (
            self.home.clone(),
            self.connections.clone(),
            self.identity.clone(),
        );
        let fetch = async move {
            let placer = Placer::new(&home, &desired, &connections, &identity, &emit).await?;
            placer.fetch(candidate).await
        };
        let fetch = fetch.map(move |outcome| Finished::Fetching {
            model,
            outcome: outcome.into(),
        });
        let token = CancellationToken::new();
        self.fetching.insert(model, token.clone().drop_guard());
        self.work
            .push(token.run_until_cancelled_owned(fetch).boxed_local());
    }

    pub fn is_fetching(&self, model: ModelId) -> bool {
        self.fetching.contains_key(&model)
    }

    pub fn finish_fetching(&mut self, model: ModelId, outcome: Result<Candidate>) -> Result<()> {
        self.fetching.remove(&model);
        self.fetched.push(outcome?);
        Ok(())
    }

    /// Takes all that has been fetched, and returns the part that is about to be placed.
    pub fn take_fetched(&mut self, models: &BTreeSet<ModelId>) -> Vec<Candidate> {
        self.fetched
            .drain(..)
            .filter(|candidate| models.contains(&candidate.id))
            .collect()
    }

    pub fn stop_fetching_unless_wanted(&mut self, desired: &DesiredState) {
        self.fetching
            .retain(|model, _| desired.models.contains_key(model));
    }

    pub fn abandon(&mut self) {
        self.work.clear();
    }
}
