//! What `llama-server` does with each field of a request. See `tools/server/server-{common,task,chat}.cpp`.

use serde_json::{Value, json};

use crate::translate::{Api, Request, Rule, Table, shared, text, tools};

const SAMPLING: Rule = Rule::pass(&[
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "seed",
    "stop",
    "frequency_penalty",
    "presence_penalty",
    "repeat_penalty",
    "logit_bias",
    "ignore_eos",
    "stream_options",
]);

const REPETITION_PENALTY: Rule = Rule::translate(
    &["repetition_penalty"],
    "Sent as `repeat_penalty`, over the whole context",
    repetition_penalty,
);

const RESPONSE_FORMAT: Rule = Rule::translate(
    &["response_format"],
    "Always sent with a schema. `strict` is checked on a chat's answer",
    response_format,
);

/// Its own routes for responses and messages drop fields, and misreport why an answer ended.
pub(super) const TABLE: Table = Table {
    chat: &[
        SAMPLING,
        Rule::pass(&["chat_template_kwargs"]),
        REPETITION_PENALTY,
        shared::TOKEN_LIMIT,
        shared::IMAGES,
        shared::SPLIT,
        shared::LOGPROBS,
        shared::REASONING,
        tools::FUNCTIONS,
        // Its own `required` lets a model write any amount of prose before the call.
        tools::BY_SCHEMA,
        RESPONSE_FORMAT,
    ],
    completions: &[
        SAMPLING,
        REPETITION_PENALTY,
        shared::TOKEN_LIMIT,
        shared::BEST_OF,
        shared::SPLIT,
        shared::ECHO,
        shared::LOGPROBS,
        RESPONSE_FORMAT,
    ],
    embeddings: &[
        Rule::pass(&["input", "encoding_format"]),
        shared::DIMENSIONS,
    ],
    responses: None,
    messages: None,
    speaks_ollama: false,
    missing_routes: &["/score", "/v1/score", "/classify", "/pooling"],
};

fn repetition_penalty(request: &mut Request) {
    request
        .fields
        .rename("repetition_penalty", "repeat_penalty");
    if !request.fields.has("repeat_last_n") {
        request.fields.set("repeat_last_n", &-1);
    }
}

/// It takes an empty schema for none, and reads this field only in a chat.
fn response_format(request: &mut Request) {
    let format = request.fields.value("response_format");
    let given = match text(&format["type"]) {
        "json_schema" => format["json_schema"].get("schema"),
        "json_object" => format.get("schema"),
        _ => return,
    };
    let says_something = |schema: &&Value| schema.as_object().is_some_and(|all| !all.is_empty());
    let any_object = json!({ "type": "object" });
    let given = given.filter(says_something);
    if request.api == Api::Completions {
        request.fields.remove("response_format");
        return request
            .fields
            .set("json_schema", given.unwrap_or(&any_object));
    }
    shared::check_if_strict(request);
    if given.is_none() {
        let format = json!({ "type": "json_object", "schema": any_object });
        request.fields.set("response_format", &format);
    }
}
