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
}

/// What one job asks for. `None` is left to the site.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Resources {
    pub gpus: Gpus,
    pub cpus: Option<u32>,
    pub mem: Option<Size>,
    pub disk: Option<Size>,
}

/// What an hour costs, in the site's own units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tariff {
    pub per_node: f64,
    pub per_cpu: f64,
    pub per_gibibyte: f64,
    pub per_gpu: f64,
}

impl Tariff {
    pub fn flat(multiplier: f64) -> Self {
        Self {
            per_node: multiplier,
            ..Self::default()
        }
    }

    /// For a job of one node.
    pub fn rate(&self, resources: &Resources) -> f64 {
        self.rate_across(1, resources)
    }

    /// `resources` are those of all the nodes together.
    pub fn rate_across(
        &self,
        nodes: u32,
        Resources {
            gpus, cpus, mem, ..
        }: &Resources,
    ) -> f64 {
        let gibibytes = mem.map_or(0.0, |mem| mem.0 as f64 / GIB as f64);
        self.per_node * f64::from(nodes)
            + self.per_cpu * f64::from(cpus.unwrap_or(1))
            + self.per_gibibyte * gibibytes
            + self.per_gpu * f64::from(gpus.count)
    }
}
