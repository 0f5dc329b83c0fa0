//! The executor carries out the planner's actions and brings it the results. It decides nothing.

mod actions;
mod agents;
mod changes;
mod follower;
mod job_log;
mod monitor;
mod news;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

use self::changes::Changes;
use self::follower::Follower;
use self::job_log::JobLog;
use self::monitor::Monitor;
use self::news::News;
use super::connections::Connections;
use super::control::{Channel, Urgency};
use super::endpoint_dir::HEARTBEAT;
use super::planner::{Action, Input, Outcome};
use super::publisher::Publisher;
use super::record::Plan;
use super::reservation;
use super::view::{Linked, View, warnings};
use crate::config::Home;
use crate::error::{Error, Kind, Result};
use crate::gateway::Facts;
use crate::gateway::queue::Routes;
use crate::link::tls::Keys;
use crate::os::clock::Reading;
use crate::scheduler::Submitted;
use crate::store::upkeep::ModelUse;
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
    channel: Channel,
    stops: mpsc::UnboundedReceiver<Urgency>,
    sender: mpsc::UnboundedSender<News>,
    news: mpsc::UnboundedReceiver<News>,
    followers: BTreeMap<JobId, Follower>,
    linked: BTreeMap<JobId, Linked>,
    /// The model of each replica that has left the layout, which may still owe answers.
    former_replicas: BTreeMap<(ChainId, ReplicaId), ModelId>,
    changes: Changes,
    job_log: JobLog,
    monitor: Monitor,
    /// The latest fault that is still being retried.
    trouble: Option<Error>,
    /// Time limits that are on their way to a scheduler or an agent.
    limiting: TaskTracker,
    clean_ups: TaskTracker,
    cleaned_up: BTreeSet<JobId>,
    saved_at: Instant,
    last_reading: Reading,
    /// What was last reserved in the store, and the task that did so.
    reserved: Option<Reserved>,
    reserving: Option<JoinHandle<()>>,
}

/// A reservation is sent again when any of this changes.
#[derive(PartialEq)]
struct Reserved {
    uses: Vec<ModelUse>,
    ends_by: Option<Timestamp>,
    is_idle: bool,
}

impl<'a> Executor<'a> {
    pub fn new(
        home: Home,
        keys: Keys,
        publisher: &'a mut Publisher,
        connections: Connections,
        plan: Plan,
        stops: mpsc::UnboundedReceiver<Urgency>,
    ) -> Self {
        publisher.record.plan = Some(plan.clone());
        publisher.folder.save_locator(&publisher.record);
        let (sender, news) = mpsc::unbounded_channel();
        Self {
            home,
            keys,
            channel: publisher.folder.channel(),
            job_log: JobLog::open(publisher.folder.job_log()),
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
            changes: Changes::new(),
            monitor: Monitor::new(),
            trouble: None,
            limiting: TaskTracker::new(),
            clean_ups: TaskTracker::new(),
            saved_at: Instant::now(),
            last_reading: Reading::now(),
            reserved: None,
            reserving: None,
        }
    }

    /// Runs until every job is gone. An error leaves the endpoint detached, with its jobs as they are.
    pub async fn run(mut self) -> Result<Outcome> {
        let outcome = self.follow_plan().await;
        self.changes.abandon();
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
        if let Some(reserving) = self.reserving.take() {
            reserving.await.ok();
        }
        self.job_log.flush().await;
        self.publish().await.ok();
        outcome
    }

