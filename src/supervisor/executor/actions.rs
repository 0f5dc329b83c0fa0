//! Starting each of the planner's actions in the background. Its result comes back as news.

use std::sync::Arc;

use tracing::{Instrument, Span, info_span};

use super::Executor;
use super::news::News;
use crate::error::{Error, Result};
use crate::scheduler::{Scheduler, Submission, Submitted};
use crate::supervisor::planner::{Action, Input};
use crate::types::status::Event;
use crate::types::{JobId, JobRef};

impl Executor<'_> {
    pub(super) fn perform(&mut self, action: Action) {
        match action {
            Action::Submit(job) => self.submit(job),
            Action::Forecast(job) => self.forecast(job),
            Action::Observe(jobs) => self.observe(&jobs),
            Action::Cancel(job) => {
                if let Some((scheduler, job_ref)) = self.at_scheduler(job) {
                    self.command(job, async move { scheduler.cancel(&job_ref).await });
                }
            }
            Action::Limit { job, walltime } => {
                if let Some((scheduler, job_ref)) = self.at_scheduler(job) {
                    let limit = async move {
                        let refusal = scheduler.limit(&job_ref, walltime).await.err();
                        Vec::from_iter(refusal.map(|error| News::LimitRefused { job, error }))
                    };
                    self.spawn(job_span(job), self.limiting.track_future(limit));
                }
            }
            Action::Shorten { job, time_left } => {
                if let Some(link) = self.linked.get(&job).map(|linked| linked.link.clone()) {
                    self.command(job, async move { link.shorten(time_left).await });
                }
            }
            Action::Assign(job) => self.assign(job),
            Action::Finish(_) | Action::GiveUp(_) => {}
        }
    }

    pub(super) fn at_scheduler(&self, job: JobId) -> Option<(Arc<dyn Scheduler>, JobRef)> {
        let address = self.plan.address_of(self.plan.planner.job(job)?);
        Some((
            self.connections.to(address.pool).ok()?.scheduler.clone(),
            address.job,
        ))
    }

    fn submission(&self, job: JobId) -> Option<Submission> {
        let desired = &self.publisher.record.desired;
        self.plan
            .submission(desired, &self.keys.agent, self.plan.planner.job(job)?)
    }

    fn submit(&mut self, id: JobId) {
        let (Some(job), Some(submission)) = (self.plan.planner.job(id), self.submission(id)) else {
            let outcome = Submitted::Unsent(Error::new("the job is no longer wanted"));
            return self.absorb(Input::Submitted { job: id, outcome });
        };
        let is_successor = self
            .plan
            .planner
            .jobs()
            .any(|other| other.chain == job.chain && other.id < id);
        if is_successor && job.unsent_since.is_none() {
            self.publisher
                .emit(Event::Note("submitting the next job".into()));
        }
        let (connections, pool) = (self.connections.clone(), job.pool);
        self.spawn(job_span(id), async move {
            let outcome = match connections.reach(pool).await {
                Ok(connection) => connection.scheduler.submit(&submission).await,
                Err(error) => Submitted::Unsent(error),
            };
            vec![News::Input(Input::Submitted { job: id, outcome })]
        });
    }

    fn forecast(&self, job: JobId) {
        let (Some((scheduler, _)), Some(submission)) =
            (self.at_scheduler(job), self.submission(job))
        else {
            return;
        };
        self.spawn(info_span!("forecast"), async move {
            match scheduler.try_out(&submission).await {
                Ok(Some(start)) => vec![News::Input(Input::Forecast(start))],
                _ => Vec::new(),
            }
        });
    }

    fn observe(&self, jobs: &[JobId]) {
        let jobs = jobs.iter().filter_map(|job| self.plan.planner.job(*job));
        let addresses: Vec<_> = jobs.map(|job| self.plan.address_of(job)).collect();
        let connections = self.connections.clone();
        self.spawn(Span::none(), async move {
            // The planner waits for an answer, even an empty one.
            let (observations, fault) = connections.observe(&addresses).await;
            let mut news = vec![News::Input(Input::Observed(observations))];
            news.extend(fault.map(News::Fault));
            news
        });
    }

    fn assign(&self, job: JobId) {
        let layout = &self.plan.layout;
        let template = self
            .plan
            .planner
            .job(job)
            .and_then(|job| layout.chains.get(&job.chain));
        let (Some(template), Some(linked)) = (template, self.linked.get(&job)) else {
            return;
        };
        let replicas = layout.replica_set(&self.publisher.record.desired, template);
        let link = linked.link.clone();
        self.command(job, async move { link.assign(&replicas).await });
    }

    /// For work whose effect a later query or report shows.
    fn command(&self, job: JobId, work: impl Future<Output = Result<()>> + Send + 'static) {
        self.spawn(job_span(job), async move {
            work.await.err().map(News::Fault).into_iter().collect()
        });
    }

    fn spawn(&self, span: Span, work: impl Future<Output = Vec<News>> + Send + 'static) {
        let sender = self.sender.clone();
        tokio::spawn(async move {
            for news in work.instrument(span).await {
                sender.send(news).ok();
            }
        });
    }
}

fn job_span(job: JobId) -> Span {
    info_span!("job", number = job.0)
}
