//! A local stand-in for Hugging Face, Ollama's registry and the makers' releases, with faults on demand.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

#[derive(Default)]
pub struct Contents {
    pub files: HashMap<String, Bytes>,
    /// For a path: the status and one header to answer with instead.
    pub answers: HashMap<String, (u16, &'static str, String)>,
    /// Ranges that start at or after this byte never arrive.
    pub stall_from: Option<usize>,
    pub ignores_ranges: bool,
    /// The path, first byte and token of each request.
    pub requests: Vec<(String, usize, Option<String>)>,
}

pub struct Hub {
    pub url: String,
    contents: Arc<Mutex<Contents>>,
    _runtime: tokio::runtime::Runtime,
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// A well-formed GGUF file of `size` bytes that no real engine could load.
pub fn gguf(size: usize) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let numbers = [
        ("block_count", 32u32),
        ("embedding_length", 4096),
        ("attention.head_count", 32),
        ("context_length", 32_768),
    ];
    let mut bytes = [
        &b"GGUF\x03\0\0\0"[..],
        &1u64.to_le_bytes(),
        &6u64.to_le_bytes(),
    ]
    .concat();
    for (key, value) in [
        ("general.architecture", "llama"),
        ("tokenizer.chat_template", "{{ messages }}"),
    ] {
        bytes.extend([&text(key)[..], &[8, 0, 0, 0], &text(value)].concat());
    }
    for (key, number) in numbers {
        bytes.extend(
            [
                &text(&format!("llama.{key}"))[..],
                &[4, 0, 0, 0],
                &number.to_le_bytes(),
            ]
            .concat(),
        );
    }
    bytes.extend(
        [
            &text("t")[..],
            &[1, 0, 0, 0],
            &((size as u64 - 1024) / 4).to_le_bytes(),
            &[0; 12],
        ]
        .concat(),
    );
    let pattern: Vec<u8> = (0..251).collect();
    bytes.extend(&pattern.repeat(size / 251 + 1)[..size - bytes.len()]);
    bytes
}

impl Hub {
    pub fn start() -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let contents = Arc::<Mutex<Contents>>::default();
        runtime.spawn(
            axum::serve(
                listener,
                axum::Router::new()
                    .fallback(answer)
                    .with_state(contents.clone()),
            )
            .into_future(),
        );
        Self {
            url,
            contents,
            _runtime: runtime,
        }
    }

    pub fn serving(world: &mut super::World) -> Self {
        let hub = Self::start();
        for name in ["HF_ENDPOINT", "LLMJOB_OLLAMA_REGISTRY", "LLMJOB_RELEASES"] {
            world.set(name, &hub.url);
        }
        hub
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap()
    }

    pub fn put(&self, path: &str, bytes: impl Into<Bytes>) {
        self.contents().files.insert(path.into(), bytes.into());
    }

    pub fn repository(&self, name: &str, files: &[(&str, &[u8])]) {
        let entry = |(path, bytes): &(&str, &[u8])| {
            self.put(&format!("/{name}/resolve/main/{path}"), bytes.to_vec());
            json!({ "type": "file", "path": path, "size": bytes.len(), "lfs": { "oid": sha256(bytes) } })
        };
        self.put(
            &format!("/api/models/{name}/tree/main"),
            Value::from_iter(files.iter().map(entry)).to_string(),
        );
    }

    /// As the registry does, it redirects each blob to other storage.
    pub fn ollama_model(&self, name: &str, tag: &str, layers: &[(&str, &[u8])]) -> String {
        let layer = |kind: String, bytes: &[u8]| {
            let digest = format!("sha256:{}", sha256(bytes));
            self.put(&format!("/storage/{digest}"), bytes.to_vec());
            self.contents().answers.insert(
                format!("/v2/library/{name}/blobs/{digest}"),
                (307, "location", format!("/storage/{digest}")),
            );
            json!({ "mediaType": format!("application/vnd.{kind}"), "digest": digest, "size": bytes.len() })
        };
        let layers: Vec<_> = layers
            .iter()
            .map(|(kind, bytes)| layer(format!("ollama.image.{kind}"), bytes))
            .collect();
        let manifest = json!({ "schemaVersion": 2, "config": layer("docker.container.image.v1+json".into(), b"{}"), "layers": layers }).to_string();
        self.put(
            &format!("/v2/library/{name}/manifests/{tag}"),
            manifest.clone(),
        );
        manifest
    }
}

async fn answer(State(contents): State<Arc<Mutex<Contents>>>, request: Request) -> Response {
    let mut contents = contents.lock().unwrap();
    let path = request.uri().path();
    let header = |name: &str| {
        request
            .headers()
            .get(name)
            .map(|value| value.to_str().unwrap().to_owned())
    };
    let range = header("range")
        .filter(|_| !contents.ignores_ranges)
        .and_then(|range| {
            let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
            Some(first.parse::<usize>().ok()?..last.parse::<usize>().ok()? + 1)
        });
    contents.requests.push((
        path.into(),
        range.as_ref().map_or(0, |range| range.start),
        header("authorization"),
    ));
    if let Some((status, name, value)) = contents.answers.get(path) {
        return (
            StatusCode::from_u16(*status).unwrap(),
            [(HeaderName::from_static(name), value.clone())],
        )
            .into_response();
    }
    match (contents.files.get(path), range) {
        (None, _) => StatusCode::NOT_FOUND.into_response(),
        (Some(bytes), None) => bytes.clone().into_response(),
        (Some(_), Some(range)) if contents.stall_from.is_some_and(|from| range.start >= from) => (
            StatusCode::PARTIAL_CONTENT,
            Body::from_stream(futures_util::stream::pending::<std::io::Result<Bytes>>().boxed()),
        )
            .into_response(),
        (Some(bytes), Some(range)) => (
            StatusCode::PARTIAL_CONTENT,
            bytes.slice(range.start..range.end.min(bytes.len())),
        )
            .into_response(),
    }
}
