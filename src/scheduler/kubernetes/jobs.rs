//! Creating, observing and deleting Jobs.

use std::collections::{BTreeSet, HashMap};
use std::slice;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, Pod, Secret, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{DynamicObject, ListParams, LogParams, Patch, PatchParams};
use serde_json::{Value, json};

use super::cluster::{Cluster, ObjectKind, POLL, REQUEST_TIMEOUT, ask, selecting};
use super::form::JobForm;
use super::labels::{JOB_LABEL, OWNER_LABEL};
use super::login::ACCESS_HINT;
use super::manifest::{self, PodTask};
use super::pods::{Pods, name_of};
use super::{network, status, supply};
use crate::error::{Context, Error, Hint, Result};
use crate::os::lock;
use crate::scheduler::sites::{KnownSite, Signs, Sites};
use crate::scheduler::{
    JobState, Needs, NodeLimit, Observation, Offer, Scheduler, Submission, Submitted, Supply,
};
use crate::transport::pod::CONTAINER;
use crate::types::{Isolation, JobRef, Vendor};

const DEFAULT_TIME: Duration = Duration::from_secs(3600);

pub(super) struct Jobs {
    pub cluster: Arc<Cluster>,
    /// For each job, the pods that were ever seen to run. Those that never did are not charged for.
    started_pods: Mutex<HashMap<String, BTreeSet<String>>>,
}

/// Why an object that we tried to create may not exist.
enum NotCreated {
    Refused(Error),
    Unconfirmed(Error),
}

fn task(submission: &Submission) -> PodTask<'_> {
    PodTask {
        name: &submission.name,
        form: JobForm::read(&submission.form),
        resources: &submission.resources,
        image: submission.image.as_deref(),
        walltime: submission.orders.walltime.unwrap_or(DEFAULT_TIME),
        linger: submission.orders.linger,
        queue_timeout: submission.queue_timeout.unwrap_or(manifest::QUEUE_TIMEOUT),
        serves: true,
    }
}

