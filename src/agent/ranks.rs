//! One run of a replica's engine: a rank on each of its nodes, which start and stop together.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Agent;
use super::log::AgentLog;
use super::peers::channel::{PeerChannel, PeerReply, PeerRequest, RankOrder};
use super::peers::head::Peer;
use super::rank_health::{self, Diagnosis, RankHealth};
use super::setup::Setup;
use crate::engine::fit::Shortage;
use crate::engine::process::{EngineProcess, Wiring};
use crate::engine::{Invocation, Rank};
use crate::error::{Context, Error, Result};
use crate::gpu;
use crate::os::interface::Interface;
use crate::os::{cluster_node, process};
use crate::types::ReplicaSpec;

/// After one rank has failed, for the others' side of it to arrive.
const SETTLING: Duration = Duration::from_secs(1);
/// A peer that takes longer to stop a rank is about to be found lost.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Ranks {
    own: EngineProcess,
    others: JoinSet<()>,
    stopping: CancellationToken,
    pub observer: Observer,
}

/// Takes in what the ranks print and do.
#[derive(Clone)]
pub(super) struct Observer {
    /// By rank.
    ranks: Arc<watch::Sender<Vec<RankHealth>>>,
    setup: Arc<Setup>,
    log: AgentLog,
    /// The process above rank 0.
    tree: u32,
}

impl Agent {
    /// `own_address` is this node's on the way to the others.
    pub(super) fn rank(
        &self,
        number: u32,
        rendezvous: SocketAddr,
        own_address: IpAddr,
    ) -> Result<Rank> {
        let named = self.orders.nodes.interface.as_deref();
        Ok(Rank {
            number,
            rendezvous,
            interface: Interface::find(named, own_address)?,
            is_interface_named: named.is_some(),
        })
    }

    /// The head's part in a replica that also runs on these peers. `None` if there are none.
    pub(super) fn first_rank(&self, peers: &[Peer]) -> Result<Option<Rank>> {
        let Some(peer) = peers.first() else {
            return Ok(None);
        };
        let mut rank = self.rank(0, (peer.own_address, 0).into(), peer.own_address)?;
        let free = TcpListener::bind((rank.interface.address, 0))
            .and_then(|listener| listener.local_addr());
        rank.rendezvous = free.context("cannot find a free port for the engine's ranks")?;
        Ok(Some(rank))
    }
}

impl Ranks {
    /// Starts rank 0, on this node. `peers` are those that are to have the others.
    pub fn start(
        agent: &Agent,
        setup: &Arc<Setup>,
        invocation: &Invocation,
        wiring: &Wiring,
        peers: &[Peer],
    ) -> Result<Self> {
        let nodes =
            std::iter::once(cluster_node::name()).chain(peers.iter().map(|peer| peer.node.clone()));
        let ranks = (0..)
            .zip(nodes)
            .map(|(rank, node)| RankHealth::new(rank, node));
        let mut observer = Observer {
            ranks: watch::Sender::new(ranks.collect()).into(),
            setup: setup.clone(),
            log: agent.log.clone(),
            tree: 0,
        };
        let reader = observer.clone();
        let own = EngineProcess::start(invocation, &gpu::SELECTORS, wiring, move |line| {
            reader.note_line(0, &line)
        })?;
        observer.tree = own.pid();
        Ok(Self {
            own,
            others: JoinSet::new(),
            stopping: CancellationToken::new(),
            observer,
        })
    }

    pub async fn start_others(
        &mut self,
        agent: &Agent,
        spec: &ReplicaSpec,
        neighbours: usize,
        rendezvous: SocketAddr,
        peers: &[Peer],
    ) {
        for (rank, peer) in (1..).zip(peers) {
            let order = RankOrder {
                spec: spec.clone(),
                neighbours,
                fit: self.observer.setup.fit(),
                rendezvous,
            };
            let observer = self.observer.clone();
            match peer.ask(agent, PeerRequest::Run(order.into())).await {
                Ok(channel) => drop(self.others.spawn(observer.follow(
                    rank,
                    channel,
                    self.stopping.clone(),
                ))),
                Err(error) => observer.update(rank, |health| health.note_exit(error)),
            }
        }
    }

