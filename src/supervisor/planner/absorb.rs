//! Taking in what has been observed. Nothing is concluded from silence: only an answer can end a job.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::job::RunningReplicas;
use super::{
    AgentContact, AgentReport, FORCED_TIMEOUT, Input, Job, Outcome, Phase, Planner, STOP_TIMEOUT,
    after, since,
};
use crate::error::Error;
use crate::os::clock::Reading;
use crate::scheduler::{Cause, JobState, Observation, Submitted};
use crate::types::JobId;
use crate::types::status::EndReason;
use crate::types::units::Span;

/// A submission with no clear answer may still make a job. It is looked for as long as `sbatch` may run, or for a
/// shorter time once it has been withdrawn; and in either case by this many queries.
const SETTLING: Duration = Duration::from_secs(200);
const SETTLING_WITHDRAWN: Duration = Duration::from_secs(30);
const SETTLING_QUERIES: u32 = 5;
/// After that it is still watched for, so that it can be cancelled if it turns up.
const LATEST_ARRIVAL: Duration = Duration::from_secs(1800);
/// Schedulers remember a job that ended by itself for longer than this. One that vanishes sooner was deleted; one that
/// has not been seen for longer may have come and gone.
const REMEMBERED_FOR: Duration = Duration::from_secs(240);
/// A report may have lain in a buffer. It proves only that its job ran this long ago.
const REPORT_DELAY: Duration = Duration::from_secs(5);
/// A job that ran, and for this long has been neither linked nor anything but queued, was put back in the queue.
const BACK_IN_QUEUE: Duration = Duration::from_secs(15);
/// A submission is tried again soon at first, and then ever more rarely.
const MIN_RETRY: Duration = Duration::from_secs(2);
const MAX_RETRY: Duration = Duration::from_secs(60);

impl Planner {
    pub fn absorb(&mut self, input: Input, reading: Reading) {
        let now = self.clock.advance(reading);
        match input {
            Input::Submitted { job, outcome } => self.submitted(job, outcome, now),
            Input::Observed(observations) => self.observed(observations, now),
            Input::Reported { job, report } => self.reported(job, report, now),
            Input::LimitRefused(id) => {
                self.jobs
                    .entry(id)
                    .and_modify(|job| job.is_limit_refused = true);
            }
            Input::LinkLost(job) => {
                if let Some(Phase::Running { contact, .. }) =
                    self.jobs.get_mut(&job).map(|job| &mut job.phase)
                {
                    *contact = AgentContact::Lost;
                    self.changed_at = now;
                }
            }
            Input::RepairFailed { models, error } => self.repair_failed(models, error, now),
            // A job that has been reached before may be reached again.
            Input::Unreachable { job, error } => {
                if self.job(job).and_then(Job::contact) == Some(AgentContact::Awaited) {
                    self.stuck(job, error, now);
                }
            }
            Input::LoginRefused(error) => self.refused_login = Some(error),
            Input::Forecast(start) => self.forecast = since(reading.wall, start),
            Input::Woke => self.woke(now),
            Input::Finish => self.begin_stop(
                Outcome::orderly(EndReason::Finished, "its batch is finished"),
                now,
            ),
            Input::Stop { force } => {
                self.begin_stop(Outcome::orderly(EndReason::Stopped, "it was stopped"), now);
                if force && let Some(stop) = &mut self.stop {
                    stop.give_up_at = stop.give_up_at.min(after(now, FORCED_TIMEOUT));
                    self.release(|_| true, Duration::ZERO, "the stop was forced", now);
                }
            }
        }
    }

    /// Anything may have happened meanwhile, and whatever was on its way to us is old news.
    pub(super) fn woke(&mut self, now: Timestamp) {
        self.query_is_stale = self.is_polling;
        self.check_jobs(now);
        if let Some(stop) = &mut self.stop {
            stop.give_up_at = stop.give_up_at.max(after(now, STOP_TIMEOUT));
        }
    }

