//! What the planner knows of one job.

use std::time::Duration;

use jiff::Timestamp;

use super::chain::ChainSpec;
use super::clock::{after, since};
use crate::error::Error;
pub(super) use crate::registry::saved::Release;

use crate::scheduler::{Cause, Grant};
use crate::types::status::shown_id;
use crate::types::{ChainId, Ending, JobId, PROTOCOL, PoolId, Resources, closing_time};

/// The walltime that a new job gets.
pub(crate) struct Terms {
    pub walltime: Option<Duration>,
    /// Whether the budget made it shorter than was wanted.
    pub cut_by_budget: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub id: JobId,
    pub chain: ChainId,
    pub pool: PoolId,
    /// What the scheduler knows it by.
    pub scheduler_id: Option<String>,
    /// What its agent speaks.
    pub protocol: u32,
    /// What it asked for, and its chain's generation then.
    pub resources: Resources,
    pub generation: u32,
    /// What its agent last said of its replicas.
    pub running: Option<RunningReplicas>,
    /// When it was last sent others.
    pub assigned_at: Option<Timestamp>,
    pub walltime: Option<Duration>,
    /// Whether the budget made the walltime shorter than was wanted.
    pub cut_by_budget: bool,
    /// The GPUs that it is charged for.
    pub gpus: u32,
    /// What it has used beyond what `gpus` would have for all its time, if it once had more or fewer.
    pub earlier_gpu_seconds: f64,
    pub phase: Phase,
    /// Set once we have decided that it is to go.
    pub release: Option<Release>,
    /// Why its agent says that it is ending.
    pub ending: Option<Ending>,
    pub nodes: Vec<String>,
    /// As the scheduler last said. It only explains a silence, and is not saved.
    pub is_suspended: bool,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ready_at: Option<Timestamp>,
    /// When it was last known to be queued or running.
    pub seen_at: Timestamp,
    /// What is known of it is no older than this.
    pub confirmed_at: Timestamp,
    /// What the scheduler says that it has, as opposed to what was asked for.
    pub grant: Option<Grant>,
    /// When the scheduler was last told to lower its time limit.
    pub limited_at: Option<Timestamp>,
    /// Whether it would not. This is not saved, since the next supervisor tells it again.
    pub is_limit_refused: bool,
    /// Since when its submission has been failing.
    pub unsent_since: Option<Timestamp>,
    /// Why it last failed. It explains the next try, and is not saved.
    pub last_refusal: Option<Error>,
    /// Set if the scheduler put it back in the queue: how long it had run.
    pub requeued_after: Option<Duration>,
    /// Set if it was given up without ever being found: until when it is still watched for.
    pub watched_until: Option<Timestamp>,
    /// If it ended without being seen to start, how long it could have run. Only the budget counts this.
    pub unseen: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RunningReplicas {
    pub generation: u32,
    /// Whether replicas of an earlier generation are still finishing their requests.
    pub is_draining: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Phase {
    /// The intent is saved, and the submission is under way.
    Submitting,
    /// The target could not be reached or refused it for now, and the submission will be tried again.
    Unsent { error: Error, retry_at: Timestamp },
    /// The submission's outcome is unknown, and the job is being looked for by name.
    Unconfirmed {
        error: Error,
        since: Timestamp,
        misses: u32,
    },
    Queued {
        reason: String,
        expected: Option<Timestamp>,
    },
    Running {
        contact: AgentContact,
        ends_at: Option<Timestamp>,
        due_at: Option<Timestamp>,
    },
    /// The scheduler is taking it down.
    Ending,
    Ended {
        at: Timestamp,
        cause: Cause,
        ran: Duration,
    },
}

/// How things stand with a running job's agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AgentContact {
    Awaited,
    Loading,
    Ready,
    Lost,
}

impl Job {
    pub(super) fn new(
        id: JobId,
        chain: ChainId,
        spec: &ChainSpec,
        terms: Terms,
        now: Timestamp,
    ) -> Self {
        Self {
            id,
            chain,
            pool: spec.pool,
            scheduler_id: None,
            protocol: PROTOCOL,
            resources: spec.resources.clone(),
            generation: spec.generation,
            running: None,
            assigned_at: None,
            walltime: terms.walltime,
            cut_by_budget: terms.cut_by_budget,
            gpus: spec.gpus,
            earlier_gpu_seconds: 0.0,
            phase: Phase::Submitting,
            release: None,
            ending: None,
            nodes: Vec::new(),
            is_suspended: false,
            submitted_at: now,
            started_at: None,
            ready_at: None,
            seen_at: now,
            confirmed_at: Timestamp::UNIX_EPOCH,
            grant: None,
            limited_at: None,
            is_limit_refused: false,
            unsent_since: None,
            last_refusal: None,
            requeued_after: None,
            watched_until: None,
            unseen: Duration::ZERO,
        }
    }

    /// The scheduler's id, as people know it.
    pub fn shown_id(&self) -> Option<&str> {
        self.scheduler_id.as_deref().map(shown_id)
    }

