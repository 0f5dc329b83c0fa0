//! Finding an engine on this machine, or installing a pinned build of one into the store, without root.

mod conda;
mod condarc;
pub(crate) mod image;
mod packed;
mod release;
mod search;
mod table;
mod wheels;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use self::release::UpstreamRelease;
pub(crate) use self::search::{EngineProgram, Lead, Need, Purpose, Search};
pub(crate) use self::wheels::Wheels;
use super::{Engine, Version};
use crate::error::{Context, Kind, Result};
use crate::os::disk::Medium;
use crate::os::{self, archive, files};
use crate::store::{self, Blob, Progress, Reporter, Store};
use crate::types::{Compatibility, Vendor};

/// CUDA 12 runs on older drivers and GPUs than 13 does.
const CUDA_VERSION: &str = "12.9";
const FOLDER: &str = "engines";

/// What an engine is to run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hardware {
    /// `None` for the CPU.
    pub vendor: Option<Vendor>,
    pub compatibility: Compatibility,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
        let prefix = Unpublished::new(store, &self.label())?;
        let installed = match &self.recipe {
            Recipe::Conda(package) => {
                conda::install(std::slice::from_ref(package), &prefix.0, store).await
            }
            Recipe::Release(release) => release.unpack(store, archives, &prefix.0),
            Recipe::Wheels(wheels) => wheels.install(self.engine, &prefix.0, store, report).await,
        };
        installed?;
        let path = program_in(self.engine, &prefix.0).context(format!(
            "the install holds no {}",
            super::programs(&[self.engine])
        ))?;
        if let Recipe::Release(release) = &self.recipe
            && let Err(error) = release.check_loads(&path, self.engine).await
        {
            files::replace(
                &self.unfit_marker(store),
                format!("{error:#}").as_bytes(),
                files::SHARED,
            )?;
            return Err(error.of_kind(Kind::Unsuitable));
        }
        let path = if Medium::of(&prefix.0) == Medium::Network {
            report(Progress::step(
                "packing it into one file, for each job to unpack on its node".into(),
            ));
            let archive = prefix.0.with_file_name(self.label() + archive::ENDING);
            os::blocking(move || packed::pack(prefix.path(), &archive).map(|()| archive)).await?
        } else {
            program_in(self.engine, &prefix.publish(&self.label())?)
                .context("the install has vanished")?
        };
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

impl Unpublished {
    /// An install has its folder written in it. So each gets one of its own, which is then published by a link.
    fn new(store: &Store, label: &str) -> Result<Self> {
        Ok(Self(
            store
                .folder(FOLDER)?
                .join(format!("{label}.{}", os::random_hex(4)?)),
        ))
    }

    fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the link.
    fn publish(self, label: &str) -> Result<PathBuf> {
        let link = self.0.with_file_name(label);
        store::link(files::name(&self.0).as_ref(), &link)?;
        std::mem::forget(self);
        Ok(link)
    }
}

impl Drop for Unpublished {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.0).ok();
    }
}
