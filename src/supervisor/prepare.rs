//! From a spec to a plan. Whatever can be known before queueing is checked here, and whatever is slow, such as a
//! download, is done here, before any GPU is charged.

use std::path::PathBuf;

use jiff::Timestamp;

use super::blueprint::{self, Blueprint};
use super::memory::Memory;
use super::packing::{self, Candidate, Hardware};
use super::planner::{Planner, Policy, Terms};
use super::record::Plan;
use super::status::Event;
use crate::backend::{Backend, Offer, POD_STORE, Tariff};
use crate::engine::gpus::{self, Inventory};
use crate::engine::{self, install};
use crate::errand::provision::{Found, Provisioner};
use crate::errand::{Errand, Errands};
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::link::messages::{Isolation, Work, closing_time};
use crate::link::tls::Identity;
use crate::spec::config::Home;
use crate::spec::units::{GIB, Size, Span};
use crate::spec::{EngineKind, Options, Resolved, Target, Vendor};
use crate::store::web::Origins;
use crate::store::{Progress, Reference, Reporter, Settings, Store};
use crate::text::{self, counted};

pub(crate) type Teller<'a> = &'a (dyn Fn(Event) + Send + Sync);

impl From<Progress> for Event {
    fn from(Progress { what, bytes }: Progress) -> Self {
        match bytes {
            Some((done, total)) => Self::Transfer { what, done, total },
            None => Self::Note(what),
        }
    }
}

/// Opens the target's store: where the user says, else where it was last time, else where the site has room.
pub(crate) async fn provisioner<'a>(
    home: &Home,
    target: &Target,
    options: &Options,
    backend: &dyn Backend,
    report: Reporter<'a>,
) -> Result<Provisioner<'a>> {
    let settings = |root, model_dirs| Settings { root, model_dirs, origins: Origins::from_environment() };
    let remembered = if matches!(target, Target::Kubernetes(_)) {
        Some(POD_STORE.into())
    } else {
        Memory::recall(home, target)?.store
    };
    let remote = settings(options.store.clone().or(remembered), options.model_dirs.clone());
    let errands = Errands::begin(backend.errands().await?, &remote, &options.gpu_ids).await?;
    let elsewhere = target.ssh_host().is_some() || backend.host().is_none();
    let local_settings = elsewhere
        .then(|| Memory::recall(home, &Target::LOCAL).map(|local| settings(local.store, Vec::new())))
        .transpose()?;
    Ok(Provisioner { target: errands, local_settings, may_install: !options.no_install, report })
}

pub(crate) fn remember_store(home: &Home, target: &Target, provisioner: &Provisioner) -> Result<()> {
    let store = provisioner.target.site.store.to_string_lossy().into();
    Memory::update(home, target, |memory| memory.store = Some(store))
}

pub(super) struct Preparation<'a> {
    pub spec: &'a Resolved,
    pub home: &'a Home,
    pub backend: &'a dyn Backend,
    pub identity: &'a Identity,
    pub tell: Teller<'a>,
    /// Download, install and remember nothing.
    pub dry_run: bool,
}

/// The GPU that jobs are expected to get.
struct Expected {
    vendor: Option<Vendor>,
    memory: Option<u64>,
    /// Whether the memory is more than a guess from a name.
    sure: bool,
}