    fn submitted(&mut self, id: JobId, outcome: Submitted, now: Timestamp) {
        let has_served = self.has_served();
        let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.has_ended()) else {
            return;
        };
        self.changed_at = now;
        // The agent can report before a slow `sbatch` returns.
        let is_waiting = job.phase == Phase::Submitting;
        match outcome {
            Submitted::Accepted { id: scheduler_id } => {
                info!(job = %id, id = scheduler_id, "the scheduler has the job");
                job.scheduler_id = Some(scheduler_id);
                job.seen_at = now;
                if is_waiting {
                    job.phase = Phase::Queued {
                        reason: "submitted".into(),
                        expected: None,
                    };
                }
            }
            _ if !is_waiting => {}
            Submitted::Unknown(error) => {
                info!(job = %id, reason = format!("{error:#}"), "looking for a job that may have been submitted");
                job.phase = Phase::Unconfirmed {
                    error,
                    since: now,
                    misses: 0,
                };
            }
            Submitted::Refused(error) if !has_served => {
                self.end(id, Cause::Lost(error), Some(Duration::ZERO), now);
            }
            // Such a request was good before, so a refusal now is a passing one: a drained partition, or a limit.
            Submitted::Refused(error) | Submitted::Unsent(error) => {
                let failing_for = since(*job.unsent_since.get_or_insert(now), now);
                let pause = (failing_for / 4).clamp(MIN_RETRY, MAX_RETRY);
                info!(job = %id, reason = format!("{error:#}"), ?pause, "the submission will be tried again");
                job.last_refusal = Some(error.clone());
                job.phase = Phase::Unsent {
                    error,
                    retry_at: after(now, pause),
                };
            }
        }
    }

    fn observed(&mut self, observations: BTreeMap<JobId, Observation>, now: Timestamp) {
        let asked_at = if self.is_polling { self.polled_at } else { now };
        self.is_polling = false;
        if std::mem::take(&mut self.query_is_stale) {
            return;
        }
        for (id, observation) in observations {
            let Some(job) = self.jobs.get_mut(&id) else {
                continue;
            };
            if !job.has_ended() {
                job.scheduler_id = observation.id.or(job.scheduler_id.take());
                job.confirmed_at = job.confirmed_at.max(asked_at);
                if let Some(grant) = observation.grant {
                    self.count_grant(id, grant, now);
                }
                self.apply_state(id, observation.state, asked_at, now);
            } else if job.watched_until.is_some() && observation.state.is_live() {
                info!(job = %id, "a job that was withdrawn has turned up after all");
                job.scheduler_id = observation.id;
                job.phase = Phase::Queued {
                    reason: "withdrawn".into(),
                    expected: None,
                };
                self.changed_at = now;
            }
        }
    }

    fn apply_state(&mut self, id: JobId, state: JobState, asked_at: Timestamp, now: Timestamp) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        match state {
            // An agent that still talks to us is alive, whatever the scheduler has forgotten.
            JobState::Absent
            | JobState::Ended {
                cause: Cause::Unknown,
                ..
            } if job.is_linked() => {}
            // The job has turned up since the question was asked.
            JobState::Absent if job.seen_at > asked_at => {}
            JobState::Absent => self.absent(id, now),
            JobState::Ended { cause, ran } => self.end(id, cause, ran, now),
            JobState::Ending => {
                job.phase = Phase::Ending;
                job.seen_at = now;
            }
            JobState::Requeued { ran } => self.requeued(id, ran, now),
            JobState::Stuck(error) => self.stuck(id, error, now),
            // The answer may be older than the link's news.
            JobState::Queued { .. } if job.started_at.is_some() => {
                if !job.is_linked() && since(job.seen_at, asked_at) >= BACK_IN_QUEUE {
                    self.requeued(id, None, now);
                }
            }
            JobState::Queued { reason, expected } => self.queued(id, reason, expected, now),
            JobState::Running {
                nodes,
                elapsed,
                time_left,
                is_suspended,
            } => {
                job.nodes = nodes;
                job.is_suspended = is_suspended;
                self.started(id, elapsed.unwrap_or_default(), now);
                if let Some(Phase::Running { due_at, .. }) =
                    self.jobs.get_mut(&id).map(|job| &mut job.phase)
                {
                    *due_at = time_left.map(|left| after(now, left));
                }
            }
        }
    }

    fn absent(&mut self, id: JobId, now: Timestamp) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        let was_seen_lately = since(job.seen_at, now) < REMEMBERED_FOR;
        let Phase::Unconfirmed {
            error,
            since: doubted_at,
            misses,
        } = &mut job.phase
        else {
            let cause = if was_seen_lately {
                Cause::Cancelled
            } else {
                Cause::Unknown
            };
            return self.end(id, cause, None, now);
        };
        if was_seen_lately {
            job.seen_at = now;
        }
        *misses += 1;
        let settling = if job.release.is_some() {
            SETTLING_WITHDRAWN
        } else {
            SETTLING
        };
        if *misses < SETTLING_QUERIES || since(*doubted_at, now) < settling {
            return;
        }
        let cause = if was_seen_lately {
            Cause::Lost(error.clone())
        } else {
            Cause::Unknown
        };
        match job.release {
            // It is withdrawn first, and then looked for again.
            None => {
                *misses = 0;
                self.never_arrived(id, cause, now);
            }
            Some(release) if release.cancelled_at.is_some() => {
                job.watched_until = Some(after(now, LATEST_ARRIVAL));
                self.end(id, cause, was_seen_lately.then_some(Duration::ZERO), now);
            }
            Some(_) => {}
        }
    }

    fn queued(&mut self, id: JobId, reason: String, expected: Option<Timestamp>, now: Timestamp) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        job.seen_at = now;
        job.phase = Phase::Queued {
            reason: reason.clone(),
            expected,
        };
        if let Some(limit) = self.policy.queue_timeout
            && since(job.submitted_at, now) >= limit
        {
            let error = Error::new(format!("the job did not start within {}", Span(limit)))
                .because(reason)
                .with_hint("raise --queue-timeout, or ask for less; see `llmjob gpus`");
            self.give_up(id, Outcome::bad(EndReason::Failed, error), now);
        }
    }

    fn reported(&mut self, id: JobId, report: AgentReport, now: Timestamp) {
        self.started(id, report.elapsed, now);
        self.note_replicas(id, report.replicas);
        let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.has_ended()) else {
            return;
        };
        job.confirmed_at = job
            .confirmed_at
            .max(now.checked_sub(REPORT_DELAY).unwrap_or(now));
        job.running = Some(RunningReplicas {
            generation: report.generation,
            is_draining: report.is_draining,
        });
        // A pod's own host name is not its node's.
        if job.nodes.is_empty() {
            job.nodes.push(report.node);
        }
        if let Phase::Running {
            contact, ends_at, ..
        } = &mut job.phase
        {
            *contact = if report.is_ready {
                AgentContact::Ready
            } else {
                AgentContact::Loading
            };
            // Each report moves the end by the link's delay, which is not news.
            let reported = report.time_left.map(|left| after(now, left));
            if ends_at
                .zip(reported)
                .is_none_or(|(a, b)| a.duration_since(b).unsigned_abs() > Duration::from_secs(1))
            {
                *ends_at = reported;
            }
        }
        if job.ending != report.ending {
            info!(job = %id, reason = report.ending.as_ref().map(ToString::to_string), "the agent is ending");
            job.ending = report.ending;
            self.changed_at = now;
        }
        if report.is_ready && job.ready_at.is_none() {
            job.ready_at = Some(now);
            info!(job = %id, loading = ?job.load_time().unwrap_or_default(), "the job is ready");
            let chain = self.chains.entry(job.chain).or_default();
            chain.failures = 0;
            chain.setbacks = 0;
            self.ends_by = self
                .ends_by
                .or(self.policy.keep_for.map(|length| after(now, length)));
            self.active_at = now;
        }
    }

    fn started(&mut self, id: JobId, elapsed: Duration, now: Timestamp) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.has_ended()) else {
            return;
        };
        job.seen_at = now;
        if job.started_at.is_some() || job.phase == Phase::Ending {
            return;
        }
        let start = now
            .checked_sub(elapsed)
            .unwrap_or(now)
            .max(job.submitted_at);
        let ends_at = job.walltime.map(|walltime| after(start, walltime));
        job.started_at = Some(start);
        // What it really waited says more than a forecast from before.
        self.forecast = Duration::ZERO;
        job.phase = Phase::Running {
            contact: AgentContact::Awaited,
            ends_at,
            due_at: None,
        };
        info!(job = %id, queued = ?job.queue_wait().unwrap_or_default(), "the job has started");
        if self.policy.keep_for.is_none() {
            // The endpoint lasts as long as its first job was meant to.
            let length = if job.cut_by_budget {
                self.policy.walltime
            } else {
                job.walltime
            };
            self.ends_by = self.ends_by.or(length.map(|length| after(start, length)));
        }
        self.changed_at = now;
    }
}
