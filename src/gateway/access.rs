//! Who gets in: the owner, anyone with a key, and no web page that was not invited.

use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::request_log::LogEntry;
use super::users::{KEY_PREFIX, User};
use super::{Gateway, permissions};
use crate::openai::ApiError;
use crate::os::lock;
use crate::store::Digest;
use crate::types::options::EndpointOptions;

/// Settled once for each connection.
#[derive(Clone)]
pub(super) struct ClientConnection {
    pub is_owner: bool,
    /// Closes the connection, whatever it is doing.
    pub cut: CancellationToken,
}

pub(super) struct Access {
    hosts: Vec<String>,
    origins: Vec<String>,
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// A `*` stands for any part of a host's name or a port. An editor gives each of its web views a random host.
fn is_match(pattern: &str, origin: &str) -> bool {
    let Some((start, end)) = pattern
        .split_once('*')
        .filter(|(start, _)| start.contains("://"))
    else {
        return pattern == origin;
    };
    let part = origin
        .strip_prefix(start)
        .and_then(|rest| rest.strip_suffix(end));
    part.is_some_and(|part| !part.contains(['/', '@']))
}

impl Access {
    pub fn new(options: &EndpointOptions) -> Self {
        let is_public = options.is_public();
        let own_name = is_public.then(crate::os::hostname);
        let hosts = options
            .allow_host
            .iter()
            .cloned()
            .chain(own_name)
            .chain(["localhost".into()])
            .collect();
        let origins = options
            .allow_origin
            .iter()
            .map(|origin| origin.trim_end_matches('/').into())
            .collect();
        Self { hosts, origins }
    }

    /// A name that an attacker's DNS points at us is what this stops, so a literal address is always fine.
    fn knows_host(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<http::uri::Authority>() else {
            return false;
        };
        let name = authority.host().trim_matches(['[', ']']);
        name.parse::<IpAddr>().is_ok()
            || self.hosts.iter().any(|known| {
                [name, host]
                    .iter()
                    .any(|name| known.eq_ignore_ascii_case(name))
            })
    }

    /// Returns the origin of an invited page, which needs CORS headers.
    fn check_source(
        &self,
        headers: &HeaderMap,
        is_page: bool,
    ) -> Result<Option<HeaderValue>, ApiError> {
        let forbidden = |what, name: &str, flag| {
            Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "forbidden",
                format!("the {what} {name} is not allowed: see {flag}"),
            ))
        };
        let site = text(headers, HeaderName::from_static("sec-fetch-site"));
        let host = text(headers, header::HOST).unwrap_or("localhost");
        if !self.knows_host(host) {
            return forbidden("host", host, "--allow-host");
        }

        match text(headers, header::ORIGIN) {
            // An image on another site's page sends no origin, and could wake an idle endpoint. A link may be followed.
            None if matches!(site, Some("cross-site" | "same-site")) && !is_page => {
                forbidden("origin", "of that page", "--allow-origin")
            }
            None => Ok(None),
            Some(origin) if matches!(origin.split_once("://"), Some(("http" | "https", own)) if own == host) => {
                Ok(None)
            }
            Some(origin) if self.origins.iter().any(|known| is_match(known, origin)) => {
                Ok(headers.get(header::ORIGIN).cloned())
            }
            Some(origin) => forbidden("origin", origin, "--allow-origin"),
        }
    }
}

fn unauthorized(message: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message)
}

fn key_is_gone() -> ApiError {
    unauthorized(
        "this key has been removed, or is for another endpoint: its owner makes one with `llmjob keys add`",
    )
}

