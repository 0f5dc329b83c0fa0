//! Byte streams into a pod: a forwarded port, or a command's stdio.

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::AttachParams;

use crate::os::sockets::{self, Io, Stream};

/// The container of ours in a pod, which may have others.
pub(crate) const CONTAINER: &str = "llmjob";
const BUFFER: usize = 256 << 10;

pub(crate) async fn forward(pods: &Api<Pod>, pod: &str, port: u16) -> kube::Result<Option<Stream>> {
    let mut forwarder = pods.portforward(pod, &[port]).await?;
    let stream = forwarder.take_stream(port);
    Ok(stream.map(|stream| closed_when_dropped(stream, move || forwarder.abort())))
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
        closed_when_dropped(tokio::io::join(stdout, stdin), move || process.abort())
    }))
}

/// Keeps a stream's WebSocket for as long as the stream is held, and closes it after.
fn closed_when_dropped(stream: impl Io + 'static, close: impl FnOnce() + Send + 'static) -> Stream {
    let (near, far) = tokio::io::duplex(BUFFER);
    tokio::spawn(async move {
        sockets::splice(far, stream).await;
        close();
    });
    Box::new(near)
}
