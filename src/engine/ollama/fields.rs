//! What Ollama does with each field of a request, once [`native`](super::native) has put it in Ollama's own API.

use crate::translate::{Api, Request, Rule, Table, shared, tools};

const SAMPLING: Rule = Rule::pass(&[
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "stream_options",
]);

const PENALTY_FIELDS: [&str; 5] = [
    "frequency_penalty",
    "presence_penalty",
    "repeat_penalty",
    "repetition_penalty",
    "typical_p",
];

const PENALTIES: Rule = Rule::translate(
    &PENALTY_FIELDS,
    "Refused where an Ollama before 0.30 runs the model on its own sampler, which has none of these",
    check_penalties,
);

pub(super) const TABLE: Table = Table {
    chat: &[
        SAMPLING,
        shared::STOP,
        PENALTIES,
        shared::TOKEN_LIMIT,
        shared::MEDIA,
        shared::SPLIT,
        shared::LOGPROBS,
        shared::REASONING,
        Rule::translate(
            &["chat_template_kwargs"],
            "Only `enable_thinking` and `reasoning_effort`",
            check_template_variables,
        ),
        tools::FUNCTIONS,
        tools::BY_SCHEMA,
        Rule::translate(
            &["response_format"],
            "Checked on the answer: Ollama applies it only once a model that can think has thought",
            shared::check_format,
        ),
    ],
    completions: &[
        SAMPLING,
        shared::STOP,
        Rule::pass(&["response_format", "suffix"]),
        PENALTIES,
        shared::TOKEN_LIMIT,
        shared::BEST_OF,
        Rule::translate(
            &["prompt"],
            "Sent without the chat template. Tokens are refused",
            check_text,
        ),
        shared::SPLIT,
        shared::ECHO,
        shared::LOGPROBS,
    ],
    embeddings: &[
        Rule::translate(&["input"], "Tokens are refused", check_text),
        Rule::translate(
            &["encoding_format"],
            "The vector is encoded afterwards",
            shared::base64_afterwards,
        ),
        shared::DIMENSIONS,
    ],
    responses: None,
    messages: None,
    speaks_ollama: true,
    missing_routes: &[
        "/tokenize",
        "/detokenize",
        "/completion",
        "/infill",
        "/apply-template",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
        "/score",
        "/v1/score",
        "/classify",
        "/pooling",
        "/v1/messages/count_tokens",
    ],
};

fn check_penalties(request: &mut Request) {
    for name in PENALTY_FIELDS {
        if !request.abilities.has_penalties && request.asks_for(name) {
            request.refuse(name, "before 0.30 it has no such sampling for this model");
        }
    }
    request
        .fields
        .rename("repetition_penalty", "repeat_penalty");
}

fn check_template_variables(request: &mut Request) {
    let mut variables = request
        .fields
        .object("chat_template_kwargs")
        .unwrap_or_default();
    variables.remove("enable_thinking");
    variables.remove("reasoning_effort");
    if variables.names().next().is_some() {
        request.refuse_part_of(
            "chat_template_kwargs",
            "its templates take no variables but for thinking",
        );
    }
}

fn check_text(request: &mut Request) {
    let name = if request.api == Api::Embeddings {
        "input"
    } else {
        "prompt"
    };
    let is_list = request
        .fields
        .raw(name)
        .is_some_and(|raw| raw.starts_with(b"["));
    if is_list && shared::has_tokens(&request.fields.value(name)) {
        request.refuse_part_of(name, "it takes text, and no tokens");
    }
}
