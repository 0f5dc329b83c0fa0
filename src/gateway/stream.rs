//! Seeing a streamed answer to its end: whole, or with an error that the client cannot miss.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use memchr::memmem;
use serde::de::IgnoredAny;

use super::call::{Attempt, EngineCall};
use super::failures::{Failure, broken};
use super::queue::Slot;
use super::recover::{self, Resumed};
use super::splice::Splice;
use super::sse::{self, Dialect, Splitter};
use super::{Gateway, additions};
use crate::link::delta::{Packer, Unpacked, Unpacker};
use crate::openai::ApiError;
use crate::openai::last_value;

const MAX_EVENT_BYTES: usize = 64 << 20;
/// An answer longer than this is not kept, and so cannot be recovered. It is about 150,000 tokens.
const MAX_KEPT: usize = 32 << 20;

struct StreamFollower {
    gateway: Arc<Gateway>,
    call: EngineCall,
    /// `None` once the stream is over, well or badly.
    source: Option<Upstream>,
    /// What the client has been sent, unless there is no recovering it.
    sent: Option<StreamTranscript>,
    sent_any: bool,
    answers_left: usize,
    awaits_usage: bool,
    /// Whether the engine's response can tell its end from a cut. If not, only its events can.
    is_framed: bool,
    /// Learned after the events before it were queued for the client.
    break_pending: Option<ApiError>,
}

/// Packed, it takes about a twentieth of its length.
#[derive(Default)]
struct StreamTranscript {
    packer: Packer,
    packed: Vec<u8>,
    length: usize,
}

impl StreamTranscript {
    fn add(&mut self, events: &[u8]) {
        self.packer.pack(events, &mut self.packed);
        self.length += events.len();
    }
}

struct Upstream {
    slot: Slot,
    body: Unpacked,
    splitter: Splitter,
    /// Fits a recovered stream onto what was sent.
    splice: Option<Splice>,
}

/// How many answers a request asks for. A prompt can be a list of prompts, or one list of tokens.
fn answers_to(call: &EngineCall) -> usize {
    if !call.dialect.has_choices() {
        return 1;
    }
    let listed = call
        .fields
        .raw("prompt")
        .and_then(|prompt| prompt.strip_prefix(b"["));
    let is_list_of_prompts =
        listed.is_some_and(|listed| matches!(listed.trim_ascii_start(), [b'"' | b'[', ..]));
    let prompts = call
        .fields
        .get::<Vec<IgnoredAny>>("prompt")
        .filter(|_| is_list_of_prompts);
    call.fields
        .get("n")
        .unwrap_or(1usize)
        .saturating_mul(prompts.map_or(1, |all| all.len()))
}

/// The body holds the slot, so a client that leaves frees it, and the engine is told.
pub(super) fn follow(
    gateway: Arc<Gateway>,
    call: EngineCall,
    slot: Slot,
    body: Unpacked,
    is_framed: bool,
) -> Body {
    let choices = call.dialect.has_choices();
    let follower = StreamFollower {
        source: Some(Upstream {
            slot,
            body,
            splitter: Splitter::default(),
            splice: None,
        }),
        sent: (gateway.recover && choices).then(StreamTranscript::default),
        sent_any: false,
        answers_left: answers_to(&call),
        awaits_usage: choices && !call.added_usage && additions::asks_for_usage(&call.fields),
        is_framed,
        break_pending: None,
        gateway,
        call,
    };
    Body::from_stream(futures_util::stream::unfold(
        Box::new(follower),
        async |mut follower| {
            let events = follower.next().await?;
            Some((Ok::<_, Infallible>(follower.filter(events)), follower))
        },
    ))
}

