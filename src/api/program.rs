//! Running a program of the user's against an endpoint.

use std::ffi::OsString;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::Signal;
use tokio::process::Command;

use super::client::Client;
use super::coding_agent::CodingAgent;
use super::endpoint::Endpoint;
use crate::control::Credentials;
use crate::error::{Context, Error, Hint, Result};
use crate::os::machine::StayAwake;
use crate::os::role::Role;
use crate::os::{self, process};
use crate::types::status::Status;

/// Between two looks at an endpoint that another process supervises.
const CHECK_GAP: Duration = Duration::from_millis(500);

/// A command that is known to exist, for [`Endpoint::run`] and [`Client::run`].
#[derive(Clone, Debug)]
pub struct Program {
    name: OsString,
    arguments: Vec<OsString>,
    kept_variables: Vec<String>,
    agent: Option<CodingAgent>,
    model: Option<String>,
}

impl Program {
    /// Takes the program's name and then its arguments.
    ///
    /// # Errors
    ///
    /// If there is no such program, which is worth knowing before any job is queued for it.
    pub fn find(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self> {
        let mut words = words.into_iter().map(Into::into);
        let name: OsString = words
            .next()
            .context("there is no command")
            .hint("name one after `--`")?;
        let program = Self {
            name,
            arguments: words.collect(),
            kept_variables: Vec::new(),
            agent: None,
            model: None,
        };
        os::which(&program.name.to_string_lossy())
            .context(program.cannot_run())
            .hint("check its name, and that it is on PATH and executable")?;
        Ok(program)
    }

    /// A coding agent, which is also given the settings that have it use the endpoint and no hosted service.
    ///
    /// # Errors
    ///
    /// If it is not installed.
    pub fn of_agent(
        agent: CodingAgent,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Result<Self> {
        let words = [agent.name().into()]
            .into_iter()
            .chain(arguments.into_iter().map(Into::<OsString>::into));
        let program = Self::find(words).map_err(|error| error.rehinted(agent.install_hint()))?;
        Ok(Self {
            agent: Some(agent),
            ..program
        })
    }

    /// The model or adapter that a coding agent asks for. By default it is the first that chats.
    #[must_use]
    pub fn model(mut self, name: impl Into<String>) -> Self {
        self.model = Some(name.into());
        self
    }

    /// Leaves one of the endpoint's [`variables`](Endpoint::variables) as this process has it.
    #[must_use]
    pub fn keep_env(mut self, name: impl Into<String>) -> Self {
        self.kept_variables.push(name.into());
        self
    }

    fn cannot_run(&self) -> String {
        format!("cannot run {}", self.name.display())
    }

    /// It is terminated at the endpoint's `ending`, since the port may then become anyone's.
    async fn run(
        &self,
        status: &Status,
        credentials: &Credentials,
        ending: impl Future<Output = Error>,
    ) -> Result<ExitStatus> {
        let mut command = Role::Program.command()?;
        command.arg(&self.name);
        let mut variables = credentials.variables(status);
        let setup = self
            .agent
            .map(|agent| agent.set_up(status, self.model.as_deref(), &credentials.api_key))
            .transpose()?;
        if let Some(setup) = &setup {
            command.args(&setup.arguments);
            variables.extend_from_slice(&setup.variables);
        }
        command.args(&self.arguments);
        variables.retain(|(name, _)| self.kept_variables.iter().all(|kept| kept != name));
        for (name, value) in variables {
            if value.is_empty() {
                command.env_remove(name);
            } else {
                command.env(name, value);
            }
        }

        process::signal_when_orphaned(&mut command, Signal::TERM);
        let mut child = Command::from(command).spawn().context(self.cannot_run())?;
        let error = tokio::select! {
            biased;
            status = child.wait() => return status.context(self.cannot_run()),
            error = ending => error,
        };
        if let Some(pid) = child.id() {
            process::signal(pid, Signal::TERM);
        }
        child.wait().await.context(self.cannot_run())?;
        Err(error)
    }
}

impl Endpoint {
    /// The variables that point OpenAI's, Anthropic's and Ollama's clients at the endpoint, its key among them.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        self.credentials().variables(&self.status())
    }

    /// Once the endpoint is ready, runs a program with its [`variables`](Self::variables). No process that it
    /// starts outlives it.
    ///
    /// # Errors
    ///
    /// If the endpoint ends first. The program is then ended too.
    pub async fn run(&self, program: &Program) -> Result<ExitStatus> {
        let _awake = StayAwake::start();
        self.ready().await?;
        let ending = async {
            let failure = self.wait().await.err();
            failure.unwrap_or_else(|| self.status().ended_before("the command did"))
        };
        program
            .run(&self.status(), &self.credentials(), ending)
            .await
    }
}

impl Client {
    /// The variables that point OpenAI clients at an endpoint, its key among them.
    ///
    /// # Errors
    ///
    /// If nothing answers at its URL.
    pub fn variables(&self, name: &str) -> Result<Vec<(&'static str, String)>> {
        let contact = self.control(name)?.contact()?;
        Ok(contact.credentials.variables(&contact.status))
    }

    /// As [`Endpoint::run`], on an endpoint that [is ready](Self::wait), whichever process supervises it. The program is
    /// also ended once `until` is done.
    ///
    /// # Errors
    ///
    /// If nothing answers at its URL, or if either comes before the program's own end.
    pub async fn run(
        &self,
        name: &str,
        program: &Program,
        until: impl Future<Output = ()>,
    ) -> Result<ExitStatus> {
        let _awake = StayAwake::start();
        let control = self.control(name)?;
        let contact = control.contact()?;
        let is_the_same = |status: &Status| {
            status.pid.is_some() && status.started_at() == contact.status.started_at()
        };
        let gone = async {
            while is_the_same(&control.saved_status()) {
                tokio::time::sleep(CHECK_GAP).await;
            }
        };
        let ending = async {
            tokio::select! {
                () = gone => control.saved_status().ended_before("the command did"),
                () = until => Error::new("interrupted").with_hint(format!("{name} carries on")),
            }
        };
        program
            .run(&contact.status, &contact.credentials, ending)
            .await
    }
}
