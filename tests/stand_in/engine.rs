//! A stand-in for an inference server. Run as `llama-server` or `ollama` it imitates that engine's start-up and
//! reports; otherwise it takes `--port N`, and `--public` to listen on every address.
//!
//! Its answer is " 0 1 2 ...". If the temperature is above 0, each number also carries the seed, or a random one.
//!
//! Variables: `PLACEMENT` (full, partial, none), `CONTINUES=0`, `SLOTS`, `LOAD_MS`, `ORPHAN=1` (start a child that
//! ignores TERM), `CRASH=1` (exit at once), `FLOOD=1` (print 10 MB at once), `MOST_TOKENS` (run out of memory with a
//! larger cache), `COMPILES=1` (write a kernel into vLLM's cache, unless it is there), `PRINT` (lines to print as it
//! starts), `ONLY` (the one route that it serves), `CODER` (see [`coder`]),
//! `VERSION`, and `NOTES` (a folder for what a test wants to know).
//!
//! Request fields: `pace_ms`, `busy` (spin while pacing), `die_after` (exit after that many tokens, once for each
//! `user`), `crash` (exit, every time), `quiet_after` (end the stream there as if all were well), `unframed` (end the
//! response by closing the connection), `status` (until the note `mended` exists, or only the first `times`), `stamp`
//! (tokens are their send times), `padding` (that many more bytes in a whole answer), `field` (the delta's key),
//! `hold_after` (wait for the note `go` after that many tokens), and `raw` (hex chunks to send as they are; `null`
//! waits for the same note).
//! A first message that is a JSON object gives such fields too, since some routers drop those that they do not know.
//! One that starts with `say ` is answered with the rest. A message or a text to embed that starts with `reply ` gets
//! the rest as its whole body. Each word is a token.

mod coder;
mod ranks;

use std::convert::Infallible;
use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

const MARK: &str = "<token>";

static SLOTS: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(var("SLOTS").parse().unwrap_or(1 << 20)));
static CONTINUES: LazyLock<bool> = LazyLock::new(|| var("CONTINUES") != "0");
static GPU: LazyLock<String> =
    LazyLock::new(|| format!("{}/{}", var("SLURMD_NODENAME"), var("CUDA_VISIBLE_DEVICES")));

