//! Version 1 of `state.json`, and its migration.
//!
//! It knew models, chains ("lanes") and replicas by position, and those positions become their ids. Every job held one
//! or more sets of all the models, which become the instances of one group.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::v2::{self, Record};
use crate::config::{self, DesiredState, Layer};
use crate::engine::Engine;
use crate::error::{Context, Error, Result};
use crate::gpu;
use crate::os::process::Process;
use crate::registry::layout::{
    Instance, JobTemplate, Layout, Member, ModelGroup, Pool, SPARE_MEMORY,
};
use crate::scheduler::{Cause, Features, PoolOptions, StoreAccess, Target};
use crate::types::options::Options;
use crate::types::status::Status;
use crate::types::units::{Gpus, Replicas};
use crate::types::{
    ChainId, Ending, GroupId, Isolation, JobId, Listen, ModelId, PoolId, Reference, ReplicaId,
    Resources, Tariff, Vendor,
};

const POOL: PoolId = PoolId(0);
const GROUP: GroupId = GroupId(0);

#[derive(Deserialize)]
pub(super) struct State {
    spec: Spec,
    supervisor: Option<Process>,
    port: u16,
    status: Status,
    plan: Option<Plan>,
    error: Option<Error>,
}

#[derive(Deserialize)]
struct Spec {
    name: String,
    target: Target,
    models: Vec<Model>,
    /// Every key, with `null`, `false` or `[]` where it was not set.
    options: Map<String, Value>,
}

#[derive(Deserialize)]
struct Model {
    name: String,
    reference: Option<Reference>,
    context: Option<u32>,
}

#[derive(Deserialize)]
struct Plan {
    blueprint: Blueprint,
    planner: Planner,
    logged: BTreeMap<JobId, u64>,
}

#[derive(Deserialize)]
struct Blueprint {
    stem: String,
    lanes: Vec<LaneLayout>,
    listen: Listen,
    store: String,
    pool: Option<String>,
    tariff: Option<Tariff>,
    gpu_key: String,
}

#[derive(Deserialize)]
struct LaneLayout {
    resources: Resources,
    work: Work,
}

#[derive(Deserialize)]
struct Work {
    engines: Vec<EngineOrder>,
    isolation: Isolation,
    gpu_ids: Vec<String>,
    gpu_memory: Option<u64>,
}

#[derive(Deserialize)]
struct EngineOrder {
    engine: Option<Engine>,
    program: Option<String>,
    gpus: Vec<usize>,
    share: f64,
    threads: Option<u32>,
}

#[derive(Deserialize)]
struct Planner {
    policy: Policy,
    lanes: Vec<Lane>,
    jobs: Vec<Job>,
    ends_by: Option<Timestamp>,
    asleep: bool,
    active_at: Timestamp,
    stop: Option<v2::Stop>,
    forecast: Duration,
    forecast_at: Timestamp,
    latest: Timestamp,
    setback: Duration,
}

#[derive(Deserialize)]
struct Policy {
    walltime: Option<Duration>,
    keep_for: Option<Duration>,
    idle: Option<Duration>,
    queue_timeout: Option<Duration>,
    budget: Option<u64>,
    time_step: Duration,
    poll_floor: Duration,
}

#[derive(Deserialize)]
struct Lane {
    gpus: u32,
    on_demand: bool,
    resting: bool,
    closed: Option<v2::Outcome>,
    failures: u32,
    not_before: Option<Timestamp>,
}

#[derive(Deserialize)]
struct Job {
    number: JobId,
    lane: ChainId,
    id: Option<String>,
    walltime: Option<Duration>,
    cut_by_budget: bool,
    gpus: u32,
    phase: Phase,
    release: Option<v2::Release>,
    last_word: Option<Ending>,
    node: Option<String>,
    submitted_at: Timestamp,
    started_at: Option<Timestamp>,
    ready_at: Option<Timestamp>,
    seen_at: Timestamp,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    Submitting,
    Unsent {
        error: Error,
        retry_at: Timestamp,
    },
    Unconfirmed {
        error: Error,
        since: Timestamp,
        misses: u32,
    },
    Queued {
        reason: String,
        expected: Option<Timestamp>,
    },
    Running {
        contact: String,
        ends_at: Option<Timestamp>,
        due_at: Option<Timestamp>,
    },
    Ending,
    Ended {
        at: Timestamp,
        cause: Cause,
        ran: Duration,
    },
}