    /// Waits for any rank to exit by itself.
    pub async fn exited(&mut self) -> Error {
        let mut ranks = self.observer.ranks.subscribe();
        loop {
            if let Some(error) = ranks.borrow_and_update().iter().find_map(RankHealth::exit) {
                return error.clone();
            }
            tokio::select! {
                error = self.own.exited() => self.observer.update(0, |health| health.note_exit(error)),
                _ = ranks.changed() => {}
            }
        }
    }

    /// Stops every rank, and waits for their processes to be gone.
    pub async fn stop(self) {
        self.stopping.cancel();
        let others = timeout(STOP_TIMEOUT, self.others.join_all());
        let _ = tokio::join!(self.own.stop(), others);
    }

    /// Stops every rank after `error`, and says where that came from.
    pub async fn stop_after(mut self, error: Error) -> Diagnosis {
        let observer = self.observer.clone();
        if observer.ranks.borrow().len() == 1 {
            self.stop().await;
            let output = observer.output();
            return Diagnosis { error, output };
        }
        // To stop them makes more errors, so the verdict comes first.
        let own_exit = async {
            let error = self.own.exited().await;
            observer.update(0, |health| health.note_exit(error));
        };
        let _ = tokio::join!(timeout(SETTLING, own_exit), sleep(SETTLING));
        let verdict = rank_health::trace(&observer.ranks.borrow(), error);
        self.stop().await;
        verdict
    }
}

impl Observer {
    fn update(&self, rank: usize, change: impl FnOnce(&mut RankHealth)) {
        self.ranks
            .send_modify(|ranks| ranks.get_mut(rank).map_or((), change));
    }

    fn note_line(&self, rank: usize, line: &str) {
        if !self.setup.server.note(line) {
            return;
        }
        self.update(rank, |health| health.note_line(line, self.setup.engine));
        match &self.ranks.borrow()[..] {
            [_] => self.log.add(line),
            several => self.log.add(&format!("{} {line}", several[rank].label())),
        }
    }

    /// What the first rank has printed last.
    pub fn output(&self) -> String {
        self.ranks.borrow()[0].output()
    }

    /// How far the first rank has got with loading.
    pub fn stage(&self) -> Option<&'static str> {
        self.ranks.borrow().first()?.stage
    }

    pub fn note_ready(&self) {
        self.ranks
            .send_modify(|ranks| ranks.iter_mut().for_each(RankHealth::note_ready));
    }

    /// What any rank has lately had too much of for its memory.
    pub fn shortage(&self) -> Option<Shortage> {
        self.ranks.borrow().iter().find_map(RankHealth::shortage)
    }

    /// The CPU time of all ranks, in hundredths of a second. `None` where it cannot be read.
    pub fn cpu_ticks(&self) -> Option<u64> {
        let of_others: u64 = self
            .ranks
            .borrow()
            .iter()
            .map(|health| health.cpu_ticks)
            .sum();
        Some(process::cpu_ticks_below(self.tree)? + of_others)
    }

    /// Takes in the news of a rank on another node, until that has stopped.
    async fn follow(
        self,
        rank: usize,
        mut channel: PeerChannel<PeerRequest, PeerReply>,
        stopping: CancellationToken,
    ) {
        let mut is_stopping = false;
        loop {
            let reply = tokio::select! {
                reply = channel.receive() => reply,
                () = stopping.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    channel.send(PeerRequest::Stop);
                    continue;
                }
            };
            match reply {
                Some(PeerReply::Output(line)) => self.note_line(rank, &line),
                Some(PeerReply::CpuTicks(ticks)) => {
                    self.update(rank, |health| health.cpu_ticks = ticks)
                }
                Some(PeerReply::Exited(error)) => {
                    self.update(rank, |health| health.note_exit(error))
                }
                Some(_) => {}
                None => {
                    return self.update(rank, |health| {
                        health.note_exit(Error::new("its agent has gone"))
                    });
                }
            }
        }
    }
}