    /// Otherwise another build started it, and all that can be done with it is to release it.
    pub fn speaks_our_protocol(&self) -> bool {
        self.protocol == PROTOCOL
    }

    /// Whether it cannot become what its chain now is, so that a successor must.
    pub(super) fn is_outdated(&self, spec: &ChainSpec) -> bool {
        self.generation < spec.resized_at
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended { .. })
    }

    /// Whether the scheduler may know of it.
    pub fn was_sent(&self) -> bool {
        !matches!(self.phase, Phase::Submitting | Phase::Unsent { .. })
    }

    /// Whether queries should ask about it.
    pub fn is_watched(&self, now: Timestamp) -> bool {
        if self.has_ended() {
            self.watched_until.is_some_and(|until| now < until)
        } else {
            self.was_sent()
        }
    }

    /// Whether it exists, and we still want it.
    pub fn is_kept(&self) -> bool {
        !self.has_ended() && self.release.is_none()
    }

    pub fn contact(&self) -> Option<AgentContact> {
        match self.phase {
            Phase::Running { contact, .. } => Some(contact),
            _ => None,
        }
    }

    pub fn is_linked(&self) -> bool {
        matches!(
            self.contact(),
            Some(AgentContact::Loading | AgentContact::Ready)
        )
    }

    pub fn is_serving(&self) -> bool {
        self.contact() == Some(AgentContact::Ready) && self.ending.is_none()
    }

    /// Whether we can be sure that nobody has cancelled it. Until then nothing may take its place.
    pub fn is_surely_not_cancelled(&self) -> bool {
        self.ending == Some(Ending::Walltime) || (self.is_linked() && self.ending.is_none())
    }

    pub fn ends_at(&self) -> Option<Timestamp> {
        match self.phase {
            Phase::Running { ends_at, .. } => ends_at,
            Phase::Ended { at, ran, .. } => {
                Some(self.started_at.map_or(at, |start| after(start, ran)))
            }
            _ => None,
        }
    }

    /// From its start to its end, which the scheduler may have made sooner than was asked for.
    pub fn length(&self) -> Option<Duration> {
        Some(since(self.started_at?, self.ends_at()?))
    }

    /// When its agent stops taking requests.
    pub fn serves_until(&self) -> Option<Timestamp> {
        self.ends_at()?
            .checked_sub(closing_time(self.length()?))
            .ok()
    }

    /// When it must end, if that is sooner than its agent thinks: by the scheduler's word, or the budget's.
    pub fn earlier_end(&self) -> Option<Timestamp> {
        let Phase::Running {
            ends_at, due_at, ..
        } = self.phase
        else {
            return None;
        };
        let by_budget = self
            .started_at
            .zip(self.walltime)
            .filter(|_| self.cut_by_budget);
        let due = due_at
            .into_iter()
            .chain(by_budget.map(|(start, walltime)| after(start, walltime)))
            .min()?;
        ends_at
            .is_none_or(|end| since(due, end) > Duration::from_secs(2))
            .then_some(due)
    }

    pub fn queue_wait(&self) -> Option<Duration> {
        Some(since(self.submitted_at, self.started_at?))
    }

    pub fn load_time(&self) -> Option<Duration> {
        Some(since(self.started_at?, self.ready_at?))
    }

    /// How long it has held its GPUs so far.
    pub fn held(&self, now: Timestamp) -> Duration {
        if let Phase::Ended { ran, .. } = self.phase {
            return ran;
        }
        let since_start = self
            .started_at
            .map_or(Duration::ZERO, |start| since(start, now));
        self.requeued_after
            .unwrap_or(since_start.min(self.walltime.unwrap_or(Duration::MAX)))
    }

    /// What it has used so far.
    pub fn gpu_seconds(&self, now: Timestamp) -> f64 {
        (self.held(now).as_secs_f64() * f64::from(self.gpus) + self.earlier_gpu_seconds).max(0.0)
    }

    /// From now on it has this many GPUs.
    pub(super) fn change_gpus(&mut self, gpus: u32, now: Timestamp) {
        self.earlier_gpu_seconds +=
            self.held(now).as_secs_f64() * (f64::from(self.gpus) - f64::from(gpus));
        self.gpus = gpus;
    }

    /// Its walltime, rounded up as the scheduler does.
    pub fn walltime_in_steps(&self, step: Duration) -> Option<Duration> {
        Some(Duration::from_secs(
            self.walltime?
                .as_secs()
                .next_multiple_of(step.as_secs().max(1)),
        ))
    }

    /// The most GPU-seconds that it can cost, even if we vanish.
    pub fn commitment(&self, step: Duration) -> u64 {
        let seconds = match self.phase {
            Phase::Ended { ran, .. } => (ran + self.unseen).as_secs_f64().ceil() as u64,
            _ => self.walltime_in_steps(step).unwrap_or_default().as_secs(),
        };
        seconds
            .saturating_mul(self.gpus.into())
            .saturating_add_signed(self.earlier_gpu_seconds.ceil() as i64)
    }
}
