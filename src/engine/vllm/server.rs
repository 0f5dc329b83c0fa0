//! A running vLLM: its command line and its readiness.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use async_trait::async_trait;
use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use http::{Request, Response, StatusCode};

use super::parsers::Parsers;
use super::{
    FIRST_WITH_AUTO_CONTEXT, has_format_for, limits, ranks, site_packages, staging, templates,
};
use crate::engine::client::EngineReply;
use crate::engine::labels::Scorer;
use crate::engine::proof::{self, Prober, Proof};
use crate::engine::text::{template, tokenizer};
use crate::engine::{
    CacheOwner, DevicePlacement, EngineClient, EngineOptions, EngineServer, Invocation, Launch,
    ListensOn, Load, Rank,
};
use crate::error::Result;
use crate::openai::ApiError;
use crate::os;
use crate::os::sockets::Address;
use crate::store::documents::{ADAPTER_CONFIG, GENERATION_CONFIG, MODULES};
use crate::store::sentence::Pipeline;
use crate::types::status::PromptCache;
use crate::types::units::GIB;
use crate::types::{Abilities, Sampling};

/// Of its part of a GPU that it shares, it is told to leave this much for what it does not measure.
const HEADROOM: f64 = 0.1;
/// The values that `--max-lora-rank` takes, from its default on.
const LORA_RANKS: [u64; 7] = [16, 32, 64, 128, 256, 320, 512];
const CPU_CACHE_VARIABLE: &str = "VLLM_CPU_KVCACHE_SPACE";
const MIN_CPU_CACHE_GIB: u64 = 2;
const SAMPLER_VARIABLE: &str = "VLLM_USE_FLASHINFER_SAMPLER";
/// The first counts the steps that gave a token. The second grows with each step that reads a prompt.
const PROGRESS_METRICS: [&str; 2] = [
    "vllm:iteration_tokens_total_count",
    "vllm:kv_cache_usage_perc",
];
const STORE_VARIABLE: &str = "VLLM_ENABLE_RESPONSES_API_STORE";
const VOCABULARY_VARIABLE: &str = "TIKTOKEN_ENCODINGS_BASE";

pub(super) struct VllmServer {
    launch: Launch,
    pub load: Load,
    parsers: Parsers,
}

impl VllmServer {
    pub fn new(launch: Launch, load: Load) -> Self {
        let outline = &load.model.outline;
        let parsers = if outline.shape.embeds {
            Parsers::default()
        } else {
            Parsers::of(
                &outline.shape.architecture,
                outline.chat_template.as_deref().unwrap_or_default(),
                launch.version,
            )
        };
        Self {
            launch,
            load,
            parsers,
        }
    }

    pub fn users(&self, flag: &str) -> Option<&str> {
        EngineOptions::value_of(flag, &self.launch.arguments)
    }

    /// The user's own template is a file, or else the argument itself.
    fn keeps_late_system(&self) -> bool {
        let source = match self.users("--chat-template") {
            Some(given) => Some(std::fs::read_to_string(given).unwrap_or(given.into())),
            None => self.load.model.outline.chat_template.clone(),
        };
        source.is_some_and(|source| template::keeps_late_system(&source))
    }

    /// All that does not depend on where it listens.
    fn command_line(&self) -> Result<Invocation> {
        let mut server = Invocation::of(&self.launch.program);
        server
            .arg("serve")
            .arg(staging::lay_out(&self.load.model, &self.launch)?.display())
            .option("--served-model-name", &self.launch.name);
        if self.load.fit.may_grow
            && self
                .launch
                .version
                .is_none_or(|version| version >= FIRST_WITH_AUTO_CONTEXT)
        {
            server.option("--max-model-len", "auto");
        } else {
            server.option("--max-model-len", self.load.fit.context);
        }
        if let Some(parallel) = self.load.fit.parallel {
            server.option("--max-num-seqs", parallel);
        }
        // Clients then learn how much of a prompt was cached.
        server.arg("--enable-prompt-tokens-details");
        self.add_model_settings(&mut server);
        self.add_split(&mut server);
        self.add_memory(&mut server);
        self.add_parsers(&mut server);
        self.add_adapters(&mut server)?;
        self.add_environment(&mut server)?;
        Ok(server)
    }

