//! The gateway's routes, and the answers that need no engine.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Json, Router};
use http::Uri;
use serde_json::{Value, json};

use super::{Gateway, ServedModel, access, dashboard, metrics, ollama_api, receive, request_log};
use crate::openai::ApiError;

type Shared = State<Arc<Gateway>>;
type Answer<T = Response> = Result<T, ApiError>;

/// The first parts of the routes under `/v1`.
const UNDER_V1: [&str; 9] = [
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

/// `more` are routes that others answer, behind the same access rules.
pub(super) fn router(gateway: Arc<Gateway>, more: Router) -> Router {
    // Engines have these outside `/v1`. None of them changes anything.
    let beside_v1 = [
        "/tokenize",
        "/detokenize",
        "/completion",
        "/infill",
        "/apply-template",
        "/rerank",
        "/v2/rerank",
        "/score",
        "/classify",
        "/pooling",
    ];
    Router::new()
        .route("/", get(page))
        .route("/dashboard.json", get(page_data))
        .route("/metrics", get(prometheus))
        .route("/health", get(health))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/api/tags", get(ollama_api::tags))
        .route("/api/ps", get(ollama_api::running))
        .route("/api/version", get(ollama_api::version))
        .route("/api/show", post(ollama_api::show))
        .merge(more.with_state(()))
        .fallback(unknown)
        .layer(axum::middleware::from_fn_with_state(
            gateway.clone(),
            request_log::note,
        ))
        // These log their own requests, when the answer has ended.
        .route("/v1/{*rest}", any(pass_on))
        .merge(beside_v1.into_iter().fold(Router::new(), |router, path| {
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

async fn pass_on(State(gateway): Shared, request: Request) -> Response {
    receive::for_client(gateway, request).await
}

async fn page() -> impl IntoResponse {
    (
        [(http::header::CONTENT_SECURITY_POLICY, dashboard::POLICY)],
        axum::response::Html(dashboard::page(&Value::Null)),
    )
}

async fn page_data(State(gateway): Shared) -> Json<Value> {
    Json(dashboard::data(
        &gateway.status.borrow(),
        &crate::os::lock(&gateway.history),
        &dashboard::log_tail(&gateway.log),
    ))
}

async fn prometheus(State(gateway): Shared) -> impl IntoResponse {
    (
        [(http::header::CONTENT_TYPE, metrics::CONTENT_TYPE)],
        metrics::render(&gateway),
    )
}

async fn health(State(gateway): Shared) -> Answer<Json<Value>> {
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

async fn models(State(gateway): Shared) -> Json<Value> {
    let models = gateway.models();
    let listed: Vec<_> = models
        .iter()
        .flat_map(|model| model.names().map(|name| describe(&gateway, model, name)))
        .collect();
    Json(json!({ "object": "list", "data": listed }))
}

async fn model(State(gateway): Shared, Path(name): Path<String>) -> Answer<Json<Value>> {
    let model = gateway.model(Some(&name))?;
    Ok(Json(describe(
        &gateway,
        &model,
        model.own_name(Some(&name)),
    )))
}
