//! Asking a GPU's driver what it has and how it is used. What cannot be read is `None`, never 0.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::enums::device::UsedGpuMemory;
use rustix::fs::Access;
use rustix::io::Errno;

use crate::os::files;
use crate::types::status::GpuUsage;
use crate::types::units::MIB;
use crate::types::{Compatibility, Vendor};

const AMD_DEVICE: &str = "/dev/kfd";
const NVML_LIBRARY: &str = "libnvidia-ml.so.1";
const AMD_PCI_ID: &str = "0x1002";
/// The first version of the amdgpu module that came with each ROCm. A later ROCm counts as the last one here.
const ROCM_MODULES: [((u32, u32), u32); 3] = [((6, 14), 7), ((6, 3), 6), ((0, 0), 5)];

pub(crate) enum Driver {
    Nvml(Box<Nvml>),
    /// For drivers that lack the NVML calls that we use.
    NvidiaSmi,
    /// The amdgpu driver's files, under this root.
    Amd(PathBuf),
    Apple,
    None,
}

/// One GPU that this process can reach.
#[derive(Clone, Debug, Default)]
pub(crate) struct GpuReading {
    pub uuid: String,
    pub usage: GpuUsage,
    /// The memory of each process that uses it.
    pub processes: Option<Vec<(u32, u64)>>,
}

impl GpuReading {
    /// Tells it from the node's other GPUs. Not every AMD GPU has a UUID.
    pub fn identity(&self) -> String {
        format!("{} {:?}", self.uuid, self.usage.node_index)
    }
}

impl Driver {
    pub fn find() -> Self {
        Self::find_in(NVML_LIBRARY.as_ref(), "/".as_ref())
    }

    pub(super) fn find_in(nvml_library: &OsStr, root: &Path) -> Self {
        let nvml = Nvml::builder().lib_path(nvml_library).init().ok();
        let current = nvml.filter(|nvml| {
            nvml.device_by_index(0)
                .and_then(|gpu| gpu.memory_info())
                .is_ok()
        });
        let apple = cfg!(all(target_os = "macos", target_arch = "aarch64")).then_some(Self::Apple);
        let mut drivers = current
            .map(|nvml| Self::Nvml(nvml.into()))
            .into_iter()
            .chain([Self::NvidiaSmi, Self::Amd(root.into())])
            .chain(apple);
        drivers
            .find(|driver| !driver.read().is_empty())
            .unwrap_or(Self::None)
    }

    pub fn vendor(&self) -> Option<Vendor> {
        match self {
            Self::Nvml(_) | Self::NvidiaSmi => Some(Vendor::Nvidia),
            Self::Amd(_) => Some(Vendor::Amd),
            Self::Apple => Some(Vendor::Apple),
            Self::None => None,
        }
    }

    /// Of the oldest GPU that it drives.
    pub fn compatibility(&self) -> Compatibility {
        let major = |version: &str| version.trim().split('.').next()?.parse().ok();
        match self {
            Self::Nvml(nvml) => {
                let capability = |index| {
                    let capability = nvml
                        .device_by_index(index)
                        .ok()?
                        .cuda_compute_capability()
                        .ok()?;
                    Some((
                        capability.major.try_into().ok()?,
                        capability.minor.try_into().ok()?,
                    ))
                };
                Compatibility {
                    driver: nvml.sys_driver_version().ok().as_deref().and_then(major),
                    capability: (0..nvml.device_count().unwrap_or(0))
                        .filter_map(capability)
                        .min(),
                    gfx: None,
                }
            }
            Self::NvidiaSmi => {
                let capability = |line: &str| {
                    let (major, minor) = line.split_once('.')?;
                    Some((major.parse().ok()?, minor.parse().ok()?))
                };
                Compatibility {
                    driver: ask_nvidia_smi("driver_version").lines().find_map(major),
                    capability: ask_nvidia_smi("compute_cap")
                        .lines()
                        .filter_map(capability)
                        .min(),
                    gfx: None,
                }
            }
            Self::Amd(root) => amd_compatibility(root),
            Self::Apple | Self::None => Compatibility::default(),
        }
    }

    /// In the order by which an engine numbers them.
    pub fn read(&self) -> Vec<GpuReading> {
        match self {
            Self::Nvml(nvml) => (0..nvml.device_count().unwrap_or(0))
                .filter_map(|index| from_nvml(&nvml.device_by_index(index).ok()?))
                .collect(),
            Self::NvidiaSmi => from_nvidia_smi(),
            Self::Amd(root) => from_sysfs(root),
            Self::Apple => vec![GpuReading {
                usage: GpuUsage {
                    name: "Apple GPU".into(),
                    ..GpuUsage::default()
                },
                ..GpuReading::default()
            }],
            Self::None => Vec::new(),
        }
    }
}

