//! The inference servers that llmjob can run, and what sets each apart.

mod client;
mod command;
mod connection;
pub(crate) mod convert;
pub(crate) mod driver;
mod framing;
pub(crate) mod gpus;
pub(crate) mod install;
mod llamacpp;
mod ollama;
pub(crate) mod process;
pub(crate) mod proof;
mod too_long;
mod vllm;

use std::path::PathBuf;

use async_trait::async_trait;
use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};

pub(crate) use self::client::Client;
use crate::error::Result;
use crate::os::sockets::Address;
use crate::spec::EngineKind;
use crate::store::{Role, Shape, Stored};

/// How one engine is to run.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    /// The name that clients ask for.
    pub name: String,
    /// The engine's executable, or a `command` engine's whole line.
    pub program: String,
    /// Private and node-local.
    pub folder: PathBuf,
    /// For what is worth keeping between jobs.
    pub cache: PathBuf,
    pub gpus: usize,
    /// Its part of their memory, from 0 to 1.
    pub share: f64,
    pub allow_cpu: bool,
    pub threads: u32,
}

/// A model, and the room that it gets.
#[derive(Clone, Debug)]
pub(crate) struct Load {
    pub model: Stored,
    pub context: u32,
    pub parallel: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Invocation {
    pub argv: Vec<String>,
    pub env: Vec<(String, String)>,
}

/// Where a model's weights landed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    Gpu,
    /// Not wholly on the GPUs; the engine's own account of it.
    Cpu(String),
    /// The engine is of a kind that cannot tell.
    Unknown,
    /// The engine answers, but has lost the model.
    Unloaded,
}

#[async_trait]
pub(crate) trait Engine: Send + Sync {
    /// Whether it can listen on a unix socket. Otherwise it needs a port, which others on the node could reach.
    fn takes_socket(&self) -> bool {
        false
    }

    fn invocation(&self, listen: &Address) -> Result<Invocation>;

    /// Sees each line that the engine prints, and says whether it belongs in the job's log.
    fn note(&self, _line: &str) -> bool {
        true
    }

    /// Waits until the engine has loaded the model and has produced a token or an embedding from it.
    async fn load(&self, client: &Client) -> Result<proof::Proof>;

    async fn version(&self, _client: &Client) -> Option<String> {
        None
    }

    /// Also serves as the health probe.
    async fn placement(&self, client: &Client) -> Result<Placement>;

    /// Whether the engine counts its own steps. Otherwise its use of the CPU has to show that it works.
    fn counts_steps(&self) -> bool {
        false
    }

    async fn steps(&self, _client: &Client) -> Option<u64> {
        None
    }

    /// Passes on a client's request.
    async fn forward(&self, client: &Client, request: Request<Bytes>) -> Result<Response<Body>> {
        Ok(client.send(request).await?.map(Body::new))
    }
}

/// `load` is `None` only for a `command` engine, which brings its own model.
pub(crate) fn new(kind: EngineKind, launch: Launch, load: Option<Load>) -> Box<dyn Engine> {
    match (kind, load) {
        (EngineKind::Llamacpp, Some(load)) => Box::new(llamacpp::LlamaCpp::new(launch, load)),
        (EngineKind::Ollama, Some(load)) => Box::new(ollama::Ollama::new(launch, load)),
        (EngineKind::Vllm, Some(load)) => Box::new(vllm::Vllm(launch, load)),
        _ => Box::new(command::Custom(launch)),
    }
}

/// The engines that can load a model with these files, best first.
pub(crate) fn able_to_load(roles: &[Role], shape: &Shape) -> Vec<EngineKind> {
    if roles.contains(&Role::Safetensors) {
        return vec![EngineKind::Vllm];
    }
    let split = roles.iter().filter(|role| **role == Role::Weights).count() > 1;
    let template_is_ollamas = roles.contains(&Role::Config) && !shape.has_template && !shape.embeds;
    let able = [(EngineKind::Llamacpp, !shape.ollama_only && !template_is_ollamas), (EngineKind::Ollama, !split)];
    able.into_iter().filter_map(|(kind, able)| able.then_some(kind)).collect()
}

fn strings<const N: usize>(words: [&dyn ToString; N]) -> impl Iterator<Item = String> {
    words.into_iter().map(ToString::to_string)
}

fn variables<const N: usize>(pairs: [(&str, &dyn ToString); N]) -> Vec<(String, String)> {
    pairs.into_iter().map(|(name, value)| (name.into(), value.to_string())).collect()
}
