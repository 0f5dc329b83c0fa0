//! The way to this user's endpoints, whichever process supervises them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::background::Task;
use super::changes::Changes;
use super::detach::{self, Background, Until};
use super::elsewhere::{ForwardOrder, Logins, Request};
use super::endpoint::Endpoint;
use super::spec::Spec;
use super::{inspection, variables};
use crate::config::{ChangeSet, Home, Supervision};
use crate::error::{Context, Error, Result};
use crate::os::{self, cluster_node};
use crate::supervisor::{Assignment, EndpointDir, Record, Snapshot, changing, detached};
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
    pub(super) logins: Logins,
    /// Whether it carries out another machine's command, which is then meant for this machine's own endpoints.
    pub(super) is_for_another_machine: bool,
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
            logins: Logins::default(),
            is_for_another_machine: false,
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

    pub(super) fn folder(&self, name: &str) -> Result<EndpointDir> {
        EndpointDir::named(&self.home, name)
    }

    /// The record as it now is. An unattended endpoint whose supervisor has died gets a new one.
    pub(super) async fn current(&self, folder: &EndpointDir) -> Result<Record> {
        folder.settle().await;
        let record = detached::refresh(folder, folder.record()?).await;
        // A supervisor that is started in a job would end with that job.
        if record.status.state != State::Detached
            || record.desired.supervision != Supervision::Unattended
            || cluster_node::is_in_job()
        {
            return Ok(record);
        }
        let name = &record.desired.name;
        let task = Task::Supervise(Assignment::Attach {
            name: name.clone(),
            port: None,
        });
        let adopt = async {
            Background::launch(task, Until::Ready)
                .await?
                .receive_until_started(self, &self.prompter)
                .await
        };
        let adopted = adopt.await;
        let record = folder.record()?;
        match adopted {
            Ok(()) => self.tell(Event::Note(format!(
                "{name} had lost its supervisor, and has a new one on {}",
                os::hostname()
            ))),
            // Another command has been quicker.
            Err(_) if record.is_supervised() => {}
            Err(error) => self.tell(Event::Warning(format!(
                "cannot give {name} a new supervisor: {error:#}"
            ))),
        }
        Ok(record)
    }

    pub(super) fn snapshot(&self, name: &str) -> Result<Snapshot> {
        let folder = self.folder(name)?;
        Ok(self.snapshot_of(&folder, folder.record()?))
    }

    pub(super) fn snapshot_of(&self, folder: &EndpointDir, record: Record) -> Snapshot {
        Snapshot::of(
            record,
            folder
                .secrets()
                .map(|secrets| secrets.api_key)
                .unwrap_or_default(),
        )
    }

    async fn assignment_for(&self, spec: &Spec) -> Result<Assignment> {
        let assignment: Assignment = spec.resolve(&self.home)?.into();
        self.free_name(assignment.name()).await?;
        Ok(assignment)
    }

    /// A spec's own way of asking comes first.
    pub(super) fn prompter_for(&self, spec: &Spec) -> Prompter {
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
            self.assignment_for(spec).await?,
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
            Task::Supervise(self.assignment_for(spec).await?),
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
        if let Some(pointer) = self.pointer(name)? {
            return Err(
                Error::new(format!("{name} is supervised on {}", pointer.pool.target))
                    .with_hint("`Client::forward_again` brings its port here"),
            );
        }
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

    /// As [`attach`](Self::attach), in a process of its own as with [`start_detached`](Self::start_detached). If
    /// the endpoint is supervised on another machine, that process keeps its port here.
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
        let task = match self.pointer(name)? {
            Some(pointer) => Task::Forward(ForwardOrder::again(pointer, port)),
            None => Task::Supervise(Assignment::Attach {
                name: name.into(),
                port,
            }),
        };
        detach::start(self, task, &self.prompter, until).await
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

    /// The endpoint that this spec asks for, if it has a supervisor already, and a port on this machine.
    ///
    /// # Errors
    ///
    /// If the spec is wrong.
    pub fn find_running(&self, spec: &Spec) -> Result<Option<Status>> {
        let desired = spec.resolve(&self.home)?.desired;
        if let Some(pointer) = self.pointer(&desired.name)? {
            let Ok((there, Some(pool))) = desired.moved_to_login_node(Supervision::Unattended)
            else {
                return Ok(None);
            };
            let is_meant = pool.target == pointer.pool.target && pointer.last.is_meant_by(&there);
            return Ok(
                (is_meant && !pointer.has_ended() && pointer.forwarder().is_some())
                    .then(|| pointer.status()),
            );
        }
        let record = EndpointDir::of(&self.home, &desired.name)?.read()?;
        Ok(record
            .filter(|record| record.is_supervised() && record.is_meant_by(&desired))
            .map(|record| record.status))
    }

    /// How an endpoint stands. Of one with no supervisor, the target is asked, if that takes no prompt.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint, or its state cannot be read.
    pub async fn status(&self, name: &str) -> Result<Status> {
        if let Some(pointer) = self.pointer(name)? {
            return self
                .call_for_status(
                    pointer,
                    Request::Snapshot {
                        name: Some(name.into()),
                    },
                )
                .await;
        }
        let folder = self.folder(name)?;
        let record = self.current(&folder).await?;
        Ok(inspection::live_status(&folder, record).await)
    }

    /// The variables that point OpenAI clients at an endpoint, its key among them.
    ///
    /// # Errors
    ///
    /// If nothing answers at its URL.
    pub fn variables(&self, name: &str) -> Result<Vec<(&'static str, String)>> {
        let contact = self.contact(name)?;
        Ok(variables::for_endpoint(
            &contact.status.url,
            &contact.credentials,
        ))
    }

    /// Changes a running endpoint. It returns once the supervisor has accepted and saved the change, and
    /// [`wait`](Self::wait) waits for its effect.
    ///
    /// # Errors
    ///
    /// If the change cannot be met, which leaves everything as it was.
    pub async fn set(&self, name: &str, changes: Changes) -> Result<Status> {
        if let Some(mut pointer) = self.pointer(name)? {
            self.refresh(&mut pointer).await?;
            let changes = changes.resolve(&self.home, &pointer.last.desired)?;
            return self
                .call_for_status(
                    pointer,
                    Request::Set {
                        name: name.into(),
                        changes,
                    },
                )
                .await;
        }
        let changes = changes.resolve(&self.home, &self.folder(name)?.record()?.desired)?;
        self.apply(name, changes).await
    }

    pub(super) async fn apply(&self, name: &str, changes: ChangeSet) -> Result<Status> {
        let folder = self.folder(name)?;
        self.current(&folder).await?;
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
        if let Some(pointer) = self.pointer(name)? {
            return self
                .call_for_status(
                    pointer,
                    Request::Wait {
                        name: name.into(),
                        timeout,
                    },
                )
                .await;
        }
        let folder = self.folder(name)?;
        let started = tokio::time::Instant::now();
        let mut told = Status::default();
        loop {
            let record = self.current(&folder).await?;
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

    pub(super) fn tell_differences(&self, before: &Status, now: &Status) {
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
