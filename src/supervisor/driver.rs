//! The driver carries out the planner's actions and brings it the results. It decides nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::follower::{Brief, Follower};
use super::memory::Memory;
use super::monitor::Monitor;
use super::planner::{Action, Input, Job, Outcome, Pulse, Traffic};
use super::record::{HEARTBEAT, Plan};
use super::status::{Event, State, shown_id};
use super::view::{self, Linked};
use super::{QUIET_TICK, Supervisor, TICK};
use crate::backend::{Backend, JobRef, Submitted};
use crate::error::{Error, Kind, Result};
use crate::gateway::pool::Replica;
use crate::link::Link;
use crate::link::messages::{EngineState, Report, Update};
use crate::os::lock;

/// For the logs of the last jobs to be fetched, and their remains removed.
const SWEEP_PATIENCE: Duration = Duration::from_secs(45);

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
    /// The last line of each job's log that came over its link.
    last_lines: BTreeMap<u32, String>,
    trouble: Option<Error>,
    sender: mpsc::UnboundedSender<News>,
    news: mpsc::UnboundedReceiver<News>,
    sweeps: TaskTracker,
    monitor: Monitor,
    /// The jobs that have been swept up after.
    swept: BTreeSet<u32>,
    saved_at: Instant,
}

impl<'a> Driver<'a> {
    pub fn new(supervisor: &'a mut Supervisor, backend: Arc<dyn Backend>, plan: Plan) -> Self {
        let (sender, news) = mpsc::unbounded_channel();
        let (followers, linked, last_lines) = Default::default();
        let swept = plan.planner.jobs().iter().filter(|job| job.has_ended()).map(|job| job.number).collect();
        Self {
            supervisor,
            backend,
            plan,
            followers,
            linked,
            last_lines,
            trouble: None,
            sender,
            news,
            sweeps: TaskTracker::new(),
            monitor: Monitor::new(),
            swept,
            saved_at: Instant::now(),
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
            if self.monitor.is_due() {
                self.sample();
            }
            let actions = self.plan.planner.plan(&traffic, Timestamp::now());
            self.follow_jobs();
            let saved = match changed || !actions.is_empty() || self.saved_at.elapsed() > HEARTBEAT {
                true => self.publish().await,
                false => Ok(()),
            };
            for action in actions {
                match (action, &saved) {
                    (Action::Finish(outcome), _) => break 'running Ok(outcome),
                    (Action::GiveUp, _) => break 'running Err(self.unconfirmed()),
                    // A job that is not on record could be lost. Everything else is safer done than not.
                    (Action::Submit(number), Err(error)) => {
                        self.absorb(Input::Submitted(number, Submitted::Refused(error.clone())))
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
        self.publish().await.ok();
        outcome
    }

    fn unconfirmed(&self) -> Error {
        let name = &self.supervisor.record.spec.name;
        Error::new("cannot confirm that the jobs are gone")
            .because(self.trouble.as_ref().map(|error| format!("{error:#}")).unwrap_or_default())
            .with_hint(format!("run `llmjob stop {name}` again; left alone, they end after --linger"))
    }

    fn absorb(&mut self, input: Input) {
        self.plan.planner.absorb(input, Timestamp::now());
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
                self.plan.logged.insert(number, line + 1);
                self.head_log(number);
                self.supervisor.folder.log(&text);
                self.last_lines.insert(number, text);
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
            News::Trouble(error) => return self.trouble.replace(error.clone()) != Some(error),
            News::Swept(number, log) => {
                // What came after the link's last line is the agent's farewell, and the scheduler's.
                let unseen = match (self.plan.logged.contains_key(&number), self.last_lines.remove(&number)) {
                    (false, _) => Some(log.as_str()),
                    (true, last) => last.and_then(|last| Some(log.rsplit_once(&last)?.1)),
                };
                if let Some(unseen) = unseen.map(str::trim).filter(|unseen| !unseen.is_empty()) {
                    self.head_log(number);
                    self.supervisor.folder.log(unseen);
                }
                return false;
            }
        }
        true
    }

    /// Says in the log whose lines follow, unless the last ones were the same job's.
    fn head_log(&mut self, number: u32) {
        if self.supervisor.logging.replace(number) != Some(number) {
            let id = self.plan.planner.job(number).and_then(|job| job.id.as_deref()).map_or("?", shown_id);
            self.supervisor.folder.log(&format!("==> job {id} <=="));
        }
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

    fn perform(&mut self, action: Action) {
        let (plan, backend) = (&self.plan, self.backend.clone());
        let job_ref = |number| plan.planner.job(number).map(|job| plan.blueprint.job_ref(job));
        let submission = |number| {
            let (job, Supervisor { record, secrets, .. }) = (plan.planner.job(number)?, &*self.supervisor);
            Some(plan.blueprint.submission(&record.spec, &secrets.link.agent, number, job.lane, job.walltime))
        };
        match action {
            Action::Submit(number) => {
                if let Some(submission) = submission(number) {
                    if number as usize > plan.blueprint.lanes.len() {
                        self.supervisor.tell(Event::Note("submitting the next job".into()));
                    }
                    self.spawn(
                        async move { Ok(Some(Input::Submitted(number, backend.submit(&submission).await))) },
                        None,
                    );
                }
            }
            Action::Forecast(number) => {
                if let Some(submission) = submission(number) {
                    self.spawn(
                        async move { Ok(backend.try_out(&submission).await.ok().flatten().map(Input::Forecast)) },
                        None,
                    );
                }
            }
            Action::Observe(numbers) => {
                let jobs: Vec<JobRef> = numbers.iter().copied().filter_map(job_ref).collect();
                let observe = async move {
                    Ok(Some(Input::Observed(numbers.into_iter().zip(backend.observe(&jobs).await?).collect())))
                };
                self.spawn(observe, Some(Input::Observed(Vec::new())));
            }
            Action::Cancel(number) => {
                if let Some(job) = job_ref(number) {
                    self.spawn(async move { backend.cancel(&job).await.map(|()| None) }, None);
                }
            }
            Action::Shorten(number, time_left) => {
                if let Some(link) = self.linked.get(&number).map(|linked| linked.link.clone()) {
                    self.spawn(async move { link.shorten(time_left).await.map(|()| None) }, None);
                }
            }
            Action::Finish(_) | Action::GiveUp => {}
        }
    }

    /// Does some I/O in the background. If it fails, the planner gets `on_failure` in place of its result.
    fn spawn(&self, work: impl Future<Output = Result<Option<Input>>> + Send + 'static, on_failure: Option<Input>) {
        let news = self.sender.clone();
        tokio::spawn(async move {
            let (input, trouble) = work.await.map_or_else(|error| (on_failure, Some(error)), |input| (input, None));
            input.map(News::Input).into_iter().chain(trouble.map(News::Trouble)).for_each(|one| drop(news.send(one)));
        });
    }
}
