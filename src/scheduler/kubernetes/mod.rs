//! Kubernetes: a Job for each allocation, with no more rights than the `edit` role in one namespace gives.
//!
//! A build without the `kubernetes` feature still knows its options, so that the same profiles can be read.

#[cfg(feature = "kubernetes")]
mod cluster;
#[cfg(feature = "kubernetes")]
mod form;
#[cfg(feature = "kubernetes")]
mod jobs;
#[cfg(feature = "kubernetes")]
mod labels;
#[cfg(feature = "kubernetes")]
mod login;
#[cfg(feature = "kubernetes")]
mod manifest;
#[cfg(feature = "kubernetes")]
mod network;
#[cfg_attr(not(feature = "kubernetes"), expect(dead_code))]
mod options;
#[cfg(feature = "kubernetes")]
mod pods;
#[cfg(feature = "kubernetes")]
mod resources;
#[cfg(feature = "kubernetes")]
mod search;
#[cfg(feature = "kubernetes")]
mod status;
#[cfg(feature = "kubernetes")]
mod supply;
#[cfg(feature = "kubernetes")]
mod transport;

use async_trait::async_trait;

pub(super) use self::options::KubernetesOptions;
use super::{Connection, PoolOptions, ProfileKey, SchedulerDefinition};
use crate::error::Result;
use crate::transport::Prompter;
use crate::types::options::Group;

pub(super) struct Kubernetes;

#[async_trait]
impl SchedulerDefinition for Kubernetes {
    fn word(&self) -> &'static str {
        "k8s"
    }

    fn is_reached_by_ssh(&self) -> bool {
        false
    }

    fn options(&self) -> Option<Group> {
        Some(KubernetesOptions::GROUP)
    }

    fn ignored_keys(&self, _options: &PoolOptions) -> Vec<&'static str> {
        vec!["force", "no-isolate", "time-min"]
    }

    fn profile_keys(&self) -> &'static [ProfileKey] {
        &[
            ProfileKey {
                key: "namespace",
                example: "\"my-team\"",
                comment: "Where jobs are created.",
                is_partition: true,
            },
            ProfileKey {
                key: "claim",
                example: "\"models\"",
                comment: "A volume claim that keeps models between jobs.",
                is_partition: false,
            },
        ]
    }

    /// A credential plugin that asks for a login keeps its token for the next process.
    #[cfg(feature = "kubernetes")]
    async fn log_in_before_detaching(&self, context: Option<&str>) -> Result<()> {
        if login::has_terminal() {
            login::log_in(context).await?;
        }
        Ok(())
    }

    #[cfg(feature = "kubernetes")]
    async fn connect(
        &self,
        context: Option<&str>,
        options: &PoolOptions,
        _prompter: Prompter,
    ) -> Result<Connection> {
        use std::sync::Arc;

        use super::{Features, StoreAccess};

        let cluster = Arc::new(cluster::Cluster::connect(context, options).await?);
        let features = Features {
            is_scheduled: true,
            is_elastic: false,
            runs_images: true,
            minds_queries: false,
            store: StoreAccess::InJob {
                path: manifest::STORE.into(),
                outlasts_jobs: cluster.site.options.claim.is_some(),
            },
            listen: crate::types::Listen::Loopback(manifest::PORT),
        };
        let jobs = Arc::new(jobs::Jobs::new(cluster));
        Ok(Connection {
            features,
            transport: Arc::new(transport::PodTransport::new(jobs.clone(), options)),
            scheduler: jobs,
        })
    }

    #[cfg(not(feature = "kubernetes"))]
    async fn connect(
        &self,
        _context: Option<&str>,
        _options: &PoolOptions,
        _prompter: Prompter,
    ) -> Result<Connection> {
        let error = crate::error::Error::usage("this build of llmjob has no Kubernetes");
        Err(error.with_hint("build it with the `kubernetes` feature"))
    }
}
