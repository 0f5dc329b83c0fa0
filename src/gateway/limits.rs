//! How much one client may ask of the gateway. Past a limit it is refused at once, and the others are still served.

use std::io::Cursor;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_compression::tokio::bufread::{GzipDecoder, ZlibDecoder, ZstdDecoder};
use axum::body::Body;
use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::io::ReaderStream;

use crate::openai::ApiError;

const LARGEST_BODY: usize = 64 << 20;
/// The most that all clients' bodies may hold together. With a batch's lines, and the copy of the one body that is
/// being rewritten, that makes 512 MiB.
const BODY_MEMORY: usize = 384 << 20;
/// Each field of a body takes memory of its own, far beyond the few bytes that can make one.
const MOST_FIELDS: usize = 256;
/// A client that stops in the middle of its body holds that memory no longer than this.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// Engines parse JSON by recursion, and a deeper document can crash them.
const DEEPEST_JSON: usize = 100;
const LARGEST_HEAD: usize = 32 << 10;
/// For one connection in each direction. A head that overflows it is refused before it can be read.
pub(super) const BUFFER: usize = 2 * LARGEST_HEAD;
/// Or this many for each slot, if that is more: enough for the requests that are served and those that may wait.
const MOST_CONNECTIONS: usize = 8192;
const CONNECTIONS_FOR_EACH_SLOT: usize = 4;
/// Refused connections that are kept open for a moment: closing one with unread bytes would destroy the refusal.
const MOST_LINGERING: usize = 32;
const LINGER: Duration = Duration::from_secs(1);

pub(super) fn check_head<B>(request: &Request<B>) -> Result<(), ApiError> {
    let headers: usize = request
        .headers()
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len())
        .sum();
    if headers
        + request
            .uri()
            .path_and_query()
            .map_or(0, |path| path.as_str().len())
        > LARGEST_HEAD
    {
        let message = format!(
            "a request's URL and headers may hold {} KiB",
            LARGEST_HEAD >> 10
        );
        return Err(ApiError::new(
            StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            "too_large",
            message,
        ));
    }
    Ok(())
}

/// Passes a body that no engine would take for JSON. Theirs skip a byte-order mark.
pub(super) fn check_shape(body: &[u8]) -> Result<(), ApiError> {
    let mut json = body
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(body)
        .trim_ascii_start();
    if !matches!(json, [b'[' | b'{', ..]) {
        return Ok(());
    }
    let mut depth = 0usize;
    let mut fields = 0;
    while let Some((byte, rest)) = json.split_first() {
        json = rest;
        match byte {
            b'[' | b'{' if depth == DEEPEST_JSON => {
                return Err(ApiError::invalid(format!(
                    "a request's JSON may be nested {DEEPEST_JSON} levels deep"
                )));
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b':' if depth == 1 && fields == MOST_FIELDS => {
                return Err(ApiError::invalid(format!(
                    "a request may have {MOST_FIELDS} fields"
                )));
            }
            b':' if depth == 1 => fields += 1,
            b'"' => json = after_string(json),
            _ => {}
        }
    }
    Ok(())
}

fn after_string(mut json: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', json) {
        if json[at] == b'"' {
            return &json[at + 1..];
        }
        json = json.get(at + 2..).unwrap_or_default();
    }
    &[]
}

/// The memory for requests' bodies.
pub(super) struct Bodies {
    memory: Arc<Semaphore>,
    timeout: Duration,
}

impl Default for Bodies {
    fn default() -> Self {
        Self {
            memory: Semaphore::new(BODY_MEMORY).into(),
            timeout: BODY_TIMEOUT,
        }
    }
}

