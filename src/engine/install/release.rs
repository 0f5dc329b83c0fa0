//! An engine from the archives that upstream publishes.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::Path;
use std::process::{Output, Stdio};

use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files};
use crate::store::web::{self, Web};
use crate::store::{Blob, Digest, FileKind, Progress, Remote, Reporter, Store};
use crate::text;

/// The driver's own library, which a login node need not have.
const DRIVER_LIBRARY: &str = "libcuda.so";

/// Archives among a project's releases on GitHub, which unpack over each other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct UpstreamRelease {
    pub repository: String,
    pub tag: String,
    pub archives: Vec<String>,
    /// The file that lists their SHA-256. Without one, GitHub is asked for those that it has recorded.
    pub checksums: Option<String>,
    /// Whether each holds one folder, whose contents belong beside the others'.
    pub is_wrapped: bool,

    /// The library beside the program that drives the GPUs. The program starts without it, and then uses the CPU.
    pub gpu_library: Option<String>,
}

/// A release, as GitHub's API describes it.
#[derive(Deserialize)]
struct ReleaseRecord {
    assets: Vec<Asset>,
}

#[derive(Deserialize)]
struct Asset {
    name: String,
    digest: Option<Digest>,
}

impl UpstreamRelease {
    /// By the archive's name. `None` if none can be had: GitHub answers an address only 60 times an hour, and a mirror
    /// need not have its API.
    async fn digests(&self, web: &Web, base: &str) -> Result<Option<HashMap<String, Digest>>> {
        if let Some(file) = &self.checksums {
            let listing = web::document(web.get(&format!("{base}/{file}"), &[]).await?).await?;
            return Ok(Some(checksums(&String::from_utf8_lossy(&listing))));
        }
        let url = format!(
            "{}/repos/{}/releases/tags/{}",
            web.origins.releases_api(),
            self.repository,
            self.tag
        );
        let Ok(response) = web.get(&url, &[]).await else {
            return Ok(None);
        };
        let record: ReleaseRecord = serde_json::from_slice(&web::document(response).await?)
            .context(format!("cannot understand {url}"))?;
        let digests = record
            .assets
            .into_iter()
            .filter_map(|asset| Some((asset.name, asset.digest?)));
        Ok(Some(digests.collect()))
    }
    /// Downloads the archives, which may be for another machine.
    pub async fn fetch(&self, store: &Store, report: Reporter<'_>) -> Result<Vec<Blob>> {
        let web = store.web()?;
        let base = format!(
            "{}/{}/releases/download/{}",
            web.origins.releases(),
            self.repository,
            self.tag
        );
        let digests = self.digests(&web, &base).await?;
        if digests.is_none() {
            report(Progress::step(
                "the release's digests cannot be had, so its archives are taken as they come"
                    .into(),
            ));
        }
        let mut pieces = Vec::new();
        for name in self.archives.iter().cloned() {
            let url = format!("{base}/{name}");
            let size = web
                .get(&url, &[])
                .await?
                .content_length()
                .context(format!("the size of {name} is unknown"))?;
            let listed = |digests: &HashMap<String, Digest>| {
                digests
                    .get(&name)
                    .copied()
                    .context(format!("the release lists no checksum for {name}"))
            };
            let digest = digests.as_ref().map(listed).transpose()?;
            let remote = Remote {
                role: FileKind::Unconverted,
                name,
                url,
                size,
                digest,
            };
            pieces.push(remote.as_blob(store.fetch(&web, &remote, files::DEFAULT, report).await?));
        }
        Ok(pieces)
    }

    /// Unpacks archives that are in the store, and drops them.
    pub(super) fn unpack(&self, store: &Store, archives: &[Blob], prefix: &Path) -> Result<()> {
        let unpack = |archive: &Blob| {
            let file = fs::File::open(store.blob(archive.digest))?;
            // `unpack` refuses any entry that would land outside the prefix.
            if archive.name.ends_with(".zst") {
                tar::Archive::new(zstd::Decoder::new(file)?).unpack(prefix)
            } else {
                tar::Archive::new(flate2::read::GzDecoder::new(file)).unpack(prefix)
            }
        };
        let unpacked = archives.iter().try_for_each(|archive| {
            unpack(archive).context(format!("cannot unpack {}", archive.name))
        });
        store.drop_unrecorded(archives.iter().map(|archive| archive.digest).collect());
        unpacked.hint(files::SPACE_HINT)?;
        if self.is_wrapped {
            unwrap_folders(prefix)
                .context(format!("cannot write to {}", prefix.display()))
                .hint(files::SPACE_HINT)?;
        }
        Ok(())
    }

    /// Upstream builds on a new system, against libraries that a site's may lack.
    pub(super) async fn check_loads(&self, program: &Path, engine: Engine) -> Result<()> {
        let problem = format!("it does not load on {}", os::hostname());
        let version = run(program, "--version".as_ref(), engine.offline_env())
            .await
            .context(&problem)?;
        if !version.status.success() {
            return Err(Error::new(problem).because(text::last_lines(
                &String::from_utf8_lossy(&version.stderr),
                2,
            )));
        }
        let Some(library) = self
            .gpu_library
            .as_ref()
            .map(|name| program.with_file_name(name))
        else {
            return Ok(());
        };
        let listing = run("ldd".as_ref(), &library, &[])
            .await
            .map(|output| [output.stdout, output.stderr].concat());
        let listing = String::from_utf8_lossy(&listing.unwrap_or_default()).into_owned();
        match listing
            .lines()
            .find(|line| line.contains("not found") && !line.contains(DRIVER_LIBRARY))
        {
            Some(missing) => Err(Error::new(problem).because(missing)),
            None => Ok(()),
        }
    }
}

async fn run(program: &Path, argument: &Path, env: &[(&str, &str)]) -> io::Result<Output> {
    tokio::process::Command::new(program)
        .arg(argument)
        .envs(env.iter().copied())
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output()
        .await
}

fn unwrap_folders(prefix: &Path) -> io::Result<()> {
    for folder in files::entries(prefix)
        .into_iter()
        .filter(|path| path.is_dir() && !path.is_symlink())
    {
        for path in files::entries(&folder) {
            fs::rename(&path, prefix.join(files::name(&path)))?;
        }
        fs::remove_dir(folder)?;
    }
    Ok(())
}

/// Reads the output of `sha256sum`.
fn checksums(listing: &str) -> HashMap<String, Digest> {
    let entry = |line: &str| {
        let (digest, file) = line.split_once(' ')?;
        Some((
            file.trim().trim_start_matches("./").into(),
            digest.parse().ok()?,
        ))
    };
    listing.lines().filter_map(entry).collect()
}
