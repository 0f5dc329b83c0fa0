//! The cache that llama-server's slots share. The model is tiny and random, so that long prompts take seconds.

use std::fs;

use crate::support::*;

/// The memory is that of a GPU which is not there, so the CPU serves.
fn serve(world: &World, memory: &str, options: &str) -> String {
    world.write_random_model("m.gguf");
    world.provide("llamacpp");
    world.with_gpus("nvidia", &format!("gpus = 1\ngpu-memory = '{memory}'"));
    world.serve_models(&format!("m.gguf --allow-cpu --cpus 1 {options}"))
}

/// About `tokens` tokens, which no other client's prompt starts with.
fn prompt(client: usize, tokens: usize) -> Value {
    json!({ "role": "user", "content": format!("{client}{}", " a".repeat(tokens)) })
}

fn at_once<T: Send>(clients: usize, ask: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let ask = &ask;
        let threads = Vec::from_iter((0..clients).map(|client| scope.spawn(move || ask(client))));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[track_caller]
fn usage(url: &str, fields: Value) -> Value {
    let (status, reply) = http::chat(url, fields);
    assert_eq!(status, 200, "{reply}");
    reply["usage"].clone()
}

#[test]
fn a_step_is_one_forward_pass_with_few_clients_on_many_slots_and_each_finds_its_cache() {
    let world = World::local();
    let _turn = engine_turn();
    let log = world.path("notes/engine.log");
    let debug = format!(
        "--env LLAMA_BATCH_DEBUG=1 --engine-arg=-lv --engine-arg=5 --engine-arg=--log-file={log}"
    );
    let url = serve(
        &world,
        "2G",
        &format!("--parallel 38 --context 512 {debug}"),
    );
    at_once(8, |client| {
        // Answers of different lengths scatter the clients over the slots.
        for conversation in 0..3 {
            let mut messages = vec![prompt(client * 3 + conversation, 100)];
            let first = usage(
                &url,
                json!({ "messages": messages, "max_tokens": 8 + client * 3 }),
            );
            messages.extend([json!({ "role": "assistant", "content": "b" }), prompt(0, 1)]);
            let second = usage(&url, json!({ "messages": messages, "max_tokens": 8 }));
            let cached = second["prompt_tokens_details"]["cached_tokens"].as_u64();
            assert!(cached >= Some(100), "{first} {second}");
        }
    });
    world.llmjob("stop").ok();
    let log = String::from_utf8_lossy(&fs::read(log).unwrap()).into_owned();
    let [passes, steps] =
        ["added ubatch to split", "decoding batch"].map(|words| log.matches(words).count() as f64);
    println!("{passes} passes in {steps} steps");
    assert!(steps > 50.0 && (1.0..=1.25).contains(&(passes / steps)));
}

#[test]
fn one_request_may_take_the_whole_cache_and_those_that_would_outgrow_it_together_wait() {
    let world = World::local();
    let _turn = engine_turn();
    let url = serve(&world, "890M", "");
    let model = &world.status()["models"][0];
    assert_eq!(
        (&model["context"], &model["parallel"]),
        (&json!(16_384), &json!(8))
    );

    let long = usage(&url, json!({ "messages": [prompt(0, 9000)] }));
    assert!(long["prompt_tokens"].as_u64() > Some(9000), "{long}");
    let (status, refusal) = http::chat(&url, json!({ "messages": [prompt(0, 16_400)] }));
    assert!(
        status == 400 && refusal.to_string().contains("16384"),
        "{refusal}"
    );

    let answers = at_once(8, |client| {
        let events = Vec::from_iter(http::stream(
            &url,
            json!({ "messages": [prompt(client + 1, 2400)], "max_tokens": 64 }),
        ));
        http::whole(&events).split_whitespace().count()
    });
    assert_eq!(answers, [64; 8]);
    let counts = &world.status()["models"][0]["counts"];
    assert_eq!(
        (&counts["recoveries"], &counts["errors"]),
        (&json!(0), &json!(1)),
        "{counts}"
    );
    assert!(!world.llmjob("logs").ok().contains("has been exceeded"));
}

#[test]
fn a_context_that_the_user_has_fixed_holds_though_the_cache_is_larger() {
    let world = World::local();
    let _turn = engine_turn();
    let url = serve(&world, "2G", "--context 256 --parallel 8");
    for limit in [json!(null), json!(1000)] {
        let (_, reply) = http::chat(
            &url,
            json!({ "messages": [prompt(0, 100)], "max_tokens": limit }),
        );
        assert_eq!(
            (
                &reply["usage"]["total_tokens"],
                &reply["choices"][0]["finish_reason"]
            ),
            (&json!(256), &json!("length"))
        );
    }
    assert_eq!(
        http::chat(&url, json!({ "messages": [prompt(0, 256)] })).0,
        400
    );
}
