//! How one replica's engine is to run: with which files, in which container, and in what room.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Agent;
use super::compile_cache::CompileCache;
use super::container::Container;
use crate::engine::fit::{self, Fit, Shortage, Sizing};
use crate::engine::process::Wiring;
use crate::engine::{
    self, Adapter, Engine, EngineServer, Invocation, Labeller, Launch, Load, Preprocessor, Rank,
    Version, Waivers,
};
use crate::error::{Error, Result};
use crate::gpu::{self, Device, Inventory};
use crate::os::{self, files};
use crate::store::upkeep::ModelLease;
use crate::store::{Digest, FileKind, Reporter, Shape, Stored};
use std::sync::Arc;

use crate::types::{Reference, ReplicaSpec, Serving};

/// A GPU with less than this part of its memory free is shared with some other program.
const MOSTLY_FREE: f64 = 0.9;

/// One way to run the engine. After it has run out of memory, another takes its place.
pub(super) struct Setup {
    pub engine: Engine,
    pub server: Box<dyn EngineServer>,
    pub labeller: Arc<Labeller>,
    pub container: Option<Container>,
    /// As much as is known before the engine runs.
    pub serving: Serving,
    pub compile_cache: CompileCache,
    launch: Launch,
}

/// Where in the job a replica runs.
pub(super) struct ReplicaPlace<'a> {
    pub inventory: &'a Inventory,
    pub folder: &'a Path,
    /// How many replicas share the job's cores.
    pub neighbours: usize,
}

/// The leases keep its files in the store.
pub(super) async fn prepare(
    agent: &Agent,
    spec: &ReplicaSpec,
    place: &ReplicaPlace<'_>,
    report: Reporter<'_>,
) -> Result<(Setup, Vec<ModelLease>)> {
    files::private_folder(place.folder)?;
    check_gpus_are_open(agent, spec)?;
    let named_engine = spec
        .engine
        .as_deref()
        .map(str::parse::<Engine>)
        .transpose()
        .map_err(Error::new)?;
    if let Some(reference) = &spec.reference {
        return with_model(agent, spec, place, named_engine, reference, report).await;
    }
    let engine = named_engine.unwrap_or(Engine::COMMAND);
    let launch = launch(agent, spec, place, spec.program.clone().unwrap_or_default());
    let setup = Setup {
        engine,
        server: engine.server(launch.clone())?,
        labeller: Arc::default(),
        container: agent
            .image_for(spec, report)
            .await?
            .map(|image| container(agent, image, engine, &launch)),
        serving: Serving {
            engine: engine.to_string(),
            context: spec.context,
            parallel: spec.parallel,
            // Its arguments may choose its weights.
            stamp: Some(Digest::of(spec.args.join("\0")).hex()[..12].into()),
            ..Serving::default()
        },
        compile_cache: compile_cache(agent, spec, &launch).await?,
        launch,
    };
    Ok((setup, Vec::new()))
}

/// A pod's user is in no group but its own.
fn check_gpus_are_open(agent: &Agent, spec: &ReplicaSpec) -> Result<()> {
    let lacks_gpus = !spec.gpus.is_empty() && agent.inventory.vendor.is_none() && !spec.allow_cpu;
    let Some(group) = gpu::missing_amd_group().filter(|_| lacks_gpus) else {
        return Ok(());
    };
    let hint = if agent.orders.is_in_container {
        format!("put `groups = [{group}]` in the profile")
    } else {
        "ask an administrator to add you to it".into()
    };
    Err(Error::new(format!(
        "AMD's GPUs on {} are open only to the group {group}",
        os::hostname()
    ))
    .with_hint(hint))
}

