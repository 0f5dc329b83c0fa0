//! What the tiny models of the real tests cannot be made to say.

use serde_json::{Value, json};

use super::{Api, Repairer, Request, Rule, Table, shared, tools};
use crate::openai::{ApiError, Fields};
use crate::types::{Abilities, Reasoning};

const TABLE: Table = Table {
    chat: &[
        Rule::pass(&[
            "messages",
            "max_tokens",
            "stream_options",
            "chat_template_kwargs",
        ]),
        shared::MEDIA,
        shared::REASONING,
        shared::LOGPROBS,
        tools::FUNCTIONS,
        tools::BY_SCHEMA,
        Rule::translate(&["response_format"], "", shared::check_if_strict),
    ],
    completions: &[shared::SPLIT, shared::ECHO, shared::LOGPROBS],
    embeddings: &[Rule::pass(&["input"]), shared::DIMENSIONS],
    responses: None,
    messages: None,
    speaks_ollama: false,
    missing_routes: &[],
};

fn translated_for(abilities: Abilities, api: Api, request: &Value) -> Request {
    let fields = Fields::parse(&request.to_string().into()).unwrap_or_default();
    Request::translated(api, fields, abilities, &TABLE)
}

fn translated(api: Api, request: &Value) -> Request {
    translated_for(Abilities::default(), api, request)
}

fn refused(request: &Request) -> Vec<&'static str> {
    request
        .refusals
        .iter()
        .map(|refusal| refusal.field)
        .collect()
}

fn tool(name: &str) -> Value {
    let schema = json!({ "type": "object", "properties": { "n": { "$ref": "#/$defs/N" } }, "$defs": { "N": { "maximum": 3 } } });
    json!({ "type": "function", "function": { "name": name, "parameters": schema, "strict": true } })
}

fn call(index: u32, name: &str, arguments: &str) -> Value {
    json!({ "index": index, "id": format!("id{index}"), "function": { "name": name, "arguments": arguments } })
}

/// A stream of these deltas, as the client gets it.
fn mended(request: &Value, deltas: &[Value], finish_reason: &str) -> Result<Vec<Value>, ApiError> {
    let mut repairer = Repairer::of(translated(Api::Chat, request).repairs).unwrap();
    let events = deltas.iter().map(|delta| json!({ "delta": delta }));
    let last = json!({ "delta": {}, "finish_reason": finish_reason });
    let mend = |choice| {
        let mut event = json!({ "choices": [choice] });
        repairer
            .mend(&mut event)
            .map(|()| event["choices"][0].take())
    };
    events.chain([last]).map(mend).collect()
}

#[test]
fn defaults_bookkeeping_and_unknown_fields_pass_and_the_bytes_stay() {
    let request = json!({
        "messages": [{ "role": "user", "content": "an \"image_url\"" }], "n": 1.0, "logit_bias": {}, "top_k": -1,
        "modalities": ["text"], "audio": null, "stop": [], "user": "u", "store": true, "metadata": { "a": "b" },
        "prompt_cache_key": "k", "never_heard_of": 1, "tools": [tool("f")], "tool_choice": "auto",
    });
    let request = translated(Api::Chat, &request);
    assert_eq!(
        (refused(&request), request.fields.is_changed()),
        (vec![], false)
    );
    assert_eq!(
        refused(&translated(Api::Chat, &json!({ "n": 2, "top_k": 5 }))),
        ["n", "top_k"]
    );
}

#[test]
fn reasoning_effort_goes_by_what_the_model_can_do() {
    let outcome = |reasoning, effort| {
        let abilities = Abilities {
            reasoning,
            ..Abilities::default()
        };
        let request = translated_for(abilities, Api::Chat, &json!({ "reasoning_effort": effort }));
        (
            request.fields.value("chat_template_kwargs"),
            request.refusals.len(),
        )
    };
    assert_eq!(outcome(Reasoning::Never, "high"), (Value::Null, 0));
    assert_eq!(outcome(Reasoning::Always, "none"), (Value::Null, 1));
    assert_eq!(
        outcome(Reasoning::OnOrOff, "none"),
        (json!({ "enable_thinking": false }), 0)
    );
    assert_eq!(
        outcome(Reasoning::ByEffort, "minimal"),
        (json!({ "reasoning_effort": "low" }), 0)
    );
}

