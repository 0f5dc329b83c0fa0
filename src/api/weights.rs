//! Making sure that a batch's earlier results are from the weights that its models have now, without starting a job.

use super::client::Client;
use super::spec::Spec;
use crate::batch::{OpenBatch, Origin};
use crate::config::{Model, PoolSpec};
use crate::error::Result;
use crate::provision::{Provisioner, calls};
use crate::registry::store;
use crate::store::Progress;
use crate::types::Reference;
use crate::types::status::Status;

impl OpenBatch {
    /// Refuses earlier results from a model or an adapter whose files at its path have changed since. Otherwise that
    /// would show only at the next answer, and for a batch that is complete there is none.
    ///
    /// # Errors
    ///
    /// If they have changed, or the target cannot be reached.
    pub async fn check_weights(&mut self, client: &Client, spec: &Spec) -> Result<()> {
        let desired = spec.resolve(client.home())?.desired;
        let is_path = |reference: &Reference| matches!(reference, Reference::Path(_));
        let is_in_doubt = |model: &&Model| {
            model.references().any(is_path)
                && model.names().any(|name| self.output.has_answers_from(name))
        };
        let models: Vec<_> = desired.models.values().filter(is_in_doubt).collect();
        // Files on several targets have different stamps, and their first answers are checked by digest.
        let pools: Vec<_> = desired.pools.values().collect();
        let ([pool], [_, ..]) = (&pools[..], &models[..]) else {
            return Ok(());
        };
        self.check_weights_at(client, spec, pool, &models).await
    }

    async fn check_weights_at(
        &mut self,
        client: &Client,
        spec: &Spec,
        pool: &PoolSpec,
        models: &[&Model],
    ) -> Result<()> {
        let connection = pool
            .connect(client.machines_for(spec).here.prompter)
            .await?;
        if connection.features.store.is_scratch() {
            return Ok(());
        }
        let report = |progress: Progress| client.emit(progress.into());
        let check = async {
            let mut store = store::open(client.home(), pool, &connection, &report).await?;
            for model in models {
                self.check_model(model, &mut store).await?;
            }
            Ok(())
        };
        let outcome = check.await;
        connection.transport.close().await;
        outcome
    }

    /// Files that have gone are not new ones.
    async fn check_model(&mut self, model: &Model, store: &mut Provisioner<'_>) -> Result<()> {
        let mut base = Origin::default();
        if let Some(reference @ Reference::Path(_)) = &model.reference
            && let Some(files) = store.locate(reference).await?
        {
            base.stamp = Some(store.call(calls::StampOf(files.clone())).await?);
            let origin_as = |name: &str| Origin {
                model: Some(name.into()),
                ..base.clone()
            };
            if model
                .names()
                .any(|name| self.output.needs_digest(&origin_as(name)))
            {
                (store.report)(Progress::step(format!(
                    "hashing {reference}, to compare it with the earlier answers"
                )));
                base.digest = Some(store.call(calls::HashWeights(files)).await?.to_string());
            }
        }
        if self.output.has_answers_from(&model.name) {
            self.output.check_weights(&Origin {
                model: Some(model.name.clone()),
                ..base.clone()
            })?;
        }
        for adapter in &model.adapters {
            if !self.output.has_answers_from(&adapter.name) {
                continue;
            }
            let mut origin = Origin {
                model: Some(adapter.name.clone()),
                ..base.clone()
            };
            if let Some(files) = store.locate(&adapter.reference).await? {
                origin.adapter_stamp = Some(store.call(calls::StampOf(files)).await?);
            }
            self.output.check_weights(&origin)?;
        }
        Ok(())
    }

    /// The same for an endpoint that runs. Weights that it is still hashing are checked at their first answer.
    pub(super) fn check_served_weights(&mut self, status: &Status) -> Result<()> {
        let is_complete = self.missing() == 0;
        for model in &status.models {
            for name in model
                .names()
                .filter(|name| self.output.has_answers_from(name))
                .collect::<Vec<_>>()
            {
                let origin = Origin {
                    model: Some(name.into()),
                    digest: model.digest.clone(),
                    stamp: model.stamp.clone(),
                    adapter_stamp: model.adapter_stamps.get(name).cloned(),
                    ..Origin::default()
                };
                if is_complete || !self.output.needs_digest(&origin) {
                    self.output.check_weights(&origin)?;
                }
            }
        }
        Ok(())
    }
}
