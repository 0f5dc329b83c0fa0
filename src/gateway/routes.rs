//! The gateway's routes, and the answers that need no engine.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::{Gateway, access, call, dashboard, find_model, metrics, request_log};
use crate::openai::ApiError;

type Shared = State<Arc<Gateway>>;
type Answer<T = Response> = Result<T, ApiError>;

/// `more` are routes that others answer, behind the same access rules.
pub(super) fn router(gateway: Arc<Gateway>, more: Router) -> Router {
    Router::new()
        .route("/", get(page))
        .route("/dashboard.json", get(page_data))
        .route("/metrics", get(prometheus))
        .route("/health", get(health))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/api/tags", get(native_list))
        .route("/api/ps", get(native_list))
        .route("/api/version", get(native_question))
        .route("/api/show", post(native_question))
        .merge(more.with_state(()))
        .fallback(unknown)
        .layer(axum::middleware::from_fn_with_state(gateway.clone(), request_log::note))
        // These log their own requests, when the answer has ended.
        .route("/v1/{*rest}", any(pass_on))
        .route("/api/chat", post(pass_on))
        .route("/api/generate", post(pass_on))
        .route("/api/embed", post(pass_on))
        .route("/api/embeddings", post(pass_on))
        .method_not_allowed_fallback(unknown)
        .layer(axum::middleware::from_fn_with_state(gateway.clone(), access::admit))
        .with_state(gateway)
}

async fn unknown(request: Request) -> ApiError {
    let (method, path) = (request.method(), request.uri().path());
    ApiError::not_found(match path.starts_with("/api/") {
        true => format!("{method} {path} is not passed on: manage models with `llmjob models`"),
        false => format!("there is no {method} {path}: the base URL ends in /v1"),
    })
}

async fn pass_on(State(gateway): Shared, request: Request) -> Response {
    call::serve(gateway, request).await
}

async fn page() -> impl IntoResponse {
    ([(http::header::CONTENT_SECURITY_POLICY, dashboard::POLICY)], axum::response::Html(dashboard::page(&Value::Null)))
}

async fn page_data(State(gateway): Shared) -> Json<Value> {
    Json(dashboard::data(
        &gateway.status.borrow(),
        &crate::os::lock(&gateway.history),
        &dashboard::log_tail(&gateway.log),
    ))
}

async fn prometheus(State(gateway): Shared) -> impl IntoResponse {
    ([(http::header::CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(&gateway))
}

async fn health(State(gateway): Shared) -> Answer<Json<Value>> {
    (0..gateway.models.len()).try_for_each(|model| gateway.pool.any(model).map(drop))?;
    Ok(Json(json!({ "status": "ready" })))
}

fn describe(gateway: &Gateway, name: &str) -> Value {
    let created = gateway.status.borrow().history.first().map_or(0, |change| change.at.as_second());
    json!({ "id": name, "object": "model", "created": created, "owned_by": "llmjob" })
}

async fn models(State(gateway): Shared) -> Json<Value> {
    Json(
        json!({ "object": "list", "data": gateway.models.iter().map(|name| describe(&gateway, name)).collect::<Vec<_>>() }),
    )
}

async fn model(State(gateway): Shared, Path(name): Path<String>) -> Answer<Json<Value>> {
    find_model(&gateway.models, Some(&name)).map(|model| Json(describe(&gateway, &gateway.models[model])))
}

/// Each model has its own Ollama, so their lists are joined, under the names that clients use here.
async fn native_list(State(gateway): Shared, uri: http::Uri) -> Json<Value> {
    let mut listed = Vec::new();
    for (model, name) in gateway.models.iter().enumerate() {
        let asked = async {
            let replica = gateway.pool.any(model).ok()?;
            let (_, reply) = call::ask(&replica, http::Method::GET, uri.path(), Default::default()).await.ok()?;
            Some(serde_json::from_slice::<Value>(&reply).ok()?.pointer_mut("/models/0")?.take())
                .filter(Value::is_object)
        };
        let known = asked.await.or((uri.path() == "/api/tags").then(|| json!({})));
        listed.extend(known.map(|mut entry| {
            (entry["name"], entry["model"]) = (name.as_str().into(), name.as_str().into());
            entry
        }));
    }
    Json(json!({ "models": listed }))
}

async fn native_question(State(gateway): Shared, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, 1 << 16).await.map_err(ApiError::invalid)?;
    let asked: Value = serde_json::from_slice(&body).unwrap_or_default();
    let model = asked["model"].as_str().map_or(Ok(0), |name| find_model(&gateway.models, Some(name)))?;
    let (status, reply) = call::ask(&*gateway.pool.any(model)?, head.method, head.uri.path(), body).await?;
    Ok((status, [(http::header::CONTENT_TYPE, "application/json")], reply).into_response())
}
