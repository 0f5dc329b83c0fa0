//! Where `tracing`'s events go: each command that is run, and each decision with its reason.
//!
//! No event may hold a prompt, an answer or a key. An engine's own words can quote a prompt, so they are left out too.

use std::io;
use std::sync::{Arc, Mutex, OnceLock};

use tracing::dispatcher::DefaultGuard;
use tracing::instrument::WithSubscriber;
use tracing::{Dispatch, Level};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::os::lock;
use crate::os::log_writer::{LogFile, LogWriter};

/// Of another program's answer, a log holds this many characters.
const MAX_EXCERPT_LENGTH: usize = 2000;

type Echo = Arc<dyn Fn(&str) + Send + Sync>;

static ECHO: OnceLock<Echo> = OnceLock::new();

/// Shows the lines of every log that this process opens from now on, as `-v` does.
pub(crate) fn echo_with(show: impl Fn(&str) + Send + Sync + 'static) {
    ECHO.set(Arc::new(show)).ok();
}

pub(crate) fn echo(lines: &str) {
    if let Some(show) = ECHO.get() {
        show(lines);
    }
}

pub(crate) fn is_echoed() -> bool {
    ECHO.get().is_some()
}

/// Takes the events of the thread that opened it, until it is dropped.
pub(crate) struct ThreadLog {
    writer: LogWriter,
    _installed: DefaultGuard,
}

impl ThreadLog {
    /// Without a file, the lines are only echoed.
    pub fn open(file: Option<LogFile>) -> Self {
        let writer = LogWriter::start(move |lines| {
            if let Some(file) = &file {
                file.append(lines);
            }
            echo(lines.trim_end());
        });
        Self {
            _installed: tracing::dispatcher::set_default(&dispatch_to(writer.clone())),
            writer,
        }
    }

    pub async fn flush(&self) {
        self.writer.flush().await;
    }
}

fn dispatch_to(writer: LogWriter) -> Dispatch {
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(move || EventWriter(writer.clone()));
    // Libraries' events can hold headers.
    let only_ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), Level::INFO);
    Dispatch::new(tracing_subscriber::registry().with(lines).with(only_ours))
}

/// Does some work, and also returns the lines that it logged.
pub(crate) async fn captured<T>(work: impl Future<Output = T>) -> (T, String) {
    let text = Arc::new(Mutex::new(String::new()));
    let so_far = text.clone();
    let writer = LogWriter::start(move |lines| {
        lock(&so_far).push_str(lines);
        echo(lines.trim_end());
    });
    let outcome = work.with_subscriber(dispatch_to(writer.clone())).await;
    writer.flush().await;
    (outcome, std::mem::take(&mut *lock(&text)))
}

/// Each event comes in one write.
struct EventWriter(LogWriter);

impl io::Write for EventWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        self.0.add(
            String::from_utf8_lossy(event)
                .trim_end()
                .replace('\n', "\\n"),
        );
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// As much of a program's answer as belongs in a log. `None` if it said nothing.
pub(crate) fn excerpt(answer: &str) -> Option<String> {
    let answer = answer.trim();
    match answer.char_indices().nth(MAX_EXCERPT_LENGTH) {
        Some((end, _)) => Some(format!(
            "{}... and {} more bytes",
            &answer[..end],
            answer.len() - end
        )),
        None => Some(answer.to_owned()).filter(|answer| !answer.is_empty()),
    }
}

/// A command line without the values of variables, which `sbatch --export=ALL,TOKEN=secret` would show.
pub(crate) fn command_line(argv: &[String]) -> String {
    let mut shown = Vec::new();
    let mut follows_export = false;
    for word in argv {
        let variables = if follows_export {
            Some(word.as_str())
        } else {
            word.strip_prefix("--export=")
        };
        shown.push(
            match variables.and_then(|variables| variables.split_once('=')) {
                Some((_, values)) => format!("{}...", &word[..word.len() - values.len()]),
                None => word.clone(),
            },
        );
        follows_export = word == "--export";
    }
    crate::text::quote_all(&shown)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_values_of_exported_variables_are_left_out() {
        let argv = [
            "sbatch",
            "--export=ALL",
            "--export=ALL,A=secret,B=2",
            "--export",
            "C=secret",
            "--qos=a=b",
        ];
        assert_eq!(
            command_line(&argv.map(String::from)),
            "sbatch --export=ALL --export=ALL,A=... --export 'C=...' --qos=a=b"
        );
    }
}
