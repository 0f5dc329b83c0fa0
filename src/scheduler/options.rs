//! The options that a scheduler is given.

use super::kubernetes::KubernetesOptions;
use super::slurm::SlurmOptions;
use crate::engine::EngineOptions;
use crate::error::Result;
use crate::types::options::{
    FromOptions, LifetimeOptions, Options, ResourceOptions, TargetOptions,
};

#[derive(Clone, Debug, Default)]
pub(crate) struct PoolOptions {
    pub common: TargetOptions,
    pub(super) slurm: SlurmOptions,
    #[cfg_attr(not(feature = "kubernetes"), expect(dead_code))]
    pub(super) kubernetes: KubernetesOptions,
    /// These three are for jobs that belong to no endpoint, such as `doctor`'s. An endpoint's pool leaves them empty.
    pub resources: ResourceOptions,
    pub lifetime: LifetimeOptions,
    pub engine: EngineOptions,
}

impl FromOptions for PoolOptions {
    fn from_options(options: &Options) -> Result<Self> {
        Ok(Self {
            common: options.parse()?,
            slurm: options.parse()?,
            kubernetes: options.parse()?,
            resources: options.parse()?,
            lifetime: options.parse()?,
            engine: options.parse()?,
        })
    }
}
