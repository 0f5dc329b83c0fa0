//! Reaching into pods: giving one its agent, linking to it, and starting one that works on the store.

use std::slice;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::cluster::{Cluster, POLL, ask, ask_unlogged, selecting};
use super::jobs::Jobs;
use super::manifest::{self, AGENT, FOLDER, PORT, PodTask};
use super::pods::{Pods, is_running, name_of};
use crate::error::{Context, Error, Hint, Result};
use crate::os::role::Role;
use crate::os::sockets::Stream;
use crate::os::{self, lock};
use crate::scheduler::PoolOptions;
use crate::scheduler::{JOB_PREFIX, JobState, Scheduler};
use crate::text::{quote, quote_all};
use crate::transport::pod::ForwardEnd;
use crate::transport::shell::Shell;
use crate::transport::{Transport, install, pod};
use crate::types::units::{GIB, Gpus, Size};
use crate::types::{JobRef, Resources};

const MAX_FAILED_FORWARDS: u32 = 3;
const STORE_POD_WALLTIME: Duration = Duration::from_secs(12 * 3600);

pub(super) struct PodTransport {
    jobs: Arc<Jobs>,
    /// For a pod that works on the store: its image, and how long it may take to start.
    store_image: Option<String>,
    linger: Duration,
    /// Such pods' jobs, to be deleted on closing.
    store_jobs: Mutex<Vec<JobRef>>,
    /// In a row. Some clusters let a forward open, and then cut it.
    failed_forwards: Arc<AtomicU32>,
}

impl PodTransport {
    pub fn new(jobs: Arc<Jobs>, options: &PoolOptions) -> Self {
        let engine = options.engine.clone();
        Self {
            jobs,
            store_image: engine.image.or_else(|| engine.engine?.image(None)),
            linger: options.lifetime.linger(),
            store_jobs: Mutex::default(),
            failed_forwards: Arc::default(),
        }
    }

    fn cluster(&self) -> &Cluster {
        &self.jobs.cluster
    }

    /// It is asked over and over while a job waits, so it is not logged.
    async fn pods_of(&self, job: &JobRef) -> Result<Vec<Value>> {
        let what = format!("list pods in {}", self.cluster().site.namespace);
        let found = ask_unlogged(
            &what,
            self.cluster()
                .api::<Pod>()
                .list(&selecting(slice::from_ref(job))),
        )
        .await?;
        Ok(found.items.iter().map(|pod| json!(pod)).collect())
    }

    async fn wait_for_pod(&self, job: &JobRef) -> Result<String> {
        let started = tokio::time::Instant::now();
        loop {
            if let Some(pod) = self.pods_of(job).await?.into_iter().find(is_running) {
                return Ok(name_of(&pod).into());
            }
            let unstarted = Error::new("the store's pod did not start")
                .with_hint("check the claim and --image");
            match self
                .jobs
                .observe(slice::from_ref(job))
                .await?
                .pop()
                .map(|observation| observation.state)
            {
                Some(JobState::Stuck(error)) => return Err(error),
                Some(JobState::Queued { reason, .. }) if started.elapsed() > self.linger => {
                    return Err(unstarted.because(reason));
                }
                Some(JobState::Queued { .. } | JobState::Running { .. }) => {
                    tokio::time::sleep(POLL).await;
                }
                _ => return Err(unstarted),
            }
        }
    }

    async fn exec(&self, pod: &str, argv: Vec<String>) -> Result<Stream> {
        let stream = ask(
            "run a command in the pod",
            pod::exec(&self.cluster().pods(), pod, argv),
        )
        .await?;
        stream.context("the command has no stdio")
    }

    /// Gives the pod an agent, unless its image brings one. The inner error is one that no retry would fix.
    async fn install_agent(&self, pod: &str) -> Result<Result<()>> {
        let mut shell = match pod::exec(&self.cluster().pods(), pod, vec!["sh".into()]).await {
            // Without the right to exec, only an image with its own llmjob can work.
            Err(kube::Error::UpgradeConnection(error)) if error.to_string().contains("403") => {
                return Ok(Ok(()));
            }
            stream => Shell::new(
                stream
                    .context("cannot run a shell in the pod")?
                    .context("the shell has no stdio")?,
            )?,
        };
        if shell.run(&format!("[ -e {AGENT} ]")).await?.success {
            return Ok(Ok(()));
        }
        match install::ensure(
            &mut shell,
            self.cluster().site.target.agent.as_deref(),
            FOLDER,
        )
        .await
        {
            Ok(installed) => shell
                .run(&format!("ln -s {} {AGENT}", quote(&installed.agent)))
                .await
                .map(|_| Ok(())),
            // A shell that still answers shows that the fault lies with the image.
            Err(error) => shell.run("true").await.map(|_| Err(error)),
        }
    }

