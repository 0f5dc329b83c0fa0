//! Refusing values and combinations of options that cannot work on any target.

use std::collections::BTreeSet;

use super::desired::{DesiredState, Supervision};
use super::model::{Model, ModelOptions};
use crate::engine::EngineOptions;
use crate::engine::fit::MAX_NODES;
use crate::error::{Error, Result};
use crate::store::Shape;
use crate::types::options::{LifetimeOptions, Options, TargetOptions};

fn refuse(problem: &str, hint: &str) -> Result<()> {
    Err(Error::usage(problem).with_hint(hint))
}

impl DesiredState {
    pub(super) fn check(&self) -> Result<()> {
        self.check_lifetime()?;
        let endpoint = self.endpoint();
        if endpoint.tls_key.is_some() && endpoint.tls_cert.is_none() {
            return refuse(
                "--tls-key needs --tls-cert",
                "give both, or only --tls to have a certificate made",
            );
        }
        let sites: Vec<_> = self
            .pools
            .values()
            .map(|pool| TargetOptions::from_options(&pool.options))
            .collect();
        sites.iter().try_for_each(check_charges)?;
        self.check_names()?;
        for model in self.models.values() {
            check_model(&self.options_of(model), &sites)?;
        }
        Ok(())
    }

    fn check_lifetime(&self) -> Result<()> {
        check_no_zeroes(
            &self.options,
            &["time", "for", "idle", "linger", "queue-timeout"],
        )?;
        let LifetimeOptions {
            time,
            time_min,
            keep_for,
            budget,
            ..
        } = self.lifetime();
        if budget.is_some_and(|hours| !(hours > 0.0 && hours < 1e9)) {
            return refuse(
                "--budget must be a positive number of GPU-hours",
                "for example --budget 12.5",
            );
        }
        if self.supervision == Supervision::Unattended && time.is_none() && keep_for.is_none() {
            return refuse(
                "an unattended endpoint needs an end",
                "give --for or --time, such as --for 3d",
            );
        }
        if time.is_some() && time_min > time {
            return refuse(
                "--time-min is longer than --time",
                "lower it, or leave it out",
            );
        }
        Ok(())
    }

    fn check_names(&self) -> Result<()> {
        let mut seen = BTreeSet::new();
        for name in self.models.values().flat_map(Model::names) {
            if !seen.insert(name) {
                return refuse(
                    &format!("two models are called {name}"),
                    "give one another name, as ALIAS=MODEL",
                );
            }
        }
        Ok(())
    }
}

fn check_charges(site: &TargetOptions) -> Result<()> {
    if site
        .charges
        .iter()
        .any(|pair| pair.value.parse::<f64>().is_err())
    {
        return refuse(
            "one of the profile's `charges` is not a number",
            "for example charges = { gpu = 1.7 }",
        );
    }
    Ok(())
}

fn check_model(options: &ModelOptions, sites: &[TargetOptions]) -> Result<()> {
    check_no_zeroes(
        &options.all,
        &["stall", "context", "parallel", "cpus", "nodes"],
    )?;
    options.engine.check()?;
    check_nodes(options, sites)?;
    let gpus = options
        .resources
        .gpus
        .as_ref()
        .map_or(0, |gpus| gpus.count as usize);
    let has_too_few = |site: &TargetOptions| !site.gpu_ids.is_empty() && gpus > site.gpu_ids.len();
    if sites.iter().any(has_too_few) {
        return refuse(
            "--gpus asks for more GPUs than --gpu-ids names",
            "leave --gpus out, or name more GPUs",
        );
    }
    Ok(())
}

pub(super) fn check_adapters(models: &[Model], options: &Options) -> Result<()> {
    let shared = EngineOptions::from_options(options);
    if let (Some(adapter), [first, _, ..]) = (shared.lora.first(), models) {
        let error = Error::usage("--lora does not say which of the models it is for");
        return Err(error.with_hint(format!(
            "write --model-option {}.lora={adapter}",
            first.name
        )));
    }
    models
        .iter()
        .try_for_each(|model| ModelOptions::of(&model.name, options).engine.check())
}

fn check_nodes(options: &ModelOptions, sites: &[TargetOptions]) -> Result<()> {
    let nodes = options.resources.nodes();
    let Some(engine) = options.engine.asked_engine().filter(|_| nodes > 1) else {
        return Ok(());
    };
    if nodes > MAX_NODES {
        return Err(Error::usage(format!("--nodes is at most {MAX_NODES}"))
            .with_hint("for more copies of a model, use --replicas"));
    }
    engine.split(&Shape::default(), None, nodes, 1)?;
    if sites.iter().any(|site| !site.trust_network) {
        return Err(Error::usage(format!("--nodes {nodes} needs --trust-network"))
            .because(format!(
                "between its nodes {} opens ports with no authentication, and any user of the cluster could reach them",
                engine.title()
            ))
            .with_hint("if you trust the cluster's network and its users, add --trust-network, or `trust-network = true` to your profile"));
    }
    Ok(())
}

fn check_no_zeroes(options: &Options, keys: &[&str]) -> Result<()> {
    match keys.iter().find(|key| {
        options
            .value(key)
            .is_some_and(|value| *value == 0 || value == "0s")
    }) {
        Some(key) => Err(Error::usage(format!("--{key} cannot be 0"))
            .with_hint("leave it out to get the default")),
        None => Ok(()),
    }
}
