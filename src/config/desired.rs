//! An endpoint as its owner wants it. It is a value, and can change while the endpoint runs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::catalogue::Catalogue;
use super::command_line::{CommandLine, without_secrets};
use super::layer::{self, Layer};
use super::model::{Model, check_adapters};
use super::pool::PoolSpec;
use super::settings::{ModelOptions, Settings};
use crate::batch;
use crate::engine::Weights;
use crate::error::{Context, Error, Result};
use crate::os::files;
use crate::scheduler::{SCHEDULERS, Target};
use crate::store::upkeep::ModelUse;
use crate::types::options::{
    EndpointOptions, Key, LifetimeOptions, Options, Parsed, ResourceOptions, TargetOptions,
};
use crate::types::units::Span;
use crate::types::{self, ModelId, PoolId, Workload};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DesiredState {
    pub name: String,
    pub models: BTreeMap<ModelId, Model>,
    /// How many models it has ever had, and so the id of the next.
    pub models_ever: u32,
    pub pools: BTreeMap<PoolId, PoolSpec>,
    /// The options of the endpoint, its models and its lifetime.
    pub options: Parsed<Settings>,
    /// For each pool but the first: the options of its models, as its own profile has them.
    #[serde(default)]
    pub model_options_in: BTreeMap<PoolId, Parsed<Settings>>,
    #[serde(default)]
    pub command_line: CommandLine,
    #[serde(default)]
    pub supervision: Supervision,
    #[serde(default)]
    pub certificate: Option<CertificateFiles>,
    /// Set if the models take turns on the same GPUs: the one that is to be served now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<ModelId>,
    /// Set if the endpoint is for one batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload: Option<Workload>,
}

/// The user's own, as absolute paths.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CertificateFiles {
    pub chain: PathBuf,
    pub key: PathBuf,
}

/// Whether an endpoint's owner looks after its supervisor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Supervision {
    #[default]
    Attended,
    /// If its supervisor is killed, the next command starts another.
    Unattended,
    /// Its supervisor also runs a batch, so only that batch's command starts another.
    UnattendedBatch,
    /// Such a batch, whose data may not leave that machine.
    BatchInPlace,
}

impl Supervision {
    pub fn runs_batch(self) -> bool {
        matches!(self, Self::UnattendedBatch | Self::BatchInPlace)
    }
}

/// What they say is in the endpoint's name and in its models. A model that is added later gets no earlier one's adapter.
const SPENT_KEYS: [&str; 3] = ["name", "models", "lora"];

fn is_about_target(key: &Key) -> bool {
    let mut groups = SCHEDULERS
        .iter()
        .filter_map(|scheduler| scheduler.options())
        .chain([TargetOptions::GROUP]);
    groups.any(|group| group.find(key.name).is_some())
}

impl DesiredState {
    /// Has no models and no options.
    pub fn empty(name: String, target: Target) -> Self {
        Self {
            name,
            models: BTreeMap::new(),
            models_ever: 0,
            pools: [(
                PoolId(0),
                PoolSpec {
                    target,
                    options: Parsed::default(),
                },
            )]
            .into(),
            options: Parsed::default(),
            model_options_in: BTreeMap::new(),
            command_line: CommandLine::default(),
            supervision: Supervision::Attended,
            certificate: None,
            turn: None,
            workload: None,
        }
    }

    /// Divides the options between the endpoint and its one pool.
    pub fn new(
        name: String,
        target: Target,
        models: Vec<Model>,
        options: &Options,
    ) -> Result<Self> {
        let of_target = layer::keys().filter(|key| is_about_target(key));
        let of_endpoint =
            layer::keys().filter(|key| !is_about_target(key) && !SPENT_KEYS.contains(&key.name));
        let pool = PoolSpec {
            target: target.clone(),
            options: Parsed::new(options.only(of_target))?,
        };
        Ok(Self {
            models_ever: models.len() as u32,
            models: (0..).map(ModelId).zip(models).collect(),
            pools: [(PoolId(0), pool)].into(),
            options: Parsed::new(options.only(of_endpoint))?,
            ..Self::empty(name, target)
        })
    }

