//! Finding each model and its size, and the engines that could load it. No more than a header is downloaded.

use super::Placer;
use crate::config::{Model, ModelOptions};
use crate::engine::fit::Sizing;
use crate::engine::install::Need;
use crate::engine::{self, Engine, EngineOptions, Version, Waivers};
use crate::error::{Error, Kind, Result};
use crate::provision::{Found, Provisioner};
use crate::store::{FileKind, Outline, Shape, Store};
use crate::types::{ModelId, Reference, StoreSettings, is_commit};

/// A model on its way into a layout.
pub(in crate::supervisor) struct Candidate {
    pub id: ModelId,
    pub(super) model: Model,
    pub(super) options: ModelOptions,
    /// Where it and its adapters can be had, until they have been put on the target.
    pub(super) found: Option<Found>,
    pub(super) found_adapters: Vec<(Reference, Found)>,
    /// Unknown for an engine that brings its own weights, and for a model that only its job can see.
    pub(super) outline: Option<Outline>,
    /// The commit at which its repository's code is trusted.
    pub(super) revision: Option<String>,
    /// Whether its repository's safetensors are served as they are, though its name does not ask for that.
    pub(super) keeps_safetensors: bool,
    /// Set if the endpoint's one batch needs less context than the model would get.
    pub(super) reduced_context: Option<u32>,
    /// Those that would do, best first.
    pub(super) engines: Vec<Engine>,
    /// The one that will serve it, and its executable, as far as they are settled.
    pub(super) engine: Option<Engine>,
    pub(super) program: Option<String>,
    pub(super) version: Option<Version>,
    /// Set if an engine has yet to be installed for it.
    pub(super) install: Option<Need>,
}

impl Candidate {
    pub(super) fn shape(&self) -> Option<&Shape> {
        self.outline.as_ref().map(|outline| &outline.shape)
    }

    /// The engine to size it for.
    pub(super) fn likely_engine(&self) -> Option<Engine> {
        self.engine.or(self.engines.first().copied())
    }

    pub(super) fn sizing(&self) -> Option<Sizing<'_>> {
        let sizing = sizing(
            &self.model,
            &self.options,
            self.likely_engine()?,
            self.shape()?,
        );
        Some(Sizing {
            version: self.version,
            context: self.reduced_context.or(sizing.context),
            ..sizing
        })
    }

    pub(super) fn needs_converting(&self) -> bool {
        self.likely_engine()
            .zip(self.outline.as_ref())
            .is_some_and(|(engine, outline)| engine.converts(outline))
    }
}

pub(super) fn sizing<'a>(
    model: &'a Model,
    options: &ModelOptions,
    engine: Engine,
    shape: &'a Shape,
) -> Sizing<'a> {
    Sizing {
        name: &model.name,
        engine,
        version: None,
        shape,
        nodes: options.resources.nodes(),
        context: options.engine.context(),
        parallel: engine
            .concurrency_in(&options.engine.engine_arg)
            .or(options.engine.parallel),
        advised_context: model.advised_context,
        preferred_context: options.engine.preferred_context(),
    }
}

