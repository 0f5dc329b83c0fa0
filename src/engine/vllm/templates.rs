//! An adapter's own chat template. vLLM would use the base model's for it, unless each request brings the other.

use bytes::Bytes;
use http::Request;

use crate::engine::{Adapter, Load};
use crate::openai::{ApiError, Fields};

/// Without this, vLLM takes no template from a request.
pub(super) const FLAG: &str = "--trust-request-chat-template";
const FIELD: &str = "chat_template";

fn own_template<'a>(load: &Load, adapter: &'a Adapter) -> Option<&'a String> {
    let template = adapter.files.outline.chat_template.as_ref();
    template.filter(|_| template != load.model.outline.chat_template.as_ref())
}

pub(super) fn are_needed(load: &Load) -> bool {
    load.adapters
        .iter()
        .any(|adapter| own_template(load, adapter).is_some())
}

/// `trusts_clients` is whether the user has given [`FLAG`] too. A template is a program, so no client may send one otherwise.
pub(super) fn add(
    load: &Load,
    request: &mut Request<Bytes>,
    trusts_clients: bool,
) -> Result<(), ApiError> {
    let Ok(mut fields) = Fields::parse(request.body()) else {
        return Ok(());
    };
    if fields.has(FIELD) || fields.value("chat_template_kwargs").get(FIELD).is_some() {
        let message = format!(
            "a request may bring its own `{FIELD}` only if the model is served with --engine-arg={FLAG}"
        );
        return if trusts_clients {
            Ok(())
        } else {
            Err(ApiError::invalid(message).of_field(FIELD))
        };
    }

    let adapter = fields
        .get::<String>("model")
        .and_then(|name| load.adapters.get(load.adapter_named(&name)?));
    let Some(template) = adapter.and_then(|adapter| own_template(load, adapter)) else {
        return Ok(());
    };
    match request.uri().path() {
        "/v1/chat/completions" | "/tokenize" if fields.has("messages") => {
            fields.set(FIELD, template)
        }
        route @ "/v1/messages/count_tokens" => {
            return Err(ApiError::invalid(format!(
                "vLLM cannot apply this adapter's own chat template on {route}: use a chat"
            )));
        }
        _ => return Ok(()),
    }
    *request.body_mut() = fields.to_bytes();
    Ok(())
}
