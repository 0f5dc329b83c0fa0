//! The control plane: every command that acts on an endpoint, wherever its supervisor runs.
//!
//! Each command is one of the [`calls`], and [`ThisMachine`] carries it out on the machine that has the endpoint's
//! files. [`Machines`] opens a [`Control`] for a name. That decides once what carries the calls: a buffer in this
//! process, a forwarder's socket, or ssh's stdio. The same [`serve`] answers at the far end of all three.
//!
//! From there, a supervisor is read through its saved record, and written to through its directory's mailbox. So it does
//! not matter which of a cluster's login nodes has been reached.

mod batch_calls;
mod batch_dir;
mod batch_in_place;
mod batch_order;
mod batch_transfer;
pub(crate) mod calls;
mod contact;
pub(crate) mod daemon;
mod endpoint_client;
mod handle;
mod listing;
mod logs;
mod machines;
mod sent_note;
mod server;
mod status;
mod stop;
mod stop_here;
mod this_machine;
mod watch;

pub(crate) use self::batch_dir::BatchDir;
pub(crate) use self::batch_in_place::{InPlaceOutcome, keeping_data_private};
pub(crate) use self::batch_order::{BatchOrder, BatchProgress};
pub use self::batch_transfer::Unattended;
pub use self::calls::Log;
pub(crate) use self::contact::{Contact, Credentials};
pub use self::daemon::Until;
pub(crate) use self::endpoint_client::EndpointClient;
pub(crate) use self::handle::{Control, PendingCall, with_url};
pub(crate) use self::machines::{Machines, connect_to, log_in};
pub(crate) use self::sent_note::{SentNote, path_digest};
pub(crate) use self::server::serve;
pub use self::stop_here::Stopped;
pub(crate) use self::this_machine::ThisMachine;
