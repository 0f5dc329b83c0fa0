//! An endpoint with several pools queues in all of them. The pool whose job starts first *leads*, and the others' jobs
//! are released. They race again whenever the leader has to queue for all of its own next jobs.

use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::chain::Chain;
use super::renewal::HANDOVER_DRAIN;
use super::{Job, Outcome, Planner};
use crate::types::{ChainId, JobId, PoolId};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Race {
    pub leader: Option<PoolId>,
    /// The jobs from this one on are in the race that is yet to be won.
    pub first_job: JobId,
    /// When this process learnt who had won the last one.
    pub won_at: Timestamp,
}

impl Planner {
    /// Whether a chain's jobs are those that serve, or would be if there were no race.
    pub fn is_leading(&self, chain: ChainId) -> bool {
        let pool = self.chains.get(&chain).map(|chain| chain.spec.pool);
        self.race.leader.is_none() || self.race.leader == pool
    }

    pub(super) fn leading_chains(&self) -> impl Iterator<Item = (&ChainId, &Chain)> {
        self.chains.iter().filter(|(id, _)| self.is_leading(**id))
    }

    fn is_racing(&self, job: &Job) -> bool {
        job.is_kept() && job.id >= self.race.first_job
    }

    /// Whether the race lets a chain have another job. A job that was overtaken may yet turn out to have been cancelled.
    pub(super) fn race_admits(&self, chain: ChainId) -> bool {
        if !self.is_leading(chain) {
            return self.may_challenge(chain);
        }
        self.kept()
            .filter(|job| !self.is_leading(job.chain) && job.ready_at.is_some())
            .all(Job::is_surely_not_cancelled)
    }

    /// Whether a chain of another pool than the leader's may have a job now.
    fn may_challenge(&self, chain: ChainId) -> bool {
        let is_queueing = |id: &ChainId| self.kept_in(*id).iter().any(|job| self.is_racing(job));
        let mut open = self
            .leading_chains()
            .filter(|(_, chain)| chain.is_open())
            .peekable();
        self.kept_in(chain).is_empty()
            && open.peek().is_some()
            && open.all(|(id, _)| is_queueing(id))
            && self
                .kept()
                .all(|job| job.started_at.is_none() || job.is_surely_not_cancelled())
    }

    pub(super) fn follow_race(&mut self, now: Timestamp) {
        let started = self
            .kept()
            .filter(|job| self.is_racing(job) && job.started_at.is_some());
        if let Some(winner) = started.min_by_key(|job| job.started_at) {
            self.declare_winner(winner.id, now);
        }
        let Some(leader) = self.race.leader else {
            return;
        };
        self.release_losers(now);
        let is_served = |id: &ChainId| self.kept_in(*id).iter().any(|job| job.is_serving());
        let has_taken_over = self
            .kept()
            .any(|job| job.pool == leader && job.is_serving())
            && self
                .leading_chains()
                .all(|(id, chain)| !chain.is_open() || is_served(id));
        let is_overtaken =
            |job: &Job| job.pool != leader && job.is_kept() && job.is_surely_not_cancelled();
        if has_taken_over {
            self.release(
                is_overtaken,
                HANDOVER_DRAIN,
                "another target's jobs serve",
                now,
            );
        }
    }

    /// To release a job that someone has just cancelled would hide that, and its pool would be in the next race. So
    /// each has to be confirmed first.
    fn release_losers(&mut self, now: Timestamp) {
        let race = self.race;
        let has_lost = |job: &Job| {
            job.is_kept()
                && job.id < race.first_job
                && Some(job.pool) != race.leader
                && job.ready_at.is_none()
        };
        let is_accounted_for = |job: &Job| {
            !job.was_sent() || job.is_surely_not_cancelled() || job.confirmed_at >= race.won_at
        };
        self.release(
            |job| has_lost(job) && is_accounted_for(job),
            Duration::ZERO,
            "a job on another target has started",
            now,
        );
    }

    fn declare_winner(&mut self, winner: JobId, now: Timestamp) {
        let Some(pool) = self.job(winner).map(|job| job.pool) else {
            return;
        };
        if self.race.leader.is_some_and(|leader| leader != pool) {
            info!(job = %winner, %pool, reason = "its job started first", "moving to another target");
        }
        for chain in self
            .chains
            .values_mut()
            .filter(|chain| chain.spec.pool != pool)
        {
            chain.is_resting = chain.spec.is_on_demand;
        }
        self.race = Race {
            leader: Some(pool),
            first_job: self.next_job_id(),
            won_at: now,
        };
        self.changed_at = now;
    }

    /// What ends the jobs that serve ends the endpoint. No other pool takes their place.
    pub(super) fn close_other_pools(&mut self, pool: PoolId, outcome: &Outcome) {
        for chain in self
            .chains
            .values_mut()
            .filter(|chain| chain.spec.pool != pool)
        {
            chain.closed.get_or_insert(outcome.clone());
        }
        let is_waiting = |job: &Job| job.pool != pool && job.ready_at.is_none();
        self.release(
            is_waiting,
            Duration::ZERO,
            "the endpoint gets no more jobs",
            self.clock.now(),
        );
    }
}
