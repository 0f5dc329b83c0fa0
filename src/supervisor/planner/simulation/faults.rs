//! What goes wrong: for jobs, for links, and for the supervisor itself.

use super::job::LINGER;
use super::{Cancellation, World};
use crate::error::Error;
use crate::registry::saved;
use crate::scheduler::Cause;
use crate::supervisor::planner::Input;

impl World {
    pub(super) fn is_unlucky(&mut self, rarity: u64) -> bool {
        self.odds > 0 && self.dice.below(self.odds * rarity) == 0
    }

    pub(super) fn cause_faults(&mut self) {
        // Nobody could tell a cancellation from the answer to a query that was asked before it.
        let may_cancel = self.replies.is_empty();
        self.strike_at_random(may_cancel);
        if self.is_unlucky(8) {
            self.clock_error += self.dice.below(20_000) as i64 - 10_000;
        }
        if self.is_unlucky(1) {
            self.demand = self.dice.below(3) > 0;
            self.waiting = if self.demand {
                9 * self.dice.below(2) as usize
            } else {
                0
            };
        }
        if self.is_unlucky(8) {
            self.drained_until = self.now + self.dice.below(400);
        }
        if self.is_unlucky(8) {
            self.crash();
        }
        if self.is_unlucky(2) {
            let seconds = 5 + self.dice.below(2 * LINGER);
            self.sleep(seconds, |world| {
                for _ in 0..4 {
                    world.strike_at_random(true);
                }
            });
        }
        if self.is_unlucky(30) {
            self.emit(Input::Stop { force: false });
        }
    }

    /// Ends the job at this position.
    pub fn strike(&mut self, at: usize, cause: Cause) {
        let job = &self.jobs[at];
        // Once the agent has said that its time is up, or we have released it, a cancellation changes nothing.
        let is_heeded = self.planner.job(job.id).unwrap().is_kept() && self.now < job.closes();
        if cause == Cause::Cancelled && is_heeded {
            let was_successor = self
                .planner
                .kept_in(job.chain)
                .iter()
                .any(|other| other.id < job.id);
            self.cancellations.push(Cancellation {
                chain: job.chain,
                was_successor,
                had_served: self.planner.job(job.id).unwrap().ready_at.is_some(),
            });
        }
        self.jobs[at].end = Some((self.now, cause));
    }

    pub fn requeue(&mut self, at: usize) {
        self.strike(at, Cause::Preempted);
        self.jobs[at].has_copy_in_queue = true;
    }

    fn strike_at_random(&mut self, may_cancel: bool) {
        for at in 0..self.jobs.len() {
            if self.jobs[at].end.is_some()
                || self.jobs[at].accepted > self.now
                || !self.is_unlucky(4)
            {
                continue;
            }
            let is_queued = self.jobs[at].start > self.now;
            let fault = if is_queued { 0 } else { self.dice.below(7) };
            match fault {
                0 if may_cancel => self.strike(at, Cause::Cancelled),
                0 => {}
                1 => self.strike(at, Cause::Unknown),
                2 => self.strike(at, Cause::Lost(Error::new("the node failed"))),
                3 => self.requeue(at),
                _ => self.strike(at, Cause::Preempted),
            }
        }
    }

    pub(super) fn crash(&mut self) {
        let away = self.dice.below(2 * LINGER);
        self.restart_after(away);
    }

    /// The supervisor is away for a while, and comes back with what it had saved.
    pub fn restart_after(&mut self, away: u64) {
        self.pass(away);
        for job in &mut self.jobs {
            job.linked = false;
        }
        self.replies.clear();
        self.planner = saved::Planner::from(&self.saved).into();
        self.planner.resume(self.clock());
    }

    /// The supervisor sleeps while `meanwhile` happens. It wakes to links that still seem to be up, and to reports and
    /// replies from before, and plans on those before it learns anything newer.
    pub fn sleep(&mut self, seconds: u64, meanwhile: impl FnOnce(&mut Self)) {
        let mut stale = Vec::new();
        for job in self
            .jobs
            .iter()
            .filter(|job| job.linked && job.is_running(self.now))
        {
            stale.push(Input::Reported {
                job: job.id,
                report: job.report(self.now, self.load_time),
            });
        }
        meanwhile(self);
        self.pass(seconds);
        self.emit(Input::Woke);
        stale.extend(self.replies.drain(..).map(|(_, reply)| reply));
        for input in stale {
            self.emit(input);
        }
        self.plan();
    }

    pub(super) fn update_links(&mut self) {
        for at in 0..self.jobs.len() {
            let is_up = self.jobs[at].is_running(self.now) && !self.is_unlucky(1);
            let job = &mut self.jobs[at];
            let id = job.id;
            let was_up = std::mem::replace(&mut job.linked, is_up);
            if is_up {
                job.attended = self.now;
                let mut report = job.report(self.now, self.load_time);
                if report.is_ready {
                    report.replicas = self.replica_outcomes(self.jobs[at].chain);
                }
                self.emit(Input::Reported { job: id, report });
            } else if was_up {
                self.emit(Input::LinkLost(id));
            }
        }
    }
}
