//! Byte streams into a pod: a forwarded port, or a command's stdio.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::AttachParams;
use tokio::time::{Instant, timeout};

use crate::os::sockets::{self, Io, Stream};

/// The container of ours in a pod, which may have others.
pub(crate) const CONTAINER: &str = "llmjob";
const BUFFER: usize = 256 << 10;

/// A forward that has lasted this long has worked.
const LONG_ENOUGH: Duration = Duration::from_secs(30);
/// The node's reason comes just after the stream's end.
const REASON_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) enum ForwardEnd {
    AfterUse,
    NobodyListens,
    Broken,
}

pub(crate) async fn forward(
    pods: &Api<Pod>,
    pod: &str,
    port: u16,
    note_end: impl FnOnce(ForwardEnd) + Send + 'static,
) -> kube::Result<Option<Stream>> {
    let mut forwarder = pods.portforward(pod, &[port]).await?;
    let (Some(stream), Some(reason)) = (forwarder.take_stream(port), forwarder.take_error(port))
    else {
        return Ok(None);
    };
    let opened_at = Instant::now();
    let close = async move {
        let reason = timeout(REASON_TIMEOUT, reason)
            .await
            .ok()
            .flatten()
            .unwrap_or_default();
        forwarder.abort();
        note_end(if opened_at.elapsed() > LONG_ENOUGH {
            ForwardEnd::AfterUse
        } else if reason.to_ascii_lowercase().contains("connection refused") {
            ForwardEnd::NobodyListens
        } else {
            ForwardEnd::Broken
        });
    };
    Ok(Some(closed_when_dropped(stream, close)))
}

pub(crate) async fn exec(
    pods: &Api<Pod>,
    pod: &str,
    argv: Vec<String>,
) -> kube::Result<Option<Stream>> {
    let params = AttachParams::default()
        .container(CONTAINER)
        .stdin(true)
        .stdout(true)
        .stderr(false);
    let mut process = pods
        .exec(
            pod,
            argv,
            &params
                .max_stdin_buf_size(BUFFER)
                .max_stdout_buf_size(BUFFER),
        )
        .await?;
    let stdio = process.stdout().zip(process.stdin());
    Ok(stdio.map(|(stdout, stdin)| {
        closed_when_dropped(
            tokio::io::join(stdout, stdin),
            async move { process.abort() },
        )
    }))
}

/// Keeps a stream's WebSocket for as long as the stream is held, and closes it after.
fn closed_when_dropped(
    stream: impl Io + 'static,
    close: impl Future<Output = ()> + Send + 'static,
) -> Stream {
    let (near, far) = tokio::io::duplex(BUFFER);
    tokio::spawn(async move {
        sockets::splice(far, stream).await;
        close.await;
    });
    Box::new(near)
}
