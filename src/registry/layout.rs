//! Where an endpoint's replicas run: which models share GPUs, and what each chain's jobs look like.
//!
//! Models that share their GPUs form a *group*. One replica of each of them is an *instance* of the group. A *job
//! template* holds the instances that fit side by side on the same nodes, and each job of a chain is made from the chain's template.

use std::collections::{BTreeMap, BTreeSet};

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::engine::{Engine, Version};
use crate::error::Result;
use crate::os;
use crate::scheduler::{Features, JOB_PREFIX};
use crate::store::Shape;
use crate::types::units::{GIB, Gpus, Replicas, Size};
use crate::types::{
    ChainId, GroupId, Isolation, JobId, ModelId, PoolId, ReplicaId, Resources, Tariff, slug,
};

/// What a job asks for beside a model's own memory: for its engine, and the prompt cache.
pub(crate) const SPARE_MEMORY: u64 = 4 * GIB;

/// Of that, what an engine cannot do without.
pub(crate) const ENGINE_MEMORY: u64 = GIB;
/// In bytes a second: what a shared disk gives one reader on a busy day.
const READING_RATE: u64 = 200 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// Starts the name of each job, and of no other endpoint's.
    pub stem: String,
    pub pools: BTreeMap<PoolId, Pool>,
    pub groups: BTreeMap<GroupId, ModelGroup>,
    pub chains: BTreeMap<ChainId, JobTemplate>,
    /// Set if the models take turns: the only one that has replicas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<ModelId>,
    /// How many there have ever been, and so the ids of the next.
    pub groups_ever: u32,
    pub chains_ever: u32,
}

/// The terms on which a target runs this endpoint's jobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pool {
    pub features: Features,
    pub partition: Option<String>,
    /// As its offer had them.
    #[serde(default)]
    pub form: Value,
    #[serde(default)]
    pub is_for_trials: bool,
    pub isolation: Isolation,
    pub store: String,
    pub tariff: Option<Tariff>,
    /// The key under which the GPU that a job gets is remembered.
    pub gpu_key: String,
    /// Where no scheduler names a job's GPUs: all that it may use, best first.
    pub gpu_ids: Vec<String>,
    /// Of each GPU, if that is more than a guess.
    pub gpu_memory: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ModelGroup {
    pub pool: PoolId,
    pub members: BTreeMap<ModelId, Member>,
    /// Whether it has the endpoint's resources, so that another model may join it.
    pub is_shared: bool,
    /// Whether only one of its members runs at a time, with all of its GPUs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_turns: bool,
    pub replicas: Replicas,
    pub nodes: u32,
    /// Of each instance, on each of its nodes. The last three are there only if the user has given them.
    pub gpus: Gpus,
    pub cpus: Option<u32>,
    pub mem: Option<Size>,
    pub disk: Option<Size>,
    /// Where each job runs in an image.
    pub image: Option<String>,
}

