//! Making the executor's state known: as routes to the gateway, and as a status to everyone else.

use tokio::time::Instant;

use super::Executor;
use crate::error::Result;
use crate::gateway::Facts;
use crate::gateway::queue::{Routes, Traffic};
use crate::registry::Condition;
use crate::supervisor::status::{LinkedJob, ReadyReplica, View, warnings};
use crate::types::ModelId;
use crate::types::status::State;

/// What was last saved, and when.
pub(super) struct Published {
    pub state: State,
    pub is_changing: bool,
    pub at: Instant,
}

impl Executor<'_> {
    /// Brings the status's figures up to date. Returns its state and its detail, and the routes that go with them.
    fn refresh_status(&mut self) -> (State, String, Routes) {
        let replicas = self.replicas();
        let record = &mut self.publisher.record;
        let view = View {
            desired: &record.desired,
            plan: &self.plan,
            linked: self
                .linked
                .iter()
                .map(|(job, linked)| {
                    (
                        *job,
                        LinkedJob {
                            report: &linked.report,
                            usage: linked.usage.as_ref(),
                        },
                    )
                })
                .collect(),
            replicas: replicas
                .iter()
                .map(|replica| ReadyReplica {
                    job: replica.key.job,
                    model: replica.model,
                    serving: &replica.serving,
                })
                .collect(),
        };
        view.fill(&mut record.status);
        let (state, detail) = view.headline(&record.status.url, self.fault.as_ref());

        let gateway = &self.publisher.gateway;
        for model in gateway.models() {
            let member = self.plan.layout.member(model.id);
            let replica = replicas.iter().find(|replica| replica.model == model.id);
            model.learn(Facts {
                engine: replica.map_or(member.and_then(|member| member.engine), |replica| {
                    replica.engine
                }),
                shape: member.and_then(|member| member.shape.clone()),
                abilities: replica.and_then(|replica| replica.serving.abilities),
                task: replica.and_then(|replica| replica.serving.task),
                is_asked_to_embed: record
                    .desired
                    .options
                    .of_model(&model.name)
                    .engine
                    .embeddings,
            });
            if let Some(status) = record
                .status
                .models
                .iter_mut()
                .find(|status| status.name == model.name)
            {
                status.counts = gateway.counts(&model);
                status.task = model.task().or(status.task).or(model.expected_task());
            }
        }
        record.status.batches = gateway.batches.current();
        record.status.keys = gateway.keys();
        record.status.counts = record.status.totals();

        let planner = &self.plan.planner;
        let lost = planner.lost_models();
        let is_expected = |model: &ModelId| !planner.is_stopping() && !lost.contains_key(model);
        let routes = Routes {
            replicas,
            expected: record
                .desired
                .current_models()
                .map(|(id, _)| id)
                .filter(is_expected)
                .collect(),
            reason: format!("the endpoint is {state}: {detail}"),
            is_closed: planner.is_stopping(),
        };
        (state, detail, routes)
    }

    /// What the queue has seen, and what the batches have said of the requests that they hold back.
    pub(super) fn traffic(&self) -> Traffic {
        let desired = &self.publisher.record.desired;
        let mut traffic = self.publisher.gateway.queue.traffic();
        let batches = self.publisher.gateway.batches.current();
        let is_last_work =
            desired.workload.is_some() && desired.next_turn().is_none() && !batches.is_empty();
        for (id, model) in desired.current_models() {
            if batches
                .iter()
                .any(|batch| batch.has_more_for.contains(&model.name))
            {
                traffic.waiting.entry(id).or_insert(1);
            } else if is_last_work {
                traffic.finishing.insert(id);
            }
        }
        traffic
    }

    /// Returns the state and its detail, which have yet to be announced.
    pub(super) fn update_routes(&mut self) -> (State, String) {
        let (state, detail, routes) = self.refresh_status();
        self.publisher.gateway.queue.set(routes);
        (state, detail)
    }

    /// Brings the live figures up to date. They reach the disk only with the next save.
    pub(super) fn sample(&mut self) {
        self.refresh_status();
        let publisher = &mut *self.publisher;
        let planner = &self.plan.planner;
        let is_ready = self.published.state == State::Ready;
        let mut warnings = self.monitor.sample(
            &mut publisher.record.status,
            &publisher.gateway,
            &self.plan,
            &self.linked,
            is_ready,
        );
        warnings.extend(publisher.gateway.take_warnings());
        for warning in warnings {
            publisher.warn_once(&warning);
        }

        match self.monitor.idle_warning() {
            Some(warning) => publisher.raise(Condition::LongIdle, warning),
            None => publisher.clear(Condition::LongIdle),
        }
        if let Some(warning) = warnings::about_end(&publisher.record.desired.name, planner) {
            publisher.raise(Condition::TimeNearlyUp, warning);
        }
        if let Some(warning) = warnings::about_budget(&publisher.record.desired.name, planner) {
            publisher.raise(Condition::BudgetTooSmall, warning);
        }
        let status = &publisher.record.status;
        let overrun = status
            .batches
            .iter()
            .find_map(|batch| status.overrun_warning(batch, jiff::Timestamp::now()));
        if let Some(warning) = overrun {
            publisher.raise(Condition::BatchOverruns, warning);
        }
        publisher.show_status();
    }

    /// Tells the gateway where to send requests, saves the record, and announces its state.
    pub(super) async fn publish(&mut self) -> Result<()> {
        let (state, detail) = self.update_routes();
        let is_changing = self.plan.planner.is_unsettled(&self.placements());
        self.publisher.record.status.changing = is_changing;
        self.publisher.record.plan = Some(self.plan.to_saved());
        let before = std::mem::replace(
            &mut self.published,
            Published {
                state,
                is_changing,
                at: Instant::now(),
            },
        );
        if state != before.state {
            self.job_log.flush().await;
        }
        let saved = self.publisher.announce(state, detail).await;
        if let Err(error) = &saved {
            self.publisher.warn_once(&format!("{error:#}"));
        }
        saved
    }
}
