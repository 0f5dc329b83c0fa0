//! A supervisor in a process of its own.

use futures_util::StreamExt;
use tokio::signal::unix::SignalKind;

use super::batch_runner::BatchRunner;
use super::starter::Starter;
use crate::config::Supervision;
use crate::control::ThisMachine;
use crate::error::{Error, Result};
use crate::os::signals::Terminations;
use crate::supervisor::{Assignment, Handle};
use crate::types::status::{Event, State};

/// Returns why the endpoint has ended.
pub(super) async fn run(
    here: &ThisMachine,
    assignment: Assignment,
    batch: Option<BatchRunner>,
    signals: Terminations,
    starter: &mut Starter,
) -> Result<Error> {
    // If the folder has gone, the claim says whether that matters.
    if let Some(folder) = assignment.folder(&here.home) {
        std::env::set_current_dir(folder).ok();
    }
    let supervisor = Handle::launch(here.home.clone(), assignment, here.prompter.clone()).await?;
    starter.report_started();
    let run_batch = async {
        if let Some(batch) = batch {
            batch.run(&supervisor).await;
        }
    };
    tokio::join!(attend(here, &supervisor, signals, starter), run_batch);
    supervisor.wait().await?;
    Ok(supervisor.status().ended_before("it was ready"))
}

/// Passes its events on to the starter, and signals on to it, until it has ended.
async fn attend(
    here: &ThisMachine,
    supervisor: &Handle,
    mut signals: Terminations,
    starter: &mut Starter,
) {
    let mut events = supervisor.events();
    let mut is_stopping = false;
    loop {
        let event = tokio::select! {
            event = events.next() => event,
            signal = signals.next() => {
                // These come from a node that shuts down or tidies up, and are not the owner's word. The jobs linger.
                if supervisor.supervision != Supervision::Attended && signal != SignalKind::interrupt() {
                    std::process::exit(0);
                }
                if is_stopping {
                    supervisor.force_stop();
                } else {
                    supervisor.stop();
                }
                is_stopping = true;
                continue;
            }
        };
        let Some(event) = event else {
            return;
        };
        let state = match &event {
            Event::Changed(change) => Some(change.state),
            _ => None,
        };
        // The end is reported once, as the outcome.
        if !starter.is_waiting() || matches!(state, Some(State::Ended | State::Detached)) {
            continue;
        }
        here.emit(event);
        let is_ready = matches!(state, Some(State::Ready | State::Idle));
        if !is_stopping && (is_ready || starter.is_content_with_queue(&supervisor.status())) {
            starter.reply(Ok(supervisor.url.clone()));
        }
    }
}
