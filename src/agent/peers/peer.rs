//! A peer's side: waiting for the head, and running the ranks that it asks for.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, interval, sleep, sleep_until, timeout};
use tokio_util::task::TaskTracker;

use super::channel::{PeerChannel, PeerReply, PeerRequest, RankOrder};
use super::{HEARTBEAT, HEARTBEAT_TIMEOUT, PORT, SIGNAL_DELAY, address_by_name, address_file};
use crate::agent::setup::{self, ReplicaPlace, Setup};
use crate::agent::{Agent, AgentEnd, on_shared_disk};
use crate::engine::process::{EngineProcess, ListensOn, Wiring};
use crate::error::{Context, Error, Result};
use crate::os::signals::Terminations;
use crate::os::sockets::{self, Address};
use crate::os::{cluster_node, files, process};
use crate::store::upkeep::ModelLease;
use crate::types::status::Usage;
use crate::types::units::Span;
use crate::types::{Ending, ReplicaSet, ReplicaSpec};
use crate::{gpu, text};

type FromHead = PeerChannel<PeerReply, PeerRequest>;

/// A peer's agent, and its place in the job.
#[derive(Clone)]
struct PeerNode {
    agent: Arc<Agent>,
    rank: u32,
    scratch: PathBuf,
    /// Takes the connection by which the head has it join.
    joins: mpsc::Sender<FromHead>,
    tasks: TaskTracker,
}

/// Returns when the job ends, with this node's engines gone.
pub(in crate::agent) async fn serve(
    agent: &Arc<Agent>,
    rank: u32,
    folder: &Path,
    scratch: &Path,
    mut terminations: Terminations,
) -> Result<AgentEnd> {
    let listener = listen(folder, rank).await?;
    let (joins, mut joined) = mpsc::channel(1);
    let node = PeerNode {
        agent: agent.clone(),
        rank,
        scratch: scratch.into(),
        joins,
        tasks: TaskTracker::new(),
    };
    let mut head = None;
    let end = tokio::select! {
        biased;
        _ = terminations.next() => Ending::Signalled.into(),
        end = follow_head(agent, &mut joined, &mut head) => end,
        never = node.accept(listener) => never,
    };
    if let Some(head) = &head {
        head.send(PeerReply::Leaving(end.ending.clone()));
    }
    agent.stopping.cancel();
    node.tasks.close();
    node.tasks.wait().await;
    // The head closes the connection once it has the message.
    if let Some(head) = head.as_mut().filter(|_| !end.is_second_hand) {
        let closed = async { while head.receive().await.is_some() {} };
        timeout(SIGNAL_DELAY, closed).await.ok();
    }
    Ok(end)
}

async fn listen(folder: &Path, rank: u32) -> Result<TcpListener> {
    let failed = "cannot listen for the job's first node";
    if address_by_name(rank).is_some() {
        return TcpListener::bind(("0.0.0.0", PORT)).await.context(failed);
    }
    let listener = TcpListener::bind(("0.0.0.0", 0)).await.context(failed)?;
    let address = Address::Tcp {
        host: cluster_node::name(),
        port: listener.local_addr().context(failed)?.port(),
    };
    let path = address_file(folder, rank);
    on_shared_disk(&path, || files::write_json(&path, &address, files::PRIVATE)).await?;
    Ok(listener)
}

/// Leaves the connection in `head`, so that a last word can go over it.
async fn follow_head(
    agent: &Agent,
    joined: &mut mpsc::Receiver<FromHead>,
    head: &mut Option<FromHead>,
) -> AgentEnd {
    // If the head runs, its own time-out comes first, and tells more.
    let join_timeout = agent.orders.nodes.join_timeout;
    let Ok(Some(channel)) = timeout(join_timeout + HEARTBEAT_TIMEOUT, joined.recv()).await else {
        let problem = format!(
            "the job's first node did not call within {}",
            Span(join_timeout)
        );
        return Ending::Lost(Error::new(problem).with_hint(
            "the nodes must start together and reach each other by name; the profile's `join-timeout` gives them longer",
        ))
        .into();
    };
    if let Some(ending) = report_to(head.insert(channel), agent).await {
        return AgentEnd::from_peer(ending);
    }
    sleep(SIGNAL_DELAY).await;
    let error = Error::new("the job has lost its first node");
    Ending::Lost(error.with_hint("with --for, a lost job is replaced")).into()
}

