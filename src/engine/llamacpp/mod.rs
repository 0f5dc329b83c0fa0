//! llama.cpp's `llama-server`.

mod admission;
pub(super) mod architectures;
mod fields;
mod grammar;
pub(super) mod host_memory;
mod log;
mod requests;
mod scorer;
mod server;
mod slots;

use std::path::{Path, PathBuf};

use async_trait::async_trait;

use super::fit::Shortage;
use super::{Concurrency, EngineDefinition, EngineServer, Launch, Version, Weights, version};
use crate::error::Result;
use crate::store::{Outline, Shape};
use crate::translate::RuleTable;
use crate::types::Vendor;

/// Images are published daily, not for every build.
const IMAGE_BUILD: Version = Version::of_build(12_464);
/// From here on, one request may take all of a cache that the slots share.
const FIRST_WITH_SHARED_CACHE: Version = Version::of_build(7000);
pub(super) const MAX_SEQUENCES: u32 = 256;

pub(super) struct LlamaCpp;

#[async_trait]
impl EngineDefinition for LlamaCpp {
    fn gives_tokens(&self) -> bool {
        true
    }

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

    /// With a cache for each, only neighbouring slots share a forward pass, and so a step would take several.
    fn concurrency(&self, shape: &Shape, version: Option<Version>) -> Concurrency {
        Concurrency::Slots {
            usual: host_memory::most_slots(shape),
            limit: MAX_SEQUENCES,
            share_cache: !shape.embeds
                && version.is_none_or(|version| version >= FIRST_WITH_SHARED_CACHE),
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
