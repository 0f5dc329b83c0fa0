//! The models, jobs and costs of a status.

use std::collections::BTreeMap;

use super::View;
use crate::scheduler::Cause;
use crate::supervisor::planner::{Job, Outcome, Phase};
use crate::types::ModelId;
use crate::types::status::{JobStage, JobStatus, ModelStatus, Status, Usage};

const SECONDS_AN_HOUR: f64 = 3600.0;

impl View<'_> {
    /// Brings a status up to date. What only a link could tell is kept after it has gone.
    pub fn fill(&self, status: &mut Status) {
        for model in &mut status.models {
            if let Ok(id) = self.desired.model_named(&model.name) {
                self.fill_model(id, model);
            }
        }
        status.turn = self
            .desired
            .turn
            .map(|turn| self.desired.name_of(turn).into());
        let planner = &self.plan.planner;
        let gpu_names = status
            .jobs
            .drain(..)
            .filter_map(|job| Some((job.name, job.gpu?)))
            .collect();
        status.jobs = planner
            .jobs()
            .map(|job| self.job_status(job, &gpu_names))
            .collect();

        let now = planner.clock().now();
        let hours = |job: &Job| job.held(now).as_secs_f64() / SECONDS_AN_HOUR;
        // An empty `sum` would be -0.
        let total =
            |part: &dyn Fn(&Job) -> f64| planner.jobs().fold(0.0, |sum, job| sum + part(job));
        status.gpu_hours = total(&|job| job.gpu_seconds(now) / SECONDS_AN_HOUR);
        status.idle_share = (status.gpu_hours > 0.0)
            .then(|| (1.0 - status.busy_gpu_hours / status.gpu_hours).max(0.0));
        status.node_hours = total(&|job| {
            hours(job) * f64::from(job.grant.map_or(job.resources.nodes, |grant| grant.nodes))
        });
        let is_charged = self
            .plan
            .layout
            .pools
            .values()
            .any(|pool| pool.tariff.is_some())
            || planner.jobs().any(|job| self.hourly_charge(job).is_some());
        status.charge =
            is_charged.then(|| total(&|job| hours(job) * self.hourly_charge(job).unwrap_or(0.0)));
        status.ends_at = self.ends_at();
    }

    fn fill_model(&self, id: ModelId, model: &mut ModelStatus) {
        let own: Vec<_> = self
            .replicas
            .iter()
            .filter(|replica| replica.model == id)
            .collect();
        model.replicas = own.len();
        let Some(serving) = own.first().map(|replica| replica.serving.clone()) else {
            return;
        };
        model.engine = Some(serving.engine);
        model.engine_version = serving.version;
        model.engine_arguments = serving.arguments;
        model.path = serving.path;
        model.digest = serving.digest.or(model.digest.take());
        model.stamp = serving.stamp;
        model.adapter_stamps = serving.adapter_stamps;
        model.context = serving.context;
        model.takes_tools = serving.abilities.map(|abilities| abilities.takes_tools);
        model.parallel = serving.parallel;
        model.cache = serving.cache;
        model.sees = serving.abilities.map(|abilities| abilities.sees);
    }

    /// By what it was granted, or else by what it asked for.
    fn hourly_charge(&self, job: &Job) -> Option<f64> {
        let as_asked = || {
            let tariff = self.plan.layout.pools.get(&job.pool)?.tariff?;
            Some(tariff.rate(&job.resources))
        };
        match job.grant {
            Some(grant) if grant.is_tariff_known => grant.hourly_charge,
            grant => grant
                .and_then(|grant| grant.hourly_charge)
                .or_else(as_asked),
        }
    }

    /// `gpu_names` has, by the job's name, what a link has said before.
    fn job_status(&self, job: &Job, gpu_names: &BTreeMap<String, String>) -> JobStatus {
        let name = self.plan.layout.job_name(job.id);
        let on_the_wall = |at| self.plan.planner.clock().on_the_wall(at);
        let (state, reason) = match &job.phase {
            Phase::Unsent { error, .. } => (
                JobStage::Queued,
                Some(format!("to be submitted again ({error:#})")),
            ),
            Phase::Submitting | Phase::Unconfirmed { .. } => {
                (JobStage::Queued, Some("being submitted".into()))
            }
            Phase::Queued { reason, .. } => (JobStage::Queued, Some(reason.clone())),
            Phase::Running { .. } => (JobStage::Running, None),
            Phase::Ending => (JobStage::Ending, None),
            Phase::Ended {
                cause: Cause::Cancelled,
                ..
            } if job.release.is_some() => (JobStage::Ended, Some("released".into())),
            Phase::Ended { cause, .. } => (
                JobStage::Ended,
                Some(
                    Outcome::of(job, cause.clone(), self.plan.planner.policy())
                        .reason
                        .to_string(),
                ),
            ),
        };
        let linked = self.linked.get(&job.id);
        let gpu = linked
            .and_then(|linked| linked.report.gpus.first())
            .map(|gpu| gpu.name.clone());
        JobStatus {
            id: job.shown_id().map(String::from),
            name: name.clone(),
            target: self
                .desired
                .pools
                .get(&job.pool)
                .map(|pool| pool.target.to_string())
                .unwrap_or_default(),
            state,
            reason,
            node: job.nodes.first().cloned(),
            nodes: job.nodes.clone(),
            gpus: job.gpus,
            gpu: gpu.or_else(|| gpu_names.get(&name).cloned()),
            hourly_charge: self.hourly_charge(job),
            submitted_at: on_the_wall(job.submitted_at),
            started_at: job.started_at.map(on_the_wall),
            ready_at: job.ready_at.map(on_the_wall),
            ends_at: job.ends_at().map(on_the_wall),
            usage: linked
                .and_then(|linked| linked.usage.cloned())
                .map(|usage| self.with_limits(usage, job)),
        }
    }

    /// Where the agent sees no limit, what the job asked a scheduler for stands as one.
    fn with_limits(&self, usage: Usage, job: &Job) -> Usage {
        if self
            .plan
            .layout
            .pools
            .get(&job.pool)
            .is_none_or(|pool| pool.features.is_elastic)
        {
            return usage;
        }
        if !usage.nodes.is_empty() {
            let nodes = usage.nodes.into_iter();
            return Usage::of_nodes(nodes.map(|node| self.with_limits(node, job)).collect());
        }
        Usage {
            memory_limit: usage.memory_limit.or(job.resources.mem.map(|size| size.0)),
            disk_limit: job.resources.disk.map(|size| size.0),
            ..usage
        }
    }
}
