//! A running `llama-server`: its command line, and what its log tells of where the model landed.

use std::path::Path;
use std::sync::Mutex;

use async_trait::async_trait;
use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::BodyExt;
use serde_json::{Value, json};

use super::admission::{Admission, Reservation, Verdict};
use super::grammar;
use super::log::LoadLog;
use super::slots::{Booking, RECENT_SLOTS, Slots};
use super::{host_memory, requests};
use crate::engine::client::EngineReply;
use crate::engine::fit::Fit;
use crate::engine::labels::Scorer;
use crate::engine::proof::{self, Prober, Proof};
use crate::engine::text::check::{self, Evidence};
use crate::engine::text::template::keeps_late_system;
use crate::engine::{
    CacheOwner, DevicePlacement, EngineClient, EngineOptions, EngineServer, Invocation, Launch,
    ListensOn, Load,
};
use crate::error::Result;
use crate::openai::{ApiError, Fields, Sequence};
use crate::os::lock;
use crate::os::sockets::Address;
use crate::store::FileKind;
use crate::store::modelfile::Modelfile;
use crate::store::sentence::Pipeline;
use crate::translate::{Api, items, text};
use crate::types::status::PromptCache;
use crate::types::{Abilities, Reasoning, Sampling};

/// With any of these, the user divides the cache, and llmjob cannot know how much a request may take.
const CACHE_FLAGS: [&str; 6] = [
    "-c",
    "--ctx-size",
    "-np",
    "--parallel",
    "-no-kvu",
    "--no-kv-unified",
];
/// Its default. Several GPUs work on the steps of one batch together.
const BATCH: u32 = 2048;
const LIMIT_FLAGS: [&str; 3] = ["-n", "--predict", "--n-predict"];

pub(super) struct LlamaServer {
    pub modelfile: Modelfile,
    pub launch: Launch,
    pub load: Load,
    log: Mutex<LoadLog>,
    slots: Slots,
    /// `None` if each slot has a cache of its own.
    admission: Option<Admission>,
    /// Whether the model's vectors are not to be scaled to length 1.
    keeps_lengths: bool,
    /// The last grammar that was seen to parse.
    sound_grammar: Mutex<String>,
}

impl LlamaServer {
    pub fn new(launch: Launch, mut load: Load) -> Result<Self> {
        let modelfile = Modelfile::of(&load.model)?;
        let is_cache_flag = |argument: &String| {
            CACHE_FLAGS.contains(&argument.split('=').next().unwrap_or_default())
        };
        if launch.arguments.iter().any(is_cache_flag) {
            (load.fit.context, load.fit.parallel) = load.fit.division();
            load.fit.shared = None;
        }
        let users_limit = LIMIT_FLAGS
            .iter()
            .find_map(|flag| EngineOptions::value_of(flag, &launch.arguments));
        let default_limit = match users_limit {
            Some(limit) => limit.parse().ok(),
            None => modelfile
                .parameters
                .get("num_predict")
                .and_then(|limit| limit.as_u64()?.try_into().ok()),
        };
        Ok(Self {
            modelfile,
            admission: load
                .fit
                .shared
                .map(|cache| Admission::new(cache, load.fit.context, default_limit)),
            slots: Slots::new(load.slots()),
            keeps_lengths: Pipeline::of(&load.model.outline)
                .is_some_and(|pipeline| !pipeline.normalizes),
            launch,
            load,
            log: Mutex::default(),
            sound_grammar: Mutex::default(),
        })
    }

    /// Without a template it would make one up.
    pub fn can_chat(&self) -> bool {
        self.load.model.outline.can_chat() || EngineOptions::gives_template(&self.launch.arguments)
    }

    fn add_cache(&self, server: &mut Invocation) {
        let Fit {
            context, shared, ..
        } = self.load.fit;
        let slots = self.load.slots();
        server.option("--parallel", slots);
        let step = match shared {
            Some(cache) => {
                server
                    .arg("--kv-unified")
                    .option("--ctx-size", cache.tokens);
                // Any new request would move the idle slots to the host's small prompt cache, where long ones are lost.
                server.env("LLAMA_ARG_CACHE_IDLE_SLOTS", 0);
                cache.step
            }
            None => {
                server.option("--ctx-size", u64::from(context) * u64::from(slots));
                self.load.shape().step(context)
            }
        };
        // Where it gives vectors, it cuts a batch down to a step anyway.
        let batch = if self.embeds() {
            step.max(slots)
        } else {
            step.max(BATCH)
        };
        server.option("-b", batch).option("-ub", step);
        host_memory::limit(server, self.load.shape(), slots);
    }

