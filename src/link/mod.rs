//! The link between supervisor and agent: HTTP/2 inside mutually authenticated TLS, over any byte stream.

pub(crate) mod cork;
pub(crate) mod delta;
pub(crate) mod http2;
pub(crate) mod tls;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use http::{HeaderName, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncBufRead;
use tokio_util::io::StreamReader;
use tokio_util::task::AbortOnDropHandle;

use self::cork::Corked;
use self::delta::Unpacked;
use crate::error::{Context, Error, Result};
use crate::os::sockets::{self, Stream};
use crate::types::{Identity, ReplicaSet, Update};

/// On a request: the id of the replica that it is for. Without it, the request is for the agent itself.
pub(crate) const ENGINE_HEADER: HeaderName = HeaderName::from_static("llmjob-engine");
/// On a response: the engine never saw the request, which can be sent elsewhere at no cost.
pub(crate) const DECLINED_HEADER: HeaderName = HeaderName::from_static("llmjob-declined");
/// On a response: its body is [packed](delta).
pub(crate) const PACKED_HEADER: HeaderName = HeaderName::from_static("llmjob-packed");
/// On a response: the engine gave it neither a length nor chunks, so only its content can tell whether it is whole.
pub(crate) const UNFRAMED_HEADER: HeaderName = HeaderName::from_static("llmjob-unframed");
pub(crate) const ORIGIN: &str = "https://agent";
pub(crate) const ASSIGN_PATH: &str = "/replicas";

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// What a client that stops reading leaves in the gateway. Packed, it is some 20,000 tokens for each round trip.
const NARROW_WINDOW: u32 = 256 << 10;
const LOST: &str = "the link to the job was lost";

/// The supervisor's end. Its connections close when the last clone is dropped.
///
/// HTTP/2 gives every answer on a connection the same window. A stream needs a narrow one, since its client may stop
/// reading. An answer that is read whole needs a wide one, or it takes a round trip for each window.
#[derive(Clone)]
pub(crate) struct Link {
    narrow: Http2Connection,
    wide: Arc<OnceLock<Http2Connection>>,
}

#[derive(Clone)]
struct Http2Connection {
    sender: SendRequest<Full<Bytes>>,
    _task: Arc<AbortOnDropHandle<hyper::Result<()>>>,
}

/// How an answer will be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadMode {
    AsItComes,
    Whole,
}

impl Http2Connection {
    async fn open(stream: Stream, identity: &Identity, reading: ReadMode) -> Result<Self> {
        let secured = tokio::time::timeout(HANDSHAKE_TIMEOUT, identity.connect(stream)).await;
        let secured = secured.context("the agent does not answer")??;
        let mut builder = http2::client();
        if reading == ReadMode::AsItComes {
            builder.initial_stream_window_size(NARROW_WINDOW);
        }
        let (sender, task) = builder
            .handshake(TokioIo::new(Corked::new(secured)))
            .await
            .context(LOST)?;
        Ok(Self {
            sender,
            _task: Arc::new(AbortOnDropHandle::new(tokio::spawn(task))),
        })
    }
}

impl Link {
    pub async fn open(stream: Stream, identity: &Identity) -> Result<Self> {
        Ok(Self {
            narrow: Http2Connection::open(stream, identity, ReadMode::AsItComes).await?,
            wide: Arc::default(),
        })
    }

    /// Adds the connection for whole answers. Without it they go the same way as streams.
    pub async fn widen(&self, stream: Stream, identity: &Identity) -> Result<()> {
        self.wide
            .set(Http2Connection::open(stream, identity, ReadMode::Whole).await?)
            .ok();
        Ok(())
    }

    pub fn is_closed(&self) -> bool {
        self.narrow.sender.is_closed()
    }

    pub async fn send(
        &self,
        request: Request<Full<Bytes>>,
        reading: ReadMode,
    ) -> Result<Response<Unpacked>> {
        let wide = self
            .wide
            .get()
            .filter(|wide| reading == ReadMode::Whole && !wide.sender.is_closed());
        let mut sender = wide.unwrap_or(&self.narrow).sender.clone();
        let mut response = sender.send_request(request).await.context(LOST)?;
        let is_packed = response.headers_mut().remove(PACKED_HEADER).is_some();
        Ok(response.map(|body| Unpacked::new(body, is_packed)))
    }

    /// The agent's updates, with its log from line `from` on. While they are being read, the job is attended.
    pub async fn watch(&self, from: u64) -> Result<Updates> {
        let response = self.post(&format!("/watch/{from}"), Bytes::new()).await?;
        let lines = StreamReader::new(
            response
                .into_body()
                .into_data_stream()
                .map_err(std::io::Error::other),
        );
        Ok(Updates {
            lines: Box::new(lines),
        })
    }

    /// Tells the agent that the scheduler will end the job sooner than it thinks.
    pub async fn shorten(&self, time_left: Duration) -> Result<()> {
        self.post(&format!("/shorten/{}", time_left.as_secs()), Bytes::new())
            .await?;
        Ok(())
    }

    /// Tells the agent when the endpoint ends, past which it is not to wait for a supervisor. This may move either way.
    pub async fn announce_end(&self, time_left: Duration) -> Result<()> {
        self.post(&format!("/end-in/{}", time_left.as_secs()), Bytes::new())
            .await?;
        Ok(())
    }

    /// Tells the agent which replicas to run. Its next report shows that it has them.
    pub async fn assign(&self, replicas: &ReplicaSet) -> Result<()> {
        let body = serde_json::to_vec(replicas).context("cannot encode the replicas")?;
        self.post(ASSIGN_PATH, body.into()).await?;
        Ok(())
    }

    async fn post(&self, path: &str, body: Bytes) -> Result<Response<Unpacked>> {
        let request = Request::post(format!("{ORIGIN}{path}"))
            .body(Full::new(body))
            .context(LOST)?;
        let response = self.send(request, ReadMode::AsItComes).await?;
        if !response.status().is_success() {
            return Err(Error::new(format!(
                "the agent answered {} to {path}",
                response.status()
            )));
        }
        Ok(response)
    }
}

/// An agent's reports and log.
pub(crate) struct Updates {
    lines: Box<dyn AsyncBufRead + Send + Unpin>,
}

impl Updates {
    pub async fn next(&mut self) -> Result<Update> {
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
        let narrow = Http2Connection {
            sender,
            _task: Arc::new(AbortOnDropHandle::new(connection_task)),
        };
        Self {
            narrow,
            wide: Arc::default(),
        }
    }
}
