//! Which jobs should exist. The planner does no I/O and reads no clock: observations go in, and actions come out.
//!
//! An endpoint has one or more *lanes*. A lane is a succession of like jobs, of which one serves at a time.
//! The whole planner is saved before any of its actions is carried out. Each decision is logged with its reason.

mod absorb;
mod budget;
mod clock;
mod demand;
mod job;
mod losses;
mod queries;
mod renewal;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use tracing::info;

pub(crate) use self::budget::Terms;
use self::clock::Clock;
use self::job::Release;
pub(crate) use self::job::{Contact, Job, Phase};
use super::status::{EndReason, State};
use crate::backend::{Cause, Sighting, Submitted};
use crate::error::Error;
use crate::link::messages::Ending;
use crate::os::clock::Reading;

/// How long requests in flight get when the endpoint stops.
const STOP_DRAIN: Duration = Duration::from_secs(30);
/// How long we then wait for the scheduler to confirm that the jobs are gone; and after a second Ctrl-C.
const STOP_PATIENCE: Duration = Duration::from_secs(90);
const FORCED_PATIENCE: Duration = Duration::from_secs(10);
const CANCEL_AGAIN: Duration = Duration::from_secs(5);

/// What the user asked for, and the target's terms.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Policy {
    pub walltime: Option<Duration>,
    pub keep_for: Option<Duration>,
    pub idle: Option<Duration>,
    pub queue_timeout: Option<Duration>,
    /// In GPU-seconds.
    pub budget: Option<u64>,
    pub time_step: Duration,
    pub poll_floor: Duration,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Lane {
    /// The GPUs that each of its jobs is charged for.
    gpus: u32,
    /// Whether it runs only while the queue calls for it, and whether it does not now.
    on_demand: bool,
    resting: bool,
    /// Why it gets no more jobs.
    closed: Option<Outcome>,
    /// Jobs in a row that failed without ever being ready.
    failures: u32,
    /// Jobs in a row that were never ready, whoever's fault that was. Each makes the pause before the next longer.
    #[serde(default)]
    setbacks: u32,
    not_before: Option<Timestamp>,
}

impl Lane {
    /// Whether it should have a job.
    fn is_open(&self) -> bool {
        self.closed.is_none() && !self.resting
    }
}

/// How an endpoint, or a lane, ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub reason: EndReason,
    pub detail: String,
    /// Set unless the end was orderly.
    pub error: Option<Error>,
}

impl Outcome {
    pub fn orderly(reason: EndReason, detail: impl Into<String>) -> Self {
        Self { reason, detail: detail.into(), error: None }
    }

