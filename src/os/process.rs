//! Telling processes apart, and finding and ending their descendants.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

/// Names one process for good: a pid alone is reused, and means nothing on another login node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub host: String,
    pub pid: u32,
    born: String,
    /// It tells that a process is this machine's after the machine's name has changed, as a laptop's does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    machine: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Liveness {
    Alive,
    Gone,
    /// It was started on another machine.
    Elsewhere,
}

impl Process {
    pub fn of(pid: u32) -> Self {
        Self {
            host: super::hostname(),
            pid,
            born: born(pid).unwrap_or_default(),
            machine: super::machine::id().map(String::from),
        }
    }

    #[cfg(test)]
    pub fn on_another_machine(host: &str) -> Self {
        Self {
            host: host.into(),
            machine: None,
            ..Self::of(1)
        }
    }

    fn is_on_this_machine(&self) -> bool {
        self.host == super::hostname()
            || (self.machine.is_some() && self.machine.as_deref() == super::machine::id())
    }

    pub fn liveness(&self) -> Liveness {
        if !self.is_on_this_machine() {
            Liveness::Elsewhere
        } else if born(self.pid).is_some_and(|born| born == self.born) {
            Liveness::Alive
        } else {
            Liveness::Gone
        }
    }

    pub fn terminate(&self) {
        if self.liveness() == Liveness::Alive {
            signal(self.pid, Signal::TERM);
        }
    }

    /// The file name of the program that it runs, while it is alive on this machine.
    pub fn program(&self) -> Option<String> {
        if self.liveness() != Liveness::Alive {
            return None;
        }
        let pid = sysinfo::Pid::from_u32(self.pid);
        let processes = command_lines(ProcessesToUpdate::Some(&[pid]));
        Some(super::files::name(
            processes.process(pid)?.cmd().first()?.as_ref(),
        ))
    }

    /// The process on this machine that was given exactly these arguments.
    pub fn with_arguments(arguments: &[String]) -> Option<Self> {
        let all = command_lines(ProcessesToUpdate::All);
        let was_given = |process: &&sysinfo::Process| {
            let given = process
                .cmd()
                .iter()
                .skip(1)
                .map(|word| word.to_string_lossy());
            given.eq(arguments.iter().map(String::as_str))
        };
        all.processes()
            .values()
            .find(was_given)
            .map(|process| Self::of(process.pid().as_u32()))
    }
}

fn command_lines(which: ProcessesToUpdate) -> System {
    let mut system = System::new();
    let wanted = ProcessRefreshKind::nothing()
        .without_tasks()
        .with_cmd(UpdateKind::Always);
    system.refresh_processes_specifics(which, true, wanted);
    system
}

/// Sends a signal. A process that has already gone needs none.
pub(crate) fn signal(pid: u32, signal: Signal) {
    if let Some(pid) = to_pid(pid) {
        rustix::process::kill_process(pid, signal).ok();
    }
}

pub(crate) fn to_pid(pid: u32) -> Option<Pid> {
    Pid::from_raw(pid.try_into().ok()?)
}

/// Puts the command in a session of its own, out of reach of the terminal's Ctrl-C and hang-up.
pub(crate) fn in_own_session(command: &mut Command) -> &mut Command {
    // SAFETY: `setsid` is async-signal-safe, and the closure touches no memory.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) }
}

/// Has the kernel send the command `signal` when the thread that spawns it dies. Only Linux can.
pub(crate) fn signal_when_orphaned(command: &mut Command, signal: Signal) -> &mut Command {
    #[cfg(target_os = "linux")]
    // SAFETY: `prctl` is async-signal-safe, and the closure touches no memory.
    unsafe {
        command.pre_exec(move || {
            Ok(rustix::process::set_parent_process_death_signal(Some(
                signal,
            ))?)
        });
    }
    #[cfg(not(target_os = "linux"))]
    let _ = signal;
    command
}

/// The fields of `/proc/PID/stat` that we use.
struct Stat {
    pid: u32,
    parent: u32,
    zombie: bool,
    cpu_ticks: u64,
    started: u64,
}

fn stat(pid: u32) -> Option<Stat> {
    let text = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The command's name comes first and may hold anything, brackets included.
    let text = String::from_utf8_lossy(&text);
    let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    Some(Stat {
        pid,
        parent: number(1)?.try_into().ok()?,
        zombie: fields.first() == Some(&"Z"),
        cpu_ticks: number(11)? + number(12)?,
        started: number(19)?,
    })
}

fn born(pid: u32) -> Option<String> {
    if cfg!(target_os = "linux") {
        return stat(pid)
            .filter(|stat| !stat.zombie)
            .map(|stat| stat.started.to_string());
    }
    // In seconds since 1970, which no time zone or locale changes.
    let pid = sysinfo::Pid::from_u32(pid);
    let processes = command_lines(ProcessesToUpdate::Some(&[pid]));
    let process = processes
        .process(pid)
        .filter(|process| process.status() != ProcessStatus::Zombie)?;
    Some(process.start_time().to_string())
}

fn tree_below(root: u32) -> Vec<Stat> {
    let pids = super::files::entries("/proc".as_ref()).into_iter();
    let mut others: Vec<_> = pids
        .filter_map(|path| stat(super::files::name(&path).parse().ok()?))
        .collect();
    let mut tree = Vec::new();
    let mut parents = vec![root];
    while let Some(parent) = parents.pop() {
        for child in others.extract_if(.., |stat| stat.parent == parent) {
            parents.push(child.pid);
            tree.push(child);
        }
    }
    tree
}

/// Every living process below `root`. Empty where there is no `/proc`.
pub(crate) fn descendants(root: u32) -> Vec<u32> {
    tree_below(root)
        .iter()
        .filter(|stat| !stat.zombie)
        .map(|stat| stat.pid)
        .collect()
}

/// The CPU time, in hundredths of a second, of the processes below `root`. `None` where there is no `/proc`.
pub(crate) fn cpu_ticks_below(root: u32) -> Option<u64> {
    tree_below(root)
        .iter()
        .map(|stat| stat.cpu_ticks)
        .reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_told_from_its_zombie_and_from_a_later_one_with_its_pid() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let process = Process::of(child.id());
        assert_eq!(process.liveness(), Liveness::Alive);
        assert_eq!(
            Process {
                born: "1".into(),
                ..process.clone()
            }
            .liveness(),
            Liveness::Gone
        );
        assert_eq!(
            Process {
                host: "another".into(),
                machine: None,
                ..process.clone()
            }
            .liveness(),
            Liveness::Elsewhere
        );
        process.terminate();
        while process.liveness() == Liveness::Alive {
            std::thread::yield_now();
        }
        assert!(!child.wait().unwrap().success());
    }

    #[test]
    fn a_process_stays_alive_when_its_machine_is_renamed() {
        let renamed = Process {
            host: "its-former-name".into(),
            ..Process::of(std::process::id())
        };
        assert_eq!(renamed.liveness(), Liveness::Alive);
        let foreign = Process {
            machine: Some("another".into()),
            ..renamed
        };
        assert_eq!(foreign.liveness(), Liveness::Elsewhere);
    }
}
