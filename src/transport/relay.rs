//! The relay: many operations at once over one byte stream.
//!
//! Each operation gets an HTTP/2 tunnel, and so its own flow control. It carries the call and its
//! reply, and then the bytes of any stream that the operation opened.

use std::convert::Infallible;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Empty;
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;

use super::operation::Operation;
use crate::error::{Context, Error, Kind, Result};
use crate::link::http2;
use crate::os::sockets::{self, Stream};
use crate::rpc::{self, Call};

/// The near end.
#[derive(Clone)]
pub(super) struct Relay(SendRequest<Empty<Bytes>>);

const LOST: &str = "the ssh connection was lost";

impl Relay {
    /// Also returns the future that drives the connection, and ends with it.
    pub async fn over(stream: Stream) -> Result<(Self, impl Future<Output = ()>)> {
        let (sender, connection) = http2::client()
            .handshake(TokioIo::new(stream))
            .await
            .context(LOST)?;
        Ok((Self(sender), async { drop(connection.await) }))
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Also returns the call's tunnel.
    pub async fn call<C: Call + Into<Operation>>(self, call: C) -> Result<(C::Reply, Stream)> {
        let tunnel = self
            .open_tunnel()
            .await
            .map_err(|error| error.of_kind(Kind::Offline))?;
        let mut client =
            rpc::Client::<Operation>::new(tunnel, |_| Error::new(LOST).of_kind(Kind::Offline));
        let reply = client.call(call, drop).await?;
        Ok((reply, client.into_stream()))
    }

    async fn open_tunnel(mut self) -> Result<Stream> {
        let request = Request::connect("relay:0")
            .body(Empty::new())
            .context(LOST)?;
        let response = self.0.send_request(request).await.context(LOST)?;
        Ok(Box::new(TokioIo::new(
            hyper::upgrade::on(response).await.context(LOST)?,
        )))
    }
}

/// The far end. Returns when the stream closes or its other end stops answering.
pub(crate) async fn serve(stream: Stream) {
    let service = hyper::service::service_fn(|request| async {
        tokio::spawn(answer(request));
        Ok::<_, Infallible>(Response::new(Empty::<Bytes>::new()))
    });
    http2::server()
        .serve_connection(TokioIo::new(stream), service)
        .await
        .ok();
}

/// An operation runs to its end even if the caller goes: an `sbatch` must not be cut off.
async fn answer(request: Request<hyper::body::Incoming>) -> Option<()> {
    let tunnel = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
    let mut server = rpc::Server::<Operation>::new(Box::new(tunnel));
    let (outcome, stream) = match server.next_request().await?.perform().await {
        Ok((reply, stream)) => (Ok(reply), stream),
        Err(error) => (Err(error), None),
    };
    server.finish(outcome).await?;
    match stream {
        Some(stream) => sockets::splice(server.stream(), stream).await,
        None => server.stream().shutdown().await.ok()?,
    }

    Some(())
}
