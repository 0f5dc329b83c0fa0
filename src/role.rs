//! One executable, many roles. Any program that calls [`init`] can be its own relay and agent.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use clap::ValueEnum;

use crate::error::{Context, Hint, Result};
use crate::os::sockets::{self, Address};
use crate::os::{self, keeper, network};
use crate::{agent, errand, host, link};

const FLAG: &str = "--llmjob-role";
/// Engines that are told to stop must be gone well within a scheduler's own grace, which can be 5 seconds.
const ENGINE_GRACE: Duration = Duration::from_secs(2);

/// This executable, once it has shown that it answers to roles.
static EXECUTABLE: OnceLock<Option<PathBuf>> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Role {
    /// Prints the protocol's version.
    Hello,
    Relay,
    /// Works on the store, over stdio.
    Errands,
    /// A job's top process: the reaper above the agent. Takes the job's folder, and perhaps the orders' path.
    Job,
    Agent,
    /// Takes the door of a private network (or nothing), and a command.
    Keeper,
    /// Succeeds if a keeper could have a private network.
    TryIsolation,
    /// Joins stdio to a loopback port.
    Bridge,
}

impl Role {
    pub fn arguments(self) -> [String; 2] {
        [FLAG.into(), self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()]
    }

    /// The words that run this role from the binary at `path`.
    pub fn argv(self, path: &str, arguments: &[&str]) -> Vec<String> {
        [path.to_owned()].into_iter().chain(self.arguments()).chain(arguments.iter().map(ToString::to_string)).collect()
    }

    pub fn command(self) -> Result<std::process::Command> {
        let mut command = std::process::Command::new(executable()?);
        command.args(self.arguments());
        Ok(command)
    }

    fn play(self, arguments: &[String]) -> Result<u8> {
        let (first, rest) = arguments.split_first().map_or(("", arguments), |(first, rest)| (first, rest));
        if self == Self::TryIsolation || (self == Self::Keeper && !first.is_empty()) {
            network::isolate().context("cannot enter a private network")?;
        }
        finish(async {
            match self {
                Self::Hello => writeln!(std::io::stdout(), "{}", greeting()).context("cannot write to stdout")?,
                Self::TryIsolation => {}
                Self::Relay => host::relay::serve(sockets::stdio()).await,
                Self::Errands => errand::serve(sockets::stdio()).await,
                Self::Job => return agent::reaper::run(first.as_ref(), rest.first().map(Path::new)).await,
                Self::Agent => return agent::run(arguments).await,
                Self::Keeper => {
                    let (program, arguments) = rest.split_first().context("the keeper has no command")?;
                    if !first.is_empty() {
                        network::open_door(first.as_ref())?;
                    }
                    return keeper::keep(std::process::Command::new(program).args(arguments), ENGINE_GRACE).await;
                }
                Self::Bridge => {
                    let address = Address::loopback(first.parse().context("the bridge has no port")?);
                    sockets::splice(sockets::stdio(), address.connect().await.context("the agent is not listening")?)
                        .await;
                }
            }
            Ok(0)
        })
    }
}

/// Runs a role's work, and waits for no thread that it leaves reading stdin or hashing a file.
fn finish<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = os::runtime()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

pub(crate) fn greeting() -> String {
    format!("llmjob protocol {}", link::PROTOCOL)
}

/// A binary on this machine that answers to roles.
pub(crate) fn executable() -> Result<PathBuf> {
    let found = EXECUTABLE.get().cloned().flatten().or_else(|| os::which("llmjob"));
    found
        .context("there is no llmjob binary to act as the agent")
        .hint("call llmjob::init() first in main, or put llmjob on PATH")
}

/// Lets this executable act as llmjob's relay and agent, so that nothing else needs to be installed.
///
/// Call it first in `main`, before any thread or async runtime starts. If llmjob started this process for one of those
/// roles, it does that work and exits. Otherwise it returns at once.
///
/// A program that does not call it needs the `llmjob` command on `PATH`.
pub fn init() {
    EXECUTABLE.get_or_init(|| std::env::current_exe().ok());
    let arguments: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let outcome = match (arguments.as_slice(), os::var(host::ASKPASS_SOCKET)) {
        ([flag, name, rest @ ..], _) if flag == FLAG => Role::from_str(name, false)
            .ok()
            .context(format!("there is no role {name}"))
            .and_then(|role| role.play(rest)),
        ([question], Some(socket)) => finish(host::ask_supervisor(socket.as_ref(), question))
            .and_then(|answer| writeln!(std::io::stdout(), "{answer}").context("cannot answer ssh").map(|()| 0)),
        _ => return,
    };
    std::process::exit(outcome.map(i32::from).unwrap_or_else(|error| {
        writeln!(std::io::stderr(), "llmjob: {error:#}").ok();
        1
    }))
}