impl StreamFollower {
    async fn next(&mut self) -> Option<Bytes> {
        loop {
            let failure = match self.break_pending.take() {
                Some(failure) => failure,
                None => match self.source.as_mut()?.body.frame().await {
                    Some(Ok(frame)) => match self.inspect(frame.into_data().unwrap_or_default()) {
                        bytes if bytes.is_empty() => continue,
                        bytes => return Some(bytes),
                    },
                    end => match self.close(end.is_none()) {
                        Ok(rest) => return (!rest.is_empty()).then_some(rest),
                        Err(failure) => failure,
                    },
                },
            };
            let slot = self.source.take()?.slot;
            // Boxed, or its large state would be built anew for each piece of a healthy stream.
            match Box::pin(self.resume(failure, slot)).await {
                Ok(None) => {}
                Ok(Some(ending)) => return Some(ending),
                Err(error) => {
                    self.call.fail(&error);
                    return Some(self.call.dialect.error_event(&error));
                }
            }
        }
    }

    /// It comes last, so that a recovery deals only with what engines have sent.
    fn filter(&mut self, events: Bytes) -> Bytes {
        let Some(mut filter) = self.call.filter.take_if(|filter| filter.reads_events()) else {
            return events;
        };
        let dialect = self.call.dialect;
        let mut out = BytesMut::new();
        let mut splitter = Splitter::default();
        splitter.push(events);
        // Only the stream's last event can lack its ending.
        while let Some(event) = splitter
            .next(dialect)
            .or_else(|| splitter.take_unfinished())
        {
            let json = sse::payload(&event);
            let is_content =
                !json.is_empty() && !sse::is_done(&event) && sse::failure(&event).is_none();
            let event = match is_content.then(|| filter.event(json)) {
                None | Some(Ok(None)) => event.freeze(),
                Some(Ok(Some(repaired))) => sse::event(&repaired),
                Some(Err(error)) => {
                    self.call.fail(&error);
                    out.extend_from_slice(&dialect.error_event(&error));
                    return self.end_with(out);
                }
            };
            out.extend_from_slice(&event);
            if filter
                .repairer
                .as_ref()
                .is_some_and(|repairer| repairer.is_over)
            {
                self.call.entry.usage.note(&event);
                self.call.entry.is_finished = true;
                out.extend_from_slice(sse::DONE);
                return self.end_with(out);
            }
        }
        self.call.filter = Some(filter);
        out.freeze()
    }

    fn end_with(&mut self, events: BytesMut) -> Bytes {
        self.source = None;
        self.break_pending = None;
        events.freeze()
    }

    /// The whole events that these bytes complete, as the client is to get them.
    fn inspect(&mut self, bytes: Bytes) -> Bytes {
        let Some(mut source) = self.source.take() else {
            return Bytes::new();
        };
        let mut out = BytesMut::new();
        source.splitter.push(bytes);
        while let Some(event) = source.splitter.next(self.call.dialect) {
            match self.validate(event, source.splice.as_mut()) {
                Ok(event) => out.unsplit(event),
                Err(failure) => {
                    self.break_pending = Some(failure);
                    break;
                }
            }
        }
        if source.splitter.unfinished().len() > MAX_EVENT_BYTES {
            self.break_pending = Some(broken("the engine sent an event without end"));
        }
        self.source = Some(source);
        if !out.is_empty() {
            self.call.failures.note_progress();
            if !std::mem::replace(&mut self.sent_any, true) {
                self.call
                    .model
                    .meter
                    .first_token_after(self.call.entry.arrived_at());
            }
        }
        // Clients hang up as soon as they have the last event.
        self.call.entry.is_finished = self.answers_left == 0;
        self.sent.take_if(|sent| sent.length > MAX_KEPT);
        for sent in self.sent.iter_mut() {
            sent.add(&out);
        }
        out.freeze()
    }

