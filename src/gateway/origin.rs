//! Telling a batch which model, weights and engine gave an answer.

use std::sync::Arc;

use super::ServedModel;
use super::queue::Replica;
use crate::batch::Origin;
use crate::types::Sampling;

/// The models may change while a batch runs, so each answer says which it came from. `asked` may be an adapter's name.
pub(super) fn add_to(
    response: &mut axum::response::Response,
    model: &ServedModel,
    asked: Option<&str>,
) {
    let name = model.own_name(asked);
    let adapter = model.adapters.iter().find(|adapter| adapter.name == name);
    let mut origin = Origin {
        source: Some(
            adapter
                .map_or(&model.source, |adapter| &adapter.source)
                .clone(),
        ),
        ..Origin::default()
    };
    if let Some(replica) = response.extensions().get::<Arc<Replica>>() {
        let serving = &replica.serving;
        origin = Origin {
            revision: serving.revision.clone(),
            file: serving.file.clone(),
            digest: serving.digest.clone(),
            stamp: serving.stamp.clone(),
            adapter_stamp: serving.adapter_stamps.get(name).cloned(),
            engine: Some(serving.engine.clone()),
            engine_version: serving.version.clone(),
            gpu: replica.gpu.clone(),
            context: serving.context,
            default_sampling: serving
                .abilities
                .map(|abilities| abilities.sampling.or(Sampling::OPENAI)),
            ..origin
        };
    }
    origin.add_to(response.headers_mut());
}
