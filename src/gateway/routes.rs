//! The gateway's routes, and the answers that need no engine.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::{Gateway, access, answer, call, dashboard, metrics, request_log};
use crate::openai::ApiError;

type Shared = State<Arc<Gateway>>;
type Answer<T = Response> = Result<T, ApiError>;

/// `more` are routes that others answer, behind the same access rules.
pub(super) fn router(gateway: Arc<Gateway>, more: Router) -> Router {
    // Engines have these outside `/v1`. None of them changes anything.
    let beside_v1 = [
        "/tokenize",
        "/detokenize",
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
        .route("/api/tags", get(native_list))
        .route("/api/ps", get(native_list))
        .route("/api/version", get(native_question))
        .route("/api/show", post(native_question))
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
            "{method} {path} is not passed on: manage models with `llmjob models`"
        ));
    }
    ApiError::not_found(format!(
        "there is no {method} {path}: the base URL ends in /v1"
    ))
}

async fn pass_on(State(gateway): Shared, request: Request) -> Response {
    answer::for_client(gateway, request).await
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

fn describe(gateway: &Gateway, name: &str) -> Value {
    let created = gateway
        .status
        .borrow()
        .history
        .first()
        .map_or(0, |change| change.at.as_second());
    json!({ "id": name, "object": "model", "created": created, "owned_by": "llmjob" })
}

async fn models(State(gateway): Shared) -> Json<Value> {
    let models = gateway.models();
    let listed: Vec<_> = models
        .iter()
        .flat_map(|model| model.names())
        .map(|name| describe(&gateway, name))
        .collect();
    Json(json!({ "object": "list", "data": listed }))
}

async fn model(State(gateway): Shared, Path(name): Path<String>) -> Answer<Json<Value>> {
    let model = gateway.model(Some(&name))?;
    Ok(Json(describe(
        &gateway,
        model
            .names()
            .find(|known| *known == name)
            .unwrap_or(&model.name),
    )))
}

/// Each model has its own engine, so their lists are joined, under the names that clients use here.
async fn native_list(State(gateway): Shared, uri: http::Uri) -> Json<Value> {
    let mut listed = Vec::new();
    for model in gateway.models() {
        let asked = async {
            let replica = gateway.queue.any(model.id).ok()?;
            let (_, reply) = call::ask(&replica, http::Method::GET, uri.path(), Default::default())
                .await
                .ok()?;
            Some(
                serde_json::from_slice::<Value>(&reply)
                    .ok()?
                    .pointer_mut("/models/0")?
                    .take(),
            )
            .filter(Value::is_object)
        };
        let known = asked
            .await
            .or((uri.path() == "/api/tags").then(|| json!({})));
        if let Some(mut entry) = known {
            entry["name"] = model.name.clone().into();
            entry["model"] = model.name.clone().into();
            listed.push(entry);
        }
    }
    Json(json!({ "models": listed }))
}

async fn native_question(State(gateway): Shared, request: Request) -> Answer {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, 1 << 16)
        .await
        .map_err(ApiError::invalid)?;
    let asked: Value = serde_json::from_slice(&body).unwrap_or_default();
    let model = gateway.model_or_first(asked["model"].as_str())?.id;
    let (status, reply) = call::ask(
        &*gateway.queue.any(model)?,
        head.method,
        head.uri.path(),
        body,
    )
    .await?;
    Ok((
        status,
        [(http::header::CONTENT_TYPE, "application/json")],
        reply,
    )
        .into_response())
}
