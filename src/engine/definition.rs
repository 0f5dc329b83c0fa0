//! What is known of an engine before it runs: what it loads, the memory that it takes, and where it comes from.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::server::{Launch, Server};
use crate::error::Result;
use crate::store::{Estimate, FileKind, Shape};
use crate::types::Vendor;

pub(crate) trait Definition: Sync {
    /// As `--engine` takes it.
    fn name(&self) -> &'static str;

    /// As its makers write it.
    fn title(&self) -> &'static str;

    /// The name of its executable. `None` if the user names one.
    fn program(&self) -> Option<&'static str>;

    fn weights(&self) -> Weights;

    /// What keeps it from loading a model with these files at all, in words that follow "which".
    fn obstacle(&self, _files: &[FileKind]) -> Option<&'static str> {
        None
    }

    /// Whether it may be chosen for such a model when the user has named no engine.
    fn suits(&self, _files: &[FileKind], _shape: &Shape) -> bool {
        true
    }

    /// The memory to serve `parallel` requests of `context` tokens each.
    fn needs(&self, shape: &Shape, context: u32, parallel: u32) -> Estimate {
        shape.needs(context, parallel)
    }

    /// The most requests at once that it is given, unless the user asks for more.
    fn most_slots(&self) -> u32 {
        16
    }

    /// Whether it takes all of the GPU memory that it is offered, whatever it needs.
    fn takes_all_it_is_offered(&self) -> bool {
        false
    }

    /// Where else than on `PATH` its makers' image has it.
    fn path_in_image(&self) -> Option<PathBuf> {
        None
    }

    /// Its makers' container image, for these GPUs or for none.
    fn image(&self, _vendor: Option<Vendor>) -> Option<String> {
        None
    }

    /// The version that llmjob installs. `None` if it is never installed.
    fn version(&self) -> Option<&'static str> {
        None
    }

    /// That version in conda-forge, if it has a build for these GPUs.
    fn conda_package(&self, _vendor: Option<Vendor>) -> Option<String> {
        None
    }

    /// That version among its makers' own downloads, if they have a build for these GPUs.
    fn release(&self, _vendor: Option<Vendor>, _platform: &Platform) -> Option<Release> {
        None
    }

    /// The folder that its makers' archives unpack into, if they have one.
    fn folder_in_release(&self) -> Option<String> {
        None
    }

    fn quirks(&self) -> Quirks {
        Quirks::default()
    }

    fn server(&self, launch: Launch) -> Result<Box<dyn Server>>;
}

/// The form in which an engine takes a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weights {
    Gguf,
    Safetensors,
    /// It finds its model by itself.
    ItsOwn,
}

impl Weights {
    /// Safetensors that await conversion will be GGUF.
    pub(super) fn of(files: &[FileKind]) -> Self {
        if files.contains(&FileKind::Safetensors) {
            Self::Safetensors
        } else {
            Self::Gguf
        }
    }
}

/// Where an engine's API differs from OpenAI's in ways that the gateway must know.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quirks {
    /// It tells a stream's token counts only if the request has `stream_options`, which it understands.
    pub must_be_asked_for_usage: bool,
    /// It wraps a plain completion's prompt in the chat template, so such an answer cannot be continued.
    pub templates_completions: bool,
    /// When it fails part-way, it sends a success that counts no tokens.
    pub fails_with_no_tokens: bool,
}

/// Archives among a project's releases on GitHub, which unpack over each other.
pub(crate) struct Release {
    pub repository: &'static str,
    pub tag: String,
    pub archives: Vec<String>,
    /// The file that lists their SHA-256, if there is one.
    pub checksums: Option<&'static str>,
}

/// A machine's system and processor, as Rust names them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Platform {
    system: String,
    processor: String,
}

impl Platform {
    pub fn here() -> Self {
        Self {
            system: std::env::consts::OS.into(),
            processor: std::env::consts::ARCH.into(),
        }
    }

    pub(super) fn is_mac(&self) -> bool {
        self.system == "macos"
    }

    pub(super) fn is_arm(&self) -> bool {
        self.processor == "aarch64"
    }
}

/// CUDA 12 runs on older drivers and GPUs than 13 does.
pub(super) const CUDA_VERSION: &str = "12.9";
