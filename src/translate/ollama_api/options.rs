//! The `options` of a request in Ollama's API.

use serde_json::{Map, Value};

use crate::translate::known::{self, OLLAMA_OPTIONS};
use crate::translate::{Api, Request, shared};
use crate::types::Sampling;

/// Gives every engine the same options: of the right types, none that Ollama would ignore, and with this API's defaults.
pub(in crate::translate) fn settle_options(request: &mut Request) {
    let mut options = request.fields.object("options").unwrap_or_default();
    for field in OLLAMA_OPTIONS {
        // Ollama itself ignores an option that stands beside `options`.
        if let Some(value) = request
            .fields
            .take(field.name)
            .filter(|_| !options.has(field.name))
        {
            options.set(field.name, &value);
        }
        if let Err(reason) = field.normalise(&mut options) {
            options.remove(field.name);
            request.refuse_part_of("options", format!("as to `{}`, {reason}", field.name));
        }
    }
    let is_unknown = |name: &&str| OLLAMA_OPTIONS.iter().all(|field| field.name != *name);
    for name in options.names().filter(is_unknown) {
        match (
            known::named(Api::Chat, name),
            known::misspelt_as(Api::Chat, name),
        ) {
            (Some(field), _) if field.is_asked_in(&options) => {
                request.refuse_part_of("options", format!("Ollama's API has no option `{name}`"));
            }
            (None, Some(meant)) if options.has(name) => {
                request.refuse_part_of(
                    "options",
                    format!("there is no option `{name}`, but there is `{meant}`"),
                );
            }
            _ => {}
        }
    }

    let mut settled: Map<String, Value> =
        serde_json::from_slice(&options.to_bytes()).unwrap_or_default();
    settled.retain(|_, value| !value.is_null());
    let own = request.abilities.sampling.to_map();
    for (name, default) in Sampling::OLLAMA.to_map() {
        if !own.contains_key(&name) {
            settled.entry(name).or_insert(default);
        }
    }
    request.fields.set("options", &settled);
}

pub(super) fn check_penalties(request: &mut Request) {
    let options = request.fields.object("options").unwrap_or_default();
    let penalties = OLLAMA_OPTIONS
        .iter()
        .filter(|field| shared::PENALTY_FIELDS.contains(&field.name));
    for field in penalties {
        if !request.abilities.has_penalties && field.is_asked_in(&options) {
            request.refuse_part_of(
                "options",
                format!("as to `{}`, {}", field.name, shared::NO_PENALTIES),
            );
        }
    }
}

/// The fields of a chat that do the same.
pub(super) fn for_chat(options: &Value) -> impl Iterator<Item = (&'static str, &Value)> {
    OLLAMA_OPTIONS
        .iter()
        .filter_map(|field| match (field.name, options.get(field.name)?) {
            ("num_predict", limit) => (limit.as_u64() > Some(0)).then_some(("max_tokens", limit)),
            ("seed", seed) if seed == -1 => None,
            option => Some(option),
        })
}
