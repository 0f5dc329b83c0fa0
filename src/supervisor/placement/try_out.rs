//! Asking the scheduler whether it would take a layout's jobs, before anything slow is done for them.

use std::time::Duration;

use jiff::Timestamp;

use super::Placer;
use crate::error::{Error, Kind, Result};
use crate::supervisor::plan::Plan;
use crate::supervisor::submission::JobRequest;
use crate::text::{self, counted};
use crate::types::units::Span;
use crate::types::{ChainId, JobId};

/// No real job has it, so its name is free.
const TRIAL_JOB: JobId = JobId(0);

impl Placer<'_> {
    pub(super) async fn try_out_first_jobs(&self, plan: &Plan) -> Result<()> {
        let Some((&first, template)) = plan.layout.chains_in(self.pool).next() else {
            return Ok(());
        };
        let Ok(terms) = plan.planner.terms_for(first, Timestamp::now()) else {
            let error = Error::usage("the --budget does not cover even the shortest job");
            return Err(error.with_hint("raise it, or ask for fewer GPUs"));
        };
        if let Some(walltime) = terms.walltime.filter(|_| terms.cut_by_budget) {
            self.note(format!(
                "the budget allows a walltime of {}",
                Span(walltime)
            ));
        }
        let start = self
            .try_out(plan, plan.layout.chains.keys().copied(), terms.walltime)
            .await?;
        if !self.is_dry_run {
            return Ok(());
        }
        let resources = &template.resources;
        let mut asked = Vec::new();
        asked.extend(resources.cpus.map(|cpus| counted(cpus, "CPU")));
        asked.extend(
            resources
                .mem
                .map(|mem| format!("{} of memory", mem.rounded())),
        );
        let gpus = counted(resources.gpus.count, "GPU");
        let on_each = match resources.nodes {
            1 => String::new(),
            nodes => format!(", on each of {nodes} nodes"),
        };
        self.note(format!(
            "the first job takes {gpus}, with {}{on_each} (--gpus, --cpus, --mem)",
            asked.join(" and ")
        ));
        if let Some(pool) = plan.layout.pools.get(&self.pool) {
            self.note(format!("the store is {} (--store)", pool.store));
        }
        if let Some(start) = start {
            self.note(format!("it would start at about {}", text::clock(start)));
        }
        Ok(())
    }

    /// Of those that are in this pool, tries one chain for each set of models. Returns when the first would start, if that is told.
    pub(super) async fn try_out(
        &self,
        plan: &Plan,
        chains: impl IntoIterator<Item = ChainId>,
        walltime: Option<Duration>,
    ) -> Result<Option<Timestamp>> {
        let mut tried = Vec::new();
        let mut first_start = None;
        for chain in chains {
            let Some(template) = plan
                .layout
                .chains
                .get(&chain)
                .filter(|template| template.pool == self.pool)
            else {
                continue;
            };
            if tried.contains(&template.groups()) {
                continue;
            }
            tried.push(template.groups());
            let request = JobRequest {
                id: TRIAL_JOB,
                chain,
                resources: template.resources.clone(),
                walltime,
                time_min: plan.time_min(self.desired),
                queue_timeout: plan.planner.policy().queue_timeout,
            };
            let Some(submission) = plan.layout.submission(self.desired, self.identity, request)
            else {
                continue;
            };
            match self.connection.scheduler.try_out(&submission).await {
                Err(error) if error.kind() == Kind::OutOfService => {
                    self.warn(format!(
                        "{error}; it will wait if the nodes are drained or down"
                    ));
                }
                start => first_start = first_start.or(start?),
            }
        }
        Ok(first_start)
    }
}
