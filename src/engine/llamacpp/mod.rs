//! llama.cpp's `llama-server`.

mod server;

use std::path::PathBuf;

use super::definition::{CUDA_VERSION, Platform};
use super::{Definition, Launch, Release, Server, Weights};
use crate::error::Result;
use crate::store::{FileKind, Shape};
use crate::types::Vendor;

const VERSION: &str = "9222";
/// Images are published daily, not for every build. This is one from just after the build that we test.
const IMAGE_BUILD: &str = "b9265";

pub(super) struct LlamaCpp;

impl Definition for LlamaCpp {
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

    fn suits(&self, files: &[FileKind], shape: &Shape) -> bool {
        let template_is_ollamas =
            files.contains(&FileKind::Config) && !shape.has_template && !shape.embeds;
        !shape.ollama_only && !template_is_ollamas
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
            "ghcr.io/ggml-org/llama.cpp:server{flavour}-{IMAGE_BUILD}"
        ))
    }

    fn version(&self) -> Option<&'static str> {
        Some(VERSION)
    }

    fn conda_package(&self, vendor: Option<Vendor>) -> Option<String> {
        let build = match vendor {
            Some(Vendor::Amd) => return None,
            Some(Vendor::Nvidia) => format!("cuda{}*", CUDA_VERSION.replace('.', "")),
            Some(Vendor::Apple) => "*".into(),
            None => "cpu*".into(),
        };
        Some(format!("llama.cpp={VERSION}={build}"))
    }

    /// It has no archive for GPUs on Linux that we can use.
    fn release(&self, vendor: Option<Vendor>, platform: &Platform) -> Option<Release> {
        if matches!(vendor, Some(Vendor::Nvidia | Vendor::Amd)) {
            return None;
        }
        let system = if platform.is_mac() { "macos" } else { "ubuntu" };
        let processor = if platform.is_arm() { "arm64" } else { "x64" };
        Some(Release {
            repository: "ggml-org/llama.cpp",
            tag: format!("b{VERSION}"),
            archives: vec![format!("llama-b{VERSION}-bin-{system}-{processor}.tar.gz")],
            checksums: None,
        })
    }

    fn folder_in_release(&self) -> Option<String> {
        Some(format!("llama-b{VERSION}"))
    }

    fn server(&self, mut launch: Launch) -> Result<Box<dyn Server>> {
        let load = launch.take_load()?;
        Ok(Box::new(server::LlamaServer::new(launch, load)))
    }
}
