//! Getting models and engines onto a target: by its own network, or else through this machine.

mod requests;
mod worker;

use std::path::{Path, PathBuf};

pub(crate) use self::requests::{Site, StoreClient, StoreRequest};
pub(crate) use self::worker::serve;
use crate::engine::install::Build;
use crate::engine::{self, Engine};
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::os::role::Role;
use crate::os::{self, files};
use crate::store::{self, Blob, Digest, FileKind, Progress, Reporter, Shape, Source, Stored};
use crate::transport::{Command, Host};
use crate::types::{Reference, StoreSettings, Vendor};

/// Where a model can be had.
pub(crate) enum Found {
    Target(Stored),
    /// The target can download it.
    Network(Source),
    /// The target is offline, and this machine has it...
    Here(Stored),
    /// ...or can download it.
    NetworkFromHere(Source),
}

impl Found {
    pub fn shape(&self) -> &Shape {
        match self {
            Self::Target(stored) | Self::Here(stored) => &stored.shape,
            Self::Network(source) | Self::NetworkFromHere(source) => &source.shape,
        }
    }

    pub fn kinds(&self) -> Vec<FileKind> {
        match self {
            Self::Target(stored) | Self::Here(stored) => stored.kinds(),
            Self::Network(source) | Self::NetworkFromHere(source) => {
                source.files.iter().map(|file| file.role).collect()
            }
        }
    }

    pub fn comes_through_here(&self) -> bool {
        matches!(self, Self::Here(_) | Self::NetworkFromHere(_))
    }

    /// Whether it is on the target, and needs no download.
    pub fn is_in_place(&self) -> bool {
        matches!(self, Self::Target(_))
    }

    /// Whether the converter will be needed on the target.
    pub fn converts_on_target(&self) -> bool {
        matches!(self, Self::Target(_) | Self::Network(_))
            && self.kinds().contains(&FileKind::Unconverted)
    }
}

pub(crate) struct Provisioner<'a> {
    pub target: StoreClient,
    /// This machine's own store, if the target is another machine.
    pub local_settings: Option<StoreSettings>,
    pub may_install: bool,
    pub report: Reporter<'a>,
}

