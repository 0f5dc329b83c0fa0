//! Planning a change to an endpoint that runs. It works on copies, so a refusal leaves everything as it was.

use std::collections::{BTreeMap, BTreeSet};

use super::arrange::{ChainHealth, arrange};
use super::pool::PoolTerms;
use super::resolve::Candidate;
use super::room::RunningJobs;
use super::{Placer, provide};
use crate::config::ChangeSet;
use crate::error::{Error, Result};
use crate::os::clock::Reading;
use crate::registry::layout::Layout;
use crate::scheduler::Offer;
use crate::store::Progress;
use crate::supervisor::plan::Plan;
use crate::supervisor::planner::Amendment;
use crate::types::status::Usage;
use crate::types::units::{Replicas, Span};
use crate::types::{ChainId, GroupId, JobId, ModelId};

/// How things stood when a change was taken up.
pub(in crate::supervisor) struct Situation {
    pub plan: Plan,
    pub usage: BTreeMap<JobId, Usage>,
    /// Models that were added earlier and have no place yet: those that are being fetched, and those that have been.
    pub fetching: BTreeSet<ModelId>,
    pub fetched: Vec<Candidate>,
}

pub(in crate::supervisor) struct Revision {
    pub layout: Layout,
    pub amendment: Amendment,
    /// Models that get their place once they are on the target, so that no GPU waits for a download.
    pub to_fetch: Vec<Candidate>,
}

