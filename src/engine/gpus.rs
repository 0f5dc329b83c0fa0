//! The GPUs that this process may use, and the variables that give some of them to an engine.

use serde::{Deserialize, Serialize};

use super::driver::{Driver, Reading};
use crate::link::messages::Gpu;
use crate::os;
use crate::spec::Vendor;
use crate::supervisor::status::GpuUsage;

/// Slurm sets several of these at once. An engine that sees another vendor's, or is filtered twice, finds no GPU.
pub(crate) const SELECTORS: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Inventory {
    pub vendor: Option<Vendor>,
    pub devices: Vec<Device>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Device {
    /// Opaque: a number, `GPU-...` or `MIG-...`.
    pub id: String,
    /// `None` if the driver does not describe it.
    pub gpu: Option<Gpu>,
    pub free: Option<u64>,
    identity: Option<String>,
}

impl Device {
    pub fn is_mostly_free(&self) -> Option<bool> {
        Some(self.free? >= self.gpu.as_ref()?.memory? / 2)
    }
}

impl Inventory {
    /// The GPUs that are `named`, else those that a scheduler has named, else all.
    pub fn take(driver: &Driver, named: &[String]) -> Self {
        Self::select(driver, named, os::var)
    }

    pub(super) fn select(driver: &Driver, named: &[String], var: impl Fn(&str) -> Option<String>) -> Self {
        Self::among(driver.vendor(), &driver.read(), named, var)
    }

    fn among(
        vendor: Option<Vendor>,
        listed: &[Reading],
        named: &[String],
        var: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let given = var(selector(vendor)).or_else(|| SELECTORS.into_iter().find_map(&var));
        let ids: Vec<String> = match given {
            _ if !named.is_empty() => named.into(),
            Some(ids) => ids.split(',').take_while(|id| !["-1", "NoDevFiles"].contains(id)).map(Into::into).collect(),
            None => (0..listed.len()).map(|index| index.to_string()).collect(),
        };
        // Under device cgroups the driver lists only the job's GPUs, whatever their numbers on the node.
        let renumbered =
            ids.len() == listed.len() && ids.iter().any(|id| id.parse().is_ok_and(|n: usize| n >= listed.len()));
        let device = |(position, id): (usize, String)| {
            let found = match id.parse::<usize>() {
                Ok(index) => listed.get(if renumbered { position } else { index }),
                Err(_) => listed.iter().find(|gpu| gpu.uuid.starts_with(&id)),
            };
            let id = if renumbered { position.to_string() } else { id };
            let usage = found.map(|found| &found.usage);
            let gpu = usage.zip(vendor).map(|(usage, vendor)| Gpu {
                vendor,
                name: usage.name.clone(),
                memory: usage.memory_total,
            });
            let free = usage.and_then(|usage| usage.memory_total?.checked_sub(usage.memory_used?));
            Device { id, gpu, free, identity: found.map(Reading::identity) }
        };
        Self { vendor, devices: ids.into_iter().enumerate().map(device).collect() }
    }

    pub fn at<'a>(&'a self, positions: &'a [usize]) -> impl Iterator<Item = &'a Device> {
        positions.iter().filter_map(|position| self.devices.get(*position))
    }

    /// Of fresh `readings`, those of the GPUs at `positions`. `ours` are this job's processes, if the driver knows them.
    pub fn usage(&self, readings: &[Reading], positions: &[usize], ours: &[u32]) -> Vec<GpuUsage> {
        let usage = |(index, device): (u32, &Device)| {
            let reading = readings.iter().find(|reading| Some(reading.identity()) == device.identity)?;
            let processes = reading.processes.as_ref().filter(|_| !ours.is_empty());
            let memory_ours =
                processes.map(|all| all.iter().filter(|(pid, _)| ours.contains(pid)).map(|(_, bytes)| bytes).sum());
            Some(GpuUsage { index, memory_ours, ..reading.usage.clone() })
        };
        (0..).zip(self.at(positions)).filter_map(usage).collect()
    }

    /// The variables that show an engine only the GPUs at `positions`. All of [`SELECTORS`] must be unset first.
    pub fn variables(&self, positions: &[usize]) -> Vec<(String, String)> {
        let ids: Vec<_> = self.at(positions).map(|device| device.id.as_str()).collect();
        if ids.is_empty() && !positions.is_empty() {
            // Nothing here can list the GPUs, but the engine may yet find them.
            return Vec::new();
        }
        let ids = if ids.is_empty() { "-1".into() } else { ids.join(",") };
        // Numbers follow the order of nvidia-smi and of Slurm, not CUDA's own "fastest first".
        vec![(selector(self.vendor).into(), ids), ("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into())]
    }
}

fn selector(vendor: Option<Vendor>) -> &'static str {
    SELECTORS[usize::from(vendor == Some(Vendor::Amd))]
}

/// What a name such as `a100`, `nvidia_h100_80gb` or `A100_NVLINK_80GB` tells of a GPU.
/// Where a model comes in several sizes and the name gives none, the memory is the largest, so that nothing which
/// might fit is refused.
pub(crate) fn by_name(name: &str) -> Option<Gpu> {
    const KNOWN: [(&str, u64); 30] = [
        ("p100", 16),
        ("v100", 32),
        ("t4", 16),
        ("a2", 16),
        ("a10", 24),
        ("a10g", 24),
        ("a16", 16),
        ("a30", 24),
        ("a40", 48),
        ("a100", 80),
        ("l4", 24),
        ("l40", 48),
        ("l40s", 48),
        ("h100", 94),
        ("h200", 141),
        ("gh200", 144),
        ("b200", 180),
        ("a4000", 16),
        ("a5000", 24),
        ("a6000", 48),
        ("rtx3090", 24),
        ("rtx4090", 24),
        ("mi50", 32),
        ("mi100", 32),
        ("mi210", 64),
        ("mi250", 64),
        ("mi250x", 64),
        ("mi300a", 128),
        ("mi300x", 192),
        ("mi325x", 256),
    ];
    let lower = name.to_ascii_lowercase();
    let words: Vec<_> = lower.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    let (model, largest) = KNOWN.into_iter().find(|(model, _)| words.contains(model))?;
    let stated = words.iter().rev().find_map(|word| word.strip_suffix("gb")?.parse::<u16>().ok().map(u64::from));
    let vendor = if model.starts_with("mi") { Vendor::Amd } else { Vendor::Nvidia };
    Some(Gpu { vendor, name: name.into(), memory: Some(stated.unwrap_or(largest) << 30) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selection(vendor: Vendor, listed: usize, ids: &str, positions: &[usize]) -> (Vec<String>, (String, String)) {
        let gpu = |n| Reading {
            uuid: format!("GPU-{n}f"),
            usage: GpuUsage { name: format!("#{n}"), ..GpuUsage::default() },
            processes: None,
        };
        let inventory =
            Inventory::among(Some(vendor), &(0..listed).map(gpu).collect::<Vec<_>>(), &[], |_| Some(ids.into()));
        let names = inventory.devices.iter().filter_map(|device| Some(device.gpu.clone()?.name)).collect();
        (names, inventory.variables(positions).remove(0))
    }

    #[test]
    fn only_the_present_vendors_variable_is_set() {
        let (names, variable) = selection(Vendor::Amd, 4, "2,3", &[1]);
        assert_eq!((names, variable), (vec!["#2".into(), "#3".into()], ("ROCR_VISIBLE_DEVICES".into(), "3".into())));
    }

    #[test]
    fn ids_are_opaque() {
        let (names, variable) = selection(Vendor::Nvidia, 2, "GPU-1f,MIG-abc", &[0, 1]);
        assert_eq!((names, variable), (vec!["#1".into()], ("CUDA_VISIBLE_DEVICES".into(), "GPU-1f,MIG-abc".into())));
    }

    #[test]
    fn a_driver_that_lists_only_the_jobs_gpus_numbers_them_from_zero() {
        assert_eq!(selection(Vendor::Nvidia, 2, "2,3", &[1]).1.1, "1");
    }

    #[test]
    fn a_name_gives_the_vendor_and_the_memory() {
        let facts = |name| by_name(name).map(|gpu| (gpu.vendor, gpu.memory.unwrap() >> 30));
        assert_eq!(facts("A100_NVLINK_40GB"), Some((Vendor::Nvidia, 40)));
        assert_eq!(facts("a100_80gb_1g.10gb"), Some((Vendor::Nvidia, 10)));
        assert_eq!(facts("mi210"), Some((Vendor::Amd, 64)));
        assert_eq!(facts("a1000"), None);
    }

    #[test]
    fn a_name_withstands_damage() {
        crate::testing::withstands_damage(&["NVIDIA A100-SXM4-80GB", "a100_1g.10gb", "AMD_Instinct_MI210"], by_name);
    }
}
