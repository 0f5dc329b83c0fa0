//! vLLM: safetensors from the store, offline, tensor parallel over the replica's GPUs.
//!
//! It must match the site's drivers, so it is never installed.

mod server;

use super::{Definition, Launch, Quirks, Server, Weights};
use crate::error::Result;
use crate::types::Vendor;

const IMAGE_TAG: &str = "v0.33.0";

pub(super) struct Vllm;

impl Definition for Vllm {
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

    fn takes_all_it_is_offered(&self) -> bool {
        true
    }

    fn image(&self, vendor: Option<Vendor>) -> Option<String> {
        let flavour = if vendor == Some(Vendor::Amd) {
            "-rocm"
        } else {
            ""
        };
        Some(format!("docker.io/vllm/vllm-openai{flavour}:{IMAGE_TAG}"))
    }

    fn quirks(&self) -> Quirks {
        Quirks {
            must_be_asked_for_usage: true,
            ..Quirks::default()
        }
    }

    fn server(&self, mut launch: Launch) -> Result<Box<dyn Server>> {
        let load = launch.take_load()?;
        Ok(Box::new(server::VllmServer { launch, load }))
    }
}
