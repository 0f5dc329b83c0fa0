//! What the parts of an endpoint are known by. An id stays with its part, and is never given to another.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub(crate) struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )+};
}

ids! {
    /// A model that is removed and added again gets a new id, since its name may now mean other weights.
    ModelId;
    /// A target, with the terms on which jobs run there.
    PoolId;
    /// Models that share their GPUs, and are replicated together.
    GroupId;
    /// A succession of like jobs, of which one serves at a time.
    ChainId;
    /// Counts an endpoint's jobs from 1, and ends each job's name. The scheduler has an id of its own for it.
    JobId;
    /// One engine in a chain's jobs. It is unique within that chain.
    ReplicaId;
}

/// A job as a scheduler knows it: by the unique name that it was submitted under. Its id alone would not do, since
/// schedulers reuse theirs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct JobRef {
    pub name: String,
    pub id: Option<String>,
}