impl State {
    pub fn migrate(mut self) -> Result<Record> {
        let mut layer = Layer::default();
        for (key, value) in &self.spec.options {
            layer.set(key, value)?;
        }
        let options = layer.alone();
        let model = |Model {
                         name,
                         reference,
                         context,
                     }| config::Model {
            name,
            reference,
            advised_context: context,
            adapters: Vec::new(),
            bare_words: Vec::new(),
        };
        let models = self.spec.models.into_iter().map(model).collect();
        let desired = DesiredState::new(self.spec.name, self.spec.target, models, &options)?;
        for job in &mut self.status.jobs {
            job.nodes = job.node.iter().cloned().collect();
        }
        Ok(Record {
            version: v2::VERSION,
            conditions: BTreeMap::new(),
            plan: self
                .plan
                .map(|plan| plan.migrate(&desired, &options))
                .transpose()?,
            desired,
            first_desired: None,
            supervisor: self.supervisor,
            port: self.port,
            forwarding_port: None,
            status: self.status,
            error: self.error,
        })
    }
}

impl Plan {
    fn migrate(self, desired: &DesiredState, options: &Options) -> Result<v2::Plan> {
        let Self {
            blueprint,
            planner,
            logged,
        } = self;
        let first = blueprint
            .lanes
            .first()
            .filter(|_| !desired.models.is_empty())
            .context("it has no models")?;
        let pool = blueprint.pool(first, desired, options);
        let mut layout = Layout::new(blueprint.stem.clone());
        for (id, (lane, state)) in (0..)
            .map(ChainId)
            .zip(blueprint.lanes.iter().zip(&planner.lanes))
        {
            layout
                .chains
                .insert(id, lane.template(desired, state.on_demand));
        }
        layout.chains_ever = layout.chains.len() as u32;
        layout.add_group(first.group(&layout, &pool, desired, &options.parse()?));
        let planner = planner.migrate(&layout, pool.features.is_elastic);
        layout.pools.insert(POOL, pool);
        Ok(v2::Plan {
            layout,
            planner,
            logged,
        })
    }
}

impl Blueprint {
    /// Each of the three schedulers that there were had its own way of listening.
    fn pool(&self, first: &LaneLayout, desired: &DesiredState, options: &Options) -> Pool {
        let is_machine = self.listen == Listen::UnixSocket;
        let runs_images = matches!(self.listen, Listen::Loopback(_));
        let store = if runs_images {
            StoreAccess::InJob {
                path: self.store.clone(),
                outlasts_jobs: options.value("claim").is_some(),
            }
        } else {
            StoreAccess::Direct {
                is_on_this_machine: desired
                    .pools
                    .values()
                    .all(|pool| pool.target.address.is_none()),
            }
        };
        let is_elastic = is_machine || options.value("jobid").is_some();
        Pool {
            features: Features {
                is_scheduled: !is_machine,
                is_elastic,
                runs_images,
                minds_queries: !is_elastic && !runs_images,
                store,
                listen: self.listen,
            },
            partition: self.pool.clone(),
            form: serde_json::Value::Null,
            is_for_trials: false,
            isolation: first.work.isolation,
            store: self.store.clone(),
            tariff: self.tariff,
            gpu_key: self.gpu_key.clone(),
            gpu_ids: first.work.gpu_ids.clone(),
            gpu_memory: first.work.gpu_memory,
        }
    }
}

impl LaneLayout {
    fn template(&self, desired: &DesiredState, is_on_demand: bool) -> JobTemplate {
        let mut ids = (0..).map(ReplicaId);
        let instance = |set: &[EngineOrder]| Instance {
            group: GROUP,
            gpus: set[0].gpus.clone(),
            cpus: set[0].threads,
            replicas: desired.models.keys().copied().zip(ids.by_ref()).collect(),
        };
        JobTemplate {
            pool: POOL,
            instances: self
                .work
                .engines
                .chunks(desired.models.len())
                .map(instance)
                .collect(),
            resources: self.resources.clone(),
            is_on_demand,
            generation: 0,
            resized_at: 0,
            replicas_ever: self.work.engines.len() as u32,
        }
    }

