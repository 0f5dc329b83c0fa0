//! A job on its way to a scheduler, and what the scheduler says of it afterwards.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Kind};
use crate::types::units::Size;
use crate::types::{Ending, Orders, Resources};

/// Every job's name starts with this.
pub(crate) const JOB_PREFIX: &str = "llmjob-";

#[derive(Clone)]
pub(crate) struct Submission {
    /// Unique, so that a job can be found even if the reply to its submission is lost.
    pub name: String,
    /// As an offer named it.
    pub partition: Option<String>,
    /// That of the same offer.
    pub form: Value,
    pub resources: Resources,
    /// The least walltime that will do, if that lets it start sooner.
    pub time_min: Option<Duration>,
    /// For a scheduler that runs each job in an image.
    #[cfg_attr(not(feature = "kubernetes"), expect(dead_code))]
    pub image: Option<String>,
    #[cfg_attr(not(feature = "kubernetes"), expect(dead_code))]
    pub queue_timeout: Option<Duration>,
    pub orders: Orders,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Submitted {
    Accepted {
        id: String,
    },
    /// There is certainly no job.
    Refused(Error),
    /// The target could not be reached, so nothing was asked of it.
    Unsent(Error),
    /// There may be one.
    Unknown(Error),
}

impl Submitted {
    /// For a failure before the scheduler was asked.
    pub(super) fn before_asking(error: Error) -> Self {
        if matches!(error.kind(), Kind::Offline | Kind::LoginRefused) {
            Self::Unsent(error)
        } else {
            Self::Refused(error)
        }
    }
}

/// What a successful query says of one job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Observation {
    pub id: Option<String>,
    pub state: JobState,
    pub grant: Option<Grant>,
}

/// What the scheduler says that a job has, or will have. It need not be what was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    /// On all its nodes. `None` where the scheduler counts none, as at sites that do not tell it of their GPUs.
    pub gpus: Option<u32>,
    pub nodes: u32,
    /// On each node, where the scheduler counts it.
    #[serde(default)]
    pub mem: Option<Size>,
    /// `None` if it has no limit.
    pub time_limit: Option<Duration>,
    /// In the site's own units, where it has a tariff.
    pub hourly_charge: Option<f64>,
    /// Whether `hourly_charge` is final, even as `None`. If not, the job is charged by its pool's tariff, which on a
    /// cluster with partitions may by now be another partition's.
    #[serde(default)]
    pub is_tariff_known: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum JobState {
    /// Never submitted, or gone without a trace.
    Absent,
    Queued {
        reason: String,
        expected: Option<Timestamp>,
    },
    /// It will never start.
    Stuck(Error),
    Running {
        nodes: Vec<String>,
        elapsed: Option<Duration>,
        time_left: Option<Duration>,
        /// It keeps its GPUs, and its processes stand still until the scheduler resumes it.
        is_suspended: bool,
    },
    /// The scheduler has put it back in the queue, where it may have started again.
    Requeued {
        ran: Option<Duration>,
    },
    /// On its way out, for a cause that cannot be told yet.
    Ending,
    Ended {
        cause: Cause,
        ran: Option<Duration>,
    },
}

impl JobState {
    /// Whether it holds GPUs or may yet get some, and nobody is taking it down.
    pub fn is_live(&self) -> bool {
        !matches!(self, Self::Absent | Self::Ending | Self::Ended { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    Walltime,
    Cancelled,
    Preempted,
    Abandoned,
    /// The node or the agent failed. Another job may do better.
    Lost(Error),
    /// The job cannot do its work, and neither could another.
    Failed(Error),
    Unknown,
}

impl From<Ending> for Cause {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Walltime => Self::Walltime,
            Ending::Signalled => Self::Cancelled,
            Ending::Abandoned => Self::Abandoned,
            Ending::Failed(error) => Self::Failed(error),
            Ending::Lost(error) => Self::Lost(error),
            Ending::Died => Self::lost("the agent was killed", ""),
        }
    }
}

/// Leaves out an error's causes, which may quote the engine's output.
impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Walltime => f.write_str("walltime"),
            Self::Cancelled => f.write_str("cancelled"),
            Self::Preempted => f.write_str("preempted"),
            Self::Abandoned => f.write_str("abandoned"),
            Self::Lost(error) => write!(f, "lost ({error})"),
            Self::Failed(error) => write!(f, "failed ({error})"),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}

impl Cause {
    pub(super) fn lost(what: &str, log: &str) -> Self {
        let hint = "`llmjob logs` has the job's output; with --for, a lost job is replaced";
        Self::Lost(
            Error::new(what)
                .because(crate::text::last_lines(log, 8))
                .with_hint(hint),
        )
    }
}
