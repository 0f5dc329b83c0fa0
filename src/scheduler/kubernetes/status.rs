//! What a Job, its pod and their events say, in plain words.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::manifest::{ABANDONED, END_VOLUME};
use super::resources::{is_gpu, quantity};
use crate::error::Error;
use crate::scheduler::{Cause, Grant, JobState};
use crate::transport::pod::CONTAINER;
use crate::types::ExitRecord;

/// The kubelet has tried three times by then.
const PULL_TIMEOUT: Duration = Duration::from_secs(45);
const LASTING_PULL_ERRORS: [&str; 5] = [
    "not found",
    "denied",
    "unauthorized",
    "manifest unknown",
    "no such host",
];

/// `Value::Null` stands for an object that does not exist.
#[derive(Clone, Copy)]
pub(super) struct Objects<'a> {
    pub job: &'a Value,
    pub pod: &'a Value,
    /// The latest warning or progress about the Job or the pod, if the pod is not running.
    pub event: &'a Value,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    object["status"]["conditions"]
        .as_array()?
        .iter()
        .find(|condition| condition["type"] == kind && condition["status"] == status)
}

/// The state of our own container. A sidecar's does not matter.
pub(super) fn container_state(pod: &Value) -> &Value {
    let statuses = pod["status"]["containerStatuses"]
        .as_array()
        .into_iter()
        .flatten();
    statuses
        .into_iter()
        .find(|status| status["name"] == CONTAINER)
        .map_or(&Value::Null, |status| &status["state"])
}

