//! GPUs: what their names tell, what their drivers say, and which of them a process may use.

mod driver;
mod inventory;
mod names;
mod slurm_job;

pub(crate) use self::driver::{Driver, missing_amd_group};
pub(crate) use self::inventory::{Device, Inventory, SELECTORS};
pub(crate) use self::names::{by_name, is_slice};
use crate::os;
use crate::types::Vendor;

/// The vendor whose toolkit this machine has, if it has that of only one.
pub(crate) fn software() -> Option<Vendor> {
    let has = |variable, program, folder: &str| {
        os::var(variable).is_some()
            || os::which(program).is_some()
            || std::path::Path::new(folder).exists()
    };
    match (
        has("CUDA_HOME", "nvcc", "/usr/local/cuda"),
        has("ROCM_PATH", "hipcc", "/opt/rocm"),
    ) {
        (true, false) => Some(Vendor::Nvidia),
        (false, true) => Some(Vendor::Amd),
        _ => None,
    }
}

/// The first number of the ROCm that this machine has. On a login node, that hints at the nodes' driver.
pub(crate) fn rocm_version() -> Option<u32> {
    let root = os::var("ROCM_PATH").unwrap_or("/opt/rocm".into());
    let version = std::fs::read_to_string(format!("{root}/.info/version")).ok()?;
    version.split('.').next()?.parse().ok()
}
