//! How often a request is tried again, and finding the one that keeps bringing its engine down.
//!
//! When an engine dies, every request in it breaks, and nothing shows which was the cause. So a request that breaks
//! again is given ever less company, until it runs alone. Only one that then still breaks the engine is failed.

use std::fmt::Display;
use std::time::Duration;

use http::StatusCode;

use super::queue::Slot;
use crate::openai::ApiError;

/// For any cause.
const MAX_BREAKS: u32 = 6;
/// A request is at fault once engines have failed this often with it, and this often with it alone.
const TELLING_CRASHES: u32 = 3;
const TELLING_CRASHES_ALONE: u32 = 2;
/// For the news of a failure to reach the queue.
const PAUSE: Duration = Duration::from_millis(100);

pub(super) enum Failure {
    /// The engine never saw the request.
    Declined,
    /// The engine answered 500, and lives on.
    ServerError,
    Broken(ApiError),
}

pub(super) fn broken(why: impl Display) -> ApiError {
    ApiError::new(
        StatusCode::BAD_GATEWAY,
        "engine_failed",
        format!("{why:#}; `llmjob logs` may say why"),
    )
}

/// What has gone wrong with one request so far.
#[derive(Default)]
pub(super) struct Failures {
    pub breaks: u32,
    /// Those breaks in which the engine failed, as opposed to the link or the whole job.
    crashes: u32,
    crashes_alone: u32,
}

impl Failures {
    /// One crash says nothing: most have nothing to do with any request.
    pub fn suspicion(&self) -> u32 {
        self.crashes.saturating_sub(1)
    }

    /// A stream that has got further than last time is not repeating its failure.
    pub fn note_progress(&mut self) {
        self.crashes_alone = 0;
    }

    /// Counts a failure and pauses. Returns an error if the request is not to be tried again.
    pub async fn count(&mut self, failure: Failure, slot: Slot) -> Result<(), ApiError> {
        let (error, may_be_crash) = match failure {
            Failure::Declined => {
                tokio::time::sleep(PAUSE / 4).await;
                return Ok(());
            }
            Failure::ServerError => (broken("the engine failed"), false),
            Failure::Broken(error) => (error, true),
        };
        let was_alone = slot.has_been_alone();
        self.breaks += 1;
        // The slot is held meanwhile, so that no other request is sent into an engine that is going down.
        tokio::time::sleep(PAUSE * self.breaks).await;
        if may_be_crash && !slot.replica.link.is_closed() {
            self.crashes += 1;
            self.crashes_alone += u32::from(was_alone);
        }
        if self.crashes >= TELLING_CRASHES && self.crashes_alone >= TELLING_CRASHES_ALONE {
            tracing::warn!(
                crashes = self.crashes,
                reason = "the engine fails on it even alone",
                "failing a request"
            );
            let message = format!(
                "the engine fails on this request each time, so change it: {}",
                error.message()
            );
            return Err(
                ApiError::new(StatusCode::BAD_GATEWAY, "engine_failed", message).for_good(),
            );
        }
        if self.breaks >= MAX_BREAKS {
            Err(error)
        } else {
            Ok(())
        }
    }
}