pub(super) fn is_deleted(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

/// Whether the cluster has taken a pod away, for another's sake or its node's.
pub(super) fn is_disrupted(pod: &Value) -> bool {
    condition(pod, "DisruptionTarget", "True").is_some()
}

/// Whether our container has ever run. One that was killed while it waited is `terminated` too, but with no start.
fn has_started(state: &Value) -> bool {
    let start = text(&state["terminated"]["startedAt"]).parse::<Timestamp>();
    state["running"].is_object() || start.is_ok_and(|start| start > Timestamp::UNIX_EPOCH)
}

impl Objects<'_> {
    /// What the pod has, after the profile's patch and the cluster's own.
    pub fn grant(&self) -> Option<Grant> {
        let limits = self.pod["spec"]["containers"]
            .as_array()?
            .iter()
            .map(|container| &container["resources"]["limits"]);
        let of_gpus = limits
            .filter_map(Value::as_object)
            .flatten()
            .filter(|(name, _)| is_gpu(name));
        let gpus = of_gpus
            .filter_map(|(_, count)| text(count).parse().ok())
            .reduce(u32::saturating_add);
        let time_limit = self.pod["spec"]["activeDeadlineSeconds"]
            .as_u64()
            .map(Duration::from_secs);
        Some(Grant {
            gpus,
            nodes: 1,
            mem: None,
            time_limit,
            hourly_charge: None,
            is_tariff_known: false,
        })
    }

    /// `now` is by the cluster's own clock, if that could be read.
    pub fn state(&self, now: Option<Timestamp>) -> JobState {
        let Self { job, pod, .. } = *self;
        let state = container_state(pod);
        let ended = state["terminated"].is_object() || pod["status"]["phase"] == "Failed";
        let start = text(&pod["status"]["startTime"]).parse().ok();
        let end = text(&state["terminated"]["finishedAt"])
            .parse()
            .ok()
            .or(now);
        let elapsed = start
            .zip(end)
            .map(|(start, end)| end.duration_since(start).try_into().unwrap_or_default());
        let ran = elapsed.filter(|_| has_started(state));
        if job.is_null() && pod.is_null() {
            JobState::Absent
        } else if !ended && (job.is_null() || is_deleted(job) || is_deleted(pod)) {
            JobState::Ending
        } else if job.is_null() || is_deleted(job) {
            JobState::Ended {
                cause: Cause::Cancelled,
                ran,
            }
        } else if ended {
            JobState::Ended {
                cause: self.cause_in_pod(&state["terminated"], is_deleted(pod)),
                ran,
            }
        } else if state["running"].is_object() {
            let limit = pod["spec"]["activeDeadlineSeconds"]
                .as_u64()
                .map(Duration::from_secs);
            let time_left = limit
                .zip(elapsed)
                .map(|(limit, elapsed)| limit.saturating_sub(elapsed));
            JobState::Running {
                nodes: vec![text(&pod["spec"]["nodeName"]).into()],
                elapsed,
                time_left,
                is_suspended: false,
            }
        } else if let Some(cause) = self.cause_in_job().filter(|_| pod.is_null()) {
            JobState::Ended { cause, ran: None }
        } else {
            self.waiting(&state["waiting"], now)
                .map_or_else(JobState::Stuck, |reason| JobState::Queued {
                    reason,
                    expected: None,
                })
        }
    }

    fn cause_in_pod(&self, container: &Value, deleted: bool) -> Cause {
        let reason = text(&self.pod["status"]["reason"]);
        let message = text(&self.pod["status"]["message"]);
        let failed = |what: &str, words: &str, hint: &str| {
            Cause::Failed(Error::new(what).because(words).with_hint(hint))
        };
        let disrupted = is_disrupted(self.pod);
        let exit_record = serde_json::from_str::<ExitRecord>(text(&container["message"])).ok();
        match (reason, text(&container["reason"]), exit_record) {
            ("DeadlineExceeded", ..) => Cause::Walltime,
            ("Evicted", ..) if !disrupted && !message.contains(END_VOLUME) => failed(
                "the pod was evicted",
                message,
                "ask for more --disk, or use a --claim",
            ),
            _ if disrupted => Cause::Preempted,
            (_, "OOMKilled", _) => failed("the pod ran out of memory", "", "ask for more --mem"),
            _ if deleted => self.cause_in_job().unwrap_or(self.cause_of_deletion()),
            (_, "StartError" | "ContainerCannotRun", _) => failed(
                "the container cannot start",
                text(&container["message"]),
                "the image must have sh, date, sleep and head",
            ),
            (.., Some(exit_record)) => exit_record.ending.into(),
            _ if container["exitCode"] == ABANDONED => Cause::Abandoned,
            _ if container.is_null() => Cause::lost("the node rejected the pod", message),
            _ => Cause::lost(
                &format!("the pod exited with status {}", container["exitCode"]),
                text(&container["message"]),
            ),
        }
    }

    /// What the Job remembers once its pod has gone.
    pub fn cause_in_job(&self) -> Option<Cause> {
        if condition(self.job, "Complete", "True").is_some() {
            return Some(Cause::Unknown);
        }
        let failure = condition(self.job, "Failed", "True").or(condition(
            self.job,
            "FailureTarget",
            "True",
        ))?;
        Some(match text(&failure["reason"]) {
            "PodFailurePolicy" => Cause::Preempted,
            "DeadlineExceeded" => Cause::Walltime,
            _ => self.cause_of_deletion(),
        })
    }

    /// For a pod that was deleted from under its Job. KAI and Run:ai preempt in that way, and leave no mark on it.
    fn cause_of_deletion(&self) -> Cause {
        let schedulers = [
            &self.pod["spec"]["schedulerName"],
            &self.job["spec"]["template"]["spec"]["schedulerName"],
        ];
        if schedulers
            .into_iter()
            .map(text)
            .all(|name| ["", "default-scheduler"].contains(&name))
        {
            return Cause::Cancelled;
        }
        Cause::Preempted
    }

    /// Since the first of the errors, unless the kubelet is at work on another try, which may take long and succeed.
    fn failing_for(&self, now: Option<Timestamp>) -> Option<Duration> {
        let first: Timestamp = text(&self.event["firstTimestamp"]).parse().ok()?;
        let since = now?.duration_since(first).try_into().ok();
        since.filter(|_| self.event["reason"] == "Failed")
    }

    /// Why the pod is not running yet, or why it never will.
    fn waiting(&self, container: &Value, now: Option<Timestamp>) -> Result<String, Error> {
        let (message, event) = (text(&container["message"]), text(&self.event["message"]));
        let unpullable = || {
            let hint = "check --image, and the profile's `pull-secrets` for a private registry";
            Error::new("the image cannot be pulled")
                .because(message)
                .with_hint(hint)
        };
        match text(&container["reason"]) {
            "InvalidImageName" | "ErrImageNeverPull" => Err(unpullable()),
            // The pod holds its GPUs all the while.
            "ErrImagePull" | "ImagePullBackOff" => {
                let lasting = LASTING_PULL_ERRORS
                    .iter()
                    .any(|words| message.contains(words));
                if lasting || self.failing_for(now) > Some(PULL_TIMEOUT) {
                    Err(unpullable())
                } else {
                    Ok(format!("cannot pull the image yet: {message}"))
                }
            }
            "CreateContainerConfigError" | "CreateContainerError" => {
                Err(Error::new("the container cannot be created")
                    .because(message)
                    .with_hint("check the profile's `pod-patch`"))
            }
            _ if self.job["spec"]["suspend"] == true => Ok("held by the cluster's queue".into()),
            _ if self.pod.is_null() && self.event["reason"] == "FailedCreate" => {
                refusal(event).map_or(Ok(format!("waiting for quota: {event}")), Err)
            }
            _ if self.pod.is_null() => Ok("waiting for its pod".into()),
            _ => Ok(match condition(self.pod, "PodScheduled", "False") {
                Some(unscheduled) => without_a_node(text(&unscheduled["message"])),
                None if event.is_empty() => "starting the container".into(),
                None => format!("starting the container: {event}"),
            }),
        }
    }
}

fn without_a_node(message: &str) -> String {
    // What follows is the scheduler's account of why preempting others would not help.
    let mut reason = format!(
        "no node can take it yet: {}",
        message.split(" preemption:").next().unwrap_or_default()
    );
    for (resource, flag) in [
        ("cpu", "--cpus"),
        ("memory", "--mem"),
        ("ephemeral-storage", "--disk"),
    ] {
        if message.contains(&format!("Insufficient {resource}")) {
            reason += &format!(" (a lower {flag} may fit)");
        }
    }
    reason
}

