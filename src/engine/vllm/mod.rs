//! vLLM: safetensors from the store, offline, split over the replica's GPUs.

mod fields;
mod limits;
mod parsers;
mod ranks;
mod scorer;
mod server;
mod staging;
mod templates;

use std::path::{Path, PathBuf};

use async_trait::async_trait;

use super::fit::Shortage;
use super::{
    Blame, EngineDefinition, EngineOptions, EngineServer, Launch, Quirks, Split, Version, Weights,
};
use crate::error::{Error, Result};
use crate::os::files;
use crate::store::{Outline, Shape};
use crate::translate::RuleTable;
use crate::types::units::GIB;
use crate::types::{Gpu, Vendor};

const NEWEST: Version = Version::new(0, 35, 0);
/// From here on, it can take the longest context that fits.
const FIRST_WITH_AUTO_CONTEXT: Version = Version::new(0, 14, 0);
/// Its server and its core each keep up to 4 GiB of the pictures that they have read.
const MEDIA_CACHES: u64 = 8 * GIB;
/// Each of its processes holds PyTorch, and compiles.
const MEMORY_OF_PROCESS: u64 = 4 * GIB;
/// The start of an architecture's name, and a version before which it is unknown. For one that is not here, vLLM tries
/// the code in Transformers.
const FIRST_VERSIONS: [(&str, Version); 7] = [
    ("Qwen3For", Version::new(0, 8, 4)),
    ("Qwen3Moe", Version::new(0, 8, 4)),
    ("GptOss", Version::new(0, 10, 1)),
    ("Qwen3VL", Version::new(0, 11, 0)),
    ("Glm4MoeLite", Version::new(0, 14, 0)),
    ("Qwen3_5", Version::new(0, 16, 0)),
    ("Gemma4", Version::new(0, 19, 0)),
];

/// Words in a line, and the stage of loading that begins with it.
const STAGES: [(&str, &str); 8] = [
    ("non-default args", "reading the model's settings"),
    ("Initializing a V1 LLM engine", "starting its workers"),
    ("Starting to load model", "reading the weights"),
    ("Loading model from scratch", "reading the weights"),
    (
        "Loading weights took",
        "compiling, and measuring its memory",
    ),
    ("Capturing CUDA graph", "capturing CUDA graphs"),
    ("init engine (profile", "starting its server"),
    ("Application startup complete", "answering a first request"),
];
/// Errors that only say that another process has failed.
const CONSEQUENCES: [&str; 6] = [
    "root cause",
    "initialization failed",
    "EngineDeadError",
    "CancelledError",
    "ValidationError: ",
    "WARNING ",
];

pub(super) struct Vllm;

/// Whether vLLM has code that makes this model's chat prompts, in place of a template.
pub(super) fn has_format_for(model: &Outline) -> bool {
    !model.is_gguf() && parsers::has_built_in_format(&model.shape.architecture)
}

/// The folder that holds the package whose command this is.
fn site_packages(program: &Path) -> Option<PathBuf> {
    let libraries = program.canonicalize().ok()?.ancestors().nth(2)?.join("lib");
    let mut folders = files::entries(&libraries)
        .into_iter()
        .map(|python| python.join("site-packages"));
    folders.find(|folder| Version::of_package("vllm", folder).is_some())
}