fn from_nvml(gpu: &nvml_wrapper::Device) -> Option<GpuReading> {
    let memory = gpu.memory_info().ok();
    let used = |process: nvml_wrapper::struct_wrappers::device::ProcessInfo| match process
        .used_gpu_memory
    {
        UsedGpuMemory::Used(bytes) => Some((process.pid, bytes)),
        UsedGpuMemory::Unavailable => None,
    };
    let usage = GpuUsage {
        name: gpu.name().ok()?,
        index: 0,
        // The number of its device file, which Slurm goes by and a cgroup does not change.
        #[cfg(target_os = "linux")]
        node_index: gpu.minor_number().ok(),
        #[cfg(not(target_os = "linux"))]
        node_index: None,
        utilisation: gpu.utilization_rates().ok().map(|rates| rates.gpu.into()),
        memory_used: memory.as_ref().map(|memory| memory.used),
        memory_total: memory.map(|memory| memory.total),
        memory_ours: None,
        power: gpu
            .power_usage()
            .ok()
            .map(|milliwatts| f64::from(milliwatts) / 1e3),
        temperature: gpu.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
    };
    let processes = gpu
        .running_compute_processes()
        .ok()
        .and_then(|processes| processes.into_iter().map(used).collect());
    Some(GpuReading {
        uuid: gpu.uuid().ok()?,
        usage,
        processes,
    })
}

/// A line for each GPU; or nothing, if it fails or does not know a field.
fn ask_nvidia_smi(fields: &str) -> String {
    let mut command = std::process::Command::new("nvidia-smi");
    command
        .arg(format!("--query-gpu={fields}"))
        .arg("--format=csv,noheader,nounits");
    let output = command
        .output()
        .ok()
        .filter(|output| output.status.success());
    String::from_utf8_lossy(&output.map(|output| output.stdout).unwrap_or_default()).into_owned()
}

fn from_nvidia_smi() -> Vec<GpuReading> {
    let listing = ask_nvidia_smi(
        "uuid,memory.total,memory.used,utilization.gpu,power.draw,temperature.gpu,name",
    );
    let reading = |line: &str| {
        let [uuid, total, used, utilisation, power, temperature, name] =
            line.splitn(7, ", ").collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let bytes = |mebibytes: &str| mebibytes.parse::<u64>().ok()?.checked_mul(MIB);
        let usage = GpuUsage {
            name: name.into(),
            utilisation: utilisation.parse().ok(),
            memory_used: bytes(used),
            memory_total: bytes(total),
            power: power.parse().ok(),
            temperature: temperature.parse().ok(),
            ..GpuUsage::default()
        };
        Some(GpuReading {
            uuid: uuid.into(),
            usage,
            processes: None,
        })
    };
    listing.lines().filter_map(reading).collect()
}

/// The module that comes with the kernel itself has no version.
fn amd_compatibility(root: &Path) -> Compatibility {
    let read = |path: PathBuf| std::fs::read_to_string(path).unwrap_or_default();
    let version = read(root.join("sys/module/amdgpu/version"));
    let mut numbers = version.trim().split('.').map(|number| number.parse().ok());
    let module = numbers.next().flatten().zip(numbers.next().flatten());
    let rocm = ROCM_MODULES
        .into_iter()
        .find(|(first, _)| Some(*first) <= module);
    // A CPU is a node too, with a version of 0.
    let gfx_of = |node: PathBuf| {
        let properties = read(node.join("properties"));
        let version = properties
            .lines()
            .find_map(|line| line.strip_prefix("gfx_target_version "))?;
        version.parse().ok().filter(|version| *version > 0)
    };
    let nodes = files::entries(&root.join("sys/class/kfd/kfd/topology/nodes"));
    Compatibility {
        driver: rocm.map(|(_, rocm)| rocm),
        capability: None,
        gfx: nodes.into_iter().filter_map(gfx_of).min(),
    }
}

/// The group that a process must be in to use AMD's GPUs here, if this one cannot use them.
pub(crate) fn missing_amd_group() -> Option<u32> {
    let is_closed = rustix::fs::access(AMD_DEVICE, Access::WRITE_OK) == Err(Errno::ACCESS);
    Some(
        std::fs::metadata(AMD_DEVICE)
            .ok()
            .filter(|_| is_closed)?
            .gid(),
    )
}

