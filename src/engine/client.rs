//! HTTP to one engine, over kept connections and never through a proxy.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;

use super::connection::{EngineBody, EngineConnection, Idle};
use super::process::Wiring;
use crate::error::{Context, Error, Kind, Result};
use crate::os::sockets::Address;
use crate::os::{lock, owner};

const BROKE: &str = "the engine closed the connection";
const MAX_REPLY_BYTES: usize = 256 << 20;
/// Finding a port's owner is slow, and a burst of requests opens many connections.
const CHECK_LASTS: Duration = Duration::from_secs(1);

pub(crate) struct EngineClient {
    wiring: Wiring,
    idle: Idle,
    /// When its port was last seen to be ours.
    checked_at: Mutex<Option<Instant>>,
}

/// An engine's whole answer to one of our own requests.
pub(crate) struct EngineReply {
    pub status: StatusCode,
    pub body: Bytes,
}

impl EngineReply {
    pub async fn of<B>(response: Response<B>) -> Result<Self>
    where
        B: http_body::Body<Error: Into<Box<dyn std::error::Error + Send + Sync>>>,
    {
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_REPLY_BYTES)
            .collect()
            .await;
        Ok(Self {
            status,
            body: body
                .map_err(|error| Error::new(BROKE).because(error))?
                .to_bytes(),
        })
    }

    pub fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn success(self) -> Result<Self> {
        if self.status.is_success() {
            return Ok(self);
        }
        let words: String = self.text().chars().take(500).collect();
        Err(Error::new(format!("the engine answered {}", self.status)).because(words))
    }
}

impl EngineClient {
    pub fn new(wiring: Wiring) -> Self {
        Self {
            wiring,
            idle: Idle::default(),
            checked_at: Mutex::default(),
        }
    }

    /// An error of the kind [`Kind::Offline`] means that the engine never saw the request.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<EngineBody>> {
        let kept = self.idle.take();
        let was_sent = kept.is_some();
        // The engine may have closed an idle connection.
        if let Some(connection) = kept
            && let Ok(response) = connection.send(&request, &self.idle).await
        {
            return Ok(response);
        }
        let stream = self
            .wiring
            .dial()
            .await
            .context("the engine is not listening");
        let stream = stream.map_err(|error| {
            error.of_kind(if was_sent {
                Kind::Failed
            } else {
                Kind::Offline
            })
        })?;
        self.check_port()?;
        EngineConnection::over(stream)
            .send(&request, &self.idle)
            .await
            .context(BROKE)
    }

    /// A neighbour may have taken an open port between our choosing it and the engine's binding it.
    fn check_port(&self) -> Result<()> {
        let (Address::Tcp { port, .. }, mut checked_at) =
            (&self.wiring.connect, lock(&self.checked_at))
        else {
            return Ok(());
        };
        if checked_at.is_none_or(|at| at.elapsed() > CHECK_LASTS) {
            if !owner::is_ours(([127, 0, 0, 1], *port).into(), None) {
                return Err(Error::new(format!(
                    "another user's program holds the engine's port {port}"
                )));
            }
            *checked_at = Some(Instant::now());
        }
        Ok(())
    }

    pub async fn get(&self, path: &str) -> Result<EngineReply> {
        self.call(Method::GET, path, Bytes::new()).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<EngineReply> {
        self.post_bytes(path, body.to_string().into()).await
    }

    pub async fn post_bytes(&self, path: &str, json: Bytes) -> Result<EngineReply> {
        self.call(Method::POST, path, json).await
    }

    /// Asks for `path` until the engine is up and no longer says that it is loading.
    pub async fn wait_for(&self, path: &str) -> Result<()> {
        let mut pause = Duration::from_millis(10);
        while !self
            .get(path)
            .await
            .is_ok_and(|reply| reply.status != StatusCode::SERVICE_UNAVAILABLE)
        {
            if self.wiring.is_open() && self.wiring.dial().await.is_ok() {
                self.check_port()?;
            }
            tokio::time::sleep(pause).await;
            pause = (pause + pause / 8).min(Duration::from_millis(500));
        }
        Ok(())
    }

    pub(super) fn request(method: Method, path: &str, body: Bytes) -> Result<Request<Bytes>> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, "application/json")
            .body(body);
        request.context("cannot build a request")
    }

    async fn call(&self, method: Method, path: &str, body: Bytes) -> Result<EngineReply> {
        EngineReply::of(self.send(Self::request(method, path, body)?).await?).await
    }
}
