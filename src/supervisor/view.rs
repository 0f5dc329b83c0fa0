//! Putting the planner's state and the agents' reports into words, and into the public status.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::planner::{Input, Job, Outcome, Phase, Planner};
use super::record::{Plan, Record};
use super::status::{Change, JobStatus, ModelStatus, State, Status, Usage, shown_id};
use crate::backend::{Cause, Grant, Seen, Submitted};
use crate::error::Error;
use crate::gateway::pool::Replica;
use crate::link::Link;
use crate::link::messages::{Ending, EngineState, Report};
use crate::spec::Resolved;
use crate::spec::units::Span;
use crate::text::{clock, counted, wording};

/// The history keeps its first changes, and its latest.
const HISTORY: (usize, usize) = (20, 480);
const WALLTIME_WARNING: Duration = Duration::from_secs(300);

/// A job whose link is up.
pub(super) struct Linked {
    pub link: Link,
    pub report: Report,
    pub replicas: Vec<Arc<Replica>>,
    pub usage: Option<Usage>,
}

impl Status {
    pub(super) fn new(spec: &Resolved) -> Self {
        let model = |model: &crate::spec::Model| ModelStatus {
            name: model.name.clone(),
            source: model.reference.as_ref().map(ToString::to_string),
            ..ModelStatus::default()
        };
        Self {
            name: spec.name.clone(),
            target: spec.target.to_string(),
            models: spec.models.iter().map(model).collect(),
            ..Self::default()
        }
    }

    /// The URL without its `/v1`.
    pub(crate) fn origin(&self) -> &str {
        self.url.trim_end_matches("/v1")
    }

    /// Returns the change, if it is one.
    pub(super) fn change(&mut self, state: State, detail: String) -> Option<Change> {
        if (self.state, &self.detail) == (state, &detail) {
            return None;
        }
        let change = Change { at: Timestamp::now(), state, detail: detail.clone() };
        // A figure that ticks, such as a download's, makes one entry.
        match self
            .history
            .last_mut()
            .filter(|last| last.state == state && state != State::Ready && wording(&last.detail) == wording(&detail))
        {
            Some(last) => last.detail.clone_from(&detail),
            None => self.history.push(change.clone()),
        }
        if self.history.len() > HISTORY.0 + HISTORY.1 {
            self.history.remove(HISTORY.0);
        }
        (self.state, self.detail) = (state, detail);
        Some(change)
    }

    pub(super) fn detach(&mut self) {
        (self.state, self.pid) = (State::Detached, None);
        self.detail =
            format!("it has no supervisor: `llmjob attach {0}` adopts it, and `llmjob stop {0}` ends it", self.name);
        self.models.iter_mut().for_each(|model| model.replicas = 0);
        self.jobs.iter_mut().for_each(|job| job.usage = None);
    }
}

fn job_name(job: &Job) -> String {
    job.id.as_deref().map_or("a job".into(), |id| format!("job {}", shown_id(id)))
}

/// The endpoint's state, and a line about it.
pub(super) fn headline(
    plan: &Plan,
    linked: &BTreeMap<u32, Linked>,
    replicas: &[Arc<Replica>],
    trouble: Option<&Error>,
    record: &Record,
) -> (State, String) {
    let planner = &plan.planner;
    let all_served = (0..record.spec.models.len()).all(|model| replicas.iter().any(|replica| replica.model == model));
    let state = match planner.state() {
        State::Loading if all_served => State::Ready,
        state => state,
    };
    let mut kept = planner.jobs().iter().filter(|job| job.is_kept());
    let trouble = trouble.map(|error| format!(" ({error:#})")).unwrap_or_default();
    let detail = match state {
        State::Ready => {
            let until = ends_at(plan).map(|end| format!(" until {}", clock(end))).unwrap_or_default();
            let mut jobs: Vec<_> =
                kept.filter(|job| replicas.iter().any(|replica| replica.id.0 == job.number)).map(job_name).collect();
            jobs.retain(|_| planner.jobs().len() > 1);
            format!("{}{until}{}", record.status.url, jobs.iter().map(|job| format!(", {job}")).collect::<String>())
        }
        State::Loading => kept
            .find(|job| job.started_at.is_some() && job.last_word.is_none())
            .map(|job| loading(plan, job, linked.get(&job.number), &trouble))
            .unwrap_or_default(),
        State::Queued => match kept.find(|job| job.started_at.is_none()).map(|job| (job, &job.phase)) {
            Some((job, Phase::Queued { reason, expected })) => {
                let pool = plan.blueprint.pool.as_ref().map(|pool| format!(" in {pool}")).unwrap_or_default();
                let expected = expected.map(|start| format!(", expected {}", clock(start))).unwrap_or_default();
                format!("{}{pool}, {reason}{expected}", job_name(job))
            }
            Some((_, Phase::Unconfirmed { error, .. })) => {
                format!("looking for a job that may have been submitted ({error:#})")
            }
            Some((_, Phase::Unsent { error, .. })) => format!("waiting to submit a job ({error:#})"),
            _ => "submitting a job".into(),
        },
        State::Idle => "the GPUs are released, and the next request gets new ones".into(),
        State::Reconnecting => format!("the link to the job is down{trouble}"),
        _ if !planner.is_stopping() && kept.any(|job| job.last_word == Some(Ending::Walltime)) => {
            "the walltime is near".into()
        }
        _ if planner.is_stopping() => "finishing requests, and releasing the jobs".into(),
        _ => "the job is ending".into(),
    };
    (state, detail)
}

