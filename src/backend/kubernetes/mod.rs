//! Kubernetes: a Job for each allocation, with no more rights than the `edit` role in one namespace gives.

mod manifest;
mod status;
mod streams;
mod supply;

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, Node, PersistentVolumeClaim, Pod, ResourceQuota, Secret};
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, LogParams, Patch, PatchParams, PostParams};
use kube::config::KubeConfigOptions;
use kube::{Api, Client, Config};
use serde_json::{Value, json};

pub(crate) use self::manifest::STORE;
use self::manifest::{AGENT, CONTAINER, FOLDER, JOB_LABEL, OWNER_LABEL, Site, Task};
use self::status::Objects;
use super::{Backend, JobRef, Offer, Resources, Seen, Sighting, Submission, Submitted, Supply};
use crate::error::{Context, Error, Hint, Result};
use crate::host::shell::Shell;
use crate::host::{Host, install};
use crate::link::messages::{Isolation, Listen};
use crate::os::sockets::Stream;
use crate::os::{self, lock};
use crate::role::Role;
use crate::spec::Options;
use crate::spec::units::{GIB, Size};
use crate::text::{quote, quote_all};

/// The agent's port, on the pod's loopback.
const PORT: u16 = 7117;
const USUAL_TIME: Duration = Duration::from_secs(3600);
const REQUEST_PATIENCE: Duration = Duration::from_secs(30);
const ERRAND_WALLTIME: Duration = Duration::from_secs(12 * 3600);
const POLL: Duration = Duration::from_millis(250);
const ACCESS_HINT: &str = "check your kubeconfig and --namespace: llmjob needs the `edit` role there";

pub(super) struct Kubernetes {
    client: Client,
    options: Options,
    namespace: String,
    owner: String,
    single_node_claim: bool,
    /// For each job whose pod has been given an agent, how that went.
    outfitted: Mutex<HashMap<String, Result<()>>>,
    /// Jobs that do errands, to be deleted on closing.
    helpers: Mutex<Vec<JobRef>>,
}

/// Makes a request, and logs how it went.
async fn ask<T>(what: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let started = tokio::time::Instant::now();
    let outcome = ask_unlogged(what, request).await;
    let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
    tracing::info!(took = ?started.elapsed(), error, "asked the cluster to {what}");
    outcome
}

/// Bounds a request, and puts its failure in the server's own words.
async fn ask_unlogged<T>(what: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(REQUEST_PATIENCE, request).await.context(format!("cannot {what}")).hint(ACCESS_HINT)? {
        Err(kube::Error::Api(status)) => Err(Error::new(format!("cannot {what}")).because(status.message)),
        outcome => outcome.context(format!("cannot {what}")),
    }
    .hint(ACCESS_HINT)
}

/// A mark for this user's Jobs. People can share a service account, or a login name such as `jovyan`, so it takes both.
async fn owner(client: &Client) -> String {
    let review = http::Request::post("/apis/authentication.k8s.io/v1/selfsubjectreviews")
        .header("content-type", "application/json");
    let review = review.body(
        json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview" }).to_string().into_bytes(),
    );
    let asked = async { ask("name the user", client.request::<Value>(review.ok()?)).await.ok() };
    let account = asked.await.unwrap_or_default()["status"]["userInfo"]["username"].to_string();
    crate::store::Digest::of(format!("{account} {}", os::var("USER").unwrap_or_default())).hex()[..16].into()
}

