//! The command that the user has asked to be run when an endpoint first becomes ready.

use std::io::{self, Read, Seek};
use std::process::Stdio;

use tokio::process::Command;

use super::variables::Variables;
use crate::text::last_lines;
use crate::types::status::Event;

const LINES_SHOWN: usize = 10;

/// Starts a shell line at once, and leaves it running. What it prints becomes an event, and so never lands on the screen
/// of a program that has the terminal.
pub(crate) fn start(line: &str, variables: Variables, emit: impl Fn(Event) + Send + 'static) {
    let spawn = || {
        // A pipe would stay open for as long as anything that it has left in the background, such as a browser.
        let output = tempfile::tempfile()?;
        let child = Command::new("sh")
            .args(["-c", line])
            .envs(variables)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .spawn()?;
        io::Result::Ok((child, output))
    };
    let spawned = spawn();
    let finish = async {
        let (mut child, mut output) = spawned?;
        let status = child.wait().await?;
        let mut printed = Vec::new();
        output.rewind()?;
        output.read_to_end(&mut printed)?;
        io::Result::Ok((
            status,
            last_lines(&String::from_utf8_lossy(&printed), LINES_SHOWN),
        ))
    };
    tokio::spawn(async move {
        match finish.await {
            Ok((status, printed)) if !status.success() => {
                emit(Event::Warning(
                    format!("--on-ready failed, with {status}\n{printed}")
                        .trim_end()
                        .into(),
                ));
            }
            Ok((_, printed)) if !printed.is_empty() => emit(Event::Note(printed)),
            Ok(_) => {}
            Err(error) => emit(Event::Warning(format!("--on-ready cannot be run: {error}"))),
        }
    });
}
