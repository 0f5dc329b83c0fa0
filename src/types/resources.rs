//! GPUs, what a job asks for, and what that costs.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::units::{GIB, Gpus, Size};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Vendor {
    Nvidia,
    Amd,
    Apple,
}

impl FromStr for Vendor {
    type Err = serde_json::Error;

    fn from_str(name: &str) -> serde_json::Result<Self> {
        serde_json::from_value(name.into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gpu {
    pub vendor: Vendor,
    pub name: String,
    pub memory: Option<u64>,
    #[serde(
        default,
        rename = "cuda",
        skip_serializing_if = "Compatibility::is_unknown"
    )]
    pub compatibility: Compatibility,
}

/// What decides which builds run on a GPU, as far as it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Compatibility {
    /// The first number of NVIDIA's version, such as 580; or that of the ROCm which AMD's driver came with.
    pub driver: Option<u32>,
    pub capability: Option<(u32, u32)>,
    /// AMD's instruction set, as the kernel gives it: 90010 is gfx90a.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gfx: Option<u32>,
}

impl Compatibility {
    fn is_unknown(&self) -> bool {
        *self == Self::default()
    }

    pub fn gfx_name(self) -> Option<String> {
        let gfx = self.gfx?;
        Some(format!(
            "gfx{}{}{:x}",
            gfx / 10_000,
            gfx / 100 % 100,
            gfx % 100
        ))
    }
}

/// What one job asks for on each of its nodes. `None` is left to the site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Resources {
    pub nodes: u32,
    pub gpus: Gpus,
    pub cpus: Option<u32>,
    pub mem: Option<Size>,
    /// What its models cannot do without, should a site give less than `mem`.
    pub least_mem: Option<Size>,
    pub disk: Option<Size>,
}

impl Default for Resources {
    fn default() -> Self {
        Self {
            nodes: 1,
            gpus: Gpus::default(),
            cpus: None,
            mem: None,
            least_mem: None,
            disk: None,
        }
    }
}

/// What an hour costs, in the site's own units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tariff {
    pub per_node: f64,
    pub per_cpu: f64,
    pub per_gibibyte: f64,
    pub per_gpu: f64,
    /// Set if these are a scheduler's own weights, which give a whole number.
    #[serde(default)]
    pub billing: Option<Billing>,
}

/// Which parts of a job count towards its charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Billing {
    Sum,
    Largest,
    GpusAndLargestOther,
}

impl Tariff {
    pub fn flat(multiplier: f64) -> Self {
        Self {
            per_node: multiplier,
            ..Self::default()
        }
    }

    pub fn rate(&self, resources: &Resources) -> f64 {
        let nodes = resources.nodes;
        let mut totals = resources.clone();
        totals.gpus.count = totals.gpus.count.saturating_mul(nodes);
        totals.cpus = Some(totals.cpus.unwrap_or(1).saturating_mul(nodes));
        totals.mem = totals
            .mem
            .map(|mem| Size(mem.0.saturating_mul(nodes.into())));
        self.rate_across(nodes, &totals)
    }

    /// Takes the GPUs, CPUs and memory for those of all the nodes together.
    pub fn rate_across(
        &self,
        nodes: u32,
        Resources {
            gpus, cpus, mem, ..
        }: &Resources,
    ) -> f64 {
        let gibibytes = mem.map_or(0.0, |mem| mem.0 as f64 / GIB as f64);
        let of_gpus = self.per_gpu * f64::from(gpus.count);
        let others = [
            self.per_node * f64::from(nodes),
            self.per_cpu * f64::from(cpus.unwrap_or(1)),
            self.per_gibibyte * gibibytes,
        ];
        let sum = of_gpus + others.iter().sum::<f64>();
        let largest_other = others.into_iter().fold(0.0, f64::max);
        match self.billing {
            None => sum,
            Some(Billing::Sum) => sum.floor(),
            Some(Billing::Largest) => largest_other.max(of_gpus).floor(),
            Some(Billing::GpusAndLargestOther) => (largest_other + of_gpus).floor(),
        }
    }
}
