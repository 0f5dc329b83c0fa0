//! One ssh connection with the relay at its far end, made again when it is lost.

use std::process::Stdio;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::process::Child;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::askpass::{ASKPASS_SOCKET, Dialogue, Prompter, Stuck};
use super::install::{self, Installed};
use super::operation::{self, Command};
use super::relay::Relay;
use super::shell::{LET_IN, NoShell, Shell};
use crate::error::{Context, Error, Hint, Kind, Result};
use crate::os::role::{self, Role};
use crate::os::{self, files, process};

/// A user's config may be made for interactive logins. These undo what would break or duplicate here, and every
/// OpenSSH knows them. A master that is running already is still used. Below `INFO`, ssh hides why it was refused.
const OPTIONS: [&str; 6] = [
    "ClearAllForwardings=yes",
    "ForwardX11=no",
    "ControlMaster=no",
    "LogLevel=INFO",
    "ServerAliveInterval=15",
    // A second factor can take minutes. After the login, the relay's own heartbeat notices a loss sooner.
    "ServerAliveCountMax=12",
];
const MASTER_TIMEOUT: Duration = Duration::from_secs(10);
/// These are fatal to an OpenSSH that does not know them.
const NEWER_OPTIONS: [(&str, &str); 4] = [
    ("remotecommand", "none"),
    ("sessiontype", "default"),
    ("stdinnull", "no"),
    ("forkafterauthentication", "no"),
];
/// After any of these another try would fail too, and might lock the account.
const REFUSALS: [&str; 8] = [
    "Permission denied",
    "authentication failures",
    "Authentication failed",
    "Host key verification failed",
    "Password change required",
    "Unable to negotiate",
    "Bad owner or permissions",
    "ad configuration option",
];
/// A jump host that took the user's answer says one of these when the host behind it is down.
const OUTAGES: [&str; 4] = [
    "open failed: connect failed",
    "Connection refused",
    "No route to host",
    "Connection timed out",
];
const CLOSED: &str = "the ssh connection is closed";
/// ssh's own time limit cannot be used behind a jump host, and does not cover a profile that hangs.
const MAX_SILENCE: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct Ssh {
    login: SshLogin,
    state: Mutex<SessionState>,
    /// Ends a login that is under way, which may be waiting for the user.
    closing: CancellationToken,
}

struct SshLogin {
    host: String,
    agent: Option<String>,
    prompter: Prompter,
}

enum SessionState {
    Up(SshConnection),
    /// No new login is tried before `until`, or ever if there is none.
    Down {
        error: Error,
        until: Option<Instant>,
        pause: Duration,
    },
}

struct SshConnection {
    relay: Relay,
    connection_task: AbortOnDropHandle<()>,
    child: Child,
}

impl Ssh {
    pub async fn connect(
        host: &str,
        agent: Option<&str>,
        prompter: Prompter,
    ) -> Result<(Self, Installed)> {
        let login = SshLogin {
            host: host.into(),
            agent: agent.map(Into::into),
            prompter,
        };
        let (connection, installed) = login.perform().await?;
        Ok((
            Self {
                login,
                state: Mutex::new(SessionState::Up(connection)),
                closing: CancellationToken::new(),
            },
            installed,
        ))
    }

    pub async fn relay(&self) -> Result<Relay> {
        let mut state = self.state.lock().await;
        let pause = match &*state {
            SessionState::Up(connection) if !connection.relay.is_closed() => {
                return Ok(connection.relay.clone());
            }
            SessionState::Up(_) => FIRST_PAUSE,
            SessionState::Down {
                until: Some(until),
                pause,
                ..
            } if Instant::now() >= *until => (*pause * 2).min(MAX_PAUSE),
            SessionState::Down { error, .. } => return Err(error.clone()),
        };
        match self
            .closing
            .run_until_cancelled(self.login.perform())
            .await
            .context(CLOSED)?
        {
            Ok((connection, _)) => {
                let relay = connection.relay.clone();
                *state = SessionState::Up(connection);
                Ok(relay)
            }
            Err(error) => {
                let until = (error.kind() != Kind::LoginRefused).then(|| Instant::now() + pause);
                *state = SessionState::Down {
                    error: error.clone(),
                    until,
                    pause,
                };
                Err(error)
            }
        }
    }

