//! The command as a child of the Python package, which shows what it says and answers its questions.

use std::io::Write;
use std::time::Duration;

use clap::error::{ContextKind, ErrorKind};
use rustix::process::{Signal, getpid, kill_process};
use serde::Serialize;

const CHECK_GAP: Duration = Duration::from_millis(200);

/// One line of stderr. `python/llmjob/_command.py` reads these.
#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum PythonMessage<'a> {
    Line {
        label: &'a str,
        text: &'a str,
    },
    Progress {
        text: &'a str,
    },
    /// Answered on stdin, by a JSON string or null.
    Question {
        text: &'a str,
        is_secret: bool,
    },
    Error {
        text: String,
        hint: &'a str,
        is_usage: bool,
    },
    /// Both are flags.
    UnknownOption {
        option: String,
        suggestion: Option<String>,
    },
    /// It has succeeded. An interpreter that ignores SIGCHLD cannot learn that from its exit status.
    Done,
}

impl PythonMessage<'_> {
    pub fn send(&self) {
        let line = serde_json::to_string(self).unwrap_or_default() + "\n";
        std::io::stderr().write_all(line.as_bytes()).ok();
    }
}

/// For a command line that could not be parsed, in which the package's own flag comes first.
pub(super) fn report_unknown_option(error: &clap::Error) {
    let is_driven = std::env::args_os()
        .nth(1)
        .is_some_and(|first| first.as_encoded_bytes().starts_with(b"--driven-by="));
    let part = |kind| error.get(kind).map(ToString::to_string);
    if is_driven
        && error.kind() == ErrorKind::UnknownArgument
        && let Some(option) = part(ContextKind::InvalidArg)
    {
        PythonMessage::UnknownOption {
            option,
            suggestion: part(ContextKind::SuggestedArg),
        }
        .send();
    }
}

pub(super) fn ask(text: &str, is_secret: bool) -> Option<String> {
    PythonMessage::Question { text, is_secret }.send();
    serde_json::from_str(&std::io::stdin().lines().next()?.ok()?).ok()?
}

/// A pipe would not tell of its end: the workers that an interpreter forks hold its pipes open too.
pub(super) fn terminate_after(parent: u32) {
    std::thread::spawn(move || {
        while std::os::unix::process::parent_id() == parent {
            std::thread::sleep(CHECK_GAP);
        }
        kill_process(getpid(), Signal::TERM).ok();
    });
}
