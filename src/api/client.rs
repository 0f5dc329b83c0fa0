//! The way to this user's endpoints, whichever process supervises them.

use std::fmt;
use std::sync::Arc;

use crate::config::Home;
use crate::control::{Control, Machines, ThisMachine};
use crate::error::Result;
use crate::types::status::Event;

/// Starts, lists, inspects, changes, waits for and stops this user's endpoints, whichever process supervises them.
///
/// ```no_run
/// # async fn example() -> llmjob::Result<()> {
/// use llmjob::{Changes, Client};
///
/// let client = Client::new()?;
/// client.set("llama3", Changes::new().replicas(3)).await?;
/// let status = client.wait("llama3", None).await?;
/// println!("{} replicas answer at {}", status.models[0].replicas, status.url);
/// client.stop("llama3").await
/// # }
/// ```
#[derive(Clone)]
pub struct Client {
    pub(super) machines: Machines,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("home", self.home())
            .finish_non_exhaustive()
    }
}

impl Client {
    /// Uses the same configuration and state as the `llmjob` command.
    ///
    /// # Errors
    ///
    /// If there is no home folder.
    pub fn new() -> Result<Self> {
        Ok(Self::in_home(Home::find()?))
    }

    pub(super) fn in_home(home: Home) -> Self {
        Self {
            machines: Machines::new(ThisMachine::new(home)),
        }
    }

    /// Receives the progress, the choices and the warnings of this client's own calls.
    #[must_use]
    pub fn on_event(mut self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.machines.here.listener = Arc::new(listener);
        self
    }

    /// Answers ssh's questions, as [`Spec::on_prompt`](crate::Spec::on_prompt) does.
    #[must_use]
    pub fn on_prompt(
        mut self,
        answer: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.machines.here.prompter.answer = Some(Arc::new(answer));
        self
    }

    /// Shows what ssh says that needs no answer, such as a request to touch a key.
    #[must_use]
    pub fn on_notice(mut self, show: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.machines.here.prompter.show = Some(Arc::new(show));
        self
    }

    pub(super) fn emit(&self, event: Event) {
        self.machines.here.emit(event);
    }

    pub(super) fn home(&self) -> &Home {
        &self.machines.here.home
    }

    pub(super) fn control(&self, name: &str) -> Result<Control> {
        self.machines.control(name)
    }
}
