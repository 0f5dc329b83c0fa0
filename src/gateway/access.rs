//! Who gets in: the owner, anyone with the key, and no web page that was not invited.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, StatusCode};

use super::Gateway;
use super::request_log::Entry;
use crate::openai::ApiError;
use crate::store::Digest;
use crate::types::options::EndpointOptions;

/// Settled once for each connection.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub is_owner: bool,
}

pub(super) struct Access {
    /// Comparing digests takes the same time wherever a guess goes wrong.
    key: Digest,
    hosts: Vec<String>,
    origins: Vec<String>,
    /// Off loopback the dashboard's empty page is open, so that a browser can give the key for its data.
    is_public: bool,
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
    pub fn new(options: &EndpointOptions, key: String) -> Self {
        let own_name = options
            .bind
            .filter(|ip| !ip.is_loopback())
            .map(|_| crate::os::hostname());
        let is_public = own_name.is_some();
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
        Self {
            key: Digest::of(key),
            hosts,
            origins,
            is_public,
        }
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
        match text(headers, header::ORIGIN) {
            _ if !self.knows_host(host) => forbidden("host", host, "--allow-host"),
            // An image on another site's page sends no origin, and could wake an idle endpoint. A link may be followed.
            None if matches!(site, Some("cross-site" | "same-site")) && !is_page => {
                forbidden("origin", "of that page", "--allow-origin")
            }
            None => Ok(None),
            Some(origin) if origin.strip_prefix("http://") == Some(host) => Ok(None),
            Some(origin) if self.origins.iter().any(|known| is_match(known, origin)) => {
                Ok(headers.get(header::ORIGIN).cloned())
            }
            Some(origin) => forbidden("origin", origin, "--allow-origin"),
        }
    }

    fn has_key(&self, headers: &HeaderMap) -> bool {
        let bearer =
            text(headers, header::AUTHORIZATION).and_then(|value| Some(value.split_once(' ')?.1));
        bearer
            .into_iter()
            .chain(text(headers, HeaderName::from_static("x-api-key")))
            .any(|key| Digest::of(key) == self.key)
    }
}

fn refuse(gateway: &Gateway, request: &Request, refusal: ApiError) -> Response {
    Entry::begin(gateway, request.method(), request.uri().path()).fail(&refusal);
    refusal.into_response()
}

pub(super) async fn admit(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
    next: Next,
) -> Response {
    if request.uri().path().starts_with("/api/") {
        return super::ollama_api::with_own_errors(Box::pin(check(gateway, request, next)).await);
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
        Err(refusal) => return refuse(&gateway, &request, refusal),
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
    } else if request
        .extensions()
        .get::<Peer>()
        .is_some_and(|peer| peer.is_owner)
        || access.has_key(headers)
        || (is_page && access.is_public)
    {
        next.run(request).await
    } else {
        let message = "this endpoint needs its key, which its owner gets from `llmjob env`";
        refuse(
            &gateway,
            &request,
            ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message),
        )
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
