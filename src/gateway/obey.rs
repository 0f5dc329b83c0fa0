//! Having the engine obey every field of a request, or else refusing the request in words that say what to do.

use super::Gateway;
use super::call::{EngineCall, TranslationTarget};
use super::failures::broken;
use super::queue::Replica;
use super::sse::Dialect;
use crate::engine::Engine;
use crate::openai::{ApiError, Fields};
use crate::os::lock;
use crate::translate::{Api, Refusal, Request};
use crate::types::Abilities;
use crate::types::status::Task;

/// What remains to be done beside sending the request.
#[derive(Default)]
pub(super) struct RequestPlan {
    pub is_split: bool,
    pub needs_prompt_tokens: bool,
}

/// Refuses to have a model do what it is not made for. Engines would fail, or answer with nonsense.
pub(super) fn check_task(call: &EngineCall) -> Result<(), ApiError> {
    if Api::at(call.route()).is_some_and(Api::embeds) {
        return check_embeds(call);
    }
    let (kind, route) = match call.model.task() {
        Some(Task::Embedding) => ("an embedding", "/v1/embeddings"),
        Some(Task::Reranking) => ("a reranking", "/v1/rerank"),
        Some(Task::Transcription) => ("a speech", "/v1/audio/transcriptions"),
        _ => return Ok(()),
    };
    let is_in_vain = match Api::at(call.route()) {
        Some(Api::Chat | Api::Responses | Api::Messages | Api::OllamaChat) => true,
        // Of a command, it is only known that it does not chat.
        Some(Api::Completions | Api::OllamaGenerate) => call.model.facts().shape.is_some(),
        _ => false,
    };
    if !is_in_vain {
        return Ok(());
    }
    let name = &call.model.name;
    Err(ApiError::invalid(format!(
        "{name} is {kind} model, and answers no prompt: use {route}, or serve a chat model"
    ))
    .of_field("model"))
}

fn check_embeds(call: &EngineCall) -> Result<(), ApiError> {
    if call.model.embeds() != Some(false) {
        return Ok(());
    }
    let name = &call.model.name;
    let message = format!(
        "{name} writes text, and its vectors say little about meaning: serve an embedding model, such as nomic-embed-text; \
         or, if it was trained for this, serve it on llama.cpp or Ollama with --embeddings"
    );
    Err(ApiError::invalid(message).of_field("model"))
}

/// Refuses, before it waits for a GPU, what is already known to be in vain.
pub(super) fn check_early(gateway: &Gateway, call: &EngineCall) -> Result<(), ApiError> {
    let facts = call.model.facts();
    let Some(engine) = facts.engine.filter(|_| !gateway.is_lenient) else {
        return Ok(());
    };
    let abilities = facts.abilities.unwrap_or_default();
    translate(gateway, call, Some((engine, abilities))).map(drop)
}

/// Puts a call in the form in which this replica obeys it, unless it is in that form already. One that needs no change
/// keeps its bytes.
pub(super) fn prepare(
    gateway: &Gateway,
    call: &mut EngineCall,
    replica: &Replica,
) -> Result<RequestPlan, ApiError> {
    let target = replica.engine.zip(replica.serving.abilities);
    if call.translated_for == Some(target) {
        return Ok(RequestPlan::default());
    }
    call.undo_translation();
    check_task(call)?;
    call.translated_for = Some(target);
    let Some(mut request) = translate(gateway, call, target)? else {
        return Ok(RequestPlan::default());
    };
    let plan = RequestPlan {
        is_split: request.repairs.is_split,
        needs_prompt_tokens: !request.repairs.stops.is_empty(),
    };
    if plan.is_split {
        return Ok(plan);
    }
    call.filter = Some(request.take_filter().into());
    if request.translator.is_some() {
        call.path = request.api.route().into();
        call.dialect = Dialect::of(&call.path);
        call.translator = request.translator.map(Box::new);
    }
    if request.fields.is_changed() {
        call.set_body(&request.fields);
    }
    Ok(plan)
}

