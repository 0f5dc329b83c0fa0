//! The jobs' agents: following them, taking in their reports, and the replicas that those offer.

use std::sync::Arc;

use std::time::Duration;

use jiff::Timestamp;

use super::Executor;
use super::follower::{Follower, Watch};
use super::news::News;
use crate::engine::Engine;
use crate::gateway::queue::{Replica, ReplicaKey};
use crate::link::Link;
use crate::registry::TargetCache;
use crate::supervisor::planner::{AgentReport, Input, Job, ReplicaOutcome};
use crate::types::status::Usage;
use crate::types::{Gpu, JobId, ModelId, ReplicaId, ReplicaState, Report};

/// A job whose link is up.
pub(super) struct Linked {
    pub link: Link,
    pub report: Report,
    pub usage: Option<Usage>,
    /// The endpoint's end, as its agent has been told it.
    announced_end: Option<Timestamp>,
}

impl Executor<'_> {
    /// Follows each job that may have an agent, and cleans up after each that has ended.
    pub(super) fn follow_jobs(&mut self) {
        let open = self
            .plan
            .planner
            .jobs()
            .filter(|job| job.was_sent() && !self.cleaned_up.contains(&job.id));
        for job in open.collect::<Vec<_>>() {
            let address = self.plan.address_of(job);
            let Ok(connection) = self.connections.to(address.pool).cloned() else {
                continue;
            };
            let news = self.sender.clone();
            if job.has_ended() {
                self.cleaned_up.insert(job.id);
                self.followers.remove(&job.id);
                self.linked.remove(&job.id);
                self.clean_ups.spawn(async move {
                    let output = connection
                        .scheduler
                        .clean_up(&address.job)
                        .await
                        .unwrap_or_default();
                    news.send(News::CleanedUp {
                        job: address.id,
                        output,
                    })
                    .ok();
                });
            } else if let Some(follower) = self.followers.get(&job.id) {
                follower.update(address.job);
            } else if job.speaks_our_protocol() {
                let watch = Watch {
                    job: job.id,
                    minds_queries: connection.features.minds_queries,
                    transport: connection.transport,
                    identity: self.keys.supervisor.clone(),
                    news,
                    next_line: self.plan.logged.get(&job.id).copied().unwrap_or(0),
                };
                self.followers
                    .insert(job.id, Follower::start(address.job, watch));
            }
        }
    }

    /// Lets each job end on time even if this supervisor does not last that long.
    pub(super) fn announce_end(&mut self) {
        let Some(end) = self.plan.planner.ends_by() else {
            return;
        };
        let time_left = Duration::try_from(end.duration_since(self.plan.planner.clock().now()))
            .unwrap_or_default();
        for linked in self
            .linked
            .values_mut()
            .filter(|linked| linked.announced_end != Some(end))
        {
            linked.announced_end = Some(end);
            let link = linked.link.clone();
            // If the link has been lost, the next one is told.
            self.limiting
                .spawn(async move { link.announce_end(time_left).await.ok() });
        }
    }

    pub(super) fn apply_report(&mut self, id: JobId, link: Link, report: Report) {
        let Some(job) = self
            .plan
            .planner
            .job(id)
            .filter(|job| !job.has_ended())
            .cloned()
        else {
            return;
        };
        if !self.linked.contains_key(&id)
            && let Some(gpu) = report.gpus.first()
        {
            self.remember_gpu(&job, gpu);
        }
        for state in report.replicas.values() {
            if let ReplicaState::Ready(serving) = state {
                for warning in &serving.warnings {
                    self.publisher.warn_once(warning);
                }
            }
        }
        let states = report.replicas.values();
        let summary = AgentReport {
            node: report.node.clone(),
            is_ready: states
                .clone()
                .all(|state| matches!(state, ReplicaState::Ready(_) | ReplicaState::Draining)),
            generation: report.generation,
            is_draining: states.clone().any(|state| *state == ReplicaState::Draining),
            replicas: self.replica_outcomes(&job, &report),
            elapsed: report.elapsed,
            time_left: report.time_left,
            ending: report.ending.clone(),
        };
        self.absorb(Input::Reported {
            job: id,
            report: summary,
        });
        let earlier = self.linked.remove(&id);
        let announced_end = earlier.as_ref().and_then(|earlier| earlier.announced_end);
        let usage = earlier.and_then(|earlier| earlier.usage);
        self.linked.insert(
            id,
            Linked {
                link,
                report,
                usage,
                announced_end,
            },
        );
        self.fault = None;
    }

    fn replica_outcomes(&self, job: &Job, report: &Report) -> Vec<ReplicaOutcome> {
        let layout = &self.plan.layout;
        let Some(template) = layout.chains.get(&job.chain) else {
            return Vec::new();
        };
        let mut outcomes = Vec::new();
        for (replica, model) in template.replicas() {
            let failure = match report.replicas.get(&replica) {
                Some(ReplicaState::Ready(_)) => None,
                Some(ReplicaState::Failed(error)) => Some(error.clone()),
                _ => continue,
            };
            outcomes.push(ReplicaOutcome {
                model,
                is_on_trial: layout
                    .member(model)
                    .is_some_and(|member| member.is_on_trial),
                earlier_copies: template.earlier_copies(replica),
                failure,
            });
        }
        outcomes
    }

    /// So that the next endpoint there can be sized for it.
    fn remember_gpu(&self, job: &Job, gpu: &Gpu) {
        let target = self
            .publisher
            .record
            .desired
            .pools
            .get(&job.pool)
            .map(|pool| &pool.target);
        let (Some(target), Some(pool)) = (target, self.plan.layout.pools.get(&job.pool)) else {
            return;
        };
        let remember = |cache: &mut TargetCache| {
            cache.gpus.insert(pool.gpu_key.clone(), gpu.clone());
        };
        TargetCache::update(&self.home, target, remember).ok();
    }

    /// `None` for a replica that is no longer wanted, unless nothing else can answer its model's last requests.
    fn model_of(&self, job: &Job, replica: ReplicaId) -> Option<ModelId> {
        let mut wanted = self
            .plan
            .layout
            .chains
            .get(&job.chain)
            .into_iter()
            .flat_map(|template| template.replicas());
        if let Some((_, model)) = wanted.find(|(id, _)| *id == replica) {
            return Some(model);
        }
        let former = self.former_replicas.get(&(job.chain, replica)).copied();
        former.filter(|model| !self.publisher.record.desired.models.contains_key(model))
    }

    /// The replicas that take requests.
    pub(super) fn replicas(&self) -> Vec<Arc<Replica>> {
        let planner = &self.plan.planner;
        let mut replicas = Vec::new();
        for (id, Linked { link, report, .. }) in &self.linked {
            let Some(job) = planner
                .job(*id)
                .filter(|job| planner.takes_requests(job.id))
            else {
                continue;
            };
            for (replica, state) in &report.replicas {
                let (ReplicaState::Ready(serving), Some(model)) =
                    (state, self.model_of(job, *replica))
                else {
                    continue;
                };
                replicas.push(Arc::new(Replica {
                    key: ReplicaKey {
                        job: *id,
                        replica: *replica,
                    },
                    model,
                    link: link.clone(),
                    serving: (**serving).clone(),
                    engine: serving.engine.parse::<Engine>().ok(),
                    gpu: report.gpus.first().map(|gpu| gpu.name.clone()),
                }));
            }
        }
        replicas
    }
}
