//! One HTTP connection to an engine. It has no task of its own: whoever waits for its answer drives it, so a token
//! costs no hand-off, and dropping the answer closes it, which is how an engine learns that its client has left.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use http::{Request, Response};
use http_body::{Body, Frame, SizeHint};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;

use crate::os::lock;
use crate::os::sockets::Stream;

/// Less than llama.cpp and vLLM keep an idle connection, so that they seldom close one as it is used.
const KEPT_FOR: Duration = Duration::from_secs(4);
/// The most that is read ahead of a client, and sent on as one piece.
const LARGEST_PIECE: usize = 64 << 10;

pub(super) struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    /// `None` once it has closed.
    driver: Option<Box<http1::Connection<TokioIo<Stream>, Full<Bytes>>>>,
}

impl Connection {
    pub async fn over(stream: Stream) -> hyper::Result<Self> {
        let (sender, driver) =
            http1::Builder::new().max_buf_size(LARGEST_PIECE).handshake(TokioIo::new(stream)).await?;
        Ok(Self { sender, driver: Some(driver.into()) })
    }

    fn drive(&mut self, context: &mut Context<'_>) {
        self.driver.take_if(|driver| driver.poll_unpin(context).is_ready());
    }

    /// Once the answer has been read, the connection goes to `idle`.
    pub async fn send(mut self, request: Request<Bytes>, idle: &Idle) -> hyper::Result<Response<Answer>> {
        std::future::poll_fn(|context| (self.drive(context), self.sender.poll_ready(context)).1).await?;
        let mut response = std::pin::pin!(self.sender.send_request(request.map(Full::new)));
        let response = std::future::poll_fn(|context| (self.drive(context), response.poll_unpin(context)).1).await?;
        Ok(response.map(|body| Answer { body, connection: Some(self), idle: idle.clone(), failure: None }))
    }
}

/// Connections that wait for a request, the oldest first.
#[derive(Clone, Default)]
pub(super) struct Idle(Arc<Mutex<VecDeque<(Instant, Connection)>>>);

impl Idle {
    pub fn take(&self) -> Option<Connection> {
        let mut idle = lock(&self.0);
        let stale = idle.partition_point(|(since, _)| since.elapsed() > KEPT_FOR);
        idle.drain(..stale);
        idle.pop_back().map(|(_, connection)| connection)
    }
}

/// A response's body. Each piece holds all that has arrived, so a burst of tokens crosses the link as one frame.
pub(crate) struct Answer {
    body: Incoming,
    /// `None` once the body has ended, well or badly.
    connection: Option<Connection>,
    idle: Idle,
    /// It follows the bytes that came before it.
    failure: Option<hyper::Error>,
}

impl Body for Answer {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let (this, mut piece) = (self.get_mut(), BytesMut::new());
        while let Some(connection) = this.connection.as_mut().filter(|_| piece.len() < LARGEST_PIECE) {
            let mut polled = Pin::new(&mut this.body).poll_frame(context);
            if polled.is_pending() {
                connection.drive(context);
                polled = Pin::new(&mut this.body).poll_frame(context);
            }
            match polled {
                Poll::Ready(Some(Ok(frame))) => piece.extend_from_slice(&frame.into_data().unwrap_or_default()),
                Poll::Ready(Some(Err(error))) => (this.connection, this.failure) = (None, Some(error)),
                Poll::Ready(None) => {
                    lock(&this.idle.0).extend(this.connection.take().map(|done| (Instant::now(), done)))
                }
                Poll::Pending if piece.is_empty() => return Poll::Pending,
                Poll::Pending => break,
            }
        }
        Poll::Ready(if piece.is_empty() { this.failure.take().map(Err) } else { Some(Ok(Frame::data(piece.freeze()))) })
    }

    fn is_end_stream(&self) -> bool {
        self.connection.is_none() && self.failure.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
