//! A job with no engine, which shows that a target works from submission to release.

use std::time::Duration;

use crate::error::{Context, Error, Hint, Result};
use crate::link::Link;
use crate::link::tls::Keys;
use crate::os::signals::Terminations;
use crate::registry::{layout, release};
use crate::scheduler::{Cause, Connection, JobState, Offer, PoolOptions, Submission, Submitted};
use crate::types::units::{GIB, Gpus, Size};
use crate::types::{Identity, JobRef, Orders, Report, Resources, Update};

const LENGTH: Duration = Duration::from_secs(60);
const MIN_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct Trial<'a> {
    connection: &'a Connection,
    pub submission: Submission,
    /// The one that can link to it.
    identity: Identity,
}

impl<'a> Trial<'a> {
    /// It asks for `gpus`, unless the options say otherwise.
    pub fn new(
        connection: &'a Connection,
        options: &PoolOptions,
        offer: &Offer,
        gpus: u32,
    ) -> Result<Self> {
        let keys = Keys::generate()?;
        let resources = Resources {
            gpus: options.resources.gpus.clone().unwrap_or(Gpus {
                kind: None,
                count: gpus,
            }),
            cpus: Some(1),
            mem: Some(Size(GIB)),
            ..Resources::default()
        };
        let submission = Submission {
            name: format!("{}-1", layout::new_stem("doctor")?),
            partition: offer.partition.clone(),
            form: offer.form.clone(),
            resources,
            time_min: None,
            image: options.engine.image.clone(),
            queue_timeout: offer.queue_timeout,
            orders: Orders::for_trial(keys.agent, connection.features.listen, LENGTH),
        };
        Ok(Self {
            connection,
            submission,
            identity: keys.supervisor,
        })
    }

    /// Returns the agent's first report. The job is released whatever happens.
    pub async fn run(&self, timeout: Duration) -> Result<Report> {
        let scheduler = &*self.connection.scheduler;
        let mut signals = Terminations::listen()?;
        let id = match scheduler.submit(&self.submission).await {
            Submitted::Accepted { id } => Some(id),
            Submitted::Refused(error) | Submitted::Unsent(error) => return Err(error),
            Submitted::Unknown(_) => None,
        };
        let job = JobRef {
            name: self.submission.name.clone(),
            id,
        };
        let report = tokio::select! {
            report = tokio::time::timeout(timeout, self.wait_for_report(&job)) => {
                report.context("the job did not start in time").hint("try when `llmjob gpus` shows some free").flatten()
            }
            _ = signals.next() => Err(Error::new("interrupted").with_hint("run it again when you can wait for a job")),
        };
        release::release(scheduler, &[job], Duration::ZERO).await?;
        report
    }

    async fn wait_for_report(&self, job: &JobRef) -> Result<Report> {
        let mut pause = MIN_PAUSE;
        loop {
            let fault = match self.first_report(job).await {
                Ok(Some(report)) => return Ok(report),
                outcome => outcome.err(),
            };
            let mut observations = self
                .connection
                .scheduler
                .observe(std::slice::from_ref(job))
                .await
                .unwrap_or_default();
            match observations.pop().map(|observation| observation.state) {
                Some(
                    JobState::Stuck(error)
                    | JobState::Ended {
                        cause: Cause::Failed(error) | Cause::Lost(error),
                        ..
                    },
                ) => {
                    return Err(error);
                }
                Some(JobState::Ended { .. }) => {
                    let cause = fault.unwrap_or(Error::new("its address never appeared"));
                    let hint = "nodes must share a home with the login node, and allow TCP or `srun --overlap` from it";
                    return Err(cause
                        .during("the job ended without being reached")
                        .with_hint(hint));
                }
                _ => tokio::time::sleep(pause).await,
            }
            pause = (pause * 3 / 2).min(MAX_PAUSE);
        }
    }

    /// `None` while the agent has not started.
    async fn first_report(&self, job: &JobRef) -> Result<Option<Report>> {
        let Some(stream) = self.connection.transport.dial(job).await? else {
            return Ok(None);
        };
        let link = Link::open(stream, &self.identity).await?;
        let mut updates = link.watch(u64::MAX).await?;
        loop {
            if let Update::Report(report) = updates.next().await? {
                return Ok(Some(report));
            }
        }
    }
}
