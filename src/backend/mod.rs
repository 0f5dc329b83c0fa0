//! Where jobs run. A backend submits, observes, cancels and dials; it decides nothing.

mod folder;
mod kubernetes;
mod machine;
mod slurm;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use self::kubernetes::STORE as POD_STORE;
use crate::error::{Error, Kind, Result};
use crate::host::{Host, Prompter};
use crate::link::messages::{Ending, Isolation, Listen, Orders};
use crate::os::sockets::Stream;
use crate::spec::units::{GIB, Gpus, Size, Span};
use crate::spec::{Options, Target};

/// Every job's name starts with this.
pub(crate) const JOB_PREFIX: &str = "llmjob-";

/// What a target has to give.
#[derive(Clone, Debug)]
pub(crate) struct Offer {
    /// The partition or class of node, where there are several.
    pub pool: Option<String>,
    /// `false` where a job gets whatever GPUs the machine has.
    pub scheduled: bool,
    pub usual_time: Option<Duration>,
    pub longest_time: Option<Duration>,
    /// The scheduler rounds a walltime up to a multiple of this.
    pub time_step: Duration,
    pub queue_timeout: Option<Duration>,
    pub gpu_name: Option<String>,
    pub node_gpus: Option<u32>,
    pub node_cpus: Option<u32>,
    /// Whether a job gets, and is charged for, a whole node.
    pub whole_node: bool,
    /// Whether the store can be reached, and filled, before a job runs.
    pub prepares: bool,
    pub listen: Listen,
    pub isolation: Isolation,
    pub tariff: Option<Tariff>,
    /// Why this pool was chosen, if the user did not choose it.
    pub choice: Option<String>,
}

/// What an hour costs, in the site's own units.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tariff {
    per_node: f64,
    per_cpu: f64,
    per_gibibyte: f64,
    per_gpu: f64,
}

impl Tariff {
    pub fn flat(multiplier: f64) -> Self {
        Self { per_node: multiplier, ..Self::default() }
    }

    /// For a job of one node.
    pub fn rate(&self, resources: &Resources) -> f64 {
        self.rate_across(1, resources)
    }

    /// `resources` are those of all the nodes together.
    fn rate_across(&self, nodes: u32, Resources { gpus, cpus, mem, .. }: &Resources) -> f64 {
        let gibibytes = mem.map_or(0.0, |mem| mem.0 as f64 / GIB as f64);
        self.per_node * f64::from(nodes)
            + self.per_cpu * f64::from(cpus.unwrap_or(1))
            + self.per_gibibyte * gibibytes
            + self.per_gpu * f64::from(gpus.count)
    }
}

/// One kind of GPU in one partition, quota or class of node.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Supply {
    pub pool: String,
    pub default: bool,
    pub gpu: Option<String>,
    pub free: Option<u32>,
    pub total: u32,
    pub time_limit: Option<Span>,
    /// For an hour of a one-GPU job.
    pub charge: Option<f64>,
    pub expected_start: Option<Timestamp>,
    pub note: Option<String>,
}

impl Offer {
    /// A machine that sets no terms.
    pub fn plain(listen: Listen, isolation: Isolation) -> Self {
        Self {
            pool: None,
            scheduled: false,
            usual_time: None,
            longest_time: None,
            time_step: Duration::from_secs(1),
            queue_timeout: None,
            gpu_name: None,
            node_gpus: None,
            node_cpus: None,
            whole_node: false,
            prepares: true,
            listen,
            isolation,
            tariff: None,
            choice: None,
        }
    }
}

/// What one job asks for. `None` is left to the site.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resources {
    pub gpus: Gpus,
    pub cpus: Option<u32>,
    pub mem: Option<Size>,
    pub disk: Option<Size>,
}

#[derive(Clone)]
pub(crate) struct Submission {
    /// Unique, so that a job can be found even if the reply to its submission is lost.
    pub name: String,
    pub pool: Option<String>,
    pub resources: Resources,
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
    fn before_asking(error: Error) -> Self {
        if matches!(error.kind(), Kind::Offline | Kind::LoginRefused) {
            Self::Unsent(error)
        } else {
            Self::Refused(error)
        }
    }
}

/// A job, by the unique name that it was submitted under. Its id alone would not do, since ids are reused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct JobRef {
    pub name: String,
    pub id: Option<String>,
}

