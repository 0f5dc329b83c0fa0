//! Reading an endpoint's logs, and watching a supervisor's as it is written.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::client::Client;
use crate::error::Result;
use crate::logging::{self, ThreadLog};
use crate::os::log_writer::LogFile;
use crate::supervisor::{Folder, detached};

const CHECK_EVERY: Duration = Duration::from_millis(300);

/// One of an endpoint's logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    folder: Folder,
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
        let folder = self.folder(name)?;
        // This fetches the last words of jobs that have ended unseen.
        if let Ok(record) = folder.record() {
            detached::refresh(&folder, record).await;
        }
        let log = match log {
            Log::Jobs => folder.job_log(),
            Log::Supervisor => folder.supervisor_log(),
            Log::Requests => folder.request_log(),
        };
        Ok(LogReader {
            folder,
            file: File::open(log.older_part()).ok(),
            log,
            unfinished: Vec::new(),
        })
    }
}

impl LogReader {
    /// The whole lines that have been written since the last call, without the last newline. `None` if there are none.
    pub fn read(&mut self) -> Option<String> {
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

    /// As [`read`](Self::read), but it waits for more. `None` once the endpoint has no supervisor to write any.
    pub async fn follow(&mut self) -> Option<String> {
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
