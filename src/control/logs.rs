//! Following one of an endpoint's logs on this machine, across its rotations.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::calls::{Log, LogPart, ReadLog};
use super::this_machine::ThisMachine;
use crate::config::Supervision;
use crate::error::{Error, Result};
use crate::os;
use crate::os::log_writer::LogFile;
use crate::rpc::Parts;

const CHECK_EVERY: Duration = Duration::from_millis(300);
const LINES_IN_A_PART: usize = 500;

struct LogFollower {
    log: LogFile,
    /// The part that is being read.
    file: Option<File>,
    unfinished: Vec<u8>,
}

impl ThisMachine {
    /// The logs matter most when something is wrong, so they can be read even if the endpoint's state cannot.
    pub(super) async fn follow_log(&self, call: &ReadLog, parts: &Parts<LogPart>) -> Result<()> {
        let dir = self.dir(&call.name)?;
        // This fetches the last output of jobs that have ended unseen.
        self.current(&call.name).await.ok();
        let log = match call.log {
            Log::Jobs => dir.job_log(),
            Log::Supervisor => dir.supervisor_log(),
            Log::Requests => dir.request_log(),
        };
        let is_in_place = dir
            .record()
            .is_ok_and(|record| record.desired.supervision == Supervision::BatchInPlace);
        if matches!(call.log, Log::Jobs) && is_in_place && self.has_remote_caller {
            let problem = format!("an engine may quote the rows of {} in its log", call.name);
            return Err(Error::new(problem).with_hint(format!(
                "read it on {}, in {}",
                os::hostname(),
                log.path.display()
            )));
        }
        let mut follower = LogFollower {
            file: File::open(log.older_part()).ok(),
            log,
            unfinished: Vec::new(),
        };
        follower.send_new_lines(parts);
        parts.send(LogPart::CaughtUp);
        loop {
            let may_grow = dir.record().is_ok_and(|record| record.is_supervised());
            follower.send_new_lines(parts);
            if !may_grow {
                return Ok(());
            }
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }
}

impl LogFollower {
    fn send_new_lines(&mut self, parts: &Parts<LogPart>) {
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

        let Some(end) = memchr::memrchr(b'\n', &self.unfinished) else {
            return;
        };
        let text = String::from_utf8_lossy(&self.unfinished[..end]);
        for lines in text.split('\n').collect::<Vec<_>>().chunks(LINES_IN_A_PART) {
            parts.send(LogPart::Lines(lines.join("\n")));
        }
        self.unfinished.drain(..=end);
    }

    fn read_on(&mut self) {
        if let Some(file) = &mut self.file {
            file.read_to_end(&mut self.unfinished).ok();
        }
    }
}
