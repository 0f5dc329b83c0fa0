//! Reading an endpoint's logs, and watching a supervisor's as it is written.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::client::Client;
use super::elsewhere::Request;
use crate::error::Result;
use crate::logging::{self, ThreadLog};
use crate::os::log_writer::LogFile;
use crate::supervisor::{EndpointDir, Pointer};
use crate::types::status::Event;

const CHECK_EVERY: Duration = Duration::from_millis(300);

const PARTS_READ_AHEAD: usize = 64;

/// One of an endpoint's logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Log {
    /// What its jobs have printed.
    Jobs,
    /// Each command that was run, and each decision with its reason.
    Supervisor,
    /// A line for each request.
    Requests,
}

/// Reads a log from its oldest line on. The text may hold another program's escape sequences.
#[derive(Debug)]
pub struct LogReader {
    source: LogSource,
}

#[derive(Debug)]
enum LogSource {
    Here(FileReader),
    Elsewhere {
        /// What there was when it was opened.
        backlog: Vec<String>,
        later: mpsc::Receiver<String>,
        _receiving: AbortOnDropHandle<()>,
    },
}

#[derive(Debug)]
struct FileReader {
    folder: EndpointDir,
    log: LogFile,
    /// The part that is being read.
    file: Option<File>,
    unfinished: Vec<u8>,
}

impl Client {
    /// The logs matter most when something is wrong, so they can be read even if the endpoint's state cannot.
    ///
    /// # Errors
    ///
    /// If there is no such endpoint.
    pub async fn logs(&self, name: &str, log: Log) -> Result<LogReader> {
        if let Some(pointer) = self.pointer(name)? {
            return self.log_elsewhere(&pointer, log).await;
        }
        let folder = self.folder(name)?;
        // This fetches the last words of jobs that have ended unseen.
        self.current(&folder).await.ok();
        let log = match log {
            Log::Jobs => folder.job_log(),
            Log::Supervisor => folder.supervisor_log(),
            Log::Requests => folder.request_log(),
        };
        let reader = FileReader {
            folder,
            file: File::open(log.older_part()).ok(),
            log,
            unfinished: Vec::new(),
        };
        Ok(LogReader {
            source: LogSource::Here(reader),
        })
    }

    async fn log_elsewhere(&self, pointer: &Pointer, log: Log) -> Result<LogReader> {
        let mut session = self
            .session(
                pointer,
                &Request::Logs {
                    name: pointer.name().into(),
                    log,
                },
            )
            .await?;
        let mut backlog = Vec::new();
        while let Some(Some(lines)) = session.next_part(|event| self.tell(event)).await? {
            backlog.push(lines);
        }
        let (sender, later) = mpsc::channel(PARTS_READ_AHEAD);
        let client = self.clone();
        let receive = async move {
            loop {
                match session.next_part(drop).await {
                    Ok(Some(lines)) => drop(sender.send(lines).await),
                    Ok(None) => return,
                    Err(error) => {
                        return client
                            .tell(Event::Warning(format!("the log is cut short: {error:#}")));
                    }
                }
            }
        };
        let source = LogSource::Elsewhere {
            backlog,
            later,
            _receiving: AbortOnDropHandle::new(tokio::spawn(receive)),
        };
        Ok(LogReader { source })
    }
}

impl LogReader {
    /// The whole lines that have been written since the last call, without the last newline. `None` if there are none.
    pub fn read(&mut self) -> Option<String> {
        match &mut self.source {
            LogSource::Here(reader) => reader.read(),
            LogSource::Elsewhere { backlog, later, .. } => {
                let mut parts = std::mem::take(backlog);
                parts.extend(std::iter::from_fn(|| later.try_recv().ok()));
                (!parts.is_empty()).then(|| parts.join("\n"))
            }
        }
    }

    /// As [`read`](Self::read), but it waits for more. `None` once the endpoint has no supervisor to write any.
    pub async fn follow(&mut self) -> Option<String> {
        if let Some(lines) = self.read() {
            return Some(lines);
        }
        match &mut self.source {
            LogSource::Here(reader) => reader.follow().await,
            LogSource::Elsewhere { later, .. } => later.recv().await,
        }
    }
}

impl FileReader {
    fn read(&mut self) -> Option<String> {
        let current = File::open(&self.log.path).ok();
        self.read_on();
        let inode = |file: &Option<File>| {
            file.as_ref()
                .and_then(|file| file.metadata().ok())
                .map(|file| file.ino())
        };
        if current.is_some() && inode(&current) != inode(&self.file) {
            self.file = current;
            self.read_on();
        }
        let end = memchr::memrchr(b'\n', &self.unfinished)?;
        let lines: Vec<_> = self.unfinished.drain(..=end).collect();
        Some(String::from_utf8_lossy(&lines[..end]).into())
    }

    async fn follow(&mut self) -> Option<String> {
        loop {
            let may_grow = self
                .folder
                .record()
                .is_ok_and(|record| record.is_supervised());
            let lines = self.read();
            if lines.is_some() || !may_grow {
                return lines;
            }
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }

    fn read_on(&mut self) {
        if let Some(file) = &mut self.file {
            file.read_to_end(&mut self.unfinished).ok();
        }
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
