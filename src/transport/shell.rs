//! A conversation with a POSIX shell over a byte stream: how llmjob gets a foothold where it is not installed.
//!
//! Each step waits for a random marker before the next is sent. So whatever a profile prints is skipped, and a shell
//! that reads ahead never swallows bytes meant for another program.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use flate2::Compression;
use flate2::read::GzEncoder;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::{Context, Error, Result};
use crate::os::sockets::{self, Stream};
use crate::{os, text};

const CLOSED: &str = "the shell closed the connection";

/// What bash reads as a login shell. People end these files with `exec` of another shell, which would never return.
pub(crate) const READ_PROFILE: &str = "exec() { :; }; { . /etc/profile; \
    for f in ~/.bash_profile ~/.bash_login ~/.profile; do [ -r \"$f\" ] && { . \"$f\"; break; }; done; \
    } </dev/null; unset -f exec";
/// ssh is told to print this line once it has been let in.
pub(super) const LET_IN: &str = "llmjob-was-let-in";
/// For the start-up files, from then on.
const START_UP_TIMEOUT: Duration = Duration::from_secs(35);
const KNOCK_AGAIN: Duration = Duration::from_secs(1);
/// Empty answers, for a start-up file that asks questions.
const ANSWERS: &str = "\n\n\n\n\n\n\n\n";

/// Why a login has brought no shell.
pub(super) enum NoShell {
    Closed(Error),
    /// With what its start-up files have printed.
    Stuck(String),
}

pub(crate) struct Shell {
    stream: BufReader<Stream>,
    marker: String,
    is_remote: bool,
}

/// How a script has ended.
pub(crate) struct ScriptResult {
    pub success: bool,
    /// Its stdout and stderr together.
    pub output: String,
}

impl Shell {
    pub fn new(stream: Stream) -> Result<Self> {
        Ok(Self {
            stream: BufReader::new(stream),
            marker: format!("llmjob-{}", os::random_hex(8)?),
            is_remote: true,
        })
    }

    /// For a shell on this machine, to which nothing is worth compressing.
    pub(super) fn local(stream: Stream) -> Result<Self> {
        Ok(Self {
            is_remote: false,
            ..Self::new(stream)?
        })
    }

    /// Reads the login profile, since `module`, `$WORK` and Slurm's commands often exist only after that.
    pub(super) async fn log_in(&mut self) -> Result<(), NoShell> {
        let give_up_at = self.knock().await?;
        let resume = format!("echo; echo {} 0; exec \"$0\" -s <&3 3<&-", self.marker);
        let in_bash = text::quote(&format!("{READ_PROFILE}; {resume}"));
        let line = format!(
            "s=$(command -v bash) && exec \"$s\" --norc -c {in_bash} \"$s\" 3<&0 </dev/null; exec sh -lc {} sh 3<&0 </dev/null",
            text::quote(&resume)
        );
        self.send(&line).await.map_err(NoShell::Closed)?;
        match timeout_at(give_up_at, self.reply()).await {
            Ok(reply) => reply.map(drop).map_err(NoShell::Closed),
            Err(_) => Err(NoShell::Stuck(String::new())),
        }
    }

    /// Waits for the first shell, and returns how long the start-up files still have. One of those may read what was
    /// meant for the shell, so it is asked until it answers.
    async fn knock(&mut self) -> Result<Instant, NoShell> {
        // It must not start with the marker, or a late one would pass for the end of a later step.
        let answer = format!("here-is-{}", self.marker);
        let mut give_up_at = None;
        let mut output = Vec::new();
        self.send(ANSWERS).await.map_err(NoShell::Closed)?;
        loop {
            if give_up_at.is_some_and(|at| Instant::now() > at) {
                return Err(NoShell::Stuck(text::last_lines(
                    &String::from_utf8_lossy(&output),
                    3,
                )));
            }
            // The quotes keep a file that echoes its input from giving the answer.
            self.send(&format!("echo here-''is-{}", self.marker))
                .await
                .map_err(NoShell::Closed)?;
            let next_knock = Instant::now() + KNOCK_AGAIN;
            while let Ok(read) =
                timeout_at(next_knock, self.stream.read_until(b'\n', &mut output)).await
            {
                let last_words = || text::last_lines(&String::from_utf8_lossy(&output), 5);
                if !matches!(read, Ok(1..)) {
                    return Err(NoShell::Closed(Error::new(CLOSED).because(last_words())));
                }
                let deadline = give_up_at.unwrap_or(Instant::now() + START_UP_TIMEOUT);
                if output.trim_ascii_end().ends_with(answer.as_bytes()) {
                    self.skip_pending_knocks().await?;
                    return Ok(deadline);
                }
                if output.trim_ascii_end().ends_with(LET_IN.as_bytes()) {
                    give_up_at = Some(deadline);
                    output.clear();
                }
                output.drain(..output.len().saturating_sub(4096));
            }
        }
    }

