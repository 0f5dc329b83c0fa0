//! Giving each group as many instances as it should have, in as few jobs as fit the nodes. No I/O happens here.
//!
//! A first layout and a changed one are made alike. What runs already is disturbed as little as can be.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{Error, Result};
use crate::registry::layout::{Instance, JobTemplate, Layout, ModelGroup};
use crate::scheduler::{CPUS_PER_GPU, Features, Offer};
use crate::text::counted;
use crate::types::units::{GIB, Gpus, Replicas, Size};
use crate::types::{ChainId, GroupId, PoolId, ReplicaId, Resources};

/// What a container writes beside its models.
const SPARE_DISK: u64 = 2 * GIB;

/// How the chains that exist are doing.
#[derive(Default)]
pub(in crate::supervisor) struct ChainHealth {
    /// Of a surplus, these are the last to go.
    pub serving: BTreeSet<ChainId>,
    /// These get no more jobs, and so cannot grow.
    pub closed: BTreeSet<ChainId>,
}

/// Makes a pool's templates match its groups.
pub(in crate::supervisor) fn arrange(
    layout: &mut Layout,
    pool: PoolId,
    offer: &Offer,
    health: &ChainHealth,
) -> Result<()> {
    let Some(features) = layout.pools.get(&pool).map(|pool| pool.features.clone()) else {
        return Ok(());
    };
    layout.groups.retain(|_, group| !group.members.is_empty());
    let mut arranger = Arranger {
        before: layout.chains.clone(),
        layout,
        pool,
        offer,
        features,
        health,
        counts: BTreeMap::new(),
        grown: BTreeSet::new(),
    };
    arranger.drop_surplus();
    arranger.add_missing(false);
    arranger.add_missing(true);
    arranger.finish()
}

struct Arranger<'a> {
    layout: &'a mut Layout,
    before: BTreeMap<ChainId, JobTemplate>,
    pool: PoolId,
    offer: &'a Offer,
    features: Features,
    health: &'a ChainHealth,
    /// The instances that each group has so far.
    counts: BTreeMap<GroupId, u32>,
    /// The chains that have been given another.
    grown: BTreeSet<ChainId>,
}