    /// Looks one event over. It comes back unchanged, unless it is spliced or is not for the client.
    fn validate(
        &mut self,
        mut event: BytesMut,
        splice: Option<&mut Splice>,
    ) -> Result<BytesMut, ApiError> {
        let dialect = self.call.dialect;
        if let Some(words) = sse::failure(&event) {
            return Err(broken(words));
        }
        if !matches!(dialect, Dialect::Ollama | Dialect::Other) {
            sse::check_lines(&event)?;
        }
        let mut finishes = self.finishes(&event);
        if finishes > 0
            && last_value(&event, "\"finish_reason\"")
                .is_some_and(|reason| reason.as_str().is_some_and(sse::is_given_up))
        {
            return Err(broken("the engine gave the answer up"));
        }
        if dialect.has_choices() && sse::is_done(&event) {
            // An engine that has finished in good order without the usage will not send it another time either.
            self.awaits_usage = false;
            return if self.answers_left == 0 {
                Ok(event)
            } else {
                Err(broken("the engine ended the answer without finishing it"))
            };
        }
        if let Some(splice) = splice {
            // The same request would diverge again, and what was sent cannot be taken back.
            event = splice
                .fit(&event)
                .inspect_err(|_| self.sent = None)?
                .as_ref()
                .into();
            finishes = dialect.finishes(&event);
        }
        if dialect.has_text(&event) {
            self.call.count_sent_token();
        }
        self.answers_left = self.answers_left.saturating_sub(finishes);
        if self.answers_left == 0 || dialect == Dialect::Messages {
            self.call.entry.usage.note(&event);
            let is_usage =
                dialect.has_choices() && memmem::find(&event, b"\"prompt_tokens\"").is_some();
            self.awaits_usage &= !is_usage;
            if is_usage && self.call.added_usage && finishes == 0 {
                event.clear();
            }
        }
        Ok(event)
    }

    /// How many answers an event finishes.
    fn finishes(&self, event: &[u8]) -> usize {
        match self.call.dialect {
            Dialect::Other if !self.is_framed => sse::is_last_of_any(event).into(),
            dialect => dialect.finishes(event),
        }
    }

    /// At the end of the engine's body: the last bytes for the client, or why the answer is not whole.
    fn close(&mut self, is_clean: bool) -> Result<Bytes, ApiError> {
        let rest = self
            .source
            .as_ref()
            .map_or(&[][..], |source| source.splitter.unfinished());
        let is_proven = self.call.dialect == Dialect::Other && self.is_framed && is_clean;
        // Some servers leave out the last event's blank line.
        let keeps_rest = is_proven || (is_clean && sse::is_whole(rest));
        let rest = if keeps_rest {
            Bytes::copy_from_slice(rest)
        } else {
            Bytes::new()
        };
        self.answers_left = self.answers_left.saturating_sub(self.finishes(&rest));
        if !is_proven && (self.answers_left > 0 || self.awaits_usage) {
            return Err(broken("the answer broke off"));
        }
        self.source = None;
        self.call.entry.is_finished = true;
        Ok(rest)
    }

    /// Finds a new source, or else the stream's last events.
    async fn resume(&mut self, failure: ApiError, slot: Slot) -> Result<Option<Bytes>, ApiError> {
        if self.sent_any && self.sent.is_none() {
            return Err(failure);
        }
        self.call
            .count_failure(Failure::Broken(failure), slot)
            .await?;
        let (Attempt { slot, response }, splice) =
            match self.sent.as_ref().filter(|_| self.sent_any) {
                None => (
                    recover::start_again(&self.gateway, &mut self.call).await?,
                    None,
                ),
                Some(sent) => {
                    let sent = Unpacker::default().unpack(&sent.packed).map_err(broken)?;
                    let resumed = recover::resume(&self.gateway, &mut self.call, &sent).await?;

                    self.call.entry.recoveries += 1;
                    match resumed {
                        Resumed::From(source) => (source.0, Some(source.1)),
                        Resumed::AtTheEnd(events) => {
                            self.call.entry.usage.note(&events);
                            self.call.entry.is_finished = true;
                            return Ok(Some(events));
                        }
                    }
                }
            };
        if !response.status().is_success() {
            self.break_pending = Some(broken(format!(
                "the answer broke off, and then the engine answered {}",
                response.status()
            )));
        }
        self.source = Some(Upstream {
            slot,
            body: response.into_body(),
            splitter: Splitter::default(),
            splice,
        });
        Ok(None)
    }
}
