//! Finding an engine on this machine, or installing a pinned build of one into the store, without root.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde::{Deserialize, Serialize};

use super::Engine;
use super::definition::CUDA_VERSION;
pub(crate) use super::definition::Platform;
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files};
use crate::store::partial::Workspace;
use crate::store::{self, Digest, FileKind, Progress, Remote, Reporter, Store, web};
use crate::text;
use crate::types::Vendor;

/// An engine, built for some GPUs or for none.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Build {
    pub engine: Engine,
    pub vendor: Option<Vendor>,
}

pub(crate) fn conda_client() -> Option<PathBuf> {
    let active = ["MAMBA_EXE", "CONDA_EXE"].into_iter().filter_map(os::var);
    ["micromamba", "mamba", "conda"]
        .into_iter()
        .map(String::from)
        .chain(active)
        .find_map(|name| os::which(&name))
}

impl Build {
    pub fn label(self) -> String {
        let version = self.engine.version().unwrap_or("any");
        let flavour = match self.vendor {
            Some(Vendor::Nvidia) => "cuda",
            Some(Vendor::Amd) => "rocm",
            Some(Vendor::Apple) => "metal",
            None => "cpu",
        };
        format!("{}-{version}-{flavour}", self.engine.name())
    }

    /// The engine on `PATH`, else where its makers' image has it, else the store's.
    pub fn find(self, store: &Store) -> Option<PathBuf> {
        let in_image = || os::which(self.engine.path_in_image()?.to_str()?);
        let installed = || self.program_in(&store.root.join("engines").join(self.label()));
        os::which(self.engine.program()?)
            .or_else(in_image)
            .or_else(installed)
    }

    fn program_in(self, prefix: &Path) -> Option<PathBuf> {
        let program = self.engine.program()?;
        let folders = ["bin".into(), String::new()]
            .into_iter()
            .chain(self.engine.folder_in_release());
        folders
            .into_iter()
            .find_map(|folder| os::which(prefix.join(folder).join(program).to_str()?))
    }

    pub fn conda_package(self) -> Option<String> {
        self.engine.conda_package(self.vendor)
    }

    pub fn has_release_for(self, platform: &Platform) -> bool {
        self.engine.release(self.vendor, platform).is_some()
    }

    pub async fn install_from_conda(self, store: &Store, report: Reporter<'_>) -> Result<PathBuf> {
        let client = conda_client().context("there is no conda client")?;
        let package = self
            .conda_package()
            .context("conda-forge has no such build")?;
        report(Progress::step(format!(
            "installing {package} from conda-forge into {}",
            store.root.display()
        )));
        let prefix = self.new_prefix(store)?;
        let scratch = Workspace::claim(store, "conda")?;
        let mut command = tokio::process::Command::new(&client);
        command.args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
            "--prefix",
        ]);
        // The package cache would otherwise fill a small home. A login node has no GPU for the solver to find.
        command
            .arg(&prefix)
            .arg(&package)
            .env("CONDA_PKGS_DIRS", scratch.0.join("packages"));
        command
            .env("XDG_CACHE_HOME", &scratch.0)
            .env("CONDA_OVERRIDE_CUDA", CUDA_VERSION);
        let output = command
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await;
        scratch.remove();
        let outcome = output
            .context(format!("cannot run {}", client.display()))
            .and_then(|output| {
                let words = text::last_lines(
                    &String::from_utf8_lossy(&[output.stdout, output.stderr].concat()),
                    6,
                );
                if !output.status.success() {
                    return Err(Error::new(format!("cannot install {package}")).because(words));
                }
                Ok(())
            });
        self.publish(store, &prefix, outcome)
    }

    /// Downloads the archives for a machine, which need not be this one.
    pub async fn fetch_archives(
        self,
        platform: &Platform,
        store: &Store,
        report: Reporter<'_>,
    ) -> Result<Vec<store::Blob>> {
        let web = store.web()?;
        let release = self
            .engine
            .release(self.vendor, platform)
            .context("its makers publish no such build")?;
        let base = format!(
            "{}/{}/releases/download/{}",
            web.origins.releases(),
            release.repository,
            release.tag
        );
        let mut sums = None;
        if let Some(file) = release.checksums {
            let listing = web::document(web.get(&format!("{base}/{file}"), &[]).await?).await?;
            sums = Some(String::from_utf8_lossy(&listing).into_owned());
        }
        let mut pieces = Vec::new();
        for name in release.archives {
            let url = format!("{base}/{name}");
            let size = web
                .get(&url, &[])
                .await?
                .content_length()
                .context(format!("the size of {name} is unknown"))?;
            let digest = sums
                .as_deref()
                .map(|sums| checksum(sums, &name))
                .transpose()?;
            let remote = Remote {
                role: FileKind::Unconverted,
                name,
                url,
                size,
                digest,
            };
            let digest = store.fetch(&web, &remote, report).await?;
            pieces.push(store::Blob {
                role: remote.role,
                name: remote.name,
                size,
                digest,
            });
        }
        Ok(pieces)
    }

    /// Unpacks archives that are in the store, and drops them.
    pub fn unpack(self, store: &Store, archives: &[store::Blob]) -> Result<PathBuf> {
        let prefix = self.new_prefix(store)?;
        let outcome = archives.iter().try_for_each(|archive| {
            let unpack = || {
                let file = std::fs::File::open(store.blob(archive.digest))?;
                // `unpack` refuses any entry that would land outside the prefix.
                if archive.name.ends_with(".zst") {
                    tar::Archive::new(zstd::Decoder::new(file)?).unpack(&prefix)
                } else {
                    tar::Archive::new(flate2::read::GzDecoder::new(file)).unpack(&prefix)
                }
            };
            unpack()
                .context(format!("cannot unpack {}", archive.name))
                .hint(files::SPACE_HINT)
        });
        store.drop_unrecorded(archives.iter().map(|archive| archive.digest).collect());
        self.publish(store, &prefix, outcome)
    }

    /// A conda prefix cannot be moved, so each install gets a folder of its own and is published by a link.
    fn new_prefix(self, store: &Store) -> Result<PathBuf> {
        Ok(store
            .folder("engines")?
            .join(format!("{}.{}", self.label(), os::random_hex(4)?)))
    }

    fn publish(self, store: &Store, prefix: &Path, installed: Result<()>) -> Result<PathBuf> {
        let publish = || {
            installed?;
            let program = self.program_in(prefix).context(format!(
                "the install holds no {}",
                super::programs(&[self.engine])
            ))?;
            store::link(
                files::name(prefix).as_ref(),
                &store.root.join("engines").join(self.label()),
            )?;
            Ok(program)
        };
        publish().inspect_err(|_| {
            std::fs::remove_dir_all(prefix).ok();
        })
    }
}

/// Finds a file in the output of `sha256sum`.
fn checksum(sums: &str, name: &str) -> Result<Digest> {
    let listed = sums.lines().filter_map(|line| line.split_once(' '));
    let mut matching = listed.filter(|(_, file)| file.trim().trim_start_matches("./") == name);
    matching
        .find_map(|(digest, _)| digest.parse().ok())
        .context(format!("the release lists no checksum for {name}"))
}
