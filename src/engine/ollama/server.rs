//! A running Ollama: its model, where that landed, and the requests that it is given.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use std::time::{Duration, Instant};

use async_trait::async_trait;
use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, Response, StatusCode, Uri};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use super::answers::Answers;
use super::import::import;
use super::template::{self, Renderer};
use super::{encoder, lacks_jinja, native, private, turn};
use crate::engine::client::EngineReply;
use crate::engine::llamacpp::host_memory;
use crate::engine::proof::{self, Prober, Proof};
use crate::engine::text::check::{self, Evidence};
use crate::engine::text::template::keeps_late_system;
use crate::engine::{
    CacheOwner, DevicePlacement, EngineClient, EngineServer, Invocation, Launch, Load,
};
use crate::error::{Error, Result};
use crate::openai::{self, ApiError, Fields};
use crate::os;
use crate::os::sockets::Address;
use crate::store::modelfile::Modelfile;
use crate::store::{File, FileKind};
use crate::translate::{Api, items, shared};
use crate::types::{Abilities, Reasoning, slug};

const UNLOAD_TIMEOUT: Duration = Duration::from_secs(60);
const RUNNER_DEATHS: [&str; 2] = [
    "runner has unexpectedly stopped",
    "runner process has terminated",
];

pub(super) struct OllamaServer {
    launch: Launch,
    load: Load,
    modelfile: Modelfile,
    /// Each request holds a clone until it is answered.
    unanswered: Arc<()>,
    /// Whether it has started a runner of its own making, as opposed to llama.cpp's.
    has_own_runner: AtomicBool,
    reasoning: OnceLock<Reasoning>,
    /// Set once this Ollama is known to be one that cannot apply the model's template.
    renderer: OnceLock<Renderer>,
    /// Whose prompts the loaded model has cached. Each request holds it for reading until it is answered.
    cache_owner: Arc<RwLock<CacheOwner>>,
}

/// A model's name, if Ollama accepts it, or else one like it.
fn accepted(name: &str) -> String {
    let parts: Vec<_> = name.split(':').collect();
    let is_plain = parts
        .iter()
        .all(|part| slug(part, "._-") == part.to_ascii_lowercase());
    if parts.len() <= 2 && is_plain && !matches!(parts.get(1), Some(&("cloud" | "local"))) {
        return name.into();
    }
    slug(name, "._-")
}

impl OllamaServer {
    pub fn new(launch: Launch, load: Load) -> Result<Self> {
        let mut modelfile = Modelfile::of(&load.model)?;
        modelfile.parameters.extend(load.sampling.to_map());
        Ok(Self {
            modelfile,
            cache_owner: Arc::default(),
            launch,
            load,
            unanswered: Arc::default(),
            has_own_runner: AtomicBool::new(false),
            reasoning: OnceLock::new(),
            renderer: OnceLock::new(),
        })
    }

    /// The files that Ollama is to load.
    async fn ggufs(&self) -> Result<Vec<File>> {
        let mut ggufs: Vec<_> = self
            .load
            .model
            .files
            .iter()
            .filter(|file| file.role.is_gguf())
            .cloned()
            .collect();
        let (preprocessor, copy) = (
            self.load.preprocessor.clone(),
            self.launch.folder.join("encoder.gguf"),
        );
        os::blocking(move || {
            if let (Some(tokenizer), Some(weights)) = (preprocessor.encoder(), ggufs.first_mut()) {
                encoder::copy_with_numbered_tokens(&weights.path, tokenizer, &copy)?;
                weights.path = copy;
            }
            Ok(ggufs)
        })
        .await
    }

    /// Creates the model, alone or with an adapter, and makes it work.
    async fn create(
        &self,
        client: &EngineClient,
        served_name: &str,
        adapter: Option<&File>,
    ) -> Result<Proof> {
        let mut ggufs = self.ggufs().await?;
        ggufs.extend(adapter.map(|file| File {
            role: FileKind::Adapter,
            ..file.clone()
        }));
        let request = self.recipe(&accepted(served_name));
        import(
            client,
            &private::models_in(&self.launch.folder),
            &ggufs,
            request,
        )
        .await?;

        let outline = &self.load.model.outline;
        proof::of(
            Prober::new(self, client, served_name),
            outline,
            outline.can_chat(),
        )
        .await
    }

