//! The endpoint's state, and one line about it.

use std::time::Duration;

use super::View;
use crate::error::Error;
use crate::supervisor::planner::{AgentContact, Job, Phase};
use crate::text::{clock, counted};
use crate::types::status::State;
use crate::types::{Ending, ModelId, ReplicaState};

/// A dial or two fail while any agent starts.
const DEFAULT_START: Duration = Duration::from_secs(10);

fn waiting_to_submit(error: &Error) -> String {
    format!("waiting to submit a job ({error:#})")
}

impl View<'_> {
    /// `fault` is the latest fault that is still being retried.
    pub fn headline(&self, url: &str, fault: Option<&Error>) -> (State, String) {
        let fault = fault
            .map(|error| format!(" ({error:#})"))
            .unwrap_or_default();
        let planner = &self.plan.planner;
        let state = planner.state();
        let awaited = self.awaited_model();
        match (state, awaited) {
            (State::Ready | State::Loading, None) if !self.replicas.is_empty() => {
                (State::Ready, self.ready(url))
            }
            (State::Ready | State::Loading | State::Queued, _) => self.on_its_way(awaited, &fault),
            (State::Idle, _) => (
                state,
                "the GPUs are released, and the next request gets new ones".into(),
            ),
            (State::Reconnecting, _) => (state, self.out_of_reach(&fault)),
            _ if planner.is_stopping() => {
                (state, "finishing requests, and releasing the jobs".into())
            }
            _ if self.kept().any(|job| job.ending == Some(Ending::Walltime)) => {
                (state, "the walltime is near".into())
            }
            _ => (state, "the job is ending".into()),
        }
    }

    fn job_name(&self, job: &Job) -> String {
        self.plan
            .planner
            .policy()
            .title_of(job)
            .unwrap_or("a job".into())
    }

    fn kept(&self) -> impl Iterator<Item = &Job> + Clone {
        self.plan.planner.jobs().filter(|job| job.is_kept())
    }

    /// The first model that has no replica, and is going to get one.
    fn awaited_model(&self) -> Option<ModelId> {
        let lost = self.plan.planner.lost_models();
        let is_served =
            |model: &ModelId| self.replicas.iter().any(|replica| replica.model == *model);
        self.desired
            .current_models()
            .map(|(id, _)| id)
            .find(|model| !is_served(model) && !lost.contains_key(model))
    }

    fn ready(&self, url: &str) -> String {
        let mut line = url.to_owned();
        line.extend(self.ends_at().map(|end| format!(" until {}", clock(end))));
        let names: Vec<_> = self
            .desired
            .current_models()
            .map(|(_, model)| model.name.as_str())
            .collect();
        let noun = if names.len() == 1 { "model" } else { "models" };
        line += &format!(", {noun} {}", names.join(" and "));
        if self.plan.planner.job_count() > 1 {
            let serving = self
                .kept()
                .filter(|job| self.replicas.iter().any(|replica| replica.job == job.id));
            line.extend(serving.map(|job| format!(", {}", self.job_name(job))));
        }
        line
    }

    /// Tells of the job that is nearest to serving the model.
    fn on_its_way(&self, model: Option<ModelId>, fault: &str) -> (State, String) {
        let layout = &self.plan.layout;
        if let Some(unplaced) = model.filter(|model| layout.member(*model).is_none()) {
            return (
                State::Loading,
                format!(
                    "getting {} onto the target{fault}",
                    self.desired.name_of(unplaced)
                ),
            );
        }
        let is_for_it = |job: &&Job| {
            let template = layout.chains.get(&job.chain);
            job.ending.is_none()
                && template.is_some_and(|template| {
                    model.is_none_or(|model| template.models().contains(&model))
                })
        };
        let jobs = self.kept().filter(is_for_it);
        let is_loading = |job: &&Job| {
            job.contact()
                .is_some_and(|contact| contact != AgentContact::Lost)
                && !self.plan.planner.is_outdated(job)
        };
        if let Some(job) = jobs.clone().find(is_loading) {
            return (State::Loading, self.loading(job, fault));
        }
        if jobs
            .clone()
            .any(|job| job.contact() == Some(AgentContact::Lost))
        {
            return (State::Reconnecting, self.out_of_reach(fault));
        }
        let detail = jobs
            .clone()
            .find(|job| job.started_at.is_none())
            .and_then(|job| self.queued(job));
        (State::Queued, detail.unwrap_or("submitting a job".into()))
    }

    fn out_of_reach(&self, fault: &str) -> String {
        match self.kept().find(|job| job.is_suspended) {
            Some(job) => format!(
                "the scheduler has suspended {}: requests wait until it is resumed",
                self.job_name(job)
            ),
            None => format!("the link to the job is down{fault}"),
        }
    }

    fn queued(&self, job: &Job) -> Option<String> {
        match &job.phase {
            Phase::Queued { reason, expected } => {
                let partition = self
                    .plan
                    .layout
                    .pools
                    .get(&job.pool)
                    .and_then(|pool| pool.partition.as_ref());
                let place = partition
                    .map(|partition| format!(" in {partition}"))
                    .unwrap_or_default();
                let expected = expected
                    .map(|start| format!(", expected {}", clock(start)))
                    .unwrap_or_default();
                Some(format!("{}{place}, {reason}{expected}", self.job_name(job)))
            }
            Phase::Unconfirmed { error, .. } => Some(format!(
                "looking for a job that may have been submitted ({error:#})"
            )),
            Phase::Unsent { error, .. } => Some(waiting_to_submit(error)),
            // Each further try would otherwise add two lines to the history.
            Phase::Submitting => job.last_refusal.as_ref().map(waiting_to_submit),
            _ => None,
        }
    }

    fn loading(&self, job: &Job, fault: &str) -> String {
        let node = if job.nodes.is_empty() {
            "its node".into()
        } else {
            job.nodes.join(",")
        };
        let Some(report) = self.linked.get(&job.id).map(|linked| linked.report) else {
            let is_overdue = job.held(self.plan.planner.clock().now()) > DEFAULT_START;
            return format!(
                "{} has started on {node}{}",
                self.job_name(job),
                if is_overdue { fault } else { "" }
            );
        };
        let gpus = match (
            job.resources.gpus.count * job.resources.nodes,
            report.gpus.first(),
        ) {
            (0, _) => "CPU".into(),
            (count, Some(gpu)) => format!("{count} x {}", gpu.name),
            (count, None) => counted(count, "GPU"),
        };
        let replicas = self
            .plan
            .layout
            .chains
            .get(&job.chain)
            .into_iter()
            .flat_map(|template| template.replicas());
        for (replica, model) in replicas {
            let detail = match report.replicas.get(&replica) {
                Some(ReplicaState::Loading { detail }) => detail,
                None => "starting",
                Some(_) => continue,
            };
            return format!(
                "{} on {node}, {gpus}: {detail}",
                self.desired.name_of(model)
            );
        }
        format!("{} runs on {node}", self.job_name(job))
    }
}