impl Arranger<'_> {
    fn chain_ids(&self) -> Vec<ChainId> {
        self.layout
            .chains
            .iter()
            .filter(|(_, template)| template.pool == self.pool)
            .map(|(id, _)| *id)
            .collect()
    }

    /// Where one job has all the GPUs, there is nothing to gain by giving some back.
    fn wanted(&self, group: GroupId) -> Replicas {
        let replicas = self
            .layout
            .groups
            .get(&group)
            .filter(|_| self.layout.current_members(group).next().is_some())
            .map_or(Replicas::from(0), |group| group.replicas);
        if self.features.is_elastic {
            Replicas::from(replicas.most)
        } else {
            replicas
        }
    }

    fn count(&self, group: GroupId) -> u32 {
        self.counts.get(&group).copied().unwrap_or(0)
    }

    fn drop_surplus(&mut self) {
        let mut ids = self.chain_ids();
        ids.sort_by_key(|id| {
            (
                self.before[id].is_on_demand,
                !self.health.serving.contains(id),
            )
        });
        for id in ids {
            let mut template = self.before[&id].clone();
            let is_standing = template
                .groups()
                .into_iter()
                .any(|group| self.count(group) < self.wanted(group).least);
            // Where a whole node is paid for anyway, a job that runs may as well be full.
            let holds_only_the_least = is_standing && !self.offer.whole_node;
            template.instances.retain(|instance| {
                let Replicas { least, most } = self.wanted(instance.group);
                let is_kept =
                    self.count(instance.group) < if holds_only_the_least { least } else { most };
                *self.counts.entry(instance.group).or_default() += u32::from(is_kept);
                is_kept
            });
            template.is_on_demand = !is_standing && !template.instances.is_empty();
            self.layout.chains.insert(id, template);
        }
    }

    fn add_missing(&mut self, is_on_demand: bool) {
        let groups: Vec<_> = self
            .layout
            .groups
            .clone()
            .into_iter()
            .filter(|(_, group)| group.pool == self.pool)
            .collect();
        for (group_id, group) in groups {
            let Replicas { least, most } = self.wanted(group_id);
            while self.count(group_id) < if is_on_demand { most } else { least } {
                let with_room = self
                    .chain_ids()
                    .into_iter()
                    .find(|id| self.can_take(*id, group_id, &group, is_on_demand));
                let id = with_room.unwrap_or_else(|| self.new_chain(is_on_demand));
                let instance = Instance {
                    group: group_id,
                    gpus: Vec::new(),
                    cpus: None,
                    replicas: BTreeMap::new(),
                };
                self.layout
                    .chains
                    .entry(id)
                    .or_default()
                    .instances
                    .push(instance);
                self.grown.insert(id);
                *self.counts.entry(group_id).or_default() += 1;
            }
        }
    }

    fn new_chain(&mut self, is_on_demand: bool) -> ChainId {
        let id = ChainId(self.layout.chains_ever);
        self.layout.chains_ever += 1;
        self.layout.chains.insert(
            id,
            JobTemplate {
                pool: self.pool,
                is_on_demand,
                ..JobTemplate::default()
            },
        );
        id
    }

    /// The group of each of a template's instances.
    fn groups_in(&self, template: &JobTemplate) -> Vec<&ModelGroup> {
        template
            .instances
            .iter()
            .filter_map(|instance| self.layout.groups.get(&instance.group))
            .collect()
    }

    fn can_take(
        &self,
        id: ChainId,
        group_id: GroupId,
        group: &ModelGroup,
        is_on_demand: bool,
    ) -> bool {
        let template = &self.layout.chains[&id];
        if self.features.is_elastic {
            return true;
        }
        // To grow a chain that exists takes a successor. That beats a second job only if a job gets a whole node.
        let may_grow = if self.offer.whole_node {
            is_on_demand || !template.is_on_demand
        } else {
            !self.before.contains_key(&id) && !is_on_demand && !template.is_on_demand
        };
        let mut groups = self.groups_in(template);
        let is_compatible = |other: &&ModelGroup| {
            other.image == group.image
                && other.nodes == group.nodes
                && (other.gpus.kind == group.gpus.kind
                    || other.gpus.count.min(group.gpus.count) == 0)
        };
        if !may_grow || self.health.closed.contains(&id) || !groups.iter().all(is_compatible) {
            return false;
        }
        groups.push(group);
        let gpus: u32 = groups.iter().map(|group| group.gpus.count).sum();
        let least_cpus = |group: &&ModelGroup| {
            group.cpus.unwrap_or(if group.gpus.count == 0 {
                CPUS_PER_GPU
            } else {
                1
            })
        };
        let has_cpus = match self.offer.node_cpus {
            Some(cpus) => groups.iter().map(least_cpus).sum::<u32>() <= cpus,
            None => group.gpus.count > 0 || !template.groups().contains(&group_id),
        };
        // Of a node's GPUs nothing may be known but that one instance's fit.
        let largest = groups
            .iter()
            .map(|group| group.gpus.count)
            .max()
            .unwrap_or(0);
        has_cpus && gpus <= self.offer.node_gpus.unwrap_or(0).max(largest)
    }

    fn finish(self) -> Result<()> {
        for id in self.chain_ids() {
            let mut template = self.layout.chains[&id].clone();
            if template.instances.is_empty() {
                self.layout.chains.remove(&id);
                continue;
            }
            let before = self.before.get(&id);
            let needs_new_job =
                before.is_none_or(|before| self.needs_new_job(id, before, &template));
            self.give_out_replica_ids(&mut template);
            self.give_out_gpus_and_cpus(&mut template, needs_new_job);
            template.resources = self.resources(&template);
            self.check_capacity(&template)?;
            if let Some(before) = before.filter(|_| !needs_new_job) {
                keep_nodes(before, &mut template)?;
            }
            if let Some(before) = before.filter(|before| before.instances != template.instances) {
                template.generation += 1;
                if needs_new_job {
                    template.resized_at = template.generation;
                } else if !self.features.is_elastic {
                    // Its replicas keep their positions, so a successor must have those too.
                    template.resources.gpus = before.resources.gpus.clone();
                }
            } else if let Some(before) = before {
                template.resources = before.resources.clone();
            }
            self.layout.chains.insert(id, template);
        }
        Ok(())
    }

    fn needs_new_job(&self, id: ChainId, before: &JobTemplate, template: &JobTemplate) -> bool {
        if self.features.is_elastic {
            return false;
        }
        if self.grown.contains(&id) {
            return true;
        }
        // A job is replaced to give back GPUs, or CPUs if they are all that it has.
        let gpus = |template: &JobTemplate| {
            template
                .instances
                .iter()
                .map(|instance| instance.gpus.len())
                .sum::<usize>()
        };
        let has_shrunk = template.instances.len() < before.instances.len();
        has_shrunk && !self.offer.whole_node && (gpus(template) < gpus(before) || gpus(before) == 0)
    }

    fn give_out_replica_ids(&self, template: &mut JobTemplate) {
        for instance in &mut template.instances {
            let members = Vec::from_iter(self.layout.current_members(instance.group));
            instance.replicas.retain(|model, _| members.contains(model));
            for model in &members {
                instance.replicas.entry(*model).or_insert_with(|| {
                    template.replicas_ever += 1;
                    ReplicaId(template.replicas_ever - 1)
                });
            }
        }
    }

    /// In a job that goes on, those that have theirs keep them.
    fn give_out_gpus_and_cpus(&self, template: &mut JobTemplate, is_for_new_job: bool) {
        if is_for_new_job {
            for instance in &mut template.instances {
                instance.gpus.clear();
                instance.cpus = None;
            }
        }
        let taken: BTreeSet<_> = template
            .instances
            .iter()
            .flat_map(|instance| instance.gpus.clone())
            .collect();
        let mut free = (0..).filter(|position| !taken.contains(position));
        let even_share = self.offer.node_cpus.map_or(u32::MAX, |cpus| {
            (cpus / template.instances.len() as u32).max(1)
        });
        for instance in &mut template.instances {
            let group = &self.layout.groups[&instance.group];
            if instance.gpus.is_empty() {
                instance.gpus = free.by_ref().take(group.gpus.count as usize).collect();
            }
            let usual = (CPUS_PER_GPU * group.gpus.count.max(1)).min(even_share);
            instance.cpus = instance
                .cpus
                .or(group.cpus)
                .or(self.features.is_scheduled.then_some(usual));
        }
    }

    fn resources(&self, template: &JobTemplate) -> Resources {
        let groups = self.groups_in(template);
        let least_mem = Size(
            groups
                .iter()
                .map(|group| group.least_memory().0)
                .fold(0, u64::saturating_add),
        );
        let mut mem = Size(
            groups
                .iter()
                .map(|group| group.memory().0)
                .fold(0, u64::saturating_add),
        );
        // Memory to spare is not worth a refusal.
        if let Some(limit) = self
            .offer
            .node_mem
            .filter(|_| groups.iter().all(|group| group.mem.is_none()))
        {
            mem = mem.min(limit.max(least_mem));
        }
        let asked_disk = groups
            .iter()
            .filter_map(|group| Some(group.disk?.0))
            .reduce(u64::saturating_add);
        Resources {
            nodes: groups.iter().map(|group| group.nodes).max().unwrap_or(1),
            gpus: Gpus {
                kind: groups.iter().find_map(|group| group.gpus.kind.clone()),
                count: groups.iter().map(|group| group.gpus.count).sum(),
            },
            cpus: template
                .instances
                .iter()
                .filter_map(|instance| instance.cpus)
                .reduce(u32::saturating_add),
            mem: Some(mem),
            least_mem: Some(least_mem),
            disk: asked_disk.or_else(|| self.usual_disk(template)).map(Size),
        }
    }

    /// A container that keeps its models on the node's disk is evicted if it has not asked for the room.
    fn usual_disk(&self, template: &JobTemplate) -> Option<u64> {
        if self.features.store.is_direct() {
            return None;
        }
        if !self.features.store.is_scratch() {
            return Some(SPARE_DISK);
        }
        let groups = template
            .groups()
            .into_iter()
            .filter_map(|group| self.layout.groups.get(&group));
        let downloads = groups
            .flat_map(|group| group.members.values())
            .map(|member| member.download);
        Some(downloads.sum::<Option<u64>>()?.next_multiple_of(GIB) + SPARE_DISK)
    }

    fn check_capacity(&self, template: &JobTemplate) -> Result<()> {
        let needed = template.resources.gpus.count;
        match self
            .offer
            .node_gpus
            .filter(|present| self.features.is_elastic && (1..needed).contains(present))
        {
            Some(present) => {
                let holder = if self.features.is_scheduled {
                    "allocation"
                } else {
                    "machine"
                };
                let problem = format!(
                    "{} are needed, and the {holder} has {present}",
                    counted(needed, "GPU")
                );
                Err(Error::new(problem).with_hint("ask for fewer --gpus or --replicas"))
            }
            None => Ok(()),
        }
    }
}

