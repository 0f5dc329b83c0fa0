//! A running endpoint, as the program that supervises it holds it.

use futures_util::Stream;

use super::changes::Changes;
use super::client::Client;
use crate::config::Home;
use crate::control::{Credentials, ThisMachine};
use crate::error::Result;
use crate::supervisor::{Assignment, Handle};
use crate::types::status::{EndReason, Event, Status};

/// One localhost URL, and the jobs that serve it.
///
/// Its supervisor and gateway run on a thread of their own, so a busy or blocked runtime does not hold them up.
/// The `llmjob` command sees it like any other endpoint.
///
/// End it with [`shutdown`](Self::shutdown). Dropping it also cancels its jobs, but blocks for up to 15 seconds and
/// cannot report a failure.
pub struct Endpoint {
    home: Home,
    pub(super) handle: Handle,
}

impl Endpoint {
    pub(super) async fn launch(here: ThisMachine, assignment: Assignment) -> Result<Self> {
        Ok(Self {
            handle: Handle::launch(here.home.clone(), assignment, here.prompter).await?,
            home: here.home,
        })
    }

    /// The base URL for OpenAI clients, such as `http://127.0.0.1:11434/v1`.
    pub fn url(&self) -> &str {
        &self.handle.url
    }

    /// The key that other users need. On loopback, the owner needs none.
    pub fn api_key(&self) -> &str {
        &self.handle.api_key
    }

    /// How things stand now.
    pub fn status(&self) -> Status {
        self.handle.status()
    }

    /// What happens to the endpoint, until it ends. The first stream starts from the beginning, and later ones from
    /// now. A listener that falls a thousand events behind skips some.
    pub fn events(&self) -> impl Stream<Item = Event> + Send + Unpin + 'static {
        self.handle.events()
    }

    /// Waits until every model has a replica that serves, or the endpoint is idle and would get one on demand. After a
    /// [change](Self::set), it waits for that to have taken effect.
    ///
    /// # Errors
    ///
    /// If the endpoint ends first.
    pub async fn ready(&self) -> Result<()> {
        if self.handle.becomes_ready().await {
            return Ok(());
        }
        self.wait().await?;
        Err(self.status().ended_before("it was ready"))
    }

    /// Changes the endpoint, as [`Client::set`] does.
    ///
    /// # Errors
    ///
    /// If the change cannot be met, which leaves everything as it was.
    pub async fn set(&self, changes: Changes) -> Result<()> {
        Client::in_home(self.home.clone())
            .set(&self.status().name, changes)
            .await?;
        Ok(())
    }

    /// For an endpoint whose models [take turns](crate::Spec::taking_turns): serves the one of this name in place of
    /// the last, and waits for it to be ready. Returns `false` if it cannot be loaded, which a warning has then explained.
    ///
    /// # Errors
    ///
    /// If the endpoint ends first.
    pub async fn serve_next(&self, model: &str) -> Result<bool> {
        self.handle.pass_turn_to(model).await?;
        if self.handle.comes_to_serve(model).await {
            return Ok(true);
        }
        if self.status().models.iter().all(|known| known.name != model) {
            return Ok(false);
        }
        self.wait().await?;
        Err(self.status().ended_before(&format!("{model} was ready")))
    }

    /// Waits for the endpoint to end, by when its jobs are gone.
    ///
    /// # Errors
    ///
    /// If it failed, was preempted or was abandoned; or if its jobs cannot be confirmed gone.
    pub async fn wait(&self) -> Result<EndReason> {
        self.handle.wait().await
    }

    /// Refuses new requests, finishes those in flight, cancels every job, and confirms that they are gone.
    ///
    /// # Errors
    ///
    /// As for [`wait`](Self::wait).
    pub async fn shutdown(self) -> Result<EndReason> {
        self.stop();
        self.wait().await
    }

    /// Begins what [`shutdown`](Self::shutdown) does, and returns at once.
    pub fn stop(&self) {
        self.handle.stop();
    }

    /// As [`stop`](Self::stop), without waiting for the requests in flight.
    pub fn force_stop(&self) {
        self.handle.force_stop();
    }

    pub(super) fn credentials(&self) -> Credentials {
        Credentials {
            api_key: self.handle.api_key.clone(),
            trust: self.handle.trust.clone(),
        }
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Endpoint")
            .field("url", &self.handle.url)
            .finish_non_exhaustive()
    }
}