    fn add_task(&self, server: &mut Invocation) {
        let shape = self.load.shape();
        if let Some(projector) = self.load.model.file(FileKind::Projector) {
            server.option("--mmproj", projector.path.display());
        }
        if shape.embeds {
            server.arg(if shape.ranks {
                "--reranking"
            } else {
                "--embeddings"
            });
        } else if self.embeds() {
            server.arg("--embeddings").option("--pooling", "last");
        }
    }

    /// With adapters, an embedding would start from what a slot has cached, whichever adapter made that.
    fn embeds(&self) -> bool {
        self.load.shape().embeds || (self.load.embeds && self.load.adapters.is_empty())
    }

    /// Builds differ in whether a request can ask for this.
    async fn takes_prefill(&self, client: &EngineClient) -> bool {
        const START: &str = "Monday, Tuesday";
        let messages =
            json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": START }]);
        let request = json!({ "messages": messages, "continue_final_message": true, "add_generation_prompt": false });
        let reply = client.post("/apply-template", &request).await;
        let rendered = reply.map(|reply| reply.json()).unwrap_or_default();
        rendered["prompt"]
            .as_str()
            .is_none_or(|prompt| prompt.ends_with(START))
    }

    /// The model's own settings, and those in which the user's arguments have overridden ours.
    fn sampling(&self, in_effect: &Value) -> Sampling {
        let ours = self.load.sampling.or(Sampling::OPENAI).to_map();
        let users = Sampling::from_fn(|name| {
            // It holds them in 32 bits.
            let value: f64 = (in_effect[name].as_f64()? as f32)
                .to_string()
                .parse()
                .ok()?;
            (ours.get(name)?.as_f64()? as f32 != value as f32).then_some(value)
        });
        users.or(self.load.sampling)
    }

    /// Returns the client's error, if its constraint would be ignored.
    async fn check_constraints(
        &self,
        request: &mut Request<Bytes>,
        client: &EngineClient,
    ) -> Result<Option<ApiError>> {
        let is_own_route = !request.uri().path().starts_with("/v1/");
        if !is_own_route && memchr::memmem::find(request.body(), b"\"grammar\"").is_none() {
            return Ok(None);
        }
        let mut fields = Fields::parse(request.body()).unwrap_or_default();
        if is_own_route && fields.has("json_schema") {
            if let Err(refusal) = grammar::rewrite_schema(&mut fields) {
                return Ok(Some(refusal));
            }
            *request.body_mut() = fields.to_bytes();
        }
        let given: String = fields.get("grammar").unwrap_or_default();
        if given.is_empty() || given == *lock(&self.sound_grammar) {
            return Ok(None);
        }
        let _booking = self.slots.book_any();
        if !grammar::parses(&given, client).await? {
            return Ok(Some(ApiError::invalid("llama.cpp cannot parse this `grammar`: it must be GBNF, with a rule called root").of_field("grammar")));
        }
        *lock(&self.sound_grammar) = given;
        Ok(None)
    }

    /// A reranker takes no tokens, so it is given only texts that it splits as the model's tokenizer does.
    async fn check_ranked_texts(
        &self,
        request: &Request<Bytes>,
        client: &EngineClient,
    ) -> Result<Option<ApiError>> {
        let Some(tokenizer) = self
            .load
            .preprocessor
            .encoder()
            .filter(|_| request.uri().path().ends_with("/rerank"))
        else {
            return Ok(None);
        };
        let fields = Fields::parse(request.body()).unwrap_or_default();
        let [query, documents, others] =
            ["query", "documents", "texts"].map(|name| fields.value(name));
        let texts = Vec::from_iter(
            [&query]
                .into_iter()
                .chain(items(&documents))
                .chain(items(&others))
                .map(text),
        )
        .join("\n");
        let reply = client
            .post("/tokenize", &json!({ "content": texts }))
            .await?
            .success()?
            .json();
        if reply["tokens"] == json!(tokenizer.encode_bare(&texts)?) {
            return Ok(None);
        }
        let message = "llama.cpp would split these texts into other tokens than the model was trained on: serve its safetensors with --engine vllm";
        Ok(Some(ApiError::invalid(message).of_field("documents")))
    }

