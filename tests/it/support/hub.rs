//! A local stand-in for Hugging Face, Ollama's registry and upstream's releases, with faults on demand.

use std::collections::{HashMap, HashSet};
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
    /// For a path with its query.
    pub pages: HashMap<String, Page>,
    /// If set, each redirect's link is signed, and expires after one request. These are the ones still valid.
    pub signed_links: Option<HashSet<String>>,
    /// Ranges that start at or after this byte never arrive.
    pub stall_from: Option<usize>,
    pub ignores_ranges: bool,
    /// The path, first byte and token of each request.
    pub requests: Vec<(String, usize, Option<String>)>,
}

/// A part of a listing.
pub struct Page {
    pub body: String,
    pub link: String,
}

pub struct Hub {
    pub url: String,
    contents: Arc<Mutex<Contents>>,
    runtime: tokio::runtime::Runtime,
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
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
            runtime,
        }
    }

    pub fn serving(world: &mut super::World) -> Self {
        let hub = Self::start();
        for name in [
            "HF_ENDPOINT",
            "LLMJOB_OLLAMA_REGISTRY",
            "LLMJOB_RELEASES",
            "CONDA_CHANNEL_ALIAS",
        ] {
            world.set(name, &hub.url);
        }
        hub
    }

    /// A second address for it, and the certificate of the authority that vouches for that one.
    #[allow(deprecated, reason = "ring is the provider that llmjob builds with")]
    pub fn over_tls(&self) -> (String, String) {
        let mut authority = rcgen::CertificateParams::default();
        authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        authority
            .distinguished_name
            .push(rcgen::DnType::CommonName, "a site's authority");
        let authority =
            rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap())
                .unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        let names = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        let chain = vec![names.signed_by(&key, &authority).unwrap().der().clone()];
        let config = rustls::ServerConfig::builder_with_provider(
            rustls::crypto::ring::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key.serialize_der().try_into().unwrap());
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap()));
        let listener = self
            .runtime
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let plain = super::http::address(&self.url).to_owned();
        self.runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (acceptor, plain) = (acceptor.clone(), plain.clone());
                tokio::spawn(async move {
                    let mut outer = acceptor.accept(stream).await?;
                    tokio::io::copy_bidirectional(
                        &mut outer,
                        &mut tokio::net::TcpStream::connect(plain).await?,
                    )
                    .await
                });
            }
        });
        (url, authority.pem())
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap()
    }

    /// How often a path has been asked for.
    pub fn requests_for(&self, path: &str) -> usize {
        self.contents()
            .requests
            .iter()
            .filter(|(asked, ..)| asked == path)
            .count()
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
    let target = request.uri().path_and_query().unwrap().as_str();
    if let Some(page) = contents.pages.get(target) {
        return ([("link", page.link.clone())], page.body.clone()).into_response();
    }
    if let Some((status, name, mut value)) = contents.answers.get(path).cloned() {
        let signature = contents.requests.len();
        if let Some(links) = &mut contents.signed_links {
            value = format!("{value}?signature={signature}");
            links.insert(value.clone());
        }
        return (
            StatusCode::from_u16(status).unwrap(),
            [(HeaderName::from_static(name), value)],
        )
            .into_response();
    }
    if let Some(links) = &mut contents.signed_links
        && range.is_some()
        && !links.remove(target)
    {
        return StatusCode::FORBIDDEN.into_response();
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
