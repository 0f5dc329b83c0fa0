//! An endpoint's connections: one to the target of each of its pools.

use std::collections::BTreeMap;

use super::record::JobAddress;
use crate::config::PoolSpec;
use crate::error::{Context, Result};
use crate::scheduler::{Connection, Observation};
use crate::transport::Prompter;
use crate::types::{JobId, PoolId};

#[derive(Clone, Default)]
pub(super) struct Connections {
    by_pool: BTreeMap<PoolId, Connection>,
}

impl Connections {
    /// Those that were made before a failure or an interruption stay, so that they can be closed.
    pub async fn open(
        &mut self,
        pools: &BTreeMap<PoolId, PoolSpec>,
        prompter: &Prompter,
    ) -> Result<()> {
        for (id, pool) in pools {
            self.by_pool.insert(
                *id,
                pool.target.connect(&pool.options, prompter.clone()).await?,
            );
        }
        Ok(())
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

    /// One query for each pool that has any of these jobs.
    pub async fn observe(&self, jobs: &[JobAddress]) -> Result<BTreeMap<JobId, Observation>> {
        let mut observations = BTreeMap::new();
        for (pool, connection) in self.iter() {
            let in_pool = jobs.iter().filter(|address| address.pool == pool);
            let (ids, refs): (Vec<_>, Vec<_>) = in_pool
                .map(|address| (address.id, address.job.clone()))
                .unzip();
            if !refs.is_empty() {
                observations.extend(
                    ids.into_iter()
                        .zip(connection.scheduler.observe(&refs).await?),
                );
            }
        }
        Ok(observations)
    }

    pub async fn close(&self) {
        for connection in self.by_pool.values() {
            connection.transport.close().await;
        }
    }
}
