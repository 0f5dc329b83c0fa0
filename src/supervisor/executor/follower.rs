//! Keeping a link to one job's agent, for as long as the job exists.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use super::news::News;
use crate::error::{Kind, Result};
use crate::link::Link;
use crate::os::lock;
use crate::supervisor::planner::Input;
use crate::transport::Transport;
use crate::types::{Identity, JobId, JobRef, Update};

/// Dials come quickly at first, and then ever more rarely.
const MIN_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(3);
/// Where the scheduler is seldom asked, it is a dial that notices a job's start. Until then that only reads a file.
const MAX_PAUSE_BEFORE_START: Duration = Duration::from_secs(1);

pub(super) struct Follower {
    job: Arc<Mutex<JobRef>>,
    _task: AbortOnDropHandle<()>,
}

/// What it takes to watch one agent.
pub(super) struct Watch {
    pub job: JobId,

    pub transport: Arc<dyn Transport>,
    pub minds_queries: bool,
    pub identity: Identity,
    pub news: UnboundedSender<News>,
    /// The first line of the job's log that we lack.
    pub next_line: u64,
}

impl Follower {
    pub fn start(job: JobRef, watch: Watch) -> Self {
        let job = Arc::new(Mutex::new(job));
        let task = tokio::spawn(watch.run(job.clone()));
        Self {
            job,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// A job's id can become known late.
    pub fn update(&self, job: JobRef) {
        *lock(&self.job) = job;
    }
}

/// The link works without this, so a failure is only noted.
async fn widen(link: Link, transport: Arc<dyn Transport>, job: JobRef, identity: Identity) {
    let widened = async {
        match transport.dial(&job).await? {
            Some(stream) => link.widen(stream, &identity).await,
            None => Ok(()),
        }
    };
    if let Err(error) = widened.await {
        info!(
            error = format!("{error:#}"),
            "there is no second connection, so large answers will be slower"
        );
    }
}

impl Watch {
    async fn run(mut self, job: Arc<Mutex<JobRef>>) {
        let mut waiting_since = Instant::now();
        loop {
            let job_ref = lock(&job).clone();
            let mut longest_pause = MAX_PAUSE;
            match self.connect(&job_ref).await {
                Ok(None) if self.minds_queries => longest_pause = MAX_PAUSE_BEFORE_START,
                Ok(None) => {}
                Ok(Some(link)) => {
                    info!(job = %self.job, "the link is up");
                    let widening = widen(
                        link.clone(),
                        self.transport.clone(),
                        job_ref,
                        self.identity.clone(),
                    );
                    let _widening = AbortOnDropHandle::new(tokio::spawn(widening));
                    let error = self
                        .listen(link)
                        .await
                        .err()
                        .map(|error| format!("{error:#}"));
                    info!(job = %self.job, error, "the link is down");
                    self.emit(News::Unlinked(self.job));
                    waiting_since = Instant::now();
                }
                Err(error) => {
                    if error.kind() == Kind::Unreachable {
                        self.emit(News::Input(Input::Unreachable {
                            job: self.job,
                            error: error.clone(),
                        }));
                    }
                    self.emit(News::Fault(error));
                }
            }
            tokio::time::sleep((waiting_since.elapsed() / 20).clamp(MIN_PAUSE, longest_pause))
                .await;
        }
    }

    fn emit(&self, news: News) {
        self.news.send(news).ok();
    }

    async fn connect(&self, job: &JobRef) -> Result<Option<Link>> {
        let Some(stream) = self.transport.dial(job).await? else {
            return Ok(None);
        };
        Link::open(stream, &self.identity).await.map(Some)
    }

    /// Passes on the agent's updates until the link breaks.
    async fn listen(&mut self, link: Link) -> Result<()> {
        let mut updates = link.watch(self.next_line).await?;
        loop {
            let update = updates.next().await?;
            if let Update::Log(number, _) = update {
                self.next_line = number + 1;
            }
            self.emit(News::Update {
                job: self.job,
                link: link.clone(),
                update,
            });
        }
    }
}