    /// Checks all that can be checked without the target. `pool` has all of `flags`, laid over the profile.
    pub(super) fn resolve(
        models: &[String],
        pool: PoolSpec,
        flags: &Layer,
        catalogue: &Catalogue,
    ) -> Result<Self> {
        let options = pool.options.map();
        let settings: Settings = options.parse()?;
        let command_line = CommandLine::of(models, flags);
        let models = models
            .iter()
            .map(|text| Model::parse(text, catalogue, &settings))
            .collect::<Result<Vec<_>>>()?;
        check_adapters(&models, &settings)?;
        let name = match settings.endpoint.name {
            Some(name) => types::checked_name(name)?,
            None => types::slug(models.first().map_or("", |model| &model.name), ".-_"),
        };
        let mut desired = Self {
            command_line,
            ..Self::new(name, pool.target, models, options)?
        };
        // The choice is saved, so that an endpoint's URL stays the same for its whole life.
        if desired.endpoint().is_public() && desired.endpoint().tls.is_none() {
            desired.options.edit(|options| options.set("tls", true))?;
        }
        // A profile's tables may be for models that are not served this time.
        for setting in flags.alone().parse::<EndpointOptions>()?.model_option {
            desired.model_named(&setting.model).context(format!(
                "--model-option {}.{} is for no model",
                setting.model, setting.key
            ))?;
        }
        desired.check()?;
        Ok(desired)
    }

    /// Takes on the pool of the same request as it comes out for another target. Of the options that are the whole
    /// endpoint's, the first to be set holds.
    pub fn add_pool_of(&mut self, other: Self) -> Result<()> {
        let targets = format!("{} and {}", self.targets(), other.targets());
        if !self.models.values().eq(other.models.values()) {
            return Err(
                Error::usage(format!("{targets} would serve different weights"))
                    .with_hint("give their profiles the same `engine` and `lora`"),
            );
        }
        let is_of_models = |key: &&Key| {
            key.name == layer::MODEL_OPTION
                || layer::OF_MODELS
                    .iter()
                    .any(|group| group.find(key.name).is_some())
        };
        self.options.edit(|options| {
            for key in layer::keys().filter(|key| !is_of_models(key)) {
                if let (None, Some(value)) =
                    (options.value(key.name), other.options.map().value(key.name))
                {
                    options.apply(key, value.clone());
                }
            }
        })?;
        for pool in other.pools.into_values() {
            if self.pools.values().any(|known| *known == pool) {
                return Err(
                    Error::usage(format!("{} is named twice", pool.target)).with_hint(
                        "give each --on once; profiles can name two partitions of one cluster",
                    ),
                );
            }
            let id = PoolId(self.pools.len() as u32);
            self.pools.insert(id, pool);
            self.model_options_in
                .insert(id, other.options.only(layer::keys().filter(is_of_models)));
        }
        Ok(())
    }

    /// The same, for a supervisor that runs on its targets' login node. Also returns the way there, unless that is
    /// this machine.
    pub fn moved_to_login_node(
        mut self,
        supervision: Supervision,
    ) -> Result<(Self, Option<PoolSpec>)> {
        let first = self
            .pools
            .values()
            .next()
            .context("the endpoint has no target")?
            .for_reaching();
        for pool in self.pools.values() {
            if !pool.target.scheduler.is_reached_by_ssh() {
                return Err(Error::usage(format!(
                    "--unattended needs a login node, and {} has none",
                    pool.target
                ))
                .with_hint("run `llmjob serve --detach` on a machine that stays on"));
            }
            if pool.target.address != first.target.address {
                return Err(Error::usage(format!(
                    "--unattended needs one login node for all of {}",
                    self.targets()
                ))
                .with_hint("give targets on one host"));
            }
        }
        self.supervision = supervision;
        self.check()?;
        if first.target.ssh_host().is_none() {
            return Ok((self, None));
        }
        for pool in self.pools.values_mut() {
            pool.target = pool.target.as_named_there();
        }
        self.command_line.folder = None;
        self.options.edit(|options| options.remove("on-ready"))?;
        // Only this machine's port matters, unless others are to use the one there.
        if !self.endpoint().is_public() {
            self.options.edit(|options| options.set("port", "auto"))?;
        }
        Ok((self, Some(first)))
    }

    /// Whether its jobs find a relative path from its supervisor's folder, and not from the home on another machine.
    pub fn has_paths_here(&self) -> bool {
        self.pools
            .values()
            .any(|pool| pool.target.ssh_host().is_none())
    }

