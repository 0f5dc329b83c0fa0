//! Refusing values and combinations of options that cannot work on any target.

use std::collections::BTreeSet;
use std::time::Duration;

use super::desired::{DesiredState, Supervision};
use super::model::Model;
use super::settings::ModelOptions;
use crate::engine::fit::MAX_NODES;
use crate::error::{Error, Result};
use crate::store::Shape;
use crate::types::options::{LifetimeOptions, TargetOptions};
use crate::types::units::Span;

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
            .map(|pool| &pool.options.common)
            .collect();
        sites.iter().copied().try_for_each(check_charges)?;
        self.check_names()?;
        for model in self.models.values() {
            check_model(self.options_of(model), &sites)?;
        }
        Ok(())
    }

    fn check_lifetime(&self) -> Result<()> {
        let LifetimeOptions {
            time,
            time_min,
            keep_for,
            idle,
            budget,
            linger,
            queue_timeout,
        } = *self.lifetime();
        for (key, span) in [
            ("time", time),
            ("for", keep_for),
            ("idle", idle),
            ("linger", linger),
            ("queue-timeout", queue_timeout),
        ] {
            check_not_zero(key, span, Span(Duration::ZERO))?;
        }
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

fn check_model(options: &ModelOptions, sites: &[&TargetOptions]) -> Result<()> {
    check_not_zero("stall", options.engine.stall, Span(Duration::ZERO))?;
    check_not_zero("context", options.engine.context(), 0)?;
    check_not_zero("parallel", options.engine.parallel, 0)?;
    check_not_zero("cpus", options.resources.cpus, 0)?;
    check_not_zero("nodes", options.resources.nodes, 0)?;
    options.engine.check()?;
    check_nodes(options, sites)?;
    let gpus = options
        .resources
        .gpus
        .as_ref()
        .map_or(0, |gpus| gpus.count as usize);
    let has_too_few = |site: &&TargetOptions| !site.gpu_ids.is_empty() && gpus > site.gpu_ids.len();
    if sites.iter().any(has_too_few) {
        return refuse(
            "--gpus asks for more GPUs than --gpu-ids names",
            "leave --gpus out, or name more GPUs",
        );
    }
    Ok(())
}

fn check_nodes(options: &ModelOptions, sites: &[&TargetOptions]) -> Result<()> {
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

fn check_not_zero<T: PartialEq>(key: &str, value: Option<T>, zero: T) -> Result<()> {
    if value == Some(zero) {
        return refuse(
            &format!("--{key} cannot be 0"),
            "leave it out to get the default",
        );
    }

    Ok(())
}
