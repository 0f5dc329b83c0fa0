//! Playing the role that llmjob has started this process for.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use crate::config::Home;
use crate::control::{self, ThisMachine};
use crate::error::{Context, Result};
use crate::os::role::{self, Role};
use crate::os::sockets::{self, Address};
use crate::os::{self, network, process_tree};
use crate::{agent, daemons, provision, transport, types};

/// Engines that are told to stop must be gone well within a scheduler's own grace, which can be 5 seconds.
const ENGINE_GRACE: Duration = Duration::from_secs(2);

/// For a user's command to act on TERM.
const PROGRAM_GRACE: Duration = Duration::from_secs(10);

/// Lets this executable act as llmjob's relay and agent, so that nothing else needs to be installed.
///
/// Call it first in `main`, before any thread or async runtime starts. If llmjob started this process for one of those
/// roles, it does that work and exits. Otherwise it returns at once.
///
/// A program that does not call it needs the `llmjob` command on `PATH`.
pub fn init() {
    role::offer_this_executable();
    let arguments: Vec<_> = std::env::args_os()
        .skip(1)
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    let outcome = match (arguments.as_slice(), os::var(transport::ASKPASS_SOCKET)) {
        ([flag, name, rest @ ..], _) if flag == role::FLAG => play(name, rest),
        ([question], Some(socket)) => run_to_end(answer_ssh(socket.as_ref(), question)),
        _ => return,
    };
    let status = outcome.unwrap_or_else(|error| {
        writeln!(std::io::stderr(), "llmjob: {error:#}").ok();
        1
    });
    std::process::exit(status.into())
}

/// Returns the exit status.
fn play(name: &str, arguments: &[String]) -> Result<u8> {
    let role = Role::named(name).context(format!("there is no role {name}"))?;
    let first = arguments.first().map_or("", String::as_str);
    let rest = arguments.get(1..).unwrap_or_default();
    // Only a process with a single thread can enter a user namespace.
    if role == Role::TryIsolation || (role == Role::ProcessTree && !first.is_empty()) {
        network::isolate().context("cannot enter a private network")?;
    }
    run_to_end(async {
        match role {
            Role::Hello => writeln!(std::io::stdout(), "{}", types::greeting())
                .context("cannot write to stdout")?,
            Role::Supervisor => daemons::run(sockets::stdio()).await?,
            Role::Control => {
                let machine = ThisMachine {
                    has_remote_caller: true,
                    ..ThisMachine::new(Home::find()?)
                };
                control::serve(machine, sockets::stdio()).await;
            }
            Role::Relay => {
                tokio::spawn(transport::install::keep_in_use(role::executable()?));
                transport::relay::serve(sockets::stdio()).await;
            }
            Role::Store => provision::serve(sockets::stdio()).await.unwrap_or_default(),
            Role::Job => {
                return agent::reaper::run(first.as_ref(), rest.first().map(Path::new)).await;
            }
            Role::Agent => return agent::run(arguments).await,
            Role::ProcessTree => return own_process_tree(first, rest).await,
            Role::Program => return own_program().await,
            Role::TryIsolation => {}
            Role::Bridge => bridge(first).await?,
        }
        Ok(0)
    })
}

async fn own_process_tree(hand_off_socket: &str, command: &[String]) -> Result<u8> {
    let (program, arguments) = command
        .split_first()
        .context("the process tree has no command")?;
    if !hand_off_socket.is_empty() {
        network::hand_off_at(hand_off_socket.as_ref())?;
    }
    process_tree::run(
        std::process::Command::new(program).args(arguments),
        ENGINE_GRACE,
    )
    .await
}

/// The user's words are read again, since they need not be UTF-8.
async fn own_program() -> Result<u8> {
    let mut words = std::env::args_os().skip(1 + Role::Program.arguments().len());
    let program = words.next().context("there is no command")?;
    process_tree::run_in_foreground(
        std::process::Command::new(program).args(words),
        PROGRAM_GRACE,
    )
    .await
}

async fn bridge(port: &str) -> Result<()> {
    let address = Address::loopback(port.parse().context("the bridge has no port")?);
    sockets::splice(
        sockets::stdio(),
        address
            .connect()
            .await
            .context("the agent is not listening")?,
    )
    .await;
    Ok(())
}

async fn answer_ssh(socket: &Path, question: &str) -> Result<u8> {
    let answer = transport::ask_supervisor(socket, question).await?;
    writeln!(std::io::stdout(), "{answer}").context("cannot answer ssh")?;
    Ok(0)
}

/// Waits for no thread that the work leaves reading stdin or hashing a file.
fn run_to_end(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let runtime = os::runtime()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
