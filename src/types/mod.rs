//! Plain data that crosses roles: ids, options, resources, orders, reports and status.

pub(crate) mod history;
mod ids;
pub(crate) mod job_files;
mod names;
pub(crate) mod options;
mod orders;
mod reference;
mod report;
mod resources;
mod sampling;
mod spending;
pub(crate) mod status;
mod store;
pub mod units;
mod walltime;
mod workload;

pub(crate) use self::ids::{ChainId, GroupId, JobId, JobRef, ModelId, PoolId, ReplicaId};
pub(crate) use self::names::{checked_name, slug, unknown};
pub(crate) use self::orders::{
    AdapterSpec, ENDS_VARIABLE, Identity, Isolation, Listen, NODE_NAMES_VARIABLE, Nodes, Orders,
    PROTOCOL, RANK_VARIABLE, ReplicaSet, ReplicaSpec, STARTED_VARIABLE, greeting,
};
pub(crate) use self::reference::{Reference, is_commit, is_plain};
pub(crate) use self::report::{
    Abilities, Ending, ExitRecord, Reasoning, ReplicaState, Report, Serving, Update,
};
pub(crate) use self::resources::{Billing, Compatibility, Gpu, Resources, Tariff, Vendor};
pub(crate) use self::sampling::Sampling;
pub(crate) use self::store::{Origins, StoreSettings};
pub(crate) use self::walltime::{REMOVAL_TIMEOUT, STOPPING_TIME, closing_time, walltime_to_serve};
pub(crate) use self::workload::{TOO_LONG_HINT, Workload};
