//! Requests to the API server, in one namespace.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, PostParams};
use kube::config::KubeConfigOptions;
use kube::{Api, Client, Config};
use serde_json::{Value, json};

use super::manifest::{JOB_LABEL, Site};
use super::options::KubernetesOptions;
use crate::error::{Context, Error, Hint, Result};
use crate::os;
use crate::store::Digest;
use crate::types::JobRef;
use crate::types::options::{Options, TargetOptions};

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const POLL: Duration = Duration::from_millis(250);
pub(super) const ACCESS_HINT: &str =
    "check your kubeconfig and --namespace: llmjob needs the `edit` role there";

/// A kind of object in the API.
pub(super) trait Kind: kube::Resource<DynamicType = ()> {}
impl<K: kube::Resource<DynamicType = ()>> Kind for K {}

pub(super) struct Cluster {
    pub client: Client,
    pub site: Site,
    /// For each pod that has been given an agent, how that went.
    pub agent_installs: Mutex<HashMap<String, Result<()>>>,
}

/// Makes a request, and logs how it went.
pub(super) async fn ask<T>(
    what: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    let started = tokio::time::Instant::now();
    let outcome = ask_unlogged(what, request).await;
    let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
    tracing::info!(took = ?started.elapsed(), error, "asked the cluster to {what}");
    outcome
}

/// Bounds a request, and puts its failure in the server's own words.
pub(super) async fn ask_unlogged<T>(
    what: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    let failed = format!("cannot {what}");
    let outcome = match tokio::time::timeout(REQUEST_TIMEOUT, request)
        .await
        .context(&failed)
        .hint(ACCESS_HINT)?
    {
        Err(kube::Error::Api(status)) => Err(Error::new(failed).because(status.message)),
        outcome => outcome.context(failed),
    };
    outcome.hint(ACCESS_HINT)
}

/// Selects the objects of these jobs.
pub(super) fn selecting(jobs: &[JobRef]) -> ListParams {
    let names: Vec<_> = jobs.iter().map(|job| job.name.as_str()).collect();
    ListParams::default().labels(&format!("{JOB_LABEL} in ({})", names.join(",")))
}

/// A mark for this user's Jobs. People can share a service account, or a login name such as `jovyan`, so it takes both.
async fn owner(client: &Client) -> String {
    let body = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview" });
    let review = http::Request::post("/apis/authentication.k8s.io/v1/selfsubjectreviews")
        .header("content-type", "application/json")
        .body(body.to_string().into_bytes());
    let asked = async {
        ask("name the user", client.request::<Value>(review.ok()?))
            .await
            .ok()
    };
    let account = asked.await.unwrap_or_default()["status"]["userInfo"]["username"].to_string();
    Digest::of(format!("{account} {}", os::var("USER").unwrap_or_default())).hex()[..16].into()
}

/// Whether a claim can be mounted on only one node at a time.
async fn is_for_one_node(client: &Client, namespace: &str, claim: &str) -> Result<bool> {
    let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), namespace);
    let found = ask("read the claim", claims.get_opt(claim)).await?;
    let found = found.context(format!(
        "there is no claim {claim} in the namespace {namespace}"
    ));
    let modes = found
        .hint("create it, or leave out --claim")?
        .spec
        .and_then(|spec| spec.access_modes);
    Ok(!modes
        .unwrap_or_default()
        .iter()
        .any(|mode| mode.ends_with("Many")))
}

impl Cluster {
    pub async fn connect(context: Option<&str>, all: &Options) -> Result<Self> {
        crate::link::tls::install_provider();
        let unusable = "cannot find a Kubernetes cluster";
        let config = match context {
            Some(context) => {
                let chosen = KubeConfigOptions {
                    context: Some(context.into()),
                    ..Default::default()
                };
                Config::from_kubeconfig(&chosen).await.context(unusable)
            }
            None => Config::infer().await.context(unusable),
        };
        let mut config =
            config.hint("set KUBECONFIG, or name a context from it with --on k8s:CONTEXT")?;
        // A quiet link or a long download is no fault.
        config.read_timeout = None;
        let options = KubernetesOptions::from_options(all);
        let namespace = options
            .namespace
            .clone()
            .unwrap_or(config.default_namespace.clone());
        let client = Client::try_from(config)
            .context("cannot use the kubeconfig's credentials")
            .hint(ACCESS_HINT)?;
        let owner = owner(&client).await;
        let single_node_claim = match &options.claim {
            Some(claim) => is_for_one_node(&client, &namespace, claim).await?,
            None => false,
        };
        let site = Site {
            options,
            target: TargetOptions::from_options(all),
            namespace,
            owner,
            single_node_claim,
        };
        Ok(Self {
            client,
            site,
            agent_installs: Mutex::default(),
        })
    }

    /// Objects stay plain JSON, so that a patch may use fields newer than our types.
    pub fn api<K: Kind>(&self) -> Api<DynamicObject> {
        Api::namespaced_with(
            self.client.clone(),
            &self.site.namespace,
            &ApiResource::erase::<K>(&()),
        )
    }

    pub fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.site.namespace)
    }

    pub async fn find<K: Kind>(&self, params: ListParams) -> Result<Vec<Value>> {
        let what = format!("list {} in {}", K::plural(&()), self.site.namespace);
        let found = ask(&what, self.api::<K>().list(&params)).await?;
        Ok(found.items.iter().map(|object| json!(object)).collect())
    }

    pub async fn create<K: Kind>(&self, object: Value) -> kube::Result<DynamicObject> {
        let object = serde_json::from_value(object).map_err(kube::Error::SerdeError)?;
        self.api::<K>()
            .create(&PostParams::default(), &object)
            .await
    }

    /// Has the cluster judge an object, and create nothing.
    pub async fn try_creating<K: Kind>(&self, object: Value) -> kube::Result<DynamicObject> {
        let object = serde_json::from_value(object).map_err(kube::Error::SerdeError)?;
        self.api::<K>()
            .create(
                &PostParams {
                    dry_run: true,
                    ..PostParams::default()
                },
                &object,
            )
            .await
    }

    /// An object that is not there counts as deleted.
    pub async fn delete<K: Kind>(&self, name: &str) -> Result<()> {
        let delete = async {
            match self
                .api::<K>()
                .delete(name, &DeleteParams::background())
                .await
            {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                outcome => outcome.map(drop),
            }
        };
        ask(&format!("delete the {} {name}", K::kind(&())), delete).await
    }

    /// The time by the API server's clock, which a pod's times can be compared with. This machine's may be hours off.
    pub async fn time(&self) -> Option<Timestamp> {
        let request = http::Request::get("/version")
            .body(kube::client::Body::empty())
            .ok()?;
        let response = ask_unlogged("tell the time", self.client.send(request))
            .await
            .ok()?;
        let date = response.headers().get(http::header::DATE)?;
        jiff::fmt::rfc2822::DateTimeParser::new()
            .parse_timestamp(date.as_bytes())
            .ok()
    }
}
