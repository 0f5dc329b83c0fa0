//! Choosing GPUs, context and slots so that a model fits, and fills, the memory that it gets.

use serde::{Deserialize, Serialize};

use super::{Concurrency, Engine, Version};
use crate::error::{Error, Result};
use crate::store::{Estimate, STEP, Shape};
use crate::text::counted;
use crate::types::units::{MIB, Size};

/// What the driver and one engine's runtime take on each GPU.
pub(crate) const RUNTIME: u64 = 768 * MIB;
const DEFAULT_CONTEXT: u32 = 8192;
/// An engine that runs out of memory is never given less, unless the user asks for less.
const SMALLEST_CONTEXT: u32 = 2048;
/// Spare memory goes to each of these in turn: first to that many shares of the cache, then to that many tokens in each.
const STAGES: [(u32, u32); 3] = [(16, 16_384), (64, 32_768), (u32::MAX, 32_768)];
/// A shared cache gets a slot for each this many tokens. Further requests do better to wait in the gateway's fair queue.
const SHORT_REQUEST: u32 = 2048;
/// A GPU reads a prompt faster in steps of this many tokens.
const LONG_STEP: u32 = 2048;
/// Each step attends over a shared cache with one mask, which must stay under the 4 GiB that Vulkan can address.
const MAX_SHARED_TOKENS: u32 = 500_000;
/// An engine that takes all of its GPUs' memory gets enough of them for this many requests of the least context.
const USEFUL_REQUESTS: u32 = 4;
/// Where memory is unknown, or is the system's.
const DEFAULT_SLOTS: u32 = 4;
const MODEST_CACHE_TOKENS: u32 = 65_536;
/// On a node of which nothing is known.
const MAX_GPUS: u32 = 8;
pub(crate) const MAX_NODES: u32 = 64;

/// A model on an engine, and what the user, or else the catalogue, has fixed. All memory is that of one of its nodes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizing<'a> {
    pub name: &'a str,
    pub engine: Engine,
    pub version: Option<Version>,
    pub shape: &'a Shape,
    pub nodes: u32,
    pub context: Option<u32>,
    pub parallel: Option<u32>,
    pub advised_context: Option<u32>,
    /// Spare memory goes to this first.
    pub preferred_context: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fit {
    /// The most tokens in one request.
    pub context: u32,
    /// Whether a [pooled](Concurrency::Pooled) engine may raise that to what its memory holds.
    pub may_grow: bool,
    /// `None` leaves it to such an engine.
    pub parallel: Option<u32>,
    pub shared: Option<SharedCache>,
    pub estimate: Estimate,
}

/// One cache for all of an engine's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SharedCache {
    pub tokens: u32,
    /// What is set aside for a request that puts no limit on its answer.
    pub share: u32,
    /// The tokens in a step.
    pub step: u32,
}

impl Fit {
    /// The `--context` and `--parallel` that would take as much memory.
    pub fn division(&self) -> (u32, Option<u32>) {
        match self.shared {
            Some(cache) => (cache.share, Some(cache.tokens / cache.share)),
            None => (self.context, self.parallel),
        }
    }

    /// `4 slots of 8192 tokens`, for an engine that works on `slots` requests at once.
    pub fn describe(&self, slots: u32) -> String {
        let Self {
            context, shared, ..
        } = *self;
        let needs_waiting =
            |cache: &SharedCache| u64::from(cache.tokens) < u64::from(context) * u64::from(slots);
        let slots = counted(slots, "slot");
        match shared.filter(needs_waiting) {
            Some(cache) => format!(
                "{slots} that share {} tokens, up to {context} each",
                cache.tokens
            ),
            None => format!("{slots} of {context} tokens"),
        }
    }
}

/// What to give up first, after an engine has run out of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    Slots,
    /// The engine has named the number of requests that would fit.
    SlotsAbove(u32),
    /// Fewer requests at once would not help.
    Context,
}

impl Shortage {
    /// As CUDA, ROCm, Vulkan, ggml and Ollama put it.
    pub fn in_words(line: &str) -> Option<Self> {
        const WORDS: [&str; 8] = [
            "out of memory",
            "outofmemory",
            "outofdevicememory",
            "failed to allocate",
            "unable to allocate",
            "cannot allocate memory",
            "bad_alloc",
            "requires more system memory",
        ];
        let line = line.to_ascii_lowercase();
        WORDS
            .iter()
            .any(|words| line.contains(words))
            .then_some(Self::Slots)
    }
}

