//! What to serve, and where.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::flags::OptionBuilder;
use crate::batch::{BatchNeeds, BatchSummary};
use crate::config::{self, DesiredState, Home, PoolSpec, Supervision};
use crate::control::path_digest;
use crate::error::Error;
use crate::error::Result;
use crate::os::{self, cluster_node};
use crate::registry::endpoints::{is_name_taken, latest_start};
use crate::supervisor::{self, Assignment};
use crate::transport::Prompter;
use crate::types::slug;
use crate::types::status::Event;
use crate::types::units::{Replicas, Size, Span};

/// A private endpoint's name keeps this much of its model's, which leaves room for a suffix.
const MAX_STEM_LENGTH: usize = 30;

/// What to serve, and where. Anything left unsaid comes from the profile, as on the command line.
///
/// ```
/// use std::time::Duration;
///
/// let spec = llmjob::Spec::new("llama3")
///     .on("slurm:hpc")
///     .partition("gpu")
///     .time(Duration::from_secs(4 * 3600))
///     .replicas(1..=4)
///     .option("stall", "10m");
/// ```
///
/// The default one serves the `models` of its profile.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Spec {
    models: Vec<String>,
    flags: OptionBuilder,
    /// What holds where neither the flags nor the profile say anything.
    defaults: OptionBuilder,
    pub(super) prompter: Prompter,
    audience: Audience,
    takes_turns: bool,
    batch: Option<BatchNeeds>,
}

#[derive(Clone, Debug, Default)]
enum Audience {
    #[default]
    Anyone,
    OneProgram,
    /// One batch, which writes this file.
    OneBatch(PathBuf),
}

/// A spec with its profile applied.
pub(super) struct Resolved {
    pub desired: DesiredState,
    warnings: Vec<String>,
    inherits_since: Option<Timestamp>,
}

impl Resolved {
    /// Also returns the way to that node, unless it is this machine.
    pub fn moved_to_login_node(
        self,
        supervision: Supervision,
    ) -> Result<(Assignment, Option<PoolSpec>)> {
        let is_announced = self.desired.endpoint().on_ready.is_some();
        let (desired, pool) = self.desired.moved_to_login_node(supervision)?;
        let mut warnings = self.warnings;
        if is_announced && pool.is_some() && supervision.runs_batch() {
            warnings
                .push("--on-ready has no effect on a batch that runs on another machine".into());
        }
        Ok((
            Self {
                desired,
                warnings,
                ..self
            }
            .into(),
            pool,
        ))
    }
}

impl From<Resolved> for Assignment {
    fn from(
        Resolved {
            desired,
            warnings,
            inherits_since,
        }: Resolved,
    ) -> Self {
        Self::Serve {
            desired: desired.into(),
            warnings,
            inherits_since,
            is_restart: false,
        }
    }
}

impl Spec {
    /// Serves `model`, written as on the command line: `[ALIAS=]REF`.
    pub fn new(model: impl Into<String>) -> Self {
        Self::default().model(model)
    }

