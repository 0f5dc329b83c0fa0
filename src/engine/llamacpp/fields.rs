//! What `llama-server` does with each field of a request. See `tools/server/server-{common,task,chat}.cpp`.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::translate::{Api, Request, Rule, Table, items, shared, text, tools};

const SAMPLING: Rule = Rule::pass(&[
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "seed",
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
        shared::STOP,
        Rule::pass(&["chat_template_kwargs"]),
        REPETITION_PENALTY,
        shared::TOKEN_LIMIT,
        shared::MEDIA,
        Rule::translate(
            &["messages"],
            "An answer's start that ends them is not repeated",
            prefill,
        ),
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
        shared::STOP,
        REPETITION_PENALTY,
        shared::TOKEN_LIMIT,
        shared::BEST_OF,
        shared::SPLIT,
        shared::ECHO,
        shared::LOGPROBS,
        RESPONSE_FORMAT,
    ],
    embeddings: &[
        Rule::pass(&["encoding_format"]),
        Rule::translate(
            &["input"],
            "Refused if it is an empty list",
            embedding_input,
        ),
        shared::DIMENSIONS,
    ],
    responses: None,
    messages: None,
    speaks_ollama: false,
    missing_routes: &["/v2/rerank", "/score", "/v1/score", "/classify", "/pooling"],
};

fn repetition_penalty(request: &mut Request) {
    request
        .fields
        .rename("repetition_penalty", "repeat_penalty");
    if !request.fields.has("repeat_last_n") {
        request.fields.set("repeat_last_n", &-1);
    }
}

/// It carries on from a last message of the assistant's. A whole answer then repeats that, and a stream does not.
fn prefill(request: &mut Request) {
    if request.fields.has("stream") {
        return;
    }
    let raw = request.fields.raw("messages").unwrap_or_default();
    let messages: Vec<&RawValue> = serde_json::from_slice(raw).unwrap_or_default();
    let Some(last) = messages
        .last()
        .filter(|last| last.get().contains("\"assistant\""))
    else {
        return;
    };
    let last: Value = serde_json::from_str(last.get()).unwrap_or_default();
    if last["role"] == "assistant" {
        let parts = items(&last["content"])
            .iter()
            .map(|part| text(&part["text"]));
        request.repairs.prefill = Some(parts.chain([text(&last["content"])]).collect());
    }
}

/// It answers a null `encoding_format`, or an empty list, with a server error.
fn embedding_input(request: &mut Request) {
    if request.fields.raw("encoding_format") == Some(b"null") {
        request.fields.remove("encoding_format");
    }
    if request.fields.get::<[Value; 0]>("input").is_some() {
        request.refuse_part_of("input", "it needs at least one text");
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
    // Its grammar allows a Markdown fence before the JSON, and a stop may end the answer within that.
    if request.asks_for("stop") {
        shared::check_format(request);
    }
    if given.is_none() {
        let format = json!({ "type": "json_object", "schema": any_object });
        request.fields.set("response_format", &format);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::openai::Fields;
    use crate::translate::Repairer;
    use crate::types::Abilities;

    fn translated(api: Api, request: &Value) -> Request {
        let fields = Fields::parse(&request.to_string().into()).unwrap();
        Request::translated(api, fields, Abilities::default(), &TABLE)
    }

    #[test]
    fn a_stop_is_sent_as_a_list_of_texts_that_are_not_empty() {
        for (given, sent) in [
            (json!("a"), json!(["a"])),
            (json!(""), json!([])),
            (json!(["", "a"]), json!(["a"])),
        ] {
            let request = translated(Api::Completions, &json!({ "prompt": "Hi", "stop": given }));
            assert_eq!(request.fields.value("stop"), sent);
        }
    }

    #[test]
    fn a_whole_answer_does_not_repeat_its_prefill() {
        let turns = json!([{ "role": "user", "content": "Count" }, { "role": "assistant", "content": "One," }]);
        for api in [Api::Chat, Api::Messages] {
            let request = translated(api, &json!({ "messages": turns }));
            let mut answer = json!({ "choices": [{ "message": { "content": "One, two" }, "finish_reason": "stop" }] });
            Repairer::of(request.repairs)
                .unwrap()
                .mend(&mut answer)
                .unwrap();
            assert_eq!(answer["choices"][0]["message"]["content"], " two");
        }
    }
}
