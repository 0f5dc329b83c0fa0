//! `--detach`: the supervisor runs in a second process, which talks to the first over its stdio until it is ready.

use std::io::{BufRead, Write};
use std::process::Stdio;
use std::sync::Arc;

use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::io::BufReader;

use super::Printer;
use crate::endpoint::Endpoint;
use crate::error::{Context, Error, Hint, Result};
use crate::host::Prompter;
use crate::logging;
use crate::os::keeper::Terminations;
use crate::os::{process, sockets};
use crate::spec::config::Home;
use crate::supervisor::Charge;
use crate::supervisor::status::{Event, State};

/// From the supervisor to the command that started it.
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

/// From the command to the supervisor that it has started.
#[derive(Serialize, Deserialize)]
struct Start {
    charge: Charge,
    no_wait: bool,
    verbose: bool,
}

const DIED: &str = "the background supervisor died";
const DIED_HINT: &str = "`llmjob logs --supervisor` has its last steps, and `llmjob stop` releases any job";

pub(super) async fn start(charge: Charge, no_wait: bool, printer: &Printer) -> Result<()> {
    let mut signals = Terminations::listen()?;
    let mut command = std::process::Command::new(crate::role::executable()?);
    process::in_own_session(&mut command)
        .arg("supervise")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = tokio::process::Command::from(command).spawn().context("cannot start the background supervisor")?;
    let (mut input, mut output) = child.stdin.take().zip(child.stdout.take().map(BufReader::new)).context(DIED)?;
    sockets::send(&mut input, &Start { charge, no_wait, verbose: logging::is_echoed() }).await.context(DIED)?;
    let pid = child.id().unwrap_or_default();
    let converse = async {
        loop {
            match sockets::receive(&mut output).await.context(DIED).hint(DIED_HINT)? {
                Message::Log(lines) => printer.log(&lines),
                Message::Event(event) => printer.event(&event),
                Message::Notice(words) => printer.note("ssh", words),
                Message::Question(question) => {
                    // The supervisor may end, and say so, while the user has yet to answer.
                    let answer = tokio::select! {
                        answer = async { printer.prompter().ask(question).await } => answer,
                        _ = child.wait() => None,
                    };
                    sockets::send(&mut input, &answer).await.ok();
                }
                Message::Done(Err(error)) => return child.wait().await.context(DIED).and(Err(error)),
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
    let url: Result<String> = tokio::select! {
        url = converse => url,
        never = pass_signals_on => never,
    };
    printer.data(url?);
    Ok(())
}

fn say(message: &Message) {
    let mut stdout = std::io::stdout().lock();
    serde_json::to_string(message).ok().and_then(|line| writeln!(stdout, "{line}").ok());
}

fn hear<T: serde::de::DeserializeOwned>() -> Option<T> {
    serde_json::from_str(&std::io::stdin().lock().lines().next()?.ok()?).ok()
}

/// The background process. Once the first has gone, what it says is lost and its questions are refused.
pub(super) async fn supervise(home: Home) -> Result<()> {
    let mut signals = Terminations::listen()?;
    let Start { charge, no_wait, verbose } =
        hear().ok_or(Error::usage("this command is llmjob's own").with_hint("use `serve --detach`"))?;
    if verbose {
        logging::echo_with(|lines| say(&Message::Log(lines.into())));
    }
    let prompter = Prompter {
        answer: Some(Arc::new(|question| {
            say(&Message::Question(question.into()));
            hear().flatten()
        })),
        show: Some(Arc::new(|words| say(&Message::Notice(words.into())))),
    };
    let endpoint =
        Endpoint::launch(home, charge, prompter).await.inspect_err(|error| say(&Message::Done(Err(error.clone()))))?;
    let (mut events, mut awaited, mut stopping) = (endpoint.events(), true, false);
    loop {
        tokio::select! {
            _ = signals.next() => endpoint.stop(std::mem::replace(&mut stopping, true)),
            event = events.next() => match event {
                None => break,
                Some(Event::Changed(change)) if matches!(change.state, State::Ended | State::Detached) => {}
                Some(event) if awaited => {
                    let reached = |state| matches!(&event, Event::Changed(change) if change.state == state);
                    let queued = no_wait && endpoint.status().jobs.iter().any(|job| job.id.is_some());
                    awaited = stopping || !(queued || reached(State::Ready) || reached(State::Idle));
                    say(&Message::Event(event));
                    if !awaited {
                        say(&Message::Done(Ok(endpoint.url().into())));
                    }
                }
                Some(_) => {}
            },
        }
    }
    let error = endpoint.wait().await.err().unwrap_or_else(|| endpoint.status().ended_before("it was ready"));
    say(&Message::Done(Err(error)));
    Ok(())
}
