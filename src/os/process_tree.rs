//! Running one command, and owning everything that it starts. When the command ends, or this process is told to,
//! no descendant survives, whether it has left its session or ignores TERM.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Signal, WaitOptions, WaitStatus};
use tokio::signal::unix::{SignalKind, signal};

use super::process;
use super::signals::Terminations;
use crate::error::{Context, Result};

/// Runs `command`, and returns its exit status as a shell would give it. Told to stop, the command gets `grace`.
pub(crate) async fn run(command: &mut Command, grace: Duration) -> Result<u8> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
        .context("cannot become a subreaper")?;
    let mut terminations = Terminations::listen()?;
    let mut exits = signal(SignalKind::child()).context("cannot listen for signals")?;
    let spawned = process::signal_when_orphaned(command, Signal::KILL)
        .process_group(0)
        .spawn();
    let child = spawned
        .context(format!("cannot run {}", command.get_program().display()))?
        .id();

    let mut status = None;
    let exited = async {
        while status.is_none() {
            exits.recv().await;
            status = reap(child);
        }
    };
    let out_of_grace = async {
        terminations.next().await;
        process::signal(child, Signal::TERM);
        tokio::time::sleep(grace).await;
    };
    tokio::select! {
        () = exited => {}
        () = out_of_grace => {}
    }
    // The group is all that there is to go by where there is no /proc.
    process::to_pid(child).map(|group| rustix::process::kill_process_group(group, Signal::KILL));
    loop {
        let survivors = process::descendants(std::process::id());
        status = status.or(reap(child));
        if survivors.is_empty() {
            break;
        }
        for pid in survivors {
            process::signal(pid, Signal::KILL);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let signalled = status
        .and_then(WaitStatus::terminating_signal)
        .unwrap_or(Signal::KILL.as_raw());
    Ok(status
        .and_then(WaitStatus::exit_status)
        .unwrap_or(128 + signalled) as u8)
}

/// Collects every process that has ended, and returns the status of `child` if it is among them.
fn reap(child: u32) -> Option<WaitStatus> {
    let ended = std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok()?);
    ended.fold(None, |found, (pid, status)| {
        if Some(pid) == process::to_pid(child) {
            Some(status)
        } else {
            found
        }
    })
}
