//! Byte streams, and the addresses that they lead to.

use std::fmt;
use std::io;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt,
};
use tokio::net::{TcpStream, UnixStream};

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Any two-way byte stream: a socket, a command's stdio, or a channel inside another stream.
pub(crate) type Stream = Box<dyn Io>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Address {
    Unix(PathBuf),
    Tcp { host: String, port: u16 },
}

impl Address {
    pub fn loopback(port: u16) -> Self {
        Self::Tcp {
            host: "127.0.0.1".into(),
            port,
        }
    }

    pub async fn connect(&self) -> io::Result<Stream> {
        match self {
            Self::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
            Self::Tcp { host, port } => {
                let stream = TcpStream::connect((host.as_str(), *port)).await?;
                stream.set_nodelay(true)?;
                Ok(Box::new(stream))
            }
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(f),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
        }
    }
}

/// This process's stdin and stdout. They are used as sockets or pipes where they are, which saves two threads.
pub(crate) fn stdio() -> Stream {
    use std::os::fd::AsFd;
    use tokio::net::unix::pipe;
    let pipes = || -> io::Result<_> {
        let output = pipe::Sender::from_owned_fd(io::stdout().as_fd().try_clone_to_owned()?)?;
        Ok(tokio::io::join(
            pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?,
            output,
        ))
    };
    let socket = || -> io::Result<_> {
        let socket =
            std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.local_addr()?;
        socket.set_nonblocking(true)?;
        UnixStream::from_std(socket)
    };
    match (pipes(), socket()) {
        (Ok(pipes), _) => Box::new(pipes),
        (_, Ok(socket)) => Box::new(socket),
        _ => Box::new(tokio::io::join(tokio::io::stdin(), tokio::io::stdout())),
    }
}

/// The next connection. Running out of descriptors passes, so a failure is only a reason to pause.
pub(crate) async fn accept<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(_) => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
        }
    }
}

/// Copies both ways until either side ends.
pub(crate) async fn splice(a: impl Io, b: impl Io) {
    async fn pour(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
        tokio::io::copy_buf(
            &mut tokio::io::BufReader::with_capacity(64 << 10, from),
            &mut to,
        )
        .await
        .ok();
        to.shutdown().await.ok();
    }
    let ((from_a, to_a), (from_b, to_b)) = (tokio::io::split(a), tokio::io::split(b));
    tokio::select! {
        () = pour(from_a, to_b) => {}
        () = pour(from_b, to_a) => {}
    }
}

/// Reads one line of bounded length, without its ending. `None` at the end of the stream.
pub(crate) async fn read_line(
    reader: &mut (impl AsyncBufRead + Unpin),
) -> io::Result<Option<String>> {
    const LONGEST: u64 = 16 << 20;
    let mut line = Vec::new();
    let read = reader.take(LONGEST).read_until(b'\n', &mut line).await?;
    Ok((read > 0).then(|| {
        String::from_utf8_lossy(&line)
            .trim_end_matches(['\r', '\n'])
            .to_owned()
    }))
}

/// Sends a value as one line of JSON.
pub(crate) async fn send(
    writer: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    writer.write_all(&line).await?;
    writer.flush().await
}

/// Receives what [`send`] sent.
pub(crate) async fn receive<T: DeserializeOwned>(
    reader: &mut (impl AsyncBufRead + Unpin),
) -> io::Result<T> {
    Ok(serde_json::from_str(
        &read_line(reader)
            .await?
            .ok_or(io::ErrorKind::UnexpectedEof)?,
    )?)
}
