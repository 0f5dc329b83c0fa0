//! Keeping a link to one job's agent, for as long as the job exists.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::driver::News;
use crate::backend::{Backend, JobRef};
use crate::error::{Context, Result};
use crate::link::messages::Update;
use crate::link::tls::Identity;
use crate::link::{self, Link};
use crate::os::{lock, sockets};

/// Dials come quickly at first, and then ever more rarely.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub(super) struct Follower {
    /// Its id can become known late.
    pub job: Arc<Mutex<JobRef>>,
    _task: AbortOnDropHandle<()>,
}

pub(super) struct Brief {
    pub number: u32,
    pub backend: Arc<dyn Backend>,
    pub identity: Identity,
    pub news: UnboundedSender<News>,
    /// The first line of the job's log that we lack.
    pub next_line: u64,
}

impl Follower {
    pub fn start(job: JobRef, mut brief: Brief) -> Self {
        let job = Arc::new(Mutex::new(job));
        let shared = job.clone();
        let task = tokio::spawn(async move {
            let mut waiting_since = Instant::now();
            loop {
                let job = lock(&shared).clone();
                match brief.connect(&job).await {
                    Ok(None) => {}
                    Ok(Some(link)) => {
                        tracing::info!(job = brief.number, "the link is up");
                        let error = brief.listen(link).await.err().map(|error| format!("{error:#}"));
                        tracing::info!(job = brief.number, error, "the link is down");
                        brief.tell(News::Unlinked(brief.number));
                        waiting_since = Instant::now();
                    }
                    Err(error) => brief.tell(News::Trouble(error)),
                }
                tokio::time::sleep((waiting_since.elapsed() / 20).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
            }
        });
        Self { job, _task: AbortOnDropHandle::new(task) }
    }
}

impl Brief {
    fn tell(&self, news: News) {
        self.news.send(news).ok();
    }

    async fn connect(&self, job: &JobRef) -> Result<Option<Link>> {
        let Some(stream) = self.backend.dial(job).await? else { return Ok(None) };
        Link::open(stream, &self.identity).await.map(Some)
    }

    /// Passes on the agent's updates until the link breaks.
    async fn listen(&mut self, link: Link) -> Result<()> {
        let mut updates = link.watch(self.next_line).await?;
        loop {
            let update = sockets::receive(&mut updates).await.context(link::LOST)?;
            if let Update::Log(number, _) = update {
                self.next_line = number + 1;
            }
            self.tell(News::Update(self.number, link.clone(), update));
        }
    }
}
