//! What `llama-server` does with each field of a request. See `tools/server/server-{common,task,chat}.cpp`.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::translate::formats::{self, Grammar};
use crate::translate::{Api, Request, Rule, RuleTable, extensions, items, shared, text, tools};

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

/// A chat overwrites the name that its completions go by.
const REASONING_BUDGET: Rule = Rule::translate(
    &shared::REASONING_BUDGET_FIELDS,
    shared::REASONING_BUDGET_SUMMARY,
    |request| {
        if let Some((_, tokens)) = shared::take_reasoning_budget(request) {
            request.fields.set("thinking_budget_tokens", &tokens);
        }
    },
);

const RESPONSE_FORMAT: Rule = Rule::translate(
    &["response_format", "json_schema"],
    formats::FOR_LLAMA_CPP,
    response_format,
);

/// Its own routes for responses and messages drop fields, and misreport why an answer ended.
pub(super) const TABLE: RuleTable = RuleTable {
    chat: &[
        SAMPLING,
        shared::STOP,
        Rule::pass(&["chat_template_kwargs"]),
        REPETITION_PENALTY,
        shared::TOKEN_LIMIT,
        shared::ROLES,
        shared::MEDIA,
        shared::CONTINUATION,
        Rule::translate(
            &["continue_final_message"],
            "Its copy of the message is taken out of a whole answer",
            prefill,
        ),
        shared::SPLIT,
        shared::LOGPROBS,
        shared::REASONING,
        REASONING_BUDGET,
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
        shared::EMBEDDING_INPUT,
        Rule::translate(
            &["input"],
            "A null `encoding_format` is left out",
            drop_null_encoding,
        ),
        shared::DIMENSIONS,
    ],
    extensions: extensions::LLAMA_CPP,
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

/// A whole answer repeats the message that it carries on from, and a stream does not.
fn prefill(request: &mut Request) {
    if request.fields.has("stream") || !request.asks_for("continue_final_message") {
        return;
    }
    let raw = request.fields.raw("messages").unwrap_or_default();
    let messages: Vec<&RawValue> = serde_json::from_slice(raw).unwrap_or_default();
    if let Some(Ok(last)) = messages
        .last()
        .map(|last| serde_json::from_str::<Value>(last.get()))
    {
        let parts = items(&last["content"])
            .iter()
            .map(|part| text(&part["text"]));
        request.repairs.prefill = Some(parts.chain([text(&last["content"])]).collect());
    }
}

/// It answers a null `encoding_format` with a server error.
fn drop_null_encoding(request: &mut Request) {
    if request.fields.raw("encoding_format") == Some(b"null") {
        request.fields.remove("encoding_format");
    }
}

/// It reads `response_format` only in a chat. Its own `json_schema` needs the same rewriting.
fn response_format(request: &mut Request) {
    if let Some(schema) = request.fields.take("json_schema") {
        let format = json!({ "type": "json_schema", "json_schema": { "schema": schema } });
        request.fields.set("response_format", &format);
    }
    if request.api == Api::Chat {
        return formats::response_format(request, Grammar::LlamaCpp);
    }
    if let Some(schema) = formats::prepare(request, Grammar::LlamaCpp) {
        request.fields.remove("response_format");
        let is_any_json = schema == json!({});
        request.fields.set(
            "json_schema",
            &if is_any_json {
                json!({ "type": "object" })
            } else {
                schema
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::openai::Fields;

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
        let content = |api, asked: Value| {
            let answer = json!({ "choices": [{ "message": { "content": "One, two" }, "finish_reason": "stop" }] });
            let filtered = translated(api, &asked)
                .take_filter()
                .whole(answer.to_string().into())
                .unwrap();
            serde_json::from_slice::<Value>(&filtered).unwrap()["choices"][0]["message"]["content"]
                .take()
        };
        assert_eq!(content(Api::Messages, json!({ "messages": turns })), " two");
        assert_eq!(
            content(
                Api::Chat,
                json!({ "messages": turns, "continue_final_message": true })
            ),
            " two"
        );
        assert_eq!(content(Api::Chat, json!({ "messages": turns })), "One, two");
    }
}