impl Placer<'_> {
    pub(super) async fn resolve(
        &self,
        models: impl IntoIterator<Item = ModelId>,
        mut store: Option<&mut Provisioner<'_>>,
    ) -> Result<Vec<Candidate>> {
        let mut candidates = Vec::new();
        for id in models {
            if let Some(model) = self.desired.models.get(&id).cloned() {
                candidates.push(self.resolve_one(id, model, store.as_deref_mut()).await?);
            }
        }
        Ok(candidates)
    }

    pub(super) async fn resolve_one(
        &self,
        id: ModelId,
        model: Model,
        mut store: Option<&mut Provisioner<'_>>,
    ) -> Result<Candidate> {
        let options = self.options_of(&model).clone();
        let asked = options.engine.asked_engine();
        if let Some(store) = &mut store {
            store.check_names(&model.bare_words).await?;
        }
        let waivers = Waivers {
            arguments: &options.engine.engine_arg,
            ignored_settings: &options.engine.ignore_setting,
            trusts_code: options.engine.trust_remote_code,
        };
        let mut revision = None;
        let mut found = None;
        let mut outline = None;
        if let Some(reference) = &model.reference {
            found = self
                .find(reference, &options.engine, store.as_deref_mut())
                .await?;
            outline = found.as_ref().map(|found| found.outline().clone());
            if let Some(outline) = &outline {
                engine::check_servable(reference, outline, waivers)?;
                self.note_chosen_file(reference, outline);
            }
            if waivers.trusts_code {
                revision = self.pin(reference, found.as_ref())?;
            }
        }
        let mut found_adapters = Vec::new();
        for adapter in &model.adapters {
            let Some(found) = self
                .find(&adapter.reference, &options.engine, store.as_deref_mut())
                .await?
            else {
                continue;
            };
            if let Some(outline) = &mut outline {
                engine::check_adapter(&adapter.reference, found.outline(), outline, waivers)?;
                outline.add_adapter(found.outline());
            }
            found_adapters.push((adapter.reference.clone(), found));
        }

        let engine = asked.or(options.engine.engine_path.as_deref().map(Engine::at_path));
        let mut engines = match &outline {
            Some(outline) => {
                let able = Engine::candidates(engine, &model.name, outline)?;
                engine::with_required_tools(able, &model.name, outline, &options.engine)?
            }
            None => engine.map_or_else(Engine::usual, |engine| vec![engine]),
        };
        if let Some(workload) = &self.desired.workload {
            engines = engine::fit_for_workload(engines, &model.name, outline.as_ref(), workload)?;
        }
        if let Some((engine, outline)) = engine.zip(outline.as_ref())
            && let Some(drawback) = engine.drawback(outline)
        {
            self.warn(format!(
                "{} does not suit {}: {drawback}",
                model.name,
                engine.title()
            ));
        }
        let mut candidate = Candidate {
            id,
            model,
            options,
            found,
            found_adapters,
            outline,
            revision,
            keeps_safetensors: false,
            reduced_context: None,
            engines,
            engine,
            program: None,
            version: None,
            install: None,
        };
        self.settle_engine_in_image(&mut candidate)?;
        candidate.reduced_context = self.context_for_workload(&candidate);
        Ok(candidate)
    }

    /// The commit that a repository is at. A later job must not run code that was pushed to it meanwhile.
    fn pin(&self, reference: &Reference, found: Option<&Found>) -> Result<Option<String>> {
        let Reference::Hub { repo, revision, .. } = reference else {
            return Ok(None);
        };
        if revision.as_deref().is_some_and(is_commit) {
            return Ok(None);
        }
        let Some(commit) = found.and_then(|found| found.provenance().revision.clone()) else {
            let error = Error::new(format!(
                "cannot tell which commit of {repo} would be trusted"
            ));
            return Err(error.with_hint(format!("name it, as hf:{repo}@COMMIT")));
        };
        self.note(format!(
            "the code of {repo} is trusted at its commit {commit}"
        ));
        Ok(Some(commit))
    }

    /// A download shows its file's name, and a dry run has none.
    fn note_chosen_file(&self, reference: &Reference, outline: &Outline) {
        if self.is_dry_run
            && let Reference::Hub { .. } = reference
            && let Some((FileKind::Weights, name)) = outline.files.first()
        {
            self.note(format!("{reference} means {name}"));
        }
    }

    /// `None` if only a job can tell.
    async fn find(
        &self,
        reference: &Reference,
        options: &EngineOptions,
        store: Option<&mut Provisioner<'_>>,
    ) -> Result<Option<Found>> {
        match store {
            Some(store) => store.find(reference).await.map(Some),
            None => self.look_up_for_job(reference, options).await,
        }
    }

    /// The job fetches its own model. Its header is read from here, if it can be, to size the job and choose its image.
    async fn look_up_for_job(
        &self,
        reference: &Reference,
        options: &EngineOptions,
    ) -> Result<Option<Found>> {
        let may_be_there = !self.connection.features.store.is_scratch();
        if let Reference::Path(path) = reference {
            if may_be_there || options.image.is_some() {
                return Ok(None);
            }
            return Err(
                Error::new(format!("a new pod has no file {path}")).with_hint(
                    "name a --claim that holds it; `llmjob models push` copies a file there",
                ),
            );
        }
        if !may_be_there {
            self.warn(format!(
                "without a --claim, every job downloads {reference} again"
            ));
        }
        match Store::open(&StoreSettings::default())?
            .resolve(reference)
            .await
        {
            Err(error) if may_be_there || error.kind() == Kind::Offline => Ok(None),
            source => Ok(Some(Found::Network(source?))),
        }
    }

    /// What an image holds cannot be seen from here.
    fn settle_engine_in_image(&self, candidate: &mut Candidate) -> Result<()> {
        let options = &candidate.options.engine;
        let preferred = candidate.engines.first().copied();
        match (
            self.connection.features.runs_images,
            options.image.is_some(),
        ) {
            (false, false) => return Ok(()),
            // The agent is in the user's image too, and looks for itself.
            (true, true) => {}
            (true, false) => {
                let engine = engine_of_upstream_image(candidate)?;
                candidate.engine = Some(engine);
                candidate.version = engine.version_in_image();
            }
            (false, true) => {
                candidate.engine = candidate.engine.or(preferred);
                candidate.program = candidate
                    .engine
                    .and_then(|engine| engine.program())
                    .map(String::from);
            }
        }
        if options.engine_path.is_some() {
            candidate.program.clone_from(&options.engine_path);
        }
        Ok(())
    }
}

/// Such an image holds one engine, which must do any converting as well.
fn engine_of_upstream_image(candidate: &Candidate) -> Result<Engine> {
    let has_no_gpus = candidate
        .options
        .resources
        .gpus
        .as_ref()
        .is_some_and(|gpus| gpus.count == 0);
    let obstacle = |engine: Engine| {
        let outline = candidate.outline.as_ref()?;
        if engine.converts(outline) && engine != Engine::CONVERTER {
            return Some("its image cannot convert safetensors".into());
        }
        if has_no_gpus && candidate.engine.is_none() && engine == Engine::FOR_THROUGHPUT {
            return Some("its image needs a GPU".into());
        }
        engine.refusal(outline, engine.version_in_image())
    };
    let mut obstacles = Vec::new();
    for &engine in &candidate.engines {
        match obstacle(engine) {
            Some(obstacle) => obstacles.push(format!("{}: {obstacle}", engine.title())),
            None => return Ok(engine),
        }
    }
    let error = Error::new(format!(
        "no image that llmjob knows can serve {}",
        candidate.model.name
    ));
    Err(error
        .because(obstacles.join("\n"))
        .with_hint("name one with --image, or leave out --engine"))
}
