//! The terms on which a target runs the endpoint's jobs: its offer, the GPU that they can expect, and their time.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Candidate, Placer};
use crate::engine::install::Hardware;
use crate::error::{Context, Error, Kind, Result};
use crate::gpu::{self, Device};
use crate::provision::{HostFacts, Provisioner};
use crate::registry::TargetCache;
use crate::registry::layout::{Layout, Pool, SPARE_MEMORY};
use crate::scheduler::{Needs, Offer, StoreAccess};
use crate::store::Estimate;
use crate::supervisor::planner::Policy;
use crate::types::options::ResourceOptions;
use crate::types::units::{GIB, Size, Span};
use crate::types::{Compatibility, Tariff, Vendor, closing_time};

pub(super) struct PoolTerms {
    pub offer: Offer,
    /// On a plain machine: its GPUs, best first.
    pub devices: Option<Vec<Device>>,
    vendor: Option<Vendor>,
    compatibility: Compatibility,
    /// Of each GPU.
    pub gpu_memory: Option<u64>,
    /// Whether that is more than a guess from a name.
    is_memory_certain: bool,
}

impl PoolTerms {
    /// Whose GPUs an engine gets that has this many.
    pub fn vendor_of(&self, gpus: u32) -> Option<Vendor> {
        self.vendor.filter(|_| gpus > 0)
    }

    /// Whether a model that asks for this gets any GPU.
    pub fn gives_gpus(&self, asked: &ResourceOptions) -> bool {
        match &asked.gpus {
            Some(gpus) => gpus.count > 0,
            None => self
                .devices
                .as_ref()
                .is_none_or(|devices| !devices.is_empty()),
        }
    }

    pub fn hardware_for(&self, asked: &ResourceOptions) -> Hardware {
        if self.gives_gpus(asked) {
            Hardware {
                vendor: self.vendor,
                compatibility: self.compatibility,
            }
        } else {
            Hardware::default()
        }
    }
}

/// `size` is given the least that a model can be served in, if that is known.
fn of_largest_group(
    candidates: &[Candidate],
    take_turns: bool,
    size: fn(Option<Estimate>) -> u64,
) -> u64 {
    let size_of = |one: &Candidate| size(one.sizing().map(|sizing| sizing.least()));
    let (apart, sharing): (Vec<_>, Vec<_>) = candidates
        .iter()
        .partition(|one| take_turns || one.options.has_own_resources);
    let together = sharing
        .into_iter()
        .map(size_of)
        .fold(0, u64::saturating_add);
    apart.into_iter().map(size_of).fold(together, u64::max)
}

/// The key under which the GPU that such a job gets is remembered.
fn gpu_key(offer: &Offer) -> String {
    format!(
        "{}/{}",
        offer.partition.as_deref().unwrap_or_default(),
        offer.gpu_name.as_deref().unwrap_or_default()
    )
}

