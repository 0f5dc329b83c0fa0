//! Reading an endpoint's logs, and watching a supervisor's as it is written.

use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::client::Client;
use crate::control::Log;
use crate::control::calls::{LogPart, ReadLog};
use crate::error::Result;
use crate::logging::{self, ThreadLog};
use crate::types::status::Event;

const PARTS_READ_AHEAD: usize = 64;

/// Reads a log from its oldest line on. The text may hold another program's escape sequences.
#[derive(Debug)]
pub struct LogReader {
    /// What there was when it was opened.
    backlog: Vec<String>,
    later: mpsc::Receiver<String>,
    _receiving: AbortOnDropHandle<()>,
}

impl Client {
    /// The logs matter most when something is wrong, so they can be read even if the endpoint's state cannot.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint.
    pub async fn logs(&self, name: &str, log: Log) -> Result<LogReader> {
        let control = self.control(name)?;
        let mut reading = control
            .start(ReadLog {
                name: name.into(),
                log,
            })
            .await?;
        let mut backlog = Vec::new();
        while let Some(LogPart::Lines(lines)) =
            reading.next_part(|event| control.emit(event)).await?
        {
            backlog.push(lines);
        }

        let (sender, later) = mpsc::channel(PARTS_READ_AHEAD);
        let receive = async move {
            loop {
                match reading.next_part(drop).await {
                    Ok(Some(LogPart::Lines(lines))) => drop(sender.send(lines).await),
                    Ok(Some(LogPart::CaughtUp)) => {}
                    Ok(None) => return,
                    Err(error) => {
                        return control
                            .emit(Event::Warning(format!("the log is cut short: {error:#}")));
                    }
                }
            }
        };
        Ok(LogReader {
            backlog,
            later,
            _receiving: AbortOnDropHandle::new(tokio::spawn(receive)),
        })
    }
}

impl LogReader {
    /// The whole lines that have arrived since the last call, without the last newline. `None` if there are none.
    pub fn read(&mut self) -> Option<String> {
        let mut parts = std::mem::take(&mut self.backlog);
        parts.extend(std::iter::from_fn(|| self.later.try_recv().ok()));
        (!parts.is_empty()).then(|| parts.join("\n"))
    }

    /// As [`read`](Self::read), but it waits for more. `None` once the endpoint has no supervisor to write any.
    pub async fn follow(&mut self) -> Option<String> {
        if let Some(lines) = self.read() {
            return Some(lines);
        }
        self.later.recv().await
    }
}

/// Shows each command that llmjob runs and each decision, as `-v` does: those of every supervisor that this process
/// starts from now on, and those of this thread while the value lives. A process has only one way of showing them.
#[must_use]
pub struct LogEcho {
    log: ThreadLog,
}

impl LogEcho {
    /// `show` is given one or more lines at a time, on a thread of its own.
    pub fn start(show: impl Fn(&str) + Send + Sync + 'static) -> Self {
        logging::echo_with(show);
        Self {
            log: ThreadLog::open(None),
        }
    }

    /// Waits until this thread's lines have been shown.
    pub async fn flush(&self) {
        self.log.flush().await;
    }
}

impl std::fmt::Debug for LogEcho {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LogEcho").finish_non_exhaustive()
    }
}
