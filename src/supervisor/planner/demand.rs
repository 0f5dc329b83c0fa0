//! Following demand: giving GPUs back when idle, and waking and resting chains with the queue.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use tracing::info;

use super::renewal::HANDOVER_DRAIN;
use super::{AgentContact, Chain, Job, Phase, Planner, STOP_DRAIN, Traffic, since};
use crate::types::{ChainId, JobId, ModelId};

/// A queue must last this long to be worth another job.
const CROWDED: Duration = Duration::from_secs(10);
/// A chain rests once the others could have carried the load, with room to spare, for this long. Where getting it
/// back would be slow, it takes longer. The gap between the two rules is what prevents flapping.
const ROOMY: Duration = Duration::from_secs(60);

impl Planner {
    pub(super) fn follow_demand(&mut self, traffic: &Traffic, now: Timestamp) {
        if self.is_asleep && traffic.demand {
            info!(reason = "a request for inference has come", "waking up");
            self.is_asleep = false;
        }
        let is_idle = self.is_idle(traffic, now);
        self.time_chains_out_of_step(traffic, now);
        self.wake_chain_if_crowded(now);
        let spare_chain = self.chain_out_of_work(traffic).or(self.spare_chain(now));
        let in_vain: Vec<_> = self
            .kept()
            .filter(|job| self.is_queued_in_vain(job))
            .map(|job| job.id)
            .collect();
        if !self.is_safe_to_release(is_idle || spare_chain.is_some() || !in_vain.is_empty(), now) {
            return;
        }
        self.release(
            |job| in_vain.contains(&job.id),
            Duration::ZERO,
            "it is of the wrong size or length now",
            now,
        );
        if is_idle {
            self.is_asleep = true;
            for chain in self.chains.values_mut() {
                chain.is_resting = chain.spec.is_on_demand;
            }
            self.release(
                |_| true,
                STOP_DRAIN,
                "there has been no request for --idle",
                now,
            );
        } else if let Some(chain) = spare_chain {
            self.set_resting(chain, true);
            self.release(
                |job| job.chain == chain,
                HANDOVER_DRAIN,
                "the other jobs can carry the load",
                now,
            );
        }
    }

    /// Releasing a job that someone has just cancelled would hide that, and it would later be asked for again.
    /// So the jobs are checked first, and the wish to release them must last until the answer has come.
    fn is_safe_to_release(&mut self, is_wished: bool, now: Timestamp) -> bool {
        let is_accounted_for = |job: &Job| {
            matches!(job.phase, Phase::Queued { .. } | Phase::Unsent { .. })
                || job.is_surely_not_cancelled()
        };
        let is_wished = is_wished && self.kept().all(is_accounted_for);
        let was_wished = std::mem::replace(&mut self.wishes_to_release, is_wished);
        if is_wished && !was_wished {
            self.check_jobs(now);
            return false;
        }
        is_wished && self.is_informed()
    }

    fn is_idle(&mut self, traffic: &Traffic, now: Timestamp) -> bool {
        // Time spent queued, out of touch or loading a new model is not idleness. A successor's loading is.
        let is_loading_change = self.is_changing()
            && self
                .kept()
                .any(|job| job.contact() == Some(AgentContact::Loading));
        if traffic.demand || is_loading_change || !self.kept().any(Job::is_serving) {
            self.active_at = now;
        }
        self.policy
            .idle
            .is_some_and(|idle| since(self.active_at, now) >= idle)
    }

    /// Chains come and go one at a time, and not at all once someone has cancelled a job or one has failed.
    fn is_settled(&self) -> bool {
        self.leading_chains()
            .filter(|(_, chain)| !chain.is_retired)
            .all(|(id, chain)| {
                chain.closed.is_none()
                    && (chain.is_resting || self.kept_in(*id).iter().any(|job| job.is_serving()))
            })
    }

