//! What the planner knows of one job.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::budget::Terms;
use super::{after, since};
use crate::backend::{Cause, Grant};
use crate::error::Error;
use crate::link::messages::{Ending, closing_time};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    /// Counts from 1, and is part of the job's name.
    pub number: u32,
    pub lane: usize,
    pub id: Option<String>,
    pub walltime: Option<Duration>,
    /// Whether the budget made the walltime shorter than was wanted.
    pub cut_by_budget: bool,
    /// The GPUs that it is charged for.
    pub gpus: u32,
    pub phase: Phase,
    /// Set once we have decided that it is to go.
    pub release: Option<Release>,
    /// Why its agent says that it is ending.
    pub last_word: Option<Ending>,
    pub node: Option<String>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ready_at: Option<Timestamp>,
    /// When it was last known to be queued or running.
    pub seen_at: Timestamp,
    /// What is known of it is no older than this.
    #[serde(skip)]
    pub confirmed_at: Timestamp,
    /// What the scheduler says that it has, as opposed to what was asked for.
    pub grant: Option<Grant>,
    /// When the scheduler was last told to lower its time limit.
    pub limited_at: Option<Timestamp>,
    /// Since when its submission has been failing.
    pub unsent_since: Option<Timestamp>,
    /// Set if the scheduler put it back in the queue: how long it had run.
    pub requeued_after: Option<Duration>,
    /// Set if it was given up without ever being found: until when it is still watched for.
    pub watched_until: Option<Timestamp>,
    /// If it ended without being seen to start, how long it could have run. Only the budget counts this.
    #[serde(default)]
    pub unseen: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    /// The intent is saved, and the submission is under way.
    Submitting,
    /// The target could not be reached or refused it for now, and the submission will be tried again.
    Unsent {
        error: Error,
        retry_at: Timestamp,
    },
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
        contact: Contact,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Contact {
    Awaited,
    Loading,
    Ready,
    Lost,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Release {
    /// Requests in flight may finish until then.
    pub drain_until: Timestamp,
    pub cancelled_at: Option<Timestamp>,
}

impl Job {
    pub(super) fn new(number: u32, lane: usize, gpus: u32, terms: Terms, now: Timestamp) -> Self {
        Self {
            number,
            lane,
            id: None,
            walltime: terms.walltime,
            cut_by_budget: terms.cut_by_budget,
            gpus,
            phase: Phase::Submitting,
            release: None,
            last_word: None,
            node: None,
            submitted_at: now,
            started_at: None,
            ready_at: None,
            seen_at: now,
            confirmed_at: Timestamp::UNIX_EPOCH,
            grant: None,
            limited_at: None,
            unsent_since: None,
            requeued_after: None,
            watched_until: None,
            unseen: Duration::ZERO,
        }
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
        if self.has_ended() { self.watched_until.is_some_and(|until| now < until) } else { self.was_sent() }
    }

    /// Whether it exists, and we still want it.
    pub fn is_kept(&self) -> bool {
        !self.has_ended() && self.release.is_none()
    }

    pub fn contact(&self) -> Option<Contact> {
        match self.phase {
            Phase::Running { contact, .. } => Some(contact),
            _ => None,
        }
    }

    pub fn is_linked(&self) -> bool {
        matches!(self.contact(), Some(Contact::Loading | Contact::Ready))
    }

    pub fn is_serving(&self) -> bool {
        self.contact() == Some(Contact::Ready) && self.last_word.is_none()
    }

    /// Whether we can be sure that nobody has cancelled it. Until then nothing may take its place.
    pub fn is_in_good_standing(&self) -> bool {
        self.last_word == Some(Ending::Walltime) || (self.is_linked() && self.last_word.is_none())
    }

    pub fn ends_at(&self) -> Option<Timestamp> {
        match self.phase {
            Phase::Running { ends_at, .. } => ends_at,
            Phase::Ended { at, ran, .. } => Some(self.started_at.map_or(at, |start| after(start, ran))),
            _ => None,
        }
    }

    /// From its start to its end, which the scheduler may have made sooner than was asked for.
    pub fn length(&self) -> Option<Duration> {
        Some(since(self.started_at?, self.ends_at()?))
    }

    /// When its agent stops taking requests.
    pub fn serves_until(&self) -> Option<Timestamp> {
        self.ends_at()?.checked_sub(closing_time(self.length()?)).ok()
    }

    /// When it must end, if that is sooner than its agent thinks: by the scheduler's word, or the budget's.
    pub fn earlier_end(&self) -> Option<Timestamp> {
        let Phase::Running { ends_at, due_at, .. } = self.phase else { return None };
        let by_budget = self.started_at.zip(self.walltime).filter(|_| self.cut_by_budget);
        let due = due_at.into_iter().chain(by_budget.map(|(start, walltime)| after(start, walltime))).min()?;
        ends_at.is_none_or(|end| since(due, end) > Duration::from_secs(2)).then_some(due)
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
        let since_start = self.started_at.map_or(Duration::ZERO, |start| since(start, now));
        self.requeued_after.unwrap_or(since_start.min(self.walltime.unwrap_or(Duration::MAX)))
    }

    /// Its walltime, rounded up as the scheduler does.
    pub fn walltime_in_steps(&self, step: Duration) -> Option<Duration> {
        Some(Duration::from_secs(self.walltime?.as_secs().next_multiple_of(step.as_secs().max(1))))
    }

    /// The most GPU-seconds that it can cost, even if we vanish.
    pub fn commitment(&self, step: Duration) -> u64 {
        let seconds = match self.phase {
            Phase::Ended { ran, .. } => (ran + self.unseen).as_secs_f64().ceil() as u64,
            _ => self.walltime_in_steps(step).unwrap_or_default().as_secs(),
        };
        seconds.saturating_mul(self.gpus.into())
    }
}
