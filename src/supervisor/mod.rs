//! The supervisor: it owns an endpoint's port, its saved state and its jobs, from before the first to after the last.
//!
//! `placement` turns a desired state into a layout. The `planner` makes every decision, the `executor` carries those
//! out, and `status` puts the result into words. A [`Handle`] starts all that on a thread of its own.

mod certificate;
mod claim;
pub(crate) mod detached;
mod executor;
mod handle;
mod key_store;
mod lifecycle;
#[cfg(test)]
mod mock;
mod placement;
mod plan;
mod planner;
mod ports;
mod publisher;
mod status;
mod stop_requests;
mod submission;
pub(crate) mod trial;

pub(crate) use self::claim::Assignment;
pub(crate) use self::handle::Handle;
pub(crate) use self::placement::dry_run;