    fn time_chains_out_of_step(&mut self, traffic: &Traffic, now: Timestamp) {
        let on_demand = self
            .chains
            .iter()
            .filter(|(_, chain)| chain.spec.is_on_demand && !chain.is_retired);
        let judged: Vec<_> = on_demand
            .map(|(id, chain)| (*id, self.is_out_of_step(*id, chain, traffic)))
            .collect();
        for (id, is_out_of_step) in judged {
            let start = &mut self.chain_mut(id).out_of_step_since;
            *start = is_out_of_step.then(|| start.unwrap_or(now));
        }
    }

    /// Whether it rests while requests for its models queue, or runs while the others have room to spare for them.
    fn is_out_of_step(&self, id: ChainId, chain: &Chain, traffic: &Traffic) -> bool {
        if !self.is_settled() || !self.is_leading(id) {
            return false;
        }
        let models = &chain.spec.models;
        let waiting: usize = models
            .iter()
            .filter_map(|model| traffic.waiting.get(model))
            .sum();
        if chain.is_resting {
            return waiting > 0;
        }
        let sum = |counts: &BTreeMap<(JobId, ModelId), usize>,
                   is_counted: &dyn Fn(JobId) -> bool|
         -> usize {
            counts
                .iter()
                .filter(|((job, model), _)| models.contains(model) && is_counted(*job))
                .map(|(_, count)| count)
                .sum()
        };
        let others_slots = sum(&traffic.slots, &|job| {
            self.job(job).is_some_and(|job| job.chain != id)
        });
        (waiting + sum(&traffic.in_flight, &|_| true)) * 4 <= others_slots * 3
    }

    /// The chains, resting or not, that have been out of step for this long.
    fn long_out_of_step(&self, is_resting: bool, length: Duration, now: Timestamp) -> Vec<ChainId> {
        let is_due = |chain: &Chain| {
            chain.spec.is_on_demand
                && !chain.is_retired
                && chain.is_resting == is_resting
                && chain
                    .out_of_step_since
                    .is_some_and(|start| since(start, now) >= length)
        };
        self.chains
            .iter()
            .filter(|(_, chain)| is_due(chain))
            .map(|(id, _)| *id)
            .collect()
    }

    fn wake_chain_if_crowded(&mut self, now: Timestamp) {
        if let Some(&chain) = self.long_out_of_step(true, CROWDED, now).first()
            && self.is_informed()
            && self.terms_for(chain, now).is_ok()
        {
            info!(%chain, reason = "the queue does not empty", "adding replicas");
            self.set_resting(chain, false);
        }
    }

    /// The last chain that was woken, once the others have long had room for its load.
    fn spare_chain(&self, now: Timestamp) -> Option<ChainId> {
        let comeback = self.longest_lately(Job::queue_wait) + self.longest_lately(Job::load_time);
        self.long_out_of_step(false, ROOMY.max(comeback * 3), now)
            .pop()
    }

    /// A chain that has nothing to do and will get nothing, while other jobs answer a batch's last requests.
    fn chain_out_of_work(&self, traffic: &Traffic) -> Option<ChainId> {
        let busy_chains = |model: ModelId| {
            let busy = traffic
                .in_flight
                .keys()
                .filter(move |(_, its_model)| *its_model == model);
            busy.filter_map(|(job, _)| Some(self.job(*job)?.chain))
        };
        let is_out_of_work = |(id, chain): &(&ChainId, &Chain)| {
            let is_left_to_others = |model: &ModelId| {
                traffic.finishing.contains(model)
                    && !traffic.waiting.contains_key(model)
                    && busy_chains(*model).next().is_some()
                    && busy_chains(*model).all(|busy| busy != **id)
            };
            chain.is_open() && chain.spec.models.iter().all(is_left_to_others)
        };
        self.leading_chains()
            .find(is_out_of_work)
            .map(|(id, _)| *id)
    }

    /// Every chain is judged anew after one has come or gone.
    fn set_resting(&mut self, id: ChainId, is_resting: bool) {
        self.chain_mut(id).is_resting = is_resting;
        for chain in self.chains.values_mut() {
            chain.out_of_step_since = None;
        }
    }
}
