//! The terms on which a target runs the endpoint's jobs: its offer, the GPU that they can expect, and their time.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Planning;
use crate::engine::install::Hardware;
use crate::error::{Error, Kind, Result};
use crate::gpu::{self, Device};
use crate::provision::{Provisioner, Site};
use crate::scheduler::{Needs, Offer, StoreAccess};
use crate::supervisor::layout::{Layout, Pool};
use crate::supervisor::planner::Policy;
use crate::supervisor::target_cache::TargetCache;
use crate::types::options::ResourceOptions;
use crate::types::units::{GIB, Size, Span};
use crate::types::{Cuda, Tariff, Vendor, closing_time};

pub(super) struct PoolTerms {
    pub offer: Offer,
    /// On a plain machine: its GPUs, best first.
    pub devices: Option<Vec<Device>>,
    vendor: Option<Vendor>,
    cuda: Cuda,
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
                cuda: self.cuda,
            }
        } else {
            Hardware::default()
        }
    }
}

/// The key under which the GPU that such a job gets is remembered.
fn gpu_key(offer: &Offer) -> String {
    format!(
        "{}/{}",
        offer.partition.as_deref().unwrap_or_default(),
        offer.gpu_name.as_deref().unwrap_or_default()
    )
}

impl Planning<'_> {
    /// An endpoint that has a `pool` already stays in its partition.
    pub(super) async fn offer(&self, pool: Option<&Pool>) -> Result<Offer> {
        let asked = self
            .desired
            .models
            .values()
            .filter_map(|model| self.desired.options_of(model).resources.gpus);
        let needs = Needs {
            gpus: asked.max_by_key(|gpus| gpus.count),
            partition: pool.and_then(|pool| pool.partition.clone()),
            ..Needs::of(&self.desired.options)
        };
        match self.connection.scheduler.offer(&needs).await {
            // It has made this offer before.
            Err(error) if pool.is_some() && error.kind() == Kind::Failed => {
                Err(error.of_kind(Kind::Unanswered))
            }
            offer => offer,
        }
    }

    pub(super) async fn terms(
        &self,
        pool: Option<&Pool>,
        machine: Option<&Site>,
    ) -> Result<PoolTerms> {
        let mut offer = self.offer(pool).await?;
        if let Some(choice) = offer.choice.as_ref().filter(|_| pool.is_none()) {
            self.note(choice);
        }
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
        let usual_vendor = is_scheduled.then_some(Vendor::Nvidia);
        let cuda = gpu.as_ref().map(|gpu| gpu.cuda).unwrap_or_default();
        Ok(PoolTerms {
            cuda: Cuda {
                driver: self.site.gpu_driver.or(cuda.driver),
                ..cuda
            },
            vendor: self
                .site
                .gpu_vendor
                .or(gpu.as_ref().map(|gpu| gpu.vendor))
                .or(usual_vendor),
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
                .map(|store| store.target.site.store.to_string_lossy().into())
                .unwrap_or_default(),
        };
        Pool {
            features,
            partition: offer.partition.clone(),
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

    /// On a plain machine, where nothing keeps others off a GPU. Those at the `known` positions were ours already.
    pub(super) fn warn_of_busy_gpus(
        &self,
        layout: &Layout,
        known: &BTreeSet<usize>,
        terms: &PoolTerms,
    ) {
        let Some(pool) = layout.pools.get(&self.pool) else {
            return;
        };
        for id in layout
            .gpu_positions()
            .difference(known)
            .filter_map(|position| pool.gpu_ids.get(*position))
        {
            let device = terms
                .devices
                .iter()
                .flatten()
                .find(|device| device.id == *id);
            if let Some(device) = device.filter(|device| device.is_mostly_free() == Some(false)) {
                let free = Size(device.free.unwrap_or(0)).rounded();
                self.warn(format!(
                    "GPU {id} is in use, with only {free} free; --gpu-ids chooses another"
                ));
            }
        }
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