impl Placer<'_> {
    /// The desired state is the one that `changes` lead to.
    pub async fn revise(&self, changes: &ChangeSet, mut situation: Situation) -> Result<Revision> {
        let pools = self.for_each_pool().await?;
        if changes.end.is_some() {
            for placer in &pools {
                placer.leave_trials(&mut situation.plan.layout).await?;
            }
        }
        let plan = &situation.plan;
        let lifetime = self.desired.lifetime();
        let mut amendment = Amendment {
            end: changes.end,
            idle: lifetime.idle.map(|span| span.0),
            budget: lifetime.budget_in_gpu_seconds(),
            ..plan.planner.unamended()
        };
        let mut offers = Vec::new();
        let mut walltimes = Vec::new();
        for placer in &pools {
            if changes.touches("time")
                || (changes.end.is_some() && placer.connection.features.is_elastic)
            {
                let offer = placer.offer_in(&plan.layout).await?;
                if changes.touches("time") {
                    walltimes.extend(placer.walltime(&offer)?);
                }
                offers.push(offer);
            }
        }
        if changes.touches("time") {
            amendment.walltime = walltimes.into_iter().min();
        }
        for offer in &offers {
            check_allocation_lasts(&amended(plan, &plan.layout, &amendment)?, offer)?;
        }
        let is_placed = |model: &ModelId| {
            plan.layout.member(*model).is_some() || situation.fetching.contains(model)
        };
        let has_other_models =
            !changes.remove.is_empty() || !self.desired.models.keys().all(is_placed);
        if has_other_models || changes.turn.is_some() || changes.touches("replicas") {
            return self.revise_layout(changes, situation, amendment).await;
        }
        let revised = amended(plan, &plan.layout, &amendment)?;
        for placer in pools.iter().filter(|_| changes.touches("time")) {
            placer
                .try_out(
                    &revised,
                    plan.layout.chains.keys().copied(),
                    amendment.walltime,
                )
                .await?;
        }
        Ok(Revision {
            layout: revised.layout,
            amendment,
            to_fetch: Vec::new(),
        })
    }

    async fn revise_layout(
        &self,
        changes: &ChangeSet,
        mut situation: Situation,
        mut amendment: Amendment,
    ) -> Result<Revision> {
        let report = |progress: Progress| (self.emit)(progress.into());
        let mut store = self.open_store(&report).await?;
        let mut candidates = std::mem::take(&mut situation.fetched);
        let plan = &situation.plan;
        let is_new = |model: &ModelId| {
            plan.layout.member(*model).is_none()
                && !situation.fetching.contains(model)
                && candidates.iter().all(|candidate| candidate.id != *model)
        };
        let new: Vec<_> = self.desired.models.keys().copied().filter(is_new).collect();
        candidates.extend(self.resolve(new, store.as_mut()).await?);
        let machine = store.as_ref().map(|store| &store.target.host);
        let terms = self.terms(self.offer_in(&plan.layout).await?, machine)?;

        self.find_engines(&mut candidates, &terms, store.as_mut())
            .await?;
        // All of the change must be possible, also the part that has to wait.
        let mut layout = self.lay_out(changes, &situation, &candidates, &terms)?;

        amendment.chains = Some(self.chain_specs(&layout, &terms.offer));
        self.try_out_new_jobs(plan, &amended(plan, &layout, &amendment)?, changes)
            .await?;
        self.check_gpus_are_free(&layout, &plan.layout.gpu_positions(self.pool), &terms)?;

        let must_wait =
            |candidate: &Candidate| store.is_some() && provide::is_missing_something(candidate);
        let (to_fetch, at_hand): (Vec<_>, Vec<_>) = candidates.into_iter().partition(must_wait);
        if !to_fetch.is_empty() {
            situation
                .fetching
                .extend(to_fetch.iter().map(|candidate| candidate.id));
            let quiet = Placer {
                emit: &drop,
                site: self.site.clone(),
                known_site: None,
                ..*self
            };
            layout = quiet.lay_out(changes, &situation, &at_hand, &terms)?;
            amendment.chains = Some(self.chain_specs(&layout, &terms.offer));
        }
        Ok(Revision {
            layout,
            amendment,
            to_fetch,
        })
    }

    fn lay_out(
        &self,
        changes: &ChangeSet,
        situation: &Situation,
        candidates: &[Candidate],
        terms: &PoolTerms,
    ) -> Result<Layout> {
        let planner = &situation.plan.planner;
        let mut layout = situation.plan.layout.clone();
        layout.turn = self.desired.turn;
        let is_awaiting_any = situation
            .fetching
            .iter()
            .any(|model| self.desired.models.contains_key(model));
        let has_lost_members = self.remove_members(&mut layout, is_awaiting_any);
        if changes.touches("replicas") {
            let affected = self.set_replicas(&mut layout);
            // The user now asks for this many, whatever has become of earlier jobs.
            layout.chains.retain(|id, template| {
                let is_lost = planner.closure_of(*id).is_some() && planner.kept_in(*id).is_empty();
                !is_lost || !template.groups().is_subset(&affected)
            });
        }
        // The readings count what a model that is leaving still holds.
        let no_usage = BTreeMap::new();
        let jobs = RunningJobs {
            planner,
            usage: if has_lost_members {
                &no_usage
            } else {
                &situation.usage
            },
        };
        let mut apart = Vec::new();
        for candidate in candidates {
            if self.join_group(&mut layout, candidate, &jobs, terms) {
                self.note(format!(
                    "{} will load beside the models that run",
                    candidate.model.name
                ));
            } else {
                apart.push(candidate);
            }
        }
        self.add_groups(&mut layout, &apart, terms)?;
        for candidate in candidates {
            if let Some(member) = layout.member_mut(self.pool, candidate.id) {
                member.is_on_trial = true;
            }
        }

        let offer = self.offer_within_reach(&mut layout, situation, terms);
        let is_serving = |id: &ChainId| planner.kept_in(*id).iter().any(|job| job.is_serving());
        let chains = layout.chains.keys().copied();
        let health = ChainHealth {
            serving: chains.clone().filter(is_serving).collect(),
            closed: chains
                .filter(|id| planner.closure_of(*id).is_some())
                .collect(),
        };
        match (arrange(&mut layout, self.pool, &offer, &health), apart.first()) {
            (Ok(()), _) => Ok(layout),
            (Err(error), None) => Err(error),
            (Err(error), Some(candidate)) => {
                Err(Error::new(format!("there is no room for {} beside the models that run", candidate.model.name))
                    .because(error)
                    .with_hint("--remove one in the same command; or serve them together from the start, to share the GPUs"))
            }
        }
    }

    /// Returns whether any model has left. A group's last stays while another is being fetched, which may take its place.
    fn remove_members(&self, layout: &mut Layout, is_awaiting_any: bool) -> bool {
        let is_wanted = |model: &ModelId| self.desired.models.contains_key(model);
        let mut has_lost_members = false;
        for group in layout.groups.values_mut() {
            if is_awaiting_any && group.is_shared && !group.members.keys().any(is_wanted) {
                continue;
            }
            has_lost_members |= !group.members.keys().all(is_wanted);
            group.members.retain(|model, _| is_wanted(model));
        }
        has_lost_members
    }

    /// Returns the groups that have the endpoint's count, and not one of their own.
    fn set_replicas(&self, layout: &mut Layout) -> BTreeSet<GroupId> {
        let shared = self.desired.shared_resources().replicas;
        let mut affected = BTreeSet::new();
        for (id, group) in &mut layout.groups {
            let mut models = group
                .members
                .keys()
                .filter_map(|model| self.desired.models.get(model));
            if !models.any(|model| self.desired.options_of(model).has_own_replicas) {
                group.replicas = shared.unwrap_or(Replicas::from(1));
                affected.insert(*id);
            }
        }
        affected
    }

    /// On a plain machine, an agent that runs knows only the GPUs that it was told of when it started.
    fn offer_within_reach(
        &self,
        layout: &mut Layout,
        situation: &Situation,
        terms: &PoolTerms,
    ) -> Offer {
        let (Some(devices), Some(pool)) = (&terms.devices, layout.pools.get_mut(&self.pool)) else {
            return terms.offer.clone();
        };
        if !situation.plan.planner.jobs().any(|job| job.is_kept()) {
            let unknown: Vec<_> = devices
                .iter()
                .filter(|device| !pool.gpu_ids.contains(&device.id))
                .collect();
            pool.gpu_ids
                .extend(unknown.into_iter().map(|device| device.id.clone()));
        }
        Offer {
            node_gpus: Some(pool.gpu_ids.len() as u32),
            ..terms.offer.clone()
        }
    }

    async fn try_out_new_jobs(
        &self,
        before: &Plan,
        after: &Plan,
        changes: &ChangeSet,
    ) -> Result<()> {
        let mut chains = Vec::new();
        for (id, template) in &after.layout.chains {
            let is_new_size = before
                .layout
                .chains
                .get(id)
                .is_none_or(|earlier| earlier.resized_at != template.resized_at);
            if is_new_size || changes.touches("time") {
                chains.push(*id);
            }
        }
        let now = after.planner.clock().now();
        let terms = chains
            .first()
            .and_then(|chain| after.planner.terms_for(*chain, now).ok());
        let walltime = terms.map_or(after.planner.policy().walltime, |terms| terms.walltime);
        self.try_out(after, chains, walltime).await?;
        Ok(())
    }
}

/// The plan as it would be, if the planner would take the amendment.
fn amended(plan: &Plan, layout: &Layout, amendment: &Amendment) -> Result<Plan> {
    let mut plan = Plan {
        layout: layout.clone(),
        ..plan.clone()
    };
    plan.planner.amend(amendment.clone(), Reading::now())?;
    Ok(plan)
}

fn check_allocation_lasts(plan: &Plan, offer: &Offer) -> Result<()> {
    let (Some(end), Some(left)) = (plan.planner.ends_by(), offer.longest_time) else {
        return Ok(());
    };
    let wanted = end
        .duration_since(plan.planner.clock().now())
        .unsigned_abs();
    if offer.is_in_allocation && plan.planner.policy().renews && wanted > left {
        return Err(Error::new(format!(
            "the allocation that it runs in has only {} left",
            Span(left)
        ))
        .with_hint("ask for less; or serve with a job of its own, which can be renewed"));
    }
    Ok(())
}
