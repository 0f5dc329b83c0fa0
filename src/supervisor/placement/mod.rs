//! From a desired state to a plan. Whatever can be known before queueing is checked here, and whatever is slow, such as
//! a download, is done here, before any GPU is charged.
//!
//! | Step | Gives |
//! |---|---|
//! | [`resolve`] | Each model's size, and the engines that could load it |
//! | [`pool`] | The terms on which the target runs jobs with such needs, and the GPU that they can expect |
//! | [`provide`], first | The engine that each model has on the target, or would get |
//! | [`size`], [`spread`], [`room`] | The groups that the models form or join |
//! | [`try_out`] | The scheduler's word that it would take those jobs |
//! | [`provide`], last | The engines and the weights, on the target |
//!
//! An endpoint with several targets takes each step for each. [`revision`] takes the same steps for an endpoint that runs.

mod arrange;
mod pool;
mod provide;
mod resolve;
mod revision;
mod room;
mod size;
mod spread;
#[cfg(test)]
mod tests;
mod try_out;
mod workload;

use std::collections::{BTreeMap, BTreeSet};

use self::arrange::{ChainHealth, arrange};
use self::pool::PoolTerms;
pub(super) use self::resolve::Candidate;
pub(super) use self::revision::{Revision, Situation};
use super::plan::Plan;
use super::planner::{ChainSpec, Planner, Policy};
use crate::config::{DesiredState, Home, Model, ModelOptions, PoolSpec, Supervision};
use crate::error::{Context, Error, Result};
use crate::gateway::queue::Traffic;
use crate::os::clock::Reading;
use crate::provision::Provisioner;
use crate::registry::layout::{self, JobTemplate, Layout};
use crate::registry::{Connections, Secrets, store};
use crate::scheduler::{Connection, KnownSite, Offer};
use crate::store::{Progress, Reporter};
use crate::transport::Prompter;
use crate::types::options::TargetOptions;
use crate::types::status::{Event, EventSink};
use crate::types::{ChainId, Identity, PoolId};

pub(super) struct Placer<'a> {
    home: &'a Home,
    desired: &'a DesiredState,
    pool: PoolId,
    pool_spec: &'a PoolSpec,
    site: TargetOptions,
    /// Set if the target is one of which more is known than it says.
    known_site: Option<KnownSite>,
    connections: &'a Connections,
    connection: &'a Connection,
    /// The agent's.
    identity: &'a Identity,
    emit: EventSink<'a>,
    /// Download, install and remember nothing.
    is_dry_run: bool,
}

/// A pool whose jobs have been laid out, and which has yet to get their files.
struct PoolDraft<'r> {
    store: Option<Provisioner<'r>>,
    candidates: Vec<Candidate>,
    terms: PoolTerms,
}

impl<'a> Placer<'a> {
    /// Plans for the endpoint's first pool.
    pub async fn new(
        home: &'a Home,
        desired: &'a DesiredState,
        connections: &'a Connections,
        identity: &'a Identity,
        emit: EventSink<'a>,
    ) -> Result<Self> {
        let (&pool, pool_spec) = desired
            .pools
            .first_key_value()
            .context("the endpoint has no target")?;
        let placer = Self {
            home,
            desired,
            pool,
            pool_spec,
            site: TargetOptions::default(),
            known_site: None,
            connections,
            connection: connections.reach(pool).await?,
            identity,
            emit,
            is_dry_run: false,
        };
        placer.for_pool(pool, pool_spec).await
    }

    async fn for_pool(&self, pool: PoolId, pool_spec: &'a PoolSpec) -> Result<Self> {
        let connection = self.connections.reach(pool).await?;
        // A scheduler that does not answer now will be missed as soon as it is needed.
        let known_site = match connection.scheduler.known_site().await {
            Err(error) if error.is_usage() => return Err(error),
            known_site => known_site.unwrap_or_default(),
        };
        let own = &pool_spec.options.common;
        Ok(Self {
            pool,
            pool_spec,
            site: known_site
                .as_ref()
                .map_or(own.clone(), |known| known.under(own)),
            known_site,
            connection,
            ..*self
        })
    }

