//! Having the engine obey every field of a request, or else refusing the request in words that say what to do.

use super::Gateway;
use super::call::Call;
use super::queue::Replica;
use super::sse::Dialect;
use crate::engine::Engine;
use crate::openai::{ApiError, Fields};
use crate::os::lock;
use crate::translate::{Api, Refusal, Repairer, Request, Restater};
use crate::types::Abilities;
use crate::types::status::Task;

/// What remains to be done beside sending the request.
#[derive(Default)]
pub(super) struct Plan {
    pub restater: Option<Restater>,
    pub is_split: bool,
    pub needs_prompt_tokens: bool,
}

/// Refuses to have a model write that can only embed or rank. Engines would fail, or write nonsense.
pub(super) fn check_task(call: &Call) -> Result<(), ApiError> {
    let (kind, route) = match call.model.task() {
        Some(Task::Embedding) => ("an embedding", "/v1/embeddings"),
        Some(Task::Reranking) => ("a reranking", "/v1/rerank"),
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
        "{name} is {kind} model, and writes no text: use {route}, or serve a chat model"
    ))
    .of_field("model"))
}

/// Refuses, before it waits for a GPU, what is already known to be in vain.
pub(super) fn check_early(gateway: &Gateway, call: &Call) -> Result<(), ApiError> {
    let facts = call.model.facts();
    let Some(engine) = facts.engine.filter(|_| !gateway.is_lenient) else {
        return Ok(());
    };
    let abilities = facts.abilities.unwrap_or_default();
    translate(gateway, call, call.fields.clone(), engine, abilities).map(drop)
}

/// Puts a call in the form in which this replica obeys it. One that needs no change keeps its bytes.
pub(super) fn prepare(
    gateway: &Gateway,
    call: &mut Call,
    replica: &Replica,
) -> Result<Plan, ApiError> {
    check_task(call)?;
    let (Some(engine), Some(abilities)) = (replica.engine, replica.serving.abilities) else {
        return Ok(Plan::default());
    };
    let Some(request) = translate(gateway, call, call.fields.clone(), engine, abilities)? else {
        return Ok(Plan::default());
    };
    let plan = Plan {
        is_split: request.repairs.is_split,
        needs_prompt_tokens: !request.repairs.stops.is_empty(),
        restater: request.restater,
    };
    if plan.is_split {
        return Ok(plan);
    }
    if plan.restater.is_some() {
        call.path = request.api.route().into();
        call.dialect = Dialect::of(&call.path);
    }
    if request.fields.is_changed() {
        call.set_body(&request.fields);
    }
    call.repairer = Repairer::of(request.repairs).map(Box::new);
    Ok(plan)
}

/// `None` for a request that has no table.
fn translate(
    gateway: &Gateway,
    call: &Call,
    fields: Fields,
    engine: Engine,
    abilities: Abilities,
) -> Result<Option<Request>, ApiError> {
    let Some(table) = engine.fields() else {
        return Ok(None);
    };
    if table.missing_routes.contains(&call.route()) {
        return Err(missing_route(engine, call.route()));
    }
    let Some(api) = Api::at(call.route()).filter(|_| call.method == http::Method::POST) else {
        return Ok(None);
    };
    if fields.names().next().is_none() {
        return Err(ApiError::invalid(
            "the request's body must be a JSON object with fields",
        ));
    }
    let request = Request::translated(api, fields, abilities, table);
    let Some(first) = request.refusals.first() else {
        return Ok(Some(request));
    };
    let explained = request
        .refusals
        .iter()
        .map(|refusal| explain(refusal, engine, api, &call.fields, abilities));
    if gateway.is_lenient {
        let warnings =
            explained.map(|why| format!("a request was answered all the same (--lenient): {why}"));
        lock(&gateway.warnings).extend(warnings);
        return Ok(Some(request));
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
    .of_field(first.field))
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
                nearest = nearest.or(theirs.reason.map(|reason| (other, reason)));
            }
            Some(_) => {}
        }
    }
    let reason = refusal.reason.map(|reason| format!(": {reason}"));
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