impl Kubernetes {
    pub async fn connect(context: Option<String>, options: Options) -> Result<Self> {
        crate::link::tls::install_provider();
        let unusable = "cannot find a Kubernetes cluster";
        let config = match context {
            Some(_) => {
                Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() }).await.context(unusable)
            }
            None => Config::infer().await.context(unusable),
        };
        let mut config = config.hint("set KUBECONFIG, or name a context from it with --on k8s:CONTEXT")?;
        // A quiet link or a long download is no fault.
        config.read_timeout = None;
        let namespace = options.namespace.clone().unwrap_or(config.default_namespace.clone());
        let client = Client::try_from(config).context("cannot use the kubeconfig's credentials").hint(ACCESS_HINT)?;
        let owner = owner(&client).await;
        let mut single_node_claim = false;
        if let Some(name) = &options.claim {
            let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &namespace);
            let claim = ask("read the claim", claims.get_opt(name))
                .await?
                .context(format!("there is no claim {name} in the namespace {namespace}"));
            let modes = claim
                .hint("create it, or leave out --claim")?
                .spec
                .and_then(|spec| spec.access_modes)
                .unwrap_or_default();
            single_node_claim = !modes.iter().any(|mode| mode.ends_with("Many"));
        }
        Ok(Self {
            client,
            options,
            namespace,
            owner,
            single_node_claim,
            outfitted: Mutex::default(),
            helpers: Mutex::default(),
        })
    }

    /// Objects stay plain JSON, so that a patch may use fields newer than our types.
    fn api<K: kube::Resource<DynamicType = ()>>(&self) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), &self.namespace, &ApiResource::erase::<K>(&()))
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    fn site(&self) -> Site<'_> {
        Site {
            options: &self.options,
            namespace: &self.namespace,
            owner: &self.owner,
            single_node_claim: self.single_node_claim,
        }
    }

    async fn find<K: kube::Resource<DynamicType = ()>>(&self, params: ListParams) -> Result<Vec<Value>> {
        let found =
            ask(&format!("list {} in {}", K::plural(&()), self.namespace), self.api::<K>().list(&params)).await?;
        Ok(found.items.iter().map(|object| json!(object)).collect())
    }

    async fn create<K: kube::Resource<DynamicType = ()>>(
        &self,
        object: Value,
        dry_run: bool,
    ) -> kube::Result<DynamicObject> {
        let object = serde_json::from_value(object).map_err(kube::Error::SerdeError)?;
        self.api::<K>().create(&PostParams { dry_run, ..PostParams::default() }, &object).await
    }

    /// It is asked over and over while a job waits, so it is not logged.
    async fn running_pod(&self, job: &JobRef) -> Result<Option<String>> {
        let (pods, params) = (self.api::<Pod>(), selecting(std::slice::from_ref(job)));
        let found = ask_unlogged(&format!("list pods in {}", self.namespace), pods.list(&params)).await?;
        let running = found.items.into_iter().find(|pod| status::container_state(&pod.data)["running"].is_object());
        Ok(running.and_then(|pod| pod.metadata.name))
    }

    /// The time by the API server's clock, which a pod's times can be compared with. This machine's may be hours off.
    async fn cluster_time(&self) -> Option<Timestamp> {
        let request = http::Request::get("/version").body(kube::client::Body::empty()).ok()?;
        let response = ask_unlogged("tell the time", self.client.send(request)).await.ok()?;
        let date = response.headers().get(http::header::DATE)?;
        jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date.as_bytes()).ok()
    }

    async fn sight(&self, job: &JobRef, jobs: &[Value], pods: &[Value], now: Option<Timestamp>) -> Result<Sighting> {
        let own = |objects: &[Value]| {
            objects
                .iter()
                .find(|object| object["metadata"]["labels"][JOB_LABEL] == job.name)
                .cloned()
                .unwrap_or_default()
        };
        let (object, pod) = (own(jobs), own(pods));
        let seen_with = |event| Objects { job: &object, pod: &pod, event: &event }.seen(now);
        let seen = match (seen_with(Value::Null), lock(&self.outfitted).get(&job.name).cloned()) {
            (Seen::Queued { .. } | Seen::Running { .. }, Some(Err(error))) => Seen::Stuck(error),
            (seen, _) => seen,
        };
        let seen = match seen {
            Seen::Queued { .. } => {
                let about = format!("involvedObject.name={}", pod["metadata"]["name"].as_str().unwrap_or(&job.name));
                let events = self.find::<Event>(ListParams::default().fields(&about)).await.unwrap_or_default();
                let telling = events.into_iter().filter(|event| {
                    event["reason"] == "Pulling"
                        || event["reason"].as_str().is_some_and(|reason| reason.starts_with("Failed"))
                });
                seen_with(telling.max_by_key(|event| event["lastTimestamp"].to_string()).unwrap_or_default())
            }
            seen => seen,
        };
        let grant = Objects { job: &object, pod: &pod, event: &Value::Null }.grant();
        Ok(Sighting { id: (seen != Seen::Absent).then(|| job.name.clone()), seen, grant })
    }

    async fn exec(&self, pod: &str, argv: Vec<String>) -> Result<Stream> {
        ask("run a command in the pod", streams::exec(&self.pods(), pod, argv))
            .await?
            .context("the command has no stdio")
    }

    /// Gives the pod an agent, unless its image brings one. The inner error is one that no retry would mend.
    async fn outfit(&self, pod: &str) -> Result<Result<()>> {
        let mut shell = match streams::exec(&self.pods(), pod, vec!["sh".into()]).await {
            // Without the right to exec, only an image with its own llmjob can work.
            Err(kube::Error::UpgradeConnection(error)) if error.to_string().contains("403") => return Ok(Ok(())),
            stream => Shell::new(stream.context("cannot run a shell in the pod")?.context("the shell has no stdio")?)?,
        };
        if shell.run(&format!("[ -e {AGENT} ]")).await?.is_ok() {
            return Ok(Ok(()));
        }
        match install::ensure(&mut shell, self.options.agent.as_deref(), FOLDER).await {
            Ok(installed) => shell.run(&format!("ln -s {} {AGENT}", quote(&installed.agent))).await.map(|_| Ok(())),
            // A shell that still answers shows that the fault lies with the image.
            Err(error) => shell.run("true").await.map(|_| Err(error)),
        }
    }

    async fn wait_until_gone(&self, job: &JobRef) -> Result<()> {
        let gone = async {
            let secrets = self.api::<Secret>();
            while self.observe(std::slice::from_ref(job)).await?.iter().any(|sighting| sighting.seen != Seen::Absent)
                || ask("read a Secret", secrets.get_metadata_opt(&job.name)).await?.is_some()
            {
                tokio::time::sleep(POLL).await;
            }
            Ok(())
        };
        let slow =
            tokio::time::timeout(REQUEST_PATIENCE, gone).await.context(format!("the Job {} is slow to go", job.name));
        slow.hint("`kubectl describe pod` shows what holds its pod up")?
    }
}

