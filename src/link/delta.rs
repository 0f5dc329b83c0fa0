//! A stream of events, packed. Each line is sent as its difference from the one before.
//!
//! Consecutive tokens' events differ in a few of their two hundred bytes, and every byte saved is one that ssh need not
//! encrypt. Unlike a general compressor this keeps only one line for each stream, and takes nanoseconds.
//!
//! A record is three little-endian `u16`s and some bytes: how much of the last line's start to keep, how much of its
//! end, and the length of what goes between them.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::Frame;
use hyper::body::Incoming;

use crate::error::{Context as _, Error, Result};

/// Longer lines are cut, which bounds what a stream keeps and what a record can grow to.
const MAX_LINE_LENGTH: usize = 2048;
const DAMAGED: &str = "the job sent a damaged stream";

#[derive(Default)]
pub(crate) struct Packer {
    last: Vec<u8>,
}

impl Packer {
    pub fn pack(&mut self, mut bytes: &[u8], packed: &mut Vec<u8>) {
        let mut last = &self.last[..];
        while !bytes.is_empty() {
            let (line, rest) =
                bytes.split_at(line_length(&bytes[..bytes.len().min(MAX_LINE_LENGTH)]));
            bytes = rest;
            let start = shared_start(last, line);
            let end = shared_end(&last[start..], &line[start..]);
            let middle = &line[start..line.len() - end];
            packed.extend(
                [start, end, middle.len()]
                    .map(|length| (length as u16).to_le_bytes())
                    .as_flattened(),
            );
            packed.extend(middle);
            last = line;
        }
        self.last = last.to_vec();
    }
}

/// The blank line that ends an event goes with it.
fn line_length(bytes: &[u8]) -> usize {
    let text = memchr::memchr(b'\n', bytes).unwrap_or(bytes.len());
    text + bytes[text..]
        .iter()
        .take_while(|byte| matches!(byte, b'\n' | b'\r'))
        .count()
}

fn shared_start(a: &[u8], b: &[u8]) -> usize {
    let words = 8 * a
        .as_chunks::<8>()
        .0
        .iter()
        .zip(b.as_chunks().0)
        .take_while(|(a, b)| a == b)
        .count();
    words
        + a[words..]
            .iter()
            .zip(&b[words..])
            .take_while(|(a, b)| a == b)
            .count()
}

fn shared_end(a: &[u8], b: &[u8]) -> usize {
    let pairs = a
        .as_rchunks::<8>()
        .1
        .iter()
        .rev()
        .zip(b.as_rchunks().1.iter().rev());
    let words = 8 * pairs.take_while(|(a, b)| a == b).count();
    words
        + a.iter()
            .rev()
            .skip(words)
            .zip(b.iter().rev().skip(words))
            .take_while(|(a, b)| a == b)
            .count()
}

#[derive(Default)]
pub(crate) struct Unpacker {
    last: Vec<u8>,
    /// The start of a record whose rest has yet to come.
    unfinished: Vec<u8>,
}

impl Unpacker {
    pub fn unpack(&mut self, packed: &[u8]) -> Result<Bytes> {
        self.unfinished.extend(packed);
        // The lines are built after the last of the earlier ones, so that each can copy from the one before it.
        let mut lines = Vec::with_capacity(2 * self.last.len() + 16 * packed.len());
        let mut rest = &self.unfinished[..];
        lines.extend(&self.last);
        let mut last = 0..lines.len();
        while let Some((lengths, tail)) = rest.split_first_chunk::<6>() {
            let [start, end, length] =
                [0, 2, 4].map(|at| usize::from(u16::from_le_bytes([lengths[at], lengths[at + 1]])));
            if start + end > last.len() || start + end + length > MAX_LINE_LENGTH {
                return Err(Error::new(DAMAGED));
            }
            let Some((middle, tail)) = tail.split_at_checked(length) else {
                break;
            };
            lines.extend_from_within(last.start..last.start + start);
            lines.extend(middle);
            lines.extend_from_within(last.end - end..last.end);
            last = last.end..lines.len();
            rest = tail;
        }
        self.unfinished = rest.to_vec();
        let earlier = std::mem::replace(&mut self.last, lines[last].to_vec());
        Ok(Bytes::from(lines).slice(earlier.len()..))
    }
}

/// A response's body as the engine sent it, whether or not it crossed the link packed.
pub(crate) struct Unpacked {
    body: Incoming,
    unpacker: Option<Unpacker>,
}

impl Unpacked {
    pub(super) fn new(body: Incoming, is_packed: bool) -> Self {
        Self {
            body,
            unpacker: is_packed.then(Unpacker::default),
        }
    }
}

impl http_body::Body for Unpacked {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context))
            .transpose()
            .context(super::LOST)?;
        Poll::Ready(match (frame, &mut self.unpacker) {
            (Some(frame), Some(unpacker)) => Some(
                unpacker
                    .unpack(&frame.into_data().unwrap_or_default())
                    .map(Frame::data),
            ),
            (None, Some(unpacker)) if !unpacker.unfinished.is_empty() => {
                Some(Err(Error::new(DAMAGED)))
            }
            (frame, _) => frame.map(Ok),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
            #![proptest_config(crate::testing::seeded())]

            #[test]
            fn bytes_come_back_unchanged_however_they_are_cut_before_and_after(
                text in "(data: \\{\"the same start\":|[ab]|é|\n|\r\n|, and the same end\\}\n\n|x{2100}){0,40}",
                before in 1..5000usize,
                after in 1..50usize,
            ) {
                let mut packer = Packer::default();
                let mut unpacker = Unpacker::default();
                let mut packed = Vec::new();
    for piece in text.as_bytes().chunks(before) { packer.pack(piece, &mut packed); }
                let unpacked: Vec<_> = packed.chunks(after).flat_map(|piece| unpacker.unpack(piece).unwrap()).collect();
                prop_assert_eq!((unpacked, unpacker.unfinished), (text.into_bytes(), Vec::new()));
            }
        }

    #[test]
    fn a_token_takes_its_text_and_six_bytes() {
        let event = |token| {
            format!(
                "data: {{\"choices\":[{{\"content\":\"{token}\"}}],\"id\":\"chatcmpl-0123\"}}\n\n"
            )
        };
        let mut packer = Packer::default();
        let mut packed = Vec::new();
        packer.pack(event("Once").as_bytes(), &mut Vec::new());
        packer.pack((event(" upon") + &event("!")).as_bytes(), &mut packed);
        assert_eq!(packed.len(), 6 + " upon".len() + 6 + "!".len());
    }

    #[test]
    fn records_withstand_damage() {
        let records = "\0\0\0\0\x04\0abcd\x02\0\x01\0\x01\0x";
        crate::testing::withstands_damage(&[records], |text| {
            Unpacker::default().unpack(text.as_bytes())
        });
    }
}