fn loading(plan: &Plan, job: &Job, linked: Option<&Linked>, trouble: &str) -> String {
    let node = job.node.as_deref().unwrap_or("its node");
    let Some(Linked { report, .. }) = linked else {
        // A dial or two fail while any agent starts.
        let overdue = job.held(plan.planner.clock().now()) > Duration::from_secs(10);
        return format!("{} has started on {node}{}", job_name(job), if overdue { trouble } else { "" });
    };
    let layout = &plan.blueprint.lanes[job.lane];
    let gpus = match (layout.resources.gpus.count, report.gpus.first()) {
        (0, _) => "CPU".into(),
        (count, Some(gpu)) => format!("{count} x {}", gpu.name),
        (count, None) => counted(count, "GPU"),
    };
    let waited_for = report.engines.iter().zip(&layout.work.engines).find_map(|(state, order)| match state {
        EngineState::Loading { detail } => Some(format!("{} on {node}, {gpus}: {detail}", order.model.name)),
        EngineState::Ready(_) => None,
    });
    waited_for.unwrap_or_default()
}

/// Brings the models and jobs of a status up to date. What only a link could tell is kept after it has gone.
pub(super) fn fill(status: &mut Status, plan: &Plan, linked: &BTreeMap<u32, Linked>, replicas: &[Arc<Replica>]) {
    for (index, model) in status.models.iter_mut().enumerate() {
        let mut own = replicas.iter().filter(|replica| replica.model == index).map(|replica| &replica.serving);
        model.replicas = own.clone().count();
        if let Some(serving) = own.next().cloned() {
            (model.engine, model.engine_version, model.engine_arguments) =
                (Some(serving.engine), serving.version, serving.arguments);
            (model.path, model.digest) = (serving.path, serving.digest.or(model.digest.take()));
            (model.context, model.parallel) = (serving.context, serving.parallel);
        }
    }
    let now = plan.planner.clock().now();
    let on_the_wall = |at| plan.planner.clock().on_the_wall(at);
    let describe = |job: &Job| {
        let (state, reason) = match &job.phase {
            Phase::Unsent { error, .. } => ("queued", Some(format!("to be submitted again ({error:#})"))),
            Phase::Submitting | Phase::Unconfirmed { .. } => ("queued", Some("being submitted".into())),
            Phase::Queued { reason, .. } => ("queued", Some(reason.clone())),
            Phase::Running { .. } => ("running", None),
            Phase::Ending => ("ending", None),
            Phase::Ended { cause: Cause::Cancelled, .. } if job.release.is_some() => ("ended", Some("released".into())),
            Phase::Ended { cause, .. } => ("ended", Some(Outcome::from((job, cause.clone())).reason.to_string())),
        };
        let gpu = linked.get(&job.number).and_then(|linked| Some(linked.report.gpus.first()?.name.clone()));
        JobStatus {
            id: job.id.as_deref().map(|id| shown_id(id).into()),
            name: plan.blueprint.name(job.number),
            state: state.into(),
            reason,
            node: job.node.clone(),
            gpus: job.gpus,
            gpu: gpu.or_else(|| status.jobs.get(job.number as usize - 1)?.gpu.clone()),
            submitted_at: on_the_wall(job.submitted_at),
            started_at: job.started_at.map(on_the_wall),
            ready_at: job.ready_at.map(on_the_wall),
            ends_at: job.ends_at().map(on_the_wall),
            usage: linked
                .get(&job.number)
                .and_then(|linked| linked.usage.clone())
                .map(|usage| with_limits(usage, plan, job)),
        }
    };
    status.jobs = plan.planner.jobs().iter().map(describe).collect();
    // An empty sum would be -0.
    let total = |hourly: &dyn Fn(&Job) -> f64| {
        plan.planner.jobs().iter().fold(0.0, |sum, job| sum + job.held(now).as_secs_f64() / 3600.0 * hourly(job))
    };
    status.gpu_hours = total(&|job| job.gpus.into());
    status.idle_share = (status.gpu_hours > 0.0).then(|| (1.0 - status.busy_gpu_hours / status.gpu_hours).max(0.0));
    status.node_hours = total(&|job| job.grant.map_or(1, |grant| grant.nodes).into());
    let hourly_charge = |job: &Job| {
        let as_asked = plan.blueprint.tariff.map(|tariff| tariff.rate(&plan.blueprint.lanes[job.lane].resources));
        job.grant.and_then(|grant| grant.hourly_charge).or(as_asked)
    };
    let has_tariff =
        plan.blueprint.tariff.is_some() || plan.planner.jobs().iter().any(|job| hourly_charge(job).is_some());
    status.charge = has_tariff.then(|| total(&|job| hourly_charge(job).unwrap_or(0.0)));
    status.ends_at = ends_at(plan);
}

