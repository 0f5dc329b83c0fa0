//! Unattended batches. The user's machine does the `transfer`, and the login node keeps each batch in a `dir`.

mod dir;
mod order;
mod sent;
mod transfer;

pub(crate) use self::dir::BatchDir;
pub(crate) use self::order::{BatchOrder, BatchProgress, Holding};
pub(crate) use self::sent::{SentNote, path_digest};
pub use self::transfer::Unattended;
