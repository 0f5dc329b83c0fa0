use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;

use super::Executor;
use crate::config::ChangeSet;
use crate::error::{Kind, Result};
use crate::registry::mailbox::{Amend, call_supervisor};
use crate::registry::{EndpointDir, Record};
use crate::scheduler::{Cause, JobState};
use crate::supervisor::claim::{self, Assignment};
use crate::supervisor::mock::MockSite;
use crate::supervisor::planner::Outcome;
use crate::supervisor::publisher::Publisher;
use crate::supervisor::stop_requests::{StopRequests, Urgency};
use crate::types::status::{EndReason, JobStage};

struct Harness<'a> {
    site: &'a MockSite,
    dir: EndpointDir,
    stops: UnboundedSender<Urgency>,
}

/// Runs an executor to its end, and `script` beside it.
async fn execute(
    site: &MockSite,
    options: &[(&str, &str)],
    script: impl AsyncFnOnce(Harness<'_>),
) -> Result<Outcome> {
    let desired = site.desired(&["m"], options);
    let plan = site.plan(&desired).await.unwrap();
    let assignment = Assignment::Serve {
        is_restart: false,
        desired: desired.into(),
        warnings: Vec::new(),
        inherits_since: None,
    };
    let claim = claim::claim(&site.home, assignment).unwrap();
    let dir = claim.dir.clone();
    let mut publisher = Publisher::new(claim.dir, claim.lease, claim.record, "key").unwrap();
    let (stops, mut requests) = StopRequests::new(dir.clone());
    let executor = Executor::new(
        site.home.clone(),
        site.keys.clone(),
        &mut publisher,
        site.connections(),
        plan,
        &mut requests,
    );
    let both = async { tokio::join!(biased; script(Harness { site, dir, stops }), executor.run()) };
    tokio::time::timeout(Duration::from_secs(60), both)
        .await
        .unwrap()
        .1
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

impl Harness<'_> {
    fn record(&self) -> Record {
        self.dir.record().unwrap()
    }

    async fn job_is_queued(&self) {
        until(|| self.record().status.jobs.iter().any(|job| job.id.is_some())).await;
    }

    fn stop(&self) {
        self.stops.send(Urgency::Orderly).unwrap();
    }
}

fn set(key: &str, value: &str) -> Amend {
    let mut changes = ChangeSet::default();
    changes.options.set(key, &value.into()).unwrap();
    Amend(changes)
}

#[tokio::test]
async fn a_job_is_on_record_when_it_is_submitted_and_a_stop_request_cancels_it() {
    let site = MockSite::new();
    let outcome = execute(&site, &[], async |running| {
        until(|| !site.cluster().submissions.is_empty()).await;
        assert_eq!(
            running.record().live_jobs()[0].job.name,
            site.cluster().submissions[0].name
        );
        running.dir.request_stop().unwrap();
    })
    .await;
    assert_eq!(outcome.unwrap().reason, EndReason::Stopped);
    assert_eq!(site.cluster().cancellations, 1);
}

#[tokio::test]
async fn a_job_that_cannot_be_put_on_record_is_not_submitted() {
    let site = MockSite::new();
    let outcome = execute(&site, &[], async |_| {
        let state = site.home.state.join("endpoints/m/state.json");
        std::fs::remove_file(&state).unwrap();
        std::fs::create_dir(&state).unwrap();
    })
    .await;
    assert_eq!(outcome.unwrap().reason, EndReason::Failed);
    assert!(site.cluster().submissions.is_empty());
}

#[tokio::test]
async fn failed_queries_neither_cancel_a_job_nor_double_it() {
    let site = MockSite::new();
    let outcome = execute(&site, &[("for", "2h")], async |running| {
        site.cluster().outage = Some(Kind::Unanswered);
        until(|| site.cluster().queries >= 4).await;
        assert_eq!(running.record().status.jobs[0].state, JobStage::Queued);
        let mut cluster = running.site.cluster();
        cluster.outage = None;
        cluster.jobs.values_mut().for_each(|job| {
            *job = JobState::Ended {
                cause: Cause::Cancelled,
                ran: None,
            }
        });
    })
    .await;
    assert_eq!(outcome.unwrap().reason, EndReason::Cancelled);
    let cluster = site.cluster();
    assert_eq!((cluster.submissions.len(), cluster.cancellations), (1, 0));
}

#[tokio::test]
async fn a_refused_login_is_not_tried_again_and_leaves_the_job() {
    let site = MockSite::new();
    site.cluster().outage = Some(Kind::LoginRefused);
    let error = execute(&site, &[], async |_| {}).await.unwrap_err();
    assert!(error.hint().unwrap().contains("llmjob attach m"));
    let cluster = site.cluster();
    assert_eq!((cluster.queries, cluster.cancellations), (1, 0));
}

#[tokio::test]
async fn a_change_is_saved_before_it_is_answered_and_a_refused_one_changes_nothing() {
    let site = MockSite::new();
    site.cluster().gpu_limit = Some(1);
    let outcome = execute(&site, &[("gpus", "1")], async |running| {
        running.job_is_queued().await;
        call_supervisor(&running.dir, set("budget", "7"))
            .await
            .unwrap();
        let accepted = running.record().desired;
        assert_eq!(accepted.lifetime().budget, Some(7.0));

        let error = call_supervisor(&running.dir, set("budget", "0.00001"))
            .await
            .unwrap_err();
        assert!(error.hint().is_some(), "{error:#}");
        assert_eq!(running.record().desired, accepted);
        running.stop();
    })
    .await;
    assert_eq!(outcome.unwrap().reason, EndReason::Stopped);
}
