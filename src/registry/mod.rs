//! Endpoints as they are kept on disk, and what can be done with one that has no supervisor.
//!
//! Each has an [`EndpointDir`] with its [`Record`], and a [`Lease`] that says who may write it. One whose supervisor is
//! on another machine has only a [`Pointer`]. [`Stopping`] releases an endpoint's jobs from whichever of its files can
//! still be read.

mod connections;
mod endpoint_dir;
pub(crate) mod endpoints;
pub(crate) mod keys;
pub(crate) mod layout;
mod lease;
pub(crate) mod mailbox;
pub(crate) mod on_ready;
mod pointer;
mod record;
pub(crate) mod release;
pub(crate) mod reservation;
pub(crate) mod saved;
mod status;
mod stop;
pub(crate) mod store;
mod target_cache;
mod trust;
pub(crate) mod variables;

pub(crate) use self::connections::Connections;
pub(crate) use self::endpoint_dir::{EndpointDir, HEARTBEAT, NO_ENDPOINT_HINT};
pub(crate) use self::lease::Lease;
pub(crate) use self::pointer::{Forwarder, Pointer, Snapshot};
pub(crate) use self::record::{JobAddress, Locator, Secrets};
pub(crate) use self::saved::{Condition, Record};
pub(crate) use self::stop::Stopping;
pub(crate) use self::target_cache::TargetCache;
pub(crate) use self::trust::Trust;
