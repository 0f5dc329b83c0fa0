//! The driver carries out the planner's actions and brings it the results. It decides nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span, info, info_span, warn};

use super::follower::{Brief, Follower};
use super::job_log::{Author, JobLog};
use super::memory::Memory;
use super::monitor::Monitor;
use super::planner::{Action, Input, Job, Outcome, Pulse, Traffic};
use super::record::{HEARTBEAT, Plan};
use super::status::{Event, State, shown_id};
use super::view::{self, Linked};
use super::{QUIET_TICK, Supervisor, TICK, reservation};
use crate::backend::{Backend, JobRef, Submission, Submitted};
use crate::error::{Error, Kind, Result};
use crate::gateway::pool::Replica;
use crate::link::Link;
use crate::link::messages::{EngineState, Report, Update};
use crate::os::clock::Reading;
use crate::os::lock;

/// For the logs of the last jobs to be fetched, and their remains removed.
const SWEEP_PATIENCE: Duration = Duration::from_secs(45);

/// The driver runs at least once a second. After a gap this long, it has been asleep.
const SLEEP: Duration = Duration::from_secs(3);

pub(super) enum News {
    Input(Input),
    Update(u32, Link, Update),
    Unlinked(u32),
    /// A query or a dial failed. It will be tried again.
    Trouble(Error),
    /// A job has ended, and this is the end of its output.
    Swept(u32, String),
}

pub(super) struct Driver<'a> {
    supervisor: &'a mut Supervisor,
    backend: Arc<dyn Backend>,
    plan: Plan,
    followers: BTreeMap<u32, Follower>,
    linked: BTreeMap<u32, Linked>,
    job_log: JobLog,
    trouble: Option<Error>,
    sender: mpsc::UnboundedSender<News>,
    news: mpsc::UnboundedReceiver<News>,
    sweeps: TaskTracker,
    monitor: Monitor,
    /// The jobs that have been swept up after.
    swept: BTreeSet<u32>,
    saved_at: Instant,
    last_reading: Reading,
    /// The endpoint's end and whether it was idle when its models were last reserved, and the task that did so.
    reserved_for: Option<(Option<Timestamp>, bool)>,
    reserving: Option<JoinHandle<()>>,
}

impl<'a> Driver<'a> {
    pub fn new(supervisor: &'a mut Supervisor, backend: Arc<dyn Backend>, plan: Plan) -> Self {
        let (sender, news) = mpsc::unbounded_channel();
        let swept = plan.planner.jobs().iter().filter(|job| job.has_ended()).map(|job| job.number).collect();
        Self {
            job_log: JobLog::open(supervisor.folder.job_log()),
            supervisor,
            backend,
            plan,
            followers: BTreeMap::new(),
            linked: BTreeMap::new(),
            trouble: None,
            sender,
            news,
            sweeps: TaskTracker::new(),
            monitor: Monitor::new(),
            swept,
            saved_at: Instant::now(),
            last_reading: Reading::now(),
            reserved_for: None,
            reserving: None,
        }
    }

