//! Running a program of the user's against an endpoint.

use std::ffi::OsString;
use std::process::ExitStatus;

use rustix::process::Signal;
use tokio::process::Command;

use super::endpoint::Endpoint;
use super::variables;
use crate::error::{Context, Hint, Result};
use crate::os::machine::StayAwake;
use crate::os::role::Role;
use crate::os::{self, process};

/// A command that is known to exist, for [`Endpoint::run`].
#[derive(Clone, Debug)]
pub struct Program {
    name: OsString,
    arguments: Vec<OsString>,
    kept_variables: Vec<String>,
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
        };
        os::which(&program.name.to_string_lossy())
            .context(program.cannot_run())
            .hint("check its name, and that it is on PATH and executable")?;
        Ok(program)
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
}

impl Endpoint {
    /// The variables that point OpenAI's, Anthropic's and Ollama's clients at the endpoint, its key among them.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        variables::for_endpoint(self.url(), &self.credentials())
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
        let mut variables = self.variables();
        variables.retain(|(name, _)| program.kept_variables.iter().all(|kept| kept != name));
        let mut command = Role::Program.command()?;
        command
            .arg(&program.name)
            .args(&program.arguments)
            .envs(variables);
        process::signal_when_orphaned(&mut command, Signal::TERM);
        let mut child = Command::from(command)
            .spawn()
            .context(program.cannot_run())?;
        let ending = tokio::select! {
            biased;
            status = child.wait() => return status.context(program.cannot_run()),
            ending = self.wait() => ending,
        };
        if let Some(pid) = child.id() {
            process::signal(pid, Signal::TERM);
        }
        child.wait().await.context(program.cannot_run())?;
        ending?;
        Err(self.status().ended_before("the command did"))
    }
}
