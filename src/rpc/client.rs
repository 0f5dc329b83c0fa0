//! The calling end of a byte stream.

use std::borrow::BorrowMut;
use std::marker::PhantomData;

use tokio::io::BufReader;

use super::{Call, Encoded, Frame, Service};
use crate::error::{Error, Result};
use crate::os::sockets::{self, Stream};
use crate::text::last_lines;

const STRAY_LINES_KEPT: usize = 10;

/// Makes one call at a time. Dropping it abandons the one under way.
pub(crate) struct Client<S> {
    stream: BufReader<Stream>,
    lost: fn(stray_lines: &str) -> Error,
    service: PhantomData<S>,
}

/// A call that has been sent. It may own its client, or borrow it.
pub(crate) struct Pending<S, C, T = Client<S>> {
    client: T,
    is_broken: bool,
    call: PhantomData<(S, C)>,
}

pub(crate) enum Received<C: Call> {
    Part(C::Part),
    Reply(C::Reply),
}

impl<S: Service> Client<S> {
    /// `lost` makes the error for a stream that ends too soon. It is given any lines that were not messages, such as
    /// what a shell's profile has printed.
    pub fn new(stream: Stream, lost: fn(&str) -> Error) -> Self {
        Self {
            stream: BufReader::new(stream),
            lost,
            service: PhantomData,
        }
    }

    pub async fn call<C: Call + Into<S>>(
        &mut self,
        call: C,
        report: impl Fn(S::Progress),
    ) -> Result<C::Reply> {
        Pending::<S, C, _>::start(self, call)
            .await?
            .reply(report)
            .await
    }

    /// For a call after whose reply the stream carries something else.
    pub fn into_stream(self) -> Stream {
        Box::new(self.stream)
    }

    async fn next_frame(&mut self) -> Result<Frame> {
        let mut stray_lines = String::new();
        loop {
            let line = match sockets::read_line(&mut self.stream).await {
                Ok(Some(line)) => line,
                Ok(None) => return Err((self.lost)(&stray_lines)),
                Err(_) if !stray_lines.is_empty() => return Err((self.lost)(&stray_lines)),
                Err(error) => return Err((self.lost)("").because(error)),
            };
            match serde_json::from_str(&line) {
                Ok(frame) => return Ok(frame),
                Err(_) => {
                    stray_lines = last_lines(&format!("{stray_lines}\n{line}"), STRAY_LINES_KEPT)
                }
            }
        }
    }
}

impl<S: Service, C: Call + Into<S>, T: BorrowMut<Client<S>>> Pending<S, C, T> {
    pub async fn start(mut client: T, call: C) -> Result<Self> {
        let request = Encoded::new(&call.into())?;
        // If the server has gone, reading shows that too, and with its last words.
        sockets::send(&mut client.borrow_mut().stream, &request)
            .await
            .ok();
        Ok(Self {
            client,
            is_broken: false,
            call: PhantomData,
        })
    }

    /// Passes progress on to `report` until a part or the reply comes.
    pub async fn receive(&mut self, report: impl Fn(S::Progress)) -> Result<Received<C>> {
        loop {
            let frame = self.client.borrow_mut().next_frame().await;
            self.is_broken = frame.is_err();
            match frame? {
                Frame::Progress(progress) => report(progress.decode()?),
                Frame::Part(part) => return part.decode().map(Received::Part),
                Frame::Done(outcome) => return outcome?.decode().map(Received::Reply),
            }
        }
    }

    /// Returns `None` once the call has ended well.
    pub async fn next_part(&mut self, report: impl Fn(S::Progress)) -> Result<Option<C::Part>> {
        Ok(match self.receive(report).await? {
            Received::Part(part) => Some(part),
            Received::Reply(_) => None,
        })
    }

    /// Skips any parts.
    pub async fn reply(&mut self, report: impl Fn(S::Progress)) -> Result<C::Reply> {
        loop {
            if let Received::Reply(reply) = self.receive(&report).await? {
                return Ok(reply);
            }
        }
    }

    /// Answers a part that was sent by [`Parts::ask`](super::Parts::ask).
    pub async fn answer_question(&mut self, answer: Option<String>) {
        sockets::send(self.stream(), &answer).await.ok();
    }

    /// Whether the last error was the stream's, and so says nothing of what became of the call.
    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// For a call that a file's raw bytes go with.
    pub fn stream(&mut self) -> &mut BufReader<Stream> {
        &mut self.client.borrow_mut().stream
    }
}
