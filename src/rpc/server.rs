//! The answering end of a byte stream.

use std::marker::PhantomData;
use std::pin::pin;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::{mpsc, oneshot};

use super::{Call, Encoded, Frame, Message, Service};
use crate::error::{Error, Result};
use crate::os::sockets::{self, Stream};

/// Answers one call at a time. A method that returns `None` has found that the client has gone.
pub(crate) struct Server<S> {
    stream: BufReader<Stream>,
    sender: mpsc::UnboundedSender<Outgoing>,
    queue: mpsc::UnboundedReceiver<Outgoing>,
    /// Waits for the client's answer to a question.
    asker: Option<oneshot::Sender<Option<String>>>,
    service: PhantomData<S>,
}

struct Outgoing {
    frame: Frame,
    asker: Option<oneshot::Sender<Option<String>>>,
}

/// What the work on a call sends its progress and its parts through.
pub(crate) struct Caller<S> {
    sender: mpsc::UnboundedSender<Outgoing>,
    service: PhantomData<S>,
}

/// Sends a call's parts, in order with its progress. It works from any thread, and never blocks.
pub(crate) struct Parts<T> {
    sender: mpsc::UnboundedSender<Outgoing>,
    part: PhantomData<T>,
}

impl<S: Service> Server<S> {
    pub fn new(stream: Stream) -> Self {
        let (sender, queue) = mpsc::unbounded_channel();
        Self {
            stream: BufReader::new(stream),
            sender,
            queue,
            asker: None,
            service: PhantomData,
        }
    }

    pub async fn next_request(&mut self) -> Option<S> {
        let line = sockets::read_line(&mut self.stream).await.ok()??;
        match serde_json::from_str(&line) {
            Ok(request) => Some(request),
            Err(cause) => {
                let error = Error::new("the other llmjob cannot understand the request")
                    .because(cause)
                    .with_hint("if the profile sets `agent`, put this release there");
                self.finish(Err(error)).await;
                None
            }
        }
    }

    pub fn caller(&self) -> Caller<S> {
        Caller {
            sender: self.sender.clone(),
            service: PhantomData,
        }
    }

    /// Runs `work`, passes on its progress and its parts, and sends its outcome. If the client goes, it is abandoned.
    pub async fn answer(&mut self, work: impl Future<Output = Result<Encoded>>) -> Option<()> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                outcome = &mut work => return self.finish(outcome).await,
                Some(outgoing) = self.queue.recv() => self.write(outgoing).await?,
                _ = self.stream.fill_buf() => {
                    let answer = sockets::receive(&mut self.stream).await.ok()?;
                    self.asker.take()?.send(answer).ok();
                }
            }
        }
    }

    /// Sends the outcome of work that has been done already.
    pub async fn finish(&mut self, outcome: Result<Encoded>) -> Option<()> {
        self.flush().await?;
        self.write(Outgoing {
            frame: Frame::Done(outcome),
            asker: None,
        })
        .await
    }

    /// Sends the progress and the parts that wait.
    pub async fn flush(&mut self) -> Option<()> {
        while let Ok(outgoing) = self.queue.try_recv() {
            self.write(outgoing).await?;
        }
        Some(())
    }

    async fn write(&mut self, Outgoing { frame, asker }: Outgoing) -> Option<()> {
        if asker.is_some() {
            self.asker = asker;
        }
        sockets::send(&mut self.stream, &frame).await.ok()
    }

    /// For a call that raw bytes go with.
    pub fn stream(&mut self) -> &mut BufReader<Stream> {
        &mut self.stream
    }
}

impl<S: Service> Caller<S> {
    pub fn reporter(&self) -> impl Fn(S::Progress) + Send + Sync + use<S> {
        let sender = self.sender.clone();
        move |progress| {
            if let Ok(progress) = Encoded::new(&progress) {
                sender
                    .send(Outgoing {
                        frame: Frame::Progress(progress),
                        asker: None,
                    })
                    .ok();
            }
        }
    }

    pub fn parts_of<C: Call>(&self, _call: &C) -> Parts<C::Part> {
        Parts {
            sender: self.sender.clone(),
            part: PhantomData,
        }
    }
}

impl<T: Message> Parts<T> {
    pub fn send(&self, part: T) {
        self.queue(&part, None);
    }

    /// Sends a part that the client is to answer. The receiver fails if the client has gone.
    pub fn ask(&self, part: T) -> oneshot::Receiver<Option<String>> {
        let (asker, answer) = oneshot::channel();
        self.queue(&part, Some(asker));
        answer
    }

    fn queue(&self, part: &T, asker: Option<oneshot::Sender<Option<String>>>) {
        // A client must not take the parts for complete without this one.
        let frame = match Encoded::new(part) {
            Ok(part) => Frame::Part(part),
            Err(error) => Frame::Done(Err(error)),
        };
        self.sender.send(Outgoing { frame, asker }).ok();
    }
}