    /// Runs until every job is gone. An error leaves the endpoint detached, with its jobs as they are.
    pub async fn run(mut self) -> Result<Outcome> {
        let mut changed = true;
        let outcome = 'running: loop {
            let demand = self.supervisor.gateway.pool.demand();
            let traffic = Traffic {
                demand: demand.any,
                waiting: demand.waiting,
                in_flight: demand.in_flight,
                slots: demand.slots,
            };
            self.monitor.note_work(traffic.demand && !traffic.slots.is_empty());
            let reading = self.read_clock();
            let actions = self.plan.planner.plan(&traffic, reading);
            if self.monitor.is_due() {
                self.sample();
            }
            self.follow_jobs();
            let saved = match changed || !actions.is_empty() || self.saved_at.elapsed() > HEARTBEAT {
                true => self.publish().await,
                false => Ok(()),
            };
            self.reserve_models();
            for action in actions {
                match (action, &saved) {
                    (Action::Finish(outcome), _) => break 'running Ok(outcome),
                    (Action::GiveUp, _) => break 'running Err(self.unconfirmed()),
                    // A job that is not on record could be lost. Everything else is safer done than not.
                    (Action::Submit(number), Err(error)) => {
                        self.absorb(Input::Submitted(number, Submitted::Refused(error.clone())));
                    }
                    (action, _) => self.perform(action),
                }
            }
            let is_quiet = !traffic.demand && matches!(self.supervisor.record.status.state, State::Ready | State::Idle);
            changed = tokio::select! {
                biased;
                stop = self.supervisor.stops.within(if is_quiet { QUIET_TICK } else { TICK }) => {
                    stop.is_some_and(|force| self.hear(News::Input(Input::Stop { force })))
                }
                Some(news) = self.news.recv() => self.hear(news),
                () = self.supervisor.gateway.pool.woken.notified(), if is_quiet => false,
            };
            while let Ok(news) = self.news.try_recv() {
                changed |= self.hear(news);
            }
            if let Some(error) = self.trouble.take_if(|error| error.kind() == Kind::LoginRefused) {
                let hint = format!(
                    "the job waits for --linger: log in again with `llmjob attach {}`",
                    self.supervisor.record.spec.name
                );
                break Err(Error::new(error.to_string())
                    .because(error.causes().map(ToString::to_string).collect::<String>())
                    .with_hint(hint));
            }
        };
        self.followers.clear();
        self.linked.clear();
        self.sweeps.close();
        tokio::time::timeout(SWEEP_PATIENCE, self.sweeps.wait()).await.ok();
        while let Ok(news) = self.news.try_recv() {
            if let News::Swept(..) = news {
                self.hear(news);
            }
        }
        if let Some(reserving) = self.reserving.take() {
            reserving.await.ok();
        }
        self.job_log.flush().await;
        self.publish().await.ok();
        outcome
    }

    /// The planner must hear of a sleep before anything else. A clock that jumps may be one that has caught up on a sleep.
    fn read_clock(&mut self) -> Reading {
        let reading = Reading::now();
        let earlier = std::mem::replace(&mut self.last_reading, reading);
        let passed = reading.since(&earlier);
        let on_the_wall = reading.wall.duration_since(earlier.wall);
        if passed.max(on_the_wall.unsigned_abs()) >= SLEEP {
            info!(?passed, ?on_the_wall, reason = "llmjob has slept, or the clock was set", "checking the jobs");
            self.plan.planner.absorb(Input::Woke, reading);
        }
        reading
    }

    fn reserve_models(&mut self) {
        let terms = (self.plan.planner.ends_by(), self.plan.planner.state() == State::Idle);
        if self.reserved_for.replace(terms) == Some(terms) || self.plan.planner.is_stopping() {
            return;
        }
        let Some(request) = reservation::Request::of(&self.supervisor.record) else { return };
        let (earlier, backend) = (self.reserving.take(), self.backend.clone());
        self.reserving = Some(tokio::spawn(async move {
            if let Some(earlier) = earlier {
                earlier.await.ok();
            }
            request.send(&*backend).await;
        }));
    }

    fn unconfirmed(&self) -> Error {
        let name = &self.supervisor.record.spec.name;
        Error::new("cannot confirm that the jobs are gone")
            .because(self.trouble.as_ref().map(|error| format!("{error:#}")).unwrap_or_default())
            .with_hint(format!("run `llmjob stop {name}` again; left alone, they end after --linger"))
    }

    fn absorb(&mut self, input: Input) {
        for warning in view::warnings_about(&input, &self.plan.planner) {
            self.supervisor.warn_once(&warning);
        }
        let reading = self.read_clock();
        self.plan.planner.absorb(input, reading);
    }

    /// Returns whether the news may have changed the endpoint's status.
    fn hear(&mut self, news: News) -> bool {
        match news {
            News::Input(input) => {
                self.trouble.take_if(|_| {
                    matches!(&input, Input::Observed(sightings) if !sightings.is_empty())
                        && self.linked.len() == self.followers.len()
                });
                if let Input::Submitted(_, Submitted::Unsent(error)) = &input {
                    self.trouble = Some(error.clone());
                }
                self.absorb(input);
            }
            News::Update(number, link, Update::Report(report)) => self.reported(number, link, report),
            News::Update(number, _, Update::Log(line, text)) => {
                let expected = self.plan.logged.insert(number, line + 1).unwrap_or(0);
                self.job_log.add_line(author(&self.plan, number), line.saturating_sub(expected), text);
                return false;
            }
            News::Update(number, _, Update::Usage(usage)) => {
                self.linked.entry(number).and_modify(|linked| linked.usage = Some(usage));
                return false;
            }
            News::Unlinked(number) => {
                self.linked.remove(&number);
                self.absorb(Input::LinkLost(number));
            }
            News::Trouble(error) => {
                let is_new = self.trouble.as_ref() != Some(&error);
                if is_new {
                    warn!(error = format!("{error:#}"), "this will be tried again");
                }
                self.trouble = Some(error);
                return is_new;
            }
            News::Swept(number, output) => {
                self.job_log.add_rest(author(&self.plan, number), self.plan.logged.contains_key(&number), &output);
                return false;
            }
        }
        true
    }

    fn reported(&mut self, number: u32, link: Link, report: Report) {
        let Some(job) = self.plan.planner.job(number).filter(|job| !job.has_ended()) else { return };
        let Supervisor { record, home, .. } = &*self.supervisor;
        let (orders, gpu) = (&self.plan.blueprint.lanes[job.lane].work.engines, report.gpus.first());
        let replica = |(position, state): (usize, &EngineState)| {
            let EngineState::Ready(serving) = state else { return None };
            let model = record
                .spec
                .models
                .iter()
                .position(|model| Some(model) == orders.get(position).map(|order| &order.model))?;
            Some(Arc::new(Replica {
                id: (number, position),
                model,
                link: link.clone(),
                serving: serving.clone(),
                gpu: gpu.map(|gpu| gpu.name.clone()),
            }))
        };
        let replicas: Vec<_> = report.engines.iter().enumerate().filter_map(replica).collect();
        if let Some(gpu) = gpu.filter(|_| !self.linked.contains_key(&number)) {
            let key = self.plan.blueprint.gpu_key.clone();
            Memory::update(home, &record.spec.target, |memory| drop(memory.gpus.insert(key, gpu.clone()))).ok();
        }
        replicas
            .iter()
            .flat_map(|replica| &replica.serving.warnings)
            .for_each(|warning| self.supervisor.warn_once(warning));
        let (ready, Report { node, elapsed, time_left, ending, .. }) =
            (replicas.len() == report.engines.len(), report.clone());
        self.absorb(Input::Reported(number, Pulse { node, ready, elapsed, time_left, ending }));
        let usage = self.linked.remove(&number).and_then(|earlier| earlier.usage);
        self.linked.insert(number, Linked { link, report, replicas, usage });
        self.trouble = None;
    }

    /// Follows each job that may have an agent, and sweeps up after each that has ended.
    fn follow_jobs(&mut self) {
        let open = self.plan.planner.jobs().iter().filter(|job| job.was_sent());
        for job in open.filter(|job| !self.swept.contains(&job.number)).collect::<Vec<_>>() {
            let (number, job_ref) = (job.number, self.plan.blueprint.job_ref(job));
            let (backend, news) = (self.backend.clone(), self.sender.clone());
            if job.has_ended() {
                self.swept.insert(number);
                self.followers.remove(&number);
                self.linked.remove(&number);
                self.sweeps.spawn(async move {
                    news.send(News::Swept(number, backend.sweep(&job_ref).await.unwrap_or_default())).ok()
                });
            } else if let Some(follower) = self.followers.get(&number) {
                *lock(&follower.job) = job_ref;
            } else {
                let (identity, next_line) = (
                    self.supervisor.secrets.link.supervisor.clone(),
                    self.plan.logged.get(&number).copied().unwrap_or(0),
                );
                self.followers
                    .insert(number, Follower::start(job_ref, Brief { number, backend, identity, news, next_line }));
            }
        }
    }

    /// The replicas that take requests. When the endpoint stops, those that were already queued may still be served.
    fn replicas(&self) -> Vec<Arc<Replica>> {
        let planner = &self.plan.planner;
        let takes_requests = |job: &Job| job.last_word.is_none() && (job.is_kept() || planner.is_stopping());
        let linked = self.linked.iter().filter(|(number, _)| planner.job(**number).is_some_and(takes_requests));
        linked.flat_map(|(_, linked)| linked.replicas.clone()).collect()
    }

    fn refresh_status(&mut self, replicas: &[Arc<Replica>]) {
        let Supervisor { record, gateway, .. } = &mut *self.supervisor;
        view::fill(&mut record.status, &self.plan, &self.linked, replicas);
        record.status.models.iter_mut().enumerate().for_each(|(index, model)| model.counts = gateway.counts(index));
    }

    /// Brings the live figures up to date. They reach the disk only with the next save.
    fn sample(&mut self) {
        self.refresh_status(&self.replicas());
        let (supervisor, lanes) =
            (&mut *self.supervisor, self.plan.planner.jobs().iter().map(|job| job.lane).collect::<Vec<_>>());
        let warnings = self.monitor.sample(&mut supervisor.record.status, &supervisor.gateway, &lanes);
        warnings
            .into_iter()
            .chain(view::walltime_warning(&self.plan))
            .for_each(|warning| supervisor.warn_once(&warning));
        supervisor.status.send_replace(supervisor.record.status.clone());
    }

    /// Tells the gateway where to send requests, and everyone else how things stand.
    async fn publish(&mut self) -> Result<()> {
        let replicas = self.replicas();
        self.refresh_status(&replicas);
        let (planner, supervisor) = (&self.plan.planner, &mut *self.supervisor);
        let (state, detail) =
            view::headline(&self.plan, &self.linked, &replicas, self.trouble.as_ref(), &supervisor.record);
        supervisor.gateway.pool.set(replicas, format!("the endpoint is {state}: {detail}"), planner.is_stopping());
        supervisor.record.plan = Some(self.plan.clone());
        self.saved_at = Instant::now();
        let saved = supervisor.announce(state, detail).await;
        if let Err(error) = &saved {
            supervisor.warn_once(&format!("{error:#}"));
        }
        saved
    }

    fn job_ref(&self, number: u32) -> Option<JobRef> {
        self.plan.planner.job(number).map(|job| self.plan.blueprint.job_ref(job))
    }

    fn submission(&self, number: u32) -> Option<Submission> {
        let job = self.plan.planner.job(number)?;
        let Supervisor { record, secrets, .. } = &*self.supervisor;
        Some(self.plan.blueprint.submission(&record.spec, &secrets.link.agent, number, job.lane, job.walltime))
    }

    /// Starts an action in the background. Its result comes back as news.
    fn perform(&mut self, action: Action) {
        let backend = self.backend.clone();
        let span = |number: u32| info_span!("job", number);
        match action {
            Action::Submit(number) => {
                let Some(submission) = self.submission(number) else { return };
                let is_first_try = self.plan.planner.job(number).is_some_and(|job| job.unsent_since.is_none());
                if is_first_try && number as usize > self.plan.blueprint.lanes.len() {
                    self.supervisor.tell(Event::Note("submitting the next job".into()));
                }
                self.spawn(span(number), async move {
                    Ok(Some(Input::Submitted(number, backend.submit(&submission).await)))
                });
            }
            Action::Forecast(number) => {
                let Some(submission) = self.submission(number) else { return };
                let forecast =
                    async move { Ok(backend.try_out(&submission).await.ok().flatten().map(Input::Forecast)) };
                self.spawn(info_span!("forecast"), forecast);
            }
            Action::Observe(numbers) => {
                let jobs: Vec<_> = numbers.iter().filter_map(|number| self.job_ref(*number)).collect();
                let news = self.sender.clone();
                self.spawn(Span::none(), async move {
                    // The planner waits for an answer, even an empty one.
                    let unanswered = |_: &Error| drop(news.send(News::Input(Input::Observed(Vec::new()))));
                    let sightings = backend.observe(&jobs).await.inspect_err(unanswered)?;
                    Ok(Some(Input::Observed(numbers.into_iter().zip(sightings).collect())))
                });
            }
            Action::Cancel(number) => {
                let Some(job) = self.job_ref(number) else { return };
                self.spawn(span(number), async move { backend.cancel(&job).await.map(|()| None) });
            }
            Action::Limit { job: number, walltime } => {
                let Some(job) = self.job_ref(number) else { return };
                self.spawn(span(number), async move { backend.limit(&job, walltime).await.map(|()| None) });
            }
            Action::Shorten { job: number, time_left } => {
                let Some(link) = self.linked.get(&number).map(|linked| linked.link.clone()) else { return };
                self.spawn(span(number), async move { link.shorten(time_left).await.map(|()| None) });
            }
            Action::Finish(_) | Action::GiveUp => {}
        }
    }

    fn spawn(&self, span: Span, work: impl Future<Output = Result<Option<Input>>> + Send + 'static) {
        let news = self.sender.clone();
        tokio::spawn(async move {
            match work.instrument(span).await {
                Ok(Some(input)) => drop(news.send(News::Input(input))),
                Ok(None) => {}
                Err(error) => drop(news.send(News::Trouble(error))),
            }
        });
    }
}

fn author(plan: &Plan, number: u32) -> Author<'_> {
    Author { number, id: plan.planner.job(number).and_then(|job| job.id.as_deref()).map_or("?", shown_id) }
}