impl Jobs {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            cluster,
            started_pods: Mutex::default(),
        }
    }

    /// Returns how many have run so far, if any has.
    pub fn note_running(&self, job: &JobRef, pods: &Pods) -> Option<usize> {
        let mut started_pods = lock(&self.started_pods);
        let started = started_pods.entry(job.name.clone()).or_default();
        started.extend(pods.running_names().into_iter().map(String::from));
        Some(started.len()).filter(|count| *count > 0)
    }

    /// No rank starts until the pods have found each other. So the wall comes first, where we may build one.
    async fn connect_pods(&self, job: &str, ownership: &Value) -> Result<()> {
        let owned = |mut object: Value| {
            manifest::merge(&mut object, ownership);
            object
        };
        match self
            .create::<NetworkPolicy>(owned(network::policy(job)))
            .await
        {
            Ok(_) => {}
            Err(NotCreated::Refused(error)) => {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "going on without a NetworkPolicy"
                );
            }
            Err(NotCreated::Unconfirmed(error)) => return Err(error),
        }
        match self.create::<Service>(owned(network::service(job))).await {
            Ok(_) => Ok(()),
            Err(NotCreated::Refused(error) | NotCreated::Unconfirmed(error)) => Err(error),
        }
    }

    async fn create<K: ObjectKind>(&self, object: Value) -> Result<DynamicObject, NotCreated> {
        let kind = K::kind(&());
        tracing::info!(
            "creating the {kind} {} in {}",
            name_of(&object),
            self.cluster.site.namespace
        );
        match tokio::time::timeout(REQUEST_TIMEOUT, self.cluster.create::<K>(object)).await {
            Ok(Ok(created)) => Ok(created),
            Ok(Err(kube::Error::Api(status)))
                if (400..500).contains(&status.code) && !status.is_already_exists() =>
            {
                let error =
                    Error::new(format!("the cluster refuses the {kind}")).because(status.message);
                Err(NotCreated::Refused(error.with_hint(ACCESS_HINT)))
            }
            _ => {
                let error = Error::new(format!("the cluster did not confirm the {kind}"));
                Err(NotCreated::Unconfirmed(error.with_hint(ACCESS_HINT)))
            }
        }
    }

    /// The latest event that tells why a pod has not started.
    async fn telling_event(&self, subject: &str) -> Value {
        let about = ListParams::default().fields(&format!("involvedObject.name={subject}"));
        let events = self.cluster.find::<Event>(about).await.unwrap_or_default();
        let is_telling = |event: &Value| {
            event["reason"]
                .as_str()
                .is_some_and(|reason| reason == "Pulling" || reason.starts_with("Failed"))
        };
        events
            .into_iter()
            .filter(is_telling)
            .max_by_key(|event| event["lastTimestamp"].to_string())
            .unwrap_or_default()
    }

    async fn observe_one(
        &self,
        job: &JobRef,
        jobs: &[Value],
        pods: &[Value],
        now: Option<Timestamp>,
    ) -> Observation {
        let is_its_own = |object: &&Value| object["metadata"]["labels"][JOB_LABEL] == job.name;
        let object = jobs.iter().find(is_its_own).unwrap_or(&Value::Null);
        let pods = Pods::new(object, pods.iter().filter(is_its_own));
        let started = self.note_running(job, &pods);
        let install_error = pods.pods.iter().find_map(|pod| {
            lock(&self.cluster.agent_installs)
                .get(name_of(pod))?
                .clone()
                .err()
        });
        let state = match (pods.state(&Value::Null, now, started), install_error) {
            (JobState::Queued { .. } | JobState::Running { .. }, Some(error)) => {
                JobState::Stuck(error)
            }
            (queued @ JobState::Queued { .. }, None) if object["spec"]["suspend"] == true => {
                let uid = object["metadata"]["uid"].as_str().unwrap_or_default();
                let of_job = ListParams::default().labels(&format!("kueue.x-k8s.io/job-uid={uid}"));
                let workloads = self.cluster.kueue_objects("Workload", &of_job).await;
                workloads
                    .iter()
                    .find_map(status::of_workload)
                    .unwrap_or(queued)
            }
            (JobState::Queued { .. }, None) => {
                let subject = pods.deciding()["metadata"]["name"].as_str();
                let event = self.telling_event(subject.unwrap_or(name_of(object))).await;
                pods.state(&event, now, started)
            }
            (state, _) => state,
        };
        let id = object["metadata"]["name"]
            .as_str()
            .or(job.id.as_deref())
            .unwrap_or(&job.name);
        Observation {
            id: (state != JobState::Absent).then(|| id.into()),
            state,
            grant: pods.grant(),
        }
    }

    async fn wait_until_gone(&self, job: &JobRef) -> Result<()> {
        let gone = async {
            while self
                .observe(slice::from_ref(job))
                .await?
                .iter()
                .any(|one| one.state != JobState::Absent)
            {
                tokio::time::sleep(POLL).await;
            }
            Ok(())
        };
        let slow = tokio::time::timeout(REQUEST_TIMEOUT, gone)
            .await
            .context(format!("the Job {} is slow to go", job.name));
        slow.hint("`kubectl describe pod` shows what holds its pod up")?
    }
}

#[async_trait]
impl Scheduler for Jobs {
    async fn known_site(&self) -> Result<Option<KnownSite>> {
        let site = &self.cluster.site;
        let signs = Signs {
            cluster: self.cluster.name.clone(),
            partitions: vec![site.namespace.clone()],
            ..Signs::default()
        };
        Sites::load(&site.target, "")?.recognise(&site.target, &signs)
    }

    async fn version(&self) -> Option<String> {
        let version = ask(
            "tell its version",
            self.cluster.client().apiserver_version(),
        )
        .await
        .ok()?;
        Some(format!("Kubernetes {}", version.git_version))
    }