    async fn install_agent_once(&self, pod: &str) -> Result<()> {
        if let Some(earlier) = lock(&self.cluster().agent_installs).get(pod) {
            return earlier.clone();
        }
        let outcome = tokio::time::timeout(manifest::UPLOAD_TIMEOUT, self.install_agent(pod)).await;
        let outcome = outcome.context("the agent's upload is stuck")??;
        lock(&self.cluster().agent_installs).insert(pod.into(), outcome.clone());
        outcome
    }
}

#[async_trait]
impl Transport for PodTransport {
    /// A pod gets its agent as soon as it runs, since that is what releases it if the others never start.
    async fn dial(&self, job: &JobRef) -> Result<Option<Stream>> {
        let found = self.pods_of(job).await?;
        let pods = Pods::new(&Value::Null, &found);
        let running = pods.running_names();
        self.jobs.note_running(job, &pods);
        try_join_all(running.iter().map(|pod| self.install_agent_once(pod))).await?;
        let Some(&pod) = running.first().filter(|_| running.len() >= pods.wanted()) else {
            return Ok(None);
        };
        if self.failed_forwards.load(Relaxed) < MAX_FAILED_FORWARDS {
            let failures = self.failed_forwards.clone();
            let note_end = move |ending| match ending {
                ForwardEnd::AfterUse => failures.store(0, Relaxed),
                ForwardEnd::Broken => drop(failures.fetch_add(1, Relaxed)),
                ForwardEnd::NobodyListens => {}
            };
            let pods = self.cluster().pods();
            if let Ok(stream) =
                ask("forward a port", pod::forward(&pods, pod, PORT, note_end)).await
            {
                return Ok(stream);
            }
        }
        let bridge = self
            .exec(pod, Role::Bridge.argv(AGENT, &[&PORT.to_string()]))
            .await;
        // If this fails too, the fault was not the forward's.
        bridge
            .map(Some)
            .inspect_err(|_| self.failed_forwards.store(0, Relaxed))
    }

    /// Starts a pod without a GPU that mounts the claim. It exits when its work ends, even if we have vanished.
    async fn open_store(&self) -> Result<Stream> {
        let site = &self.cluster().site;
        site.options
            .claim
            .as_ref()
            .context("on Kubernetes the store is a volume claim")
            .hint("name one with --claim")?;
        let job = JobRef {
            name: format!("{JOB_PREFIX}models-{}-0", os::random_hex(3)?),
            id: None,
        };
        let task = PodTask {
            name: &job.name,
            form: self.cluster().find_form(Some(&Gpus::default())).await?,
            resources: &Resources {
                cpus: Some(1),
                mem: Some(Size(2 * GIB)),
                ..Resources::default()
            },
            image: self.store_image.as_deref(),
            walltime: STORE_POD_WALLTIME,
            linger: self.linger,
            queue_timeout: manifest::QUEUE_TIMEOUT,
            serves: false,
        };
        lock(&self.store_jobs).push(job.clone());
        ask(
            "create a Job for the store",
            self.cluster().create::<Job>(site.job(&task)),
        )
        .await?;
        let pod = self.wait_for_pod(&job).await?;
        self.install_agent(&pod).await??;
        let script = format!(
            "{} 2>&1; : >{FOLDER}/done",
            quote_all(&Role::Store.argv(AGENT, &[]))
        );
        self.exec(&pod, vec!["sh".into(), "-c".into(), script])
            .await
    }

    fn agent(&self) -> Option<&str> {
        None
    }

    async fn close(&self) {
        let store_jobs = std::mem::take(&mut *lock(&self.store_jobs));
        for job in store_jobs {
            self.jobs.clean_up(&job).await.ok();
        }
    }
}