#[async_trait]
impl EngineDefinition for Vllm {
    fn name(&self) -> &'static str {
        "vllm"
    }

    fn title(&self) -> &'static str {
        "vLLM"
    }

    fn program(&self) -> Option<&'static str> {
        Some("vllm")
    }

    fn weights(&self) -> Weights {
        Weights::Safetensors
    }

    fn obstacle(&self, model: &Outline, version: Option<Version>) -> Option<String> {
        let architecture = &model.shape.architecture;
        let (_, first) = FIRST_VERSIONS
            .into_iter()
            .find(|(start, _)| architecture.starts_with(start))?;
        (version? < first)
            .then(|| format!("its architecture, {architecture}, is unknown before {first}"))
    }

    fn labels_media(&self) -> bool {
        true
    }

    fn gives_tokens(&self) -> bool {
        true
    }

    fn takes_tools(&self, model: &Outline, options: &EngineOptions) -> bool {
        let template = model.chat_template.as_deref().unwrap_or_default();
        let is_given = |flag: &&str| EngineOptions::value_of(flag, &options.engine_arg).is_some();
        ["--tool-call-parser", "--config"].iter().any(is_given)
            || parsers::Parsers::of(&model.shape.architecture, template, None)
                .tools
                .is_some()
    }

    /// Asking the program takes many seconds, and fails where there is no GPU.
    async fn version_at(&self, program: &Path) -> Option<Version> {
        Version::of_package("vllm", &site_packages(program)?)
    }

    /// Without a GPU, it cannot tell what it was built for.
    fn offline_env(&self) -> &'static [(&'static str, &'static str)] {
        &[("VLLM_TARGET_DEVICE", "cpu"), ("VLLM_NO_USAGE_STATS", "1")]
    }

    fn host_memory(&self, shape: &Shape, _slots: u32, gpus: u32) -> u64 {
        let caches = if shape.is_multimodal { MEDIA_CACHES } else { 0 };
        MEMORY_OF_PROCESS * u64::from(gpus.max(1)) + caches
    }

    fn own_concurrency(&self, gpus: &[Option<Gpu>]) -> Option<u32> {
        let is_large = |gpu: &Gpu| {
            gpu.memory >= Some(70 * GIB) && !gpu.name.to_ascii_lowercase().contains("a100")
        };
        Some(match gpus.first() {
            None => 128,
            Some(Some(gpu)) if is_large(gpu) => 1024,
            Some(_) => 256,
        })
    }

    fn concurrency_in(&self, arguments: &[String]) -> Option<u32> {
        EngineOptions::value_of("--max-num-seqs", arguments)?
            .parse()
            .ok()
    }

    fn splits_evenly(&self, shape: &Shape, gpus: u32) -> bool {
        ranks::split(shape, 1, gpus).tensor == gpus
    }

    fn split(
        &self,
        shape: &Shape,
        version: Option<Version>,
        nodes: u32,
        gpus: u32,
    ) -> Result<Split> {
        let first = ranks::FIRST_VERSION;
        if let Some(version) = version.filter(|version| *version < first) {
            return Err(
                Error::new(format!("vLLM {version} cannot span nodes by itself")).with_hint(
                    format!("use {first} or later; with none on PATH, llmjob installs one"),
                ),
            );
        }
        if shape.embeds {
            return Err(
                Error::new("vLLM does not divide an embedding model among nodes")
                    .with_hint("give it one, with --model-option NAME.nodes=1"),
            );
        }
        let split = ranks::split(shape, nodes, gpus);
        if (1..split.pipeline.into()).contains(&shape.layers) {
            let problem = format!(
                "{} layers cannot be divided among {} stages",
                shape.layers, split.pipeline
            );
            return Err(Error::new(problem).with_hint("ask for fewer --nodes or --gpus"));
        }
        Ok(split)
    }

    fn blame(&self, line: &str) -> Option<Blame> {
        ranks::blame(line)
    }

    fn stage(&self, line: &str) -> Option<&'static str> {
        STAGES
            .into_iter()
            .find_map(|(words, stage)| line.contains(words).then_some(stage))
    }

    fn is_cause(&self, line: &str) -> bool {
        let has_any = |words: &[&str]| words.iter().any(|words| line.contains(words));
        has_any(&["Error: ", "Exception: ", "Value error, ", "error: "]) && !has_any(&CONSEQUENCES)
    }

    fn shortage(&self, line: &str) -> Option<Shortage> {
        if line.contains("KV cache is needed") {
            return Some(Shortage::Context);
        }
        if let Some((_, rest)) = line.split_once("lower max_num_seqs to at most ") {
            let most = rest.split(' ').next().and_then(|most| most.parse().ok());
            return Some(most.map_or(Shortage::Slots, Shortage::SlotsAbove));
        }
        let wants_fewer = [
            "No available memory for the cache blocks",
            "Cannot auto-fit max_model_len",
        ];
        if wants_fewer.iter().any(|words| line.contains(words)) {
            return Some(Shortage::Slots);
        }
        Shortage::in_words(line)
    }

    fn image(&self, vendor: Option<Vendor>) -> Option<String> {
        let flavour = if vendor == Some(Vendor::Amd) {
            "-rocm"
        } else {
            ""
        };
        Some(format!("docker.io/vllm/vllm-openai{flavour}:v{NEWEST}"))
    }

    fn version_in_image(&self) -> Option<Version> {
        Some(NEWEST)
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
        Ok(Box::new(server::VllmServer::new(launch, load)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::shape_for_tests;

    #[test]
    fn a_layer_is_split_only_in_a_way_that_suits_both_kinds_of_heads() {
        let sizes = |heads, kv_heads| {
            let shape = shape_for_tests("llama", [1, 1, heads, kv_heads], &[]);
            [2, 3, 4, 6, 8].map(|gpus| ranks::split(&shape, 1, gpus).tensor)
        };
        assert_eq!(sizes(64, 8), [2, 1, 4, 2, 8]);
        assert_eq!(sizes(24, 4), [2, 1, 4, 2, 8]);
        assert_eq!(sizes(9, 3), [1, 3, 1, 3, 1]);
    }

    /// The line is from `config/compilation.py`.
    #[test]
    fn the_number_of_requests_that_fit_is_read_from_the_error() {
        let line = "ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (317). Each decode sequence requires one \
            Mamba cache block, so CUDA graph capture cannot proceed. Please lower max_num_seqs to at most 317 or increase \
            gpu_memory_utilization.";
        assert_eq!(Vllm.shortage(line), Some(Shortage::SlotsAbove(317)));
    }

    #[test]
    fn a_flag_is_found_however_it_is_written() {
        let read = |line: &str| Vllm.concurrency_in(&shlex::split(line).unwrap());
        assert_eq!(
            [
                "--max-num-seqs 9",
                "--max-num-seqs=1 --max_num_seqs=9",
                "--max-model-len 9"
            ]
            .map(read),
            [Some(9), Some(9), None]
        );
    }
}