/// For a stream whose client has had the response's head. Its events must go on being read in the same way.
pub(super) fn prepare_again(
    gateway: &Gateway,
    call: &mut EngineCall,
    replica: &Replica,
) -> Result<(), ApiError> {
    let (dialect, filter) = (call.dialect, call.filter.take());
    let plan = prepare(gateway, call, replica)?;
    let new_filter = std::mem::replace(&mut call.filter, filter);
    let is_alike = match (&call.filter, new_filter) {
        (Some(old), Some(new)) => old.is_like(&new),
        _ => true,
    };
    let keeps_dialect = std::mem::replace(&mut call.dialect, dialect) == dialect;
    if plan.is_split || !is_alike || !keeps_dialect {
        return Err(broken(
            "the answer broke off, and the engine that has taken over cannot carry it on",
        ));
    }
    Ok(())
}

/// `None` for a request in no API that llmjob knows.
fn translate(
    gateway: &Gateway,
    call: &EngineCall,
    target: TranslationTarget,
) -> Result<Option<Request>, ApiError> {
    let api = Api::at(call.route()).filter(|_| call.method == http::Method::POST);
    let fields = call.fields.clone();
    let Some((engine, abilities, table)) =
        target.and_then(|(engine, abilities)| Some((engine, abilities, engine.fields()?)))
    else {
        let Some(api) = api else { return Ok(None) };
        let request = Request::untranslated(api, fields);
        let explain = |Refusal { field, reason, .. }: &Refusal| {
            format!(
                "llmjob cannot take `{field}`: {}",
                reason.as_deref().unwrap_or_default()
            )
        };
        return check_refusals(gateway, &request.refusals, explain).map(|()| Some(request));
    };
    if table.missing_routes.contains(&call.route()) {
        return Err(missing_route(engine, call.route()));
    }
    let Some(api) = api else { return Ok(None) };
    if fields.names().next().is_none() {
        return Err(ApiError::invalid(
            "the request's body must be a JSON object with fields",
        ));
    }
    let request = Request::translated(api, fields, abilities, table);
    let explain = |refusal: &Refusal| explain(refusal, engine, api, &call.fields, abilities);
    check_refusals(gateway, &request.refusals, explain).map(|()| Some(request))
}

fn check_refusals(
    gateway: &Gateway,
    refusals: &[Refusal],
    explain: impl Fn(&Refusal) -> String,
) -> Result<(), ApiError> {
    let Some(first) = refusals.first() else {
        return Ok(());
    };
    let explained = refusals.iter().map(explain);
    if gateway.is_lenient {
        // A reason may quote the request, and warnings are logged.
        let warning = |refusal: &Refusal| {
            format!(
                "a request was answered all the same (--lenient), without obeying `{}`",
                refusal.field
            )
        };
        lock(&gateway.warnings).extend(refusals.iter().map(warning));
        return Ok(());
    }
    let message = format!(
        "{}. Serve with --lenient to answer such requests all the same",
        Vec::from_iter(explained).join(". ")
    );
    Err(ApiError::new(
        http::StatusCode::BAD_REQUEST,
        "unsupported_parameter",
        message,
    )
    .of_field(&first.field))
}

fn missing_route(engine: Engine, route: &str) -> ApiError {
    let has_it = |other: &Engine| {
        other
            .fields()
            .is_some_and(|table| !table.missing_routes.contains(&route))
    };
    let others: Vec<_> = Engine::all()
        .filter(has_it)
        .map(|other| other.name())
        .collect();
    ApiError::not_found(format!(
        "{} has no {route}: use --engine {}",
        engine.title(),
        others.join(" or ")
    ))
}

