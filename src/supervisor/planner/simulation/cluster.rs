//! Carrying out the planner's actions, and checking each submission against the promises.

use std::collections::BTreeMap;

use super::job::{self, NEVER, Real};
use super::{PASSING_REFUSAL, World};
use crate::error::Error;
use crate::scheduler::{Cause, Submitted};
use crate::supervisor::planner::{Action, Input};
use crate::types::{ChainId, JobId};

impl World {
    /// A reply says how things stood when it was asked for, however late it comes.
    fn reply(&mut self, input: Input) {
        if self.is_unlucky(1) {
            let arrival = self.now + 1 + self.dice.below(60);
            self.replies.push((arrival, input));
        } else {
            self.emit(input);
        }
    }

    fn real(&mut self, id: JobId) -> Option<&mut Real> {
        self.jobs.iter_mut().find(|job| job.id == id)
    }

    pub(super) fn perform(&mut self, action: Action) {
        let now = self.now;
        match action {
            Action::Submit(id) => {
                let outcome = self.submit(id);
                self.reply(Input::Submitted { job: id, outcome });
            }
            Action::Observe(_) if self.is_unlucky(1) => {
                self.reply(Input::Observed(BTreeMap::new()));
            }
            Action::Observe(ids) => {
                let observe = |id| {
                    (
                        id,
                        self.real(id)
                            .map_or(job::absent(), |job| job.observation(now)),
                    )
                };
                let observations = ids.into_iter().map(observe).collect();
                self.reply(Input::Observed(observations));
            }
            _ if self.is_unlucky(1) => {}
            Action::Cancel(id) => self.cancel(id),
            Action::Assign(id) => self.assign(id),
            Action::Limit { job, walltime } => {
                self.real(job).unwrap().time_limit = walltime.as_secs();
            }
            Action::Shorten { job, time_left } => {
                let job = self.real(job).unwrap();
                job.walltime = job.walltime.min(now - job.start + time_left.as_secs());
            }
            Action::Forecast(_) | Action::Finish(_) | Action::GiveUp(_) => {}
        }
    }

    fn cancel(&mut self, id: JobId) {
        let now = self.now;
        let Some(job) = self.real(id) else { return };
        job.has_copy_in_queue = false;
        if job.accepted > now {
            job.is_withdrawn = true;
        } else {
            job.end.get_or_insert((now, Cause::Cancelled));
        }
    }

    fn assign(&mut self, id: JobId) {
        let planned = self.planner.job(id).unwrap();
        let wanted = &self.chains[&planned.chain];
        assert!(
            planned.generation >= wanted.resized_at,
            "a job was given replicas that it has no room for"
        );
        let generation = wanted.generation;
        self.real(id).unwrap().generation = generation;
    }

    fn submit(&mut self, id: JobId) -> Submitted {
        let chain = self.planner.job(id).unwrap().chain;
        self.check_submission(chain);
        self.submissions += 1;
        if self.is_unlucky(1) {
            return Submitted::Unsent(Error::new("no route"));
        }
        let mut lateness = self.next_lateness.take();
        if self.is_unlucky(1) {
            lateness = Some(self.dice.below(400));
        }
        let is_refused = self.now < self.drained_until || self.is_unlucky(1);
        if !is_refused {
            self.accept(id, self.now + lateness.unwrap_or(0));
        }
        self.check_budget(id);
        if lateness.is_some() {
            Submitted::Unknown(Error::new("timed out"))
        } else if !is_refused {
            Submitted::Accepted { id: id.to_string() }
        } else if self.planner.has_served() {
            Submitted::Refused(Error::new(PASSING_REFUSAL))
        } else {
            Submitted::Refused(Error::new("over a limit"))
        }
    }

    fn accept(&mut self, id: JobId, accepted: u64) {
        let delay = if self.is_unlucky(1) {
            self.dice.below(900)
        } else {
            0
        };
        let start = if self.is_unlucky(2) {
            NEVER
        } else {
            accepted + self.queue_wait + delay
        };
        let clearing_time = if self.is_unlucky(1) {
            self.dice.below(200)
        } else {
            0
        };
        let planned = self.planner.job(id).unwrap();
        let walltime = planned.walltime.unwrap().as_secs();
        self.jobs.push(Real {
            id,
            chain: planned.chain,
            generation: self.chains[&planned.chain].generation,
            gpus: self.granted_gpus,
            walltime,
            time_limit: walltime.next_multiple_of(60).min(self.longest_time_limit),
            accepted,
            start,
            clearing_time,
            ..Real::default()
        });
    }

    fn check_submission(&self, chain: ChainId) {
        let wanted = self
            .chains
            .get(&chain)
            .expect("a job was submitted for replicas that were removed");
        let is_elsewhere = |other| {
            self.chains
                .get(&other)
                .is_some_and(|other| other.pool != wanted.pool)
        };
        assert!(
            self.cancellations
                .iter()
                .all(|cancelled| cancelled.chain != chain
                    && !(cancelled.had_served && is_elsewhere(cancelled.chain))),
            "a cancelled job was replaced"
        );
        let in_chain = self
            .jobs
            .iter()
            .filter(|job| job.chain == chain && job.end.is_none() && !job.is_withdrawn);
        assert!(
            in_chain.clone().all(|job| job.accepted <= self.now),
            "a job that is still on its way was doubled"
        );
        let others: Vec<_> = in_chain
            .filter(|job| self.planner.job(job.id).unwrap().is_kept())
            .collect();
        assert!(
            others.len() <= 1 && others.iter().all(|job| job.start <= self.now),
            "a job was doubled"
        );
        let is_of_wrong_size =
            |job: &&Real| self.planner.job(job.id).unwrap().generation < wanted.resized_at;
        assert!(
            self.planner.policy.renews || others.iter().all(is_of_wrong_size),
            "a successor was not asked for"
        );
    }

    fn check_budget(&self, submitted: JobId) {
        let worst = |job: &Real| {
            if job.is_a_cost() && job.end.is_none() {
                job.time_limit
            } else {
                job.ran(self.now)
            }
        };
        let asked_gpus = self.planner.job(submitted).unwrap().gpus;
        let committed = self.jobs.iter().map(worst).sum::<u64>() * u64::from(asked_gpus);
        assert!(committed <= self.highest_budget, "the budget can be passed");
    }
}
