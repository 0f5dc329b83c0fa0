//! The processes that outlive the command which starts them: a background supervisor, the forwarder of an endpoint on a
//! login node, and the runner of an unattended batch.
//!
//! Each answers one call from its starter, over its stdio. Once the starter has gone, what it reports is lost, and its
//! questions are refused.

mod batch_runner;
mod forwarder;
mod starter;
mod supervisor;

use std::sync::Arc;

use tokio::sync::oneshot;

use self::batch_runner::BatchRunner;
pub use self::forwarder::Forward;
use self::starter::Starter;
use crate::config::Home;
use crate::control::daemon::{DaemonRequest, DaemonTask, Startup};
use crate::control::{Machines, ThisMachine};
use crate::error::{Context, Error, Result};
use crate::logging;
use crate::os::signals::Terminations;
use crate::os::sockets::Stream;
use crate::rpc::{Call, Server};
use crate::transport::Prompter;

pub(crate) async fn run(stdio: Stream) -> Result<()> {
    let mut server = Server::<DaemonRequest>::new(stdio);
    let DaemonRequest::StartDaemon(call) = server
        .next_request()
        .await
        .context("the daemon was given no task")?;
    let caller = server.caller();
    let parts = Arc::new(caller.parts_of(&*call));
    if call.is_verbose {
        let parts = parts.clone();
        logging::echo_with(move |lines| parts.send(Startup::Log(lines.into())));
    }

    let (for_questions, for_notices) = (parts.clone(), parts.clone());
    let prompter = Prompter {
        answer: Some(Arc::new(move |question| {
            for_questions
                .ask(Startup::Question(question.into()))
                .blocking_recv()
                .ok()?
        })),
        show: Some(Arc::new(move |words| {
            for_notices.send(Startup::Notice(words.into()))
        })),
    };
    let (reply, outcome) = oneshot::channel();
    let mut starter = Starter::new(call.until, parts, reply);
    let task = call.task.clone();
    let work = async {
        let ended = async {
            let here = ThisMachine {
                prompter,
                listener: Arc::new(caller.reporter()),
                ..ThisMachine::new(Home::find()?)
            };
            perform(task, here, &mut starter).await
        };
        let (Ok(error) | Err(error)) = ended.await;
        starter.reply(Err(error));
    };
    let answer = async move {
        let url = async {
            call.reply(
                outcome
                    .await
                    .context("the daemon has stopped unexpectedly")??,
            )
        };
        server.answer(url).await
    };
    tokio::join!(work, answer);
    Ok(())
}

/// Returns why the endpoint has ended, for a starter that still waits for its URL.
async fn perform(task: DaemonTask, here: ThisMachine, starter: &mut Starter) -> Result<Error> {
    let signals = Terminations::listen()?;
    match task {
        DaemonTask::Supervise(assignment) => {
            supervisor::run(&here, assignment, None, signals, starter).await
        }
        DaemonTask::RunBatch(name) => {
            let (runner, assignment) = BatchRunner::open(&here.home, &name)?;
            supervisor::run(&here, assignment, Some(runner), signals, starter).await
        }
        DaemonTask::Forward(order) => {
            forwarder::run(Machines::new(here), order, signals, starter).await
        }
    }
}
