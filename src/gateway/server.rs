//! Serving HTTP on the endpoint's ports.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::service::Service;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::access::ClientConnection;
use super::limits::{self, ConnectionLimit};
use super::listener::Listener;
use super::{Gateway, routes};
use crate::openai::ApiError;
use crate::os::sockets::Io;

/// For a request's headers, and so also for a kept connection's next request.
const HEADER_TIMEOUT: Duration = Duration::from_secs(600);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// For the last responses to be written out.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(2);
/// The first byte of every TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;

pub(crate) struct ServedPort {
    pub listener: Listener,
    pub protocol: Protocol,
}

#[derive(Clone)]
pub(crate) enum Protocol {
    Http,
    Https(TlsAcceptor),
    /// For the connections that the owner's laptop passes on, from whichever login node it has reached. Inside mutual
    /// TLS, a first byte says whether the connection is the owner's there: 1 if it is.
    Forwarded(TlsAcceptor),
}

#[derive(Clone)]
struct HttpServer {
    router: TowerToHyperService<Router>,
    closing: CancellationToken,
}

/// Returns once `closing` is cancelled and the last answers have gone out.
pub(crate) async fn serve(
    gateway: Arc<Gateway>,
    ports: Vec<ServedPort>,
    closing: CancellationToken,
) {
    let limit = ConnectionLimit::new(crate::os::spare_descriptors());
    let connections = TaskTracker::new();
    let server = HttpServer {
        router: TowerToHyperService::new(routes::router(gateway.clone())),
        closing: closing.clone(),
    };
    let accept = async |ServedPort { listener, protocol }| {
        // Off loopback the owner keeps the last of the limit, but needs the key like anyone.
        let is_private = listener.address.ip().is_loopback();
        let handle = |stream, is_owner| {
            let slots = gateway.queue.slots();
            let Some(permit) = limit.take(is_owner, slots) else {
                return limit.refuse(stream, slots);
            };
            let connection = server
                .clone()
                .open(stream, protocol.clone(), is_owner && is_private);
            connections.spawn(async move {
                let _held = permit;
                connection.await.ok();
            });
        };
        listener.accept(&closing, handle).await;
    };
    futures_util::future::join_all(ports.into_iter().map(accept)).await;
    connections.close();
    timeout(CLOSING_TIMEOUT, connections.wait()).await.ok();
}

impl HttpServer {
    async fn open(self, stream: TcpStream, protocol: Protocol, is_owner: bool) -> io::Result<()> {
        // The others are boxed, or each plain connection would take as much memory as they do.
        match protocol {
            Protocol::Http => self.answer(stream, is_owner).await,
            Protocol::Https(acceptor) => {
                Box::pin(self.open_secured(stream, acceptor, is_owner)).await?
            }
            Protocol::Forwarded(acceptor) => {
                Box::pin(self.open_forwarded(stream, acceptor)).await?
            }
        }
        Ok(())
    }

    async fn open_secured(
        self,
        stream: TcpStream,
        acceptor: TlsAcceptor,
        is_owner: bool,
    ) -> io::Result<()> {
        let mut first = [0];
        timeout(HANDSHAKE_TIMEOUT, stream.peek(&mut first)).await??;
        if first != [TLS_HANDSHAKE] {
            let refusal = ApiError::invalid(
                "this endpoint speaks HTTPS: use the URL that `llmjob env` gives",
            );
            return refuse(stream, &refusal).await;
        }
        let secured = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??;
        self.answer(secured, is_owner).await;
        Ok(())
    }

    async fn open_forwarded(self, stream: TcpStream, acceptor: TlsAcceptor) -> io::Result<()> {
        let mut secured = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??;
        let is_owner = timeout(HANDSHAKE_TIMEOUT, secured.read_u8()).await?? == 1;
        self.answer(secured, is_owner).await;
        Ok(())
    }

    async fn answer(self, stream: impl Io + 'static, is_owner: bool) {
        let Self { router, closing } = self;
        let cut = CancellationToken::new();
        let peer = ClientConnection {
            is_owner,
            cut: cut.clone(),
        };
        let service = hyper::service::service_fn(move |mut request: http::Request<_>| {
            routes::correct_base(request.uri_mut());
            request.extensions_mut().insert(peer.clone());
            router.call(request)
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(limits::BUFFER);
        let mut connection =
            std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            biased;
            _ = connection.as_mut() => {}
            () = cut.cancelled() => {}
            () = closing.cancelled() => {
                connection.as_mut().graceful_shutdown();
                connection.await.ok();
            }
        }
    }
}

/// Answers whatever a connection asks with this error, and closes it.
pub(crate) async fn refuse(mut stream: TcpStream, refusal: &ApiError) -> io::Result<()> {
    stream.write_all(refusal.to_http().as_bytes()).await?;
    stream.shutdown().await?;
    // To close it with bytes unread would destroy the answer.
    timeout(
        CLOSING_TIMEOUT,
        tokio::io::copy(&mut stream, &mut tokio::io::sink()),
    )
    .await??;
    Ok(())
}
