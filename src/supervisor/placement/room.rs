//! Whether a model fits beside those of a group that runs, in the GPU memory and the host memory of its jobs.
//!
//! The estimates and the agents' readings must both say so: an engine may take more than was estimated, and one that is
//! still loading has yet to take what it will.

use std::collections::BTreeMap;

use super::pool::PoolTerms;
use super::resolve::{self, Candidate};
use super::{Placer, size};
use crate::engine::fit::{self, Fit, RUNTIME};
use crate::engine::{Concurrency, Engine};
use crate::registry::layout::{ENGINE_MEMORY, JobTemplate, Layout, Member, ModelGroup};
use crate::supervisor::planner::{Job, Planner};
use crate::types::status::Usage;
use crate::types::{GroupId, JobId, ModelId};

/// The jobs that a model might be loaded in.
pub(super) struct RunningJobs<'a> {
    pub planner: &'a Planner,
    /// Of those whose readings still tell what will be free.
    pub usage: &'a BTreeMap<JobId, Usage>,
}

impl RunningJobs<'_> {
    fn of_group<'a>(
        &'a self,
        layout: &'a Layout,
        group: GroupId,
    ) -> impl Iterator<Item = (&'a JobTemplate, &'a Job)> {
        let chains = layout
            .chains
            .iter()
            .filter(move |(_, template)| template.groups().contains(&group));
        chains.flat_map(|(id, template)| {
            self.planner
                .kept_in(*id)
                .into_iter()
                .map(move |job| (template, job))
        })
    }

    fn is_open(&self, layout: &Layout, group: GroupId) -> bool {
        let mut chains = layout
            .chains
            .iter()
            .filter(|(_, template)| !template.is_on_demand && template.groups().contains(&group));
        chains.any(|(id, _)| {
            self.planner.closure_of(*id).is_none() || !self.planner.kept_in(*id).is_empty()
        })
    }

    /// The most of the group's GPU memory that any of its instances was seen to use, as a part from 0 to 1.
    fn measured_gpu_use(&self, layout: &Layout, group: GroupId) -> Option<f64> {
        let mut parts = Vec::new();
        for (template, job) in self.of_group(layout, group) {
            let instances = template
                .instances
                .iter()
                .filter(|instance| instance.group == group);
            let positions: Vec<_> = instances
                .flat_map(|instance| instance.gpus.clone())
                .collect();
            let gpus = self
                .usage
                .get(&job.id)
                .into_iter()
                .flat_map(Usage::by_node)
                .flat_map(|usage| &usage.gpus);
            let own = gpus.filter(|gpu| positions.contains(&(gpu.index as usize)));
            parts.extend(
                own.filter_map(|gpu| {
                    Some(gpu.memory_used? as f64 / gpu.memory_total?.max(1) as f64)
                }),
            );
        }
        parts.into_iter().reduce(f64::max)
    }

    /// Whether each job of the group has `bytes` to spare for each of its instances.
    fn have_host_memory(&self, layout: &Layout, group: GroupId, bytes: u64) -> bool {
        self.of_group(layout, group).all(|(template, job)| {
            let nodes = self.usage.get(&job.id).into_iter().flat_map(Usage::by_node);
            let usage = nodes.max_by_key(|node| node.memory);
            let limit = usage
                .and_then(|usage| usage.memory_limit)
                .or(job.resources.mem.map(|size| size.0));
            let members = template
                .replicas()
                .filter_map(|(_, model)| layout.member(model));
            let estimated: u64 = members
                .map(|member| member.host_memory + ENGINE_MEMORY)
                .sum();
            let used = estimated.max(usage.and_then(|usage| usage.memory).unwrap_or(0));
            let instances = template
                .instances
                .iter()
                .filter(|instance| instance.group == group)
                .count() as u64;
            limit.is_none_or(|limit| used.saturating_add(bytes.saturating_mul(instances)) <= limit)
        })
    }
}

