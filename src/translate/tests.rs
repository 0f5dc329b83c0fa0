//! What the tiny models of the real tests cannot be made to say.

use serde_json::{Value, json};

use super::formats::{self, Grammar};
use super::{Api, Repairer, Request, Rule, RuleTable, Schema, extensions, shared, tools};
use crate::openai::{ApiError, Fields};
use crate::types::{Abilities, Reasoning};

const TABLE: RuleTable = RuleTable {
    chat: &[
        Rule::pass(&[
            "messages",
            "max_tokens",
            "stream_options",
            "chat_template_kwargs",
            "temperature",
            "top_p",
            "top_k",
        ]),
        shared::MEDIA,
        shared::REASONING,
        shared::LOGPROBS,
        tools::FUNCTIONS,
        tools::BY_SCHEMA,
        Rule::translate(&["response_format"], "", |request| {
            formats::response_format(request, Grammar::LlamaCpp)
        }),
        shared::ROLES,
    ],
    completions: &[shared::SPLIT, shared::ECHO, shared::LOGPROBS],
    embeddings: &[shared::EMBEDDING_INPUT, shared::DIMENSIONS],
    extensions: extensions::LLAMA_CPP,
    responses: None,
    messages: None,
    speaks_ollama: false,
    missing_routes: &[],
};

fn translated_for(abilities: Abilities, api: Api, request: &Value) -> Request {
    let fields = Fields::parse(&request.to_string().into()).unwrap_or_default();
    Request::translated(api, fields, abilities, &TABLE)
}

pub(super) fn translated(api: Api, request: &Value) -> Request {
    translated_for(Abilities::default(), api, request)
}

fn refused(request: &Request) -> Vec<&str> {
    request
        .refusals
        .iter()
        .map(|refusal| refusal.field.as_str())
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
fn filtered(
    request: &Value,
    deltas: &[Value],
    finish_reason: &str,
) -> Result<Vec<Value>, ApiError> {
    let mut filter = translated(Api::Chat, request).take_filter();
    let events = deltas.iter().map(|delta| json!({ "delta": delta }));
    let last = json!({ "delta": {}, "finish_reason": finish_reason });
    let pass = |choice| {
        let event = json!({ "choices": [choice] });
        let repaired = filter.event(event.to_string().as_bytes())?;
        Ok(repaired.unwrap_or(event)["choices"][0].take())
    };
    events.chain([last]).map(pass).collect()
}

#[test]
fn defaults_bookkeeping_and_unknown_fields_pass_and_the_bytes_stay() {
    let request = json!({
        "messages": [{ "role": "user", "content": "an \"image_url\"" }], "n": 1, "logit_bias": {}, "top_k": -1,
        "modalities": ["text"], "audio": null, "stop": [], "user": "u", "store": true, "metadata": { "a": "b" },
        "prompt_cache_key": "k", "never_heard_of": 1, "tools": [{ "type": "function", "function": { "name": "f", "parameters": { "type": "object" } } }], "tool_choice": "auto",
    });
    let request = translated(Api::Chat, &request);
    assert_eq!(
        (refused(&request), request.fields.is_changed()),
        (vec![], false)
    );
    assert_eq!(
        refused(&translated(Api::Chat, &json!({ "n": 2, "min_p": 0.1 }))),
        ["n", "min_p"]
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
        Schema::compile(schema)
            .unwrap()
            .check(&json!({ "name": "g", "arguments": { "n": n } }).to_string())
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
    let events = filtered(&request, &pieces(":3}"), "tool_calls").unwrap();
    assert!(events[..3].iter().all(|event| event["delta"] == json!({})));
    let whole = json!({ "index": 0, "id": "id0", "type": "function", "function": { "name": "f", "arguments": "{\"n\":3}" } });
    assert_eq!(events[3]["delta"]["tool_calls"], json!([whole]));

    let error = filtered(&request, &pieces(":4}"), "tool_calls").unwrap_err();
    assert!(
        error.status() == 502 && error.message().contains("does not fit its schema"),
        "{error:?}"
    );
    assert_eq!(
        filtered(&request, &pieces(":"), "length").unwrap()[3]["finish_reason"],
        "length"
    );
}

#[test]
fn a_forced_call_that_is_none_and_a_text_that_breaks_its_schema_are_errors() {
    let said = |text| [json!({ "content": text })];
    let forced = json!({ "tools": [tool("f"), tool("g")], "tool_choice": "required" });
    assert!(filtered(&forced, &said("I would rather not."), "stop").is_err());
    let events = filtered(&forced, &said(r#"{"name": "g", "arguments": {}}"#), "stop").unwrap();
    assert_eq!(events[1]["delta"]["tool_calls"][0]["function"]["name"], "g");

    let strict =
        json!({ "response_format": super::chat::strict_format(&json!({ "uniqueItems": true })) });
    assert!(filtered(&strict, &said("[1, 2]"), "stop").is_ok());
    assert!(filtered(&strict, &said("[1, 1]"), "stop").is_err());
}

#[test]
fn a_schema_reads_no_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "false").unwrap();
    let schema = json!({ "$ref": format!("file://{}", file.path().display()) });
    assert!(Schema::compile(&schema).is_err());
}

#[test]
fn a_stop_sequence_is_found_however_the_text_is_cut() {
    let text: Vec<_> = "né éé éé! end".chars().collect();
    for size in 1..text.len() {
        let request = translated(Api::Messages, &json!({ "stop_sequences": ["end", "éé!"] }));
        let mut repairer = Repairer::of(request.repairs).unwrap();
        let mut translator = request.translator.unwrap();
        for piece in text.chunks(size) {
            let mut event =
                json!({ "choices": [{ "delta": { "content": String::from_iter(piece) } }] });
            repairer.repair(&mut event).unwrap();
            translator.take(&event, &mut Vec::new());
            if repairer.is_over {
                break;
            }
        }
        let message = translator.finish(&mut Vec::new());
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
        let mut translator = request.translator.unwrap();
        translator.take(
            &json!({ "choices": [{ "message": message }] }),
            &mut Vec::new(),
        );
        let answer = translator.finish(&mut Vec::new());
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
                if let Some(mut translator) = translated(api, &json).translator {
                    translator.take(&json, &mut Vec::new());
                    translator.finish(&mut Vec::new());
                }
            }
            translated(Api::Chat, &chat)
                .take_filter()
                .event(text.as_bytes())
                .is_ok()
        },
    );
}

