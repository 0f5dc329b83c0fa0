//! Gathering what one turn of the runtime writes into one TLS record, and so one system call at each hop.
//!
//! hyper flushes a request's headers before the task that sends its body has run, and h2 writes each larger frame by
//! itself.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// More than this is written at once.
const MAX_HELD: usize = 64 << 10;

pub(crate) struct Corked<S> {
    stream: S,
    held: Vec<u8>,
    /// Whether the other tasks have had their turn since the first of these bytes came.
    has_waited: bool,
}

impl<S: AsyncWrite + Unpin> Corked<S> {
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            held: Vec::new(),
            has_waited: false,
        }
    }

    fn poll_drain(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.held.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.held))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(self.held.drain(..written)),
            }
        }
        self.has_waited = false;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Corked<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.held.len() >= MAX_HELD {
            ready!(self.poll_drain(context))?;
        }
        self.held.extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.held.is_empty() && !self.has_waited {
            self.has_waited = true;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Corked<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use http_body_util::Full;
    use hyper_util::rt::TokioIo;
    use tokio::net::UnixDatagram;

    use super::*;
    use crate::link::http2;

    /// Each write is a datagram, and nothing is ever read.
    struct Writes(UnixDatagram);

    impl AsyncWrite for Writes {
        fn poll_write(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            self.0.poll_send(context, bytes)
        }

        fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }

        fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }
    }

    #[tokio::test]
    async fn a_requests_headers_and_body_leave_in_one_write() {
        let (near, far) = UnixDatagram::pair().unwrap();
        let (silence, _open) = tokio::io::duplex(1);
        let stream = Corked::new(tokio::io::join(silence, Writes(near)));
        let (mut sender, connection) = http2::client()
            .handshake(TokioIo::new(stream))
            .await
            .unwrap();
        tokio::spawn(connection);
        let mut write = [0; 1024];
        far.recv(&mut write).await.unwrap();
        let request = http::Request::post("https://agent/")
            .body(Full::new(Bytes::from("the body")))
            .unwrap();
        let _answer = sender.send_request(request);
        let length = far.recv(&mut write).await.unwrap();
        let headers_frame = 1;
        assert!(
            write[3] == headers_frame && write[..length].ends_with(b"the body"),
            "{:?}",
            &write[..length]
        );
    }
}