/// What a successful query says of one job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Sighting {
    pub id: Option<String>,
    pub seen: Seen,
    pub grant: Option<Grant>,
}

/// What the scheduler says that a job has, or will have. It need not be what was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    /// On all its nodes. `None` where the scheduler counts none, as at sites that do not tell it of their GPUs.
    pub gpus: Option<u32>,
    pub nodes: u32,
    /// `None` if it has no limit.
    pub time_limit: Option<Duration>,
    /// In the site's own units, where it has a tariff.
    pub hourly_charge: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Seen {
    /// Never submitted, or gone without a trace.
    Absent,
    Queued {
        reason: String,
        expected: Option<Timestamp>,
    },
    /// It will never start.
    Stuck(Error),
    Running {
        node: String,
        elapsed: Option<Duration>,
        time_left: Option<Duration>,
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

impl Seen {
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
    fn lost(what: &str, log: &str) -> Self {
        let hint = "`llmjob logs` has the job's output; with --for, a lost job is replaced";
        Self::Lost(Error::new(what).because(crate::text::last_lines(log, 8)).with_hint(hint))
    }
}

#[async_trait]
pub(crate) trait Backend: Send + Sync {
    async fn offer(&self) -> Result<Offer>;

    /// The GPUs that the user could ask for.
    async fn supply(&self) -> Result<Vec<Supply>>;

    /// Asks whether a job would be accepted, without submitting it. Returns the expected start, if that is told.
    async fn try_out(&self, _submission: &Submission) -> Result<Option<Timestamp>> {
        Ok(None)
    }

    /// The script or manifest that would be submitted, without its secrets.
    async fn describe(&self, submission: &Submission) -> Result<String>;

    async fn submit(&self, submission: &Submission) -> Submitted;

    /// One sighting for each job, in order, from as few queries as can be.
    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Sighting>>;

    /// May be repeated, and may follow a submission that never happened or is still under way.
    async fn cancel(&self, job: &JobRef) -> Result<()>;

    /// Lowers a job's time limit. Only a backend whose sightings have a [`Grant`] is asked to.
    async fn limit(&self, _job: &JobRef, _walltime: Duration) -> Result<()> {
        Ok(())
    }

    /// A byte stream to the job's agent. `None` while the agent has not started.
    async fn dial(&self, job: &JobRef) -> Result<Option<Stream>>;

    /// Removes what a job that has ended leaves behind, and returns the end of its output.
    async fn sweep(&self, job: &JobRef) -> Result<String>;

    /// This user's jobs of llmjob's that are queued or running, whoever submitted them.
    async fn list(&self) -> Result<Vec<JobRef>>;

    /// The stdio of a process that does errands where the store is.
    async fn errands(&self) -> Result<Stream>;

    /// The machine that commands run on, unless the target is Kubernetes.
    fn host(&self) -> Option<&Host>;

    async fn close(&self) {
        if let Some(host) = self.host() {
            host.close().await;
        }
    }
}

pub(crate) async fn connect(target: &Target, options: &Options, prompter: Prompter) -> Result<Arc<dyn Backend>> {
    let agent = options.agent.as_deref();
    let host = match (target, target.ssh_host()) {
        (Target::Kubernetes(context), _) => {
            return Ok(Arc::new(kubernetes::Kubernetes::connect(context.clone(), options.clone()).await?));
        }
        (_, Some(name)) => Host::over_ssh(name, agent, prompter).await?,
        (_, None) => Host::here(agent, matches!(target, Target::Slurm(_))).await?,
    };
    let folders = folder::Folders::new(host, options.setup.clone());
    Ok(match (target, options.jobid) {
        (Target::Slurm(_), Some(allocation)) => Arc::new(slurm::Step::new(folders, allocation)),
        (Target::Slurm(_), None) => Arc::new(slurm::Batch::new(folders, options.clone())),
        _ => Arc::new(machine::Machine::new(folders, *target == Target::LOCAL)),
    })
}

/// Shell lines that run the profile's set-up, and stop at the first that fails.
fn setup_script(lines: &[String]) -> String {
    use crate::text::quote;
    let checked = |line: &String| {
        let complaint = quote(&format!("llmjob: this set-up line failed: {line}"));
        format!("eval {} </dev/null || {{ printf '%s\\n' {complaint}; exit 1; }}\n", quote(line))
    };
    lines.iter().map(checked).collect()
}