    pub fn bad(reason: EndReason, error: Error) -> Self {
        Self { reason, detail: error.to_string(), error: Some(error) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Stop {
    outcome: Outcome,
    give_up_at: Timestamp,
}

#[derive(Clone, Debug)]
pub(crate) enum Input {
    Submitted(u32, Submitted),
    /// The answer to [`Action::Observe`]. A failed query says nothing about any job.
    Observed(Vec<(u32, Sighting)>),
    Reported(u32, Pulse),
    LinkLost(u32),
    /// When the scheduler expects that a new job would start.
    Forecast(Timestamp),
    /// The supervisor has not run for a while: its machine slept, or its process was suspended.
    Woke,
    Stop {
        force: bool,
    },
}

/// What the planner needs of an agent's report.
#[derive(Clone, Debug)]
pub(crate) struct Pulse {
    pub node: String,
    pub ready: bool,
    pub elapsed: Duration,
    pub time_left: Option<Duration>,
    pub ending: Option<Ending>,
}

/// What the gateway has seen since the last plan.
#[derive(Clone, Debug, Default)]
pub(crate) struct Traffic {
    /// Whether any inference request has arrived, waited or run.
    pub demand: bool,
    /// Requests in the gateway's queue.
    pub waiting: usize,
    /// Requests in flight, and slots, for each job that has any.
    pub in_flight: BTreeMap<u32, usize>,
    pub slots: BTreeMap<u32, usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    Submit(u32),
    Observe(Vec<u32>),
    Cancel(u32),
    /// Tell the job's agent that it has only this long.
    Shorten {
        job: u32,
        time_left: Duration,
    },
    /// Have the scheduler lower the job's time limit.
    Limit {
        job: u32,
        walltime: Duration,
    },
    /// Ask when a job like this one would start.
    Forecast(u32),
    /// Every job is gone.
    Finish(Outcome),
    /// We were to stop, and cannot confirm that the jobs are gone.
    GiveUp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Planner {
    policy: Policy,
    lanes: Vec<Lane>,
    /// Oldest first, so that job `n` is at `n - 1`.
    jobs: Vec<Job>,
    /// When the endpoint's time is up. Unknown until its first job has started, or with `--for` has become ready.
    ends_by: Option<Timestamp>,
    asleep: bool,
    /// When the endpoint was last wanted, or last unable to serve.
    active_at: Timestamp,
    /// Since when the queue has not been empty, and since when one lane fewer would have done.
    crowded_since: Option<Timestamp>,
    roomy_since: Option<Timestamp>,
    stop: Option<Stop>,
    /// The wait that the scheduler predicted, and when it was last asked.
    forecast: Duration,
    forecast_at: Timestamp,
    changed_at: Timestamp,
    polled_at: Timestamp,
    #[serde(skip)]
    polling: bool,
    /// Whether the query under way was asked before a sleep.
    #[serde(skip)]
    query_is_stale: bool,
    /// Nothing is submitted or released on the strength of what was known before this.
    #[serde(skip)]
    checking_since: Timestamp,
    #[serde(skip)]
    wishes_to_release: bool,
    #[serde(flatten)]
    clock: Clock,
}

fn after(at: Timestamp, length: Duration) -> Timestamp {
    at.checked_add(length).unwrap_or(Timestamp::MAX)
}

fn since(earlier: Timestamp, later: Timestamp) -> Duration {
    later.duration_since(earlier).try_into().unwrap_or_default()
}

impl Planner {
    /// `lanes` gives the GPUs that each lane's jobs are charged for. All but the first `standing` run on demand.
    pub fn new(policy: Policy, lanes: impl IntoIterator<Item = u32>, standing: usize) -> Self {
        let lane =
            |(index, gpus)| Lane { gpus, on_demand: index >= standing, resting: index >= standing, ..Lane::default() };
        Self { policy, lanes: lanes.into_iter().enumerate().map(lane).collect(), ..Self::default() }
    }

    pub fn jobs(&self) -> &[Job] {
        &self.jobs
    }

    pub fn job(&self, number: u32) -> Option<&Job> {
        self.jobs.get((number as usize).checked_sub(1)?)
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
        self.jobs.iter().any(|job| job.ready_at.is_some())
    }

    fn renews(&self) -> bool {
        self.policy.keep_for.is_some() && self.lanes.iter().any(Lane::is_open)
    }

    /// The latest that the endpoint can end, once that is settled.
    pub fn ends_by(&self) -> Option<Timestamp> {
        self.ends_by
    }

    /// When the endpoint will end, as far as is known.
    pub fn until(&self) -> Option<Timestamp> {
        if self.renews() || self.asleep {
            return self.ends_by;
        }
        let last_job = self.jobs.iter().filter(|job| job.is_kept()).filter_map(Job::ends_at).max();
        last_job.into_iter().chain(self.ends_by).min()
    }

    pub fn state(&self) -> State {
        let kept = || self.jobs.iter().filter(|job| job.is_kept());
        let in_contact = |contact| kept().any(|job| job.contact() == Some(contact) && job.last_word.is_none());
        let is_coming = kept().any(|job| job.started_at.is_none());
        if self.stop.is_some() {
            State::Draining
        } else if in_contact(Contact::Ready) {
            State::Ready
        } else if self.asleep {
            State::Idle
        } else if in_contact(Contact::Loading) || in_contact(Contact::Awaited) {
            State::Loading
        } else if in_contact(Contact::Lost) {
            State::Reconnecting
        } else if is_coming || self.jobs.is_empty() || (self.renews() && kept().next().is_none()) {
            State::Queued
        } else {
            State::Draining
        }
    }

    /// Forgets what was only true of the supervisor that saved this planner.
    pub fn resume(&mut self, reading: Reading) {
        let now = self.clock.advance(reading);
        for job in &mut self.jobs {
            match &mut job.phase {
                Phase::Submitting => {
                    let error = Error::new("llmjob was interrupted while it submitted a job").with_hint("serve again");
                    job.phase = Phase::Unconfirmed { error, since: now, misses: 0 };
                }
                Phase::Running { contact, .. } if *contact != Contact::Awaited => *contact = Contact::Lost,
                _ => {}
            }
        }
        self.polling = false;
        self.polled_at = Timestamp::UNIX_EPOCH;
        self.woke(now);
    }

    pub fn plan(&mut self, traffic: &Traffic, reading: Reading) -> Vec<Action> {
        if let Some(outcome) = self.outcome(reading) {
            return vec![Action::Finish(outcome)];
        }
        let now = self.clock.now();
        if self.stop.as_ref().is_some_and(|stop| now >= stop.give_up_at) {
            return vec![Action::GiveUp];
        }
        let mut actions = Vec::new();
        if self.stop.is_none() {
            self.follow_demand(traffic, now);
        }
        if self.stop.is_none() && self.is_informed() {
            for lane in 0..self.lanes.len() {
                actions.extend(self.keep_served(lane, now));
            }
            actions.extend(self.retry_submissions(now));
        }
        actions.extend(self.enforce_walltimes(now));
        for job in &mut self.jobs {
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
        let is_out_of_touch = |job: &Job| job.is_kept() && job.started_at.is_some() && !job.is_linked();
        let awaits_news = self.jobs.iter().any(is_out_of_touch) || !self.is_informed();
        let undecided = self.lanes.iter().any(Lane::is_open) || self.jobs.iter().any(Job::is_kept);
        if self.ends_by.is_some_and(|end| now >= end)
            && undecided
            && (!awaits_news || since(self.changed_at, now) > STOP_PATIENCE)
        {
            self.begin_stop(Outcome::orderly(EndReason::Walltime, "its time is up"), now);
        }
        // A job that the scheduler is taking down holds nothing that we could still release.
        let patient = self.stop.as_ref().is_none_or(|stop| now < stop.give_up_at);
        if self.jobs.iter().any(|job| !job.has_ended() && (patient || job.phase != Phase::Ending)) {
            return None;
        }
        if let Some(stop) = &self.stop {
            return Some(stop.outcome.clone());
        }
        if undecided {
            return None;
        }
        let in_closed_lanes = self.jobs.iter().rev().filter(|job| self.lanes[job.lane].closed.is_some());
        let last_lane = in_closed_lanes.max_by_key(|job| job.ends_at()).map_or(0, |job| job.lane);
        self.lanes.get(last_lane)?.closed.clone()
    }

    /// Whether it holds together. What has been read from a file may not.
    pub fn is_sound(&self, lanes: usize) -> bool {
        let is_in_place = |(at, job): (usize, &Job)| job.number as usize == at + 1 && job.lane < lanes;
        self.lanes.len() == lanes && self.jobs.iter().enumerate().all(is_in_place)
    }

    fn begin_stop(&mut self, outcome: Outcome, now: Timestamp) {
        if self.stop.is_none() {
            info!(reason = outcome.detail, "ending the endpoint");
            let give_up_at = after(now, STOP_DRAIN + STOP_PATIENCE + self.policy.poll_floor * 2);
            self.stop = Some(Stop { outcome, give_up_at });
            self.release(|_| true, STOP_DRAIN, "the endpoint is ending", now);
        }
    }

    fn release(&mut self, which: impl Fn(&Job) -> bool, drain: Duration, reason: &str, now: Timestamp) {
        for job in self.jobs.iter_mut().filter(|job| !job.has_ended() && which(job)) {
            info!(job = job.number, reason, ?drain, "releasing the job");
            let release = job.release.get_or_insert(Release { drain_until: Timestamp::MAX, cancelled_at: None });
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
    info!(
        job = job.number,
        ?time_left,
        reason = "its time limit is lower than it was told",
        "moving the agent's end up"
    );
    Some(Action::Shorten { job: job.number, time_left })
}

fn cancel_once_drained(job: &mut Job, traffic: &Traffic, now: Timestamp) -> Option<Action> {
    let release = job.release.as_mut()?;
    match job.phase {
        Phase::Unconfirmed { .. } | Phase::Queued { .. } | Phase::Running { .. } => {}
        Phase::Submitting | Phase::Ending | Phase::Ended { .. } => return None,
        Phase::Unsent { .. } => {
            job.phase = Phase::Ended { at: now, cause: Cause::Cancelled, ran: Duration::ZERO };
            return None;
        }
    }
    let is_drained = !traffic.in_flight.contains_key(&job.number) || now >= release.drain_until;
    if !is_drained || release.cancelled_at.is_some_and(|at| since(at, now) < CANCEL_AGAIN) {
        return None;
    }
    release.cancelled_at = Some(now);
    Some(Action::Cancel(job.number))
}

impl From<(&Job, Cause)> for Outcome {
    fn from((job, cause): (&Job, Cause)) -> Self {
        let job_name = job.id.as_ref().map_or("the job".into(), |id| format!("job {}", super::status::shown_id(id)));
        let bad =
            |reason, what: &str, hint| Self::bad(reason, Error::new(format!("{job_name} {what}")).with_hint(hint));
        match cause {
            Cause::Walltime if job.ready_at.is_none() => {
                bad(EndReason::Walltime, "ran out of time before its models were ready", "ask for more --time")
            }
            Cause::Walltime if job.cut_by_budget => Self::orderly(EndReason::Budget, "the budget is spent"),
            Cause::Walltime => Self::orderly(EndReason::Walltime, format!("{job_name} reached its walltime")),
            Cause::Cancelled => Self::orderly(EndReason::Cancelled, format!("{job_name} was cancelled")),
            Cause::Preempted => bad(EndReason::Preempted, "was preempted", "with --for, a preempted job is replaced"),
            Cause::Abandoned => bad(
                EndReason::Abandoned,
                "gave up waiting for its supervisor",
                "serve again; a longer --linger waits longer",
            ),
            Cause::Lost(error) | Cause::Failed(error) => Self::bad(EndReason::Failed, error),
            Cause::Unknown => bad(EndReason::Failed, "ended for an unknown cause", "`llmjob logs` has its output"),
        }
    }
}