#[test]
fn a_field_that_another_program_knows_and_a_near_miss_are_refused() {
    for (name, value) in [
        ("guided_choice", json!(["a"])),
        ("structured_outputs", json!({ "choice": ["a"] })),
        ("max_new_tokens", json!(5)),
        ("num_beams", json!(4)),
        ("do_sample", json!(false)),
        ("temprature", json!(0)),
        ("maxTokens", json!(5)),
        ("max_tokens", json!("many")),
    ] {
        assert_eq!(
            refused(&translated(Api::Chat, &json!({ name: value }))),
            [name]
        );
    }
    let misspelt = translated(Api::Chat, &json!({ "temprature": 0 }));
    assert!(
        misspelt.refusals[0]
            .reason
            .as_ref()
            .unwrap()
            .contains("`temperature`")
    );

    let harmless = json!({ "num_beams": 1, "do_sample": true, "mirostat": 2, "x_trace": "a" });
    assert!(translated(Api::Chat, &harmless).refusals.is_empty());
}

#[test]
fn a_message_with_no_role_and_token_numbers_to_embed_are_refused() {
    let request = translated(
        Api::Chat,
        &json!({ "messages": [{ "content": "a secret" }] }),
    );
    assert_eq!(refused(&request), ["messages"]);
    assert!(!format!("{:?}", request.refusals).contains("secret"));

    for input in [json!([1, 2]), json!([[1, 2], [3]])] {
        let request = translated(Api::Embeddings, &json!({ "input": input }));
        assert!(format!("{:?}", request.refusals).contains("check_embedding_ctx_length"));
    }
}

#[test]
fn a_failed_tools_result_and_a_whole_number_with_a_point_take_effect() {
    let result = |is_error| {
        let block = json!({ "type": "tool_result", "tool_use_id": "a", "content": "no file", "is_error": is_error });
        let request = json!({ "messages": [{ "role": "user", "content": [block] }] });
        translated(Api::Messages, &request).fields.value("messages")[0]["content"].take()
    };
    assert_eq!(
        [result(false), result(true)],
        ["no file", "Error: the tool call failed.\nno file"]
    );

    let limited = |limit: Value| {
        translated(
            Api::OllamaChat,
            &json!({ "messages": [], "options": { "num_predict": limit } }),
        )
    };
    assert_eq!(
        limited(json!(5.0)).fields.raw("max_tokens"),
        Some(&b"5"[..])
    );
    assert_eq!(limited(json!("five")).refusals.len(), 1);
}

