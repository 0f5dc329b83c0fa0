//! An endpoint in the foreground: its events are printed, and signals stop it.

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use llmjob::{Endpoint, Event, Result, State, Terminations};
use tokio::signal::unix::SignalKind;

use super::{Printer, describe};

pub(super) struct Attended<'a> {
    endpoint: &'a Endpoint,
    events: BoxStream<'static, Event>,
    signals: Terminations,
    is_interrupted: bool,
    /// Whether another program has the terminal.
    is_behind: bool,
    has_shown_ready: bool,
    printer: &'a Printer,
}

impl<'a> Attended<'a> {
    /// `signals` must have been listened for since before the endpoint started.
    pub fn new(endpoint: &'a Endpoint, signals: Terminations, printer: &'a Printer) -> Self {
        Self {
            endpoint,
            events: endpoint.events().boxed(),
            signals,
            is_interrupted: false,
            is_behind: false,
            has_shown_ready: false,
            printer,
        }
    }

    /// Attends to the endpoint while `work` runs, which must not outlast the endpoint for long.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                Some(event) = self.events.next() => self.print(&event),
                signal = self.signals.next() => self.stop(signal),
                outcome = &mut work => return outcome,
            }
        }
    }

    /// Returns once the endpoint is ready, and has been shown to be.
    pub async fn ready(&mut self) -> Result<()> {
        let endpoint = self.endpoint;
        self.during(endpoint.ready()).await?;
        while !self.has_shown_ready
            && let Some(event) = self.events.next().await
        {
            self.print(&event);
        }
        Ok(())
    }

    /// As [`during`](Self::during), for a program that has the terminal to itself. Events are printed after it, and Ctrl-C is left to it.
    pub async fn behind<T>(&mut self, program: impl Future<Output = T>) -> T {
        self.printer.hold();
        self.is_behind = true;
        let outcome = self.during(program).await;
        self.is_behind = false;
        self.printer.release();
        outcome
    }

    fn print(&mut self, event: &Event) {
        self.has_shown_ready |= matches!(event, Event::Changed(change) if matches!(change.state, State::Ready | State::Idle));
        // The end is told once: as the error, or by `finish`.
        if !matches!(event, Event::Changed(change) if matches!(change.state, State::Ended | State::Detached))
        {
            self.printer.event(event);
        }
    }

    fn stop(&mut self, signal: SignalKind) {
        if self.is_behind && signal == SignalKind::interrupt() {
            return;
        }
        // A terminal that closes sends more than one hang-up, and that is no sign of impatience.
        if self.is_interrupted && signal == SignalKind::interrupt() {
            self.endpoint.force_stop();
        } else {
            self.endpoint.stop();
        }
        self.is_interrupted = true;
    }

    /// Waits for the endpoint to end, and reports how it did.
    pub async fn finish(mut self) -> Result<()> {
        let endpoint = self.endpoint;
        let outcome = self.during(endpoint.wait()).await;
        let status = endpoint.status();
        if outcome.is_ok() {
            self.printer.note("ended", &status.detail);
        }
        if status.jobs.iter().any(|job| job.started_at.is_some()) {
            self.printer.note("used", describe::cost(&status));
        }
        outcome.map(|_| ())
    }
}
