//! Ollama: one private server for each model, which reads the weights where they lie.

mod answers;
pub(crate) mod convert;
mod encoder;
mod fields;
mod import;
mod native;
mod private;
mod server;
mod template;
mod turn;

use std::path::Path;

use async_trait::async_trait;

use super::llamacpp::{self, architectures, host_memory};
use super::{
    Concurrency, EngineDefinition, EngineServer, Launch, Quirks, Version, Weights, version,
};
use crate::error::Result;
use crate::store::sentence::Pipeline;
use crate::store::{Estimate, FileKind, Outline, Shape};
use crate::translate::RuleTable;
use crate::types::Vendor;

/// The newest that llmjob installs.
const RELEASE: Version = Version::new(0, 32, 15);
/// The build of llama.cpp in that release.
const RELEASE_LLAMA_BUILD: u32 = 10_488;

/// From here on it runs `llama-server`, and reads a model's own chat template.
const FIRST_WITH_JINJA: Version = Version::new(0, 30, 0);
const FIRST_WITHOUT_CONVERTER: Version = Version::new(0, 34, 1);
/// With the usual address, `--version` would ask whoever has that port.
const NO_SERVER: (&str, &str) = ("OLLAMA_HOST", "127.0.0.1:0");
/// Before 0.30 these run in code of Ollama's own, which takes neither a separate projector nor an adapter.
const OWN_ARCHITECTURES: &str = "bert deepseek2 deepseekocr gemma3 gemma3n gemma4 glm4moelite glmocr gpt-oss gptoss laguna lfm2 \
    lfm2moe llama4 mistral3 mllama nemotron_h nemotron_h_moe nemotron_h_omni nomic-bert olmo3 qwen25vl qwen3 qwen35 \
    qwen35moe qwen3moe qwen3next qwen3vl qwen3vlmoe";
/// Those of them that are unknown before this version, at least.
const LATER_ARCHITECTURES: (&str, Version) =
    ("gemma4 laguna nemotron_h_omni", Version::new(0, 18, 0));
/// Its copy of llama.cpp has been given this one.
const PATCHED_ARCHITECTURE: &str = "solar";
const WITH_ONE_SLOT: &str = "lfm2 lfm2moe mllama nemotron_h nemotron_h_moe nemotron_h_omni qwen35 qwen35moe qwen3next qwen3vl qwen3vlmoe";
/// Before 0.30 it sets aside room for these to attend over every slot's whole context at once.
const WITH_LARGE_GRAPH: &str = "llama qwen2 LlamaForCausalLM Qwen2ForCausalLM";

pub(super) struct Ollama;

fn is_among(names: &str, architecture: &str) -> bool {
    names.split(' ').any(|name| name == architecture)
}

fn lacks_jinja(version: Option<Version>) -> bool {
    version.is_some_and(|version| version < FIRST_WITH_JINJA)
}

