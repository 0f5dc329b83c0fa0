//! What the user wants: from flags, profiles or a program, to the desired state of an endpoint.

mod catalogue;
mod changes;
mod checks;
mod command_line;
mod desired;
mod file;
mod home;
mod layer;
mod model;

pub(crate) use self::catalogue::Catalogue;
pub use self::catalogue::Entry as CatalogueEntry;
pub(crate) use self::changes::{ChangeSet, End};
pub(crate) use self::command_line::without_secrets;
pub(crate) use self::desired::{DesiredState, PoolSpec, Supervision};
pub(crate) use self::file::{Config, parse_toml};
pub(crate) use self::home::Home;
pub(crate) use self::layer::{Layer, groups, keys};
pub(crate) use self::model::{Model, ModelOptions};
use crate::error::Result;
use crate::scheduler::Target;
use crate::types::options::{EndpointOptions, Options, TargetOptions};

/// A target, and the options that hold there.
pub(crate) struct Located {
    pub target: Target,
    pub options: Options,
    /// About flags that mean nothing there.
    pub warnings: Vec<String>,
}

/// The further targets that an endpoint with these options is to queue at, each with its own profile.
pub(crate) fn locate_others(
    config: &Config,
    flags: &Layer,
    options: &Options,
) -> Result<Vec<Located>> {
    let locate_one = |word: String| {
        let mut flags = flags.clone();
        flags.set("on", &word.into())?;
        locate(config, &flags)
    };
    EndpointOptions::from_options(options)
        .also_on
        .into_iter()
        .map(locate_one)
        .collect()
}

/// Finds the target that `flags` mean, and lays them over its profile.
pub(crate) fn locate(config: &Config, flags: &Layer) -> Result<Located> {
    let named_in = |layer: &Layer| TargetOptions::from_options(&layer.alone()).on;
    let word = named_in(flags).or(config.default.clone());
    let profile = word.as_ref().and_then(|word| config.profiles.get(word));
    let mut options = Options::default();
    config.for_every_target.apply_to(&mut options);
    for layer in profile.into_iter().chain([flags]) {
        layer.lay_over(&mut options);
    }
    options.remove("on");
    let target = match profile.and_then(named_in).or(word) {
        Some(word) => {
            config.check_is_no_slip(&word)?;
            word.parse()?
        }
        None => Target::ambient(&mut options),
    };
    target.check_options(&options)?;

    let given = flags.alone();
    let ignored =
        keys().filter(|key| given.value(key.name).is_some() && target.ignores(key.name, &options));
    let warnings = ignored
        .map(|key| format!("--{} has no effect on {target}", key.name))
        .collect();
    Ok(Located {
        target,
        options,
        warnings,
    })
}
