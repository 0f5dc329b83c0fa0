//! Which jobs should exist. The planner does no I/O and reads no clock: observations go in, and actions come out.
//!
//! An endpoint has one or more *chains*. A chain is a succession of like jobs, of which one serves at a time.
//! The whole planner is saved before any of its actions is carried out. Each decision is logged with its reason.

mod absorb;
mod amend;
mod budget;
mod chain;
mod clock;
mod demand;
mod job;
mod losses;
mod messages;
mod models;
mod outcome;
mod persist;
mod queries;
mod race;
mod renewal;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

pub(crate) use self::amend::Amendment;
use self::chain::Chain;
pub(crate) use self::chain::ChainSpec;
use self::clock::{Clock, after, since};
pub(crate) use self::job::{AgentContact, Job, Phase};
use self::job::{Release, Terms};
pub(crate) use self::messages::{Action, AgentReport, GiveUp, Input};
use self::models::ModelHealth;
pub(crate) use self::models::{Placement, Placements, Repair, ReplicaOutcome};
pub(crate) use self::outcome::Outcome;
use self::race::Race;
use crate::error::Error;
use crate::gateway::queue::Traffic;
use crate::os::clock::Reading;
pub(crate) use crate::registry::saved::Policy;
use crate::registry::saved::Stop;
use crate::scheduler::Cause;
use crate::types::status::{EndReason, State};
use crate::types::{ChainId, JobId, ModelId};

/// How long requests in flight get when the endpoint stops.
const STOP_DRAIN: Duration = Duration::from_secs(30);
/// How long we then wait for the scheduler to confirm that the jobs are gone; and after a second Ctrl-C.
const STOP_TIMEOUT: Duration = Duration::from_secs(90);
const FORCED_TIMEOUT: Duration = Duration::from_secs(10);
const CANCEL_AGAIN: Duration = Duration::from_secs(5);

