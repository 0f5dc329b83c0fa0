//! How one replica's engine is to run: with which files, in which container, and in what room.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Agent;
use super::container::Container;
use crate::engine::fit::{self, Fit, Shortage, Sizing};
use crate::engine::process::Wiring;
use crate::engine::{
    self, Adapter, Engine, EngineServer, Invocation, Launch, Load, Preprocessor, Rank, Version,
    Waivers,
};
use crate::error::{Error, Result};
use crate::gpu::{Device, Inventory};
use crate::os::{self, files};
use crate::store::upkeep::ModelLease;
use crate::store::{FileKind, Reporter, Shape, Stored};
use crate::text::counted;
use crate::types::{Reference, ReplicaSpec, Serving};

/// A GPU with less than this part of its memory free is shared with some other program.
const MOSTLY_FREE: f64 = 0.9;

/// One way to run the engine. After it has run out of memory, another takes its place.
pub(super) struct Setup {
    pub engine: Engine,
    pub server: Box<dyn EngineServer>,
    pub container: Option<Container>,
    /// As much as is known before the engine runs.
    pub serving: Serving,
    launch: Launch,
    /// `None` for an engine that brings its own weights.
    room: Option<Room>,
}

/// What a model has been given, and what another fit would be worked out from.
#[derive(Clone)]
struct Room {
    fit: Fit,
    /// With its adapters' weights.
    shape: Shape,
    version: Option<Version>,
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
        container: container(agent, spec, engine, &launch),
        serving: Serving {
            engine: engine.to_string(),
            context: spec.context,
            parallel: spec.parallel,
            ..Serving::default()
        },
        launch,
        room: None,
    };
    Ok((setup, Vec::new()))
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
        model = converted;
    }

    let (to_read, ignored) = (model.clone(), spec.ignored_settings.clone());
    let preprocessor = os::blocking(move || Preprocessor::of(&to_read, &ignored))
        .await?
        .into();

    let shape = model.outline.shape.clone();
    if spec.nodes > 1 {
        engine.split(&shape, program.version, spec.nodes, spec.gpus.len() as u32)?;
    }
    let asked = sizing(spec, engine, program.version, &shape);
    let first = Sizing {
        context: spec.planned_context.or(asked.context),
        parallel: spec.planned_parallel.or(asked.parallel),
        ..asked
    };
    let fit = first.fill(room(agent, spec, place.inventory));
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
        load: Some(Load {
            embeds: shape.embeds || spec.embeddings,
            model,
            adapters,
            preprocessor,
            sampling,
            context: fit.context,
            parallel: fit.parallel,
        }),
        ..launch(agent, spec, place, program.path.to_string_lossy().into())
    };
    let setup = Setup {
        engine,
        server: engine.server(launch.clone())?,
        container: container(agent, spec, engine, &launch),
        serving,
        launch,
        room: Some(Room {
            fit,
            shape,
            version: program.version,
        }),
    };
    Ok((setup, leases))
}

impl Setup {
    /// `rank` is this node's part in an engine that spans several.
    pub fn invocation(
        &self,
        agent: &Agent,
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
        invocation.env("CUDA_CACHE_PATH", agent.cache().display());
        for pair in &spec.env {
            invocation.env(&pair.key, &pair.value);
        }
        Ok(match &self.container {
            Some(container) => container.wrap(invocation),
            None => invocation,
        })
    }

    /// The context and the requests at once that its engine is told of.
    pub fn load_size(&self) -> (Option<u32>, Option<u32>) {
        let load = self.launch.load.as_ref();
        (
            load.map(|load| load.context),
            load.and_then(|load| load.parallel),
        )
    }

    /// With another's [`load_size`](Self::load_size).
    pub fn with_size(mut self, context: Option<u32>, parallel: Option<u32>) -> Result<Self> {
        if let Some(load) = &mut self.launch.load {
            load.context = context.unwrap_or(load.context);
            load.parallel = parallel;
        }
        self.server = self.engine.server(self.launch.clone())?;
        Ok(self)
    }

    /// With fewer slots or less context, unless the user has fixed both or they are at their least.
    pub fn smaller(&self, spec: &ReplicaSpec, shortage: Shortage) -> Result<Option<Self>> {
        let (Some(room), Some(load)) = (&self.room, &self.launch.load) else {
            return Ok(None);
        };
        let running = self.serving.parallel.unwrap_or(1);
        let Some(fit) = sizing(spec, self.engine, room.version, &room.shape)
            .shrink(room.fit, running, shortage)
        else {
            return Ok(None);
        };
        let launch = Launch {
            load: Some(Load {
                context: fit.context,
                parallel: fit.parallel,
                ..load.clone()
            }),
            ..self.launch.clone()
        };
        let mut smaller = Self {
            engine: self.engine,
            server: self.engine.server(launch.clone())?,
            container: self.container.clone(),
            serving: Serving {
                context: Some(fit.context),
                parallel: fit.parallel.or(Some(running)),
                ..self.serving.clone()
            },
            launch,
            room: Some(Room {
                fit,
                ..room.clone()
            }),
        };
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
        self.room.is_some()
    }

    /// `4 slots of 8192 tokens`.
    pub fn size(&self) -> String {
        let slots = counted(self.serving.parallel.unwrap_or(1), "slot");
        format!(
            "{slots} of {} tokens",
            self.serving.context.unwrap_or_default()
        )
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
        cache: agent.cache(),
        allow_cpu: spec.allow_cpu,
        trusts_code: spec.trusts_code,
        version: None,
        threads: spec.threads.unwrap_or(own_cores).min(own_cores),
        is_in_container: spec.image.is_some(),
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
fn folders_of(model: &Stored) -> impl Iterator<Item = PathBuf> {
    let paths = model.files.iter().flat_map(|file| {
        [
            file.path.clone(),
            file.path.canonicalize().unwrap_or_default(),
        ]
    });
    paths.filter_map(|path| path.parent().map(PathBuf::from))
}

fn container(
    agent: &Agent,
    spec: &ReplicaSpec,
    engine: Engine,
    launch: &Launch,
) -> Option<Container> {
    let image = spec.image.clone()?;
    let mut folders = BTreeSet::from([launch.folder.clone()]);
    // A store that cannot be written to has no cache, and a folder that is missing cannot be bound.
    folders.extend(
        std::fs::create_dir_all(&launch.cache)
            .ok()
            .map(|()| launch.cache.clone()),
    );
    if let Some(load) = &launch.load {
        let adapters = load.adapters.iter().map(|adapter| &adapter.files);
        folders.extend(adapters.chain([&load.model]).flat_map(folders_of));
    }
    Some(Container {
        image,
        vendor: agent.inventory.vendor,
        folders,
        program_folder: engine
            .path_in_image()
            .and_then(|path| path.parent().map(PathBuf::from)),
        // What a command of the user's own needs from the set-up lines is not known.
        has_clean_env: launch.load.is_some(),
    })
}
