//! Finding each model and its size, and the engines that could load it. No more than a header is downloaded.

use super::Planning;
use crate::config::{Model, ModelOptions};
use crate::engine::fit::Sizing;
use crate::engine::{Engine, EngineOptions};
use crate::error::{Error, Kind, Result};
use crate::provision::{Found, Provisioner};
use crate::store::{Shape, Store};
use crate::types::{ModelId, Reference, StoreSettings, Vendor};

/// A model on its way into a layout.
pub(in crate::supervisor) struct Candidate {
    pub id: ModelId,
    pub(super) model: Model,
    pub(super) options: ModelOptions,
    /// Where it can be had, until it has been put on the target.
    pub(super) found: Option<Found>,
    /// Unknown for an engine that brings its own weights, and for a model that only its job can see.
    pub(super) shape: Option<Shape>,
    /// Those that would do, best first.
    pub(super) engines: Vec<Engine>,
    /// The one that will serve it, and its executable, as far as they are settled.
    pub(super) engine: Option<Engine>,
    pub(super) program: Option<String>,
    /// Set if an engine has yet to be installed for it.
    pub(super) install: Option<Install>,
}

#[derive(Clone, Copy)]
pub(super) struct Install {
    /// Of the GPUs that the engine is for.
    pub vendor: Option<Vendor>,
}

impl Candidate {
    /// The engine to size it for.
    pub(super) fn likely_engine(&self) -> Option<Engine> {
        self.engine.or(self.engines.first().copied())
    }

    pub(super) fn sizing(&self) -> Option<Sizing<'_>> {
        Some(sizing(
            &self.model,
            &self.options.engine,
            self.likely_engine()?,
            self.shape.as_ref()?,
        ))
    }

    pub(super) fn needs_converting(&self) -> bool {
        self.found.as_ref().is_some_and(Found::converts_on_target)
    }
}

pub(super) fn sizing<'a>(
    model: &'a Model,
    options: &EngineOptions,
    engine: Engine,
    shape: &'a Shape,
) -> Sizing<'a> {
    Sizing {
        name: &model.name,
        engine,
        shape,
        context: options.context,
        parallel: options.parallel,
        advised_context: model.advised_context,
    }
}

impl Planning<'_> {
    pub(super) async fn resolve(
        &self,
        models: impl IntoIterator<Item = ModelId>,
        mut store: Option<&mut Provisioner<'_>>,
    ) -> Result<Vec<Candidate>> {
        let mut candidates = Vec::new();
        for id in models {
            let Some(model) = self.desired.models.get(&id).cloned() else {
                continue;
            };
            let options = self.desired.options_of(&model);
            let found = match (&model.reference, &mut store) {
                (Some(reference), Some(store)) => Some(store.find(reference).await?),
                (Some(reference), None) => self.look_up_for_job(reference, &options.engine).await?,
                (None, _) => None,
            };
            let mut candidate = Candidate {
                id,
                shape: found.as_ref().map(|found| found.shape().clone()),
                engines: able_engines(&model, &options.engine, found.as_ref())?,
                engine: options.engine.asked_engine().or(options
                    .engine
                    .engine_path
                    .as_deref()
                    .map(Engine::at_path)),
                program: None,
                install: None,
                model,
                options,
                found,
            };
            self.settle_engine_in_image(&mut candidate);
            candidates.push(candidate);
        }
        Ok(candidates)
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
    fn settle_engine_in_image(&self, candidate: &mut Candidate) {
        let options = &candidate.options.engine;
        let preferred = candidate.engines.first().copied();
        match (
            self.connection.features.runs_images,
            options.image.is_some(),
        ) {
            (false, false) => return,
            // The agent is in the user's image too, and looks for itself.
            (true, true) => {}
            // Its makers' image holds one engine, which must do any converting as well.
            (true, false) => {
                let can_convert =
                    candidate.needs_converting() && candidate.engines.contains(&Engine::CONVERTER);
                candidate.engine = candidate.engine.or(if can_convert {
                    Some(Engine::CONVERTER)
                } else {
                    preferred
                });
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
    }
}

fn able_engines(
    model: &Model,
    options: &EngineOptions,
    found: Option<&Found>,
) -> Result<Vec<Engine>> {
    match (options.asked_engine(), found) {
        (Some(engine), Some(found)) => {
            engine.check_can_load(&model.name, &found.kinds(), found.shape())?;
            Ok(vec![engine])
        }
        (Some(engine), None) => Ok(vec![engine]),
        (None, Some(found)) => {
            let able = Engine::able_to_load(&found.kinds(), found.shape());
            if able.is_empty() {
                let error = Error::new(format!("no engine is known to load {}", model.name));
                return Err(error.with_hint("name the one to try with --engine"));
            }
            Ok(able)
        }
        (None, None) => Ok(Engine::usual()),
    }
}