#[async_trait]
impl EngineDefinition for Ollama {
    fn name(&self) -> &'static str {
        "ollama"
    }

    fn title(&self) -> &'static str {
        "Ollama"
    }

    fn program(&self) -> Option<&'static str> {
        Some("ollama")
    }

    fn weights(&self) -> Weights {
        Weights::Gguf
    }

    fn obstacle(&self, model: &Outline, version: Option<Version>) -> Option<String> {
        if model.count(FileKind::Weights) > 1 {
            return Some("it is split into parts".into());
        }
        if model.shape.ranks {
            return Some("it is a reranker".into());
        }
        if model.has(FileKind::Adapter) && !model.adapters.is_empty() {
            return Some("it has an adapter already, and can take only one".into());
        }
        if Pipeline::of(model).is_some_and(|pipeline| pipeline.needs_lengths) {
            return Some(
                "its vectors are compared by their lengths too, and Ollama scales each to length 1"
                    .into(),
            );
        }
        obstacle_in(version?, model)
    }

    async fn version_at(&self, program: &Path) -> Option<Version> {
        version::printed_by(program, &[NO_SERVER])
            .await?
            .rsplit_once("version is ")?
            .1
            .parse()
            .ok()
    }

    fn offline_env(&self) -> &'static [(&'static str, &'static str)] {
        &[NO_SERVER]
    }

    /// A version that is unknown may be an old one.
    fn needs(
        &self,
        shape: &Shape,
        version: Option<Version>,
        context: u32,
        parallel: u32,
    ) -> Estimate {
        let mut estimate = shape.needs(context, parallel);
        if version < Some(FIRST_WITH_JINJA) && is_among(WITH_LARGE_GRAPH, &shape.architecture) {
            let tokens = u64::from(context) * u64::from(parallel);
            estimate.compute = estimate
                .compute
                .max(tokens.saturating_mul(2048 * (shape.heads + 1)));
        }
        estimate
    }

    fn host_memory(&self, shape: &Shape, slots: u32, _gpus: u32) -> u64 {
        host_memory::of_checkpoints(shape, slots)
    }

    fn concurrency(&self, shape: &Shape, _version: Option<Version>) -> Concurrency {
        let limit = if is_among(WITH_ONE_SLOT, &shape.architecture) {
            1
        } else {
            llamacpp::MAX_SEQUENCES
        };
        Concurrency::Slots {
            usual: host_memory::most_slots(shape).min(limit),
            limit,
            share_cache: false,
        }
    }

    fn stage(&self, line: &str) -> Option<&'static str> {
        llamacpp::LlamaCpp.stage(line)
    }

    fn image(&self, vendor: Option<Vendor>) -> Option<String> {
        let flavour = if vendor == Some(Vendor::Amd) {
            "-rocm"
        } else {
            ""
        };
        Some(format!("docker.io/ollama/ollama:{RELEASE}{flavour}"))
    }

    fn version_in_image(&self) -> Option<Version> {
        Some(RELEASE)
    }

    fn fields(&self) -> Option<&'static RuleTable> {
        Some(&fields::TABLE)
    }

    fn quirks(&self) -> Quirks {
        Quirks {
            must_be_asked_for_usage: true,
        }
    }

    fn server(&self, mut launch: Launch) -> Result<Box<dyn EngineServer>> {
        let load = launch.take_load()?;
        Ok(Box::new(server::OllamaServer::new(launch, load)?))
    }
}

fn obstacle_in(version: Version, model: &Outline) -> Option<String> {
    let architecture = model.shape.architecture.as_str();
    if !model.adapters.is_empty() && version >= FIRST_WITHOUT_CONVERTER {
        return Some("it has an adapter, which that version no longer takes".into());
    }
    if let Some(obstacle) = template::obstacle(model).filter(|_| version < FIRST_WITH_JINJA) {
        return Some(obstacle);
    }
    if !model.is_gguf() || version > RELEASE {
        return None;
    }
    let is_old = version < FIRST_WITH_JINJA;
    let (later, since) = LATER_ARCHITECTURES;
    let is_its_own = is_among(OWN_ARCHITECTURES, architecture)
        && (version >= since || !is_among(later, architecture));
    let build = if is_old {
        architectures::DECEMBER_2025
    } else {
        RELEASE_LLAMA_BUILD
    };
    let is_llama_cpps =
        architectures::may_know(build, architecture) || architecture == PATCHED_ARCHITECTURE;
    if !is_its_own && !is_llama_cpps {
        return Some(format!(
            "its architecture, {architecture}, is unknown to that version"
        ));
    }
    if is_old && model.has(FileKind::Projector) && !is_llama_cpps {
        return Some(format!(
            "it is {architecture} with a separate projector, which that version cannot load"
        ));
    }
    let has_adapter = model.has(FileKind::Adapter) || !model.adapters.is_empty();
    (is_old && is_its_own && has_adapter)
        .then(|| format!("it has an adapter, which that version cannot apply to {architecture}"))
}
