//! Reading and unpacking requests' bodies, within the memory that they share.

use std::io::Cursor;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_compression::tokio::bufread::{GzipDecoder, ZlibDecoder, ZstdDecoder};
use axum::body::Body;
use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderValue, StatusCode};
use http_body_util::{BodyExt, Limited};
use tokio::io::AsyncRead;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::io::ReaderStream;

use super::BUFFER;
use crate::openai::ApiError;

const MAX_BODY_BYTES: usize = 64 << 20;
/// The most that all clients' bodies may hold together. With a batch's lines, and the copy of the one body that is
/// being rewritten, that makes 512 MiB.
const BODY_MEMORY: usize = 384 << 20;
/// A client that stops in the middle of its body holds that memory no longer than this.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// The memory for requests' bodies.
pub(crate) struct Bodies {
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
            if length > MAX_BODY_BYTES {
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
        let message = format!("a request may hold {} MiB", MAX_BODY_BYTES >> 20);
        Err(ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "too_large",
            message,
        ))
    }

    /// Most clients read no answer until they have sent their whole body, and would miss the refusal.
    async fn discard(&self, body: Body) {
        let mut body = Limited::new(body, MAX_BODY_BYTES);
        while let Ok(Some(Ok(_))) = tokio::time::timeout(self.timeout, body.frame()).await {}
    }
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;

    use super::*;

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
}
