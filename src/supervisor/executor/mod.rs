//! The executor carries out the planner's actions and brings it the results. It decides nothing.

mod actions;
mod agents;
mod changes;
mod follower;
mod job_log;
mod monitor;
mod news;
mod publishing;
mod requests;
mod reserver;
mod revisions;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

use self::agents::Linked;
use self::changes::Motive;
use self::follower::Follower;
use self::job_log::JobLog;
use self::monitor::Monitor;
use self::news::News;
use self::publishing::Published;
use self::requests::Requests;
use self::reserver::Reserver;
use self::revisions::Revisions;
use super::plan::Plan;
use super::planner::{Action, GiveUp, Input, Outcome};
use super::publisher::Publisher;
use super::status::warnings;
use super::stop_requests::StopRequests;
use crate::config::Home;
use crate::error::{Error, Kind, Result};
use crate::link::tls::Keys;
use crate::os::clock::Reading;
use crate::registry::{Condition, Connections, HEARTBEAT};
use crate::scheduler::Submitted;
use crate::types::status::State;
use crate::types::{ChainId, JobId, ModelId, ReplicaId, Update};

/// How often the planner is asked when nothing happens.
const TICK: Duration = Duration::from_millis(250);
/// The same while the endpoint waits for requests. A job's report of its use comes sooner, so no timer need fire.
const QUIET_TICK: Duration = Duration::from_millis(1100);
/// For the logs of the last jobs to be fetched, and their remains removed.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(45);
/// The executor runs about once a second. After a gap this long, it has been asleep.
const SLEEP: Duration = Duration::from_secs(3);

pub(super) struct Executor<'a> {
    home: Home,
    keys: Keys,
    publisher: &'a mut Publisher,
    connections: Connections,
    plan: Plan,
    stops: &'a mut StopRequests,
    sender: mpsc::UnboundedSender<News>,
    news: mpsc::UnboundedReceiver<News>,
    followers: BTreeMap<JobId, Follower>,
    linked: BTreeMap<JobId, Linked>,
    /// The model of each replica that has left the layout, which may still owe answers.
    former_replicas: BTreeMap<(ChainId, ReplicaId), ModelId>,
    requests: Requests,
    revisions: Revisions,
    change_under_way: Option<Motive>,
    job_log: JobLog,
    monitor: Monitor,
    /// The latest fault that is still being retried.
    fault: Option<Error>,
    /// Time limits that are on their way to a scheduler or an agent.
    limiting: TaskTracker,
    clean_ups: TaskTracker,
    cleaned_up: BTreeSet<JobId>,
    published: Published,
    last_reading: Reading,
    reserver: Reserver,
}

impl<'a> Executor<'a> {
    pub fn new(
        home: Home,
        keys: Keys,
        publisher: &'a mut Publisher,
        connections: Connections,
        plan: Plan,
        stops: &'a mut StopRequests,
    ) -> Self {
        publisher.record.plan = Some(plan.to_saved());
        publisher.dir.save_locator(&publisher.record);
        let (sender, news) = mpsc::unbounded_channel();
        Self {
            revisions: Revisions::new(home.clone(), connections.clone(), keys.agent.clone()),
            home,
            keys,
            requests: Requests::new(publisher.dir.mailbox()),
            job_log: JobLog::open(publisher.dir.job_log()),
            cleaned_up: plan
                .planner
                .jobs()
                .filter(|job| job.has_ended())
                .map(|job| job.id)
                .collect(),
            publisher,
            connections,
            plan,
            stops,
            sender,
            news,
            followers: BTreeMap::new(),
            linked: BTreeMap::new(),
            former_replicas: BTreeMap::new(),
            change_under_way: None,
            monitor: Monitor::new(),
            fault: None,
            limiting: TaskTracker::new(),
            clean_ups: TaskTracker::new(),
            published: Published {
                state: State::Queued,
                is_changing: false,
                at: Instant::now(),
            },
            last_reading: Reading::now(),
            reserver: Reserver::default(),
        }
    }

    /// Runs until every job is gone. An error leaves the endpoint detached, with its jobs as they are.
    pub async fn run(mut self) -> Result<Outcome> {
        let outcome = self.follow_plan().await;
        self.abandon_changes();
        self.followers.clear();
        self.linked.clear();
        self.clean_ups.close();
        tokio::time::timeout(CLEAN_UP_TIMEOUT, self.clean_ups.wait())
            .await
            .ok();
        while let Ok(news) = self.news.try_recv() {
            if matches!(news, News::CleanedUp { .. }) {
                self.receive(news);
            }
        }
        self.reserver.flush().await;
        self.job_log.flush().await;
        self.publish().await.ok();
        outcome
    }

    async fn follow_plan(&mut self) -> Result<Outcome> {
        let mut has_news = true;
        loop {
            self.publisher.lease.check()?;
            let traffic = self.traffic();
            self.monitor
                .note_work(traffic.demand && !traffic.slots.is_empty());
            let reading = self.read_clock();
            let actions = self.plan.planner.plan(&traffic, reading);
            has_news |= self.take_up_changes();
            has_news |=
                self.published.is_changing != self.plan.planner.is_unsettled(&self.placements());
            if self.monitor.is_due() {
                self.sample();
            }
            self.follow_jobs();
            let mut saved = Ok(());
            if has_news || !actions.is_empty() || self.published.at.elapsed() > HEARTBEAT {
                saved = self.publish().await;
            }

            if !actions.is_empty() {
                // Saving may have taken any time.
                self.publisher.lease.check()?;
            }
            self.reserver.update(
                &self.connections,
                &self.plan,
                self.publisher.record.desired.uses(),
            );
            for action in actions {
                match (action, &saved) {
                    (Action::Finish(outcome), _) => return Ok(outcome),
                    (Action::GiveUp(reason), _) => return Err(self.explain(reason)),
                    // A job that is not on record could be lost. Everything else is safer done than not.
                    (Action::Submit(job), Err(error)) => {
                        self.absorb(Input::Submitted {
                            job,
                            outcome: Submitted::Refused(error.clone()),
                        });
                    }
                    (action, _) => self.perform(action),
                }
            }
            self.announce_end();
            self.requests.answer_accepted(
                self.plan.planner.may_be_submitting() || !self.limiting.is_empty(),
            );
            has_news = self.wait_for_news(traffic.demand).await;
        }
    }