    /// What the model's files mean to Transformers, where vLLM would read them otherwise.
    fn add_model_settings(&self, server: &mut Invocation) {
        let outline = &self.load.model.outline;
        if self.launch.trusts_code {
            server.arg("--trust-remote-code");
        }
        if outline.configs.get(GENERATION_CONFIG)["do_sample"] == false
            && self.users("--generation-config").is_none()
        {
            server.option("--override-generation-config", r#"{"temperature":0}"#);
        }
        if Pipeline::of(outline).is_some() && !outline.configs.has(MODULES) {
            server.option("--pooler-config", r#"{"pooling_type":"MEAN"}"#);
        }
        if templates::are_needed(&self.load) {
            server.arg(templates::FLAG);
        }
    }

    fn adapt(&self, request: &mut Request<Bytes>) -> Result<(), ApiError> {
        if templates::are_needed(&self.load) {
            let trusts_clients = self
                .launch
                .arguments
                .iter()
                .any(|argument| argument.replace('_', "-") == templates::FLAG);
            templates::add(&self.load, request, trusts_clients)?;
        }
        self.load
            .preprocessor
            .apply(request, serde_json::Value::from)
    }

    fn add_split(&self, server: &mut Invocation) {
        let flags = [
            "--tensor-parallel-size",
            "-tp",
            "--pipeline-parallel-size",
            "-pp",
            "--data-parallel-size",
            "-dp",
        ];
        if flags.iter().any(|flag| self.users(flag).is_some()) {
            return;
        }
        let Launch { nodes, gpus, .. } = self.launch;
        let split = ranks::split(self.load.shape(), nodes, gpus as u32);
        if gpus > 0 {
            server.option("--tensor-parallel-size", split.tensor);
        }
        if split.pipeline > 1 {
            server.option("--pipeline-parallel-size", split.pipeline);
        }
    }

    fn add_memory(&self, server: &mut Invocation) {
        if self.launch.gpus == 0 {
            // It would otherwise take most of the node's memory, whatever the job has.
            let needed = self
                .load
                .shape()
                .needs(self.load.fit.context, 1)
                .cache
                .div_ceil(GIB);
            let space =
                os::var(CPU_CACHE_VARIABLE).unwrap_or(needed.max(MIN_CPU_CACHE_GIB).to_string());
            server.env(CPU_CACHE_VARIABLE, space);
            return;
        }
        // Alone on its GPUs, it measures the room for itself.
        if self.launch.share < 1.0 {
            server.option(
                "--gpu-memory-utilization",
                format!("{:.3}", self.launch.share * (1.0 - HEADROOM)),
            );
        }
    }

    fn add_parsers(&self, server: &mut Invocation) {
        let users_own = self.users("--tool-call-parser");
        if users_own.or(self.parsers.tools).is_some() {
            server.arg("--enable-auto-tool-choice");
        }
        if let Some(parser) = self.parsers.tools.filter(|_| users_own.is_none()) {
            server.option("--tool-call-parser", parser);
        }
        if let Some(parser) = self
            .parsers
            .reasoning
            .filter(|_| self.users("--reasoning-parser").is_none())
        {
            server.option("--reasoning-parser", parser);
        }
    }

    fn add_adapters(&self, server: &mut Invocation) -> Result<()> {
        let adapters = &self.load.adapters;
        if adapters.is_empty() {
            return Ok(());
        }
        server.arg("--lora-modules");
        let mut rank = 0;
        for adapter in adapters {
            // The short form, NAME=PATH, takes neither a comma nor a second `=`.
            server.arg(serde_json::json!({ "name": adapter.name, "path": staging::lay_out(&adapter.files, &self.launch)? }));
            let config = adapter.files.outline.configs.get(ADAPTER_CONFIG);
            let of_layers = config["rank_pattern"]
                .as_object()
                .into_iter()
                .flat_map(|ranks| ranks.values());
            rank = of_layers
                .chain([&config["r"]])
                .filter_map(|rank| rank.as_u64())
                .fold(rank, u64::max);
        }
        server
            .arg("--enable-lora")
            .option("--max-loras", adapters.len());
        server.option(
            "--max-lora-rank",
            LORA_RANKS
                .into_iter()
                .find(|step| *step >= rank)
                .unwrap_or(rank),
        );
        Ok(())
    }

    fn add_environment(&self, server: &mut Invocation) -> Result<()> {
        let Launch { cache, threads, .. } = &self.launch;
        server
            .env("HF_HUB_OFFLINE", 1)
            .env("VLLM_NO_USAGE_STATS", 1)
            // llmjob has its own limit. Ten minutes are too few for a large model on a shared disk.
            .env("VLLM_ENGINE_READY_TIMEOUT_S", 3600);
        // With GPUs, it drops to one thread by itself, unless this is set.
        if self.launch.gpus == 0 {
            server.env("OMP_NUM_THREADS", threads);
        }
        // Compiled kernels are large, and worth keeping between jobs.
        server.env("VLLM_CACHE_ROOT", cache.join("vllm").display());
        server.env("TRITON_CACHE_DIR", cache.join("triton").display());
        server
            .env("FLASHINFER_WORKSPACE_BASE", cache.display())
            .env("XDG_CACHE_HOME", cache.display());
        if !self.launch.is_in_container {
            self.add_tools(server);
        }
        if self.load.shape().architecture.starts_with("GptOss") {
            server.env(
                VOCABULARY_VARIABLE,
                staging::vocabulary(&self.load.model, &self.launch)?.display(),
            );
        }
        Ok(())
    }

    /// It compiles as it starts, with tools that lie beside it.
    fn add_tools(&self, server: &mut Invocation) {
        let program = Path::new(&self.launch.program);
        let Some(folder) = program.parent() else {
            return;
        };
        server.env(
            "PATH",
            format!(
                "{}:{}",
                os::var("PATH").unwrap_or_default(),
                folder.display()
            ),
        );
        if self.launch.is_installed_by_us {
            // The user's own packages would come before those that llmjob installed.
            server.env("PYTHONNOUSERSITE", 1).env("PYTHONPATH", "");
            for (variable, compiler) in [("CC", "gcc"), ("CXX", "g++")] {
                if folder.join(compiler).exists() {
                    server.env(variable, folder.join(compiler).display());
                }
            }
        }
        // Without its compiled kernels, that sampler needs nvcc, which a node seldom has.
        let lacks_kernels = site_packages(program)
            .is_some_and(|packages| !packages.join("flashinfer_jit_cache").exists());
        if lacks_kernels && os::var(SAMPLER_VARIABLE).is_none() {
            server.env(SAMPLER_VARIABLE, 0);
        }
    }

    /// Whether the model can without an adapter.
    fn can_chat(&self) -> bool {
        let outline = &self.load.model.outline;
        outline.can_chat()
            || has_format_for(outline)
            || EngineOptions::gives_template(&self.launch.arguments)
    }

    /// It reads the model's own settings itself, unless the user's arguments say otherwise.
    fn sampling(&self) -> Sampling {
        let overrides = self
            .users("--override-generation-config")
            .unwrap_or_default();
        let overrides: serde_json::Value = serde_json::from_str(overrides).unwrap_or_default();
        let users = Sampling::from_fn(|name| overrides[name].as_f64());
        match self.users("--generation-config") {
            None | Some("auto") => users.or(self.load.sampling),
            Some(_) => users,
        }
    }

    fn keeps_responses(&self) -> bool {
        let given = self
            .launch
            .env
            .iter()
            .rfind(|pair| pair.key == STORE_VARIABLE);
        let value = given.map(|pair| pair.value.clone());
        value
            .or_else(|| os::var(STORE_VARIABLE))
            .is_some_and(|value| value != "0")
    }
}

#[async_trait]
impl EngineServer for VllmServer {
    /// Across nodes it cannot have a private network, so only a socket keeps others from its API.
    fn listens(&self) -> ListensOn {
        if self.launch.nodes > 1 {
            ListensOn::Socket
        } else {
            ListensOn::PortOrSocket
        }
    }

    fn invocation(&self, listen: &Address) -> Result<Invocation> {
        let mut server = self.command_line()?;
        match listen {
            Address::Tcp { host, port } => server.option("--host", host).option("--port", port),
            Address::Unix(_) => server.option("--uds", listen),
        };
        // Its workers talk to each other too, and must not do so on the cluster's network.
        server
            .env("VLLM_HOST_IP", "127.0.0.1")
            .env("GLOO_SOCKET_IFNAME", "lo")
            .env("NCCL_SOCKET_IFNAME", "lo");
        Ok(server)
    }

    fn invocation_of_rank(&self, listen: &Address, rank: &Rank) -> Result<Invocation> {
        let mut server = self.command_line()?;
        ranks::join(&mut server, self.launch.nodes, rank);
        if rank.number == 0 {
            server.option("--uds", listen);
        } else {
            server.arg("--headless");
        }
        Ok(server)
    }

    fn note(&self, line: &str) -> bool {
        !line.ends_with("\" 200 OK")
    }

    async fn load(&self, client: &EngineClient) -> Result<Proof> {
        client.wait_for("/health").await?;
        for adapter in &self.load.adapters {
            proof::of(
                Prober::new(self, client, &adapter.name),
                &self.load.model.outline,
                false,
            )
            .await?;
        }
        proof::of(
            Prober::new(self, client, &self.launch.name),
            &self.load.model.outline,
            self.can_chat(),
        )
        .await
    }

    async fn version(&self, client: &EngineClient) -> Option<String> {
        Some(
            client.get("/version").await.ok()?.json()["version"]
                .as_str()?
                .into(),
        )
    }

    async fn context(&self, client: &EngineClient) -> Option<u32> {
        let models = client.get("/v1/models").await.ok()?.json();
        models["data"][0]["max_model_len"].as_u64()?.try_into().ok()
    }

    async fn cache(&self, client: &EngineClient) -> Option<PromptCache> {
        let metrics = client.get("/metrics").await.ok()?;
        let metrics = metrics.text();
        let config = metrics
            .lines()
            .find(|line| line.starts_with("vllm:cache_config_info{"))?;
        let number = |name: &str| -> Option<u32> {
            let mut labels = config.split(['{', ',', '}']);
            labels.find_map(|label| {
                label
                    .strip_prefix(name)?
                    .strip_prefix('=')?
                    .trim_matches('"')
                    .parse()
                    .ok()
            })
        };
        let tokens = number("num_gpu_blocks")?.saturating_mul(number("block_size")?);
        Some(PromptCache {
            tokens,
            open_ended_tokens: 0,
            is_pooled: true,
        })
    }

    fn scorer(&self) -> Option<&dyn Scorer> {
        Some(self)
    }

    /// Its workers spin while they wait, so its use of the CPU shows nothing.
    fn counts_steps(&self) -> bool {
        let turns_off = |argument: &String| argument.replace('_', "-") == "--disable-log-stats";
        self.launch.gpus > 0 && !self.launch.arguments.iter().any(turns_off)
    }

    async fn steps(&self, client: &EngineClient) -> Option<u64> {
        let metrics = client.get("/metrics").await.ok()?.success().ok()?;
        let mut hasher = DefaultHasher::new();
        for line in metrics.text().lines() {
            if PROGRESS_METRICS.iter().any(|name| line.starts_with(name)) {
                line.hash(&mut hasher);
            }
        }
        Some(hasher.finish())
    }

    /// A GPU build of vLLM does not start unless the model fits, and a CPU build says so in its version.
    async fn placement(&self, client: &EngineClient) -> Result<DevicePlacement> {
        client.get("/health").await?.success()?;
        let is_cpu_build = self
            .version(client)
            .await
            .is_some_and(|version| version.contains("cpu"));
        Ok(if is_cpu_build {
            DevicePlacement::Cpu("this vLLM is built for the CPU".into())
        } else {
            DevicePlacement::Gpu
        })
    }

    /// Without a parser, it refuses tools on some routes and returns their calls as plain text on others.
    async fn abilities(&self, _client: &EngineClient) -> Option<Abilities> {
        let parser = self.parsers.tools.or(self.users("--tool-call-parser"));
        let reasoning = if EngineOptions::gives_template(&self.launch.arguments) {
            Abilities::default().reasoning
        } else {
            self.load.reasoning()
        };
        Some(Abilities {
            chats: self.can_chat() || templates::are_needed(&self.load),
            embeds: self.load.shape().embeds,
            takes_tools: parser.or(self.users("--config")).is_some(),
            sees: self.load.model.outline.sees(),
            takes_audio: true,
            takes_prefill: true,
            reasoning,
            has_penalties: true,
            keeps_responses: self.keeps_responses(),
            // There it adds the tokenizer's special tokens to the template's, and takes no adapter's template.
            misprompts_responses: tokenizer::frames_texts(&self.load.model.outline.configs)
                || templates::are_needed(&self.load),
            misplaces_late_system: !self.keeps_late_system(),
            sampling: self.sampling(),
        })
    }

    async fn forward(
        &self,
        client: &EngineClient,
        mut request: Request<Bytes>,
        owner: CacheOwner,
    ) -> Result<Response<Body>> {
        if let Err(refusal) = self.adapt(&mut request) {
            return Ok(refusal.into_response());
        }
        owner.salt(&mut request, |_| {});
        loop {
            let response = client.send(request.clone()).await?;
            if response.status() != StatusCode::BAD_REQUEST {
                return Ok(response.map(Body::new));
            }
            let headers = response.headers().clone();
            let reply = EngineReply::of(response).await?;
            if !limits::is_about_length(&reply.text()) {
                return Ok((reply.status, headers, reply.body).into_response());
            }
            let context = self.context(client).await.unwrap_or(self.load.fit.context);
            if !limits::lower_limit(&mut request, context) {
                return Ok(ApiError::too_long(None, context).into_response());
            }
        }
    }
}