    /// With a few slots, llama.cpp may choose for a request that has no owner. It then uses its prompt cache too.
    fn book_slot(
        &self,
        request: &mut Request<Bytes>,
        owner: CacheOwner,
        reservation: Option<&Reservation>,
    ) -> Option<Booking> {
        let may_go_stale = reservation.is_some() && self.load.slots() as usize > RECENT_SLOTS;
        let sequence = Sequence::of(request.headers());
        if owner == CacheOwner::default() && !may_go_stale && sequence == Sequence::default() {
            return Some(self.slots.book_any());
        }
        let mut fields = Fields::parse(request.body()).ok()?;
        let tokens = reservation.map_or(0, |reservation| reservation.prompt_tokens);
        let booking = self.slots.book(owner, tokens, sequence, &mut fields);
        *request.body_mut() = fields.to_bytes();
        Some(booking)
    }

    /// Each gets a prompt of one token. The route that erases a slot is closed to a model with a projector.
    async fn empty_stale_slots(&self, client: &EngineClient) {
        let empty = async |(slot, _booking): (usize, Booking)| {
            let request =
                json!({ "prompt": [0], "n_predict": 0, "cache_prompt": false, "id_slot": slot });
            client.post("/completion", &request).await.ok();
        };
        join_all(self.slots.book_stale().into_iter().map(empty)).await;
    }

    fn add_parameters(&self, server: &mut Invocation) {
        let mut parameters = self.modelfile.parameters.clone();
        parameters.extend(self.load.sampling.or(Sampling::OPENAI).to_map());
        server.option("--samplers", requests::SAMPLERS);
        for (name, flag) in requests::PARAMETER_FLAGS {
            if let Some(value) = parameters.get(name).filter(|value| value.is_number()) {
                server.option(flag, value);
            }
        }
        let stops = parameters.get("stop").and_then(|stops| stops.as_array());
        for stop in stops.into_iter().flatten().filter_map(|stop| stop.as_str()) {
            // It reads a backslash as the start of an escape.
            server.option("--reverse-prompt", stop.replace('\\', "\\\\"));
        }
    }

    /// The Modelfile's is always on. The user's are off, until a request names one.
    fn add_adapters(&self, server: &mut Invocation) -> Result<()> {
        let own = self
            .load
            .model
            .file(FileKind::Adapter)
            .map(|file| (file.path.clone(), 1));
        let optional = self
            .load
            .adapters
            .iter()
            .map(|adapter| (adapter.files.path(), 0));
        let mut scaled = Vec::new();
        for (id, (path, scale)) in own.into_iter().chain(optional).enumerate() {
            // A path of the user's may hold the separators of this list.
            let link = self.launch.folder.join(format!("adapter-{id}.gguf"));
            crate::store::link(&path, &link)?;
            scaled.push(format!("{}:{scale}", link.display()));
        }
        if !scaled.is_empty() {
            server.option("--lora-scaled", scaled.join(","));
        }
        if !self.load.adapters.is_empty() {
            // In some builds the prompt cache does not know which adapter filled it.
            server.env("LLAMA_ARG_CACHE_RAM", 0);
            server.env("LLAMA_ARG_CACHE_PROMPT", 0);
        }
        Ok(())
    }

    /// Leaves the body as it is unless the model needs something added.
    fn adapt(&self, request: &mut Request<Bytes>) -> Result<(), ApiError> {
        let path = request.uri().path();
        if !self.can_chat() && !self.load.shape().embeds && requests::is_chat(path) {
            return Err(ApiError::cannot_chat(&self.launch.name));
        }
        if path == "/tokenize" {
            requests::spell_tokenize(request.body_mut())?;
        }
        self.load.preprocessor.apply(request, Value::from)?;

        let path = request.uri().path();
        let keeps_lengths = self.keeps_lengths && path == Api::Embeddings.route();
        let opens_chats = self.modelfile.system.is_some() || !self.modelfile.messages.is_empty();
        if !opens_chats && !keeps_lengths && self.load.adapters.is_empty() {
            return Ok(());
        }
        let Ok(mut fields) = Fields::parse(request.body()) else {
            return Ok(());
        };
        if keeps_lengths && fields.raw("embd_normalize").is_none() {
            fields.set("embd_normalize", &-1);
        }
        if opens_chats {
            requests::open_chat(&mut fields, path, &self.modelfile);
        }
        if !self.load.adapters.is_empty() {
            self.choose_adapters(&mut fields, path)?;
        }
        *request.body_mut() = fields.to_bytes();
        Ok(())
    }