impl Placer<'_> {
    /// As far as the options tell them.
    fn needs(&self) -> Needs {
        let asked: Vec<_> = self
            .desired
            .models
            .values()
            .map(|model| &self.options_of(model).resources)
            .collect();
        Needs {
            gpus: asked
                .iter()
                .filter_map(|one| one.gpus.clone())
                .max_by_key(|gpus| gpus.count),
            nodes: asked.iter().filter_map(|one| one.nodes).max(),
            cpus: asked.iter().filter_map(|one| one.cpus).max(),
            mem: asked.iter().filter_map(|one| one.mem).max(),
            ..Needs::of(self.desired.lifetime(), self.desired.shared_resources())
        }
    }

    /// The models' sizes decide which partitions and GPUs will do.
    pub(super) async fn first_offer(&self, candidates: &[Candidate]) -> Result<Offer> {
        let target = &self.pool_spec.target;
        let take_turns = self.desired.turn.is_some();
        let gpu_memory = of_largest_group(candidates, take_turns, |least| {
            least.map_or(0, Estimate::total)
        });
        let mem = of_largest_group(candidates, take_turns, |least| {
            least
                .map_or(0, |least| least.weights)
                .saturating_add(SPARE_MEMORY)
        });
        let needs = Needs {
            gpu_memory: Some(gpu_memory).filter(|bytes| *bytes > 0),
            usual_mem: Some(Size(mem.next_multiple_of(GIB))),
            form: TargetCache::load(self.home, target)?.form,
            ..self.needs()
        };
        let offer = self.connection.scheduler.offer(&needs).await?;
        if !self.is_dry_run {
            TargetCache::update(self.home, target, |cache| cache.form = offer.form.clone())?;
        }
        self.note_offer(&offer);
        Ok(offer)
    }

    fn note_offer(&self, offer: &Offer) {
        for note in &offer.notes {
            self.note(note);
        }
        for warning in &offer.warnings {
            self.warn(warning);
        }
        if let Some(time) = offer.quicker_time {
            let command = self
                .desired
                .command_line
                .with(&[("time", &Span(time).to_string())]);
            self.warn(format!(
                "the job must wait for a reservation to pass; this would start now: {command}"
            ));
        }
    }

    /// An endpoint that runs stays in its partition.
    pub(super) async fn offer_in(&self, layout: &Layout) -> Result<Offer> {
        let pool = layout
            .pools
            .get(&self.pool)
            .context("the endpoint has lost a pool")?;
        let needs = Needs {
            partition: pool.partition.clone(),
            form: pool.form.clone(),
            ..self.needs()
        };
        match self.connection.scheduler.offer(&needs).await {
            // It has made this offer before.
            Err(error) if error.kind() == Kind::Failed => Err(error.of_kind(Kind::Unanswered)),
            offer => offer,
        }
    }

    /// For an endpoint that is to be renewed from now on: its successors go where sites allow that, unless the user
    /// has named the partition.
    pub(super) async fn leave_trials(&self, layout: &mut Layout) -> Result<()> {
        let templates = layout
            .chains_in(self.pool)
            .map(|(_, template)| &template.resources);
        let Some(largest) = templates
            .max_by_key(|resources| resources.gpus.count)
            .cloned()
        else {
            return Ok(());
        };
        let Some(pool) = layout
            .pools
            .get_mut(&self.pool)
            .filter(|pool| pool.is_for_trials)
        else {
            return Ok(());
        };
        let needs = Needs {
            gpus: Some(largest.gpus),
            usual_mem: largest.mem,
            renews: true,
            form: pool.form.clone(),
            ..self.needs()
        };
        let offer = self.connection.scheduler.offer(&needs).await?;
        if gpu_key(&offer).rsplit('/').next() != pool.gpu_key.rsplit('/').next() {
            return Err(Error::new(
                "its partition is meant for short trials, and the others have other GPUs",
            )
            .with_hint("stop it, and serve it again with --for"));
        }
        self.note_offer(&offer);
        pool.gpu_key = gpu_key(&offer);
        pool.partition = offer.partition;
        pool.form = offer.form;
        pool.tariff = offer.tariff;
        pool.isolation = offer.isolation;
        pool.is_for_trials = false;
        Ok(())
    }

    pub(super) fn terms(&self, mut offer: Offer, machine: Option<&HostFacts>) -> Result<PoolTerms> {
        let is_scheduled = self.connection.features.is_scheduled;
        let mut devices = machine
            .filter(|_| !is_scheduled)
            .map(|machine| machine.gpus.devices.clone());
        let seen = match &mut devices {
            Some(devices) => {
                if self.site.gpu_ids.is_empty() {
                    devices.sort_by_key(|device| {
                        std::cmp::Reverse(device.free.map(|bytes| bytes / GIB))
                    });
                }
                offer.node_gpus = Some(devices.len() as u32);
                devices
                    .iter()
                    .filter_map(|device| device.gpu.clone())
                    .max_by_key(|gpu| gpu.memory)
            }
            None => TargetCache::load(self.home, &self.pool_spec.target)?
                .gpus
                .remove(&gpu_key(&offer)),
        };
        // From the profile, else from the machine itself or an earlier job's report, else from the GPU's name.
        let certain_memory = self
            .site
            .gpu_memory
            .map(|size| size.0)
            .or(seen.as_ref().and_then(|gpu| gpu.memory));
        let gpu = seen.or_else(|| gpu::by_name(offer.gpu_name.as_deref()?));
        let by_software = machine.and_then(|machine| machine.gpu_software);
        let usual_vendor =
            is_scheduled.then(|| offer.gpu_vendor.or(by_software).unwrap_or(Vendor::Nvidia));
        let compatibility = gpu
            .as_ref()
            .map(|gpu| gpu.compatibility)
            .unwrap_or_default();
        let vendor = self
            .site
            .gpu_vendor
            .or(gpu.as_ref().map(|gpu| gpu.vendor))
            .or(usual_vendor);
        let rocm_here = machine
            .and_then(|machine| machine.rocm_version)
            .filter(|_| vendor == Some(Vendor::Amd));
        Ok(PoolTerms {
            compatibility: Compatibility {
                driver: self.site.gpu_driver.or(compatibility.driver).or(rocm_here),
                ..compatibility
            },
            vendor,
            gpu_memory: certain_memory.or(gpu.and_then(|gpu| gpu.memory)),
            is_memory_certain: certain_memory.is_some(),
            offer,
            devices,
        })
    }

    pub(super) fn new_pool(&self, terms: &PoolTerms, store: Option<&Provisioner<'_>>) -> Pool {
        let offer = &terms.offer;
        let features = self.connection.features.clone();
        let store = match (&features.store, store) {
            (StoreAccess::InJob { path, .. }, _) => self.site.store.clone().unwrap_or(path.clone()),
            (_, store) => store
                .map(|store| store.target.host.store.to_string_lossy().into())
                .unwrap_or_default(),
        };
        Pool {
            features,
            partition: offer.partition.clone(),
            form: offer.form.clone(),
            is_for_trials: offer.is_for_trials,
            isolation: offer.isolation,
            store,
            tariff: offer.tariff.or(self
                .site
                .charge_in(offer.partition.as_deref())
                .map(Tariff::flat)),
            gpu_key: gpu_key(offer),
            gpu_ids: terms
                .devices
                .iter()
                .flatten()
                .map(|device| device.id.clone())
                .collect(),
            gpu_memory: terms.gpu_memory.filter(|_| terms.is_memory_certain),
        }
    }

    /// On a plain machine, nothing but this keeps an engine off a GPU that someone else's work depends on. Those at the
    /// `known` positions were ours already.
    pub(super) fn check_gpus_are_free(
        &self,
        layout: &Layout,
        known: &BTreeSet<usize>,
        terms: &PoolTerms,
    ) -> Result<()> {
        let (Some(pool), Some(devices)) = (layout.pools.get(&self.pool), &terms.devices) else {
            return Ok(());
        };
        let positions = layout.gpu_positions(self.pool);
        let wanted = Vec::from_iter(
            positions
                .difference(known)
                .filter_map(|position| pool.gpu_ids.get(*position)),
        );
        let busy = devices.iter().filter(|device| {
            wanted.contains(&&device.id) && device.is_mostly_free() == Some(false)
        });
        for device in busy {
            let free = Size(device.free.unwrap_or(0)).rounded();
            let problem = format!("GPU {} is in use, with only {free} free", device.id);
            if self.site.gpu_ids.is_empty() && !terms.offer.is_in_allocation {
                return Err(Error::new(problem).with_hint(
                    "wait until it is free; or, if you may share it, name the GPUs to use with --gpu-ids",
                ));
            }
            self.warn(problem);
        }
        Ok(())
    }

    pub(super) fn policy(&self, offer: &Offer) -> Result<Policy> {
        let lifetime = self.desired.lifetime();
        let walltime = self.walltime(offer)?;
        if lifetime.time.is_none() && self.is_dry_run {
            match walltime {
                Some(time) => self.note(format!("a job may last {} (--time)", Span(time))),
                None => self.note("there is no time limit (--time)"),
            }
        }
        Ok(Policy {
            walltime,
            renews: lifetime.keep_for.is_some(),
            keep_for: lifetime.keep_for.map(|span| span.0),
            idle: lifetime.idle.map(|span| span.0),
            queue_timeout: lifetime
                .queue_timeout
                .map(|span| span.0)
                .or(offer.queue_timeout),
            budget: lifetime.budget_in_gpu_seconds(),
            time_step: offer.time_step,
            poll_floor: self.site.poll(),
            spares_queries: self.connection.features.minds_queries,
            unscheduled_pools: self
                .connections
                .iter()
                .filter(|(_, connection)| !connection.features.is_scheduled)
                .map(|(pool, _)| pool)
                .collect(),
        })
    }

    pub(super) fn walltime(&self, offer: &Offer) -> Result<Option<Duration>> {
        let Some(walltime) = self
            .desired
            .lifetime()
            .time
            .map(|span| span.0)
            .or(offer.usual_time)
        else {
            return Ok(None);
        };
        if let Some(limit) = offer
            .longest_time
            .filter(|limit| walltime > *limit)
            .map(Span)
        {
            let asked = Span(walltime);
            return Err(match &offer.partition {
                Some(partition) => Error::new(format!("--time {asked} is beyond the limit of {limit} in {partition}"))
                    .with_hint(format!("`--time {limit} --for {asked}` keeps the endpoint that long across several jobs")),
                None => Error::new(format!("--time {asked} is more than the {limit} that the allocation has left"))
                    .with_hint("leave --time out"),
            });
        }
        if walltime <= closing_time(walltime) {
            return Err(Error::usage("the walltime leaves no time to serve")
                .with_hint("ask for more --time"));
        }
        Ok(Some(walltime))
    }
}
