//! An endpoint's connections: one to the target of each of its pools.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::OnceCell;

use super::record::JobAddress;
use super::saved::Record;
use crate::config::PoolSpec;
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::scheduler::{Connection, Observation};
use crate::transport::Prompter;
use crate::types::{JobId, PoolId};

/// Clones share the connections, also those that are made later.
#[derive(Clone, Default)]
pub(crate) struct Connections {
    by_pool: BTreeMap<PoolId, Arc<PoolConnection>>,
    prompter: Prompter,
}

struct PoolConnection {
    spec: PoolSpec,
    /// Empty while the target has not been reached.
    connection: OnceCell<Connection>,
}

impl Connections {
    /// Tries every pool, and returns the first failure. Those that were made stay, also after an interruption.
    pub async fn open(
        &mut self,
        pools: &BTreeMap<PoolId, PoolSpec>,
        prompter: &Prompter,
    ) -> Result<()> {
        self.open_for(pools, None, prompter).await.map(drop)
    }

    /// As [`open`](Self::open), but where `record` shows that a target holds no job, it may be down while another
    /// answers. Returns why each such target was not reached.
    pub async fn open_for(
        &mut self,
        pools: &BTreeMap<PoolId, PoolSpec>,
        record: Option<&Record>,
        prompter: &Prompter,
    ) -> Result<Vec<Error>> {
        self.prompter = prompter.clone();
        let mut failures = Vec::new();
        for (&pool, spec) in pools {
            self.by_pool.insert(
                pool,
                Arc::new(PoolConnection {
                    spec: spec.clone(),
                    connection: OnceCell::new(),
                }),
            );
            if let Err(error) = self.reach(pool).await {
                failures.push((pool, error));
            }
        }

        let jobs = record
            .filter(|record| record.plan.is_some())
            .map(Record::live_jobs);
        let is_any_reached = failures.len() < pools.len();
        let mut unreached = Vec::new();
        for (pool, error) in failures {
            let holds_no_job = jobs
                .as_ref()
                .is_some_and(|jobs| jobs.iter().all(|job| job.pool != pool));
            // A refused login must not be tried again behind the user's back.
            if !is_any_reached || !holds_no_job || error.kind() == Kind::LoginRefused {
                return Err(error);
            }
            unreached.push(error);
        }
        Ok(unreached)
    }

    #[cfg(test)]
    pub fn only(spec: PoolSpec, connection: Connection) -> Self {
        let pool = PoolConnection {
            spec,
            connection: connection.into(),
        };
        Self {
            by_pool: [(PoolId(0), Arc::new(pool))].into(),
            ..Self::default()
        }
    }

    fn pool(&self, pool: PoolId) -> Result<&PoolConnection> {
        self.by_pool
            .get(&pool)
            .map(Arc::as_ref)
            .context(format!("the endpoint has no pool {pool}"))
    }

    /// Connects to the pool's target, unless that has been done.
    pub async fn reach(&self, pool: PoolId) -> Result<&Connection> {
        let PoolConnection { spec, connection } = self.pool(pool)?;
        connection
            .get_or_try_init(|| spec.connect(self.prompter.clone()))
            .await
    }

    /// The connection to a target that has been reached.
    pub fn to(&self, pool: PoolId) -> Result<&Connection> {
        let PoolConnection { spec, connection } = self.pool(pool)?;
        connection
            .get()
            .context(format!("{} has not been reached", spec.target))
            .hint("try again when it is up")
    }

    /// Those to the targets that have been reached.
    pub fn iter(&self) -> impl Iterator<Item = (PoolId, &Connection)> {
        self.by_pool
            .iter()
            .filter_map(|(id, pool)| Some((*id, pool.connection.get()?)))
    }

    /// One query for each pool that has any of these jobs. One that does not answer holds up no other.
    pub async fn observe(
        &self,
        jobs: &[JobAddress],
    ) -> (BTreeMap<JobId, Observation>, Option<Error>) {
        let mut observations = BTreeMap::new();
        let mut trouble = None;
        let queries: Vec<_> = self
            .by_pool
            .keys()
            .map(|pool| self.observe_in(*pool, jobs))
            .collect();
        for answer in join_all(queries).await {
            match answer {
                Ok(answer) => observations.extend(answer),
                Err(error) => trouble = Some(error),
            }
        }
        (observations, trouble)
    }

    async fn observe_in(
        &self,
        pool: PoolId,
        jobs: &[JobAddress],
    ) -> Result<Vec<(JobId, Observation)>> {
        let in_pool = jobs.iter().filter(|address| address.pool == pool);
        let (ids, refs): (Vec<_>, Vec<_>) = in_pool
            .map(|address| (address.id, address.job.clone()))
            .unzip();
        if refs.is_empty() {
            return Ok(Vec::new());
        }

        let observations = self.reach(pool).await?.scheduler.observe(&refs).await?;
        Ok(ids.into_iter().zip(observations).collect())
    }

    pub async fn close(&self) {
        for (_, connection) in self.iter().collect::<Vec<_>>() {
            connection.transport.close().await;
        }
    }
}
