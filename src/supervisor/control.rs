//! The channel that carries commands to a running supervisor, and brings back its answers.
//!
//! It is made of files in the endpoint's folder. So only the owner can use it, it works from any login node that shares
//! the home, and it takes no second ssh login. A supervisor takes a request by renaming it, and its sender withdraws
//! one by removing it, so each is either carried out or not.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;

use crate::config::ChangeSet;
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files};
use crate::types::status::Event;

const REQUEST: &str = "request";
const TAKEN: &str = "taken";
const REPLY: &str = "reply";
const CHECK_EVERY: Duration = Duration::from_millis(50);
/// A request this old was left by a sender that has died.
const STALE_AFTER: Duration = Duration::from_secs(300);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Change(ChangeSet),
}

/// Whether a stop waits for requests in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    Orderly,
    Forced,
}

/// What there is to tell of a request that was accepted, or why it was refused.
pub(super) type Reply = Result<Vec<Event>>;

#[derive(Clone, Debug)]
pub(super) struct Channel {
    requests: PathBuf,
    /// The request to stop is a file with nothing in it, which even a full disk can take.
    stop: PathBuf,
}

/// The duty to answer one request.
#[derive(Debug)]
pub(super) struct Ticket {
    path: PathBuf,
}

/// A request that has been sent. Dropping it withdraws the request, unless that has been taken.
struct Sent {
    path: PathBuf,
}

impl Channel {
    pub fn in_folder(folder: &Path) -> Self {
        Self {
            requests: folder.join("control"),
            stop: folder.join("stop"),
        }
    }

    /// One whose requests do not wait behind this one's, which may be downloading a model.
    pub fn beside(&self, name: &str) -> Self {
        Self {
            requests: self.requests.join(name),
            stop: self.stop.clone(),
        }
    }

    /// Drops what was meant for an earlier supervisor.
    pub fn clear(&self) {
        fs::remove_dir_all(&self.requests).ok();
        fs::remove_file(&self.stop).ok();
    }

    pub fn ask_to_stop(&self) -> Result<()> {
        files::replace(&self.stop, b"", files::PRIVATE)
    }

    pub fn has_stop_request(&self) -> bool {
        self.stop.exists()
    }

    /// A request to stop that has come, or that comes from the supervisor's `own` process within `timeout`.
    pub async fn stop_within(
        &self,
        timeout: Duration,
        own: &mut UnboundedReceiver<Urgency>,
    ) -> Option<Urgency> {
        if self.has_stop_request() && fs::remove_file(&self.stop).is_ok() {
            return Some(Urgency::Orderly);
        }
        tokio::select! {
            Some(urgency) = own.recv() => Some(urgency),
            () = tokio::time::sleep(timeout) => None,
        }
    }

    /// Waits for the reply. A supervisor has `pickup_timeout` to take the request, and then as long as it lives.
    pub async fn ask(
        &self,
        request: &impl Serialize,
        pickup_timeout: Duration,
        is_alive: impl Fn() -> bool,
    ) -> Reply {
        files::private_folder(&self.requests)?;
        let name = format!(
            "{:020}-{}",
            jiff::Timestamp::now().as_microsecond(),
            os::random_hex(4)?
        );
        let sent = Sent {
            path: self.requests.join(name).with_extension(REQUEST),
        };
        files::write_json(&sent.path, request, files::PRIVATE)?;
        let mut waiting_since = Instant::now();
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let was_alive = is_alive();
            // Listing the folder also makes NFS forget that the reply was missing a moment ago.
            let present = files::entries(&self.requests);
            if let Some(reply) = files::read_json::<Reply>(&sent.path.with_extension(REPLY))? {
                return reply;
            }
            // It takes one request at a time.
            if present.iter().any(|path| has_extension(path, TAKEN)) {
                waiting_since = Instant::now();
            }
            let is_overdue = waiting_since.elapsed() > pickup_timeout;
            if (is_overdue || !was_alive) && fs::remove_file(&sent.path).is_ok() {
                return Err(Error::new("its supervisor does not answer, and nothing was changed")
                    .with_hint("`llmjob status` shows whether it runs; one that was suspended must be resumed"));
            }
            if is_overdue || !was_alive {
                return Err(
                    Error::new("its supervisor took the request, and gave no answer")
                        .with_hint("`llmjob status` shows whether the change was saved"),
                );
            }
        }
    }

    /// The oldest request that waits. One that cannot be read is refused.
    pub fn take_request<R: DeserializeOwned>(&self) -> Option<(Ticket, R)> {
        for path in files::entries(&self.requests)
            .into_iter()
            .filter(|path| has_extension(path, REQUEST))
        {
            let ticket = Ticket {
                path: path.with_extension(TAKEN),
            };
            if fs::rename(&path, &ticket.path).is_err()
                || files::age(&ticket.path) > Some(STALE_AFTER)
            {
                continue;
            }
            let request = files::read_json(&ticket.path)
                .and_then(|request| request.context("it has vanished"));
            let request = request.context("the supervisor cannot read the request");
            match request.hint("use the release of llmjob that supervises the endpoint") {
                Ok(request) => return Some((ticket, request)),
                Err(error) => ticket.reply(&Err(error)),
            }
        }
        None
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own == extension)
}

impl Ticket {
    /// If the reply cannot be written, its sender finds the request gone, and says so.
    pub fn reply(self, reply: &Reply) {
        files::write_json(&self.path.with_extension(REPLY), reply, files::PRIVATE).ok();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

impl Drop for Sent {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
        fs::remove_file(self.path.with_extension(REPLY)).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST_TIMEOUT: Duration = Duration::from_millis(100);

    fn request() -> Request {
        Request::Change(ChangeSet::default())
    }

    #[tokio::test]
    async fn a_request_that_nobody_took_is_withdrawn() {
        let folder = tempfile::tempdir().unwrap();
        let channel = Channel::in_folder(folder.path());
        let error = channel
            .ask(&request(), REQUEST_TIMEOUT, || true)
            .await
            .unwrap_err();
        assert!(error.to_string().contains("nothing was changed"));
        assert!(channel.take_request::<Request>().is_none());
    }

    #[tokio::test]
    async fn a_request_that_was_taken_may_take_its_time() {
        let folder = tempfile::tempdir().unwrap();
        let channel = Channel::in_folder(folder.path());
        let answer = async {
            let (ticket, _) = channel.take_request::<Request>().unwrap();
            tokio::time::sleep(REQUEST_TIMEOUT * 4).await;
            ticket.reply(&Ok(vec![Event::Note("done".into())]));
        };
        let request = request();
        let (reply, ()) =
            tokio::join!(biased; channel.ask(&request, REQUEST_TIMEOUT, || true), answer);
        assert_eq!(reply, Ok(vec![Event::Note("done".into())]));
        assert_eq!(files::entries(&channel.requests), Vec::<PathBuf>::new());
    }
}
