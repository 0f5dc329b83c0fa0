//! Models that take several nodes: how each is divided, and the command for one that no single node holds.

use super::Placer;
use super::pool::PoolTerms;
use super::resolve::Candidate;
use crate::engine::fit::{self, Sizing};
use crate::engine::{Engine, Split};
use crate::error::{Error, Result};
use crate::text::counted;
use crate::types::units::Size;

impl Placer<'_> {
    pub(super) fn check_target_has_nodes(&self, nodes: u32, terms: &PoolTerms) -> Result<()> {
        match &terms.offer.node_limit {
            Some(limit) if nodes > limit.count => {
                Err(Error::new(format!("--nodes {nodes} cannot be had"))
                    .because(&limit.reason)
                    .with_hint(limit.hint))
            }
            _ => Ok(()),
        }
    }

    /// `None` for a model on one node. Refuses one that its engine cannot divide so.
    pub(super) fn describe_split(
        &self,
        candidate: &Candidate,
        gpus: u32,
    ) -> Result<Option<String>> {
        let Some(Sizing {
            name,
            engine,
            version,
            shape,
            nodes: nodes @ 2..,
            ..
        }) = candidate.sizing()
        else {
            return Ok(None);
        };
        let Split { tensor, pipeline } = engine
            .split(shape, version, nodes, gpus)
            .map_err(|error| error.during(format!("cannot serve {name} on {nodes} nodes")))?;
        Ok(Some(format!(
            "{name}: {} of weights on {nodes} nodes with {} each, as tensor parallel {tensor} x pipeline parallel {pipeline}",
            Size(shape.weights).rounded(),
            counted(gpus, "GPU"),
        )))
    }

    /// Gives the refusal of models that do not fit the command that would serve them on more nodes, if there is one.
    pub(super) fn suggest_nodes(
        &self,
        refusal: Error,
        set: &[&Candidate],
        memory: u64,
        terms: &PoolTerms,
    ) -> Error {
        let sizings: Vec<_> = set.iter().filter_map(|one| one.sizing()).collect();
        let Some((nodes, gpus)) = fit::nodes_for(&sizings, memory, terms.offer.node_gpus) else {
            return refusal;
        };
        if self.check_target_has_nodes(nodes, terms).is_err() {
            return refusal;
        }
        let engine = Engine::FOR_SEVERAL_NODES;
        let otherwise = refusal.hint().unwrap_or_default().to_owned();
        let mut outlines = set.iter().filter_map(|one| one.outline.as_ref());
        if outlines.any(|outline| engine.refusal(outline, None).is_some()) {
            return refusal.with_hint(format!(
                "{otherwise}; or name its safetensors, which {} can serve on several --nodes",
                engine.title()
            ));
        }
        let mut each = set[0].options.resources.gpus.clone().unwrap_or_default();
        each.count = gpus;
        let options = [
            ("nodes", &*nodes.to_string()),
            ("gpus", &each.to_string()),
            ("trust-network", ""),
        ];
        let command = self.desired.command_line.with(&options);
        refusal.with_hint(format!(
            "{nodes} nodes would hold it, if you trust the cluster's network: `{command}`; or {otherwise}"
        ))
    }
}
