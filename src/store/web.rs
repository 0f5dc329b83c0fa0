//! Requests to the places that models and engines come from. They obey proxies, and keep the token to its own host.

use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use reqwest::header::{self, HeaderMap};
use reqwest::{Certificate, Client, ClientBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::error::{Context, Error, Hint, Kind, Result};
use crate::os::{self, files, lock};
use crate::types::Origins;

const ATTEMPTS: u32 = 4;
/// The hub counts requests over five minutes.
const MAX_PAUSE: Duration = Duration::from_secs(310);
/// Where Python's tools and curl are told of a site's own authority. The TLS library reads `SSL_CERT_FILE` itself.
const CA_VARIABLES: [&str; 2] = ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];
const MAX_REDIRECTS: usize = 10;

pub(crate) struct Web {
    client: Client,
    pub origins: Origins,
    /// When a server's limit on requests ends, if one is being waited out.
    limited_until: Mutex<Option<Instant>>,
}

/// A client that trusts what the system does, and the site's own authorities.
pub(crate) fn client_builder() -> Result<ClientBuilder> {
    crate::link::tls::install_provider();
    let mut builder = Client::builder()
        .user_agent(concat!("llmjob/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(10))
        .read_timeout(Duration::from_secs(120));
    for name in CA_VARIABLES {
        if let Some(path) = os::var(name) {
            builder = builder.tls_certs_merge(
                certificates_at(&path).hint(format!("correct {name}, or unset it"))?,
            );
        }
    }
    Ok(builder)
}

/// Those in a PEM file, or in a folder of such files.
pub(crate) fn certificates_at(path: &str) -> Result<Vec<Certificate>> {
    let path = files::expand(path)?;
    let unreadable = format!("cannot read the certificates in {}", path.display());
    let bundles = if path.is_dir() {
        files::entries(&path)
            .iter()
            .filter_map(|file| std::fs::read(file).ok())
            .collect()
    } else {
        vec![std::fs::read(&path).context(&unreadable)?]
    };
    let certificates = Certificate::from_pem_bundle(&bundles.join(&b'\n')).context(&unreadable)?;
    if certificates.is_empty() {
        return Err(Error::new(unreadable).because("there is none in PEM form"));
    }
    Ok(certificates)
}

pub(crate) fn build(builder: ClientBuilder) -> Result<Client> {
    // The usual cause is an image with no root certificates.
    let built = builder
        .build()
        .context(format!("{} cannot make HTTPS requests", os::hostname()));
    built.map_err(|error| {
        error
            .of_kind(Kind::Offline)
            .with_hint("install ca-certificates, or set SSL_CERT_FILE")
    })
}

impl super::Store {
    pub fn web(&self) -> Result<Web> {
        Ok(Web {
            client: build(client_builder()?.redirect(reqwest::redirect::Policy::none()))?,
            origins: self.origins.clone(),
            limited_until: Mutex::default(),
        })
    }
}

impl Web {
    /// How much longer a server's limit on requests is being waited out, in whole seconds.
    pub fn limited_for(&self) -> Option<Duration> {
        let left = lock(&self.limited_until)
            .as_ref()?
            .checked_duration_since(Instant::now())?;
        Some(Duration::from_secs(left.as_secs() + 1))
    }

    /// A successful response. A server that is busy is asked again a few times.
    pub async fn get(&self, url: &str, headers: &[(&str, &str)]) -> Result<Response> {
        let url = Url::parse(url)
            .context(format!("{url} is not a URL"))
            .hint("check HF_ENDPOINT and any mirror")?;
        let mut attempt = 1;
        loop {
            let response = self.follow(url.clone(), headers).await?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            let pause =
                Duration::from_secs(asked_pause(response.headers()).unwrap_or(attempt.into()));
            let busy = status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
            if !busy || attempt == ATTEMPTS || pause > MAX_PAUSE {
                return Err(self.refusal(&response));
            }
            if status == StatusCode::TOO_MANY_REQUESTS {
                *lock(&self.limited_until) = Some(Instant::now() + pause);
            }
            tokio::time::sleep(pause).await;
            attempt += 1;
        }
    }

    /// Redirects are followed here, so that each hop gets the token only if it is the hub.
    async fn follow(&self, mut url: Url, headers: &[(&str, &str)]) -> Result<Response> {
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.client.get(url.clone());
            if let Some(token) = self.origins.token_for(&url) {
                request = request.bearer_auth(token);
            }
            let sent = headers
                .iter()
                .fold(request, |request, (name, value)| {
                    request.header(*name, *value)
                })
                .send()
                .await;
            // A redirect's URL can hold a signature.
            let response = sent
                .map_err(reqwest::Error::without_url)
                .context(unreachable(&url))
                .map_err(offline)?;
            match url.join(text(response.headers(), header::LOCATION.as_str())) {
                Ok(next) if response.status().is_redirection() => {
                    url = self.origins.through_mirror(next, &url)
                }
                _ => return Ok(response),
            }
        }
        Err(offline(
            Error::new(unreachable(&url)).because("it redirects without end"),
        ))
    }

    fn refusal(&self, response: &Response) -> Error {
        let url = response.url();
        let status = response.status();
        let from_hub = url.as_str().starts_with(self.origins.hub());
        let error = Error::new(format!(
            "{} answered {status}",
            url.host_str().unwrap_or_default()
        ))
        .because(text(response.headers(), "x-error-message"));
        match (status.as_u16(), text(response.headers(), "x-error-code")) {
            (_, "GatedRepo") => error.with_hint(
                "the model is gated: accept its terms on its page at the hub, and set HF_TOKEN to a token of that account",
            ),
            (401, _) if from_hub && self.origins.token_for(url).is_some() => {
                error.with_hint("check the model's name, and that HF_TOKEN is valid and may read it")
            }
            (401, _) if from_hub => error.with_hint("check the model's name; a private one needs HF_TOKEN"),
            // This is how a site's filter refuses, so another machine may have better luck.
            (403 | 407, _) => error.of_kind(Kind::Offline).with_hint("check the name, your access to it, and any proxy"),
            (429, _) => error.with_hint("the server limits requests: wait a few minutes, and the download will resume"),
            (500.., _) => error.with_hint("try again later; the download will resume"),
            _ => error.with_hint("check the name; `llmjob models ls --catalogue` lists the models known by name"),
        }
    }
}

fn unreachable(url: &Url) -> String {
    format!(
        "{} cannot reach {}",
        os::hostname(),
        url.host_str().unwrap_or_default()
    )
}

/// Another machine may have a route, or may trust the server.
pub(crate) fn offline(error: Error) -> Error {
    let is_untrusted = error
        .causes()
        .any(|cause| cause.to_string().contains("certificate"));
    let hint = if is_untrusted {
        "if the site has its own certificate authority, set REQUESTS_CA_BUNDLE to its PEM file"
    } else {
        "check the network, and set https_proxy if it needs a proxy"
    };
    error.of_kind(Kind::Offline).with_hint(hint)
}

/// In seconds. The hub gives no `Retry-After`, but `RateLimit: "resolvers";r=LEFT;t=SECONDS`.
fn asked_pause(headers: &HeaderMap) -> Option<u64> {
    let fields = text(headers, "ratelimit").split([';', ',']);
    let resets = fields.filter_map(|field| field.trim().strip_prefix("t=")?.parse().ok());
    resets
        .chain(text(headers, "retry-after").parse().ok())
        .max()
}

/// The value of a `Range` header.
pub(super) fn range(bytes: &Range<u64>) -> String {
    format!("bytes={}-{}", bytes.start, bytes.end.saturating_sub(1))
}

pub(super) fn text<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers
        .get(name)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

pub(super) fn reader(response: Response) -> impl AsyncRead + Unpin + Send + 'static {
    tokio_util::io::StreamReader::new(
        response
            .bytes_stream()
            .map_err(|error| std::io::Error::other(error.without_url())),
    )
}

/// The body of a response that should be small.
pub(crate) async fn document(response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = reader(response)
        .take(super::documents::LARGEST)
        .read_to_end(&mut bytes)
        .await;
    read.context("the server's reply broke off")
        .hint("try again")?;
    Ok(bytes)
}

pub(super) async fn json<T: DeserializeOwned>(response: Response) -> Result<T> {
    let parsed = serde_json::from_slice(&document(response).await?)
        .context("cannot understand the server's reply");
    parsed.hint("check any mirror or proxy that is set, or get the model from another source")
}