/// The memory that engines can use on `gpus` GPUs of `memory` bytes each.
pub(crate) fn usable(memory: u64, gpus: u32) -> u64 {
    (memory / 20 * 19)
        .saturating_sub(RUNTIME)
        .saturating_mul(gpus.into())
}

impl Sizing<'_> {
    fn fixed_context(&self) -> Option<u32> {
        self.context.or(self.shape.own_context)
    }

    pub fn least_context(&self) -> u32 {
        let wanted = self
            .fixed_context()
            .or(self.advised_context)
            .unwrap_or(DEFAULT_CONTEXT);
        // Engines cap the context at what the model was trained for.
        wanted.min(self.shape.trained_context.unwrap_or(u32::MAX))
    }

    pub fn concurrency(&self) -> Concurrency {
        self.engine.concurrency(self.shape, self.version)
    }

    /// What the user has asked for, as far as the engine can give it.
    pub fn fixed_parallel(&self) -> Option<u32> {
        match self.concurrency() {
            Concurrency::Slots { limit, .. } => self.parallel.map(|asked| asked.min(limit)),
            Concurrency::Pooled => self.parallel,
        }
    }

    /// With a cache that holds `parallel` requests of `context` tokens.
    fn fit(&self, context: u32, parallel: Option<u32>, step: u32) -> Fit {
        let slots = match self.concurrency() {
            Concurrency::Slots {
                share_cache: true, ..
            } => {
                return self.shared_fit(context, parallel.unwrap_or(1), step);
            }
            Concurrency::Slots { .. } => parallel.unwrap_or(1),
            Concurrency::Pooled => 1,
        };
        let whole = self.engine.needs(self.shape, self.version, context, slots);
        Fit {
            context,
            may_grow: false,
            parallel,
            shared: None,
            estimate: self.shape.largest_stage(whole, self.nodes),
        }
    }

    /// One request may take all of the cache, unless the user has fixed the context.
    fn shared_fit(&self, share: u32, slots: u32, step: u32) -> Fit {
        let tokens = share.saturating_mul(slots);
        let longest = self
            .shape
            .trained_context
            .filter(|_| self.fixed_context().is_none());
        Fit {
            context: longest.map_or(share, |longest| longest.min(tokens)),
            may_grow: false,
            parallel: Some(slots),
            shared: Some(SharedCache {
                tokens,
                share,
                step,
            }),
            estimate: self.shape.needs_shared(tokens, slots, step),
        }
    }

    /// The least that the model can be served in.
    pub fn least(&self) -> Estimate {
        self.fit(self.least_context(), self.fixed_parallel(), STEP)
            .estimate
    }

    /// The least in which it is worth its GPUs. A pooled engine takes many requests, however small its cache is.
    fn useful(&self) -> u64 {
        let least = self.least();
        if self.concurrency() != Concurrency::Pooled || self.fixed_context().is_some() {
            return least.total();
        }
        let requests = self.parallel.unwrap_or(u32::MAX).clamp(1, USEFUL_REQUESTS);
        let cache = least.cache.saturating_mul(requests.into());
        Estimate { cache, ..least }.total()
    }

    /// The most slots that [`fill`](Self::fill) could give it, if those are for llmjob to choose.
    fn most_slots(&self) -> Option<u32> {
        match self.concurrency() {
            Concurrency::Slots { usual, .. } if self.parallel.is_none() => Some(usual),
            _ => None,
        }
    }

    /// Whether its context is for llmjob to choose.
    pub fn may_grow(&self) -> bool {
        self.fixed_context().is_none() && !self.shape.embeds
    }

    /// The preferred context, as far as the model has it and the user has fixed no other. Otherwise 0.
    fn context_goal(&self) -> u32 {
        let preferred = self.preferred_context.filter(|_| self.may_grow());
        preferred.min(self.shape.trained_context).unwrap_or(0)
    }

    /// As many slots and as much context as fit in `room` bytes; or modest ones if the room is unknown.
    pub fn fill(&self, room: Option<u64>) -> Fit {
        let mut fit = match room {
            Some(room) => self.fill_gpus(room),
            None => {
                let least = self.least_context();
                let context = self.context_goal().min(MODEST_CACHE_TOKENS).max(least);
                let slots = if context > least {
                    MODEST_CACHE_TOKENS / context
                } else {
                    DEFAULT_SLOTS
                };
                let modest = self
                    .most_slots()
                    .map(|most| most.min(slots).min(DEFAULT_SLOTS));
                self.fit(context, self.fixed_parallel().or(modest), STEP)
            }
        };
        fit.may_grow =
            self.concurrency() == Concurrency::Pooled && self.may_grow() && !self.shape.transcribes;
        fit
    }

    fn fill_gpus(&self, room: u64) -> Fit {
        let mut fit = self.largest_fit(room, STEP);
        let Some(cache) = fit.shared else { return fit };

        // Long steps are worth up to a quarter of the cache.
        let quick = self.largest_fit(room, LONG_STEP);
        let is_enough =
            |left: SharedCache| (cache.tokens / 4 * 3..=MAX_SHARED_TOKENS).contains(&left.tokens);
        if quick.estimate.total() <= room && quick.shared.is_some_and(is_enough) {
            fit = quick;
        }
        // A slot takes no memory, unless it has a state or a sliding window of its own.
        if let (Some(most), Some(cache), 0) =
            (self.most_slots(), fit.shared, self.shape.checkpoint())
        {
            fit.parallel = fit
                .parallel
                .max(Some(most.min(cache.tokens / SHORT_REQUEST)));
        }
        fit
    }

    fn largest_fit(&self, room: u64, step: u32) -> Fit {
        let fits = |context, parallel| {
            let fit = self.fit(context, parallel, step);
            fit.estimate.total() <= room
                && fit
                    .shared
                    .is_none_or(|cache| cache.tokens <= MAX_SHARED_TOKENS)
        };
        let mut context = self.least_context();
        let mut parallel = self.fixed_parallel();
        let goals = (context..=self.context_goal())
            .rev()
            .step_by(SHORT_REQUEST as usize);
        if let Some(longest) = goals
            .into_iter()
            .find(|goal| fits(*goal, parallel.or(Some(1))))
        {
            context = longest;
        }
        for (slots, tokens) in STAGES {
            if let Some(most) = self.most_slots() {
                parallel = (1..=slots.min(most))
                    .rfind(|slots| fits(context, Some(*slots)))
                    .or(Some(1));
            }
            let longest = tokens.min(self.shape.trained_context.unwrap_or(0));
            while self.may_grow() && context <= longest / 2 && fits(context * 2, parallel) {
                context *= 2;
            }
        }
        self.fit(context, parallel, step)
    }

    /// The bytes of the node's memory that it takes. On GPUs the slots are settled again on the node, and may be more.
    pub fn host_memory(&self, fit: Fit, gpus: u32) -> u64 {
        let slots = self
            .most_slots()
            .filter(|_| gpus > 0)
            .or(fit.parallel)
            .unwrap_or(1);
        let of_model = if gpus == 0 {
            fit.estimate.total()
        } else {
            // The mask of a shared cache is made there, in 32 bits.
            let mask = fit.shared.map_or(0, |cache| {
                4 * u64::from(cache.tokens) * u64::from(cache.step)
            });
            fit.estimate.weights.saturating_add(mask)
        };
        of_model.saturating_add(self.engine.host_memory(self.shape, slots, gpus))
    }

    /// The next to try after `fit`, with `running` requests at once, ran out of memory. What is fixed stays.
    pub fn shrink(&self, fit: Fit, running: u32, shortage: Shortage) -> Option<Fit> {
        let (context, parallel) = fit.division();
        let running = parallel.unwrap_or(running);
        let fewer = match shortage {
            Shortage::SlotsAbove(most) if most < running => most,
            Shortage::Slots | Shortage::SlotsAbove(_) => running / 2,
            Shortage::Context => 0,
        };
        if self.parallel.is_none() && fewer > 0 {
            return Some(Fit {
                may_grow: fit.may_grow,
                ..self.fit(context, Some(fewer), STEP)
            });
        }
        if self.fixed_context().is_none() && context > SMALLEST_CONTEXT {
            return Some(self.fit((context / 2).max(SMALLEST_CONTEXT), parallel, STEP));
        }
        let has_long_steps = fit.shared.is_some_and(|cache| cache.step > STEP);
        has_long_steps.then(|| self.fit(context, parallel, STEP))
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
    let most = on_node.filter(|gpus| *gpus > 0).unwrap_or(MAX_GPUS);
    let roomy = || (1..=most).filter(|gpus| fits(*gpus, None, None));
    let splits_evenly = |gpus: &u32| {
        models
            .iter()
            .all(|model| model.engine.splits_evenly(model.shape, *gpus))
    };
    let useful = models
        .iter()
        .map(Sizing::useful)
        .fold(0, u64::saturating_add);
    let enough = roomy()
        .filter(splits_evenly)
        .find(|gpus| useful <= usable(memory, *gpus))
        .or(roomy().find(splits_evenly))
        .or(roomy().next());
    let gpus = asked.or(enough).unwrap_or(most);
    if fits(gpus, None, None) {
        return Ok(gpus);
    }

    let slots = (1..=256).rfind(|slots| fits(gpus, None, Some(*slots)));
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
    let on_each = match models.first() {
        Some(Sizing {
            nodes: nodes @ 2.., ..
        }) => format!(" on each of {nodes} nodes"),
        _ => String::new(),
    };
    let subject = if models.len() == 1 {
        "the model does"
    } else {
        "the models do"
    };
    Err(Error::new(format!(
        "{subject} not fit in {} of {}{on_each}",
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

/// For models that no node holds as they are asked for: the fewest nodes that would, and the GPUs on each.
pub(crate) fn nodes_for(
    models: &[Sizing],
    memory: u64,
    on_node: Option<u32>,
) -> Option<(u32, u32)> {
    if gpus_for(models, None, memory, on_node).is_ok() {
        return None;
    }
    let engine = Engine::FOR_SEVERAL_NODES;
    (2..=MAX_NODES).find_map(|nodes| {
        let spread: Vec<_> = models
            .iter()
            .map(|model| Sizing {
                engine,
                nodes,
                ..*model
            })
            .collect();
        let can_span = |model: &Sizing| engine.split(model.shape, None, nodes, 1).is_ok();
        let gpus = gpus_for(&spread, None, memory, on_node).ok()?;
        spread.iter().all(can_span).then_some((nodes, gpus))
    })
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
            version: None,
            shape,
            nodes: 1,
            context: None,
            parallel: None,
            advised_context: None,
            preferred_context: None,
        }
    }

    #[test]
    fn a_preferred_context_comes_before_slots_and_takes_what_there_is() {
        // Each 8192 tokens take 1 GiB.
        let shape = llama([32, 4096, 32, 8], 5);
        for engine in ["llamacpp", "ollama"] {
            let model = Sizing {
                engine: engine.parse().unwrap(),
                preferred_context: Some(131_072),
                ..sizing(&shape)
            };
            let context = |room: u64| {
                let fit = model.fill(Some(room * GIB));
                assert!(fit.estimate.total() <= room * GIB);
                fit.division().0
            };
            assert_eq!(context(45), 131_072);
            assert!((40_000..82_000).contains(&context(15)), "{}", context(15));
            assert_eq!(model.fill(None).division(), (65_536, Some(1)));
            assert_eq!(
                Sizing {
                    context: Some(4096),
                    ..model
                }
                .fill(Some(45 * GIB))
                .context,
                4096
            );
        }
    }

    #[test]
    fn an_engine_with_a_cache_for_each_slot_gets_slots_and_then_context() {
        let shape = llama([32, 4096, 32, 8], 5);
        let model = Sizing {
            version: "6000".parse().ok(),
            ..sizing(&shape)
        };
        for (gibibytes, expected) in [
            (24, (16, 8192)),
            (48, (19, 16_384)),
            (80, (34, 16_384)),
            (141, (63, 16_384)),
        ] {
            let room = usable(gibibytes * GIB, 1);
            let fit = model.fill(Some(room));
            assert_eq!((fit.parallel.unwrap(), fit.context), expected);
            assert!((room / 10 * 9..=room).contains(&fit.estimate.total()));
        }
    }

    #[test]
    fn a_shared_cache_serves_many_short_requests_or_one_long_one_in_long_steps() {
        let shape = llama([32, 4096, 32, 8], 5);
        for (gibibytes, slots, context, division) in [
            (24, 60, 122_880, (8192, 15)),
            (48, 128, 131_072, (16_384, 18)),
            (80, 128, 131_072, (16_384, 30)),
        ] {
            let room = usable(gibibytes * GIB, 1);
            let fit = sizing(&shape).fill(Some(room));
            assert_eq!((fit.parallel, fit.context), (Some(slots), context));
            assert_eq!(fit.division(), (division.0, Some(division.1)));
            assert_eq!(fit.shared.unwrap().step, 2048);
            assert!((room / 10 * 9..=room).contains(&fit.estimate.total()));
        }
        let cramped = sizing(&shape).fill(Some(usable(8 * GIB, 1)));
        assert_eq!((cramped.context, cramped.shared.unwrap().step), (8192, 512));
    }

    #[test]
    fn vllm_gets_gpus_for_several_requests_unless_the_user_says_how_many() {
        let shape = llama([80, 8192, 64, 8], 141);
        let model = Sizing {
            engine: Engine::FOR_THROUGHPUT,
            ..sizing(&shape)
        };
        assert_eq!(gpus_for(&[model], None, 80 * GIB, None), Ok(4));
        assert_eq!(gpus_for(&[model], None, 80 * GIB, Some(2)), Ok(2));
        assert_eq!(gpus_for(&[model], Some(2), 80 * GIB, None), Ok(2));
        let fit = model.fill(Some(usable(80 * GIB, 4)));
        let fewer = model.shrink(fit, 1024, Shortage::SlotsAbove(317)).unwrap();
        assert_eq!((fewer.parallel, fewer.may_grow), (Some(317), true));
    }

    /// Qwen3-Embedding-0.6B. In one step, the logits of 8192 tokens would take 4.6 GiB.
    #[test]
    fn an_embedding_model_that_pools_its_last_token_reads_in_short_steps() {
        let keys = [
            ("pooling_type", 3),
            ("vocab_size", 151_669),
            ("context_length", 32_768),
        ];
        let shape = shape_for_tests("qwen3", [28, 1024, 16, 8], &keys);
        assert_eq!(shape.step(8192), 512);
        assert!(sizing(&shape).least().compute < GIB / 2);
    }

    #[test]
    fn vllm_gets_a_count_of_gpus_that_divides_the_heads_and_chooses_its_own_concurrency() {
        let shape = llama([80, 8192, 64, 8], 110);
        let model = Sizing {
            engine: Engine::FOR_THROUGHPUT,
            ..sizing(&shape)
        };
        assert_eq!(gpus_for(&[model], None, 48 * GIB, None), Ok(4));
        assert_eq!(gpus_for(&[model], None, 48 * GIB, Some(3)), Ok(3));
        assert_eq!(gpus_for(&[sizing(&shape)], None, 48 * GIB, None), Ok(3));
        assert_eq!(model.fill(Some(usable(48 * GIB, 4))).parallel, None);
        assert_eq!(
            Sizing {
                parallel: Some(2000),
                ..model
            }
            .least(),
            model.least()
        );
    }

    #[test]
    fn an_old_ollamas_graph_is_counted_and_a_hybrid_gets_one_slot() {
        let shape = llama([32, 4096, 32, 8], 5);
        let on_ollama = |shape, version: &str| Sizing {
            engine: Engine::CONVERTER,
            version: version.parse().ok(),
            ..sizing(shape)
        };
        let working_memory = |version| {
            let model = Sizing {
                context: Some(16_384),
                parallel: Some(16),
                ..on_ollama(&shape, version)
            };
            model.least().compute / (GIB / 2)
        };
        assert_eq!(["0.24.0", "", "0.32.15"].map(working_memory), [33, 33, 0]);
        let hybrid = shape_for_tests("qwen35", [32, 4096, 32, 8], &[]);
        assert_eq!(
            on_ollama(&hybrid, "0.32.15").fill(Some(80 * GIB)).parallel,
            Some(1)
        );
    }

    #[test]
    fn slots_go_before_context_and_neither_goes_below_what_was_asked_for() {
        let shape = llama([32, 4096, 32, 8], 5);
        let tries = |model: Sizing| -> Vec<_> {
            let next = |fit: &Fit| model.shrink(*fit, fit.parallel.unwrap(), Shortage::Slots);
            std::iter::successors(Some(model.fill(None)), next)
                .map(|fit| (fit.parallel.unwrap(), fit.division().0))
                .collect()
        };
        let free = sizing(&shape);
        assert_eq!(
            tries(free),
            [(4, 8192), (2, 8192), (1, 8192), (1, 4096), (1, 2048)]
        );
        assert_eq!(
            tries(Sizing {
                parallel: Some(3),
                ..free
            }),
            [(3, 8192), (3, 4096), (3, 2048)]
        );
        assert_eq!(
            tries(Sizing {
                context: Some(9000),
                ..free
            }),
            [(4, 9000), (2, 9000), (1, 9000)]
        );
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
    fn a_model_that_no_node_holds_gets_the_fewest_nodes_and_gpus_that_divide_its_heads() {
        let on_nodes_of_four = |weights| {
            let shape = llama([80, 8192, 64, 8], weights);
            nodes_for(&[sizing(&shape)], 80 * GIB, Some(4))
        };
        assert_eq!(
            [250, 320, 700, 40_000].map(on_nodes_of_four),
            [None, Some((2, 4)), Some((3, 4)), None]
        );
    }

    #[test]
    fn the_node_with_the_most_layers_decides() {
        let shape = llama([61, 8192, 64, 8], 610);
        let weights = |nodes| {
            Sizing {
                nodes,
                engine: Engine::FOR_SEVERAL_NODES,
                ..sizing(&shape)
            }
            .least()
            .weights
                / GIB
        };
        assert_eq!([1, 2, 4].map(weights), [610, 309, 160]);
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
