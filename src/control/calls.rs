//! The calls on a machine's endpoints, and what they carry.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::batch_order::{BatchOrder, BatchProgress, Holding};
use crate::batch::BatchSummary;
use crate::config::ChangeSet;
use crate::error::Result;
use crate::os::sockets::Address;
use crate::registry::Snapshot;
use crate::rpc;
use crate::scheduler::Target;
use crate::supervisor::Assignment;
use crate::types::Identity;
use crate::types::history::History;
use crate::types::status::{Event, KeyStatus, Status};

rpc::service! {
    enum ControlRequest reports Event;

    Ping() -> ();
    /// Gives the endpoint as it is saved, and asks nobody.
    ReadRecord(String) -> Snapshot;
    GetStatus(String) -> Snapshot;
    Inspect { name: String, may_ask_target: bool } -> Details;
    ListEndpoints { with_ended: bool } -> Vec<Status>;
    /// Lasts until the endpoint has ended. It starts the endpoint if that is asked for and it does not run already.
    /// With no name, it watches the only endpoint.
    WatchEndpoint { name: Option<String>, start: Option<Assignment> } -> (), yields EndpointUpdate;
    WaitUntilReady { name: String, timeout: Option<Duration> } -> Snapshot;
    ChangeEndpoint { name: String, changes: ChangeSet } -> Snapshot;
    /// Stops the endpoints that have this name and are on this target, as far as those are given.
    StopEndpoints { name: Option<String>, target: Option<Target> } -> Vec<StopReport>;
    /// Lasts until the endpoint has no supervisor to write more.
    ReadLog { name: String, log: Log } -> (), yields LogPart;

    ListKeys(String) -> Vec<KeyStatus>;
    /// Gives the new key.
    AddKey { name: String, person: String, max_in_flight: Option<u32> } -> String;
    RemoveKey { name: String, person: String } -> ();

    FindBatch(BatchOrder) -> Holding;
    /// For a batch whose files stay there.
    CheckBatch { order: BatchOrder, is_preview: bool } -> BatchSummary;
    /// Makes room for another batch of this name.
    SetBatchAside(String) -> ();
    /// The file's raw bytes follow the request.
    PutBatchFile { name: String, file: String, length: u64 } -> ();
    /// Is answered once the batch's first job is queued.
    StartBatch(BatchOrder) -> Snapshot;
    /// Lasts until the batch has ended. Gives its last progress, and its endpoint.
    FollowBatch(String) -> (BatchProgress, Option<Snapshot>), yields BatchProgress;
    /// Gives the file's length. Its raw bytes follow the reply.
    GetBatchFile { name: String, file: String } -> u64;
    RemoveBatch(String) -> ();
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Details {
    pub snapshot: Snapshot,
    pub history: History,
    /// The end of its jobs' output.
    pub log: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct EndpointUpdate {
    pub snapshot: Snapshot,
    pub route: Result<PortRoute>,
}

/// How the node that has been reached gets to the endpoint's port.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PortRoute {
    pub address: Address,
    /// Set for a port that takes forwarded connections. Without it, every connection counts as the owner's there.
    pub identity: Option<Identity>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StopReport {
    pub name: String,
    /// `None` if it had ended already.
    pub outcome: Option<Result<()>>,
    pub last: Option<Snapshot>,
}

/// One of an endpoint's logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Log {
    /// What its jobs have printed.
    Jobs,
    /// Each command that was run, and each decision with its reason.
    Supervisor,
    /// A line for each request.
    Requests,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum LogPart {
    /// Whole lines, without the last newline.
    Lines(String),
    /// All that the log held at the start has been sent.
    CaughtUp,
}
