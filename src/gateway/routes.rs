//! The gateway's routes, and the answers that need no engine.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Extension, Json, Router};
use http::{HeaderMap, Uri};
use serde_json::{Value, json};

use super::permissions::BESIDE_V1;
use super::users::User;
use super::{
    BATCH_STATUS_ROUTE, Gateway, ServedModel, access, dashboard, metrics, ollama_api, receive,
    request_log,
};
use crate::batch;
use crate::openai::ApiError;
use crate::types::status::{BatchStatus, KeyStatus};

type SharedGateway = State<Arc<Gateway>>;
type Asker = Extension<Arc<User>>;
type RouteResult<T = Response> = Result<T, ApiError>;

/// The first parts of the routes under `/v1`.
const UNDER_V1: [&str; 10] = [
    "labels",
    "chat",
    "completions",
    "embeddings",
    "responses",
    "messages",
    "models",
    "audio",
    "files",
    "batches",
];

/// Some clients add `/v1` to their base URL and some expect it there, so users get it wrong both ways.
pub(super) fn correct_base(uri: &mut Uri) {
    let path = uri.path();
    let is_usual = !path.contains("//") && !path.ends_with('/') && !path.starts_with("/v1/v1/");
    if is_usual && path.starts_with("/v1/") && !path.starts_with("/v1/api/") {
        return;
    }
    let parts = path.split('/').filter(|part| !part.is_empty());
    let rest: Vec<_> = parts.skip_while(|part| *part == "v1").collect();
    let base = match rest.first() {
        Some(&"api") => "",
        Some(first) if UNDER_V1.contains(first) => "/v1",
        _ => return,
    };
    let query = uri.query().map(|query| format!("?{query}"));
    if let Ok(corrected) = format!("{base}/{}{}", rest.join("/"), query.unwrap_or_default()).parse()
    {
        *uri = corrected;
    }
}

pub(super) fn router(gateway: Arc<Gateway>) -> Router {
    let batches = batch::api::router().route_layer(axum::middleware::map_request(with_own_batches));
    Router::new()
        .route("/", get(page))
        .route("/dashboard.json", get(page_data))
        .route("/metrics", get(prometheus))
        .route("/health", get(health))
        .route("/v1/usage", get(usage))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/api/tags", get(ollama_api::tags))
        .route("/api/ps", get(ollama_api::running))
        .route("/api/version", get(ollama_api::version))
        .route("/api/show", post(ollama_api::show))
        .merge(batches.with_state(()))
        .fallback(unknown)
        .layer(axum::middleware::from_fn_with_state(
            gateway.clone(),
            request_log::note,
        ))
        .route(BATCH_STATUS_ROUTE, post(batch_status))
        // These log their own requests, when the answer has ended.
        .route("/v1/{*rest}", any(pass_on))
        .merge(BESIDE_V1.into_iter().fold(Router::new(), |router, path| {
            router.route(path, post(pass_on))
        }))
        .route("/api/chat", post(pass_on))
        .route("/api/generate", post(pass_on))
        .route("/api/embed", post(pass_on))
        .route("/api/embeddings", post(pass_on))
        .method_not_allowed_fallback(unknown)
        .layer(axum::middleware::from_fn_with_state(
            gateway.clone(),
            access::admit,
        ))
        .with_state(gateway)
}

async fn unknown(request: Request) -> ApiError {
    let method = request.method();
    let path = request.uri().path();
    if path.starts_with("/api/") {
        return ApiError::not_found(format!(
            "{method} {path} is not passed on: {}",
            ollama_api::command_for(path)
        ));
    }
    ApiError::not_found(format!(
        "there is no {method} {path}: the base URL ends in /v1"
    ))
}

async fn with_own_batches(Extension(person): Asker, mut request: Request) -> Request {
    request.extensions_mut().insert(person.batches.clone());
    request
}

async fn pass_on(
    State(gateway): SharedGateway,
    Extension(person): Asker,
    request: Request,
) -> Response {
    receive::for_client(gateway, person, request).await
}

fn keys_seen_by(gateway: &Gateway, person: &User) -> Vec<KeyStatus> {
    let mut keys = gateway.keys();
    keys.retain(|key| person.is_owner() || key.name == person.name);
    keys
}

async fn usage(State(gateway): SharedGateway, Extension(person): Asker) -> Json<Value> {
    Json(json!({ "object": "list", "data": keys_seen_by(&gateway, &person) }))
}

async fn batch_status(State(gateway): SharedGateway, Json(batch): Json<BatchStatus>) {
    gateway.batches.post(batch);
}

async fn page() -> impl IntoResponse {
    (
        [(http::header::CONTENT_SECURITY_POLICY, dashboard::POLICY)],
        axum::response::Html(dashboard::page(&Value::Null)),
    )
}

async fn page_data(
    State(gateway): SharedGateway,
    Extension(person): Asker,
    headers: HeaderMap,
) -> Json<Value> {
    let (mut status, error) = match gateway.audience.poll(headers.contains_key("prefer")).await {
        Some(last) => (last.status, last.error),
        None => (gateway.status.borrow().clone(), None),
    };
    status.keys = keys_seen_by(&gateway, &person);
    status.batches = gateway.batches.current();
    for model in gateway.models() {
        if let Some(own) = status
            .models
            .iter_mut()
            .find(|known| known.name == model.name)
        {
            own.counts = gateway.counts(&model);
        }
    }
    if !person.is_owner() {
        return Json(dashboard::data_for_key(status, &person.name));
    }
    let path = gateway.log.clone();
    let log = crate::os::blocking(move || Ok(dashboard::LogTail::of(&path)))
        .await
        .unwrap_or_default();
    let mut data = dashboard::data(
        &status,
        error.as_ref(),
        &crate::os::lock(&gateway.history),
        &log.text,
    );
    data["log_offsets"] = log.offsets.into();
    Json(data)
}

async fn prometheus(State(gateway): SharedGateway) -> impl IntoResponse {
    (
        [(http::header::CONTENT_TYPE, metrics::CONTENT_TYPE)],
        metrics::render(&gateway),
    )
}

async fn health(State(gateway): SharedGateway) -> RouteResult<Json<Value>> {
    for model in gateway.models() {
        gateway.queue.any(model.id)?;
    }
    Ok(Json(json!({ "status": "ready" })))
}

/// Clients look for the context under vLLM's name for it, or under OpenRouter's.
fn describe(gateway: &Gateway, model: &ServedModel, name: &str) -> Value {
    let context = gateway.status_of(model).context;
    json!({
        "id": name, "object": "model", "created": gateway.created_at().as_second(), "owned_by": "llmjob",
        "max_model_len": context, "context_length": context,
    })
}

async fn models(State(gateway): SharedGateway) -> Json<Value> {
    let models = gateway.models();
    let listed: Vec<_> = models
        .iter()
        .flat_map(|model| model.names().map(|name| describe(&gateway, model, name)))
        .collect();
    Json(json!({ "object": "list", "data": listed }))
}

async fn model(
    State(gateway): SharedGateway,
    Path(name): Path<String>,
) -> RouteResult<Json<Value>> {
    let model = gateway.model(Some(&name))?;
    Ok(Json(describe(
        &gateway,
        &model,
        model.own_name(Some(&name)),
    )))
}
