//! Writing a log on a thread of its own, so that a slow disk never holds up the thread that forwards tokens.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

/// Lines that may wait for the disk. Any more are dropped, and counted.
const MAX_QUEUE_LENGTH: usize = 4096;
/// Lines gather for this long between writes, which spares a busy log a wake-up for each.
const GATHERING_TIME: Duration = Duration::from_millis(20);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct LogWriter {
    queue: SyncSender<LogCommand>,
    dropped: Arc<AtomicU64>,
}

enum LogCommand {
    Line(String),
    /// Its sender is dropped once all that came before has been written.
    Flush(mpsc::Sender<()>),
}

impl LogWriter {
    /// `write` is given whole lines. Its thread ends with the last clone of the writer.
    pub fn start(write: impl FnMut(&str) + Send + 'static) -> Self {
        let (queue, messages) = mpsc::sync_channel(MAX_QUEUE_LENGTH);
        let dropped = Arc::<AtomicU64>::default();
        let counted = dropped.clone();
        // Without a thread the lines are lost, and nothing else.
        std::thread::Builder::new()
            .name("log".into())
            .spawn(move || drain(&messages, &counted, write))
            .ok();
        Self { queue, dropped }
    }

    pub fn to_file(file: LogFile) -> Self {
        Self::start(move |lines| file.append(lines))
    }

    /// Never blocks.
    pub fn add(&self, line: String) {
        if self.queue.try_send(LogCommand::Line(line)).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Waits until the lines so far have been written, unless the disk hangs.
    pub async fn flush(&self) {
        let (written, waiting) = mpsc::channel();
        if self.queue.try_send(LogCommand::Flush(written)).is_ok() {
            tokio::task::spawn_blocking(move || waiting.recv_timeout(FLUSH_TIMEOUT))
                .await
                .ok();
        }
    }
}

fn drain(messages: &Receiver<LogCommand>, dropped: &AtomicU64, mut write: impl FnMut(&str)) {
    while let Ok(first) = messages.recv() {
        let mut lines = String::new();
        let mut flushes = Vec::new();
        for message in std::iter::once(first).chain(messages.try_iter().take(MAX_QUEUE_LENGTH)) {
            match message {
                LogCommand::Line(line) => lines.extend([line.as_str(), "\n"]),
                LogCommand::Flush(written) => flushes.push(written),
            }
        }
        let lost = dropped.swap(0, Relaxed);
        if lost > 0 {
            lines += &format!(
                "[{lost} lines were dropped: they came faster than they could be written]\n"
            );
        }
        if !lines.is_empty() {
            write(&lines);
        }
        drop(flushes);
        std::thread::sleep(GATHERING_TIME);
    }
}

/// A log of bounded size. When it is full it is begun again, and one older part is kept.
#[derive(Clone, Debug)]
pub(crate) struct LogFile {
    pub path: PathBuf,
}

impl LogFile {
    const MAX_PART_BYTES: u64 = 4 << 20;

    pub fn at(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().into(),
        }
    }

    pub fn older_part(&self) -> PathBuf {
        let mut name = self.path.clone().into_os_string();
        name.push(".1");
        name.into()
    }

    /// A full disk loses lines, and nothing else.
    pub fn append(&self, lines: &str) {
        let length = fs::metadata(&self.path).map_or(0, |file| file.len());
        if length + lines.len() as u64 > Self::MAX_PART_BYTES {
            fs::rename(&self.path, self.older_part()).ok();
        }
        if let Ok(mut file) = File::options().create(true).append(true).open(&self.path) {
            file.write_all(lines.as_bytes()).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_that_hangs_costs_lines_and_no_time_and_the_loss_is_told() {
        let (disk, written) = mpsc::sync_channel(0);
        let writer = LogWriter::start(move |lines| drop(disk.send(lines.to_owned())));
        let count = 4 * MAX_QUEUE_LENGTH;
        for _ in 0..count {
            writer.add("x".into());
        }
        drop(writer);
        let text: String = written.iter().collect();
        let lines_in = |line: &str| {
            line.strip_prefix('[')
                .map_or(1, |told| told.split(' ').next().unwrap().parse().unwrap())
        };
        assert!(text.contains("lines were dropped"));
        assert_eq!(text.lines().map(lines_in).sum::<usize>(), count);
    }

    #[test]
    fn a_log_keeps_its_latest_lines_in_two_bounded_parts() {
        let folder = tempfile::tempdir().unwrap();
        let log = LogFile::at(folder.path().join("log"));
        for letter in 'a'..='k' {
            log.append(&(letter.to_string().repeat((1 << 20) - 1) + "\n"));
        }
        let letters = |path| {
            fs::read_to_string(path)
                .unwrap()
                .lines()
                .map(|line| &line[..1])
                .collect::<String>()
        };
        assert_eq!(
            [letters(log.older_part()), letters(log.path)],
            ["efgh", "ijk"]
        );
    }
}
