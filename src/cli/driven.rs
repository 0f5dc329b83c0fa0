//! The command as a child of the Python package, which starts it as `llmjob --driven-by=PID`. Its arguments and the
//! answers to ssh's questions then come on stdin, its stderr is JSON lines, and it is terminated when that process ends.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use clap::error::{ContextKind, ErrorKind};
use percent_encoding::percent_decode_str;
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

/// The package's process, if that has started this one.
pub(super) fn driver() -> Option<u32> {
    let first = std::env::args_os().nth(1)?;
    first.to_str()?.strip_prefix("--driven-by=")?.parse().ok()
}

/// They hold prompts and secrets, which `ps` would show to all. So they come as a line of percent-encoded words.
pub(super) fn read_arguments() -> Vec<OsString> {
    let line = std::io::stdin().lines().next().and_then(Result::ok);
    let decoded = |word| OsString::from_vec(percent_decode_str(word).collect());
    line.unwrap_or_default().split(' ').map(decoded).collect()
}

pub(super) fn report_unknown_option(error: &clap::Error) {
    let part = |kind| error.get(kind).map(ToString::to_string);
    if error.kind() == ErrorKind::UnknownArgument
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