async fn with_model(
    agent: &Agent,
    spec: &ReplicaSpec,
    place: &ReplicaPlace<'_>,
    named_engine: Option<Engine>,
    reference: &Reference,
    report: Reporter<'_>,
) -> Result<(Setup, Vec<ModelLease>)> {
    let reference = &agent.at_commit(reference, spec.revision.as_ref()).await?;
    let mut model = agent.obtain(reference, report).await?;
    // Each of several nodes reads only its own layers.
    if spec.nodes == 1 && !named_engine.is_some_and(|engine| engine.converts(&model.outline)) {
        agent.read_ahead(&model);
    }
    let waivers = Waivers {
        arguments: &spec.args,
        ignored_settings: &spec.ignored_settings,
        trusts_code: spec.trusts_code,
    };
    engine::check_servable(reference, &model.outline, waivers)?;
    let stamp = matches!(reference, Reference::Path(_)).then(|| model.stamp());
    let sampling = model.sampling()?;
    let revision = model.provenance.revision.clone();
    let mut leases = Vec::from_iter(agent.lease(reference, &model));
    let mut adapters = Vec::new();
    for adapter in &spec.adapters {
        let files = agent.obtain(&adapter.reference, report).await?;
        engine::check_adapter(&adapter.reference, &files.outline, &model.outline, waivers)?;
        model.outline.add_adapter(&files.outline);
        leases.extend(agent.lease(&adapter.reference, &files));
        adapters.push(Adapter {
            name: adapter.name.clone(),
            files,
        });
    }
    let program = agent.engine_for(spec, named_engine, &model.outline).await?;
    let engine = program.engine;
    if engine.converts(&model.outline) {
        let (name, converted) = agent
            .convert(reference, &model, spec.isolation, report)
            .await?;
        leases.extend(agent.lease(&name, &converted));
        agent.read_ahead(&converted);
        model = converted;
    }
    let executable = agent.executable(&program).await?;

    let (to_read, ignored) = (model.clone(), spec.ignored_settings.clone());
    let preprocessor = os::blocking(move || Preprocessor::of(&to_read, &ignored))
        .await?
        .into();

    let shape = model.outline.shape.clone();
    if spec.nodes > 1 {
        engine.split(&shape, program.version, spec.nodes, spec.gpus.len() as u32)?;
    }
    let asked = sizing(spec, engine, program.version, &shape);
    let planned = Sizing {
        context: spec.planned_context.or(asked.context),
        parallel: spec.planned_parallel.or(asked.parallel),
        ..asked
    };
    let room = room(agent, spec, place.inventory);
    let mut fit = planned.fill(room);
    // The plan may have been made for an engine that could not be installed.
    if room.is_some_and(|room| fit.estimate.total() > room) {
        fit = asked.fill(room);
    }
    let gpus: Vec<_> = spec
        .gpus
        .iter()
        .map(|position| place.inventory.devices.get(*position)?.gpu.clone())
        .collect();
    let serving = Serving {
        engine: engine.to_string(),
        path: Some(model.path()),
        revision,
        file: model.file(FileKind::Weights).map(|file| file.name.clone()),
        digest: model.digest().map(|digest| digest.to_string()),
        stamp,
        adapter_stamps: adapters
            .iter()
            .map(|adapter| (adapter.name.clone(), adapter.files.stamp()))
            .collect(),
        context: Some(fit.context),
        parallel: fit.parallel.or(engine.own_concurrency(&gpus)),
        ..Serving::default()
    };
    let launch = Launch {
        version: program.version,
        is_installed_by_us: program.label_in(&agent.store).is_some(),
        load: Some(Load {
            embeds: shape.embeds || spec.embeddings,
            model,
            adapters,
            preprocessor,
            sampling,
            fit,
        }),
        ..launch(agent, spec, place, executable.to_string_lossy().into())
    };
    let setup = Setup {
        engine,
        server: engine.server(launch.clone())?,
        labeller: Arc::default(),
        container: agent
            .image_for(spec, report)
            .await?
            .map(|image| container(agent, image, engine, &launch)),
        serving,
        compile_cache: compile_cache(agent, spec, &launch).await?,
        launch,
    };
    Ok((setup, leases))
}

impl Setup {
    /// `rank` is this node's part in an engine that spans several.
    pub fn invocation(
        &self,
        spec: &ReplicaSpec,
        inventory: &Inventory,
        wiring: &Wiring,
        rank: Option<&Rank>,
    ) -> Result<Invocation> {
        let mut invocation = match rank {
            Some(rank) => self.server.invocation_of_rank(&wiring.listen, rank)?,
            None => self.server.invocation(&wiring.listen)?,
        };
        for argument in &spec.args {
            invocation.argv.extend(self.server.spell(argument));
        }
        invocation.env.extend(inventory.variables(&spec.gpus));
        invocation.env("CUDA_CACHE_PATH", self.launch.cache.display());
        for pair in &spec.env {
            invocation.env(&pair.key, &pair.value);
        }
        Ok(match &self.container {
            Some(container) => container.wrap(invocation),
            None => invocation,
        })
    }

    /// `None` for an engine that brings its own weights.
    pub fn fit(&self) -> Option<Fit> {
        self.launch.load.as_ref().map(|load| load.fit)
    }

    /// The same engine and model, in other room.
    pub fn with_fit(&self, fit: Fit) -> Result<Self> {
        let mut launch = self.launch.clone();
        if let Some(load) = &mut launch.load {
            load.fit = fit;
        }
        Ok(Self {
            labeller: self.labeller.clone(),
            engine: self.engine,
            server: self.engine.server(launch.clone())?,
            container: self.container.clone(),
            compile_cache: self.compile_cache.clone(),
            serving: Serving {
                context: Some(fit.context),
                parallel: fit.parallel.or(self.serving.parallel),
                ..self.serving.clone()
            },
            launch,
        })
    }

