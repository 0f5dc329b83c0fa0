//! The models on a target, and those that are known by name.

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::client::Client;
use super::site::Site;
use crate::config::{Catalogue, CatalogueEntry, Config, Model, Settings};
use crate::error::{Context, Error, Hint, Result};
use crate::provision::{Provisioner, calls};
use crate::registry::{Record, endpoints, store};
use crate::store::upkeep::{Listing, ModelUse, Presence, Removed};
use crate::store::{BareWord, Progress, Reporter, Stored};
use crate::types::Reference;

/// Where a model comes from, once the catalogue has had its say. It is shown as it can be written.
#[derive(Clone, Debug)]
pub struct ModelSource {
    reference: Reference,
    bare_words: Vec<BareWord>,
}

impl PartialEq for ModelSource {
    fn eq(&self, other: &Self) -> bool {
        self.reference == other.reference
    }
}

impl Eq for ModelSource {}

impl std::fmt::Display for ModelSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.reference.fmt(f)
    }
}

/// A model on a target.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StoredModel {
    /// Where it came from.
    pub reference: String,
    /// Whether it is whole, and llmjob's own.
    pub state: Presence,
    /// In bytes.
    pub size: u64,
    /// On the target.
    pub path: PathBuf,
    /// When a job last had it loaded.
    pub last_used: Option<Timestamp>,
    /// The endpoints that need it.
    pub used_by: Vec<String>,
    /// Its name in the catalogue, or else its reference.
    pub name: String,
}

impl Client {
    fn load_catalogue(&self) -> Result<Catalogue> {
        Catalogue::load(self.home(), &Config::load(self.home())?)
    }

    /// The models that are known by name.
    ///
    /// # Errors
    ///
    /// If the configuration, or a catalogue that it lists, cannot be read.
    pub fn catalogue(&self) -> Result<Vec<CatalogueEntry>> {
        let catalogue = self.load_catalogue()?;
        let is_in_force = |entry: &&CatalogueEntry| {
            catalogue
                .find(&entry.name)
                .is_some_and(|found| std::ptr::eq(found, *entry))
        };
        Ok(catalogue
            .entries
            .iter()
            .filter(is_in_force)
            .cloned()
            .collect())
    }

    /// Reads a model as the command line takes it.
    ///
    /// # Errors
    ///
    /// If that is no way to write a model.
    pub fn model_source(&self, model: &str) -> Result<ModelSource> {
        let Model {
            reference,
            bare_words,
            ..
        } = Model::parse(model, &self.load_catalogue()?, &Settings::default())?;
        Ok(ModelSource {
            bare_words,
            reference: reference.context(format!("{model} has no weights to store"))?,
        })
    }
}

impl Site {
    fn reporter(&self) -> impl Fn(Progress) + Send + Sync {
        |progress: Progress| self.client.emit(progress.into())
    }

