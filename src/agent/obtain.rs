//! A replica's files and its engine, on the node.
//!
//! Most of this was done before the job was queued. But a pod starts empty, and scratch space is purged.

use std::collections::btree_map::Entry;
use std::path::PathBuf;
use std::sync::Arc;

use super::Agent;
use crate::engine::install::{EngineProgram, Hardware, Lead, Need, Purpose, image};
use crate::engine::{self, Engine, convert};
use crate::error::{Context, Error, Kind, Result};
use crate::os::cgroup::MemoryGroup;
use crate::os::{self, files, lock, read_ahead};
use crate::store::upkeep::{ModelLease, ModelUse};
use crate::store::{Outline, Reporter, Stored};
use crate::types::units::GIB;
use crate::types::{Isolation, Reference, ReplicaSpec, ReplicaState};

/// What is read beyond the job's memory would push out what was read first. An engine needs this much beside it.
fn memory_for_weights() -> u64 {
    const FOR_ENGINE: u64 = 2 * GIB;
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let limit = MemoryGroup::find().map_or(u64::MAX, |group| group.limit);
    let memory = limit.min(system.available_memory());
    memory.saturating_sub(FOR_ENGINE).max(memory / 2)
}

impl Agent {
    pub(super) async fn obtain(
        &self,
        reference: &Reference,
        report: Reporter<'_>,
    ) -> Result<Stored> {
        // Replicas of one model would otherwise each download it.
        let _turn = self.obtaining.lock().await;
        if let Some(model) = self.locate(reference).await? {
            return Ok(model);
        }
        let pull = async {
            self.store
                .pull(&self.store.resolve(reference).await?, report)
                .await
        };
        match pull.await {
            Err(error) if error.kind() == Kind::Offline => Err(Error::new(format!(
                "{reference} is not in the job's store"
            ))
            .because(format!("{error:#}"))
            .with_hint(
                "put it there first with `llmjob models pull`; on Kubernetes that needs a --claim",
            )),
            pulled => pulled,
        }
    }

    /// The file or folder of the container image that a replica runs in, if it has one.
    pub(super) async fn image_for(
        &self,
        spec: &ReplicaSpec,
        report: Reporter<'_>,
    ) -> Result<Option<PathBuf>> {
        let Some(name) = &spec.image else {
            return Ok(None);
        };
        if !image::is_remote(name) {
            return files::expand(name).map(Some);
        }
        let _turn = self.obtaining.lock().await;
        image::pull(&self.store, name, report).await.map(Some)
    }

    /// Where its engine can be run from.
    pub(super) async fn executable(&self, program: &EngineProgram) -> Result<PathBuf> {
        let _turn = self.obtaining.lock().await;
        let (program, store, folder) = (
            program.clone(),
            self.store.clone(),
            self.node_folder.clone(),
        );
        os::blocking(move || program.executable(&store, &folder)).await
    }

    /// Starts to read a model's files into memory, as far as the job has room, unless another replica has.
    pub(super) fn read_ahead(&self, model: &Stored) {
        let mut read = lock(&self.read_ahead);
        let mut room = memory_for_weights().saturating_sub(read.values().sum());
        let mut files = Vec::new();
        for file in &model.files {
            if let Entry::Vacant(entry) = read.entry(file.path.clone()) {
                let bytes = *entry.insert(file.size.min(room));
                room -= bytes;
                files.push((file.path.clone(), bytes));
            }
        }
        read_ahead::start(files);
    }

    /// For when every engine has gone, so that their files no longer count against the job's memory.
    pub(super) fn forget_read_ahead(&self) {
        lock(&self.read_ahead).clear();
    }

    /// Once the replicas that run have loaded, fetches and reads the model whose turn comes next. Any failure is met
    /// again in that turn, and reported then.
    pub(super) async fn prepare_next(self: Arc<Self>, spec: ReplicaSpec) {
        let is_ready = |state: &ReplicaState| matches!(state, ReplicaState::Ready(_));
        let mut reports = self.report.subscribe();
        reports
            .wait_for(|report| report.replicas.values().all(is_ready))
            .await
            .ok();
        let prepare = async {
            let reference = self
                .at_commit(spec.reference.as_ref()?, spec.revision.as_ref())
                .await
                .ok()?;
            let mut model = self.obtain(&reference, &drop).await.ok()?;
            let engine = spec
                .engine
                .as_ref()
                .and_then(|name| name.parse::<Engine>().ok());
            if engine.is_some_and(|engine| engine.converts(&model.outline)) {
                model = self
                    .convert(&reference, &model, spec.isolation, &drop)
                    .await
                    .ok()?
                    .1;
            }
            (spec.nodes == 1).then_some(model)
        };
        if let Some(model) = prepare.await {
            self.log
                .say(format!("reading {} ahead of its turn", spec.model));
            self.read_ahead(&model);
        }
    }