    /// With fewer slots or less context, unless the user has fixed both or they are at their least.
    pub fn smaller(&self, spec: &ReplicaSpec, shortage: Shortage) -> Result<Option<Self>> {
        let Some(load) = &self.launch.load else {
            return Ok(None);
        };
        let sizing = sizing(
            spec,
            self.engine,
            self.launch.version,
            &load.model.outline.shape,
        );
        let running = self.serving.parallel.unwrap_or(1);
        let Some(fit) = sizing.shrink(load.fit, running, shortage) else {
            return Ok(None);
        };
        let mut smaller = self.with_fit(fit)?;
        smaller.serving.warnings = vec![format!(
            "{} ran out of memory, so it now has {}",
            spec.model,
            smaller.size()
        )];
        Ok(Some(smaller))
    }

    /// `None` for an engine that brings its own weights.
    pub fn model(&self) -> Option<&Stored> {
        self.launch.load.as_ref().map(|load| &load.model)
    }

    /// It changes if the files of the model or of an adapter do.
    pub fn stamps_now(&self) -> Vec<String> {
        let Some(load) = &self.launch.load else {
            return Vec::new();
        };
        let adapters = load.adapters.iter().map(|adapter| &adapter.files);
        [&load.model]
            .into_iter()
            .chain(adapters)
            .map(Stored::stamp)
            .collect()
    }

    /// Whether llmjob chooses how much memory it takes.
    pub fn is_sized(&self) -> bool {
        self.fit().is_some()
    }

    /// `4 slots of 8192 tokens`.
    pub fn size(&self) -> String {
        let slots = self.serving.parallel.unwrap_or(1);
        self.fit()
            .map(|fit| fit.describe(slots))
            .unwrap_or_default()
    }
}

/// With what the user has fixed.
fn sizing<'a>(
    spec: &'a ReplicaSpec,
    engine: Engine,
    version: Option<Version>,
    shape: &'a Shape,
) -> Sizing<'a> {
    Sizing {
        name: &spec.model,
        engine,
        version,
        shape,
        nodes: spec.nodes,
        context: spec.context,
        parallel: engine.concurrency_in(&spec.args).or(spec.parallel),
        advised_context: spec.advised_context,
        preferred_context: spec.preferred_context,
    }
}

fn launch(agent: &Agent, spec: &ReplicaSpec, place: &ReplicaPlace, program: String) -> Launch {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // Engines ignore CPU affinity, and threads beyond the cores make them many times slower.
    let own_cores = (cores / place.neighbours.max(1)).max(1) as u32;
    let free_part =
        |device: &Device| Some(device.free? as f64 / device.gpu.as_ref()?.memory?.max(1) as f64);
    let in_use_by_others = place
        .inventory
        .at(&spec.gpus)
        .filter_map(free_part)
        .filter(|part| *part < MOSTLY_FREE);
    Launch {
        name: spec.model.clone(),
        program,
        arguments: spec.args.clone(),
        env: spec.env.clone(),
        folder: place.folder.into(),
        nodes: spec.nodes,
        gpus: spec.gpus.len(),
        share: in_use_by_others.fold(spec.share, f64::min),
        cache: agent.node_folder.join(format!("cache-{}", spec.id)),
        is_installed_by_us: false,
        allow_cpu: spec.allow_cpu,
        trusts_code: spec.trusts_code,
        version: None,
        threads: spec.threads.unwrap_or(own_cores).min(own_cores),
        is_in_container: spec.image.is_some(),
        load: None,
    }
}

/// An engine keys what it compiles itself. This only keeps each archive small.
async fn compile_cache(agent: &Agent, spec: &ReplicaSpec, launch: &Launch) -> Result<CompileCache> {
    let gpus = agent
        .inventory
        .at(&spec.gpus)
        .filter_map(|device| Some(&device.gpu.as_ref()?.name));
    let purpose = serde_json::json!([
        launch.program,
        launch.version,
        spec.image,
        launch.load.as_ref().map(|load| load.model.fingerprint()),
        Vec::from_iter(gpus),
        super::peers::own_rank().filter(|_| spec.nodes > 1),
    ]);
    CompileCache::restore(&agent.store, launch.cache.clone(), &purpose.to_string()).await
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
fn folders_of(model: &Stored) -> impl Iterator<Item = PathBuf> {
    let paths = model.files.iter().flat_map(|file| {
        [
            file.path.clone(),
            file.path.canonicalize().unwrap_or_default(),
        ]
    });
    paths.filter_map(|path| path.parent().map(PathBuf::from))
}

fn container(agent: &Agent, image: PathBuf, engine: Engine, launch: &Launch) -> Container {
    let mut folders = BTreeSet::from([launch.folder.clone(), launch.cache.clone()]);
    if let Some(load) = &launch.load {
        let adapters = load.adapters.iter().map(|adapter| &adapter.files);
        folders.extend(adapters.chain([&load.model]).flat_map(folders_of));
    }
    Container {
        image,
        vendor: agent.inventory.vendor,
        folders,
        program_folder: engine
            .path_in_image()
            .and_then(|path| path.parent().map(PathBuf::from)),
        // What a command of the user's own needs from the set-up lines is not known.
        has_clean_env: launch.load.is_some(),
    }
}
