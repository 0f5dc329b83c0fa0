//! The owner's requests for changes: looking for them, and answering each at the right time.

use std::time::Duration;

use tokio::time::Instant;

use crate::registry::mailbox::Amend;
use crate::rpc::{Mailbox, Ticket};
use crate::types::status::Event;

/// The mailbox may be on a slow shared disk.
const LOOK_EVERY: Duration = Duration::from_millis(125);
/// The answer to a change waits this long for the jobs that it needs to be submitted, and for new time limits to be set.
/// Should the supervisor die in the middle of that, the next would have to look for a job for minutes before it could
/// ask for another, or a job would outlast its budget.
const SUBMISSION_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Requests {
    mailbox: Mailbox,
    next_look: Instant,
    unanswered: Vec<Accepted>,
}

/// A request whose change has been saved.
struct Accepted {
    ticket: Ticket<Amend>,
    events: Vec<Event>,
    at: Instant,
}

impl Requests {
    pub fn new(mailbox: Mailbox) -> Self {
        Self {
            mailbox,
            next_look: Instant::now(),
            unanswered: Vec::new(),
        }
    }

    pub fn take(&mut self) -> Option<(Ticket<Amend>, Amend)> {
        if Instant::now() < self.next_look {
            return None;
        }
        self.next_look = Instant::now() + LOOK_EVERY;
        self.mailbox.take()
    }

    pub fn accept(&mut self, ticket: Ticket<Amend>, events: Vec<Event>) {
        self.unanswered.push(Accepted {
            ticket,
            events,
            at: Instant::now(),
        });
    }

    /// Is called once the status shows every change that has been saved.
    pub fn answer_accepted(&mut self, is_submitting: bool) {
        let is_due =
            |accepted: &mut Accepted| !is_submitting || accepted.at.elapsed() > SUBMISSION_TIMEOUT;
        for accepted in self.unanswered.extract_if(.., is_due) {
            accepted.ticket.reply(Ok(accepted.events));
        }
    }
}
