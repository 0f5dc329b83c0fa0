//! llama.cpp's `llama-server`.

pub(super) mod architectures;
mod fields;
mod grammar;
pub(super) mod host_memory;
mod log;
mod requests;
mod server;
mod slots;

use std::path::{Path, PathBuf};

use async_trait::async_trait;

use super::fit::Shortage;
use super::install::{CUDA_VERSION, Platform, Recipe, UpstreamRelease};
use super::{Concurrency, EngineDefinition, EngineServer, Launch, Version, Weights, version};
use crate::error::Result;
use crate::store::{Outline, Shape};
use crate::translate::RuleTable;
use crate::types::Vendor;

/// The build that the tests run.
const CONDA_BUILD: Version = Version::of_build(9222);
/// Release 1.0.0.
const RELEASE_BUILD: Version = Version::of_build(12_651);
/// Images are published daily, not for every build.
const IMAGE_BUILD: Version = Version::of_build(12_464);
const MAX_SEQUENCES: u32 = 256;

pub(super) struct LlamaCpp;

#[async_trait]
impl EngineDefinition for LlamaCpp {
    fn name(&self) -> &'static str {
        "llamacpp"
    }

    fn title(&self) -> &'static str {
        "llama.cpp"
    }

    fn program(&self) -> Option<&'static str> {
        Some("llama-server")
    }

    fn weights(&self) -> Weights {
        Weights::Gguf
    }

    fn obstacle(&self, model: &Outline, version: Option<Version>) -> Option<String> {
        let architecture = &model.shape.architecture;
        let is_unknown =
            model.is_gguf() && !architectures::may_know(version?.build_number()?, architecture);
        is_unknown.then(|| format!("its architecture, {architecture}, is unknown to that version"))
    }

    fn drawback(&self, model: &Outline) -> Option<&'static str> {
        if model.shape.ollama_only {
            return Some("it is laid out in a way that only Ollama reads");
        }
        model
            .shape
            .has_custom_template
            .then_some("its Modelfile has a TEMPLATE that only Ollama can apply")
    }

    /// conda-forge's build does not know its own number.
    async fn version_at(&self, program: &Path) -> Option<Version> {
        let installed = program.canonicalize().ok()?;
        if let Some(version) = Version::of_package(
            "llama.cpp",
            &installed.ancestors().nth(2)?.join("conda-meta"),
        ) {
            return Some(version);
        }
        build_in(&version::printed_by(program, &[]).await?)
    }

    fn host_memory(&self, shape: &Shape, slots: u32, _gpus: u32) -> u64 {
        host_memory::of_checkpoints(shape, slots)
    }

    fn concurrency(&self, shape: &Shape) -> Concurrency {
        Concurrency::Slots {
            usual: host_memory::most_slots(shape),
            limit: MAX_SEQUENCES,
        }
    }

    fn stage(&self, line: &str) -> Option<&'static str> {
        log::stage(line)
    }

    /// Vulkan limits the size of one tensor, and a layer's cache for all slots is one.
    fn shortage(&self, line: &str) -> Option<Shortage> {
        if line.contains("pre-allocated tensor (cache_") {
            return Some(Shortage::Slots);
        }
        Shortage::in_words(line)
    }

    fn path_in_image(&self) -> Option<PathBuf> {
        Some("/app/llama-server".into())
    }

    fn image(&self, vendor: Option<Vendor>) -> Option<String> {
        let flavour = match vendor {
            None => "",
            Some(Vendor::Amd) => "-rocm",
            Some(_) => "-cuda",
        };
        Some(format!(
            "ghcr.io/ggml-org/llama.cpp:server{flavour}-b{IMAGE_BUILD}"
        ))
    }

    fn version_in_image(&self) -> Option<Version> {
        Some(IMAGE_BUILD)
    }

    /// conda-forge's comes first, since upstream's archives need a new system.
    fn recipes(&self, vendor: Option<Vendor>, platform: &Platform) -> Vec<(Version, Recipe)> {
        let conda = conda_build(vendor).map(|build| {
            (
                CONDA_BUILD,
                Recipe::Conda(format!("llama.cpp={CONDA_BUILD}={build}")),
            )
        });
        let release =
            release(vendor, platform).map(|release| (RELEASE_BUILD, Recipe::Release(release)));
        conda.into_iter().chain(release).collect()
    }

    fn fields(&self) -> Option<&'static RuleTable> {
        Some(&fields::TABLE)
    }

    fn server(&self, mut launch: Launch) -> Result<Box<dyn EngineServer>> {
        let load = launch.take_load()?;
        Ok(Box::new(server::LlamaServer::new(launch, load)?))
    }
}

