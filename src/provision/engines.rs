//! Getting an engine onto a target.

use std::path::Path;

use super::{Provisioner, calls};
use crate::engine::install::{Build, EngineProgram, Lead, Need, Recipe, Search, UpstreamRelease};
use crate::engine::{self, Engine, Weights};
use crate::error::{Error, Kind, Result};
use crate::store::{self, Blob, Progress};

const PROVIDE: &str =
    "put it on PATH there, or give `setup` lines, an `engine-path` or an `image` in the profile";

impl Provisioner<'_> {
    /// The ways to meet a need, best first. There is at least one.
    pub async fn leads(&mut self, need: &Need) -> Result<Vec<Lead>> {
        let search: Search = self.call(calls::FindEngine(need.clone())).await?;
        if !search.leads.is_empty() {
            return Ok(search.leads);
        }
        let programs = engine::programs(&need.engines);
        let suitable = if search.obstacles.is_empty() {
            ""
        } else {
            "suitable "
        };
        let error = Error::new(format!(
            "there is no {suitable}{programs} on {}",
            self.target.host.hostname
        ));
        let hint = if search.is_install_forbidden {
            format!("leave out --no-install; or {PROVIDE}")
        } else if let Some(other) = search.other_engines.first() {
            format!("use --engine {other}, which llmjob can install there; or {PROVIDE}")
        } else {
            other_ways(need)
        };
        Err(error.because(search.obstacles.join("\n")).with_hint(hint))
    }

    /// The best engine that the target has, or that turns out to be installable there.
    pub async fn engine(&mut self, need: &Need) -> Result<EngineProgram> {
        let mut failures: Vec<Error> = Vec::new();
        for lead in self.leads(need).await? {
            if let Some(failure) = failures.last() {
                (self.report)(Progress::step(format!("{failure:#}")));
            }
            let build = match lead {
                Lead::Present(program) => return Ok(program),
                Lead::Installable(build) => build,
            };
            match self.install(&build, need).await {
                Ok(program) => return Ok(program),
                Err(error) if error.kind() == Kind::Unanswered => return Err(error),
                Err(error) => failures.push(error.during(format!(
                    "cannot install {} from {}",
                    build.label(),
                    build.origin()
                ))),
            }
        }
        // The first was the best, so its remedy is the one to give.
        let remedy = failures
            .first()
            .and_then(Error::hint)
            .map(|hint| format!("{hint}; or "))
            .unwrap_or_default();
        let reasons: Vec<_> = failures
            .iter()
            .map(|failure| format!("{failure:#}"))
            .collect();
        let error = Error::new(format!(
            "cannot install {}",
            engine::programs(&need.engines)
        ));
        Err(error
            .because(reasons.join("\n"))
            .with_hint(remedy + &other_ways(need)))
    }

    async fn install(&mut self, build: &Build, need: &Need) -> Result<EngineProgram> {
        let store = self.target.host.store.display();
        (self.report)(Progress::step(format!(
            "installing {} from {} into {store}",
            build.label(),
            build.origin()
        )));
        let archives = match &build.recipe {
            Recipe::Release(release) => self.archives(release).await?,
            Recipe::Conda(_) | Recipe::Wheels(_) => Vec::new(),
        };
        let program: EngineProgram = self.call(calls::Install(build.clone(), archives)).await?;
        match self
            .call(calls::Examine(program.clone(), need.clone()))
            .await?
        {
            Some(obstacle) => Err(Error::new(obstacle)),
            None => Ok(program),
        }
    }

    /// Puts them in the target's store, through this machine if need be.
    async fn archives(&mut self, release: &UpstreamRelease) -> Result<Vec<Blob>> {
        let offline = match self.call(calls::FetchArchives(release.clone())).await {
            Err(error) if error.kind() == Kind::Offline => error,
            archives => return archives,
        };
        let mut here = self.here(offline).await?;
        let archives: Vec<Blob> = here.call(calls::FetchArchives(release.clone())).await?;
        for archive in &archives {
            let path = store::blob_in(Path::new(&here.target.host.store), archive.digest);
            self.target.upload(archive, &path, self.report).await?;
        }
        Ok(archives)
    }
}

fn other_ways(need: &Need) -> String {
    if need
        .engines
        .iter()
        .all(|engine| engine.weights() == Weights::Safetensors)
        && let Some(usual) = Engine::usual().first()
    {
        return format!(
            "{PROVIDE}; or serve a GGUF build of the model on {}",
            usual.title()
        );
    }
    PROVIDE.into()
}