    async fn for_each_pool(&self) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (pool, pool_spec) in &self.desired.pools {
            all.push(self.for_pool(*pool, pool_spec).await?);
        }
        Ok(all)
    }

    /// Says which of several targets an error is about.
    fn on_this_target<T>(&self, outcome: Result<T>) -> Result<T> {
        if self.desired.pools.len() == 1 {
            return outcome;
        }
        outcome.context(format!("cannot use {}", self.pool_spec.target))
    }

    fn options_of(&self, model: &Model) -> &'a ModelOptions {
        self.desired.options_in(self.pool, model)
    }

    fn note(&self, note: impl Into<String>) {
        (self.emit)(Event::Note(note.into()));
    }

    fn warn(&self, warning: impl Into<String>) {
        (self.emit)(Event::Warning(warning.into()));
    }

    pub async fn first_plan(&self) -> Result<Plan> {
        let report = |progress: Progress| (self.emit)(progress.into());
        let mut layout = Layout::new(layout::new_stem(&self.desired.name)?);
        layout.turn = self.desired.turn;
        let mut drafts = Vec::new();
        let mut policies = Vec::new();
        let mut chains = BTreeMap::new();
        for placer in self.for_each_pool().await? {
            if self.desired.pools.len() > 1 {
                self.note(format!("on {}:", placer.pool_spec.target));
            }
            let (draft, policy) =
                placer.on_this_target(placer.draft(&mut layout, &report).await)?;
            policies.push(policy);
            chains.extend(placer.chain_specs(&layout, &draft.terms.offer));
            drafts.push((placer, draft));
        }
        let policy = policies
            .into_iter()
            .reduce(Policy::for_both)
            .unwrap_or_default();
        let mut plan = Plan {
            layout,
            planner: Planner::new(policy, chains),
            logged: BTreeMap::new(),
        };
        for (placer, _) in &mut drafts {
            placer.on_this_target(placer.try_out_first_jobs(&plan).await)?;
        }
        for (placer, draft) in &mut drafts {
            placer.on_this_target(placer.provide_all(draft, &mut plan.layout).await)?;
        }
        Ok(plan)
    }

    async fn draft<'r>(
        &self,
        layout: &mut Layout,
        report: Reporter<'r>,
    ) -> Result<(PoolDraft<'r>, Policy)> {
        self.note_known_site();
        let mut store = self.open_store(report).await?;
        let mut candidates = self
            .resolve(self.desired.models.keys().copied(), store.as_mut())
            .await?;
        let offer = self.first_offer(&candidates).await?;
        let terms = self.terms(offer, store.as_ref().map(|store| &store.target.host))?;
        let policy = self.policy(&terms.offer)?;
        self.find_engines(&mut candidates, &terms, store.as_mut())
            .await?;
        layout
            .pools
            .insert(self.pool, self.new_pool(&terms, store.as_ref()));
        self.add_groups(layout, &candidates.iter().collect::<Vec<_>>(), &terms)?;
        arrange(layout, self.pool, &terms.offer, &ChainHealth::default())?;
        Ok((
            PoolDraft {
                store,
                candidates,
                terms,
            },
            policy,
        ))
    }

    async fn provide_all(&self, draft: &mut PoolDraft<'_>, layout: &mut Layout) -> Result<()> {
        if let Some(store) = &mut draft.store {
            self.warn_of_filling_home(&draft.candidates, store);
            if !self.is_dry_run {
                store::remember(self.home, &self.pool_spec.target, store)?;
                for candidate in &mut draft.candidates {
                    provide::provide(candidate, store).await?;
                }
                provide::note_engines(layout, self.pool, &draft.candidates);
            }
        }
        self.check_gpus_are_free(layout, &BTreeSet::new(), &draft.terms)
    }

    fn note_known_site(&self) {
        let Some(site) = &self.known_site else { return };
        let doubt = if site.was_run {
            ""
        } else {
            "; llmjob has not been run there"
        };
        self.note(format!(
            "this looks like {} ({}{doubt})",
            site.name, site.source
        ));
        for rule in &site.rules {
            self.note(format!("at {}, {rule}", site.name));
        }
        if site.forbids_lasting_processes && self.desired.supervision != Supervision::Attended {
            self.warn(format!(
                "{} does not allow lasting processes on its login nodes, and --unattended leaves one: ask its support first, or leave the flag out",
                site.name
            ));
        }
    }

    /// What the planner needs to know of each of the pool's chains.
    fn chain_specs(&self, layout: &Layout, offer: &Offer) -> BTreeMap<ChainId, ChainSpec> {
        let spec = |template: &JobTemplate| {
            let asked = template.resources.gpus.count;
            let on_each_node = if offer.whole_node {
                offer.node_gpus.unwrap_or(0).max(asked)
            } else {
                asked
            };
            ChainSpec {
                pool: template.pool,
                resources: template.resources.clone(),
                gpus: on_each_node.saturating_mul(template.resources.nodes),
                models: template.models(),
                is_on_demand: template.is_on_demand,
                is_elastic: self.connection.features.is_elastic,
                generation: template.generation,
                resized_at: template.resized_at,
            }
        };
        layout
            .chains_in(self.pool)
            .map(|(id, template)| (*id, spec(template)))
            .collect()
    }

    /// Gets a model that was added, and its engine, onto the target.
    pub async fn fetch(&self, mut candidate: Candidate) -> Result<Candidate> {
        let report = |progress: Progress| (self.emit)(progress.into());
        if let Some(mut store) = self.open_store(&report).await? {
            provide::provide(&mut candidate, &mut store).await?;
        }
        Ok(candidate)
    }

    /// `None` if only a job can reach it.
    async fn open_store<'r>(&self, report: Reporter<'r>) -> Result<Option<Provisioner<'r>>> {
        let features = &self.connection.features;
        if !features.store.is_direct() {
            return Ok(None);
        }
        let store = store::open(self.home, self.pool_spec, self.connection, report).await?;
        let machine = &store.target.host;
        if !features.is_scheduled && machine.login_node && !self.site.force {
            let cluster = self.pool_spec.target.as_login_node();
            return Err(Error::new(format!(
                "{} is a login node, which is no place for an engine",
                machine.hostname
            ))
            .with_hint(format!(
                "use --on {cluster} to get a job; or add --force if it is not one"
            )));
        }
        Ok(Some(store))
    }
}

/// What would be submitted. The reasons for each choice go to `emit`.
pub(crate) async fn dry_run(
    home: &Home,
    desired: &DesiredState,
    prompter: &Prompter,
    emit: EventSink<'_>,
) -> Result<String> {
    let mut connections = Connections::default();
    let describe = async {
        connections.open(&desired.pools, prompter).await?;
        let identity = Secrets::generate()?.link.agent;
        let placer = Placer {
            is_dry_run: true,
            ..Placer::new(home, desired, &connections, &identity, emit).await?
        };
        let mut plan = placer.first_plan().await?;
        plan.planner.plan(&Traffic::default(), Reading::now());
        let mut text = String::new();
        for job in plan.planner.jobs() {
            if let Some(submission) = plan.submission(desired, &identity, job) {
                text += &connections.to(job.pool)?.scheduler.describe(&submission);
            }
        }
        Ok(text)
    };
    let described = describe.await;
    connections.close().await;
    described
}
