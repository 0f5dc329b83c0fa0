//! `run`: an endpoint for as long as one command needs it.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use llmjob::{Client, Program, Result, Terminations};

use super::Printer;
use super::arguments::RunArgs;
use super::attended::Attended;

pub(super) async fn run(
    client: &Client,
    RunArgs {
        models,
        words,
        keep,
        flags,
    }: RunArgs,
    printer: &Printer,
) -> Result<ExitCode> {
    let program = keep
        .keep_env
        .iter()
        .fold(Program::find(words)?, Program::keep_env);
    keep.note_half_kept(printer);
    let signals = Terminations::listen()?;
    let endpoint = client.start(&flags.spec(models).private()).await?;
    let mut attended = Attended::new(&endpoint, signals, printer);
    let ran = attended.during(endpoint.run(&program)).await;
    endpoint.stop();
    let ending = attended.finish().await;
    let status = ran?;
    // The command has had its answers, so its status stands even if the end was untidy.
    if let Err(error) = ending {
        printer.error(&error);
    }
    let code = status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .unwrap_or(1);
    Ok(ExitCode::from(code as u8))
}