    fn group(
        &self,
        layout: &Layout,
        pool: &Pool,
        desired: &DesiredState,
        options: &PoolOptions,
    ) -> ModelGroup {
        let orders = &self.work.engines;
        // The models' sizes were not saved, but what the job asked for tells their sum.
        let memory_each = self.resources.mem.map_or(0, |mem| mem.0) / orders.len().max(1) as u64;
        let member = |order: &EngineOrder| Member {
            engine: order.engine,
            program: order.program.clone(),
            share: order.share,
            host_memory: memory_each.saturating_sub(SPARE_MEMORY),
            download: self
                .resources
                .disk
                .map(|disk| disk.0 / desired.models.len() as u64),
            ..Member::default()
        };
        let count = |is_counted: fn(&JobTemplate) -> bool| {
            layout
                .chains
                .values()
                .filter(|template| is_counted(template))
                .map(|template| template.instances.len() as u32)
                .sum()
        };
        let as_laid_out = Replicas {
            least: count(|template| !template.is_on_demand),
            most: count(|_| true),
        };
        let gpus = Gpus {
            count: orders.first().map_or(0, |order| order.gpus.len() as u32),
            ..self.resources.gpus.clone()
        };
        let by_name = || Some(gpu::by_name(pool.gpu_key.split_once('/')?.1)?.vendor);
        let vendor = options
            .common
            .gpu_vendor
            .or_else(by_name)
            .unwrap_or(Vendor::Nvidia);
        let upstream_image = || {
            orders
                .first()?
                .engine?
                .image((gpus.count > 0).then_some(vendor))
        };
        let asked = &options.resources;
        ModelGroup {
            takes_turns: false,
            pool: POOL,
            members: (0..)
                .map(ModelId)
                .zip(orders.iter().take(desired.models.len()).map(member))
                .collect(),
            is_shared: true,
            nodes: 1,
            replicas: asked.replicas.unwrap_or(as_laid_out),
            image: options
                .engine
                .image
                .clone()
                .or_else(upstream_image)
                .filter(|_| pool.features.runs_images),
            gpus,
            cpus: asked.cpus,
            mem: asked.mem,
            disk: asked.disk,
        }
    }
}

impl Planner {
    fn migrate(self, layout: &Layout, is_elastic: bool) -> v2::Planner {
        let Policy {
            walltime,
            keep_for,
            idle,
            queue_timeout,
            budget,
            time_step,
            poll_floor,
        } = self.policy;
        let chain = |((id, template), lane): ((&ChainId, &JobTemplate), Lane)| {
            let chain = v2::Chain {
                pool: POOL,
                resources: template.resources.clone(),
                gpus: lane.gpus,
                models: template.models(),
                is_on_demand: lane.on_demand,
                is_elastic,
                generation: 0,
                resized_at: 0,
                is_resting: lane.resting,
                is_retired: false,
                closed: lane.closed,
                failures: lane.failures,
                setbacks: lane.failures,
                not_before: lane.not_before,
            };
            (*id, chain)
        };
        let renews = keep_for.is_some();
        v2::Planner {
            policy: v2::Policy {
                walltime,
                renews,
                keep_for,
                idle,
                queue_timeout,
                budget,
                time_step,
                poll_floor,
                ..v2::Policy::default()
            },
            chains: layout.chains.iter().zip(self.lanes).map(chain).collect(),
            jobs: self
                .jobs
                .into_iter()
                .map(|job| job.migrate(layout))
                .collect(),
            ends_by: self.ends_by,
            leader: None,
            first_racing_job: JobId(0),
            is_asleep: self.asleep,
            active_at: self.active_at,
            amended_at: None,
            stop: self.stop,
            forecast: self.forecast,
            forecast_at: self.forecast_at,
            clock: v2::Clock {
                latest: self.latest,
                reading: None,
                setback: self.setback,
            },
        }
    }
}

impl Job {
    fn migrate(self, layout: &Layout) -> v2::Job {
        v2::Job {
            id: self.number,
            chain: self.lane,
            pool: POOL,
            scheduler_id: self.id,
            protocol: 1,
            resources: layout
                .chains
                .get(&self.lane)
                .map(|template| template.resources.clone())
                .unwrap_or_default(),
            generation: 0,
            walltime: self.walltime,
            cut_by_budget: self.cut_by_budget,
            gpus: self.gpus,
            earlier_gpu_seconds: 0.0,
            phase: self.phase.migrate(),
            release: self.release,
            ending: self.last_word,
            nodes: self.node.into_iter().collect(),
            submitted_at: self.submitted_at,
            started_at: self.started_at,
            ready_at: self.ready_at,
            seen_at: self.seen_at,
            grant: None,
            unsent_since: None,
            requeued_after: None,
            watched_until: None,
            unseen: Duration::ZERO,
        }
    }
}

impl Phase {
    fn migrate(self) -> v2::Phase {
        match self {
            Self::Submitting => v2::Phase::Submitting,
            Self::Unsent { error, retry_at } => v2::Phase::Unsent { error, retry_at },
            Self::Unconfirmed {
                error,
                since,
                misses,
            } => v2::Phase::Unconfirmed {
                error,
                since,
                misses,
            },
            Self::Queued { reason, expected } => v2::Phase::Queued { reason, expected },
            Self::Running {
                contact,
                ends_at,
                due_at,
            } => v2::Phase::Running {
                was_reached: contact != "awaited",
                ends_at,
                due_at,
            },
            Self::Ending => v2::Phase::Ending,
            Self::Ended { at, cause, ran } => v2::Phase::Ended { at, cause, ran },
        }
    }
}
