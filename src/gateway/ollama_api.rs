//! The parts of Ollama's API that need no inference. They are answered for every engine, also while none runs.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{Method, StatusCode};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::call::{self, EngineCall};
use super::{Gateway, ServedModel};
use crate::engine::Weights;
use crate::openai::ApiError;
use crate::store::Digest;
use crate::translate::{Api, put};
use crate::types::Reasoning;

/// Clients decide by this which of the API's features to use.
const VERSION_FOLLOWED: &str = "0.32.15";

/// What to run in place of a route that manages models.
pub(super) fn command_for(path: &str) -> &'static str {
    match path.split('/').nth(2).unwrap_or_default() {
        "pull" => {
            "`llmjob set NAME --add MODEL` serves another model, and `llmjob models pull` only downloads it"
        }
        "delete" => {
            "`llmjob set NAME --remove MODEL` stops serving a model, and `llmjob models rm` deletes it"
        }
        "create" | "copy" | "blobs" => {
            "`llmjob set NAME --add ALIAS=MODEL` serves a file or a model under a name of yours"
        }
        "push" => "`llmjob models push` copies a model to the cluster",
        _ => "manage models with `llmjob models`",
    }
}

/// Its clients expect an error to be a string.
pub(super) async fn with_own_errors(response: Response) -> Response {
    let status = response.status();
    if status.is_success() {
        return response;
    }
    let mut headers = response.headers().clone();
    headers.remove(http::header::CONTENT_LENGTH);
    let error = call::error_of(response).await;
    (status, headers, Json(json!({ "error": error.message() }))).into_response()
}

/// A request with nothing to say loads or unloads its model.
pub(super) fn answer_if_only_loading(call: &EngineCall) -> Option<Result<Response, ApiError>> {
    let (input, output, nothing) = match Api::at(call.route())? {
        Api::OllamaChat => (
            "messages",
            "message",
            json!({ "role": "assistant", "content": "" }),
        ),
        Api::OllamaGenerate => ("prompt", "response", json!("")),
        _ => return None,
    };
    if call.fields.has(input) && call.fields.raw(input) != Some(b"\"\"") {
        return None;
    }
    if matches!(
        call.fields.raw("keep_alive"),
        Some(b"0" | b"\"0\"" | b"\"0s\"" | b"\"0m\"")
    ) {
        let message = "a model stays loaded here: `llmjob stop` or `llmjob set NAME --remove MODEL` unloads it";
        return Some(Err(ApiError::invalid(message)));
    }
    let answer = json!({
        "model": call.model.name, "created_at": Timestamp::now(), output: nothing, "done": true, "done_reason": "load",
    });
    Some(Ok(Json(answer).into_response()))
}

/// What the model's engine says, if it runs and may be Ollama.
async fn ask_engine(
    gateway: &Gateway,
    model: &ServedModel,
    path: &str,
    question: Option<Value>,
) -> Option<Value> {
    let replica = gateway.queue.any(model.id).ok()?;
    if replica
        .engine?
        .fields()
        .is_some_and(|table| !table.speaks_ollama)
    {
        return None;
    }
    let (method, body) = match question {
        Some(question) => (Method::POST, question.to_string().into()),
        None => (Method::GET, Bytes::new()),
    };
    let (status, reply) = call::ask(&replica, method, path, body).await.ok()?;
    let reply = serde_json::from_slice(&reply).ok();
    reply.filter(|reply: &Value| status == StatusCode::OK && reply.is_object())
}

fn details(model: &ServedModel) -> Value {
    let facts = model.facts();
    let family = facts.shape.map(|shape| shape.architecture);
    let format = match facts.engine.map(|engine| engine.weights()) {
        Some(Weights::Gguf) => "gguf",
        Some(Weights::Safetensors) => "safetensors",
        _ => "",
    };
    json!({
        "parent_model": "", "format": format, "family": family.as_deref().unwrap_or_default(),
        "families": Vec::from_iter(family.iter()), "parameter_size": "", "quantization_level": "",
    })
}

