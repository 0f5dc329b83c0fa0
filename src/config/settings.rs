//! An endpoint's options as structs: its own, its lifetime's, and each model's.

use std::collections::BTreeMap;

use super::layer::{OF_MODELS, read_setting};
use crate::engine::{Engine, EngineOptions};
use crate::error::Result;
use crate::types::options::{
    EndpointOptions, FromOptions, LifetimeOptions, ModelSetting, Options, ResourceOptions,
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub endpoint: EndpointOptions,
    pub lifetime: LifetimeOptions,
    /// For a model that has no option of its own.
    pub shared: ModelOptions,
    by_model: BTreeMap<String, ModelOptions>,
}

/// The endpoint's options, with one model's own laid over them.
#[derive(Clone, Debug, Default)]
pub(crate) struct ModelOptions {
    pub engine: EngineOptions,
    pub resources: ResourceOptions,
    /// Whether any of its `resources` is its own.
    pub has_own_resources: bool,
    pub has_own_replicas: bool,
}

impl FromOptions for Settings {
    fn from_options(options: &Options) -> Result<Self> {
        let endpoint: EndpointOptions = options.parse()?;
        let mut own_settings: BTreeMap<&String, Vec<&ModelSetting>> = BTreeMap::new();
        for setting in &endpoint.model_option {
            own_settings
                .entry(&setting.model)
                .or_default()
                .push(setting);
        }
        let mut by_model = BTreeMap::new();
        for (model, own) in own_settings {
            by_model.insert(model.clone(), ModelOptions::merged(options, &own)?);
        }
        Ok(Self {
            lifetime: options.parse()?,
            shared: ModelOptions::merged(options, &[])?,
            endpoint,
            by_model,
        })
    }
}

impl Settings {
    pub fn of_model(&self, name: &str) -> &ModelOptions {
        self.by_model.get(name).unwrap_or(&self.shared)
    }
}

impl ModelOptions {
    fn merged(shared: &Options, own: &[&ModelSetting]) -> Result<Self> {
        let own = own
            .iter()
            .copied()
            .map(read_setting)
            .collect::<Result<Vec<_>>>()?;
        let mut own_alone = Options::default();
        for (key, value) in &own {
            own_alone.apply(key, value.clone());
        }
        let mut all = shared.only(OF_MODELS.iter().flat_map(|group| group.keys));
        if let Some(engine) = own_alone.parse::<EngineOptions>()?.asked_engine() {
            forget_other_engines(&mut all, engine)?;
        }
        let has_own_resources = own
            .iter()
            .any(|(key, _)| ResourceOptions::GROUP.find(key.name).is_some());
        let has_own_replicas = own.iter().any(|(key, _)| key.name == "replicas");
        for (key, value) in own {
            all.apply(key, value);
        }

        let resources: ResourceOptions = all.parse()?;
        let mut engine: EngineOptions = all.parse()?;
        if resources.nodes() > 1 && engine.asked_engine().is_none() {
            let by_path = engine.engine_path.as_deref().map(Engine::at_path);
            engine.engine = by_path.or(Some(Engine::FOR_SEVERAL_NODES));
        }
        Ok(Self {
            engine,
            resources,
            has_own_resources,
            has_own_replicas,
        })
    }
}

/// Drops the options that were meant for an engine other than this one.
fn forget_other_engines(options: &mut Options, engine: Engine) -> Result<()> {
    let shared: EngineOptions = options.parse()?;
    let by_path = shared.engine_path.as_deref().map(Engine::at_path);
    if shared
        .asked_engine()
        .or(by_path)
        .is_some_and(|other| other != engine)
    {
        for key in ["engine", "command", "engine-path", "engine-arg"] {
            options.remove(key);
        }
    }

    Ok(())
}
