//! A target with its options, and finding the one that flags and profiles mean.

use serde::{Deserialize, Serialize};

use super::file::Config;
use super::layer::{self, Layer};
use crate::error::Result;
use crate::scheduler::{Connection, PoolOptions, Target};
use crate::transport::Prompter;
use crate::types::options::{Options, Parsed};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PoolSpec {
    pub target: Target,
    pub options: Parsed<PoolOptions>,
}

impl PoolSpec {
    /// Finds the target that `flags` mean, and lays them over its profile. The pool has all of those options, not only
    /// the target's. Also returns warnings about flags that mean nothing there.
    pub fn locate(config: &Config, flags: &Layer) -> Result<(Self, Vec<String>)> {
        let word = flags.target()?.or(config.default.clone());
        let profile = word.as_ref().and_then(|word| config.profiles.get(word));
        let mut options = Options::default();
        config.for_every_target.apply_to(&mut options);
        for layer in profile.into_iter().chain([flags]) {
            layer.lay_over(&mut options)?;
        }

        options.remove("on");
        let target = match profile.map(Layer::target).transpose()?.flatten().or(word) {
            Some(word) => {
                config.check_not_a_typo(&word)?;
                word.parse()?
            }
            None => Target::ambient(&mut options),
        };
        let options = Parsed::<PoolOptions>::new(options)?;
        target.check_options(&options)?;

        let given = flags.alone();
        let ignored = layer::keys()
            .filter(|key| given.value(key.name).is_some() && target.ignores(key.name, &options));
        let warnings = ignored
            .map(|key| format!("--{} has no effect on {target}", key.name))
            .collect();
        Ok((Self { target, options }, warnings))
    }

    /// Keeps only what it takes to reach the target, and to find and price the jobs there. The rest may have gone
    /// stale, as when a claim has been deleted, and must not stand in the way.
    pub fn for_reaching(&self) -> Self {
        Self {
            target: self.target.clone(),
            options: self
                .options
                .only(layer::keys().filter(|key| key.is_for_reaching)),
        }
    }

    pub async fn connect(&self, prompter: Prompter) -> Result<Connection> {
        self.target.connect(&self.options, prompter).await
    }
}