fn var(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn note_path(name: &str) -> PathBuf {
    PathBuf::from(var("NOTES")).join(name)
}

fn note(name: &str, line: impl std::fmt::Display) {
    if let Some(Ok(mut file)) = (!var("NOTES").is_empty()).then(|| {
        std::fs::File::options()
            .create(true)
            .append(true)
            .open(note_path(name))
    }) {
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let flag = |name: &str| {
        arguments
            .iter()
            .position(|word| word == name)
            .map(|at| arguments[at + 1].clone())
    };
    if arguments.iter().any(|word| word == "--version") {
        return print_version(&arguments[0]);
    }
    note("pids", std::process::id());
    let tokens = flag("--ctx-size")
        .or(flag("--max-model-len"))
        .filter(|tokens| tokens != "auto")
        .map(|tokens| tokens.parse::<u64>().unwrap());
    if var("MOST_TOKENS")
        .parse()
        .is_ok_and(|most| tokens > Some(most))
    {
        eprintln!("ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory");
        std::process::exit(1);
    }
    let kernel = PathBuf::from(var("VLLM_CACHE_ROOT")).join("kernel");
    if !var("COMPILES").is_empty() && !kernel.exists() {
        std::fs::create_dir_all(var("VLLM_CACHE_ROOT")).unwrap();
        std::fs::write(kernel, vec![1; 1 << 20]).unwrap();
        note("compiled", "");
    }
    eprint!("{}", var("PRINT"));
    assert!(var("CRASH").is_empty(), "the stand-in was told to crash");
    if !var("ORPHAN").is_empty() {
        let script = "trap '' TERM; echo $$ >>$NOTES/orphans; exec sleep 600";
        std::process::Command::new("setsid")
            .args(["--fork", "sh", "-c", script])
            .status()
            .unwrap();
    }
    if !var("FLOOD").is_empty() {
        std::thread::spawn(|| {
            for line in 0..10_000 {
                eprintln!("{line:0>1000}");
            }
            note("flooded", "");
        });
    }
    ranks::meet(flag).await;
    tokio::time::sleep(Duration::from_millis(var("LOAD_MS").parse().unwrap_or(0))).await;
    let (layers, on_gpu) = match var("PLACEMENT").as_str() {
        "partial" => (20, 600),
        "none" => (0, 0),
        _ => (33, 1000),
    };
    if layers > 0 {
        eprintln!("0.00.726.900 I load_tensors: offloaded {layers}/33 layers to GPU");
        eprintln!("0.00.726.935 I load_tensors:        CUDA0 model buffer size =  4403.49 MiB");
    }
    eprintln!(
        "0.00.726.940 I load_tensors:   CPU_Mapped model buffer size =   281.81 MiB \x1b[31m<b>bold</b>"
    );
    let has_projector = flag("--mmproj").is_some();
    let router = Router::new()
        .route("/v1/chat/completions", post(chat))
        .route("/v1/own", post(chat))
        .route("/v1/embeddings", post(embed))
        .route(
            "/v1/completions",
            post(async || Json(json!({ "choices": [{ "text": " 0" }] }))),
        )
        .route("/v1/labels", post(labels))
        .route("/v1/audio/transcriptions", post(transcribe))
        .route("/v1/echo", post(echo))
        .route("/tokenize", post(echo))
        .route(
            "/props",
            get(async move || {
                let template = (!var("CODER").is_empty()).then_some(coder::TEMPLATE);
                Json(
                    json!({ "modalities": { "vision": has_projector }, "chat_template": template }),
                )
            }),
        )
        .route("/api/chat", post(native_chat))
        .route(
            "/api/embed",
            post(async || Json(json!({ "embeddings": [[1.0, 0.5]] }))),
        )
        .route("/api/create", post(async || "{}"))
        .route(
            "/api/ps",
            get(async move || Json(json!({ "models": [{ "size": 1000, "size_vram": on_gpu }] }))),
        )
        .fallback(get(async || "{}"))
        .layer(DefaultBodyLimit::disable());
    let only = |route: &str, answer: Value| {
        Router::new()
            .route(route, post(async || Json(answer)))
            .fallback(get(async || "{}"))
    };
    let router = match var("ONLY").as_str() {
        route @ "/v1/audio/transcriptions" => only(route, json!({ "text": "" })),
        route @ "/v1/rerank" => only(
            route,
            json!({ "results": [{ "index": 0, "relevance_score": 0.5 }] }),
        ),
        _ => router,
    };
    match flag("--uds")
        .or(flag("--host"))
        .filter(|host| host.ends_with(".sock"))
    {
        Some(path) => axum::serve(tokio::net::UnixListener::bind(path).unwrap(), router)
            .await
            .unwrap(),
        None => {
            let ip = if arguments.iter().any(|word| word == "--public") {
                "0.0.0.0"
            } else {
                "127.0.0.1"
            };
            let address =
                flag("--port").map_or_else(|| var("OLLAMA_HOST"), |port| format!("{ip}:{port}"));
            let listener = tokio::net::TcpListener::bind(address).await.unwrap();
            axum::serve(
                listener.tap_io(|stream| stream.set_nodelay(true).unwrap()),
                router,
            )
            .await
            .unwrap();
        }
    }
}

fn print_version(program: &str) {
    let version = |usual: &str| std::env::var("VERSION").unwrap_or(usual.into());
    if program.ends_with("ollama") {
        println!("ollama version is {}", version("0.32.15"));
    } else {
        eprintln!("version: {} (0000000)", version("9222"));
    }
}

async fn echo(headers: HeaderMap, body: Bytes) -> Json<Value> {
    let headers: Vec<_> = headers.keys().map(|name| name.as_str()).collect();
    let (arguments, env): (Vec<_>, Vec<_>) = (
        std::env::args().collect(),
        std::env::vars().map(|(k, v)| format!("{k}={v}")).collect(),
    );
    let request: Value = serde_json::from_slice(&body).unwrap_or_default();
    let tokens = vec![
        0;
        request["prompt"]
            .as_str()
            .unwrap_or_default()
            .split_whitespace()
            .count()
    ];
    Json(
        json!({ "bytes": body.len(), "headers": headers, "arguments": arguments, "env": env, "tokens": tokens }),
    )
}

/// Each clip says "heard" in its second second.
async fn transcribe(_clip: Bytes) -> Json<Value> {
    Json(json!({ "text": " heard", "segments": [{ "start": 1.0, "end": 2.0, "text": " heard" }] }))
}

/// A label that the last message ends with gets 3/8, and any other 1/8.
async fn labels(Json(request): Json<Value>) -> Json<Value> {
    let prompt = request["messages"].as_array().unwrap().last().unwrap()["content"]
        .as_str()
        .unwrap();
    let score = |label: &Value| json!({ "label": label, "probability": if prompt.ends_with(label.as_str().unwrap()) { 0.375 } else { 0.125 } });
    Json(
        json!({ "labels": Vec::from_iter(request["labels"].as_array().unwrap().iter().map(score)), "usage": { "prompt_tokens": 10 } }),
    )
}

fn events(chunks: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    (
        [("content-type", "text/event-stream")],
        Body::from_stream(chunks.map(Ok::<_, Infallible>)),
    )
        .into_response()
}

async fn raw_chunk(chunk: Value) -> Bytes {
    tokio::time::sleep(Duration::from_millis(2)).await;
    if chunk.is_null() {
        wait_for_go().await;
    }
    hex::decode(chunk.as_str().unwrap_or_default())
        .unwrap()
        .into()
}

/// One answer under way. It leaves a note if its client leaves first.
struct Answer {
    next: u64,
    end: u64,
    suffix: String,
    pace: Duration,
    busy: bool,
    stamp: bool,
    hold_after: Option<u64>,
    /// After which token to exit, and the note that says that this has been done.
    death: Option<(u64, String)>,
}

impl Answer {
    fn new(request: &Value, next: u64, end: u64, suffix: String) -> Self {
        let once = || format!("died-{}", request["user"].as_str().unwrap_or_default());
        Self {
            pace: Duration::from_millis(request["pace_ms"].as_u64().unwrap_or(0)),
            busy: request["busy"] == true,
            stamp: request["stamp"] == true,
            hold_after: request["hold_after"].as_u64(),
            death: request["die_after"].as_u64().map(|after| (after, once())),
            next,
            end,
            suffix,
        }
    }

    async fn token(&mut self) -> Option<String> {
        if let Some((_, once)) = self
            .death
            .as_ref()
            .filter(|(after, once)| *after == self.next && !note_path(once).exists())
        {
            note(once, "");
            // What has been written must reach the client first.
            tokio::time::sleep(Duration::from_millis(100)).await;
            std::process::exit(1);
        }
        (self.next < self.end).then_some(())?;
        if self.hold_after == Some(self.next) {
            wait_for_go().await;
        }
        if self.busy {
            let started = Instant::now();
            while started.elapsed() < self.pace {
                tokio::task::yield_now().await;
            }
        } else if !self.pace.is_zero() {
            tokio::time::sleep(self.pace).await;
        }
        self.next += 1;
        if self.stamp {
            return Some(format!(
                "@{}",
                std::time::UNIX_EPOCH.elapsed().unwrap().as_micros()
            ));
        }
        Some(format!(" {}{}", self.next - 1, self.suffix))
    }
}

async fn wait_for_go() {
    while !note_path("go").exists() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if self.next < self.end {
            note("left", self.next);
        }
    }
}

async fn chat(Json(request): Json<Value>) -> Response {
    if let Some(response) = coder::answer(&request).await {
        return response;
    }
    let is_unframed = request["unframed"] == true;
    let mut response = answer(request).await;
    if is_unframed {
        *response.version_mut() = axum::http::Version::HTTP_10;
    }
    response
}

/// Whether a request that asks for an error is still to get it.
fn is_failing(request: &Value) -> bool {
    let failures = format!("failures-{}", request["status"]);
    let so_far = std::fs::read_to_string(note_path(&failures))
        .unwrap_or_default()
        .lines()
        .count() as u64;
    note(&failures, "");
    request["times"].as_u64().is_none_or(|times| so_far < times) && !note_path("mended").exists()
}

/// Ollama's own route, for a whole answer or `raw` lines.
async fn native_chat(Json(request): Json<Value>) -> Response {
    if let Some(chunks) = request["raw"].as_array() {
        let lines = stream::iter(chunks.clone())
            .then(raw_chunk)
            .map(Ok::<_, Infallible>);
        return (
            [("content-type", "application/x-ndjson")],
            Body::from_stream(lines),
        )
            .into_response();
    }
    let count = request["options"]["num_predict"].as_u64().unwrap_or(8);
    let text: String = (0..count).map(|token| format!(" {token}")).collect();
    Json(
        json!({ "message": { "content": text }, "done": true, "done_reason": "length", "eval_count": count }),).into_response()
}

fn scripted(text: &Value) -> Option<Response> {
    let body = text.as_str()?.strip_prefix("reply ")?.to_owned();
    Some(([("content-type", "application/json")], body).into_response())
}

/// Each text's vector starts with its length.
async fn embed(Json(request): Json<Value>) -> Response {
    let input = &request["input"];
    let texts = input.as_array().cloned().unwrap_or(vec![input.clone()]);
    if let Some(response) = texts.iter().find_map(scripted) {
        return response;
    }
    if texts.contains(&json!("")) {
        return (
            StatusCode::BAD_REQUEST,
            Json(json!({ "error": { "message": "a text is empty" } })),
        )
            .into_response();
    }
    let item = |(index, text): (usize, &Value)| json!({ "index": index, "embedding": [text.as_str().map_or(0, str::len), 0.5] });
    Json(json!({ "data": Vec::from_iter(texts.iter().enumerate().map(item)) })).into_response()
}

async fn answer(mut request: Value) -> Response {
    if let Some(response) = scripted(&request["messages"][0]["content"]) {
        return response;
    }
    let content = &request["messages"][0]["content"];
    let said = content
        .as_str()
        .and_then(|prompt| prompt.strip_prefix("say "));
    let repeated = content[0]["image_url"]["url"]
        .as_str()
        .filter(|_| content[1]["text"] == "repeat");
    if let Some(text) = said.or(repeated) {
        let choice = json!({ "message": { "content": text }, "finish_reason": "stop" });
        return Json(json!({ "choices": [choice], "usage": { "completion_tokens": 1 } }))
            .into_response();
    }
    let prompt = request["messages"][0]["content"]
        .as_str()
        .filter(|prompt| prompt.starts_with('{'));
    if let Some(Ok(Value::Object(fields))) = prompt.map(serde_json::from_str) {
        request.as_object_mut().unwrap().extend(fields);
    }
    if let Some(chunks) = request["raw"].as_array() {
        return events(stream::iter(chunks.clone()).then(raw_chunk));
    }
    if request["crash"] == true {
        std::process::exit(1);
    }
    if let Some(status) = request["status"].as_u64().filter(|_| is_failing(&request)) {
        return (
            StatusCode::from_u16(status as u16).unwrap(),
            Json(json!({ "error": { "message": "as asked" } })),
        )
            .into_response();
    }
    if request["max_tokens"] == 100_000 {
        note("begun", "");
    }
    let slot = SLOTS.acquire().await.unwrap();
    let last = &request["messages"]
        .as_array()
        .and_then(|all| all.last().cloned())
        .unwrap_or_default();
    let begun = last["content"]
        .as_str()
        .filter(|_| last["role"] == "assistant" && *CONTINUES);
    let first = begun.map_or(0, |text| text.split_whitespace().count() as u64);
    let limit = request["max_tokens"]
        .as_u64()
        .or(request["max_completion_tokens"].as_u64());
    let count = limit.unwrap_or(8);
    let finish_reason = if limit.is_some() { "length" } else { "stop" };
    let seed = request["seed"]
        .as_u64()
        .unwrap_or_else(|| getrandom::u32().unwrap().into());
    let suffix = if request["temperature"].as_f64() > Some(0.0) {
        format!(":{seed}")
    } else {
        String::new()
    };
    let usage = json!({ "prompt_tokens": 10 + first, "completion_tokens": count, "total_tokens": 10 + first + count });
    let head = json!({ "id": format!("c{}", getrandom::u32().unwrap()), "created": 1, "model": request["model"], "system_fingerprint": *GPU });
    let mut answer = Answer::new(&request, first, first + count, suffix);
    if request["stream"] != true {
        let mut text = String::new();
        let mut reply = head;
        if let Some(length) = request["padding"].as_u64() {
            reply["padding"] = "x".repeat(length as usize).into();
        }
        while let Some(token) = answer.token().await {
            text += &token;
        }
        reply["choices"] = json!([{ "index": 0, "message": { "role": "assistant", "content": text }, "finish_reason": finish_reason }]);
        (reply["object"], reply["usage"]) = ("chat.completion".into(), usage);
        return Json(reply).into_response();
    }
    let head = head.to_string();
    let event = move |fields: String| {
        format!(
            "data: {},\"object\":\"chat.completion.chunk\",{fields}}}\n\n",
            &head[..head.len() - 1]
        )
    };
    let choices = request["n"].as_u64().unwrap_or(1);
    let each = move |fields: &dyn Fn(u64) -> String| {
        (0..choices)
            .map(|index| format!("\"choices\":[{{\"index\":{index},{}}}]", fields(index)))
            .collect::<Vec<_>>()
    };
    let mut closing: String =
        each(&|_| format!("\"delta\":{{}},\"finish_reason\":\"{finish_reason}\""))
            .into_iter()
            .map(&event)
            .collect();
    if request["stream_options"]["include_usage"] == true {
        closing += &event(format!("\"choices\":[],\"usage\":{usage}"));
    }
    let quiet_after = request["quiet_after"].as_u64();
    let closing = Bytes::from(if quiet_after.is_some() {
        String::new()
    } else {
        closing + "data: [DONE]\n\n"
    });
    // The events of a token, with a mark in its place.
    let template = |is_first: bool| {
        let delta = match request["field"].as_str().unwrap_or("content") {
            "tool_calls" if is_first => {
                json!({ "tool_calls": [{ "index": 0, "id": format!("t{}", std::process::id()), "function": { "name": "f", "arguments": MARK } }] })
            }
            "tool_calls" => {
                json!({ "tool_calls": [{ "index": 0, "function": { "arguments": MARK } }] })
            }
            field => json!({ field: MARK }),
        };
        let logprobs = json!(
            request["logprobs"]
                .as_bool()
                .map(|_| json!({ "content": [{ "token": MARK }] }))
        );
        let fields =
            each(&|_| format!("\"delta\":{delta},\"logprobs\":{logprobs},\"finish_reason\":null"));
        fields
            .into_iter()
            .map(&event)
            .collect::<String>()
            .split(MARK)
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let state = Box::new((answer, slot, [template(false), template(true)]));
    let tokens = stream::unfold(state, move |mut state| async move {
        let (answer, _slot, templates) = &mut *state;
        let token = answer
            .token()
            .await
            .filter(|_| quiet_after.is_none_or(|last| answer.next <= last))?;
        Some((
            Bytes::from(templates[usize::from(answer.next == 1)].join(&token)),
            state,
        ))
    });
    events(tokens.chain(stream::once(async { closing })))
}
