//! Between the planner and its saved form. This is the only place that knows both.

use jiff::Timestamp;

use super::race::Race;
use super::{AgentContact, Chain, ChainSpec, Job, Phase, Planner};
use crate::registry::saved;

impl From<&Planner> for saved::Planner {
    fn from(planner: &Planner) -> Self {
        Self {
            policy: planner.policy.clone(),
            chains: planner
                .chains
                .iter()
                .map(|(id, chain)| (*id, chain.into()))
                .collect(),
            jobs: planner.jobs().map(saved::Job::from).collect(),
            ends_by: planner.ends_by,
            leader: planner.race.leader,
            first_racing_job: planner.race.first_job,
            is_asleep: planner.is_asleep,
            active_at: planner.active_at,
            amended_at: planner.amended_at,
            stop: planner.stop.clone(),
            forecast: planner.forecast,
            forecast_at: planner.forecast_at,
            clock: planner.clock.clone(),
        }
    }
}

impl From<saved::Planner> for Planner {
    fn from(saved: saved::Planner) -> Self {
        Self {
            policy: saved.policy,
            chains: saved
                .chains
                .into_iter()
                .map(|(id, chain)| (id, chain.into()))
                .collect(),
            jobs: saved
                .jobs
                .into_iter()
                .map(|job| (job.id, job.into()))
                .collect(),
            ends_by: saved.ends_by,
            race: Race {
                won_at: Timestamp::UNIX_EPOCH,
                leader: saved.leader,
                first_job: saved.first_racing_job,
            },
            is_asleep: saved.is_asleep,
            active_at: saved.active_at,
            amended_at: saved.amended_at,
            stop: saved.stop,
            forecast: saved.forecast,
            forecast_at: saved.forecast_at,
            clock: saved.clock,
            ..Self::default()
        }
    }
}

impl From<&Chain> for saved::Chain {
    fn from(chain: &Chain) -> Self {
        let spec = chain.spec.clone();
        Self {
            pool: spec.pool,
            resources: spec.resources,
            gpus: spec.gpus,
            models: spec.models,
            is_on_demand: spec.is_on_demand,
            is_elastic: spec.is_elastic,
            generation: spec.generation,
            resized_at: spec.resized_at,
            is_resting: chain.is_resting,
            is_retired: chain.is_retired,
            closed: chain.closed.clone(),
            failures: chain.failures,
            setbacks: chain.setbacks,
            not_before: chain.not_before,
        }
    }
}

impl From<saved::Chain> for Chain {
    fn from(saved: saved::Chain) -> Self {
        Self {
            spec: ChainSpec {
                pool: saved.pool,
                resources: saved.resources,
                gpus: saved.gpus,
                models: saved.models,
                is_on_demand: saved.is_on_demand,
                is_elastic: saved.is_elastic,
                generation: saved.generation,
                resized_at: saved.resized_at,
            },
            is_resting: saved.is_resting,
            is_retired: saved.is_retired,
            closed: saved.closed,
            failures: saved.failures,
            setbacks: saved.setbacks,
            not_before: saved.not_before,
            out_of_step_since: None,
        }
    }
}

impl From<&Job> for saved::Job {
    fn from(job: &Job) -> Self {
        Self {
            id: job.id,
            chain: job.chain,
            pool: job.pool,
            scheduler_id: job.scheduler_id.clone(),
            protocol: job.protocol,
            resources: job.resources.clone(),
            generation: job.generation,
            walltime: job.walltime,
            cut_by_budget: job.cut_by_budget,
            gpus: job.gpus,
            earlier_gpu_seconds: job.earlier_gpu_seconds,
            phase: job.phase.clone().into(),
            release: job.release,
            ending: job.ending.clone(),
            nodes: job.nodes.clone(),
            submitted_at: job.submitted_at,
            started_at: job.started_at,
            ready_at: job.ready_at,
            seen_at: job.seen_at,
            grant: job.grant,
            unsent_since: job.unsent_since,
            requeued_after: job.requeued_after,
            watched_until: job.watched_until,
            unseen: job.unseen,
        }
    }
}

impl From<saved::Job> for Job {
    fn from(saved: saved::Job) -> Self {
        Self {
            id: saved.id,
            chain: saved.chain,
            pool: saved.pool,
            scheduler_id: saved.scheduler_id,
            protocol: saved.protocol,
            resources: saved.resources,
            generation: saved.generation,
            running: None,
            assigned_at: None,
            walltime: saved.walltime,
            cut_by_budget: saved.cut_by_budget,
            gpus: saved.gpus,
            earlier_gpu_seconds: saved.earlier_gpu_seconds,
            phase: saved.phase.into(),
            release: saved.release,
            ending: saved.ending,
            nodes: saved.nodes,
            submitted_at: saved.submitted_at,
            started_at: saved.started_at,
            ready_at: saved.ready_at,
            seen_at: saved.seen_at,
            confirmed_at: Timestamp::UNIX_EPOCH,
            grant: saved.grant,
            limited_at: None,
            is_limit_refused: false,
            unsent_since: saved.unsent_since,
            last_refusal: None,
            requeued_after: saved.requeued_after,
            watched_until: saved.watched_until,
            unseen: saved.unseen,
            is_suspended: false,
        }
    }
}

impl From<Phase> for saved::Phase {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Submitting => Self::Submitting,
            Phase::Unsent { error, retry_at } => Self::Unsent { error, retry_at },
            Phase::Unconfirmed {
                error,
                since,
                misses,
            } => Self::Unconfirmed {
                error,
                since,
                misses,
            },
            Phase::Queued { reason, expected } => Self::Queued { reason, expected },
            Phase::Running {
                contact,
                ends_at,
                due_at,
            } => Self::Running {
                was_reached: contact != AgentContact::Awaited,
                ends_at,
                due_at,
            },
            Phase::Ending => Self::Ending,
            Phase::Ended { at, cause, ran } => Self::Ended { at, cause, ran },
        }
    }
}

/// Whoever reads a saved job has no link to it.
impl From<saved::Phase> for Phase {
    fn from(phase: saved::Phase) -> Self {
        match phase {
            saved::Phase::Submitting => Self::Submitting,
            saved::Phase::Unsent { error, retry_at } => Self::Unsent { error, retry_at },
            saved::Phase::Unconfirmed {
                error,
                since,
                misses,
            } => Self::Unconfirmed {
                error,
                since,
                misses,
            },
            saved::Phase::Queued { reason, expected } => Self::Queued { reason, expected },
            saved::Phase::Running {
                was_reached,
                ends_at,
                due_at,
            } => Self::Running {
                contact: if was_reached {
                    AgentContact::Lost
                } else {
                    AgentContact::Awaited
                },
                ends_at,
                due_at,
            },
            saved::Phase::Ending => Self::Ending,
            saved::Phase::Ended { at, cause, ran } => Self::Ended { at, cause, ran },
        }
    }
}
