//! The command line. This is the only code that prints.

mod arguments;
mod batch;
mod detach;
mod doctor;
mod forward;
mod gpus;
mod inspect;
mod logs;
mod models;
mod printer;
#[cfg(test)]
mod reference;
mod run;
mod serve;
mod stop;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::arguments::{Arguments, Command};
use self::printer::Printer;
use crate::error::{Context, Error, Hint, Result};
use crate::logging::{self, ThreadLog};
use crate::os;
use crate::spec::config::Home;

/// Runs the `llmjob` command.
pub fn main() -> ExitCode {
    let Arguments { command, verbose } = Arguments::parse();
    let printer = Printer::new();
    let log = verbose.then(|| {
        let printer = printer.clone();
        logging::echo_with(move |lines| printer.log(lines));
        ThreadLog::open(None)
    });
    let outcome = os::runtime().and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(command, &printer));
        if let Some(log) = &log {
            runtime.block_on(log.flush());
        }
        runtime.shutdown_background();
        outcome
    });
    printer.finish();
    outcome.unwrap_or_else(|error| {
        printer.error(&error);
        ExitCode::from(if error.is_usage() { 2 } else { 1 })
    })
}

async fn dispatch(command: Command, printer: &Printer) -> Result<ExitCode> {
    let home = Home::find()?;
    match command {
        Command::Run(arguments) => return run::run(&home, arguments, printer).await,
        Command::Serve(arguments) => serve::serve(&home, arguments, printer).await,
        Command::Attach(arguments) => serve::attach(&home, arguments, printer).await,
        Command::Batch(arguments) => batch::batch(&home, arguments, printer).await,
        Command::Top(endpoint) => top::top(&home, &endpoint).await,
        Command::Gpus(arguments) => gpus::gpus(&home, &arguments, printer).await,
        Command::Doctor(arguments) => doctor::doctor(&home, &arguments, printer).await,
        Command::Init(arguments) => doctor::init(&home, &arguments, printer).await,
        Command::Ls(arguments) => inspect::list(&home, &arguments, printer).await,
        Command::Status(arguments) => inspect::status(&home, &arguments, printer).await,
        Command::Logs(arguments) => logs::logs(&home, &arguments, printer).await,
        Command::Env(arguments) => inspect::env(&home, &arguments, printer),
        Command::Stop(arguments) => stop::stop(&home, &arguments, printer).await,
        Command::Models(arguments) => models::models(&home, arguments, printer).await,
        Command::Supervise => detach::supervise(home).await,
        Command::Manual { folder } => clap_mangen::generate_to(Arguments::command(), &folder)
            .context(format!("cannot write to {}", folder.display()))
            .hint("name a folder that exists"),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "llmjob", &mut script);
            printer.data(String::from_utf8_lossy(&script).trim_end());
            Ok(())
        }
    }
    .map(|()| ExitCode::SUCCESS)
}

/// For an endpoint on this machine, which no proxy stands before.
fn local_client() -> Result<reqwest::Client> {
    crate::link::tls::install_provider();
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().context("cannot make an HTTP client")
}

/// Does some work that leaves nothing to clean up but a connection, unless the user interrupts it.
async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut signals = os::keeper::Terminations::listen()?;
    tokio::select! {
        outcome = work => outcome,
        _ = signals.next() => Err(Error::new("interrupted").with_hint("run the command again; a transfer will resume")),
    }
}