    /// The name under which the model can be had at this commit.
    pub(super) async fn at_commit(
        &self,
        reference: &Reference,
        commit: Option<&String>,
    ) -> Result<Reference> {
        let (Reference::Hub { repo, quant, .. }, Some(commit)) = (reference, commit) else {
            return Ok(reference.clone());
        };
        let stored = self.locate(reference).await?;
        if stored.is_some_and(|model| model.provenance.revision.as_ref() == Some(commit)) {
            return Ok(reference.clone());
        }
        Ok(Reference::Hub {
            repo: repo.clone(),
            revision: Some(commit.clone()),
            quant: quant.clone(),
        })
    }

    async fn locate(&self, reference: &Reference) -> Result<Option<Stored>> {
        let store = self.store.clone();
        let reference = reference.clone();
        os::blocking(move || store.locate(&reference)).await
    }

    /// The GGUF of some safetensors, and the name that the store has it under.
    pub(super) async fn convert(
        &self,
        reference: &Reference,
        model: &Stored,
        isolation: Isolation,
        report: Reporter<'_>,
    ) -> Result<(Reference, Stored)> {
        let _turn = self.obtaining.lock().await;
        let name = convert::name_of_result(reference, model);
        if let Some(result) = convert::earlier_result(&self.store, reference, model) {
            return Ok((name, result));
        }
        let converter = self
            .find(Need::converter(false))
            .await
            .context(format!("cannot convert {reference}"))?;
        Ok((
            name,
            convert::run(&self.store, reference, model, &converter, isolation, report).await?,
        ))
    }

    pub(super) fn lease(&self, reference: &Reference, model: &Stored) -> Option<ModelLease> {
        let model_use = ModelUse {
            endpoint: self.orders.endpoint.clone(),
            reference: reference.clone(),
        };
        self.store.lease(model_use, &model.path())
    }

    /// The engine that was settled for a replica, or else the best that is here.
    pub(super) async fn engine_for(
        &self,
        spec: &ReplicaSpec,
        named: Option<Engine>,
        model: &Outline,
    ) -> Result<EngineProgram> {
        let engines = Engine::candidates(named, &spec.model, model)?;
        if let (Some(engine), Some(path)) = (named, &spec.program) {
            let version = spec
                .engine_version
                .as_deref()
                .and_then(|version| version.parse().ok());
            let program = EngineProgram {
                engine,
                path: path.into(),
                version,
            };
            return self.check_runs_here(&program, model).map(|()| program);
        }
        let need = |vendor| Need {
            engines: engines.clone(),
            hardware: Hardware {
                vendor,
                compatibility: self.inventory.compatibility(),
            },
            purpose: Purpose::Serve(Some(model.clone().into())),
            may_install: false,
        };
        match self.find(need(self.inventory.vendor)).await {
            Err(error) if self.inventory.vendor.is_some() => {
                self.find(need(None)).await.map_err(|_| error)
            }
            found => found,
        }
    }

    /// An engine may have been installed before any job had seen the node's driver. This job's report tells of it.
    fn check_runs_here(&self, program: &EngineProgram, model: &Outline) -> Result<()> {
        let hardware = Hardware {
            vendor: self.inventory.vendor,
            compatibility: self.inventory.compatibility(),
        };
        let Some(obstacle) = program.obstacle_in(&self.store, hardware, model) else {
            return Ok(());
        };
        let error = Error::new(format!(
            "this {} cannot run on {}",
            program.engine.title(),
            os::hostname()
        ))
        .because(obstacle);
        Err(error.with_hint(
            "run the command again: llmjob now knows these GPUs, and will choose a build for them",
        ))
    }

    async fn find(&self, need: Need) -> Result<EngineProgram> {
        let mut search = need.search(&self.store).await;
        if let Some(Lead::Present(program)) = search.leads.pop() {
            return Ok(program);
        }
        let error = Error::new(format!(
            "there is no {} on {}",
            engine::programs(&need.engines),
            os::hostname()
        ));
        Err(error.because(search.obstacles.join("\n")).with_hint(
            "use an --image or set-up lines that provide it, or give `engine-path` in the profile",
        ))
    }
}