impl Policy {
    /// What messages call a job, once its id is known.
    pub fn title_of(&self, job: &Job) -> Option<String> {
        let noun = if self.unscheduled_pools.contains(&job.pool) {
            "process"
        } else {
            "job"
        };
        Some(format!("{noun} {}", job.shown_id()?))
    }
    /// For an endpoint that has the pools of both.
    pub fn for_both(self, other: Self) -> Self {
        let least = |a: Option<Duration>, b| a.into_iter().chain(b).min();
        Self {
            walltime: least(self.walltime, other.walltime),
            queue_timeout: least(self.queue_timeout, other.queue_timeout),
            time_step: self.time_step.max(other.time_step),
            poll_floor: self.poll_floor.max(other.poll_floor),
            spares_queries: self.spares_queries || other.spares_queries,
            ..self
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Planner {
    policy: Policy,
    /// One that is no longer wanted stays, as retired, since its jobs refer to it.
    chains: BTreeMap<ChainId, Chain>,
    jobs: BTreeMap<JobId, Job>,
    /// When the endpoint's time is up. Unknown until its first job has started, or with `--for` has become ready.
    ends_by: Option<Timestamp>,
    race: Race,
    is_asleep: bool,
    /// When the endpoint was last wanted, or last unable to serve.
    active_at: Timestamp,
    /// When it was last amended, until that has taken its full effect.
    amended_at: Option<Timestamp>,
    stop: Option<Stop>,
    /// The wait that the scheduler predicted, and when it was last asked.
    forecast: Duration,
    forecast_at: Timestamp,
    clock: Clock,
    // The rest is true only of this process, and is not saved.
    changed_at: Timestamp,
    polled_at: Timestamp,
    is_polling: bool,
    /// Whether the query under way was asked before a sleep.
    query_is_stale: bool,
    /// Nothing is submitted or released on the strength of what was known before this.
    checking_since: Timestamp,
    wishes_to_release: bool,
    models: ModelHealth,
    refused_login: Option<Error>,
}

impl Planner {
    pub fn new(policy: Policy, chains: BTreeMap<ChainId, ChainSpec>) -> Self {
        let chains = chains
            .into_iter()
            .map(|(id, spec)| (id, Chain::new(spec)))
            .collect();
        Self {
            policy,
            chains,
            ..Self::default()
        }
    }

    /// Oldest first.
    pub fn jobs(&self) -> impl DoubleEndedIterator<Item = &Job> + Clone {
        self.jobs.values()
    }

    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    fn kept(&self) -> impl DoubleEndedIterator<Item = &Job> + Clone {
        self.jobs().filter(|job| job.is_kept())
    }

    /// Oldest first.
    pub fn kept_in(&self, chain: ChainId) -> Vec<&Job> {
        self.kept().filter(|job| job.chain == chain).collect()
    }

    fn next_job_id(&self) -> JobId {
        JobId(self.jobs.keys().next_back().map_or(1, |last| last.0 + 1))
    }

    fn chain_mut(&mut self, id: ChainId) -> &mut Chain {
        self.chains.entry(id).or_default()
    }

    /// All of the planner's times are by this clock.
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_some()
    }

    pub fn has_served(&self) -> bool {
        self.jobs().any(|job| job.ready_at.is_some())
    }

    /// When the endpoint stops, the requests that were already queued may still be served.
    pub fn takes_requests(&self, job: JobId) -> bool {
        self.job(job)
            .is_some_and(|job| job.ending.is_none() && (job.is_kept() || self.is_stopping()))
    }

    fn will_renew(&self) -> bool {
        self.policy.renews && self.chains.values().any(Chain::is_open)
    }

    /// Why a chain gets no more jobs, if it does not.
    pub fn closure_of(&self, chain: ChainId) -> Option<&Outcome> {
        self.chains.get(&chain)?.closed.as_ref()
    }

    /// The models that no job serves or ever will, each with the reason.
    pub fn lost_models(&self) -> BTreeMap<ModelId, &Outcome> {
        let mut lost = BTreeMap::new();
        let mut provided = BTreeSet::new();
        for (id, chain) in self.chains.iter().filter(|(_, chain)| !chain.is_retired) {
            match chain
                .closed
                .as_ref()
                .filter(|_| self.kept_in(*id).is_empty())
            {
                Some(outcome) => {
                    lost.extend(chain.spec.models.iter().map(|model| (*model, outcome)));
                }
                None if chain.is_resting => {}
                None => provided.extend(chain.spec.models.iter().copied()),
            }
        }
        lost.retain(|model, _| !provided.contains(model));
        lost
    }

    /// The latest that the endpoint can end, once that is settled.
    pub fn ends_by(&self) -> Option<Timestamp> {
        self.ends_by
    }

    /// When the endpoint will end, as far as is known.
    pub fn until(&self) -> Option<Timestamp> {
        if self.will_renew() || self.is_asleep {
            return self.ends_by;
        }
        let last_job = self.kept().filter_map(Job::ends_at).max();
        last_job.into_iter().chain(self.ends_by).min()
    }

    /// As [`until`](Self::until), or when the budget is spent, once that has cut the jobs short.
    pub fn expected_end(&self) -> Option<Timestamp> {
        let is_near = self.kept().all(|job| job.cut_by_budget);
        self.budget_spent_at().filter(|_| is_near).or(self.until())
    }

    pub fn state(&self) -> State {
        let in_contact = |contact| {
            self.kept()
                .any(|job| job.contact() == Some(contact) && job.ending.is_none())
        };
        let is_coming = self.kept().any(|job| job.started_at.is_none());
        let will_come = self.kept().next().is_none()
            && (self.jobs.is_empty() || self.will_renew() || self.is_changing());
        if self.stop.is_some() {
            State::Draining
        } else if in_contact(AgentContact::Ready) {
            State::Ready
        } else if self.is_asleep {
            State::Idle
        } else if in_contact(AgentContact::Loading) || in_contact(AgentContact::Awaited) {
            State::Loading
        } else if in_contact(AgentContact::Lost) {
            State::Reconnecting
        } else if is_coming || will_come {
            State::Queued
        } else {
            State::Draining
        }
    }

    /// Forgets what was only true of the supervisor that saved this planner.
    pub fn resume(&mut self, reading: Reading) {
        let now = self.clock.advance(reading);
        for job in self.jobs.values_mut() {
            match &mut job.phase {
                Phase::Submitting => {
                    let error = Error::new("llmjob was interrupted while it submitted a job")
                        .with_hint("serve again");
                    job.phase = Phase::Unconfirmed {
                        error,
                        since: now,
                        misses: 0,
                    };
                }
                Phase::Running { contact, .. } if *contact != AgentContact::Awaited => {
                    *contact = AgentContact::Lost;
                }
                _ => {}
            }
        }
        self.race.won_at = now;
        self.is_polling = false;
        self.polled_at = Timestamp::UNIX_EPOCH;
        self.woke(now);
    }

    pub fn plan(&mut self, traffic: &Traffic, reading: Reading) -> Vec<Action> {
        // To try a refused login again could lock the account.
        if let Some(error) = &self.refused_login {
            return vec![Action::GiveUp(GiveUp::LoginRefused(error.clone()))];
        }
        if let Some(outcome) = self.outcome(reading) {
            return vec![Action::Finish(outcome)];
        }
        let now = self.clock.now();
        if self
            .stop
            .as_ref()
            .is_some_and(|stop| now >= stop.give_up_at)
        {
            return vec![Action::GiveUp(GiveUp::StopUnconfirmed)];
        }
        let mut actions = Vec::new();
        if self.stop.is_none() {
            self.follow_race(now);
            self.follow_demand(traffic, now);
            actions.extend(self.follow_amendments(traffic, now));
        }
        if self.stop.is_none() && self.is_informed() {
            // One that is ending is left to tell why, since it may have been cancelled.
            let is_foreign = |job: &Job| {
                job.is_kept() && !job.speaks_our_protocol() && job.phase != Phase::Ending
            };
            self.release(
                is_foreign,
                Duration::ZERO,
                "another build of llmjob started it",
                now,
            );
            for chain in Vec::from_iter(self.chains.keys().copied()) {
                actions.extend(self.keep_served(chain, traffic, now));
            }
            actions.extend(self.retry_submissions(now));
        }
        actions.extend(self.enforce_walltimes(now));
        for job in self.jobs.values_mut() {
            actions.extend(shorten_if_due_sooner(job, now));
            actions.extend(cancel_once_drained(job, traffic, now));
        }
        actions.extend(self.poll(now));
        actions
    }

    /// How the endpoint has ended, if it has.
    pub fn outcome(&mut self, reading: Reading) -> Option<Outcome> {
        let now = self.clock.advance(reading);
        // A job that is out of touch may have ended for a reason of its own, which a query will soon tell.
        let is_out_of_touch = |job: &Job| job.started_at.is_some() && !job.is_linked();
        let awaits_news = self.kept().any(is_out_of_touch) || !self.is_informed();
        // With no chain at all, it waits for models that are still being fetched.
        let goes_on = self.chains.values().any(Chain::is_open)
            || self.kept().next().is_some()
            || self.chains.values().all(|chain| chain.is_retired);
        if self.ends_by.is_some_and(|end| now >= end)
            && goes_on
            && (!awaits_news || since(self.changed_at, now) > STOP_TIMEOUT)
        {
            self.begin_stop(Outcome::orderly(EndReason::Walltime, "its time is up"), now);
        }
        // A job that the scheduler is taking down holds nothing that we could still release.
        let is_still_waiting = self.stop.as_ref().is_none_or(|stop| now < stop.give_up_at);
        if self
            .jobs()
            .any(|job| !job.has_ended() && (is_still_waiting || job.phase != Phase::Ending))
        {
            return None;
        }
        if let Some(stop) = &self.stop {
            return Some(stop.outcome.clone());
        }
        if goes_on {
            return None;
        }
        let in_closed_chains = self
            .jobs()
            .rev()
            .filter(|job| self.closure_of(job.chain).is_some());
        match in_closed_chains.max_by_key(|job| job.ends_at()) {
            Some(last) => self.closure_of(last.chain).cloned(),
            None => self.chains.values().find_map(|chain| chain.closed.clone()),
        }
    }

    fn begin_stop(&mut self, outcome: Outcome, now: Timestamp) {
        if self.stop.is_none() {
            info!(reason = outcome.detail, "ending the endpoint");
            let give_up_at = after(now, STOP_DRAIN + STOP_TIMEOUT + self.policy.poll_floor * 2);
            self.stop = Some(Stop {
                outcome,
                give_up_at,
            });
            self.release(|_| true, STOP_DRAIN, "the endpoint is ending", now);
        }
    }

    fn release(
        &mut self,
        which: impl Fn(&Job) -> bool,
        drain: Duration,
        reason: &str,
        now: Timestamp,
    ) {
        for job in self
            .jobs
            .values_mut()
            .filter(|job| !job.has_ended() && which(job))
        {
            info!(job = %job.id, reason, ?drain, "releasing the job");
            let release = job.release.get_or_insert(Release {
                drain_until: Timestamp::MAX,
                cancelled_at: None,
            });
            release.drain_until = release.drain_until.min(after(now, drain));
            self.changed_at = now;
        }
    }
}

fn shorten_if_due_sooner(job: &mut Job, now: Timestamp) -> Option<Action> {
    let due = job.earlier_end().filter(|_| job.is_linked())?;
    if let Phase::Running { ends_at, .. } = &mut job.phase {
        *ends_at = Some(due);
    }
    let time_left = since(now, due);
    info!(job = %job.id, ?time_left, reason = "its time limit is lower than it was told", "moving the agent's end up");
    Some(Action::Shorten {
        job: job.id,
        time_left,
    })
}

fn cancel_once_drained(job: &mut Job, traffic: &Traffic, now: Timestamp) -> Option<Action> {
    let release = job.release.as_mut()?;
    match job.phase {
        Phase::Unconfirmed { .. } | Phase::Queued { .. } | Phase::Running { .. } => {}
        Phase::Submitting | Phase::Ending | Phase::Ended { .. } => return None,
        Phase::Unsent { .. } => {
            job.phase = Phase::Ended {
                at: now,
                cause: Cause::Cancelled,
                ran: Duration::ZERO,
            };
            return None;
        }
    }
    let is_drained =
        traffic.in_flight.keys().all(|(busy, _)| *busy != job.id) || now >= release.drain_until;
    if !is_drained
        || release
            .cancelled_at
            .is_some_and(|at| since(at, now) < CANCEL_AGAIN)
    {
        return None;
    }
    release.cancelled_at = Some(now);
    Some(Action::Cancel(job.id))
}