    /// The Modelfile's lines, and our own settings.
    fn recipe(&self, name: &str) -> Value {
        let Modelfile {
            template,
            system,
            messages,
            parameters,
            config,
        } = &self.modelfile;
        let mut parameters = parameters.clone();
        native::count_whole_context(&mut parameters, self.load.fit.context);
        parameters.insert("num_ctx".into(), self.load.fit.context.into());
        parameters.insert("num_thread".into(), self.launch.threads.into());
        if self.launch.gpus == 0 {
            parameters.insert("num_gpu".into(), 0.into());
        }
        if self.renderer.get().is_some() {
            return json!({ "model": name, "stream": false, "parameters": parameters, "template": template::VERBATIM });
        }
        json!({ "model": name, "stream": false, "parameters": parameters, "template": template, "system": system,
            "messages": messages, "renderer": config.get("renderer"), "parser": config.get("parser"),
        })
    }

    /// Returns what puts the answer back in OpenAI's API, if the request was in that.
    fn adapt(
        &self,
        request: &mut Request<Bytes>,
        wants_new_turn: bool,
    ) -> Result<Option<Answers>, ApiError> {
        let Ok(mut fields) = Fields::parse(request.body()) else {
            return Ok(None);
        };
        let adapter = fields
            .get::<String>("model")
            .and_then(|name| self.load.adapters.get(self.load.adapter_named(&name)?));
        let model = adapter.map_or(&self.launch.name, |adapter| &adapter.name);
        let outline = &self.load.model.outline;
        let mut answers = None;
        if let Some(api @ (Api::Chat | Api::Completions | Api::Embeddings)) =
            Api::at(request.uri().path())
        {
            if api == Api::Chat && !outline.can_chat() && !outline.shape.embeds {
                return Err(ApiError::cannot_chat(&self.launch.name));
            }
            let settings = native::NativeSettings {
                context: self.load.fit.context,
                parameters: &self.modelfile.parameters,
                reasoning: self.reasoning.get().copied().unwrap_or(Reasoning::Never),
            };
            answers = Some(Answers::to(api, &fields, model));
            let (own_api, translated) = native::translate(api, &fields, &settings)?;
            *request.uri_mut() = Uri::from_static(own_api.route());
            fields = translated;
        }
        fields.set("model", &accepted(model));
        native::confine(&mut fields, self.load.fit.context);
        let api = Api::at(request.uri().path());
        if let (Some(renderer), Some(api)) = (self.renderer.get(), api) {
            renderer.apply(api, &mut fields, &self.modelfile, wants_new_turn)?;
        }
        // A base model's prompt passes through no template.
        if api == Some(Api::OllamaGenerate)
            && outline.is_conversion()
            && !outline.can_chat()
            && !fields.has("context")
        {
            fields.set("raw", &true);
        }
        *request.body_mut() = fields.to_bytes();
        self.load.preprocessor.apply(request, encoder::spell)?;
        Ok(answers)
    }

    /// It reports some of a client's mistakes as its own.
    fn explain(&self, failure: &EngineReply) -> ApiError {
        let error = ApiError::of_engine(failure.status, &failure.body);
        let says = |words| error.message().contains(words);
        if says("context length") || says("context size") {
            ApiError::too_long(None, self.load.fit.context)
        } else if says("must be of type") || says("invalid JSON schema") {
            ApiError::invalid(error.message())
        } else {
            error
        }
    }

    /// It holds the weights with one adapter and one cache at a time, and loads them again for another.
    fn may_be_reloading(&self) -> bool {
        let is_shared = self
            .cache_owner
            .try_read()
            .map_or(true, |owner| *owner != CacheOwner::default());
        is_shared || (!self.load.adapters.is_empty() && Arc::strong_count(&self.unanswered) > 1)
    }

