//! Changing a running endpoint: taking in what is now wanted, and bringing the jobs in line with it.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::job::RunningReplicas;
use super::{Action, Chain, ChainSpec, Job, Planner, Traffic, after, since};
use crate::config::End;
use crate::error::{Error, Result};
use crate::os::clock::Reading;
use crate::types::status::EndReason;
use crate::types::{ChainId, JobId, ModelId, REMOVAL_TIMEOUT};

/// An agent that has not reported its new replicas by then is sent them again.
const ASSIGN_AGAIN: Duration = Duration::from_secs(5);

/// What is wanted from now on. The end and the chains stay as they are if they are `None`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Amendment {
    pub end: Option<End>,
    pub walltime: Option<Duration>,
    pub idle: Option<Duration>,
    /// In GPU-seconds.
    pub budget: Option<u64>,
    pub chains: Option<BTreeMap<ChainId, ChainSpec>>,
}

impl Planner {
    /// An amendment that changes nothing, from which to make one that does.
    pub fn unamended(&self) -> Amendment {
        Amendment {
            end: None,
            walltime: self.policy.walltime,
            idle: self.policy.idle,
            budget: self.policy.budget,
            chains: None,
        }
    }

    /// Takes in all of an amendment, or refuses it and changes nothing.
    pub fn amend(&mut self, amendment: Amendment, reading: Reading) -> Result<()> {
        let now = self.clock.advance(reading);
        if self.stop.is_some() {
            return Err(Error::new("the endpoint is ending")
                .with_hint("serve it again, as you now want it"));
        }
        let mut next = self.clone();
        next.policy.walltime = amendment.walltime;
        next.policy.idle = amendment.idle;
        if let Some(end) = amendment.end {
            next.move_end(end, now)?;
        }
        next.change_budget(amendment.budget);
        if let Some(chains) = amendment.chains {
            next.change_chains(chains, now);
        }
        let takes_more_gpus = |job: &Job| {
            self.job(job.id)
                .is_some_and(|before| before.gpus < job.gpus)
        };
        if next.policy.budget != self.policy.budget || next.jobs().any(takes_more_gpus) {
            next.fit_jobs_to_budget(now)?;
        }
        next.check_new_jobs_can_be_had(self, now)?;
        next.amended_at = Some(now);
        next.active_at = now;
        next.check_jobs(now);
        *self = next;
        Ok(())
    }

    /// Whether an amendment has yet to take its full effect.
    pub fn is_changing(&self) -> bool {
        self.amended_at.is_some() && self.stop.is_none()
    }

    fn move_end(&mut self, end: End, now: Timestamp) -> Result<()> {
        let first_ready = self.jobs().filter_map(|job| job.ready_at).min();
        let planned_length = self
            .policy
            .keep_for
            .or(self.policy.walltime)
            .filter(|_| first_ready.is_none());
        match (end, self.until(), planned_length) {
            (End::FromNow(length), ..) => self.ends_by = Some(after(now, length)),
            (End::Later(more), Some(until), _) => self.ends_by = Some(after(until.max(now), more)),
            (End::Later(more), None, Some(length)) => self.policy.keep_for = Some(length + more),
            (End::Later(_), None, None) => {
                return Err(Error::usage("the endpoint has no end to move")
                    .with_hint("leave out the +, to give it one"));
            }
        }
        if let Some(end) = self.ends_by {
            self.policy.keep_for = Some(since(first_ready.unwrap_or(now), end));
        }
        self.policy.renews = true;
        // To ask for more time is also to take back the cancelling of a successor, but not that of the last job.
        let serving: Vec<_> = self.kept().map(|job| job.chain).collect();
        self.reopen(|id, reason| serving.contains(&id) || reason == EndReason::Walltime);
        Ok(())
    }

    fn change_budget(&mut self, budget: Option<u64>) {
        let is_raised = self
            .policy
            .budget
            .is_some_and(|before| budget.is_none_or(|budget| budget > before));
        self.policy.budget = budget;
        if is_raised {
            // Nobody can make a job longer, so the time that the old budget took from one needs a successor.
            if self.kept().any(|job| job.cut_by_budget) {
                self.policy.renews = true;
            }
            self.reopen(|_, reason| reason == EndReason::Budget);
        }
    }

    fn reopen(&mut self, which: impl Fn(ChainId, EndReason) -> bool) {
        for (id, chain) in &mut self.chains {
            if chain
                .closed
                .take_if(|outcome| which(*id, outcome.reason))
                .is_some()
            {
                info!(chain = %id, reason = "the endpoint was changed", "jobs may be submitted again");
                chain.failures = 0;
            }
        }
    }

    fn change_chains(&mut self, wanted: BTreeMap<ChainId, ChainSpec>, now: Timestamp) {
        for (_, chain) in self
            .chains
            .iter_mut()
            .filter(|(id, _)| !wanted.contains_key(id))
        {
            chain.is_retired = true;
            chain.closed = None;
        }
        for (id, mut spec) in wanted {
            let chain = self
                .chains
                .entry(id)
                .or_insert_with(|| Chain::new(spec.clone()));
            if spec.resources.gpus == chain.spec.resources.gpus {
                // What the scheduler was seen to grant for this request still holds.
                spec.gpus = chain.spec.gpus;
            }
            chain.is_resting &= spec.is_on_demand;
            if spec.is_elastic {
                for job in self
                    .jobs
                    .values_mut()
                    .filter(|job| job.chain == id && job.is_kept())
                {
                    job.change_gpus(spec.gpus, now);
                    job.resources = spec.resources.clone();
                }
            }
            chain.spec = spec;
        }
    }

