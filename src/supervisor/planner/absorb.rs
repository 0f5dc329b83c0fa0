//! Taking in what has been observed. Nothing is concluded from silence: only an answer can end a job.

use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::{Contact, FORCED_PATIENCE, Input, Outcome, Phase, Planner, Pulse, STOP_PATIENCE, after, since};
use crate::backend::{Cause, Seen, Sighting, Submitted};
use crate::error::Error;
use crate::os::clock::Reading;
use crate::spec::units::Span;
use crate::supervisor::status::EndReason;

/// A submission with no clear answer may still make a job. It is looked for as long as `sbatch` may run, or for a
/// shorter time once it has been withdrawn; and in either case by this many queries.
const SETTLING: Duration = Duration::from_secs(200);
const SETTLING_WITHDRAWN: Duration = Duration::from_secs(30);
const SETTLING_QUERIES: u32 = 5;
/// After that it is still watched for, so that it can be cancelled if it turns up.
const LATEST_ARRIVAL: Duration = Duration::from_secs(1800);
/// Schedulers remember a job that ended by itself for longer than this. One that vanishes sooner was deleted; one that
/// has not been seen for longer may have come and gone.
const MEMORY: Duration = Duration::from_secs(240);
/// A report may have lain in a buffer. It proves only that its job ran this long ago.
const REPORT_DELAY: Duration = Duration::from_secs(5);
/// A job that ran, and for this long has been neither linked nor anything but queued, was put back in the queue.
const BACK_IN_QUEUE: Duration = Duration::from_secs(15);
/// A submission is tried again soon at first, and then ever more rarely.
const SHORTEST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

impl Planner {
    pub fn absorb(&mut self, input: Input, reading: Reading) {
        let now = self.clock.advance(reading);
        match input {
            Input::Submitted(number, outcome) => {
                if let Some(at) = self.position_of_live(number) {
                    self.submitted(at, outcome, now);
                }
            }
            Input::Observed(sightings) => self.observed(sightings, now),
            Input::Reported(number, pulse) => {
                if let Some(at) = self.position_of_live(number) {
                    self.reported(at, pulse, now);
                }
            }
            Input::LinkLost(number) => {
                if let Some(at) = self.position_of_live(number)
                    && let Phase::Running { contact, .. } = &mut self.jobs[at].phase
                {
                    *contact = Contact::Lost;
                    self.changed_at = now;
                }
            }
            Input::Forecast(start) => self.forecast = since(reading.wall, start),
            Input::Woke => self.woke(now),
            Input::Stop { force } => {
                self.begin_stop(Outcome::orderly(EndReason::Stopped, "it was stopped"), now);
                if force && let Some(stop) = &mut self.stop {
                    stop.give_up_at = stop.give_up_at.min(after(now, FORCED_PATIENCE));
                    self.release(|_| true, Duration::ZERO, "the stop was forced", now);
                }
            }
        }
    }

    fn position_of_live(&self, number: u32) -> Option<usize> {
        self.job(number).filter(|job| !job.has_ended()).map(|_| number as usize - 1)
    }

    /// Anything may have happened meanwhile, and whatever was on its way to us is old news.
    pub(super) fn woke(&mut self, now: Timestamp) {
        self.query_is_stale = self.polling;
        self.check_jobs(now);
        if let Some(stop) = &mut self.stop {
            stop.give_up_at = stop.give_up_at.max(after(now, STOP_PATIENCE));
        }
    }