/// In `version: 9222 (3c585b3)`, or in `version: 1.0.0 (build 12651, commit f5e6915c2)`.
fn build_in(printed: &str) -> Option<Version> {
    let line = printed
        .lines()
        .find_map(|line| line.strip_prefix("version: "))?;
    let version: Version = line
        .split_once("(build ")
        .map_or(line, |(_, rest)| rest)
        .parse()
        .ok()?;
    version.build_number().map(|_| version)
}

/// The pattern of conda-forge's build for these GPUs, which Ollama's package shares.
pub(super) fn conda_build(vendor: Option<Vendor>) -> Option<String> {
    match vendor {
        Some(Vendor::Amd) => None,
        Some(Vendor::Nvidia) => Some(format!("cuda*{}*", CUDA_VERSION.replace('.', ""))),
        Some(Vendor::Apple) => Some("*".into()),
        None => Some("cpu*".into()),
    }
}

fn release(vendor: Option<Vendor>, platform: &Platform) -> Option<UpstreamRelease> {
    let (flavour, gpu_library) = match (vendor, platform.is_arm()) {
        (Some(Vendor::Nvidia), false) => ("-cuda-12.8", Some("libggml-cuda.so")),
        (Some(Vendor::Nvidia), true) => ("-cuda-13.5", Some("libggml-cuda.so")),
        (Some(Vendor::Amd), false) => ("-rocm-10.0", Some("libggml-hip.so")),
        (Some(Vendor::Amd), true) => return None,
        _ => ("", None),
    };
    let system = if platform.is_mac() { "macos" } else { "ubuntu" };
    let processor = if platform.is_arm() { "arm64" } else { "x64" };
    let archive = format!("llama-b{RELEASE_BUILD}-bin-{system}{flavour}-{processor}.tar.gz");
    let runtime = (vendor == Some(Vendor::Nvidia)).then(|| format!("cudart-{archive}"));
    Some(UpstreamRelease {
        repository: "ggml-org/llama.cpp".into(),
        tag: format!("b{RELEASE_BUILD}"),
        archives: std::iter::once(archive).chain(runtime).collect(),
        is_wrapped: true,
        gpu_library: gpu_library.map(String::from),
        ..UpstreamRelease::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_that_the_device_cannot_address_calls_for_fewer_slots() {
        let line = "ggml-backend.cpp:898: pre-allocated tensor (cache_k_l0) in a buffer (Vulkan0) that cannot run the operation (NONE)";
        assert_eq!(LlamaCpp.shortage(line), Some(Shortage::Slots));
    }

    #[test]
    fn a_build_is_read_from_either_form_of_its_version_unless_it_does_not_know_it() {
        let read = |printed| build_in(printed).and_then(Version::build_number);
        assert_eq!(
            read("ggml_cuda_init: found 1 CUDA device\nversion: 6191 (3c585b3)\n"),
            Some(6191)
        );
        assert_eq!(
            read("version: 1.0.0-dev (build 12651, commit f5e6915c2)"),
            Some(12_651)
        );
        assert_eq!(read("version: 1 (3c585b3)"), None);
    }
}