/// A model in a group, with what planning has settled for it. What is `None` is settled on the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    /// Unknown for an engine that brings its own weights, and for a model that only its job can see.
    pub shape: Option<Shape>,
    pub engine: Option<Engine>,
    pub program: Option<String>,
    pub version: Option<Version>,
    /// The commit that every job must serve, for a repository whose code is trusted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// Whether its repository's safetensors are served as they are, though its name does not ask for that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_safetensors: bool,
    /// Its part of the group's GPU memory, from 0 to 1.
    pub share: f64,
    /// Set for a model that joined a running group, and must keep to the room that was left.
    pub context: Option<u32>,
    pub parallel: Option<u32>,
    /// Bytes of the node's memory, beside its engine's own.
    pub host_memory: u64,
    /// Bytes of the node's disk, if a job has to download it.
    pub download: Option<u64>,
    /// It was added to a running endpoint, and has yet to serve. If it cannot, it is dropped and the rest go on.
    pub is_on_trial: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct JobTemplate {
    pub pool: PoolId,
    pub instances: Vec<Instance>,
    pub resources: Resources,
    /// Whether its chain has a job only while requests queue.
    pub is_on_demand: bool,
    /// Counts the changes to its replicas.
    pub generation: u32,
    /// A job from before this generation is of the wrong size, and must be replaced.
    pub resized_at: u32,
    /// How many replicas it has ever had, and so the id of the next.
    pub replicas_ever: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Instance {
    pub group: GroupId,
    /// Positions among the job's GPUs.
    pub gpus: Vec<usize>,
    pub cpus: Option<u32>,
    pub replicas: BTreeMap<ModelId, ReplicaId>,
}

/// A name that suits every scheduler.
pub(crate) fn new_stem(endpoint: &str) -> Result<String> {
    Ok(format!(
        "{JOB_PREFIX}{}-{}",
        slug(endpoint, ""),
        os::random_hex(3)?
    ))
}

/// The endpoint that a job belongs to, as far as its name tells.
pub(crate) fn endpoint_of(job: &str) -> Option<&str> {
    job.strip_prefix(JOB_PREFIX)?.rsplitn(3, '-').nth(2)
}

impl Layout {
    pub fn new(stem: String) -> Self {
        Self {
            stem,
            pools: BTreeMap::new(),
            groups: BTreeMap::new(),
            chains: BTreeMap::new(),
            turn: None,
            groups_ever: 0,
            chains_ever: 0,
        }
    }

    /// The members of a group that are to run now.
    pub fn current_members(&self, group: GroupId) -> impl Iterator<Item = ModelId> {
        let members = self
            .groups
            .get(&group)
            .into_iter()
            .flat_map(|group| group.members.keys().copied());
        members.filter(|model| self.turn.is_none_or(|turn| turn == *model))
    }

    pub fn job_name(&self, job: JobId) -> String {
        format!("{}-{job}", self.stem)
    }

    pub fn add_group(&mut self, group: ModelGroup) {
        self.groups.insert(GroupId(self.groups_ever), group);
        self.groups_ever += 1;
    }

    pub fn chains_in(&self, pool: PoolId) -> impl Iterator<Item = (&ChainId, &JobTemplate)> {
        self.chains
            .iter()
            .filter(move |(_, template)| template.pool == pool)
    }

    /// For before any job has loaded.
    pub fn likely_load_time(&self) -> Duration {
        let weights = |group: &ModelGroup| {
            let shapes = group
                .members
                .values()
                .filter_map(|member| member.shape.as_ref());
            shapes.fold(0, |sum: u64, shape| sum.saturating_add(shape.weights))
        };
        Duration::from_secs(self.groups.values().map(weights).max().unwrap_or(0) / READING_RATE)
    }

    /// Those that any of a pool's jobs uses.
    pub fn gpu_positions(&self, pool: PoolId) -> BTreeSet<usize> {
        let instances = self
            .chains_in(pool)
            .map(|(_, template)| template)
            .flat_map(|template| &template.instances);
        instances
            .flat_map(|instance| instance.gpus.iter().copied())
            .collect()
    }

    pub fn member(&self, model: ModelId) -> Option<&Member> {
        self.groups
            .values()
            .find_map(|group| group.members.get(&model))
    }

    pub fn member_mut(&mut self, pool: PoolId, model: ModelId) -> Option<&mut Member> {
        self.groups
            .values_mut()
            .filter(|group| group.pool == pool)
            .find_map(|group| group.members.get_mut(&model))
    }

    pub fn end_trial(&mut self, model: ModelId) {
        for member in self
            .groups
            .values_mut()
            .filter_map(|group| group.members.get_mut(&model))
        {
            member.is_on_trial = false;
        }
    }

    /// Whether all that it refers to is there. What has been read from a file may not be.
    pub fn is_sound(&self) -> bool {
        let is_whole = |template: &JobTemplate| {
            self.pools.contains_key(&template.pool)
                && template
                    .instances
                    .iter()
                    .all(|instance| self.groups.contains_key(&instance.group))
        };
        self.chains.values().all(is_whole)
    }
}

impl ModelGroup {
    /// What one instance asks for on each node. Models that take turns have room to read the next one ahead.
    pub fn memory(&self) -> Size {
        let mut needed = self.host_memory(SPARE_MEMORY);
        if self.takes_turns {
            let later = self
                .members
                .values()
                .skip(1)
                .filter_map(|member| member.shape.as_ref());
            needed = needed.saturating_add(later.map(|shape| shape.weights).max().unwrap_or(0));
        }
        self.mem.unwrap_or(Size(needed.next_multiple_of(GIB)))
    }

    /// What one instance cannot do without on each node. A user who asks for less knows better.
    pub fn least_memory(&self) -> Size {
        Size(self.host_memory(ENGINE_MEMORY)).min(self.memory())
    }

    fn host_memory(&self, for_engine: u64) -> u64 {
        let needs = self
            .members
            .values()
            .map(|member| member.host_memory + for_engine);
        if self.takes_turns {
            needs.max().unwrap_or(0)
        } else {
            needs.sum()
        }
    }
}

impl JobTemplate {
    /// Each replica's id, and its model.
    pub fn replicas(&self) -> impl Iterator<Item = (ReplicaId, ModelId)> {
        self.instances.iter().flat_map(|instance| {
            instance
                .replicas
                .iter()
                .map(|(model, replica)| (*replica, *model))
        })
    }

    /// How many instances of a replica's group come before its own.
    pub fn earlier_copies(&self, replica: ReplicaId) -> u32 {
        let holds_it = |instance: &Instance| instance.replicas.values().any(|id| *id == replica);
        let Some(position) = self.instances.iter().position(holds_it) else {
            return 0;
        };
        let group = self.instances[position].group;
        self.instances[..position]
            .iter()
            .filter(|earlier| earlier.group == group)
            .count() as u32
    }

    pub fn models(&self) -> BTreeSet<ModelId> {
        self.replicas().map(|(_, model)| model).collect()
    }

    pub fn groups(&self) -> BTreeSet<GroupId> {
        self.instances
            .iter()
            .map(|instance| instance.group)
            .collect()
    }
}
