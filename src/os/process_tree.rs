//! Running one command, and owning everything that it starts. When the command ends, or this process is told to,
//! no descendant survives, whether it has left its session or ignores TERM.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Signal, WaitOptions, WaitStatus};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{sleep, timeout};

use super::process;
use super::signals::Terminations;
use crate::error::{Context, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Runs `command`, and returns its exit status as a shell would give it. Told to stop, the command gets `grace`.
pub(crate) async fn run(command: &mut Command, grace: Duration) -> Result<u8> {
    let mut terminations = Terminations::listen()?;
    let mut tree = Tree::start(command.process_group(0))?;
    let child = tree.child;
    let out_of_grace = async {
        terminations.next().await;
        process::signal(child, Signal::TERM);
        sleep(grace).await;
    };
    tokio::select! {
        () = tree.child_exited() => {}
        () = out_of_grace => {}
    }
    // The group is all that there is to go by where there is no /proc.
    process::to_pid(child).map(|group| rustix::process::kill_process_group(group, Signal::KILL));
    Ok(tree.kill().await)
}

/// The same for a command that shares our terminal, and so gets Ctrl-C by itself. Every descendant gets TERM first.
pub(crate) async fn run_in_foreground(command: &mut Command, grace: Duration) -> Result<u8> {
    let mut terminations = Terminations::listen()?;
    let mut tree = Tree::start(command)?;
    let told_to_stop = async { while terminations.next().await == SignalKind::interrupt() {} };
    tokio::select! {
        () = tree.child_exited() => {}
        () = told_to_stop => {}
    }
    for pid in tree.living() {
        process::signal(pid, Signal::TERM);
    }
    let all_exited = async {
        while !tree.living().is_empty() {
            sleep(POLL_INTERVAL).await;
        }
    };
    timeout(grace, all_exited).await.ok();
    Ok(tree.kill().await)
}

/// Everything below this process.
struct Tree {
    child: u32,
    status: Option<WaitStatus>,
    exits: unix::Signal,
}

impl Tree {
    fn start(command: &mut Command) -> Result<Self> {
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
            .context("cannot become a subreaper")?;
        let exits = unix::signal(SignalKind::child()).context("cannot listen for signals")?;
        let spawned = process::signal_when_orphaned(command, Signal::KILL).spawn();
        let child = spawned
            .context(format!("cannot run {}", command.get_program().display()))?
            .id();
        Ok(Self {
            child,
            status: None,
            exits,
        })
    }

    /// Collects every process that has ended.
    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if Some(pid) == process::to_pid(self.child) {
                self.status = Some(status);
            }
        }
    }

    async fn child_exited(&mut self) {
        while self.status.is_none() {
            self.exits.recv().await;
            self.reap();
        }
    }

    fn living(&mut self) -> Vec<u32> {
        let mut living = process::descendants(std::process::id());
        self.reap();
        if self.status.is_none() && !living.contains(&self.child) {
            living.push(self.child);
        }
        living
    }

    /// Returns the child's exit status, once nothing is left.
    async fn kill(mut self) -> u8 {
        loop {
            let survivors = self.living();
            if survivors.is_empty() {
                break;
            }
            for pid in survivors {
                process::signal(pid, Signal::KILL);
            }
            sleep(POLL_INTERVAL).await;
        }
        let signal = self
            .status
            .and_then(WaitStatus::terminating_signal)
            .unwrap_or(Signal::KILL.as_raw());
        self.status
            .and_then(WaitStatus::exit_status)
            .unwrap_or(128 + signal) as u8
    }
}