    /// The only folder from which its models' paths mean the right files, if that matters.
    pub fn needed_folder(&self) -> Option<&str> {
        let mut references = self.models.values().flat_map(Model::references);
        let is_needed = self.has_paths_here()
            && references.any(|reference| reference.relative_path().is_some());
        self.command_line.folder.as_deref().filter(|_| is_needed)
    }

    /// Notes where its certificate's files are on this machine, for a supervisor that starts in another folder.
    pub fn anchor_certificate(&mut self) -> Result<()> {
        let options = &self.options.endpoint;
        if let (None, Some(path)) = (&self.certificate, &options.tls_cert) {
            let key = options.tls_key.as_ref().unwrap_or(path);
            self.certificate = Some(CertificateFiles {
                chain: files::expand(path)?,
                key: files::expand(key)?,
            });
        }
        Ok(())
    }

    pub fn model_named(&self, name: &str) -> Result<ModelId> {
        let found = self
            .models
            .iter()
            .find(|(_, model)| model.name == name)
            .map(|(id, _)| *id);
        found.ok_or_else(|| {
            types::unknown(
                "model",
                name,
                self.models.values().map(|model| model.name.as_str()),
            )
        })
    }

    /// The models that are to be served now: all of them, unless they take turns.
    pub fn current_models(&self) -> impl Iterator<Item = (ModelId, &Model)> {
        let models = self.models.iter().map(|(id, model)| (*id, model));
        models.filter(|(id, _)| self.turn.is_none_or(|turn| turn == *id))
    }

    /// The model that comes after the one whose turn it is.
    pub fn next_turn(&self) -> Option<ModelId> {
        let turn = self.turn?;
        self.models.keys().copied().find(|model| *model > turn)
    }

    /// Whether its models would otherwise share the same GPUs, on one target.
    pub fn suits_turns(&self) -> bool {
        let has_own_resources = |model| self.options_of(model).has_own_resources;
        self.models.len() > 1
            && self.pools.len() == 1
            && !self.models.values().any(has_own_resources)
    }

    pub fn name_of(&self, model: ModelId) -> &str {
        self.models
            .get(&model)
            .map_or("a model", |model| &model.name)
    }

    pub fn endpoint(&self) -> &EndpointOptions {
        &self.options.endpoint
    }

    pub fn lifetime(&self) -> &LifetimeOptions {
        &self.options.lifetime
    }

    /// The resources of a model that has none of its own.
    pub fn shared_resources(&self) -> &ResourceOptions {
        &self.options.shared.resources
    }

    /// Notes the length of life that a change has led to.
    pub fn keep_for(&mut self, length: Duration) -> Result<()> {
        self.options
            .edit(|options| options.set("for", Span(length).to_string()))
    }

    pub fn options_of(&self, model: &Model) -> &ModelOptions {
        self.options.of_model(&model.name)
    }

    pub fn options_in(&self, pool: PoolId, model: &Model) -> &ModelOptions {
        self.model_options_in
            .get(&pool)
            .unwrap_or(&self.options)
            .of_model(&model.name)
    }

    /// Each value of each option that is in force, as it would be typed, but for its secrets.
    pub fn shown_options(&self) -> Vec<(&'static Key, String)> {
        let mut shown = Vec::new();
        for key in layer::keys() {
            let maps = self
                .pools
                .values()
                .map(|pool| pool.options.map())
                .chain([self.options.map()]);
            for value in maps.filter_map(|options| options.value(key.name)) {
                let values = value
                    .as_array()
                    .map_or(std::slice::from_ref(value), Vec::as_slice);
                shown.extend(
                    values
                        .iter()
                        .map(|value| (key, without_secrets(key, value))),
                );
            }
        }
        shown
    }

    /// Its targets, for people to read.
    pub fn targets(&self) -> String {
        self.pools
            .values()
            .map(|pool| pool.target.to_string())
            .collect::<Vec<_>>()
            .join(", ")
    }

    pub fn is_on(&self, target: &Target) -> bool {
        self.pools.values().any(|pool| pool.target == *target)
    }

    /// The models that it needs from a store.
    pub fn uses(&self) -> Vec<ModelUse> {
        let references = self.models.values().flat_map(Model::references).cloned();
        references
            .map(|reference| ModelUse {
                endpoint: self.name.clone(),
                reference,
            })
            .collect()
    }