/// A job that goes on has the nodes that it started with.
fn keep_nodes(before: &JobTemplate, template: &mut JobTemplate) -> Result<()> {
    let nodes = before.resources.nodes;
    if template.resources.nodes > nodes {
        let problem = format!(
            "the endpoint runs on {}, and cannot take more of its allocation",
            counted(nodes, "node")
        );
        return Err(Error::new(problem).with_hint("stop it, and serve all the models together"));
    }
    template.resources.nodes = nodes;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::registry::layout::{Member, Pool};
    use crate::scheduler::StoreAccess;
    use crate::types::{Isolation, Listen, ModelId};

    /// A layout on nodes of four GPUs.
    struct Site {
        layout: Layout,
        offer: Offer,
    }

    impl Site {
        fn new(whole_node: bool, is_elastic: bool) -> Self {
            let store = StoreAccess::Direct {
                is_on_this_machine: false,
            };
            let pool = Pool {
                form: serde_json::Value::Null,
                is_for_trials: false,
                features: Features {
                    minds_queries: false,
                    is_scheduled: true,
                    is_elastic,
                    runs_images: false,
                    store,
                    listen: Listen::AnyPort,
                },
                partition: None,
                isolation: Isolation::Required,
                store: String::new(),
                tariff: None,
                gpu_key: String::new(),
                gpu_ids: Vec::new(),
                gpu_memory: None,
            };
            let mut layout = Layout::new(String::new());
            layout.pools.insert(PoolId(0), pool);
            let offer = Offer {
                node_gpus: Some(4),
                node_cpus: Some(16),
                whole_node,
                ..Offer::plain(Isolation::Required)
            };
            Self { layout, offer }
        }

        fn with(mut self, replicas: &str, gpus: &str, cpus: Option<u32>) -> Self {
            self.layout.add_group(ModelGroup {
                takes_turns: false,
                nodes: 1,
                pool: PoolId(0),
                members: [(ModelId(self.layout.groups_ever), Member::default())].into(),
                is_shared: true,
                replicas: replicas.parse().unwrap(),
                gpus: gpus.parse().unwrap(),
                cpus,
                mem: None,
                disk: None,
                image: None,
            });
            self
        }

        fn first_group(&mut self) -> &mut ModelGroup {
            self.layout.groups.values_mut().next().unwrap()
        }

        /// Each chain's id and its instances' GPUs. `?` marks one on demand, and `!` one whose job must be replaced.
        fn arranged(&mut self) -> String {
            let before = self.layout.chains.clone();
            arrange(
                &mut self.layout,
                PoolId(0),
                &self.offer,
                &ChainHealth::default(),
            )
            .unwrap();
            let describe = |(id, template): (&ChainId, &JobTemplate)| {
                let gpus = |instance: &Instance| {
                    instance
                        .gpus
                        .iter()
                        .map(usize::to_string)
                        .collect::<String>()
                };
                let instances: Vec<_> = template.instances.iter().map(gpus).collect();
                let is_resized = before
                    .get(id)
                    .is_some_and(|before| before.resized_at != template.resized_at);
                let mark = |holds, mark| if holds { mark } else { "" };
                format!(
                    "{id}[{}]{}{}",
                    instances.join(","),
                    mark(template.is_on_demand, "?"),
                    mark(is_resized, "!")
                )
            };
            self.layout
                .chains
                .iter()
                .map(describe)
                .collect::<Vec<_>>()
                .join(" ")
        }

        fn set_replicas(&mut self, replicas: &str) -> String {
            self.first_group().replicas = replicas.parse().unwrap();
            self.arranged()
        }
    }

    fn shared() -> Site {
        Site::new(false, false)
    }

    #[test]
    fn replicas_take_as_few_jobs_as_fit_the_nodes() {
        assert_eq!(
            shared().with("9", "1", None).arranged(),
            "0[0,1,2,3] 1[0,1,2,3] 2[0]"
        );
        assert_eq!(shared().with("3", "2", None).arranged(), "0[01,23] 1[01]");
        assert_eq!(shared().with("4", "1", Some(8)).arranged(), "0[0,1] 1[0,1]");
        assert_eq!(
            shared()
                .with("1", "2", None)
                .with("1", "0", None)
                .with("3", "1", None)
                .arranged(),
            "0[01,,2,3] 1[0]"
        );
    }

    #[test]
    fn groups_that_need_other_gpus_or_another_image_get_jobs_of_their_own() {
        assert_eq!(
            shared()
                .with("1", "a100:1", None)
                .with("1", "t4:1", None)
                .arranged(),
            "0[0] 1[0]"
        );
        let mut site = shared().with("1", "1", None).with("1", "0", None);
        site.first_group().image = Some("another".into());
        assert_eq!(site.arranged(), "0[0] 1[]");
    }

    #[test]
    fn replicas_on_demand_come_singly_or_by_the_node() {
        assert_eq!(
            shared().with("2..4", "1", None).arranged(),
            "0[0,1] 1[0]? 2[0]?"
        );
        assert_eq!(
            Site::new(true, false).with("1..8", "1", None).arranged(),
            "0[0,1,2,3] 1[0,1,2,3]?"
        );
    }

    #[test]
    fn more_replicas_come_in_a_new_job_and_fewer_give_their_gpus_back() {
        let mut site = shared().with("2", "1", None);
        site.arranged();
        assert_eq!(site.set_replicas("5"), "0[0,1] 1[0,1,2]");
        assert_eq!(site.set_replicas("2"), "0[0,1]");
        assert_eq!(site.set_replicas("1..2"), "0[0]! 2[0]?");
        assert_eq!(site.set_replicas("2"), "0[0] 2[0]");
        assert_eq!(site.layout.chains[&ChainId(2)].generation, 0);
    }

    #[test]
    fn a_whole_node_is_filled_before_another_is_taken_and_is_kept_when_it_empties() {
        let mut site = Site::new(true, false).with("1", "1", None);
        site.arranged();
        assert_eq!(site.set_replicas("5"), "0[0,1,2,3]! 1[0]");
        assert_eq!(site.set_replicas("2"), "0[0,1]");
    }

    #[test]
    fn on_a_machine_one_job_grows_and_shrinks_within_its_gpus() {
        let mut site = Site::new(false, true)
            .with("2", "1", None)
            .with("1", "1", None);
        assert_eq!(site.arranged(), "0[0,1,2]");
        assert_eq!(site.set_replicas("1"), "0[0,2]");
        assert_eq!(site.set_replicas("3"), "0[0,2,1,3]");
        let ids: Vec<_> = site.layout.chains[&ChainId(0)]
            .replicas()
            .map(|(id, _)| id.0)
            .collect();
        assert_eq!(ids, [0, 2, 3, 4], "no id is given out twice");
        site.first_group().replicas = 4.into();
        let error = arrange(
            &mut site.layout,
            PoolId(0),
            &site.offer,
            &ChainHealth::default(),
        )
        .unwrap_err();
        assert_eq!(
            error.to_string(),
            "5 GPUs are needed, and the allocation has 4"
        );
    }

    #[test]
    fn a_model_that_joins_a_group_runs_in_its_jobs() {
        let mut site = shared().with("2", "1", None);
        site.arranged();
        site.first_group()
            .members
            .insert(ModelId(9), Member::default());
        assert_eq!(site.arranged(), "0[0,1]");
        let template = &site.layout.chains[&ChainId(0)];
        assert_eq!((template.generation, template.replicas().count()), (1, 4));
    }
}