#[test]
fn the_model_is_shown_a_schemas_descriptions() {
    let schema = json!({ "type": "object", "properties": { "a": { "type": "string", "description": "in French" } } });
    let messages = json!([{ "role": "user", "content": "Hi" }]);
    let request =
        json!({ "messages": messages, "response_format": super::chat::strict_format(&schema) });
    let sent = translated(Api::Chat, &request).fields.value("messages");
    let content = super::text(&sent[0]["content"]);
    assert!(
        content.starts_with("Hi") && content.contains("in French"),
        "{content}"
    );
}

#[test]
fn each_forced_tool_keeps_its_own_definitions() {
    let with_unit = |name: &str, unit: &str| {
        let properties = json!({ "unit": { "$ref": "#/$defs/Unit" } });
        let schema = json!({ "type": "object", "properties": properties, "$defs": { "Unit": { "enum": [unit] } } });
        json!({ "type": "function", "function": { "name": name, "parameters": schema } })
    };
    let tools = [with_unit("weigh", "kg"), with_unit("measure", "cm")];
    let request = translated(
        Api::Chat,
        &json!({ "messages": [], "tools": tools, "tool_choice": "required" }),
    );
    let schema =
        Schema::compile(&request.fields.value("response_format")["json_schema"]["schema"]).unwrap();
    let fits = |(name, unit)| {
        schema
            .check(&json!({ "name": name, "arguments": { "unit": unit } }).to_string())
            .is_ok()
    };
    let calls = [
        ("weigh", "kg"),
        ("measure", "cm"),
        ("weigh", "cm"),
        ("measure", "kg"),
    ];
    assert_eq!(calls.map(fits), [true, true, false, false]);
}

#[test]
fn a_pattern_that_no_grammar_can_hold_is_refused_by_name_on_every_api() {
    let schema = json!({ "type": "string", "pattern": "^(?!admin)[a-z]+$" });
    let format = json!({ "type": "json_schema", "name": "a", "strict": true, "schema": schema });
    for (api, request) in [
        (
            Api::Chat,
            json!({ "response_format": super::chat::strict_format(&schema) }),
        ),
        (Api::Responses, json!({ "text": { "format": format } })),
        (
            Api::Messages,
            json!({ "output_config": { "format": format } }),
        ),
        (Api::OllamaChat, json!({ "format": schema })),
    ] {
        let refusals = translated(api, &request).refusals;
        assert!(
            format!("{refusals:?}").contains("`pattern`"),
            "{api:?}: {refusals:?}"
        );
    }
}

#[test]
fn a_schema_that_only_refers_to_itself_is_refused_in_little_memory() {
    let schema = json!({ "anyOf": vec![json!({ "$ref": "#" }); 12] });
    let request = json!({ "response_format": super::chat::strict_format(&schema) });
    let peak = crate::testing::peak_memory(|| {
        assert_eq!(
            refused(&translated(Api::Chat, &request))[0],
            "response_format"
        )
    });
    assert!(peak < 1 << 20, "{peak}");
}