/// sysfs shows every GPU of the node. ROCm counts only those whose render node it may open, and needs `/dev/kfd`.
fn from_sysfs(root: &Path) -> Vec<GpuReading> {
    let text = |path: PathBuf| Some(std::fs::read_to_string(path).ok()?.trim().to_owned());
    let is_amd = |node: &PathBuf| {
        files::name(node).starts_with("renderD")
            && text(node.join("device/vendor")).as_deref() == Some(AMD_PCI_ID)
    };
    let nodes = files::entries(&root.join("sys/class/drm"))
        .into_iter()
        .filter(is_amd)
        .filter(|_| root.join("dev/kfd").exists());
    let reading = |(index, node): (u32, PathBuf)| {
        std::fs::File::open(root.join("dev/dri").join(files::name(&node))).ok()?;
        let (device, sensors) = (
            node.join("device"),
            files::entries(&node.join("device/hwmon")),
        );
        let number = |name: &str| text(device.join(name))?.parse::<u64>().ok();
        let sensor = |names: [&str; 2]| {
            names
                .iter()
                .find_map(|name| text(sensors.first()?.join(name))?.parse::<f64>().ok())
        };
        let usage = GpuUsage {
            name: text(device.join("product_name"))
                .filter(|name| !name.is_empty())
                .unwrap_or("AMD GPU".into()),
            node_index: Some(index),
            utilisation: number("gpu_busy_percent").map(|percent| percent as f64),
            memory_used: number("mem_info_vram_used"),
            memory_total: number("mem_info_vram_total"),
            power: sensor(["power1_average", "power1_input"]).map(|microwatts| microwatts / 1e6),
            temperature: sensor(["temp1_input", "temp2_input"])
                .map(|millidegrees| millidegrees / 1e3),
            ..GpuUsage::default()
        };
        Some(GpuReading {
            uuid: format!("GPU-{}", text(device.join("unique_id")).unwrap_or_default()),
            usage,
            processes: None,
        })
    };
    (0..).zip(nodes).filter_map(reading).collect()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::gpu::Inventory;

    /// What a job reports when the scheduler names `ids`, and process 100 is its own.
    fn reported(driver: &Driver, ids: &str) -> Vec<GpuUsage> {
        Inventory::select(driver, &[], |_| Some(ids.into())).usage(&driver.read(), &[0, 1], &[100])
    }

    fn nvml(folder: &Path, first: u32, count: u32) -> Driver {
        let library = folder.join(format!("nvml-{first}.so"));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand_in/nvml.c");
        let mut cc = std::process::Command::new("cc");
        cc.args([
            "-shared",
            "-fPIC",
            &format!("-DFIRST={first}"),
            &format!("-DCOUNT={count}"),
            source,
            "-o",
        ])
        .arg(&library);
        assert!(cc.status().unwrap().success());
        Driver::find_in(library.as_os_str(), folder)
    }

    #[test]
    fn nvml_reports_the_jobs_two_gpus_whether_it_lists_all_four_or_only_those() {
        let folder = tempfile::tempdir().unwrap();
        let all = nvml(folder.path(), 0, 4);
        let confined = nvml(folder.path(), 2, 2);
        let expected = [2, 3].map(|n| GpuUsage {
            name: format!("Stub {n}"),
            index: n - 2,
            node_index: Some(n),
            utilisation: Some(f64::from(n * 10)),
            memory_used: Some(u64::from(n) << 30),
            memory_total: Some(80 << 30),
            memory_ours: Some(u64::from(n) << 20),
            power: Some(250.5),
            temperature: None,
        });
        for (driver, ids) in [
            (&all, "2,3"),
            (&all, "GPU-2,GPU-3"),
            (&confined, "0,1"),
            (&confined, "2,3"),
        ] {
            assert_eq!(reported(driver, ids), expected, "{ids}");
        }
    }

    /// The files and units are those of the kernel's amdgpu documentation.
    #[test]
    fn sysfs_reports_the_jobs_two_gpus_whether_it_may_open_all_four_or_only_those() {
        let root = tempfile::tempdir().unwrap();
        let put = |path: String, text: String| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| std::fs::write(path, text + "\n"))
                .unwrap();
        };
        put("dev/kfd".into(), String::new());
        put(
            "sys/class/drm/renderD128/device/vendor".into(),
            "0x1a03".into(),
        );
        for n in 0..4 {
            put(format!("dev/dri/renderD{}", 129 + n), String::new());
            let numbers = [
                ("gpu_busy_percent", n * 10),
                ("hwmon/hwmon3/power1_average", 42_000_000),
                ("hwmon/hwmon3/temp1_input", 35_500),
            ];
            for (name, text) in numbers
                .map(|(name, number)| (name, number.to_string()))
                .into_iter()
                .chain([("vendor", AMD_PCI_ID.into())])
            {
                put(
                    format!("sys/class/drm/renderD{}/device/{name}", 129 + n),
                    text,
                );
            }
        }
        let expected = [2, 3].map(|n| GpuUsage {
            name: "AMD GPU".into(),
            index: n - 2,
            node_index: Some(n),
            utilisation: Some(f64::from(n * 10)),
            power: Some(42.0),
            temperature: Some(35.5),
            ..GpuUsage::default()
        });
        let driver = Driver::Amd(root.path().into());
        assert_eq!(driver.compatibility(), Compatibility::default());
        for (node, gfx) in [(0, 0), (1, 90_010)] {
            put(
                format!("sys/class/kfd/kfd/topology/nodes/{node}/properties"),
                format!("simd_count 0\ngfx_target_version {gfx}"),
            );
        }
        for (module, rocm) in [("6.2.4", 5), ("6.8.5", 6), ("6.12.12", 6), ("6.14.14", 7)] {
            put("sys/module/amdgpu/version".into(), module.into());
            let found = driver.compatibility();
            assert_eq!(
                (found.driver, found.gfx_name()),
                (Some(rocm), Some("gfx90a".into()))
            );
        }
        assert_eq!(reported(&driver, "2,3"), expected);
        for hidden in [129, 130] {
            std::fs::remove_file(root.path().join(format!("dev/dri/renderD{hidden}"))).unwrap();
        }
        assert_eq!(reported(&driver, "0,1"), expected);
    }
}
