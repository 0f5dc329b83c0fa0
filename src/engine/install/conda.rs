//! Packages of conda-forge, solved and installed in this process. Its builds run on systems as old as glibc 2.17.

use std::path::Path;

use rattler::install::Installer;
use rattler::package_cache::PackageCache;
use rattler_conda_types::{Channel, MatchSpec, ParseStrictness, RepoDataRecord, Subdir};
use rattler_repodata_gateway::Gateway;
use rattler_solve::{SolverImpl, SolverTask, resolvo};
use rattler_virtual_packages::{Override, VirtualPackageOverrides, VirtualPackages};
use tempfile::TempDir;

use super::CUDA_VERSION;
use super::condarc::CondaSettings;
use crate::error::{Context, Hint, Result};
use crate::os::{self, files};
use crate::store::partial::Workspace;
use crate::store::{self, Store, web};

const CACHE_LOCK: &str = ".cache.lock";

pub(super) async fn install(packages: &[String], prefix: &Path, store: &Store) -> Result<()> {
    // The package cache would otherwise fill a small home.
    let scratch = Workspace::claim(store, "conda")?;
    let installed = install_through(&scratch.0, packages, prefix).await;
    scratch.remove();
    installed
}

async fn install_through(cache: &Path, packages: &[String], prefix: &Path) -> Result<()> {
    let settings = CondaSettings::load()?;
    let client = settings.client()?;
    let subdir = Subdir::current().context("conda-forge has no builds for this machine")?;
    let specs = packages
        .iter()
        .map(|package| MatchSpec::from_str(package, ParseStrictness::Lenient));
    let specs = specs
        .collect::<Result<Vec<_>, _>>()
        .context("cannot understand a package's name")?;
    let gateway = Gateway::builder()
        .with_client(client.clone())
        .with_cache_dir(cache.join("index"))
        .finish();

    let records = solve(&gateway, settings.channel()?, subdir, specs).await?;
    let packages = cache.join("packages");
    let _local_lock = move_lock_to_this_node(&packages)?;
    let installer = Installer::new()
        .with_download_client(client)
        .with_package_cache(PackageCache::new(packages))
        .with_target_platform(subdir);
    installer
        .install(prefix, records)
        .await
        .context("cannot fetch and unpack its packages")
        .hint(files::SPACE_HINT)?;
    Ok(())
}

/// The installer insists on locking its cache, which is ours alone, and a shared file system may have no locks.
fn move_lock_to_this_node(cache: &Path) -> Result<TempDir> {
    let local = files::socket_folder()?;
    files::private_folder(cache)?;
    store::link(&local.path().join(CACHE_LOCK), &cache.join(CACHE_LOCK))?;
    Ok(local)
}

async fn solve(
    gateway: &Gateway,
    channel: Channel,
    subdir: Subdir,
    specs: Vec<MatchSpec>,
) -> Result<Vec<RepoDataRecord>> {
    let index = gateway
        .query([channel], [subdir, Subdir::NoArch], specs.clone())
        .recursive(true)
        .await;
    let index = index
        .context("cannot read conda-forge's index")
        .map_err(web::offline)?;
    os::blocking(move || {
        // A login node has no GPU to find.
        let mut overrides = VirtualPackageOverrides::from_env();
        overrides.cuda = Some(Override::String(CUDA_VERSION.into()));
        let machine =
            VirtualPackages::detect(&overrides, None).context("cannot tell what system this is")?;
        let task = SolverTask {
            virtual_packages: machine.into_generic_virtual_packages().collect(),
            specs,
            ..SolverTask::from_iter(&index)
        };
        Ok(resolvo::Solver
            .solve(task)
            .context("conda-forge has no such build for this machine")?
            .records)
    })
    .await
}
