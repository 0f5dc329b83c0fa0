//! A supervisor in a process of its own, which talks to the one that started it over its stdio until it is ready.

use std::io::{BufRead, Write};
use std::process::Stdio;
use std::sync::Arc;

use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::io::BufReader;

use super::client::Client;
use super::endpoint::Endpoint;
use crate::config::Home;
use crate::error::{Context, Hint, Result};
use crate::logging;
use crate::os::role::Role;
use crate::os::signals::Terminations;
use crate::os::{process, sockets};
use crate::supervisor::Assignment;
use crate::transport::Prompter;
use crate::types::status::{Event, State, Status};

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

/// From the supervisor to the process that started it.
#[derive(Serialize, Deserialize)]
enum Message {
    Event(Event),
    /// Answered by an `Option<String>`.
    Question(String),
    Notice(String),
    Log(String),
    /// The URL, or why there is none.
    Done(Result<String>),
}

/// From that process to the supervisor.
#[derive(Serialize, Deserialize)]
struct Start {
    assignment: Assignment,
    until: Until,
    is_verbose: bool,
}

pub(super) async fn start(
    client: &Client,
    assignment: Assignment,
    prompter: &Prompter,
    until: Until,
) -> Result<String> {
    let mut signals = Terminations::listen()?;
    let mut command = Role::Supervisor.command()?;
    process::in_own_session(&mut command)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = tokio::process::Command::from(command)
        .spawn()
        .context("cannot start the background supervisor")?;
    let mut input = child.stdin.take().context(DIED)?;
    let mut output = BufReader::new(child.stdout.take().context(DIED)?);
    sockets::send(
        &mut input,
        &Start {
            assignment,
            until,
            is_verbose: logging::is_echoed(),
        },
    )
    .await
    .context(DIED)?;
    let pid = child.id().unwrap_or_default();
    let converse = async {
        loop {
            match sockets::receive(&mut output)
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
                        _ = child.wait() => None,
                    };
                    sockets::send(&mut input, &answer).await.ok();
                }
                Message::Done(Err(error)) => {
                    child.wait().await.context(DIED)?;
                    return Err(error);
                }
                Message::Done(url) => return url,
            }
        }
    };
    let pass_signals_on = async {
        loop {
            signals.next().await;
            process::signal(pid, rustix::process::Signal::INT);
        }
    };
    tokio::select! {
        url = converse => url,
        never = pass_signals_on => never,
    }
}

fn say(message: &Message) {
    if let Ok(line) = serde_json::to_string(message) {
        writeln!(std::io::stdout().lock(), "{line}").ok();
    }
}

fn hear<T: serde::de::DeserializeOwned>() -> Option<T> {
    serde_json::from_str(&std::io::stdin().lock().lines().next()?.ok()?).ok()
}

/// The background process. Once the first has gone, what it says is lost and its questions are refused.
pub(super) async fn supervise() -> Result<()> {
    let Start {
        assignment,
        until,
        is_verbose,
    } = hear().context("the supervisor was given no endpoint")?;
    if is_verbose {
        logging::echo_with(|lines| say(&Message::Log(lines.into())));
    }
    let outcome = supervise_until_end(assignment, until).await;
    say(&Message::Done(outcome));
    Ok(())
}

/// Always an error: by its end, an endpoint has no URL to give.
async fn supervise_until_end(assignment: Assignment, until: Until) -> Result<String> {
    let mut signals = Terminations::listen()?;
    let prompter = Prompter {
        answer: Some(Arc::new(|question| {
            say(&Message::Question(question.into()));
            hear().flatten()
        })),
        show: Some(Arc::new(|words| say(&Message::Notice(words.into())))),
    };
    let endpoint = Endpoint::launch(Home::find()?, assignment, prompter).await?;
    let mut events = endpoint.events();
    let mut is_awaited = true;
    let mut is_stopping = false;
    loop {
        let event = tokio::select! {
            event = events.next() => event,
            _ = signals.next() => {
                if is_stopping { endpoint.force_stop() } else { endpoint.stop() }
                is_stopping = true;
                continue;
            }
        };
        match event {
            None => break,
            Some(Event::Changed(change))
                if matches!(change.state, State::Ended | State::Detached) => {}
            Some(event) if is_awaited => {
                is_awaited = is_stopping || !has_come_far_enough(until, &event, &endpoint.status());
                say(&Message::Event(event));
                if !is_awaited {
                    say(&Message::Done(Ok(endpoint.url().into())));
                }
            }
            Some(_) => {}
        }
    }
    endpoint.wait().await?;
    Err(endpoint.status().ended_before("it was ready"))
}

fn has_come_far_enough(until: Until, event: &Event, status: &Status) -> bool {
    let is_ready = matches!(event, Event::Changed(change) if matches!(change.state, State::Ready | State::Idle));
    is_ready || (until == Until::Queued && status.jobs.iter().any(|job| job.id.is_some()))
}