    async fn follow_plan(&mut self) -> Result<Outcome> {
        let mut has_news = true;
        loop {
            self.publisher.lease.check()?;
            let traffic = self.publisher.gateway.queue.traffic();
            self.monitor
                .note_work(traffic.demand && !traffic.slots.is_empty());
            let reading = self.read_clock();
            let actions = self.plan.planner.plan(&traffic, reading);
            has_news |= self.take_up_changes();
            has_news |= self.publisher.record.status.changing != self.is_changing();
            if self.monitor.is_due() {
                self.sample();
            }
            self.follow_jobs();
            let mut saved = Ok(());
            if has_news || !actions.is_empty() || self.saved_at.elapsed() > HEARTBEAT {
                saved = self.publish().await;
            }

            if !actions.is_empty() {
                // Saving may have taken any time.
                self.publisher.lease.check()?;
            }
            self.reserve_models();
            for action in actions {
                match (action, &saved) {
                    (Action::Finish(outcome), _) => return Ok(outcome),
                    (Action::GiveUp, _) => return Err(self.unconfirmed()),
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
            self.changes.answer_requests(
                self.plan.planner.may_be_submitting() || !self.limiting.is_empty(),
            );
            has_news = self.wait_for_news(traffic.demand).await;
            self.check_login()?;
        }
    }

    /// Returns at the next tick at the latest, with whether the endpoint's status may have changed.
    async fn wait_for_news(&mut self, has_demand: bool) -> bool {
        let is_quiet = !has_demand && self.publisher.record.status.is_ready();
        let mut has_news = tokio::select! {
            biased;
            stop = self.channel.stop_within(if is_quiet { QUIET_TICK } else { TICK }, &mut self.stops) => {
                stop.is_some_and(|urgency| self.receive(News::Input(Input::Stop { force: urgency == Urgency::Forced })))
            }
            step = self.changes.next_step() => {
                self.take_step(step).await;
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

    /// To try a refused login again could lock the account.
    fn check_login(&mut self) -> Result<()> {
        let Some(error) = self
            .trouble
            .take_if(|error| error.kind() == Kind::LoginRefused)
        else {
            return Ok(());
        };
        let name = &self.publisher.record.desired.name;
        Err(Error::new(&error)
            .because(error.causes().map(ToString::to_string).collect::<String>())
            .with_hint(format!(
                "the job waits for --linger: log in again with `llmjob attach {name}`"
            )))
    }

    fn unconfirmed(&self) -> Error {
        let name = &self.publisher.record.desired.name;
        Error::new("cannot confirm that the jobs are gone")
            .because(
                self.trouble
                    .as_ref()
                    .map(|error| format!("{error:#}"))
                    .unwrap_or_default(),
            )
            .with_hint(format!(
                "run `llmjob stop {name}` again; left alone, they end after --linger"
            ))
    }

    /// The planner must hear of a sleep before anything else. A clock that jumps may have caught up on a sleep.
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
        for warning in warnings::about_input(&input, &self.plan.planner) {
            self.publisher.warn_once(&warning);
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
                        self.trouble = None;
                    }
                    Input::Submitted {
                        outcome: Submitted::Unsent(error),
                        ..
                    } => self.trouble = Some(error.clone()),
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
                self.take_in_report(job, link, report);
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
            News::Trouble(error) => {
                let is_new = self.trouble.as_ref() != Some(&error);
                if is_new {
                    warn!(error = format!("{error:#}"), "this will be tried again");
                }
                self.trouble = Some(error);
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

    fn reserve_models(&mut self) {
        let planner = &self.plan.planner;
        let uses = self.publisher.record.desired.uses();
        let wanted = Reserved {
            uses: uses.clone(),
            ends_by: planner.ends_by(),
            is_idle: planner.state() == State::Idle,
        };
        let has_nothing_to_say = uses.is_empty()
            && self
                .reserved
                .as_ref()
                .is_none_or(|reserved| reserved.uses.is_empty());
        if has_nothing_to_say || planner.is_stopping() || self.reserved.as_ref() == Some(&wanted) {
            return;
        }
        self.reserved = Some(wanted);
        let earlier = self.reserving.take();
        let connections = self.connections.clone();
        let plan = self.plan.clone();
        self.reserving = Some(tokio::spawn(async move {
            if let Some(earlier) = earlier {
                earlier.await.ok();
            }
            reservation::update(&connections, &plan, &uses).await;
        }));
    }

    /// Brings the status up to date but for its state, and returns that with its detail and the routes.
    fn refresh_status(&mut self) -> (State, String, Routes) {
        let replicas = self.replicas();
        let is_changing = self.is_changing();
        let record = &mut self.publisher.record;
        let view = View {
            desired: &record.desired,
            plan: &self.plan,
            linked: &self.linked,
            replicas: &replicas,
        };
        view.fill(&mut record.status);
        let (state, detail) = view.headline(&record.status.url, self.trouble.as_ref());
        record.status.changing = is_changing;
        let gateway = &self.publisher.gateway;
        for (status, model) in record.status.models.iter_mut().zip(gateway.models()) {
            status.counts = gateway.counts(&model);
            let member = self.plan.layout.member(model.id);
            let replica = replicas.iter().find(|replica| replica.model == model.id);
            let wanted = record.desired.models.get(&model.id);
            model.learn(Facts {
                engine: replica.map_or(member.and_then(|member| member.engine), |replica| {
                    replica.engine
                }),
                shape: member.and_then(|member| member.shape.clone()),
                abilities: replica.and_then(|replica| replica.serving.abilities),
                task: replica.and_then(|replica| replica.serving.task),
                is_asked_to_embed: wanted
                    .is_some_and(|wanted| record.desired.options_of(wanted).engine.embeddings),
            });
            status.task = model.task().or(status.task);
        }
        record.status.keys = gateway.keys();

        let planner = &self.plan.planner;
        let lost = planner.lost_models();
        let is_expected = |model: &ModelId| !planner.is_stopping() && !lost.contains_key(model);
        let routes = Routes {
            replicas,
            expected: record
                .desired
                .models
                .keys()
                .copied()
                .filter(is_expected)
                .collect(),
            reason: format!("the endpoint is {state}: {detail}"),
            is_closed: planner.is_stopping(),
        };
        (state, detail, routes)
    }

    /// Brings the live figures up to date. They reach the disk only with the next save.
    fn sample(&mut self) {
        let was_changing = self.publisher.record.status.changing;
        self.refresh_status();
        let Publisher {
            record, gateway, ..
        } = &mut *self.publisher;
        // That a change has taken effect is made known together with the state that it has led to.
        record.status.changing = was_changing;
        let chains: Vec<_> = self.plan.planner.jobs().map(|job| job.chain).collect();
        let mut warnings = self.monitor.sample(&mut record.status, gateway, &chains);

        warnings.extend(warnings::about_end(
            &record.desired.name,
            &self.plan.planner,
        ));
        warnings.extend(warnings::about_budget(
            &record.desired.name,
            &self.plan.planner,
        ));
        warnings.extend(self.publisher.gateway.take_warnings());
        if !self.monitor.is_long_idle() {
            self.publisher.withdraw_warnings(monitor::LONG_IDLE_WARNING);
        }
        for warning in warnings {
            self.publisher.warn_once(&warning);
        }
        self.publisher.show_status();
    }

    /// Tells the gateway where to send requests, and everyone else how things stand.
    async fn publish(&mut self) -> Result<()> {
        let (state, detail, routes) = self.refresh_status();
        self.publisher.gateway.queue.set(routes);
        self.publisher.record.plan = Some(self.plan.clone());
        self.saved_at = Instant::now();
        if state != self.publisher.record.status.state {
            self.job_log.flush().await;
        }
        let saved = self.publisher.announce(state, detail).await;
        if let Err(error) = &saved {
            self.publisher.warn_once(&format!("{error:#}"));
        }
        saved
    }
}