#[test]
fn a_call_that_is_missing_empty_or_late_is_an_error() {
    let function = json!({ "name": "rm", "parameters": { "required": ["path"] } });
    let request = json!({ "tools": [{ "type": "function", "function": function }] });
    let calling = |arguments| [json!({ "tool_calls": [call(0, "rm", arguments)] })];
    assert!(filtered(&request, &calling(r#"{"path":"a"}"#), "tool_calls").is_ok());
    assert!(filtered(&request, &calling(""), "tool_calls").is_err());
    assert!(filtered(&request, &[], "tool_calls").is_err());

    let mut filter = translated(Api::Chat, &request).take_filter();
    let mut pass =
        |choice: Value| filter.event(json!({ "choices": [choice] }).to_string().as_bytes());
    assert!(pass(json!({ "delta": {}, "finish_reason": "stop" })).is_ok());
    assert!(pass(json!({ "delta": calling("{")[0] })).is_err());
}

#[test]
fn a_schema_in_the_wrong_place_and_several_choices_in_ollamas_api_are_refused() {
    let unwrapped = json!({ "type": "json_schema", "json_schema": { "type": "object" } });
    let as_text = json!({ "type": "json_schema", "json_schema": { "schema": "{}" } });
    for (api, field, value) in [
        (Api::Chat, "response_format", unwrapped),
        (Api::Chat, "response_format", as_text),
        (
            Api::Messages,
            "output_config",
            json!({ "format": { "type": "json_object" } }),
        ),
        (Api::OllamaChat, "n", json!(2)),
    ] {
        assert_eq!(refused(&translated(api, &json!({ field: value }))), [field]);
    }
}

#[test]
fn what_has_nothing_to_act_on_and_an_offered_tools_loose_reference_pass() {
    let abilities = Abilities {
        reasoning: Reasoning::Never,
        ..Abilities::default()
    };
    let function = json!({ "name": "f", "parameters": { "properties": { "pet": { "$ref": "#/components/Pet" } } } });
    let request = json!({ "think": false, "do_sample": false, "temperature": 0, "tools": [{ "function": function }] });
    assert_eq!(translated_for(abilities, Api::Chat, &request).refusals, []);
}

#[test]
fn namespaced_and_custom_tools_become_functions_and_their_calls_come_back_in_their_own_form() {
    let grammar = json!({ "type": "grammar", "syntax": "lark", "definition": "start: PATCH" });
    let asked = json!({
        "tools": [
            { "type": "namespace", "name": "files", "description": "On files.", "tools": [{ "type": "function", "name": "read" }] },
            { "type": "custom", "name": "patch", "format": grammar },
            { "type": "web_search" },
        ],
        "input": [
            { "type": "function_call", "call_id": "a", "namespace": "files", "name": "read", "arguments": "{}" },
            { "type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x" },
            { "type": "custom_tool_call_output", "call_id": "b", "output": "Done" },
        ],
    });
    let mut request = translated(Api::Responses, &asked);
    assert_eq!(refused(&request), [""; 0]);
    let tools = request.fields.value("tools");
    assert_eq!(tools.as_array().unwrap().len(), 2);
    assert_eq!(
        tools[0]["function"],
        json!({ "name": "files__read", "description": "On files." })
    );
    assert!(tools[1].to_string().contains("start: PATCH"));
    let messages = request.fields.value("messages");
    let calls = &messages[0]["tool_calls"];
    assert_eq!(calls[0]["function"]["name"], "files__read");
    assert_eq!(calls[1]["function"]["arguments"], r#"{"input":"+x"}"#);
    assert_eq!(
        messages[1],
        json!({ "role": "tool", "tool_call_id": "b", "content": "Done" })
    );

    let mut translator = request.translator.take().unwrap();
    let mut events = Vec::new();
    translator.take(
        &json!({ "choices": [{ "message": { "tool_calls": calls } }] }),
        &mut events,
    );
    let output = translator.finish(&mut events)["output"].take();
    for (answered, given) in super::items(&output)
        .iter()
        .zip(super::items(&asked["input"]))
    {
        for (name, value) in given.as_object().unwrap() {
            assert_eq!(&answered[name], value);
        }
    }
    assert_eq!(super::items(&output).len(), 2);
    assert!(events.iter().any(
        |event| event["type"] == "response.custom_tool_call_input.done" && event["input"] == "+x"
    ));
}

#[test]
fn a_custom_tools_input_is_held_to_its_regular_expression() {
    let format = json!({ "type": "grammar", "syntax": "regex", "definition": r"\d+|none" });
    let asked = json!({ "input": "Hi", "tools": [{ "type": "custom", "name": "count", "format": format }] });
    for (input, fits) in [
        ("12", true),
        ("none", true),
        ("12 apples", false),
        ("or none", false),
    ] {
        let calls = [call(0, "count", &json!({ "input": input }).to_string())];
        let answer = json!({ "choices": [{ "message": { "tool_calls": calls }, "finish_reason": "tool_calls" }] });
        let mut filter = translated(Api::Responses, &asked).take_filter();
        assert_eq!(
            filter.whole(answer.to_string().into()).is_ok(),
            fits,
            "{input}"
        );
    }
}

#[test]
fn what_an_api_puts_beside_a_document_or_a_tool_reaches_the_model_or_is_refused() {
    let mut document = json!({ "type": "document", "title": "T", "context": "C", "source": { "type": "text", "data": "D" } });
    let tools = json!([{ "name": "f", "input_schema": {}, "input_examples": [{ "n": 7 }] }]);
    let asked = |document: &Value| json!({ "messages": [{ "role": "user", "content": [document] }], "tools": tools });
    let request = translated(Api::Messages, &asked(&document));
    assert_eq!(
        request.fields.value("messages")[0]["content"],
        "T\n\nC\n\nD"
    );
    let description = &request.fields.value("tools")[0]["function"]["description"];
    assert!(
        super::text(description).ends_with(r#"{"n":7}"#),
        "{description}"
    );

    document["citations"] = json!({ "enabled": true });
    let messages = json!([{ "role": "user", "content": "Hi" }]);
    for (api, asked, field) in [
        (Api::Messages, asked(&document), "messages"),
        (
            Api::Responses,
            json!({ "input": "Hi", "messages": messages }),
            "messages",
        ),
        (
            Api::Responses,
            json!({ "input": "Hi", "text": { "type": "json_object" } }),
            "text",
        ),
        (
            Api::OllamaChat,
            json!({ "messages": messages, "tools": [{ "name": "f" }] }),
            "tools",
        ),
    ] {
        assert_eq!(refused(&translated(api, &asked)), [field], "{asked}");
    }
}

#[test]
fn a_repeated_name_or_index_neither_joins_calls_nor_renames_one() {
    let calls_in = |answers: &[Value]| {
        let mut translator = translated(Api::Responses, &json!({ "input": "Hi" }))
            .translator
            .unwrap();
        for choice in answers {
            translator.take(&json!({ "choices": [choice] }), &mut Vec::new());
        }
        let output = translator.finish(&mut Vec::new())["output"].take();
        Value::from_iter(
            super::items(&output)
                .iter()
                .map(|call| json!([call["name"], call["arguments"]])),
        )
    };
    let pieces =
        ["{", "}"].map(|piece| json!({ "delta": { "tool_calls": [call(0, "f", piece)] } }));
    assert_eq!(calls_in(&pieces), json!([["f", "{}"]]));
    let whole = json!({ "message": { "tool_calls": [call(0, "f", "{}"), call(0, "g", "")] } });
    assert_eq!(calls_in(&[whole]), json!([["f", "{}"], ["g", "{}"]]));
}

#[test]
fn a_hosted_tool_is_left_out_unless_it_is_forced() {
    let messages = json!([{ "role": "user", "content": "Hi" }]);
    let responses = json!({ "input": "Hi", "tools": [{ "type": "web_search" }] });
    let anthropics = json!({ "messages": messages, "tools": [{ "type": "web_search_20250305", "name": "web_search" }] });
    for (api, mut asked, choice) in [
        (
            Api::Responses,
            responses.clone(),
            json!({ "type": "web_search" }),
        ),
        (Api::Responses, responses, json!("required")),
        (
            Api::Messages,
            anthropics,
            json!({ "type": "tool", "name": "web_search" }),
        ),
    ] {
        let offered = translated(api, &asked);
        assert!(refused(&offered).is_empty() && !offered.fields.has("tools"));
        asked["tool_choice"] = choice;
        let reason = translated(api, &asked).refusals[0].reason.clone();
        assert!(reason.unwrap().contains("hosted"));
    }
    let unknown = json!({ "input": "Hi", "tools": [{ "type": "fucntion", "name": "f" }] });
    assert_eq!(refused(&translated(Api::Responses, &unknown)), ["tools"]);
}

#[test]
fn claude_codes_attribution_line_is_left_out() {
    let line = "x-anthropic-billing-header: cc_version=2.1.358.f3a; cc_entrypoint=cli;";
    let block = |text: &str| json!({ "type": "text", "text": text });
    for system in [
        json!([block(line), block("Be brief.")]),
        json!(format!("{line}\nBe brief.")),
        json!("Be brief."),
    ] {
        let request = translated(
            Api::Messages,
            &json!({ "system": system, "messages": [{ "role": "user", "content": "Hi" }] }),
        );
        assert_eq!(
            request.fields.value("messages")[0],
            json!({ "role": "system", "content": "Be brief." })
        );
    }
}