/// As `/api/tags` lists it.
fn entry(gateway: &Gateway, model: &ServedModel, name: &str) -> Value {
    let digest = gateway
        .status_of(model)
        .digest
        .filter(|_| name == model.name);
    let digest = digest.unwrap_or_else(|| Digest::of(name).to_string());
    json!({
        "name": name,
        "model": name,
        "modified_at": gateway.created_at(),
        "size": model.facts().shape.map_or(0, |shape| shape.weights),
        "digest": digest.rsplit(':').next(),
        "details": details(model),
    })
}

/// Takes what Ollama itself says of a model, but for the name, which it may know differently.
fn improve(entry: &mut Value, listing: Option<&Value>) {
    let own = listing.and_then(|listing| listing["models"][0].as_object());
    for (name, value) in own.into_iter().flatten() {
        if name != "name" && name != "model" {
            put(entry, name, value.clone());
        }
    }
}

pub(super) async fn tags(State(gateway): State<Arc<Gateway>>) -> Json<Value> {
    let mut listed = Vec::new();
    for model in gateway.models() {
        let listing = ask_engine(&gateway, &model, "/api/tags", None).await;
        for name in model.names() {
            let mut entry = entry(&gateway, &model, name);
            improve(
                &mut entry,
                listing.as_ref().filter(|_| model.adapters.is_empty()),
            );
            listed.push(entry);
        }
    }
    Json(json!({ "models": listed }))
}

pub(super) async fn running(State(gateway): State<Arc<Gateway>>) -> Json<Value> {
    let mut listed = Vec::new();
    for model in gateway.models() {
        let Ok(replica) = gateway.queue.any(model.id) else {
            continue;
        };
        let mut entry = entry(&gateway, &model, &model.name);
        entry["size_vram"] = replica
            .gpu
            .as_ref()
            .map_or(json!(0), |_| entry["size"].clone());
        entry["expires_at"] = json!(gateway.status.borrow().ends_at.unwrap_or(Timestamp::MAX));
        entry["context_length"] = json!(replica.serving.context);
        improve(
            &mut entry,
            ask_engine(&gateway, &model, "/api/ps", None).await.as_ref(),
        );
        listed.push(entry);
    }
    Json(json!({ "models": listed }))
}

pub(super) async fn version(State(gateway): State<Arc<Gateway>>) -> Json<Value> {
    for model in gateway.models() {
        if let Some(own) = ask_engine(&gateway, &model, "/api/version", None).await {
            return Json(own);
        }
    }
    Json(json!({ "version": VERSION_FOLLOWED }))
}

pub(super) async fn show(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
) -> Result<Json<Value>, ApiError> {
    let body = axum::body::to_bytes(request.into_body(), 1 << 16).await;
    let asked: Value =
        serde_json::from_slice(&body.map_err(ApiError::invalid)?).unwrap_or_default();
    // Its own command sends the older `name`, beside an empty `model`.
    let mut names = ["model", "name"]
        .into_iter()
        .filter_map(|key| asked[key].as_str());
    let name = names.find(|name| !name.is_empty());
    let model = gateway.model_or_first(name)?;
    let question = json!({ "model": model.own_name(name), "verbose": asked["verbose"] });
    if let Some(shown) = ask_engine(&gateway, &model, "/api/show", Some(question)).await {
        return Ok(Json(shown));
    }
    let shape = model.facts().shape.unwrap_or_default();
    let architecture = Some(shape.architecture.as_str()).filter(|name| !name.is_empty());
    let architecture = architecture.unwrap_or("unknown");
    let mut info = json!({ "general.architecture": architecture });
    if let Some(context) = gateway.status_of(&model).context {
        info[format!("{architecture}.context_length")] = json!(context);
    }
    Ok(Json(json!({
        "details": details(&model),
        "model_info": info,
        "capabilities": capabilities(&model),
        "modified_at": gateway.created_at(),
    })))
}

fn capabilities(model: &ServedModel) -> Vec<&'static str> {
    let facts = model.facts();
    if facts.shape.is_some_and(|shape| shape.embeds) {
        return vec!["embedding"];
    }
    let mut names = vec!["completion"];
    if let Some(abilities) = facts.abilities {
        names.extend(abilities.takes_tools.then_some("tools"));
        names.extend(abilities.sees.then_some("vision"));
        names.extend((abilities.reasoning != Reasoning::Never).then_some("thinking"));
    }
    names
}
