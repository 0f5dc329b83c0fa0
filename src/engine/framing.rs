//! HTTP/1.1 as an engine speaks it: a request's head, a response's head, and where its body ends.

use std::io;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use httparse::Status;

use crate::link::UNFRAMED_HEADER;

const MAX_HEADERS: usize = 100;

fn invalid(what: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.to_string())
}

pub(super) fn request_head(request: &Request<Bytes>) -> Vec<u8> {
    let method = request.method();
    let target = request.uri();
    let length = request.body().len();
    let mut head =
        format!("{method} {target} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n")
            .into_bytes();
    for (name, value) in request
        .headers()
        .iter()
        .filter(|(name, _)| *name != CONTENT_LENGTH)
    {
        for part in [name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"] {
            head.extend(part);
        }
    }
    head.extend(b"\r\n");
    head
}

/// Takes a response's head from the start of `bytes`. `None` while it has not all come.
pub(super) fn response_head(
    bytes: &mut Vec<u8>,
    method: &Method,
) -> io::Result<Option<Response<Framing>>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Response::new(&mut headers);
    let Status::Complete(length) = head.parse(bytes).map_err(invalid)? else {
        return Ok(None);
    };
    let status = StatusCode::from_u16(head.code.unwrap_or_default()).map_err(invalid)?;
    let mut response = Response::new(Framing {
        next: BodyPart::UntilClosed,
        keeps_alive: head.version == Some(1),
    });
    for header in head.headers {
        let name = HeaderName::from_bytes(header.name.as_bytes()).map_err(invalid)?;
        let text = str::from_utf8(header.value).unwrap_or_default();
        let framing = response.body_mut();
        let lists = |word: &str| {
            text.split(',')
                .any(|item| item.trim().eq_ignore_ascii_case(word))
        };
        match name {
            CONNECTION => framing.keeps_alive &= !lists("close"),
            TRANSFER_ENCODING if lists("chunked") => framing.next = BodyPart::ChunkSize,
            CONTENT_LENGTH if framing.next != BodyPart::ChunkSize => {
                framing.next = BodyPart::Last(text.parse().map_err(invalid)?);
            }
            CONTENT_LENGTH => {}
            name => {
                let value = HeaderValue::from_bytes(header.value).map_err(invalid)?;
                response.headers_mut().append(name, value);
            }
        }
    }
    bytes.drain(..length);
    if method == Method::HEAD || matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
    {
        response.body_mut().next = BodyPart::Last(0);
    }
    if response.body().next == BodyPart::UntilClosed {
        response
            .headers_mut()
            .insert(UNFRAMED_HEADER, HeaderValue::from_static("1"));
    }
    *response.status_mut() = status;
    Ok(Some(response))
}

/// How far a body has been read.
#[derive(Debug)]
pub(super) struct Framing {
    next: BodyPart,
    /// Whether the connection can take another request afterwards.
    pub keeps_alive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum BodyPart {
    /// This many bytes, and then the end.
    Last(u64),
    UntilClosed,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailer,
}

impl Framing {
    pub fn has_ended(&self) -> bool {
        self.next == BodyPart::Last(0)
    }

    /// Moves as much of the body as has come from `bytes` to `body`.
    pub fn decode(&mut self, bytes: &mut Vec<u8>, body: &mut Vec<u8>) -> io::Result<()> {
        let mut rest = &bytes[..];
        while !rest.is_empty() && !self.has_ended() {
            let mut content = |most: u64| {
                let length = most.min(rest.len() as u64);
                body.extend(&rest[..length as usize]);
                (length as usize, most - length)
            };
            let (used, next) = match self.next {
                BodyPart::UntilClosed => (content(u64::MAX).0, BodyPart::UntilClosed),
                BodyPart::Last(left) => {
                    let (used, left) = content(left);
                    (used, BodyPart::Last(left))
                }
                BodyPart::Chunk(left) => match content(left) {
                    (used, 0) => (used, BodyPart::ChunkEnd),
                    (used, left) => (used, BodyPart::Chunk(left)),
                },
                BodyPart::ChunkSize => match httparse::parse_chunk_size(rest).map_err(invalid)? {
                    Status::Complete((used, 0)) => (used, BodyPart::Trailer),
                    Status::Complete((used, size)) => (used, BodyPart::Chunk(size)),
                    Status::Partial => break,
                },
                BodyPart::ChunkEnd => match rest {
                    [b'\r', b'\n', ..] => (2, BodyPart::ChunkSize),
                    [b'\r'] => break,
                    _ => return Err(invalid("a chunk is longer than it says")),
                },
                BodyPart::Trailer => match memchr::memmem::find(rest, b"\r\n") {
                    Some(0) => (2, BodyPart::Last(0)),
                    Some(length) => (length + 2, BodyPart::Trailer),
                    None => break,
                },
            };
            self.next = next;
            rest = &rest[used..];
        }
        bytes.drain(..bytes.len() - rest.len());
        Ok(())
    }

    /// The engine has closed the connection, which is a good end only for a body that has no other.
    pub fn close(&mut self) -> io::Result<()> {
        if self.next != BodyPart::UntilClosed {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        *self = Self {
            next: BodyPart::Last(0),
            keeps_alive: false,
        };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\na\r\nA\r\n\r\n0\r\n12345\r\n0\r\nX: y\r\n\r\n";
    const SIZED: &str = "HTTP/1.1 404 No\r\nConnection: Close\r\nContent-Length: 2\r\n\r\nab";

    /// The body, and whether the connection is kept, if the bytes come `size` at a time and then the engine closes.
    fn read(response: &str, size: usize) -> io::Result<(String, bool)> {
        let mut bytes = Vec::new();
        let mut body = Vec::new();
        let mut framing = None;
        for piece in response.as_bytes().chunks(size) {
            bytes.extend(piece);
            if framing.is_none() {
                framing = response_head(&mut bytes, &Method::POST)?.map(Response::into_body);
            }
            framing
                .as_mut()
                .map(|framing| framing.decode(&mut bytes, &mut body))
                .transpose()?;
        }
        let mut framing = framing.ok_or(io::ErrorKind::UnexpectedEof)?;
        if !framing.has_ended() {
            framing.close()?;
        }
        Ok((String::from_utf8_lossy(&body).into(), framing.keeps_alive))
    }

    #[test]
    fn each_framing_is_read_however_its_bytes_arrive() {
        let cases = [
            (CHUNKED, "a\r\n0\r\n12345", true),
            (SIZED, "ab", false),
            ("HTTP/1.0 200 OK\r\n\r\nab", "ab", false),
            ("HTTP/1.1 204 No Content\r\n\r\n", "", true),
        ];
        for (response, body, keeps_alive) in cases {
            for size in 1..=response.len() {
                assert_eq!(read(response, size).unwrap(), (body.into(), keeps_alive));
            }
        }
    }

    #[test]
    fn a_response_that_is_cut_anywhere_is_an_error() {
        for response in [CHUNKED, SIZED] {
            for length in 0..response.len() {
                assert!(read(&response[..length], 7).is_err(), "{length}");
            }
        }
    }

    #[test]
    fn responses_withstand_damage() {
        crate::testing::withstands_damage(&[CHUNKED, SIZED], |text| read(text, 9));
    }
}
