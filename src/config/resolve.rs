//! From the models and flags of a command to the desired state that they ask for.

use super::catalogue::Catalogue;
use super::desired::DesiredState;
use super::file::Config;
use super::home::Home;
use super::layer::Layer;
use super::pool::PoolSpec;
use crate::error::{Error, Result};
use crate::types::options::EndpointOptions;

pub(crate) struct Resolution {
    pub desired: DesiredState,
    /// About flags that mean nothing on its targets.
    pub warnings: Vec<String>,
    /// Whether the user chose its name, by a flag or in a profile.
    pub is_named: bool,
}

/// Applies the configuration, and checks all that can be checked without the target. `defaults` lie beneath the profile.
pub(crate) fn resolve(
    home: &Home,
    models: &[String],
    flags: &Layer,
    defaults: &Layer,
) -> Result<Resolution> {
    let mut config = Config::load(home)?;
    config.for_every_target.extend(defaults);
    let (pool, mut warnings) = PoolSpec::locate(&config, flags)?;
    let endpoint: EndpointOptions = pool.options.map().parse()?;
    let models = if models.is_empty() {
        &endpoint.models
    } else {
        models
    };
    if models.is_empty() {
        let error = Error::usage("no model is named");
        return Err(error.with_hint(
            "name one, such as smollm2:135m; or give your profile `models = [\"NAME\"]`",
        ));
    }

    let catalogue = Catalogue::load(home, &config)?;
    let mut desired = DesiredState::resolve(models, pool, flags, &catalogue)?;
    // Each further target has its own profile.
    for word in endpoint.also_on {
        let mut flags_there = flags.clone();
        flags_there.set("on", &word.into())?;
        let (pool, more_warnings) = PoolSpec::locate(&config, &flags_there)?;
        desired.add_pool_of(DesiredState::resolve(models, pool, flags, &catalogue)?)?;
        warnings.extend(more_warnings);
    }

    Ok(Resolution {
        desired,
        warnings,
        is_named: endpoint.name.is_some(),
    })
}