impl Preparation<'_> {
    fn note(&self, note: impl Into<String>) {
        (self.tell)(Event::Note(note.into()));
    }

    fn warn(&self, warning: impl Into<String>) {
        (self.tell)(Event::Warning(warning.into()));
    }

    pub async fn run(&self) -> Result<Plan> {
        let (spec, options) = (self.spec, &self.spec.options);
        let offer = self.backend.offer().await?;
        offer.choice.iter().for_each(|choice| self.note(choice));
        let policy = self.policy(&offer)?;
        let report = |progress: Progress| (self.tell)(progress.into());
        let mut site = match offer.prepares {
            true => Some(provisioner(self.home, &spec.target, options, self.backend, &report).await?),
            false => None,
        };
        let machine = site.as_ref().filter(|_| !offer.scheduled).map(|site| site.target.site.clone());
        if let Some(machine) = machine.as_ref().filter(|machine| machine.login_node && !options.force) {
            let flag = spec.target.ssh_host().map_or("slurm".into(), |host| format!("slurm:{host}"));
            return Err(Error::new(format!("{} is a login node, which is no place for an engine", machine.hostname))
                .with_hint(format!("use --on {flag} to get a job; or add --force if it is not one")));
        }
        let gpu_key =
            format!("{}/{}", offer.pool.as_deref().unwrap_or_default(), offer.gpu_name.as_deref().unwrap_or_default());
        let gpu = self.expected_gpu(&offer, &gpu_key, machine.as_ref().map(|machine| &machine.gpus))?;

        let (mut candidates, mut finds) = (Vec::new(), Vec::new());
        for model in &spec.models {
            let found = match (&model.reference, &mut site) {
                (Some(reference), Some(site)) => Some(site.find(reference).await?),
                (Some(reference), None) => self.look_up_for_pod(reference).await?,
                (None, _) => None,
            };
            candidates.push(Candidate {
                model,
                shape: found.as_ref().map(|found| found.shape().clone()),
                engine: options.engine(),
                program: None,
            });
            finds.push(found);
        }
        let hardware =
            Hardware { memory: gpu.memory, present: machine.as_ref().map(|machine| machine.gpus.devices.len() as u32) };
        let packing = packing::pack(&candidates, options, &offer, &hardware)?;
        packing.notes.iter().for_each(|note| self.note(note));
        if packing.gpus_per_set > 0 && gpu.memory.is_none() && candidates.iter().any(|one| one.shape.is_some()) {
            self.warn("the GPUs' memory is unknown, so the fit is not checked; a profile's `gpu-memory` can give it");
        }
        let vendor =
            (packing.gpus_per_set > 0).then(|| gpu.vendor.or(offer.scheduled.then_some(Vendor::Nvidia))).flatten();
        let mut kinds = Vec::new();
        for (one, found) in candidates.iter_mut().zip(&finds) {
            kinds.push(self.choose_engine(one, found.as_ref(), site.as_mut(), vendor).await?);
        }

        let work = self.work(&offer, &gpu);
        let mut blueprint = Blueprint {
            stem: blueprint::new_stem(&spec.name)?,
            lanes: packing.layouts(&candidates, options, &offer, &work),
            listen: offer.listen,
            store: site.as_ref().map_or_else(
                || options.store.clone().unwrap_or(POD_STORE.into()),
                |site| site.target.site.store.to_string_lossy().into(),
            ),
            pool: offer.pool.clone(),
            tariff: offer.tariff.or(options.charge_in(offer.pool.as_deref()).map(Tariff::flat)),
            gpu_key,
        };
        let charged = |gpus: u32| if offer.whole_node { offer.node_gpus.unwrap_or(gpus).max(gpus) } else { gpus };
        let planner = Planner::new(
            policy,
            blueprint.lanes.iter().map(|lane| charged(lane.resources.gpus.count)),
            packing.standing,
        );
        self.adjust_for_pod(&offer, &mut blueprint, &finds);
        self.try_out(&blueprint, &planner).await?;

        if let Some(site) = site.as_mut().filter(|_| !self.dry_run) {
            remember_store(self.home, &spec.target, site)?;
            for ((one, found), kinds) in candidates.iter_mut().zip(finds).zip(kinds) {
                self.provide(site, one, found, &kinds, vendor).await?;
            }
            blueprint.lanes = packing.layouts(&candidates, options, &offer, &work);
        }
        if let (Some(machine), [lane]) = (&machine, &mut blueprint.lanes[..]) {
            lane.work.gpu_ids = self.pick_gpus(&machine.gpus, lane.resources.gpus.count as usize);
        }
        Ok(Plan { blueprint, planner, logged: Default::default() })
    }

    fn policy(&self, offer: &Offer) -> Result<Policy> {
        let options = &self.spec.options;
        let length = |span: Option<Span>| span.map(|span| span.0);
        let walltime = length(options.time).or(offer.usual_time);
        if let Some((asked, limit)) = walltime.zip(offer.longest_time).filter(|(asked, limit)| asked > limit) {
            let (asked, limit) = (Span(asked), Span(limit));
            return Err(match &offer.pool {
                Some(pool) => Error::new(format!("--time {asked} is beyond the limit of {limit} in {pool}")).with_hint(
                    format!("`--time {limit} --for {asked}` keeps the endpoint that long across several jobs"),
                ),
                None => Error::new(format!("--time {asked} is more than the {limit} that the allocation has left"))
                    .with_hint("leave --time out"),
            });
        }
        if walltime.is_some_and(|time| time <= closing_time(time)) {
            return Err(Error::usage("the walltime leaves no time to serve").with_hint("ask for more --time"));
        }
        if options.time.is_none() && self.dry_run {
            self.note(walltime.map_or("there is no time limit (--time)".into(), |time| {
                format!("a job may last {} (--time)", Span(time))
            }));
        }
        Ok(Policy {
            walltime,
            keep_for: length(options.keep_for),
            idle: length(options.idle),
            queue_timeout: length(options.queue_timeout).or(offer.queue_timeout),
            budget: options.budget.map(|hours| (hours * 3600.0) as u64),
            time_step: offer.time_step,
            poll_floor: options.poll(),
        })
    }

    /// From the profile, else from the machine itself or an earlier job's report, else from the GPU's name.
    fn expected_gpu(&self, offer: &Offer, key: &str, machine: Option<&Inventory>) -> Result<Expected> {
        let options = &self.spec.options;
        let seen = match machine {
            Some(machine) => {
                machine.devices.iter().filter_map(|device| device.gpu.clone()).max_by_key(|gpu| gpu.memory)
            }
            None => Memory::recall(self.home, &self.spec.target)?.gpus.remove(key),
        };
        let sure_memory = options.gpu_memory.map(|size| size.0).or(seen.as_ref().and_then(|gpu| gpu.memory));
        let gpu = seen.or_else(|| gpus::by_name(offer.gpu_name.as_deref()?));
        Ok(Expected {
            vendor: options.gpu_vendor.or(gpu.as_ref().map(|gpu| gpu.vendor)),
            memory: sure_memory.or(gpu.and_then(|gpu| gpu.memory)),
            sure: sure_memory.is_some(),
        })
    }

    /// A pod fetches its own model. Its header is read from here, if it can be, to size the pod and choose its image.
    async fn look_up_for_pod(&self, reference: &Reference) -> Result<Option<Found>> {
        let has_claim = self.spec.options.claim.is_some();
        if let Reference::Path(path) = reference {
            if has_claim || self.spec.options.image.is_some() {
                return Ok(None);
            }
            return Err(Error::new(format!("a new pod has no file {path}"))
                .with_hint("name a --claim that holds it; `llmjob models push` copies a file there"));
        }
        if !has_claim {
            self.warn(format!("without a --claim, every job downloads {reference} again"));
        }
        match Store::open(&Settings::default())?.resolve(reference).await {
            Err(error) if has_claim || error.kind() == Kind::Offline => Ok(None),
            source => Ok(Some(Found::Network(source?))),
        }
    }

    /// Settles as much of a model's engine as needs no install, and returns the kinds that would do, best first.
    async fn choose_engine(
        &self,
        one: &mut Candidate<'_>,
        found: Option<&Found>,
        site: Option<&mut Provisioner<'_>>,
        vendor: Option<Vendor>,
    ) -> Result<Vec<EngineKind>> {
        let options = &self.spec.options;
        let mut kinds = found.map_or(vec![EngineKind::Llamacpp, EngineKind::Ollama], |found| {
            engine::able_to_load(&found.roles(), found.shape())
        });
        let converts = found.is_some_and(Found::converts_on_target);
        match options.engine() {
            Some(EngineKind::Ollama) if !kinds.contains(&EngineKind::Ollama) => {
                return Err(Error::new(format!("Ollama cannot load {}, which is split into parts", one.model.name))
                    .with_hint("use --engine llamacpp"));
            }
            Some(kind) if kinds == [EngineKind::Vllm] && kind != EngineKind::Vllm => {
                return Err(Error::new(format!("only vLLM loads {} as it is", one.model.name))
                    .with_hint("use --engine vllm, or name a GGUF file"));
            }
            Some(kind) => kinds = vec![kind],
            None => {}
        }
        let is_named_by =
            |path: &String| [EngineKind::Ollama, EngineKind::Vllm].into_iter().find(|kind| path.ends_with(kind.name()));
        let by_path = options.engine_path.as_ref().map(|path| is_named_by(path).unwrap_or(EngineKind::Llamacpp));
        let (Some(site), None) = (site, &options.image) else {
            // What an image holds cannot be seen from here. A pod with the user's image looks for itself.
            let stock = options.image.is_none() || self.backend.host().is_some();
            let preferred = if converts && options.image.is_none() { kinds.last() } else { kinds.first() };
            one.engine = one.engine.or(by_path).or(preferred.copied().filter(|_| stock));
            let in_image =
                one.engine.filter(|_| self.backend.host().is_some()).map(|kind| install::program_name(kind).into());
            one.program = options.engine_path.clone().or(in_image);
            return Ok(Vec::new());
        };
        let named = options
            .command
            .as_deref()
            .and_then(|line| shlex::split(line)?.into_iter().next())
            .or(options.engine_path.clone());
        if let Some(name) = named {
            let path: Option<PathBuf> = site.ask(Errand::FindProgram(name.clone())).await?;
            let path = path.context(format!("there is no program {name} on {}", site.target.site.hostname));
            one.program = Some(
                path.hint("give its full path, or `setup` lines in the profile that put it on PATH")?
                    .to_string_lossy()
                    .into(),
            );
            one.engine = one.engine.or(by_path);
            return Ok(Vec::new());
        }
        if let Some((kind, path)) = site.installed(&kinds, vendor).await? {
            (one.engine, one.program) = (Some(kind), Some(path.to_string_lossy().into()));
            self.note(format!("{} will run on {}", one.model.name, path.display()));
            return Ok(Vec::new());
        }
        // Ollama is needed to convert it anyway, and one install is better than two.
        kinds.sort_by_key(|kind| converts && *kind != EngineKind::Ollama);
        let build = site.installable(&kinds, vendor)?;
        if self.dry_run {
            self.note(format!("{} would be installed into {}", build.label(), site.target.site.store.display()));
        }
        Ok(kinds)
    }

    async fn provide(
        &self,
        site: &mut Provisioner<'_>,
        one: &mut Candidate<'_>,
        found: Option<Found>,
        kinds: &[EngineKind],
        vendor: Option<Vendor>,
    ) -> Result<()> {
        if !kinds.is_empty() {
            let (kind, path) = site.engine(kinds, vendor).await?;
            (one.engine, one.program) = (Some(kind), Some(path.to_string_lossy().into()));
        }
        let (Some(found), Some(reference)) = (found, &one.model.reference) else { return Ok(()) };
        let stored = site.obtain(reference, found).await?;
        if stored.file(crate::store::Role::Unconverted).is_some() && one.engine != Some(EngineKind::Ollama) {
            site.engine(&[EngineKind::Ollama], None).await.context(format!("cannot prepare to convert {reference}"))?;
        }
        Ok(())
    }

    fn work(&self, offer: &Offer, gpu: &Expected) -> Work {
        let options = &self.spec.options;
        Work {
            engines: Vec::new(),
            stall: options.stall(),
            isolation: if options.no_isolate { Isolation::Off } else { offer.isolation },
            allow_cpu: options.allow_cpu,
            gpu_ids: Vec::new(),
            gpu_memory: gpu.memory.filter(|_| gpu.sure),
            command: options.command.clone(),
            image: options.image.clone().filter(|_| self.backend.host().is_some()),
            args: options.engine_arg.clone(),
            env: options.env.clone(),
        }
    }

    /// A pod without a claim keeps its models on the node's disk, and is evicted if it has not asked for the room.
    fn adjust_for_pod(&self, offer: &Offer, blueprint: &mut Blueprint, finds: &[Option<Found>]) {
        if offer.prepares {
            return;
        }
        let size = |found: &Found| found.shape().weights * if found.converts_on_target() { 3 } else { 1 };
        let models = if self.spec.options.claim.is_some() { 0 } else { finds.iter().flatten().map(size).sum() };
        let sized = finds.iter().all(Option::is_some);
        for lane in &mut blueprint.lanes {
            let wanted =
                (sized || self.spec.options.claim.is_some()).then(|| Size(models.next_multiple_of(GIB) + 2 * GIB));
            lane.resources.disk = lane.resources.disk.or(wanted);
        }
    }

    async fn try_out(&self, blueprint: &Blueprint, planner: &Planner) -> Result<()> {
        let Terms { walltime, cut_by_budget } = planner.terms_for(0, Timestamp::now()).map_err(|_| {
            Error::usage("the --budget does not cover even the shortest job")
                .with_hint("raise it, or ask for fewer GPUs")
        })?;
        if let Some(walltime) = walltime.filter(|_| cut_by_budget) {
            self.note(format!("the budget allows a walltime of {}", Span(walltime)));
        }
        let start = match self.backend.try_out(&blueprint.submission(self.spec, self.identity, 1, 0, walltime)).await {
            Err(error) if error.kind() == Kind::OutOfService => {
                self.warn(format!("{error}; it will wait if the nodes are drained or down"));
                None
            }
            start => start?,
        };
        if self.dry_run {
            let resources = &blueprint.lanes[0].resources;
            let asked = [
                resources.cpus.map(|cpus| counted(cpus, "CPU")),
                resources.mem.map(|mem| format!("{} of memory", mem.rounded())),
            ];
            let asked = asked.into_iter().flatten().collect::<Vec<_>>().join(" and ");
            self.note(format!(
                "the first job takes {}, with {asked} (--gpus, --cpus, --mem)",
                counted(resources.gpus.count, "GPU")
            ));
            self.note(format!("the store is {} (--store)", blueprint.store));
            start.into_iter().for_each(|start| self.note(format!("it would start at about {}", text::clock(start))));
        }
        Ok(())
    }

    /// On a plain machine: the GPUs that were named, or else those with the most free memory.
    fn pick_gpus(&self, inventory: &Inventory, count: usize) -> Vec<String> {
        let mut devices: Vec<_> = inventory.devices.iter().collect();
        if self.spec.options.gpu_ids.is_empty() {
            devices.sort_by_key(|device| std::cmp::Reverse(device.free.map(|bytes| bytes / GIB)));
        }
        devices.truncate(count);
        for device in devices.iter().filter(|device| device.is_mostly_free() == Some(false)) {
            let free = Size(device.free.unwrap_or(0)).rounded();
            self.warn(format!("GPU {} is in use, with only {free} free; --gpu-ids chooses another", device.id));
        }
        devices.into_iter().map(|device| device.id.clone()).collect()
    }
}
