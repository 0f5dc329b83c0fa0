//! Keeping the replicas that run equal to those that the supervisor has asked for.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use tokio::task::JoinSet;

use super::Agent;
use super::replica::LocalReplica;
use crate::error::{Context, Result};
use crate::gpu::{Driver, Inventory};
use crate::os::{self, lock};
use crate::types::{ReplicaId, ReplicaSet, ReplicaSpec, ReplicaState};

/// Each task is one replica's life.
type Tasks = JoinSet<(ReplicaId, Result<()>)>;

#[derive(Default)]
pub(super) struct Fleet {
    tasks: Tasks,
    /// Those that have a task, whether they are still wanted or not.
    running: BTreeMap<ReplicaId, Arc<LocalReplica>>,
    /// Gets the next model's files ready, if models take turns.
    preparing: JoinSet<()>,
}

impl Fleet {
    /// Follows the agent's assignment. Returns only if a replica that the job cannot do without is given up.
    pub async fn follow(&mut self, agent: &Arc<Agent>, scratch: &Path) -> crate::error::Error {
        let mut assignments = agent.assignment.subscribe();
        loop {
            let wanted = assignments.borrow_and_update().clone();
            self.match_with(&wanted, agent, scratch).await;
            tokio::select! {
                _ = assignments.changed() => {}
                Some(ended) = self.tasks.join_next() => {
                    if let Err(error) = ended.context("a replica's task failed").and_then(|ended| self.retire(agent, ended)) {
                        return error;
                    }
                }
            }
        }
    }

    /// Waits for every engine to be gone, once the agent is stopping.
    pub async fn finish(mut self) {
        while self.tasks.join_next().await.is_some() {}
    }

    async fn match_with(&mut self, wanted: &ReplicaSet, agent: &Arc<Agent>, scratch: &Path) {
        let is_wanted = |id: &ReplicaId| wanted.specs.iter().any(|spec| spec.id == *id);
        let leaving: Vec<_> = self
            .running
            .values()
            .filter(|replica| !is_wanted(&replica.spec.id))
            .collect();
        for replica in &leaving {
            replica.dismiss();
        }
        let gpus = agent
            .inventory
            .at(&wanted.gpu_positions())
            .filter_map(|device| device.gpu.clone())
            .collect();
        agent.report.send_modify(|report| {
            report.generation = wanted.generation;
            report.gpus = gpus;
            report.replicas.retain(|id, _| is_wanted(id));
            for replica in &leaving {
                report
                    .replicas
                    .insert(replica.spec.id, ReplicaState::Draining);
            }
            for spec in &wanted.specs {
                report
                    .replicas
                    .entry(spec.id)
                    .or_insert(ReplicaState::Loading {
                        detail: "starting".into(),
                    });
            }
        });
        // Newcomers may need the memory of those that leave.
        if leaving.is_empty() {
            self.start_newcomers(wanted, agent, scratch).await;
        }
    }

    async fn start_newcomers(&mut self, wanted: &ReplicaSet, agent: &Arc<Agent>, scratch: &Path) {
        let has_failed = |id| {
            matches!(
                agent.report.borrow().replicas.get(id),
                Some(ReplicaState::Failed(_))
            )
        };
        let newcomers = wanted
            .specs
            .iter()
            .filter(|spec| !self.running.contains_key(&spec.id) && !has_failed(&spec.id));
        let newcomers: Vec<_> = newcomers.collect();
        if newcomers.is_empty() {
            return;
        }
        // Those that start together divide the memory that is free before any of them has loaded.
        let mut inventory = agent.inventory.clone();
        let is_change = wanted.generation != agent.orders.replicas.generation;
        if is_change {
            let named = agent.orders.gpu_ids.clone();
            inventory = os::blocking(move || Ok(Inventory::take(&Driver::find(), &named)))
                .await
                .unwrap_or(inventory);
        }
        if is_change && self.running.is_empty() {
            agent.forget_read_ahead();
        }
        self.preparing.abort_all();
        if let Some(next) = wanted.next.clone() {
            self.preparing.spawn(agent.clone().prepare_next(*next));
        }
        for spec in newcomers {
            let folder = scratch.join(spec.id.to_string());
            // A change that goes wrong must not take down what serves.
            let is_optional = spec.is_optional || is_change;
            let replica = Arc::new(LocalReplica::new(
                ReplicaSpec {
                    is_optional,
                    ..spec.clone()
                },
                inventory.clone(),
                folder,
                wanted.specs.len(),
            ));
            self.running.insert(spec.id, replica.clone());
            lock(&agent.replicas).insert(spec.id, replica.clone());
            let agent = agent.clone();
            self.tasks
                .spawn(async move { (replica.spec.id, replica.run(&agent).await) });
        }
    }

    /// Forgets a replica whose task has ended. An error ends the job.
    fn retire(&mut self, agent: &Agent, (id, outcome): (ReplicaId, Result<()>)) -> Result<()> {
        lock(&agent.replicas).remove(&id);
        let Some(replica) = self.running.remove(&id) else {
            return outcome;
        };
        match outcome {
            Err(error) if replica.is_dispensable() => {
                agent.log.say(format!("{error:#}"));
                agent.report.send_modify(|report| {
                    report.replicas.insert(id, ReplicaState::Failed(error));
                });
                Ok(())
            }
            outcome => outcome,
        }
    }
}
