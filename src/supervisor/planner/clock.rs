//! The planner's own time. It starts at the wall clock's, and from then on only passes: setting the clock moves nothing.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::os::clock::Reading;
pub(super) use crate::registry::saved::Clock;

pub(super) fn after(at: Timestamp, length: Duration) -> Timestamp {
    at.checked_add(length).unwrap_or(Timestamp::MAX)
}

pub(super) fn since(earlier: Timestamp, later: Timestamp) -> Duration {
    later.duration_since(earlier).try_into().unwrap_or_default()
}

impl Clock {
    pub(super) fn advance(&mut self, reading: Reading) -> Timestamp {
        self.latest = match self.reading.replace(reading) {
            Some(earlier) => after(self.latest, reading.since(&earlier)),
            None => self.latest.max(after(reading.wall, self.setback)),
        };
        self.latest
    }

    pub fn now(&self) -> Timestamp {
        self.latest
    }

    /// How far the wall clock is ahead, in whole seconds: the two clocks are never read at quite the same moment.
    fn lead(&self) -> SignedDuration {
        let lead = self
            .reading
            .map(|reading| reading.wall.duration_since(self.latest));
        SignedDuration::from_secs(lead.unwrap_or_default().as_secs())
    }

    /// One of the planner's times, as the wall clock would show it now.
    pub fn on_the_wall(&self, at: Timestamp) -> Timestamp {
        at.checked_add(self.lead()).unwrap_or(at)
    }
}
