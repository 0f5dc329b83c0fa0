//! The relay: many operations at once over one byte stream.
//!
//! Each operation gets an HTTP/2 tunnel, and so its own flow control. It carries the operation and its answer as a
//! line of JSON each, and then the bytes of any stream that the operation opened.

use std::convert::Infallible;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Empty;
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncWriteExt, BufReader};

use super::operation::{Operation, Outcome};
use crate::error::{Context, Kind, Result};
use crate::link::http2;
use crate::os::sockets::{self, Stream};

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

    pub async fn perform(self, operation: Operation) -> Result<Outcome> {
        let (answer, tunnel) = self
            .exchange(operation)
            .await
            .map_err(|error| error.of_kind(Kind::Offline))?;
        Ok((answer?, Some(tunnel)))
    }

    async fn exchange(mut self, operation: Operation) -> Result<(Result<Value>, Stream)> {
        let request = Request::connect("relay:0")
            .body(Empty::new())
            .context(LOST)?;
        let response = self.0.send_request(request).await.context(LOST)?;
        let mut tunnel = BufReader::new(TokioIo::new(
            hyper::upgrade::on(response).await.context(LOST)?,
        ));
        sockets::send(&mut tunnel, &operation).await.context(LOST)?;
        let answer: Result<Value> = sockets::receive(&mut tunnel).await.context(LOST)?;
        Ok((answer, Box::new(tunnel)))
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

async fn answer(request: Request<hyper::body::Incoming>) -> std::io::Result<()> {
    let mut tunnel = BufReader::new(TokioIo::new(
        hyper::upgrade::on(request)
            .await
            .map_err(std::io::Error::other)?,
    ));
    let operation: Operation = sockets::receive(&mut tunnel).await?;
    let (answer, stream) = match operation.perform().await {
        Ok((answer, stream)) => (Ok(answer), stream),
        Err(error) => (Err(error), None),
    };
    sockets::send(&mut tunnel, &answer).await?;
    match stream {
        Some(stream) => sockets::splice(tunnel, stream).await,
        None => tunnel.shutdown().await?,
    }
    Ok(())
}