/// A personal key stands for its person even on the owner's own connection.
fn identify(gateway: &Gateway, request: &Request) -> Result<Arc<User>, ApiError> {
    let headers = request.headers();
    let bearer =
        text(headers, header::AUTHORIZATION).and_then(|value| Some(value.split_once(' ')?.1));
    let keys = bearer
        .into_iter()
        .chain(text(headers, HeaderName::from_static("x-api-key")))
        .map(str::trim);
    let is_owners = request
        .extensions()
        .get::<ClientConnection>()
        .is_some_and(|peer| peer.is_owner);
    let is_personal = keys.clone().any(|key| key.starts_with(KEY_PREFIX));
    let users = lock(&gateway.users);
    if is_owners && !is_personal {
        return Ok(users.owner.clone());
    }
    match keys.map(Digest::of).find_map(|key| users.with_key(&key)) {
        Some(person) => Ok(person.clone()),
        None if is_personal => Err(key_is_gone()),
        None => Err(unauthorized(
            "this endpoint needs its key, which its owner gets from `llmjob env` or makes with `llmjob keys add`",
        )),
    }
}

fn refuse(
    gateway: &Gateway,
    request: &Request,
    person: Option<&Arc<User>>,
    refusal: ApiError,
) -> Response {
    LogEntry::begin(gateway, request.method(), request.uri().path(), person).fail(&refusal);
    refusal.into_response()
}

async fn answer_for(
    person: Arc<User>,
    gateway: &Gateway,
    mut request: Request,
    next: Next,
) -> Response {
    if let Err(refusal) = permissions::check(&person, request.method(), request.uri().path()) {
        return refuse(gateway, &request, Some(&person), refusal);
    }
    request.extensions_mut().insert(person.clone());
    if person.is_owner() {
        return next.run(request).await;
    }
    let peer = request.extensions().get::<ClientConnection>().cloned();
    let Some(response) = person.removal.run_until_cancelled(next.run(request)).await else {
        return key_is_gone().into_response();
    };
    match peer {
        Some(peer) if response.body().size_hint().exact().is_none() => {
            response.map(|body| until_removal(body, person, peer))
        }
        _ => response,
    }
}

/// It is the connection that is cut, since a client that has stopped reading would otherwise keep its slot.
fn until_removal(body: Body, person: Arc<User>, peer: ClientConnection) -> Body {
    let watcher = AbortOnDropHandle::new(tokio::spawn(async move {
        person.removal.cancelled().await;
        peer.cut.cancel();
    }));
    Body::new(body.map_frame(move |frame| {
        let _held = &watcher;
        frame
    }))
}

pub(super) async fn admit(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
    next: Next,
) -> Response {
    if request.uri().path().starts_with("/api/") {
        let response = Box::pin(check(gateway, request, next)).await;
        return super::ollama_api::with_own_errors(response).await;
    }
    check(gateway, request, next).await
}

async fn check(gateway: Arc<Gateway>, request: Request, next: Next) -> Response {
    let access = &gateway.access;
    let headers = request.headers();
    let is_page = request.uri().path() == "/";
    let origin = match super::limits::check_head(&request)
        .and_then(|()| access.check_source(headers, is_page))
    {
        Ok(origin) => origin,
        Err(refusal) => return refuse(&gateway, &request, None, refusal),
    };
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        let asked = headers
            .get(header::ACCESS_CONTROL_REQUEST_HEADERS)
            .cloned()
            .unwrap_or(HeaderValue::from_static(""));
        let methods = HeaderValue::from_static("GET, POST, DELETE");
        (
            StatusCode::NO_CONTENT,
            [
                (header::ACCESS_CONTROL_ALLOW_HEADERS, asked),
                (header::ACCESS_CONTROL_ALLOW_METHODS, methods),
            ],
        )
            .into_response()
    } else {
        match identify(&gateway, &request) {
            Ok(person) => answer_for(person, &gateway, request, next).await,
            // The page itself is empty. A browser needs it to give the key for the data.
            Err(_) if is_page => next.run(request).await,
            Err(refusal) => refuse(&gateway, &request, None, refusal),
        }
    };
    if let Some(origin) = origin {
        response
            .headers_mut()
            .insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response
            .headers_mut()
            .append(header::VARY, header::ORIGIN.into());
    }
    response
}