    /// Returns at the next tick at the latest, with whether the endpoint's status may have changed.
    async fn wait_for_news(&mut self, has_demand: bool) -> bool {
        let is_quiet = !has_demand
            && !self.published.is_changing
            && matches!(self.published.state, State::Ready | State::Idle);
        let mut has_news = tokio::select! {
            biased;
            stop = self.stops.next_within(if is_quiet { QUIET_TICK } else { TICK }) => {
                stop.is_some_and(|urgency| self.receive(News::Input(urgency.into())))
            }
            finished = self.revisions.next_finished() => {
                self.take_finished(finished).await;
                true
            }
            Some(news) = self.news.recv() => self.receive(news),
            () = self.publisher.gateway.queue.woken.notified(), if is_quiet => false,
        };
        while let Ok(news) = self.news.try_recv() {
            has_news |= self.receive(news);
        }
        has_news
    }

    fn explain(&self, reason: GiveUp) -> Error {
        let name = &self.publisher.record.desired.name;
        match reason {
            GiveUp::LoginRefused(error) => error.rehinted(format!(
                "the job waits for --linger: log in again with `llmjob attach {name}`"
            )),
            GiveUp::StopUnconfirmed => Error::new("cannot confirm that the jobs are gone")
                .because(
                    self.fault
                        .as_ref()
                        .map(|error| format!("{error:#}"))
                        .unwrap_or_default(),
                )
                .with_hint(format!(
                    "run `llmjob stop {name}` again; left alone, they end after --linger"
                )),
        }
    }

    fn note_fault(&mut self, error: Error) {
        if error.kind() == Kind::LoginRefused {
            self.absorb(Input::LoginRefused(error.clone()));
        }
        self.fault = Some(error);
    }

    /// The planner must learn of a sleep before anything else. A clock that jumps may have caught up on a sleep.
    fn read_clock(&mut self) -> Reading {
        let reading = Reading::now();
        let earlier = std::mem::replace(&mut self.last_reading, reading);
        let passed = reading.since(&earlier);
        let on_the_wall = reading.wall.duration_since(earlier.wall);
        if passed.max(on_the_wall.unsigned_abs()) >= SLEEP {
            info!(
                ?passed,
                ?on_the_wall,
                reason = "llmjob has slept, or the clock was set",
                "checking the jobs"
            );
            self.plan.planner.absorb(Input::Woke, reading);
        }
        reading
    }

    fn absorb(&mut self, input: Input) {
        for warning in warnings::about_grants(&input, &self.plan.planner) {
            self.publisher.warn_once(&warning);
        }
        let is_latest_job_running = self
            .plan
            .planner
            .jobs()
            .next_back()
            .is_some_and(|job| job.started_at.is_some());
        match warnings::about_next_job(&input, &self.plan.planner) {
            Some(warning) => self.publisher.raise(Condition::NoNextJob, warning),
            None if is_latest_job_running => self.publisher.clear(Condition::NoNextJob),
            None => {}
        }
        let reading = self.read_clock();
        self.plan.planner.absorb(input, reading);
    }

    /// Returns whether the news may have changed the endpoint's status.
    fn receive(&mut self, news: News) -> bool {
        match news {
            News::Input(input) => {
                let is_all_linked = self.linked.len() == self.followers.len();
                match &input {
                    Input::Observed(observations) if !observations.is_empty() && is_all_linked => {
                        self.fault = None;
                    }
                    Input::Submitted {
                        outcome: Submitted::Unsent(error),
                        ..
                    } => self.note_fault(error.clone()),
                    _ => {}
                }
                self.absorb(input);
                true
            }
            News::Update {
                job,
                link,
                update: Update::Report(report),
            } => {
                self.apply_report(job, link, report);
                true
            }
            News::Update {
                job,
                update: Update::Log(line, text),
                ..
            } => {
                let expected = self.plan.logged.insert(job, line + 1).unwrap_or(0);
                if let Some(job) = self.plan.planner.job(job) {
                    self.job_log
                        .add_line(job, line.saturating_sub(expected), text);
                }
                false
            }
            News::Update {
                job,
                update: Update::Usage(usage),
                ..
            } => {
                self.linked
                    .entry(job)
                    .and_modify(|linked| linked.usage = Some(usage));
                false
            }
            News::Unlinked(job) => {
                self.linked.remove(&job);
                self.absorb(Input::LinkLost(job));
                true
            }
            News::LimitRefused { job, error } => {
                self.publisher.warn_once(&format!(
                    "the scheduler has not lowered a job's time limit to the budget's: {error:#}"
                ));
                self.absorb(Input::LimitRefused(job));
                true
            }
            News::Fault(error) => {
                let is_new = self.fault.as_ref() != Some(&error);
                if is_new {
                    warn!(error = format!("{error:#}"), "this will be tried again");
                }
                self.note_fault(error);
                is_new
            }
            News::CleanedUp { job, output } => {
                if let Some(job) = self.plan.planner.job(job) {
                    self.job_log
                        .add_rest(job, self.plan.logged.contains_key(&job.id), &output);
                }
                false
            }
        }
    }
}
