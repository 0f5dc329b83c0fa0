//! What Ollama does with each field of a request, once [`native`](super::native) has put it in Ollama's own API.

use crate::translate::formats::{self, Grammar};
use crate::translate::shared::PENALTY_FIELDS;
use crate::translate::{Request, Rule, RuleTable, shared, tools};

const SAMPLING: Rule = Rule::pass(&[
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "repeat_last_n",
    "stream_options",
]);

const PENALTIES: Rule =
    Rule::translate(&PENALTY_FIELDS, shared::PENALTIES_SUMMARY, check_penalties);

const RESPONSE_FORMAT: Rule =
    Rule::translate(&["response_format"], formats::FOR_LLAMA_CPP, |request| {
        formats::response_format(request, Grammar::LlamaCpp);
    });

pub(super) const TABLE: RuleTable = RuleTable {
    chat: &[
        SAMPLING,
        shared::STOP,
        PENALTIES,
        shared::TOKEN_LIMIT,
        shared::ROLES,
        shared::MEDIA,
        shared::CONTINUATION,
        shared::SPLIT,
        shared::LOGPROBS,
        shared::REASONING,
        Rule::translate(
            &shared::REASONING_BUDGET_FIELDS,
            "Refused if the model could exceed it",
            check_reasoning_budget,
        ),
        Rule::translate(
            &["chat_template_kwargs"],
            "Only `enable_thinking` and `reasoning_effort`",
            check_template_variables,
        ),
        tools::FUNCTIONS,
        tools::BY_SCHEMA,
        RESPONSE_FORMAT,
    ],
    completions: &[
        SAMPLING,
        shared::STOP,
        Rule::pass(&["suffix"]),
        RESPONSE_FORMAT,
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
        shared::EMBEDDING_INPUT,
        Rule::translate(
            &["encoding_format"],
            "The vector is encoded afterwards",
            shared::base64_afterwards,
        ),
        shared::DIMENSIONS,
    ],
    extensions: &[],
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
            request.refuse(name, shared::NO_PENALTIES);
        }
    }
    if request.fields.has("repetition_penalty") && !request.fields.has("repeat_last_n") {
        request.fields.set("repeat_last_n", &-1);
    }
    request
        .fields
        .rename("repetition_penalty", "repeat_penalty");
}

fn check_reasoning_budget(request: &mut Request) {
    if let Some((name, _)) = shared::take_reasoning_budget(request) {
        request.refuse(
            name,
            "it cannot limit a model's reasoning: leave the budget out, which in Anthropic's API is `adaptive` thinking",
        );
    }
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
    let is_list = request
        .fields
        .raw("prompt")
        .is_some_and(|raw| raw.starts_with(b"["));
    if is_list && shared::has_tokens(&request.fields.value("prompt")) {
        request.refuse_part_of("prompt", "it takes text, and no tokens");
    }
}
