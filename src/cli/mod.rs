//! The command line. This is the only code that prints, and it uses nothing but the public API.

mod arguments;
mod attended;
mod batch;
mod batch_progress;
mod bench;
mod chat;
mod describe;
mod doctor;
mod driven;
mod env;
mod flags;
mod gpus;
mod help;
mod inspect;
mod keys;
mod list;
mod logs;
mod models;
mod pipes;
mod printer;
#[cfg(test)]
mod reference;
mod run;
mod serve;
mod set;
mod stop;
mod table;
mod top;

use std::fmt::Display;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use llmjob::{Client, Error, LogEcho, Result, Site, Terminations};

use tokio::signal::unix::{SignalKind, signal};

use self::arguments::{Arguments, CliCommand};
use self::printer::Printer;

/// Runs the `llmjob` command.
pub fn main() -> ExitCode {
    let driven_by = driven::driver();
    let Arguments { command, verbose } = parse_arguments(driven_by.is_some());
    if let Some(parent) = driven_by {
        driven::terminate_after(parent);
    }
    let printer = Printer::new(driven_by.is_some());
    let outcome = run_command(command, verbose, &printer);
    printer.finish();
    if driven_by.is_some() && outcome.is_ok() {
        driven::PythonMessage::Done.send();
    }
    outcome.unwrap_or_else(|error| {
        printer.error(&error);
        ExitCode::from(if error.is_usage() { 2 } else { 1 })
    })
}

/// Exits after printing the help, or what is wrong.
fn parse_arguments(is_driven: bool) -> Arguments {
    let matches = if is_driven {
        help::command().try_get_matches_from(driven::read_arguments())
    } else {
        help::command().try_get_matches()
    };
    let parsed = matches.and_then(|matches| Arguments::from_arg_matches(&matches));
    parsed.unwrap_or_else(|error| {
        if is_driven {
            driven::report_unknown_option(&error);
        } else if error.use_stderr() {
            env::after_bad_usage();
        }
        error.exit()
    })
}

fn run_command(command: CliCommand, is_verbose: bool, printer: &Printer) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.map_err(failed("cannot start the async runtime"))?;
    let echo = is_verbose.then(|| {
        let printer = printer.clone();
        LogEcho::start(move |lines| printer.log(lines))
    });
    let outcome = runtime.block_on(dispatch(command, printer));
    if let Some(echo) = &echo {
        runtime.block_on(echo.flush());
    }
    // A thread may still be waiting for an answer on the terminal.
    runtime.shutdown_background();
    outcome
}

async fn dispatch(command: CliCommand, printer: &Printer) -> Result<ExitCode> {
    // If our parent ignored this signal, the kernel would discard our children's exit statuses.
    let _exits = signal(SignalKind::child()).map_err(failed("cannot listen for signals"))?;
    let client = || Client::new().map(|client| printer.attend_to(client));
    match command {
        CliCommand::Run(arguments) => return run::run(&client()?, arguments, printer).await,
        CliCommand::Launch(arguments) => return run::launch(&client()?, arguments, printer).await,
        CliCommand::Chat(arguments) => chat::chat(&client()?, &arguments, printer).await?,
        CliCommand::Restart(arguments) => serve::restart(&client()?, arguments, printer).await?,
        CliCommand::Serve(arguments) => serve::serve(&client()?, arguments, printer).await?,
        CliCommand::Attach(arguments) => serve::attach(&client()?, arguments, printer).await?,
        CliCommand::Set(arguments) => set::set(&client()?, arguments, printer).await?,
        CliCommand::Wait(arguments) => set::wait(&client()?, &arguments).await?,
        CliCommand::Batch(arguments) => batch::batch(&client()?, *arguments, printer).await?,
        CliCommand::Bench(arguments) => bench::bench(&client()?, arguments, printer).await?,
        CliCommand::Top(endpoint) => top::top(&client()?, &endpoint).await?,
        CliCommand::Gpus(arguments) => gpus::gpus(&client()?, &arguments, printer).await?,
        CliCommand::Doctor(arguments) => doctor::doctor(&client()?, &arguments, printer).await?,
        CliCommand::Init(arguments) => doctor::init(&client()?, &arguments, printer).await?,
        CliCommand::Ls(arguments) => list::list(&client()?, &arguments, printer).await?,
        CliCommand::Status(arguments) => inspect::status(&client()?, &arguments, printer).await?,
        CliCommand::Logs(arguments) => logs::logs(&client()?, &arguments, printer).await?,
        CliCommand::Env(arguments) => env::env(&arguments, printer).await?,
        CliCommand::Keys(arguments) => keys::keys(&client()?, arguments, printer).await?,
        CliCommand::Stop(arguments) => stop::stop(&client()?, &arguments, printer).await?,
        CliCommand::Models(arguments) => models::models(&client()?, &arguments, printer).await?,
        CliCommand::Manual { folder } => {
            let written = clap_mangen::generate_to(Arguments::command(), &folder);
            let unwritable = failed(format!("cannot write to {}", folder.display()));
            written.map_err(|error| unwritable(error).with_hint("name a folder that exists"))?;
        }
        CliCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "llmjob", &mut script);
            printer.data(String::from_utf8_lossy(&script).trim_end());
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Names the operation that an I/O error interrupted.
fn failed(operation: impl Display) -> impl FnOnce(std::io::Error) -> Error {
    move |cause| Error::new(operation).because(cause)
}

/// The endpoint to use, for a command that names neither one nor a model. `None` if none is running.
async fn only_running(client: &Client, printer: &Printer) -> Result<Option<String>> {
    let running: Vec<_> = client
        .list()
        .await
        .into_iter()
        .map(|status| status.name)
        .collect();
    match running.as_slice() {
        [] => Ok(None),
        [only] => {
            printer.note(
                "using",
                format!("{only}, the only endpoint that is running"),
            );
            Ok(Some(only.clone()))
        }
        several => Err(
            Error::usage("no model is named, and several endpoints are running").with_hint(
                format!(
                    "give a MODEL, or --endpoint with one of {}",
                    several.join(", ")
                ),
            ),
        ),
    }
}

/// Does some work that leaves nothing to clean up but a connection, unless the user interrupts it.
async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut signals = Terminations::listen()?;
    tokio::select! {
        outcome = work => outcome,
        _ = signals.next() => Err(Error::new("interrupted").with_hint("run the command again; a transfer will resume")),
    }
}

/// Does some work at a site, unless the user interrupts it, and then closes the connection.
async fn visit<T>(site: &Site, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = interruptible(work).await;
    site.close().await;
    outcome
}