impl Bodies {
    /// Counts some memory until the permit is dropped.
    pub fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        let permit = self
            .memory
            .clone()
            .try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX));
        let full = "too many large requests are waiting: send fewer at once";
        permit.map_err(|_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", full))
    }

    /// The limits hold for what a compressed body turns into.
    pub async fn read_encoded(
        &self,
        body: Body,
        encoding: Option<HeaderValue>,
    ) -> Result<(Bytes, OwnedSemaphorePermit), ApiError> {
        let Some(encoding) = encoding.filter(|name| name != "identity") else {
            return self.read(body).await;
        };
        let (packed, _memory) = self.read(body).await?;
        let packed = Cursor::new(packed);
        let unpacked: Pin<Box<dyn AsyncRead + Send>> =
            match &encoding.as_bytes().to_ascii_lowercase()[..] {
                b"gzip" | b"x-gzip" => {
                    let mut decoder = GzipDecoder::new(packed);
                    decoder.multiple_members(true);
                    Box::pin(decoder)
                }
                b"zstd" => {
                    let mut decoder = ZstdDecoder::new(packed);
                    decoder.multiple_members(true);
                    Box::pin(decoder)
                }
                b"deflate" => Box::pin(ZlibDecoder::new(packed)),
                _ => {
                    let message = "a request's Content-Encoding may be gzip, zstd or deflate";
                    return Err(ApiError::new(
                        StatusCode::UNSUPPORTED_MEDIA_TYPE,
                        "invalid_request",
                        message,
                    ));
                }
            };
        let pieces = ReaderStream::with_capacity(unpacked, BUFFER).then(async |piece| {
            // Other clients' tokens go on meanwhile.
            tokio::task::yield_now().await;
            piece.map_err(|error| format!("the body does not match its Content-Encoding: {error}"))
        });
        self.read(Body::from_stream(pieces)).await
    }

    /// Reads a body. One that states its length has all its memory set aside first, so that of many large ones some
    /// get through, and not a part of each.
    pub async fn read(&self, mut body: Body) -> Result<(Bytes, OwnedSemaphorePermit), ApiError> {
        let stalled = |_| {
            ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                "timeout",
                "the rest of the request never came",
            )
        };
        let mut bytes = Vec::new();
        let mut memory = self.reserve(0)?;
        let mut piece = Bytes::new();
        loop {
            let stated = http_body::Body::size_hint(&body)
                .lower()
                .try_into()
                .unwrap_or(usize::MAX);
            let length = (bytes.len() + piece.len()).saturating_add(stated);
            if length > LARGEST_BODY {
                break;
            }
            match self.reserve(length.saturating_sub(memory.num_permits())) {
                Ok(more) => memory.merge(more),
                Err(refusal) => {
                    drop((bytes, memory));
                    self.discard(body).await;
                    return Err(refusal);
                }
            }
            bytes.reserve(length - bytes.len());
            bytes.extend_from_slice(&piece);
            let Some(frame) = tokio::time::timeout(self.timeout, body.frame())
                .await
                .map_err(stalled)?
            else {
                return Ok((bytes.into(), memory));
            };
            piece = frame
                .map_err(ApiError::invalid)?
                .into_data()
                .unwrap_or_default();
        }
        let message = format!("a request may hold {} MiB", LARGEST_BODY >> 20);
        Err(ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "too_large",
            message,
        ))
    }

    /// Most clients read no answer until they have sent their whole body, and would miss the refusal.
    async fn discard(&self, body: Body) {
        let mut body = Limited::new(body, LARGEST_BODY);
        while let Ok(Some(Ok(_))) = tokio::time::timeout(self.timeout, body.frame()).await {}
    }
}

/// The connections that may be open at once to an endpoint with this many slots.
pub(crate) fn most_connections(slots: usize, descriptors: usize) -> usize {
    MOST_CONNECTIONS
        .max(slots * CONNECTIONS_FOR_EACH_SLOT)
        .min(descriptors)
}

pub(super) struct ConnectionLimit {
    descriptors: usize,
    free: Arc<Semaphore>,
    lingering: Arc<Semaphore>,
}

