//! The job's log. It goes to the job's output, up to a limit, and its recent lines are kept for the supervisor.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use tokio::sync::watch;

use crate::os::log_writer::LogWriter;
use crate::types::units::Size;

const KEPT_LINES: usize = 2000;
const MAX_LINE_LENGTH: usize = 2000;
/// The job's output lies in the user's quota. Past this it gets nothing more, but for the last lines at the end.
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
const LAST_LINES: usize = 100;

#[derive(Clone)]
pub(super) struct AgentLog {
    lines: Arc<watch::Sender<LogLines>>,
    output: LogWriter,
}

#[derive(Default)]
pub(super) struct LogLines {
    recent: VecDeque<String>,
    /// How many there have been.
    count: u64,
    /// The bytes that have gone to the job's output.
    written: u64,
    /// The number of the first line that did not.
    first_withheld: Option<u64>,
}

impl LogLines {
    /// The lines that are still kept, from number `first` on.
    pub fn since(&self, first: u64) -> impl Iterator<Item = (u64, &String)> {
        let oldest = self.count - self.recent.len() as u64;
        (oldest..)
            .zip(&self.recent)
            .skip(first.saturating_sub(oldest) as usize)
    }
}

impl AgentLog {
    pub fn to_stderr() -> Self {
        // A full disk must not end a job that can still serve.
        let output = LogWriter::start(|lines| {
            std::io::stderr().write_all(lines.as_bytes()).ok();
        });
        Self {
            lines: Arc::default(),
            output,
        }
    }

    /// A line of the agent's own.
    pub fn say(&self, words: impl std::fmt::Display) {
        self.add(&format!("llmjob {:.0}: {words}", jiff::Timestamp::now()));
    }

    pub fn add(&self, line: &str) {
        let line: String = line.chars().take(MAX_LINE_LENGTH).collect();
        self.lines.send_modify(|lines| {
            if lines.written < MAX_OUTPUT_BYTES {
                lines.written += line.len() as u64 + 1;
                self.output.add(line.clone());
            } else if lines.first_withheld.is_none() {
                lines.first_withheld = Some(lines.count);
                let limit = Size(MAX_OUTPUT_BYTES).rounded();
                self.output.add(format!(
                    "llmjob: this output has reached {limit}; `llmjob logs` has the latest lines"
                ));
            }
            lines.count += 1;
            lines.recent.push_back(line);
            if lines.recent.len() > KEPT_LINES {
                lines.recent.pop_front();
            }
        });
    }

    /// Writes out the last lines, which tell why the job ended.
    pub async fn close(&self) {
        self.output.flush().await;
        let first_withheld = self.lines.borrow().first_withheld;
        if let Some(first) = first_withheld {
            let withheld = self.lines.borrow().count - first;
            self.output
                .add(self.tail(LAST_LINES.min(withheld as usize)));
            self.output.flush().await;
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<LogLines> {
        self.lines.subscribe()
    }

    fn tail(&self, count: usize) -> String {
        let lines = self.lines.borrow();
        let last = lines.since(lines.count.saturating_sub(count as u64));
        last.map(|(_, line)| line.as_str())
            .collect::<Vec<_>>()
            .join("\n")
    }
}
