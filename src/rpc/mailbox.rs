//! Calls that are carried by files in a folder.
//!
//! That works from any machine that shares the folder, and only for its owner. The server takes a call by renaming its
//! file, and the caller withdraws one by removing it, so each is either carried out or not. Each kind of call has its
//! own subfolder, so that a quick one never waits behind a slow one.

use std::fs;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::Instant;

use super::Call;
use crate::error::{Context, Error, Hint, Result};
use crate::os::{self, files};

const REQUEST: &str = "request";
const TAKEN: &str = "taken";
const REPLY: &str = "reply";
const CHECK_EVERY: Duration = Duration::from_millis(50);
/// A request this old was left by a caller that has died.
const STALE_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub(crate) struct Mailbox {
    folder: PathBuf,
}

/// The duty to answer one call.
pub(crate) struct Ticket<C> {
    path: PathBuf,
    call: PhantomData<C>,
}

/// A call that has been sent. Dropping it withdraws the call, unless that has been taken.
struct Posted {
    path: PathBuf,
}

impl Mailbox {
    pub fn at(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// Drops the calls that were meant for an earlier server.
    pub fn clear(&self) {
        fs::remove_dir_all(&self.folder).ok();
    }

    /// The server has `pickup_timeout` to take the call, and then as long as it lives to answer.
    pub async fn call<C: Call>(
        &self,
        call: C,
        pickup_timeout: Duration,
        is_alive: impl Fn() -> bool,
    ) -> Result<C::Reply> {
        let folder = self.folder.join(C::NAME);
        files::private_folder(&folder)?;
        let name = format!(
            "{:020}-{}",
            jiff::Timestamp::now().as_microsecond(),
            os::random_hex(4)?
        );
        let posted = Posted {
            path: folder.join(name).with_extension(REQUEST),
        };
        files::write_json(&posted.path, &call, files::PRIVATE)?;

        let mut waiting_since = Instant::now();
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let was_alive = is_alive();
            // Listing the folder also makes NFS forget that the reply was missing a moment ago.
            let present = files::entries(&folder);
            if let Some(outcome) = files::read_json(&posted.path.with_extension(REPLY))? {
                return outcome;
            }
            // The server takes one call of a kind at a time.
            if present.iter().any(|path| has_extension(path, TAKEN)) {
                waiting_since = Instant::now();
            }
            if was_alive && waiting_since.elapsed() <= pickup_timeout {
                continue;
            }
            if fs::remove_file(&posted.path).is_ok() {
                return Err(Error::new("its supervisor does not answer, and nothing was changed")
                    .with_hint("`llmjob status` shows whether it runs; one that was suspended must be resumed"));
            }
            return Err(
                Error::new("its supervisor took the request, and gave no answer")
                    .with_hint("`llmjob status` shows whether the change was saved"),
            );
        }
    }

    /// Takes the oldest call of this kind. One that cannot be read is refused.
    pub fn take<C: Call>(&self) -> Option<(Ticket<C>, C)> {
        let paths = files::entries(&self.folder.join(C::NAME));
        for path in paths
            .into_iter()
            .filter(|path| has_extension(path, REQUEST))
        {
            let ticket = Ticket {
                path: path.with_extension(TAKEN),
                call: PhantomData,
            };
            if fs::rename(&path, &ticket.path).is_err()
                || files::age(&ticket.path) > Some(STALE_AFTER)
            {
                continue;
            }
            let call = files::read_json(&ticket.path)
                .and_then(|call| call.context("it has vanished"))
                .context("the supervisor cannot read the request")
                .hint("use the release of llmjob that supervises the endpoint");
            match call {
                Ok(call) => return Some((ticket, call)),
                Err(error) => ticket.reply(Err(error)),
            }
        }
        None
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own == extension)
}

impl<C: Call> Ticket<C> {
    /// If the reply cannot be written, the caller finds its request gone, and says so.
    pub fn reply(self, outcome: Result<C::Reply>) {
        files::write_json(&self.path.with_extension(REPLY), &outcome, files::PRIVATE).ok();
    }
}

impl<C> Drop for Ticket<C> {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
        fs::remove_file(self.path.with_extension(REPLY)).ok();
    }
}