impl ConnectionLimit {
    pub fn new(descriptors: usize) -> Self {
        let descriptors = descriptors.min(Semaphore::MAX_PERMITS);
        Self {
            descriptors,
            free: Semaphore::new(descriptors).into(),
            lingering: Semaphore::new(MOST_LINGERING).into(),
        }
    }

    /// The last eighth are the owner's, so that no other user of the machine can take them all.
    pub fn take(&self, is_owner: bool, slots: usize) -> Option<OwnedSemaphorePermit> {
        let most = most_connections(slots, self.descriptors);
        let allowed = if is_owner { most } else { most - most / 8 };
        if self.descriptors - self.free.available_permits() >= allowed {
            return None;
        }
        self.free.clone().try_acquire_owned().ok()
    }

    pub fn refuse(&self, mut stream: TcpStream, slots: usize) {
        let message = format!(
            "this endpoint takes {} connections at once: close some, or raise `ulimit -Hn`",
            most_connections(slots, self.descriptors)
        );
        let refusal = ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "too_many_connections",
            message,
        );
        // A new socket has room for this.
        rustix::io::write(&stream, refusal.to_http().as_bytes()).ok();
        if let Ok(permit) = self.lingering.clone().try_acquire_owned() {
            tokio::spawn(tokio::time::timeout(LINGER, async move {
                let _held = permit;
                stream.shutdown().await?;
                tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;

    use super::*;

    #[test]
    fn only_brackets_outside_strings_count_as_depth() {
        let nested =
            |levels: usize, inside: &str| "[".repeat(levels) + inside + &"]".repeat(levels);
        assert!(check_shape(nested(100, r#""[\"[{\\", "[""#).as_bytes()).is_ok());
        assert!(check_shape(nested(100, r#""\\", {}"#).as_bytes()).is_err());
        assert!(check_shape(nested(1, &["[]"; 200].join(",")).as_bytes()).is_ok());
        assert!(check_shape(format!("\u{feff} {}", nested(101, "")).as_bytes()).is_err());
        assert!(check_shape(format!("--boundary {}", nested(101, "")).as_bytes()).is_ok());
    }

    #[test]
    fn only_a_bodys_own_fields_are_counted() {
        let object = |fields: usize| format!("{{{}}}", vec![r#""a":":""#; fields].join(","));
        assert!(check_shape(object(MOST_FIELDS).as_bytes()).is_ok());
        assert!(check_shape(object(MOST_FIELDS + 1).as_bytes()).is_err());
        assert!(check_shape(format!(r#"{{"logit_bias":{}}}"#, object(10_000)).as_bytes()).is_ok());
    }

    #[tokio::test]
    async fn bodies_share_their_memory_and_a_stalled_one_gives_its_part_back() {
        let bodies = Bodies {
            memory: Semaphore::new(10).into(),
            timeout: Duration::from_millis(10),
        };
        let status = async |body| {
            bodies
                .read(body)
                .await
                .unwrap_err()
                .into_response()
                .status()
        };
        let held = bodies.read("123456".into()).await.unwrap();
        assert_eq!(status("12345".into()).await, StatusCode::TOO_MANY_REQUESTS);
        drop(held);
        let stalled = futures_util::stream::iter([Ok::<_, std::io::Error>("12345")]);
        let stalled = futures_util::StreamExt::chain(stalled, futures_util::stream::pending());
        assert_eq!(
            status(Body::from_stream(stalled)).await,
            StatusCode::REQUEST_TIMEOUT
        );
        assert_eq!(bodies.memory.available_permits(), 10);
    }

    #[test]
    fn strangers_cannot_take_the_owners_last_seats() {
        let limit = ConnectionLimit::new(16);
        let taken = [false, true]
            .map(|is_owner| Vec::from_iter(std::iter::from_fn(|| limit.take(is_owner, 0))));
        assert_eq!(taken.map(|limit| limit.len()), [14, 2]);
    }
}
