//! Where jobs run. A scheduler says what it offers, and submits, observes, cancels and lists jobs; it decides nothing.
//!
//! Each has a folder, which holds its options too. Nothing above this module asks which one it has: a difference is a
//! field of its [`Features`] or its [`Offer`].

mod definition;
mod job;
mod job_dirs;
mod kubernetes;
mod local;
mod offer;
mod options;
mod sites;
mod slurm;
mod target;

pub(crate) use self::definition::{Connection, ProfileKey, Scheduler, SchedulerDefinition};
pub(crate) use self::job::{
    Cause, Grant, JOB_PREFIX, JobState, Observation, Submission, Submitted,
};
pub use self::offer::Supply;
pub(crate) use self::offer::{CPUS_PER_GPU, Features, Needs, NodeLimit, Offer, StoreAccess};
pub(crate) use self::options::PoolOptions;
pub(crate) use self::sites::KnownSite;
pub(crate) use self::target::Target;

/// Every scheduler.
pub(crate) const SCHEDULERS: &[&dyn SchedulerDefinition] =
    &[&local::Local, &slurm::Slurm, &kubernetes::Kubernetes];
/// The one for a machine that has no other.
const NO_SCHEDULER: &dyn SchedulerDefinition = &local::Local;
/// The one that a host's bare name means.
const DEFAULT_SCHEDULER: &dyn SchedulerDefinition = &slurm::Slurm;
