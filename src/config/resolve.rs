//! From the models and flags of a command to the desired state that they ask for.

use super::catalogue::Catalogue;
use super::desired::DesiredState;
use super::file::Config;
use super::home::Home;
use super::layer::Layer;
use super::pool::PoolSpec;
use crate::error::Result;
use crate::types::options::EndpointOptions;

/// The port of an endpoint for which neither the flags nor the profile give one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DefaultPort {
    Usual,
    Any,
}

pub(crate) struct Resolution {
    pub desired: DesiredState,
    /// About flags that mean nothing on its targets.
    pub warnings: Vec<String>,
    /// Whether the user chose its name, by a flag or in a profile.
    pub is_named: bool,
}

/// Applies the configuration, and checks all that can be checked without the target.
pub(crate) fn resolve(
    home: &Home,
    models: &[String],
    flags: &Layer,
    port: DefaultPort,
) -> Result<Resolution> {
    let config = Config::load(home)?;
    let (mut pool, mut warnings) = PoolSpec::locate(&config, flags)?;
    let endpoint: EndpointOptions = pool.options.map().parse()?;
    if port == DefaultPort::Any && endpoint.port.is_none() {
        pool.options.edit(|options| options.set("port", "auto"))?;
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
