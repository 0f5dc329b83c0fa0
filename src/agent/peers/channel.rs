//! What the agents of one job say to each other: lines of JSON, in TLS that only their own key opens.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::engine::fit::Fit;
use crate::error::{Context, Error, Result};
use crate::os::sockets::{self, Stream};
use crate::types::status::Usage;
use crate::types::{Ending, Identity, ReplicaSpec};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BACKLOG: usize = 1024;

/// From the head. A connection starts with one of the first three.
#[derive(Serialize, Deserialize)]
pub(in crate::agent) enum PeerRequest {
    /// Be part of the job, and report what it uses.
    Join,
    /// Get a replica's files and engine.
    Prepare(Box<ReplicaSpec>),
    Run(Box<RankOrder>),
    Heartbeat,
    /// Stop the rank that this connection runs.
    Stop,
    End(Ending),
}

/// One run of one rank.
#[derive(Serialize, Deserialize)]
pub(in crate::agent) struct RankOrder {
    pub spec: ReplicaSpec,
    /// How many replicas share the node's cores.
    pub neighbours: usize,
    /// As the head has settled it, since all ranks must agree.
    pub fit: Option<Fit>,
    pub rendezvous: SocketAddr,
}

/// From a peer.
#[derive(Serialize, Deserialize)]
pub(in crate::agent) enum PeerReply {
    Joined {
        node: String,
    },
    Usage(Box<Usage>),
    /// The peer is ending, for a reason of its own.
    Leaving(Ending),
    Prepared(Result<()>),
    /// A line that the rank has printed.
    Output(String),
    CpuTicks(u64),
    Exited(Error),
}

/// One end of a connection. Whatever was sent before it is dropped is still delivered.
pub(in crate::agent) struct PeerChannel<Out, In> {
    pub outgoing: mpsc::Sender<Out>,
    incoming: mpsc::Receiver<In>,
    /// That of this end, and so of the interface that leads to the other.
    pub own_address: IpAddr,
    _reader: AbortOnDropHandle<()>,
}

impl PeerChannel<PeerRequest, PeerReply> {
    pub async fn open(socket: TcpStream, identity: &Identity) -> Result<Self> {
        let identity = identity.among_its_like();
        Self::secure(socket, async |socket| {
            identity.connect(Box::new(socket)).await
        })
        .await
    }
}

impl PeerChannel<PeerReply, PeerRequest> {
    pub async fn accept(socket: TcpStream, identity: &Identity) -> Result<Self> {
        let acceptor = identity.among_its_like().acceptor()?;
        Self::secure(socket, async |socket| {
            let stream = acceptor.accept(socket).await;
            Ok(Box::new(stream.context("the caller is a stranger")?) as Stream)
        })
        .await
    }
}

impl<Out, In> PeerChannel<Out, In>
where
    Out: Serialize + Send + Sync + 'static,
    In: for<'de> Deserialize<'de> + Send + 'static,
{
    async fn secure(
        socket: TcpStream,
        handshake: impl AsyncFnOnce(TcpStream) -> Result<Stream>,
    ) -> Result<Self> {
        let own_address = socket.local_addr().context("the connection broke")?.ip();
        socket.set_nodelay(true).ok();
        let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake(socket)).await;
        let (reader, mut writer) = tokio::io::split(stream.context("the node does not answer")??);

        let (outgoing, mut to_send) = mpsc::channel::<Out>(BACKLOG);
        tokio::spawn(async move {
            while let Some(message) = to_send.recv().await {
                sockets::send(&mut writer, &message).await?;
            }
            tokio::io::AsyncWriteExt::shutdown(&mut writer).await
        });
        let (received, incoming) = mpsc::channel(BACKLOG);
        let reader = tokio::spawn(async move {
            let mut reader = BufReader::new(reader);
            while let Ok(message) = sockets::receive(&mut reader).await
                && received.send(message).await.is_ok()
            {}
        });
        Ok(Self {
            outgoing,
            incoming,
            own_address,
            _reader: AbortOnDropHandle::new(reader),
        })
    }

    /// It never waits. If the other end has gone or has stopped reading, the heartbeat tells.
    pub fn send(&self, message: Out) {
        self.outgoing.try_send(message).ok();
    }

    /// `None` once the connection has ended.
    pub async fn receive(&mut self) -> Option<In> {
        self.incoming.recv().await
    }
}