    /// A shell that reads ahead must have taken them all before it is replaced.
    async fn skip_pending_knocks(&mut self) -> Result<(), NoShell> {
        match timeout(START_UP_TIMEOUT, self.run(":")).await {
            Ok(reply) => reply.map(drop).map_err(NoShell::Closed),
            Err(_) => Err(NoShell::Stuck(String::new())),
        }
    }

    pub async fn run(&mut self, script: &str) -> Result<ScriptResult> {
        self.send(&format!(
            "( {script}\n) </dev/null 2>&1; printf '\\n%s %s\\n' {} $?",
            self.marker
        ))
        .await?;
        self.reply().await
    }

    /// Copies an executable to `path`, where it appears whole or not at all.
    pub async fn upload(&mut self, file: &Path, path: &str) -> Result<ScriptResult> {
        let is_compressed = self.is_remote && self.run("command -v gzip").await?.success;
        let file = file.to_owned();
        let (size, bytes) = os::blocking(move || {
            read_for_upload(&file, is_compressed).context(format!("cannot read {}", file.display()))
        })
        .await?;
        tracing::info!(path, size, sent = bytes.len(), "uploading the agent");

        let marker = &self.marker;
        let path = text::quote(path);
        let sent = bytes.len();
        let unpack = if is_compressed { "gzip -dc" } else { "cat" };
        // If the disk fills, the rest of the bytes must still be read, or the shell would run them.
        self.send(&format!(
        "echo {marker} 0; ( t={path}.{marker}; head -c {sent} | {{ {unpack} >\"$t\" || {{ cat >/dev/null; false; }}; }} \
             && [ $(wc -c <\"$t\") -eq {size} ] && chmod 700 \"$t\" && mv -f \"$t\" {path} || {{ rm -f \"$t\"; false; }} \
             ) 2>&1; echo {marker} $?"
    )).await?;
        self.reply().await?;
        self.stream.write_all(&bytes).await.context(CLOSED)?;
        self.stream.flush().await.context(CLOSED)?;
        self.reply().await
    }

    /// Replaces the shell with a command, and returns that command's stdin and stdout.
    pub async fn exec(mut self, argv: &[String]) -> Result<Stream> {
        self.send(&format!(
            "echo {} 0; exec {}",
            self.marker,
            text::quote_all(argv)
        ))
        .await?;
        self.reply().await?;
        Ok(Box::new(self.stream))
    }

    async fn send(&mut self, line: &str) -> Result<()> {
        self.stream
            .write_all(format!("{line}\n").as_bytes())
            .await
            .context(CLOSED)?;
        self.stream.flush().await.context(CLOSED)
    }

    async fn reply(&mut self) -> Result<ScriptResult> {
        let mut output = String::new();
        while let Some(line) = sockets::read_line(&mut self.stream).await.context(CLOSED)? {
            match line.strip_prefix(&self.marker).map(str::trim) {
                Some(status) => {
                    return Ok(ScriptResult {
                        success: status == "0",
                        output: output.trim().into(),
                    });
                }
                None => output = text::last_lines(&format!("{output}\n{line}"), 100),
            }
        }
        Err(Error::new(CLOSED).because(text::last_lines(&output, 5)))
    }
}

/// Returns the file's size, and the bytes to send.
fn read_for_upload(path: &Path, is_compressed: bool) -> std::io::Result<(u64, Vec<u8>)> {
    let mut file = std::fs::File::open(path)?;
    let size = file.metadata()?.len();
    let mut bytes = Vec::new();
    if is_compressed {
        GzEncoder::new(file, Compression::new(3)).read_to_end(&mut bytes)?;
    } else {
        file.read_to_end(&mut bytes)?;
    }
    Ok((size, bytes))
}