fn selecting(jobs: &[JobRef]) -> ListParams {
    let names: Vec<_> = jobs.iter().map(|job| job.name.as_str()).collect();
    ListParams::default().labels(&format!("{JOB_LABEL} in ({})", names.join(",")))
}

fn task(submission: &Submission) -> Task<'_> {
    Task {
        name: &submission.name,
        resources: &submission.resources,
        walltime: submission.orders.walltime.unwrap_or(USUAL_TIME),
        engine: submission.orders.work.engines.first().and_then(|order| order.engine),
        serves: true,
    }
}

#[async_trait]
impl Backend for Kubernetes {
    async fn offer(&self) -> Result<Offer> {
        Ok(Offer {
            pool: Some(self.namespace.clone()),
            scheduled: true,
            usual_time: Some(USUAL_TIME),
            queue_timeout: Some(manifest::QUEUE_TIMEOUT),
            gpu_name: manifest::gpu_name(&self.options),
            node_gpus: self.options.node_gpus,
            prepares: false,
            ..Offer::plain(Listen::Loopback(PORT), Isolation::Off)
        })
    }

    async fn supply(&self) -> Result<Vec<Supply>> {
        let quotas = self.find::<ResourceQuota>(ListParams::default()).await?;
        // An ordinary user often may not list nodes.
        let nodes = Api::<Node>::all(self.client.clone())
            .list(&ListParams::default())
            .await
            .map(|nodes| nodes.items)
            .unwrap_or_default();
        Ok(supply::in_quotas(&quotas)
            .into_iter()
            .chain(supply::on_nodes(&nodes.iter().map(|node| json!(node)).collect::<Vec<_>>()))
            .collect())
    }

