//! The GPUs that this process may use, and the variables that give some of them to an engine.

use serde::{Deserialize, Serialize};

use super::driver::{Driver, GpuReading};
use super::slurm_job;
use crate::os;
use crate::types::status::GpuUsage;
use crate::types::{Compatibility, Gpu, Vendor};

/// Slurm sets several of these at once. An engine that sees another vendor's, or is filtered twice, finds no GPU.
pub(crate) const SELECTORS: [&str; 4] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Inventory {
    pub vendor: Option<Vendor>,
    pub devices: Vec<Device>,
    /// Whether it has been told to use none, as opposed to finding none.
    pub is_withheld: bool,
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
        let own = selector(driver.vendor());
        Self::select(driver, named, |name| {
            if name != own {
                return os::var(name);
            }
            let is_unnamed =
                named.is_empty() && SELECTORS.into_iter().all(|name| os::var(name).is_none());
            let by_job =
                || (is_unnamed && driver.vendor().is_some()).then(slurm_job::granted_gpus)?;
            // To the driver, an empty list means none.
            std::env::var(name).ok().or_else(by_job)
        })
    }

    pub(super) fn select(
        driver: &Driver,
        named: &[String],
        var: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let mut inventory = Self::among(driver.vendor(), &driver.read(), named, var);
        let compatibility = driver.compatibility();
        for gpu in inventory
            .devices
            .iter_mut()
            .filter_map(|device| device.gpu.as_mut())
        {
            gpu.compatibility = compatibility;
        }
        inventory
    }

    fn among(
        vendor: Option<Vendor>,
        listed: &[GpuReading],
        named: &[String],
        var: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let given = var(selector(vendor)).or_else(|| SELECTORS.into_iter().find_map(&var));
        let is_withheld = named.is_empty() && matches!(given.as_deref(), Some("" | "-1"));
        let ids: Vec<String> = match given {
            _ if !named.is_empty() => named.into(),
            Some(ids) => ids
                .split(',')
                .take_while(|id| !["", "-1", "NoDevFiles"].contains(id))
                .map(Into::into)
                .collect(),
            None => (0..listed.len()).map(|index| index.to_string()).collect(),
        };
        // Under device cgroups the driver lists only the job's GPUs, whatever their numbers on the node.
        let renumbered = ids.len() == listed.len()
            && ids
                .iter()
                .any(|id| id.parse().is_ok_and(|n: usize| n >= listed.len()));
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
                compatibility: Compatibility::default(),
            });
            let free = usage.and_then(|usage| usage.memory_total?.checked_sub(usage.memory_used?));
            Device {
                id,
                gpu,
                free,
                identity: found.map(GpuReading::identity),
            }
        };
        Self {
            vendor,
            is_withheld,
            devices: ids.into_iter().enumerate().map(device).collect(),
        }
    }

    pub fn compatibility(&self) -> Compatibility {
        self.devices
            .iter()
            .find_map(|device| Some(device.gpu.as_ref()?.compatibility))
            .unwrap_or_default()
    }

    pub fn at<'a>(&'a self, positions: &'a [usize]) -> impl Iterator<Item = &'a Device> {
        positions
            .iter()
            .filter_map(|position| self.devices.get(*position))
    }

    /// Of fresh `readings`, those of the GPUs at `positions`. `ours` are this job's processes, if the driver knows them.
    pub fn usage(
        &self,
        readings: &[GpuReading],
        positions: &[usize],
        ours: &[u32],
    ) -> Vec<GpuUsage> {
        let usage = |position: &usize| {
            let device = self.devices.get(*position)?;
            let index = *position as u32;
            let reading = readings
                .iter()
                .find(|reading| Some(reading.identity()) == device.identity)?;
            let processes = reading.processes.as_ref().filter(|_| !ours.is_empty());
            let memory_ours = processes.map(|all| {
                all.iter()
                    .filter(|(pid, _)| ours.contains(pid))
                    .map(|(_, bytes)| bytes)
                    .sum()
            });
            Some(GpuUsage {
                index,
                memory_ours,
                ..reading.usage.clone()
            })
        };
        positions.iter().filter_map(usage).collect()
    }

    /// The variables that show an engine only the GPUs at `positions`. All of [`SELECTORS`] must be unset first.
    pub fn variables(&self, positions: &[usize]) -> Vec<(String, String)> {
        let ids: Vec<_> = self
            .at(positions)
            .map(|device| device.id.as_str())
            .collect();
        if ids.is_empty() && !positions.is_empty() && !self.is_withheld {
            // Nothing here can list the GPUs, but the engine may yet find them.
            return Vec::new();
        }
        let ids = if ids.is_empty() {
            "-1".into()
        } else {
            ids.join(",")
        };
        // Numbers follow the order of nvidia-smi and of Slurm, not CUDA's own "fastest first".
        vec![
            (selector(self.vendor).into(), ids),
            ("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into()),
        ]
    }
}

fn selector(vendor: Option<Vendor>) -> &'static str {
    SELECTORS[usize::from(vendor == Some(Vendor::Amd))]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selection(
        vendor: Vendor,
        listed: usize,
        ids: &str,
        positions: &[usize],
    ) -> (Vec<String>, (String, String)) {
        let gpu = |n| GpuReading {
            uuid: format!("GPU-{n}f"),
            usage: GpuUsage {
                name: format!("#{n}"),
                ..GpuUsage::default()
            },
            processes: None,
        };
        let inventory = Inventory::among(
            Some(vendor),
            &(0..listed).map(gpu).collect::<Vec<_>>(),
            &[],
            |_| Some(ids.into()),
        );
        let names = inventory
            .devices
            .iter()
            .filter_map(|device| Some(device.gpu.clone()?.name))
            .collect();
        (names, inventory.variables(positions).remove(0))
    }

    #[test]
    fn only_the_present_vendors_variable_is_set() {
        let (names, variable) = selection(Vendor::Amd, 4, "2,3", &[1]);
        assert_eq!(
            (names, variable),
            (
                vec!["#2".into(), "#3".into()],
                ("ROCR_VISIBLE_DEVICES".into(), "3".into())
            )
        );
    }

    #[test]
    fn ids_are_opaque() {
        let (names, variable) = selection(Vendor::Nvidia, 2, "GPU-1f,MIG-abc", &[0, 1]);
        assert_eq!(
            (names, variable),
            (
                vec!["#1".into()],
                ("CUDA_VISIBLE_DEVICES".into(), "GPU-1f,MIG-abc".into())
            )
        );
    }

    #[test]
    fn a_driver_that_lists_only_the_jobs_gpus_numbers_them_from_zero() {
        assert_eq!(selection(Vendor::Nvidia, 2, "2,3", &[1]).1.1, "1");
    }

    #[test]
    fn an_engine_is_shown_no_gpu_where_we_were_given_none() {
        for ids in ["", "-1"] {
            let (names, variable) = selection(Vendor::Nvidia, 2, ids, &[0]);
            assert_eq!((names.len(), variable.1.as_str()), (0, "-1"));
        }
    }
}