/// Why Kueue holds a Job, if its Workload says. A queue that has no quota at all for a resource never admits it.
pub(super) fn of_workload(workload: &Value) -> Option<JobState> {
    let message = text(&condition(workload, "QuotaReserved", "False")?["message"]);
    if message.contains("unavailable in ClusterQueue") {
        let error = Error::new("the cluster's queue can never admit the Job").because(message);
        return Some(JobState::Stuck(error.with_hint(
            "use a queue that has that resource, or remove it from the requests and limits by the profile's `pod-patch`",
        )));
    }

    Some(JobState::Queued {
        reason: format!("held by the cluster's queue: {message}"),
        expected: None,
    })
}

/// Whether a policy has refused a pod for having no owner, or one that does not exist.
pub(super) fn is_about_ownership(message: &str) -> bool {
    let message = message.to_ascii_lowercase();
    [
        "bare pod",
        "bare-pod",
        "naked pod",
        "ownerreference",
        "owner not found",
        "controller",
    ]
    .iter()
    .any(|words| message.contains(words))
}

/// The error in the API server's refusal of a pod, unless the cause is quota that other pods may give back.
pub(super) fn refusal(message: &str) -> Option<Error> {
    let error = Error::new("the cluster refuses the pod").because(message);
    if !message.contains("exceeded quota") {
        return Some(
            error.with_hint("the profile's `pod-patch` can give the pod what the cluster demands"),
        );
    }
    let amounts = |label: &str| -> Vec<f64> {
        let list = message
            .split_once(label)
            .and_then(|(_, rest)| rest.split(' ').next())
            .unwrap_or_default();
        list.split(',')
            .filter_map(|item| quantity(item.split_once('=')?.1))
            .collect()
    };
    let beyond_the_whole = amounts("requested: ")
        .into_iter()
        .zip(amounts("limited: "))
        .any(|(asked, limit)| asked > limit);
    beyond_the_whole.then(|| {
        error.with_hint(
            "ask for less with --gpus, --cpus, --mem or --disk, or use another --namespace",
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// These are states that the test cluster cannot reach: it enforces no memory limit and has no injector.
    fn cause(status: Value) -> Cause {
        let objects = Objects {
            job: &json!({ "metadata": {} }),
            pod: &json!({ "status": status }),
            event: &Value::Null,
        };
        match objects.state(None) {
            JobState::Ended { cause, .. } => cause,
            other => panic!("{other:?}"),
        }
    }

    fn hint(cause: Cause) -> String {
        let Cause::Failed(error) = cause else {
            panic!("{cause:?}")
        };
        error.hint().unwrap().into()
    }

    #[test]
    fn running_out_of_memory_or_disk_names_the_option() {
        let killed = json!([{ "name": CONTAINER, "state": { "terminated": { "exitCode": 137, "reason": "OOMKilled" } } }]);
        assert!(
            hint(cause(
                json!({ "phase": "Failed", "containerStatuses": killed })
            ))
            .contains("--mem")
        );
        let message =
            "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. ";
        assert!(
            hint(cause(
                json!({ "phase": "Failed", "reason": "Evicted", "message": message })
            ))
            .contains("--disk")
        );
    }

    #[test]
    fn an_eviction_for_the_nodes_sake_is_a_preemption() {
        let conditions = json!([{ "type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet" }]);
        assert_eq!(
            cause(json!({ "phase": "Failed", "reason": "Evicted", "conditions": conditions })),
            Cause::Preempted
        );
    }

    #[test]
    fn only_a_request_beyond_the_whole_quota_is_hopeless() {
        let asking = |memory| {
            refusal(&format!(
                "pods \"p\" is forbidden: exceeded quota: q, requested: limits.cpu=4,limits.memory={memory}, \
                 used: limits.cpu=7500m,limits.memory=1Gi, limited: limits.cpu=8,limits.memory=16Gi"
            ))
        };
        assert!(asking("16384Mi").is_none());
        assert!(asking("16385Mi").is_some());
    }

    #[test]
    fn a_refusal_withstands_damage() {
        crate::testing::withstands_damage(
            &["exceeded quota: q, requested: cpu=500m,memory=4Gi, limited: cpu=8,memory=1k"],
            refusal,
        );
    }

    #[test]
    fn a_pod_that_another_scheduler_deletes_from_under_its_job_was_preempted() {
        let failed = json!({ "conditions": [{ "type": "Failed", "status": "True", "reason": "BackoffLimitExceeded" }] });
        let cause_under = |scheduler: &str| {
            let job = json!({ "spec": { "template": { "spec": { "schedulerName": scheduler } } }, "status": failed });
            Objects {
                job: &job,
                pod: &Value::Null,
                event: &Value::Null,
            }
            .cause_in_job()
        };
        assert_eq!(cause_under("default-scheduler"), Some(Cause::Cancelled));
        assert_eq!(cause_under("kai-scheduler"), Some(Cause::Preempted));
    }
}
