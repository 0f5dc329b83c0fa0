//! Finding each model's engine on the target, and putting there whatever is missing.

use std::path::PathBuf;

use super::Planning;
use super::pool::PoolTerms;
use super::resolve::{Candidate, Install};
use crate::engine::Engine;
use crate::error::{Context, Hint, Result};
use crate::provision::{Provisioner, StoreRequest};
use crate::store::FileKind;
use crate::supervisor::layout::Layout;
use crate::types::Vendor;

impl Planning<'_> {
    /// Settles each engine that is there already, and checks that the others could be installed.
    pub(super) async fn find_engines(
        &self,
        candidates: &mut [Candidate],
        layout: &Layout,
        terms: &PoolTerms,
        store: Option<&mut Provisioner<'_>>,
    ) -> Result<()> {
        let Some(store) = store else { return Ok(()) };
        for candidate in candidates
            .iter_mut()
            .filter(|one| one.program.is_none() && one.options.engine.image.is_none())
        {
            let gpus = layout
                .group_of(candidate.id)
                .map_or(0, |group| group.gpus.count);
            self.find_engine(candidate, terms.vendor_of(gpus), store)
                .await?;
        }
        Ok(())
    }

    async fn find_engine(
        &self,
        candidate: &mut Candidate,
        vendor: Option<Vendor>,
        store: &mut Provisioner<'_>,
    ) -> Result<()> {
        let options = &candidate.options.engine;
        let command = options
            .command
            .as_deref()
            .and_then(shlex::split)
            .and_then(|words| words.into_iter().next());
        if let Some(name) = command.or(options.engine_path.clone()) {
            let path: Option<PathBuf> = store.ask(StoreRequest::FindProgram(name.clone())).await?;
            let path = path
                .context(format!(
                    "there is no program {name} on {}",
                    store.target.site.hostname
                ))
                .hint("give its full path, or `setup` lines in the profile that put it on PATH")?;
            candidate.program = Some(path.to_string_lossy().into());
            return Ok(());
        }
        if let Some((engine, path)) = store.installed(&candidate.engines, vendor).await? {
            self.note(format!(
                "{} will run on {}",
                candidate.model.name,
                path.display()
            ));
            candidate.engine = Some(engine);
            candidate.program = Some(path.to_string_lossy().into());
            return Ok(());
        }
        // The converter is needed anyway, and one install is better than two.
        if candidate.needs_converting() {
            candidate
                .engines
                .sort_by_key(|engine| *engine != Engine::CONVERTER);
        }
        let build = store.installable(&candidate.engines, vendor)?;
        if self.is_dry_run {
            self.note(format!(
                "{} would be installed into {}",
                build.label(),
                store.target.site.store.display()
            ));
        }
        candidate.install = Some(Install { vendor });
        Ok(())
    }
}

/// Whether [`provide`] has anything to do.
pub(super) fn is_missing_something(candidate: &Candidate) -> bool {
    let is_elsewhere = candidate
        .found
        .as_ref()
        .is_some_and(|found| !found.is_in_place());
    candidate.install.is_some() || is_elsewhere || candidate.needs_converting()
}

pub(super) async fn provide(candidate: &mut Candidate, store: &mut Provisioner<'_>) -> Result<()> {
    if let Some(Install { vendor }) = candidate.install.take() {
        let (engine, path) = store.engine(&candidate.engines, vendor).await?;
        candidate.engine = Some(engine);
        candidate.program = Some(path.to_string_lossy().into());
    }
    let (Some(found), Some(reference)) = (candidate.found.take(), &candidate.model.reference)
    else {
        return Ok(());
    };
    let stored = store.obtain(reference, found).await?;
    if stored.file(FileKind::Unconverted).is_some() && candidate.engine != Some(Engine::CONVERTER) {
        store
            .engine(&[Engine::CONVERTER], None)
            .await
            .context(format!("cannot prepare to convert {reference}"))?;
    }
    Ok(())
}

/// Writes into the layout what has been settled of each engine.
pub(super) fn note_engines(layout: &mut Layout, candidates: &[Candidate]) {
    for candidate in candidates {
        if let Some(member) = layout.member_mut(candidate.id) {
            member.engine = candidate.engine;
            member.program.clone_from(&candidate.program);
        }
    }
}
