//! Requests to the API server, in one namespace.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, PostParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::labels::JOB_LABEL;
use super::login::{ACCESS_HINT, ClusterLogin, log_in};
use super::manifest::ClusterSettings;
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, lock};
use crate::scheduler::PoolOptions;
use crate::store::Digest;
use crate::types::JobRef;

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const POLL: Duration = Duration::from_millis(250);

/// A kind of object in the API.
pub(super) trait ObjectKind: kube::Resource<DynamicType = ()> {}
impl<K: kube::Resource<DynamicType = ()>> ObjectKind for K {}

pub(super) struct Cluster {
    client: Mutex<Client>,
    context: Option<String>,
    /// As the kubeconfig has it.
    pub name: Option<String>,
    pub site: ClusterSettings,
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
async fn owner(client: &Client) -> Result<String> {
    let body = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview" });
    let review = http::Request::post("/apis/authentication.k8s.io/v1/selfsubjectreviews")
        .header("content-type", "application/json")
        .body(body.to_string().into_bytes());
    let review = review.context("cannot name the user")?;
    let asked = async {
        match client.request::<Value>(review).await {
            // A cluster that lacks this API or forbids it always does. After any other failure, the mark would differ from
            // that of the user's earlier Jobs.
            Err(kube::Error::Api(status)) if matches!(status.code, 403..=405) => Ok(Value::Null),
            answer => answer,
        }
    };
    let account = ask("name the user", asked).await?["status"]["userInfo"]["username"].to_string();
    let by_uid = || {
        let name = std::process::Command::new("id")
            .arg("-un")
            .output()
            .ok()?
            .stdout;
        Some(String::from_utf8_lossy(&name).trim().to_owned())
    };
    let user = os::var("USER").or_else(by_uid).unwrap_or_default();
    Ok(Digest::of(format!("{account} {user}")).hex()[..16].into())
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
    pub async fn connect(context: Option<&str>, all: &PoolOptions) -> Result<Self> {
        let ClusterLogin {
            client,
            namespace,
            cluster: name,
        } = log_in(context).await?;
        let options = all.kubernetes.clone();
        let namespace = options.namespace.clone().unwrap_or(namespace);
        let owner = owner(&client).await?;
        let single_node_claim = match &options.claim {
            Some(claim) => is_for_one_node(&client, &namespace, claim).await?,
            None => false,
        };
        let site = ClusterSettings {
            options,
            target: all.common.clone(),
            namespace,
            owner,
            single_node_claim,
        };
        Ok(Self {
            client: client.into(),
            context: context.map(String::from),
            name,
            site,
            agent_installs: Mutex::default(),
        })
    }

    pub fn client(&self) -> Client {
        lock(&self.client).clone()
    }

    /// A client renews a plugin's token by itself, but reads a certificate only once.
    async fn log_in_again(&self) {
        match log_in(self.context.as_deref()).await {
            Ok(login) => *lock(&self.client) = login.client,
            Err(error) => {
                tracing::warn!(error = format!("{error:#}"), "cannot renew the credentials")
            }
        }
    }

    /// Objects stay plain JSON, so that a patch may use fields newer than our types.
    pub fn api<K: ObjectKind>(&self) -> Api<DynamicObject> {
        self.api_of(&ApiResource::erase::<K>(&()))
    }

    pub fn api_of(&self, kind: &ApiResource) -> Api<DynamicObject> {
        Api::namespaced_with(self.client(), &self.site.namespace, kind)
    }

    pub fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client(), &self.site.namespace)
    }

    /// Whatever else fails is tried again after one of these, so this is where credentials are renewed.
    pub async fn find<K: ObjectKind>(&self, params: ListParams) -> Result<Vec<Value>> {
        if self
            .client()
            .valid_until()
            .is_some_and(|end| end.as_second() <= Timestamp::now().as_second())
        {
            self.log_in_again().await;
        }
        let list = async {
            match self.api::<K>().list(&params).await {
                Err(kube::Error::Api(status)) if status.code == 401 => self.log_in_again().await,
                outcome => return outcome,
            }
            self.api::<K>().list(&params).await
        };
        let found = ask(
            &format!("list {} in {}", K::plural(&()), self.site.namespace),
            list,
        )
        .await?;
        Ok(found.items.iter().map(|object| json!(object)).collect())
    }

    pub async fn create<K: ObjectKind>(&self, object: Value) -> kube::Result<DynamicObject> {
        let object = serde_json::from_value(object).map_err(kube::Error::SerdeError)?;
        self.api::<K>()
            .create(&PostParams::default(), &object)
            .await
    }

    /// Has the cluster judge an object, and create nothing.
    pub async fn try_creating<K: ObjectKind>(&self, object: Value) -> kube::Result<DynamicObject> {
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
    pub async fn delete<K: ObjectKind>(&self, name: &str) -> Result<()> {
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
        let response = ask_unlogged("tell the time", self.client().send(request))
            .await
            .ok()?;
        let date = response.headers().get(http::header::DATE)?;
        jiff::fmt::rfc2822::DateTimeParser::new()
            .parse_timestamp(date.as_bytes())
            .ok()
    }
}
