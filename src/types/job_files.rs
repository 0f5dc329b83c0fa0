//! The files in a job's folder.

pub(crate) const ORDERS: &str = "orders.json";
pub(crate) const ADDRESS: &str = "address.json";
pub(crate) const EXIT_RECORD: &str = "end.json";
pub(crate) const LOG: &str = "log";
/// The supervisor is done with the job. If it starts after all, or again, it must exit at once.
pub(crate) const CLOSED: &str = "closed";