    pub fn models_for_batches(&self) -> Vec<batch::BatchModel> {
        self.models
            .values()
            .flat_map(|model| model.for_batches(&self.options).with_adapters())
            .collect()
    }

    /// Whether any model is for an engine of GGUF, and not for the one that is made for many requests at once.
    pub fn could_gain_throughput(&self) -> bool {
        self.models
            .values()
            .any(|model| match self.options_of(model).engine.asked_engine() {
                Some(engine) => engine.weights() == Weights::Gguf,
                None => model
                    .reference
                    .as_ref()
                    .is_some_and(|reference| !reference.is_safetensors_by_name()),
            })
    }

    /// Whether this asks for an endpoint as it is `now`, or as it was at `first`: the command that started one still
    /// means it after it has been changed.
    pub fn means(&self, now: &Self, first: Option<&Self>) -> bool {
        self.is_same_as(now) || first.is_some_and(|first| self.is_same_as(first))
    }

    /// Whether both ask for the same endpoint. It may move to another port, and need not be announced alike.
    fn is_same_as(&self, other: &Self) -> bool {
        let without_port = |state: &Self| {
            state
                .options
                .map()
                .only(layer::keys().filter(|key| !["port", "on-ready"].contains(&key.name)))
        };
        let folders = self.needed_folder().zip(other.needed_folder());
        self.name == other.name
            && folders.is_none_or(|(ours, theirs)| ours == theirs)
            && self.models.values().eq(other.models.values())
            && self.pools == other.pools
            && self.model_options_in == other.model_options_in
            && self.turn.is_some() == other.turn.is_some()
            && without_port(self) == without_port(other)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::{self, Home};

    fn resolve(
        config: &str,
        models: &[&str],
        flags: &[(&str, Value)],
    ) -> Result<(DesiredState, Vec<String>)> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.toml"), config).unwrap();
        let home = Home {
            config: folder.path().into(),
            state: folder.path().into(),
        };
        let mut layer = Layer::default();
        for (key, value) in flags {
            layer.set(key, value)?;
        }
        let models: Vec<_> = models.iter().map(ToString::to_string).collect();
        let resolution = config::resolve(&home, &models, &layer, &Layer::default())?;
        Ok((resolution.desired, resolution.warnings))
    }

    fn sizes_and_variables(options: &ModelOptions) -> Value {
        let engine = &options.engine;
        json!({ "context": engine.context(), "parallel": engine.parallel, "env": engine.env, "gpus": options.resources.gpus })
    }

    const PROFILE: &str = "\u{feff}default = 'hpc'\n[profiles.hpc]\non = 'slurm:login'\ntime = '2h'\nqos = 'low'\n\
                           sbatch-arg = ['-Ca']\nallow-cpu = true\nidle = '5m'\nclaim = 'models'\n";

    #[test]
    fn flags_beat_the_default_profile_and_extend_its_lists() {
        let (desired, warnings) = resolve(
            PROFILE,
            &["m.gguf"],
            &[("time", json!(1)), ("sbatch-arg", json!("-Cb"))],
        )
        .unwrap();
        assert_eq!(desired.targets(), "slurm:login");
        assert_eq!(desired.lifetime().time.unwrap().to_string(), "1m");
        let expected = json!({ "qos": "low", "sbatch-arg": ["-Ca", "-Cb"], "claim": "models" });
        assert_eq!(json!(desired.pools[&PoolId(0)].options), expected);
        assert!(
            warnings.is_empty(),
            "a profile may hold what only other targets use"
        );
    }

    #[test]
    fn a_variable_of_a_flag_beats_the_one_that_a_profile_gives_a_model() {
        let profile =
            "default = 'p'\n[profiles.p]\non = 'local'\nmodels.m.env = ['A=profile', 'B=profile']";
        let (desired, _) = resolve(profile, &["m.gguf"], &[("env", json!("A=flag"))]).unwrap();
        let variables = &desired.options.of_model("m").engine.env;
        assert_eq!(json!(variables), json!(["A=flag", "B=profile"]));
    }

