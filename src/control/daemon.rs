//! Starting a process that outlives this one, and following it over its stdio until it can be left to itself.
//!
//! [`crate::daemons`] is the other end.

use std::process::Stdio;

use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::process::Child;

use crate::config::PoolSpec;
use crate::error::{Context, Error, Result};
use crate::logging;
use crate::os::role::Role;
use crate::os::signals::Terminations;
use crate::os::{machine, process};
use crate::registry::Pointer;
use crate::rpc::{self, Pending, Received};
use crate::supervisor::Assignment;
use crate::transport::Prompter;
use crate::types::status::{Event, EventSink};
use crate::types::units::Port;

const DIED: &str = "the background supervisor died";

rpc::service! {
    enum DaemonRequest reports Event;

    /// Gives the endpoint's URL, once it has come far enough.
    StartDaemon { task: DaemonTask, until: Until, is_verbose: bool } -> String, yields Startup;
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum DaemonTask {
    Supervise(Assignment),
    Forward(ForwardOrder),
    /// Run the unattended batch of this name, and supervise its endpoint.
    RunBatch(String),
}

/// Which endpoint on a login node is to get a port here.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ForwardOrder {
    pub pool: PoolSpec,
    /// `None` for the only one there.
    pub name: Option<String>,
    pub port: Option<Port>,
    pub start: Option<Assignment>,
    /// The shell line of `--on-ready`, which the supervisor there does not get.
    pub on_ready: Option<String>,
}

/// How far an endpoint must have come before it is left to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Until {
    /// The scheduler has its first job.
    Queued,
    /// Every model serves.
    Ready,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Startup {
    /// A question of ssh's, which needs an answer.
    Question(String),
    Notice(String),
    Log(String),
    /// It has the endpoint's name and its port.
    Started,
}

/// Dropping it leaves the process running.
pub(crate) struct Daemon {
    child: Child,
    start: Pending<DaemonRequest, StartDaemon>,
}

enum Milestone {
    Started,
    Done { url: String },
}

impl ForwardOrder {
    pub fn again(pointer: &Pointer, port: Option<Port>) -> Self {
        Self {
            name: Some(pointer.name().into()),
            pool: pointer.pool.clone(),
            port,
            start: None,
            on_ready: None,
        }
    }
}

/// Returns the endpoint's URL. Until then, this process's signals are passed on as interrupts.
pub(crate) async fn start(
    task: DaemonTask,
    until: Until,
    prompter: &Prompter,
    emit: EventSink<'_>,
) -> Result<String> {
    let mut signals = Terminations::listen()?;
    let mut daemon = Daemon::launch(task, until).await?;
    let pid = daemon.pid();
    let pass_signals_on = async {
        loop {
            signals.next().await;
            process::signal(pid, Signal::INT);
        }
    };
    tokio::select! {
        url = daemon.wait_until_done(prompter, emit) => url,
        never = pass_signals_on => never,
    }
}

impl Daemon {
    pub async fn launch(task: DaemonTask, until: Until) -> Result<Self> {
        if let DaemonTask::Supervise(Assignment::Serve { desired, .. }) = &task {
            for pool in desired.pools.values() {
                pool.target.log_in_before_detaching().await?;
            }
        }

        let mut command = machine::outlasting_logout(Role::Supervisor.command()?).await;
        process::in_own_session(&mut command)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = tokio::process::Command::from(command)
            .spawn()
            .context("cannot start the background supervisor")?;
        let (output, input) = child.stdout.take().zip(child.stdin.take()).context(DIED)?;
        let client = rpc::Client::new(Box::new(tokio::io::join(output, input)), |_| {
            Error::new(DIED).with_hint(
                "`llmjob logs --supervisor` has its last steps, and `llmjob stop` releases any job",
            )
        });
        let start = Pending::start(
            client,
            StartDaemon {
                task,
                until,
                is_verbose: logging::is_echoed(),
            },
        )
        .await?;
        Ok(Self { child, start })
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap_or_default()
    }

    /// Waits until it has the endpoint's name and its port.
    pub async fn wait_until_started(
        &mut self,
        prompter: &Prompter,
        emit: EventSink<'_>,
    ) -> Result<()> {
        self.next_milestone(prompter, emit).await.map(drop)
    }

    /// Waits until the endpoint has come far enough, and returns its URL.
    pub async fn wait_until_done(
        &mut self,
        prompter: &Prompter,
        emit: EventSink<'_>,
    ) -> Result<String> {
        loop {
            if let Milestone::Done { url } = self.next_milestone(prompter, emit).await? {
                return Ok(url);
            }
        }
    }

    async fn next_milestone(
        &mut self,
        prompter: &Prompter,
        emit: EventSink<'_>,
    ) -> Result<Milestone> {
        loop {
            match self.start.receive(emit).await {
                Ok(Received::Part(Startup::Log(lines))) => logging::echo(&lines),
                Ok(Received::Part(Startup::Notice(words))) => {
                    if let Some(show) = &prompter.show {
                        show(&words);
                    }
                }
                Ok(Received::Part(Startup::Question(question))) => {
                    // The daemon may end, and say so, while the user has yet to answer.
                    let answer = tokio::select! {
                        answer = prompter.ask(question) => answer,
                        _ = self.child.wait() => None,
                    };
                    self.start.answer_question(answer).await;
                }
                Ok(Received::Part(Startup::Started)) => return Ok(Milestone::Started),
                Ok(Received::Reply(url)) => return Ok(Milestone::Done { url }),
                Err(error) => {
                    self.child.wait().await.context(DIED)?;
                    return Err(error);
                }
            }
        }
    }
}
