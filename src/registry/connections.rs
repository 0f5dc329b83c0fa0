//! An endpoint's connections: one to the target of each of its pools.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::record::JobAddress;
use crate::config::PoolSpec;
use crate::error::{Context, Error, Result};
use crate::scheduler::{Connection, Observation};
use crate::transport::Prompter;
use crate::types::{JobId, PoolId};

#[derive(Clone, Default)]
pub(crate) struct Connections {
    by_pool: BTreeMap<PoolId, Connection>,
}

impl Connections {
    /// Tries every pool, and returns the first failure. Those that were made stay, also after an interruption.
    pub async fn open(
        &mut self,
        pools: &BTreeMap<PoolId, PoolSpec>,
        prompter: &Prompter,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for (id, pool) in pools {
            match pool.connect(prompter.clone()).await {
                Ok(connection) => drop(self.by_pool.insert(*id, connection)),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    #[cfg(test)]
    pub fn only(connection: Connection) -> Self {
        Self {
            by_pool: [(PoolId(0), connection)].into(),
        }
    }

    pub fn to(&self, pool: PoolId) -> Result<&Connection> {
        self.by_pool
            .get(&pool)
            .context(format!("the endpoint has no pool {pool}"))
    }

    pub fn iter(&self) -> impl Iterator<Item = (PoolId, &Connection)> {
        self.by_pool
            .iter()
            .map(|(id, connection)| (*id, connection))
    }

    /// One query for each pool that has any of these jobs. One that does not answer holds up no other.
    pub async fn observe(
        &self,
        jobs: &[JobAddress],
    ) -> (BTreeMap<JobId, Observation>, Option<Error>) {
        let ask = async |(pool, connection): (PoolId, &Connection)| {
            let in_pool = jobs.iter().filter(|address| address.pool == pool);
            let (ids, refs): (Vec<_>, Vec<_>) = in_pool
                .map(|address| (address.id, address.job.clone()))
                .unzip();
            if refs.is_empty() {
                return Ok(Vec::new());
            }
            Ok(ids
                .into_iter()
                .zip(connection.scheduler.observe(&refs).await?)
                .collect())
        };
        let mut queries = Vec::new();
        for pool in self.iter() {
            queries.push(ask(pool));
        }
        let mut observations = BTreeMap::new();
        let mut trouble = None;
        for answer in join_all(queries).await {
            match answer {
                Ok(answer) => observations.extend(answer),
                Err(error) => trouble = Some(error),
            }
        }
        (observations, trouble)
    }

    pub async fn close(&self) {
        for connection in self.by_pool.values() {
            connection.transport.close().await;
        }
    }
}