    /// Ollama cannot keep caches apart, nor empty one. So owners take turns, and the model is unloaded between them.
    async fn take_turn(
        &self,
        client: &EngineClient,
        owner: CacheOwner,
    ) -> Result<OwnedRwLockReadGuard<CacheOwner>> {
        let current = self.cache_owner.clone().read_owned().await;
        if *current == owner {
            return Ok(current);
        }
        drop(current);
        let mut current = self.cache_owner.clone().write_owned().await;
        if *current != owner {
            self.unload(client).await?;
            *current = owner;
        }
        Ok(current.downgrade())
    }

    async fn unload(&self, client: &EngineClient) -> Result<()> {
        let started = Instant::now();
        while let Some(name) =
            client.get("/api/ps").await?.success()?.json()["models"][0]["name"].as_str()
        {
            if started.elapsed() > UNLOAD_TIMEOUT {
                return Err(Error::new("Ollama does not unload the model"));
            }
            client
                .post("/api/generate", &json!({ "model": name, "keep_alive": 0 }))
                .await?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }
}

/// Whether a chat in OpenAI's API ends with an answer, and asks for another.
fn wants_new_turn(request: &Request<Bytes>) -> bool {
    let fields = Fields::parse(request.body()).unwrap_or_default();
    request.uri().path() == Api::Chat.route()
        && !fields.has("continue_final_message")
        && shared::roles(&fields)
            .is_some_and(|roles| roles.last().is_some_and(|role| role == "assistant"))
}

#[async_trait]
impl EngineServer for OllamaServer {
    fn invocation(&self, listen: &Address) -> Result<Invocation> {
        let mut server = private::invocation(&self.launch.program, &self.launch.folder, listen);
        server
            .env("OLLAMA_CONTEXT_LENGTH", self.load.fit.context)
            .env("OLLAMA_NUM_PARALLEL", self.load.slots());
        server
            .env("OLLAMA_KEEP_ALIVE", -1)
            .env("OLLAMA_LOAD_TIMEOUT", "1h");
        host_memory::limit(&mut server, self.load.shape(), self.load.slots());
        Ok(server)
    }

    fn is_seeded(&self) -> bool {
        self.modelfile.parameters.contains_key("seed")
    }

    fn note(&self, line: &str) -> bool {
        // It also starts such runners to look for GPUs, but gives them no model.
        if line.contains("--ollama-engine --model") || line.contains("runner --model") {
            self.has_own_runner
                .store(line.contains("--ollama-engine"), Relaxed);
        }
        !(line.starts_with("[GIN]") && line.contains("| 200 |"))
    }

    async fn load(&self, client: &EngineClient) -> Result<Proof> {
        client.wait_for("/").await?;
        let version = self
            .version(client)
            .await
            .and_then(|version| version.parse().ok());
        if lacks_jinja(version)
            && let Some(renderer) = Renderer::of(&self.load.model, &self.modelfile)?
        {
            self.renderer.get_or_init(|| renderer);
        }
        for adapter in &self.load.adapters {
            self.create(client, &adapter.name, adapter.files.file(FileKind::Weights))
                .await?;
        }
        let proof = self.create(client, &self.launch.name, None).await?;
        check::run(
            Prober::new(self, client, &self.launch.name),
            &self.load,
            true,
            Evidence::Count,
        )
        .await?;
        Ok(proof)
    }

    async fn version(&self, client: &EngineClient) -> Option<String> {
        Some(
            client.get("/api/version").await.ok()?.json()["version"]
                .as_str()?
                .into(),
        )
    }

