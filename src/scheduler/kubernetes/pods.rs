//! A Job's pods, one for each of its nodes, seen as one.

use jiff::Timestamp;
use serde_json::Value;

use super::labels::{NODES_ANNOTATION, RANK_ANNOTATION};
use super::status::{Objects, container_state, is_deleted, is_disrupted};
use crate::scheduler::{Cause, Grant, JobState};

pub(super) struct Pods<'a> {
    /// `Value::Null` if it does not exist.
    job: &'a Value,
    /// By rank.
    pub pods: Vec<&'a Value>,
}

pub(super) fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub(super) fn is_running(pod: &Value) -> bool {
    container_state(pod)["running"].is_object()
}

fn has_ended(pod: &Value) -> bool {
    container_state(pod)["terminated"].is_object() || pod["status"]["phase"] == "Failed"
}

fn annotated_number(object: &Value, key: &str) -> Option<usize> {
    object["metadata"]["annotations"][key]
        .as_str()?
        .parse()
        .ok()
}

impl<'a> Pods<'a> {
    pub fn new(job: &'a Value, pods: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut pods = Vec::from_iter(pods);
        pods.sort_by_key(|pod| annotated_number(pod, RANK_ANNOTATION));
        Self { job, pods }
    }

    /// How many there are to be.
    pub fn wanted(&self) -> usize {
        let mut templates = self
            .pods
            .iter()
            .copied()
            .chain([&self.job["spec"]["template"]]);
        templates
            .find_map(|pod| annotated_number(pod, NODES_ANNOTATION))
            .unwrap_or(1)
    }

    /// The pod that decides how the whole is doing: the one where an end began, else one that waits, else the oldest.
    pub fn deciding(&self) -> &'a Value {
        let pods = self.pods.iter().copied();
        let going = pods.clone().filter(|pod| has_ended(pod) || is_deleted(pod));
        let first_to_go = going.min_by_key(|pod| {
            let exit = &container_state(pod)["terminated"];
            (
                !is_disrupted(pod),
                is_deleted(pod),
                exit["exitCode"] == 0,
                exit["finishedAt"].as_str(),
            )
        });
        let waiting = pods.clone().find(|pod| !is_running(pod));
        let oldest = pods
            .min_by_key(|pod| pod["status"]["startTime"].as_str())
            .filter(|_| self.pods.len() >= self.wanted());
        first_to_go.or(waiting).or(oldest).unwrap_or(&Value::Null)
    }

    fn objects<'b>(&'b self, event: &'b Value) -> Objects<'b> {
        Objects {
            job: self.job,
            pod: self.deciding(),
            event,
        }
    }

    pub fn grant(&self) -> Option<Grant> {
        let of_one = self.objects(&Value::Null).grant()?;
        let nodes = self.wanted() as u32;
        Some(Grant {
            gpus: of_one.gpus.map(|gpus| gpus.saturating_mul(nodes)),
            nodes,
            ..of_one
        })
    }

    pub fn running_names(&self) -> Vec<&'a str> {
        self.pods
            .iter()
            .filter(|pod| is_running(pod))
            .map(|pod| name_of(pod))
            .collect()
    }

    /// `event` is about the deciding pod. `started` is how many pods were ever seen to run, if any were.
    pub fn state(&self, event: &Value, now: Option<Timestamp>, started: Option<usize>) -> JobState {
        let objects = self.objects(event);
        let (wanted, running) = (self.wanted(), self.running_names().len());
        // Kueue evicts a Job by suspending it, which deletes its pods, and may resume it later.
        let is_suspended = self.job["spec"]["suspend"] == true;
        if started.is_some_and(|started| is_suspended || started > wanted)
            && !is_deleted(self.job)
            && !self.job.is_null()
        {
            return JobState::Requeued { ran: None };
        }
        match objects.state(now) {
            state if wanted == 1 => state,
            JobState::Queued { reason, expected } if running > 0 => JobState::Queued {
                reason: format!("{running} of its {wanted} pods run; of the rest, {reason}"),
                expected,
            },
            JobState::Running {
                elapsed, time_left, ..
            } => {
                let node = |pod: &&Value| Some(pod["spec"]["nodeName"].as_str()?.to_owned());
                JobState::Running {
                    nodes: self.pods.iter().filter_map(node).collect(),
                    elapsed,
                    time_left,
                    is_suspended: false,
                }
            }
            JobState::Ended { cause, ran } => {
                // Only the Job remembers the eviction of a pod that has gone.
                let by_job = objects.cause_in_job();
                let are_all_there =
                    self.pods.len() >= wanted && !self.pods.iter().any(|pod| is_deleted(pod));
                let is_settled =
                    by_job.is_some() || are_all_there || self.job.is_null() || is_deleted(self.job);
                if running > 0 || !is_settled {
                    return JobState::Ending;
                }
                let part = started.unwrap_or(wanted).min(wanted) as f64 / wanted as f64;
                JobState::Ended {
                    cause: by_job
                        .filter(|cause| *cause == Cause::Preempted)
                        .unwrap_or(cause),
                    ran: ran.map(|ran| ran.mul_f64(part)),
                }
            }
            state => state,
        }
    }
}