    fn submitted(&mut self, at: usize, outcome: Submitted, now: Timestamp) {
        self.changed_at = now;
        let has_served = self.has_served();
        let job = &mut self.jobs[at];
        // The agent can be heard from before a slow `sbatch` returns.
        let is_waiting = job.phase == Phase::Submitting;
        match outcome {
            Submitted::Accepted { id } => {
                info!(job = job.number, id, "the scheduler has the job");
                job.id = Some(id);
                job.seen_at = now;
                if is_waiting {
                    job.phase = Phase::Queued { reason: "submitted".into(), expected: None };
                }
            }
            _ if !is_waiting => {}
            Submitted::Unknown(error) => {
                info!(
                    job = job.number,
                    reason = format!("{error:#}"),
                    "looking for a job that may have been submitted"
                );
                job.phase = Phase::Unconfirmed { error, since: now, misses: 0 };
            }
            Submitted::Refused(error) if !has_served => self.end(at, Cause::Lost(error), Some(Duration::ZERO), now),
            // The same request was good before, so a refusal now is a passing one: a drained partition, or a limit.
            Submitted::Refused(error) | Submitted::Unsent(error) => {
                let failing_for = since(*job.unsent_since.get_or_insert(now), now);
                let pause = (failing_for / 4).clamp(SHORTEST_RETRY, LONGEST_RETRY);
                info!(job = job.number, reason = format!("{error:#}"), ?pause, "the submission will be tried again");
                job.phase = Phase::Unsent { error, retry_at: after(now, pause) };
            }
        }
    }

    fn observed(&mut self, sightings: Vec<(u32, Sighting)>, now: Timestamp) {
        let asked_at = if self.polling { self.polled_at } else { now };
        self.polling = false;
        if std::mem::take(&mut self.query_is_stale) {
            return;
        }
        for (number, sighting) in sightings {
            let Some(job) = self.job(number) else { continue };
            let at = number as usize - 1;
            if !job.has_ended() {
                self.sighted(at, sighting, asked_at, now);
            } else if job.watched_until.is_some() && sighting.seen.is_live() {
                info!(job = number, "a job that was withdrawn has turned up after all");
                let job = &mut self.jobs[at];
                job.id = sighting.id;
                job.phase = Phase::Queued { reason: "withdrawn".into(), expected: None };
                self.changed_at = now;
            }
        }
    }

    fn sighted(&mut self, at: usize, Sighting { id, seen, grant }: Sighting, asked_at: Timestamp, now: Timestamp) {
        let job = &mut self.jobs[at];
        job.id = id.or(job.id.take());
        job.confirmed_at = job.confirmed_at.max(asked_at);
        if let Some(grant) = grant {
            self.count_grant(at, grant, now);
        }
        let job = &mut self.jobs[at];
        match seen {
            // An agent that still talks to us is alive, whatever the scheduler has forgotten.
            Seen::Absent | Seen::Ended { cause: Cause::Unknown, .. } if job.is_linked() => {}
            // The job has turned up since the question was asked.
            Seen::Absent if job.seen_at > asked_at => {}
            Seen::Absent => self.absent(at, now),
            Seen::Ended { cause, ran } => self.end(at, cause, ran, now),
            Seen::Ending => {
                job.phase = Phase::Ending;
                job.seen_at = now;
            }
            Seen::Requeued { ran } => self.requeued(at, ran, now),
            Seen::Stuck(error) => self.stuck(at, error, now),
            // The answer may be older than the link's news.
            Seen::Queued { .. } if job.started_at.is_some() => {
                if !job.is_linked() && since(job.seen_at, asked_at) >= BACK_IN_QUEUE {
                    self.requeued(at, None, now);
                }
            }
            Seen::Queued { reason, expected } => self.queued(at, reason, expected, now),
            Seen::Running { node, elapsed, time_left } => {
                job.node = Some(node);
                self.started(at, elapsed.unwrap_or_default(), now);
                if let Phase::Running { due_at, .. } = &mut self.jobs[at].phase {
                    *due_at = time_left.map(|left| after(now, left));
                }
            }
        }
    }