    /// Serves one more model from the same URL.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.models.push(model.into());
        self
    }

    /// The target or profile, as `--on` takes it.
    pub fn on(self, target: impl Into<String>) -> Self {
        self.option("on", target.into())
    }

    /// One more target to queue at. The first job to start serves, and the others are cancelled.
    pub fn also_on(self, target: impl Into<String>) -> Self {
        self.option("also-on", target.into())
    }

    /// What to call the endpoint.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.option("name", name.into())
    }

    /// The port to listen on. 0 takes any free one.
    pub fn port(self, port: u16) -> Self {
        self.option("port", port)
    }

    /// Where models live on the target.
    pub fn store(self, folder: impl Into<String>) -> Self {
        self.option("store", folder.into())
    }

    /// The inference server, as `--engine` names it.
    pub fn engine(self, name: impl Into<String>) -> Self {
        self.option("engine", name.into())
    }

    /// One more argument for the engine.
    pub fn engine_arg(self, argument: impl Into<String>) -> Self {
        self.option("engine-arg", argument.into())
    }

    /// A variable in the engine's environment.
    pub fn env(self, name: &str, value: &str) -> Self {
        self.option("env", format!("{name}={value}"))
    }

    /// A LoRA adapter on the model, as `[ALIAS=]REF`. Clients ask for it by its own name.
    pub fn lora(self, adapter: impl Into<String>) -> Self {
        self.option("lora", adapter.into())
    }

    /// The container image.
    pub fn image(self, image: impl Into<String>) -> Self {
        self.option("image", image.into())
    }

    /// Tokens of context for each request.
    pub fn context(self, tokens: u32) -> Self {
        self.option("context", tokens)
    }

    /// Requests that one engine serves at once.
    pub fn parallel(self, requests: u32) -> Self {
        self.option("parallel", requests)
    }

    /// Whether to serve even if a model did not land wholly on the GPUs.
    pub fn allow_cpu(self, is_allowed: bool) -> Self {
        self.option("allow-cpu", is_allowed)
    }

    /// Copies of each model: a number, or a range such as `1..=4` that follows the queue.
    pub fn replicas(self, count: impl Into<Replicas>) -> Self {
        self.option("replicas", count.into().to_string())
    }

    /// Nodes for each replica. GPUs, CPUs and memory are then for each node. More than one needs
    /// [`trust_network`](Self::trust_network).
    pub fn nodes(self, count: u32) -> Self {
        self.option("nodes", count)
    }

    /// Whether an engine may open the ports that it needs between its nodes. They have no authentication, and any
    /// user of the cluster can reach them.
    pub fn trust_network(self, is_trusted: bool) -> Self {
        self.option("trust-network", is_trusted)
    }

    /// GPUs for each replica. 0 serves from the CPU.
    pub fn gpus(self, count: u32) -> Self {
        self.option("gpus", count)
    }

    /// GPUs of one type for each replica.
    pub fn gpus_of_type(self, kind: &str, count: u32) -> Self {
        self.option("gpus", format!("{kind}:{count}"))
    }

    /// CPUs for each replica.
    pub fn cpus(self, count: u32) -> Self {
        self.option("cpus", count)
    }

    /// Host memory for each replica.
    pub fn mem(self, bytes: u64) -> Self {
        self.option("mem", Size(bytes).to_string())
    }

    /// The walltime of one job.
    pub fn time(self, walltime: Duration) -> Self {
        self.option("time", Span(walltime).to_string())
    }

    /// Keeps the endpoint this long once it is ready, across as many jobs as it takes.
    pub fn keep_for(self, length: Duration) -> Self {
        self.option("for", Span(length).to_string())
    }

    /// Gives the GPUs back after this long without requests. The next request gets new ones.
    pub fn idle(self, length: Duration) -> Self {
        self.option("idle", Span(length).to_string())
    }

    /// A hard cap on allocated GPU-hours.
    pub fn budget(self, gpu_hours: f64) -> Self {
        self.option("budget", gpu_hours.to_string())
    }

    /// Slurm's partition.
    pub fn partition(self, name: impl Into<String>) -> Self {
        self.option("partition", name.into())
    }

    /// The Slurm account to charge.
    pub fn account(self, name: impl Into<String>) -> Self {
        self.option("account", name.into())
    }

    /// The Kubernetes namespace.
    pub fn namespace(self, name: impl Into<String>) -> Self {
        self.option("namespace", name.into())
    }

    /// The Kubernetes volume claim that holds the store.
    pub fn claim(self, name: impl Into<String>) -> Self {
        self.option("claim", name.into())
    }

    /// Sets any option by its key in a profile, such as `option("allow-cpu", true)`.
    pub fn option(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.flags.set(key, &value.into());
        self
    }

    /// Sets one model's own value of an option, such as `model_option("llama3", "context", 8192)`.
    pub fn model_option(mut self, model: &str, key: &str, value: impl Into<Value>) -> Self {
        self.flags.set_for_model(model, key, &value.into());
        self
    }

    /// As [`option`](Self::option), unless the profile or another call sets that key.
    pub fn default_option(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.defaults.set(key, &value.into());
        self
    }

    /// Turns off what the profile, or an earlier call, has set for this key.
    pub fn unset(self, key: &str) -> Self {
        self.option(key, Value::Null)
    }

    /// For an endpoint that only this program uses. Unless told otherwise it takes any free port, and a name that is
    /// free, so that many can run at once, as in a job array.
    pub fn private(self) -> Self {
        Self {
            audience: Audience::OneProgram,
            ..self.default_option("port", "auto")
        }
    }

    /// As [`private`](Self::private), and named after a batch's output, so that a second run after a crash adopts the
    /// first one's job.
    pub fn private_for(self, output: impl Into<PathBuf>) -> Self {
        Self {
            audience: Audience::OneBatch(output.into()),
            ..self.private()
        }
    }

    /// Has its models take turns on the same GPUs, each with all of their memory. The first is served first, and
    /// [`Endpoint::serve_next`](crate::Endpoint::serve_next) moves on.
    pub fn taking_turns(self) -> Self {
        Self {
            takes_turns: true,
            ..self
        }
    }

    /// Fits the endpoint to the one batch that it is for: its engine, its context, and the turns of its models. Replicas
    /// are then released as they run out of work.
    pub fn fitted_to(self, batch: &BatchSummary) -> Self {
        Self {
            batch: Some(batch.needs.clone()),
            ..self
        }
    }

    /// Answers ssh's questions, such as a password or second factor. The function may block; `None` refuses.
    /// Without one, a login that asks anything fails. A question comes after whatever the site printed before it.
    pub fn on_prompt(
        mut self,
        answer: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.prompter.answer = Some(Arc::new(answer));
        self
    }

    /// The script or manifest that [`Endpoint::start`](crate::Endpoint::start) would submit. The reasons for each
    /// choice go to `explain`. No job is submitted, and no model or engine is fetched.
    ///
    /// # Errors
    ///
    /// Whatever would stop the endpoint before it queued.
    pub async fn dry_run(&self, explain: impl Fn(Event) + Send + Sync) -> Result<String> {
        self.dry_run_in(&Home::find()?, &self.prompter, explain)
            .await
    }

    pub(super) async fn dry_run_in(
        &self,
        home: &Home,
        prompter: &Prompter,
        explain: impl Fn(Event) + Send + Sync,
    ) -> Result<String> {
        let Resolved {
            desired, warnings, ..
        } = self.resolve(home)?;
        for warning in warnings {
            explain(Event::Warning(warning));
        }
        supervisor::dry_run(home, &desired, prompter, &explain).await
    }

    /// Applies the configuration, and checks all that can be checked without the target.
    pub(super) fn resolve(&self, home: &Home) -> Result<Resolved> {
        let flags = self.flags.checked()?;
        let resolution = config::resolve(home, &self.models, flags, self.defaults.checked()?)?;
        let mut desired = resolution.desired;
        if !flags.has("name")
            && let Some(suffix) = self.suffix(home, &desired.name)?
        {
            let stem = desired.name.get(..MAX_STEM_LENGTH).unwrap_or(&desired.name);
            desired.name = format!("{}-{suffix}", slug(stem, "._-"));
        }

        self.plan_turns(&mut desired)?;
        desired.workload = self.batch.as_ref().map(|batch| batch.workload.clone());

        let inherits_since = resolution
            .is_named
            .then(|| latest_start(home, &desired.name));
        Ok(Resolved {
            desired,
            warnings: resolution.warnings,
            inherits_since,
        })
    }

    fn plan_turns(&self, desired: &mut DesiredState) -> Result<()> {
        if self.takes_turns && desired.pools.len() > 1 {
            return Err(
                Error::usage("models can take turns on only one target").with_hint("give one --on")
            );
        }
        if self.takes_turns || (self.batch.is_some() && desired.suits_turns()) {
            let with_work = self
                .batch
                .as_ref()
                .and_then(|batch| desired.model_named(batch.models.first()?).ok());
            desired.turn = with_work.or(desired.models.keys().next().copied());
        }
        Ok(())
    }

    /// The words by which a path may name the target's login node: its `--on`, and its ssh host.
    pub(super) fn host_names(&self, home: &Home) -> Result<Vec<String>> {
        let flags = self.flags.checked()?;
        let (pool, _) = PoolSpec::locate(&config::Config::load(home)?, flags)?;
        let on = flags
            .alone()
            .value("on")
            .and_then(|on| on.as_str().map(String::from));
        let host = pool.target.ssh_host().map(String::from);
        Ok(host.clone().and(on).into_iter().chain(host).collect())
    }

    pub(super) fn has_target(&self) -> bool {
        self.flags.checked().is_ok_and(|flags| flags.has("on"))
    }

    /// Its name comes from its output alone, so that the same command finds it from anywhere, and another model's too.
    pub(super) fn resolve_unattended_batch(&self, home: &Home, output: &Path) -> Result<Resolved> {
        let mut resolved = self.clone().private().resolve(home)?;
        if !self.flags.checked()?.has("name") {
            resolved.desired.name = format!("batch-{}", fingerprint(output));
        }
        Ok(resolved)
    }

    /// What sets a private endpoint's name apart from others.
    fn suffix(&self, home: &Home, name: &str) -> Result<Option<String>> {
        match &self.audience {
            Audience::Anyone => Ok(None),
            // The tasks of a job array start at the same moment, on different nodes.
            _ if cluster_node::is_in_job() => os::random_hex(3).map(Some),
            Audience::OneBatch(output) => Ok(Some(fingerprint(output))),
            Audience::OneProgram if is_name_taken(home, name)? => os::random_hex(3).map(Some),
            Audience::OneProgram => Ok(None),
        }
    }
}

fn fingerprint(path: &Path) -> String {
    path_digest(path).hex()[..6].into()
}