/// Returns the head's reason for ending, or `None` if it gave none.
async fn report_to(head: &mut FromHead, agent: &Agent) -> Option<Ending> {
    let node = cluster_node::name();
    head.send(PeerReply::Joined { node: node.clone() });
    let mut heartbeats = interval(HEARTBEAT);
    let mut received_at = Instant::now();
    loop {
        tokio::select! {
            biased;
            request = head.receive() => match request? {
                PeerRequest::End(ending) => return Some(ending),
                _ => received_at = Instant::now(),
            },
            _ = heartbeats.tick() => {
                let usage = agent.usage.borrow().clone().unwrap_or_default();
                head.send(PeerReply::Usage(Usage { node: Some(node.clone()), ..usage }.into()));
            }
            () = sleep_until(received_at + HEARTBEAT_TIMEOUT) => return None,
        }
    }
}

impl PeerNode {
    async fn accept(&self, listener: TcpListener) -> AgentEnd {
        loop {
            let (socket, _) = sockets::accept(|| listener.accept()).await;
            self.tasks.spawn(self.clone().answer(socket));
        }
    }

    async fn answer(self, socket: TcpStream) {
        let opening = async {
            let mut head = FromHead::accept(socket, &self.agent.orders.identity)
                .await
                .ok()?;
            Some((head.receive().await?, head))
        };
        let stopping = &self.agent.stopping;
        let Some((request, mut head)) = stopping.run_until_cancelled(opening).await.flatten()
        else {
            return;
        };
        match request {
            PeerRequest::Join => drop(self.joins.try_send(head)),
            PeerRequest::Prepare(spec) => {
                let prepared = tokio::select! {
                    prepared = self.prepare(&spec, 1) => prepared,
                    () = self.unwanted(&mut head) => return,
                };
                head.send(PeerReply::Prepared(prepared.map(drop)));
            }
            PeerRequest::Run(order) => {
                if let Err(error) = self.run(&order, &mut head).await {
                    head.outgoing.send(PeerReply::Exited(error)).await.ok();
                }
            }
            PeerRequest::Heartbeat | PeerRequest::Stop | PeerRequest::End(_) => {}
        }
    }

    /// After its first request, anything from the head means that the work is to stop, and so does its going.
    async fn unwanted(&self, head: &mut FromHead) {
        self.agent
            .stopping
            .run_until_cancelled(head.receive())
            .await;
    }

    fn folder_of(&self, spec: &ReplicaSpec) -> PathBuf {
        self.scratch.join(spec.id.to_string())
    }

    async fn prepare(
        &self,
        spec: &ReplicaSpec,
        neighbours: usize,
    ) -> Result<(Setup, Vec<ModelLease>)> {
        let place = ReplicaPlace {
            inventory: &self.agent.inventory,
            folder: &self.folder_of(spec),
            neighbours,
        };
        setup::prepare(&self.agent, spec, &place, &drop).await
    }

    /// An error is the rank's own end. Either way its processes are gone.
    async fn run(&self, order: &RankOrder, head: &mut FromHead) -> Result<()> {
        let spec = &order.spec;
        let (setup, _leases) = tokio::select! {
            prepared = self.prepare(spec, order.neighbours) => prepared?,
            () = self.unwanted(head) => return Ok(()),
        };
        let setup = match order.fit {
            Some(fit) => setup.with_fit(fit)?,
            None => setup,
        };
        self.agent
            .assignment
            .send_modify(|replicas| note_running(replicas, spec));

        let wiring =
            Wiring::choose(ListensOn::Socket, spec.isolation, &self.folder_of(spec)).await?;
        let rank = self
            .agent
            .rank(self.rank, order.rendezvous, head.own_address)?;
        let invocation = setup.invocation(spec, &self.agent.inventory, &wiring, Some(&rank))?;
        head.send(PeerReply::Output(format!(
            "starting {}",
            text::quote_all(&invocation.argv)
        )));
        let lines = head.outgoing.clone();
        let mut running =
            EngineProcess::start(&invocation, &gpu::SELECTORS, &wiring, move |line| {
                lines.try_send(PeerReply::Output(line)).ok();
            })?;

        let (tree, replies) = (running.pid(), head.outgoing.clone());
        let report_effort = async {
            loop {
                let ticks = process::cpu_ticks_below(tree).unwrap_or(0);
                replies.try_send(PeerReply::CpuTicks(ticks)).ok();
                sleep(HEARTBEAT).await;
            }
        };
        let outcome = tokio::select! {
            () = self.unwanted(head) => Ok(()),
            error = running.exited() => Err(error),
            never = report_effort => never,
            never = setup.compile_cache.keep_published(&self.agent) => match never {},
        };
        running.stop().await;
        outcome
    }
}

/// So that the GPUs of a replica which was added later are measured too.
fn note_running(replicas: &mut ReplicaSet, spec: &ReplicaSpec) {
    if replicas.specs.iter().all(|known| known.id != spec.id) {
        replicas.specs.push(spec.clone());
    }
}
