//! Requests that vLLM refuses for their length.

use bytes::Bytes;
use http::Request;

use crate::openai::Fields;
use crate::translate::Api;

const LIMIT_FIELDS: [&str; 3] = ["max_completion_tokens", "max_tokens", "max_output_tokens"];
/// As its versions put it, of a prompt alone or together with the limit on its answer.
const REFUSALS: [&str; 3] = [
    "maximum context length",
    "maximum model length",
    "cannot be greater than max_model_len",
];

pub(super) fn is_about_length(refusal: &str) -> bool {
    REFUSALS.iter().any(|words| refusal.contains(words))
}

/// Lowers a request's limit on its answer by one step. Returns `false` if the limit cannot be the obstacle.
///
/// Recent versions refuse only a limit beyond the whole context. Older ones refuse any that does not fit beside the
/// prompt, but give an answer that has no limit all the room that there is.
pub(super) fn lower_limit(request: &mut Request<Bytes>, context: u32) -> bool {
    let mut fields = Fields::parse(request.body()).unwrap_or_default();
    // A completion that has no limit would get 16 tokens.
    let may_have_none = request.uri().path() != Api::Completions.route();
    for name in LIMIT_FIELDS {
        match fields.get::<u64>(name) {
            Some(limit) if limit > context.into() => fields.set(name, &context),
            Some(_) if may_have_none => fields.remove(name),
            _ => {}
        }
    }
    if fields.is_changed() {
        *request.body_mut() = fields.to_bytes();
    }
    fields.is_changed()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tries(api: Api) -> Vec<Bytes> {
        let body = Bytes::from_static(br#"{"max_tokens":32000}"#);
        let mut request = Request::post(api.route()).body(body).unwrap();
        std::iter::from_fn(|| lower_limit(&mut request, 512).then(|| request.body().clone()))
            .collect()
    }

    #[test]
    fn a_limit_is_lowered_to_the_context_and_then_left_to_the_engine() {
        assert_eq!(tries(Api::Chat), [r#"{"max_tokens":512}"#, "{}"]);
        assert_eq!(tries(Api::Completions), [r#"{"max_tokens":512}"#]);
    }
}
