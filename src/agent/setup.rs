//! What one replica needs before its engine can start: the model's files, an engine, and settings that fit the GPUs.
//!
//! Most of it was done before the job was queued. But a pod starts empty, and scratch space is purged.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Agent;
use crate::engine::fit::{self, Sizing};
use crate::engine::install::Build;
use crate::engine::{self, Engine, Launch, Load, Server};
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::gpu::Inventory;
use crate::os::{self, files};
use crate::store::upkeep::{Lease, ModelUse};
use crate::store::{FileKind, Reporter, Stored};
use crate::types::{Reference, ReplicaSpec, Serving, Vendor};

pub(super) struct Setup {
    pub server: Box<dyn Server>,
    /// What goes before the engine's own command line.
    pub wrapper: Vec<String>,
    /// As much as is known before the engine runs.
    pub serving: Serving,
    pub lease: Option<Lease>,
}

/// Where in the job a replica runs.
pub(super) struct Place<'a> {
    pub inventory: &'a Inventory,
    pub folder: &'a Path,
    /// How many replicas share the job's cores.
    pub neighbours: usize,
}

pub(super) async fn prepare(
    agent: &Agent,
    spec: &ReplicaSpec,
    place: &Place<'_>,
    report: Reporter<'_>,
) -> Result<Setup> {
    files::private_folder(place.folder)?;
    let named_engine = spec
        .engine
        .as_deref()
        .map(str::parse::<Engine>)
        .transpose()
        .map_err(Error::new)?;
    let Some(reference) = &spec.reference else {
        let engine = named_engine.unwrap_or(Engine::COMMAND);
        return Ok(Setup {
            server: engine.server(launch(
                agent,
                spec,
                place,
                spec.program.clone().unwrap_or_default(),
            ))?,
            wrapper: container(agent, spec, &BTreeSet::new()),
            serving: Serving {
                engine: engine.to_string(),
                context: spec.context,
                parallel: spec.parallel,
                ..Serving::default()
            },
            lease: None,
        });
    };

    let model = obtain(agent, reference, report).await?;
    let (engine, program) = match (named_engine, &spec.program) {
        (Some(engine), Some(program)) => (engine, PathBuf::from(program)),
        (Some(engine), None) => find(agent, &[engine])?,
        (None, _) => find(agent, &Engine::able_to_load(&model.kinds(), &model.shape))?,
    };
    let sizing = Sizing {
        name: &spec.model,
        engine,
        shape: &model.shape,
        context: spec.context,
        parallel: spec.parallel,
        advised_context: spec.advised_context,
    };
    let fit = sizing.fill(room(agent, spec, place.inventory));
    let serving = Serving {
        engine: engine.to_string(),
        path: Some(model.path()),
        digest: model
            .file(FileKind::Weights)
            .and_then(|file| file.digest)
            .map(|digest| digest.to_string()),
        context: Some(fit.context),
        parallel: Some(fit.parallel),
        ..Serving::default()
    };
    let model_use = ModelUse {
        endpoint: agent.orders.endpoint.clone(),
        reference: reference.clone(),
    };
    let lease = agent.store.lease(model_use, &model.path());
    let mut folders = folders_of(&model);
    folders.insert(place.folder.into());
    let launch = Launch {
        load: Some(Load {
            model,
            context: fit.context,
            parallel: fit.parallel,
        }),
        ..launch(agent, spec, place, program.to_string_lossy().into())
    };
    Ok(Setup {
        server: engine.server(launch)?,
        wrapper: container(agent, spec, &folders),
        serving,
        lease,
    })
}

fn launch(agent: &Agent, spec: &ReplicaSpec, place: &Place, program: String) -> Launch {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // Engines ignore CPU affinity, and threads beyond the cores make them many times slower.
    let own_cores = (cores / place.neighbours.max(1)).max(1) as u32;
    Launch {
        name: spec.model.clone(),
        program,
        folder: place.folder.into(),
        gpus: spec.gpus.len(),
        share: spec.share,
        cache: agent.store.root.join("cache"),
        allow_cpu: spec.allow_cpu,
        threads: spec.threads.unwrap_or(own_cores).min(own_cores),
        load: None,
    }
}

/// The bytes of GPU memory that the replica may fill, if it has GPUs and their memory is known.
fn room(agent: &Agent, spec: &ReplicaSpec, inventory: &Inventory) -> Option<u64> {
    if spec.gpus.is_empty() {
        return None;
    }
    let free = inventory
        .at(&spec.gpus)
        .map(|device| device.free)
        .min()
        .flatten()
        .or(agent.orders.gpu_memory)?;
    Some((fit::usable(free, spec.gpus.len() as u32) as f64 * spec.share) as u64)
}

/// Those of a model's links, and those of the files that they lead to.
fn folders_of(model: &Stored) -> BTreeSet<PathBuf> {
    let paths = model.files.iter().flat_map(|file| {
        [
            file.path.clone(),
            file.path.canonicalize().unwrap_or_default(),
        ]
    });
    paths
        .filter_map(|path| path.parent().map(PathBuf::from))
        .collect()
}

async fn obtain(agent: &Agent, reference: &Reference, report: Reporter<'_>) -> Result<Stored> {
    // Replicas of one model would otherwise each download it.
    let _turn = agent.obtaining.lock().await;
    let store = agent.store.clone();
    let wanted = reference.clone();
    let model = match os::blocking(move || store.locate(&wanted)).await? {
        Some(model) => model,
        None => download(agent, reference, report).await?,
    };
    if model.file(FileKind::Unconverted).is_none() {
        return Ok(model);
    }
    let (_, converter) =
        find(agent, &[Engine::CONVERTER]).context(format!("cannot convert {reference}"))?;
    engine::convert(&agent.store, reference, &model, &converter, report).await
}

async fn download(agent: &Agent, reference: &Reference, report: Reporter<'_>) -> Result<Stored> {
    let pull = async {
        agent
            .store
            .pull(&agent.store.resolve(reference).await?, report)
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

fn find(agent: &Agent, engines: &[Engine]) -> Result<(Engine, PathBuf)> {
    let vendors = [agent.inventory.vendor, None];
    let mut builds = engines
        .iter()
        .flat_map(|&engine| vendors.map(|vendor| Build { engine, vendor }));
    builds
        .find_map(|build| Some((build.engine, build.find(&agent.store)?)))
        .context(format!(
            "there is no {} on {}",
            engine::programs(engines),
            os::hostname()
        ))
        .hint(
            "use an --image or set-up lines that provide it, or give `engine-path` in the profile",
        )
}

/// The words that run a command in the replica's Apptainer image, with `folders` visible.
fn container(agent: &Agent, spec: &ReplicaSpec, folders: &BTreeSet<PathBuf>) -> Vec<String> {
    let Some(image) = &spec.image else {
        return Vec::new();
    };
    let has_only_singularity =
        os::which("apptainer").is_none() && os::which("singularity").is_some();
    let runner = if has_only_singularity {
        "singularity"
    } else {
        "apptainer"
    };
    let mut words = vec![runner.to_owned(), "exec".into()];
    words.extend(agent.inventory.vendor.map(|vendor| {
        if vendor == Vendor::Amd {
            "--rocm".into()
        } else {
            "--nv".into()
        }
    }));
    words.extend(
        folders
            .iter()
            .map(|folder| format!("--bind={}", folder.display())),
    );
    match files::expand(image) {
        Ok(path) if !image.contains("://") => words.push(path.display().to_string()),
        _ => words.push(image.clone()),
    }
    words
}