impl<'a> Provisioner<'a> {
    async fn here(&mut self, error: Error) -> Result<Provisioner<'a>> {
        let Some(settings) = &self.local_settings else {
            return Err(error);
        };
        let host = Host::here(None, false).await?;
        let stream = host
            .pipe(Command::new(Role::Store.argv(&host.installed.agent, &[])))
            .await?;
        let target = StoreClient::begin(stream, settings, &[]).await?;
        Ok(Provisioner {
            target,
            local_settings: None,
            ..*self
        })
    }

    pub async fn ask<T: serde::de::DeserializeOwned>(
        &mut self,
        request: StoreRequest,
    ) -> Result<T> {
        self.target.ask(request, self.report).await
    }

    /// Finds a model and its shape, and downloads no more than its header.
    pub async fn find(&mut self, reference: &Reference) -> Result<Found> {
        if let Some(stored) = self.ask(StoreRequest::Locate(reference.clone())).await? {
            return Ok(Found::Target(stored));
        }
        if let Reference::Path(path) = reference {
            let only_here = self.local_settings.is_some()
                && files::expand(path).is_ok_and(|path| path.is_file());
            let error = store::no_such_file(path, &self.target.site.hostname);
            if !only_here {
                return Err(error);
            }
            let hint = format!(
                "it is on this machine: copy it there with `llmjob models push {path}` and the same --on"
            );
            return Err(error.with_hint(hint));
        }
        match self.ask(StoreRequest::Resolve(reference.clone())).await {
            Err(error) if error.kind() == Kind::Offline => self.find_here(reference, error).await,
            source => source.map(Found::Network),
        }
    }

    /// Finds a model on this machine or its network, to be uploaded. Fails with `otherwise` if this is the target.
    pub async fn find_here(&mut self, reference: &Reference, otherwise: Error) -> Result<Found> {
        let mut here = self.here(otherwise).await?;
        match here.ask(StoreRequest::Locate(reference.clone())).await? {
            Some(stored) => Ok(Found::Here(stored)),
            None => here
                .ask(StoreRequest::Resolve(reference.clone()))
                .await
                .map(Found::NetworkFromHere),
        }
    }

    /// Puts a model in the target's store. A login node leaves safetensors for the first job to convert.
    pub async fn obtain(&mut self, reference: &Reference, found: Found) -> Result<Stored> {
        let on_this_machine = match found {
            Found::Target(stored) => return self.converted(reference, stored).await,
            Found::Network(source) => match self.ask(StoreRequest::Pull(source.clone())).await {
                // Some sites let the listing through, and not the files.
                Err(error) if error.kind() == Kind::Offline && self.local_settings.is_some() => {
                    Found::Network(source)
                }
                pulled => return self.converted(reference, pulled?).await,
            },
            Found::Here(stored) => Found::Target(stored),
            Found::NetworkFromHere(source) => Found::Network(source),
        };
        let mut here = self
            .here(Error::new("the model is on this machine already"))
            .await?;
        let stored = Box::pin(here.obtain(reference, on_this_machine)).await?;
        self.push(reference, &stored).await
    }

    async fn converted(&mut self, reference: &Reference, stored: Stored) -> Result<Stored> {
        if stored.file(FileKind::Unconverted).is_none() || self.target.site.login_node {
            return Ok(stored);
        }
        let vendor = self.target.site.gpus.vendor;
        let (_, converter) = self
            .engine(&[Engine::CONVERTER], vendor)
            .await
            .context(format!("cannot convert {reference}"))?;
        self.ask(StoreRequest::Convert {
            reference: reference.clone(),
            converter,
        })
        .await
    }

    /// Copies a model from this machine. A file of the user's own is known there by its name.
    pub async fn push(&mut self, reference: &Reference, stored: &Stored) -> Result<Stored> {
        let reference = match reference {
            Reference::Path(path) => Reference::Path(files::name(path.as_ref())),
            other => other.clone(),
        };
        let mut pieces = Vec::new();
        for store::File {
            role,
            name,
            path,
            size,
            digest,
        } in stored.files.iter().cloned()
        {
            let digest = match digest {
                Some(digest) => digest,
                None => {
                    (self.report)(Progress::step(format!("hashing {name}")));
                    os::blocking(move || Digest::of_file(&path)).await?
                }
            };
            pieces.push(Blob {
                role,
                name,
                size,
                digest,
            });
        }
        self.ask::<()>(StoreRequest::Record {
            reference: reference.clone(),
            pieces: pieces.clone(),
        })
        .await?;
        for (piece, file) in pieces.iter().zip(&stored.files) {
            self.target
                .upload(piece, &file.path, self.report)
                .await
                .context(format!("cannot upload {reference}"))?;
        }
        self.ask(StoreRequest::Landed(reference)).await
    }

    /// The first of `engines` that the target has.
    pub async fn installed(
        &mut self,
        engines: &[Engine],
        vendor: Option<Vendor>,
    ) -> Result<Option<(Engine, PathBuf)>> {
        for &engine in engines {
            if let Some(path) = self
                .ask(StoreRequest::FindEngine(Build { engine, vendor }))
                .await?
            {
                return Ok(Some((engine, path)));
            }
        }
        Ok(None)
    }

    /// The first of `engines` that could be installed there.
    pub fn installable(&self, engines: &[Engine], vendor: Option<Vendor>) -> Result<Build> {
        let site = &self.target.site;
        let missing = Error::new(format!(
            "there is no {} on {}",
            engine::programs(engines),
            site.hostname
        ));
        let provide =
            "put it on PATH there, or give `setup` lines or an `engine-path` in the profile";
        if !self.may_install {
            return Err(missing.with_hint(format!("leave out --no-install; or {provide}")));
        }
        let can_install = |build: &Build| {
            (site.has_conda && build.conda_package().is_some())
                || build.has_release_for(&site.platform)
        };
        let first_of = |engines: &[Engine]| {
            engines
                .iter()
                .map(|&engine| Build { engine, vendor })
                .find(can_install)
        };
        first_of(engines).ok_or_else(|| {
            let other = first_of(&Engine::usual())
                .map(|build| format!("use --engine {}; or ", build.engine));
            missing
                .because("llmjob cannot install it for these GPUs")
                .with_hint(other.unwrap_or_default() + provide)
        })
    }

    /// One of `engines`, installed if need be.
    pub async fn engine(
        &mut self,
        engines: &[Engine],
        vendor: Option<Vendor>,
    ) -> Result<(Engine, PathBuf)> {
        if let Some(found) = self.installed(engines, vendor).await? {
            return Ok(found);
        }
        let build = self.installable(engines, vendor)?;
        let mut conda_failure = None;
        if self.target.site.has_conda && build.conda_package().is_some() {
            match self.ask(StoreRequest::InstallFromConda(build)).await {
                Ok(path) => return Ok((build.engine, path)),
                Err(error) => conda_failure = Some(error),
            }
        }
        let mut builds = engines.iter().map(|&engine| Build { engine, vendor });
        let outcome = match (
            builds.find(|build| build.has_release_for(&self.target.site.platform)),
            conda_failure,
        ) {
            (Some(build), None) => self.unpack(build).await,
            (Some(build), Some(first)) => self
                .unpack(build)
                .await
                .map_err(|then| then.during(format!("{first:#}; and then"))),
            (None, failure) => {
                Err(failure.unwrap_or(Error::new("its makers publish no build for these GPUs")))
            }
        };
        outcome
            .context(format!("cannot install {}", build.label()))
            .hint("install the engine yourself, and put it on PATH")
    }

    async fn unpack(&mut self, build: Build) -> Result<(Engine, PathBuf)> {
        let platform = self.target.site.platform.clone();
        let store = self.target.site.store.display();
        (self.report)(Progress::step(format!(
            "installing {} from its makers' release into {store}",
            build.label()
        )));
        let archives = match self
            .ask(StoreRequest::FetchArchives(build, platform.clone()))
            .await
        {
            Err(error) if error.kind() == Kind::Offline => {
                let mut here = self.here(error).await?;
                let archives: Vec<Blob> = here
                    .ask(StoreRequest::FetchArchives(build, platform))
                    .await?;
                for archive in &archives {
                    let path = store::blob_in(Path::new(&here.target.site.store), archive.digest);
                    self.target.upload(archive, &path, self.report).await?;
                }
                archives
            }
            archives => archives?,
        };
        Ok((
            build.engine,
            self.ask(StoreRequest::Unpack(build, archives)).await?,
        ))
    }
}
