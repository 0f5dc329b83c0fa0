//! The agent: the job's top process. It runs the engines, answers links, and ends the job by its own clock.

mod compile_cache;
mod container;
mod counter;
mod fleet;
mod health;
mod log;
mod node_folder;
mod obtain;
mod peers;
mod rank_health;
mod ranks;
pub(crate) mod reaper;
mod replica;
mod server;
mod setup;
mod telemetry;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::counter::Counter;
use self::fleet::Fleet;
use self::log::AgentLog;
use self::peers::head::{Peer, PeerLinks, Peers};
use self::replica::LocalReplica;
use crate::error::{Context, Error, Hint, Result};
use crate::gpu::{Driver, Inventory};
use crate::os::signals::Terminations;
use crate::os::{self, cluster_node, files};
use crate::store::Store;
use crate::types::status::Usage;
use crate::types::units::Span;
use crate::types::{
    ENDS_VARIABLE, Ending, ExitRecord, Orders, PROTOCOL, ReplicaId, ReplicaSet, ReplicaState,
    Report, STARTED_VARIABLE, STOPPING_TIME, closing_time, job_files,
};

/// For the last report to reach the supervisor.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_millis(500);
/// NFS caches a folder for up to a minute.
const DISK_TIMEOUT: Duration = Duration::from_secs(65);

struct Agent {
    orders: Orders,
    store: Store,
    /// On the node's own disk, if it has one.
    node_folder: PathBuf,
    /// The files that have been read ahead, and how many bytes of each.
    read_ahead: Mutex<BTreeMap<PathBuf, u64>>,
    inventory: Inventory,
    /// The replicas that should run, and those that do.
    assignment: watch::Sender<ReplicaSet>,
    replicas: Mutex<BTreeMap<ReplicaId, Arc<LocalReplica>>>,
    log: AgentLog,
    started: Instant,
    deadline: watch::Sender<Option<Instant>>,
    /// When the endpoint's time is up. A supervisor ends the job then, so this matters only once there is none.
    endpoint_end: watch::Sender<Option<Instant>>,
    /// Its times are filled in as it is sent.
    report: watch::Sender<Report>,
    /// On this node.
    usage: watch::Sender<Option<Usage>>,
    /// For the head of a job of several nodes: those of the others that have joined.
    peers: watch::Sender<Peers>,
    /// How many supervisors are watching.
    watchers: Counter,
    in_flight: Counter,
    /// Each request takes one.
    descriptors: Arc<Semaphore>,
    obtaining: tokio::sync::Mutex<()>,
    stopping: CancellationToken,
}

/// How an agent has ended.
struct AgentEnd {
    ending: Ending,
    /// Whether it was another of the job's nodes that came to this end.
    is_second_hand: bool,
}

impl AgentEnd {
    fn from_peer(ending: Ending) -> Self {
        Self {
            ending,
            is_second_hand: true,
        }
    }
}

impl From<Ending> for AgentEnd {
    fn from(ending: Ending) -> Self {
        Self {
            ending,
            is_second_hand: false,
        }
    }
}

/// Takes the job's folder, the path of its orders, and two private folders on this node: for sockets, and for large files.
pub(crate) async fn run(arguments: &[String]) -> Result<u8> {
    let [folder, orders, scratch, node_folder] = arguments else {
        return Err(Error::new("the agent is started by its reaper"));
    };
    let folder = Path::new(folder);
    let log = AgentLog::to_stderr();
    let started = start_time();
    let AgentEnd {
        ending,
        is_second_hand,
    } = serve(
        folder,
        orders.as_ref(),
        scratch.as_ref(),
        node_folder.as_ref(),
        &log,
        started,
    )
    .await
    .unwrap_or_else(|error| Ending::Failed(error).into());
    log.say(&ending);
    log.close().await;
    let status = u8::from(matches!(ending, Ending::Failed(_) | Ending::Lost(_)));
    files::write_json(
        &folder.join(job_files::EXIT_RECORD),
        &ExitRecord {
            ending,
            ran: started.elapsed(),
            is_second_hand,
        },
        files::PRIVATE,
    )?;
    Ok(status)
}

