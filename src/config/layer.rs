//! One source of options, such as a profile or the flags, and how it is laid over the earlier ones.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::engine::EngineOptions;
use crate::error::{Context, Result};
use crate::scheduler::SCHEDULERS;
use crate::types;
use crate::types::options::{
    Arity, EndpointOptions, Group, Key, LifetimeOptions, ModelSetting, Options, ResourceOptions,
    TargetOptions,
};

pub(super) const MODEL_OPTION: &str = "model-option";
pub(super) const ALSO_ON: &str = "also-on";
/// The groups of which a model can have its own values.
pub(super) const OF_MODELS: [Group; 2] = [EngineOptions::GROUP, ResourceOptions::GROUP];

/// Every option that llmjob has, in groups.
pub(crate) fn groups() -> Vec<Group> {
    let mut groups = vec![TargetOptions::GROUP, EndpointOptions::GROUP];
    groups.extend(OF_MODELS);
    groups.push(LifetimeOptions::GROUP);
    groups.extend(
        SCHEDULERS
            .iter()
            .filter_map(|scheduler| scheduler.options()),
    );
    groups
}

pub(crate) fn keys() -> impl Iterator<Item = &'static Key> {
    groups().into_iter().flat_map(|group| group.keys)
}

/// `_` and `-` are alike in a key.
fn find_key(name: &str, among: Vec<Group>, what: &str) -> Result<&'static Key> {
    let found = among
        .iter()
        .find_map(|group| group.find(&name.replace('_', "-")));
    found.ok_or_else(|| {
        types::unknown(
            what,
            name,
            among
                .iter()
                .flat_map(|group| group.keys)
                .map(|key| key.name),
        )
    })
}

/// The option that a model's setting is for, and its value.
pub(super) fn read_setting(setting: &ModelSetting) -> Result<(&'static Key, Value)> {
    let key = find_key(&setting.key, OF_MODELS.into(), "option of a model")?;
    let value = key.read(&setting.value.as_str().into());
    Ok((
        key,
        value.context(format!(
            "`{}.{}` has a wrong value",
            setting.model, setting.key
        ))?,
    ))
}

/// Checks a model's setting. A secret is looked up now, since the supervisor may not have our environment.
fn settled(mut setting: ModelSetting) -> Result<ModelSetting> {
    let (key, value) = read_setting(&setting)?;
    if key.is_secret
        && let Some(pair) = value[0].as_str()
    {
        setting.value = pair.into();
    }
    Ok(setting)
}

/// Each is `NAME=VALUE`.
fn sets_same_variable(pairs: &Value, pair: &str) -> bool {
    let name = pair.split('=').next();
    let mut pairs = pairs
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str);
    pairs.any(|other| other.split('=').next() == name)
}

/// Values that have been checked, in the order in which they were given. `null` turns an option off.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Layer {
    edits: Vec<(String, Value)>,
}

impl Layer {
    pub fn set(&mut self, name: &str, value: &Value) -> Result<()> {
        let key = find_key(name, groups(), "key")?;
        let mut value = key
            .read(value)
            .context(format!("`{name}` has a wrong value"))?;
        if key.name == MODEL_OPTION
            && let Ok(settings) = Vec::<ModelSetting>::deserialize(&value)
        {
            value = json!(
                settings
                    .into_iter()
                    .map(settled)
                    .collect::<Result<Vec<_>>>()?
            );
        }
        self.edits.push((key.name.into(), value));
        Ok(())
    }

    /// Sets one model's own value of an option, as a profile's table gives it.
    pub fn set_for_model(&mut self, model: &str, name: &str, value: &Value) -> Result<()> {
        let key = find_key(name, OF_MODELS.into(), "option of a model")?;
        let texts = match key
            .read(value)
            .context(format!("`{name}` has a wrong value"))?
        {
            Value::Null => vec!["off".into()],
            Value::Array(items) => items,
            one => vec![one],
        };
        for text in texts {
            let value = text.as_str().map_or_else(|| text.to_string(), String::from);
            self.set(
                MODEL_OPTION,
                &json!(ModelSetting {
                    model: model.into(),
                    key: key.name.into(),
                    value
                }),
            )?;
        }
        Ok(())
    }

    pub(super) fn extend(&mut self, later: &Self) {
        self.edits.extend_from_slice(&later.edits);
    }

    pub fn is_empty(&self) -> bool {
        self.edits.is_empty()
    }

    pub(super) fn edits(&self) -> impl Iterator<Item = (&'static Key, &Value)> {
        self.edits
            .iter()
            .filter_map(|(name, value)| Some((keys().find(|key| key.name == name)?, value)))
    }

    /// The target or profile that it names.
    pub fn target(&self) -> Result<Option<String>> {
        Ok(self.alone().parse::<TargetOptions>()?.on)
    }

    pub fn has(&self, key: &str) -> bool {
        self.alone().value(key).is_some()
    }

    pub(super) fn touches(&self, key: &str) -> bool {
        self.edits.iter().any(|(name, _)| name == key)
    }

    /// The options that it would give by itself.
    pub fn alone(&self) -> Options {
        let mut options = Options::default();
        self.apply_to(&mut options);
        options
    }

    /// A value that this layer gives all models also beats what an earlier layer gave one of them.
    pub fn lay_over(&self, options: &mut Options) -> Result<()> {
        let is_replaced = |setting: &ModelSetting| {
            let Ok((key, _)) = read_setting(setting) else {
                return false;
            };
            let mut values = self.edits.iter().filter(|(name, _)| *name == setting.key);
            values.any(|(_, value)| {
                key.arity != Arity::Many
                    || value.is_null()
                    || (key.is_secret && sets_same_variable(value, &setting.value))
            })
        };
        let mut settings: Vec<ModelSetting> = options.get(MODEL_OPTION)?;
        settings.retain(|setting| !is_replaced(setting));
        options.remove(MODEL_OPTION);
        Self {
            edits: vec![(MODEL_OPTION.into(), json!(settings))],
        }
        .apply_to(options);
        self.apply_to(options);
        Ok(())
    }

    pub(super) fn apply_to(&self, options: &mut Options) {
        for (key, value) in self.edits() {
            options.apply(key, value.clone());
        }
    }
}