    fn absent(&mut self, at: usize, now: Timestamp) {
        let job = &mut self.jobs[at];
        let was_seen_lately = since(job.seen_at, now) < MEMORY;
        let Phase::Unconfirmed { error, since: doubted_at, misses } = &mut job.phase else {
            let cause = if was_seen_lately { Cause::Cancelled } else { Cause::Unknown };
            return self.end(at, cause, None, now);
        };
        if was_seen_lately {
            job.seen_at = now;
        }
        *misses += 1;
        let settling = if job.release.is_some() { SETTLING_WITHDRAWN } else { SETTLING };
        if *misses < SETTLING_QUERIES || since(*doubted_at, now) < settling {
            return;
        }
        let cause = if was_seen_lately { Cause::Lost(error.clone()) } else { Cause::Unknown };
        match job.release {
            // It is withdrawn first, and then looked for again.
            None => {
                *misses = 0;
                self.never_arrived(at, cause, now);
            }
            Some(release) if release.cancelled_at.is_some() => {
                job.watched_until = Some(after(now, LATEST_ARRIVAL));
                self.end(at, cause, was_seen_lately.then_some(Duration::ZERO), now);
            }
            Some(_) => {}
        }
    }

    fn queued(&mut self, at: usize, reason: String, expected: Option<Timestamp>, now: Timestamp) {
        let job = &mut self.jobs[at];
        job.seen_at = now;
        job.phase = Phase::Queued { reason: reason.clone(), expected };
        if let Some(limit) = self.policy.queue_timeout
            && since(job.submitted_at, now) >= limit
        {
            let error = Error::new(format!("the job did not start within {}", Span(limit)))
                .because(reason)
                .with_hint("raise --queue-timeout, or ask for less; see `llmjob gpus`");
            self.give_up(at, Outcome::bad(EndReason::Failed, error), now);
        }
    }

    fn reported(&mut self, at: usize, pulse: Pulse, now: Timestamp) {
        self.started(at, pulse.elapsed, now);
        let job = &mut self.jobs[at];
        job.confirmed_at = job.confirmed_at.max(now.checked_sub(REPORT_DELAY).unwrap_or(now));
        // A pod's own host name is not its node's.
        job.node.get_or_insert(pulse.node);
        if let Phase::Running { contact, ends_at, .. } = &mut job.phase {
            *contact = if pulse.ready { Contact::Ready } else { Contact::Loading };
            // Each report moves the end by the link's delay, which is not news.
            let reported = pulse.time_left.map(|left| after(now, left));
            if ends_at.zip(reported).is_none_or(|(a, b)| a.duration_since(b).unsigned_abs() > Duration::from_secs(1)) {
                *ends_at = reported;
            }
        }
        if job.last_word != pulse.ending {
            info!(job = job.number, reason = pulse.ending.as_ref().map(ToString::to_string), "the agent is ending");
            job.last_word = pulse.ending;
            self.changed_at = now;
        }
        if pulse.ready && job.ready_at.is_none() {
            job.ready_at = Some(now);
            info!(job = job.number, loading = ?job.load_time().unwrap_or_default(), "the job is ready");
            let lane = &mut self.lanes[job.lane];
            lane.failures = 0;
            lane.setbacks = 0;
            self.ends_by = self.ends_by.or(self.policy.keep_for.map(|length| after(now, length)));
            self.active_at = now;
        }
    }

    fn started(&mut self, at: usize, elapsed: Duration, now: Timestamp) {
        let job = &mut self.jobs[at];
        job.seen_at = now;
        if job.started_at.is_some() || job.phase == Phase::Ending {
            return;
        }
        let start = now.checked_sub(elapsed).unwrap_or(now).max(job.submitted_at);
        let ends_at = job.walltime.map(|walltime| after(start, walltime));
        job.started_at = Some(start);
        job.phase = Phase::Running { contact: Contact::Awaited, ends_at, due_at: None };
        info!(job = job.number, queued = ?job.queue_wait().unwrap_or_default(), "the job has started");
        if self.policy.keep_for.is_none() {
            self.ends_by = self.ends_by.or(self.policy.walltime.map(|walltime| after(start, walltime)));
        }
        self.changed_at = now;
    }
}