/// One that the job's script has noted.
fn time_in(variable: &str) -> Option<SystemTime> {
    let seconds = os::var(variable)?.trim().parse().ok()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

fn start_time() -> Instant {
    let ago = time_in(STARTED_VARIABLE).and_then(|start| start.elapsed().ok());
    ago.and_then(|ago| Instant::now().checked_sub(ago))
        .unwrap_or_else(Instant::now)
}

/// The end of what was asked for, or of what was granted if that is less.
fn deadline(started: Instant, walltime: Option<Duration>) -> Option<Instant> {
    let left = time_in(ENDS_VARIABLE).and_then(|end| end.duration_since(SystemTime::now()).ok());
    let granted = left.and_then(|left| Instant::now().checked_add(left));
    walltime
        .map(|walltime| started + walltime)
        .into_iter()
        .chain(granted)
        .min()
}

/// A network file system may show another machine's file late, or give a stale handle for a while.
async fn on_shared_disk<T>(path: &Path, attempt: impl Fn() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    while started.elapsed() < DISK_TIMEOUT {
        if let Ok(done) = attempt() {
            return Ok(done);
        }
        // Listing the folder makes NFS forget that the file was missing a moment ago.
        path.parent().map(files::entries);
        tokio::time::sleep(started.elapsed() / 4 + Duration::from_millis(20)).await;
    }
    attempt()
}

async fn serve(
    folder: &Path,
    orders_path: &Path,
    scratch: &Path,
    node_folder: &Path,
    log: &AgentLog,
    started: Instant,
) -> Result<AgentEnd> {
    let terminations = Terminations::listen()?;
    let read =
        || files::read_json(orders_path)?.context(format!("{} is missing", orders_path.display()));
    let orders: Orders = on_shared_disk(orders_path, read)
        .await
        .hint("login and compute nodes must share that folder")?;
    if orders.protocol != PROTOCOL {
        let problem = format!(
            "this agent speaks protocol {PROTOCOL}, and its supervisor {}",
            orders.protocol
        );
        return Err(Error::new(problem).with_hint("use the same release of llmjob on both sides"));
    }
    let driver = Driver::find();
    let agent = Arc::new(Agent::new(orders, &driver, node_folder, log, started).await?);
    telemetry::start(&agent, driver, scratch);
    match peers::own_rank().filter(|_| agent.orders.nodes.count > 1) {
        Some(rank @ 1..) => peers::peer::serve(&agent, rank, folder, scratch, terminations).await,
        _ => lead(&agent, folder, orders_path, scratch, terminations).await,
    }
}

/// The work of a job's first node, or its only one.
async fn lead(
    agent: &Arc<Agent>,
    folder: &Path,
    orders_path: &Path,
    scratch: &Path,
    mut terminations: Terminations,
) -> Result<AgentEnd> {
    let address = server::listen(agent, scratch).await?;
    let path = folder.join(job_files::ADDRESS);
    on_shared_disk(&path, || files::write_json(&path, &address, files::PRIVATE)).await?;

    let mut peer_links = PeerLinks::start(agent, folder);
    let mut fleet = Fleet::default();
    let unattended = async {
        agent.all_peers().await;
        // Every node has read the keys, so they need not lie on a shared disk any longer.
        std::fs::remove_file(orders_path).ok();
        agent.abandoned().await
    };
    let end = tokio::select! {
        biased;
        _ = terminations.next() => Ending::Signalled.into(),
        ending = unattended => ending.into(),
        () = agent.out_of_time() => Ending::Walltime.into(),
        end = peer_links.first_loss() => end,
        error = fleet.follow(agent, scratch) => Ending::Failed(error).into(),
    };
    agent
        .report
        .send_modify(|report| report.ending = Some(end.ending.clone()));
    agent.stopping.cancel();
    tokio::join!(fleet.finish(), peer_links.finish());
    let unwatched = agent.watchers.reaches(|count| count == 0);
    tokio::time::timeout(LAST_REPORT_TIMEOUT, unwatched)
        .await
        .ok();
    Ok(end)
}

impl Agent {
    async fn new(
        orders: Orders,
        driver: &Driver,
        node_folder: &Path,
        log: &AgentLog,
        started: Instant,
    ) -> Result<Self> {
        let inventory = Inventory::take(driver, &orders.gpu_ids);
        let specs = &orders.replicas.specs;
        let report = Report {
            node: os::hostname(),
            gpus: inventory
                .at(&orders.replicas.gpu_positions())
                .filter_map(|device| device.gpu.clone())
                .collect(),
            can_isolate: specs.is_empty() && crate::engine::process::can_isolate().await,
            generation: orders.replicas.generation,
            replicas: specs
                .iter()
                .map(|spec| {
                    (
                        spec.id,
                        ReplicaState::Loading {
                            detail: "starting".into(),
                        },
                    )
                })
                .collect(),
            ..Report::default()
        };
        log.say(format!(
            "llmjob {} on {}",
            env!("CARGO_PKG_VERSION"),
            report.node
        ));
        Ok(Self {
            peers: watch::Sender::default(),
            store: Store::open(&orders.store)?,
            node_folder: node_folder.into(),
            read_ahead: Mutex::default(),
            assignment: watch::Sender::new(orders.replicas.clone()),
            replicas: Mutex::default(),
            deadline: watch::Sender::new(deadline(started, orders.walltime)),
            endpoint_end: watch::Sender::new(None),
            report: watch::Sender::new(report),
            usage: watch::Sender::new(None),
            log: log.clone(),
            watchers: Counter::default(),
            in_flight: Counter::default(),
            descriptors: Semaphore::new(os::spare_descriptors().min(Semaphore::MAX_PERMITS)).into(),
            obtaining: tokio::sync::Mutex::default(),
            stopping: CancellationToken::new(),
            orders,
            inventory,
            started,
        })
    }

    /// Waits until all of the job's other nodes have joined, and returns them by rank.
    async fn all_peers(&self) -> Vec<Peer> {
        let count = self.orders.nodes.count.saturating_sub(1) as usize;
        self.peers
            .subscribe()
            .wait_for(|peers| peers.len() == count)
            .await
            .ok();
        self.peers.borrow().values().cloned().collect()
    }

    fn usage_of_job(&self) -> Usage {
        let own = self.usage.borrow().clone().unwrap_or_default();
        if self.orders.nodes.count == 1 {
            return own;
        }
        let mut nodes = vec![Usage {
            node: Some(cluster_node::name()),
            ..own
        }];
        nodes.extend(self.peers.borrow().values().map(|peer| peer.usage.clone()));
        Usage::of_nodes(nodes)
    }

    /// Stops taking requests ahead of the deadline, and returns when those in flight are done or time is up.
    async fn out_of_time(&self) {
        self.until_deadline_less(closing_time).await;
        self.log
            .say("the walltime is near: finishing the requests in flight");
        self.report
            .send_modify(|report| report.ending = Some(Ending::Walltime));
        tokio::select! {
            () = self.in_flight.reaches(|count| count == 0) => {}
            () = self.until_deadline_less(|_| STOPPING_TIME) => {}
        }
    }

    /// `margin` is given the job's whole length, which changes if its deadline is moved up.
    async fn until_deadline_less(&self, margin: impl Fn(Duration) -> Duration) {
        let mut deadline = self.deadline.subscribe();
        loop {
            let end = *deadline.borrow_and_update();
            let left = end.map(|end| {
                end.saturating_duration_since(Instant::now() + margin(end - self.started))
            });
            if tokio::time::timeout(left.unwrap_or(Duration::MAX), deadline.changed())
                .await
                .is_err()
            {
                return;
            }
        }
    }

    /// Returns when no supervisor has watched for the whole of `--linger`, or until the endpoint's end.
    async fn abandoned(&self) -> Ending {
        let linger = self.orders.linger;
        let mut wait = linger;
        while tokio::time::timeout(wait, self.watchers.reaches(|count| count > 0))
            .await
            .is_ok()
        {
            self.watchers.reaches(|count| count == 0).await;
            let left = self
                .endpoint_end
                .borrow()
                .map(|end| end.saturating_duration_since(Instant::now()));
            wait = left.map_or(linger, |left| left.min(linger));
            self.log.say(format!(
                "the supervisor has left: waiting {} for one",
                Span(wait)
            ));
        }
        if wait < linger {
            Ending::Walltime
        } else {
            Ending::Abandoned
        }
    }

    /// A set that is no later than the present one was overtaken on its way.
    fn assign(&self, replicas: ReplicaSet) {
        if replicas.generation > self.assignment.borrow().generation {
            self.log.say(format!(
                "the supervisor has changed the replicas: there are to be {}",
                replicas.specs.len()
            ));
            self.assignment.send_replace(replicas);
        }
    }

    fn current_report(&self) -> Report {
        let time_left = self
            .deadline
            .borrow()
            .map(|at| at.saturating_duration_since(Instant::now()));
        Report {
            elapsed: self.started.elapsed(),
            time_left,
            ..self.report.borrow().clone()
        }
    }
}
