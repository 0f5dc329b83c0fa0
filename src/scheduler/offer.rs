//! What a target is like, what it is asked for, and what it has to give.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::types::options::{LifetimeOptions, ResourceOptions};
use crate::types::units::{Gpus, Size, Span};
use crate::types::{Isolation, Listen, Tariff, Vendor};

/// What a job asks for unless the user says.
pub(crate) const CPUS_PER_GPU: u32 = 4;

/// How a target works, whatever is asked of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Features {
    /// `false` where a job gets whatever GPUs the machine has.
    pub is_scheduled: bool,
    /// Whether all jobs see the same GPUs. One job then serves, and takes up more or fewer of them while it runs.
    pub is_elastic: bool,
    /// Whether each job runs in one container image, which must hold its engines.
    pub runs_images: bool,
    /// Whether all of a site's users feel each query, so that a job that waits is seldom asked about.
    #[serde(default)]
    pub minds_queries: bool,
    pub store: StoreAccess,
    pub listen: Listen,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StoreAccess {
    /// It can be reached, and filled, before any job runs.
    Direct { is_on_this_machine: bool },
    /// Only a job sees it, so to reach it takes one.
    InJob { path: String, outlasts_jobs: bool },
}

impl StoreAccess {
    pub fn is_direct(&self) -> bool {
        matches!(self, Self::Direct { .. })
    }

    /// Whether it is on the node's own disk, and goes with the job.
    pub fn is_scratch(&self) -> bool {
        matches!(
            self,
            Self::InJob {
                outlasts_jobs: false,
                ..
            }
        )
    }
}

/// What is known of an endpoint's jobs before a partition is chosen for them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Needs {
    /// These four are for the largest replica, if the user has said.
    pub gpus: Option<Gpus>,
    pub nodes: Option<u32>,
    pub cpus: Option<u32>,
    pub mem: Option<Size>,
    /// What its models take on each node, as far as is known: of the GPUs' memory, and of the node's.
    pub gpu_memory: Option<u64>,
    pub usual_mem: Option<Size>,
    pub walltime: Option<Duration>,
    pub time_min: Option<Duration>,
    pub is_time_min_asked: bool,
    /// Whether a job that ends or is preempted would be replaced.
    pub renews: bool,
    /// The partition that the endpoint's jobs are in already.
    pub partition: Option<String>,
    /// That of the endpoint's own offer, or else of the last that the target made.
    pub form: Value,
}

impl Needs {
    pub fn of(lifetime: &LifetimeOptions, resources: &ResourceOptions) -> Self {
        let renews = lifetime.keep_for.is_some();
        Self {
            gpus: resources.gpus.clone(),
            nodes: resources.nodes,
            cpus: resources.cpus,
            mem: resources.mem,
            walltime: lifetime.time.map(|span| span.0),
            time_min: lifetime.time_min(renews, Duration::ZERO),
            is_time_min_asked: lifetime.time_min.is_some(),
            renews,
            ..Self::default()
        }
    }

    pub fn gpu_kind(&self) -> Option<&str> {
        self.gpus.as_ref()?.kind.as_deref()
    }
}

/// The terms on which a target would run jobs.
#[derive(Clone, Debug)]
pub(crate) struct Offer {
    /// The partition, queue or namespace, where a target has several.
    pub partition: Option<String>,
    /// How this target wants to be asked for a job. Only its own scheduler can read it.
    pub form: Value,
    /// What was chosen for the user, and why.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    /// A shorter walltime with which a job would start at once.
    pub quicker_time: Option<Duration>,
    /// Whether the partition is one where sites forbid chains of jobs.
    pub is_for_trials: bool,
    pub usual_time: Option<Duration>,
    pub longest_time: Option<Duration>,
    /// Whether jobs run inside an allocation, so that none can be had after `longest_time` from now.
    pub is_in_allocation: bool,
    /// The scheduler rounds a walltime up to a multiple of this.
    pub time_step: Duration,
    pub queue_timeout: Option<Duration>,
    pub gpu_name: Option<String>,
    /// Where it is known without a name.
    pub gpu_vendor: Option<Vendor>,
    pub node_gpus: Option<u32>,
    pub node_cpus: Option<u32>,
    /// The most memory that one job may have on a node.
    pub node_mem: Option<Size>,
    /// `None` where only a submission can tell.
    pub node_limit: Option<NodeLimit>,
    /// Whether a job gets, and is charged for, a whole node.
    pub whole_node: bool,
    pub isolation: Isolation,
    pub tariff: Option<Tariff>,
}

/// The most nodes that a job can have.
#[derive(Clone, Debug)]
pub(crate) struct NodeLimit {
    pub count: u32,
    pub reason: String,
    pub hint: &'static str,
}

impl Offer {
    /// That of a machine which sets no terms.
    pub fn plain(isolation: Isolation) -> Self {
        Self {
            partition: None,
            form: Value::Null,
            notes: Vec::new(),
            warnings: Vec::new(),
            quicker_time: None,
            is_for_trials: false,
            usual_time: None,
            longest_time: None,
            is_in_allocation: false,
            time_step: Duration::from_secs(1),
            queue_timeout: None,
            gpu_name: None,
            gpu_vendor: None,
            node_gpus: None,
            node_cpus: None,
            node_mem: None,
            node_limit: None,
            whole_node: false,
            isolation,
            tariff: None,
        }
    }

    /// That of an allocation with this much time left.
    pub fn in_allocation(time_left: Option<Duration>, isolation: Isolation) -> Self {
        Self {
            usual_time: time_left,
            longest_time: time_left,
            is_in_allocation: true,
            ..Self::plain(isolation)
        }
    }
}

/// One kind of GPU in one partition, quota or class of node.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Supply {
    /// Where they are.
    pub pool: String,
    /// Whether jobs go there unless told otherwise.
    pub default: bool,
    /// Their type.
    pub gpu: Option<String>,
    /// How many nobody uses now.
    pub free: Option<u32>,
    /// How many there are.
    pub total: u32,
    /// For one job.
    pub time_limit: Option<Span>,
    /// For an hour of a one-GPU job.
    pub charge: Option<f64>,
    /// When such a job would start.
    pub expected_start: Option<Timestamp>,
    /// For people to read.
    pub note: Option<String>,
}
