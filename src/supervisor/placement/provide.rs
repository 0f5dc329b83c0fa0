//! Finding each model's engine on the target, and putting there whatever is missing.

use std::path::PathBuf;

use super::Placer;
use super::pool::PoolTerms;
use super::resolve::Candidate;
use crate::config::Model;
use crate::engine::install::{EngineProgram, Hardware, Lead, Need, Purpose, image};
use crate::engine::{Engine, convert};
use crate::error::{Context, Error, Hint, Result};
use crate::provision::{Provisioner, calls};
use crate::registry::layout::Layout;
use crate::store::{Outline, as_safetensors};
use crate::types::units::{GIB, Size};
use crate::types::{Isolation, PoolId, Vendor};

impl Candidate {
    fn settle(&mut self, program: EngineProgram) {
        self.engine = Some(program.engine);
        self.program = Some(program.path.to_string_lossy().into());
        self.version = program.version;
    }

    fn remote_image(&self) -> Option<&String> {
        self.options
            .engine
            .image
            .as_ref()
            .filter(|name| image::is_remote(name))
    }

    fn need(&self, hardware: Hardware, may_install: bool) -> Need {
        Need {
            engines: self.engines.clone(),
            hardware,
            purpose: Purpose::Serve(self.outline.clone().map(Box::new)),
            may_install,
        }
    }
}

impl Placer<'_> {
    /// Settles each engine that is there already, and checks that the others could be installed.
    pub(super) async fn find_engines(
        &self,
        candidates: &mut [Candidate],
        terms: &PoolTerms,
        mut store: Option<&mut Provisioner<'_>>,
    ) -> Result<()> {
        for candidate in candidates.iter_mut() {
            self.keep_safetensors_on_gpus(candidate, terms, store.as_deref_mut())
                .await?;
        }
        let Some(store) = store else { return Ok(()) };
        for candidate in candidates
            .iter_mut()
            .filter(|one| one.program.is_none() && one.options.engine.image.is_none())
        {
            let need = candidate.need(
                terms.hardware_for(&candidate.options.resources),
                store.may_install,
            );
            if !find_named_program(candidate, &need, store).await? {
                self.find_engine(candidate, need, store).await?;
            }
        }
        Ok(())
    }

    /// A repository that has no GGUF file is converted only where the engine for its safetensors cannot run.
    async fn keep_safetensors_on_gpus(
        &self,
        candidate: &mut Candidate,
        terms: &PoolTerms,
        mut store: Option<&mut Provisioner<'_>>,
    ) -> Result<()> {
        let options = &candidate.options.engine;
        let is_open = options.asked_engine().is_none()
            && options.engine_path.is_none()
            && options.image.is_none();
        let is_on_gpus = terms.gives_gpus(&candidate.options.resources) && !options.allow_cpu;
        let can_keep = |outline: &Outline| {
            convert::is_awaited(outline) && Engine::FOR_THROUGHPUT.refusal(outline, None).is_none()
        };
        let reference = candidate.model.reference.as_ref().and_then(as_safetensors);
        if !is_open
            || !is_on_gpus
            || reference.is_none()
            || !candidate.outline.as_ref().is_some_and(can_keep)
        {
            return Ok(());
        }
        if let Some(store) = &mut store {
            let need = Need {
                engines: vec![Engine::FOR_THROUGHPUT],
                ..candidate.need(
                    terms.hardware_for(&candidate.options.resources),
                    store.may_install,
                )
            };
            if store.call(calls::FindEngine(need)).await?.leads.is_empty() {
                return Ok(());
            }
        }
        let model = Model {
            reference,
            ..candidate.model.clone()
        };
        *candidate = self.resolve_one(candidate.id, model, store).await?;
        candidate.keeps_safetensors = true;
        Ok(())
    }

    /// On a cluster a home has a small quota, and to fill it stops the user's other work too.
    pub(super) fn warn_of_filling_home(&self, candidates: &[Candidate], store: &Provisioner<'_>) {
        let is_missing =
            |one: &&Candidate| one.found.as_ref().is_some_and(|found| !found.is_in_place());
        let shapes = candidates
            .iter()
            .filter(is_missing)
            .filter_map(Candidate::shape);
        let bytes = shapes.fold(0, |sum: u64, shape| sum.saturating_add(shape.weights));
        let site = &store.target.host;
        if self.connection.features.is_scheduled
            && site.is_store_in_home
            && self.site.store.is_none()
            && bytes > GIB
        {
            self.warn(format!(
                "{} will go into your home, at {}; --store names a folder with more room",
                Size(bytes).rounded(),
                site.store.display()
            ));
        }
    }

    async fn find_engine(
        &self,
        candidate: &mut Candidate,
        need: Need,
        store: &mut Provisioner<'_>,
    ) -> Result<()> {
        let name = candidate.model.name.clone();
        let leads = store
            .leads(&need)
            .await
            .context(format!("cannot serve {name}"))?;
        match leads.into_iter().next() {
            Some(Lead::Present(program)) => {
                self.note(format!("{name} will run on {}", program.path.display()));
                candidate.settle(program);
            }
            Some(Lead::Installable(build)) => {
                if self.is_dry_run {
                    self.note(format!(
                        "{} would be installed into {}",
                        build.label(),
                        store.target.host.store.display()
                    ));
                }
                let depends_on_driver = matches!(build.vendor, Some(Vendor::Nvidia | Vendor::Amd));
                if depends_on_driver
                    && self.connection.features.is_scheduled
                    && need.hardware.compatibility.driver.is_none()
                {
                    self.warn(format!(
                        "no job has yet seen the nodes' driver, so {} assumes a recent one; `llmjob doctor --job` finds out, or `gpu-driver` in a profile says",
                        build.label()
                    ));
                }
                // It is sized for this one, though the install may yet fall back on another.
                candidate
                    .engines
                    .sort_by_key(|engine| *engine != build.engine);
                candidate.install = Some(need);
            }
            None => {}
        }
        Ok(())
    }
}