    pub async fn close(&self) {
        self.closing.cancel();
        let closed = SessionState::Down {
            error: Error::new(CLOSED),
            until: None,
            pause: FIRST_PAUSE,
        };
        if let SessionState::Up(SshConnection {
            connection_task,
            mut child,
            ..
        }) = std::mem::replace(&mut *self.state.lock().await, closed)
        {
            drop(connection_task);
            // ssh leaves by itself once the relay has; else it is killed on being dropped.
            timeout(Duration::from_secs(2), child.wait()).await.ok();
        }
    }
}

impl SshLogin {
    async fn perform(&self) -> Result<(SshConnection, Installed)> {
        let started = Instant::now();
        let outcome = self.log_in().await;
        let took = started.elapsed();
        match &outcome {
            Ok((_, installed)) => {
                tracing::info!(?took, agent = installed.agent, "ssh has logged in");
            }
            Err(error) => tracing::warn!(?took, error = format!("{error:#}"), "ssh has failed"),
        }
        outcome
    }

    async fn log_in(&self) -> Result<(SshConnection, Installed)> {
        let folder = files::socket_folder()?;
        let socket = folder.path().join("askpass");
        let questions = UnixListener::bind(&socket).context("cannot listen for ssh's questions")?;
        let mut child = self
            .command(&socket)
            .await?
            .spawn()
            .context("cannot run ssh")
            .hint("install the OpenSSH client")?;
        let pipes = child
            .stdout
            .take()
            .zip(child.stdin.take())
            .context(CLOSED)?;
        let stream = Box::new(tokio::io::join(pipes.0, pipes.1));
        let mut dialogue = Dialogue::new(questions, child.stderr.take());

        let mut shell = Shell::new(stream)?;
        let logged_in = tokio::select! {
            outcome = shell.log_in() => outcome,
            stuck = dialogue.attend(&self.prompter, MAX_SILENCE) => return Err(self.give_up(stuck)),
        };
        let has_answered = dialogue.has_answered;
        let complaints = tokio::spawn(dialogue.last_words());
        if let Err(no_shell) = logged_in {
            let error = match no_shell {
                NoShell::Closed(error) => error,
                NoShell::Stuck(output) => return Err(self.stuck_in_start_up(&output)),
            };
            let words = timeout(Duration::from_secs(2), complaints)
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or_default();
            let words = if words.is_empty() {
                format!("{error:#}")
            } else {
                words
            };
            return Err(if is_refusal(&words, has_answered) {
                self.refusal(&words)
            } else {
                self.unreachable(&words)
            });
        }
        let installed =
            install::ensure(&mut shell, self.agent.as_deref(), install::HOME_FOLDERS).await;
        let installed = installed.context(format!("cannot set llmjob up on {}", self.host))?;
        let (relay, connection_task) =
            Relay::over(shell.exec(&Role::Relay.argv(&installed.agent, &[])).await?).await?;
        Ok((
            SshConnection {
                relay,
                connection_task: AbortOnDropHandle::new(tokio::spawn(connection_task)),
                child,
            },
            installed,
        ))
    }

    async fn command(&self, askpass_socket: &std::path::Path) -> Result<tokio::process::Command> {
        let config = operation::run(&Command::new(["ssh", "-G", "--", &self.host])).await;
        let config = config.map(|output| output.stdout).unwrap_or_default();
        let mut options = options(&config);
        if config.lines().any(|line| line.starts_with("controlpath "))
            && self.is_master_stale().await
        {
            tracing::info!(
                reason = "it does not answer",
                "going round ssh's control master"
            );
            options.push("ControlPath=none".into());
        }
        let mut command = std::process::Command::new("ssh");
        process::in_own_session(&mut command)
            .arg("-T")
            .args(options.iter().flat_map(|option| ["-o", option]))
            .args([
                "-o",
                "PermitLocalCommand=yes",
                "-o",
                &format!("LocalCommand=echo {LET_IN}"),
            ])
            // These two words mean the same in every login shell, tcsh and fish included.
            .args(["--", &self.host, "sh", "-s"])
            .env("SSH_ASKPASS", role::executable()?)
            .env("SSH_ASKPASS_REQUIRE", "force")
            .env(ASKPASS_SOCKET, askpass_socket)
            // Before 8.4, OpenSSH uses SSH_ASKPASS only if there is a display.
            .env(
                "DISPLAY",
                os::var("DISPLAY").unwrap_or_else(|| "none".into()),
            )
            // Unlike a socket, a pipe does not wake its writer each time that it is read.
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let arguments: Vec<_> = command
            .get_args()
            .map(|word| word.to_string_lossy())
            .collect();
        tracing::info!("running ssh {}", crate::text::quote_all(&arguments));
        let mut command = tokio::process::Command::from(command);
        command.kill_on_drop(true);
        Ok(command)
    }