    fn choose_adapters(&self, fields: &mut Fields, path: &str) -> Result<(), ApiError> {
        let named = fields
            .get::<String>("model")
            .and_then(|name| self.load.adapter_named(&name));
        if requests::takes_adapters(path) {
            let own = std::iter::repeat_n(true, self.load.model.outline.count(FileKind::Adapter));
            let optional = (0..self.load.adapters.len()).map(|position| named == Some(position));
            requests::choose_adapters(fields, own.chain(optional));
        } else if named.is_some() && !path.contains("token") {
            return Err(ApiError::invalid(format!(
                "llama.cpp cannot apply an adapter on {path}: use a chat or a completion, or --engine vllm"
            )));
        }
        Ok(())
    }
}

/// Whether the library for CUDA or ROCm lies beside the program, or in its prefix.
fn has_vendors_back_end(program: &Path) -> bool {
    let program = program.canonicalize().unwrap_or_default();
    [
        "libggml-cuda.so",
        "libggml-hip.so",
        "../lib/libggml-cuda.so",
        "../lib/libggml-hip.so",
    ]
    .iter()
    .any(|library| program.with_file_name(library).exists())
}

#[async_trait]
impl EngineServer for LlamaServer {
    fn listens(&self) -> ListensOn {
        ListensOn::Socket
    }

    fn invocation(&self, listen: &Address) -> Result<Invocation> {
        *lock(&self.log) = LoadLog::default();
        let Launch {
            name,
            program,
            threads,
            gpus,
            allow_cpu,
            ..
        } = &self.launch;
        let model = &self.load.model;
        let mut server = Invocation::of(program);
        server
            .option("--model", model.path().display())
            .option("--alias", name);
        server.option("--host", listen).option("--threads", threads);
        // Only verbosity 4 tells where the layers went.
        server.option("-lv", 4).arg("--metrics");
        // With --allow-cpu it is left alone, and offloads as much as fits.
        if *gpus == 0 {
            server.option("--device", "none");
        } else if !allow_cpu {
            server.option("--n-gpu-layers", 999);
        }
        self.add_cache(&mut server);
        self.add_task(&mut server);
        self.add_parameters(&mut server);
        self.add_adapters(&mut server)?;
        server.env(
            "LLAMA_ARG_FIT",
            if *allow_cpu && *gpus > 0 { "on" } else { "off" },
        );
        server.env("LLAMA_ARG_JINJA", 1);
        if let Some(date) = model
            .outline
            .chat_template
            .as_deref()
            .and_then(requests::fixed_date)
        {
            // The variable has been renamed.
            for name in [
                "LLAMA_CHAT_TEMPLATE_KWARGS",
                "LLAMA_ARG_CHAT_TEMPLATE_KWARGS",
            ] {
                server.env(name, json!({ "date_string": date }));
            }
        }
        // It would carry on from a chat's last message whenever that is the assistant's.
        server.env("LLAMA_ARG_PREFILL_ASSISTANT", 0);
        // A backtrace would push the reason for an abort out of the lines that an error quotes.
        server.env("GGML_NO_BACKTRACE", 1);
        // conda-forge's build for CUDA has Vulkan too, which would show it the GPUs that it has not been given.
        if has_vendors_back_end(program.as_ref()) {
            server.env("GGML_DISABLE_VULKAN", 1);
        }
        // Upstream's image and archives keep the libraries beside the program.
        if let Some(folder) = Path::new(program)
            .parent()
            .filter(|folder| folder.join("libllama.so").exists())
        {
            let inherited = crate::os::var("LD_LIBRARY_PATH")
                .map(|path| format!(":{path}"))
                .unwrap_or_default();
            server.env(
                "LD_LIBRARY_PATH",
                format!("{}{inherited}", folder.display()),
            );
        }
        Ok(server)
    }

    /// It refuses `--flag=value`, which is the natural way to write one `--engine-arg`.
    fn spell(&self, argument: &str) -> Vec<String> {
        match argument.split_once('=') {
            Some((flag, value)) if flag.starts_with("--") => vec![flag.into(), value.into()],
            _ => vec![argument.into()],
        }
    }

    fn is_seeded(&self) -> bool {
        self.modelfile.parameters.contains_key("seed")
    }

    fn note(&self, line: &str) -> bool {
        lock(&self.log).note(line)
    }

    async fn load(&self, client: &EngineClient) -> Result<Proof> {
        client.wait_for("/health").await?;
        let prober = Prober::new(self, client, &self.launch.name);
        let proof = proof::of(prober, &self.load.model.outline, self.can_chat()).await?;
        let has_own_template = !EngineOptions::changes_template(&self.launch.arguments);
        check::run(prober, &self.load, has_own_template, Evidence::Tokens).await?;
        lock(&self.log).is_loaded = true;
        Ok(proof)
    }

