//! `logs`.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::Printer;
use super::arguments::Logs;
use crate::error::Result;
use crate::os::log_writer::LogFile;
use crate::spec::config::Home;
use crate::supervisor::record::Folder;
use crate::supervisor::unattended;
use crate::text::printable;

const CHECK_EVERY: Duration = Duration::from_millis(300);

pub(super) async fn logs(home: &Home, arguments: &Logs, printer: &Printer) -> Result<()> {
    // The logs matter most when something is wrong, so they are shown even if the state cannot be read.
    let folder = Folder::choose(home, arguments.endpoint.name.as_deref())?;
    let mut record = folder.read().ok().flatten();
    if let Some(found) = record {
        record = Some(unattended::refresh(&folder, found).await);
    }
    let (log, nothing) = if arguments.supervisor {
        (folder.supervisor_log(), "no supervisor has logged anything")
    } else if arguments.requests {
        (folder.request_log(), "no request has been logged")
    } else {
        (folder.job_log(), "no job has printed anything")
    };
    let mut reader = Reader { file: File::open(log.older_part()).ok(), log, unfinished: Vec::new() };
    let mut has_printed = false;
    loop {
        if let Some(lines) = reader.new_lines() {
            printer.data(printable(&lines));
            has_printed = true;
        }
        if !arguments.follow || !record.as_ref().is_some_and(|record| record.is_supervised()) {
            break;
        }
        tokio::time::sleep(CHECK_EVERY).await;
        record = folder.read().ok().flatten().or(record);
    }
    if !has_printed {
        let state = record.map(|record| format!("; the endpoint is {}: {}", record.status.state, record.status.detail));
        printer.note("note", format!("{nothing}{}", state.unwrap_or_default()));
    }
    Ok(())
}

/// Follows a log from its older part on, and each time that it is begun again.
struct Reader {
    log: LogFile,
    file: Option<File>,
    unfinished: Vec<u8>,
}

impl Reader {
    fn new_lines(&mut self) -> Option<String> {
        let current = File::open(&self.log.path).ok();
        self.read_on();
        let inode = |file: &Option<File>| file.as_ref().and_then(|file| file.metadata().ok()).map(|file| file.ino());
        if current.is_some() && inode(&current) != inode(&self.file) {
            self.file = current;
            self.read_on();
        }
        let end = memchr::memrchr(b'\n', &self.unfinished)?;
        let lines: Vec<_> = self.unfinished.drain(..=end).collect();
        Some(String::from_utf8_lossy(&lines[..end]).into())
    }

    fn read_on(&mut self) {
        if let Some(file) = &mut self.file {
            file.read_to_end(&mut self.unfinished).ok();
        }
    }
}
