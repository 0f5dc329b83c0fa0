//! This machine: telling it from others, and keeping it and our processes running while the user is away.

use std::process::{Command, Stdio};
use std::sync::OnceLock;

use super::process;

/// What identifies this machine, whatever its host name is at the moment.
pub(crate) fn id() -> Option<&'static str> {
    static ID: OnceLock<Option<String>> = OnceLock::new();
    ID.get_or_init(read_id).as_deref()
}

/// Containers share a boot id, so those with their own processes or their own loopback count as other machines.
#[cfg(not(target_os = "macos"))]
fn read_id() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let processes = std::fs::read_link("/proc/self/ns/pid").ok()?;
    let network = std::fs::read_link("/proc/self/ns/net").ok()?;
    Some(format!(
        "{} {} {}",
        boot.trim(),
        processes.display(),
        network.display()
    ))
}

#[cfg(target_os = "macos")]
fn read_id() -> Option<String> {
    let mut uuid = [0; 16];
    let timeout = libc::timespec {
        tv_sec: 1,
        tv_nsec: 0,
    };
    // SAFETY: it writes 16 bytes to the first pointer, and only reads the second.
    let status = unsafe { libc::gethostuuid(uuid.as_mut_ptr(), &timeout) };
    (status == 0).then(|| hex::encode(uuid))
}

/// Keeps a laptop from falling asleep by itself, until it is dropped. A machine without the means is left as it is.
pub(crate) struct StayAwake {
    _inhibitor: Option<tokio::process::Child>,
}

impl StayAwake {
    pub fn start() -> Self {
        let (program, arguments): (_, &[_]) = if cfg!(target_os = "macos") {
            ("caffeinate", &["-i"])
        } else {
            (
                "systemd-inhibit",
                &[
                    "--what=idle:sleep",
                    "--who=llmjob",
                    "--why=A job is at work",
                ],
            )
        };
        let mut command = Command::new(program);
        // The inhibitor lasts as long as `cat`, which ends with its stdin, even if we are killed.
        process::in_own_session(&mut command)
            .args(arguments)
            .arg("cat");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Self {
            _inhibitor: tokio::process::Command::from(command).spawn().ok(),
        }
    }
}

/// Wraps a command so that it runs in a systemd scope of its own, where a logout does not end it.
///
/// That helps only for a user who lingers. Anyone else's scopes end at their last logout, which a process that stays in
/// its session often survives.
pub(crate) async fn outlasting_logout(command: Command) -> Command {
    let in_scope = |program: &std::ffi::OsStr| {
        let mut scope = Command::new("systemd-run");
        scope
            .args(["--user", "--scope", "--quiet", "--"])
            .arg(program);
        scope
    };
    let mut linger = Command::new("loginctl");
    linger
        .args(["show-user", "--property=Linger"])
        .arg(rustix::process::getuid().as_raw().to_string());
    if output_of(linger).await.as_deref() != Some("Linger=yes")
        || output_of(in_scope("true".as_ref())).await.is_none()
    {
        return command;
    }

    let mut scope = in_scope(command.get_program());
    scope.args(command.get_args());
    scope
}

/// `None` unless it succeeds soon.
async fn output_of(command: Command) -> Option<String> {
    let output = tokio::process::Command::from(command)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(std::time::Duration::from_secs(5), output)
        .await
        .ok()?
        .ok()?;
    output
        .status
        .success()
        .then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}