    /// A master whose connection died in a sleep still takes sessions, and none of ssh's own timeouts applies to them.
    async fn is_master_stale(&self) -> bool {
        let run = async |words: &[&str]| {
            let command = Command::new(["ssh"].iter().chain(words).copied());
            timeout(MASTER_TIMEOUT, operation::run(&command)).await
        };
        match run(&["-O", "check", "--", &self.host]).await {
            Err(_) => true,
            Ok(Ok(check)) if check.success => run(&[
                "-T",
                "-o",
                "BatchMode=yes",
                "-o",
                "ClearAllForwardings=yes",
                "--",
                &self.host,
                "true",
            ])
            .await
            .is_err(),
            Ok(_) => false,
        }
    }

    fn give_up(&self, stuck: Stuck) -> Error {
        match stuck {
            Stuck::Unanswered(question) => self.refusal(&format!(
                "ssh asked \"{}\", and nobody could answer",
                question.trim()
            )),
            Stuck::Silent => self.unreachable(&format!(
                "the login stood still for {} s",
                MAX_SILENCE.as_secs()
            )),
        }
    }

    fn stuck_in_start_up(&self, output: &str) -> Error {
        Error::new(format!("the shell's start-up files on {} do not finish", self.host))
            .because(output)
            .with_hint("in ~/.bashrc, ~/.bash_profile or ~/.profile there, put whatever waits or starts another shell inside `if [ -t 0 ]; then ... fi`")
            .of_kind(Kind::Offline)
    }

    fn unreachable(&self, words: &str) -> Error {
        // A mistyped profile is taken for a host.
        let unknown = words.contains("Could not resolve hostname");
        let spelling = if unknown {
            "the spelling of the host or profile, and "
        } else {
            ""
        };
        Error::new(format!("cannot reach {} over ssh", self.host))
            .because(words)
            .with_hint(format!(
                "check {spelling}that `ssh {}` works from here; the site may need a VPN",
                self.host
            ))
            .of_kind(Kind::Offline)
    }

    fn refusal(&self, words: &str) -> Error {
        Error::new(format!("cannot log in to {}", self.host))
            .because(words)
            .with_hint(format!(
                "check that `ssh {}` lets you in, and run llmjob from a terminal",
                self.host
            ))
            .of_kind(Kind::LoginRefused)
    }
}

/// A failure after the user has answered is taken for a wrong answer, unless ssh's `words` say otherwise.
fn is_refusal(words: &str, has_answered: bool) -> bool {
    let says = |signs: &[&str]| signs.iter().any(|sign| words.contains(sign));
    says(&REFUSALS) || (has_answered && !says(&OUTAGES))
}

/// The options for a host whose settings `ssh -G` prints as `config`.
fn options(config: &str) -> Vec<String> {
    let value = |name: &str| {
        config
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
    };
    let newer = NEWER_OPTIONS
        .iter()
        .filter(|(name, _)| value(name).is_some());
    // The clock would run on while the user answers a jump host.
    let may_time_out = ["proxyjump", "proxycommand", "connecttimeout"]
        .into_iter()
        .all(|name| value(name).is_none_or(|value| value == "none"));
    let usual = OPTIONS
        .into_iter()
        .chain(may_time_out.then_some("ConnectTimeout=30"))
        .map(String::from);
    usual
        .chain(newer.map(|(name, value)| format!("{name}={value}")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_behind_a_jump_host_is_no_refusal() {
        let outage =
            "channel 0: open failed: connect failed: No route to host\nstdio forwarding failed";
        assert!(!is_refusal(outage, true));
        assert!(is_refusal("Connection closed by 192.0.2.1 port 22", true));
        assert!(!is_refusal("Connection closed by 192.0.2.1 port 22", false));
        assert!(is_refusal(
            "Push timed out\nPermission denied (keyboard-interactive).",
            true
        ));
    }

    #[test]
    fn ssh_gets_only_options_that_it_knows_and_no_time_limit_behind_a_jump_host() {
        let added = |config| options(config).split_off(OPTIONS.len());
        assert_eq!(
            added("user me\nconnecttimeout none\n"),
            ["ConnectTimeout=30"]
        );
        assert_eq!(
            added("connecttimeout 5\nremotecommand tmux\n"),
            ["remotecommand=none"]
        );
        assert_eq!(added("proxyjump gate\nstdinnull yes\n"), ["stdinnull=no"]);
    }
}
