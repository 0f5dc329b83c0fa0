//! The process that [`detach`](super::detach) starts. Once its starter has gone, what it says is lost and its questions
//! are refused.

use std::io::{BufRead, Write};
use std::sync::Arc;

use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::SignalKind;

use super::client::Client;
use super::detach::Until;
use super::elsewhere::{Forward, ForwardOrder, Runner};
use super::endpoint::Endpoint;
use crate::config::Supervision;
use crate::error::{Context, Error, Result};
use crate::logging;
use crate::os::signals::Terminations;
use crate::supervisor::{Assignment, EndpointDir};
use crate::transport::Prompter;
use crate::types::status::{Event, State, Status};

#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    Supervise(Assignment),
    /// To keep the port of an endpoint on another machine.
    Forward(ForwardOrder),
    /// To run the unattended batch of this name, and supervise its endpoint.
    Batch {
        name: String,
    },
}

/// From its starter.
#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    pub task: Task,
    pub until: Until,
    pub is_verbose: bool,
}

/// To its starter.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Event(Event),
    /// Answered by an `Option<String>`.
    Question(String),
    Notice(String),
    Log(String),
    /// It has the endpoint's name and port.
    Started,
    /// The URL, or why there is none.
    Done(Result<String>),
}

fn say(message: &Message) {
    if let Ok(line) = serde_json::to_string(message) {
        writeln!(std::io::stdout().lock(), "{line}").ok();
    }
}

fn receive<T: serde::de::DeserializeOwned>() -> Option<T> {
    serde_json::from_str(&std::io::stdin().lock().lines().next()?.ok()?).ok()
}

pub(super) async fn work() -> Result<()> {
    let Start {
        task,
        until,
        is_verbose,
    } = receive().context("the supervisor was given no endpoint")?;
    if is_verbose {
        logging::echo_with(|lines| say(&Message::Log(lines.into())));
    }
    say(&Message::Done(perform(task, until).await));
    Ok(())
}

/// Always an error: by its end, an endpoint has no URL to give.
async fn perform(task: Task, until: Until) -> Result<String> {
    let signals = Terminations::listen()?;
    let prompter = Prompter {
        answer: Some(Arc::new(|question| {
            say(&Message::Question(question.into()));
            receive().flatten()
        })),
        show: Some(Arc::new(|words| say(&Message::Notice(words.into())))),
    };
    let client = Client::new()?;
    let (assignment, runner) = match task {
        Task::Forward(order) => return Err(forward(client, order, prompter, signals, until).await),
        Task::Supervise(assignment) => (assignment, None),
        Task::Batch { name } => {
            let runner = Runner::open(&client, &name)?;
            (runner.assignment.clone(), Some(runner))
        }
    };
    let folder = EndpointDir::of(&client.home, assignment.name())?;
    let endpoint = Endpoint::launch(client.home, assignment, prompter).await?;
    let is_attended = !folder
        .record()
        .is_ok_and(|record| record.desired.supervision != Supervision::Attended);
    say(&Message::Started);
    let run_batch = async {
        if let Some(runner) = runner {
            runner.run(&endpoint).await;
        }
    };
    tokio::join!(supervise(&endpoint, signals, until, is_attended), run_batch);
    endpoint.wait().await?;
    Err(endpoint.status().ended_before("it was ready"))
}

async fn supervise(
    endpoint: &Endpoint,
    mut signals: Terminations,
    until: Until,
    is_attended: bool,
) {
    let mut events = endpoint.events();
    let mut is_awaited = true;
    let mut is_stopping = false;
    loop {
        let event = tokio::select! {
            event = events.next() => event,
            signal = signals.next() => {
                // These come from a node that shuts down or tidies up, and are not the owner's word. The jobs linger.
                if !is_attended && signal != SignalKind::interrupt() {
                    std::process::exit(0);
                }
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
                let is_ready = matches!(&event, Event::Changed(change) if matches!(change.state, State::Ready | State::Idle));
                is_awaited =
                    is_stopping || !(is_ready || is_queued_enough(until, &endpoint.status()));
                say(&Message::Event(event));
                if !is_awaited {
                    say(&Message::Done(Ok(endpoint.url().into())));
                }
            }
            Some(_) => {}
        }
    }
}

fn is_queued_enough(until: Until, status: &Status) -> bool {
    until == Until::Queued && status.jobs.iter().any(|job| job.id.is_some())
}

/// Returns why it has ended.
async fn forward(
    client: Client,
    order: ForwardOrder,
    prompter: Prompter,
    mut signals: Terminations,
    until: Until,
) -> Error {
    let client = client.on_event(|event| say(&Message::Event(event)));
    let interrupted = Error::new("interrupted").with_hint(
        "whatever was started there carries on: `llmjob ls` shows it, and `llmjob stop` ends it",
    );
    let opened = tokio::select! {
        opened = Forward::open(&client, order, prompter) => opened,
        _ = signals.next() => return interrupted,
    };
    let forward = match opened {
        Ok(forward) => forward,
        Err(error) => return error,
    };
    let mut url = Some(forward.url());
    let see = |status: &Status| {
        let has_come_far_enough =
            matches!(status.state, State::Ready | State::Idle) || is_queued_enough(until, status);
        if let Some(url) = url.take_if(|_| has_come_far_enough && status.state != State::Ended) {
            say(&Message::Done(Ok(url)));
        }
    };
    let signalled = async {
        signals.next().await;
    };
    match forward.run_watched(signalled, see).await {
        Ok(Some(last)) => last.ended_before("it was ready"),
        Ok(None) => interrupted,
        Err(error) => error,
    }
}
