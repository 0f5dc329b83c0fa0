//! The way to this user's endpoints, whichever process supervises them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::changes::Changes;
use super::detach::{self, Until};
use super::endpoint::Endpoint;
use super::spec::Spec;
use super::{inspection, program};
use crate::config::Home;
use crate::error::{Context, Error, Result};
use crate::supervisor::{Assignment, Folder, Record, changing, detached};
use crate::transport::Prompter;
use crate::types::status::{Change, Event, State, Status};
use crate::types::units::{Port, Span};

const CHECK_EVERY: Duration = Duration::from_millis(200);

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
    pub(super) home: Home,
    pub(super) prompter: Prompter,
    listener: Arc<dyn Fn(Event) + Send + Sync>,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("home", &self.home)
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
        crate::link::tls::install_provider();
        Self {
            home,
            prompter: Prompter::default(),
            listener: Arc::new(drop),
        }
    }

    /// Hears of the progress, the choices and the warnings of this client's own calls.
    #[must_use]
    pub fn on_event(self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self {
            listener: Arc::new(listener),
            ..self
        }
    }

    /// Answers ssh's questions, as [`Spec::on_prompt`] does.
    #[must_use]
    pub fn on_prompt(
        mut self,
        answer: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.prompter.answer = Some(Arc::new(answer));
        self
    }

    /// Shows what ssh says that needs no answer, such as a request to touch a key.
    #[must_use]
    pub fn on_notice(mut self, show: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.prompter.show = Some(Arc::new(show));
        self
    }

    pub(super) fn tell(&self, event: Event) {
        (self.listener)(event);
    }

    pub(super) fn folder(&self, name: &str) -> Result<Folder> {
        Folder::named(&self.home, name)
    }

    /// A spec's own way of asking comes first.
    fn prompter_for(&self, spec: &Spec) -> Prompter {
        Prompter {
            answer: spec
                .prompter
                .answer
                .clone()
                .or(self.prompter.answer.clone()),
            show: self.prompter.show.clone(),
        }
    }

    /// Starts an endpoint that this process supervises, as [`Endpoint::start`] does.
    ///
    /// # Errors
    ///
    /// As for [`Endpoint::start`].
    pub async fn start(&self, spec: &Spec) -> Result<Endpoint> {
        Endpoint::launch(
            self.home.clone(),
            spec.resolve(&self.home)?.into(),
            self.prompter_for(spec),
        )
        .await
    }

    /// Starts an endpoint in a process of its own, which outlives this one, and returns its URL.
    ///
    /// While this runs, TERM, INT and HUP stop the new endpoint instead of this process, and afterwards they are
    /// ignored unless the program listens for them.
    ///
    /// # Errors
    ///
    /// If the endpoint cannot be started, or ends first.
    pub async fn start_detached(&self, spec: &Spec, until: Until) -> Result<String> {
        detach::start(
            self,
            spec.resolve(&self.home)?.into(),
            &self.prompter_for(spec),
            until,
        )
        .await
    }

    /// Adopts an endpoint that has lost its supervisor, on the port that it had unless another is given.
    ///
    /// # Errors
    ///
    /// As for [`Endpoint::attach`].
    pub async fn attach(&self, name: &str, port: Option<Port>) -> Result<Endpoint> {
        Endpoint::launch(
            self.home.clone(),
            Assignment::Attach {
                name: name.into(),
                port,
            },
            self.prompter.clone(),
        )
        .await
    }

    /// As [`attach`](Self::attach), in a process of its own as with [`start_detached`](Self::start_detached).
    ///
    /// # Errors
    ///
    /// If the endpoint cannot be adopted, or ends first.
    pub async fn attach_detached(
        &self,
        name: &str,
        port: Option<Port>,
        until: Until,
    ) -> Result<String> {
        detach::start(
            self,
            Assignment::Attach {
                name: name.into(),
                port,
            },
            &self.prompter,
            until,
        )
        .await
    }

    /// As [`Spec::dry_run`], with the reasons as this client's events.
    ///
    /// # Errors
    ///
    /// As for [`Spec::dry_run`].
    pub async fn dry_run(&self, spec: &Spec) -> Result<String> {
        spec.dry_run_in(&self.home, &self.prompter_for(spec), |event| {
            self.tell(event);
        })
        .await
    }

    /// The endpoint that this spec asks for, if it has a supervisor already.
    ///
    /// # Errors
    ///
    /// If the spec is wrong.
    pub fn find_running(&self, spec: &Spec) -> Result<Option<Status>> {
        let desired = spec.resolve(&self.home)?.desired;
        let record = Folder::of(&self.home, &desired.name)?.read()?;
        Ok(record
            .filter(|record| record.is_supervised() && record.is_meant_by(&desired))
            .map(|record| record.status))
    }

    /// The name of the endpoint that is meant when none is named: the only one that runs, else the last to have ended.
    ///
    /// # Errors
    ///
    /// If there is none, or several run.
    pub fn default_name(&self) -> Result<String> {
        Ok(Folder::obvious(&self.home)?.name())
    }

    /// The endpoints that have not ended, oldest first. One whose state cannot be read gets a warning instead.
    pub async fn list(&self) -> Vec<Status> {
        let mut statuses = self.statuses(Folder::all(&self.home)).await;
        statuses.retain(|status| status.state != State::Ended);
        statuses
    }

    /// As [`list`](Self::list), with those that have ended.
    pub async fn list_all(&self) -> Vec<Status> {
        let mut endpoints = Folder::archived(&self.home);
        endpoints.extend(Folder::all(&self.home));
        self.statuses(endpoints).await
    }

    async fn statuses(&self, endpoints: Vec<(Folder, Record)>) -> Vec<Status> {
        let refreshing = endpoints
            .into_iter()
            .map(|(folder, record)| async move { detached::refresh(&folder, record).await.status });
        let statuses = futures_util::future::join_all(refreshing).await;
        for (folder, error) in Folder::unreadable(&self.home) {
            self.tell(Event::Warning(format!(
                "{error:#}; `llmjob stop {}` releases its jobs",
                folder.name()
            )));
        }
        statuses
    }

    /// How an endpoint stands. Of one with no supervisor, the target is asked, if that takes no prompt.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, or its state cannot be read.
    pub async fn status(&self, name: &str) -> Result<Status> {
        let folder = self.folder(name)?;
        let record = detached::refresh(&folder, folder.record()?).await;
        Ok(inspection::live_status(&folder, record).await)
    }

    /// The variables that point OpenAI clients at an endpoint, its key among them.
    ///
    /// # Errors
    ///
    /// If nothing answers at its URL.
    pub fn variables(&self, name: &str) -> Result<Vec<(&'static str, String)>> {
        let folder = self.folder(name)?;
        let record = folder.record()?;
        record.check_supervised()?;
        Ok(program::variables(
            &record.status.url,
            &folder.secrets()?.api_key,
        ))
    }

    /// Changes a running endpoint. It returns once the supervisor has accepted and saved the change, and
    /// [`wait`](Self::wait) waits for its effect.
    ///
    /// # Errors
    ///
    /// If the change cannot be met, which leaves everything as it was.
    pub async fn set(&self, name: &str, changes: Changes) -> Result<Status> {
        let folder = self.folder(name)?;
        let changes = changes.resolve(&self.home, &folder.record()?.desired)?;
        for event in changing::change(&folder, changes)
            .await
            .context(format!("cannot change {name}"))?
        {
            self.tell(event);
        }
        Ok(folder.record()?.status)
    }

    /// Waits until the endpoint [is ready](Status::is_ready). Its changes and warnings are this client's events.
    ///
    /// # Errors
    ///
    /// If it ends or loses its supervisor first, or the time is up.
    pub async fn wait(&self, name: &str, timeout: Option<Duration>) -> Result<Status> {
        let folder = self.folder(name)?;
        let started = tokio::time::Instant::now();
        let mut told = Status::default();
        loop {
            let record = detached::refresh(&folder, folder.record()?).await;
            if record.has_ended() {
                return Err(record
                    .error
                    .unwrap_or_else(|| record.status.ended_before("it was ready")));
            }
            record.check_supervised()?;
            let status = record.status;
            self.tell_differences(&told, &status);
            if status.is_ready() {
                return Ok(status);
            }
            if let Some(timeout) = timeout.filter(|timeout| started.elapsed() >= *timeout) {
                let changing = if status.changing {
                    ", and a change has yet to take effect"
                } else {
                    ""
                };
                return Err(
                    Error::new(format!("{name} is not ready after {}", Span(timeout)))
                        .because(format!(
                            "it is {}{changing}: {}",
                            status.state, status.detail
                        ))
                        .with_hint(format!(
                            "it carries on: wait again, or end it with `llmjob stop {name}`"
                        )),
                );
            }
            told = status;
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }

    fn tell_differences(&self, before: &Status, now: &Status) {
        for warning in now
            .warnings
            .iter()
            .filter(|warning| !before.warnings.contains(warning))
        {
            self.tell(Event::Warning(warning.clone()));
        }
        if before.state != now.state || before.detail != now.detail {
            self.tell(Event::Changed(Change {
                at: jiff::Timestamp::now(),
                state: now.state,
                detail: now.detail.clone(),
            }));
        }
    }
}
