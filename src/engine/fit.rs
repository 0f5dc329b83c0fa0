//! Choosing GPUs, context and slots so that a model fits, and fills, the memory that it gets.

use super::Engine;
use crate::error::{Error, Result};
use crate::store::{Estimate, Shape};
use crate::text::counted;
use crate::types::units::{MIB, Size};

/// What the driver and one engine's runtime take on each GPU.
pub(crate) const RUNTIME: u64 = 768 * MIB;
const USUAL_CONTEXT: u32 = 8192;
const LARGEST_DEFAULT_CONTEXT: u32 = 32_768;
/// Where memory is unknown, or is the system's.
const USUAL_SLOTS: u32 = 4;
/// One model stays within one node.
const MOST_GPUS: u32 = 8;

/// A model on an engine, and what the user, or else the catalogue, has fixed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizing<'a> {
    pub name: &'a str,
    pub engine: Engine,
    pub shape: &'a Shape,
    pub context: Option<u32>,
    pub parallel: Option<u32>,
    pub advised_context: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fit {
    pub context: u32,
    pub parallel: u32,
    pub estimate: Estimate,
}

/// The memory that engines can use on `gpus` GPUs of `memory` bytes each.
pub(crate) fn usable(memory: u64, gpus: u32) -> u64 {
    (memory / 20 * 19)
        .saturating_sub(RUNTIME)
        .saturating_mul(gpus.into())
}

impl Sizing<'_> {
    fn least_context(&self) -> u32 {
        let wanted = self
            .context
            .or(self.advised_context)
            .unwrap_or(USUAL_CONTEXT);
        // Engines cap the context at what the model was trained for.
        wanted.min(self.shape.trained_context.unwrap_or(u32::MAX))
    }

    fn needs(&self, context: u32, parallel: u32) -> Estimate {
        self.engine.needs(self.shape, context, parallel)
    }

    /// The least that the model can be served in.
    pub fn least(&self) -> Estimate {
        self.needs(self.least_context(), self.parallel.unwrap_or(1))
    }

    /// As many slots, and then as much context, as fit in `room` bytes; or modest ones if the room is unknown.
    pub fn fill(&self, room: Option<u64>) -> Fit {
        let fits = |context, parallel| {
            room.is_some_and(|room| self.needs(context, parallel).total() <= room)
        };
        let mut context = self.least_context();
        let most = room.map(|_| {
            (1..=self.engine.most_slots())
                .rfind(|slots| fits(context, *slots))
                .unwrap_or(1)
        });
        let parallel = self.parallel.or(most).unwrap_or(USUAL_SLOTS);
        let longest = self
            .shape
            .trained_context
            .unwrap_or(0)
            .min(LARGEST_DEFAULT_CONTEXT);
        while self.context.is_none()
            && !self.shape.embeds
            && context <= longest / 2
            && fits(context * 2, parallel)
        {
            context *= 2;
        }
        Fit {
            context,
            parallel,
            estimate: self.needs(context, parallel),
        }
    }
}

/// The fewest GPUs of `memory` bytes that hold these models together, or the number `asked` for if that does.
pub(crate) fn gpus_for(
    models: &[Sizing],
    asked: Option<u32>,
    memory: u64,
    on_node: Option<u32>,
) -> Result<u32> {
    let fits = |gpus, context: Option<u32>, parallel: Option<u32>| {
        let needs = |model: &Sizing| {
            Sizing {
                context: context.or(model.context),
                parallel: parallel.or(model.parallel),
                ..*model
            }
            .least()
            .total()
        };
        models.iter().map(needs).fold(0, u64::saturating_add) <= usable(memory, gpus)
    };
    let most = on_node.filter(|gpus| *gpus > 0).unwrap_or(MOST_GPUS);
    let enough = (1..=most).find(|gpus| fits(*gpus, None, None));
    let gpus = asked.or(enough).unwrap_or(most);
    if fits(gpus, None, None) {
        return Ok(gpus);
    }

    let slots = (1..256).rfind(|slots| fits(gpus, None, Some(*slots)));
    let context = (9..20)
        .rev()
        .map(|power| 1 << power)
        .find(|tokens| fits(gpus, Some(*tokens), None));
    let mut remedies = String::new();
    for (flag, value) in [("gpus", enough), ("parallel", slots), ("context", context)] {
        remedies.extend(value.map(|value| format!("--{flag} {value}, or ")));
    }
    let sums: String = models
        .iter()
        .map(|model| format!("{} needs {}\n", model.name, model.least()))
        .collect();
    let subject = if models.len() == 1 {
        "the model does"
    } else {
        "the models do"
    };
    Err(Error::new(format!(
        "{subject} not fit in {} of {}",
        counted(gpus, "GPU"),
        Size(memory).rounded()
    ))
    .because(format!(
        "{sums}and {} is usable",
        Size(usable(memory, gpus)).rounded()
    ))
    .with_hint(format!(
        "try {remedies}a smaller quantisation, or --allow-cpu"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::shape_for_tests;
    use crate::types::units::GIB;

    fn llama(dimensions: [u32; 4], weights: u64) -> Shape {
        let mut shape = shape_for_tests(
            "llama",
            dimensions,
            &[("context_length", 131_072), ("vocab_size", 128_256)],
        );
        shape.weights = weights * GIB;
        shape
    }

    fn sizing(shape: &Shape) -> Sizing<'_> {
        Sizing {
            name: "m",
            engine: Engine::usual()[0],
            shape,
            context: None,
            parallel: None,
            advised_context: None,
        }
    }

    #[test]
    fn a_small_model_fills_a_gpu_with_slots_and_then_context() {
        let fit = sizing(&llama([32, 4096, 32, 8], 5)).fill(Some(usable(48 * GIB, 1)));
        assert_eq!((fit.parallel, fit.context), (16, 16_384));
    }

    #[test]
    fn models_get_the_fewest_gpus_that_hold_them_together() {
        let large = llama([80, 8192, 64, 8], 40);
        let small = llama([32, 4096, 32, 8], 5);
        let models = [sizing(&large), sizing(&small)];
        assert_eq!(gpus_for(&models[..1], None, 24 * GIB, None), Ok(2));
        assert_eq!(gpus_for(&models, None, 24 * GIB, None), Ok(3));
        assert_eq!(gpus_for(&models, None, 80 * GIB, None), Ok(1));
    }

    #[test]
    fn a_refusal_says_what_would_fit() {
        let shape = llama([80, 8192, 64, 8], 40);
        let model = Sizing {
            context: Some(65_536),
            ..sizing(&shape)
        };
        let error = gpus_for(&[model], Some(1), 48 * GIB, None).unwrap_err();
        assert_eq!(
            error.hint(),
            Some("try --gpus 2, or --context 8192, or a smaller quantisation, or --allow-cpu")
        );
    }
}
