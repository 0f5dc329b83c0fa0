//! What one machine asks of another about its endpoints, as lines of JSON. Each stream carries one request.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::BufReader;

use super::runner::Order;
use crate::api::logs::Log;
use crate::config::ChangeSet;
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::os::sockets::{self, Address, Stream};
use crate::scheduler::Target;
use crate::supervisor::{Assignment, Snapshot};
use crate::transport::Host;
use crate::types::Identity;
use crate::types::status::Event;

pub(super) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(in crate::api) enum Request {
    /// With no name, of the only endpoint.
    Snapshot {
        name: Option<String>,
    },
    Inspect {
        name: String,
        may_ask_target: bool,
    },
    List {
        with_ended: bool,
    },
    /// Its parts are [`RemoteObservation`]s, until the endpoint has ended.
    Watch {
        name: Option<String>,
        start: Option<Assignment>,
    },
    Wait {
        name: String,
        timeout: Option<Duration>,
    },
    Set {
        name: String,
        changes: ChangeSet,
    },
    /// Those that fit what is given.
    Stop {
        name: Option<String>,
        target: Option<Target>,
    },
    /// Its parts are lines, and a null once it has caught up.
    Logs {
        name: String,
        log: Log,
    },
    Keys {
        name: String,
    },
    AddKey {
        name: String,
        person: String,
        max_in_flight: Option<u32>,
    },
    RemoveKey {
        name: String,
        person: String,
    },
    /// The answer is a [`Holding`](super::runner::Holding).
    HasBatch(Box<Order>),
    /// Makes room for another batch of this name.
    SetBatchAside {
        name: String,
    },
    /// The file's bytes follow the request.
    PutBatchFile {
        name: String,
        file: String,
        length: u64,
    },
    StartBatch(Box<Order>),
    /// Its parts are the batch's progress, until it has ended.
    FollowBatch {
        name: String,
    },
    /// The answer is the file's length, and its bytes follow.
    GetBatchFile {
        name: String,
        file: String,
    },
    RemoveBatch {
        name: String,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Hello { version: u32 },
    Event(Event),
    Part(Value),
    Done(Result<Value>),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RemoteObservation {
    pub snapshot: Snapshot,
    pub way: Result<Route>,
}

/// How the node that has been reached gets to the endpoint's port.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Route {
    pub address: Address,
    /// For a port that takes forwarded connections. Without it, every connection counts as the owner's there.
    pub identity: Option<Identity>,
}

/// The asking side of one request.
pub(in crate::api) struct Session {
    pub(super) stream: BufReader<Stream>,
    /// Whether its last error was of the connection, and so says nothing of the endpoint.
    pub(super) is_broken: bool,
}

impl Session {
    pub async fn at(host: &Host) -> Result<Self> {
        Self::greeted(host.open_control().await?).await
    }

    pub async fn greeted(stream: Stream) -> Result<Self> {
        let mut session = Self {
            stream: BufReader::new(stream),
            is_broken: false,
        };
        match session.receive().await {
            Ok(Reply::Hello { version: VERSION }) => Ok(session),
            _ => Err(
                Error::new("the llmjob there takes no commands from this one")
                    .with_hint("if the profile sets `agent`, put this release there")
                    .of_kind(Kind::Unanswered),
            ),
        }
    }

    pub async fn asking(mut self, request: &Request) -> Result<Self> {
        sockets::send(&mut self.stream, request)
            .await
            .map_err(lost)?;
        Ok(self)
    }

    async fn receive(&mut self) -> Result<Reply> {
        let reply = sockets::receive(&mut self.stream).await;
        self.is_broken = reply.is_err();
        reply.map_err(lost)
    }

    /// `None` after the last.
    pub async fn next_part<T: DeserializeOwned>(
        &mut self,
        tell: impl Fn(Event),
    ) -> Result<Option<T>> {
        loop {
            match self.receive().await? {
                Reply::Event(event) => tell(event),
                Reply::Part(part) => return understand(part).map(Some),
                Reply::Done(answer) => return answer.map(|_| None),
                Reply::Hello { .. } => {}
            }
        }
    }

    pub async fn answer<T: DeserializeOwned>(&mut self, tell: impl Fn(Event)) -> Result<T> {
        loop {
            match self.receive().await? {
                Reply::Event(event) => tell(event),
                Reply::Done(answer) => return understand(answer?),
                Reply::Part(_) | Reply::Hello { .. } => {}
            }
        }
    }
}

pub(super) fn lost(cause: std::io::Error) -> Error {
    Error::new("the connection to the login node was lost")
        .because(cause)
        .with_hint("whatever runs there carries on: `llmjob status` shows how it stands")
        .of_kind(Kind::Offline)
}

fn understand<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(value)
        .context("cannot understand the llmjob there")
        .hint("use the same release on both sides")
}
