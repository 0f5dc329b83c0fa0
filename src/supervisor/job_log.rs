//! The copy of the jobs' output that is kept with the endpoint.

use std::collections::BTreeMap;

use crate::os::log_writer::{LogFile, LogWriter};

pub(super) struct JobLog {
    writer: LogWriter,
    /// The job whose lines are the last in the file.
    current: Option<u32>,
    /// The last line of each job that came over its link.
    last_lines: BTreeMap<u32, String>,
}

/// A job's number, and its id as the scheduler shows it.
#[derive(Clone, Copy)]
pub(super) struct Author<'a> {
    pub number: u32,
    pub id: &'a str,
}

impl JobLog {
    pub fn open(file: LogFile) -> Self {
        Self { writer: LogWriter::to_file(file), current: None, last_lines: BTreeMap::new() }
    }

    /// `skipped` counts the lines before this one that the agent no longer had.
    pub fn add_line(&mut self, job: Author, skipped: u64, line: String) {
        if skipped > 0 {
            self.write(job, format!("[{skipped} lines were skipped]"));
        }
        self.write(job, line.clone());
        self.last_lines.insert(job.number, line);
    }

    /// Adds what follows the link's last line in a job's output: the agent's farewell, and the scheduler's.
    pub fn add_rest(&mut self, job: Author, was_linked: bool, output: &str) {
        let rest = match self.last_lines.remove(&job.number) {
            Some(last) => output.rsplit_once(&last).map_or("", |(_, rest)| rest),
            None if was_linked => "",
            None => output,
        };
        if !rest.trim().is_empty() {
            self.write(job, rest.trim().into());
        }
    }

    fn write(&mut self, job: Author, text: String) {
        if self.current.replace(job.number) != Some(job.number) {
            self.writer.add(format!("==> job {} <==", job.id));
        }
        self.writer.add(text);
    }

    pub async fn flush(&self) {
        self.writer.flush().await;
    }
}
