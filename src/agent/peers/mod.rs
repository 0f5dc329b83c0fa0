//! A job of several nodes. Each runs an agent. The first is the *head*, which alone speaks to the supervisor and
//! decides what runs; the others are its *peers*, which do as it says and end when it does.
//!
//! The head opens one connection to a peer for each [`Request`](channel::Request), and the work lasts as long as its
//! connection. So no rank outlives the head.

pub(super) mod channel;
pub(super) mod head;
pub(super) mod peer;

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::os::{self, sockets::Address};
use crate::types::{NODE_NAMES_VARIABLE, RANK_VARIABLE, job_files};

/// Where a peer listens if it has a network of its own. Otherwise it takes any port, and notes it in the job's folder.
const PORT: u16 = 7118;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A node that has been silent this long is lost.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(15);
/// A cancellation reaches the nodes one by one. Those that it has yet to reach must not take it for a loss.
const SIGNAL_DELAY: Duration = Duration::from_secs(1);

/// This node's, in a job of several.
pub(super) fn own_rank() -> Option<u32> {
    os::var(RANK_VARIABLE)?.parse().ok()
}

fn address_by_name(rank: u32) -> Option<Address> {
    Some(Address::Tcp {
        host: os::var(NODE_NAMES_VARIABLE)?.replace("{}", &rank.to_string()),
        port: PORT,
    })
}

fn address_file(folder: &Path, rank: u32) -> PathBuf {
    folder.join(format!("{}{rank}.json", job_files::ADDRESS_OF_RANK))
}