#[test]
fn a_model_with_no_tools_can_be_made_to_call_one_but_cannot_choose_to() {
    let abilities = Abilities {
        takes_tools: false,
        ..Abilities::default()
    };
    let with = |choice| {
        let request =
            json!({ "messages": [], "tools": [tool("f"), tool("g")], "tool_choice": choice });
        translated_for(abilities, Api::Chat, &request)
    };
    assert_eq!(refused(&with("auto")), ["tools"]);
    assert!(with("none").refusals.is_empty());
    let forced = with("required");
    let schema = &forced.fields.value("response_format")["json_schema"]["schema"];
    let fits = |n| {
        super::calls::check(
            Some(json!({ "name": "g", "arguments": { "n": n } })),
            schema,
        )
        .is_ok()
    };
    assert_eq!([3, 4].map(fits), [true, false]);
    assert!(forced.refusals.is_empty() && !forced.fields.has("tools"));
}

#[test]
fn calls_are_held_back_checked_and_cut_to_one() {
    let request = json!({ "tools": [tool("f")], "parallel_tool_calls": false });
    let pieces = |last| {
        [
            call(0, "f", "{\"n\""),
            call(0, "", last),
            call(1, "f", "{}"),
        ]
        .map(|call| json!({ "tool_calls": [call] }))
    };
    let events = mended(&request, &pieces(":3}"), "tool_calls").unwrap();
    assert!(events[..3].iter().all(|event| event["delta"] == json!({})));
    let whole = json!({ "index": 0, "id": "id0", "type": "function", "function": { "name": "f", "arguments": "{\"n\":3}" } });
    assert_eq!(events[3]["delta"]["tool_calls"], json!([whole]));

    let error = mended(&request, &pieces(":4}"), "tool_calls").unwrap_err();
    assert!(
        error.status() == 502 && error.message().contains("`strict`"),
        "{error:?}"
    );
    assert_eq!(
        mended(&request, &pieces(":"), "length").unwrap()[3]["finish_reason"],
        "length"
    );
}

#[test]
fn a_forced_call_that_is_none_and_a_text_that_breaks_its_schema_are_errors() {
    let said = |text| [json!({ "content": text })];
    let forced = json!({ "tools": [tool("f"), tool("g")], "tool_choice": "required" });
    assert!(mended(&forced, &said("I would rather not."), "stop").is_err());
    let events = mended(&forced, &said(r#"{"name": "g", "arguments": {}}"#), "stop").unwrap();
    assert_eq!(events[1]["delta"]["tool_calls"][0]["function"]["name"], "g");

    let strict =
        json!({ "response_format": super::chat::strict_format(&json!({ "uniqueItems": true })) });
    assert!(mended(&strict, &said("[1, 2]"), "stop").is_ok());
    assert!(mended(&strict, &said("[1, 1]"), "stop").is_err());
}

#[test]
fn a_schema_reads_no_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "false").unwrap();
    let schema = json!({ "$ref": format!("file://{}", file.path().display()) });
    assert_eq!(super::calls::check(Some(json!(1)), &schema), Ok(()));
}

#[test]
fn a_stop_sequence_is_found_however_the_text_is_cut() {
    let text: Vec<_> = "né éé éé! end".chars().collect();
    for size in 1..text.len() {
        let request = translated(Api::Messages, &json!({ "stop_sequences": ["end", "éé!"] }));
        let mut repairer = Repairer::of(request.repairs).unwrap();
        let mut restater = request.restater.unwrap();
        for piece in text.chunks(size) {
            let mut event =
                json!({ "choices": [{ "delta": { "content": String::from_iter(piece) } }] });
            repairer.mend(&mut event).unwrap();
            restater.take(&event, &mut Vec::new());
            if repairer.is_over {
                break;
            }
        }
        let message = restater.finish(&mut Vec::new());
        assert_eq!(
            (&message["content"][0]["text"], &message["stop_sequence"]),
            (&json!("né éé "), &json!("éé!"))
        );
    }
}

