//! Commands, files and sockets on a machine: this one, or one at the far end of a single ssh connection.

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::askpass::Prompter;
use super::install::{self, Installed};
use super::operation::{
    self, Command, Connect, Launch, Launched, ListFolder, Operation, Output, Pipe, ProbeProcess,
    ReadFile, RunCommand, Terminate, WriteFile,
};
use super::shell::Shell;
use super::ssh::Ssh;
use crate::error::{Context, Result};
use crate::logging;
use crate::os::process::{Liveness, Process};
use crate::os::role::Role;
use crate::os::sockets::{Address, Stream};
use crate::os::var;
use crate::rpc::Call;
use crate::types::Origins;

pub(crate) struct Host {
    ssh: Option<Ssh>,
    /// Where the agent's binary and the jobs' folders are on this host.
    pub installed: Installed,
    /// Over ssh, it is the relay that keeps the agent's copy from being pruned.
    _keeping_agent: Option<AbortOnDropHandle<()>>,
}

impl Host {
    /// This machine. If other machines will run the agent, it is copied to where they see it and no rebuild changes it.
    pub async fn here(agent: Option<&str>, shared_with_nodes: bool) -> Result<Self> {
        let installed = if shared_with_nodes || agent.is_some() {
            let shell = operation::pipe(&Command::new(["sh", "-s"]))?;
            install::ensure(&mut Shell::local(shell)?, agent, install::HOME_FOLDERS).await?
        } else {
            Installed::in_place()?
        };
        let keeping = tokio::spawn(install::keep_in_use(installed.agent.clone().into()));
        Ok(Self {
            _keeping_agent: Some(AbortOnDropHandle::new(keeping)),
            ..Self::with(installed)
        })
    }

    /// This machine, with llmjob's files where they are said to be.
    pub fn with(installed: Installed) -> Self {
        Self {
            ssh: None,
            installed,
            _keeping_agent: None,
        }
    }

    pub async fn over_ssh(name: &str, agent: Option<&str>, prompter: Prompter) -> Result<Self> {
        let (ssh, installed) = Ssh::connect(name, agent, prompter).await?;
        Ok(Self {
            ssh: Some(ssh),
            ..Self::with(installed)
        })
    }

    /// Ends the ssh connection, and waits until its process has gone.
    pub async fn close(&self) {
        if let Some(ssh) = &self.ssh {
            ssh.close().await;
        }
    }

    /// Runs a command to its end, and logs its answer.
    pub async fn run(&self, command: Command) -> Result<Output> {
        let line = logging::command_line(&command.argv);
        // One that hangs must be in the log too.
        info!("running {line}");
        let program = command.argv.first().cloned().unwrap_or_default();
        let started = Instant::now();
        let outcome = self.run_unlogged(command).await;
        let took = started.elapsed();
        match &outcome {
            Ok(Output {
                success,
                stdout,
                stderr,
            }) => {
                let stdout = logging::excerpt(stdout);
                let stderr = logging::excerpt(stderr);
                info!(success, ?took, stdout, stderr, "{program} has answered");
            }
            Err(error) => warn!(
                ?took,
                error = format!("{error:#}"),
                "{program} has not answered"
            ),
        }
        outcome
    }

    /// For housekeeping among llmjob's own files.
    pub async fn run_unlogged(&self, command: Command) -> Result<Output> {
        self.call(RunCommand(command)).await
    }

    /// Starts a command that outlives us, with its output in `log`, and notes it in the file `record`.
    pub async fn launch(&self, command: Command, log: String, record: String) -> Result<Process> {
        info!("launching {}", logging::command_line(&command.argv));
        self.call(Launch {
            command,
            log,
            record,
        })
        .await
    }

    /// Whether the process that [`Self::launch`] noted in `record` still runs, or else one with these `arguments`.
    /// `None` if there is no trace of it.
    pub async fn probe(
        &self,
        record: String,
        arguments: Vec<String>,
    ) -> Result<Option<(Process, Liveness)>> {
        self.call(ProbeProcess(Launched { record, arguments }))
            .await
    }

    /// Signals the process that [`Self::probe`] would find.
    pub async fn terminate(&self, record: String, arguments: Vec<String>) -> Result<()> {
        info!(record, "terminating a process");
        self.call(Terminate(Launched { record, arguments })).await
    }

    /// The end of a text file, or `None` if there is no such file.
    pub async fn read(&self, path: String) -> Result<Option<String>> {
        self.call(ReadFile(path)).await
    }

    /// Writes a file that only its owner can use, and the folders above it.
    pub async fn write(&self, path: String, text: String) -> Result<()> {
        self.call(WriteFile { path, text }).await
    }

    pub async fn list(&self, folder: String) -> Result<Vec<String>> {
        self.call(ListFolder(folder)).await
    }

    /// Starts a command, and returns its stdin and stdout.
    pub async fn pipe(&self, command: Command) -> Result<Stream> {
        self.open(Pipe(command)).await
    }

    pub fn is_remote(&self) -> bool {
        self.ssh.is_some()
    }

    /// The stdio of a process that acts on the host's own endpoints. Any supervisor that it starts gets what one here
    /// would have taken from the environment.
    pub async fn open_control(&self) -> Result<Stream> {
        let mut command = Command::new(Role::Control.argv(&self.installed.agent, &[]));
        command.env = Origins::from_environment().to_environment();
        let zone = var("TZ").or_else(|| jiff::tz::TimeZone::system().iana_name().map(String::from));
        for (name, value) in [("TZ", zone), ("LLMJOB_API_KEY", var("LLMJOB_API_KEY"))] {
            command.env.extend(value.map(|value| (name.into(), value)));
        }
        self.pipe(command).await
    }

    pub async fn connect(&self, address: Address) -> Result<Stream> {
        self.open(Connect(address)).await
    }

    async fn call<C: Call + Into<Operation>>(&self, call: C) -> Result<C::Reply> {
        Ok(self.perform(call).await?.0)
    }

    async fn open(&self, call: impl Call + Into<Operation>) -> Result<Stream> {
        self.perform(call).await?.1.context("no stream was opened")
    }

    async fn perform<C: Call + Into<Operation>>(
        &self,
        call: C,
    ) -> Result<(C::Reply, Option<Stream>)> {
        if let Some(ssh) = &self.ssh {
            let (reply, tunnel) = ssh.relay().await?.call(call).await?;
            return Ok((reply, Some(tunnel)));
        }
        let (reply, stream) = call.into().perform().await?;
        Ok((reply.decode()?, stream))
    }
}
