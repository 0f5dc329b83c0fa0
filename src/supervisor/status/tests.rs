use std::time::Duration;

use super::{LinkedJob, ReadyReplica, View};
use crate::config::DesiredState;
use crate::gateway::queue::Traffic;
use crate::os::clock::Reading;
use crate::scheduler::{JobState, Observation, Submitted};
use crate::supervisor::mock::MockSite;
use crate::supervisor::plan::Plan;
use crate::supervisor::planner::{AgentReport, Input};
use crate::types::status::{JobStage, State, Status};
use crate::types::{JobId, ModelId, ReplicaId, ReplicaState, Report, Serving};

const JOB: JobId = JobId(1);
const URL: &str = "http://127.0.0.1:1/v1";

/// An endpoint of the models `a` and `b`, whose job has been submitted as 77.
async fn submitted() -> (DesiredState, Plan) {
    let site = MockSite::new();
    let desired = site.desired(&["a", "b"], &[("gpus", "2")]);
    let mut plan = site.plan(&desired).await.unwrap();
    plan.planner.plan(&Traffic::default(), Reading::now());
    let outcome = Submitted::Accepted { id: "77".into() };
    plan.planner
        .absorb(Input::Submitted { job: JOB, outcome }, Reading::now());
    (desired, plan)
}

fn report_after(plan: &mut Plan, is_ready: bool) {
    let report = AgentReport {
        node: "n1".into(),
        is_ready,
        generation: 0,
        is_draining: false,
        replicas: Vec::new(),
        elapsed: Duration::ZERO,
        time_left: None,
        ending: None,
    };
    plan.planner
        .absorb(Input::Reported { job: JOB, report }, Reading::now());
}

#[tokio::test]
async fn a_queued_job_is_shown_with_the_schedulers_reason() {
    let (desired, mut plan) = submitted().await;
    let state = JobState::Queued {
        reason: "Resources".into(),
        expected: None,
    };
    let observation = Observation {
        id: None,
        state,
        grant: None,
    };
    plan.planner
        .absorb(Input::Observed([(JOB, observation)].into()), Reading::now());

    let view = View::unlinked(&desired, &plan);
    assert_eq!(
        view.headline(URL, None),
        (State::Queued, "job 77 in gpu, Resources".into())
    );
    let mut status = Status::of_new(&desired);
    view.fill(&mut status);
    assert_eq!(
        (status.jobs[0].state, status.jobs[0].gpus, status.gpu_hours),
        (JobStage::Queued, 2, 0.0)
    );
}

#[tokio::test]
async fn an_endpoint_is_loading_until_every_model_has_a_replica() {
    let (desired, mut plan) = submitted().await;
    report_after(&mut plan, false);
    let serving = Serving::default();
    let states = [
        ReplicaState::Ready(serving.clone().into()),
        ReplicaState::Loading {
            detail: "reading".into(),
        },
    ];
    let report = Report {
        replicas: (0..).map(ReplicaId).zip(states).collect(),
        ..Report::default()
    };
    let ready = |model| ReadyReplica {
        job: JOB,
        model: ModelId(model),
        serving: &serving,
    };

    let mut view = View::unlinked(&desired, &plan);
    view.linked.insert(
        JOB,
        LinkedJob {
            report: &report,
            usage: None,
        },
    );
    view.replicas.push(ready(0));
    assert_eq!(
        view.headline(URL, None),
        (State::Loading, "b on n1, 2 GPUs: reading".into())
    );
    view.replicas.push(ready(1));
    let (state, detail) = view.headline(URL, None);
    assert!(
        state == State::Ready && detail.starts_with(URL) && detail.ends_with("models a and b"),
        "{detail}"
    );
}

#[tokio::test]
async fn figures_go_to_the_model_of_their_name_and_outlast_the_link() {
    let (desired, mut plan) = submitted().await;
    report_after(&mut plan, true);
    let mut status = Status::of_new(&desired);
    status.models.reverse();
    let serving = Serving {
        context: Some(512),
        ..Serving::default()
    };
    let mut view = View::unlinked(&desired, &plan);
    view.replicas.push(ReadyReplica {
        job: JOB,
        model: ModelId(0),
        serving: &serving,
    });
    view.fill(&mut status);
    let figures = |status: &Status| -> Vec<_> {
        status
            .models
            .iter()
            .map(|model| (model.name.clone(), model.replicas, model.context))
            .collect()
    };
    assert_eq!(
        figures(&status),
        [("b".into(), 0, None), ("a".into(), 1, Some(512))]
    );

    View::unlinked(&desired, &plan).fill(&mut status);
    assert_eq!(
        figures(&status),
        [("b".into(), 0, None), ("a".into(), 0, Some(512))]
    );
}