    async fn offer(&self, needs: &Needs) -> Result<Offer> {
        let site = &self.cluster.site;
        let form = match needs.partition {
            Some(_) => JobForm::read(&needs.form),
            None => self.cluster.find_form(needs.gpus.as_ref()).await?,
        };
        let changes = Some(form.changes().join(", ")).filter(|changes| !changes.is_empty());
        let resource = form
            .gpu_resource
            .as_deref()
            .and_then(|resource| resource.split_once('/'));
        let by_resource = resource
            .map(|(_, name)| name.to_owned())
            .filter(|name| name != "gpu");
        let is_slice = by_resource
            .as_ref()
            .is_some_and(|name| name.starts_with("mig-"));
        Ok(Offer {
            form: json!(form),
            notes: Vec::from_iter(
                changes.map(|changes| format!("to suit this cluster, the request has {changes}")),
            ),
            gpu_vendor: resource
                .filter(|(domain, _)| *domain == "amd.com")
                .map(|_| Vendor::Amd),
            partition: Some(site.namespace.clone()),
            usual_time: Some(DEFAULT_TIME),
            queue_timeout: Some(manifest::QUEUE_TIMEOUT),
            gpu_name: site.gpu_name(needs.gpu_kind()).or(by_resource),
            node_gpus: site.target.node_gpus.or(is_slice.then_some(1)),
            node_limit: site.single_node_claim.then(|| NodeLimit {
                count: 1,
                reason: "the --claim can be mounted on only one node at a time".into(),
                hint: "use a claim that is ReadWriteMany, or none",
            }),
            ..Offer::plain(Isolation::Off)
        })
    }

    async fn supply(&self, _needs: &Needs) -> Result<Option<Vec<Supply>>> {
        let stocks = supply::stocks(&self.cluster).await?;
        supply::check_not_only_by_claim(&self.cluster, &stocks).await?;
        Ok(Some(stocks.into_iter().map(Supply::from).collect()))
    }

    fn describe(&self, submission: &Submission) -> String {
        let job = self.cluster.site.job(&task(submission));
        if submission.resources.nodes == 1 {
            return format!("{job:#}\n");
        }
        let items = [
            job,
            network::policy(&submission.name),
            network::service(&submission.name),
        ];
        format!(
            "{:#}\n",
            json!({ "apiVersion": "v1", "kind": "List", "items": items })
        )
    }

    /// Quotas and security policies judge pods, not Jobs, so both are tried.
    async fn try_out(&self, submission: &Submission) -> Result<Option<Timestamp>> {
        let job = self.cluster.site.job(&task(submission));
        ask(
            &format!("create a Job in {}", self.cluster.site.namespace),
            self.cluster.try_creating::<Job>(job.clone()),
        )
        .await?;
        if submission.resources.nodes > 1 {
            let service = self
                .cluster
                .try_creating::<Service>(network::service(&submission.name));
            ask(
                "create a Service, by which the pods find each other",
                service,
            )
            .await?;
        }
        let objection = self.cluster.objection_to_pod(&job, &submission.name).await;
        objection
            .and_then(|words| status::refusal(&words))
            .map_or(Ok(None), Err)
    }

