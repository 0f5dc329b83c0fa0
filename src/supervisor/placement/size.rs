//! Which models share their GPUs, how many those are, and what part of them each model gets. No I/O happens here.

use super::Placer;
use super::pool::PoolTerms;
use super::resolve::Candidate;
use crate::engine::Concurrency;
use crate::engine::fit::{self, Fit, Sizing};
use crate::error::{Error, Result};
use crate::gpu;
use crate::registry::layout::{Layout, Member, ModelGroup};
use crate::text::counted;
use crate::types::units::{Gpus, Replicas, Size};

/// While a model is converted, the disk holds it in three forms.
const CONVERSION_FACTOR: u64 = 3;

impl Placer<'_> {
    /// Models share a group unless one has resources of its own, or they need different images.
    pub(super) fn add_groups(
        &self,
        layout: &mut Layout,
        candidates: &[&Candidate],
        terms: &PoolTerms,
    ) -> Result<()> {
        let mut sets: Vec<Vec<&Candidate>> = Vec::new();
        for candidate in candidates {
            let can_share = |other: &Candidate| {
                !candidate.options.has_own_resources
                    && !other.options.has_own_resources
                    && self.image_for(other, 1, terms) == self.image_for(candidate, 1, terms)
            };
            match sets.iter_mut().find(|set| can_share(set[0])) {
                Some(set) => set.push(candidate),
                None => sets.push(vec![candidate]),
            }
        }
        let is_only_group =
            sets.len() == 1 && layout.groups.values().all(|group| group.pool != self.pool);
        for set in sets {
            let group = self.new_group(&set, is_only_group, terms)?;
            layout.add_group(group);
        }
        Ok(())
    }

    /// Where each job runs in an image: the user's, else upstream's.
    pub(super) fn image_for(
        &self,
        candidate: &Candidate,
        gpus: u32,
        terms: &PoolTerms,
    ) -> Option<String> {
        if !self.connection.features.runs_images {
            return None;
        }
        candidate
            .options
            .engine
            .image
            .clone()
            .or_else(|| candidate.engine?.image(terms.vendor_of(gpus)))
    }

    /// `set` is not empty, and its models have the same resources.
    fn new_group(
        &self,
        set: &[&Candidate],
        is_only_group: bool,
        terms: &PoolTerms,
    ) -> Result<ModelGroup> {
        let asked = &set[0].options.resources;
        let nodes = asked.nodes();
        self.check_target_has_nodes(nodes, terms)?;
        let takes_turns = self.desired.turn.is_some();
        let mut gpus = 0;
        for together in set.chunks(if takes_turns { 1 } else { set.len() }) {
            gpus = self.gpus_for(together, is_only_group, terms)?.max(gpus);
        }
        let room = terms
            .gpu_memory
            .filter(|_| gpus > 0)
            .map(|memory| fit::usable(memory, gpus));
        if gpus == 0 && asked.gpus.is_none() {
            self.note("this machine has no GPU, so the CPU will serve (--gpus 0)");
        } else if gpus > 0
            && room.is_none()
            && set.iter().any(|candidate| candidate.outline.is_some())
        {
            self.warn("the GPUs' memory is unknown, so the fit is not checked; a profile's `gpu-memory` can give it");
        }
        let least: Vec<_> = set
            .iter()
            .map(|candidate| Some(candidate.sizing()?.least().total()))
            .collect();
        let mut group = ModelGroup {
            pool: self.pool,
            members: Default::default(),
            is_shared: !set[0].options.has_own_resources,
            takes_turns,
            replicas: Replicas::from(1),
            nodes,
            gpus: Gpus {
                count: gpus,
                ..asked.gpus.clone().unwrap_or_default()
            },
            cpus: asked.cpus,
            mem: asked.mem,
            disk: asked.disk,
            image: self.image_for(set[0], gpus, terms),
        };
        let shares = if takes_turns {
            vec![1.0; set.len()]
        } else {
            shares(&least, room)
        };
        for (candidate, share) in set.iter().zip(shares) {
            let own_room = room.map(|room| (room as f64 * share) as u64);
            let fit = candidate.sizing().map(|sizing| sizing.fill(own_room));
            self.warn_of_fewer_slots(candidate);
            if let Some(split) = self.describe_split(candidate, gpus)? {
                self.note(split);
            }
            if let Some(fit) = fit {
                let of_room = room.map(|room| {
                    format!(
                        ", of {} usable on {}",
                        Size(room).rounded(),
                        counted(gpus, "GPU")
                    )
                });
                self.note(describe(candidate, fit) + &of_room.unwrap_or_default());
                self.check_workload_fits(candidate, fit)?;
            }
            group.members.insert(
                candidate.id,
                Member {
                    share,
                    context: candidate.reduced_context,
                    // If it cannot be served, the others still get their turns.
                    is_on_trial: takes_turns,
                    ..member(candidate, fit, gpus)
                },
            );
        }
        match asked.replicas {
            Some(replicas) => group.replicas = replicas,
            None if is_only_group => self.fill_whole_node(&mut group, terms),
            None => {}
        }
        Ok(group)
    }

    /// For one instance of these models.
    pub(super) fn gpus_for(
        &self,
        set: &[&Candidate],
        is_only_group: bool,
        terms: &PoolTerms,
    ) -> Result<u32> {
        let resources = &set[0].options.resources;
        // To name a machine's GPUs is to ask for all of them.
        let named =
            self.site.gpu_ids.len() as u32 / resources.replicas.map_or(1, |replicas| replicas.most);
        let asked = match &resources.gpus {
            Some(gpus) => Some(gpus.count),
            None if is_only_group && named > 0 => Some(named),
            None => None,
        };
        let present = terms.devices.as_ref().map(|devices| devices.len() as u32);
        if !terms.gives_gpus(resources) {
            return Ok(0);
        }
        if asked > Some(1) && terms.offer.gpu_name.as_deref().is_some_and(gpu::is_slice) {
            return Err(Error::new("MIG slices cannot work together")
                .with_hint("ask for one, or for a whole GPU from `llmjob gpus`; --replicas runs a copy on each of several"));
        }
        let Some(memory) = terms.gpu_memory else {
            return Ok(asked.unwrap_or(1));
        };
        let sizings: Vec<_> = set
            .iter()
            .filter_map(|candidate| candidate.sizing())
            .collect();
        let may_spill = set
            .iter()
            .any(|candidate| candidate.options.engine.allow_cpu);
        match fit::gpus_for(&sizings, asked, memory, terms.offer.node_gpus) {
            Err(_) if may_spill => Ok(asked.or(present).unwrap_or(1)),
            Err(refusal) if terms.offer.gpu_name.as_deref().is_some_and(gpu::is_slice) => Err(refusal.with_hint(
                "these are MIG slices, which cannot work together: ask for a whole GPU from `llmjob gpus`, or a smaller quantisation",
            )),
            Err(refusal) => Err(self.suggest_nodes(refusal, set, memory, terms)),
            Ok(gpus) => Ok(gpus),
        }
    }

    fn warn_of_fewer_slots(&self, candidate: &Candidate) {
        if let Some(sizing) = candidate.sizing()
            && let Some(most) = sizing.fixed_parallel()
            && Some(most) < sizing.parallel
        {
            let requests = counted(most, "request");
            self.warn(format!(
                "{} gives {} at most {requests} at once; more --replicas give more",
                sizing.engine.title(),
                sizing.name
            ));
        }
    }

    fn fill_whole_node(&self, group: &mut ModelGroup, terms: &PoolTerms) {
        let offer = &terms.offer;
        let per_node = offer
            .node_gpus
            .and_then(|count| count.checked_div(group.gpus.count))
            .unwrap_or(1);
        if offer.whole_node && per_node > 1 {
            self.note(format!(
                "a job gets a whole node here, so {per_node} replicas will fill it (--replicas)"
            ));
            group.replicas = per_node.into();
        }
    }
}

