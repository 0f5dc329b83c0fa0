//! Ollama: one private server for each model, which reads the weights where they lie.

mod convert;
mod server;
mod too_long;

pub(crate) use self::convert::convert;
use super::definition::{CUDA_VERSION, Platform};
use super::{Definition, Launch, Quirks, Release, Server, Weights};
use crate::error::Result;
use crate::store::FileKind;
use crate::types::Vendor;

const VERSION: &str = "0.24.0";

pub(super) struct Ollama;

impl Definition for Ollama {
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

    fn obstacle(&self, files: &[FileKind]) -> Option<&'static str> {
        let parts = files
            .iter()
            .filter(|kind| **kind == FileKind::Weights)
            .count();
        (parts > 1).then_some("is split into parts")
    }

    fn image(&self, vendor: Option<Vendor>) -> Option<String> {
        let flavour = if vendor == Some(Vendor::Amd) {
            "-rocm"
        } else {
            ""
        };
        Some(format!("docker.io/ollama/ollama:{VERSION}{flavour}"))
    }

    fn version(&self) -> Option<&'static str> {
        Some(VERSION)
    }

    fn conda_package(&self, vendor: Option<Vendor>) -> Option<String> {
        let build = match vendor {
            Some(Vendor::Amd) => return None,
            Some(Vendor::Nvidia) => format!("cuda_{}*", CUDA_VERSION.replace('.', "")),
            Some(Vendor::Apple) => "*".into(),
            None => "cpu*".into(),
        };
        Some(format!("ollama={VERSION}={build}"))
    }

    fn release(&self, vendor: Option<Vendor>, platform: &Platform) -> Option<Release> {
        let stem = format!(
            "ollama-linux-{}",
            if platform.is_arm() { "arm64" } else { "amd64" }
        );
        let archives = if platform.is_mac() {
            vec!["ollama-darwin.tgz".into()]
        } else if vendor == Some(Vendor::Amd) {
            vec![format!("{stem}.tar.zst"), format!("{stem}-rocm.tar.zst")]
        } else {
            vec![format!("{stem}.tar.zst")]
        };
        Some(Release {
            repository: "ollama/ollama",
            tag: format!("v{VERSION}"),
            archives,
            checksums: Some("sha256sum.txt"),
        })
    }

    fn quirks(&self) -> Quirks {
        Quirks {
            must_be_asked_for_usage: true,
            templates_completions: true,
            fails_with_no_tokens: true,
        }
    }

    fn server(&self, mut launch: Launch) -> Result<Box<dyn Server>> {
        let load = launch.take_load()?;
        Ok(Box::new(server::OllamaServer::new(launch, load)))
    }
}