    #[test]
    fn a_flag_can_turn_off_whatever_the_profile_set() {
        let flags = [
            ("allow-cpu", json!(false)),
            ("idle", json!("off")),
            ("qos", Value::Null),
            ("sbatch-arg", Value::Null),
        ];
        let (desired, _) = resolve(PROFILE, &["m.gguf"], &flags).unwrap();
        assert_eq!(json!(desired.options), json!({ "time": "2h" }));
        assert_eq!(
            json!(desired.pools[&PoolId(0)].options),
            json!({ "claim": "models" })
        );
    }

    #[test]
    fn a_flag_that_means_nothing_on_the_target_gets_a_warning() {
        let flags = [
            ("on", json!("k8s")),
            ("partition", json!("gpu")),
            ("claim", json!("c")),
            ("force", json!(true)),
        ];
        let (_, warnings) = resolve("", &["m.gguf"], &flags).unwrap();
        assert_eq!(
            warnings,
            [
                "--force has no effect on k8s",
                "--partition has no effect on k8s"
            ]
        );
    }

    #[test]
    fn clients_ask_for_the_alias_else_the_name_as_typed_else_the_stem() {
        let models = ["llama3:8b", "x=/m/a.gguf", "/m/k=v/b.gguf", "hf:o/r:Q4_0"];
        let (desired, _) = resolve("", &models, &[("on", json!("local"))]).unwrap();
        let names: Vec<_> = desired
            .models
            .values()
            .map(|model| model.name.as_str())
            .collect();
        assert_eq!(names, ["llama3:8b", "x", "b", "hf:o/r:Q4_0"]);
        assert_eq!(desired.name, "llama3-8b");
    }

    #[test]
    fn a_models_own_options_beat_those_of_its_layer_and_later_flags_beat_both() {
        let config = "[profiles.local]\ncontext = 100\nenv = { A = 1 }\n\
                      [profiles.local.models.'a1.5']\ncontext = 200\nparallel = 2\nenv = { B = 'x.y=z' }\n\
                      [profiles.local.models.absent]\ngpus = 8";
        let flags = [
            ("on", json!("local")),
            ("parallel", json!(3)),
            ("model-option", json!(["b.gpus=0", "b.parallel=4"])),
        ];
        let (desired, _) = resolve(config, &["a1.5.gguf", "b.gguf"], &flags).unwrap();
        let a = desired.options.of_model("a1.5");
        assert_eq!(
            sizes_and_variables(a),
            json!({ "context": 200, "parallel": 3, "env": ["A=1", "B=x.y=z"], "gpus": null })
        );
        let b = desired.options.of_model("b");
        assert_eq!(
            sizes_and_variables(b),
            json!({ "context": 100, "parallel": 4, "env": ["A=1"], "gpus": "0" })
        );
        assert!(b.has_own_resources && !a.has_own_resources);
    }

    #[test]
    fn a_model_on_an_engine_of_its_own_gets_none_of_the_others_arguments() {
        let flags = [
            ("on", json!("local")),
            ("command", json!("serve {port}")),
            ("engine-arg", json!("--x")),
            ("model-option", json!("b.engine=ollama")),
        ];
        let (desired, _) = resolve("", &["a", "b.gguf"], &flags).unwrap();
        let own = &desired.options.of_model("b").engine;
        assert_eq!(
            json!([own.engine, own.command, own.engine_arg]),
            json!(["ollama", null, []])
        );
        assert_eq!(desired.uses().len(), 1);
    }

    #[test]
    fn mistakes_are_usage_errors_with_a_hint() {
        let mistakes = [
            ("name", "../x"),
            ("gpu", "1"),
            ("jobid", "1"),
            ("parallel", "0"),
            ("command", "serve"),
            ("budget", "NaN"),
            ("model-option", "m.context"),
            ("model-option", "m.context=many"),
            ("model-option", "m.context=0"),
            ("model-option", "m.port=1"),
            ("model-option", "n.context=1"),
        ];
        for (key, value) in mistakes {
            let error = resolve(
                "",
                &["m.gguf"],
                &[("on", json!("local")), (key, json!(value))],
            )
            .unwrap_err();
            assert!(error.is_usage() && error.hint().is_some(), "{error:#}");
        }
        assert!(
            resolve("", &["m.gguf", "a/m.gguf"], &[("on", json!("local"))])
                .unwrap_err()
                .is_usage()
        );
    }
}
