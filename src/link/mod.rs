//! The link between supervisor and agent: HTTP/2 inside mutually authenticated TLS, over any byte stream.

pub(crate) mod delta;
pub(crate) mod http2;
pub(crate) mod tls;
pub(crate) mod v1;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use http::{HeaderName, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncBufRead;
use tokio_util::io::StreamReader;
use tokio_util::task::AbortOnDropHandle;

use self::delta::Unpacked;
use crate::error::{Context, Error, Result};
use crate::os::sockets::{self, Stream};
use crate::types::{Identity, ReplicaSet, Update};

/// On a request: the id of the replica that it is for. Without it, the request is for the agent itself.
pub(crate) const ENGINE_HEADER: HeaderName = HeaderName::from_static("llmjob-engine");
/// On a response: the engine never saw the request, which can be sent elsewhere at no cost.
pub(crate) const DECLINED_HEADER: HeaderName = HeaderName::from_static("llmjob-declined");
/// On a request: its answer may be [packed](delta). On a response: it is. Either side may be one that does not know it.
pub(crate) const PACKED_HEADER: HeaderName = HeaderName::from_static("llmjob-packed");
/// On a response: the engine gave it neither a length nor chunks, so only its content can tell whether it is whole.
pub(crate) const UNFRAMED_HEADER: HeaderName = HeaderName::from_static("llmjob-unframed");
pub(crate) const ORIGIN: &str = "https://agent";
pub(crate) const ASSIGN_PATH: &str = "/replicas";

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// What a client that stops reading leaves in the gateway. Packed, it is some 20,000 tokens for each round trip.
const ANSWER_WINDOW: u32 = 256 << 10;
const LOST: &str = "the link to the job was lost";

/// The supervisor's end. The connection closes when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Link {
    sender: SendRequest<Full<Bytes>>,
    _connection_task: Arc<AbortOnDropHandle<hyper::Result<()>>>,
}

impl Link {
    pub async fn open(stream: Stream, identity: &Identity) -> Result<Self> {
        let secured = tokio::time::timeout(HANDSHAKE_TIMEOUT, identity.connect(stream)).await;
        let secured = secured.context("the agent does not answer")??;
        let handshake = http2::client()
            .initial_stream_window_size(ANSWER_WINDOW)
            .handshake(TokioIo::new(secured));
        let (sender, connection_task) = handshake.await.context(LOST)?;
        Ok(Self {
            sender,
            _connection_task: Arc::new(AbortOnDropHandle::new(tokio::spawn(connection_task))),
        })
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    pub async fn send(&self, mut request: Request<Full<Bytes>>) -> Result<Response<Unpacked>> {
        request
            .headers_mut()
            .insert(PACKED_HEADER, HeaderValue::from_static("1"));
        let mut response = self
            .sender
            .clone()
            .send_request(request)
            .await
            .context(LOST)?;
        let is_packed = response.headers_mut().remove(PACKED_HEADER).is_some();
        Ok(response.map(|body| Unpacked::new(body, is_packed)))
    }

    /// The agent's updates, with its log from line `from` on. While they are being read, the job is attended.
    pub async fn watch(&self, from: u64, protocol: u32) -> Result<Updates> {
        let response = self.post(&format!("/watch/{from}"), Bytes::new()).await?;
        let lines = StreamReader::new(
            response
                .into_body()
                .into_data_stream()
                .map_err(std::io::Error::other),
        );
        Ok(Updates {
            lines: Box::new(lines),
            protocol,
        })
    }

    /// Tells the agent that the scheduler will end the job sooner than it thinks.
    pub async fn shorten(&self, time_left: Duration) -> Result<()> {
        self.post(&format!("/shorten/{}", time_left.as_secs()), Bytes::new())
            .await?;
        Ok(())
    }

    /// Tells the agent which replicas to run. Its next report shows that it has heard.
    pub async fn assign(&self, replicas: &ReplicaSet) -> Result<()> {
        let body = serde_json::to_vec(replicas).context("cannot encode the replicas")?;
        self.post(ASSIGN_PATH, body.into()).await?;
        Ok(())
    }

    async fn post(&self, path: &str, body: Bytes) -> Result<Response<Unpacked>> {
        let request = Request::post(format!("{ORIGIN}{path}"))
            .body(Full::new(body))
            .context(LOST)?;
        let response = self.send(request).await?;
        if !response.status().is_success() {
            return Err(Error::new(format!(
                "the agent answered {} to {path}",
                response.status()
            )));
        }
        Ok(response)
    }
}

/// What an agent tells, in whichever protocol it speaks.
pub(crate) struct Updates {
    lines: Box<dyn AsyncBufRead + Send + Unpin>,
    protocol: u32,
}

impl Updates {
    pub async fn next(&mut self) -> Result<Update> {
        if self.protocol == v1::PROTOCOL {
            return sockets::receive(&mut self.lines)
                .await
                .map(v1::upgrade)
                .context(LOST);
        }
        sockets::receive(&mut self.lines).await.context(LOST)
    }
}

#[cfg(test)]
impl Link {
    /// One that stays open, and on which nothing is ever answered.
    pub async fn to_nobody() -> Self {
        let (near, far) = tokio::io::duplex(1 << 16);
        let (sender, connection) = http2::client().handshake(TokioIo::new(near)).await.unwrap();
        let connection_task = tokio::spawn(async move {
            let _far = far;
            connection.await
        });
        Self {
            sender,
            _connection_task: Arc::new(AbortOnDropHandle::new(connection_task)),
        }
    }
}