    /// What an older version does not tell is taken to be there.
    async fn abilities(&self, client: &EngineClient) -> Option<Abilities> {
        let question = json!({ "model": accepted(&self.launch.name) });
        let shown = client.post("/api/show", &question).await;
        let shown = shown.map(|reply| reply.json()).unwrap_or_default();
        let capabilities = &shown["capabilities"];
        let has = |name| capabilities.is_null() || items(capabilities).contains(&json!(name));
        let outline = &self.load.model.outline;
        let template = outline.chat_template.as_deref().unwrap_or_default();
        let reasoning = match Reasoning::of_template(template) {
            _ if !has("thinking") => Reasoning::Never,
            _ if outline.shape.architecture.replace('-', "") == "gptoss" => Reasoning::ByEffort,
            Reasoning::Never => Reasoning::OnOrOff,
            told => told,
        };
        Some(Abilities {
            chats: outline.can_chat(),
            embeds: self.load.embeds,
            takes_tools: has("tools"),
            sees: has("vision"),
            takes_audio: has("audio"),
            takes_prefill: self.renderer.get().is_some(),
            reasoning: *self.reasoning.get_or_init(|| reasoning),
            has_penalties: !self.has_own_runner.load(Relaxed),
            keeps_responses: false,
            misprompts_responses: false,
            // For its own templates, it gathers every system message at the start.
            misplaces_late_system: self.renderer.get().is_none() || !keeps_late_system(template),
            sampling: self.load.sampling,
        })
    }

    async fn placement(&self, client: &EngineClient) -> Result<DevicePlacement> {
        let was_changing = self.may_be_reloading();
        let running = client.get("/api/ps").await?.success()?.json();
        let bytes = |field: &str| running["models"][0][field].as_u64();
        Ok(match (bytes("size"), bytes("size_vram").unwrap_or(0)) {
            (None, _) if was_changing || self.may_be_reloading() => DevicePlacement::Unknown,
            (None, _) => DevicePlacement::Unloaded,
            (Some(_), 0) => DevicePlacement::Cpu("Ollama put none of the model on the GPU".into()),
            (Some(size), on_gpu) if on_gpu >= size => DevicePlacement::Gpu,
            (Some(size), on_gpu) => DevicePlacement::Spilled(format!(
                "Ollama put {}% of the model on the GPU",
                on_gpu.saturating_mul(100) / size
            )),
        })
    }

    async fn forward(
        &self,
        client: &EngineClient,
        mut request: Request<Bytes>,
        owner: CacheOwner,
    ) -> Result<Response<Body>> {
        let _unanswered = self.unanswered.clone();
        let is_inference = Api::at(request.uri().path()).is_some();
        let wants_new_turn = wants_new_turn(&request);
        let answers = match self.adapt(&mut request, wants_new_turn) {
            Ok(answers) => answers,
            Err(refusal) => return Ok(refusal.into_response()),
        };
        // A model that only embeds caches nothing.
        let turn = if is_inference && !self.load.shape().embeds {
            Some(self.take_turn(client, owner).await?)
        } else {
            None
        };
        if wants_new_turn && self.renderer.get().is_none() {
            let mut chat = Fields::parse(request.body()).unwrap_or_default();
            if let Some(refusal) = turn::close_last(&mut chat, client).await? {
                return Ok(refusal.into_response());
            }
            *request.body_mut() = chat.to_bytes();
        }
        let keeping_turn = |body: Body| {
            Body::new(body.map_frame(move |frame| {
                let _held = &turn;
                frame
            }))
        };
        let response = client.send(request).await?;
        if !response.status().is_success() {
            let reply = EngineReply::of(response).await?;
            // Ollama itself lives on, and starts another runner for the next request.
            let is_death = |words: &&str| reply.text().contains(words);
            if reply.status == StatusCode::INTERNAL_SERVER_ERROR
                && RUNNER_DEATHS.iter().any(is_death)
            {
                return Err(Error::new("Ollama's runner has died"));
            }
            return Ok(self.explain(&reply).into_response());
        }
        let Some(answers) = answers else {
            return Ok(response.map(|body| keeping_turn(Body::new(body))));
        };
        if openai::is_stream(response.headers()) {
            let events = keeping_turn(answers.stream(response.into_body()));
            return Ok(([(CONTENT_TYPE, "text/event-stream")], events).into_response());
        }
        let whole = answers.whole(&EngineReply::of(response).await?.body);
        Ok(axum::Json(whole).into_response())
    }
}