/// Returns whether the user has named one, by a command or by `engine-path`.
async fn find_named_program(
    candidate: &mut Candidate,
    need: &Need,
    store: &mut Provisioner<'_>,
) -> Result<bool> {
    let options = &candidate.options.engine;
    let command = options
        .command
        .as_deref()
        .and_then(shlex::split)
        .and_then(|words| words.into_iter().next());
    let (Some(name), Some(engine)) = (command.or(options.engine_path.clone()), candidate.engine)
    else {
        return Ok(false);
    };
    let path: Option<PathBuf> = store.call(calls::FindProgram(name.clone())).await?;
    let path = path
        .context(format!(
            "there is no program {name} on {}",
            store.target.host.hostname
        ))
        .hint("give its full path, or `setup` lines in the profile that put it on PATH")?;
    let version = store.call(calls::VersionAt(engine, path.clone())).await?;
    let program = EngineProgram {
        engine,
        path,
        version,
    };
    if let Some(obstacle) = store
        .call(calls::Examine(program.clone(), need.clone()))
        .await?
    {
        let error = Error::new(format!("cannot serve {}", candidate.model.name)).because(obstacle);
        return Err(error.with_hint(
            "name a newer build in `engine-path`, or leave it out and llmjob finds or installs one",
        ));
    }
    candidate.settle(program);
    Ok(true)
}

/// Whether [`provide`] has anything to do.
pub(super) fn is_missing_something(candidate: &Candidate) -> bool {
    let mut all = candidate
        .found
        .iter()
        .chain(candidate.found_adapters.iter().map(|(_, found)| found));
    let is_unconverted = candidate.found.is_some() && candidate.needs_converting();
    candidate.install.is_some()
        || candidate.remote_image().is_some()
        || all.any(|found| !found.is_in_place())
        || is_unconverted
}

pub(super) async fn provide(candidate: &mut Candidate, store: &mut Provisioner<'_>) -> Result<()> {
    if let Some(address) = candidate.remote_image() {
        store.call(calls::PullImage(address.clone())).await?;
    }
    if let Some(need) = candidate.install.take() {
        candidate.settle(store.engine(&need).await?);
    }
    for (reference, found) in std::mem::take(&mut candidate.found_adapters) {
        store.obtain(&reference, found).await?;
    }
    let (Some(found), Some(reference)) = (candidate.found.take(), &candidate.model.reference)
    else {
        return Ok(());
    };
    let stored = store.obtain(reference, found).await?;
    if candidate
        .likely_engine()
        .is_some_and(|engine| engine.converts(&stored.outline))
    {
        let isolation = if candidate.options.engine.no_isolate {
            Isolation::Off
        } else {
            Isolation::Required
        };
        store.convert(reference, stored, isolation).await?;
    }
    Ok(())
}

/// Writes into the layout what has been settled of each engine.
pub(super) fn note_engines(layout: &mut Layout, pool: PoolId, candidates: &[Candidate]) {
    for candidate in candidates {
        if let Some(member) = layout.member_mut(pool, candidate.id) {
            member.engine = candidate.engine;
            member.program.clone_from(&candidate.program);
            member.version = candidate.version;
        }
    }
}