    fn check_new_jobs_can_be_had(&self, before: &Self, now: Timestamp) -> Result<()> {
        for (id, chain) in self
            .chains
            .iter()
            .filter(|(_, chain)| !chain.is_retired && !chain.is_resting)
        {
            let earlier = before.chains.get(id).filter(|earlier| !earlier.is_resting);
            let has_changed =
                earlier.is_none_or(|earlier| earlier.spec.generation != chain.spec.generation);
            let needs_job = self
                .kept_in(*id)
                .iter()
                .all(|job| job.is_outdated(&chain.spec));
            if !has_changed || !needs_job {
                continue;
            }
            if let Some(outcome) = &chain.closed {
                if self.kept_in(*id).is_empty() {
                    continue;
                }
                return Err(
                    Error::new("this change needs a successor to a job that gets no more")
                        .because(&outcome.detail)
                        .with_hint("add --for to the same command, which allows successors again"),
                );
            }
            if let Err(outcome) = self.terms_for(*id, now) {
                let (cause, hint) = if outcome.reason == EndReason::Budget {
                    (
                        "the budget is spent, or set aside for the jobs that run",
                        "raise --budget in the same command",
                    )
                } else {
                    (
                        "the endpoint's time is nearly up",
                        "add --for to the same command",
                    )
                };
                return Err(Error::new("this change needs a new job")
                    .because(cause)
                    .with_hint(hint));
            }
        }
        Ok(())
    }

    /// Whether it takes a successor to bring the job's chain up to date.
    pub fn is_outdated(&self, job: &Job) -> bool {
        self.chains
            .get(&job.chain)
            .is_some_and(|chain| job.is_outdated(&chain.spec))
    }

    /// Whether a job has yet to start, and is already of the wrong size, or longer than the budget allows.
    pub(super) fn is_queued_in_vain(&self, job: &Job) -> bool {
        let is_resized = self
            .chains
            .get(&job.chain)
            .is_some_and(|chain| job.generation < chain.spec.resized_at);
        job.started_at.is_none() && (is_resized || job.is_limit_refused)
    }

    /// Whether a job still owes answers from a model that has been removed, which no other job will give.
    pub(super) fn is_finishing_removed_model(
        &self,
        job: JobId,
        traffic: &Traffic,
        now: Timestamp,
    ) -> bool {
        let is_removed = |model: &ModelId| {
            self.chains
                .values()
                .all(|chain| chain.is_retired || !chain.spec.models.contains(model))
        };
        let queued = traffic
            .slots
            .keys()
            .filter(|(_, model)| traffic.waiting.contains_key(model));
        self.amended_at
            .is_some_and(|at| since(at, now) < REMOVAL_TIMEOUT)
            && traffic
                .in_flight
                .keys()
                .chain(queued)
                .any(|(its_job, model)| *its_job == job && is_removed(model))
    }

    /// Releases the jobs of chains that are gone, and gives the others' agents their new replicas.
    pub(super) fn follow_amendments(&mut self, traffic: &Traffic, now: Timestamp) -> Vec<Action> {
        let mut actions = Vec::new();
        let free: Vec<_> = self
            .kept()
            .map(|job| job.id)
            .filter(|job| !self.is_finishing_removed_model(*job, traffic, now))
            .collect();
        for id in free {
            let Some(job) = self.jobs.get_mut(&id) else {
                continue;
            };
            let Some(chain) = self.chains.get(&job.chain) else {
                continue;
            };
            let is_behind = job
                .running
                .is_some_and(|running| running.generation < chain.spec.generation);
            let is_due = job
                .assigned_at
                .is_none_or(|at| since(at, now) >= ASSIGN_AGAIN || Some(at) < self.amended_at);
            if chain.is_retired {
                self.release(
                    |job| job.id == id,
                    REMOVAL_TIMEOUT,
                    "its replicas are no longer wanted",
                    now,
                );
            } else if is_behind && is_due && job.is_linked() && !job.is_outdated(&chain.spec) {
                info!(job = %id, generation = chain.spec.generation, reason = "the endpoint was changed", "assigning replicas");
                job.assigned_at = Some(now);
                actions.push(Action::Assign(id));
            }
        }
        if self.amended_at.is_some() && self.is_as_wanted() {
            info!("the change has taken effect");
            self.amended_at = None;
        }
        actions
    }

    fn is_as_wanted(&self) -> bool {
        let is_leaving = |job: &Job| {
            !job.has_ended()
                && (job.release.is_some()
                    || self
                        .chains
                        .get(&job.chain)
                        .is_some_and(|chain| chain.is_retired))
        };
        let is_served = |(id, chain): (&ChainId, &Chain)| {
            let wanted = RunningReplicas {
                generation: chain.spec.generation,
                is_draining: false,
            };
            self.kept_in(*id)
                .first()
                .is_some_and(|job| job.is_serving() && job.running == Some(wanted))
        };
        let mut always_on = self
            .leading_chains()
            .filter(|(_, chain)| chain.is_open() && !chain.spec.is_on_demand);
        !self.jobs().any(is_leaving) && (self.is_asleep || always_on.all(is_served))
    }
}