/// A model as it would run on `gpus` GPUs, with all of their memory.
pub(super) fn member(candidate: &Candidate, fit: Option<Fit>, gpus: u32) -> Member {
    let copies = if candidate.needs_converting() {
        CONVERSION_FACTOR
    } else {
        1
    };
    Member {
        shape: candidate.shape().cloned(),
        version: candidate.version,
        revision: candidate.revision.clone(),
        keeps_safetensors: candidate.keeps_safetensors,
        engine: candidate.engine,
        program: candidate.program.clone(),
        share: 1.0,
        host_memory: candidate
            .sizing()
            .zip(fit)
            .map_or(0, |(sizing, fit)| sizing.host_memory(fit, gpus)),
        download: candidate
            .shape()
            .map(|shape| shape.weights.saturating_mul(copies)),
        ..Member::default()
    }
}

pub(super) fn describe(candidate: &Candidate, fit: Fit) -> String {
    let Fit {
        context, estimate, ..
    } = fit;
    let name = &candidate.model.name;
    let has_slots = |sizing: Sizing| sizing.concurrency() != Concurrency::Pooled;
    match fit
        .parallel
        .filter(|_| candidate.sizing().is_some_and(has_slots))
    {
        Some(slots) => format!("{name}: with {}, it takes {estimate}", fit.describe(slots)),
        None if candidate.options.resources.nodes() > 1 => {
            format!("{name}: on each node, one request of {context} tokens takes {estimate}")
        }
        None => format!(
            "{name}: its requests share one cache, and one of {context} tokens takes {estimate}"
        ),
    }
}

/// Each model gets the least that it needs, and an equal part of what is left.
fn shares(least: &[Option<u64>], room: Option<u64>) -> Vec<f64> {
    let count = least.len() as f64;
    let Some(least) = least.iter().copied().collect::<Option<Vec<_>>>() else {
        return vec![1.0 / count; least.len()];
    };
    let needed: f64 = least.iter().map(|bytes| *bytes as f64).sum();
    let room = needed.max(room.unwrap_or(0) as f64).max(1.0);
    least
        .iter()
        .map(|bytes| (*bytes as f64 + (room - needed) / count) / room)
        .collect()
}
