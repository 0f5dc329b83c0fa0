//! An engine that runs: its command line, its readiness, its health, and how it is given a request.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};

use super::cache_owner::CacheOwner;
use super::client::EngineClient;
use super::fit::Fit;
use super::labels::Scorer;
use super::proof::Proof;
use super::text::Preprocessor;
use super::version::Version;
use crate::error::{Context, Error, Result};
use crate::os::interface::Interface;
use crate::os::sockets::Address;
use crate::store::{Shape, Stored};
use crate::types::status::PromptCache;
use crate::types::units::Pair;
use crate::types::{Abilities, Reasoning, Sampling};

pub(crate) use super::process::{Invocation, ListensOn};

/// How one engine is to run.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    /// The name that clients ask for.
    pub name: String,
    /// The engine's executable, or the whole line of a user's command.
    pub program: String,
    pub is_installed_by_us: bool,
    /// The user's own, which will follow ours.
    pub arguments: Vec<String>,
    /// The user's own too.
    pub env: Vec<Pair>,
    /// Private and node-local.
    pub folder: PathBuf,
    /// For what it compiles. It is on the node, and later jobs get its contents at the same path.
    pub cache: PathBuf,
    pub nodes: u32,
    /// On each node.
    pub gpus: usize,
    /// Its part of their memory, from 0 to 1.
    pub share: f64,
    pub allow_cpu: bool,
    /// Whether it may run the code that comes with the model.
    pub trusts_code: bool,
    /// As its package or its executable gives it.
    pub version: Option<Version>,
    pub threads: u32,
    /// Whether it runs in an image, and sees none of this process's paths.
    pub is_in_container: bool,
    /// `None` for an engine that brings its own weights.
    pub load: Option<Load>,
}

impl Launch {
    pub(super) fn take_load(&mut self) -> Result<Load> {
        self.load
            .take()
            .context(format!("{} has no weights", self.name))
    }
}

/// One node's part in an engine that spans several. Only rank 0 takes requests.
#[derive(Clone, Debug)]
pub(crate) struct Rank {
    pub number: u32,
    /// Where rank 0 waits for the others.
    pub rendezvous: SocketAddr,
    /// This node's, for the traffic between them.
    pub interface: Interface,
    /// Whether the user has named that.
    pub is_interface_named: bool,
}

/// A model, and the room that it gets.
#[derive(Clone, Debug)]
pub(crate) struct Load {
    pub model: Stored,
    pub adapters: Vec<Adapter>,
    pub preprocessor: Arc<Preprocessor>,
    /// The model's own settings.
    pub sampling: Sampling,
    /// Whether it is to give vectors: it is made for that, or the user says so.
    pub embeds: bool,
    pub fit: Fit,
}

impl Load {
    pub(super) fn shape(&self) -> &Shape {
        &self.model.outline.shape
    }

    /// By the model's own template.
    pub(super) fn reasoning(&self) -> Reasoning {
        Reasoning::of_template(
            self.model
                .outline
                .chat_template
                .as_deref()
                .unwrap_or_default(),
        )
    }

    pub(super) fn slots(&self) -> u32 {
        self.fit.parallel.unwrap_or(1)
    }

    /// The position of the adapter that a request names, if it names one.
    pub(super) fn adapter_named(&self, name: &str) -> Option<usize> {
        let is_named = |adapter: &Adapter| adapter.name == name;
        self.adapters.iter().position(is_named)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    /// The name that clients ask for.
    pub name: String,
    pub files: Stored,
}

/// Where a model's weights landed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum DevicePlacement {
    Gpu,
    /// Not wholly on the GPUs; the engine's own explanation.
    Cpu(String),
    /// The same, because the engine found too little room on them.
    Spilled(String),
    /// On more GPUs than it was given.
    Trespassing(String),
    /// The engine is of a kind that cannot tell.
    Unknown,
    /// The engine answers, but has lost the model.
    Unloaded,
}

#[async_trait]
pub(crate) trait EngineServer: Send + Sync {
    fn listens(&self) -> ListensOn {
        ListensOn::Port
    }

    fn invocation(&self, listen: &Address) -> Result<Invocation>;

    fn invocation_of_rank(&self, _listen: &Address, _rank: &Rank) -> Result<Invocation> {
        Err(Error::new("this engine runs on one node only"))
    }

    /// One of the user's own arguments, as it reads them.
    fn spell(&self, argument: &str) -> Vec<String> {
        vec![argument.into()]
    }

    /// Whether it has a seed for a request that gives none.
    fn is_seeded(&self) -> bool {
        false
    }

    /// Sees each line that the engine prints, and says whether it belongs in the job's log.
    fn note(&self, _line: &str) -> bool {
        true
    }

    /// Waits until the engine has loaded the model and has produced a token or an embedding from it.
    async fn load(&self, client: &EngineClient) -> Result<Proof>;

    async fn version(&self, _client: &EngineClient) -> Option<String> {
        None
    }

    /// The longest request that it takes, if it has settled that itself.
    async fn context(&self, _client: &EngineClient) -> Option<u32> {
        None
    }

    /// `None` if each request has memory of its own, or the engine does not tell.
    async fn cache(&self, _client: &EngineClient) -> Option<PromptCache> {
        None
    }

    /// `None` if it cannot give the probabilities of labels.
    fn scorer(&self) -> Option<&dyn Scorer> {
        None
    }

    /// Asked once it has loaded, and before it gets any request.
    async fn abilities(&self, _client: &EngineClient) -> Option<Abilities> {
        None
    }

    /// Also serves as the health probe.
    async fn placement(&self, client: &EngineClient) -> Result<DevicePlacement>;

    /// Whether the engine counts its own steps. Otherwise its use of the CPU has to show that it works.
    fn counts_steps(&self) -> bool {
        false
    }

    /// A number that changes whenever it takes a step.
    async fn steps(&self, _client: &EngineClient) -> Option<u64> {
        None
    }

    /// Passes on a client's request. It finds nothing in the cache that another owner's has left there.
    async fn forward(
        &self,
        client: &EngineClient,
        request: Request<Bytes>,
        owner: CacheOwner,
    ) -> Result<Response<Body>>;
}

impl Invocation {
    pub(super) fn of(program: &str) -> Self {
        Self {
            argv: vec![program.into()],
            env: Vec::new(),
        }
    }

    pub(super) fn arg(&mut self, word: impl Display) -> &mut Self {
        self.argv.push(word.to_string());
        self
    }

    pub(super) fn option(&mut self, flag: &str, value: impl Display) -> &mut Self {
        self.arg(flag).arg(value)
    }

    pub fn env(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.env.push((name.into(), value.to_string()));
        self
    }
}
