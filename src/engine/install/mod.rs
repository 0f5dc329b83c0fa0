//! Finding an engine on this machine, or installing a pinned build of one into the store, without root.

mod conda;
mod condarc;
mod release;
mod search;
mod wheels;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use self::release::UpstreamRelease;
pub(crate) use self::search::{EngineProgram, Lead, Need, Purpose, Search};
pub(crate) use self::wheels::Wheels;
use super::{Engine, Version};
use crate::error::{Context, Error, Kind, Result};
use crate::os::{self, files};
use crate::store::{self, Blob, Reporter, Store};
use crate::types::{Cuda, Vendor};

/// CUDA 12 runs on older drivers and GPUs than 13 does.
pub(super) const CUDA_VERSION: &str = "12.9";
const FOLDER: &str = "engines";

/// What an engine is to run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hardware {
    /// `None` for the CPU.
    pub vendor: Option<Vendor>,
    pub cuda: Cuda,
}

/// A machine's system and processor, as Rust names them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Platform {
    system: String,
    processor: String,
}

impl Platform {
    fn here() -> Self {
        Self {
            system: std::env::consts::OS.into(),
            processor: std::env::consts::ARCH.into(),
        }
    }

    pub(super) fn is_mac(&self) -> bool {
        self.system == "macos"
    }

    pub(super) fn is_arm(&self) -> bool {
        self.processor == "aarch64"
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Recipe {
    /// A package of conda-forge, as conda takes its name, version and build.
    Conda(String),
    Release(UpstreamRelease),
    Wheels(Wheels),
}

/// An engine, built for some GPUs or for none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Build {
    pub engine: Engine,
    pub vendor: Option<Vendor>,
    pub version: Version,
    pub recipe: Recipe,
}

fn flavour(vendor: Option<Vendor>) -> &'static str {
    match vendor {
        Some(Vendor::Nvidia) => "cuda",
        Some(Vendor::Amd) => "rocm",
        Some(Vendor::Apple) => "metal",
        None => "cpu",
    }
}

/// An engine's executable in what was installed for it: at the top, or one folder down.
fn program_in(engine: Engine, prefix: &Path) -> Option<PathBuf> {
    let program = engine.program()?;
    let folders = [prefix.join("bin"), prefix.into()]
        .into_iter()
        .chain(files::entries(prefix));
    folders
        .into_iter()
        .find_map(|folder| os::which(folder.join(program).to_str()?))
}

impl Build {
    pub fn label(&self) -> String {
        format!("{}-{}-{}", self.engine, self.version, flavour(self.vendor))
    }

    /// Where it comes from, in words that follow "from".
    pub fn origin(&self) -> &'static str {
        match self.recipe {
            Recipe::Conda(_) => "conda-forge",
            Recipe::Release(_) => "upstream's release",
            Recipe::Wheels(_) => "upstream's wheels",
        }
    }

    /// A release's `archives` must be in the store. Other recipes have none, and use this machine's network.
    pub async fn install(
        &self,
        store: &Store,
        archives: &[Blob],
        report: Reporter<'_>,
    ) -> Result<EngineProgram> {
        // A conda prefix cannot be moved, so each install gets a folder of its own and is published by a link.
        let prefix = Unpublished(store.folder(FOLDER)?.join(format!(
            "{}.{}",
            self.label(),
            os::random_hex(4)?
        )));
        let installed = match &self.recipe {
            Recipe::Conda(package) => {
                conda::install(std::slice::from_ref(package), &prefix.0, store).await
            }
            Recipe::Release(release) => release.unpack(store, archives, &prefix.0),
            Recipe::Wheels(wheels) => wheels.install(&prefix.0, store, report).await,
        };
        installed?;
        let path = program_in(self.engine, &prefix.0).context(format!(
            "the install holds no {}",
            super::programs(&[self.engine])
        ))?;
        if let Recipe::Release(release) = &self.recipe
            && let Err(error) = release.check_loads(&path).await
        {
            files::replace(
                &self.unfit_marker(store),
                format!("{error:#}").as_bytes(),
                files::SHARED,
            )?;
            return Err(error.of_kind(Kind::Unsuitable));
        }
        let link = store.root.join(FOLDER).join(self.label());
        store::link(files::name(&prefix.0).as_ref(), &link)?;
        std::mem::forget(prefix);
        let path =
            program_in(self.engine, &link).ok_or_else(|| Error::new("the install has vanished"))?;
        Ok(EngineProgram {
            engine: self.engine,
            path,
            version: Some(self.version),
        })
    }

    /// It says why the build does not load here, and spares the next command its download.
    fn unfit_marker(&self, store: &Store) -> PathBuf {
        store
            .root
            .join(FOLDER)
            .join(format!("{}.unfit", self.label()))
    }
}

/// A prefix that is removed if its install fails or is abandoned.
struct Unpublished(PathBuf);

impl Drop for Unpublished {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.0).ok();
    }
}
