//! HTTP/2 settings for a long, wide path, shared by the link and the relay.

use std::time::Duration;

use hyper::{client, server};
use hyper_util::rt::{TokioExecutor, TokioTimer};

/// What one upload or whole answer, or a link inside the relay, can have in flight. It is renewed once half is used, and
/// the other half is what ssh allows.
const STREAM_WINDOW: u32 = 4 << 20;
/// As large as HTTP/2 allows, so that stalled streams never starve the others.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// More than the gateway lets through.
const HEADER_ROOM: u32 = 64 << 10;
const HEARTBEAT: Duration = Duration::from_secs(5);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) fn client() -> client::conn::http2::Builder<TokioExecutor> {
    let mut builder = client::conn::http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .keep_alive_interval(HEARTBEAT)
        .keep_alive_timeout(HEARTBEAT_TIMEOUT)
        .keep_alive_while_idle(true);
    builder
}

pub(crate) fn server() -> server::conn::http2::Builder<TokioExecutor> {
    let mut builder = server::conn::http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .keep_alive_interval(HEARTBEAT)
        .keep_alive_timeout(HEARTBEAT_TIMEOUT)
        .max_concurrent_streams(None)
        .max_header_list_size(HEADER_ROOM)
        // The peer is authenticated, and many clients that leave at once are no attack.
        .max_pending_accept_reset_streams(1 << 16);
    builder
}