    /// The Secret comes first. Should we die in between, it costs nothing, where a Job without it would hold its GPUs.
    async fn submit(&self, submission: &Submission) -> Submitted {
        let name = &submission.name;
        // An earlier try may have left one, with other orders.
        if let Err(error) = self.cluster.delete::<Secret>(name).await {
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot rule out an earlier Secret"
            );
        }
        match self
            .create::<Secret>(manifest::secret(name, json!(submission.orders).to_string()))
            .await
        {
            Ok(_) => {}
            Err(NotCreated::Refused(error)) => return Submitted::Refused(error),
            Err(NotCreated::Unconfirmed(error)) => return Submitted::Unsent(error),
        }
        let job = match self
            .create::<Job>(self.cluster.site.job(&task(submission)))
            .await
        {
            Ok(job) => job,
            Err(NotCreated::Refused(error)) => return Submitted::Refused(error),
            Err(NotCreated::Unconfirmed(error)) => return Submitted::Unknown(error),
        };
        let id = job.metadata.name.unwrap_or(name.clone());
        let ownership = manifest::owned_by(&id, &job.metadata.uid.unwrap_or_default());
        if submission.resources.nodes > 1
            && let Err(error) = self.connect_pods(name, &ownership).await
        {
            // If it stays, its pods wait for each other in vain, and then end.
            return match self.cluster.delete::<Job>(&id).await {
                Ok(()) => Submitted::Refused(error),
                Err(_) => Submitted::Unknown(error),
            };
        }
        // If this fails, the Secret goes only when we clean up, and not also if nobody returns.
        let ownership = Patch::Merge(ownership);
        let secrets = self.cluster.api::<Secret>();
        ask(
            "give the Secret to its Job",
            secrets.patch(name, &PatchParams::default(), &ownership),
        )
        .await
        .ok();
        Submitted::Accepted { id }
    }

    async fn observe(&self, jobs: &[JobRef]) -> Result<Vec<Observation>> {
        // In this order, a Job that has finished is never seen without the pod that says why.
        let objects = self.cluster.find::<Job>(selecting(jobs)).await?;
        let pods = self.cluster.find::<Pod>(selecting(jobs)).await?;
        let now = self.cluster.time().await;
        Ok(futures_util::future::join_all(
            jobs.iter()
                .map(|job| self.observe_one(job, &objects, &pods, now)),
        )
        .await)
    }

    async fn cancel(&self, job: &JobRef) -> Result<()> {
        if let Some(id) = &job.id {
            return self.cluster.delete::<Job>(id).await;
        }
        // The cluster may have named it.
        for found in self
            .cluster
            .find::<Job>(selecting(slice::from_ref(job)))
            .await?
        {
            self.cluster.delete::<Job>(name_of(&found)).await?;
        }
        Ok(())
    }

    async fn limit(&self, job: &JobRef, walltime: Duration) -> Result<()> {
        let patch =
            Patch::Merge(json!({ "spec": { "activeDeadlineSeconds": walltime.as_secs() } }));
        let pods = self.cluster.pods();
        for pod in self
            .cluster
            .find::<Pod>(selecting(slice::from_ref(job)))
            .await?
        {
            let name = name_of(&pod);
            ask(
                &format!("lower the deadline of {name}"),
                pods.patch(name, &PatchParams::default(), &patch),
            )
            .await?;
        }
        Ok(())
    }

    async fn clean_up(&self, job: &JobRef) -> Result<String> {
        let params = LogParams {
            container: Some(CONTAINER.into()),
            tail_lines: Some(2000),
            ..LogParams::default()
        };
        let found = self
            .cluster
            .find::<Pod>(selecting(slice::from_ref(job)))
            .await?;
        let mut log = String::new();
        for pod in Pods::new(&Value::Null, &found).pods {
            let own = ask(
                "read the log",
                self.cluster.pods().logs(name_of(pod), &params),
            )
            .await;
            log += &own.unwrap_or_default();
        }
        self.cancel(job).await?;
        self.cluster.delete::<Secret>(&job.name).await?;
        self.wait_until_gone(job).await?;
        Ok(log)
    }

    async fn list(&self) -> Result<Vec<JobRef>> {
        let ours =
            ListParams::default().labels(&format!("{OWNER_LABEL}={}", self.cluster.site.owner));
        let jobs = self.cluster.find::<Job>(ours).await?;
        let unfinished = jobs.iter().filter(|job| {
            job["status"]["succeeded"].is_null() && job["status"]["failed"].is_null()
        });
        Ok(unfinished
            .map(|job| JobRef {
                name: job["metadata"]["labels"][JOB_LABEL]
                    .as_str()
                    .unwrap_or_default()
                    .into(),
                id: Some(name_of(job).into()),
            })
            .collect())
    }
}
