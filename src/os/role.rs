//! One executable plays many roles. This names them, so that any module can start one; `api::roles` plays them.

use std::path::PathBuf;
use std::sync::OnceLock;

use crate::error::{Context, Hint, Result};

pub(crate) const FLAG: &str = "--llmjob-role";

/// This executable, once it has shown that it answers to roles.
static EXECUTABLE: OnceLock<Option<PathBuf>> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Prints the protocol's version.
    Hello,
    /// Supervises an endpoint in the background, or keeps a port open to one.
    Supervisor,
    /// Carries out one command of another machine's on this machine's endpoints, over stdio.
    Control,
    Relay,
    /// Works on the store, over stdio.
    Store,
    /// A job's top process: the reaper above the agent. Takes the job's folder, and perhaps the orders' path.
    Job,
    Agent,
    /// Owns an engine's processes. Takes the hand-off socket of a private network (or nothing), and a command.
    ProcessTree,
    /// Owns the processes of a user's command, which keeps the terminal. Takes the command.
    Program,
    /// Succeeds if a process tree could have a private network.
    TryIsolation,
    /// Joins stdio to a loopback port.
    Bridge,
}

const NAMES: [(Role, &str); 11] = [
    (Role::Control, "control"),
    (Role::Hello, "hello"),
    (Role::Supervisor, "supervisor"),
    (Role::Relay, "relay"),
    (Role::Store, "store"),
    (Role::Job, "job"),
    (Role::Agent, "agent"),
    (Role::ProcessTree, "process-tree"),
    (Role::Program, "program"),
    (Role::TryIsolation, "try-isolation"),
    (Role::Bridge, "bridge"),
];

impl Role {
    pub fn named(name: &str) -> Option<Self> {
        NAMES
            .into_iter()
            .find(|(_, known)| *known == name)
            .map(|(role, _)| role)
    }

    pub fn arguments(self) -> [&'static str; 2] {
        [
            FLAG,
            NAMES
                .into_iter()
                .find(|(role, _)| *role == self)
                .map_or("", |(_, name)| name),
        ]
    }

    /// The words that run this role from the binary at `path`.
    pub fn argv(self, path: &str, arguments: &[&str]) -> Vec<String> {
        [&[path][..], &self.arguments(), arguments]
            .concat()
            .into_iter()
            .map(String::from)
            .collect()
    }

    pub fn command(self) -> Result<std::process::Command> {
        let mut command = std::process::Command::new(executable()?);
        command.args(self.arguments());
        Ok(command)
    }
}

/// Notes that this executable plays roles.
pub(crate) fn offer_this_executable() {
    EXECUTABLE.get_or_init(|| std::env::current_exe().ok());
}

/// A binary on this machine that answers to roles.
pub(crate) fn executable() -> Result<PathBuf> {
    let found = EXECUTABLE
        .get()
        .cloned()
        .flatten()
        .or_else(|| super::which("llmjob"));
    found
        .context("there is no llmjob binary to act as the agent")
        .hint("call llmjob::init() first in main, or put llmjob on PATH")
}