    /// conda-forge's build calls itself `b1`.
    async fn version(&self, client: &EngineClient) -> Option<String> {
        let told = client.get("/props").await.ok()?.json();
        let told = told["build_info"].as_str()?;
        Some(match (told.split_once('-'), self.launch.version) {
            (Some(("b0" | "b1", commit)), Some(version)) => format!("b{version}-{commit}"),
            _ => told.into(),
        })
    }

    async fn cache(&self, _client: &EngineClient) -> Option<PromptCache> {
        let cache = self.load.fit.shared?;
        Some(PromptCache {
            tokens: cache.tokens,
            open_ended_tokens: cache.share,
            is_pooled: false,
        })
    }

    fn scorer(&self) -> Option<&dyn Scorer> {
        Some(self)
    }

    /// What an older build does not tell is taken to be there.
    async fn abilities(&self, client: &EngineClient) -> Option<Abilities> {
        let told = client.get("/props").await.map(|reply| reply.json());
        let told = told.unwrap_or_default();
        let own_template = self.load.model.outline.chat_template.as_deref();
        let template = told["chat_template"].as_str().or(own_template);
        Some(Abilities {
            chats: self.can_chat(),
            embeds: self.embeds(),
            takes_tools: told["chat_template_caps"]["supports_tools"] != false,
            sees: told["modalities"]["vision"] != false,
            takes_audio: told["modalities"]["audio"] != false,
            takes_prefill: self.takes_prefill(client).await,
            reasoning: Reasoning::of_template(template.unwrap_or_default()),
            has_penalties: true,
            keeps_responses: false,
            misprompts_responses: false,
            misplaces_late_system: !template.is_some_and(keeps_late_system),
            sampling: self.sampling(&told["default_generation_settings"]["params"]),
        })
    }

    async fn placement(&self, client: &EngineClient) -> Result<DevicePlacement> {
        client.get("/health").await?.success()?;
        Ok(lock(&self.log).placement(self.launch.gpus))
    }

    fn counts_steps(&self) -> bool {
        true
    }

    async fn steps(&self, client: &EngineClient) -> Option<u64> {
        let metrics = client.get("/metrics").await.ok()?;
        let count = metrics.text().lines().find_map(|line| {
            line.strip_prefix("llamacpp:n_decode_total ")?
                .parse::<f64>()
                .ok()
        })?;
        Some(count as u64)
    }

    /// An input that is too long to embed is the client's mistake, which llama.cpp reports as its own.
    async fn forward(
        &self,
        client: &EngineClient,
        mut request: Request<Bytes>,
        owner: CacheOwner,
    ) -> Result<Response<Body>> {
        if let Err(refusal) = self.adapt(&mut request) {
            return Ok(refusal.into_response());
        }
        if let Some(refusal) = self.check_constraints(&mut request, client).await? {
            return Ok(refusal.into_response());
        }
        if let Some(refusal) = self.check_ranked_texts(&request, client).await? {
            return Ok(refusal.into_response());
        }

        let mut reservation = None;
        let mut booking = None;
        if requests::uses_slot(request.uri().path()) {
            if let Some(admission) = &self.admission {
                match admission.admit(&mut request, owner, client).await? {
                    Verdict::Admitted(tokens) => reservation = Some(tokens),
                    Verdict::Refused(refusal) => return Ok(refusal.into_response()),
                }
            }
            booking = self.book_slot(&mut request, owner, reservation.as_ref());
            self.empty_stale_slots(client).await;
        }
        let response = client.send(request).await?;
        if response.status().is_success() {
            let watch = move |frame: http_body::Frame<Bytes>| {
                let _held = &reservation;
                if let (Some(booking), Some(output)) = (&mut booking, frame.data_ref()) {
                    booking.note_output(output);
                }
                frame
            };
            return Ok(response.map(|body| Body::new(body.map_frame(watch))));
        }

        let headers = response.headers().clone();
        let reply = EngineReply::of(response).await?;
        let error = &reply.json()["error"];
        if error["type"] == "exceed_context_size_error"
            || reply.text().contains("too large to process")
        {
            let tokens = error["n_prompt_tokens"].as_u64();
            return Ok(ApiError::too_long(tokens, self.load.fit.context).into_response());
        }
        Ok((reply.status, headers, reply.body).into_response())
    }
}
