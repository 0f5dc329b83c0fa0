//! The few things that can be asked of a host, and how they are done on this one.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Hint, Result};
use crate::os::process::{self, Liveness, Process};
use crate::os::sockets::{Address, Stream};
use crate::os::{self, files};
use crate::rpc::{self, Call, Encoded};

/// A busy Slurm controller can take a minute or two.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(180);
/// Inside a cluster, silence this long means a firewall.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_READ_LENGTH: u64 = 256 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Command {
    pub argv: Vec<String>,
    /// Inherited variables that start with one of these are removed...
    pub scrub: Vec<String>,
    /// ...unless they are named here.
    pub keep: Vec<String>,
    pub env: Vec<(String, String)>,
    /// Its working folder.
    pub folder: Option<String>,
}

impl Command {
    pub fn new<S: Into<String>>(argv: impl IntoIterator<Item = S>) -> Self {
        Self {
            argv: argv.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    fn program(&self) -> &str {
        self.argv.first().map_or("", String::as_str)
    }

    /// Clean-up may need any of these commands after a Ctrl-C, so none is in the terminal's session.
    fn build(&self) -> tokio::process::Command {
        let mut command = std::process::Command::new(self.program());
        process::in_own_session(&mut command)
            .args(self.argv.iter().skip(1))
            .stdin(Stdio::null());
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if self.scrub.iter().any(|prefix| name.starts_with(prefix))
                && !self.keep.contains(&name)
            {
                command.env_remove(name);
            }
        }
        command.envs(self.env.iter().cloned());
        if let Some(folder) = &self.folder {
            command.current_dir(folder).env("PWD", folder);
        }
        command.into()
    }

    fn cannot_run(&self) -> String {
        format!("cannot run {} on {}", self.program(), os::hostname())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Output {
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

rpc::service! {
    enum Operation reports ();

    RunCommand(Command) -> Output;
    /// After the reply, the stream is the command's stdin and stdout.
    Pipe(Command) -> ();
    Launch { command: Command, log: String, record: String } -> Process;
    ProbeProcess(Launched) -> Option<(Process, Liveness)>;
    Terminate(Launched) -> ();
    ReadFile(String) -> Option<String>;
    WriteFile { path: String, text: String } -> ();
    ListFolder(String) -> Vec<String>;
    /// After the reply, the stream leads to that address.
    Connect(Address) -> ();
}

/// A process that was launched.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Launched {
    /// The file in which it was noted.
    pub record: String,
    /// What it is known by if that file is lost or damaged.
    pub arguments: Vec<String>,
}

impl Launched {
    async fn find(&self) -> Result<Option<Process>> {
        let record = self.record.clone();
        let noted =
            os::blocking(move || Ok(files::read_json(record.as_ref()).ok().flatten())).await?;
        if noted.is_some() || self.arguments.is_empty() {
            return Ok(noted);
        }
        Ok(Process::with_arguments(&self.arguments))
    }
}

impl Operation {
    /// Returns the reply, and any stream that the operation has opened.
    pub async fn perform(self) -> Result<(Encoded, Option<Stream>)> {
        let reply = match self {
            Self::Pipe(call) => return Ok((call.reply(())?, Some(pipe(&call.0)?))),
            Self::Connect(call) => return Ok((call.reply(())?, Some(connect(&call.0).await?))),
            Self::RunCommand(call) => call.reply(run(&call.0).await?),
            Self::Launch(call) => {
                let (command, log, record) =
                    (call.command.clone(), call.log.clone(), call.record.clone());
                call.reply(
                    os::blocking(move || launch(&command, log.as_ref(), record.as_ref())).await?,
                )
            }
            Self::ProbeProcess(call) => call.reply(
                call.0
                    .find()
                    .await?
                    .map(|process| (process.clone(), process.liveness())),
            ),
            Self::Terminate(call) => {
                if let Some(process) = call.0.find().await? {
                    process.terminate();
                }
                call.reply(())
            }
            Self::ReadFile(call) => {
                let path = call.0.clone();
                call.reply(os::blocking(move || read(path.as_ref())).await?)
            }
            Self::WriteFile(call) => {
                let (path, text) = (call.path.clone(), call.text.clone());
                call.reply(os::blocking(move || write(path.as_ref(), &text)).await?)
            }
            Self::ListFolder(call) => {
                let folder = call.0.clone();
                call.reply(os::blocking(move || list(folder.as_ref())).await?)
            }
        };
        Ok((reply?, None))
    }
}

pub(super) async fn run(command: &Command) -> Result<Output> {
    let output =
        tokio::time::timeout(COMMAND_TIMEOUT, command.build().kill_on_drop(true).output()).await;
    let output = output
        .context(format!("{} does not finish", command.program()))?
        .context(command.cannot_run())?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(Output {
        success: output.status.success(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    })
}

/// Starts a command whose stdin and stdout are one socket, so that it sees the end when the stream is dropped.
fn spawn_on_socket(
    command: &mut tokio::process::Command,
) -> std::io::Result<(tokio::process::Child, Stream)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let child = command
        .stdin(OwnedFd::from(theirs.try_clone()?))
        .stdout(OwnedFd::from(theirs))
        .spawn();
    // The builder would hold the far end open.
    command.stdin(Stdio::null()).stdout(Stdio::null());
    Ok((child?, Box::new(tokio::net::UnixStream::from_std(ours)?)))
}

pub(super) fn pipe(command: &Command) -> Result<Stream> {
    let (mut child, stream) =
        spawn_on_socket(command.build().stderr(Stdio::null())).context(command.cannot_run())?;
    tokio::spawn(async move { child.wait().await });
    Ok(stream)
}

fn launch(command: &Command, log: &Path, record: &Path) -> Result<Process> {
    let open = || {
        let file = std::fs::File::options().create(true).append(true).open(log);
        file.context(format!("cannot write {}", log.display()))
            .hint(files::SPACE_HINT)
    };
    let mut child = command
        .build()
        .stdout(open()?)
        .stderr(open()?)
        .spawn()
        .context(command.cannot_run())?;
    let process = Process::of(child.id().unwrap_or_default());
    tokio::spawn(async move { child.wait().await });
    files::write_json(record, &process, files::PRIVATE).inspect_err(|_| process.terminate())?;
    Ok(process)
}

async fn connect(address: &Address) -> Result<Stream> {
    let failed = format!("cannot connect to {address}");
    tokio::time::timeout(CONNECT_TIMEOUT, address.connect())
        .await
        .context(&failed)?
        .context(&failed)
}

fn read(path: &Path) -> Result<Option<String>> {
    // Listing the folder makes NFS forget that the file was missing a moment ago.
    path.parent().map(files::entries);
    files::tail(path, MAX_READ_LENGTH)
}

/// A folder that cannot be read must not pass for one without jobs.
fn list(folder: &Path) -> Result<Vec<String>> {
    let names: std::io::Result<Vec<_>> = match std::fs::read_dir(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(|entries| {
            entries
                .map(|entry| Ok(files::name(&entry?.path())))
                .collect()
        }),
    };
    let mut names = names.context(format!("cannot list {}", folder.display()))?;
    names.sort();
    Ok(names)
}

fn write(path: &Path, text: &str) -> Result<()> {
    path.parent().map(files::private_folder).transpose()?;
    files::replace(path, text.as_bytes(), files::PRIVATE)
}