fn ends_at(plan: &Plan) -> Option<Timestamp> {
    plan.planner.until().map(|end| plan.planner.clock().on_the_wall(end))
}

/// What the user should hear of an input, before the planner takes it in.
pub(super) fn warnings_about(input: &Input, planner: &Planner) -> Vec<String> {
    let retrying = |error: &Error| format!("cannot get the next job, and will keep trying: {error:#}");
    let mut warnings = Vec::new();
    match input {
        Input::Submitted(_, Submitted::Refused(error)) if planner.has_served() => warnings.push(retrying(error)),
        Input::Observed(sightings) => {
            for (number, sighting) in sightings {
                let Some(job) = planner.job(*number).filter(|job| job.is_kept()) else { continue };
                if let Seen::Stuck(error) = &sighting.seen
                    && planner.outlasts_faults()
                {
                    warnings.push(retrying(error));
                }
                if let Some(grant) = sighting.grant.filter(|_| job.grant.is_none()) {
                    warnings.extend(differences(job, grant, planner.policy().time_step));
                }
            }
        }
        _ => {}
    }
    warnings
}

fn differences(job: &Job, grant: Grant, time_step: Duration) -> Vec<String> {
    let mut differences = Vec::new();
    if let Some(gpus) = grant.gpus.filter(|gpus| *gpus != job.gpus) {
        differences.push(format!("{}, where llmjob asked for {}; that is what counts", counted(gpus, "GPU"), job.gpus));
    }
    if grant.nodes > 1 {
        differences.push(format!("{} nodes, of which llmjob uses one", grant.nodes));
    }
    if let Some((limit, asked)) = grant.time_limit.zip(job.walltime_in_steps(time_step)).filter(|(a, b)| a != b) {
        differences.push(format!(
            "a time limit of {}, where --time gave {}; the lower holds",
            Span(limit),
            Span(asked)
        ));
    }
    differences.into_iter().map(|difference| format!("the scheduler has given the job {difference}")).collect()
}

/// Where the agent sees no limit, what the job asked for stands as one. A plain machine was asked for nothing.
fn with_limits(usage: Usage, plan: &Plan, job: &Job) -> Usage {
    let asked = Some(&plan.blueprint.lanes[job.lane].resources).filter(|_| plan.blueprint.pool.is_some());
    let bytes = |size: Option<crate::spec::units::Size>| size.map(|size| size.0);
    Usage {
        memory_limit: usage.memory_limit.or(bytes(asked.and_then(|asked| asked.mem))),
        disk_limit: bytes(asked.and_then(|asked| asked.disk)),
        ..usage
    }
}

/// A warning, once the end is near. It would be noise on an endpoint that was only ever to last a moment.
pub(super) fn walltime_warning(plan: &Plan) -> Option<String> {
    let (end, start) = (plan.planner.until()?, plan.planner.jobs().first()?.started_at?);
    let notice = (end.duration_since(start).unsigned_abs() / 3).min(WALLTIME_WARNING);
    let near =
        !plan.planner.is_stopping() && end.checked_sub(notice).is_ok_and(|from| plan.planner.clock().now() >= from);
    let end = plan.planner.clock().on_the_wall(end);
    near.then(|| format!("the endpoint's time is nearly up, at {}; next time, --for keeps it longer", clock(end)))
}