/// Names the field, the reason, and the engines that would obey the same request for the same model.
fn explain(
    refusal: &Refusal,
    engine: Engine,
    api: Api,
    fields: &Fields,
    abilities: Abilities,
) -> String {
    let elsewhere = Abilities {
        has_penalties: true,
        ..abilities
    };
    let mut obeying = Vec::new();
    let mut nearest = None;
    for other in Engine::all().filter(|other| *other != engine) {
        let Some(table) = other.fields() else {
            continue;
        };
        let refusals = Request::translated(api, fields.clone(), elsewhere, table).refusals;
        match refusals.iter().find(|theirs| theirs.field == refusal.field) {
            None => obeying.push(other.name()),
            Some(theirs) if refusal.reason.is_none() => {
                nearest = nearest.or(theirs.reason.clone().map(|reason| (other, reason)));
            }
            Some(_) => {}
        }
    }
    let reason = match (&refusal.reason, refusal.equivalent) {
        (Some(reason), _) => Some(format!(": {reason}")),
        (None, Some(equivalent)) => Some(format!(" (use `{equivalent}`)")),
        (None, None) => None,
    };
    let remedy = match nearest {
        _ if !obeying.is_empty() => format!("; --engine {} would", obeying.join(" or ")),
        Some((other, reason)) => format!("; --engine {other} can, but {reason}"),
        None if refusal.reason.is_none() => ", nor can any other engine".into(),
        None => String::new(),
    };
    format!(
        "{} cannot obey `{}`{}{remedy}",
        engine.title(),
        refusal.field,
        reason.unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, Method};
    use serde_json::json;
    use tokio::sync::watch;

    use super::*;
    use crate::batch::BatchStore;
    use crate::gateway::parse::ParsedRequest;
    use crate::gateway::queue::{Class, ReplicaKey};
    use crate::gateway::request_log::LogEntry;
    use crate::link::Link;
    use crate::os::log_writer::LogWriter;
    use crate::types::{JobId, ModelId, ReplicaId, Serving};

    async fn replica_on(program: &str) -> Replica {
        Replica {
            key: ReplicaKey {
                job: JobId(0),
                replica: ReplicaId(0),
            },
            model: ModelId(0),
            link: Link::to_nobody().await,
            serving: Serving {
                abilities: Some(Abilities::default()),
                ..Serving::default()
            },
            engine: Some(Engine::at_path(program)),
            gpu: None,
        }
    }

    #[tokio::test]
    async fn a_retry_is_translated_for_the_engine_that_gets_it() {
        let folder = tempfile::tempdir().unwrap();
        let batches = BatchStore::open(folder.path().into()).unwrap();
        let status = watch::channel(Default::default()).1;
        let gateway = Gateway::new(
            &Default::default(),
            "key",
            batches,
            status,
            Default::default(),
            Default::default(),
            LogWriter::start(|_| {}),
        );
        let model = crate::batch::BatchModel {
            name: "m".into(),
            source: "m".into(),
            base: "m".into(),
            adapters: Vec::new(),
        };
        gateway.set_models(vec![(ModelId(0), model, Default::default())]);

        let (path, headers) = ("/api/chat", HeaderMap::new());
        let body = json!({ "messages": [{ "role": "user", "content": "Hi" }], "options": { "num_predict": 5 } });
        let owner = lock(&gateway.users).owner.clone();
        let parsed = ParsedRequest::of(
            &gateway,
            owner,
            &Method::POST,
            path,
            &headers,
            body.to_string().into(),
            Class::Client,
        );
        let entry = LogEntry::begin(&gateway, &Method::POST, path, None);
        let mut call = EngineCall::new(
            Method::POST,
            path,
            headers.clone(),
            parsed.await.unwrap(),
            entry,
        );

        for (program, route) in [
            ("llama-server", "/v1/chat/completions"),
            ("ollama", path),
            ("llama-server", "/v1/chat/completions"),
        ] {
            prepare(&gateway, &mut call, &replica_on(program).await).unwrap();
            assert_eq!(
                (
                    call.route(),
                    call.fields.has("options"),
                    call.translator.is_none()
                ),
                (route, route == path, route == path)
            );
        }
    }
}
