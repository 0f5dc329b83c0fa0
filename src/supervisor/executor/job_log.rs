//! The copy of the jobs' output that is kept with the endpoint.

use std::collections::BTreeMap;

use crate::os::log_writer::{LogFile, LogWriter};
use crate::supervisor::planner::Job;
use crate::types::JobId;

pub(super) struct JobLog {
    writer: LogWriter,
    /// The job whose lines are the last in the file.
    current: Option<JobId>,
    /// The last line of each job that came over its link.
    last_lines: BTreeMap<JobId, String>,
}

impl JobLog {
    pub fn open(file: LogFile) -> Self {
        Self {
            writer: LogWriter::to_file(file),
            current: None,
            last_lines: BTreeMap::new(),
        }
    }

    /// `skipped` counts the lines before this one that the agent no longer had.
    pub fn add_line(&mut self, job: &Job, skipped: u64, line: String) {
        if skipped > 0 {
            self.write(job, format!("[{skipped} lines were skipped]"));
        }
        self.write(job, line.clone());
        self.last_lines.insert(job.id, line);
    }

    /// Adds what follows the link's last line in a job's output: the agent's last words, and the scheduler's.
    pub fn add_rest(&mut self, job: &Job, was_linked: bool, output: &str) {
        let rest = match self.last_lines.remove(&job.id) {
            Some(last) => output.rsplit_once(&last).map_or("", |(_, rest)| rest),
            None if was_linked => "",
            None => output,
        };
        if !rest.trim().is_empty() {
            self.write(job, rest.trim().into());
        }
    }

    fn write(&mut self, job: &Job, text: String) {
        if self.current.replace(job.id) != Some(job.id) {
            self.writer
                .add(format!("==> job {} <==", job.shown_id().unwrap_or("?")));
        }
        self.writer.add(text);
    }

    pub async fn flush(&self) {
        self.writer.flush().await;
    }
}