    /// Quotas and security policies judge pods, not Jobs, so both are tried.
    async fn try_out(&self, submission: &Submission) -> Result<Option<Timestamp>> {
        let job = self.site().job(&task(submission));
        let mut pod = job["spec"]["template"].clone();
        (pod["apiVersion"], pod["kind"], pod["metadata"]["name"]) =
            ("v1".into(), "Pod".into(), submission.name.clone().into());
        ask(&format!("create a Job in {}", self.namespace), self.create::<Job>(job, true)).await?;
        match self.create::<Pod>(pod, true).await {
            Err(kube::Error::Api(status)) if !status.message.contains("cannot create resource") => {
                status::refusal(&status.message).map_or(Ok(None), Err)
            }
            _ => Ok(None),
        }
    }

    async fn describe(&self, submission: &Submission) -> Result<String> {
        Ok(format!("{:#}\n", self.site().job(&task(submission))))
    }

    async fn submit(&self, submission: &Submission) -> Submitted {
        let name = &submission.name;
        tracing::info!("creating the Job {name} in {}", self.namespace);
        let uid =
            match tokio::time::timeout(REQUEST_PATIENCE, self.create::<Job>(self.site().job(&task(submission)), false))
                .await
            {
                Ok(Ok(job)) => job.metadata.uid.unwrap_or_default(),
                Ok(Err(kube::Error::Api(status)))
                    if (400..500).contains(&status.code) && !status.is_already_exists() =>
                {
                    return Submitted::Refused(
                        Error::new("the cluster refuses the Job").because(status.message).with_hint(ACCESS_HINT),
                    );
                }
                _ => {
                    return Submitted::Unknown(
                        Error::new("the cluster did not confirm the Job").with_hint(ACCESS_HINT),
                    );
                }
            };
        let secret = manifest::secret(name, &uid, json!(submission.orders).to_string());
        if let Err(error) = ask("create the job's Secret", self.create::<Secret>(secret, false)).await {
            lock(&self.outfitted).insert(name.clone(), Err(error));
        }
        Submitted::Accepted { id: name.clone() }
    }

    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Sighting>> {
        // In this order, a Job that has finished is never seen without the pod that says why.
        let (objects, pods) = (self.find::<Job>(selecting(jobs)).await?, self.find::<Pod>(selecting(jobs)).await?);
        let now = self.cluster_time().await;
        futures_util::future::try_join_all(jobs.iter().map(|job| self.sight(job, &objects, &pods, now))).await
    }

    async fn limit(&self, job: &JobRef, walltime: Duration) -> Result<()> {
        let patch = Patch::Merge(json!({ "spec": { "activeDeadlineSeconds": walltime.as_secs() } }));
        for pod in self.find::<Pod>(selecting(std::slice::from_ref(job))).await? {
            let name = pod["metadata"]["name"].as_str().unwrap_or_default();
            ask(&format!("lower the deadline of {name}"), self.pods().patch(name, &PatchParams::default(), &patch))
                .await?;
        }
        Ok(())
    }

