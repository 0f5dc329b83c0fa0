//! What is known of an engine before it runs: what it loads, the memory that it takes, and where it comes from.

use std::path::{Path, PathBuf};

use async_trait::async_trait;

use super::fit::Shortage;
use super::options::EngineOptions;
use super::server::{EngineServer, Launch};
use super::version::Version;
use crate::error::{Error, Result};
use crate::store::{Estimate, Outline, Shape};
use crate::translate::RuleTable;
use crate::types::{Gpu, Vendor};

#[async_trait]
pub(crate) trait EngineDefinition: Sync {
    /// As `--engine` takes it.
    fn name(&self) -> &'static str;

    /// As upstream writes it.
    fn title(&self) -> &'static str;

    /// The name of its executable. `None` if the user names one.
    fn program(&self) -> Option<&'static str>;

    fn weights(&self) -> Weights;

    /// What keeps it from loading a model, as a sentence about the model. A version that is unknown is trusted.
    fn obstacle(&self, _model: &Outline, _version: Option<Version>) -> Option<String> {
        None
    }

    /// What it would load a model without. It is then used only if the user names it.
    fn drawback(&self, _model: &Outline) -> Option<&'static str> {
        None
    }

    /// Whether it may let a model choose among tools. Only a running engine can tell for sure.
    fn takes_tools(&self, model: &Outline, options: &EngineOptions) -> bool {
        model
            .chat_template
            .as_ref()
            .is_some_and(|template| template.contains("tools"))
            || model.shape.has_custom_template
            || EngineOptions::gives_template(&options.engine_arg)
    }

    /// Whether it gives the probabilities of labels for a chat with pictures or sound.
    fn labels_media(&self) -> bool {
        false
    }

    /// Whether it tells the tokens of a text, and the probability of any token.
    fn gives_tokens(&self) -> bool {
        false
    }

    async fn version_at(&self, _program: &Path) -> Option<Version> {
        None
    }

    /// The variables with which its program can be tried on a login node, where it must use no GPU and no server.
    fn offline_env(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    /// The memory to serve `parallel` requests of `context` tokens each.
    fn needs(
        &self,
        shape: &Shape,
        _version: Option<Version>,
        context: u32,
        parallel: u32,
    ) -> Estimate {
        shape.needs(context, parallel)
    }

    /// What it keeps in the node's memory, beside the model and an engine's usual few gigabytes.
    fn host_memory(&self, _shape: &Shape, _slots: u32, _gpus: u32) -> u64 {
        0
    }

    /// A version that is unknown is taken to be recent.
    fn concurrency(&self, _shape: &Shape, _version: Option<Version>) -> Concurrency {
        Concurrency::Pooled
    }

    /// How many requests it works on at once if it is not told, on these GPUs or on none.
    fn own_concurrency(&self, _gpus: &[Option<Gpu>]) -> Option<u32> {
        None
    }

    /// The number of requests at once that the user's own arguments set.
    fn concurrency_in(&self, _arguments: &[String]) -> Option<u32> {
        None
    }

    /// Whether it makes full use of this many GPUs for such a model.
    fn splits_evenly(&self, _shape: &Shape, _gpus: u32) -> bool {
        true
    }

    /// How it would divide a model among several nodes with `gpus` GPUs each. A version that is unknown is trusted.
    fn split(
        &self,
        _shape: &Shape,
        _version: Option<Version>,
        _nodes: u32,
        _gpus: u32,
    ) -> Result<Split> {
        let able = super::Engine::FOR_SEVERAL_NODES;
        let problem = format!("{} cannot serve a model across nodes", self.title());
        Err(Error::usage(problem).with_hint(format!(
            "{} can: name the model's safetensors, with --engine {able}",
            able.title()
        )))
    }

    /// Whose fault an error is that one of its ranks prints. `None` for any other line.
    fn blame(&self, _line: &str) -> Option<Blame> {
        None
    }

    /// The stage of loading that begins with a line of its output.
    fn stage(&self, _line: &str) -> Option<&'static str> {
        None
    }

    /// Whether a line of its output gives the reason for a failure, as opposed to a consequence.
    fn is_cause(&self, line: &str) -> bool {
        ["Error: ", "error: ", "error loading", "GGML_ASSERT"]
            .iter()
            .any(|words| line.contains(words))
    }

    /// What a line of its output shows that it has too much of for its memory.
    fn shortage(&self, line: &str) -> Option<Shortage> {
        Shortage::in_words(line)
    }

    /// Where else than on `PATH` upstream's image has it.
    fn path_in_image(&self) -> Option<PathBuf> {
        None
    }

    /// Upstream's container image, for these GPUs or for none.
    fn image(&self, _vendor: Option<Vendor>) -> Option<String> {
        None
    }

    fn version_in_image(&self) -> Option<Version> {
        None
    }

    /// What it does with each field of a request. `None` if that is not known, and every request passes.
    fn fields(&self) -> Option<&'static RuleTable> {
        None
    }

    fn quirks(&self) -> Quirks {
        Quirks::default()
    }

    fn server(&self, launch: Launch) -> Result<Box<dyn EngineServer>>;
}

/// How a model is divided among GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Split {
    /// The GPUs that share each layer, all on one node.
    pub tensor: u32,
    /// The stages that take turns, each with some of the layers.
    pub pipeline: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blame {
    Own,
    /// It has lost another rank, or has waited for one in vain.
    AnotherRank,
}

/// The form in which an engine takes a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weights {
    Gguf,
    Safetensors,
    /// It finds its model by itself.
    ItsOwn,
}

/// How an engine divides its memory among requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Concurrency {
    /// Each has a slot, and llmjob sizes the cache.
    Slots {
        /// The most that it is given unless the user asks for more.
        usual: u32,
        limit: u32,
        /// Whether the slots share one cache. Otherwise each has memory for a whole context.
        share_cache: bool,
    },
    /// They share one cache, for which it takes all of the GPU memory that it is offered.
    Pooled,
}

/// Where an engine's API differs from OpenAI's in ways that the gateway must know.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quirks {
    /// It tells a stream's token counts only if the request has `stream_options`, which it understands.
    pub must_be_asked_for_usage: bool,
}