/// The same exchange with a tool, in each API.
fn exchanges() -> [(Api, Value); 3] {
    let responses = json!({ "instructions": "Be kind", "input": [
        { "role": "user", "content": [{ "type": "input_text", "text": "Hi" }] },
        { "type": "reasoning", "content": [{ "text": "hm" }] },
        { "type": "function_call", "call_id": "call00200", "name": "f", "arguments": "{\"n\":1}" },
        { "type": "function_call_output", "call_id": "call00200", "output": "done" },
    ] });
    let messages = json!({ "system": [{ "type": "text", "text": "Be kind", "cache_control": {} }], "messages": [
        { "role": "user", "content": "Hi" },
        { "role": "assistant", "content": [
            { "type": "thinking", "thinking": "hm" }, { "type": "tool_use", "id": "call00200", "name": "f", "input": { "n": 1 } },
        ] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "call00200", "content": "done" }] },
    ] });
    let ollama = json!({ "messages": [
        { "role": "system", "content": "Be kind" },
        { "role": "user", "content": "Hi" },
        { "role": "assistant", "thinking": "hm", "tool_calls": [{ "function": { "name": "f", "arguments": { "n": 1 } } }] },
        { "role": "tool", "content": "done" },
    ] });
    [
        (Api::Responses, responses),
        (Api::Messages, messages),
        (Api::OllamaChat, ollama),
    ]
}

#[test]
fn each_api_becomes_the_same_chat_and_gets_its_thoughts_and_calls_back() {
    let earlier = json!({ "id": "call00200", "type": "function", "function": { "name": "f", "arguments": "{\"n\":1}" } });
    let chat = json!([
        { "role": "system", "content": "Be kind" },
        { "role": "user", "content": "Hi" },
        { "role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [earlier] },
        { "role": "tool", "tool_call_id": "call00200", "content": "done" },
    ]);
    let places = [
        [
            "/output/0/content/0/text",
            "/output/1/content/0/text",
            "/output/2/name",
        ],
        ["/content/0/thinking", "/content/1/text", "/content/2/name"],
        [
            "/message/thinking",
            "/message/content",
            "/message/tool_calls/0/function/name",
        ],
    ];
    let message =
        json!({ "reasoning": "so", "content": "Again", "tool_calls": [call(0, "g", "{}")] });
    for ((api, request), places) in exchanges().into_iter().zip(places) {
        let request = translated(api, &request);
        assert_eq!(
            (request.fields.value("messages"), refused(&request)),
            (chat.clone(), vec![])
        );
        let mut restater = request.restater.unwrap();
        restater.take(
            &json!({ "choices": [{ "message": message }] }),
            &mut Vec::new(),
        );
        let answer = restater.finish(&mut Vec::new());
        assert_eq!(
            places.map(|place| answer.pointer(place).unwrap()),
            ["so", "Again", "g"]
        );
    }
}

#[test]
fn requests_and_answers_withstand_damage() {
    let chat = json!({ "messages": [{ "role": "tool", "content": [] }], "functions": [tool("f")["function"]], "function_call": { "name": "f" }, "logprobs": true });
    let answer = json!({ "data": [{ "embedding": [1] }], "choices": [{ "delta": { "content": "é", "tool_calls": [call(0, "f", "{}")] }, "logprobs": { "content": [{ "top_logprobs": [] }] }, "finish_reason": "stop" }] });
    let mut samples = Vec::from(exchanges().map(|(_, request)| request.to_string()));
    samples.extend([chat.to_string(), answer.to_string()]);
    crate::testing::withstands_damage(
        &Vec::from_iter(samples.iter().map(String::as_str)),
        |text| {
            let json: Value = serde_json::from_str(text).unwrap_or_default();
            for api in Api::ALL {
                if let Some(mut restater) = translated(api, &json).restater {
                    restater.take(&json, &mut Vec::new());
                    restater.finish(&mut Vec::new());
                }
            }
            let repairer = Repairer::of(translated(Api::Chat, &chat).repairs);
            repairer.unwrap().mend(&mut json.clone()).is_ok()
        },
    );
}
