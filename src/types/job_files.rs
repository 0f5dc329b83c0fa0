//! The files in a job's folder.

pub(crate) const ORDERS: &str = "orders.json";
pub(crate) const ADDRESS: &str = "address.json";
/// Followed by a rank: where that node's agent waits for the first node's.
pub(crate) const ADDRESS_OF_RANK: &str = "address-";
pub(crate) const EXIT_RECORD: &str = "end.json";
pub(crate) const LOG: &str = "log";
/// The supervisor is done with the job. If it starts after all, or again, it must exit at once.
pub(crate) const CLOSED: &str = "closed";
