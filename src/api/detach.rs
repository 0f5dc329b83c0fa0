//! Starting a process that outlives this one, and hearing from it over its stdio until it can be left to itself.

use std::process::Stdio;

use serde::{Deserialize, Serialize};
use tokio::io::BufReader;
use tokio::process::{Child, ChildStdin, ChildStdout};

use super::background::{Message, Start, Task};
use super::client::Client;
use crate::error::{Context, Hint, Result};
use crate::logging;
use crate::os::role::Role;
use crate::os::signals::Terminations;
use crate::os::{process, sockets};
use crate::transport::Prompter;

const DIED: &str = "the background supervisor died";
const DIED_HINT: &str =
    "`llmjob logs --supervisor` has its last steps, and `llmjob stop` releases any job";

/// How far an endpoint must have come before it is left to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Until {
    /// The scheduler has its first job.
    Queued,
    /// Every model serves.
    Ready,
}

/// Dropping it leaves the process running.
pub(super) struct Background {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

/// Returns the endpoint's URL. Until then, this process's signals are passed on as interrupts.
pub(super) async fn start(
    client: &Client,
    task: Task,
    prompter: &Prompter,
    until: Until,
) -> Result<String> {
    let mut signals = Terminations::listen()?;
    let mut background = Background::launch(task, until).await?;
    let pid = background.pid();
    let pass_signals_on = async {
        loop {
            signals.next().await;
            process::signal(pid, rustix::process::Signal::INT);
        }
    };
    tokio::select! {
        url = background.receive_until_done(client, prompter) => url,
        never = pass_signals_on => never,
    }
}

impl Background {
    pub async fn launch(task: Task, until: Until) -> Result<Self> {
        let mut command = Role::Supervisor.command()?;
        process::in_own_session(&mut command)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = tokio::process::Command::from(command)
            .spawn()
            .context("cannot start the background supervisor")?;
        let mut input = child.stdin.take().context(DIED)?;
        let output = BufReader::new(child.stdout.take().context(DIED)?);
        let start = Start {
            task,
            until,
            is_verbose: logging::is_echoed(),
        };
        sockets::send(&mut input, &start).await.context(DIED)?;
        Ok(Self {
            child,
            input,
            output,
        })
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap_or_default()
    }

    /// Until it has the endpoint's name and port.
    pub async fn receive_until_started(
        &mut self,
        client: &Client,
        prompter: &Prompter,
    ) -> Result<()> {
        self.receive(client, prompter).await.map(drop)
    }

    /// Until the endpoint has come far enough. Returns its URL.
    pub async fn receive_until_done(
        &mut self,
        client: &Client,
        prompter: &Prompter,
    ) -> Result<String> {
        loop {
            if let Some(url) = self.receive(client, prompter).await? {
                return Ok(url);
            }
        }
    }

    /// Returns when it has started, and with the URL when it is done.
    async fn receive(&mut self, client: &Client, prompter: &Prompter) -> Result<Option<String>> {
        loop {
            match sockets::receive(&mut self.output)
                .await
                .context(DIED)
                .hint(DIED_HINT)?
            {
                Message::Log(lines) => logging::echo(&lines),
                Message::Event(event) => client.tell(event),
                Message::Notice(words) => {
                    if let Some(show) = &prompter.show {
                        show(&words);
                    }
                }
                Message::Question(question) => {
                    // The supervisor may end, and say so, while the user has yet to answer.
                    let answer = tokio::select! {
                        answer = prompter.ask(question) => answer,
                        _ = self.child.wait() => None,
                    };
                    sockets::send(&mut self.input, &answer).await.ok();
                }
                Message::Started => return Ok(None),
                Message::Done(Ok(url)) => return Ok(Some(url)),
                Message::Done(Err(error)) => {
                    self.child.wait().await.context(DIED)?;
                    return Err(error);
                }
            }
        }
    }
}
