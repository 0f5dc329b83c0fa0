//! One HTTP connection to an engine. Dropping its answer closes it, which is how an engine learns that a client has left.
//!
//! An engine sends each token as a chunk. hyper's client hands chunks over one by one, through a channel, which was
//! half of the agent's work. Here all that one read brings goes on as one piece.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Body, Frame};
use tokio::io::{AsyncRead, AsyncWriteExt, ReadBuf};

use super::framing::{self, Framing};
use crate::os::lock;
use crate::os::sockets::Stream;

/// Less than llama.cpp and vLLM keep an idle connection, so that they seldom close one as it is used.
const KEPT_FOR: Duration = Duration::from_secs(4);
/// The most that one read brings, and the longest that a head may be.
const MAX_PIECE_BYTES: usize = 64 << 10;

pub(super) struct EngineConnection {
    stream: Stream,
    unread: Vec<u8>,
}

impl EngineConnection {
    pub fn over(stream: Stream) -> Self {
        Self {
            stream,
            unread: Vec::new(),
        }
    }

    /// Once the answer has been read, the connection goes to `idle`.
    pub async fn send(
        mut self,
        request: &Request<Bytes>,
        idle: &Idle,
    ) -> io::Result<Response<EngineBody>> {
        let mut start = framing::request_head(request);
        let body = request.body();
        let (first, rest) = body.split_at(body.len().min(MAX_PIECE_BYTES));
        start.extend(first);
        // An engine may refuse a request before it has read it all, so only the lack of an answer is a failure.
        if self.stream.write_all(&start).await.is_ok() {
            self.stream.write_all(rest).await.ok();
        }
        loop {
            match framing::response_head(&mut self.unread, request.method())? {
                Some(interim) if interim.status().is_informational() => {}
                Some(head) => {
                    return Ok(head.map(|framing| EngineBody {
                        framing,
                        connection: Some(self),
                        idle: idle.clone(),
                    }));
                }
                None if std::future::poll_fn(|context| self.poll_read(context)).await? => {}
                None => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
    }

    /// Whether more came. The buffer is on the stack, so that a quiet stream holds none.
    fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<io::Result<bool>> {
        if self.unread.len() > MAX_PIECE_BYTES {
            return Poll::Ready(Err(io::Error::other("the engine sent a line without end")));
        }
        let mut space = [MaybeUninit::uninit(); MAX_PIECE_BYTES];
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.stream).poll_read(context, &mut buffer))?;
        self.unread.extend(buffer.filled());
        Poll::Ready(Ok(!buffer.filled().is_empty()))
    }
}

/// Connections that wait for a request, the oldest first.
#[derive(Clone, Default)]
pub(super) struct Idle(Arc<Mutex<VecDeque<(Instant, EngineConnection)>>>);

impl Idle {
    pub fn take(&self) -> Option<EngineConnection> {
        let mut idle = lock(&self.0);
        let now = Instant::now();
        let stale = idle.partition_point(|(since, _)| now - *since > KEPT_FOR);
        idle.drain(..stale);
        // One that has anything to read was closed, or holds bytes that would be taken for the next answer.
        let mut newest_first = std::iter::from_fn(|| idle.pop_back());
        newest_first.find_map(|(_, mut kept)| {
            kept.poll_read(&mut Context::from_waker(Waker::noop()))
                .is_pending()
                .then_some(kept)
        })
    }
}

/// A response's body.
pub(crate) struct EngineBody {
    framing: Framing,
    /// `None` once the body has ended.
    connection: Option<EngineConnection>,
    idle: Idle,
}

impl Body for EngineBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self {
            framing,
            connection: open,
            idle,
        } = self.get_mut();
        while let Some(connection) = open {
            let mut piece = Vec::with_capacity(connection.unread.len());
            framing.decode(&mut connection.unread, &mut piece)?;
            if framing.has_ended() {
                let reusable = open
                    .take()
                    .filter(|done| framing.keeps_alive && done.unread.is_empty());
                lock(&idle.0).extend(reusable.map(|connection| (Instant::now(), connection)));
            } else if piece.is_empty() && !ready!(connection.poll_read(context))? {
                framing.close()?;
            }
            if !piece.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(piece.into()))));
            }
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        self.connection.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_quiet_open_connection_is_used_again() {
        let idle = Idle::default();
        let [mut quiet, mut talkative, closed] = [(); 3].map(|()| {
            let (ours, engines) = tokio::io::duplex(64);
            lock(&idle.0).push_back((Instant::now(), EngineConnection::over(Box::new(ours))));
            engines
        });
        talkative
            .write_all(b"HTTP/1.1 408 Timeout\r\n\r\n")
            .await
            .unwrap();
        drop(closed);
        let kept = idle.take().unwrap();
        quiet
            .write_all(b"HTTP/1.1 204 No Content\r\n\r\n")
            .await
            .unwrap();
        assert_eq!(
            kept.send(&Request::default(), &idle)
                .await
                .unwrap()
                .status(),
            204
        );
    }
}