    pub(super) async fn open_store<'a>(&self, report: Reporter<'a>) -> Result<Provisioner<'a>> {
        store::open(self.client.home(), &self.pool, &self.connection, report).await
    }

    /// The folder in which models are kept.
    ///
    /// # Errors
    ///
    /// If the store cannot be opened.
    pub async fn store_path(&self) -> Result<PathBuf> {
        Ok(self.open_store(&self.reporter()).await?.target.host.store)
    }

    /// Where a model's weights are.
    ///
    /// # Errors
    ///
    /// If it is not on the target.
    pub async fn model_path(&self, model: &ModelSource) -> Result<PathBuf> {
        let report = self.reporter();
        let mut store = self.open_store(&report).await?;
        let stored: Option<Stored> = store.call(calls::Locate(model.reference.clone())).await?;
        let stored = stored.context(format!("{model} is not on {}", self.target()));
        Ok(stored.hint("get it with `llmjob models pull`")?.path())
    }

    /// The models in the store, and in the other programs' folders that llmjob reads.
    ///
    /// # Errors
    ///
    /// If the store cannot be opened.
    pub async fn models(&self) -> Result<Vec<StoredModel>> {
        let catalogue = self.client.load_catalogue()?;
        let report = self.reporter();
        let mut store = self.open_store(&report).await?;
        let listings: Vec<Listing> = store.call(calls::ListModels(self.uses(&store))).await?;
        let describe = |Listing {
                            reference,
                            state,
                            size,
                            path,
                            last_used,
                            used_by,
                        }| {
            let entry = catalogue
                .entries
                .iter()
                .rfind(|entry| entry.source == reference);
            let name = entry.map_or(reference.to_string(), |entry| entry.name.clone());
            StoredModel {
                reference: reference.to_string(),
                state,
                size,
                path,
                last_used,
                used_by,
                name,
            }
        };
        Ok(listings.into_iter().map(describe).collect())
    }

    /// Downloads models, through this machine if the target is offline, and returns their paths there.
    ///
    /// # Errors
    ///
    /// If one cannot be had. What has arrived is kept, and the next call resumes.
    pub async fn pull(&self, models: &[ModelSource]) -> Result<Vec<PathBuf>> {
        let report = self.reporter();
        let mut store = self.open_store(&report).await?;
        let mut paths = Vec::new();
        for ModelSource {
            reference,
            bare_words,
        } in models
        {
            store.check_names(bare_words).await?;
            let found = store.find(reference).await?;
            store::remember(self.client.home(), &self.pool.target, &store)?;
            paths.push(store.obtain(reference, found).await?.path());
        }
        Ok(paths)
    }

    /// Copies models from this machine, and returns their paths there.
    ///
    /// # Errors
    ///
    /// As for [`pull`](Self::pull), or if the target is this machine.
    pub async fn push(&self, models: &[ModelSource]) -> Result<Vec<PathBuf>> {
        let report = self.reporter();
        let mut store = self.open_store(&report).await?;
        let mut paths = Vec::new();
        for ModelSource { reference, .. } in models {
            let if_here = Error::usage("push copies to another machine")
                .with_hint("add --on TARGET; a file here is served where it is");
            let found = store.find_here(reference, if_here).await?;
            store::remember(self.client.home(), &self.pool.target, &store)?;
            paths.push(store.obtain(reference, found).await?.path());
        }
        Ok(paths)
    }

    /// Removes models that llmjob stored.
    ///
    /// # Errors
    ///
    /// If an endpoint needs one, or llmjob did not put it there.
    pub async fn remove(&self, models: &[ModelSource]) -> Result<Removed> {
        let report = self.reporter();
        let mut store = self.open_store(&report).await?;
        let mut all = Removed::default();
        for ModelSource { reference, .. } in models {
            let removed: Removed = store
                .call(calls::RemoveModel(reference.clone(), self.uses(&store)))
                .await?;
            all.models.extend(removed.models);
            all.bytes += removed.bytes;
        }
        Ok(all)
    }

    /// Removes what interrupted transfers left behind, and the models that nobody has used for `unused`.
    ///
    /// # Errors
    ///
    /// If the store cannot be written to.
    pub async fn prune(&self, unused: Option<Duration>) -> Result<Removed> {
        let report = self.reporter();
        let mut store = self.open_store(&report).await?;
        store.call(calls::Prune(unused, self.uses(&store))).await
    }

    /// The models of this machine's endpoints that may use the store. One target can go by several names.
    fn uses(&self, store: &Provisioner) -> Vec<ModelUse> {
        let shares_store = |record: &Record| {
            let mut pools = record
                .plan
                .iter()
                .flat_map(|plan| plan.layout.pools.values());
            let is_scratch = self.connection.features.store.is_scratch();
            record.desired.is_on(&self.pool.target)
                || pools.any(|pool| {
                    pool.store == store.target.host.store
                        && pool.features.store.is_scratch() == is_scratch
                })
        };
        endpoints::live(self.client.home())
            .filter(shares_store)
            .flat_map(|record| record.desired.uses())
            .collect()
    }
}
