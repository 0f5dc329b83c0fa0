//! The head's side: finding each peer, keeping in touch with it, and telling it of the end.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep, sleep_until, timeout};

use super::channel::{PeerChannel, PeerReply, PeerRequest};
use super::{HEARTBEAT, HEARTBEAT_TIMEOUT, SIGNAL_DELAY, address_by_name, address_file};
use crate::agent::{Agent, AgentEnd};
use crate::error::{Context, Error, Result};
use crate::os::files;
use crate::os::sockets::Address;
use crate::types::status::Usage;
use crate::types::units::Span;
use crate::types::{Ending, ReplicaSpec};

const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const DIAL_PAUSE: Duration = Duration::from_millis(250);
/// For a peer to stop its engines. It is within the reaper's own timeout.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(3);
const REPLACED_HINT: &str =
    "`llmjob logs` has the job's output; with --for, a lost job is replaced";

/// A peer that has joined.
#[derive(Clone)]
pub(in crate::agent) struct Peer {
    pub node: String,
    address: SocketAddr,
    /// The head's, on the way there.
    pub own_address: IpAddr,
    pub usage: Usage,
}

/// By rank.
pub(in crate::agent) type Peers = BTreeMap<u32, Peer>;

impl Peer {
    pub async fn ask(
        &self,
        agent: &Agent,
        request: PeerRequest,
    ) -> Result<PeerChannel<PeerRequest, PeerReply>> {
        let open = async {
            let socket = TcpStream::connect(self.address).await;
            PeerChannel::open(socket.context("cannot connect")?, &agent.orders.identity).await
        };
        let channel = open.await.context(format!("cannot reach {}", self.node))?;
        channel.send(request);
        Ok(channel)
    }

    /// Returns once the peer has what the replica needs, or has gone, which ends the job by itself.
    pub async fn prepare(&self, agent: &Agent, spec: &ReplicaSpec) -> Result<()> {
        let request = PeerRequest::Prepare(spec.clone().into());
        if let Ok(mut channel) = self.ask(agent, request).await
            && let Some(PeerReply::Prepared(outcome)) = channel.receive().await
        {
            return outcome.context(format!("cannot prepare {}", self.node));
        }
        std::future::pending().await
    }
}

/// The head's ties to its peers, of which a job of one node has none.
pub(in crate::agent) struct PeerLinks(JoinSet<Option<AgentEnd>>);

impl PeerLinks {
    pub fn start(agent: &Arc<Agent>, folder: &Path) -> Self {
        let tie = |rank| keep_tie(agent.clone(), folder.into(), rank);
        Self((1..agent.orders.nodes.count).map(tie).collect())
    }

    /// Returns when any peer has gone, or is too late.
    pub async fn first_loss(&mut self) -> AgentEnd {
        while let Some(outcome) = self.0.join_next().await {
            if let Ok(Some(end)) = outcome {
                return end;
            }
        }
        std::future::pending().await
    }

    /// Once the agent is stopping: waits for the peers to have stopped too.
    pub async fn finish(self) {
        timeout(FAREWELL_TIMEOUT, self.0.join_all()).await.ok();
    }
}

/// `None` if the head was the first to end.
async fn keep_tie(agent: Arc<Agent>, folder: PathBuf, rank: u32) -> Option<AgentEnd> {
    let joined = agent
        .stopping
        .run_until_cancelled(join(&agent, &folder, rank));
    let (mut channel, peer) = match joined.await? {
        Ok(joined) => joined,
        Err(error) => return Some(Ending::Lost(error).into()),
    };
    let node = peer.node.clone();
    agent.log.say(format!("{node} has joined, as rank {rank}"));
    agent.peers.send_modify(|peers| {
        peers.insert(rank, peer);
    });

    let listening = listen(&agent, &mut channel, rank);
    match agent.stopping.run_until_cancelled(listening).await {
        Some(Some(ending)) => Some(AgentEnd::from_peer(ending)),
        Some(None) => {
            sleep(SIGNAL_DELAY).await;
            let error = Error::new(format!("the job has lost {node}, its rank {rank}"));
            Some(Ending::Lost(error.with_hint(REPLACED_HINT)).into())
        }
        None => {
            channel.send(PeerRequest::End(agent.report.borrow().ending.clone()?));
            while channel.receive().await.is_some() {}
            None
        }
    }
}

async fn join(
    agent: &Agent,
    folder: &Path,
    rank: u32,
) -> Result<(PeerChannel<PeerRequest, PeerReply>, Peer)> {
    let nodes = &agent.orders.nodes;
    let give_up_at = Instant::now() + nodes.join_timeout;
    loop {
        let attempt = timeout(DIAL_TIMEOUT, try_joining(agent, folder, rank)).await;
        match attempt.context("it does not answer").flatten() {
            Err(_) if Instant::now() < give_up_at => sleep(DIAL_PAUSE).await,
            Err(error) => {
                let problem = format!(
                    "rank {rank} of the job's {} nodes did not join within {}",
                    nodes.count,
                    Span(nodes.join_timeout)
                );
                return Err(error.during(problem).with_hint(
                    "the nodes must start together and reach each other by name; the profile's `join-timeout` gives them longer",
                ));
            }
            joined => return joined,
        }
    }
}

async fn try_joining(
    agent: &Agent,
    folder: &Path,
    rank: u32,
) -> Result<(PeerChannel<PeerRequest, PeerReply>, Peer)> {
    // Listing the folder makes NFS forget that the file was missing a moment ago.
    files::entries(folder);
    let noted = files::read_json(&address_file(folder, rank))?;
    let Some(Address::Tcp { host, port }) = address_by_name(rank).or(noted) else {
        return Err(Error::new("its agent has not started"));
    };
    let unreachable = format!("cannot connect to {host}:{port}");
    let socket = TcpStream::connect((host, port))
        .await
        .context(&unreachable)?;
    let address = socket.peer_addr().context(&unreachable)?;
    let mut channel = PeerChannel::open(socket, &agent.orders.identity).await?;
    channel.send(PeerRequest::Join);
    let Some(PeerReply::Joined { node }) = channel.receive().await else {
        return Err(Error::new(unreachable));
    };
    let peer = Peer {
        usage: Usage {
            node: Some(node.clone()),
            ..Usage::default()
        },
        node,
        address,
        own_address: channel.own_address,
    };
    Ok((channel, peer))
}

/// Returns the peer's reason for leaving, or `None` if it gave none.
async fn listen(
    agent: &Agent,
    channel: &mut PeerChannel<PeerRequest, PeerReply>,
    rank: u32,
) -> Option<Ending> {
    let mut heartbeats = interval(HEARTBEAT);
    let mut received_at = Instant::now();
    loop {
        let reply = tokio::select! {
            biased;
            reply = channel.receive() => reply?,
            _ = heartbeats.tick() => {
                channel.send(PeerRequest::Heartbeat);
                continue;
            }
            () = sleep_until(received_at + HEARTBEAT_TIMEOUT) => return None,
        };
        received_at = Instant::now();
        match reply {
            PeerReply::Leaving(ending) => return Some(ending),
            PeerReply::Usage(usage) => agent.peers.send_modify(|peers| {
                peers.entry(rank).and_modify(|peer| peer.usage = *usage);
            }),
            _ => {}
        }
    }
}
