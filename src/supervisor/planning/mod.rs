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
//! [`revision`] takes the same steps for an endpoint that runs.

mod pool;
mod provide;
mod resolve;
mod revision;
mod room;
mod size;
mod spread;
mod try_out;

use std::collections::{BTreeMap, BTreeSet};

pub(super) use self::resolve::Candidate;
pub(super) use self::revision::{Revision, Situation};
use super::connections::Connections;
use super::layout::{self, Layout, Standing};
use super::planner::{ChainSpec, Planner};
use super::record::{Plan, Secrets};
use super::store;
use crate::config::{DesiredState, Home, PoolSpec};
use crate::error::{Context, Error, Result};
use crate::gateway::queue::Traffic;
use crate::os::clock::Reading;
use crate::provision::Provisioner;
use crate::scheduler::{Connection, Offer};
use crate::store::{Progress, Reporter};
use crate::transport::Prompter;
use crate::types::options::TargetOptions;
use crate::types::status::{Event, EventSink};
use crate::types::{ChainId, Identity, PoolId};

pub(super) struct Planning<'a> {
    home: &'a Home,
    desired: &'a DesiredState,
    pool: PoolId,
    pool_spec: &'a PoolSpec,
    site: TargetOptions,
    connection: &'a Connection,
    /// The agent's.
    identity: &'a Identity,
    tell: EventSink<'a>,
    /// Download, install and remember nothing.
    is_dry_run: bool,
}

impl<'a> Planning<'a> {
    /// Plans for the endpoint's first pool.
    pub fn new(
        home: &'a Home,
        desired: &'a DesiredState,
        connections: &'a Connections,
        identity: &'a Identity,
        tell: EventSink<'a>,
    ) -> Result<Self> {
        let (&pool, pool_spec) = desired
            .pools
            .first_key_value()
            .context("the endpoint has no target")?;
        let site = TargetOptions::from_options(&pool_spec.options);
        let connection = connections.to(pool)?;
        Ok(Self {
            home,
            desired,
            pool,
            pool_spec,
            site,
            connection,
            identity,
            tell,
            is_dry_run: false,
        })
    }

    fn note(&self, note: impl Into<String>) {
        (self.tell)(Event::Note(note.into()));
    }

    fn warn(&self, warning: impl Into<String>) {
        (self.tell)(Event::Warning(warning.into()));
    }

    pub async fn first_plan(&self) -> Result<Plan> {
        let report = |progress: Progress| (self.tell)(progress.into());
        let mut store = self.open_store(&report).await?;
        let mut candidates = self
            .resolve(self.desired.models.keys().copied(), store.as_mut())
            .await?;
        let machine = store.as_ref().map(|store| &store.target.site);
        let terms = self.terms(None, machine).await?;
        let policy = self.policy(&terms.offer)?;

        self.find_engines(&mut candidates, &terms, store.as_mut())
            .await?;
        let mut layout = Layout::new(layout::new_stem(&self.desired.name)?);
        layout
            .pools
            .insert(self.pool, self.new_pool(&terms, store.as_ref()));
        self.add_groups(&mut layout, &candidates.iter().collect::<Vec<_>>(), &terms)?;
        layout::arrange(&mut layout, self.pool, &terms.offer, &Standing::default())?;

        let planner = Planner::new(policy, chain_specs(&layout, &terms.offer));
        let mut plan = Plan {
            layout,
            planner,
            logged: BTreeMap::new(),
        };
        self.try_out_first_jobs(&plan).await?;
        if !self.is_dry_run
            && let Some(store) = &mut store
        {
            store::remember(self.home, &self.pool_spec.target, store)?;
            for candidate in &mut candidates {
                provide::provide(candidate, store).await?;
            }
            provide::note_engines(&mut plan.layout, &candidates);
        }
        self.warn_of_busy_gpus(&plan.layout, &BTreeSet::new(), &terms);
        Ok(plan)
    }

    /// Gets a model that was added, and its engine, onto the target.
    pub async fn fetch(&self, mut candidate: Candidate) -> Result<Candidate> {
        let report = |progress: Progress| (self.tell)(progress.into());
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
        let machine = &store.target.site;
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

/// What the planner needs to know of each chain.
fn chain_specs(layout: &Layout, offer: &Offer) -> BTreeMap<ChainId, ChainSpec> {
    let mut specs = BTreeMap::new();
    for (id, template) in &layout.chains {
        let asked = template.resources.gpus.count;
        let on_each_node = if offer.whole_node {
            offer.node_gpus.unwrap_or(0).max(asked)
        } else {
            asked
        };
        let spec = ChainSpec {
            pool: template.pool,
            resources: template.resources.clone(),
            gpus: on_each_node.saturating_mul(template.resources.nodes),
            models: template.models(),
            is_on_demand: template.is_on_demand,
            is_elastic: layout
                .pools
                .get(&template.pool)
                .is_some_and(|pool| pool.features.is_elastic),
            generation: template.generation,
            resized_at: template.resized_at,
        };
        specs.insert(*id, spec);
    }
    specs
}

/// What would be submitted. The reasons for each choice go to `tell`.
pub(crate) async fn dry_run(
    home: &Home,
    desired: &DesiredState,
    prompter: &Prompter,
    tell: EventSink<'_>,
) -> Result<String> {
    let mut connections = Connections::default();
    let describe = async {
        connections.open(&desired.pools, prompter).await?;
        let identity = Secrets::generate()?.link.agent;
        let planning = Planning {
            is_dry_run: true,
            ..Planning::new(home, desired, &connections, &identity, tell)?
        };
        let mut plan = planning.first_plan().await?;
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