impl Placer<'_> {
    /// Puts a model into the first group that has room for it. Returns whether one had.
    pub(super) fn join_group(
        &self,
        layout: &mut Layout,
        candidate: &Candidate,
        jobs: &RunningJobs,
        terms: &PoolTerms,
    ) -> bool {
        if candidate.options.has_own_resources {
            return false;
        }
        for (id, group) in layout.groups.clone() {
            let is_alike = group.is_shared
                && self.describe_split(candidate, group.gpus.count).is_ok()
                && group.image == self.image_for(candidate, group.gpus.count, terms);
            if !is_alike || !jobs.is_open(layout, id) {
                continue;
            }
            let Some((joined, fit)) =
                self.with_member(group, candidate, jobs.measured_gpu_use(layout, id), terms)
            else {
                continue;
            };
            let bytes = joined
                .members
                .get(&candidate.id)
                .map_or(0, |member| member.host_memory)
                + ENGINE_MEMORY;
            // An elastic job has asked for no memory, and has whatever the machine does.
            if self.connection.features.is_elastic || jobs.have_host_memory(layout, id, bytes) {
                if let Some(fit) = fit {
                    self.note(size::describe(candidate, fit));
                }
                layout.groups.insert(id, joined);
                return true;
            }
        }
        false
    }

    /// The group with the model in it, if its GPUs have the room.
    fn with_member(
        &self,
        mut group: ModelGroup,
        candidate: &Candidate,
        measured: Option<f64>,
        terms: &PoolTerms,
    ) -> Option<(ModelGroup, Option<Fit>)> {
        let gpus = group.gpus.count;
        let room = terms
            .gpu_memory
            .filter(|_| gpus > 0)
            .map(|memory| fit::usable(memory, gpus));
        if gpus == 0 || group.members.is_empty() {
            // It is as if it had the group's GPUs to itself, which must be as many as it would ask for.
            self.gpus_for(&[candidate], false, terms)
                .ok()
                .filter(|own| *own == gpus)?;
            let fit = candidate.sizing().map(|sizing| sizing.fill(room));
            group
                .members
                .insert(candidate.id, size::member(candidate, fit, gpus));
            return Some((group, fit));
        }

        // From here on, sizes are parts of the room.
        let room = room? as f64;
        let estimates = group
            .members
            .iter()
            .map(|(id, member)| Some((*id, self.estimated_part(*id, member, room)?)));
        let estimates: Option<BTreeMap<_, _>> = estimates.collect();
        let estimated = estimates.as_ref().map(|parts| parts.values().sum::<f64>());
        let used = estimated.into_iter().chain(measured).reduce(f64::max)?;
        let free = 1.0 - used - (RUNTIME * u64::from(gpus)) as f64 / room;
        // A model of unknown size is taken to be like the others.
        let least = candidate
            .sizing()
            .map_or(used / group.members.len() as f64, |sizing| {
                sizing.least().total() as f64 / room
            });
        if least > free {
            return None;
        }
        // It leaves some room for the next.
        let share = least.max(free / 2.0);
        let fit = candidate
            .sizing()
            .map(|sizing| sizing.fill(Some((share * room) as u64)));
        // A later job loads them all at once, and each must then keep to what it has now.
        for (id, member) in &mut group.members {
            let estimate = estimates.as_ref().and_then(|parts| parts.get(id));
            member.share = estimate.copied().unwrap_or(member.share * (1.0 - share));
        }
        let member = Member {
            share,
            context: fit.map(|fit| fit.division().0),
            parallel: fit.and_then(|fit| fit.division().1),
            ..size::member(candidate, fit, gpus)
        };
        group.members.insert(candidate.id, member);
        Some((group, fit))
    }

    /// The part of `room` that a member takes, if its size is known.
    fn estimated_part(&self, id: ModelId, member: &Member, room: f64) -> Option<f64> {
        let model = self.desired.models.get(&id)?;
        let engine = member.engine.or(Engine::usual().first().copied())?;
        if member.engine.is_some()
            && engine.concurrency(member.shape.as_ref()?, member.version) == Concurrency::Pooled
        {
            return Some(member.share);
        }
        let mut sizing = resolve::sizing(
            model,
            self.options_of(model),
            engine,
            member.shape.as_ref()?,
        );
        sizing.version = member.version;
        sizing.context = member.context.or(sizing.context);
        sizing.parallel = member.parallel.or(sizing.parallel);
        Some(
            sizing
                .fill(Some((member.share * room).ceil() as u64))
                .estimate
                .total() as f64
                / room,
        )
    }
}
