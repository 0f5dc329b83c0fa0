//! What is remembered of each target between endpoints.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::Home;
use crate::error::Result;
use crate::os::files;
use crate::scheduler::Target;
use crate::types::Gpu;

const VERSION: u32 = 1;
const FILE: &str = "targets.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TargetCache {
    pub store: Option<String>,
    /// The GPU that the last job got, by partition and type.
    pub gpus: BTreeMap<String, Gpu>,
    /// The form of request that it last accepted.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub form: Value,
}

#[derive(Default, Serialize, Deserialize)]
struct TargetsFile {
    version: u32,
    targets: BTreeMap<String, TargetCache>,
}

fn read(home: &Home) -> Result<TargetsFile> {
    Ok(files::read_versioned(&home.state.join(FILE), VERSION)?.unwrap_or_default())
}

impl TargetCache {
    pub fn load(home: &Home, target: &Target) -> Result<Self> {
        Ok(read(home)?
            .targets
            .remove(&target.to_string())
            .unwrap_or_default())
    }

    pub fn update(home: &Home, target: &Target, change: impl FnOnce(&mut Self)) -> Result<()> {
        let mut document = TargetsFile {
            version: VERSION,
            ..read(home)?
        };
        let cache = document.targets.entry(target.to_string()).or_default();
        let before = cache.clone();
        change(cache);
        if *cache == before {
            return Ok(());
        }
        files::private_folder(&home.state)?;
        files::write_json(&home.state.join(FILE), &document, files::PRIVATE)
    }
}
