//! A request that leaves things unsaid means the same on each real engine.

use std::collections::BTreeSet;

use crate::support::*;

const DRAWS: u64 = 120;

fn user(text: &str) -> Value {
    json!({ "role": "user", "content": text })
}

fn chat(url: &str, fields: Value) -> Value {
    let mut request = http::request(fields);
    request["model"] = "chat".into();
    let (status, mut answer) = http::post(url, "/v1/chat/completions", &request);
    assert_eq!(status, 200, "{answer}");
    answer["choices"][0]["usage"] = answer["usage"].take();
    answer["choices"][0].take()
}

/// From this model's logits in Transformers, the draws give 99 distinct tokens, with a standard deviation of 4.2.
fn draws_from_the_whole_distribution(url: &str) {
    let draw = |seed: u64| {
        let request = json!({ "model": "chat", "prompt": "The", "max_tokens": 1, "temperature": 1, "seed": seed + 1 });
        http::post(url, "/v1/completions", &request).1["choices"][0]["text"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let distinct: BTreeSet<_> = (0..DRAWS).map(draw).collect();
    println!("{} distinct tokens in {DRAWS} draws", distinct.len());
    assert!((82..=116).contains(&distinct.len()), "{distinct:?}");
}

fn obeys_a_pattern_with_escapes(url: &str) {
    let zip = json!({ "type": "string", "pattern": r"^\d{5}$" });
    let schema = json!({ "type": "object", "properties": { "zip": zip }, "required": ["zip"], "additionalProperties": false });
    let format = json!({ "type": "json_schema", "json_schema": { "name": "a", "schema": schema } });
    let asked = json!({ "messages": [user("A postcode in Boston?")], "max_tokens": 40, "response_format": format });
    let by_chat = chat(url, asked)["message"]["content"].take();
    let asked = json!({ "model": "chat", "prompt": "A postcode in Boston?", "format": schema, "stream": false, "options": { "temperature": 0 } });
    let by_ollamas_api = http::post(url, "/api/generate", &asked).1["response"].take();
    for answer in [by_chat, by_ollamas_api] {
        let answer: Value = serde_json::from_str(answer.as_str().unwrap()).unwrap();
        let zip = answer["zip"].as_str().unwrap();
        assert!(
            zip.len() == 5 && zip.bytes().all(|byte| byte.is_ascii_digit()),
            "{answer}"
        );
    }
}

/// The counts of tokens are those of Transformers' `apply_chat_template`.
fn starts_a_new_turn_unless_asked_to_continue(url: &str) {
    let with_default_system_text =
        json!({ "messages": [user("What is the capital of France?")], "max_tokens": 1 });
    assert_eq!(
        chat(url, with_default_system_text)["usage"]["prompt_tokens"],
        37
    );

    let messages = json!([{ "role": "system", "content": "Be brief." }, user("Count to ten"), { "role": "assistant", "content": "One, two," }]);
    assert_eq!(
        chat(url, json!({ "messages": messages }))["usage"]["prompt_tokens"],
        30
    );

    let fields = json!({ "messages": messages, "continue_final_message": true, "add_generation_prompt": false });
    assert_eq!(chat(url, fields)["usage"]["prompt_tokens"], 24);
}

fn ends_an_answer_where_the_context_does(url: &str) {
    let prompt = format!("Carry on: {}", "one two three ".repeat(70));
    let request = json!({ "model": "chat", "prompt": prompt, "temperature": 0, "max_tokens": 100 });
    let (status, answer) = http::post(url, "/v1/completions", &request);
    let is_cut = answer["choices"][0]["finish_reason"] == "length"
        && answer["usage"]["total_tokens"].as_u64() <= Some(257);
    assert!(
        is_cut || (status == 400 && answer.to_string().contains("256")),
        "{answer}"
    );
}

fn logs_nothing_of_a_bad_request(world: &World, url: &str) {
    let secret = "my-diagnosis";
    for message in [
        json!({ "content": secret }),
        json!({ "role": "user", "content": [{ "type": secret }] }),
        json!({ "role": "user", "content": { "text": secret } }),
        json!({ "role": "assistant", "tool_calls": [{ "function": { "arguments": secret } }] }),
    ] {
        http::post(
            url,
            "/v1/chat/completions",
            &json!({ "model": "chat", "messages": [message], "max_tokens": 1 }),
        );
    }
    world.llmjob("status --html report.html").ok();
    world.llmjob("stop").ok();
    let logs = world.llmjob("logs").ok();
    assert!(
        !logs.contains(secret) && !world.read("home/report.html").contains(secret),
        "{logs}"
    );
}

fn keeps_each_keys_cache_apart(world: &World, url: &str) {
    let cached_tokens = |key: &str| {
        let bearer = format!("Bearer {key}");
        let headers = [
            ("authorization", bearer.as_str()),
            ("content-type", "application/json"),
        ];
        let request = json!({ "model": "chat", "messages": [user(&"A private matter. ".repeat(40))], "max_tokens": 1 });
        let (status, answer) = http::read(http::send(
            "POST",
            url,
            "/v1/chat/completions",
            &headers,
            request.to_string().as_bytes(),
        ));
        assert_eq!(status, 200, "{answer}");
        answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64()
    };
    let [ada, ben] = ["ada", "ben"].map(|name| world.llmjob(&format!("keys add {name}")).ok());
    cached_tokens(&ada);
    // Ollama tells nothing of its cache.
    assert!(cached_tokens(&ada).is_none_or(|count| count > 100));
    assert_eq!(cached_tokens(&ben).unwrap_or(0), 0);
}

fn defaults_hold(engine: &str) {
    let world = World::local();
    let _turn = engine_turn();
    let model = if engine == "vllm" {
        world.configure(&format!(
            "[profiles.local]\nengine-path = '{}'",
            testbed("vllm/bin/vllm")
        ));
        format!("{} --engine-arg=--enforce-eager", testbed("models/chat"))
    } else {
        world.provide(engine);
        format!("{} --cpus 1", testbed("models/chat.gguf"))
    };
    let url = world.serve_models(&format!(
        "{model} --on local --engine {engine} --context 256 --parallel 2"
    ));
    draws_from_the_whole_distribution(&url);
    obeys_a_pattern_with_escapes(&url);
    starts_a_new_turn_unless_asked_to_continue(&url);
    ends_an_answer_where_the_context_does(&url);
    keeps_each_keys_cache_apart(&world, &url);
    logs_nothing_of_a_bad_request(&world, &url);
}

#[test]
fn on_llamacpp() {
    defaults_hold("llamacpp");
}

#[test]
fn on_ollama() {
    defaults_hold("ollama");
}

#[test]
#[ignore = "scripts/test --full"]
fn on_vllm() {
    defaults_hold("vllm");
}

#[test]
#[ignore = "scripts/test --full"]
fn a_chat_model_embeds_when_it_is_served_for_that() {
    let world = World::local();
    let _turn = engine_turn();
    for engine in ["llamacpp", "ollama"] {
        world.provide(engine);
        let url = world.serve_models(&format!(
            "{} --on local --engine {engine} --cpus 1 --context 256 --embeddings",
            testbed("models/chat.gguf")
        ));
        let (_, answer) = http::post(&url, "/v1/embeddings", &json!({ "input": "cat" }));
        assert_eq!(
            answer["data"][0]["embedding"].as_array().map(Vec::len),
            Some(576),
            "{engine}: {answer}"
        );
        assert!(!http::content(&url, json!({})).is_empty());
        world.llmjob("stop").ok();
    }
}

#[test]
fn llamacpps_own_route_and_grammars_constrain_or_are_refused() {
    let world = World::local();
    let _turn = engine_turn();
    world.provide("llamacpp");
    let url = world.serve_models(&format!(
        "{} --on local --cpus 1 --context 256",
        testbed("models/chat.gguf")
    ));
    let schema = json!({ "type": "string", "pattern": r"^\d{5}$" });
    let (_, answer) = http::post(
        &url,
        "/completion",
        &json!({ "prompt": "A postcode:", "n_predict": 20, "json_schema": schema }),
    );
    let zip: String = serde_json::from_str(answer["content"].as_str().unwrap()).unwrap();
    assert!(zip.len() == 5 && zip.parse::<u32>().is_ok(), "{zip}");

    assert_eq!(
        http::content(
            &url,
            json!({ "grammar": "root ::= word\nword ::= \"yes\"" })
        ),
        "yes"
    );
    for grammar in [
        r"root ::= \d{5}",
        "root ::= \"open",
        "root ::= missing",
        "start ::= \"a\"",
    ] {
        let (status, answer) = http::chat(&url, json!({ "grammar": grammar }));
        assert!(
            status == 400 && answer.to_string().contains("grammar"),
            "{grammar}: {answer}"
        );
    }
}

#[test]
fn about_json_is_enough_for_a_methods_section() {
    let world = World::local();
    let _turn = engine_turn();
    world.provide("llamacpp");
    world.write("home/in.csv", "text\nHi\n");
    let model = testbed("models/chat.gguf");
    world.llmjob(&format!("batch in.csv -o out.csv {model} --on local --cpus 1 --prompt {{text}} --max-tokens 2 --temperature 0.5")).ok();
    let about: Value = serde_json::from_str(&world.read("home/out.csv.about.json")).unwrap();
    let by = &about["answered_by"][0];
    assert_eq!(
        by["digest"],
        format!("sha256:{}", hub::sha256(&std::fs::read(model).unwrap()))
    );
    assert!(
        by["engine_version"].as_str().unwrap().starts_with("b9222"),
        "{by}"
    );
    let sampling = ["temperature", "top_p", "max_tokens"].map(|name| by["sampling"][name].as_f64());
    assert_eq!(sampling, [Some(0.5), Some(1.0), Some(2.0)], "{by}");
}

#[test]
fn a_table_does_not_resume_with_other_default_sampling() {
    let world = World::local();
    let _turn = engine_turn();
    world.provide("llamacpp");
    world.write("home/in.csv", "text\nHi\nHello\n");
    let model = testbed("models/chat.gguf");
    let line = format!(
        "batch in.csv -o out.csv {model} --on local --cpus 1 --prompt {{text}} --max-tokens 2"
    );
    world.llmjob(&format!("{line} --limit 1")).ok();
    world
        .llmjob(&format!("{line} --engine-arg=--temp --engine-arg=0"))
        .fails(2, &["default sampling"]);
    world.llmjob(&line).ok();
}
