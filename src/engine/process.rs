//! Starting an engine where only its owner can reach it, under a process that owns its whole tree.

use std::path::Path;
use std::process::{ExitStatus, Stdio};

use rustix::process::Signal;
use tokio::io::BufReader;
use tokio::net::unix::pipe;
use tokio::process::Child;

use crate::error::{Context, Error, Result};
use crate::os::network::{self, PRIVATE_PORT};
use crate::os::role::Role;
use crate::os::sockets::{self, Address, Stream};
use crate::os::{self, process};
use crate::types::Isolation;

/// Settings that the user's shell may hold for another server, and that would change or open up ours.
const FOREIGN_SETTINGS: [&str; 7] = [
    "VLLM_API_KEY",
    "LLAMA_API_KEY",
    "LLAMA_ARG_API_KEY_FILE",
    "LLAMA_ARG_API_PREFIX",
    "LLAMA_ARG_HOST",
    "LLAMA_ARG_PORT",
    "OLLAMA_ORIGINS",
];

/// A command line, and the variables that it is given.
#[derive(Debug, Default)]
pub(crate) struct Invocation {
    pub argv: Vec<String>,
    pub env: Vec<(String, String)>,
}

/// What an engine can take requests on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ListensOn {
    Socket,
    /// It also opens ports for its own use, so a private network is better where there is one.
    PortOrSocket,
    Port,
}

/// Where an engine listens, and where we connect. They differ when it is in a private network.
#[derive(Clone)]
pub(crate) struct Wiring {
    pub listen: Address,
    pub connect: Address,
}

impl Wiring {
    pub async fn choose(listens: ListensOn, isolation: Isolation, folder: &Path) -> Result<Self> {
        let socket = Address::Unix(folder.join("engine.sock"));
        if listens != ListensOn::Socket && isolation != Isolation::Off && can_isolate().await {
            return Ok(Self {
                listen: Address::loopback(PRIVATE_PORT),
                connect: socket,
            });
        }
        if listens != ListensOn::Port {
            return Ok(Self {
                listen: socket.clone(),
                connect: socket,
            });
        }
        if isolation == Isolation::Required {
            return Err(Error::new(format!(
                "other users of {} could reach this engine",
                os::hostname()
            ))
            .because("it has no key, and the system allows no private network namespace")
            .with_hint("use --engine llamacpp, or accept the risk with --no-isolate"));
        }
        let free =
            std::net::TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
        let port = Address::loopback(
            free.context("cannot find a free port for the engine")?
                .port(),
        );
        Ok(Self {
            listen: port.clone(),
            connect: port,
        })
    }

    /// Where connections into its private network are handed out, if it has one.
    fn hand_off_socket(&self) -> Option<&Path> {
        match &self.connect {
            Address::Unix(socket) if self.listen != self.connect => Some(socket),
            _ => None,
        }
    }

    pub(super) async fn dial(&self) -> std::io::Result<Stream> {
        match self.hand_off_socket() {
            Some(socket) => Ok(Box::new(network::enter(socket).await?)),
            None => self.connect.connect().await,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.connect, Address::Tcp { .. })
    }
}

pub(crate) async fn can_isolate() -> bool {
    let Ok(command) = Role::TryIsolation.command() else {
        return false;
    };
    tokio::process::Command::from(command)
        .stderr(Stdio::null())
        .status()
        .await
        .is_ok_and(|status| status.success())
}

/// The words for what the system does to a process when memory runs out. Others may send that signal too.
pub(crate) const KILLED: &str = "the engine was killed by signal 9";

/// A running engine. Dropping it stops the tree, without waiting.
pub(crate) struct EngineProcess {
    tree: Child,
    output: tokio::task::JoinHandle<()>,
}

impl EngineProcess {
    /// Starts `invocation` without the variables in `unset`, and hands each line that it prints to `on_line`.
    pub fn start(
        invocation: &Invocation,
        unset: &[&str],
        wiring: &Wiring,
        on_line: impl Fn(String) + Send + 'static,
    ) -> Result<Self> {
        let failed = "cannot start the engine";
        if let Address::Unix(socket) = &wiring.connect {
            std::fs::remove_file(socket).ok();
        }
        let (reader, writer) = std::io::pipe().context(failed)?;
        let mut command = Role::ProcessTree.command()?;
        process::signal_when_orphaned(&mut command, Signal::TERM)
            .arg(wiring.hand_off_socket().unwrap_or("".as_ref()))
            .args(&invocation.argv);
        for name in unset.iter().chain(&FOREIGN_SETTINGS) {
            command.env_remove(name);
        }
        command
            .envs(invocation.env.iter().cloned())
            .stdin(Stdio::null());
        command
            .stdout(writer.try_clone().context(failed)?)
            .stderr(writer);
        let tree = tokio::process::Command::from(command)
            .spawn()
            .context(failed)?;
        let mut reader =
            BufReader::new(pipe::Receiver::from_owned_fd(reader.into()).context(failed)?);
        let output = tokio::spawn(async move {
            while let Ok(Some(line)) = sockets::read_line(&mut reader).await {
                on_line(line);
            }
        });
        Ok(Self { tree, output })
    }

    pub fn pid(&self) -> u32 {
        self.tree.id().unwrap_or_default()
    }

    /// Waits for the engine to exit by itself. By then its whole tree is gone.
    pub async fn exited(&mut self) -> Error {
        let status = self.tree.wait().await.ok();
        Error::new(match status.as_ref().and_then(ExitStatus::code) {
            Some(code @ 129..) => format!("the engine was killed by signal {}", code - 128),
            Some(code) => format!("the engine exited with status {code}"),
            None => "the engine was killed".into(),
        })
    }

    /// Stops the tree, and waits for it and for the last of its output.
    pub async fn stop(mut self) {
        process::signal(self.pid(), Signal::TERM);
        self.tree.wait().await.ok();
        tokio::time::timeout(std::time::Duration::from_millis(500), &mut self.output)
            .await
            .ok();
    }
}

impl Drop for EngineProcess {
    fn drop(&mut self) {
        process::signal(self.pid(), Signal::TERM);
    }
}