    async fn cancel(&self, job: &JobRef) -> Result<()> {
        let (jobs, params) = (self.api::<Job>(), DeleteParams::background());
        let delete = async {
            match jobs.delete(&job.name, &params).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                outcome => outcome.map(drop),
            }
        };
        ask(&format!("delete the Job {}", job.name), delete).await
    }

    async fn dial(&self, job: &JobRef) -> Result<Option<Stream>> {
        let Some(pod) = self.running_pod(job).await? else { return Ok(None) };
        let earlier = lock(&self.outfitted).get(&job.name).cloned();
        let outfitted = match earlier {
            Some(outcome) => outcome,
            None => tokio::time::timeout(manifest::UPLOAD_PATIENCE, self.outfit(&pod))
                .await
                .context("the agent's upload is stuck")??,
        };
        lock(&self.outfitted).insert(job.name.clone(), outfitted.clone());
        outfitted?;
        match ask("forward a port", streams::forward(&self.pods(), &pod, PORT)).await {
            Err(_) => self.exec(&pod, Role::Bridge.argv(AGENT, &[&PORT.to_string()])).await.map(Some),
            forwarded => forwarded,
        }
    }

    async fn sweep(&self, job: &JobRef) -> Result<String> {
        let mut log = String::new();
        for pod in self.find::<Pod>(selecting(std::slice::from_ref(job))).await? {
            let params =
                LogParams { container: Some(CONTAINER.into()), tail_lines: Some(2000), ..LogParams::default() };
            log = ask("read the log", self.pods().logs(pod["metadata"]["name"].as_str().unwrap_or_default(), &params))
                .await
                .unwrap_or_default();
        }
        self.cancel(job).await?;
        self.wait_until_gone(job).await.map(|()| log)
    }

    async fn list(&self) -> Result<Vec<JobRef>> {
        let jobs = self.find::<Job>(ListParams::default().labels(&format!("{OWNER_LABEL}={}", self.owner))).await?;
        let unfinished =
            jobs.iter().filter(|job| job["status"]["succeeded"].is_null() && job["status"]["failed"].is_null());
        let names = unfinished.filter_map(|job| job["metadata"]["name"].as_str());
        Ok(names.map(|name| JobRef { name: name.into(), id: Some(name.into()) }).collect())
    }

    /// Starts a pod without a GPU that mounts the claim. It exits when its errands end, even if we have vanished.
    async fn errands(&self) -> Result<Stream> {
        self.options
            .claim
            .as_ref()
            .context("on Kubernetes the store is a volume claim")
            .hint("name one with --claim")?;
        let job = JobRef { name: format!("{}models-{}-0", super::JOB_PREFIX, os::random_hex(3)?), id: None };
        let resources = Resources { cpus: Some(1), mem: Some(Size(2 * GIB)), ..Resources::default() };
        let task = Task {
            name: &job.name,
            resources: &resources,
            walltime: ERRAND_WALLTIME,
            engine: self.options.engine,
            serves: false,
        };
        lock(&self.helpers).push(job.clone());
        ask("create a Job for the store", self.create::<Job>(self.site().job(&task), false)).await?;
        let started = tokio::time::Instant::now();
        let pod = loop {
            if let Some(pod) = self.running_pod(&job).await? {
                break pod;
            }
            let unstarted = Error::new("the store's pod did not start").with_hint("check the claim and --image");
            match self.observe(std::slice::from_ref(&job)).await?.pop().map(|sighting| sighting.seen) {
                Some(Seen::Stuck(error)) => return Err(error),
                Some(Seen::Queued { reason, .. }) if started.elapsed() > self.options.linger() => {
                    return Err(unstarted.because(reason));
                }
                Some(Seen::Queued { .. } | Seen::Running { .. }) => tokio::time::sleep(POLL).await,
                _ => return Err(unstarted),
            }
        };
        self.outfit(&pod).await??;
        let script = format!("{} 2>&1; : >{FOLDER}/done", quote_all(&Role::Errands.argv(AGENT, &[])));
        self.exec(&pod, vec!["sh".into(), "-c".into(), script]).await
    }

    fn host(&self) -> Option<&Host> {
        None
    }

    async fn close(&self) {
        let helpers = std::mem::take(&mut *lock(&self.helpers));
        for job in helpers {
            self.sweep(&job).await.ok();
        }
    }
}
