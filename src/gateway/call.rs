//! One request on its way to an engine: taking a slot, sending it, and counting what went wrong.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::failures::{Failure, Failures, broken};
use super::meter::ServedModel;
use super::parse::Parsed;
use super::queue::{Class, Replica, Slot, Want};
use super::request_log::Entry;
use super::sse::Dialect;
use super::{Gateway, translate};
use crate::link::delta::Unpacked;
use crate::link::{DECLINED_HEADER, ENGINE_HEADER, ORIGIN};
use crate::openai::{ApiError, Fields};

pub(super) const LARGEST_RESPONSE: usize = 512 << 20;

/// Headers that concern one connection, our own key, or what the gateway must be able to read and rewrite.
static WITHHELD: [HeaderName; 15] = [
    header::CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    header::TRANSFER_ENCODING,
    header::TE,
    header::UPGRADE,
    header::EXPECT,
    header::HOST,
    header::ORIGIN,
    header::CONTENT_LENGTH,
    header::ACCEPT_ENCODING,
    header::AUTHORIZATION,
    HeaderName::from_static("x-api-key"),
    header::COOKIE,
    header::ACCESS_CONTROL_ALLOW_ORIGIN,
];

pub(super) struct Call {
    method: Method,
    /// With its query.
    path: String,
    headers: HeaderMap,
    pub body: Bytes,
    /// Empty if the body is not a JSON object.
    pub fields: Fields,
    pub dialect: Dialect,
    want: Want,
    pub model: Arc<ServedModel>,
    pub entry: Entry,
    pub failures: Failures,
    /// Whether the gateway asked for the stream's usage, which the client must then not see.
    pub added_usage: bool,
    /// For its body, and for the copies that continuing its stream takes.
    pub memory: Vec<OwnedSemaphorePermit>,
}

/// An engine's response, and the slot that it holds.
pub(super) struct Attempt {
    pub slot: Slot,
    pub response: http::Response<Unpacked>,
}

pub(super) fn passed_on(mut headers: HeaderMap) -> HeaderMap {
    for name in &WITHHELD {
        headers.remove(name);
    }
    headers
}

impl Call {
    pub fn new(
        method: Method,
        path: &str,
        headers: HeaderMap,
        parsed: Parsed,
        mut entry: Entry,
    ) -> Self {
        let Parsed {
            body,
            fields,
            dialect,
            model,
            want,
        } = parsed;
        entry.model = Some(model.name.clone());
        let model = if want.class == Class::Question {
            Arc::new(model.uncounted())
        } else {
            model
        };
        Self {
            method,
            path: path.into(),
            headers,
            body,
            fields,
            dialect,
            want,
            model,
            entry,
            failures: Failures::default(),
            added_usage: false,
            memory: Vec::new(),
        }
    }

    pub fn fail(&mut self, error: &ApiError) {
        self.model.meter.errors.inc();
        self.entry.fail(error);
    }

    pub async fn count_failure(&mut self, failure: Failure, slot: Slot) -> Result<(), ApiError> {
        let counted = self.failures.count(failure, slot).await;
        self.entry.retries = self.failures.breaks - u32::from(counted.is_err());
        self.want.suspicion = self.failures.suspicion();
        counted
    }

    pub async fn acquire(&mut self, gateway: &Gateway) -> Result<Slot, ApiError> {
        let timeout = if self.want.class == Class::Batch {
            Duration::MAX
        } else {
            gateway.wait
        };
        let queued_at = Instant::now();
        let slot = gateway.queue.acquire(&self.want, timeout).await;
        self.entry.waited += queued_at.elapsed();
        slot.inspect(|slot| self.entry.replica = Some(slot.replica.key))
    }

    /// Sends the request as the client made it, until an engine answers.
    pub async fn attempt(&mut self, gateway: &Gateway) -> Result<Attempt, ApiError> {
        loop {
            let slot = self.acquire(gateway).await?;
            let added = translate::prepare(
                &mut self.fields,
                self.dialect,
                &slot.replica,
                gateway.recover,
            );
            self.added_usage |= added.usage;
            if added.seed || added.usage {
                self.body = self.fields.to_bytes();
                // The fields would otherwise keep the old body in memory.
                self.fields = Fields::parse(&self.body).unwrap_or_default();
            }
            match self.send(&slot.replica, self.body.clone()).await {
                Ok(response) => return Ok(Attempt { slot, response }),
                Err(failure) => self.count_failure(failure, slot).await?,
            }
        }
    }

    pub async fn send(
        &self,
        replica: &Replica,
        body: Bytes,
    ) -> Result<http::Response<Unpacked>, Failure> {
        send(
            replica,
            self.method.clone(),
            &self.path,
            self.headers.clone(),
            body,
        )
        .await
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.model.meter.count(self.entry.usage);
    }
}

async fn send(
    replica: &Replica,
    method: Method,
    path: &str,
    mut headers: HeaderMap,
    body: Bytes,
) -> Result<http::Response<Unpacked>, Failure> {
    headers.insert(ENGINE_HEADER, replica.key.replica.0.into());
    let request = Request::builder()
        .method(method)
        .uri(format!("{ORIGIN}{path}"))
        .body(Full::new(body));
    let mut request = request.map_err(|error| Failure::Broken(ApiError::invalid(error)))?;
    *request.headers_mut() = headers;
    match replica.link.send(request).await {
        Ok(response) if response.headers().contains_key(DECLINED_HEADER) => Err(Failure::Declined),
        Ok(response) if response.status() == StatusCode::BAD_GATEWAY => {
            Err(Failure::Broken(broken("the engine closed the connection")))
        }
        Ok(response) => Ok(response),
        Err(error) => Err(Failure::Broken(broken(error))),
    }
}

/// A question of the gateway's own to one replica.
pub(super) async fn ask(
    replica: &Replica,
    method: Method,
    path: &str,
    body: Bytes,
) -> Result<(StatusCode, Bytes), ApiError> {
    let response = send(replica, method, path, HeaderMap::new(), body)
        .await
        .map_err(|_| broken("the engine does not answer"))?;
    let status = response.status();
    Ok((
        status,
        Limited::new(response.into_body(), LARGEST_RESPONSE)
            .collect()
            .await
            .map_err(broken)?
            .to_bytes(),
    ))
}
