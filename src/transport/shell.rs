//! A conversation with a POSIX shell over a byte stream: how llmjob gets a foothold where it is not installed.
//!
//! Each step waits for a random marker before the next is sent. So whatever a profile prints is skipped, and a shell
//! that reads ahead never swallows bytes meant for another program.

use std::path::Path;

use tokio::io::{AsyncWriteExt, BufReader};

use crate::error::{Context, Error, Result};
use crate::os::sockets::{self, Stream};
use crate::{os, text};

const CLOSED: &str = "the shell closed the connection";

pub(crate) struct Shell {
    stream: BufReader<Stream>,
    marker: String,
}

impl Shell {
    pub fn new(stream: Stream) -> Result<Self> {
        Ok(Self {
            stream: BufReader::new(stream),
            marker: format!("llmjob-{}", os::random_hex(8)?),
        })
    }

    /// Becomes a login shell, since `module`, `$WORK` and Slurm's commands often exist only in one.
    pub async fn log_in(&mut self) -> Result<()> {
        let inner = text::quote(&format!(
            "echo; echo {} 0; exec \"$0\" -s <&3 3<&-",
            self.marker
        ));
        self.send(&format!(
            "s=$(command -v bash || echo sh); exec \"$s\" -lc {inner} \"$s\" 3<&0 </dev/null"
        ))
        .await?;
        self.reply().await.map(drop)
    }

    /// Runs a script. The inner result holds its output, as `Ok` if it succeeded.
    pub async fn run(&mut self, script: &str) -> Result<Result<String, String>> {
        self.send(&format!(
            "( {script}\n) </dev/null 2>&1; printf '\\n%s %s\\n' {} $?",
            self.marker
        ))
        .await?;
        self.reply().await
    }

    /// Copies an executable to `path`, where it appears whole or not at all.
    pub async fn upload(&mut self, file: &Path, path: &str) -> Result<Result<String, String>> {
        let unreadable = format!("cannot read {}", file.display());
        let mut file = tokio::fs::File::open(file).await.context(&unreadable)?;
        let size = file.metadata().await.context(&unreadable)?.len();
        let marker = &self.marker;
        let path = text::quote(path);
        // If the disk fills, the rest of the bytes must still be read, or the shell would run them.
        self.send(&format!(
            "echo {marker} 0; ( t={path}.{marker}; head -c {size} | {{ cat >\"$t\" || {{ cat >/dev/null; false; }}; }} \
             && [ $(wc -c <\"$t\") -eq {size} ] && chmod 700 \"$t\" && mv -f \"$t\" {path} || {{ rm -f \"$t\"; false; }} \
             ) 2>&1; echo {marker} $?"
        ))
        .await?;
        self.reply().await?.ok();
        tokio::io::copy_buf(
            &mut BufReader::with_capacity(256 << 10, &mut file),
            &mut self.stream,
        )
        .await
        .context(CLOSED)?;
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
        self.reply().await?.ok();
        Ok(Box::new(self.stream))
    }

    async fn send(&mut self, line: &str) -> Result<()> {
        self.stream
            .write_all(format!("{line}\n").as_bytes())
            .await
            .context(CLOSED)?;
        self.stream.flush().await.context(CLOSED)
    }

    async fn reply(&mut self) -> Result<Result<String, String>> {
        let mut output = String::new();
        while let Some(line) = sockets::read_line(&mut self.stream).await.context(CLOSED)? {
            match line.strip_prefix(&self.marker).map(str::trim) {
                Some("0") => return Ok(Ok(output.trim().into())),
                Some(_) => return Ok(Err(output.trim().into())),
                None => output = text::last_lines(&format!("{output}\n{line}"), 100),
            }
        }
        Err(Error::new(CLOSED).because(text::last_lines(&output, 5)))
    }
}
